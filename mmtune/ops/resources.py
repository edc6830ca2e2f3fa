"""What is kept for an open device, such as its calls, weights and semaphores. It is freed when the device closes."""

import atexit
import threading
from collections.abc import Callable, Hashable, Iterable
from functools import cache, wraps
from typing import Any, TypeVar

from mmtune.ops.types import Device

T = TypeVar("T")
by_device: dict[int, dict[Hashable, Any]] = {}
"""For each device's id, which is new at each opening, the things that are kept for it."""
_lock = threading.RLock()


def kept(device: Device, name: Hashable, make: Callable[[], T]) -> T:
    """Return the thing of this name, which is made once for each opening of the device."""
    try:  # A warm call takes no lock.
        found: T = by_device[device.id()][name]
    except KeyError:
        return _made(device, name, make)
    return found


def _made(device: Device, name: Hashable, make: Callable[[], T]) -> T:
    with _lock:
        _watch_closing()
        things = by_device.setdefault(device.id(), {})
        if name not in things:
            things[name] = make()
        thing: T = things[name]
        return thing


def everywhere(name: Hashable) -> list[Any]:
    """List the things of this name, over all devices."""
    return [things[name] for things in list(by_device.values()) if name in things]


def release(device: Device) -> None:
    """Forget everything about a device and its submeshes."""
    for each in (*device.get_submeshes(), device):
        by_device.pop(each.id(), None)


@cache
def _watch_closing() -> None:
    """Wrap the functions that close a device, since it takes no weak reference and has no callback.

    Every Python function of ttnn's that closes one, such as `manage_device`, ends in one of the first two.
    """
    import ttnn

    _release_before(ttnn._ttnn.device, "close_device")
    _release_before(ttnn._ttnn.multi_device, "close_mesh_device")
    for module in (ttnn, ttnn.device):
        _release_before(module, "CloseDevice")
        _release_before(module, "CloseDevices")
    atexit.register(by_device.clear)  # ttnn is still there then, to take the tensors back.


def _release_before(module: object, name: str) -> None:
    close = getattr(module, name, None)
    if close is None:
        return

    @wraps(close)
    def release_and_close(*args: Any, **keywords: Any) -> Any:
        for argument in (*args, *keywords.values()):
            devices: Iterable[Device] = argument.values() if isinstance(argument, dict) else [argument]
            for device in devices:
                release(device)
        return close(*args, **keywords)

    setattr(module, name, release_and_close)
