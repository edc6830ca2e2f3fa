"""Predicted time: the cost model's estimate, times the trees' correction. Training uses the same functions."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mmtune.errors import InputError
from mmtune.ops import Chip, Op, Table
from mmtune.ops.table import Array
from mmtune.selector.artifact import Artifact

SHORTLIST = 128
"""Only this many of the best estimates may be picked. It bounds both the trees' cost and their optimism."""
DEFAULT_MARGIN = 0.02
"""The library's own choice is kept unless another is predicted faster by this share."""
NEAR, FAR = 1.5, 3.0
"""Distances from the nearest timed problem at which the trees start to fade, and have no say."""
OTHER_CHIP = 1.0
"""The distance between one problem on two chips."""


def untrained(op: Op[Any], arch: str) -> Artifact:
    """The cost model with its priors, and no trees."""
    return Artifact(op.name, {arch: {}})


def estimate(op: Op[Any], artifact: Artifact, arch: str, x: Table) -> Table:
    priors = {name: constant.on(arch) for name, constant in op.constants.items()}
    return op.estimate(x, Table(**(priors | artifact.constants[arch])))


def feature_matrix(op: Op[Any], names: Sequence[str], x: Table, estimate: Table) -> Array:
    columns = op.features(x, estimate)
    if missing := [name for name in names if name not in columns]:
        raise InputError(f"the artifact uses a feature, {missing[0]}, that this mmtune lacks; upgrade or retrain")
    matrix = np.empty((len(x), len(names)), dtype=np.float32)
    for index, name in enumerate(names):
        matrix[:, index] = columns[name]
    return matrix


def distance(artifact: Artifact, arch: str, position: Sequence[float]) -> float:
    """How far a problem is from the nearest one that was timed."""
    nearest = (
        ((positions - np.asarray(position, dtype=np.float32)) ** 2).sum(axis=1).min() + (other != arch) * OTHER_CHIP**2
        for other, positions in artifact.coverage.items()
    )
    return float(min(nearest, default=np.inf)) ** 0.5  # type: ignore[no-any-return]


def corrected(op: Op[Any], artifact: Artifact, x: Table, estimate: Table, distances: Any) -> Array:
    """Predicted time in ns, never below the op's roofline."""
    # Far from the data the physics is the better guide, if the op has any.
    trust = np.clip((FAR - distances) / (FAR - NEAR), 0, 1) if op.constants else 1
    correction = artifact.trees(feature_matrix(op, artifact.features, x, estimate))
    time_ns: Array = np.maximum(estimate.time_ns * np.exp(trust * correction), op.floor_ns(estimate))
    return time_ns


def preference(op: Op[Any], candidates: Table, time_ns: Array) -> Array:
    """What candidates are ordered by: predicted time, with the default's margin."""
    return np.where(op.is_default(candidates), (1 - DEFAULT_MARGIN) * time_ns, time_ns)


@dataclass(frozen=True)
class Ranking:
    """Candidates from best to worst."""

    candidates: Table
    time_ns: Array
    terms: Table
    distance: float


def rank(op: Op[Any], artifact: Artifact, problem: Any, chip: Chip, candidates: Table, whole: bool = True) -> Ranking:
    """The shortlist in order, then, if `whole`, the other candidates in theirs."""
    x = op.work(Table(**op.facts(problem, chip)) | candidates)
    terms = estimate(op, artifact, chip.arch, x)
    far = distance(artifact, chip.arch, op.position(problem))
    listed = np.full(len(candidates), not op.constants) | op.is_default(candidates)
    listed[np.argsort(terms.time_ns, kind="stable")[:SHORTLIST]] = True
    if not whole:
        rows = np.flatnonzero(listed)
        candidates, x, terms, listed = candidates.take(rows), x.take(rows), terms.take(rows), listed[rows]
    time_ns = corrected(op, artifact, x, terms, far)
    order = np.lexsort((terms.time_ns, preference(op, candidates, time_ns), ~listed))
    return Ranking(candidates.take(order), time_ns[order], terms.take(order), far)
