"""Quality on unseen shapes, beside the baselines. Measured and modelled rows are never pooled."""

import json
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
import polars as pl

from mmtune.importers.tables import MLIR_NOTE
from mmtune.learn.calibrate import on_host, overheads_of
from mmtune.learn.dataset import Dataset
from mmtune.learn.train import Predictions, Recipe, fit, predict
from mmtune.ops.table import Array
from mmtune.selector.artifact import Artifact
from mmtune.selector.ranker import preference

ROW_KINDS = ("measured", "modelled")
FOLDS = 5
DENSE = 5
"""The number of explicit configs that a problem needs to count in the headline figures."""
TOP_K = 10
"""Top-k is reported for each k up to this."""
BOOTSTRAP_DRAWS = 400
WORST = 8
"""The number of worst problems that a summary lists."""
SLOWER = 1.05
"""A time counts as slower than another if their ratio is above this."""

_INTERVAL_PERCENTILES = (2.5, 97.5)
_UNSEEN = -1
"""The fold of the rows whose shapes the model was not trained on."""

Progress: TypeAlias = Callable[[list[Any]], Iterable[Any]]
Scores: TypeAlias = dict[str, Any]
"""How near the best time one way of picking gets, as JSON."""
Summary: TypeAlias = dict[str, Any]
"""All the figures for one kind of row, as JSON."""
Report: TypeAlias = dict[str, Any]
"""The op, the method, and a Summary or None for each of ROW_KINDS."""


def folds_by_shape(shapes: Array, seed: int) -> Array:
    """Give each row a fold at random, such that rows of one shape share a fold."""
    distinct, index_in_distinct = np.unique(shapes, return_inverse=True)
    fold_of_shape = np.random.default_rng(seed).permutation(len(distinct)) % FOLDS
    return np.asarray(fold_of_shape[index_in_distinct])


def held_out(
    data: Dataset, model: Artifact, recipe: Recipe, by_source: bool = False, progress: Progress = iter
) -> pl.DataFrame:
    """Return the rows with predictions from a model that never saw their shape, or with `by_source` their source.

    `model` scores what it was not trained on. The rest is scored by models refitted without it, constants and all.
    """
    shapes = data.column("shape")
    seen = np.isin(shapes, model.shapes)
    if by_source:
        _, fold = np.unique(data.column("source").astype(str), return_inverse=True)
    else:
        fold = np.where(seen, folds_by_shape(shapes, recipe.seed), _UNSEEN)

    found = Predictions(np.empty(len(data)), np.empty(len(data)), np.empty(len(data)))
    on_clock_ns = np.empty(len(data))
    for number in progress(np.unique(fold).tolist()):
        test = fold == number
        if number == _UNSEEN:
            scorer = model
        elif test.all():  # nothing is left to learn from
            scorer = recipe.base or replace(Artifact(model.op, {}), features=model.features)
        else:
            scorer = fit(data.take(~test), recipe)
        part = data.take(test)
        for column, values in zip(found, predict(part, scorer), strict=True):
            column[test] = values
        on_clock_ns[test] = on_host(found.predicted_ns[test], *overheads_of(part, scorer.overheads))[0]
    return with_predictions(data, found, on_clock_ns)


def method(data: Dataset, model: Artifact, recipe: Recipe, by_source: bool) -> str:
    """Say what `held_out` does with these rows. Refitted models speak for `model` only if made as it was."""
    unseen_rows = 0
    if not by_source:
        unseen_rows = int((~np.isin(data.column("shape"), model.shapes)).sum())
    if unseen_rows == len(data):
        return "The model itself scores every row, since it was trained on none of these shapes."

    if by_source:
        words = ["Each source is scored by a model fitted without it."]
    else:
        unseen_count = f"{unseen_rows:,}" if unseen_rows else "none"
        words = [
            f"The {len(data) - unseen_rows:,} rows whose shapes the model was trained on are scored by {FOLDS} models, "
            f"each fitted to this data without a fifth of the shapes. The model itself scores {unseen_count}."
        ]
    if recipe.base:
        words.append("The artifact that training started from may have seen some.")
    elif model.provenance.get("has_base") or len(data) < model.provenance.get("measured_rows", 0):
        words.append("The model was trained on more than this data, so those scores say little about it.")
    return " ".join(words)


def with_predictions(data: Dataset, predictions: Predictions, on_clock: Array) -> pl.DataFrame:
    """Return the rows with the predicted times in ns, and the other columns that `problems` reads."""
    return data.rows.with_columns(
        predicted_ns=predictions.predicted_ns,
        spread=predictions.spread,
        # What the source's clock would show: the only figure that can be held against a host timing.
        on_clock_ns=on_clock,
        ours=preference(data.op, data.x, predictions.predicted_ns, predictions.spread),
        physics=predictions.estimated_ns,
        explicit=~data.op.is_default(data.x),
        safe=pl.Series(_safe(data)),
    )


def _safe(data: Dataset) -> Array:
    """Mark the rows that break no hazard rule. The others can't be picked, so they can't be the best either."""
    safe = np.ones(len(data), dtype=bool)
    starts = np.flatnonzero(np.diff(data.groups(), prepend=-1)).tolist()
    ends = [*starts[1:], len(data)]
    for start, end in zip(starts, ends, strict=True):
        if not data.rows["fingerprint"][start] and end - start > 1:  # our own sweeps never run a hazard
            problem, chip = data.case(start)
            safe[start:end] = data.op.valid(problem, chip, data.x.take(slice(start, end)), kind="hazard")
    return safe


def problems(rows: pl.DataFrame) -> pl.DataFrame:
    """Return a row for each problem with a choice to make. Each score is the best time over the time of a choice."""
    time_ns = pl.col("time_ns")
    best = time_ns.min()
    in_order = time_ns.sort_by("ours", "physics", maintain_order=True)
    in_cost_model_order = time_ns.sort_by("physics", maintain_order=True)
    default = time_ns.filter(pl.col("family") == "default").min()
    mlir = pl.coalesce(time_ns.filter(pl.col("detail") == MLIR_NOTE).min(), best)
    return (
        rows.filter("safe")
        .group_by("problem_id", maintain_order=True)
        .agg(
            pl.col("arch", "source", "problem").first(),
            *((best / in_order.head(k).min()).alias(f"top{k}") for k in range(1, TOP_K + 1)),
            configs=pl.len(),
            explicit=pl.col("config").filter("explicit").n_unique(),
            family=pl.col("family").sort_by("time_ns").first(),
            pick_ns=in_order.first(),
            default_ns=default,
            physics=best / in_cost_model_order.first(),
            physics3=best / in_cost_model_order.head(3).min(),
            default=best / default,
            random=(best / time_ns).log().mean().exp(),
            mlir=best / mlir,
        )
        .filter(pl.col("configs") > 1)
    )


def geomean(scores: Any) -> float:
    """Return the geometric mean of a list, an array or a series."""
    return float(np.exp(np.log(np.asarray(scores)).mean()))


def _scores(top1: pl.Series, top3: pl.Series | None = None) -> Scores:
    """Sum up the problems' scores, with a bootstrap interval for top-1."""
    scores = top1.drop_nulls().to_numpy()
    if not len(scores):
        return {"problems": 0}
    rng = np.random.default_rng(0)
    draws = [geomean(rng.choice(scores, len(scores))) for _ in range(BOOTSTRAP_DRAWS)]
    return {
        "problems": len(scores),
        "top1": geomean(scores),
        "top1_interval": np.percentile(draws, _INTERVAL_PERCENTILES).tolist(),
        "top3": None if top3 is None else geomean(top3),
        "within_5_percent": float((scores >= 1 / SLOWER).mean()),
        "worst": float(scores.min()),
    }


def _median_error(rows: pl.DataFrame) -> float | None:
    """Return the median relative error of the predicted times, or None if there are no rows."""
    if rows.is_empty():
        return None
    ratios = (rows["on_clock_ns"] / rows["time_ns"]).to_numpy()
    return float(np.median(np.abs(ratios - 1)))


def _scores_by(column: str, rows: pl.DataFrame, headline: pl.DataFrame) -> dict[str, Scores]:
    """Score the headline problems, and count the rows, for each value of a column."""
    groups = {}
    for (name,), group_rows in sorted(rows.partition_by(column, as_dict=True).items()):
        group_problems = headline.filter(pl.col(column) == name)
        scores = _scores(group_problems["top1"], group_problems["top3"])
        groups[name] = scores | {"rows": len(group_rows), "median_error": _median_error(group_rows)}
    return groups


def summary(rows: pl.DataFrame, describe: Callable[[str], str]) -> Summary:
    """Return the figures for rows of one kind, measured or modelled."""
    every = problems(rows)
    dense = every.filter(pl.col("explicit") >= DENSE)
    headline = dense if len(dense) else every
    with_default = every.drop_nulls("default")
    mlir_sources = rows.filter(detail=MLIR_NOTE)["source"].unique().to_list()
    with_mlir = every.filter(pl.col("source").is_in(mlir_sources))
    return {
        "rows": len(rows),
        "least_explicit_configs": DENSE if len(dense) else 0,
        **_scores(headline["top1"], headline["top3"]),
        "top_k": [geomean(headline[f"top{k}"]) for k in range(1, TOP_K + 1)] if len(headline) else [],
        "baselines": {
            "default": _scores(headline["default"]),
            "random": _scores(headline["random"]),
            "cost_model": _scores(headline["physics"], headline["physics3"]),
        },
        "few_configs_with_default": _scores(with_default.filter(pl.col("explicit") < DENSE)["top1"]),
        "median_error": _median_error(rows),
        "median_error_device_timed": _median_error(rows.filter(clock="")),
        "against_default": {
            "problems": len(with_default),
            "speed_up": geomean(with_default["top1"] / with_default["default"]) if len(with_default) else None,
            "over_5_percent_slower": int((with_default["pick_ns"] > SLOWER * with_default["default_ns"]).sum()),
        },
        "against_tt_mlir": {"mmtune": _scores(with_mlir["top1"]), "tt_mlir": _scores(with_mlir["mlir"])},
        "by_chip": _scores_by("arch", rows, headline),
        "by_family": _scores_by("family", rows, headline),
        "by_source": _scores_by("source", rows, headline),
        "worst_problems": [
            {"problem": describe(row["problem"]), "source": row["source"], "top1": row["top1"]}
            for row in headline.sort("top1", "problem_id").head(WORST).to_dicts()
        ],
    }


def report(data: Dataset, rows: pl.DataFrame, method: str) -> Report:
    """Sum up the measured and the modelled rows, each kind by itself."""

    def describe(problem: str) -> str:
        return str(data.op.problem_type(**json.loads(problem)))

    result: Report = {"op": data.op.name, "method": method}
    for kind in ROW_KINDS:
        rows_of_kind = rows.filter(measured=kind == "measured")
        result[kind] = summary(rows_of_kind, describe) if len(rows_of_kind) else None
    return result
