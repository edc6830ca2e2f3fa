"""Send an existing model's `ttnn.matmul` and `ttnn.linear` calls through the tuner, with no change to its code."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import ttnn

from mmtune.errors import InputError, NoConfigError
from mmtune.ops.matmul.problem import ACTIVATIONS
from mmtune.runtime import local, mesh, record
from mmtune.runtime.local import Options
from mmtune.selector import settings

_TUNED = {
    "transpose_a",
    "transpose_b",
    "bias",
    "activation",
    "memory_config",
    "dtype",
    "compute_kernel_config",
    "core_grid",
}


class Summary:
    """What went through the tuner, and what did not."""

    def __init__(self) -> None:
        self.tuned: Counter[Any] = Counter()
        self.decisions: dict[Any, Any] = {}
        self.untouched = 0

    def __str__(self) -> str:
        lines = [f"mmtune: {self.tuned.total():,} calls tuned, {self.untouched:,} passed through; times are modelled"]
        for problem, count in self.tuned.most_common():
            d = self.decisions[problem]
            lines.append(f"{count:8,} x {d.predicted_ns / 1e3:9,.1f} us  {d.family:12} {d.basis:9} {problem}")
        return "\n".join(lines)


class _Patched:
    """Stands in for a ttnn op, whose other attributes it passes on."""

    def __init__(self, real: Any, summary: Summary) -> None:
        self.__wrapped__, self.summary = real, summary

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        if sys._getframe(1).f_globals.get("__name__", "").startswith("mmtune."):
            return self.__wrapped__(*args, **keywords)  # mmtune's own launch
        given = {name: value for name, value in keywords.items() if value is not None}
        operands = [*args, *(given.pop(name) for name in ("input_tensor_a", "input_tensor_b") if name in given)]
        if len(operands) == 2 and (options := _options(operands[0], operands[1], given)) is not None:
            try:
                return self._tuned(operands[0], operands[1], given.get("bias"), options)
            except (NoConfigError, InputError) as error:
                settings.fallback(f"ttnn's own call is used, since {error}")
        self.summary.untouched += 1
        return self.__wrapped__(*args, **keywords)

    def _tuned(self, a: Any, b: Any, bias: Any, options: Options) -> Any:
        out, pick = local.product(
            mesh.trimmed(a), mesh.trimmed(b), None if bias is None else mesh.trimmed(bias), options
        )
        self.summary.tuned[pick.decision.problem] += 1
        self.summary.decisions[pick.decision.problem] = pick.decision
        return out


def _options(a: Any, b: Any, given: dict[str, Any]) -> Options | None:
    """The call as mmtune's options, if mmtune can give the result that ttnn would."""
    bias, activation = given.get("bias"), given.get("activation")
    tensors = (a, b) if bias is None else (a, b, bias)
    if not given.keys() <= _TUNED or not all(isinstance(t, ttnn.Tensor) and t.device() is not None for t in tensors):
        return None
    if any(t.layout != ttnn.TILE_LAYOUT or not t.logical_volume() or "FLOAT" not in t.dtype.name for t in tensors):
        return None
    a_shape, b_shape, turn_a, turn_b = (
        tuple(a.shape),
        tuple(b.shape),
        bool(given.get("transpose_a")),
        bool(given.get("transpose_b")),
    )
    if not 2 <= len(b_shape) <= len(a_shape) or a_shape[-1 - turn_a] != b_shape[-2 + turn_b]:
        return None
    one_b, N = set(b_shape[:-2]) <= {1}, b_shape[-1 - turn_b]
    one_a = len(a_shape) == len(b_shape) and set(a_shape[:-2]) <= {1}
    if not (one_b or one_a or a_shape[:-2] == b_shape[:-2]) or not (activation is None or activation in ACTIVATIONS):
        return None
    if bias is not None and not (
        one_b and len(bias.shape) <= len(a_shape) and bias.logical_volume() == bias.shape[-1] == N
    ):
        return None
    # With a sharded output ttnn picks the shard shape, and the model's later ops may count on it.
    memory_config, dtype, compute = given.get("memory_config"), given.get("dtype"), given.get("compute_kernel_config")
    if memory_config is not None and memory_config.is_sharded():
        return None
    # With a core grid, ttnn's own fidelity is lower, except for fp32.
    if compute is None and "core_grid" in given and not a.dtype == b.dtype == ttnn.float32:
        fp32_out, fidelity = (dtype or a.dtype) == ttnn.float32, ttnn.MathFidelity.LoFi
        compute = ttnn.WormholeComputeKernelConfig(
            math_fidelity=fidelity, math_approx_mode=False, fp32_dest_acc_en=fp32_out, packer_l1_acc=not fp32_out
        )
    return Options(turn_a, turn_b, activation, dtype, memory_config, compute, given.get("core_grid"))


@contextmanager
def patched(report: Callable[[str], Any] | None = lambda text: print(text, file=sys.stderr)) -> Iterator[Summary]:
    """Tune the calls that have no program config. At exit `report` gets a summary with a line for each problem."""
    if isinstance(ttnn.matmul, _Patched):
        yield ttnn.matmul.summary
        return
    record.check()
    summary, real = Summary(), {name: getattr(ttnn, name) for name in ("matmul", "linear")}
    for name, function in real.items():
        setattr(ttnn, name, _Patched(function, summary))
    try:
        yield summary
    finally:
        for name, function in real.items():
            setattr(ttnn, name, function)
        if report:
            report(str(summary))
