"""Score the configs in a measurement table. Its times, if it has any, are never read."""

import csv
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from mmtune import ops
from mmtune.errors import InputError
from mmtune.importers import sheet, tables
from mmtune.ops import Op
from mmtune.ops.base import ABOUT_VALUES
from mmtune.selector import picker, ranker, settings

COLUMNS = ("predicted_ns", "rank", "space_rank", "space_size", "predicted_error")


@dataclass
class Score:
    predicted_ns: float
    order: tuple[bool, float, float]
    """What could not be run, or not safely, goes last, however fast."""
    space_rank: int | None
    space_size: int
    predicted_error: float | None

    def cells(self, rank: int) -> list[object]:
        """Return the values of COLUMNS."""
        error = None if self.predicted_error is None else f"{self.predicted_error:.3g}"
        return [round(self.predicted_ns, 1), rank, self.space_rank, self.space_size, error]


def predict(path: Path, artifact: Path | None) -> tuple[str, Counter[str]]:
    """The table as CSV with the scores added, and how many rows could not be scored for each reason."""
    table = sheet.read(path, tables.LANDMARKS, "a measurement table (`mmtune advise` takes Tracy reports)")
    tables.require_columns(table)
    if not table.rows:
        raise InputError(f"{path} has a header and no rows; add the configs to score")
    problems: dict[tuple[Any, ...], dict[int, tables.Case]] = {}
    contests: dict[object, list[int]] = {}
    unscored: Counter[str] = Counter()
    serves = settings.artifact_at(artifact).constants if artifact else None
    for index, row in enumerate(table.rows):
        try:
            case = tables.case_of(row)
            if serves is not None and case.chip.arch not in serves:
                raise InputError(f"the artifact is not for {case.chip.arch}")
            ops.get(case.op).encode(case.problem, case.chip, case.config)
        except InputError as error:
            unscored[f"where {error.cause}"] += 1
            continue
        problems.setdefault((case.op, case.problem, case.chip), {})[index] = case
        contests.setdefault(row.text("problem_id") or (case.problem, case.chip), []).append(index)

    if not problems:
        reason, count = unscored.most_common(1)[0]
        suspects = "it and the artifact" if artifact else "its columns"
        raise InputError(f"no row of {path} can be scored ({count:,} {reason}); check {suspects}")
    scores: dict[int, Score] = {}
    for (name, _, _), cases in problems.items():
        scores.update(zip(cases, _scores(ops.get(name), list(cases.values()), artifact), strict=True))
    ranks = {i: n for rows in contests.values() for n, i in enumerate(sorted(rows, key=lambda i: scores[i].order), 1)}

    kept = [i for i, name in enumerate(table.header) if sheet.column_name(name) not in COLUMNS]
    lines: list[str] = []
    # With CRLF as its ending, the writer quotes cells that hold either.
    writer = csv.writer(SimpleNamespace(write=lines.append))
    writer.writerow([*(_inert(table.header[i]) for i in kept), *COLUMNS])
    for index, row in enumerate(table.rows):
        s = scores.get(index)
        added = s.cells(ranks[index]) if s else [None] * len(COLUMNS)
        writer.writerow([*(_inert(row.cells[i]) if i < len(row.cells) else "" for i in kept), *added])
    return "".join(f"{line[:-2]}\n" for line in lines), unscored


def _inert(cell: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    try:
        float(cell)
    except ValueError:
        return f"'{cell}" if cell.lstrip()[:1] in ("=", "+", "-", "@") and len(cell) > 1 else cell
    return cell


def _scores(op: Op[Any], cases: list[tables.Case], artifact_path: Path | None) -> list[Score]:
    problem, chip = cases[0].problem, cases[0].chip
    artifact = settings.artifact_for(op.name, chip.arch, artifact_path) or ranker.untrained(op, chip.arch)
    given = op.table(problem, chip, [case.config for case in cases])
    x = op.work(ops.Table(**op.facts(problem, chip)) | given)
    terms = ranker.estimate(op, artifact, chip.arch, x)
    time_ns = ranker.corrected(op, artifact, x, terms, ranker.distance(artifact, chip.arch, op.position(problem)))
    denied = artifact.denied_for(problem, chip)
    # Other checks rest on what a table leaves out, such as shard shapes and the free L1.
    rules = [rule for rule in op.rules if rule.kind == "hazard" or rule.name in op.plain_rules]
    unsafe = ~np.all([np.broadcast_to(rule.holds(problem, chip, given), len(given)) for rule in rules], axis=0)
    unsafe = unsafe | ~picker.spared(op, problem, chip, given, denied)
    preference = ranker.preference(op, given, time_ns)

    errors = op.error(problem, chip, given)

    space = op.space(problem, chip, ignoring=ABOUT_VALUES)  # The ranks are about speed, whatever the error budget.
    space = space.take(picker.spared(op, problem, chip, space, denied))
    in_order = ranker.rank(op, artifact, problem, chip, space).candidates if len(space) else space
    scores = []
    for i, case in enumerate(cases):
        row = op.identity(problem, chip, case.config)
        same = np.flatnonzero(np.all([getattr(in_order, name) == value for name, value in row.items()], axis=0))
        order = bool(unsafe[i]), float(preference[i]), float(terms.time_ns[i])
        space_rank = int(same[0]) + 1 if len(same) else None
        error = None if errors is None else float(errors[i])
        scores.append(Score(float(time_ns[i]), order, space_rank, len(space), error))
    return scores
