"""Turn the counts into time: first each stage's cycles, and then how the kernels overlap the stages."""

from functools import partial
from typing import NamedTuple

import numpy as np

from mmtune.ops.matmul.columns import Column, by_case, choose
from mmtune.ops.matmul.cost import transfers
from mmtune.ops.matmul.cost.constants import CYCLES_PER_PHASE
from mmtune.ops.matmul.cost.overlap import blend
from mmtune.ops.table import Table

BLOCK_NORM_FACTOR = 2
"""Stages overlap better over a whole block than over a step, so their norm is this many times `step_overlap`."""


class _Compute(NamedTuple):
    """The cycles of one step's computing, and of the three units that share it."""

    cycles: Column
    math: Column
    unpack: Column
    pack: Column


def estimate(x: Table, k: Table) -> Table:
    """Return each candidate's `time_ns` and `floor_ns`, and the terms behind them as cycles over the whole op."""
    compute = _compute(x, k)
    a = transfers.load_a(x, k)
    b = transfers.load_b(x, k)
    write = transfers.write(x, k)

    # A and B come over different NoCs, but from the same DRAM.
    dram_step = a.dram + b.dram
    dram_block = x.steps * dram_step + write.dram
    load = np.maximum(blend(k.load_overlap, a.cycles, b.cycles), dram_step)
    stages = Table(
        steps=x.steps,
        load=load,
        load_a=a.cycles,
        load_b=b.cycles,
        compute=compute.cycles,
        # Inputs are double-buffered, so loading overlaps computing.
        step=blend(k.step_overlap, load, compute.cycles),
        finish=x.copied_tiles * k.copy_tile + x.sfpu_tiles * k.activation_tile + k.block_sync,
        zeroing=x.zeroed_elements * k.pad_element,
        write=write.cycles,
        chain=np.maximum(a.hop * x.a_receivers, b.hop * x.b_receivers),
        block_h=x.block_h,
        is_tall=x.is_tall,
        drifts=x.drifts,
    )
    block = by_case(
        stages, x.is_minimal, {False: partial(_ttnn_matmul_blocks, k), True: partial(_minimal_matmul_blocks, k)}
    )

    # However well a later block overlaps, it still needs all its loads of A, and its time in DRAM.
    later = blend(BLOCK_NORM_FACTOR * k.step_overlap, block.later, x.steps * a.cycles, dram_block)
    matmul = np.maximum(k.launch + block.first + (x.blocks - 1) * later, x.floor_cycles)
    other_ops = _other_ops_cycles(x, k)
    all_steps = x.blocks * x.steps
    return Table(
        time_ns=(matmul + other_ops) / x.clock_ghz,
        floor_ns=np.full(len(matmul), x.floor_cycles / x.clock_ghz),
        math=all_steps * compute.math,
        unpack=all_steps * compute.unpack,
        pack=all_steps * compute.pack,
        load_a=all_steps * a.cycles,
        load_b=all_steps * b.cycles,
        dram=x.blocks * dram_block,
        write=x.blocks * write.cycles,
        moves=other_ops,
        launch=np.full(len(matmul), k.launch, dtype=float),
    )


def _compute(x: Table, k: Table) -> _Compute:
    """Time one step. The unpacker, the matrix unit and the packer overlap, but reloads and transposes stop them."""
    math = x.products * (CYCLES_PER_PHASE * x.phases + k.math_slack)
    unpack = x.unpacked_tiles * k.unpack_tile + x.unpacked_bytes / k.unpack_rate
    # A tile is packed as a partial sum in each step that spills, and as output in the last step.
    packs = x.spills + 1 / x.steps
    packed_bytes = x.spills * x.partial_tile + x.out_tile / x.steps
    pack = x.block_tiles * (k.pack_tile * packs + packed_bytes / k.pack_rate)

    pipelined = blend(k.core_overlap, math, unpack, pack) + x.subblocks * k.subblock_sync + k.step_sync
    reload = x.reloads * x.block_tiles * k.reload_tile
    transpose = x.transposed_tiles * k.copy_tile
    return _Compute(cycles=pipelined + reload + transpose, math=math, unpack=unpack, pack=pack)


def _ttnn_matmul_blocks(k: Table, stages: Table) -> Table:
    """Time the first output block of `ttnn.matmul`, and each later one.

    The RISC that brings B also writes the output. So in a later block B waits for the write, while A runs two steps
    ahead.
    """
    last_step = blend(k.step_overlap, stages.compute + stages.finish, stages.write) + stages.zeroing
    middle_steps = stages.steps - 1
    first = stages.load + middle_steps * stages.step + last_step

    steps_with_a_ready = np.minimum(middle_steps, 1)
    step_with_a_ready = blend(k.step_overlap, stages.load_b, stages.compute)
    full_steps = middle_steps - steps_with_a_ready
    later = stages.load_b + steps_with_a_ready * step_with_a_ready + full_steps * stages.step + last_step

    # Cores that drift apart don't all write at once, which hides part of the wait.
    wait = last_step - stages.compute - stages.finish
    hidden = choose(stages.drifts, wait * k.drift_overlap / (1 + k.drift_overlap), 0)
    return Table(first=first, later=later - hidden)


def _minimal_matmul_blocks(k: Table, stages: Table) -> Table:
    """Time the first output block of `minimal_matmul`, and each later one.

    The first inputs have to pass down the whole chain of cores. A block is written while the next is computed, which
    stalls the chain, and only the last write is a tail.
    """
    tail = blend(k.step_overlap, stages.finish, stages.write)
    first = stages.chain + stages.load + (stages.steps - 1) * stages.step + stages.compute + tail

    stall = (k.write_stall + k.tall_write * stages.block_h) * stages.write
    computing = stages.steps * stages.step + stages.finish + stall
    # The RISC that writes also loads one of the operands.
    writer = stages.steps * choose(stages.is_tall, stages.load_b, stages.load_a) + stages.write
    return Table(first=first, later=blend(k.step_overlap, computing, writer))


def _other_ops_cycles(x: Table, k: Table) -> Column:
    """Time the ops before and after the matmul. Each is launched, and reads and writes its tensor in DRAM."""
    read_and_write = 2 + k.dram_read_loss + k.dram_write_loss
    in_dram = x.moved_bytes / x.dram_peak * read_and_write
    return x.other_ops * k.launch + in_dram + x.funnelled_bytes / k.read_rate
