"""The matmuls in a Tracy `ops_perf_results` report."""

import math
import re
import statistics
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from mmtune import ops
from mmtune.errors import InputError
from mmtune.importers.sheet import Row, Sheet
from mmtune.importers.tables import Case, cased, chip_named
from mmtune.ops import Chip, Config
from mmtune.ops.base import to_json
from mmtune.ops.chip import CLOCK_GHZ
from mmtune.ops.tensors import TILE, tiles

LANDMARKS = ("OP CODE",)
_DURATION = "DEVICE KERNEL DURATION [ns]"
_UNSET = "std::nullopt"
_CLOCK_TOLERANCE = 0.1
_MAX_START_SKEW_NS = 100_000
"""The cores of one op start within microseconds of each other. A far larger gap is an offset between their clocks."""
_OP_CODE = re.compile(r"(.*::)?(minimal)?matmul(op|deviceoperation)?", re.IGNORECASE)
_FAMILIES = {"reuse": "reuse", "reusemulticast": "2d", "reusemulticastdramsharded": "dram_sharded", "": "multicore"}
_GRIDS = {20: (5, 4), 56: (8, 7), 64: (8, 8), 72: (8, 9), 110: (11, 10), 120: (12, 10), 130: (13, 10), 140: (14, 10)}
_SIZES = (
    *("in0_block_w", "per_core_M", "per_core_N", "out_block_h", "out_block_w", "out_subblock_h", "out_subblock_w"),
    *("M_block_size", "K_block_size", "N_block_size", "subblock_h", "subblock_w", "num_workers_per_dram_bank"),
)


@dataclass
class Calls:
    """The calls of one config on one problem, on one device."""

    case: Case
    device: str
    samples_ns: list[float] = field(default_factory=list)


def matmuls(sheet: Sheet) -> tuple[list[Calls], Counter[str]]:
    """The report's matmuls, and how many rows were skipped for each reason."""
    sheet.require("ATTRIBUTES", _DURATION, "INPUT_0_DATATYPE", "INPUT_1_DATATYPE")
    found: dict[tuple[str, ...], Calls] = {}
    skipped: Counter[str] = Counter()
    unnamed_arch = "" if all(row.text("DEVICE ARCH") for row in sheet.rows) else _arch_by_clock(sheet)
    for row in sheet.rows:
        if not _OP_CODE.fullmatch(row.text("OP CODE")):
            skipped["not a matmul"] += 1
            continue
        try:
            time_ns = row.number(_DURATION)
        except InputError as error:
            raise InputError(f"{sheet.path}, line {row.line}: {error}") from None
        try:
            if not time_ns or time_ns < 0:
                raise InputError("no device time")
            _check_clocks(row, time_ns)
            case = _case(row, row.text("DEVICE ARCH") or unnamed_arch)
            device = str(row.whole("DEVICE ID") or 0)
        except InputError as error:
            skipped[error.cause] += 1
            continue
        key = (device, to_json(case.problem), to_json(case.config))
        found.setdefault(key, Calls(case, device)).samples_ns.append(time_ns)
    return list(found.values()), skipped


def on_slowest_device(calls: list[Calls]) -> list[Calls]:
    """The chips of a mesh run side by side, so each problem and config counts once."""
    slowest_last = sorted(calls, key=lambda each: sum(each.samples_ns))
    return list({(each.case.problem, to_json(each.case.config)): each for each in slowest_last}.values())


def _arch_by_clock(sheet: Sheet) -> str:
    """Tell the chip from durations that are given in both cycles and ns, as older reports don't name it.

    The result is empty if the clock is not that of a known chip.
    """
    clocks_ghz = []
    for row in sheet.rows:
        with suppress(InputError):  # One unreadable cell says nothing about the chip.
            start = row.number("DEVICE FW START CYCLE")
            end = row.number("DEVICE FW END CYCLE")
            duration_ns = row.number("DEVICE FW DURATION [ns]")
            if start is not None and end and duration_ns:
                clocks_ghz.append((end - start) / duration_ns)
    clock_ghz = statistics.median(clocks_ghz or [0])
    for arch, usual_ghz in CLOCK_GHZ.items():
        if abs(clock_ghz / usual_ghz - 1) < _CLOCK_TOLERANCE:
            return arch
    return ""


def _check_clocks(row: Row, time_ns: float) -> None:
    """Refuse a false duration. It spans one core's start and another's end, so it includes their clocks' offset."""
    skew_ns = row.number("DEVICE KERNEL FIRST TO LAST START [ns]")
    if skew_ns is None:
        # The offset also makes the op seem to start long before the last one ended.
        skew_ns = min(time_ns, -(row.number("OP TO OP LATENCY [ns]") or 0))
    if skew_ns > _MAX_START_SKEW_NS:
        raise InputError("timed by cores with unsynchronised clocks")


def _check_plain(attributes: dict[str, str]) -> None:
    """Refuse a call whose time is not that of a plain matmul."""
    if "compute_kernel_config" not in attributes:
        raise InputError("no attributes")
    if attributes.get("global_cb", _UNSET) != _UNSET:
        raise InputError("uses the prefetcher")
    if attributes.get("fuse_swiglu") in ("true", "1"):
        raise InputError("with a fused SwiGLU")
    if attributes.get("fused_ternary_scalar", _UNSET) != _UNSET:
        raise InputError("with a fused addcmul")
    if attributes.get("chunks", "1") != "1":
        raise InputError("with a chunked output")
    if re.search(r"throttle_level=(throttlelevel::)?(level_)?[1-9]", attributes["compute_kernel_config"]):
        raise InputError("throttled")


def _activation(attributes: dict[str, str], minimal: bool) -> str:
    """Return the activation that ran inside the matmul's kernel, or an empty string."""
    if minimal:
        text = attributes.get("fused_activation", "")
    elif attributes.get("program_config", _UNSET) != _UNSET:
        text = attributes["program_config"]
    elif attributes.get("user_core_coord", _UNSET) != _UNSET:
        text = attributes.get("user_fused_activation", "")
    else:
        return ""  # With no core grid, ttnn runs the user's activation as a separate op, which has its own row.
    name = re.search(r"op_type=(?:unaryoptype::)?(\w+)", text)
    if not name:
        return ""
    if name[1] == "gelu" and re.search(r"\bparams?=[{\[]\s*(1(\.0*)?|true)\s*[}\]]", text):
        return "gelu_approx"
    return name[1]


def _bias_dtype(row: Row) -> str:
    """Return the bias's dtype, or an empty string. Optional tensors are listed in order, with no gaps and no names."""
    dtype = row.text("INPUT_2_DATATYPE")
    if not dtype:
        return ""
    shape = _shape(row, "INPUT_2")
    batch, height, _ = shape
    is_padded = not row.text("INPUT_2_Y_PAD[LOGICAL]")
    is_one_row = batch == 1 and height <= (TILE if is_padded else 1)
    is_like_output = (
        shape == _shape(row, "OUTPUT_0")
        and dtype == row.text("OUTPUT_0_DATATYPE")
        and row.text("INPUT_2_MEMORY") == row.text("OUTPUT_0_MEMORY")
    )
    if is_one_row:
        return dtype  # An output tensor of one row can look the same, but a bias is far more common.
    if is_like_output and not row.text("INPUT_3_DATATYPE"):
        return ""
    raise InputError("with a third input that is neither a bias row nor the output")


def _case(row: Row, arch: str) -> Case:
    if not arch:
        raise InputError("with no DEVICE ARCH column and the clock of no known chip")
    attributes = dict(re.findall(r"'(\w+)': '([^']*)'", row.text("ATTRIBUTES").lower()))
    _check_plain(attributes)
    minimal = "minimal" in row.text("OP CODE").lower()
    compute = attributes["compute_kernel_config"]
    a_batch, *a = _shape(row, "INPUT_0")
    b_batch, *b = _shape(row, "INPUT_1")
    transpose_a, transpose_b = (attributes.get(f"transpose_{side}", "") in ("true", "1") for side in "ab")
    (M, K), N = a[:: -1 if transpose_a else 1], b[0 if transpose_b else 1]
    if tiles(K) != tiles(b[1 if transpose_b else 0]):
        raise InputError("with a slice or a concatenation as the first input")
    fidelity = re.search(r"math_fidelity=(?:mathfidelity::)?(\w+)", compute)
    problem = ops.get("matmul").problem_type(
        *(M, K, N, a_batch, b_batch),
        *(row.text(f"{tensor}_DATATYPE") for tensor in ("INPUT_0", "INPUT_1", "OUTPUT_0")),
        *(re.sub(r"(?i)^DEV_\d+_", "", row.text(f"{tensor}_MEMORY")) for tensor in ("INPUT_0", "INPUT_1", "OUTPUT_0")),
        transpose_a=transpose_a,
        transpose_b=transpose_b,
        bias=_bias_dtype(row),
        activation=_activation(attributes, minimal),
        fidelity=fidelity[1] if fidelity else row.text("MATH FIDELITY"),
        fp32_dest_acc=_flag(compute, "fp32_dest_acc_en"),
        packer_l1_acc=_flag(compute, "packer_l1_acc"),
        dst_full_sync=bool(_flag(compute, "dst_full_sync_en")),
        math_approx=bool(_flag(compute, "math_approx_mode")),
    )
    config = _config(attributes, minimal)
    return Case("matmul", problem.with_fixed_precision(), _chip(row, arch), config)


def _chip(row: Row, arch: str) -> Chip:
    return chip_named(arch, "", _GRIDS.get(row.whole("AVAILABLE WORKER CORE COUNT") or 0, (None, None)))


def _shape(row: Row, tensor: str) -> tuple[int, int, int]:
    """Batch, height and width. Newer reports write `padded[logical]`."""
    sizes = []
    for axis in "WZYX":
        text = row.text(f"{tensor}_{axis}_PAD[LOGICAL]") or row.text(f"{tensor}_{axis}")
        if not (match := re.fullmatch(r"(?:\d+\s*\[)?(\d+)(?:\]|\.0+)?", text)):
            raise InputError("no shapes")
        sizes.append(int(match[1]))
    return math.prod(sizes[:2]), sizes[2], sizes[3]


def _flag(text: str, name: str) -> bool | None:
    match = re.search(rf"\b{name}=(\w+)", text)
    return match[1] in ("1", "true") if match else None


def _grid(text: str) -> list[int] | None:
    match = re.match(r"\(x=(\d+)[;,] ?y=(\d+)\)|(\d+)-(\d+)", text)
    return [int(number) for number in match.groups() if number] if match else None


def _config(attributes: dict[str, str], minimal: bool) -> Config:
    text = attributes.get("config" if minimal else "program_config", _UNSET)
    if text == _UNSET:
        grid = _grid(attributes.get("user_core_coord", ""))
        return (
            {"family": "default_core_grid", "core_grid": grid} if grid else {"family": "minimal_" * minimal + "default"}
        )
    kind = re.match(r"matmulmulticore(\w*)programconfig", text)
    if minimal:
        family = "minimal"
    elif kind and kind[1] == "reusemulticast1d" and not _flag(text, "gather_in0"):
        family = "1d_in0" if _flag(text, "mcast_in0") else "1d_in1"
    elif kind and kind[1] in _FAMILIES:
        family = _FAMILIES[kind[1]]
    else:
        raise InputError("a program config outside the tuned space")
    numbers = cased(dict(re.findall(r"\b(\w+)=(\d+)\b", text)))
    fields: dict[str, Any] = {name: int(value) for name, value in numbers.items() if name in _SIZES}
    fields |= {name: _flag(text, name) for name in ("fuse_batch", "transpose_mcast", "mcast_in0")}
    fields["compute_with_storage_grid_size"] = _grid(text.partition("compute_with_storage_grid_size=")[2])
    return {"family": family} | {name: value for name, value in fields.items() if value is not None}
