"""How a logical tensor lies on a mesh, and the moves from one placement to another."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from mmtune.errors import InputError
from mmtune.ops import Chip
from mmtune.plan.shapes import Shape

PARTIAL = 0
Placement = tuple[int | None, ...]
"""For each mesh axis: None for replicated, a negative dim for sharded, or PARTIAL for sums that are not yet added.

Where both axes shard one dim, axis 0 makes the coarser cut, as ttnn's ShardTensorToMesh does.
"""
REPLICATED: Placement = (None, None)


class Mesh(NamedTuple):
    chip: Chip
    shape: Shape = (1, 1)
    fabric: bool = False
    rings: tuple[bool, ...] = (False, False)
    links: tuple[int, ...] = (1, 1)


class Move(NamedTuple):
    kind: str
    """all_gather, reduce_scatter or all_reduce; partition, in which each chip keeps its share of what all hold; or
    gather_and_sum, an all_reduce in which each chip fetches every partial sum and adds them itself."""
    axis: int
    dim: int
    full: Shape
    """The larger of the local shapes before and after."""
    fp32_acc: bool = False
    """A sum is accumulated in fp32."""

    def before(self, mesh: Shape) -> Shape:
        cut = mesh[self.axis] if self.kind == "all_gather" else 1
        return tuple(size // cut if dim == self.dim else size for dim, size in enumerate(self.full, -len(self.full)))


def parsed(given: Any, rank: int, mesh: Shape) -> Placement:
    """From a dim, "replicate" or a ttnn placement, or a sequence of them with one for each axis."""
    entries = list(given) if isinstance(given, Sequence) and not isinstance(given, str) else [given]
    if len(entries) not in (1, len(mesh)):
        raise InputError(
            f"{given!r} has {len(entries)} placements; give one, or one for each of the mesh's {len(mesh)} axes"
        )
    dims = []
    for entry, size in zip(entries * (len(mesh) // len(entries)), mesh, strict=True):
        replicated = (
            entry in (None, "replicate", "replicated")
            if isinstance(entry, str | None)
            else "Replicate" in type(entry).__name__
        )
        dim = None if replicated else getattr(entry, "dim", entry)
        if dim is not None and type(dim) is not int:
            raise InputError(
                f"{entry!r} is no placement; give a dim, 'replicate', ttnn.PlacementShard or PlacementReplicate"
            )
        if dim is not None and size > 1 and not -rank <= dim < rank:
            raise InputError(f"a tensor of rank {rank} has no dim {dim} to be sharded on")
        dims.append(None if dim is None or size == 1 else dim % rank - rank)
    return tuple(dims)


def named(placement: Placement, letters: str, mesh: Shape) -> str:
    """As the command line writes it. `letters` are those of the last two dims."""
    dims = (dim for dim, size in zip(placement, mesh, strict=True) if size > 1)
    return ",".join("replicate" if dim is None else letters[dim] if dim >= -2 else "batch" for dim in dims)


def cuts(placement: Placement, dim: int, mesh: Shape) -> int:
    return math.prod(size for size, each in zip(mesh, placement, strict=True) if each == dim)


def local_shape(shape: Shape, placement: Placement, mesh: Shape) -> Shape | None:
    """None if a size does not divide among the chips."""
    parts = [divmod(size, cuts(placement, dim, mesh)) for dim, size in enumerate(shape, -len(shape))]
    return None if any(rest for _, rest in parts) else tuple(size for size, _ in parts)


def even_share(shape: Shape, placement: Placement, mesh: Shape) -> Shape:
    """As `local_shape`, where only the caller's `out_placement` can have asked for an uneven one."""
    if (found := local_shape(shape, placement, mesh)) is None:
        raise InputError(f"a result of shape {shape} does not divide evenly as out_placement asks; shard another dim")
    return found


def logical_shape(local: Shape, placement: Placement, mesh: Shape) -> Shape:
    return tuple(size * cuts(placement, dim, mesh) for dim, size in enumerate(local, -len(local)))


def moves(shape: Shape, source: Placement, target: Placement, mesh: Shape) -> list[Move]:
    """Sums first, while the tensor is small; then gathers from the fine axis out; then cuts from the coarse axis in."""
    now, found = list(source), []

    def move(kind: str, axis: int, dim: int | None) -> None:
        was, now[axis] = now[axis], None
        full = local_shape(shape, tuple(now), mesh)
        assert full is not None
        found.append(Move(kind, axis, (was if kind == "all_gather" else dim) or -1, full))
        now[axis] = dim

    for axis in (0, 1):
        if now[axis] == PARTIAL and target[axis] is None:
            move("all_reduce", axis, None)
    # The fine cut of a dim must be undone before its coarse cut is made or undone.
    in_the_way = now[0] != target[0] and now[1] in (now[0], target[0])
    for axis in (1, 0):
        if now[axis] and (now[axis] != target[axis] or (axis == 1 and in_the_way)):
            move("all_gather", axis, None)
    for axis in (0, 1):
        if now[axis] != target[axis]:
            move("reduce_scatter" if now[axis] == PARTIAL else "partition", axis, target[axis])
    return found


def joined(part: Callable[[int], Any], placement: Placement, mesh: Shape) -> Any:
    """The logical tensor, from a function that gives a chip's share as a torch tensor. Copies are not read."""
    import torch

    def along(axis: int, piece: Callable[[int], Any]) -> Any:
        dim = placement[axis]
        return torch.cat([piece(index) for index in range(mesh[axis])], dim) if dim else piece(0)

    return along(0, lambda row: along(1, lambda column: part(row * mesh[1] + column)))
