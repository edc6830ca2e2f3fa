"""What became of a program's matmul calls under `patched()`, for each call site. All its times are modelled."""

import json
import threading
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from mmtune.ops.base import to_json
from mmtune.ops.matmul import Problem
from mmtune.selector import incumbent
from mmtune.selector.decision import Decision
from mmtune.selector.incumbent import Incumbent

FORMAT = 1
_NS_PER_US = 1e3


class Site(NamedTuple):
    """A line of the program that calls one of ttnn's functions."""

    file: str
    line: int
    function: str


class Finding(NamedTuple):
    """What mmtune made of one call."""

    reason: str
    """Why the pick ran, or why the call was left alone."""
    is_tuned: bool = False
    decision: Decision | None = None
    own: Incumbent | None = None
    """The config that the program passed, if it passed one."""
    gain_ns: float = 0


@dataclass
class _Row:
    """The calls of one site that had the same problem, config and outcome."""

    site: Site
    finding: Finding
    calls: int = 0

    @property
    def total_gain_ns(self) -> float:
        return self.calls * self.finding.gain_ns


class Summary:
    """What went through the tuner, and what did not."""

    def __init__(self) -> None:
        self.tuned: Counter[Problem] = Counter()
        self.decisions: dict[Problem, Decision] = {}
        self.untouched = 0
        self._rows: dict[tuple[Site, str, int], _Row] = {}
        self._lock = threading.Lock()

    def count(self, site: Site, finding: Finding) -> None:
        """Count a call."""
        decision = finding.decision
        with self._lock:
            # The row keeps its decision alive, so no other can get the same id.
            key = (site, finding.reason, id(decision))
            if key not in self._rows:
                self._rows[key] = _Row(site, finding)
            self._rows[key].calls += 1
            if finding.is_tuned and decision:
                self.tuned[decision.problem] += 1
                self.decisions[decision.problem] = decision
            else:
                self.untouched += 1

    def to_json(self) -> dict[str, Any]:
        """Return the totals, and an entry for each site and problem, those with the most to win first."""
        rows = self._finished_rows()
        return {
            "format": FORMAT,
            "times": "modelled",
            "calls_tuned": self.tuned.total(),
            "calls_passed_through": self.untouched,
            "own_ns": sum(row.calls * row.finding.own.predicted_ns for row in rows if row.finding.own),
            "won_ns": sum(row.total_gain_ns for row in rows if row.finding.is_tuned),
            "to_win_ns": sum(row.total_gain_ns for row in rows if not row.finding.is_tuned),
            "sites": [_row_as_json(row) for row in rows],
        }

    def __str__(self) -> str:
        report = self.to_json()
        counts = f"{report['calls_tuned']:,} calls tuned, {report['calls_passed_through']:,} passed through"
        lines = [f"mmtune: {counts}; times are modelled"]
        for entry, row in zip(report["sites"], self._finished_rows(), strict=False):
            lines += _lines(entry, row.finding)
        if report["own_ns"]:
            won, to_win, total = (_microseconds(report[name]) for name in ("won_ns", "to_win_ns", "own_ns"))
            lines.append(f"total: {won} won and {to_win} to be won, of {total} in the program's own configs")
        return "\n".join(lines)

    def _finished_rows(self) -> list[_Row]:
        """List the rows in order. Calls that had no config are first compared with ttnn's default."""
        with self._lock:
            for row in self._rows.values():
                row.finding = _beside_the_default(row.finding)
            rows = list(self._rows.values())
        return sorted(rows, key=lambda row: (row.finding.is_tuned, -row.total_gain_ns, row.site))


def _beside_the_default(finding: Finding) -> Finding:
    decision = finding.decision
    if finding.own or decision is None or decision.predicted_error is None:
        return finding
    default = incumbent.modelled(decision, {"family": "default"})
    return finding._replace(own=default, gain_ns=max(default.predicted_ns - decision.predicted_ns, 0))


def _row_as_json(row: _Row) -> dict[str, Any]:
    finding = row.finding
    decision = finding.decision
    own = finding.own
    return row.site._asdict() | {
        "calls": row.calls,
        "tuned": finding.is_tuned,
        "reason": finding.reason,
        "problem": json.loads(to_json(decision.problem)) if decision else None,
        "own_config": own.config if own else None,
        "own_ns": own.predicted_ns if own else None,
        "pick": decision.config if decision else None,
        "pick_ns": decision.predicted_ns if decision and own else None,
        "basis": decision.basis if decision else None,
        "won_ns": row.total_gain_ns if finding.is_tuned else 0,
        "to_win_ns": 0 if finding.is_tuned else row.total_gain_ns,
    }


def _lines(entry: dict[str, Any], finding: Finding) -> list[str]:
    """Describe a row: its site and problem, its times if it has any, and its outcome."""
    place = f"{_short_path(entry['file'])}:{entry['line']}  {entry['calls']:,} x {entry['function']}"
    lines = [f"{place}  {finding.decision.problem}" if finding.decision else place]
    if finding.decision and finding.own:
        own = f"{finding.own.config['family']} {_microseconds(entry['own_ns'])}"
        pick = f"{finding.decision.family} {_microseconds(entry['pick_ns'])}, {entry['basis']}"
        if finding.is_tuned:
            gain = f"{_microseconds(entry['won_ns'])} won"
        else:
            gain = f"{_microseconds(entry['to_win_ns'])} to be won"
        lines.append(f"    its own: {own}; the pick: {pick}; {gain}")
    outcome = "tuned" if finding.is_tuned else "left alone"
    lines.append(f"    {outcome}: {finding.reason}")
    return lines


def _short_path(file: str) -> str:
    path = Path(file)
    if path.is_relative_to(Path.cwd()):
        return str(path.relative_to(Path.cwd()))
    return file


def _microseconds(time_ns: float) -> str:
    return f"{time_ns / _NS_PER_US:,.1f} us"
