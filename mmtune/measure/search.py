"""Spend timings well: each new config costs seconds of compilation, and another sample of it costs little."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from statistics import median
from typing import Any

import numpy as np

from mmtune.measure.statistics import is_faster, noise
from mmtune.ops import Table
from mmtune.selector.ranker import Ranking

EFFORTS = ("quick", "normal", "exhaustive")
TOP = 8
EXPLORE = 2
"""Random configs that `normal` adds, so that the next model also sees some that this one dislikes."""
FIRST_SAMPLES, SAMPLES = 3, 9
CLEAR_LOSS = 1.25
"""A config this many times slower than the best stops after its first samples."""
SECOND_LOOKS, SECOND_LOOK_BAND = 3, 1.8
DISTURBED = 1.15
"""Interference only adds time, so of two runs of one config that differ by this factor, the slower is dropped."""
FINALISTS, FINAL_ROUNDS, FINAL_BAND = 4, 5, 1.1

Measure = Callable[[int, int], list[float]]
"""From a candidate's place in the ranking and a count, to that many new samples in ns; none if it failed."""


def neighbours(candidates: Table, index: int) -> list[int]:
    """One step each way in each parameter, and the first of each other family. Candidates are in order of rank.

    Parameters are tied (a smaller block may need a smaller subblock), so a step takes the nearest value that any
    candidate has, and of those candidates the one that changes least else.
    """
    matrix = np.stack(list(vars(candidates).values()), axis=1)
    kind = 2 * getattr(candidates, "family", np.zeros(len(matrix), int))
    kind = np.where(getattr(candidates, "is_default", 0), -1, kind)
    found = {int(first) for first in np.unique(kind, return_index=True)[1] if kind[first] != kind[index]}
    peers = np.flatnonzero(kind == kind[index])
    changes = (matrix[peers] != matrix[index]).sum(axis=1)
    for gaps in (matrix[peers] - matrix[index]).T:
        for steps in (gaps, -gaps):
            if (steps > 0).any():
                nearest = np.flatnonzero(steps == steps[steps > 0].min())
                found.add(int(peers[nearest[np.argmin(changes[nearest])]]))
    return sorted(found)


@dataclass
class Search:
    ranking: Ranking
    measure: Measure
    budget: int | None = None
    """The most configs to try."""
    samples: dict[int, list[float]] = field(default_factory=dict)
    """The verdict on each config that was tried: the samples that count, without those of disturbed runs."""
    on_verdict: Callable[[int, list[float]], None] | None = None
    """Told a config's place and the samples that count, each time that the search has timed it."""
    _best_ns: float | None = field(default=None, init=False)
    """The fastest median so far, or None if it must be worked out again."""

    def run(self, effort: str, seed: int = 0) -> "Search":
        count = len(self.ranking.time_ns)
        defaults = np.flatnonzero(getattr(self.ranking.candidates, "is_default", 0))[:1].tolist()
        self.try_all([*range(min(1, count)), *defaults, *range(count if effort == "exhaustive" else min(TOP, count))])
        if effort == "normal":
            while self.leaders() and self._climb():
                pass
            untried = np.setdiff1d(np.arange(max(count // 4, min(count, 4 * TOP))), list(self.samples))
            self.try_all(np.random.default_rng(seed).permutation(untried)[:EXPLORE].tolist())
            while self.leaders() and self._climb():
                pass
        for _ in range(SECOND_LOOKS):  # a busy moment can make a good config look like a loser
            for index in self.within(SECOND_LOOK_BAND):
                self._time_again(index)
        self.retime(self.within(FINAL_BAND)[:FINALISTS])
        return self

    def try_all(self, indices: Iterable[int]) -> None:
        """Time each config that has not been tried, within the budget."""
        best_ns = self._best_ns
        if best_ns is None:
            best_ns = min((median(samples) for samples in self.samples.values() if samples), default=np.inf)
        for index in indices:
            if index in self.samples or len(self.samples) == self.budget:
                continue
            samples = self.measure(index, FIRST_SAMPLES)
            if samples and min(samples) < CLEAR_LOSS * best_ns:
                more = self.measure(index, SAMPLES - FIRST_SAMPLES)
                samples = more and samples + more
            self._keep(index, samples)
            best_ns = min(best_ns, median(samples or [np.inf]))
        self._best_ns = best_ns

    def _keep(self, index: int, samples: list[float]) -> None:
        self.samples[index] = samples
        self._best_ns = None
        if self.on_verdict:
            self.on_verdict(index, samples)

    def _climb(self) -> bool:
        """Try the best's neighbours, the most promising first, until one is faster. Whether one was."""
        best = self.leaders()[0]
        for index in neighbours(self.ranking.candidates, best):
            self.try_all([index])
            if self.samples.get(index) and is_faster(self.samples[index], self.samples[best]):
                return True
        return self.leaders()[0] != best

    def leaders(self) -> list[int]:
        """What was timed, fastest first."""
        return sorted(
            (index for index, samples in self.samples.items() if samples), key=lambda i: median(self.samples[i])
        )

    def within(self, band: float) -> list[int]:
        leaders = self.leaders()
        return [i for i in leaders if median(self.samples[i]) < band * median(self.samples[leaders[0]])]

    def retime(self, indices: list[int], afresh: bool = False) -> None:
        """In turns, so that a drift in clock or temperature falls on all alike."""
        for turn in range(FINAL_ROUNDS if len(indices) > 1 else 0):
            for index in indices:
                self._time_again(index, forget=afresh and not turn)

    def _time_again(self, index: int, forget: bool = False) -> None:
        before = self.samples[index]
        more = before and self.measure(index, FIRST_SAMPLES)
        if forget or not more or median(more) * DISTURBED < median(before):
            self._keep(index, more)
        elif median(more) < DISTURBED * median(before):
            self._keep(index, before + more)
        else:  # the new run was the disturbed one
            self._keep(index, before)


def winner(timed: list[tuple[dict[str, Any], list[float]]], space_size: int) -> dict[str, Any]:
    """What a measured pick rests on, from configs and their samples. The default wins any tie that it is in."""
    order = sorted(timed, key=lambda each: median(each[1]))
    tied = [each for each in order if not is_faster(order[0][1], each[1])]
    config, samples = next((each for each in tied if each[0].get("family") == "default"), order[0])
    facts = {"time_ns": median(samples), "noise": noise(samples, samples), "ties": len(tied) - 1}
    return {"config": config, **facts, "timed": len(timed), "space_size": space_size}
