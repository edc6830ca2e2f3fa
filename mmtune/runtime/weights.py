"""Host operands on the device: uploaded once, and again when their values may have changed."""

import os
import sys
import threading
import weakref
from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple, TypeAlias

import ttnn

from mmtune.errors import InputError
from mmtune.ops import resources
from mmtune.ops.calls import DEVICE
from mmtune.ops.program import program
from mmtune.ops.types import AnyTensor, Device, Tensor, TorchTensor
from mmtune.plan.placement import even_share
from mmtune.plan.shapes import Shape
from mmtune.plan.steps import tensor_bytes
from mmtune.plan.transfers import Form, Upload
from mmtune.runtime import capture

DEFAULT_SHARE_OF_DRAM = 0.75
SAMPLE = 512
UNVERSIONED_SAMPLE = 16384
"""For tensors with no version counter, enough to touch every row and column of a large weight."""
_lock = threading.RLock()


class UploadDuringCaptureError(RuntimeError):
    """A host operand was needed on the device while a trace was being captured."""


class Uploader:
    """Runs one of a plan's uploads."""

    def __init__(self, upload: Upload, mesh: Shape) -> None:
        self.form = upload.form
        local_shape = even_share(self.form.shape, self.form.placement, mesh)
        self.bytes_on_a_chip = tensor_bytes(local_shape, self.form.dtype)
        self._program = program(upload.lines, [upload.host, DEVICE], upload.placed)

    def upload(self, host: AnyTensor, device: Device) -> Tensor:
        if capture.is_active(device):
            raise UploadDuringCaptureError(
                "a host operand can't be uploaded during trace capture; before capture, call mmtune.place on it or "
                "run the model once, under torch.no_grad()"
            )
        return self._program(host, device)


@dataclass
class _Entry:
    tensor: Tensor
    owner: Any
    """A finalizer on a torch storage, or the ttnn host tensor itself, which takes no weak reference."""
    indices: TorchTensor = None
    stamp: Any = None
    pinned: bool = False

    def __del__(self) -> None:
        if isinstance(self.owner, weakref.finalize):
            self.owner.detach()


class _Key(NamedTuple):
    """What tells one copy on the device from another."""

    identity: Hashable
    view: Hashable
    """Which part of a torch tensor's storage it is, and in what order."""
    form: Form | None


Entries: TypeAlias = "OrderedDict[_Key, _Entry]"
"""A device's weights, the least recently used first."""


def cached(host: AnyTensor, uploader: Uploader, device: Device) -> Tensor:
    """Return a host tensor's copy on the device, uploading it if there is none or its values may have changed."""
    is_ttnn = isinstance(host, ttnn.Tensor)
    if not is_ttnn and host.requires_grad and sys.modules["torch"].is_grad_enabled():
        invalidate(host, keep_pinned=True)  # It is about to be trained.
        return uploader.upload(host, device)
    view = None if is_ttnn else (host.storage_offset(), host.shape, host.stride(), host.dtype)
    key = _Key(_identity(host), view, uploader.form)
    with _lock:
        entries: Entries = resources.kept(device, "weights", OrderedDict)
        entry = _current(entries, key, host, uploader, device) or _added(entries, key, host, uploader, device)
        entries.move_to_end(key)
        entry.pinned = entry.pinned or capture.is_active(device)
        return entry.tensor


def _current(entries: Entries, key: _Key, host: AnyTensor, uploader: Uploader, device: Device) -> _Entry | None:
    """Return the entry if it holds the tensor's present values, or can be made to at the same address."""
    entry = entries.get(key)
    if entry is None or not entry.tensor.is_allocated():  # The caller may have freed what `place` returned.
        return None
    stamp = _stamp(host, entry.indices)
    if entry.stamp == stamp:
        return entry
    if not entry.pinned:
        del entries[key]
        return None
    ttnn.copy(uploader.upload(host, device), entry.tensor)  # A trace reads that address.
    entry.stamp = stamp
    return entry


def _added(entries: Entries, key: _Key, host: AnyTensor, uploader: Uploader, device: Device) -> _Entry:
    is_ttnn = isinstance(host, ttnn.Tensor)
    if not is_ttnn:
        _watch_optimisers()
        _drop_older_views(entries, host)
    _make_room(entries, device, uploader.bytes_on_a_chip)
    tensor = uploader.upload(host, device)
    indices = _sample_indices(host)
    owner = host if is_ttnn else weakref.finalize(host.untyped_storage(), _forget, {key.identity}, True)
    entry = entries[key] = _Entry(tensor, owner, indices, _stamp(host, indices))
    return entry


def invalidate(weight: AnyTensor = None, *, keep_pinned: bool = False) -> None:
    """Forget a cached host weight, or all of them, on every device."""
    if weight is not None and not isinstance(weight, ttnn.Tensor) and not hasattr(weight, "untyped_storage"):
        raise TypeError(f"expected a torch or ttnn tensor, not {type(weight).__name__}")
    _forget(None if weight is None else {_identity(weight)}, keep_pinned)


def _forget(identities: set[Any] | None, keep_pinned: bool) -> None:
    with _lock:
        for entries in resources.everywhere("weights"):
            for key, entry in list(entries.items()):
                if (identities is not None and key.identity not in identities) or entries.pop(key, None) is None:
                    continue
                if keep_pinned and entry.pinned:
                    dead = isinstance(entry.owner, weakref.finalize) and not entry.owner.alive
                    entry.stamp = None
                    entries[_Key(object(), None, None) if dead else key] = (
                        entry  # a dead tensor's address may be reused
                    )


@cache
def _watch_optimisers() -> None:
    """A fused step leaves the version counter alone, and may change only rows that the sample misses."""
    from torch.optim.optimizer import register_optimizer_step_post_hook

    def stepped(optimiser: Any, *_: Any) -> None:
        trained = (p for group in optimiser.param_groups for p in group["params"] if p.grad is not None)
        _forget({_identity(p) for p in trained if p.is_cpu and not p.is_sparse}, keep_pinned=True)

    register_optimizer_step_post_hook(stepped)


def _drop_older_views(entries: Entries, host: AnyTensor) -> None:
    """Drop copies of other views that were taken before a write, such as earlier slices of a KV cache."""
    identity = _identity(host)
    version = 0 if host.is_inference() else host._version
    for key, entry in list(entries.items()):
        if key.identity == identity and not entry.pinned and (entry.stamp[0] or 0) < version:
            entries.pop(key, None)


def _identity(host: AnyTensor) -> tuple[str, int]:
    """Return a value that every view of the same memory shares."""
    return ("ttnn", host.tensor_id) if isinstance(host, ttnn.Tensor) else ("torch", host.untyped_storage()._cdata)


def _sample_indices(host: AnyTensor) -> Any:
    """Choose the elements that are watched for changes. A ttnn host tensor, which no op writes to, has none."""
    if isinstance(host, ttnn.Tensor):
        return None
    import torch

    count = host.numel()
    width = host.shape[-1]
    size = UNVERSIONED_SAMPLE if host.is_inference() else SAMPLE
    if count <= size:
        return torch.arange(count)
    rows = torch.arange(size) * (count // width) // size
    columns = torch.randperm(size, generator=torch.Generator().manual_seed(0)) * width // size
    # The extremes are added so that a change to a mostly zero weight shows too.
    return torch.cat([rows * width + columns, torch.stack([host.argmax(), host.argmin()])])


def _stamp(host: AnyTensor, indices: TorchTensor) -> Any:
    """torch's version counter misses writes through .data, numpy and fused optimisers, so a sample goes with it."""
    if indices is None:
        return None
    sample = host.detach().take(indices).view(sys.modules["torch"].uint8).numpy().tobytes()
    return None if host.is_inference() else host._version, sample


def _limit_bytes(device: Device) -> float:
    """Return the cache's bound on each chip."""
    if megabytes := os.environ.get("MMTUNE_WEIGHT_CACHE_MB"):
        try:
            return float(megabytes) * 1e6
        except ValueError:
            raise InputError("MMTUNE_WEIGHT_CACHE_MB is not a number; give the megabytes for each chip") from None
    dram = ttnn.get_memory_view(device, ttnn.BufferType.DRAM)
    return float(DEFAULT_SHARE_OF_DRAM * dram.total_bytes_per_bank * dram.num_banks)


def _make_room(entries: Entries, device: Device, needed_bytes: int) -> None:
    """Drop ttnn host tensors that only the cache still holds, then the least recently used until the new one fits."""
    limit = _limit_bytes(device)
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
