"""Enumerate the candidates of every family: splits over cores, then output blocks, then K blocks and subblocks."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import product

import numpy as np

from mmtune.ops.base import Rule
from mmtune.ops.chip import Chip
from mmtune.ops.matmul import budget, summing
from mmtune.ops.matmul.candidate import (
    DRAM_SHARDED,
    IN0,
    IN1,
    MINIMAL,
    REUSE,
    TWO_D,
    Candidate,
    dram_reader_width,
    minimal_split,
    padded_reader_block,
    phases,
)
from mmtune.ops.matmul.config import encode, senders
from mmtune.ops.matmul.problem import DEST_TILES_FP32, Problem
from mmtune.ops.matmul.rules import RULES, chip_workers
from mmtune.ops.table import Array, Table, ceil_div, divisors

MAX_BLOCK_TILES = 2560
"""More than L1 holds of the smallest tile."""
BEAM = 16
"""Tilings that each family sends on to the full cost model at run time."""

_COLUMN = {name: index for index, name in enumerate(Candidate._fields)}
_MINIMAL_SIZES = (1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 12, 14, 16, 18, 20, 24, 32)


def candidates(p: Problem, chip: Chip, beam: int | None = None) -> Table:
    """The space. With a `beam`, only that many of each family's tilings are expanded."""
    tilings = _tilings(p, chip)
    # Every family but minimal_matmul shares 2D's compute kernel, and so its rounding.
    ways = {kernel: summing.ways(p, chip, kernel, with_over_budget=beam is None) for kernel in (TWO_D, MINIMAL)}
    if beam is not None:
        least_phases = min((int(phases(p, each).min()) for each in ways.values() if len(each)), default=p.phases)
        tilings = tilings[_most_promising(p, chip, Table.of_rows(Candidate._fields, tilings), beam, least_phases)]
    moves = {"move_a": p.a.sharded, "move_b": p.b.sharded, "move_out": p.out.sharded}
    defaults = [encode(p, chip, {"family": "default", **moves})]
    if p.batch_a < p.batch_b and not p.a.sharded:
        defaults.append(encode(p, chip, {"family": "default", **moves, "move_a": True}))
    return Table.of_rows(Candidate._fields, np.concatenate([np.array(defaults), *_expanded(p, tilings, ways)]))


def _shares(size: int, most_cores: int, least_cores: int, also: tuple[int, ...] = ()) -> list[int]:
    """Tiles per core: even splits over enough cores, and the tightest rounded up to sizes that block well."""
    most_cores = min(most_cores, size)
    shares = {-(-size // cores) for cores in range(max(1, min(least_cores, most_cores // 2)), most_cores + 1)}
    rounded = {step * -(-min(shares) // step) for step in (2, 3, 4, 8)}
    return sorted(share for share in {*shares, *rounded, *also} if 0 < share <= size)


def _splits(p: Problem, chip: Chip) -> Iterator[Candidate]:
    """One candidate for each way to share the output among cores, with the whole share as its block."""
    x, y = p.grid(chip)
    fuse = p.batch_b == 1 and not (p.transpose_a and p.batch > 1 and p.Mt > 1)
    rows = p.rows if fuse else p.Mt
    # Shards can only be used in place by a split that has their shape and their rows.
    heights, widths = (p.a.shard_h, p.out.shard_h), (p.b.shard_w, p.out.shard_w)
    row_lengths = {x} | {m.row for m in (p.a, p.b, p.out) if m.buffer == "L1" and 0 < m.row <= x}

    for turned, (m_cores, n_cores) in enumerate(((y, x), (x, y))):
        least_n = 4 if p.b.sharded else n_cores * 2 // 3
        for m, n in product(_shares(rows, m_cores, m_cores * 2 // 3, heights), _shares(p.Nt, n_cores, least_n, widths)):
            across, down = -(-p.Nt // n), -(-rows // m)
            yield Candidate(TWO_D, *((down, across) if turned else (across, down)), m, n, m, n, 1, 1, 1, turned, fuse)
    for row in sorted(row_lengths):
        one_d = [
            (IN0, rows, n, -(-p.Nt // n)) for n in _shares(p.Nt, row * y, 8 if rows <= 4 else row * y // 3, widths)
        ]
        one_d += [(IN1, m, p.Nt, -(-rows // m)) for m in _shares(rows, row * y, row * y // 3, heights)]
        for family, m, n, cores in one_d:
            for covered in {cores, max(cores, senders(p) * (family == IN0))}:
                yield Candidate(family, min(row, covered), -(-covered // row), m, n, m, n, fuse_batch=fuse)
        if p.batch_b > 1:
            for m in sorted({*divisors(p.Mt), *heights} - {0}):
                yield Candidate(REUSE, row, y, m, p.Nt, m, p.Nt)
    if p.batch_b == 1:
        for grid in _minimal_grids(p, x, y):
            m, n = minimal_split(p, *grid)
            yield Candidate(MINIMAL, *grid, m, n, m, n, fuse_batch=1)
    if p.rows == 1 and p.b.is_a("DRAM_WIDTH_SHARDED"):
        for cores, workers in product((d for d in divisors(p.Kt) if d <= chip.cores), range(1, chip_workers(chip) + 1)):
            w = dram_reader_width(p, chip, workers)
            for n in sorted({-(-p.Nt // cores), p.out.shard_w} - {0}):
                yield Candidate(DRAM_SHARDED, chip.grid_x, chip.grid_y, 1, n, 1, w, 1, 1, 1, 0, 1, workers, cores)


def _minimal_grids(p: Problem, x: int, y: int) -> list[tuple[int, int]]:
    """The whole grid, one row less, and the smallest grid on which no core has more work."""
    m, n = minimal_split(p, x, y)
    m_cores, n_cores = max(2, ceil_div(p.rows, m)), max(2, ceil_div(p.Nt, n))
    tight = (m_cores, n_cores) if p.rows > p.Nt else (n_cores, m_cores)
    return sorted(grid for grid in {(x, y), (x, y - 1), tight} if min(grid) >= 2)


def _moves(p: Problem, c: Candidate) -> list[tuple[int, ...]]:
    """Each tensor in place and, where that may be impossible, moved."""
    if c.family == MINIMAL:
        return [(p.transpose_a, p.transpose_b, 0)]
    if c.family == DRAM_SHARDED:
        a_in_place = p.a.layout == "WIDTH_SHARDED" and p.a.cores in (0, c.in0_shard_cores) and p.a.row
        return [(not a_in_place, 0, move_out) for move_out in (0, 1)]
    if c.family == IN0 and c.grid_x * (c.grid_y - 1) + (c.grid_y == 1) * (c.grid_x - 1) >= -(-p.Nt // c.per_core_N):
        return list(product((0,), range(1 + p.b.sharded), range(1 + p.out.sharded)))  # the grid grew to cover A
    movable = (p.a.sharded or p.batch_a < p.batch_b, p.b.sharded, p.out.sharded)
    return list(product(*((0, 1) if may else (0,) for may in movable)))


@lru_cache(maxsize=4096)
def _blocks(family: int, m: int, n: int) -> Array:
    if family == MINIMAL:  # its last block may be partial, so blocks need not divide the share
        heights, widths = (
            sorted({s for s in _MINIMAL_SIZES if s < 2 * size or s <= 8} | {-(-size // d) for d in (1, 2, 3, 4)})
            for size in (m, n)
        )
    else:
        heights, widths = list(divisors(m)), list(divisors(n))
    blocks = [(h, w) for h in heights for w in widths if h * w <= MAX_BLOCK_TILES]
    return np.array(blocks, dtype=np.int64).reshape(-1, 2)


def _tilings(p: Problem, chip: Chip) -> Array:
    """Every split with every output block and every choice of moves, one to a row."""
    splits = list(_splits(p, chip))
    rows = np.array(splits, dtype=np.int64)
    if p.a.sharded or p.b.sharded or p.out.sharded or p.transpose_a or p.transpose_b or p.batch_a < p.batch_b:
        choices = [_moves(p, c) for c in splits]
        rows = np.repeat(rows, [len(each) for each in choices], axis=0)
        rows[:, _COLUMN["move_a"] : _COLUMN["is_default"]] = [move for each in choices for move in each]
        rows = rows[_may_be_valid(p, chip, Table.of_rows(Candidate._fields, rows), _LAYOUT_RULES)]
    blocks = [
        _blocks(family, m, n) if family <= IN1 or family == MINIMAL else np.array([[h, w]])
        for family, _, _, m, n, h, w in rows[:, :7].tolist()
    ]
    rows = np.repeat(rows, [len(each) for each in blocks], axis=0)
    rows[:, _COLUMN["out_block_h"] : _COLUMN["in0_block_w"]] = np.concatenate(blocks) if blocks else 0
    return rows


_LAYOUT_RULES = [r for r in RULES if r.name in ("a_shards", "b_shards", "out_shards", "dram_sharded", "transposes")]


def _may_be_valid(p: Problem, chip: Chip, c: Table, rules: list[Rule[Problem]] = RULES) -> Array:
    """Whether the rules pass with the least demanding K block."""
    if p.a.sharded:
        c = c | Table(in0_block_w=np.where((c.family == REUSE) & (c.move_a == 0), p.Kt, 1))
    mask = np.ones(len(c), dtype=bool)
    for rule in rules:
        if (holds := rule.holds(p, chip, c)) is not True:
            mask &= holds
    return mask


def _most_promising(p: Problem, chip: Chip, c: Table, beam: int, least_phases: int) -> Array:
    """The rows of each family's best valid tilings by a plain roofline, in cycles."""
    a_tile, b_tile, out_tile, _ = p.tile_bytes
    m, n, h, w = c.per_core_M, c.per_core_N, c.out_block_h, c.out_block_w
    down, across = np.ceil(m / h), np.ceil(n / w)
    reuse = c.family == REUSE
    loops = np.where(reuse, np.ceil(p.rows / (m * c.grid_x * c.grid_y)), np.where(c.fuse_batch, 1, p.batch))
    n = np.where(c.family == DRAM_SHARDED, w, n)
    a_bytes, b_bytes = m * across * (p.Kt * a_tile), n * down * (p.Kt * b_tile)
    b_reads = np.where(reuse, p.rows / m, loops * down)
    dram = (p.rows * a_tile * (p.a.buffer == "DRAM") * across + p.Nt * b_tile * b_reads) * (p.Kt / 250)
    math = loops * m * n * p.Kt * (least_phases * 16 + 12 / np.minimum(h * w, p.dest_tiles))
    noc = loops * np.maximum(a_bytes, b_bytes) / 20
    tail = p.rows * p.Nt * out_tile / 200 / np.where(c.family == MINIMAL, down * across, 1)
    moved = (
        c.move_a * p.rows * p.Kt * a_tile + c.move_b * p.Kt * p.Nt * b_tile + c.move_out * p.rows * p.Nt * out_tile
    ) / 100
    cycles = np.sqrt(dram**2 + math**2 + noc**2) + tail + moved + 1500 * loops * down * across
    # Big blocks leave room for few K tiles, and minimal_matmul copies its padding out too.
    cycles = cycles * (1 + h * w * (out_tile + 4096) / (8 * chip.l1_bytes)) + 30 * h * w * down * across
    cycles = cycles + (c.family == DRAM_SHARDED) * (c.per_core_N + p.Kt / np.maximum(c.in0_shard_cores, 1)) * 40
    order = np.flatnonzero(_may_be_valid(p, chip, c) & budget.k_padding(p, chip, c))
    order = order[np.argsort(cycles[order], kind="stable")]
    kind = (c.family * 2 + c.transpose_mcast)[order]
    best = [order[kind == each] for each in np.unique(kind)]
    # A family far behind keeps a toehold. DRAM-sharded's few tilings differ in ways that a roofline can't see.
    widths = [
        3 * beam if c.family[rows[0]] == DRAM_SHARDED else beam if cycles[rows[0]] < 2 * cycles[order[0]] else 2
        for rows in best
    ]
    return np.concatenate([rows[:width] for rows, width in zip(best, widths, strict=True)] or [order])


@lru_cache(maxsize=4096)
def _subblocks(h: int, w: int, dest_tiles: int) -> Array:
    return np.array([(sh, sw) for sh in divisors(h) for sw in divisors(w) if sh * sw <= dest_tiles], dtype=np.int64)


def _expanded(p: Problem, tilings: Array, ways: dict[int, Table]) -> list[Array]:
    """Combine each tiling with every subblock, and with every way to sum along K that its kernel has."""
    parts = []
    is_minimal = tilings[:, _COLUMN["family"]] == MINIMAL
    for kernel, kernel_tilings in ((TWO_D, tilings[~is_minimal]), (MINIMAL, tilings[is_minimal])):
        if not len(kernel_tilings):
            continue
        for adds_fp32_acc in (0, 1):
            chosen = ways[kernel].take(ways[kernel].adds_fp32_acc == adds_fp32_acc)
            if not len(chosen):
                continue
            rows = _with_subblocks(kernel_tilings, DEST_TILES_FP32 if adds_fp32_acc else p.dest_tiles)
            part = np.repeat(rows, len(chosen), axis=0)
            for name in ("in0_block_w", "adds_fp32_acc", "new_phases"):
                part[:, _COLUMN[name]] = np.tile(getattr(chosen, name), len(rows))
            parts.append(part)
    return parts


def _with_subblocks(tilings: Array, dest_tiles: int) -> Array:
    """Repeat each tiling for every subblock that fits the destination registers."""
    tilings = tilings.copy()
    subblocks = []
    shapes = tilings[:, [_COLUMN["family"], _COLUMN["out_block_h"], _COLUMN["out_block_w"]]]
    for index, (family, height, width) in enumerate(shapes.tolist()):
        if family == DRAM_SHARDED:  # ttnn chooses the subblock, and pads the reader's block to suit it.
            tilings[index, _COLUMN["out_block_w"]], subblock_w = padded_reader_block(width, dest_tiles)
            subblocks.append(np.array([[1, subblock_w]]))
        else:
            subblocks.append(_subblocks(height, width, dest_tiles))
    rows = np.repeat(tilings, [len(each) for each in subblocks], axis=0)
    rows[:, [_COLUMN["out_subblock_h"], _COLUMN["out_subblock_w"]]] = np.concatenate(subblocks)
    return rows
