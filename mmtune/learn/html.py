"""The evaluation as one self-contained page."""

import base64
import io
from html import escape
from typing import Any

import numpy as np
import polars as pl
from matplotlib.figure import Figure

from mmtune.learn import evaluate, tables

_MAX_POINTS = 6000
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2430; max-width: 1120px; margin: 2em auto; padding: 0 1em }
table { border-collapse: collapse; margin: 0 0 1.5em } h3 { margin-bottom: .3em } img { width: 100% }
th, td { padding: 3px 12px; border-bottom: 1px solid #d8dde4; text-align: right; font-variant-numeric: tabular-nums }
th:first-child, td:first-child { text-align: left; padding-left: 0; overflow-wrap: anywhere }
"""


def page(report: dict[str, Any], rows: pl.DataFrame) -> str:
    parts = [f"<h1>mmtune: {escape(report['op'])}</h1><p>{escape(report['method'])}</p>"]
    for kind in ("measured", "modelled"):
        if summary := report[kind]:
            parts += [
                f"<h2>{escape(tables.heading(kind, summary))}</h2>",
                *(f"<p>{escape(x)}</p>" for x in tables.notes(summary)),
            ]
            parts.append(_plots(rows.filter(measured=kind == "measured"), summary, kind))
            parts += [_table(*table) for table in tables.tables(summary)]
    head = '<meta charset="utf-8"><meta name="viewport" content="width=device-width"><title>mmtune evaluation</title>'
    return (
        f'<!doctype html><html lang="en"><head>{head}<style>{_STYLE}</style></head><body>{"".join(parts)}</body></html>'
    )


def _table(title: str, header: list[str], body: list[list[str]]) -> str:
    def row(cells: list[str], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    return f"<h3>{escape(title)}</h3><table>{row(header, 'th')}{''.join(row(cells, 'td') for cells in body)}</table>"


def _plots(rows: pl.DataFrame, summary: dict[str, Any], kind: str) -> str:
    figure = Figure(figsize=(12, 3.8), layout="constrained")
    times, top_k, speed_up = figure.subplots(1, 3)
    for (arch,), part in sorted(
        rows.gather_every(len(rows) // _MAX_POINTS + 1).partition_by("arch", as_dict=True).items()
    ):
        times.loglog(part["time_ns"] / 1e3, part["on_clock_ns"] / 1e3, ".", markersize=3, alpha=0.5, label=arch)
    times.axline((10, 10), (100, 100), color="black", linewidth=0.7)
    times.set(
        title=f"Predicted against {kind}", xlabel=f"{kind} time (µs)", ylabel="predicted, with host overhead (µs)"
    )
    times.legend(markerscale=3)
    top_k.plot(range(1, len(summary["top_k"]) + 1), summary["top_k"], "o-")
    top_k.set(title="Share of the best time", xlabel="k: the best of the ranker's first k", ylabel="geometric mean")
    compared = evaluate.problems(rows).drop_nulls("default")
    ratios = np.sort((compared["default_ns"] / compared["pick_ns"]).to_numpy())
    speed_up.plot(ratios, ".")
    speed_up.axhline(1, color="black", linewidth=0.7)
    speed_up.set_yscale("log", base=2)
    speed_up.yaxis.set_major_formatter("{x:g}x")
    speed_up.set(
        title=f"Speed-up over the default ({kind})", xlabel="problems, sorted", ylabel="default's time / pick's"
    )
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=130, metadata={"Software": None})
    alt = "Predicted against actual time; share of the best time against k; speed-up over the default"
    return f'<img alt="{alt}" src="data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}">'
