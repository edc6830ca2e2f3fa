"""What a matmul candidate must satisfy: ttnn's checks, the L1 fit, and the hazards of hazards.py."""

from collections.abc import Callable
from typing import Any

import numpy as np

from mmtune.ops.base import Rule, RuleKind
from mmtune.ops.chip import BLACKHOLE, Chip, ttnn_is_at_least
from mmtune.ops.matmul import hazards
from mmtune.ops.matmul.candidate import DRAM_SHARDED, IN0, IN1, MINIMAL, MULTICORE, REUSE, TWO_D, fp32_acc
from mmtune.ops.matmul.l1 import peak_bytes
from mmtune.ops.matmul.problem import DEST_TILES, DEST_TILES_FP32, Problem
from mmtune.ops.matmul.shares import is_one_block, rows_to_share
from mmtune.ops.table import Table, ceil_div
from mmtune.ops.tensors import Memory

RULES: list[Rule[Problem]] = []
Test = Callable[[Problem, Chip, Table], Any]


def rule(reason: str, kind: RuleKind = "check") -> Callable[[Test], Test]:
    def register(holds: Test) -> Test:
        RULES.append(Rule(holds.__name__, reason, holds, kind))
        return holds

    return register


def _blocks(p: Problem, c: Table) -> tuple[Any, Any]:
    return ceil_div(rows_to_share(p, c), c.per_core_M), ceil_div(p.Nt, c.per_core_N)


def _has_shards(memory: Memory, h: Any, w: Any, cores: Any) -> Any:
    """A layout whose shard shape is left open has whichever shards a candidate wants."""
    return not memory.cores or (memory.shard_h == h) & (memory.shard_w == w) & (memory.cores == cores)


def _same_rows(memory: Memory, c: Table) -> Any:
    """A 1D config fills its grid row by row, and must land on the cores that hold the shards."""
    one_row = (memory.cores == memory.row) & (c.grid_x >= memory.row)
    return not memory.cores or ((c.grid_x == memory.row) | one_row) & (not memory.col_major)


@rule("in0_block_w divides Kt")
def k_blocks(p: Problem, chip: Chip, c: Table) -> Any:
    return (c.family == MINIMAL) | (p.Kt % c.in0_block_w == 0)


@rule("subblocks tile the output block, and output blocks tile the core's share")
def nested_blocks(p: Problem, chip: Chip, c: Table) -> Any:
    blocks = (c.family > IN1) | ((c.per_core_M % c.out_block_h == 0) & (c.per_core_N % c.out_block_w == 0))
    return blocks & (c.out_block_h % c.out_subblock_h == 0) & (c.out_block_w % c.out_subblock_w == 0)


@rule("a subblock fits the destination registers: 8 tiles, or 4 with fp32 accumulation")
def dest_registers(p: Problem, chip: Chip, c: Table) -> Any:
    return c.out_subblock_h * c.out_subblock_w <= np.where(fp32_acc(p, c), DEST_TILES_FP32, DEST_TILES)


@rule("the grid is within the chip's; minimal_matmul needs 2x2")
def grid(p: Problem, chip: Chip, c: Table) -> Any:
    least = 1 + (c.family == MINIMAL)
    return (c.grid_x <= chip.grid_x) & (c.grid_y <= chip.grid_y) & (np.minimum(c.grid_x, c.grid_y) >= least)


@rule("it stays within core_grid, which the default and DRAM-sharded can't promise", "request")
def core_grid(p: Problem, chip: Chip, c: Table) -> Any:
    if not p.core_grid:
        return True
    x, y = p.grid(chip)
    # The cores that hold A's shards send them, so they take part too.
    senders = (p.a.grid[0] <= x and p.a.grid[1] <= y) or (c.move_a > 0) | (c.family == MINIMAL)
    return (c.grid_x <= x) & (c.grid_y <= y) & (c.family != DRAM_SHARDED) & (c.is_default == 0) & senders


@rule("a multicast config has a core for each share of the output")
def enough_cores(p: Problem, chip: Chip, c: Table) -> Any:
    rows, columns = _blocks(p, c)
    turned = c.transpose_mcast > 0
    in_2d = (np.where(turned, rows, columns) <= c.grid_x) & (np.where(turned, columns, rows) <= c.grid_y)
    return (c.family > IN1) | np.where(c.family == TWO_D, in_2d, rows * columns <= c.grid_x * c.grid_y)


@rule("mcast_in1 leaves no output block wholly past N")
def ragged_width(p: Problem, chip: Chip, c: Table) -> Any:
    return (c.family != IN1) | (c.per_core_N - p.Nt < c.out_block_w)


@rule("Reuse takes a batched B, all of N on each core, and whole shares of M")
def reuse_split(p: Problem, chip: Chip, c: Table) -> Any:
    if not (reuse := c.family == REUSE).any():
        return True
    m = c.per_core_M
    whole = np.where(m > p.Mt, (m % p.Mt == 0) & (p.rows % m == 0), p.Mt % m == 0)
    return ~reuse | (whole & (c.per_core_N == p.Nt) & (p.batch_b > 1))


@rule("only mcast_in1 broadcasts A over B's batch, and only minimal_matmul's A may be batched")
def batches(p: Problem, chip: Chip, c: Table) -> Any:
    if p.batch_b == 1:
        return True
    in_place = (c.family == IN1) & (not p.a.sharded) & (not p.activation)
    broadcast = p.batch_a == p.batch_b or (c.move_a > 0) | in_place
    return (c.family != MINIMAL) & (c.family != DRAM_SHARDED) & broadcast


@rule("a transposed A can't fuse its batch; minimal_matmul and sharded tensors need a transposed copy")
def transposes(p: Problem, chip: Chip, c: Table) -> Any:
    if not (p.transpose_a or p.transpose_b):
        return True
    copies = (c.family == MINIMAL) | (c.family == DRAM_SHARDED)
    a = not p.transpose_a or (c.move_a > 0) | (~copies & (not p.a.sharded))
    b = not p.transpose_b or (c.move_b > 0) | (~copies & (not p.b.sharded))
    fused = not p.transpose_a or p.batch == 1 or p.Mt == 1 or copies | (c.fuse_batch == 0)
    # The tile-at-a-time kernel transposes by copies, which could land in L1 unplanned.
    return a & b & fused & (c.family != MULTICORE)


@rule("the default takes a transpose and a bias only in DRAM: elsewhere it may transpose by a copy, and then fails")
def default_transposes(p: Problem, chip: Chip, c: Table) -> Any:
    if not p.bias or not (p.transpose_a or p.transpose_b):
        return True
    stays_in_l1 = any(memory.buffer == "L1" and not memory.sharded for memory in (p.a, p.b, p.out))
    return not stays_in_l1 or c.is_default == 0


@rule("the bias is fused ahead of the activation: not by Reuse, with a batched B, or in fp32 by minimal_matmul")
def epilogue(p: Problem, chip: Chip, c: Table) -> Any:
    if not (p.bias or p.activation):
        return True
    fused = (c.family != REUSE) & (not p.bias or p.batch_b == 1) & (p.bias != "FLOAT32" or c.family != MINIMAL)
    # These kernels look for the bias beside the weights' shards, and it is moved there only in DRAM.
    beside_b = not (p.bias and p.b.sharded and p.b.buffer == "L1") or (c.move_b > 0) | (c.family == MINIMAL)
    return (c.is_default > 0) | (fused & beside_b)


@rule("the default is given interleaved tensors only: with shards it is often refused")
def default_layouts(p: Problem, chip: Chip, c: Table) -> Any:
    moves = [move > 0 for memory, move in ((p.a, c.move_a), (p.b, c.move_b), (p.out, c.move_out)) if memory.sharded]
    return not moves or (c.is_default == 0) | np.all(moves, axis=0)


@rule("A's shards are the family's: block for 2D, width for mcast_in0, height for mcast_in1 and Reuse")
def a_shards(p: Problem, chip: Chip, c: Table) -> Any:
    a = p.a
    if not a.sharded:
        return True
    rows, _ = _blocks(p, c)
    width = a.shard_w or p.Kt
    columns = ceil_div(p.Kt, width)
    along_k = (p.Kt % width == 0) & (width % c.in0_block_w == 0) & (c.fuse_batch > 0)
    fits: Any = False
    if a.is_a("L1_BLOCK_SHARDED"):
        turned = not a.cores or (c.transpose_mcast == a.col_major) & (a.row == (rows if a.col_major else columns))
        fits = (c.family == TWO_D) & along_k & turned & _has_shards(a, c.per_core_M, width, rows * columns)
    elif a.is_a("L1_WIDTH_SHARDED"):
        covered = _same_rows(a, c) & (a.cores <= c.grid_x * c.grid_y)
        fits = (c.family == IN0) & along_k & _has_shards(a, c.per_core_M, width, columns) & covered
    elif a.is_a("L1_HEIGHT_SHARDED"):
        family = ((c.family == IN1) & along_k) | ((c.family == REUSE) & (c.in0_block_w == p.Kt))
        fits = family & _has_shards(a, c.per_core_M, p.Kt, rows) & _same_rows(a, c)
    return (c.move_a > 0) | (c.family == MINIMAL) | (c.family == DRAM_SHARDED) | fits


@rule("B's shards are the family's: DRAM width for 2D, L1 width for mcast_in0, L1 height beside A's for Reuse")
def b_shards(p: Problem, chip: Chip, c: Table) -> Any:
    a, b = p.a, p.b
    if not b.sharded:
        return True
    rows, columns = _blocks(p, c)
    fits: Any = False
    if b.is_a("DRAM_WIDTH_SHARDED"):
        fits = (c.family == TWO_D) & (c.transpose_mcast == 0) & (p.batch_b == 1)
    elif b.is_a("L1_WIDTH_SHARDED"):
        fits = (c.family == IN0) & _has_shards(b, p.Kt, c.per_core_N, columns) & _same_rows(b, c) & is_one_block(c)
    elif b.is_a("L1_HEIGHT_SHARDED") and a.is_a("L1_HEIGHT_SHARDED") and (a.row, a.col_major) == (b.row, b.col_major):
        whole = (c.per_core_M % p.Mt == 0) & _has_shards(b, c.per_core_M // p.Mt * p.Kt, p.Nt, rows)
        fits = (c.family == REUSE) & (c.move_a == 0) & whole
    return (c.move_b > 0) | (c.family == MINIMAL) | (c.family == DRAM_SHARDED) | fits


@rule("the output's shards are each core's share, laid out as A's are, in subblocks of whole rows or one row")
def out_shards(p: Problem, chip: Chip, c: Table) -> Any:
    out = p.out
    if not out.sharded:
        return True
    rows, columns = _blocks(p, c)
    family: Any = False
    if out.is_a("L1_BLOCK_SHARDED"):
        across = np.where(c.transpose_mcast, rows, columns)
        family = (c.family == TWO_D) & (not out.cores or (c.transpose_mcast == out.col_major) & (out.row == across))
    elif out.is_a("L1_WIDTH_SHARDED"):
        family = (c.family == IN0) & (c.per_core_M == rows_to_share(p, c)) & _same_rows(out, c)
    elif out.is_a("L1_HEIGHT_SHARDED"):
        reuse = (c.family == REUSE) & p.a.sharded & (c.move_a == 0)
        family = ((c.family == IN1) | reuse) & (c.per_core_N == p.Nt) & _same_rows(out, c)
    subblock = (c.out_subblock_h == 1) | (c.out_subblock_w == c.per_core_N)
    fits = family & subblock & _has_shards(out, c.per_core_M, c.per_core_N, rows * columns)
    return (c.move_out > 0) | (c.family == MINIMAL) | (c.family == DRAM_SHARDED) | fits


@rule("DRAM-sharded takes one row of tiles, width-sharded in L1, and weights width-sharded over every bank")
def dram_sharded(p: Problem, chip: Chip, c: Table) -> Any:
    if not (family := c.family == DRAM_SHARDED).any():
        return True
    if p.b.col_major:
        return ~family
    bank_width, cores = ceil_div(p.Nt, chip.dram_banks), np.maximum(c.in0_shard_cores, 1)
    width, columns = np.maximum(p.Kt // cores, 1), ceil_div(p.Nt, c.per_core_N)
    b = p.b.is_a("DRAM_WIDTH_SHARDED") & _has_shards(p.b, p.Kt, bank_width, chip.dram_banks) & (c.move_b == 0)
    a = p.a.is_a("L1_WIDTH_SHARDED") & _has_shards(p.a, 1, width, cores) & (not p.a.col_major)
    out = p.out.is_a("L1_WIDTH_SHARDED") & _has_shards(p.out, 1, c.per_core_N, columns) & _same_rows(p.out, c)
    split = (p.rows == 1) & (c.per_core_M == 1) & (p.Kt % cores == 0) & (np.maximum(cores, columns) <= chip.cores)
    spans_shards = ttnn_is_at_least(0, 81) and c.in0_block_w % width == 0
    blocks = ((width % c.in0_block_w == 0) | spans_shards) & (not p.transpose_a)
    # A bank past N is left out, but a reader past N in a bank that is used is refused.
    share, padding = bank_width // np.maximum(c.workers, 1), -p.Nt % bank_width
    # Extra readers take cores that hold neither A nor a first reader, and the first ones may be anywhere.
    room = cores + chip.dram_banks * c.workers <= chip.cores
    workers = (c.workers == 1) | (
        (c.workers <= chip_workers(chip)) & (share * c.workers == bank_width) & (padding < share) & room
    )
    return ~family | (b & (a | (c.move_a > 0)) & (out | (c.move_out > 0)) & split & blocks & workers)


def chip_workers(chip: Chip) -> int:
    """The most readers that one DRAM bank can have. Older releases have no such setting."""
    return 3 if chip.arch == BLACKHOLE and ttnn_is_at_least(0, 79) else 1


@rule("the buffers, the output and any moved copy fit the L1 that is free")
def l1_fit(p: Problem, chip: Chip, c: Table) -> Any:
    return peak_bytes(p, chip, c) <= chip.l1_bytes


RULES.extend(hazards.RULES)
