"""Operands for the correctness gate, and the exact result that they should give."""

from collections.abc import Sequence
from typing import Any

from mmtune.ops.matmul.problem import Problem
from mmtune.ops.tensors import DRAM, make_tensor, memory_named


def operands(p: Problem, device: Any, seed: int | None) -> Sequence[Any]:
    """A, B and any bias. B is scaled so that the product has unit variance and an activation still matters."""
    a_shape = (p.batch_a, *((p.K, p.M) if p.transpose_a else (p.M, p.K)))
    b_shape = (p.batch_b, *((p.N, p.K) if p.transpose_b else (p.K, p.N)))
    wanted = [(a_shape, p.a_dtype, p.a, 1.0), (b_shape, p.b_dtype, p.b, p.K**-0.5)]
    extra = [((1, p.N), str(p.bias), memory_named(DRAM), 1.0)] if p.bias else []
    return [
        make_tensor(shape, dtype, memory, device, None if seed is None else seed + index, std)
        for index, (shape, dtype, memory, std) in enumerate([*wanted, *extra])
    ]


def reference(p: Problem, /, *tensors: Any) -> Any:
    import torch

    a, b, *bias = tensors
    out = (a.mT if p.transpose_a else a) @ (b.mT if p.transpose_b else b)
    out = out + bias[0] if bias else out
    return getattr(torch.nn.functional, p.activation.removesuffix("_approx"))(out) if p.activation else out
