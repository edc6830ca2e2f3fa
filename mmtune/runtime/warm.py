"""Calls on device tensors that have run before, recognised with the fewest questions to ttnn.

A ttnn op leaves the CPU's caches cold, so each step of Python here costs several times what it would in a loop.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import ttnn

from mmtune.ops.chip import free_l1_bytes
from mmtune.runtime.call import Call
from mmtune.runtime.local import MAX_SIGNATURES, Options, Pick

_TENSOR = ttnn.Tensor


class _Seen(NamedTuple):
    a_spec: Any
    b_spec: Any
    bias_spec: Any
    labels: tuple[Any, Any, Any] | None
    """None on one chip."""
    pick: Pick | None
    """On one chip, where running it is all that the call does."""
    shortcut: Callable[[Any, Any, Any], Any] | None
    call: Call


# Keys are not unique: copying a shape out of ttnn costs more than comparing specs.
_seen: dict[tuple[Any, ...], list[_Seen]] = {}


def run(a: Any, b: Any, bias: Any, options: Options, where: str | None) -> Any:
    """The product, if this very call has run before; otherwise None. `where` spells any placements that were named."""
    if type(a) is not _TENSOR or type(b) is not _TENSOR or (device := a.device()) is None or b.device() is None:
        return None
    if bias is not None and (type(bias) is not _TENSOR or bias.device() is None):
        return None
    keywords = options if options[5] is options[6] is None else options.key()
    for a_spec, b_spec, bias_spec, labels, pick, shortcut, call in _seen.get(
        (device.id(), a.logical_volume(), b.logical_volume(), bias is None, keywords, where), ()
    ):
        if not (a.spec == a_spec and b.spec == b_spec and (bias is None or bias.spec == bias_spec)):
            continue
        if pick is not None:
            return pick.run(a, b, bias) if free_l1_bytes(device) in pick.fits else None
        if labels and labels != _labels(a, b, bias):
            continue
        if shortcut is None:
            return call.run(a, b, bias, device)
        out = shortcut(a, b, bias)
        if labels:
            out.update_tensor_topology(call.label)
        return out
    return None


def remember(a: Any, b: Any, bias: Any, options: Options, where: str | None, call: Call) -> None:
    """Of a call that has just run."""
    if call.program is None or any(each and each.on_host for each in call.described):
        return
    labels, shortcut = None if call.mesh_shape == (1, 1) else _labels(a, b, bias), call.shortcut()
    pick = call.program.pick if labels is None and shortcut == call.program.product else None
    seen = _Seen(a.spec, b.spec, None if bias is None else bias.spec, labels, pick, shortcut, call)
    if len(_seen) >= MAX_SIGNATURES:
        _seen.clear()
    key = a.device().id(), a.logical_volume(), b.logical_volume(), bias is None, options.key(), where
    _seen[key] = [seen, *(other for other in _seen.get(key, ()) if other[:4] != seen[:4])]


def forget() -> None:
    _seen.clear()


def _labels(a: Any, b: Any, bias: Any) -> tuple[Any, Any, Any]:
    return a.tensor_topology(), b.tensor_topology(), None if bias is None else bias.tensor_topology()
