"""The figures in docs/results.md that `mmtune evaluate` does not print: `python benchmarks/silicon.py DATA [PLOT]`."""

import json
import sys
from pathlib import Path

import numpy as np
import polars as pl
from matplotlib.figure import Figure

from mmtune import ops, store
from mmtune.learn import dataset, evaluate, train
from mmtune.measure.search import winner
from mmtune.ops.base import ABOUT_VALUES
from mmtune.selector import ranker, settings
from mmtune.sweep import run, runners
from mmtune.sweep.supervisor import Target

OP, LLAMA, NOISE = ops.get("matmul"), "ttmetal_oob_bh", 0.023


def problem_of(text):
    return OP.problem_type(**json.loads(text))


def llama(rows, plot):
    found = evaluate.problems(rows.filter(source=LLAMA)).drop_nulls("default")
    found = found.with_columns(ratio=pl.col("default_ns") / pl.col("pick_ns")).sort("ratio")
    default_ms, pick_ms = found["default_ns"].sum() / 1e6, found["pick_ns"].sum() / 1e6
    print(f"Llama, {len(found)} shapes: default {default_ms:.1f} ms, pick {pick_ms:.1f} ms", end=", ")
    print(f"{default_ms / pick_ms:.2f}x summed;")
    print(
        "  by shape: least {:.2f}x, median {:.2f}x, most {:.2f}x".format(*np.percentile(found["ratio"], [0, 50, 100]))
    )
    if plot:
        figure = Figure(figsize=(9, 3.6), layout="constrained")
        times, ratios = figure.subplots(1, 2)
        times.loglog(found["default_ns"] / 1e3, found["pick_ns"] / 1e3, ".")
        times.axline((100, 100), (1000, 1000), color="black", linewidth=0.7)
        times.set(xlabel="ttnn's default (µs)", ylabel="mmtune's choice (µs)")
        ratios.bar(range(len(found)), found["ratio"], width=1)
        ratios.axhline(1, color="black", linewidth=0.7)
        ratios.set(xlabel="shapes, sorted", ylabel="speed-up")
        figure.suptitle("Llama matmuls measured on Blackhole; mmtune chooses among the timed configs")
        figure.savefig(plot, dpi=110, metadata={"Software": None})


def search(stored, data, folds, models):
    """`normal` effort by replay, each problem with the model of the fold that left its shape out."""
    fold_of = dict(zip(data.column("problem_id"), folds, strict=True))
    for budget in (16, None):
        scores, counts = [], []
        for part in stored.filter(pl.len().over("problem_id") >= 20).partition_by("problem_id"):
            model, problem, rows = models[fold_of[part["problem_id"][0]]], problem_of(part["problem"][0]), {}
            runner = runners.Replay(OP, Target("p150", "replay"), model, part.to_dicts(), NOISE)
            run.sweep(runner, problem, "", run.Effort("normal", budget), rows, lambda: None)
            found = winner([(json.loads(config), row["samples_ns"]) for config, row in rows.items()], 0)["config"]
            scores.append(
                min(runner.recorded_ns(json.loads(key)) for key in runner.outcomes) / runner.recorded_ns(found)
            )
            counts.append(len(rows))
        print(f"search, at most {budget}: {evaluate.geomean(scores):.4f} of the best on {len(scores)} problems", end="")
        print(f" (worst {min(scores):.3f}); configs timed: median {np.median(counts):.0f}, most {max(counts)}")


def winners(stored):
    """Where the fastest of each problem with several configs stands in the shipped artifact's space."""
    places = []
    for row in (
        stored.filter(pl.len().over("problem_id") > 1).sort("time_ns").unique("problem_id", keep="first").to_dicts()
    ):
        p, chip = problem_of(row["problem"]), store.chip_of_row(row)
        space = OP.space(p, chip, ignoring=ABOUT_VALUES)
        ranked = ranker.rank(OP, settings.artifact_for(OP.name, chip.arch), p, chip, space).candidates
        same = np.all(
            [getattr(ranked, k) == v for k, v in OP.identity(p, chip, json.loads(row["config"])).items()], axis=0
        )
        places.append(same.argmax() / len(same) if same.any() else np.nan)
    held = np.isfinite(places).mean()
    print(f"winners: {held:.1%} of {len(places)} in the space, median place {np.nanmedian(places):.2%}")


def main(folder, plot=None):
    stored = store.read([Path(folder)], OP.name)
    data = dataset.of(OP, stored)
    folds = evaluate.folds_by_shape(data.column("shape"), seed=0)
    models, columns = (
        [train.fit(data.take(folds != n), train.Recipe()) for n in range(evaluate.FOLDS)],
        np.empty((2, len(data))),
    )
    for number, model in enumerate(models):
        columns[:, folds == number] = train.predict(data.take(folds == number), model)
    llama(evaluate.with_predictions(data, *columns, columns[0]), plot)
    search(stored, data, folds, models)
    winners(stored)


if __name__ == "__main__":
    main(*sys.argv[1:])
