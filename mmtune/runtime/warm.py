"""Calls on device tensors that have run before, recognised with the fewest questions to ttnn.

A ttnn op leaves the CPU's caches cold, so each step of Python here costs several times what it would in a loop.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import ttnn

from mmtune.runtime.call import Call
from mmtune.runtime.local import MAX_SIGNATURES, Options

_TENSOR = ttnn.Tensor


class _Seen(NamedTuple):
    specs: tuple[Any, Any, Any]
    labels: tuple[Any, Any, Any] | None
    """None on one chip."""
    call: Call
    shortcut: Callable[[Any, Any, Any], Any] | None
    """The part of the call that gives the result, where the operands and the result need nothing more."""


_seen: dict[tuple[Any, ...], list[_Seen]] = {}


def run(a: Any, b: Any, bias: Any, options: Options, where: str | None) -> Any:
    """The product, if this very call has run before; otherwise None. `where` spells any placements that were named."""
    for specs, labels, call, shortcut in _seen.get(_key(a, b, bias, options, where), ()):
        if not (a.spec == specs[0] and b.spec == specs[1] and (bias is None or bias.spec == specs[2])):
            continue
        if labels and labels != _labels(a, b, bias):
            continue
        if shortcut is None:
            return call.run(a, b, bias, a.device())
        out = shortcut(a, b, bias)
        if labels:
            out.update_tensor_topology(call.label)
        return out
    return None


def remember(a: Any, b: Any, bias: Any, options: Options, where: str | None, call: Call) -> None:
    """Of a call that has just run."""
    if not (key := _key(a, b, bias, options, where)):
        return
    specs = a.spec, b.spec, None if bias is None else bias.spec
    labels = None if call.mesh_shape == (1, 1) else _labels(a, b, bias)
    if len(_seen) >= MAX_SIGNATURES:
        _seen.clear()
    others = [each for each in _seen.get(key, ()) if each[:2] != (specs, labels)]
    _seen[key] = [_Seen(specs, labels, call, call.shortcut()), *others]


def forget() -> None:
    _seen.clear()


def _key(a: Any, b: Any, bias: Any, options: Options, where: str | None) -> tuple[Any, ...]:
    """Empty for a host operand. Not unique: copying a shape out of ttnn costs more than comparing specs."""
    if type(a) is not _TENSOR or type(b) is not _TENSOR or (device := a.device()) is None or b.device() is None:
        return ()
    if bias is not None and (type(bias) is not _TENSOR or bias.device() is None):
        return ()
    keywords = options if options[5] is options[6] is None else options.key()
    return device.id(), a.logical_volume(), b.logical_volume(), bias is None, keywords, where


def _labels(a: Any, b: Any, bias: Any) -> tuple[Any, Any, Any]:
    return a.tensor_topology(), b.tensor_topology(), None if bias is None else bias.tensor_topology()
