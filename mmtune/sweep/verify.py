"""Prove a pick: time it against its neighbours, and fail if one is faster by more than the noise."""

from dataclasses import dataclass, field
from statistics import median
from typing import Any

import numpy as np

from mmtune.measure.search import FINALISTS, Search, neighbours
from mmtune.measure.statistics import is_faster, noise
from mmtune.ops import Config
from mmtune.selector import picker
from mmtune.sweep.run import identity
from mmtune.sweep.runners import Replay, Runner
from mmtune.sweep.supervisor import Failure


@dataclass
class Neighbour:
    config: Config
    change: str
    status: str
    time_ns: float | None = None
    noise: float | None = None
    faster: bool = False


@dataclass
class Verdict:
    problem: Any
    pick: Config = field(default_factory=dict)
    basis: str = ""
    time_ns: float | None = None
    neighbours: list[Neighbour] = field(default_factory=list)
    failure: str = ""
    """Why the pick itself could not be timed."""

    @property
    def passed(self) -> bool:
        return not self.failure and not any(neighbour.faster for neighbour in self.neighbours)


def verify(runner: Runner, problem: Any, pick: Config | None = None) -> Verdict:
    """`pick` stands in for the selector's, to test a config of one's own."""
    op, problem = runner.op, identity(runner, problem)[0]
    try:
        chip, ranking = runner.load(problem)
    except Failure as failure:
        runner.recover()
        return Verdict(problem, failure=failure.detail)
    basis = "given"
    if pick is None:  # a recording holds few configs, so the pick is made among those
        among = ranking.candidates if isinstance(runner, Replay) else None
        decision = picker.decide(op, problem, chip, runner.artifact(chip.arch), among=among)
        pick, basis = decision.config, decision.basis
    row = zip(op.params, op.encode(problem, chip, pick), strict=True)
    places = np.flatnonzero(np.all([getattr(ranking.candidates, name) == value for name, value in row], axis=0))
    if not len(places):
        return Verdict(problem, pick, basis, failure="the pick is not a valid candidate")
    statuses: dict[int, str] = {}

    def measure(index: int, count: int) -> list[float]:
        config = op.decode(ranking.candidates.row(index))
        try:
            if index not in statuses:
                runner.check(config)
            statuses[index] = "ok"
            return runner.time(config, count)
        except Failure as failure:
            statuses[index] = f"{failure.status}: {failure.detail}"
            runner.recover()
            return []

    ours, search = int(places[0]), Search(ranking, measure)
    others = neighbours(ranking.candidates, ours)
    search.try_all([ours, *others])
    samples = search.samples
    # Of many neighbours one looks fast by luck, so those that do are timed afresh, in turns with the pick.
    # Twice, because samples taken close together spread less than rounds do.
    suspects = search.leaders()
    for _ in range(2):
        suspects = [i for i in suspects if samples[ours] and samples[i] and is_faster(samples[i], samples[ours])]
        suspects = suspects[:FINALISTS]
        search.retime([ours, *suspects], afresh=True)
    if not samples[ours]:
        return Verdict(problem, pick, basis, failure=statuses[ours])
    verdict = Verdict(problem, pick, basis, median(samples[ours]))
    for index in others:
        config = op.decode(ranking.candidates.row(index))
        neighbour = Neighbour(config, _change(pick, config), statuses[index])
        if samples[index]:
            neighbour.time_ns, neighbour.noise = median(samples[index]), noise(samples[index], samples[ours])
            neighbour.faster = index in suspects and is_faster(samples[index], samples[ours])
        verdict.neighbours.append(neighbour)
    verdict.neighbours.sort(key=lambda each: each.time_ns or np.inf)
    return verdict


def _change(pick: Config, other: Config) -> str:
    if other.get("family") != pick.get("family"):
        return f"family {other.get('family', 'explicit')}"
    return ", ".join(f"{name}={other.get(name, False)}" for name in pick | other if other.get(name) != pick.get(name))
