"""The correctness gate: no time counts until the config has computed the right result and written nowhere else."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

FACTOR = 4.0
"""A config's errors may be this many times the baseline's. K blocking changes rounding by less."""
ERROR_FLOOR = 1e-5
"""Errors below this count as this, so that an exact baseline doesn't fail every other order of summing."""
MAX_BASELINE_ERROR = 0.5
"""Even bfp4 stays below this. A baseline above it is itself wrong."""
_CANARY, _CANARY_TILES = 3.0, 64


class Errors(NamedTuple):
    """Against the fp32 reference, and relative to it."""

    l2: float
    largest: float

    def within(self, baseline: "Errors") -> bool:
        return all(ours <= FACTOR * max(theirs, ERROR_FLOOR) for ours, theirs in zip(self, baseline, strict=True))

    def __str__(self) -> str:
        return f"relative L2 {self.l2:.3g}, largest error {self.largest:.3g}"


def to_host(tensor: Any) -> Any:
    """As fp32 torch. The chips of a mesh are stacked in a new first dim."""
    import torch

    if isinstance(tensor, torch.Tensor):
        return tensor.float()
    import ttnn

    parts = [ttnn.to_torch(part).float() for part in ttnn.get_device_tensors(tensor)]
    return parts[0] if len(parts) == 1 else torch.stack(parts)


def errors(result: Any, reference: Any) -> Errors:
    if result.numel() != reference.numel() or not result.isfinite().all():
        return Errors(math.inf, math.inf)
    difference = result.reshape(reference.shape) - reference
    ratios = (difference.norm() / reference.norm(), difference.abs().max() / reference.abs().max())
    return Errors(*(float(ratio.nan_to_num(0, math.inf)) for ratio in ratios))


def guarded(device: Any, call: Callable[[], Any]) -> tuple[Any, bool]:
    """Run `call` into an output full of NaN, with canaries behind it. Returns the result, and whether they lived.

    No argument of `minimal_matmul` names an output, so this relies on ttnn's allocator giving the same requests the
    same addresses: a first run shows where the output goes, and that place is poisoned and freed for the second.
    """
    import torch
    import ttnn

    def filled(shape: Any, dtype: Any, value: float, memory_config: Any) -> Any:
        host = ttnn.from_torch(torch.full(tuple(shape), value), dtype=dtype, layout=ttnn.TILE_LAYOUT)
        return ttnn.to_device(host, device, memory_config)

    first = call()
    shape, dtype, memory_config, address = first.shape, first.dtype, first.memory_config(), first.buffer_address()
    in_dram, tiles = memory_config.buffer_type == ttnn.BufferType.DRAM, _CANARY_TILES
    while True:  # DRAM fills upwards, but a small tensor would drop into the hole that a moved operand left
        canary = filled((32 * tiles, 32), ttnn.bfloat16, _CANARY, ttnn.DRAM_MEMORY_CONFIG)
        if not in_dram or canary.buffer_address() > address:
            break
        ttnn.deallocate(canary)
        tiles *= 4
    poison = ttnn.from_torch(torch.full(tuple(shape), math.nan), dtype=dtype, layout=ttnn.TILE_LAYOUT)
    ttnn.copy_host_to_device_tensor(poison, first)
    ttnn.deallocate(first)
    second = call()
    if second.buffer_address() != address:
        raise RuntimeError("the gate could not prefill the output: it moved between two equal calls")
    return to_host(second), bool((to_host(canary) == _CANARY).all())
