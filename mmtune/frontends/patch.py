"""Send an existing model's `ttnn.matmul` and `ttnn.linear` calls through the tuner, with no change to its code."""

import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import ttnn

from mmtune.errors import InputError, NoConfigError
from mmtune.ops.matmul import Problem
from mmtune.ops.matmul.problem import ACTIVATIONS
from mmtune.ops.types import ComputeKernelConfig, Tensor
from mmtune.plan.shapes import matrix
from mmtune.runtime import cache, record
from mmtune.runtime.keywords import Keywords
from mmtune.selector import settings
from mmtune.selector.decision import Decision

PATCHED_OPS = ("matmul", "linear")
_OPERAND_KEYWORDS = ("input_tensor_a", "input_tensor_b")
_TUNED_KEYWORDS = {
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
        self.tuned: Counter[Problem] = Counter()
        self.decisions: dict[Problem, Decision] = {}
        self.untouched = 0
        self._lock = threading.Lock()

    def count(self, decision: Decision | None) -> None:
        """Count a call that ran with this decision, or that was passed through."""
        with self._lock:
            if decision is None:
                self.untouched += 1
            else:
                self.tuned[decision.problem] += 1
                self.decisions[decision.problem] = decision

    def __str__(self) -> str:
        with self._lock:
            counts = f"{self.tuned.total():,} calls tuned, {self.untouched:,} passed through"
            lines = [f"mmtune: {counts}; times are modelled"]
            for problem, calls in self.tuned.most_common():
                decision = self.decisions[problem]
                time_us = decision.predicted_ns / 1e3
                lines.append(f"{calls:8,} x {time_us:9,.1f} us  {decision.family:12} {decision.basis:9} {problem}")
        return "\n".join(lines)


class _Patched:
    """Stands in for a ttnn op, whose other attributes it passes on."""

    def __init__(self, real: Any, summary: Summary) -> None:
        self.__wrapped__ = real
        self.summary = summary

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __call__(self, *args: Any, **keywords: Any) -> Tensor:
        is_mmtunes_own_launch = sys._getframe(1).f_globals.get("__name__", "").startswith("mmtune.")
        if is_mmtunes_own_launch:
            return self.__wrapped__(*args, **keywords)
        given = {name: value for name, value in keywords.items() if value is not None}
        operands = [*args, *(given.pop(name) for name in _OPERAND_KEYWORDS if name in given)]
        if len(operands) == 2 and _can_be_tuned(*operands, given=given):
            try:
                return self._tuned(*operands, given=given)
            except (NoConfigError, InputError) as error:
                settings.fallback(f"ttnn's own call is used, since {error}")
        self.summary.count(None)
        return self.__wrapped__(*args, **keywords)

    def _tuned(self, a: Tensor, b: Tensor, *, given: dict[str, Any]) -> Tensor:
        keywords = Keywords(
            transpose_a=bool(given.get("transpose_a")),
            transpose_b=bool(given.get("transpose_b")),
            activation=given.get("activation"),
            dtype=given.get("dtype"),
            memory_config=given.get("memory_config"),
            compute_kernel_config=_compute_config(a, b, given),
            core_grid=given.get("core_grid"),
            as_ttnn=True,
        )
        device = a.device()
        call = cache.call_for(a, b, given.get("bias"), keywords, device)
        out = call.run(a, b, given.get("bias"), device)
        self.summary.count(call.latest.plan.decision)
        return out


def _can_be_tuned(a: object, b: object, *, given: dict[str, Any]) -> bool:
    """Tell whether mmtune can give the result that ttnn would."""
    bias = given.get("bias")
    tensors = (a, b) if bias is None else (a, b, bias)
    if not given.keys() <= _TUNED_KEYWORDS or not all(map(_is_tiled_on_a_device, tensors)):
        return False
    if "activation" in given and given["activation"] not in ACTIVATIONS:
        return False
    # With a sharded output ttnn picks the shard shape, and the model's later ops may count on it.
    if "memory_config" in given and given["memory_config"].is_sharded():
        return False
    return _has_usual_shapes(a, b, bias, given)


def _is_tiled_on_a_device(tensor: Tensor) -> bool:
    if not isinstance(tensor, ttnn.Tensor) or tensor.device() is None:
        return False
    return bool(tensor.layout == ttnn.TILE_LAYOUT and tensor.logical_volume() and "FLOAT" in tensor.dtype.name)


def _has_usual_shapes(a: Tensor, b: Tensor, bias: Tensor, given: dict[str, Any]) -> bool:
    a_shape = tuple(a.shape)
    b_shape = tuple(b.shape)
    if not 2 <= len(b_shape) <= len(a_shape):
        return False
    _, a_inner = matrix(a_shape, bool(given.get("transpose_a")))
    b_inner, N = matrix(b_shape, bool(given.get("transpose_b")))
    has_one_b = set(b_shape[:-2]) <= {1}
    has_one_a = len(a_shape) == len(b_shape) and set(a_shape[:-2]) <= {1}
    if a_inner != b_inner or not (has_one_b or has_one_a or a_shape[:-2] == b_shape[:-2]):
        return False
    if bias is None:
        return True
    is_one_row = len(bias.shape) > 0 and bias.logical_volume() == bias.shape[-1] == N
    return bool(has_one_b and is_one_row and len(bias.shape) <= len(a_shape))


def _compute_config(a: Tensor, b: Tensor, given: dict[str, Any]) -> ComputeKernelConfig:
    """Keep ttnn's own precision. With a core grid and no compute config that is LoFi, except for fp32."""
    is_fp32 = a.dtype == b.dtype == ttnn.float32
    if "compute_kernel_config" in given or "core_grid" not in given or is_fp32:
        return given.get("compute_kernel_config")
    fp32_out = given.get("dtype", a.dtype) == ttnn.float32
    return ttnn.WormholeComputeKernelConfig(
        math_fidelity=ttnn.MathFidelity.LoFi,
        math_approx_mode=False,
        fp32_dest_acc_en=fp32_out,
        packer_l1_acc=not fp32_out,
    )


class _Patching:
    """ttnn is patched for the whole process, from when the first block is entered until the last one is left."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._blocks = 0
        self._real_ops: dict[str, Any] = {}
        self._summary = Summary()

    def enter(self) -> Summary:
        with self._lock:
            if self._blocks == 0:
                record.check()
                self._summary = Summary()
                self._real_ops = {name: getattr(ttnn, name) for name in PATCHED_OPS}
                for name, real in self._real_ops.items():
                    setattr(ttnn, name, _Patched(real, self._summary))
            self._blocks += 1
            return self._summary

    def leave(self) -> bool:
        """Return whether this was the last block."""
        with self._lock:
            self._blocks -= 1
            if self._blocks == 0:
                for name, real in self._real_ops.items():
                    setattr(ttnn, name, real)
            return self._blocks == 0


_patching = _Patching()


def _print_to_stderr(text: str) -> None:
    print(text, file=sys.stderr)


@contextmanager
def patched(report: Callable[[str], object] | None = _print_to_stderr) -> Iterator[Summary]:
    """Tune the calls that have no program config.

    Blocks that nest or overlap share one summary. When the last one ends, its `report` gets that as text.
    """
    summary = _patching.enter()
    try:
        yield summary
    finally:
        if _patching.leave() and report:
            report(str(summary))
