"""A sweep on a Ray cluster: one worker for each card, and all of a problem's candidates on one of them."""

import os
import queue
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from importlib import util
from pathlib import Path
from typing import Any
from unittest.mock import patch

from mmtune import ops
from mmtune.errors import CardLostError, HostFaultError, InputError, first_line
from mmtune.files import locked
from mmtune.selector.artifact import Artifact
from mmtune.sweep import cards, run, runners
from mmtune.sweep.supervisor import Target

CARD = "tt_card"
"""The custom resource: start each node with `--resources '{"tt_card": N}'`."""
LOCAL = "local"
RESTARTS = 3


def local_workers(op: ops.Op[Any], target: Target, problems: Sequence[Any]) -> int:
    """Return one worker for each card, or one in all where a problem or a reset takes the whole host."""
    if not target.on_card or cards.is_galaxy(target.board):
        return 1
    needs_mesh = any(op.mesh(problem, target.board)[0] != (1, 1) for problem in problems)
    if target.takes_all_cards and needs_mesh:
        return 1
    return max(1, len(cards.usable_cards(target.board, target.card)))


def _on_own_card(target: Target, slot: int) -> Target:
    """Give a worker the card at this place among those that its node may use."""
    usable = cards.usable_cards(target.board, target.card)
    if not target.on_card and not usable:  # mock workers need no cards, but a reset command tells them apart
        return replace(target, card=str(slot))
    if slot >= len(usable):
        raise InputError(f"a node has more workers than its {len(usable)} usable cards; lower --workers or {CARD}")
    return replace(target, card=cards.joined(usable[slot]))


class CardWorker:
    """It returns rows rather than writing them, so the cluster needs no shared disk."""

    def __init__(self, op: str, target: Target, slot: int | None) -> None:
        """`slot` counts among the cards that this node may use, if it has several."""
        self.op = op
        self.target = target
        self.slot = slot
        self.runner: Any = None

    def _runner(self, artifact: Artifact | None) -> Any:
        if self.runner is None:
            import ray

            # An error in __init__ would reach the driver as a lost worker, so the card is chosen here.
            target = self.target if self.slot is None else _on_own_card(self.target, self.slot)
            runner: Any = runners.make(ops.get(self.op), target, artifact)
            if ray.get_runtime_context().was_current_actor_reconstructed:  # it may have died with the card hung
                runner.supervisor.reset()
            self.runner = runner
        return self.runner

    def identity(self, artifact: Artifact | None, problem: Any) -> tuple[Any, str]:
        return run.identity(self._runner(artifact), problem)

    def sweep(
        self, artifact: Artifact | None, problem: Any, problem_id: str, effort: run.Effort, rows: run.Rows
    ) -> tuple[run.Outcome | HostFaultError | str, run.Rows]:
        """Return the rows so far, after the outcome, a fault of the host, or why the card was lost."""
        try:
            return run.sweep(self._runner(artifact), problem, problem_id, effort, rows, lambda: None), rows
        except CardLostError as error:
            return str(error), rows
        except HostFaultError as fault:
            return fault, rows

    def close(self) -> None:
        if self.runner is not None:
            self.runner.close()


@contextmanager
def connected(address: str, local_cards: int) -> Iterator[Any]:
    if util.find_spec("ray") is None:
        raise InputError("--ray needs Ray; install mmtune with its `ray` extra")
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    # Ray may otherwise rewrite TT_VISIBLE_DEVICES in the workers that it starts here.
    os.environ["RAY_EXPERIMENTAL_NOSET_TENSTORRENT_VISIBLE_DEVICES"] = "1"
    if address == LOCAL:  # otherwise Ray finds its own address by a route to the internet, and listens on that
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    import ray
    from ray._private import accelerators, node

    quiet = {"log_to_driver": False, "logging_level": "ERROR"}
    if address == LOCAL:
        # A count that is given is not detected, and detecting TPUs asks a cloud's metadata service.
        none = dict.fromkeys(accelerators.get_all_accelerator_resource_names() - {"GPU"}, 0)
        # Even with no dashboard Ray starts its server, which asks that service too.
        with patch.object(node.Node, "start_api_server"):
            local = {"include_dashboard": False, "_node_ip_address": "127.0.0.1", "object_store_memory": 100 << 20}
            ray.init(LOCAL, num_cpus=0, num_gpus=0, resources=none | {CARD: local_cards}, **local, **quiet)
    else:
        try:
            ray.init(address, **quiet)
        except (ConnectionError, ValueError) as error:
            raise InputError(f"there is no Ray cluster at {address} ({first_line(error)}); check the address") from None
    try:
        yield ray
    finally:
        ray.shutdown()


def sweep(
    ray: Any,
    op: str,
    target: Target,
    artifact: Artifact | None,
    problems: Sequence[Any],
    effort: run.Effort,
    folder: Path,
) -> Iterator[run.Outcome]:
    """Ray restarts a lost worker and runs its problem again. If it stays lost, another card takes the problem."""
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    remote = ray.remote(num_cpus=0, resources={CARD: 1}, max_restarts=RESTARTS, max_task_retries=RESTARTS)(CardWorker)
    workers = [
        remote.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)).remote(
            op, target, card if count > 1 else None
        )
        for node in ray.nodes()
        for count in [int(node["Alive"] and node["Resources"].get(CARD, 0))]
        for card in range(count)
    ]
    if not workers:
        raise InputError(f"no node of the cluster has a card; start each with --resources '{{\"{CARD}\": N}}'")
    model = ray.put(artifact)
    idle: queue.Queue[Any] = queue.Queue()
    for worker in workers:
        idle.put(worker)

    def on_some_card(problem: Any) -> run.Outcome:
        while (worker := idle.get()) is not None:
            try:
                concrete, problem_id = ray.get(worker.identity.remote(model, problem))
                with locked(run.lock_path(folder, problem_id)):
                    outcome, rows = ray.get(
                        worker.sweep.remote(model, concrete, problem_id, effort, run.stored_rows(folder, problem_id))
                    )
                    if rows:
                        run.save_rows(folder, problem_id, rows)
            except (ray.exceptions.RayActorError, ray.exceptions.ActorUnschedulableError, CardLostError) as error:
                outcome = first_line(getattr(error, "cause", None) or error)
            except BaseException as error:
                idle.put(worker)
                raise getattr(error, "cause", error) from None
            if isinstance(outcome, HostFaultError):
                idle.put(worker)
                raise outcome
            if isinstance(outcome, run.Outcome):
                idle.put(worker)
                return outcome
            lost.append(outcome)
            if len(lost) == len(workers):
                break
        idle.put(None)  # wake the next thread that waits
        raise CardLostError(f"every card was lost (the last: {lost[-1]}); run the same command to resume")

    lost: list[str] = []
    pool = ThreadPoolExecutor(len(workers))
    try:
        yield from pool.map(on_some_card, problems)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    ray.wait([worker.close.remote() for worker in workers], num_returns=len(workers), timeout=60)
