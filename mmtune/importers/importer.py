"""Bring measurement tables and Tracy reports into the store."""

import statistics
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import polars as pl

from mmtune import ops, store
from mmtune.errors import InputError
from mmtune.files import digest, locked
from mmtune.importers import peak, sheet, tables, tracy
from mmtune.measure.statistics import spread
from mmtune.ops.base import to_json


@dataclass
class Imported:
    path: Path
    rows: pl.DataFrame
    skipped: Counter[str]
    added: int = 0


def import_files(paths: Sequence[Path], out: Path) -> list[Imported]:
    """Every file is read before anything is written. Rows that `out` already holds are not added again."""
    results = [read(path) for path in paths]
    with locked(out / ".import.lock"):
        earlier_files = store.files_in(out, "import-*.parquet")
        known = {row_id for file in earlier_files for row_id in store.read_file(file)["id"]}
        for result in results:
            new = result.rows.filter(~pl.col("id").is_in(list(known))) if known else result.rows
            if len(new):
                store.write(out / f"import-{digest(*new['id'].sort())}.parquet", new)
            known.update(new["id"])
            result.added = len(new)
    return results


def read(path: Path) -> Imported:
    found = sheet.read(path, (*tables.LANDMARKS, *tracy.LANDMARKS), "a measurement table or a Tracy report")
    rows, skipped = _report_rows(found) if found.has(tracy.LANDMARKS[0]) else _table_rows(found)
    if not rows:
        why = f" ({describe(skipped)})" if skipped else ""
        raise InputError(f"{path} has no timed rows to import{why}; check that it is the right file")
    repeats: Counter[str] = Counter()
    for row in rows:  # the same timing twice in one file is two measurements; in two files it is one
        content = digest(*(row[name] for name in ("problem_id", "problem", "config", "time_ns")))
        row["id"] = digest(content, repeats[content])
        repeats[content] += 1
    return Imported(path, store.frame(rows), skipped)


def _warn_of_impossible_times(path: Path, cases: Sequence[tables.Case], times_ns: Sequence[float]) -> None:
    if speeds := peak.speeds_past_peak(cases, times_ns):
        warnings.warn(
            f"{path}: {len(speeds):,} of {len(cases):,} times beat the chip's peak, by up to {max(speeds):,.1f} times; "
            "check that they are in nanoseconds, and that the sizes are one chip's share",
            stacklevel=2,
        )


def describe(skipped: Counter[str]) -> str:
    return ", ".join(f"{count:,} {reason}" for reason, count in skipped.most_common())


def _stored(case: tables.Case, *comparable: object) -> dict[str, Any]:
    problem = to_json(case.problem)
    group = digest(case.op, problem, case.chip.key, *comparable)
    return vars(case.chip) | {
        "op": case.op,
        "problem": problem,
        "config": to_json(case.config),
        "problem_id": group,
        "measured": True,
    }


def _table_rows(found: sheet.Sheet) -> tuple[list[dict[str, Any]], Counter[str]]:
    tables.require_columns(found)
    found.require("time_ns")
    rows = []
    cases = []
    skipped: Counter[str] = Counter()
    for row in found.rows:
        try:
            if (timing := tables.timing_of(row)) is None:
                skipped["with no time"] += 1
                continue
            case = tables.case_of(row)
        except InputError as error:
            raise InputError(f"{found.path}, line {row.line}: {error}") from None
        try:
            ops.get(case.op).encode(case.problem, case.chip, case.config)
        except InputError as error:
            skipped[f"where {error.cause}"] += 1
            continue
        rows.append(_stored(case, timing["source"].lower(), row.text("problem_id").lower()) | timing)
        cases.append(case)
    _warn_of_impossible_times(found.path, cases, [row["time_ns"] for row in rows])
    return rows, skipped


def _report_rows(found: sheet.Sheet) -> tuple[list[dict[str, Any]], Counter[str]]:
    calls, skipped = tracy.matmuls(found)
    medians_ns = [statistics.median(each.samples_ns) for each in calls]
    _warn_of_impossible_times(found.path, [each.case for each in calls], medians_ns)
    report = digest(*sorted(sample for each in calls for sample in each.samples_ns))  # its identity under any name
    return [
        _stored(each.case, report, each.device)
        | {
            "time_ns": statistics.median(each.samples_ns),
            "spread": spread(each.samples_ns),
            "samples_ns": each.samples_ns,
            "time_kind": "device_kernel",
            "timing_method": "median of Tracy DEVICE KERNEL DURATION",
            "source": f"tracy/{found.path.name.split('.')[0]}",
            "detail": f"device {each.device}",
        }
        for each in calls
    ], skipped
