"""`mmtune.matmul`, `linear` and `explain`."""

from typing import Any

import ttnn

from mmtune.errors import InputError, ShapeError
from mmtune.runtime import local
from mmtune.runtime.decision import Decision
from mmtune.runtime.local import Options


def matmul(input: Any, other: Any, *, bias: Any = None, **keywords: Any) -> Any:
    """The product of two tiled device tensors, on the fastest valid config that is known."""
    return local.product(*_checked(input, other, bias, Options(**keywords)))


def linear(input: Any, weight: Any, bias: Any = None, *, activation: str | None = None, **keywords: Any) -> Any:
    """`activation(input @ weight.T + bias)`. As in torch, the weight is [N, K]."""
    return local.product(*_checked(input, weight, bias, Options(False, True, activation, **keywords)))


def explain(input: Any, other: Any, *, bias: Any = None, **keywords: Any) -> Decision:
    """What `matmul` would run, and why. Nothing runs."""
    return local.pick_for(*_checked(input, other, bias, Options(**keywords)), may_time=False).decision


def _checked(a: Any, b: Any, bias: Any, options: Options) -> tuple[Any, Any, Any, Options]:
    if not all(isinstance(t, ttnn.Tensor) and t.device() for t in (a, b)):
        raise InputError("both operands must be ttnn tensors on a device")
    if a.shape[-1 - options.transpose_a] != b.shape[-2 + options.transpose_b]:
        raise ShapeError(f"shapes {tuple(a.shape)} and {tuple(b.shape)} cannot be multiplied")
    return a, b, bias, options
