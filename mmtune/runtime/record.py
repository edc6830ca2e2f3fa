"""MMTUNE_RECORD: the problems that a program meets, as a sweep spec with call counts."""

import atexit
import json
import sys
import threading
from collections import Counter
from pathlib import Path
from typing import Any

from mmtune.errors import InputError
from mmtune.files import cache_folder, digest, locked, write_atomically
from mmtune.ops.base import to_json
from mmtune.runtime import settings

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_HEADER = "# Problems that mmtune met, most called first.\n"
_unsaved: dict[tuple[Path, str], Counter[Any]] = {}
_lock = threading.RLock()


def spec_text(op: str, calls: dict[str, int], header: str = _HEADER) -> str:
    """From problems as JSON, and their counts."""
    blocks = []
    for problem, count in sorted(calls.items(), key=lambda each: -each[1]):
        fields = json.loads(problem) | {"calls": count}
        blocks.append("\n[[problems]]\n" + "".join(f"{name} = {json.dumps(value)}\n" for name, value in fields.items()))
    return f"{header}format = 1\nop = {json.dumps(op)}\n{''.join(blocks)}"


def check() -> None:
    """Raises InputError if MMTUNE_RECORD names something that can't be added to."""
    if path := settings.record_path():
        _recorded(path)


def count(path: Path, op: str, problem: Any) -> None:
    """A new problem is written at once, so that a crash loses only counts. Ops other than matmul get a file each."""
    path = path if op == "matmul" else path.with_suffix(f".{op}.toml")
    with _lock:
        if (path, op) not in _unsaved:
            _recorded(path)  # a file that can't be added to is refused before anything is counted
        calls = _unsaved.setdefault((path, op), Counter())
        is_new = problem not in calls
        calls[problem] += 1
        if is_new:
            save()


@atexit.register
def save() -> None:
    """Add to what the file holds, so that several runs or processes can share it."""
    with _lock:
        for (path, op), calls in _unsaved.items():
            if not calls.total():
                continue
            with locked(cache_folder() / "locks" / digest(path.resolve())):
                merged = _recorded(path) + Counter({to_json(problem): n for problem, n in calls.items()})
                write_atomically(path, spec_text(op, merged))
            calls.subtract(calls.copy())


def _recorded(path: Path) -> Counter[str]:
    if path.is_dir():
        raise InputError(f"MMTUNE_RECORD names the folder {path}; name a file, such as model.toml")
    text = path.read_text(errors="replace") if path.exists() else ""
    try:
        if text and not text.startswith(_HEADER):
            raise ValueError
        return Counter(
            {
                to_json({k: v for k, v in b.items() if k != "calls"}): b["calls"]
                for b in tomllib.loads(text).get("problems", ())
            }
        )
    except (ValueError, KeyError):
        raise InputError(
            f"MMTUNE_RECORD names {path}, which is not a recording and would be lost; name another file"
        ) from None
