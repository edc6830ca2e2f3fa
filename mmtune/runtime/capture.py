"""Whether a trace is being captured, during which nothing may be timed, tuned or uploaded."""

from collections.abc import Callable
from functools import cache, wraps

from mmtune.ops.types import Device

_capturing: set[int] = set()
"""The ids of the devices that are capturing a trace. It is kept only for a ttnn that can't be asked."""


def is_active(device: Device) -> bool:
    """Tell whether a trace is being captured on the device."""
    import ttnn

    if hasattr(ttnn, "is_trace_capture_active"):
        return bool(ttnn.is_trace_capture_active(device))
    watch()
    return device.id() in _capturing


@cache
def watch() -> None:
    """Wrap the calls that begin and end a capture, on the older releases that can't be asked."""
    import ttnn

    if not hasattr(ttnn, "is_trace_capture_active"):
        _report_calls("begin_trace_capture", _capturing.add)
        _report_calls("end_trace_capture", _capturing.discard)


def _report_calls(name: str, report: Callable[[int], None]) -> None:
    """Replace a function of ttnn with one that also reports the id of its device, once it has succeeded."""
    import ttnn

    original = getattr(ttnn, name)

    @wraps(original)
    def reporting(mesh_device: Device, *args: object, **keywords: object) -> object:
        result = original(mesh_device, *args, **keywords)
        report(mesh_device.id())
        return result

    setattr(ttnn, name, reporting)
