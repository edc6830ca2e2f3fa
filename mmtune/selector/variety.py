"""Choose a few good candidates that are unlike each other, since near copies of one config take the same time."""

import numpy as np

from mmtune.ops.base import Families
from mmtune.selector.ranker import Ranking

CONSIDERED = 2048
"""Only this many of the best-ranked candidates are looked at."""
COPY_PENALTY = 0.15
"""An exact copy of a chosen candidate would count as this much slower, and a like one as a part of that."""


def varied(op: Families, ranking: Ranking, count: int, first: int = 0) -> list[int]:
    """Return `count` places in the ranking: `first`, and then always the best for how little it resembles those."""
    leaders = ranking.candidates.take(slice(max(CONSIDERED, first + 1)))
    # The ranking is cautious, so a later candidate may be predicted faster. It then counts as equal to those before it.
    time_ns = np.maximum.accumulate(ranking.time_ns[: len(leaders)])
    likeness = np.zeros(len(leaders))
    chosen = [first]
    while len(chosen) < min(count, len(leaders)):
        likeness = likeness + op.likeness(leaders, chosen[-1])
        likeness[chosen[-1]] = np.inf
        chosen.append(int(np.argmin(time_ns * (1 + COPY_PENALTY * likeness))))
    return chosen
