"""Sweep one problem into one file, which is rewritten whole after each measurement and so can always be resumed."""

import json
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import Any

from mmtune import store
from mmtune.errors import InputError
from mmtune.files import digest, locked
from mmtune.ops import Chip, Op
from mmtune.ops.base import to_json
from mmtune.runtime.search import TOP, Search
from mmtune.runtime.statistics import spread
from mmtune.sweep.runners import Runner
from mmtune.sweep.supervisor import Failure

NORMAL_CONFIGS = 30
NOISY = 0.1
"""A winner whose samples spread by more than this may be the wrong one."""
SECONDS_PER_CONFIG = {"model": 0.1, "replay": 0.005, "wall": 0.5, "trace": 4.0, "profiler": 4.0}
"""Guesses, for --dry-run. On a card nearly all of it is compilation."""

Rows = dict[str, dict[str, Any]]
"""A problem's stored rows, by config."""


@dataclass(frozen=True)
class Effort:
    level: str = "normal"
    max_configs: int | None = None
    seed: int = 0


@dataclass
class Outcome:
    problem: Any
    statuses: Counter[str] = field(default_factory=Counter)
    new_rows: int = 0
    skipped: str = ""
    """Why the problem could not be swept at all."""
    spread: float = 0
    """Of the fastest config's samples."""


def estimate(op: Op[Any], problems: Sequence[Any], chip: Chip, timer: str, effort: Effort) -> tuple[int, float]:
    """Roughly how many configs a sweep tries, and its seconds. Spaces are counted for a sample of the problems."""
    sample = problems[:: len(problems) // 50 + 1]
    most = min(effort.max_configs or math.inf, {"quick": TOP + 1, "normal": NORMAL_CONFIGS}.get(effort.level, math.inf))
    counts = [min(most, len(op.space(op.concrete(problem, chip), chip))) for problem in sample]
    configs = round(sum(counts) / max(1, len(sample)) * len(problems))
    return configs, configs * SECONDS_PER_CONFIG[timer]


def identity(runner: Runner, problem: Any) -> tuple[Any, str]:
    """The problem with its shards filled in, and the id that its comparable rows share."""
    op, chip = runner.op, runner.chip(problem)
    problem = problem if runner.time_kind == "replay" else op.concrete(problem, chip)
    return problem, digest(op.name, to_json(problem), chip.key, op.fingerprint(), runner.target.timer)


def shard(problems: Sequence[Any], text: str) -> Sequence[Any]:
    """Every Nth problem. I may count from 0 or from 1: shard N is shard 0."""
    index, _, count = text.partition("/")
    if not (index.isdigit() and count.isdigit() and int(index) <= int(count) > 0):
        raise InputError(f"--shard is {text!r}; write I/N with I from 1 to N, like 2/8")
    return problems[(int(index) - 1) % int(count) :: int(count)]


def lock_path(folder: Path, problem_id: str) -> Path:
    return folder / ".locks" / problem_id[:3]


def stored_rows(folder: Path, problem_id: str) -> Rows:
    path = folder / f"sweep-{problem_id}.parquet"
    return {row["config"]: row for row in store.read_file(path).to_dicts()} if path.exists() else {}


def save_rows(folder: Path, problem_id: str, rows: Rows) -> None:
    store.write(folder / f"sweep-{problem_id}.parquet", store.frame(rows.values()))


def sweep_into(folder: Path, runner: Runner, problem: Any, effort: Effort) -> Outcome:
    """A second sweep that reaches the same problem waits for the lock, then finds the work done."""
    problem, problem_id = identity(runner, problem)
    with locked(lock_path(folder, problem_id)):
        rows = stored_rows(folder, problem_id)
        return sweep(runner, problem, problem_id, effort, rows, lambda: save_rows(folder, problem_id, rows))


def sweep(
    runner: Runner, problem: Any, problem_id: str, effort: Effort, rows: Rows, save: Callable[[], None]
) -> Outcome:
    """Search, adding to `rows`. Samples that they already hold are used first, so a rerun retraces its steps."""
    op, before = runner.op, len(rows)
    try:
        chip, ranking = runner.load(problem)
    except Failure as failure:
        runner.recover()
        return Outcome(problem, skipped=f"{failure.status}: {failure.detail}")
    shared: dict[str, Any] = vars(chip) | {
        "op": op.name,
        "problem": to_json(problem),
        "problem_id": problem_id,
        "measured": runner.measured,
        "time_kind": runner.time_kind,
        "timing_method": runner.target.timer,
        "source": f"sweep/{chip.board}",
        "space_size": len(ranking.time_ns),
        "ttnn_version": op.fingerprint().rpartition("+")[0],
        "fingerprint": op.fingerprint(),
    }
    used: Counter[str] = Counter()
    checked = set()

    def measure(index: int, count: int) -> list[float]:
        key = to_json(op.decode(ranking.candidates.row(index)))
        row: dict[str, Any] = rows.get(key) or shared | {
            "id": digest(problem_id, key),
            "config": key,
            "status": "ok",
            "samples_ns": [],
        }
        start, used[key] = used[key], used[key] + count
        if row["status"] == "ok" and (missing := used[key] - len(row["samples_ns"])) > 0:
            try:
                if key not in checked:
                    runner.check(json.loads(key))
                    checked.add(key)
                samples = row["samples_ns"] + runner.time(json.loads(key), missing)
                rows[key] = row | {"samples_ns": samples, "time_ns": median(samples), "spread": spread(samples)}
            except Failure as failure:
                rows[key] = row | {"status": failure.status, "detail": failure.detail, "time_ns": None, "spread": None}
            save()  # before the reset, which may fail
            runner.recover()
        return list(rows[key]["samples_ns"][start : used[key]]) if rows[key]["status"] == "ok" else []

    Search(ranking, measure, effort.max_configs).run(effort.level, effort.seed)
    statuses = Counter(row["status"] for row in rows.values())
    _, best_spread = min(((r["time_ns"], r["spread"]) for r in rows.values() if r["status"] == "ok"), default=(0, 0))
    return Outcome(problem, statuses, len(rows) - before, spread=best_spread)
