"""`torch.compile(model, backend="mmtune")`: matrix products go to the device, and all else stays in torch."""

from typing import Any

import torch

import mmtune
from mmtune.runtime.operands import autocast


def _on_device(*tensors: Any, **keywords: Any) -> bool:
    """Anything else, such as an integer product or a `vmap`, is left to torch with its own errors."""
    if keywords or torch._C._are_functorch_transforms_active():
        return False
    dense = all(isinstance(t, torch.Tensor) and t.is_cpu and t.layout == torch.strided for t in tensors)
    return dense and all(t.is_floating_point() and t.dtype == tensors[0].dtype for t in tensors)


def _product(original: Any, *args: Any, **keywords: Any) -> Any:
    operands = [*args, *(keywords[name] for name in ("input", "other", "mat2") if name in keywords)]
    rest = {name: value for name, value in keywords.items() if name not in ("input", "other", "mat2")}
    return (
        mmtune.matmul(*operands)
        if len(operands) == 2 and _on_device(*operands, **rest)
        else original(*args, **keywords)
    )


def _linear(original: Any, input: Any, weight: Any, bias: Any = None) -> Any:
    if not _on_device(input, weight, *([] if bias is None else [bias])):
        return original(input, weight, bias)
    if bias is None or (weight.dim() == 2 and bias.shape == weight.shape[:1]):
        return mmtune.linear(input, weight, bias)
    return mmtune.linear(input, weight) + bias


def _addmm(original: Any, input: Any, mat1: Any, mat2: Any, *, beta: Any = 1, alpha: Any = 1, **keywords: Any) -> Any:
    if not _on_device(input, mat1, mat2, **keywords):
        return original(input, mat1, mat2, beta=beta, alpha=alpha, **keywords)
    if alpha == beta == 1 and input.shape == mat2.shape[1:]:
        return mmtune.matmul(mat1, mat2, bias=input)
    out = alpha * mmtune.matmul(mat1, mat2)
    return out if beta == 0 else out + beta * input  # with beta = 0, torch ignores even a NaN in the input


_BY_NAME: dict[str, Any] = {
    **dict.fromkeys(("mm", "bmm", "matmul", "__matmul__", "imatmul", "linalg_matmul"), _product),
    "linear": _linear,
    "addmm": _addmm,
}
_HOMES = ("torch", "torch._C._nn", "torch._C._linalg", "torch._ops.aten", "torch.nn.functional", "_operator")


def backend(graph: Any, example_inputs: list[Any]) -> Any:
    """Products run on ttnn's default device. The weights are the graph's inputs, so the weight cache knows them."""
    for module in graph.modules():  # a checkpointed region or a branch is a graph of its own
        if isinstance(module, torch.fx.GraphModule):
            for node in module.graph.nodes:
                _redirect(node)
            module.recompile()
    return graph.forward


def _redirect(node: Any) -> None:
    if node.op == "call_method" and node.target in _BY_NAME:
        original, name = getattr(torch.Tensor, node.target), node.target
    elif node.op == "call_function" and getattr(node.target, "__module__", "") in _HOMES:
        original, name = node.target, node.target.__name__.removesuffix(".default")
    else:
        return

    def on_device(*args: Any, **keywords: Any) -> Any:
        if (out := keywords.pop("out", None)) is not None:
            return original(*args, out=out, **keywords)
        return _BY_NAME[name](original, *map(autocast, args), **{k: autocast(v) for k, v in keywords.items()})

    if name in _BY_NAME:
        node.op, node.target = "call_function", on_device
