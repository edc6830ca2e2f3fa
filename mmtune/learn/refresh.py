"""Train a successor to an artifact, and judge the two on the installed build's timings."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import polars as pl

from mmtune.errors import InputError
from mmtune.learn import dataset, evaluate, model
from mmtune.learn.train import Recipe, predict
from mmtune.ops import Op
from mmtune.selector.artifact import Artifact

TOLERANCE = 0.002
"""Of top-1. Less than this is one near-tie falling the other way."""
ERROR_TOLERANCE = 0.01
CLEAR_GAIN = 0.02
"""Of top-1. Picks that are this much faster outweigh a larger error in the predicted times."""


@dataclass(frozen=True)
class Comparison:
    current: dict[str, Any]
    new: dict[str, Any]

    @property
    def no_worse(self) -> bool:
        gain = self.new["top1"] - self.current["top1"]
        times = self.new["median_error"] <= self.current["median_error"] + ERROR_TOLERANCE
        return bool(gain >= -TOLERANCE and (times or gain >= CLEAR_GAIN))

    def lines(self) -> list[str]:
        return [
            f"{name:8} top-1 {s['top1']:.3f}, median error {s['median_error']:.1%}, on {s['problems']} timed problems"
            for name, s in vars(self).items()
        ]


def refreshed(op: Op[Any], rows: pl.DataFrame, current: Artifact, folder: Path) -> Comparison:
    """Leaves the new model in `folder`. Its figures come from folds that did not see a shape's new timings."""
    data, recipe = dataset.of(op, rows), Recipe(base=current)
    judged = (data.rows["measured"] & (data.rows["fingerprint"] == op.fingerprint())).to_numpy()
    if not judged.any():
        raise InputError("nothing was measured on the installed build; sweep with the trace timer")
    new = model.train(op, rows, recipe, folder)
    predicted, estimated = predict(data, current)
    # The current artifact has no overhead for these rows' clock, so neither side is given one.
    scored = evaluate.with_predictions(data, predicted, estimated, predicted), evaluate.held_out(data, new, recipe)
    method = "Folds by shape over the installed build's timings, each starting from the previous artifact."
    reports = [
        evaluate.report(data, each.with_columns(on_clock_ns="predicted_ns").filter(judged), method) for each in scored
    ]
    if not reports[0]["measured"]["problems"]:
        raise InputError("no problem has two timed configs to compare; sweep more")
    model.keep_evaluation(folder, new, reports[1])
    return Comparison(*(report["measured"] for report in reports))
