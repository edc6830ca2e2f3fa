"""A candidate as a row of integers, shared by every family."""

from typing import NamedTuple

import numpy as np

from mmtune.ops.chip import Chip
from mmtune.ops.matmul.problem import Problem
from mmtune.ops.table import Array, Table, ceil_div

FAMILIES = ("2d", "1d_in0", "1d_in1", "reuse", "dram_sharded", "minimal", "multicore")
TWO_D, IN0, IN1, REUSE, DRAM_SHARDED, MINIMAL, MULTICORE = range(len(FAMILIES))
"""MULTICORE is ttnn's tile-at-a-time kernel. Only the default picks it."""


class Candidate(NamedTuple):
    """Sizes are in tiles. `minimal_matmul`'s M, N and K blocks are held as the output block and `in0_block_w`."""

    family: int
    grid_x: int
    grid_y: int
    per_core_M: int
    per_core_N: int
    out_block_h: int
    out_block_w: int
    in0_block_w: int = 1
    out_subblock_h: int = 1
    out_subblock_w: int = 1
    transpose_mcast: int = 0
    fuse_batch: int = 0
    workers: int = 0
    """DRAM-sharded: readers for each bank."""
    in0_shard_cores: int = 0
    """DRAM-sharded: the cores that hold A."""
    move_a: int = 0
    """A is first copied into a form that the family takes: resharded, transposed or repeated over B's batch."""
    move_b: int = 0
    move_out: int = 0
    """The family can't write the layout that was asked for, so its output is moved there."""
    is_default: int = 0
    """ttnn chooses. The other columns then hold our model of its choice."""
    adds_fp32_acc: int = 0
    """It turns fp32 accumulation on, for a caller who gave no compute config."""
    new_phases: int = 0
    """The fidelity that it chooses for such a caller, from 1 for LoFi to 4 for HiFi4. Zero keeps the problem's."""


def fp32_acc(p: Problem, c: Table) -> Array | bool:
    """Tell which candidates accumulate in fp32."""
    return bool(p.fp32_dest_acc) or c.adds_fp32_acc > 0


def phases(p: Problem, c: Table) -> Array:
    """Return each candidate's fidelity, as passes of the matrix unit."""
    return np.where(c.new_phases, c.new_phases, p.phases)


def minimal_split(p: Problem, grid_x: int, grid_y: int) -> tuple[int, int]:
    """Each core's share under `minimal_matmul`, which lays a tall output's M along x."""
    m_cores, n_cores = (grid_x, grid_y) if p.rows > p.Nt else (grid_y, grid_x)
    return ceil_div(p.rows, m_cores), ceil_div(p.Nt, n_cores)


def dram_reader_width(p: Problem, chip: Chip, workers: int) -> int:
    """Return the columns of tiles that one reader of the DRAM-sharded family computes."""
    return int(ceil_div(p.Nt, chip.dram_banks * workers))


def padded_reader_block(width: int, dest_tiles: int) -> tuple[int, int]:
    """Pad a DRAM reader's width to whole subblocks as ttnn does. Return it with the subblock's width."""
    best = max(w for w in range(1, dest_tiles + 1) if width % w == 0)
    for w in range(best + 1, dest_tiles + 1):
        if ceil_div(width, w) < ceil_div(width, best):
            best = w
    return best * ceil_div(width, best), best
