"""The physical cost model, written from the loop nests of ttnn's matmul kernels.

Each core computes `blocks` output blocks, each in `steps` steps along K. In a step, one RISC brings a block of A and
another a block of B (read, then passed on to the cores that share it), while the unpacker, the matrix unit and the
packer work on the step before. docs/cost-model.md walks through it.
"""

from typing import Any

import numpy as np

from mmtune.ops.base import Constant
from mmtune.ops.chip import BLACKHOLE, CLOCK_GHZ, DRAM_PEAK_GBPS, WORMHOLE, Chip
from mmtune.ops.matmul.candidate import DRAM_SHARDED, IN0, IN1, MINIMAL, MULTICORE, REUSE, TWO_D
from mmtune.ops.matmul.problem import Problem
from mmtune.ops.table import Table
from mmtune.ops.tensors import TILE, Memory

CYCLES_PER_PHASE = 16
IN_DRAM, IN_L1, L1_SHARDS, DRAM_SHARDS = range(4)


def _by_chip(wormhole: float, blackhole: float) -> dict[str, float]:
    return {WORMHOLE: wormhole, BLACKHOLE: blackhole}


CONSTANTS = {
    "launch": Constant(2000, "cycles"),
    "step_sync": Constant(100, "cycles a step", 1),
    "block_sync": Constant(300, "cycles an output block", 1),
    "math_slack": Constant(2, "cycles a tile product, beyond the peak", 1),
    "unpack_rate": Constant(_by_chip(64, 100), "bytes a cycle"),
    "unpack_tile": Constant(4, "cycles a tile", 1),
    "subblock_sync": Constant(30, "cycles a subblock", 1),
    "pack_rate": Constant(80, "bytes a cycle"),
    "pack_tile": Constant(10, "cycles a tile", 1),
    "reload_tile": Constant(40, "cycles a tile of partial sums"),
    "copy_tile": Constant(50, "cycles a tile of a bias, transpose or copy pass"),
    "activation_tile": Constant(400, "cycles a tile", 1),
    "dram_latency": Constant(517, "cycles"),
    "l1_latency": Constant(400, "cycles"),
    "issue_tile": Constant(30, "cycles a tile requested"),
    "read_rate": Constant(_by_chip(28, 50), "bytes a cycle, one core"),
    "write_rate": Constant(_by_chip(24, 45), "bytes a cycle, one core"),
    "write_latency": Constant(400, "cycles a barrier", 1),
    "mcast_latency": Constant(296, "cycles"),
    "mcast_receiver": Constant(8.7, "cycles a receiver", 1),
    "mcast_rate": Constant(_by_chip(24, 45), "bytes a cycle"),
    "forward_latency": Constant(300, "cycles a hop"),
    "forward_rate": Constant(_by_chip(28, 55), "bytes a cycle"),
    "dram_read_loss": Constant(_by_chip(0.2, 0.08), "extra time over DRAM's peak, interleaved reads"),
    "dram_write_loss": Constant(0.8, "extra time over DRAM's peak, interleaved writes"),
    "dram_sharded_loss": Constant(0.1, "extra time over DRAM's peak, reads of whole shards"),
    "pad_element": Constant(4, "cycles to zero one element past K", 1),
    "crowd_tiles": Constant(4, "tiles in a burst at which half of the crowding is felt", 1),
    "dram_page": Constant(100, "bytes that each request wastes", 0.5),
    "noc1_loss": Constant(0.05, "extra time for DRAM reads over NoC 1", 1),
    "noc0_crowding": Constant(0.02, "slowdown for each doubling of the readers on a NoC 0 lane", 1),
    "noc1_crowding": Constant(0.05, "slowdown for each doubling of the readers on a NoC 1 lane", 1),
    "read_lane_rate": Constant(_by_chip(55, 110), "bytes a cycle to the readers that share a lane"),
    "write_lane_rate": Constant(_by_chip(30, 60), "bytes a cycle from the writers that share a lane"),
    "noc1_write": Constant(1, "factor on writes over NoC 1", 0.3),
    "burst_tiles": Constant(8, "tiles in a burst at which half of a bank clash is felt", 1),
    "own_bank_clash": Constant(0.01, "exponent on the share of banks that one core's burst touches", 1),
    "tall_write": Constant(0.01, "slowdown of a deferred write for each row of its block", 1),
    "l1_fabric_rate": Constant(_by_chip(300, 600), "bytes a cycle, L1 interleaved over the whole NoC"),
    "read_bank_clash": Constant(0.4, "exponent on the share of banks that a step reads"),
    "write_bank_clash": Constant(0.2, "exponent on the share of banks that a block writes", 1),
    "write_stall": Constant(0.4, "share of a deferred write that stalls minimal_matmul's chain"),
    "drift_overlap": Constant(0.3, "share of a write hidden as cores drift apart", 1),
    "core_overlap": Constant(3, "norm that blends unpack, math and pack", 0.3),
    "load_overlap": Constant(4, "norm that blends the loads of A and B", 0.3),
    "step_overlap": Constant(4, "norm that blends loading and computing", 0.3),
}


def facts(p: Problem, chip: Chip) -> dict[str, float]:
    a_tile, b_tile, out_tile, _ = p.tile_bytes
    clock = CLOCK_GHZ[chip.arch]
    return {
        "Mt": p.Mt,
        "Kt": p.Kt,
        "Nt": p.Nt,
        "k_padding": -p.K % TILE * TILE,
        "batch_a": p.batch_a,
        "batch_b": p.batch_b,
        "a_tile": a_tile,
        "b_tile": b_tile,
        "out_tile": out_tile,
        "a_place": _place(p.a),
        "b_place": _place(p.b),
        "out_place": _place(p.out),
        "transpose_a": p.transpose_a,
        "transpose_b": p.transpose_b,
        "bias": bool(p.bias),
        "activation": bool(p.activation),
        "sfpu": p.activation not in ("", "relu"),  # the packer applies ReLU for free
        "phases": p.phases,
        "fp32_acc": bool(p.fp32_dest_acc),
        "l1_acc": bool(p.packer_l1_acc),
        "banks": chip.dram_banks,
        "chip_cores": chip.cores,
        "clock_ghz": clock,
        "dram_peak": DRAM_PEAK_GBPS[chip.arch] / clock * chip.dram_banks / (12 if chip.arch == WORMHOLE else 8),
    }


def _place(memory: Memory) -> int:
    return ((IN_DRAM, DRAM_SHARDS), (IN_L1, L1_SHARDS))[memory.buffer == "L1"][memory.sharded]


def work(x: Table) -> Table:
    """Count what each candidate does. Nothing here depends on a fitted constant."""
    where, family = np.where, x.family
    x = x | Table(phases=where(x.new_phases, x.new_phases, x.phases), fp32_acc=np.maximum(x.fp32_acc, x.adds_fp32_acc))
    two_d, in0, in1, minimal = family == TWO_D, family == IN0, family == IN1, family == MINIMAL
    dram, multicore = family == DRAM_SHARDED, family == MULTICORE
    alone = (family == REUSE) | multicore  # each core fetches both of its operands
    batch = np.maximum(x.batch_a, x.batch_b)
    rows = where((x.fuse_batch > 0) | alone, batch * x.Mt, x.Mt)
    m = where(alone, np.minimum(x.per_core_M, x.Mt), x.per_core_M)
    n = where(dram, np.ceil(x.Nt / (x.banks * np.maximum(x.workers, 1))), x.per_core_N)
    m_cores, n_cores = np.ceil(rows / m), np.ceil(x.Nt / n)
    cores = where(alone, np.minimum(np.ceil(rows / x.per_core_M) * n_cores, x.grid_x * x.grid_y), m_cores * n_cores)
    rounds = where(alone, np.ceil(m_cores * n_cores / cores), batch * x.Mt / rows)
    down, across = np.ceil(m / x.out_block_h), np.ceil(n / x.out_block_w)
    blocks, k = rounds * down * across, x.in0_block_w * 1.0
    steps = np.ceil(x.Kt / k)
    h, w = m / down, n / across  # the mean block: minimal_matmul's last one may be partial
    sh, sw = np.minimum(x.out_subblock_h, h), np.minimum(x.out_subblock_w, w)
    subblocks = np.ceil(h / sh) * np.ceil(w / sw)
    tiles = subblocks * sh * sw

    a_place = where(dram, L1_SHARDS, where(x.move_a, IN_DRAM, x.a_place))
    b_place = where(x.move_b, IN_DRAM, x.b_place)
    out_place = where(dram, IN_L1, where(x.move_out, IN_DRAM, x.out_place))
    # minimal_matmul reaches shards page by page, as it does interleaved tensors.
    a_place, out_place = (where(minimal & (place == L1_SHARDS), IN_L1, place) for place in (a_place, out_place))
    b_place = where(
        minimal, where(b_place == L1_SHARDS, IN_L1, where(b_place == DRAM_SHARDS, IN_DRAM, b_place)), b_place
    )
    # A is fetched less often if it stays across B's batch, or across minimal_matmul's turn at the end of K.
    a_kept = where(minimal, 1 - (across - 1) / (across * steps), where(x.move_a, 1, x.batch_a / batch))
    a_tiles, b_tiles = h * k * a_kept, w * k
    all_steps = blocks * steps
    a_total = batch * x.Mt * x.Kt * across * a_kept * where(multicore, n_cores, 1) / all_steps
    b_total = x.Kt * x.Nt * where(alone, m_cores, rounds * down) / all_steps

    tall = minimal & (rows > x.Nt)  # minimal_matmul turns its grid for a tall output
    turned = x.transpose_mcast > 0
    # NoC 1, which brings A, ends its routes along a row, and NoC 0, which brings B, along a column. Readers on one
    # such lane share its links. The 2D senders and minimal_matmul's each have a lane, unless the multicast is turned.
    # Reuse swaps the two NoCs, and fills its grid by columns.
    row_cores = where(two_d, where(turned, m_cores, n_cores), np.minimum(x.grid_x, cores))
    column_cores = where(alone, np.minimum(x.grid_y, cores), np.ceil(cores / row_cores))
    a_lane = where(alone, column_cores, where(in1 | turned, row_cores, 1))
    b_lane = where(alone, np.ceil(cores / column_cores), where(in0 | turned, column_cores, 1))
    grid_m, grid_n = where(tall, x.grid_x, x.grid_y), where(tall, x.grid_y, x.grid_x)
    partial_tile = where(x.fp32_acc, 4096, where(minimal | (x.l1_acc > 0), 2048, x.out_tile))
    fused = (x.is_default == 0) | ((x.a_place + x.b_place + x.out_place == 0) & (x.batch_b == 1))
    a_turned, b_turned = x.transpose_a * ~minimal, x.transpose_b * ~minimal
    a_runs = where(a_turned, h, k), where(a_turned, k, h), where(a_turned, x.Mt, x.Kt)
    b_runs = where(b_turned, k, w), where(b_turned, w, k), where(b_turned, x.Kt, x.Nt)
    out_tiles = batch * x.Mt * x.Nt
    passes_after = x.move_out + x.bias * ~fused + x.activation * (x.is_default > 0)
    return x | Table(
        minimal=minimal,
        dram=dram,
        alone=alone,
        independent=alone | in1,
        tall=tall,
        cores=cores,
        blocks=blocks,
        across=across,
        down=down,
        steps=steps,
        h=h,
        w=w,
        sh=sh,
        sw=sw,
        subblocks=subblocks,
        tiles=tiles,
        products=tiles * k,
        unpacked_tiles=subblocks * k * (sh + sw),
        unpacked_bytes=subblocks * k * (sh * x.a_tile + sw * x.b_tile),
        partial_tile=partial_tile,
        spills=where(multicore, 0, steps - 1) / steps,
        # With L1 accumulation the partial sums come back once; without it, at every step.
        reloads=where(minimal | multicore, 0, where(x.l1_acc, (steps > 1) * (x.bias == 0), steps - 1)) / steps,
        copied_tiles=where(minimal, x.out_block_h * x.out_block_w, x.bias * fused * tiles),
        transposed_tiles=x.transpose_a * ~minimal * h * k,
        padded=x.k_padding * ~minimal * h,
        sfpu_tiles=x.sfpu * tiles,
        a_in=a_place,
        b_in=b_place,
        out_in=out_place,
        a_tiles=a_tiles,
        b_tiles=b_tiles,
        a_total=a_total,
        b_total=b_total,
        a_receivers=where(minimal, grid_n - 1, where(two_d | in0, n_cores - 1, where(dram, x.chip_cores, 0))),
        b_receivers=where(minimal, grid_m - 1, where(two_d | in1, m_cores - 1, 0)),
        a_lane=a_lane,
        b_lane=b_lane,
        a_on_noc1=~(tall | alone),
        b_on_noc1=tall | alone,
        out_lane=where(minimal, where(tall, n_cores, m_cores), where(dram, 1, where(alone, column_cores, row_cores))),
        a_banks=_banks(x, *a_runs, where(m_cores > 1, where(a_turned, m, m * x.Kt), 0)),
        b_banks=_banks(x, *b_runs, where(n_cores > 1, where(b_turned, n * x.Kt, n), where(alone, x.Kt * x.Nt, 0))),
        out_banks=_banks(x, w, h, x.Nt, where(n_cores > 1, n, m * x.Nt)),
        a_own_banks=_banks(x, *a_runs, 0),
        b_own_banks=_banks(x, *b_runs, 0),
        out_own_banks=_banks(x, w, h, x.Nt, 0),
        out_total=out_tiles / blocks,
        barriers=where(minimal | dram, 1, subblocks),
        moves=x.move_a + x.move_b + x.bias * (b_place == DRAM_SHARDS) + passes_after,
        moved_bytes=x.move_a * batch * x.Mt * x.Kt * x.a_tile
        + x.move_b * x.batch_b * x.Kt * x.Nt * x.b_tile
        + passes_after * out_tiles * x.out_tile,
        # DRAM-sharded's moves, and its own writes, pass through the few cores that hold the shards.
        funnelled_bytes=dram
        * (
            x.move_a * x.Kt * x.a_tile / np.maximum(x.in0_shard_cores, 1) + (1 + x.move_out) * x.per_core_N * x.out_tile
        ),
        useful=out_tiles * x.Kt / (x.chip_cores * blocks * steps * tiles * k),
        floor=_roofline(x, out_tiles),
    )


def _banks(x: Table, run: Any, runs: Any, stride: Any, core_stride: Any) -> Any:
    """The share of DRAM banks under runs of tiles that are `stride` apart on a core, and `core_stride` between cores.

    Tiles go round the banks in order, so strides that share a factor with their number keep hitting the same ones.
    """
    banks = np.asarray(x.banks, dtype=np.int32)
    period = np.gcd(np.asarray(stride * (runs > 1), dtype=np.int32), banks)
    share = run / np.gcd(np.asarray(core_stride, dtype=np.int64), period)
    return np.minimum(np.minimum(share, 1), np.where(core_stride, 1, run * runs / banks))


def _roofline(x: Table, out_tiles: Any) -> Any:
    """Cycles that no config can beat: every core at its peak, or DRAM at its peak with each tile moved once."""
    sizes = (x.batch_a * x.Mt * x.Kt * x.a_tile, x.batch_b * x.Kt * x.Nt * x.b_tile, out_tiles * x.out_tile)
    places = (x.a_place, x.b_place, x.out_place)
    dram_bytes = sum(size * ((at == IN_DRAM) | (at == DRAM_SHARDS)) for size, at in zip(sizes, places, strict=True))
    return np.maximum(out_tiles * x.Kt * x.phases * CYCLES_PER_PHASE / x.chip_cores, dram_bytes / x.dram_peak)


def _blend(norm: float, *terms: Any) -> Any:
    """Between the sum and the maximum: stages that overlap, but not perfectly."""
    return sum(term**norm for term in terms) ** (1 / norm)


def _clash(k: Table, exponent: float, banks: Any, own_banks: Any, tiles: Any) -> Any:
    """The slowdown from hitting few banks. Short bursts are spared, because cores drift apart between them."""
    felt = tiles / (tiles + k.burst_tiles)
    return np.exp(-felt * (exponent * np.log(banks) + k.own_bank_clash * np.log(own_banks)))


def _load(x: Table, k: Table, side: str) -> tuple[Any, Any, Any]:
    """For one operand in one step: the cycles until every core has it, DRAM's part in them, and one hop's."""
    names = ("in", "tile", "tiles", "total", "receivers", "lane", "on_noc1", "banks", "own_banks")
    place, tile, tiles, total, receivers, lane, on_noc1, banks, own_banks = (getattr(x, f"{side}_{n}") for n in names)
    interleaved, shards = place == IN_DRAM, place == DRAM_SHARDS
    crowd = np.log2(lane) * tiles / (tiles + k.crowd_tiles)
    route = np.where(on_noc1, 1 + k.noc1_loss + k.noc1_crowding * crowd, 1 + k.noc0_crowding * crowd)
    page = interleaved * route * (tile + k.dram_page) * (1 + k.dram_read_loss) + shards * tile * (
        1 + k.dram_sharded_loss
    )
    in_dram = total * page / x.dram_peak
    shared = in_dram * np.where(interleaved, _clash(k, k.read_bank_clash, banks, own_banks, tiles), 1)
    shared = np.where(place == IN_L1, total * tile / k.l1_fabric_rate, shared)
    in_lane = tiles * tile * lane / k.read_lane_rate
    own = tiles * np.maximum(k.issue_tile * ~shards, tile / k.read_rate)
    latency = np.where(place == IN_L1, k.l1_latency, k.dram_latency * ~x.dram)  # DRAM-sharded keeps two reads in flight
    read = (place != L1_SHARDS) * (latency + _blend(k.load_overlap, own, shared, in_lane))
    mcast = k.mcast_latency + k.mcast_receiver * receivers + tiles * tile / k.mcast_rate
    send = (receivers > 0) * np.where(x.minimal, k.forward_latency + tiles * tile / k.forward_rate, mcast)
    return read + send, in_dram, send


def estimate(x: Table, k: Table) -> Table:
    """Time and its terms. Terms are cycles over the whole op."""
    where = np.where
    math = x.products * (CYCLES_PER_PHASE * x.phases + k.math_slack)
    unpack = x.unpacked_tiles * k.unpack_tile + x.unpacked_bytes / k.unpack_rate
    pack = x.tiles * (
        k.pack_tile * (x.spills + 1 / x.steps) + (x.spills * x.partial_tile + x.out_tile / x.steps) / k.pack_rate
    )
    compute = _blend(k.core_overlap, math, unpack, pack) + x.subblocks * k.subblock_sync + k.step_sync
    compute = compute + x.reloads * x.tiles * k.reload_tile + x.transposed_tiles * k.copy_tile
    finish = x.copied_tiles * k.copy_tile + x.sfpu_tiles * k.activation_tile + k.block_sync

    load_a, dram_a, hop_a = _load(x, k, "a")
    load_b, dram_b, hop_b = _load(x, k, "b")
    load = np.maximum(_blend(k.load_overlap, load_a, load_b), dram_a + dram_b)
    step = _blend(k.step_overlap, load, compute)

    to_dram = (x.out_in == IN_DRAM) | (x.out_in == DRAM_SHARDS)
    route, block_bytes = where(x.minimal | x.alone, k.noc1_write, 1), x.h * x.w * x.out_tile
    dram_out = to_dram * route * x.out_total * (x.out_tile + k.dram_page) * (1 + k.dram_write_loss) / x.dram_peak
    clash = _clash(k, k.write_bank_clash, x.out_banks, x.out_own_banks, x.tiles)
    shared = where(to_dram, dram_out * clash, x.out_total * x.out_tile / k.l1_fabric_rate)
    own = x.h * x.w * np.maximum(k.issue_tile, x.out_tile / k.write_rate) + x.barriers * k.write_latency
    in_lane = route * block_bytes * x.out_lane / k.write_lane_rate
    write = (x.out_in != L1_SHARDS) * _blend(k.load_overlap, own, shared, in_lane)
    dram_block = x.steps * (dram_a + dram_b) + dram_out

    # ttnn.matmul: the RISC that brings B also writes the output, so B waits for the write while A runs two steps ahead.
    last_step = _blend(k.step_overlap, compute + finish, write) + x.padded * k.pad_element
    first = load + (x.steps - 1) * step + last_step
    ahead = np.minimum(x.steps - 1, 1)
    in_turn = load_b + ahead * _blend(k.step_overlap, load_b, compute) + (x.steps - 1 - ahead) * step + last_step
    in_turn = in_turn - x.independent * (last_step - compute - finish) * k.drift_overlap / (1 + k.drift_overlap)
    # minimal_matmul: blocks pass from core to core, and a block is written while the next is computed.
    chain = np.maximum(hop_a * x.a_receivers, hop_b * x.b_receivers)
    writer = x.steps * where(x.tall, load_b, load_a) + write
    deferred = _blend(k.step_overlap, x.steps * step + finish + (k.write_stall + k.tall_write * x.h) * write, writer)
    first = where(
        x.minimal, chain + load + (x.steps - 1) * step + compute + _blend(k.step_overlap, finish, write), first
    )
    later = _blend(2 * k.step_overlap, where(x.minimal, deferred, in_turn), x.steps * load_a, dram_block)

    moves = x.moves * k.launch + x.moved_bytes / x.dram_peak * (2 + k.dram_read_loss + k.dram_write_loss)
    moves = moves + x.funnelled_bytes / k.read_rate
    cycles = np.maximum(k.launch + first + (x.blocks - 1) * later, x.floor) + moves
    steps = x.blocks * x.steps
    return Table(
        time_ns=cycles / x.clock_ghz,
        floor_ns=x.floor / x.clock_ghz,
        math=steps * math,
        unpack=steps * unpack,
        pack=steps * pack,
        load_a=steps * load_a,
        load_b=steps * load_b,
        dram=x.blocks * dram_block,
        write=x.blocks * write,
        moves=moves,
        launch=k.launch + 0 * moves,
    )
