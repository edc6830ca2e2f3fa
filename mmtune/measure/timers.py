"""Ways to time a call. Each returns samples in ns, after a run of its own that compiles the call if need be."""

import importlib.util
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from mmtune.errors import InputError

TRACE_REGION_BYTES = 64 << 20
TRACE_NS = 2e6
"""Repeats are added to a trace until it is about this long, so that the host's jitter is small beside it."""
MAX_REPEATS = 64
PROFILER_VARIABLES = (
    "TT_METAL_DEVICE_PROFILER",
    "TT_METAL_PROFILER_MID_RUN_DUMP",
    "TT_METAL_PROFILER_CPP_POST_PROCESS",
)
_KERNEL_TIME = "DEVICE KERNEL DURATION [ns]"


def trace(device: Any, call: Callable[[], Any], samples: int) -> list[float]:
    """Replay a trace of one call and a trace of many. The difference is free of the cost of starting a replay."""
    import ttnn

    traces: list[Any] = []

    def capture(calls: int) -> Any:
        traces.append(ttnn.begin_trace_capture(device, cq_id=0))
        try:
            for _ in range(calls):
                call()
        finally:  # a capture that is left open blocks the device's queue
            ttnn.end_trace_capture(device, traces[-1], cq_id=0)
        replay(traces[-1])  # the first replay is slower
        return traces[-1]

    def replay(trace_id: Any) -> int:
        start = time.perf_counter_ns()
        ttnn.execute_trace(device, trace_id, cq_id=0, blocking=False)
        ttnn.synchronize_device(device)
        return time.perf_counter_ns() - start

    call()  # a capture can't load a program, and a worker that was restarted has none
    ttnn.synchronize_device(device)
    try:
        one = capture(1)
        repeats = max(2, min(MAX_REPEATS, int(TRACE_NS / replay(one))))
        many = capture(1 + repeats)
        pairs = [(replay(one), replay(many)) for _ in range(samples)]
    finally:
        for trace_id in traces:
            ttnn.release_trace(device, trace_id)
    fixed = sorted(short for short, _ in pairs)[len(pairs) // 2]
    return [(long - fixed if long > fixed else long) / repeats for _, long in pairs]


def profiler(device: Any, call: Callable[[], Any], samples: int) -> list[float]:
    """Kernel time from the device profiler, summed over the call's programs, on the slowest chip."""
    import ttnn

    if unset := [name for name in PROFILER_VARIABLES if os.environ.get(name) != "1"]:
        raise InputError(f"the profiler timer needs a Tracy build of tt-metal and {unset[0]}=1; use --timer trace")

    def read() -> float:
        ttnn.synchronize_device(device)
        ttnn.ReadDeviceProfiler(device)
        chips = ttnn.profiler.get_latest_programs_perf_data().values()
        timed = [[p.program_analyses_results.get(_KERNEL_TIME) for p in programs] for programs in chips]
        return float(max((sum(result.duration for result in results if result) for results in timed), default=0))

    call()
    read()  # drop that, and what ran before
    times = []
    for _ in range(samples):
        call()
        times.append(read())
    if not all(times):
        raise InputError("the device profiler returned no times, so this build lacks it; use --timer trace")
    return times


def has_profiler() -> bool:
    """Whether ttnn is a Tracy build. Only a build without the profiler holds the message that refuses it."""
    spec = importlib.util.find_spec("ttnn")
    package = Path(spec.origin).parent if spec and spec.origin else Path()
    libraries = [*package.glob("build/lib/libtt_metal.so"), *package.parent.parent.glob("build/lib/libtt_metal.so")]
    return bool(libraries) and b"requires a Tracy-enabled build" not in libraries[0].read_bytes()


def wall(device: Any, call: Callable[[], Any], samples: int) -> list[float]:
    """The host's clock, for ops that run on the host."""

    def timed() -> float:
        start = time.perf_counter_ns()
        call()
        return time.perf_counter_ns() - start

    timed()  # another config ran last, and left the caches and the allocator its way
    return [timed() for _ in range(samples)]


class Timer(NamedTuple):
    run: Callable[[Any, Callable[[], Any], int], list[float]]
    time_kind: str


TIMERS = {
    "trace": Timer(trace, "host_trace"),
    "profiler": Timer(profiler, "device_kernel"),
    "wall": Timer(wall, "wall"),
}
