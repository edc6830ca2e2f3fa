"""Measurements on disk: a folder of Parquet files, each written whole."""

import io
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import polars as pl

from mmtune.errors import InputError, first_line
from mmtune.files import write_atomically
from mmtune.ops import Chip

FORMAT = 1
FAILED = ("wrong", "hang", "crash")
"""The statuses that deny a config. One that is merely `inaccurate` may suit a caller with another budget."""
CHIP_COLUMNS = ("board", "arch", "grid_x", "grid_y", "dram_banks", "l1_bytes")
SCHEMA: dict[str, Any] = {
    "format": pl.Int16,
    "id": pl.String,
    "op": pl.String,
    "problem": pl.String,
    "config": pl.String,
    "status": pl.String,
    "detail": pl.String,
    "time_ns": pl.Float64,
    "spread": pl.Float64,
    "samples_ns": pl.List(pl.Float64),
    "measured": pl.Boolean,
    "time_kind": pl.String,
    "timing_method": pl.String,
    "source": pl.String,
    "problem_id": pl.String,
    "space_size": pl.Int64,
    "board": pl.String,
    "arch": pl.String,
    "grid_x": pl.Int32,
    "grid_y": pl.Int32,
    "dram_banks": pl.Int32,
    "l1_bytes": pl.Int64,
    "ttnn_version": pl.String,
    "fingerprint": pl.String,
}
"""docs/formats.md describes each column."""
_BLANK = {"format": FORMAT, "detail": "", "ttnn_version": "", "fingerprint": "", "samples_ns": [], "status": "ok"}


def frame(rows: Iterable[dict[str, Any]]) -> pl.DataFrame:
    return pl.DataFrame([_BLANK | row for row in rows], schema=SCHEMA)


def write(path: Path, rows: pl.DataFrame) -> None:
    buffer = io.BytesIO()
    rows.write_parquet(buffer)
    write_atomically(path, buffer.getvalue())


def read_file(path: Path) -> pl.DataFrame:
    try:
        rows = pl.read_parquet(path.read_bytes())  # as bytes, so that polars never takes the name for a glob or URL
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
        cure = "run `mmtune import` on it first" if ".csv" in path.suffixes else "remove it or copy it again"
        raise InputError(f"{path} is not readable Parquet ({first_line(error)}); {cure}") from None
    if "format" in rows.columns and rows["format"].dtype.is_integer() and (rows["format"] > FORMAT).any():
        raise InputError(f"{path} has a newer format than this mmtune reads ({FORMAT}); upgrade mmtune")
    if missing := [name for name in SCHEMA if name not in rows.columns]:
        raise InputError(f"{path} has no {missing[0]} column, so mmtune did not write it; move it out of the data")
    try:
        return rows.select(*SCHEMA) if rows.schema == SCHEMA else rows.select(*SCHEMA).cast(pl.Schema(SCHEMA))
    except pl.exceptions.PolarsError as error:
        raise InputError(f"{path} has a column of the wrong type ({first_line(error)}); write it again") from None


def read(paths: Sequence[Path], op: str | None = None) -> pl.DataFrame:
    """The rows in these files and folders, each once and in a fixed order. Raises InputError if there are none."""
    if absent := [path for path in paths if not path.exists()]:
        raise InputError(f"there is no {absent[0]}; name a folder that `mmtune sweep` or `mmtune import` wrote")
    files = [file for path in paths for file in (sorted(path.rglob("*.parquet")) if path.is_dir() else [path])]
    rows = pl.concat([frame([]), *map(read_file, files)])
    rows = rows.filter(pl.col("op") == op) if op else rows
    if rows.is_empty():
        where = ", ".join(map(str, paths))
        raise InputError(
            f"no {op + ' ' if op else ''}measurements in {where}; run `mmtune sweep` or `mmtune import` first"
        )
    if rows["id"].n_unique() < len(rows):  # of two sweeps' rows for one config, a failure counts, then the most samples
        worth = [
            ~pl.col("status").is_in(FAILED),
            pl.col("status") != "inaccurate",
            -pl.col("samples_ns").list.len().cast(pl.Int64),
        ]
        rows = rows.sort(*worth, "status", "time_ns", "source").unique("id", keep="first", maintain_order=True)
    return rows.sort("problem_id", "id")


def chip_of_row(row: dict[str, Any]) -> Chip:
    return Chip(*(row[name] for name in CHIP_COLUMNS))
