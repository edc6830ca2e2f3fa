"""Host operands on the device: uploaded once, and again when their values may have changed."""

import os
import sys
import threading
import weakref
from collections import OrderedDict
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import ttnn

from mmtune.errors import InputError
from mmtune.ops import resources
from mmtune.ops.tensors import memory_named
from mmtune.plan.placement import Placement
from mmtune.plan.planner import tensor_bytes
from mmtune.runtime import capture, mesh

SAMPLE = 512
UNVERSIONED_SAMPLE = 16384
"""For tensors with no version counter, enough to touch every row and column of a large weight."""
_lock = threading.RLock()


class Form(NamedTuple):
    """How a host tensor is to lie on the device."""

    shape: tuple[int, ...]
    """Logical, after any transpose."""
    transposed: bool
    dtype: str
    placement: Placement
    memory: str


@dataclass
class _Entry:
    tensor: Any
    owner: Any
    """A finalizer on a torch storage, or the ttnn host tensor itself, which takes no weak reference."""
    indices: Any = None
    stamp: Any = None
    pinned: bool = False

    def __del__(self) -> None:
        if isinstance(self.owner, weakref.finalize):
            self.owner.detach()


def upload(host: Any, form: Form | None, device: Any) -> Any:
    """With no form, a ttnn tensor goes as it is."""
    if capture.is_active(device):
        raise RuntimeError(
            "a host operand can't be uploaded during trace capture; before capture, call mmtune.place on it or run "
            "the model once, under torch.no_grad()"
        )
    if form is None:
        return ttnn.to_device(host, device, ttnn.DRAM_MEMORY_CONFIG)
    values = ttnn.to_torch(ttnn.get_device_tensors(host)[0]) if isinstance(host, ttnn.Tensor) else host.detach()
    values = (values.mT if form.transposed else values).resolve_neg().reshape(form.shape).contiguous()
    tensor = ttnn.from_torch(
        values if str(values.dtype) == "torch.bfloat16" else values.float(),
        dtype=getattr(ttnn.DataType, form.dtype),
        layout=ttnn.TILE_LAYOUT,
        mesh_mapper=mesh.mapper(device, form.placement, len(form.shape)),
    )
    tensor = ttnn.to_device(tensor, device, memory_named(form.memory).to_ttnn())
    tensor.update_tensor_topology(mesh.topology(form.placement, len(form.shape), mesh.shape_of(device)))
    return tensor


def cached(host: Any, form: Form | None, device: Any) -> Any:
    is_ttnn = isinstance(host, ttnn.Tensor)
    if not is_ttnn and host.requires_grad and sys.modules["torch"].is_grad_enabled():
        invalidate(host, keep_pinned=True)  # it is about to be trained
        return upload(host, form, device)
    key = (_identity(host), None if is_ttnn else (host.storage_offset(), host.shape, host.stride(), host.dtype), form)
    with _lock:
        entries: OrderedDict[Any, _Entry] = resources.kept(device, "weights", OrderedDict)
        entry = entries.get(key)
        if entry is not None and not entry.tensor.is_allocated():  # the caller freed what `place` returned
            entry = None
        if entry is not None and entry.stamp != _stamp(host, entry.indices):
            if entry.pinned:  # a trace reads that address, so the new values go to the same place
                ttnn.copy(upload(host, form, device), entry.tensor)
                entry.stamp = _stamp(host, entry.indices)
            else:
                del entries[key]
                entry = None
        if entry is None:
            if not is_ttnn:
                _watch_optimisers()
                _drop_older_views(entries, host)
            _make_room(entries, device, _bytes_on_a_chip(host, form, device))
            tensor, indices = upload(host, form, device), _sample_indices(host)
            owner = host if is_ttnn else weakref.finalize(host.untyped_storage(), _forget, {key[0]}, True)
            entry = entries[key] = _Entry(tensor, owner, indices, _stamp(host, indices))
        entries.move_to_end(key)
        entry.pinned = entry.pinned or capture.is_active(device)
        return entry.tensor


def invalidate(weight: Any = None, *, keep_pinned: bool = False) -> None:
    """Forget a cached host weight, or all of them, on every device."""
    if weight is not None and not isinstance(weight, ttnn.Tensor) and not hasattr(weight, "untyped_storage"):
        raise TypeError(f"expected a torch or ttnn tensor, not {type(weight).__name__}")
    _forget(None if weight is None else {_identity(weight)}, keep_pinned)


def _forget(identities: set[Any] | None, keep_pinned: bool) -> None:
    with _lock:
        for entries in resources.everywhere("weights"):
            for key, entry in list(entries.items()):
                if (identities is not None and key[0] not in identities) or entries.pop(key, None) is None:
                    continue
                if keep_pinned and entry.pinned:
                    dead = isinstance(entry.owner, weakref.finalize) and not entry.owner.alive
                    entry.stamp = None
                    entries[(object(),) if dead else key] = entry  # a dead tensor's address may be reused


@cache
def _watch_optimisers() -> None:
    """A fused step leaves the version counter alone, and may change only rows that the sample misses."""
    from torch.optim.optimizer import register_optimizer_step_post_hook

    def stepped(optimiser: Any, *_: Any) -> None:
        trained = (p for group in optimiser.param_groups for p in group["params"] if p.grad is not None)
        _forget({_identity(p) for p in trained if p.is_cpu and not p.is_sparse}, keep_pinned=True)

    register_optimizer_step_post_hook(stepped)


def _drop_older_views(entries: "OrderedDict[Any, _Entry]", host: Any) -> None:
    """Such as earlier slices of a KV cache, which was written to since."""
    identity, version = _identity(host), 0 if host.is_inference() else host._version
    for key, entry in list(entries.items()):
        if key[0] == identity and not entry.pinned and (entry.stamp[0] or 0) < version:
            entries.pop(key, None)


def _identity(host: Any) -> tuple[str, int]:
    """Shared by every view of the same memory."""
    return ("ttnn", host.tensor_id) if isinstance(host, ttnn.Tensor) else ("torch", host.untyped_storage()._cdata)


def _sample_indices(host: Any) -> Any:
    """None for a ttnn host tensor, which no op writes to."""
    if isinstance(host, ttnn.Tensor):
        return None
    import torch

    count, width, size = host.numel(), host.shape[-1], UNVERSIONED_SAMPLE if host.is_inference() else SAMPLE
    if count <= size:
        return torch.arange(count)
    rows = torch.arange(size) * (count // width) // size
    columns = torch.randperm(size, generator=torch.Generator().manual_seed(0)) * width // size
    # The extremes are added so that a change to a mostly zero weight shows too.
    return torch.cat([rows * width + columns, torch.stack([host.argmax(), host.argmin()])])


def _stamp(host: Any, indices: Any) -> Any:
    """torch's version counter misses writes through .data, numpy and fused optimisers, so a sample goes with it."""
    if indices is None:
        return None
    sample = host.detach().take(indices).view(sys.modules["torch"].uint8).numpy().tobytes()
    return None if host.is_inference() else host._version, sample


def _bytes_on_a_chip(host: Any, form: Form | None, device: Any) -> int:
    if form is None:
        return tensor_bytes((1, *host.shape), host.dtype.name)
    rows, columns = (size if dim else 1 for size, dim in zip(mesh.shape_of(device), form.placement, strict=True))
    return tensor_bytes(form.shape, form.dtype) // (rows * columns)


def _make_room(entries: "OrderedDict[Any, _Entry]", device: Any, needed_bytes: int) -> None:
    """Drop ttnn host tensors that only the cache still holds, then the least recently used until the new one fits."""
    dram = ttnn.get_memory_view(device, ttnn.BufferType.DRAM)
    try:
        limit = (
            float(os.environ.get("MMTUNE_WEIGHT_CACHE_MB") or dram.total_bytes_per_bank * dram.num_banks * 0.75 / 1e6)
            * 1e6
        )
    except ValueError:
        raise InputError("MMTUNE_WEIGHT_CACHE_MB is not a number; give the megabytes for each chip") from None
    for key in [key for key, entry in list(entries.items()) if not entry.tensor.is_allocated()]:
        entries.pop(key, None)
    sizes = {
        key: entry.tensor.buffer_num_pages() * entry.tensor.buffer_page_size() for key, entry in list(entries.items())
    }
    total = sum(sizes.values()) + needed_bytes
    for key, entry in list(entries.items()):
        abandoned = isinstance(entry.owner, ttnn.Tensor) and sys.getrefcount(entry.owner) <= 2
        if not entry.pinned and (abandoned or total > limit):
            entries.pop(key, None)
            total -= sizes.get(key, 0)
