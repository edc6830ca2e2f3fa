"""Quality on unseen shapes, beside the baselines. Measured and modelled rows are never pooled."""

import json
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from mmtune.learn.calibrate import on_host, overheads_of
from mmtune.learn.dataset import Dataset
from mmtune.learn.train import Recipe, fit, predict
from mmtune.ops.table import Array
from mmtune.selector.artifact import Artifact
from mmtune.selector.ranker import preference

FOLDS = 5
DENSE = 5
"""Explicit configs that a problem needs to count in the headline figures."""
TOP_K = 10
BOOTSTRAP_DRAWS = 400
WORST = 8
SLOWER = 1.05
MLIR_NOTE = "tt-mlir rule's pick"
Progress = Callable[[list[Any]], Iterable[Any]]


def folds_by_shape(shapes: Array, seed: int) -> Array:
    distinct, inverse = np.unique(shapes, return_inverse=True)
    return np.asarray((np.random.default_rng(seed).permutation(len(distinct)) % FOLDS)[inverse])


def held_out(
    data: Dataset, model: Artifact, recipe: Recipe, by_source: bool = False, progress: Progress = iter
) -> pl.DataFrame:
    """The rows with predictions from a model that never saw their shape, or with `by_source` their source.

    `model` scores what it was not trained on. The rest is scored by models refitted without it, constants and all.
    """
    shapes = data.column("shape")
    seen = np.isin(shapes, model.shapes)
    if by_source:
        fold = np.unique(data.column("source").astype(str), return_inverse=True)[1]
    else:
        fold = np.where(seen, folds_by_shape(shapes, recipe.seed), -1)
    columns = np.empty((3, len(data)))
    for number in progress(np.unique(fold).tolist()):
        test = fold == number
        if number < 0:
            scorer = model
        elif test.all():  # nothing is left to learn from
            scorer = recipe.base or replace(Artifact(model.op, {}), features=model.features)
        else:
            scorer = fit(data.take(~test), recipe)
        part = data.take(test)
        predicted, estimated = predict(part, scorer)
        columns[:, test] = predicted, estimated, on_host(predicted, *overheads_of(part, scorer.overheads))[0]
    return with_predictions(data, *columns)


def method(data: Dataset, model: Artifact, recipe: Recipe, by_source: bool) -> str:
    """What `held_out` does with these rows, in words. Refitted models speak for `model` only if made as it was."""
    own = 0 if by_source else int((~np.isin(data.column("shape"), model.shapes)).sum())
    if own == len(data):
        return "The model itself scores every row, since it was trained on none of these shapes."
    words = [
        "Each source is scored by a model fitted without it."
        if by_source
        else f"The {len(data) - own:,} rows whose shapes the model was trained on are scored by {FOLDS} models, each "
        f"fitted to this data without a fifth of the shapes. The model itself scores {f'{own:,}' if own else 'none'}."
    ]
    if recipe.base:
        words.append("The artifact that training started from may have seen some.")
    elif model.provenance.get("has_base") or len(data) < model.provenance.get("measured_rows", 0):
        words.append("The model was trained on more than this data, so those scores say little about it.")
    return " ".join(words)


def with_predictions(data: Dataset, predicted: Array, estimated: Array, on_clock: Array) -> pl.DataFrame:
    return data.rows.with_columns(
        predicted_ns=predicted,
        # What the source's clock would show: the only figure that can be held against a host timing.
        on_clock_ns=on_clock,
        ours=preference(data.op, data.x, predicted),
        physics=estimated,
        explicit=~data.op.is_default(data.x),
        safe=pl.Series(_safe(data)),
    )


def _safe(data: Dataset) -> Array:
    """Rows that break no hazard rule. The others can't be picked, so they can't be the best either."""
    safe, groups = np.ones(len(data), dtype=bool), data.groups()
    starts = np.flatnonzero(np.diff(groups, prepend=-1)).tolist()
    for start, end in zip(starts, [*starts[1:], len(data)], strict=True):
        if not data.rows["fingerprint"][start] and end - start > 1:  # our own sweeps never run a hazard
            problem, chip = data.case(start)
            safe[start:end] = data.op.valid(problem, chip, data.x.take(slice(start, end)), kind="hazard")
    return safe


def problems(rows: pl.DataFrame) -> pl.DataFrame:
    """One row for each problem with a choice to make. Each score is the best time over the time of a choice."""
    time_ns, best = pl.col("time_ns"), pl.col("time_ns").min()
    in_order = time_ns.sort_by("ours", "physics", maintain_order=True)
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
            physics=best / time_ns.sort_by("physics", maintain_order=True).first(),
            physics3=best / time_ns.sort_by("physics", maintain_order=True).head(3).min(),
            default=best / default,
            random=(best / time_ns).log().mean().exp(),
            mlir=best / mlir,
        )
        .filter(pl.col("configs") > 1)
    )


def geomean(scores: Any) -> float:
    return float(np.exp(np.log(np.asarray(scores)).mean()))


def _scores(top1: pl.Series, top3: pl.Series | None = None) -> dict[str, Any]:
    scores = top1.drop_nulls().to_numpy()
    if not len(scores):
        return {"problems": 0}
    rng = np.random.default_rng(0)
    draws = [geomean(rng.choice(scores, len(scores))) for _ in range(BOOTSTRAP_DRAWS)]
    return {
        "problems": len(scores),
        "top1": geomean(scores),
        "top1_interval": np.percentile(draws, [2.5, 97.5]).tolist(),
        "top3": None if top3 is None else geomean(top3),
        "within_5_percent": float((scores >= 1 / SLOWER).mean()),
        "worst": float(scores.min()),
    }


def _median_error(rows: pl.DataFrame) -> float | None:
    return None if rows.is_empty() else float(np.median(np.abs((rows["on_clock_ns"] / rows["time_ns"]).to_numpy() - 1)))


def summary(rows: pl.DataFrame, describe: Callable[[str], str]) -> dict[str, Any]:
    """The figures for rows of one kind, measured or modelled."""
    every = problems(rows)
    dense = every.filter(pl.col("explicit") >= DENSE)
    headline = dense if len(dense) else every
    with_default = every.drop_nulls("default")
    searched = every.filter(pl.col("source").is_in(rows.filter(detail=MLIR_NOTE)["source"].unique().to_list()))

    def by(column: str) -> dict[str, Any]:
        return {
            name: _scores(*(headline.filter(pl.col(column) == name)[k] for k in ("top1", "top3")))
            | {"rows": len(part), "median_error": _median_error(part)}
            for (name,), part in sorted(rows.partition_by(column, as_dict=True).items())
        }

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
        "against_tt_mlir": {"mmtune": _scores(searched["top1"]), "tt_mlir": _scores(searched["mlir"])},
        "by_chip": by("arch"),
        "by_family": by("family"),
        "by_source": by("source"),
        "worst_problems": [
            {"problem": describe(row["problem"]), "source": row["source"], "top1": row["top1"]}
            for row in headline.sort("top1", "problem_id").head(WORST).to_dicts()
        ],
    }


def report(data: Dataset, rows: pl.DataFrame, method: str) -> dict[str, Any]:
    def describe(problem: str) -> str:
        return str(data.op.problem_type(**json.loads(problem)))

    kinds = {"measured": rows.filter("measured"), "modelled": rows.filter(~pl.col("measured"))}
    return {"op": data.op.name, "method": method} | {
        k: summary(v, describe) if len(v) else None for k, v in kinds.items()
    }
