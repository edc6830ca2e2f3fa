"""What the trees see. Mostly ratios, so that what is learned on one shape or chip carries to another."""

from typing import Any

from mmtune.ops.table import Table

MONOTONE = {"math_over_traffic": 1}
"""Fidelity reaches the trees through this feature alone, so a higher fidelity is never predicted faster."""


def features(x: Table, e: Table) -> dict[str, Any]:
    traffic = e.load_a + e.load_b + e.write + e.unpack + e.pack + e.launch
    return {
        "family": x.family,
        "clock_ghz": x.clock_ghz,
        "math_over_traffic": e.math / traffic,
        **{
            f"{name}_share": getattr(e, name) / traffic
            for name in ("load_a", "load_b", "write", "unpack", "pack", "dram", "launch")
        },
        "core_share": x.cores / x.chip_cores,
        "useful": x.useful,
        "blocks": x.blocks,
        "across": x.across,
        "down": x.down,
        "steps": x.steps,
        "block_h": x.h,
        "block_w": x.w,
        "block_tiles": x.tiles,
        "in0_block_w": x.in0_block_w,
        "subblock_h": x.sh,
        "subblock_w": x.sw,
        "subblock_tiles": x.sh * x.sw,
        "a_step_bytes": x.a_tiles * x.a_tile,
        "b_step_bytes": x.b_tiles * x.b_tile,
        "a_banks": x.a_banks,
        "b_banks": x.b_banks,
        "out_banks": x.out_banks,
        "a_own_banks": x.a_own_banks,
        "b_own_banks": x.b_own_banks,
        "out_own_banks": x.out_own_banks,
        "a_lane": x.a_lane,
        "b_lane": x.b_lane,
        "out_lane": x.out_lane,
        "a_in": x.a_in,
        "b_in": x.b_in,
        "out_in": x.out_in,
        "b_tile": x.b_tile,
        "out_block_bytes": x.h * x.w * x.out_tile,
        "block_aspect": x.h / x.w,
        "padding_share": x.padded / (e.load_a + e.launch),
        "fp32_acc": x.fp32_acc,
        "transpose_b": x.transpose_b,
    }
