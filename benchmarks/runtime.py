"""Host cost of the runtime on a mock board, each figure beside its baseline from the same run."""

import statistics
import subprocess
import sys
import time
from pathlib import Path

import mmtune
from mmtune import ops
from mmtune.ops.chip import chip_of
from mmtune.sweep import spec

SWEEPS = Path(__file__).parents[1] / "sweeps"
missed = []


def report(name, value, target, text):
    print(f"{name:44} {text:52} target {target:g}{'' if value <= target else '  MISSED'}")
    missed.extend([name] * (value > target))


def in_turns(*calls, rounds=40, repeats=100):
    """The median microseconds of each call."""
    times = [[] for _ in calls]
    for _ in range(rounds):
        for call, samples in zip(calls, times, strict=True):
            start = time.perf_counter()
            for _ in range(repeats):
                call()
            samples.append((time.perf_counter() - start) / repeats * 1e6)
    return [statistics.median(samples) for samples in times]


def imports():
    code = "import time, numpy; t = time.perf_counter(); import mmtune; print(time.perf_counter() - t)"
    ms = min(float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(5)) * 1e3
    report("import mmtune, after numpy (ms)", ms, 100, f"{ms:.1f}")


def one_chip():
    op = ops.get("matmul")
    with mmtune.mock.open("p150") as device:
        import ttnn

        for sizes in ((1024, 1024, 1024), (32, 4096, 4096), (2048, 4096, 14336), (512, 64, 512, 12, 12)):
            a, b = op.operands(op.Problem(*sizes), device, None)
            plain, ours = in_turns(lambda: ttnn.matmul(a, b), lambda: mmtune.matmul(a, b))  # noqa: B023
            text = f"{ours / plain:.2f}x ({ours:.1f} us against {plain:.1f}, {mmtune.explain(a, b).family})"
            report(f"warm call, {'x'.join(map(str, sizes[:3]))}", ours / plain, 1.5, text)
        times = []
        for problem in (p for path in sorted(SWEEPS.glob("*.toml")) for p in spec.load(path).problems[:60]):
            try:
                a, b, *_ = op.operands(op.concrete(problem, chip_of(device)), device, None)
                start = time.perf_counter()
                mmtune.explain(a, b, transpose_a=problem.transpose_a, transpose_b=problem.transpose_b)
            except RuntimeError:  # too big for the chip
                continue
            times.append((time.perf_counter() - start) * 1e3)
            del a, b
        middle = statistics.median(times)
        report(f"first decision, median of {len(times)} (ms)", middle, 10, f"{middle:.1f}")
        report("first decision, worst (ms)", max(times), 50, f"{max(times):.1f}")


if __name__ == "__main__":
    globals()[sys.argv[1]]()
    sys.exit(bool(missed))
