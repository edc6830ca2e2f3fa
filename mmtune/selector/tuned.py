"""The per-user cache of the winners that tune mode found: one JSON file for each kind of chip, build and problem."""

import json
from pathlib import Path
from typing import Any, TypeAlias

from mmtune.files import cache_folder, digest, write_atomically
from mmtune.ops import Chip, Op
from mmtune.ops.base import ABOUT_VALUES, to_json
from mmtune.selector.artifact import hardware_of

FORMAT = 1
Winner: TypeAlias = dict[str, Any]
"""A config, and the figures in `_FIELDS` that say what its win rests on."""
_FIELDS = {"config": dict, "time_ns": float, "noise": float, "ties": int, "timed": int, "space_size": int}


def winner(op: Op[Any], problem: Any, chip: Chip) -> Winner | None:
    """Return a cached winner that gives the values which this caller wants. One that doesn't is tuned again."""
    if not _folder().is_dir():
        return None
    for each in op.same_goal(problem):
        for path in (entry_path(op, each, chip), _board_entry_path(op, each, chip)):
            entry = _read(path, op, problem, chip)
            if entry and _is_accurate(op, problem, chip, entry):
                return entry
    return None


def save(op: Op[Any], problem: Any, chip: Chip, entry: Winner) -> None:
    stored = {"format": FORMAT, "problem": json.loads(to_json(problem)), **entry}
    write_atomically(entry_path(op, problem, chip), json.dumps(stored))


def entry_path(op: Op[Any], problem: Any, chip: Chip) -> Path:
    """Return where a winner is kept. Boards with the same hardware share their one-chip winners."""
    if not op.is_on_one_chip(problem, chip):
        return _board_entry_path(op, problem, chip)
    return _path_in(f"{op.name}-{chip.arch}-{digest(hardware_of(chip.key), op.fingerprint())}", problem)


def _board_entry_path(op: Op[Any], problem: Any, chip: Chip) -> Path:
    """Return where a mesh's winner is kept, and where caches from before boards shared theirs keep every winner."""
    return _path_in(f"{op.name}-{chip.board}-{digest(chip.key, op.fingerprint())}", problem)


def _folder() -> Path:
    return cache_folder() / "tuned"


def _path_in(folder: str, problem: Any) -> Path:
    return _folder() / folder / f"{digest(to_json(problem))}.json"


def _read(path: Path, op: Op[Any], problem: Any, chip: Chip) -> Winner | None:
    """Read an entry. A damaged one counts as none."""
    try:
        entry = json.loads(path.read_text())
        if entry["format"] != FORMAT:
            return None
        op.table(problem, chip, [dict(entry["config"])])
        return {name: kind(entry[name]) for name, kind in _FIELDS.items()}
    except (OSError, ValueError, KeyError, TypeError, OverflowError):
        return None


def _is_accurate(op: Op[Any], problem: Any, chip: Chip, entry: Winner) -> bool:
    broken = op.broken_rules(problem, chip, entry["config"])
    return not any(rule.kind in (*ABOUT_VALUES, "request") for rule in broken)
