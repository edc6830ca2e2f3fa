"""A scaled product in a block format. ttnn has no tiled FP8, so bfp8 and bfp4 take its place."""

from typing import Any

import ttnn

from mmtune import api
from mmtune.errors import InputError
from mmtune.ops.tensors import dtype_named
from mmtune.runtime import operands


def scaled_matmul(
    x: Any, w: Any, x_scale: Any, w_scale: Any, y_scale: Any, *, dtype: Any, return_amax: bool = False, **keywords: Any
) -> Any:
    """`y = (x * x_scale) @ (w * w_scale)`; returns `y * y_scale` quantised to `dtype`, and on request `max(abs(y))`.

    Each scale is one number. Both results are ttnn tensors, whole on every chip; the maximum is a bf16 scalar.
    """
    name = dtype_named(getattr(dtype, "name", str(dtype)))
    if not name.is_block_float:
        raise InputError(f"scaled_matmul quantises to bfp8 or bfp4, not {name}; use mmtune.matmul for other dtypes")
    if unsupported := sorted(keywords.keys() & {"bias", "activation", "out", "out_placement"}):
        raise InputError(f"scaled_matmul takes no {unsupported[0]}=; use mmtune.matmul for that")
    call, device = api.planned(x, w, dtype=ttnn.bfloat16, stays_on_device=True, out_placement="replicate", **keywords)
    # Scalars commute with the product, so the operands are never rounded a second time.
    y = call.run(x, w, None, device)
    topology = y.tensor_topology()
    y = ttnn.multiply(ttnn.multiply(y, _scalar("x_scale", x_scale)), _scalar("w_scale", w_scale))
    out = ttnn.typecast(ttnn.multiply(y, _scalar("y_scale", y_scale)), getattr(ttnn.DataType, name))
    out.update_tensor_topology(topology)
    return (out, ttnn.max(ttnn.abs(y))) if return_amax else out


def _scalar(name: str, scale: Any) -> Any:
    """A scale on the device stays there, so that a trace can capture the call."""
    if isinstance(scale, ttnn.Tensor) and scale.logical_volume() == 1:
        return ttnn.reshape(scale, ()) if scale.device() is not None else float(scale.item())
    if isinstance(scale, int | float) or (operands.is_torch(scale) and scale.numel() == 1):
        return float(scale)
    raise InputError(f"{name} must be one number; scales for each row or column are not supported")
