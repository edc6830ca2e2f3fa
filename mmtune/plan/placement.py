"""How a logical tensor lies on a mesh."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from mmtune.errors import InputError
from mmtune.ops import Chip
from mmtune.plan.shapes import Shape


@dataclass(frozen=True)
class Replicate:
    """Every chip along the axis holds the same values."""


@dataclass(frozen=True)
class Shard:
    """The chips along the axis each hold an equal part of one dim. Dims count from the end, so the last is -1."""

    dim: int


@dataclass(frozen=True)
class Partial:
    """Every chip along the axis holds one term of a sum that is not yet added up."""


AxisPlacement: TypeAlias = Replicate | Shard | Partial
Placement: TypeAlias = tuple[AxisPlacement, ...]
"""One entry for each mesh axis. Where both shard one dim, axis 0 makes the coarser cut, as in ShardTensorToMesh."""

REPLICATE = Replicate()
PARTIAL = Partial()
ROWS = Shard(-2)
COLUMNS = Shard(-1)
REPLICATED: Placement = (REPLICATE, REPLICATE)
ONE_CHIP: Shape = (1, 1)
PARTIAL_DIM = 1000
"""A topology can't say "partial", so it says that such an axis shards this dim, which no tensor has.

ttnn's copies and element-wise ops hand that on, and its collectives replace it along the axis that they sum.
"""


class Mesh(NamedTuple):
    """The chips that a product runs on, and how they are wired."""

    chip: Chip
    shape: Shape = ONE_CHIP
    fabric: bool = False
    rings: tuple[bool, ...] = (False, False)
    links: tuple[int, ...] = (1, 1)


def is_sharded(placement: Placement | None) -> bool:
    return any(isinstance(each, Shard) for each in placement or ())


def is_partial(placement: Placement | None) -> bool:
    return PARTIAL in (placement or ())


def transposed(placement: Placement) -> Placement:
    """Return the placement that a tensor has once its last two dims are swapped."""
    swaps: dict[AxisPlacement, AxisPlacement] = {ROWS: COLUMNS, COLUMNS: ROWS}
    return tuple(swaps.get(each, each) for each in placement)


def of_columns(placement: Placement) -> Placement:
    """Return the placement of a row, such as a bias, that lines up with a matrix's columns."""
    return tuple(COLUMNS if each == COLUMNS else REPLICATE for each in placement)


def parsed(given: object, rank: int, mesh: Shape) -> Placement:
    """Read a dim, "replicate", "partial" or a ttnn placement, or a sequence of them with one for each axis."""
    entries = list(given) if isinstance(given, Sequence) and not isinstance(given, str) else [given]
    if len(entries) == 1:
        entries *= len(mesh)
    if len(entries) != len(mesh):
        raise InputError(
            f"{given!r} has {len(entries)} placements; give one, or one for each of the mesh's {len(mesh)} axes"
        )
    return tuple(_parsed_entry(entry, rank, chips) for entry, chips in zip(entries, mesh, strict=True))


def _parsed_entry(entry: object, rank: int, chips: int) -> AxisPlacement:
    is_the_word = isinstance(entry, str) and entry in ("replicate", "replicated")
    if entry is None or is_the_word or "Replicate" in type(entry).__name__:
        return REPLICATE
    dim = getattr(entry, "dim", entry)
    is_marked = hasattr(entry, "dim") and dim == PARTIAL_DIM
    if is_marked or (isinstance(entry, str) and entry == "partial"):
        return PARTIAL if chips > 1 else REPLICATE
    if type(dim) is not int:
        raise InputError(f"{entry!r} is no placement; give a dim, 'replicate', 'partial', or one of ttnn's placements")
    if chips == 1:
        return REPLICATE
    if not -rank <= dim < rank:
        raise InputError(f"a tensor of rank {rank} has no dim {dim} to be sharded on")
    return Shard(dim % rank - rank)


def as_argument(placement: Placement) -> tuple[int | None, ...]:
    """Write a placement as a caller would pass it: a dim or None for each axis."""
    return tuple(each.dim if isinstance(each, Shard) else None for each in placement)


def named(placement: Placement, letters: str, mesh: Shape) -> str:
    """Write a placement as the command line does. `letters` are those of the last two dims."""
    words: dict[AxisPlacement, str] = {
        REPLICATE: "replicate",
        PARTIAL: "partial",
        ROWS: letters[0],
        COLUMNS: letters[1],
    }
    return ",".join(words.get(each, "batch") for each, chips in zip(placement, mesh, strict=True) if chips > 1)


def cuts(placement: Placement, dim: int, mesh: Shape) -> int:
    """Count the parts that a dim is cut into."""
    return math.prod(chips for chips, each in zip(mesh, placement, strict=True) if each == Shard(dim))


def local_shape(shape: Shape, placement: Placement, mesh: Shape) -> Shape | None:
    """Return the shape that each chip holds, or None if a size does not divide among the chips."""
    sizes = list(shape)
    for chips, each in zip(mesh, placement, strict=True):
        if isinstance(each, Shard) and -each.dim <= len(sizes):
            if sizes[each.dim] % chips:
                return None
            sizes[each.dim] //= chips
    return tuple(sizes)


def even_share(shape: Shape, placement: Placement, mesh: Shape) -> Shape:
    """Do as `local_shape`, where only the caller's `out_placement` can have asked for an uneven share."""
    found = local_shape(shape, placement, mesh)
    if found is None:
        raise InputError(f"a result of shape {shape} does not divide evenly as out_placement asks; shard another dim")
    return found


def logical_shape(local: Shape, placement: Placement, mesh: Shape) -> Shape:
    """Return the shape of the whole tensor, of which each chip holds `local`."""
    return tuple(size * cuts(placement, dim, mesh) for dim, size in enumerate(local, -len(local)))
