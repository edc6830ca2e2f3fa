"""The cycles that it takes to load a block of an operand, and to write a block of the output."""

from typing import NamedTuple

import numpy as np

from mmtune.ops.matmul.columns import Column, anywhere, choose
from mmtune.ops.matmul.cost.inputs import DRAM_SHARDS, IN_DRAM, IN_L1, L1_SHARDS, is_dram
from mmtune.ops.matmul.cost.overlap import blend
from mmtune.ops.table import Table


class Load(NamedTuple):
    """The cycles of one operand in one step."""

    cycles: Column
    """The time until the block has been read and passed on."""
    dram: Column
    """The time that DRAM spends on all the readers."""
    hop: Column
    """The time of the multicast, or of one hop in minimal_matmul's chain."""


class Write(NamedTuple):
    """The cycles of writing one output block."""

    cycles: Column
    dram: Column
    """The time that DRAM spends on all the writers."""


class _Operand(NamedTuple):
    """The counts of A or of B, for one step."""

    place: Column
    tile_bytes: Column
    core_tiles: Column
    total_tiles: Column
    receivers: Column
    readers_on_lane: Column
    on_noc1: Column
    bank_share: Column
    own_bank_share: Column


def load_a(x: Table, k: Table) -> Load:
    """Time the load of one block of A."""
    a = _Operand(
        place=x.a_in,
        tile_bytes=x.a_tile,
        core_tiles=x.a_step_tiles,
        total_tiles=x.a_total,
        receivers=x.a_receivers,
        readers_on_lane=x.a_lane,
        on_noc1=~x.b_on_noc1,
        bank_share=x.a_banks,
        own_bank_share=x.a_own_banks,
    )
    return _load(x, k, a)


def load_b(x: Table, k: Table) -> Load:
    """Time the load of one block of B."""
    b = _Operand(
        place=x.b_in,
        tile_bytes=x.b_tile,
        core_tiles=x.b_step_tiles,
        total_tiles=x.b_total,
        receivers=x.b_receivers,
        readers_on_lane=x.b_lane,
        on_noc1=x.b_on_noc1,
        bank_share=x.b_banks,
        own_bank_share=x.b_own_banks,
    )
    return _load(x, k, b)


def _load(x: Table, k: Table, operand: _Operand) -> Load:
    dram = operand.total_tiles * _dram_bytes_per_tile(k, operand) / x.dram_peak
    hop = _hop_cycles(x, k, operand)
    return Load(cycles=_read_cycles(x, k, operand, dram) + hop, dram=dram, hop=hop)


def _dram_bytes_per_tile(k: Table, operand: _Operand) -> Column:
    """Return the bytes that DRAM could deliver at its peak in the time that one tile takes. It is zero for L1."""
    from_shards = choose(operand.place == DRAM_SHARDS, operand.tile_bytes * (1 + k.dram_sharded_loss), 0)
    is_interleaved = operand.place == IN_DRAM
    if not anywhere(is_interleaved):
        return from_shards
    # Readers on one lane slow each other, and more so in long bursts.
    crowding = np.log2(operand.readers_on_lane) * operand.core_tiles / (operand.core_tiles + k.crowd_tiles)
    over_noc0 = 1 + k.noc0_crowding * crowding
    over_noc1 = 1 + k.noc1_loss + k.noc1_crowding * crowding
    route = choose(operand.on_noc1, over_noc1, over_noc0)
    interleaved = route * (operand.tile_bytes + k.dram_page) * (1 + k.dram_read_loss)
    return choose(is_interleaved, interleaved, from_shards)


def _read_cycles(x: Table, k: Table, operand: _Operand, dram_cycles: Column) -> Column:
    """Time one reader, which waits for its own requests, for the memory that all share, and for its lane."""
    needs_read = operand.place != L1_SHARDS
    if not anywhere(needs_read):
        return 0
    in_l1 = operand.place == IN_L1
    is_interleaved = operand.place == IN_DRAM

    # A DRAM shard is read in large pieces, with no request for each tile.
    issue = choose(operand.place == DRAM_SHARDS, 0, k.issue_tile)
    own = operand.core_tiles * np.maximum(issue, operand.tile_bytes / k.read_rate)
    lane = operand.core_tiles * operand.tile_bytes * operand.readers_on_lane / k.read_lane_rate
    memory = dram_cycles
    if anywhere(is_interleaved):
        clash = _bank_clash(k, k.read_bank_clash, operand.bank_share, operand.own_bank_share, operand.core_tiles)
        memory = choose(is_interleaved, dram_cycles * clash, memory)
    if anywhere(in_l1):
        memory = choose(in_l1, operand.total_tiles * operand.tile_bytes / k.l1_fabric_rate, memory)

    # The DRAM-sharded kernel keeps two reads in flight, which hides the latency.
    dram_latency = choose(x.is_dram_sharded, 0, k.dram_latency)
    latency = choose(in_l1, k.l1_latency, dram_latency)
    return choose(needs_read, latency + blend(k.load_overlap, own, memory, lane), 0)


def _hop_cycles(x: Table, k: Table, operand: _Operand) -> Column:
    """Time passing a block on: to all its receivers by multicast, or to the next core of minimal_matmul's chain."""
    block_bytes = operand.core_tiles * operand.tile_bytes
    mcast = k.mcast_latency + k.mcast_receiver * operand.receivers + block_bytes / k.mcast_rate
    forward = k.forward_latency + block_bytes / k.forward_rate
    return choose(operand.receivers > 0, choose(x.is_minimal, forward, mcast), 0)


def write(x: Table, k: Table) -> Write:
    """Time one writer, which like a reader waits for its own requests, for the memory and for its lane."""
    needs_write = x.out_in != L1_SHARDS
    if not anywhere(needs_write):
        return Write(cycles=0, dram=0)
    route = choose(x.is_minimal | x.reads_alone, k.noc1_write, 1)
    tiles = x.block_h * x.block_w
    own = tiles * np.maximum(k.issue_tile, x.out_tile / k.write_rate) + x.write_barriers * k.write_latency
    lane = route * (tiles * x.out_tile) * x.out_lane / k.write_lane_rate

    memory = x.out_total * x.out_tile / k.l1_fabric_rate
    dram = 0
    to_dram = is_dram(x.out_in)
    if anywhere(to_dram):
        dram_bytes = route * x.out_total * (x.out_tile + k.dram_page) * (1 + k.dram_write_loss)
        dram = choose(to_dram, dram_bytes / x.dram_peak, 0)
        clash = _bank_clash(k, k.write_bank_clash, x.out_banks, x.out_own_banks, x.block_tiles)
        memory = choose(to_dram, dram * clash, memory)
    return Write(cycles=choose(needs_write, blend(k.load_overlap, own, memory, lane), 0), dram=dram)


def _bank_clash(k: Table, exponent: float, bank_share: Column, own_bank_share: Column, tiles: Column) -> Column:
    """Return the slowdown from hitting few banks. Short bursts are spared, because cores drift apart between them."""
    felt = tiles / (tiles + k.burst_tiles)
    return np.exp(-felt * (exponent * np.log(bank_share) + k.own_bank_clash * np.log(own_bank_share)))
