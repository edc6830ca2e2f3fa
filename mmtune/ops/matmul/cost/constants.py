"""The constants of the cost model, each with its unit and the prior that calibration starts from."""

from mmtune.ops.base import Constant
from mmtune.ops.chip import BLACKHOLE, WORMHOLE

CYCLES_PER_PHASE = 16
"""One pass of the matrix unit over a tile product. This is the hardware's peak, so it is not fitted."""


def _by_chip(wormhole: float, blackhole: float) -> dict[str, float]:
    return {WORMHOLE: wormhole, BLACKHOLE: blackhole}


CONSTANTS = {
    # Fixed costs.
    "launch": Constant(2000, "cycles"),
    "step_sync": Constant(100, "cycles a step", spread=1),
    "block_sync": Constant(300, "cycles an output block", spread=1),
    # Computing.
    "math_slack": Constant(2, "cycles a tile product, beyond the peak", spread=1),
    "unpack_rate": Constant(_by_chip(wormhole=64, blackhole=100), "bytes a cycle"),
    "unpack_tile": Constant(4, "cycles a tile", spread=1),
    "subblock_sync": Constant(30, "cycles a subblock", spread=1),
    "pack_rate": Constant(80, "bytes a cycle"),
    "pack_tile": Constant(10, "cycles a tile", spread=1),
    "reload_tile": Constant(40, "cycles a tile of partial sums"),
    "copy_tile": Constant(50, "cycles a tile of a bias, transpose or copy pass"),
    "activation_tile": Constant(400, "cycles a tile", spread=1),
    # One core's reads and writes.
    "dram_latency": Constant(517, "cycles"),
    "l1_latency": Constant(400, "cycles"),
    "issue_tile": Constant(30, "cycles a tile requested"),
    "read_rate": Constant(_by_chip(wormhole=28, blackhole=50), "bytes a cycle, one core"),
    "write_rate": Constant(_by_chip(wormhole=24, blackhole=45), "bytes a cycle, one core"),
    "write_latency": Constant(400, "cycles a barrier", spread=1),
    # Passing a block on to other cores.
    "mcast_latency": Constant(296, "cycles"),
    "mcast_receiver": Constant(8.7, "cycles a receiver", spread=1),
    "mcast_rate": Constant(_by_chip(wormhole=24, blackhole=45), "bytes a cycle"),
    "forward_latency": Constant(300, "cycles a hop"),
    "forward_rate": Constant(_by_chip(wormhole=28, blackhole=55), "bytes a cycle"),
    # What keeps DRAM and the NoCs below their peaks, and the zeroing of a ragged K.
    "dram_read_loss": Constant(
        _by_chip(wormhole=0.2, blackhole=0.08), "extra time over DRAM's peak, interleaved reads"
    ),
    "dram_write_loss": Constant(0.8, "extra time over DRAM's peak, interleaved writes"),
    "dram_sharded_loss": Constant(0.1, "extra time over DRAM's peak, reads of whole shards"),
    "pad_element": Constant(4, "cycles to zero one element past K", spread=1),
    "crowd_tiles": Constant(4, "tiles in a burst at which half of the crowding is felt", spread=1),
    "dram_page": Constant(100, "bytes that each request wastes", spread=0.5),
    "noc1_loss": Constant(0.05, "extra time for DRAM reads over NoC 1", spread=1),
    "noc0_crowding": Constant(0.02, "slowdown for each doubling of the readers on a NoC 0 lane", spread=1),
    "noc1_crowding": Constant(0.05, "slowdown for each doubling of the readers on a NoC 1 lane", spread=1),
    "read_lane_rate": Constant(_by_chip(wormhole=55, blackhole=110), "bytes a cycle to the readers that share a lane"),
    "write_lane_rate": Constant(
        _by_chip(wormhole=30, blackhole=60), "bytes a cycle from the writers that share a lane"
    ),
    "noc1_write": Constant(1, "factor on writes over NoC 1", spread=0.3),
    "burst_tiles": Constant(8, "tiles in a burst at which half of a bank clash is felt", spread=1),
    "own_bank_clash": Constant(0.01, "exponent on the share of banks that one core's burst touches", spread=1),
    "tall_write": Constant(0.01, "slowdown of a deferred write for each row of its block", spread=1),
    "l1_fabric_rate": Constant(
        _by_chip(wormhole=300, blackhole=600), "bytes a cycle, L1 interleaved over the whole NoC"
    ),
    "read_bank_clash": Constant(0.4, "exponent on the share of banks that a step reads"),
    "write_bank_clash": Constant(0.2, "exponent on the share of banks that a block writes", spread=1),
    # How well the stages overlap. A norm of 1 adds their times, and a large one takes the longest.
    "write_stall": Constant(0.4, "share of a deferred write that stalls minimal_matmul's chain"),
    "drift_overlap": Constant(0.3, "share of a write hidden as cores drift apart", spread=1),
    "core_overlap": Constant(3, "norm that blends unpack, math and pack", spread=0.3),
    "load_overlap": Constant(4, "norm that blends the loads of A and B", spread=0.3),
    "step_overlap": Constant(4, "norm that blends loading and computing", spread=0.3),
}
