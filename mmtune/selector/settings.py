"""The environment variables, which artifact to use, and how a fallback is made visible."""

import os
import warnings
from functools import lru_cache
from pathlib import Path

from mmtune import shipped
from mmtune.errors import FallbackError, FallbackWarning, InputError, unknown
from mmtune.selector.artifact import MODEL_FILE, Artifact, load

MODES = ("predict", "tune", "off")
_warned: set[str] = set()
_preferred: list[Path] = []


def mode() -> str:
    name = os.environ.get("MMTUNE_MODE", "").strip().lower() or "predict"
    if name not in MODES:
        raise unknown("MMTUNE_MODE", name, MODES)
    return name


def record_path() -> Path | None:
    return Path(name).absolute() if (name := os.environ.get("MMTUNE_RECORD")) else None


def warn_once(message: str, category: type[Warning] = UserWarning) -> None:
    if message not in _warned:
        _warned.add(message)
        warnings.warn(f"mmtune: {message}", category, stacklevel=2)


def fallback(cause: str) -> None:
    """Say that something other than a pick is about to run. Under MMTUNE_STRICT=1 it doesn't."""
    if os.environ.get("MMTUNE_STRICT", "").strip().lower() not in ("", "0", "false", "no", "off"):
        raise FallbackError(f"{cause} (MMTUNE_STRICT is set, so there is no fallback)")
    warn_once(f"falling back: {cause}", FallbackWarning)


@lru_cache(maxsize=32)
def _loaded(path: Path, stamp: object) -> Artifact:
    return load(path)


def artifact_at(path: Path) -> Artifact:
    """Read once, and again if the file changes."""
    path = path / MODEL_FILE if path.is_dir() else path
    stat = path.stat() if path.is_file() else None
    return _loaded(path, stat and (stat.st_ino, stat.st_mtime_ns, stat.st_size))


def prefer(path: Path | None) -> None:
    """Use this artifact ahead of those in MMTUNE_ARTIFACT, for the rest of the process or until given None."""
    _preferred[:] = [path] if path else []


def named_paths() -> list[Path]:
    return _preferred + [Path(name) for name in os.environ.get("MMTUNE_ARTIFACT", "").split(os.pathsep) if name]


def artifact_for(op: str, arch: str, path: Path | None = None) -> Artifact | None:
    """The one at `path`, else one of those in MMTUNE_ARTIFACT (separated as in PATH), else the one that ships."""
    if path is not None and (found := artifact_at(path)).op != op:
        raise InputError(f"{path} is an artifact for {found.op}, not {op}; name one that was trained on {op}")
    paths = [path] if path else named_paths()
    if named := [artifact for artifact in map(artifact_at, paths) if artifact.op == op]:
        found = next((artifact for artifact in named if arch in artifact.constants), named[0])
        found.require(arch)
        return found
    shipped_path = shipped.artifact_path(op, arch)
    return artifact_at(shipped_path) if shipped_path.exists() else None
