"""An evaluation's figures as words and tables, for the terminal and the page alike."""

from collections.abc import Mapping
from typing import NamedTuple

from mmtune.learn.evaluate import Scores, Summary

_SCORE_COLUMNS = ["problems", "top-1", "95% interval", "top-3", "within 5%", "worst"]
_BASELINES = {"default": "ttnn's default", "random": "a random pick", "cost_model": "the cost model alone"}


class TextTable(NamedTuple):
    """A table whose cells are ready to be shown."""

    title: str
    header: list[str]
    rows: list[list[str]]


def heading(kind: str, summary: Summary) -> str:
    """Say how many rows of a kind there are, with a caution if they were not measured."""
    count = f"{summary['rows']:,} {kind} rows"
    if kind == "measured":
        return count
    return f"{count}: they come from the cost model, and are no evidence of accuracy or speed"


def notes(summary: Summary) -> list[str]:
    """Describe the error of the predicted times, and the speed-up over the default."""
    error = summary["median_error"]
    device_timed_error = summary["median_error_device_timed"]
    error_line = f"Median error of the predicted time: {error:.1%}."
    if device_timed_error not in (None, error):
        error_line += f" On rows timed on the device alone: {device_timed_error:.1%}."

    default = summary["against_default"]
    if not default["problems"]:
        return [error_line]
    default_line = (
        f"Where the default was timed too ({default['problems']} problems), "
        f"the pick is {default['speed_up']:.2f}x as fast, and over 5% slower in {default['over_5_percent_slower']}."
    )
    return [error_line, default_line]


def tables(summary: Summary) -> list[TextTable]:
    """Return the tables that have any rows, with the headline first."""
    every_table = [
        _headline(summary),
        _other_problems(summary),
        _breakdown("By chip", summary["by_chip"]),
        _breakdown("By family (of the fastest config)", summary["by_family"]),
        _breakdown("By source", summary["by_source"]),
        _worst_problems(summary),
    ]
    return [table for table in every_table if table.rows]


def _headline(summary: Summary) -> TextTable:
    title = "Share of the best time"
    if summary["least_explicit_configs"]:
        title += f", on problems with {summary['least_explicit_configs']} or more explicit configs"
    scores_by_name = {name: summary["baselines"][key] for key, name in _BASELINES.items()}
    scores_by_name["mmtune"] = summary
    return _comparison(title, scores_by_name)


def _other_problems(summary: Summary) -> TextTable:
    scores_by_name = {
        "mmtune, on few configs and the default": summary["few_configs_with_default"],
        "mmtune, where tt-mlir's rule was timed": summary["against_tt_mlir"]["mmtune"],
        "tt-mlir's rule": summary["against_tt_mlir"]["tt_mlir"],
    }
    return _comparison("Other problems", scores_by_name)


def _comparison(title: str, scores_by_name: Mapping[str, Scores]) -> TextTable:
    """Make a table with a row for each way of picking that was scored on any problem."""
    rows = [[name, *_cells(scores)] for name, scores in scores_by_name.items() if scores["problems"]]
    return TextTable(title, ["", *_SCORE_COLUMNS], rows)


def _breakdown(title: str, scores_by_group: Mapping[str, Scores]) -> TextTable:
    """Make a table with a row for each group, which also gives its size and the error of its predicted times."""
    rows = []
    for name, scores in scores_by_group.items():
        rows.append([name, *_cells(scores), f"{scores['rows']:,}", f"{scores['median_error']:.1%}"])
    return TextTable(title, ["", *_SCORE_COLUMNS, "rows", "error"], rows)


def _worst_problems(summary: Summary) -> TextTable:
    rows = [[entry["problem"], entry["source"], f"{entry['top1']:.3f}"] for entry in summary["worst_problems"]]
    return TextTable("The worst problems", ["problem", "source", "top-1"], rows)


def _cells(scores: Scores) -> list[str]:
    """Return the cells under `_SCORE_COLUMNS`."""
    interval = ""
    if scores["problems"]:
        low, high = scores["top1_interval"]
        interval = f"{low:.3f}-{high:.3f}"
    return [
        str(scores["problems"]),
        _cell(scores.get("top1"), ".3f"),
        interval,
        _cell(scores.get("top3"), ".3f"),
        _cell(scores.get("within_5_percent"), ".0%"),
        _cell(scores.get("worst"), ".3f"),
    ]


def _cell(value: float | None, format_spec: str) -> str:
    if value is None:
        return ""
    return format(value, format_spec)
