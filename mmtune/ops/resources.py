"""What is kept for an open device, such as semaphores and cached weights, and is freed when it closes."""

from collections.abc import Callable
from functools import cache, wraps
from itertools import cycle
from typing import Any, TypeVar

T = TypeVar("T")
_kept: dict[int, dict[Any, Any]] = {}


def kept(device: Any, name: Any, make: Callable[[], T]) -> T:
    """Made once for each opening of the device."""
    _watch_closing()
    things = _kept.setdefault(device.id(), {})
    if name not in things:
        things[name] = make()
    thing: T = things[name]
    return thing


def everywhere(name: Any) -> list[Any]:
    return [things[name] for things in list(_kept.values()) if name in things]


def release(device: Any) -> None:
    for each in (*device.get_submeshes(), device):
        _kept.pop(each.id(), None)


@cache
def _watch_closing() -> None:
    """A device takes no weak reference and has no callback, so the calls that close one are wrapped."""
    import atexit

    import ttnn

    def wrap(name: str) -> None:
        real = getattr(ttnn, name)

        @wraps(real)
        def close(*args: Any, **keywords: Any) -> Any:
            release(*args, *keywords.values())
            return real(*args, **keywords)

        setattr(ttnn, name, close)

    wrap("close_device")
    wrap("close_mesh_device")
    atexit.register(_kept.clear)  # while ttnn is still there to take them back


def semaphores(device: Any, use: Any, count: int) -> tuple[list[Any], Any]:
    """`count` global semaphores and a barrier. Two sets alternate, since chips may be one call apart."""
    import ttnn

    def make() -> Any:
        grid = device.compute_with_storage_grid_size()
        cores = ttnn.num_cores_to_corerangeset(grid.x * grid.y, grid, True)
        sets = [[ttnn.create_global_semaphore(device, cores, 0) for _ in range(count + 1)] for _ in range(2)]
        ttnn.synchronize_device(device)  # every chip has them before any chip signals
        return cycle(sets)

    *signals, barrier = next(kept(device, ("semaphores", use), make))
    return signals, barrier
