"""Measurement tables, one row for each source, problem and config. docs/formats.md gives the columns."""

import json
from dataclasses import dataclass, replace
from typing import Any

from mmtune import ops
from mmtune.errors import InputError, unknown
from mmtune.importers.sheet import Row, Sheet
from mmtune.ops import Chip, Config
from mmtune.ops.chip import BOARDS, WORMHOLE, arch_named, board_named

LANDMARKS = ("config_json", "full_tensor_bytes")
TIME_KINDS = ("device_kernel", "host_trace", "host")


@dataclass(frozen=True)
class Case:
    """A config on a problem on a chip."""

    op: str
    problem: Any
    chip: Chip
    config: Config


def chip_named(arch: str, board: str, grid: tuple[int | None, int | None]) -> Chip:
    """What a source says of its chip. The rest is taken from the board, or from the usual one for the arch."""
    try:
        known = board_named(board)
    except InputError:
        known = None
    arch = known.arch if known and not arch else arch_named(arch)
    chip = known if known and known.arch == arch else BOARDS["n150" if arch == WORMHOLE else "p150"]
    x, y = grid[0] or chip.grid_x, grid[1] or chip.grid_y
    if not (0 < x < 256 and 0 < y < 256):
        raise InputError(f"the grid is {x}x{y}; give the chip's worker grid, such as 8x8")
    return replace(chip, board=known.board if known else board.lower(), grid_x=x, grid_y=y)


def require_columns(sheet: Sheet) -> None:
    collectives = sheet.has("full_tensor_bytes")
    sheet.require("arch", *(("op", "n_devices") if collectives else ("M", "K", "N", "a_dtype", "family")))


def case_of(row: Row) -> Case:
    """Raises InputError if the row can't be understood."""
    return _collective(row) if "full_tensor_bytes" in row.columns else _matmul(row)


def _collective(row: Row) -> Case:
    """These sources ran the ops with no settings, so the links and the topology are what the fabric offered."""
    chip = chip_named(row.text("arch"), row.text("board"), (None, None))
    links = row.whole("num_links") or (1 if chip.arch == WORMHOLE else 2)
    sizes, ring = (row.whole("full_tensor_bytes"), row.whole("n_devices")), row.text("topology").lower() == "ring"
    problem = ops.get("collective").problem_type(
        *sizes, row.text("op").lower(), row.text("dtype") or "bf16", ring, links
    )
    return Case("collective", problem, chip, {"family": "default"})


def _matmul(row: Row) -> Case:
    try:
        fields = json.loads(row.text("config_json").lower() or "{}")
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict):
        raise InputError(f"config_json is {row.text('config_json')[:40]!r}; write a JSON object")
    family = row.text("family").lower()
    # minimal_matmul has its own default precision, which a source that passed none was given.
    assumed = (
        {"fidelity": "HiFi2", "fp32_dest_acc": True, "packer_l1_acc": True} if family.startswith("minimal") else {}
    )
    texts = ("a_dtype", "b_dtype", "out_dtype", "a_mem", "b_mem", "out_mem", "activation", "fidelity")
    stated = {
        **{name: row.whole(name) for name in ("batch_a", "batch_b")},
        **{name: row.text(name) or None for name in texts},
        **{name: row.flag(name) for name in ("transpose_a", "transpose_b", "fp32_dest_acc", "packer_l1_acc")},
        "bias": row.flag("has_bias"),
    }
    known = assumed | {name: value for name, value in stated.items() if value is not None}
    problem = ops.get("matmul").problem_type(*(row.whole(name) for name in "MKN"), **known).with_fixed_precision()
    chip = chip_named(row.text("arch"), row.text("board"), (row.whole("grid_x"), row.whole("grid_y")))
    return Case("matmul", problem, chip, cased(fields) | {"family": family})


def cased(fields: dict[str, Any]) -> dict[str, Any]:
    """Config fields in lower case, with ttnn's capitals put back."""
    names = {name.lower(): name for name in ("per_core_M", "per_core_N", *(f"{x}_block_size" for x in "MKN"))}
    return {names.get(name, name): value for name, value in fields.items()}


def timing_of(row: Row) -> dict[str, Any] | None:
    """The row's time and how it was taken, or None if it has no time."""
    time_ns, kind = row.number("time_ns"), row.text("time_kind").lower() or "host"
    if time_ns is None:
        return None
    if time_ns <= 0:
        raise InputError(f"time_ns is {row.text('time_ns')}; give a time above zero, or leave the cell empty")
    if kind not in TIME_KINDS:
        raise unknown("time_kind", kind, TIME_KINDS)
    return {
        "time_ns": time_ns,
        "time_kind": kind,
        "timing_method": row.text("timing_method"),
        "source": row.text("source_id") or "unknown",
        "detail": row.text("notes"),
    }
