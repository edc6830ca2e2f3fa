"""Between a candidate's row of integers and its config in ttnn's words."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from mmtune.errors import InputError, unknown
from mmtune.ops.base import Config
from mmtune.ops.chip import Chip
from mmtune.ops.matmul.candidate import (
    DRAM_SHARDED,
    FAMILIES,
    IN0,
    IN1,
    MINIMAL,
    MULTICORE,
    REUSE,
    TWO_D,
    Candidate,
    dram_reader_width,
    minimal_split,
    padded_reader_block,
)
from mmtune.ops.matmul.default import matmul_default, minimal_default
from mmtune.ops.matmul.problem import FIDELITIES, Problem
from mmtune.ops.table import ceil_div, divisors
from mmtune.ops.tensors import DRAM, MAX_SIZE

GRID = "compute_with_storage_grid_size"
COMPUTE = "compute"
"""The key of a config's changes to the compute config."""
MOVES = ("move_a", "move_b", "move_out")
DEFAULTS = ("default", "default_core_grid", "minimal_default")
_SPLIT = ("in0_block_w", "per_core_M", "per_core_N")
_SUBBLOCK = ("out_subblock_h", "out_subblock_w")
_MINIMAL_WORDS = {
    "M_block_size": "out_block_h",
    "K_block_size": "in0_block_w",
    "N_block_size": "out_block_w",
    "subblock_h": "out_subblock_h",
    "subblock_w": "out_subblock_w",
}


def decode(row: Mapping[str, int]) -> Config:
    family, moves = row["family"], {name: True for name in MOVES if row[name]}
    if row["is_default"]:
        return {"family": "default", **moves}
    compute: Config = {}
    if row["adds_fp32_acc"]:
        compute["fp32_dest_acc_en"] = True
    if row["new_phases"]:
        compute["math_fidelity"] = FIDELITIES[row["new_phases"] - 1]
    fields: Config = {GRID: [row["grid_x"], row["grid_y"]]}
    if family == MINIMAL:
        fields |= {word: row[column] for word, column in _MINIMAL_WORDS.items()}
    elif family == DRAM_SHARDED:
        fields = {name: row[name] for name in (*_SPLIT, "in0_shard_cores")}
        fields["num_workers_per_dram_bank"] = row["workers"]
    else:
        fields |= {name: row[name] for name in (*_SPLIT, *_SUBBLOCK)}
    if family <= IN1:
        fields |= {name: row[name] for name in ("out_block_h", "out_block_w")}
        fields |= {"transpose_mcast": bool(row["transpose_mcast"])} if family == TWO_D else {"mcast_in0": family == IN0}
        fields["fuse_batch"] = bool(row["fuse_batch"])
    if compute:
        fields[COMPUTE] = compute
    return {"family": FAMILIES[family], **fields, **moves}


def encode(p: Problem, chip: Chip, config: Config) -> Candidate:
    """Configs that run the same program get the same row. Fields that a source left out get ttnn's defaults."""
    name, moves = config.get("family"), {move: int(bool(config.get(move))) for move in MOVES}
    if name in DEFAULTS:
        found = _default(as_moved(p, **moves), chip, config)._replace(is_default=1)
    elif name not in FAMILIES:
        raise unknown("family", name, (*FAMILIES[:MULTICORE], *DEFAULTS))
    else:
        run = as_computed(p, config)
        found = _explicit(run, chip, FAMILIES.index(name), config)._replace(
            adds_fp32_acc=int(run.fp32_dest_acc != p.fp32_dest_acc),
            new_phases=0 if run.phases == p.phases else run.phases,
        )
    return _tightened(p, found._replace(**moves))


def as_computed(p: Problem, config: Config) -> Problem:
    """Return the problem with the changes that the config makes to the compute config."""
    compute = config.get(COMPUTE)
    if not compute:
        return p
    if not isinstance(compute, dict):
        raise InputError(f"{COMPUTE} is {compute!r}, not an object with math_fidelity or fp32_dest_acc_en")
    fidelity = str(compute.get("math_fidelity", p.fidelity))
    fp32_dest_acc = bool(p.fp32_dest_acc or compute.get("fp32_dest_acc_en"))
    return replace(p, fidelity=fidelity, fp32_dest_acc=fp32_dest_acc)


def as_moved(p: Problem, move_a: int, move_b: int, move_out: int) -> Problem:
    """The problem that ttnn is given once the moved tensors are interleaved in DRAM."""
    changes: dict[str, Any] = {"a_mem": DRAM, "batch_a": p.batch} if move_a and p.batch_a < p.batch_b else {}
    changes |= {name: DRAM for name, on in (("a_mem", move_a), ("b_mem", move_b), ("out_mem", move_out)) if on}
    return replace(p, **changes) if changes else p


def _tightened(p: Problem, c: Candidate) -> Candidate:
    """With the grid cut down to the cores that get work, and `fuse_batch` set where there is no batch."""
    if c.family > IN1:
        return c
    rows = ceil_div(p.rows if c.fuse_batch else p.Mt, c.per_core_M)
    columns = ceil_div(p.Nt, c.per_core_N)
    if c.family == TWO_D:
        x, y = (rows, columns) if c.transpose_mcast else (columns, rows)
    else:
        cores = max(rows * columns, senders(p) * (c.family == IN0) * (not c.move_a))
        x, y = min(c.grid_x, cores), ceil_div(cores, c.grid_x)
    return c._replace(grid_x=min(x, c.grid_x), grid_y=min(y, c.grid_y), fuse_batch=c.fuse_batch or p.batch == 1)


def with_shards_of(p: Problem, chip: Chip, config: Config) -> Problem:
    """With A's shard shape, which profiles don't record, taken from the config that ran on it."""
    c, a = encode(p, chip, config), p.a.spread(*p.a_tiles, chip)
    if p.a.layout == "HEIGHT_SHARDED" and c.family in (IN1, REUSE) and not p.a.cores:
        cores = ceil_div(p.rows, c.per_core_M)
        a = replace(a, shard_h=c.per_core_M, cores=cores, row=min(cores, c.grid_x))
    elif p.a.layout == "WIDTH_SHARDED" and c.family == DRAM_SHARDED and not p.a.cores:
        a = replace(
            a,
            shard_w=ceil_div(p.Kt, c.in0_shard_cores),
            cores=c.in0_shard_cores,
            row=min(c.in0_shard_cores, chip.grid_x),
        )
    return replace(p, a_mem=str(a), b_mem=str(p.b.spread(*p.b_tiles, chip)))


def senders(p: Problem) -> int:
    """The cores of a width-sharded A, which mcast_in0's grid must cover even if they get no work."""
    return p.a.cores if p.a.is_a("L1_WIDTH_SHARDED") else 0


def _default(p: Problem, chip: Chip, config: Config) -> Candidate:
    if config["family"] == "minimal_default":
        return minimal_default(p, chip)
    if config.get("resolved_family") in FAMILIES:  # the source recorded what its release chose
        return _explicit(p, chip, FAMILIES.index(config["resolved_family"]), {"fuse_batch": False, **config})
    confined = config["family"] == "default_core_grid"
    return matmul_default(p, chip, _grid(config, "core_grid", chip) if confined else None)


def _explicit(p: Problem, chip: Chip, family: int, config: Config) -> Candidate:
    grid = _grid(config, GRID, chip)
    if family == MULTICORE:
        return Candidate(MULTICORE, *grid, 1, 1, 1, 1)
    if family == MINIMAL:
        h, k, w, sh, sw = (_size(config, word) for word in _MINIMAL_WORDS)
        return Candidate(MINIMAL, *grid, *minimal_split(p, *grid), h, w, k, sh, sw, fuse_batch=1)
    k = _size(config, "in0_block_w")
    if family == DRAM_SHARDED:
        workers = _size(config, "num_workers_per_dram_bank", 1)
        cores = _size(config, "in0_shard_cores", p.a.cores or max(d for d in divisors(p.Kt) if d <= 32))
        m, n = _size(config, "per_core_M", p.Mt), _size(config, "per_core_N", ceil_div(p.Nt, cores))
        w, sw = padded_reader_block(dram_reader_width(p, chip, workers), p.dest_tiles)
        return Candidate(DRAM_SHARDED, *grid, m, n, m, w, k, 1, sw, 0, 1, workers, cores)
    m, n, sh, sw = (_size(config, word) for word in (*_SPLIT[1:], *_SUBBLOCK))
    if family == REUSE:
        return Candidate(REUSE, *grid, m, n, m, n, k, sh, sw)
    h, w = _size(config, "out_block_h", m), _size(config, "out_block_w", n)
    transposed = family == TWO_D and bool(config.get("transpose_mcast"))
    return Candidate(family, *grid, m, n, h, w, k, sh, sw, transposed, bool(config.get("fuse_batch", p.batch_b == 1)))


def _size(config: Config, word: str, default: int | None = None) -> int:
    value = default if config.get(word) is None else config[word]
    if type(value) is not int or not 1 <= value <= MAX_SIZE:
        raise InputError(f"the config lacks {word}" if value is None else f"{word} is {value!r}, not a count of tiles")
    return value


def _grid(config: Config, word: str, chip: Chip) -> tuple[int, int]:
    value = config.get(word) or (chip.grid_x, chip.grid_y)
    if not isinstance(value, list | tuple) or len(value) != 2 or not all(type(n) is int and 0 < n < 256 for n in value):
        raise InputError(f"{word} is {value!r}, not [columns, rows]")
    return value[0], value[1]
