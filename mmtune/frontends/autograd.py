"""Gradients for torch operands. Both backward products go through the tuner as problems of their own."""

from typing import Any

import torch

from mmtune.errors import unknown
from mmtune.ops.matmul.problem import ACTIVATIONS
from mmtune.runtime import api, weights
from mmtune.runtime.local import Options


class _Product(torch.autograd.Function):  # type: ignore[misc]
    """Of operands of rank 2 or more."""

    @staticmethod
    def forward(a: Any, b: Any, bias: Any, options: Options, keywords: dict[str, Any]) -> Any:
        return api.run(a, b, bias, options, **keywords)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        a, b, bias, ctx.options, ctx.keywords = inputs
        ctx.save_for_backward(a if ctx.needs_input_grad[1] else None, b if ctx.needs_input_grad[0] else None)
        ctx.dtype, ctx.shapes = a.dtype, (a.shape, b.shape, None if bias is None else bias.shape)

    @staticmethod
    def backward(ctx: Any, grad: Any) -> tuple[Any, ...]:
        (a, b), options, (a_shape, b_shape, bias_shape) = ctx.saved_tensors, ctx.options, ctx.shapes
        turn_a, turn_b, grad = options.transpose_a, options.transpose_b, grad.to(ctx.dtype)

        def product(x: Any, y: Any, turn_x: bool, turn_y: bool) -> Any:
            turned = options._replace(transpose_a=turn_x, transpose_b=turn_y, dtype=None, memory_config=None)
            keep = y is b and ctx.keywords["keep"]  # a frozen weight, never an activation or a gradient
            return _Product.apply(x, y, None, turned, {"device": ctx.keywords["device"], "keep": keep})

        a_grad = b_grad = bias_grad = None
        if ctx.needs_input_grad[0]:
            a_grad = product(b, grad, turn_b, True) if turn_a else product(grad, b, False, not turn_b)
            a_grad = a_grad.sum_to_size(a_shape)
        if ctx.needs_input_grad[1]:
            if len(b_shape) == 2 and not turn_a:  # with the batch folded into K, the product itself sums over it
                a, grad_2d = a.flatten(0, -2), grad.flatten(0, -2)
            else:
                grad_2d = grad
            b_grad = product(grad_2d, a, True, turn_a) if turn_b else product(a, grad_2d, not turn_a, False)
            b_grad = b_grad.sum_to_size(b_shape)
        if ctx.needs_input_grad[2]:
            bias_grad = grad.flatten(0, -2).sum(0).reshape(bias_shape)
        return a_grad, b_grad, bias_grad, None, None


def differentiable(a: Any, b: Any, bias: Any, options: Options, device: Any, weight_dtype: Any) -> Any:
    if min(a.dim(), b.dim()) == 0:
        return api.run(a, b, bias, options, device=device)  # for its error
    flags = options._replace(
        activation=None,
        transpose_a=options.transpose_a and a.dim() > 1,
        transpose_b=options.transpose_b or b.dim() == 1,
    )
    # Grad mode is off inside the function, so the cache can't see for itself that a weight is being trained.
    trained = [t for t in (b, bias) if getattr(t, "requires_grad", False)]
    if not torch._C._are_functorch_transforms_active():  # whose tensors have no storage
        for tensor in trained:
            weights.invalidate(tensor, keep_pinned=True)
    keywords = {"device": device, "weight_dtype": weight_dtype, "keep": not trained}
    out = _Product.apply(torch.atleast_2d(a), torch.atleast_2d(b), bias, flags, keywords)
    out = out.squeeze(-2) if a.dim() == 1 else out
    out = out.squeeze(-1) if b.dim() == 1 else out
    if not (name := str(options.activation or "").lower()):
        return out
    if name not in ACTIVATIONS:
        raise unknown("activation", name, ACTIVATIONS)
    # The activation's own gradient needs its input, so it is left to torch.
    return (
        torch.nn.functional.gelu(out, approximate="tanh")
        if name == "gelu_approx"
        else getattr(torch.nn.functional, name)(out)
    )
