"""An evaluation's figures as words and tables, for the terminal and the page alike."""

from typing import Any

_HEADER = ["problems", "top-1", "95% interval", "top-3", "within 5%", "worst"]
_BASELINES = {"default": "ttnn's default", "random": "a random pick", "cost_model": "the cost model alone"}


def heading(kind: str, summary: dict[str, Any]) -> str:
    caution = "" if kind == "measured" else ": they come from the cost model, and are no evidence of accuracy or speed"
    return f"{summary['rows']:,} {kind} rows{caution}"


def _cell(value: float | None, form: str) -> str:
    return "" if value is None else format(value, form)


def _cells(scores: dict[str, Any]) -> list[str]:
    interval = "{:.3f}-{:.3f}".format(*scores["top1_interval"]) if scores["problems"] else ""
    top1, top3, worst = (_cell(scores.get(name), ".3f") for name in ("top1", "top3", "worst"))
    return [str(scores["problems"]), top1, interval, top3, _cell(scores.get("within_5_percent"), ".0%"), worst]


def notes(summary: dict[str, Any]) -> list[str]:
    lines = [f"Median error of the predicted time: {summary['median_error']:.1%}."]
    if (device := summary["median_error_device_timed"]) not in (None, summary["median_error"]):
        lines[0] += f" On rows timed on the device alone: {device:.1%}."
    if (default := summary["against_default"])["problems"]:
        lines.append(
            f"Where the default was timed too ({default['problems']} problems), "
            f"the pick is {default['speed_up']:.2f}x as fast, and over 5% slower in {default['over_5_percent_slower']}."
        )
    return lines


def tables(summary: dict[str, Any]) -> list[tuple[str, list[str], list[list[str]]]]:
    """Each is a title, a header and rows."""
    least = summary["least_explicit_configs"]
    title = "Share of the best time" + (f", on problems with {least} or more explicit configs" if least else "")
    scores = {name: summary["baselines"][key] for key, name in _BASELINES.items()} | {"mmtune": summary}
    main = [[name, *_cells(each)] for name, each in scores.items() if each["problems"]]
    others = {
        "mmtune, on few configs and the default": summary["few_configs_with_default"],
        "mmtune, where tt-mlir's rule was timed": summary["against_tt_mlir"]["mmtune"],
        "tt-mlir's rule": summary["against_tt_mlir"]["tt_mlir"],
    }
    found = [(title, ["", *_HEADER], main)]
    found.append(
        ("Other problems", ["", *_HEADER], [[name, *_cells(s)] for name, s in others.items() if s["problems"]])
    )
    for key, name in (("by_chip", "chip"), ("by_family", "family (of the fastest config)"), ("by_source", "source")):
        rows = [[k, *_cells(s), f"{s['rows']:,}", f"{s['median_error']:.1%}"] for k, s in summary[key].items()]
        found.append((f"By {name}", ["", *_HEADER, "rows", "error"], rows))
    worst = [[each["problem"], each["source"], f"{each['top1']:.3f}"] for each in summary["worst_problems"]]
    return [table for table in (*found, ("The worst problems", ["problem", "source", "top-1"], worst)) if table[2]]
