"""A model of what ttnn chooses when it is given no config.

ttnn does not expose that choice, and it can overflow L1 or hang, so it has to pass the rules and be costed like any
candidate. This follows 0.81; the tests hold it to the buffers and kernel arguments of the installed ttnn.
"""

import math

from mmtune.ops.chip import Chip
from mmtune.ops.matmul.candidate import IN0, IN1, MINIMAL, MULTICORE, REUSE, TWO_D, Candidate, minimal_split
from mmtune.ops.matmul.problem import Problem
from mmtune.ops.table import ceil_div, divisors
from mmtune.ops.tensors import DRAM

_SUBBLOCKS = sorted(
    ((h, w) for h in range(1, 9) for w in range(1, 8 // h + 1)),
    key=lambda s: (-s[0] * s[1], abs(s[0] - s[1]), -s[0]),
)
"""ttnn's order of preference: largest, then squarest, then tallest."""


def minimal_default(p: Problem, chip: Chip) -> Candidate:
    subblock = (2, 2) if p.fp32_dest_acc else (2, 4) if p.Nt >= p.rows else (4, 2)
    grid = chip.grid_x, chip.grid_y
    return Candidate(MINIMAL, *grid, *minimal_split(p, *grid), 8, 8, 8, *subblock, fuse_batch=1)


def matmul_default(p: Problem, chip: Chip, core_grid: tuple[int, int] | None = None) -> Candidate:
    """The choice of `ttnn.matmul` with no program config, and with or without `core_grid=`."""
    grid = core_grid or (chip.grid_x, chip.grid_y)
    if p.a.sharded or p.out.sharded:
        return _sharded(p, chip, grid)
    return _on_core_grid(p, chip, grid) if core_grid else _plain(p, chip, grid)


def _plain(p: Problem, chip: Chip, grid: tuple[int, int]) -> Candidate:
    x, y = grid
    all_dram = p.a_mem == p.b_mem == p.out_mem == DRAM
    narrow = _is_narrow(p.Mt, p.Nt) or (all_dram and min(p.Mt, p.Nt) == 1)
    broadcast = p.batch_a < p.batch_b
    side = next((n for n in (16, 8, 4, 2) if _fits(p, chip, n, n, 2)), 1)
    m, n = min(side, p.Mt), min(side, p.Nt)
    rows, columns = ceil_div(p.Mt, m), ceil_div(p.Nt, n)
    k = 1 if rows * columns > 1 and p.Kt % 2 else 2
    if all_dram or (rows * columns <= x * y and p.Kt % k == 0):
        on_grid = rows * columns > 1 and rows <= y and columns <= x and not all_dram
        if not broadcast and ((narrow and p.Nt > p.Mt) or (on_grid and rows == 1)):
            return _blocked(p, chip, IN0, grid, p.Mt, ceil_div(p.Nt, chip.cores), 2 - p.Kt % 2)
        if narrow or broadcast or (on_grid and columns == 1):
            return _blocked(p, chip, IN1, grid, ceil_div(p.Mt, chip.cores), p.Nt, 2 - p.Kt % 2)
        if all_dram:
            k = 1 if p.Kt % x else p.Kt // x
            return _blocked(p, chip, TWO_D, grid, ceil_div(p.Mt, y), ceil_div(p.Nt, x), k, shrink_k=True)
        if on_grid:
            return Candidate(TWO_D, x, y, m, n, m, n, k, *_subblock(p, m, n, whole_rows=True))
    return Candidate(MULTICORE, chip.grid_x, chip.grid_y, 1, 1, 1, 1)


def _on_core_grid(p: Problem, chip: Chip, grid: tuple[int, int]) -> Candidate:
    x, y = grid
    if p.batch_b > 1:
        if not _fits(p, chip, p.Mt, p.Nt, 1):
            return _plain(p, chip, grid)
        return Candidate(REUSE, x, y, p.Mt, p.Nt, p.Mt, p.Nt, 1, *_subblock(p, p.Nt, p.Mt)[::-1])
    if _is_narrow(p.rows, p.Nt) or min(p.Mt, p.Kt, p.Nt) == 1:
        k = max(d for d in divisors(p.Kt) if d <= ceil_div(p.Kt, x * y))
        m, n = (ceil_div(p.rows, x * y), p.Nt) if p.rows > p.Nt else (p.rows, ceil_div(p.Nt, x * y))
        found = _blocked(p, chip, IN1 if p.rows > p.Nt else IN0, grid, m, n, k)
    else:
        k = max(d for d in divisors(p.Kt) if d <= 4)
        found = _blocked(p, chip, TWO_D, grid, ceil_div(p.rows, y), ceil_div(p.Nt, x), k)
    w, h = _subblock(p, found.out_block_w, found.out_block_h)
    h = 1 if found.family == TWO_D and w != found.per_core_N else h
    return found._replace(out_subblock_h=h, out_subblock_w=w, fuse_batch=1)


def _sharded(p: Problem, chip: Chip, grid: tuple[int, int]) -> Candidate:
    """Sketch the choice well enough to model its time and its error. The runtime never leaves shards to ttnn."""
    layout = p.a if p.a.sharded else p.out
    shard = layout.spread(p.rows, p.Kt, chip)
    m, k = shard.shard_h, math.gcd(shard.shard_w, p.Kt)
    if p.a.layout == "BLOCK_SHARDED" and p.a.cores and p.Kt % shard.shard_w:
        k = 1
    if p.batch_b > 1:
        family, n = REUSE, p.Nt
    elif layout.layout == "HEIGHT_SHARDED":
        family, n = IN1, p.Nt
    else:
        family, n = (IN0, ceil_div(p.Nt, shard.cores)) if layout.layout == "WIDTH_SHARDED" else (TWO_D, 0)
        n = n or ceil_div(p.Nt, shard.row or ceil_div(p.Kt, shard.shard_w))
    return Candidate(family, *grid, m, n, m, n, k, *_subblock(p, m, n, whole_rows=True), fuse_batch=family != REUSE)


def _is_narrow(height: int, width: int) -> bool:
    return max(height, width) // min(height, width) > 8


def _fits(p: Problem, chip: Chip, h: int, w: int, k: int) -> bool:
    """ttnn's own guess at its buffers. It takes the output to have A's dtype, so it can be too low."""
    a, b, out, bias = p.tile_bytes
    partials = 4096 if p.fp32_dest_acc else max(2048, out)
    return 2 * k * (h * a + w * b) + h * w * (a + partials) + k * bias < chip.l1_bytes


def _blocked(
    p: Problem, chip: Chip, family: int, grid: tuple[int, int], m: int, n: int, k: int, shrink_k: bool = False
) -> Candidate:
    """The largest output block that fits, keeping `in0_block_w` as large as may be."""
    squarest = {h * w: (h, w) for h, w in sorted(_block_choices(m, n), key=lambda s: -max(s) / min(s))}
    blocks = [squarest[area] for area in sorted(squarest, reverse=True)]
    choices = ((h, w, d) for d in (divisors(k)[::-1] if shrink_k else (k,)) for h, w in blocks)
    h, w, k = next((choice for choice in choices if _fits(p, chip, *choice)), (1, 1, k if not shrink_k else 1))
    return Candidate(family, *grid, m, n, h, w, k, *_subblock(p, h, w))


def _block_choices(m: int, n: int) -> list[tuple[int, int]]:
    """In ttnn's order, since the later of two equally square blocks wins."""
    heights, widths = ([size, 1, *divisors(size)[-2:0:-1]] for size in (m, n))
    return [(h, w) for h in heights for w in widths]


def _subblock(p: Problem, h: int, w: int, whole_rows: bool = False) -> tuple[int, int]:
    fitting = ((sh, sw) for sh, sw in _SUBBLOCKS if sh * sw <= p.dest_tiles and h % sh == 0 and w % sw == 0)
    return next((sh, sw) for sh, sw in fitting if not whole_rows or sh == 1 or sw == w)
