"""How much of each core's L1 a candidate takes."""

import numpy as np

from mmtune.ops.chip import Chip, ttnn_is_at_least
from mmtune.ops.matmul.candidate import DRAM_SHARDED, IN0, IN1, MINIMAL, MULTICORE, REUSE, TWO_D, fp32_acc
from mmtune.ops.matmul.problem import Problem
from mmtune.ops.table import Array, Table, ceil_div

OLD_EXTRA_BYTES = 64
"""Older releases add a few words of scratch. Otherwise their buffers are no larger."""
SMALL_OP_BYTES = 8 * 4096
"""The most that the buffers of a move, a bias add or an activation take: a few tiles."""


def buffer_bytes(p: Problem, chip: Chip, c: Table) -> Array:
    """The matmul's circular buffers, less those that are views of a sharded tensor."""
    a_tile, b_tile, out_tile, bias_tile = p.tile_bytes
    family, h, w, k = c.family, c.out_block_h, c.out_block_w, c.in0_block_w
    steps = ceil_div(p.Kt, k)
    mcast, minimal, dram = family <= IN1, family == MINIMAL, family == DRAM_SHARDED
    a_batches = np.where(c.fuse_batch, 1, np.where(c.move_a, p.batch, p.batch_a))
    b_batches = np.where(family == TWO_D, a_batches, p.batch_b)

    # Inputs are double-buffered unless the whole product is one step.
    in0 = np.where(family == REUSE, np.minimum(h, p.Mt), h) * k * (1 + (~(mcast | dram) | (a_batches * steps > 1)))
    in1 = w * k * (1 + (~mcast | (b_batches * steps > 1)))
    bias = np.where(family >= MULTICORE, 0, w)
    if dram.any():
        width = ceil_div(p.Nt, chip.dram_banks * np.maximum(c.workers, 1))
        in1 = np.where(dram, width * k * np.where(steps > 1, 3, 1), in1)
    if p.batch_a < p.batch_b:  # A stays in L1 across B's batches
        in0 = np.where((family == IN1) & (c.move_a == 0), c.per_core_M * p.Kt, in0)
    if p.transpose_a:
        in0 = in0 * (1 + (family <= REUSE))
    if p.a.sharded:
        in_place = c.move_a == 0
        copied_out = (steps > 1) | ((c.per_core_M > h) & (c.per_core_N > w))
        in0 = np.where(in_place & (family == IN1), copied_out * c.per_core_M * p.Kt, in0)
        in0 = np.where(in_place & (family == REUSE), 0, in0)
    if p.b.sharded and p.b.buffer == "L1":
        in1 = np.where((c.move_b == 0) & ((family == IN0) | (family == REUSE)), 0, in1)

    # Partial sums share the output's buffer when they have its format.
    in_bf16 = minimal | (bool(p.packer_l1_acc) & (steps > 1))
    partial_tile = np.where(fp32_acc(p, c), 4096, np.where(in_bf16, 2048, out_tile))
    own_partials = (minimal | (partial_tile != out_tile)) & (family != MULTICORE)
    out = h * w * (1 + (family >= MINIMAL))
    if p.out.sharded:
        out = np.where((c.move_out == 0) & (family <= REUSE), 0, out)
    if p.bias and not _all_in_dram(p):  # the default then adds the bias afterwards
        bias = np.where(c.is_default, 0, bias)
    total: Array = in0 * a_tile + in1 * b_tile + out * out_tile + own_partials * h * w * partial_tile + bias * bias_tile
    return total


def peak_bytes(p: Problem, chip: Chip, c: Table) -> Array:
    """The most L1 that the call takes at one time, beyond the operands: buffers, the output and moved copies."""
    a_tile, _, out_tile, _ = p.tile_bytes
    buffers, dram = buffer_bytes(p, chip, c), c.family == DRAM_SHARDED
    asked = p.out.tiles_per_core(p.rows, p.Nt, chip) * out_tile
    shard = c.per_core_M * c.per_core_N * out_tile
    written = np.where(dram, shard, np.where(c.move_out, 0, asked))
    if p.out.sharded:
        written = np.where((c.move_out == 0) & (c.family <= REUSE), shard, written)
    shard_w = ceil_div(p.Kt, np.maximum(c.in0_shard_cores, 1))
    moved_a = (dram & (c.move_a > 0)) * shard_w * a_tile
    # A K block that spans shards is put together in a scratchpad, which ttnn doesn't list among its buffers.
    buffers = buffers + (dram & (c.in0_block_w > shard_w)) * c.in0_block_w * a_tile
    buffers = buffers + (0 if ttnn_is_at_least(0, 81) else OLD_EXTRA_BYTES)
    # Ops before or after the matmul have small buffers, but one that follows it holds a second output.
    follows = (c.move_out > 0) | ((c.is_default > 0) & bool(p.activation or (p.bias and not _all_in_dram(p))))
    other_ops = np.where(follows, asked + SMALL_OP_BYTES, (c.move_a | c.move_b) * SMALL_OP_BYTES)
    total: Array = moved_a + written + np.maximum(buffers, other_ops)
    return total


def _all_in_dram(p: Problem) -> bool:
    return all(memory.buffer == "DRAM" or memory.sharded for memory in (p.a, p.b, p.out)) and p.batch_b == 1


def operand_bytes(p: Problem, chip: Chip) -> int:
    """What A and B themselves take."""
    a_tile, b_tile, *_ = p.tile_bytes
    return p.a.tiles_per_core(*p.a_tiles, chip) * a_tile + p.b.tiles_per_core(*p.b_tiles, chip) * b_tile
