"""MMTUNE_RECORD: the problems that a program meets, as a sweep spec with call counts."""

import atexit
import json
import os
import sys
import threading
from collections import Counter
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from mmtune.errors import InputError
from mmtune.files import cache_folder, digest, locked, write_atomically
from mmtune.ops.base import Config, to_json
from mmtune.selector import settings

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_HEADER = "# Problems that mmtune met, most called first.\n"
_CONFIG = "config"
CALLS_BETWEEN_SAVES = 1000
"""For each problem in the file, so that the cost of rewriting it is a fixed share of a call."""


class _Met(NamedTuple):
    """A problem as a program called it."""

    problem: Any
    config: str
    """The program's own config as JSON, or else empty."""


@dataclass
class _Tally:
    """What this process knows of one recording."""

    in_file: set[str]
    """The problems, as JSON, that the file is known to hold."""
    calls: Counter[_Met] = field(default_factory=Counter)
    """The calls that the file doesn't hold yet, for every problem that was met."""
    calls_since_save: int = 0


_unsaved: dict[tuple[Path, str], _Tally] = {}
_lock = threading.RLock()


def _start_child() -> None:
    """Leave the parent's calls for the parent to save."""
    _unsaved.clear()
    _lock.release()


# Holding the lock over a fork keeps a child from inheriting a save that is half done.
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_start_child)


def spec_text(op: str, calls: dict[str, int], header: str = _HEADER) -> str:
    """Return a sweep spec, from problems as JSON and their counts."""
    most_called_first = sorted(calls.items(), key=lambda each: -each[1])
    blocks = "".join(_block(problem, count) for problem, count in most_called_first)
    # Only a spec that has configs needs the newer format.
    version = 2 if any(_CONFIG in json.loads(problem) for problem in calls) else 1
    return f"{header}format = {version}\nop = {json.dumps(op)}\n{blocks}"


def _block(problem: str, calls: int) -> str:
    fields = json.loads(problem) | {"calls": calls}
    return "\n[[problems]]\n" + "".join(f"{name} = {_toml(value)}\n" for name, value in fields.items())


def _toml(value: object) -> str:
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{name} = {_toml(inner)}" for name, inner in value.items()) + " }"
    return json.dumps(value)


def _text(met: _Met) -> str:
    """Write a problem as JSON, with the program's own config if it has one."""
    if not met.config:
        return to_json(met.problem)
    return to_json(json.loads(to_json(met.problem)) | {_CONFIG: json.loads(met.config)})


def check() -> None:
    """Raises InputError if MMTUNE_RECORD names something that can't be added to."""
    if path := settings.record_path():
        _recorded(path)


def count(path: Path, op: str, problem: Any, own_config: Config | None = None) -> None:
    """A new problem is written at once, so that a crash loses only counts. Ops other than matmul get a file each."""
    path = path if op == "matmul" else path.with_suffix(f".{op}.toml")
    with _lock:
        if (path, op) not in _unsaved:  # a file that can't be added to is refused before anything is counted
            _unsaved[path, op] = _Tally(in_file=set(_recorded(path)))
        tally = _unsaved[path, op]
        met = _Met(problem, to_json(own_config) if own_config else "")
        is_new = met not in tally.calls
        tally.calls[met] += 1
        tally.calls_since_save += 1
        if is_new and _text(met) not in tally.in_file:
            _add_problem(path, op, tally, met)
        elif tally.calls_since_save >= CALLS_BETWEEN_SAVES * len(tally.in_file):
            _rewrite(path, op, tally)


@atexit.register
def save() -> None:
    """Add to what the file holds, so that several runs or processes can share it."""
    with _lock:
        for (path, op), tally in _unsaved.items():
            if tally.calls_since_save:
                _rewrite(path, op, tally)


def _file_lock(path: Path) -> AbstractContextManager[None]:
    return locked(cache_folder() / "locks" / digest(path.resolve()))


def _rewrite(path: Path, op: str, tally: _Tally) -> None:
    with _file_lock(path):
        merged = _recorded(path)
        for met, calls in tally.calls.items():
            merged[_text(met)] += calls
        write_atomically(path, spec_text(op, +merged))
    tally.in_file = set(+merged)
    tally.calls = Counter(dict.fromkeys(tally.calls, 0))
    tally.calls_since_save = 0


def _add_problem(path: Path, op: str, tally: _Tally, met: _Met) -> None:
    """Save a problem's first call. Rewriting the file for each new problem would take quadratic time."""
    changes_the_format = met.config and not any(f'"{_CONFIG}":' in text for text in tally.in_file)
    if not changes_the_format and _append(path, _block(_text(met), calls=1)):
        tally.calls[met] -= 1
        tally.in_file.add(_text(met))
    else:
        _rewrite(path, op, tally)


def _append(path: Path, text: str) -> bool:
    """Add all of the text to a recording, or none of it. Return whether it was added."""
    header = _HEADER.encode()
    content = text.encode()
    with _file_lock(path):
        if not path.is_file():
            return False
        with path.open("r+b", buffering=0) as file:
            if file.read(len(header)) != header:
                return False
            end = file.seek(0, os.SEEK_END)
            if file.write(content) != len(content):  # the disk is full
                file.truncate(end)
                return False
    return True


def _recorded(path: Path) -> Counter[str]:
    if path.is_dir():
        raise InputError(f"MMTUNE_RECORD names the folder {path}; name a file, such as model.toml")
    text = path.read_text(errors="replace") if path.exists() else ""
    try:
        if text and not text.startswith(_HEADER):
            raise ValueError
        calls: Counter[str] = Counter()
        for block in tomllib.loads(text).get("problems", ()):  # two processes may each have appended the same problem
            block_calls = block.pop("calls")
            calls[to_json(block)] += block_calls
        return calls
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise InputError(
            f"MMTUNE_RECORD names {path}, which is not a recording and would be lost; name another file"
        ) from None
