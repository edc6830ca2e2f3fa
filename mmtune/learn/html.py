"""The evaluation as one self-contained page."""

import base64
import io
from html import escape

import numpy as np
import polars as pl
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from mmtune.learn import evaluate, tables
from mmtune.learn.evaluate import ROW_KINDS, Report, Summary
from mmtune.learn.tables import TextTable

_MAX_POINTS = 6000
"""The most rows that the plot of times shows. Beyond this, they are thinned evenly."""
_NS_PER_US = 1e3
_FIGURE_INCHES = (12, 3.8)
_FIGURE_DPI = 130
_GUIDE_LINE_WIDTH = 0.7
_PLOTS_ALT_TEXT = "Predicted against actual time; share of the best time against k; speed-up over the default"
_HEAD = '<meta charset="utf-8"><meta name="viewport" content="width=device-width"><title>mmtune evaluation</title>'
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2430; max-width: 1120px; margin: 2em auto; padding: 0 1em }
table { border-collapse: collapse; margin: 0 0 1.5em } h3 { margin-bottom: .3em } img { width: 100% }
th, td { padding: 3px 12px; border-bottom: 1px solid #d8dde4; text-align: right; font-variant-numeric: tabular-nums }
th:first-child, td:first-child { text-align: left; padding-left: 0; overflow-wrap: anywhere }
"""


def page(report: Report, rows: pl.DataFrame) -> str:
    """Return the HTML of a report. `rows` are the scored rows that it was made from."""
    body = _element("h1", f"mmtune: {report['op']}") + _element("p", report["method"])
    for kind in ROW_KINDS:
        if report[kind]:
            rows_of_kind = rows.filter(measured=kind == "measured")
            body += _section(kind, report[kind], rows_of_kind)
    return f'<!doctype html><html lang="en"><head>{_HEAD}<style>{_STYLE}</style></head><body>{body}</body></html>'


def _section(kind: str, summary: Summary, rows: pl.DataFrame) -> str:
    """Return the part of the page that is about one kind of row."""
    parts = [_element("h2", tables.heading(kind, summary))]
    parts += [_element("p", note) for note in tables.notes(summary)]
    parts.append(_plots(kind, summary, rows))
    parts += [_table(table) for table in tables.tables(summary)]
    return "".join(parts)


def _element(tag: str, text: str) -> str:
    """Return an element that holds text, which is escaped."""
    return f"<{tag}>{escape(text)}</{tag}>"


def _table(table: TextTable) -> str:
    title = _element("h3", table.title)
    header = _table_row("th", table.header)
    body = "".join(_table_row("td", cells) for cells in table.rows)
    return f"{title}<table>{header}{body}</table>"


def _table_row(cell_tag: str, cells: list[str]) -> str:
    elements = "".join(_element(cell_tag, cell) for cell in cells)
    return f"<tr>{elements}</tr>"


def _plots(kind: str, summary: Summary, rows: pl.DataFrame) -> str:
    """Return the three plots side by side, as an image that holds its own data."""
    figure = Figure(figsize=_FIGURE_INCHES, layout="constrained")
    left, middle, right = figure.subplots(1, 3)
    _plot_times(left, kind, rows)
    _plot_top_k(middle, summary["top_k"])
    _plot_speed_ups(right, kind, rows)

    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=_FIGURE_DPI, metadata={"Software": None})
    encoded = base64.b64encode(png.getvalue()).decode()
    return f'<img alt="{_PLOTS_ALT_TEXT}" src="data:image/png;base64,{encoded}">'


def _plot_times(axes: Axes, kind: str, rows: pl.DataFrame) -> None:
    """Plot predicted against actual times, with the diagonal on which the two are equal."""
    shown = rows.gather_every(len(rows) // _MAX_POINTS + 1)
    for (arch,), part in sorted(shown.partition_by("arch", as_dict=True).items()):
        actual_us = part["time_ns"] / _NS_PER_US
        predicted_us = part["on_clock_ns"] / _NS_PER_US
        axes.loglog(actual_us, predicted_us, ".", markersize=3, alpha=0.5, label=arch)
    axes.axline((10, 10), (100, 100), color="black", linewidth=_GUIDE_LINE_WIDTH)
    axes.set(title=f"Predicted against {kind}", xlabel=f"{kind} time (µs)", ylabel="predicted, with host overhead (µs)")
    axes.legend(markerscale=3)


def _plot_top_k(axes: Axes, top_k: list[float]) -> None:
    """Plot how near the best time one gets by timing the ranker's first k configs."""
    axes.plot(range(1, len(top_k) + 1), top_k, "o-")
    axes.set(title="Share of the best time", xlabel="k: the best of the ranker's first k", ylabel="geometric mean")


def _plot_speed_ups(axes: Axes, kind: str, rows: pl.DataFrame) -> None:
    """Plot the pick's speed-up on each problem where the default was timed too."""
    compared = evaluate.problems(evaluate.averaged(rows)).drop_nulls("default")
    speed_ups = (compared["default_ns"] / compared["pick_ns"]).to_numpy()
    axes.plot(np.sort(speed_ups), ".")
    axes.axhline(1, color="black", linewidth=_GUIDE_LINE_WIDTH)
    axes.set_yscale("log", base=2)
    axes.yaxis.set_major_formatter("{x:g}x")
    axes.set(title=f"Speed-up over the default ({kind})", xlabel="problems, sorted", ylabel="default's time / pick's")
