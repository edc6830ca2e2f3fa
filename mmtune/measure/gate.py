"""The correctness gate: no time counts until the config has computed the right result and written nowhere else."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from mmtune.ops import Chip, Config, Op

FACTOR = 4.0
"""A result is wrong if its errors are over this many times what rounding explains."""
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


def modelled_error(op: Op[Any], problem: Any, chip: Chip, config: Config) -> float | None:
    """Return a config's modelled relative L2 error, or None if the op has no error model."""
    modelled = op.error(problem, chip, op.table(problem, chip, [config]))
    return None if modelled is None else float(modelled[0])


def verdict(found: Errors, baseline: Errors, modelled_l2: float | None, allowed_l2: float) -> tuple[str, str]:
    """Judge a result as `ok`, `inaccurate` or `wrong`, and give the cause.

    Rounding explains the baseline's errors, or the modelled ones if those are greater: a big K block is many times
    less accurate than the plain call, and has still computed the right thing.
    """
    growth = max(1.0, (modelled_l2 or 0.0) / max(baseline.l2, ERROR_FLOOR))
    explained = Errors(growth * max(baseline.l2, ERROR_FLOOR), growth * max(baseline.largest, ERROR_FLOOR))
    if not found.within(explained):
        return "wrong", f"{found}; the baseline has {baseline}"
    if found.l2 > allowed_l2:
        return "inaccurate", f"relative L2 {found.l2:.3g}, and {allowed_l2:.3g} is allowed"
    return "ok", ""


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
