"""Files that are never seen half-written, and locks between processes."""

import fcntl
import hashlib
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mmtune.errors import InputError

MIB = 2**20
_STANDARD_STREAMS = (Path("/dev/stdout"), Path("/dev/stderr"))
_DESCRIPTOR_FOLDERS = (Path("/dev/fd"), Path("/proc/self/fd"))


def check_size(path: Path, limit_bytes: int, kind: str) -> None:
    """Refuse a file that is too large, before any of it is read. `kind` is what it should be, such as "a spec"."""
    size_bytes = path.stat().st_size
    if size_bytes > limit_bytes:
        raise InputError(
            f"{path} has {size_bytes:,} bytes, past the limit of {limit_bytes // MIB:,} MiB for {kind}; "
            "check that it is the right file"
        )


def write_atomically(path: Path, data: bytes | str) -> None:
    """Write a file so that readers see the old one or the whole new one, whatever stops the write.

    A symlink is written through, and a file keeps its permissions. A pipe or a terminal gets the data as a stream.
    """
    content = data.encode(errors="backslashreplace") if isinstance(data, str) else data
    if path.is_dir():
        raise InputError(f"{path} is a folder; name a file to write")
    if path.is_block_device() or path.is_socket():
        raise InputError(f"{path} is a disk or a socket; name a file to write")
    try:
        if path.is_fifo() or path.is_char_device() or _is_standard_output(path):
            _stream(path, content)
        else:
            _replace(Path(os.path.realpath(path)), content)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None


def _is_standard_output(path: Path) -> bool:
    """Tell whether this is /dev/stdout or the like, which may lead to a log that the shell is appending to."""
    return path.parent in _DESCRIPTOR_FOLDERS or path in _STANDARD_STREAMS


def _stream(path: Path, content: bytes) -> None:
    with path.open("ab") as stream:
        stream.write(content)


def _replace(target: Path, content: bytes) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            with suppress(FileNotFoundError):
                shutil.copymode(target, partial)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Hold `path` as a lock against other threads and processes. The kernel frees it if the holder dies."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def digest(*parts: object) -> str:
    """A short name that is the same for the same parts, in every process."""
    text = "\0".join(map(str, parts))
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:16]


def cache_folder() -> Path:
    """mmtune's per-user cache."""
    import platformdirs

    return platformdirs.user_cache_path("mmtune")
