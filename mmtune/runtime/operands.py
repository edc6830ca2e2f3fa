"""What a call is given, as the planner needs it: checked, described, and quick to recognise again."""

import sys
from dataclasses import dataclass
from typing import Any

import ttnn

from mmtune.errors import InputError, LabelError
from mmtune.ops.tensors import DRAM, TILE_BYTES, Memory
from mmtune.plan import placement
from mmtune.plan.placement import Placement
from mmtune.plan.shapes import Shape
from mmtune.runtime import local, mesh

TORCH_DTYPES = {"bfloat16": "BFLOAT16", "float32": "FLOAT32", "float16": "FLOAT32", "float64": "FLOAT32"}
"""The device has no fp16 or fp64. fp32 holds every fp16 value exactly."""
HOW_TO_OVERRIDE = (
    "ttnn's ops often leave a false label, so say how the operands really lie, as in placements=(-1, 'replicate')"
)
MAX_DESCRIPTIONS = 4096


@dataclass(frozen=True, eq=False)
class Description:
    """Equal tensors share one of these, so it can be a key by identity."""

    local_shape: Shape
    shape: Shape
    dtype: str
    memory: str = DRAM
    placement: Placement | None = None
    """None if it is whole on the host, and may be placed in any way."""
    row_major: bool = False
    on_host: bool = True
    is_ttnn: bool = True
    has_extra_padding: bool = False
    has_other_tiles: bool = False


_known: dict[Any, list[tuple[Any, Any, Description]]] = {}


def is_torch(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def autocast(tensor: Any) -> Any:
    """As `torch.autocast` would hand it to a product."""
    torch = sys.modules["torch"]
    eligible = is_torch(tensor) and tensor.is_cpu and tensor.is_floating_point() and tensor.dtype != torch.float64
    return tensor.to(torch.get_autocast_dtype("cpu")) if eligible and torch.is_autocast_enabled("cpu") else tensor


def device_of(tensors: tuple[Any, ...], given: Any) -> Any:
    tensors = tuple(t for t in tensors if isinstance(t, ttnn.Tensor))
    if not all(t.is_allocated() for t in tensors):
        raise RuntimeError("an operand has been deallocated; keep it until its last use")
    devices = [device for t in tensors if (device := t.device()) is not None]
    devices += [given] * (given is not None)
    if not devices:
        if (default := ttnn.GetDefaultDevice()) is None:
            raise InputError("no operand is on a device; pass device=, or call ttnn.SetDefaultDevice")
        return default
    if not isinstance(devices[-1], ttnn.MeshDevice):
        raise TypeError(f"device= must be a ttnn device, not {devices[-1]!r}")
    if any(other.id() != devices[0].id() for other in devices[1:]):
        raise InputError("the operands are on different devices; move them to one")
    return devices[0]


def describe(tensor: Any, device: Any, override: Any = None) -> Description:
    if isinstance(tensor, ttnn.Tensor):
        key: Any = (
            device.id(),
            tensor.logical_volume(),
            tensor.device() is None,
            override and repr(override),
            override is None,
        )
        spec, label = tensor.spec, tensor.tensor_topology()
    elif is_torch(tensor):
        key, spec, label = (tensor.shape, tensor.dtype, tensor.layout, tensor.is_cpu), None, None
    else:
        raise TypeError(f"an operand must be a ttnn.Tensor or a torch.Tensor, not {type(tensor).__name__}")
    for known_spec, known_label, description in _known.get(key, ()):
        if spec is None or (spec == known_spec and label == known_label):
            return description
    description = _of_torch(tensor) if spec is None else _of_ttnn(tensor, mesh.shape_of(device), override)
    if len(_known) >= MAX_DESCRIPTIONS:
        _known.clear()
    _known.setdefault(key, []).append((spec, label, description))
    return description


def _of_torch(tensor: Any) -> Description:
    dtype = str(tensor.dtype).removeprefix("torch.")
    if str(tensor.layout) != "torch.strided":
        raise TypeError(f"a {tensor.layout} tensor can't go to the device; call .to_dense() on it")
    if dtype not in TORCH_DTYPES:
        raise TypeError(f"the device multiplies real floating-point tensors, not {dtype}; convert with .float()")
    if not tensor.is_cpu:
        raise TypeError(f"a torch operand must be on the CPU, not {tensor.device}; call .cpu() on it")
    return Description(tuple(tensor.shape), tuple(tensor.shape), TORCH_DTYPES[dtype], is_ttnn=False)


def _of_ttnn(tensor: Any, mesh_shape: Shape, override: Any) -> Description:
    shape, dtype = tuple(tensor.shape), tensor.dtype.name
    if dtype not in TILE_BYTES:
        raise TypeError(f"the device multiplies floating-point tensors, not {dtype}; convert with ttnn.typecast")
    on_host = tensor.device() is None
    if on_host and len(ttnn.get_device_tensors(tensor)) == 1:
        return Description(shape, shape, dtype)
    if override is not None:
        where = placement.parsed(override, len(shape), mesh_shape)
    else:
        try:
            if (label := mesh.label(tensor, mesh_shape)) is None:
                raise InputError("it is for a mesh of another shape")
            where = placement.parsed(label, len(shape), mesh_shape)
        except InputError as error:
            raise LabelError(f"an operand's label can't be true ({error}); {HOW_TO_OVERRIDE}") from None
    if on_host and not any(where):
        return Description(shape, shape, dtype)
    row_major = tensor.layout == ttnn.ROW_MAJOR_LAYOUT
    has_extra_padding = mesh.has_extra_padding(tensor)
    is_copied_to_dram = row_major or on_host or has_extra_padding
    return Description(
        shape,
        placement.logical_shape(shape, where, mesh_shape),
        dtype,
        DRAM if is_copied_to_dram else str(Memory.from_ttnn(tensor.memory_config())),
        where,
        row_major,
        on_host,
        has_extra_padding=has_extra_padding,
        has_other_tiles=not local.has_usual_tiles(tensor),
    )
