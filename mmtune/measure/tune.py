"""MMTUNE_MODE=tune: time the top few at first sight, and keep the winner in a per-user cache."""

import json
import threading
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any

from mmtune.errors import InputError, first_line
from mmtune.files import cache_folder, digest, locked, write_atomically
from mmtune.measure.bench import Bench
from mmtune.measure.search import Search, winner
from mmtune.ops import Chip, Config, Op
from mmtune.ops.base import ABOUT_VALUES, to_json
from mmtune.ops.chip import stand_in
from mmtune.runtime import capture
from mmtune.selector import picker, ranker, settings
from mmtune.selector.artifact import Artifact, hardware_of
from mmtune.selector.decision import Decision

FORMAT = 1
MAX_CONFIGS = 6
_device_lock = threading.RLock()


def decide(op: Op[Any], problem: Any, chip: Chip, device: Any, may_time: bool = True) -> Decision:
    """The selector's decision, with a cached winner if there is one. In tune mode a missing one is found first."""
    path = entry_path(op, problem, chip)
    paths = [find(op, each, chip) for each in op.same_goal(problem) for find in (entry_path, _board_entry_path)]
    entries = (_read(each, op, problem, chip) for each in paths)
    entry = next((each for each in entries if each and _is_accurate(op, problem, chip, each["config"])), None)
    if entry is None and may_time and settings.mode() == "tune" and (op.on_host or not capture.is_active(device)):
        try:
            # One timing at a time on a device, and one process for each problem; the others then read its result.
            with _device_lock, locked(path.with_suffix(".lock")):
                entry = _read(path, op, problem, chip)
                if entry is None or not _is_accurate(op, problem, chip, entry["config"]):
                    entry = _tuned(op, problem, chip, device, path)
        except (RuntimeError, OSError, InputError) as error:
            settings.fallback(f"nothing can be tuned, so picks are predicted: {first_line(error)}")
    if entry is None and (artifact := settings.artifact_for(op.name, chip.arch)):
        return _from_artifact(op, problem, chip, artifact, (settings.mode(), op.fingerprint()))
    return picker.decide(op, problem, chip, measured=entry)


@lru_cache(maxsize=16)
def _from_artifact(op: Op[Any], problem: Any, chip: Chip, artifact: Artifact, _context: Any) -> Decision:
    """Remembered, because a first call asks twice: for its plan, and then for its tensors."""
    return picker.decide(op, problem, chip, artifact)


def _is_accurate(op: Op[Any], problem: Any, chip: Chip, config: Config) -> bool:
    """Tell whether a cached winner gives the values that this caller wants. One that doesn't is tuned again."""
    return not any(rule.kind in (*ABOUT_VALUES, "request") for rule in op.broken_rules(problem, chip, config))


def entry_path(op: Op[Any], problem: Any, chip: Chip) -> Path:
    """Return where a winner is kept. Boards with the same hardware share their one-chip winners."""
    if not op.is_on_one_chip(problem, chip):
        return _board_entry_path(op, problem, chip)
    return _path_in(f"{op.name}-{chip.arch}-{digest(hardware_of(chip.key), op.fingerprint())}", problem)


def _board_entry_path(op: Op[Any], problem: Any, chip: Chip) -> Path:
    """Return where a mesh's winner is kept, and where caches from before boards shared theirs keep every winner."""
    return _path_in(f"{op.name}-{chip.board}-{digest(chip.key, op.fingerprint())}", problem)


def _path_in(folder: str, problem: Any) -> Path:
    return cache_folder() / "tuned" / folder / f"{digest(to_json(problem))}.json"


def _read(path: Path, op: Op[Any], problem: Any, chip: Chip) -> dict[str, Any] | None:
    """A damaged entry counts as none, and is tuned again."""
    try:
        entry = json.loads(path.read_text())
        op.table(problem, chip, [dict(entry["config"])])
        kinds = {"config": dict, "time_ns": float, "noise": float, "ties": int, "timed": int, "space_size": int}
        return {name: kind(entry[name]) for name, kind in kinds.items()} if entry["format"] == FORMAT else None
    except (OSError, ValueError, KeyError, TypeError, OverflowError):
        return None


def _tuned(op: Op[Any], problem: Any, chip: Chip, device: Any, path: Path) -> dict[str, Any]:
    if not op.on_host and (found := stand_in()):
        raise InputError(f"times on a {found} mean nothing")
    # On operands of its own, so that the gate has zero-mean inputs and the caller's tensors are out of harm's way.
    bench = Bench(op, problem, device, with_values=True)
    chip = bench.chip()
    artifact = settings.artifact_for(op.name, chip.arch) or ranker.untrained(op, chip.arch)
    denied = artifact.denied_for(problem, chip)
    ranking = ranker.rank(
        op, artifact, problem, chip, picker.allowed(op, problem, chip, op.candidates(problem, chip), denied)
    )
    search = Search(ranking, _measure(bench, ranking), MAX_CONFIGS).run("quick")
    if not search.leaders():
        raise RuntimeError(f"no config for {problem} passed the correctness gate")
    entry = winner(
        [(op.decode(ranking.candidates.row(i)), search.samples[i]) for i in search.leaders()], len(ranking.time_ns)
    )
    write_atomically(path, json.dumps({"format": FORMAT, "problem": json.loads(to_json(problem)), **entry}))
    return entry


def _measure(bench: Bench, ranking: ranker.Ranking) -> Callable[[int, int], list[float]]:
    statuses: dict[int, str] = {}

    def measure(index: int, count: int) -> list[float]:
        config = bench.op.decode(ranking.candidates.row(index))
        if index not in statuses:
            statuses[index] = bench.check(config)[0]
        return bench.time(config, "wall" if bench.op.on_host else "trace", count) if statuses[index] == "ok" else []

    return measure
