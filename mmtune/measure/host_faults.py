"""Tell a fault of the host from a verdict on a config. ttnn raises the same RuntimeError for both."""

import re

from mmtune.errors import HostFaultError

_FAULTS = {
    r"No space left on device|Disk quota exceeded|File too large|File size limit exceeded|SIGXFSZ": (
        "the host's disk or quota is full",
        "free some space, or point TT_METAL_CACHE at a larger disk",
    ),
    r"Read-only file system|(filesystem error|\[Errno 13\]|can(no|')t (open|create)).*Permission denied": (
        "a folder on the host can't be written",
        "point TT_METAL_CACHE at a folder of your own",
    ),
    r"Stale file handle|Failed to open \w+ failure log file": (
        "the host can't read or write a file",
        "check the disk that holds the kernel cache",
    ),
    r"(?i:sfpi)\S* (compiler |toolchain )?not found|(g\+\+|cc1plus|lto1)\S*: (command )?not found"
    r"|g\+\+\S*: No such file|cannot execute .(cc1plus|lto1|as|ld)|Compiler version probe failed": (
        "the kernel compiler can't be run",
        "install the SFPI that `mmtune doctor` names",
    ),
    # "Out of Memory" alone is how ttnn says that the device's L1 or DRAM is full, which is a verdict.
    r"std::bad_alloc|\bMemoryError\b|Cannot allocate memory|can't allocate memory|virtual memory exhausted"
    r"|out of memory allocating|Unable to allocate [\d.]+ \w+ for an array|Killed signal terminated program": (
        "the host is out of memory",
        "free some memory, or use fewer workers",
    ),
    r"Too many open files|(fork|spawn)\w*: .*Resource temporarily unavailable|can't start new thread": (
        "the host has too many open files or processes",
        "raise `ulimit -n` and `ulimit -u`",
    ),
}
"""For the words of the system, the compiler or ttnn: the cause, and its fix."""

_CONTEXT_CHARACTERS = 100
"""How much of a long message is quoted before the words that name the fault."""


def is_host_fault(detail: str) -> bool:
    """Return whether an error's text, or a stored row's detail, blames the host."""
    return any(re.search(pattern, detail) for pattern in _FAULTS)


def raise_if_host_fault(detail: str) -> None:
    """Raise HostFaultError if the text blames the host. Give the whole text: a compiler's cause comes last."""
    for pattern, (cause, fix) in _FAULTS.items():
        if found := re.search(pattern, detail):
            start = max(0, found.start() - _CONTEXT_CHARACTERS)
            quote = " ".join(detail[start : found.end()].split())
            raise HostFaultError(f"{cause} ({quote}); {fix}, then run the same command again")


def raise_if_host_error(error: BaseException) -> None:
    """Raise HostFaultError if the exception blames the host."""
    if isinstance(error, HostFaultError):
        raise error
    raise_if_host_fault(f"{type(error).__name__}: {error}")
