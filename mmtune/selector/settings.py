"""The environment variables, which artifact to use, and how a fallback is made visible."""

import os
import warnings
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from mmtune import shipped
from mmtune.errors import FallbackError, FallbackWarning, InputError, unknown
from mmtune.selector.artifact import MODEL_FILE, REPLACED_MODEL, Artifact, load

MODES = ("predict", "tune", "off")
REMEMBERED_ARTIFACTS = 32
_WORDS_FOR_OFF = ("", "0", "false", "no", "off")
_warned: set[str] = set()
_preferred: list[Path] = []


def mode() -> str:
    """Return the mode that MMTUNE_MODE names."""
    name = os.environ.get("MMTUNE_MODE", "").strip().lower() or "predict"
    if name not in MODES:
        raise unknown("MMTUNE_MODE", name, MODES)
    return name


def record_path() -> Path | None:
    """Return the file that MMTUNE_RECORD names, if it is set."""
    name = os.environ.get("MMTUNE_RECORD")
    if not name:
        return None
    return Path(name).absolute()


def pin_paths() -> list[Path]:
    """List the files that MMTUNE_PINS names."""
    return [Path(name) for name in os.environ.get("MMTUNE_PINS", "").split(os.pathsep) if name]


def warn_once(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn, unless this process has already given the same message."""
    if message not in _warned:
        _warned.add(message)
        warnings.warn(f"mmtune: {message}", category, stacklevel=2)


def fallback(cause: str) -> None:
    """Warn that something other than a pick is about to run. Under MMTUNE_STRICT=1, raise instead."""
    if os.environ.get("MMTUNE_STRICT", "").strip().lower() not in _WORDS_FOR_OFF:
        raise FallbackError(f"{cause} (MMTUNE_STRICT is set, so there is no fallback)")
    warn_once(f"falling back: {cause}", FallbackWarning)


class FileVersion(NamedTuple):
    """What changes when a file is replaced or written to."""

    inode: int
    modified_ns: int
    size_bytes: int


def file_version(path: Path) -> FileVersion | None:
    """Return a file's version, or None if there is no such file."""
    if not path.is_file():
        return None
    stat = path.stat()
    return FileVersion(stat.st_ino, stat.st_mtime_ns, stat.st_size)


@lru_cache(maxsize=REMEMBERED_ARTIFACTS)
def _loaded(path: Path, version: FileVersion | None) -> Artifact:
    """Load an artifact. The version serves only as part of the cache's key."""
    artifact = load(path)
    if REPLACED_MODEL in artifact.provenance:
        warn_once(
            f"{path} was trained for an earlier cost model, so the shipped model predicts in its place; its measured "
            "picks still hold, and `mmtune train` on its sweeps restores the rest"
        )
    return artifact


def artifact_at(path: Path) -> Artifact:
    """Return the artifact in a file or a model folder. It is read once, and again if the file changes."""
    if path.is_dir():
        path = path / MODEL_FILE
    return _loaded(path, file_version(path))


def prefer(path: Path | None) -> None:
    """Use this artifact ahead of those in MMTUNE_ARTIFACT, for the rest of the process or until given None."""
    _preferred.clear()
    if path:
        _preferred.append(path)


def named_paths() -> list[Path]:
    """List the artifacts that the user named: the preferred one, and then those in MMTUNE_ARTIFACT."""
    names = os.environ.get("MMTUNE_ARTIFACT", "").split(os.pathsep)
    return _preferred + [Path(name) for name in names if name]


def artifact_for(op: str, arch: str, path: Path | None = None) -> Artifact | None:
    """Return the artifact at `path`, or else one that the user named, or else the one that ships, if there is one."""
    if path is not None:
        given = artifact_at(path)
        if given.op != op:
            raise InputError(f"{path} is an artifact for {given.op}, not {op}; name one that was trained on {op}")
        given.require(arch)
        return given

    named = [artifact for artifact in map(artifact_at, named_paths()) if artifact.op == op]
    if named:
        found = next((artifact for artifact in named if arch in artifact.constants), named[0])
        found.require(arch)
        return found

    shipped_path = shipped.artifact_path(op, arch)
    if not shipped_path.exists():
        return None
    return artifact_at(shipped_path)
