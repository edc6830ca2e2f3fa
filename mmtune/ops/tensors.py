"""Dtypes and memory layouts in ttnn's words, usable without ttnn."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from mmtune.errors import InputError, unknown
from mmtune.ops.chip import Chip, ttnn_is_at_least
from mmtune.ops.dtypes import DType
from mmtune.ops.table import ceil_div, divisors

if TYPE_CHECKING:
    from ttnn import CoreRangeSet

TILE = 32
TILE_BYTES = {"FLOAT32": 4096, "BFLOAT16": 2048, "BFLOAT8_B": 1088, "BFLOAT4_B": 576}
DRAM = "DRAM_INTERLEAVED"
MAX_SIZE = 2**24

_DTYPES = {"fp32": "FLOAT32", "bf16": "BFLOAT16", "bfp8": "BFLOAT8_B", "bfp4": "BFLOAT4_B"}
_DTYPE_SPELLINGS = (
    _DTYPES
    | {f"{short}_b": name for short, name in _DTYPES.items() if "bfp" in short}
    | {spelling: name for name in TILE_BYTES for spelling in (name.lower(), name.lower().removesuffix("_b"))}
    | {"f32": "FLOAT32", "bf8": "BFLOAT8_B", "bf4": "BFLOAT4_B"}
)
_LAYOUTS = ("INTERLEAVED", "HEIGHT_SHARDED", "WIDTH_SHARDED", "BLOCK_SHARDED", "ND_SHARDED")
_SHARDS = re.compile(r"(\d+)X(\d+) ON (\d+)(?:/(\d+))?( COL_MAJOR)?")


@lru_cache(maxsize=256)
def dtype_named(name: str) -> DType:
    """ttnn's name for a dtype, from any usual spelling: bf16, bfloat16, ttnn.bfloat16, DataType::BFLOAT16."""
    text = re.split(r"[.:]", str(name).strip().lower())[-1]
    if text not in _DTYPE_SPELLINGS:
        raise unknown("dtype", name, _DTYPES)
    return DType(_DTYPE_SPELLINGS[text])


def is_block_float(dtype: str) -> bool:
    """Tell whether the dtype shares one exponent among 16 values of a row, as bfp8 and bfp4 do."""
    return dtype.endswith("_B")


def check_sizes(**sizes: object) -> None:
    for name, size in sizes.items():
        if type(size) is not int or not 1 <= size <= MAX_SIZE:
            raise InputError(f"{name} is {size!r}; give a whole number from 1 to {MAX_SIZE:,}")


def tiles(size: int) -> int:
    return -(-size // TILE)


@dataclass(frozen=True)
class Memory:
    """Where a tensor lives. As text: `L1_WIDTH_SHARDED:1x4 on 32/8` is 1x4-tile shards on 32 cores, 8 to a row."""

    buffer: str
    layout: str
    shard_h: int = 0
    """In tiles. Zero if the shard shape is left open."""
    shard_w: int = 0
    cores: int = 0
    row: int = 0
    """Cores in a full row of the shard grid. Zero if the grid does not fill rows from core (0, 0), in order."""
    col_major: bool = False

    def __str__(self) -> str:
        name = f"{self.buffer}_{self.layout}"
        if not self.cores:
            return name
        grid = f"{self.cores}/{self.row}" if self.row else self.cores
        return f"{name}:{self.shard_h}x{self.shard_w} on {grid}{' COL_MAJOR' * self.col_major}"

    @property
    def sharded(self) -> bool:
        return self.layout != "INTERLEAVED"

    @property
    def grid(self) -> tuple[int, int]:
        return self.row, ceil_div(self.cores, self.row or 1)

    def is_a(self, name: str) -> bool:
        """Whether this is the named layout, on a grid that ttnn's program configs can line up with."""
        return f"{self.buffer}_{self.layout}" == name and bool(self.row or not self.cores)

    def spread(self, height: int, width: int, chip: Chip) -> "Memory":
        """With open shard shapes filled in: a tensor of these tiles, spread as widely as it goes."""
        if not self.sharded or self.cores:
            return self
        grid_x, grid_y = (chip.dram_banks, 1) if self.buffer == "DRAM" else (chip.grid_x, chip.grid_y)

        def split(size: int, most: int) -> int:  # even shards are worth up to half of the cores
            even = max(d for d in divisors(size) if d <= most)
            return size // even if 2 * even >= most and self.buffer == "L1" else int(ceil_div(size, most))

        if self.layout == "HEIGHT_SHARDED":
            h, w = split(height, grid_x * grid_y), width
        elif self.layout == "WIDTH_SHARDED":
            h, w = height, split(width, grid_x * grid_y)
        elif self.layout == "BLOCK_SHARDED":
            h, w = ceil_div(height, grid_y), split(width, grid_x)
            grid_x = ceil_div(width, w)
        else:
            raise InputError(f"{self} has no shard shape; use an interleaved, height, width or block layout")
        cores = ceil_div(height, h) * ceil_div(width, w)
        if self.buffer == "DRAM" and self.layout == "WIDTH_SHARDED":
            cores = grid_x  # the DRAM-sharded family reads every bank
        return replace(self, shard_h=h, shard_w=w, cores=cores, row=min(cores, grid_x))

    def tiles_per_core(self, height: int, width: int, chip: Chip) -> int:
        """How much of each core's L1 a tensor of these tiles takes."""
        if self.buffer != "L1":
            return 0
        if self.layout in ("INTERLEAVED", "ND_SHARDED"):
            return int(ceil_div(height * width, chip.cores))
        spread = self.spread(height, width, chip)
        return spread.shard_h * spread.shard_w

    def code(self) -> str:
        """The same memory config as ttnn code."""
        if not self.cores:
            return f"ttnn.{self.buffer}_{self.layout}_MEMORY_CONFIG".replace("_INTERLEAVED", "")
        return (
            f"ttnn.MemoryConfig(ttnn.TensorMemoryLayout.{self.layout}, ttnn.BufferType.{self.buffer}, ttnn.ShardSpec("
            f"ttnn.num_cores_to_corerangeset({self.cores}, ttnn.CoreCoord{self.grid}, True), "
            f"[{self.shard_h * TILE}, {self.shard_w * TILE}], ttnn.ShardOrientation.{self._orientation}))"
        )

    def to_ttnn(self) -> Any:
        import ttnn

        kind = getattr(ttnn.TensorMemoryLayout, self.layout), getattr(ttnn.BufferType, self.buffer)
        if not self.cores:
            return ttnn.MemoryConfig(*kind)
        grid = self.grid if self.row else (8, ceil_div(self.cores, 8))
        cores = ttnn.num_cores_to_corerangeset(self.cores, ttnn.CoreCoord(*grid), True)
        shape = [self.shard_h * TILE, self.shard_w * TILE]
        return ttnn.MemoryConfig(*kind, ttnn.ShardSpec(cores, shape, getattr(ttnn.ShardOrientation, self._orientation)))

    @property
    def _orientation(self) -> str:
        return "COL_MAJOR" if self.col_major else "ROW_MAJOR"

    @staticmethod
    def from_ttnn(config: Any) -> "Memory":
        import ttnn

        buffer, spec = "DRAM" if config.buffer_type == ttnn.BufferType.DRAM else "L1", config.shard_spec
        if spec is None:
            return Memory(buffer, "ND_SHARDED" if config.nd_shard_spec else config.memory_layout.name)
        whole_tiles = not any(size % TILE for size in spec.shape)
        row = _row_length(spec.grid) if whole_tiles else 0
        col_major = spec.orientation == ttnn.ShardOrientation.COL_MAJOR
        h, w = map(tiles, spec.shape)
        return Memory(buffer, config.memory_layout.name, h, w, spec.grid.num_cores(), row, col_major)


def _row_length(grid: "CoreRangeSet") -> int:
    """Return the cores in a row if the grid lists its cores row by row from (0, 0), or else zero.

    Shards are dealt to the grid's ranges in the order of the list. The matmul kernels look for them row by row, so the
    right cores in another order give a wrong product.
    """
    row: int = grid.bounding_box().end.x + 1
    next_core = 0
    for cores in grid.ranges():
        first = cores.start.y * row + cores.start.x
        last = cores.end.y * row + cores.end.x
        count = (cores.end.x - cores.start.x + 1) * (cores.end.y - cores.start.y + 1)
        if first != next_core or last != first + count - 1:
            return 0
        next_core += count
    return row


@lru_cache(maxsize=4096)
def memory_named(name: str) -> Memory:
    """A Memory from its text, or from a short form: dram, l1, height, L1_BLOCK_SHARDED, dram_width."""
    kind, _, shards = str(name).strip().upper().partition(":")
    known = {
        spelling: (buffer, layout)
        for buffer in ("DRAM", "L1")
        for layout in _LAYOUTS
        for spelling in (
            f"{buffer}_{layout}",
            f"{buffer}_{layout}".removesuffix("_SHARDED").removesuffix("_INTERLEAVED"),
        )
    }
    found = known.get(kind := kind.replace("-", "_")) or known.get(f"L1_{kind}")
    if found is None:
        raise unknown("memory layout", name, ("dram", "l1", "l1_height", "l1_width", "l1_block", "dram_width"))
    if not shards:
        return Memory(*found)
    match = _SHARDS.fullmatch(shards.strip())
    if not match or found[1] == "INTERLEAVED" or not all(int(number) for number in match.groups()[:3]):
        raise InputError(f"can't read the shards of {name!r}; write them like 'L1_WIDTH_SHARDED:1x4 on 32/8'")
    h, w, cores, row = (int(number or 0) for number in match.groups()[:4])
    return Memory(*found, h, w, cores, row, bool(match[5]))


def make_tensor(shape: Sequence[int], dtype: str, memory: Memory, device: Any, seed: int | None, std: float = 1) -> Any:
    """A tiled device tensor of zero-mean values, or, with no seed, of whatever its memory held."""
    import ttnn

    ttnn_dtype = getattr(ttnn.DataType, dtype)
    if seed is None:
        return ttnn.allocate_tensor_on_device(ttnn.Shape(shape), ttnn_dtype, ttnn.TILE_LAYOUT, device, memory.to_ttnn())
    import torch

    values = torch.randn(*shape, generator=torch.Generator().manual_seed(seed)) * std
    host = ttnn.from_torch(values, dtype=ttnn_dtype, layout=ttnn.TILE_LAYOUT)
    return ttnn.to_device(host, device, memory.to_ttnn())


def fill_l1(device: Any, bytes_per_core: int) -> Any:
    """A tensor that takes about this much of every core's L1, or None if that is less than a tile."""
    grid, count = device.compute_with_storage_grid_size(), bytes_per_core // TILE_BYTES["BFLOAT16"]
    shape = (TILE * count, TILE * grid.x * grid.y)
    return make_tensor(shape, "BFLOAT16", memory_named("l1"), device, None) if count else None


def make_mesh_tensor(shape: Sequence[int], dtype: str, device: Any, seed: int | None) -> Any:
    """As `make_tensor` in DRAM, with other values on each chip. The first dim of `shape` is 1."""
    if seed is None:
        return make_tensor(shape, dtype, memory_named(DRAM), device, None)
    import torch
    import ttnn

    values = torch.randn(device.get_num_devices(), *shape[1:], generator=torch.Generator().manual_seed(seed))
    mapper = ttnn.ShardTensorToMesh(device, 0)
    return ttnn.from_torch(
        values, getattr(ttnn.DataType, dtype), layout=ttnn.TILE_LAYOUT, device=device, mesh_mapper=mapper
    )


def repeated(tensor: Any, times: Sequence[int]) -> Any:
    """`ttnn.repeat` into DRAM. Older releases can't repeat a block format, so there it goes by way of bf16."""
    import ttnn

    if not is_block_float(tensor.dtype.name) or ttnn_is_at_least(0, 81):
        return ttnn.repeat(tensor, times, memory_config=ttnn.DRAM_MEMORY_CONFIG)
    wide = ttnn.typecast(tensor, ttnn.bfloat16, memory_config=ttnn.DRAM_MEMORY_CONFIG)
    return ttnn.typecast(ttnn.repeat(wide, times), tensor.dtype)
