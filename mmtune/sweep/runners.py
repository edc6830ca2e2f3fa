"""Where times come from: a device, the cost model, or a recording. The search can't tell them apart."""

import json
import random
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import Any

from mmtune import store
from mmtune.errors import InputError, unknown
from mmtune.measure.timers import TIMERS
from mmtune.ops import Chip, Config, Op, Table
from mmtune.ops.base import to_json
from mmtune.ops.chip import CPU, board_named
from mmtune.selector import picker, ranker, settings
from mmtune.selector.artifact import Artifact
from mmtune.sweep.cards import detected_board
from mmtune.sweep.supervisor import Failure, Supervisor, Target, check_target

TIMER_NAMES = ("model", *TIMERS, "replay")


class Runner(ABC):
    measured = False
    time_kind: str

    def __init__(self, op: Op[Any], target: Target, artifact: Path | Artifact | None) -> None:
        self.op, self.target, self._artifact = op, target, artifact

    def artifact(self, arch: str) -> Artifact:
        if isinstance(self._artifact, Artifact):
            return self._artifact
        return settings.artifact_for(self.op.name, arch, self._artifact) or ranker.untrained(self.op, arch)

    @abstractmethod
    def chip(self, problem: Any) -> Chip:
        """The chip with nothing on it."""

    @abstractmethod
    def load(self, problem: Any) -> tuple[Chip, ranker.Ranking]:
        """Make this the problem at hand: the chip with its operands on it, and its candidates in order."""

    @abstractmethod
    def check(self, config: Config) -> None:
        """Raises Failure unless the config may be timed."""

    @abstractmethod
    def time(self, config: Config, samples: int) -> list[float]: ...

    def recover(self) -> None:  # noqa: B027
        """Get ready to go on after a Failure."""

    def close(self, kill: bool = False) -> None:  # noqa: B027
        pass


class OnDevice(Runner):
    measured = True

    def __init__(self, op: Op[Any], target: Target, artifact: Path | Artifact | None) -> None:
        super().__init__(op, target, artifact)
        self.time_kind = TIMERS[target.timer].time_kind if self.measured else "model"
        self.supervisor = Supervisor(op, target)

    def chip(self, problem: Any) -> Chip:
        return self.supervisor.chip(problem)

    def load(self, problem: Any) -> tuple[Chip, ranker.Ranking]:
        self.problem, self.loaded_chip = problem, self.supervisor.load(problem)
        op, chip, artifact = self.op, self.loaded_chip, self.artifact(self.loaded_chip.arch)
        # A new build gets another chance at what failed on the old one.
        denied = artifact.denied_for(problem, chip) if artifact.fingerprint == op.fingerprint() else []
        space = picker.allowed(op, problem, chip, op.candidates(problem, chip), denied)
        if not len(space):
            raise Failure("refused", "no candidate passes the rules")
        return chip, ranker.rank(op, artifact, problem, chip, space)

    def check(self, config: Config) -> None:
        self.supervisor.check(config)

    def time(self, config: Config, samples: int) -> list[float]:
        return self.supervisor.time(config, samples)

    def recover(self) -> None:
        self.supervisor.recover()

    def close(self, kill: bool = False) -> None:
        self.supervisor.close(kill)


class Modelled(OnDevice):
    """The real ttnn on a mock board judges each config, and the cost model supplies its time."""

    measured = False

    def time(self, config: Config, samples: int) -> list[float]:
        op, problem, chip = self.op, self.problem, self.loaded_chip
        ranking = ranker.rank(op, self.artifact(chip.arch), problem, chip, op.table(problem, chip, [config]))
        return [float(ranking.terms.time_ns[0])] * samples


class Replay(Runner):
    """Recorded measurements stand in for a card. The space is what was recorded, and each sample gets noise."""

    time_kind = "replay"

    def __init__(
        self,
        op: Op[Any],
        target: Target,
        artifact: Path | Artifact | None,
        rows: Sequence[dict[str, Any]],
        noise: float,
    ) -> None:
        super().__init__(op, target, artifact)
        self.noise, self.rng = noise, random.Random(0)
        groups: dict[str, list[dict[str, Any]]] = {}
        for row in rows:
            groups.setdefault(row["problem_id"], []).append(row)
        # Times from two sources don't compare, so a problem is replayed from the one that timed most of it.
        self.recorded = {op.problem_type(**json.loads(g[0]["problem"])): g for g in sorted(groups.values(), key=len)}
        for problem, group in list(self.recorded.items()):
            for other in op.same_goal(problem):
                self.recorded.setdefault(other, group)

    def chip(self, problem: Any) -> Chip:
        return (
            store.chip_of_row(self.recorded[problem][0]) if problem in self.recorded else board_named(self.target.board)
        )

    def load(self, problem: Any) -> tuple[Chip, ranker.Ranking]:
        op, chip = self.op, self.chip(problem)
        self.outcomes: dict[str, list[dict[str, Any]]] = {}
        encoded = {}
        for row in self.recorded.get(problem, ()):
            config = json.loads(row["config"])
            values = tuple(op.encode(problem, chip, config))
            hazards = [rule for rule in op.broken_rules(problem, chip, config) if rule.kind == "hazard"]
            # Other kinds of default would be taken for the op's own; their blocking is replayed as an explicit config.
            if not hazards and config.get("family") != "default" and "is_default" in op.params:
                values = tuple(0 if name == "is_default" else v for name, v in zip(op.params, values, strict=True))
            if not hazards:
                key = to_json(op.decode(dict(zip(op.params, values, strict=True))))
                encoded[key] = values
                self.outcomes.setdefault(key, []).append(row)
        if not encoded:
            raise Failure("refused", "the recording has no measured row of it")
        return chip, ranker.rank(
            op, self.artifact(chip.arch), problem, chip, Table.of_rows(op.params, encoded.values())
        )

    def check(self, config: Config) -> None:
        for row in self.outcomes[to_json(config)]:
            if row["status"] != "ok":
                raise Failure(row["status"], row["detail"])

    def recorded_ns(self, config: Config) -> float:
        return float(median(row["time_ns"] for row in self.outcomes[to_json(config)]))

    def time(self, config: Config, samples: int) -> list[float]:
        return [self.recorded_ns(config) * self.rng.lognormvariate(0, self.noise) for _ in range(samples)]


def target(op: Op[Any], board: str | None, timer: str | None, card: str | None = None, *supervision: Any) -> Target:
    """With what the user left out filled in. The rest of the arguments are Target's."""
    timer = timer or ("wall" if op.on_host else "trace")
    if timer not in TIMER_NAMES:
        raise unknown("timer", timer, TIMER_NAMES)
    board = board or (CPU.board if op.on_host else detected_board(card))
    return Target(board_named(board).board, timer, card, *supervision)


def make(
    op: Op[Any], target: Target, artifact: Path | Artifact | None, replay: Sequence[Path] = (), noise: float = 0
) -> Runner:
    chip = board_named(target.board)
    if not isinstance(artifact, Artifact):
        artifact = settings.artifact_for(op.name, chip.arch, artifact)  # a bad one is found before anything starts
    if (target.timer == "replay") != bool(replay):
        raise InputError("--timer replay and --replay DATA go together; give both or neither")
    if replay:
        rows = store.read(replay, op.name).filter(arch=chip.arch, measured=True)
        return Replay(op, target, artifact, rows.to_dicts(), noise)
    check_target(op, target)
    return (Modelled if target.timer == "model" else OnDevice)(op, target, artifact)
