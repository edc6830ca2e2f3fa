"""Find faults of the host that a worker's failure does not name, and keep each worker's files apart."""

import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from mmtune.errors import HostFaultError
from mmtune.files import cache_folder
from mmtune.measure.host_faults import is_host_fault

__all__ = ["check_room", "is_host_fault", "out_of_memory_kills", "worker_folder"]

ROOM_BYTES = 16 << 20
"""With less room than this in the kernel cache, a failed build says nothing about its config."""


def check_room(folder: Path) -> None:
    """Raise HostFaultError unless the folder has room. ttnn's error may not say so: the compiler's log is there too."""
    try:
        with tempfile.TemporaryFile(dir=folder) as probe:
            os.posix_fallocate(probe.fileno(), 0, ROOM_BYTES)  # unlike the disk's free space, this meets a quota
    except OSError as error:
        raise HostFaultError(
            f"the kernel cache in {folder} can't be written ({error.strerror}); "
            "free some space there, then run the same command again"
        ) from None


def out_of_memory_kills() -> int:
    """Count the processes that Linux has killed for lack of memory. Such a process sees only a SIGKILL."""
    with suppress(OSError):
        for line in Path("/proc/vmstat").read_text().splitlines():
            if line.startswith("oom_kill "):
                return int(line.split()[1])
    return 0


def worker_folder() -> "tempfile.TemporaryDirectory[str]":
    """Make a folder for one worker's kernels and logs. It is on the disk of the user's TT_METAL_CACHE, if that is set.

    The folders of sweeps that were killed are removed. Nothing else in the user's cache is touched.
    """
    root = Path(os.environ.get("TT_METAL_CACHE") or cache_folder())
    parent = root / "mmtune-workers" / os.uname().nodename
    parent.mkdir(parents=True, exist_ok=True)
    for old in parent.glob("[0-9]*-*"):
        owner_pid = old.name.partition("-")[0]
        if not Path("/proc", owner_pid).exists():
            shutil.rmtree(old, ignore_errors=True)
    return tempfile.TemporaryDirectory(prefix=f"{os.getpid()}-", dir=parent, ignore_cleanup_errors=True)
