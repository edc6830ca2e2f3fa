"""Whether a trace is being captured, during which nothing may be timed, tuned or uploaded."""

from functools import cache, wraps
from typing import Any

_capturing: set[int] = set()


def is_active(device: Any) -> bool:
    import ttnn

    if hasattr(ttnn, "is_trace_capture_active"):
        return bool(ttnn.is_trace_capture_active(device))
    watch()
    return device.id() in _capturing


@cache
def watch() -> None:
    """Older releases can't be asked, so there the calls that begin and end a capture are wrapped."""
    import ttnn

    def wrap(name: str, note: Any) -> None:
        real = getattr(ttnn, name)

        @wraps(real)
        def noted(mesh_device: Any, *args: Any, **keywords: Any) -> Any:
            result = real(mesh_device, *args, **keywords)
            note(mesh_device.id())
            return result

        setattr(ttnn, name, noted)

    if not hasattr(ttnn, "is_trace_capture_active"):
        wrap("begin_trace_capture", _capturing.add)
        wrap("end_trace_capture", _capturing.discard)
