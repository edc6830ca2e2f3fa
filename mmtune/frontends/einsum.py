"""einsum: two operands as one tuned matmul, and one operand as a permutation or a sum."""

import math
import re
from typing import Any

import ttnn

from mmtune import api
from mmtune.errors import ShapeError
from mmtune.plan.placement import is_sharded
from mmtune.runtime import mesh, operands
from mmtune.runtime import tensors as on_device

_TERM = r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*"
_KEYWORDS = {
    "device",
    "dtype",
    "memory_config",
    "compute_kernel_config",
    "core_grid",
    "activation",
    "weight_dtype",
    "max_error",
}
Labels = list[Any]
"""A letter for each dim, or a negative number for one under the ellipsis."""


def einsum(equation: str, *tensors: Any, **keywords: Any) -> Any:
    """As `torch.einsum`. `_KEYWORDS` are `mmtune.matmul`'s. Sums and permutations happen where the tensor is."""
    tensors = tuple(tensors[0]) if len(tensors) == 1 and isinstance(tensors[0], list | tuple) else tensors
    if not isinstance(equation, str):
        raise NotImplementedError("einsum's sublist format is not supported; give an equation")
    if len(tensors) not in (1, 2):
        raise NotImplementedError(f"einsum with {len(tensors)} operands is not supported; give one or two")
    if unsupported := sorted(keywords.keys() - (_KEYWORDS if len(tensors) == 2 else {"device"})):
        raise NotImplementedError(f"{unsupported[0]}= is not supported by einsum with {len(tensors)} operands")
    for tensor in tensors:
        if not operands.is_torch(tensor) and not isinstance(tensor, ttnn.Tensor):
            raise TypeError(f"an operand must be a ttnn.Tensor or a torch.Tensor, not {type(tensor).__name__}")
        if isinstance(tensor, ttnn.Tensor) and (
            (tensor.is_allocated() and tensor.device() is None)
            or is_sharded(operands.describe(tensor, mesh.shape_of(operands.device_of([tensor], None))).placement)
        ):
            raise NotImplementedError(
                "einsum on a ttnn tensor that is on the host or sharded over a mesh is not supported"
            )
    inputs, output = _parsed(equation, [len(tensor.shape) for tensor in tensors])
    tensors = tuple(on_device.trimmed(tensor) if _is_tiled(tensor) else tensor for tensor in tensors)
    sizes: dict[Any, int] = {}
    for labels, tensor in zip(inputs, tensors, strict=True):
        for label, size in zip(labels, tensor.shape, strict=True):
            if 1 not in (size, sizes.get(label, 1)) and size != sizes[label]:
                raise ShapeError(
                    f"einsum(): subscript {label} has size {size}, which does not broadcast with {sizes[label]}"
                )
            sizes[label] = sizes.get(label, 1) if size == 1 else size
    if len(tensors) == 1:
        out = _arranged(tensors[0], inputs[0], [[label] for label in output], sizes)
        return _apart(_as_dtype(out, tensors[0].dtype), tensors[0])

    # A dim of size 1 is as good as absent, which is how broadcasting falls out.
    left, right = (
        [x for x, size in zip(labels, t.shape, strict=True) if size != 1]
        for labels, t in zip(inputs, tensors, strict=True)
    )
    batch = [x for x in output if x in left and x in right]
    rows, columns = ([x for x in output if x in own and x not in batch] for own in (left, right))
    inner = [x for x in left if x in right and x not in batch]
    transpose_a, transpose_b = (
        left == batch + inner + rows != batch + rows + inner,
        right == batch + columns + inner != batch + inner + columns,
    )
    a = _arranged(tensors[0], inputs[0], [batch, *[rows, inner][:: -1 if transpose_a else 1]], sizes)
    b = _arranged(tensors[1], inputs[1], [batch, *[inner, columns][:: -1 if transpose_b else 1]], sizes)
    if (device := operands.device_of((a, b), keywords.get("device"))).get_num_devices() > 1 and not all(
        map(operands.is_torch, (a, b))
    ):
        keywords["out_placement"] = "replicate"
    memory_config = keywords.pop("memory_config", None)
    labels = batch + rows + columns
    dtype = keywords.get("dtype") or tensors[0].dtype
    if _is_block_float(dtype):
        # A result that is still to be rearranged is rounded to its block format only after that.
        keeps_rows = labels == output and len(columns) == 1
        keywords["dtype"] = dtype if keeps_rows else ttnn.bfloat16
    out = api.matmul(a, b, transpose_a=transpose_a, transpose_b=transpose_b, **keywords | {"device": device})
    out = _arranged(_reshaped(out, [sizes[x] for x in labels]), labels, [[label] for label in output], sizes)
    out = _as_dtype(out, dtype)
    if memory_config is None or operands.is_torch(out) or not out.logical_volume():
        return out
    return on_device.in_memory(out, memory_config)


def _is_tiled(tensor: Any) -> bool:
    return isinstance(tensor, ttnn.Tensor) and tensor.layout == ttnn.TILE_LAYOUT


def _is_block_float(dtype: Any) -> bool:
    return isinstance(dtype, ttnn.DataType) and dtype in (ttnn.bfloat8_b, ttnn.bfloat4_b)


def _as_dtype(tensor: Any, dtype: Any) -> Any:
    """Round a device tensor that was kept in bf16 to the block format that it is meant to have."""
    if operands.is_torch(tensor) or not _is_block_float(dtype) or tensor.dtype == dtype:
        return tensor
    return ttnn.typecast(tensor, dtype)


def _apart(out: Any, given: Any) -> Any:
    """A ttnn view shares its buffer, so deallocating the result would free the input."""
    if operands.is_torch(out) or not out.logical_volume() or out.buffer_address() != given.buffer_address():
        return out
    return ttnn.clone(on_device.in_dram(out))


def _parsed(equation: str, ranks: list[int]) -> tuple[list[Labels], Labels]:
    given, arrow, result = equation.replace(" ", "").partition("->")
    terms = given.split(",")
    if len(terms) != len(ranks) or not all(re.fullmatch(_TERM, term) for term in (*terms, result)):
        raise ShapeError(f"einsum(): {equation!r} is not an equation for {len(ranks)} operands")

    def labels(term: str, hidden: int) -> Labels:
        before, dots, after = term.partition("...")
        return [*before, *(range(-hidden, 0) if dots else ()), *after]

    inputs = [labels(term, rank - len(term.replace("...", ""))) for term, rank in zip(terms, ranks, strict=True)]
    for index, (each, rank) in enumerate(zip(inputs, ranks, strict=True)):
        if len(each) != rank:
            raise ShapeError(
                f"einsum(): the subscripts {terms[index]!r} do not match the {rank} dims of operand {index}"
            )
        if len(set(each)) != rank:
            raise NotImplementedError(
                f"einsum with a repeated index (a diagonal or a trace), as in {terms[index]!r}, is not supported"
            )
    every = [label for each in inputs for label in each]
    once = "".join(sorted(x for x in every if isinstance(x, str) and every.count(x) == 1))
    output = labels(result if arrow else f"...{once}", len({x for x in every if isinstance(x, int)}))
    if len(set(output)) != len(output) or not set(output) <= set(every):
        raise ShapeError(f"einsum(): each subscript of the output {result!r} must appear once, and in an operand")
    return inputs, output


def _reshaped(tensor: Any, shape: list[int]) -> Any:
    return tensor.reshape(shape) if operands.is_torch(tensor) else on_device.reshaped(tensor, tuple(shape))


def _arranged(tensor: Any, labels: Labels, groups: list[Labels], sizes: dict[Any, int]) -> Any:
    """With one dim for each group of labels. Dims that are in no group are summed.

    A block float becomes bf16 unless its rows stay as they are, since the values in a row share exponents.
    """
    wanted, is_torch = [label for group in groups for label in group], operands.is_torch(tensor)
    shape = tuple(tensor.shape)
    final_shape = [math.prod(sizes[label] for label in group) for group in groups]
    if not is_torch:
        in_order = [label for label, size in zip(labels, shape, strict=True) if size != 1]
        keeps_order = in_order == [label for label in wanted if label in in_order]
        if not keeps_order or list(shape[-1:]) != final_shape[-1:]:
            tensor = on_device.widened(tensor)
    for dim in (dim for dim, label in enumerate(labels) if label not in wanted and shape[dim] != 1):
        tensor = tensor.sum(dim, keepdim=True) if is_torch else ttnn.sum(tensor, dim, keepdim=True)
    real = [label for label, size in zip(labels, tensor.shape, strict=True) if size != 1]
    if (order := [real.index(label) for label in wanted if label in real]) != sorted(order):
        tensor = _reshaped(tensor, [sizes[label] for label in real])
        tensor = tensor.permute(order) if is_torch else ttnn.permute(tensor, order)
    return _reshaped(tensor, final_shape)
