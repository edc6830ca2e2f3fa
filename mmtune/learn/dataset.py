"""Stored rows as arrays. Everything is derived here from the raw problems and configs."""

import json
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from mmtune import ops, store
from mmtune.errors import InputError
from mmtune.files import digest
from mmtune.ops import Chip, Op, Table
from mmtune.ops.table import Array

_KEPT = ("problem_id", "problem", "config", "time_ns", "measured", "time_kind", "source", "detail", "fingerprint")


@dataclass(frozen=True)
class Dataset:
    """Timed rows, with those of one problem together."""

    op: Op[Any]
    rows: pl.DataFrame
    """The stored columns that learning needs, with `shape` (a hash), `family` and `clock` (see `of`)."""
    x: Table
    positions: Array

    def __len__(self) -> int:
        return len(self.rows)

    def column(self, name: str) -> Array:
        return self.rows[name].to_numpy()

    def take(self, mask: Array) -> "Dataset":
        return self if mask.all() else Dataset(self.op, self.rows.filter(mask), self.x.take(mask), self.positions[mask])

    def groups(self) -> Array:
        """Each row's problem, numbered from 0."""
        return self.rows["problem_id"].rle_id().to_numpy().astype(np.intp)

    def case(self, index: int) -> tuple[Any, Chip]:
        """A row's problem and chip."""
        row = self.rows.row(index, named=True)
        return self.op.problem_type(**json.loads(row["problem"])), store.chip_of_row(row)

    def by_arch(self) -> list[tuple[str, Array]]:
        return [(arch, (self.rows["arch"] == arch).to_numpy()) for arch in self.rows["arch"].unique().sort()]


def op_of(rows: pl.DataFrame) -> Op[Any]:
    """The op that the rows are of; matmul, if they are of several."""
    names = rows["op"].unique().sort().to_list()
    if len(names) > 1 and "matmul" not in names:
        raise InputError(f"the data holds {' and '.join(names)}; choose one with --op")
    return ops.get("matmul" if len(names) > 1 else names[0])


def shape_hash(op: Op[Any], problem: Any) -> int:
    return int(digest(*op.shape(problem)), 16)


def of(op: Op[Any], stored: pl.DataFrame) -> Dataset:
    rows = stored.filter((pl.col("op") == op.name) & (pl.col("status") == "ok") & (pl.col("time_ns") > 0))
    if rows.is_empty():
        raise InputError(f"the data has no timed {op.name} rows; run `mmtune sweep` or `mmtune import` first")
    rows = rows.sort("problem_id", maintain_order=True)
    sizes = rows["problem_id"].rle().struct.field("len").to_numpy().astype(np.intp)
    starts = np.cumsum(sizes) - sizes
    params = np.empty((len(rows), len(op.params)), dtype=np.int64)
    facts, shapes, positions, families = [], [], [], []
    configs = iter(rows["config"])
    for start, size, first in zip(starts, sizes, rows[starts].iter_rows(named=True), strict=True):
        chip = store.chip_of_row(first)
        try:
            problem = op.problem_type(**json.loads(first["problem"]))
            parsed = [json.loads(next(configs)) for _ in range(size)]
            params[start : start + size] = [op.encode(problem, chip, config) for config in parsed]
        except (ValueError, TypeError, AttributeError) as error:
            raise InputError(f"a row from {first['source']} can't be read ({error}); remove its file") from None
        families += [config.get("family", op.name) for config in parsed]
        facts.append(op.facts(problem, chip))
        shapes.append(shape_hash(op, problem))
        positions.append(op.position(problem))

    x = Table(**{name: np.repeat([each[name] for each in facts], sizes) for name in facts[0]})
    timed_on_host = pl.col("time_kind").is_in(["host", "host_trace"])
    rows = rows.select(
        *_KEPT,
        *store.CHIP_COLUMNS,
        shape=pl.Series(np.repeat(np.array(shapes, dtype=np.uint64), sizes)),
        family=pl.Series(families),
        # Host timings that share a source and a method share an overhead. Device timings have none.
        clock=pl.when(timed_on_host)
        .then(pl.concat_str("time_kind", "source", "timing_method", separator=" | "))
        .otherwise(pl.lit("")),
    )
    positions_array = np.repeat(np.array(positions, dtype=np.float32), sizes, axis=0)
    return Dataset(op, rows, op.work(x | Table.of_rows(op.params, params)), positions_array)
