"""Columns of numbers: candidates, and everything computed from them."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from types import SimpleNamespace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]


class Table(SimpleNamespace):
    """Named columns of one length. A scalar stands for a column that is the same in every row."""

    def __len__(self) -> int:
        return next((len(column) for column in vars(self).values() if np.ndim(column)), 0)

    def __or__(self, other: "Table") -> "Table":
        return Table(**(vars(self) | vars(other)))

    def take(self, rows: Array | slice) -> "Table":
        return Table(**{k: v[rows] if getattr(v, "ndim", 0) else v for k, v in vars(self).items()})

    def row(self, index: int) -> dict[str, Any]:
        return {k: v[index].item() if np.ndim(v) else v for k, v in vars(self).items()}

    @staticmethod
    def of_rows(names: Sequence[str], rows: Iterable[Sequence[int]] | Array) -> "Table":
        matrix = np.asarray(rows if isinstance(rows, np.ndarray) else list(rows), dtype=np.int64)
        return Table(**dict(zip(names, np.ascontiguousarray(matrix.reshape(-1, len(names)).T), strict=True)))

    @staticmethod
    def product(**choices: Iterable[int]) -> "Table":
        """Every combination of the choices."""
        grids = np.meshgrid(*(np.array(list(values), dtype=np.int64) for values in choices.values()), indexing="ij")
        return Table(**{name: grid.ravel() for name, grid in zip(choices, grids, strict=True)})

    @staticmethod
    def concat(tables: Sequence["Table"]) -> "Table":
        def column(name: str) -> Array:
            return np.concatenate([np.broadcast_to(getattr(table, name), len(table)) for table in tables])

        return Table(**{name: column(name) for name in vars(tables[0])})


def ceil_div(a: Any, b: Any) -> Any:
    return -(-a // b)


@lru_cache(maxsize=4096)
def divisors(n: int) -> tuple[int, ...]:
    low = [d for d in range(1, int(n**0.5) + 1) if n % d == 0]
    return tuple(sorted({*low, *(n // d for d in low)}))
