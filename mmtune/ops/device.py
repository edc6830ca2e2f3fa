"""Open a board: a card, a mock board or the simulator, whichever the environment gives ttnn."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from mmtune.errors import InputError, unknown
from mmtune.ops.chip import BOARDS, MESH_SHAPES, require_ttnn

_FABRICS = {None: "DISABLED", "line": "FABRIC_1D", "ring": "FABRIC_1D_RING"}


def check_mesh(board: str, shape: tuple[int, int]) -> None:
    if not 0 < math.prod(shape) <= (chips := math.prod(MESH_SHAPES.get(board, (1, 1)))):
        raise InputError(f"{board} has no {shape[0]}x{shape[1]} mesh; name one of at most {chips} chips")


@contextmanager
def open_board(board: str, shape: tuple[int, int] | None, fabric: str | None, **options: Any) -> Iterator[Any]:
    """The board's whole mesh, or one of `shape`. A single chip needs no fabric and gets none."""
    require_ttnn()
    import ttnn

    if fabric not in _FABRICS:
        raise unknown("fabric", fabric, ("line", "ring"))
    shape = shape or MESH_SHAPES.get(board, (1, 1))
    check_mesh(board, shape)
    if board in ("n300", "t3k"):  # a mock board otherwise reports an 8x8 grid and enforces 8x7
        options["dispatch_core_config"] = ttnn.DispatchCoreConfig(ttnn.DispatchCoreType.WORKER)
    if math.prod(shape) > 1:
        ttnn.set_fabric_config(getattr(ttnn.FabricConfig, _FABRICS[fabric]))
    device = ttnn.open_mesh_device(ttnn.MeshShape(*shape), **options)
    try:
        if (found := device.arch().name.lower()) != BOARDS[board].arch:
            raise InputError(f"ttnn opened a {found} chip, and {board} is {BOARDS[board].arch}; name the right board")
        yield device
    finally:
        ttnn.close_mesh_device(device)
        if math.prod(shape) > 1:
            ttnn.set_fabric_config(ttnn.FabricConfig.DISABLED)
