"""The torch-style interface. docs/runtime.md is its manual."""

import sys
from dataclasses import replace
from typing import Any

import ttnn

from mmtune.errors import InputError, ShapeError
from mmtune.ops import resources
from mmtune.ops.chip import chip_of
from mmtune.ops.matmul.problem import checked_max_error
from mmtune.plan import advice
from mmtune.plan import placement as placing
from mmtune.plan import planner as plan
from mmtune.plan.advice import Advice
from mmtune.runtime import local, mesh, operands, warm, weights
from mmtune.runtime.call import Call
from mmtune.runtime.local import Options
from mmtune.runtime.operands import is_torch
from mmtune.selector.decision import Decision

MAX_CALLS = 4096


def matmul(
    input: Any,
    other: Any,
    *,
    out: Any = None,
    device: Any = None,
    dtype: Any = None,
    memory_config: Any = None,
    compute_kernel_config: Any = None,
    core_grid: Any = None,
    placements: Any = None,
    out_placement: Any = None,
    bias: Any = None,
    activation: str | None = None,
    transpose_a: bool = False,
    transpose_b: bool = False,
    weight_dtype: Any = None,
    max_error: float | None = None,
) -> Any:
    """`torch.matmul` on a Tenstorrent chip or mesh, on the fastest valid config that is known.

    Each operand is a ttnn or a torch tensor. The result is a ttnn tensor if either is one.
    `max_error` is the relative L2 error that is allowed. Without it, the plain ttnn call's error sets the budget.
    """
    if max_error is not None:
        max_error = checked_max_error(max_error)
    fields = (
        transpose_a,
        transpose_b,
        activation,
        dtype,
        memory_config,
        compute_kernel_config,
        core_grid,
        max_error,
        None,
    )
    options = tuple.__new__(Options, fields)  # a third of the constructor's time
    where = None if placements is out_placement is None else _where(placements, out_placement)
    if out is device is weight_dtype is None and (result := warm.run(input, other, bias, options, where)) is not None:
        return result
    if is_torch(input) and is_torch(other):
        input, other, bias = map(operands.autocast, (input, other, bias))
        if _needs_gradient(input, other, bias):
            if out is not None:
                raise RuntimeError("matmul(): functions with out=... arguments don't support automatic differentiation")
            from mmtune.frontends.autograd import differentiable

            return differentiable(input, other, bias, options, device, weight_dtype)
    return run(
        input,
        other,
        bias,
        options,
        out=out,
        device=device,
        placements=placements,
        out_placement=out_placement,
        weight_dtype=weight_dtype,
    )


def linear(input: Any, weight: Any, bias: Any = None, *, activation: str | None = None, **keywords: Any) -> Any:
    """`activation(input @ weight.T + bias)`. As in torch, the weight is [N, K]. Other keywords are `matmul`'s."""
    if len(getattr(weight, "shape", ())) > 2 and any(size != 1 for size in tuple(weight.shape)[:-2]):
        raise ShapeError(f"linear expects a weight of [out_features, in_features], not {tuple(weight.shape)}")
    return matmul(input, weight, bias=bias, activation=activation, transpose_b=True, **keywords)


def explain(input: Any, other: Any, **keywords: Any) -> Decision:
    """What `matmul` would run with these arguments, and why. Nothing is run or uploaded."""
    call, device = call_for(input, other, **keywords)
    program, described = call.program, call.described
    as_given = not any(each and each.on_host for each in described) and call.shortcut()
    if program and program.in_place and as_given and len(program.plan.decision.steps) == 1:
        bias = keywords.get("bias")
        # The pick that is remembered for these very tensors, which follows the free L1.
        decision = local.pick_for(input, other, bias, program.local, may_time=False).decision
        if program.plan.local_limit is None:
            return decision
        return replace(decision, plain_error=program.plan.decision.plain_error)
    return call.decision(device)


def advise(input: Any, other: Any, **keywords: Any) -> list[Advice]:
    """Other layouts in which `matmul` with these arguments would be faster, the greatest gain first."""
    call, device = call_for(input, other, **keywords)
    if call.program is None:
        return []
    if call.mesh_shape != (1, 1):
        return advice.for_mesh(call.request)
    on_host = [name for name, each in zip("ab", call.described, strict=False) if each and each.placement is None]
    problem = call.program.plan.decision.problem
    # Advice is in terms of the caller's tensors, so there is none for ones that are first reshaped or repeated.
    fixed = ("a", "b", "out") if call.program.is_lowered or call.dropped else on_host
    return advice.for_chip(problem, chip_of(device), fixed, operands_loaded=True)


def place(weight: Any, *, like: Any, **keywords: Any) -> Any:
    """Upload a host weight now, as `matmul(like, weight, **keywords)` would, and return it for use with `matmul`."""
    call, device = call_for(like, weight, **keywords)
    if call.program is None:
        raise InputError("an empty weight has nothing to place")
    # Detached, since a weight whose gradient is being recorded is not kept.
    bias: Any = keywords.get("bias")
    weight, bias = (t.detach() if is_torch(t) else t for t in (weight, bias))
    call.on_device(2, bias, device, keep=True)
    return call.placed_weight(weight, device)


def redistribute(tensor: Any, placement: Any, *, source: Any = None) -> Any:
    """The same logical mesh tensor, placed another way. `source` says how it lies now, if its label is false.

    A block float that has to be cut or joined inside a tile comes back as bf16, with the same values.
    """
    device = operands.device_of((tensor,), None)
    now, on = operands.describe(tensor, device, source), mesh.mesh_of(device)
    target = placing.parsed(placement, len(now.shape), on.shape)
    if now.on_host or len(now.shape) < 2 or placing.local_shape(now.shape, target, on.shape) is None:
        raise InputError("redistribute takes a device matrix whose sizes divide evenly as asked; shard another dim")
    if target == now.placement:
        out = tensor if source is None else ttnn.clone(mesh.in_dram(tensor))
    elif not on.fabric and any(now.placement or ()):
        raise InputError(plan.NO_FABRIC)
    else:
        operand = plan.Operand(now.shape, now.dtype, now.memory, now.placement)
        moves, _ = plan.redistribution(on, operand, target)
        moved = mesh.mover(moves, plan.exact_dtype(on, operand, target), on.chip.arch)
        out = moved(tensor if now.row_major else mesh.trimmed(tensor))
    if out is not tensor:
        out.update_tensor_topology(mesh.topology(target, len(now.shape), on.shape))
    return out


def invalidate(weight: Any = None) -> None:
    """Forget a cached host weight, or all of them. It is uploaded again when it is next used."""
    weights.invalidate(weight)


def call_for(
    a: Any,
    b: Any,
    *,
    bias: Any = None,
    out: Any = None,
    device: Any = None,
    placements: Any = None,
    out_placement: Any = None,
    weight_dtype: Any = None,
    max_error: float | None = None,
    **keywords: Any,
) -> tuple[Call, Any]:
    """The worked-out call for `matmul`'s arguments, and its device."""
    options = Options(max_error=checked_max_error(max_error), **keywords)
    return _call(a, b, bias, _into(out, options), device, placements, out_placement, weight_dtype)


def _needs_gradient(*tensors: Any) -> bool:
    torch, tensors = sys.modules["torch"], tuple(filter(is_torch, tensors))
    if any(torch.autograd.forward_ad.unpack_dual(t).tangent is not None for t in tensors):
        raise NotImplementedError("forward-mode differentiation is not supported; use backward()")
    return torch.is_grad_enabled() and any(t.requires_grad for t in tensors)


def _where(placements: Any, out_placement: Any) -> str | None:
    return None if placements is out_placement is None else repr((placements, out_placement))


def _into(out: Any, options: Options) -> Options:
    return options._replace(dtype=options.dtype or out.dtype) if isinstance(out, ttnn.Tensor) else options


def _call(
    a: Any, b: Any, bias: Any, options: Options, device: Any, placements: Any, out_placement: Any, weight_dtype: Any
) -> tuple[Call, Any]:
    device = operands.device_of((a, b, bias), device)
    if placements is not None and (not isinstance(placements, tuple | list) or len(placements) not in (2, 3)):
        raise InputError(
            "placements= takes one placement for each operand, as in (-1, 'replicate'); None keeps a label"
        )
    a_at, b_at, bias_at = (*(placements or ()), None, None, None)[:3]
    described = (
        operands.describe(a, device, a_at),
        operands.describe(b, device, b_at),
        None if bias is None else operands.describe(bias, device, bias_at),
    )
    if not (described[0].is_ttnn or described[1].is_ttnn) and a.dtype != b.dtype:
        raise RuntimeError(f"expected m1 and m2 to have the same dtype, but got: {a.dtype} != {b.dtype}")
    calls: dict[Any, Call] = resources.kept(device, "calls", dict)
    key = (described, options.key(), None if out_placement is None else repr(out_placement), weight_dtype)
    if (call := calls.get(key)) is None:
        if len(calls) >= MAX_CALLS:
            calls.clear()
        call = calls[key] = Call(device, described, options.frozen(), out_placement, weight_dtype)
    return call, device


def run(
    a: Any,
    b: Any,
    bias: Any,
    options: Options,
    *,
    out: Any = None,
    device: Any = None,
    placements: Any = None,
    out_placement: Any = None,
    weight_dtype: Any = None,
    keep: bool = True,
) -> Any:
    """`matmul` without autograd. With `keep` false, no host operand is cached."""
    if out_placement is None and isinstance(out, ttnn.Tensor) and out.device() is not None:
        out_placement = operands.describe(out, out.device()).placement
    call, device = _call(a, b, bias, _into(out, options), device, placements, out_placement, weight_dtype)
    as_ttnn = call.described[0].is_ttnn or call.described[1].is_ttnn
    if out is not None:
        _check_out(out, call, as_ttnn, a)
    result = call.run(a, b, bias, device, keep)
    if not as_ttnn:
        torch = sys.modules["torch"]
        named = options.dtype and (torch.float32 if options.dtype == ttnn.float32 else torch.bfloat16)
        result = call.to_torch(result, named or a.dtype)
        return (
            result if out is None else (out if out.shape == result.shape else out.resize_(result.shape)).copy_(result)
        )
    if out is None:
        warm.remember(a, b, bias, options, _where(placements, out_placement), call)
        return result
    if 0 not in call.shape:  # through a copy, because `out` may be an operand too
        ttnn.copy(result if out.layout == result.layout else ttnn.to_layout(result, out.layout), out)
    out.update_tensor_topology(call.label)
    return out


def _check_out(out: Any, call: Call, as_ttnn: bool, a: Any) -> None:
    if not (isinstance(out, ttnn.Tensor) and out.device() is not None if as_ttnn else is_torch(out)):
        raise TypeError(
            f"out= must be a {'ttnn tensor on the device' if as_ttnn else 'torch tensor'}, as the result is"
        )
    if as_ttnn and tuple(out.shape) != call.local_shape:
        raise ShapeError(
            f"out has shape {tuple(out.shape)}, and the result has {call.local_shape}; a device tensor can't be resized"
        )
    if not as_ttnn and out.dtype != a.dtype:
        raise RuntimeError(f"Expected out tensor to have dtype {a.dtype}, but got {out.dtype} instead")
