"""Host cost of the runtime on a mock board, each figure beside its baseline from the same run."""

import statistics
import subprocess
import sys
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from unittest.mock import patch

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
            a, b = op.operands(op.problem_type(*sizes), device, None)
            plain, ours = in_turns(lambda: ttnn.matmul(a, b), lambda: mmtune.matmul(a, b))  # noqa: B023
            text = f"{ours / plain:.2f}x ({ours:.1f} us against {plain:.1f}, {mmtune.explain(a, b).family})"
            report(f"warm call, {'x'.join(map(str, sizes[:3]))}", ours / plain, 1.5, text)
        times = []
        specs = [each for each in map(spec.load, sorted(SWEEPS.glob("*.toml"))) if each.op is op]
        for problem in (p for each in specs for p in each.problems[:60]):
            try:
                a, b, *_ = op.operands(op.concrete(problem, chip_of(device)), device, None)
                start = time.perf_counter()
                mmtune.explain(a, b, transpose_a=problem.transpose_a, transpose_b=problem.transpose_b)
            except RuntimeError:  # too big for the chip
                continue
            times.append((time.perf_counter() - start) * 1e3)
            a = b = None  # before the next operands come
        middle = statistics.median(times)
        report(f"first decision, median of {len(times)} (ms)", middle, 10, f"{middle:.1f}")
        report("first decision, worst (ms)", max(times), 50, f"{max(times):.1f}")


def mesh():
    """What mmtune adds to the ttnn calls of a warm plan, with the weight on the mesh and on the host."""
    import torch

    with mmtune.mock.open("t3k") as device:
        import ttnn

        w = torch.randn(1024, 1024).bfloat16()
        x = ttnn.from_torch(w, layout=ttnn.TILE_LAYOUT, device=device, mesh_mapper=ttnn.ShardTensorToMesh(device, 1))
        placed, issued = mmtune.place(w, like=x), []
        real = {name: getattr(ttnn, name) for name in ("matmul", "reduce_scatter", "all_reduce", "all_gather")}
        real["minimal_matmul"] = ttnn.experimental.minimal_matmul
        with ExitStack() as stack:
            for name, function in real.items():
                owner = ttnn.experimental if name == "minimal_matmul" else ttnn
                spy = partial(lambda f, *a, **k: issued.append(partial(f, *a, **k)) or f(*a, **k), function)
                stack.enter_context(patch.object(owner, name, spy))
            mmtune.matmul(x, placed)
        calls = (lambda: [call() for call in issued], lambda: mmtune.matmul(x, placed), lambda: mmtune.matmul(x, w))
        plain, ours, from_host = in_turns(*calls, repeats=20)
        report(
            "warm mesh plan, added (us)", ours - plain, 30, f"{ours - plain:.1f} ({ours / plain:.2f}x of {plain:.0f})"
        )
        print(f"{'the same with a host weight':44} {from_host - plain:.1f} ({from_host / plain:.2f}x)")


if __name__ == "__main__":
    globals()[sys.argv[1]]()
    sys.exit(bool(missed))
