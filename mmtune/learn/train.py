"""Train a model: calibrate the cost model, then fit the ranker to what it gets wrong."""

from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from mmtune.learn.boost import ROUNDS, boost, frozen
from mmtune.learn.calibrate import calibrate
from mmtune.learn.dataset import Dataset
from mmtune.ops import Table
from mmtune.ops.table import Array
from mmtune.selector import ranker
from mmtune.selector.artifact import Artifact
from mmtune.selector.trees import Trees

MODELLED_WEIGHT = 0.02
OLD_BUILD_WEIGHT = 0.25
"""Of rows from other builds, when there are measurements from the installed one."""
SUPERSEDED_WEIGHT = 0.01
BASE_FIRMNESS = 5.0
"""How much more a base artifact's constants are believed than the priors."""
MAX_COVERAGE = 4000


@dataclass(frozen=True)
class Recipe:
    """What a model is made from, besides the data."""

    seed: int = 0
    base: Artifact | None = None
    """An artifact to start from. Its trees are kept, and new ones are added."""


def fit(data: Dataset, recipe: Recipe) -> Artifact:
    op, base, measured = data.op, recipe.base, data.column("measured")
    current = measured & (data.rows["fingerprint"] == op.fingerprint()).to_numpy() & bool(op.fingerprint())
    importance = np.where(measured, np.where(current | ~current.any(), 1, OLD_BUILD_WEIGHT), MODELLED_WEIGHT)
    if current.any():  # an older timing of what has been timed again says nothing more
        again = (
            data.rows.with_columns(new=current)
            .select(pl.col("new").any().over("problem", "config", "board"))["new"]
            .to_numpy()
        )
        importance = np.where(again & ~current, SUPERSEDED_WEIGHT, importance)
    model = base or Artifact(op.name, {})
    model = replace(model, constants={arch: {} for arch, _ in data.by_arch()} | model.constants)
    if base is None:
        first = data.x.take(slice(1))
        names = list(op.features(first, ranker.estimate(op, model, data.rows["arch"][0], first)))
        model = replace(model, features=names)

    # The cost model learns nothing from its own output, so modelled rows calibrate only where there is nothing else.
    evidence = measured if measured.any() or base else ~measured
    if evidence.any():
        timed = data.take(evidence)
        correction = model.trees(_estimates_and_features(timed, model)[1]) if base else np.zeros(len(timed))
        model = calibrate(timed, model, importance[evidence], correction, BASE_FIRMNESS if base else 1)

    estimate_ns, features = _estimates_and_features(data, model)
    if not op.constants and base is None:  # with no cost model, start from the typical time
        model = replace(model, trees=_constant_tree(float(np.median(np.log(data.column("time_ns") / estimate_ns)))))
    estimate_ns = estimate_ns * np.exp(model.trees(features))
    rounds = ROUNDS // 3 if base else ROUNDS
    booster = boost(data, features, model.features, estimate_ns, model.overheads, importance, recipe.seed, rounds)
    return replace(
        model,
        trees=model.trees + frozen(booster),
        fingerprint=op.fingerprint(),
        provenance=_provenance(data, recipe),
        held_out={},
        coverage=_coverage(data.take(evidence), model),
        shapes=np.unique(np.concatenate([model.shapes, data.column("shape")])),
    )


def predict(data: Dataset, model: Artifact) -> tuple[Array, Array]:
    """Each row's device time in ns: as the runtime predicts it, and by the cost model alone."""
    predicted, estimated = np.empty(len(data)), np.empty(len(data))
    for arch, mask in data.by_arch():
        known = model if arch in model.constants else replace(model, constants={arch: {}})
        x = data.x.take(mask)
        positions, inverse = np.unique(data.positions[mask], axis=0, return_inverse=True)
        distances = np.array([ranker.distance(model, arch, position) for position in positions])[inverse.ravel()]
        terms = ranker.estimate(data.op, known, arch, x)
        predicted[mask], estimated[mask] = ranker.corrected(data.op, known, x, terms, distances), terms.time_ns
    return predicted, estimated


def _estimates_and_features(data: Dataset, model: Artifact) -> tuple[Array, Array]:
    estimate_ns, features = np.empty(len(data)), np.empty((len(data), len(model.features)), dtype=np.float32)
    for arch, mask in data.by_arch():
        for rows in np.array_split(np.flatnonzero(mask), mask.sum() // 50_000 + 1):
            x: Table = data.x.take(rows)
            terms = ranker.estimate(data.op, model, arch, x)
            estimate_ns[rows], features[rows] = terms.time_ns, ranker.feature_matrix(data.op, model.features, x, terms)
    return estimate_ns, features


def _constant_tree(value: float) -> Trees:
    return Trees(*[np.zeros(1, np.int32)] * 3, np.array([np.inf]), np.array([value]))  # type: ignore[call-arg]


def _coverage(data: Dataset, model: Artifact) -> dict[str, Array]:
    coverage = dict(model.coverage)
    for arch, mask in data.by_arch():
        positions = np.round(data.positions[mask] * 4) / 4
        positions = np.unique(np.concatenate([coverage.get(arch, positions[:0]), positions]), axis=0)
        coverage[arch] = positions[:: len(positions) // MAX_COVERAGE + 1]
    return coverage


def _provenance(data: Dataset, recipe: Recipe) -> dict[str, object]:
    before = recipe.base.provenance if recipe.base else {}
    sources = dict(before.get("sources", {}))
    for source, measured, count in data.rows.group_by("source", "measured").agg(pl.len()).sort("source").iter_rows():
        name = f"{source} ({'measured' if measured else 'modelled'})"
        sources[name] = max(count, sources.get(name, 0))
    totals = {
        kind: sum(n for name, n in sources.items() if name.endswith(f"({kind})")) for kind in ("measured", "modelled")
    }
    return {
        "seed": recipe.seed,
        "has_base": bool(recipe.base),
        "sources": sources,
        "measured_rows": totals["measured"],
        "modelled_rows": totals["modelled"],
    }
