"""Boosted trees as plain arrays, evaluated with numpy."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from mmtune.ops.table import Array

MAX_DEPTH = 32
_CHUNK_ROWS = 512
"""Rows are walked in chunks, so that the array of their nodes stays small."""


def _no_indices() -> Array:
    return np.zeros(0, np.int32)


def _no_numbers() -> Array:
    return np.zeros(0, np.float64)


@dataclass(frozen=True)
class _Walk:
    """The trees' indices as the platform's own integers, with which indexing is fastest, and their depth."""

    roots: Array
    child: Array
    feature: Array
    depth: int


@dataclass(frozen=True)
class Trees:
    """The nodes of all trees. Each array but `roots` has an entry for each node."""

    roots: Array = field(default_factory=_no_indices)
    child: Array = field(default_factory=_no_indices)
    """The left child. The right one is the node after it. A leaf is its own child."""
    feature: Array = field(default_factory=_no_indices)
    """The column that the node compares with its threshold."""
    threshold: Array = field(default_factory=_no_numbers)
    """Rows above it go right. It is infinite at a leaf, so a row that reaches a leaf stays there."""
    value: Array = field(default_factory=_no_numbers)
    """What a leaf adds to the sum."""

    def __post_init__(self) -> None:
        # Damaged trees are refused as they are loaded, and not at the first prediction.
        _ = self._walk

    @staticmethod
    def constant(value: float) -> "Trees":
        """Make one tree that gives every row the same value."""
        first = np.zeros(1, np.int32)
        return Trees(roots=first, child=first, feature=first, threshold=np.array([np.inf]), value=np.array([value]))

    def depth(self) -> int:
        """Count the splits on the longest path from a root to a leaf. Raises ValueError if there is a cycle."""
        level = self.roots
        for depth in range(MAX_DEPTH + 1):
            splits = level[np.isfinite(self.threshold[level])]
            if len(splits) == 0:
                return depth
            left = self.child[splits]
            level = np.union1d(left, left + 1)
        raise ValueError("the trees have a cycle")

    def __call__(self, features: Array) -> Array:
        """Return the sum over the trees, for each row of features."""
        sums = np.zeros(len(features))
        for start in range(0, len(features), _CHUNK_ROWS):
            chunk = slice(start, start + _CHUNK_ROWS)
            sums[chunk] = self.value.take(self._leaves(features[chunk])).sum(axis=1)
        return sums

    def __add__(self, other: "Trees") -> "Trees":
        """Return the trees of both, whose sum is the sum of theirs."""
        offset = len(self.child)
        return Trees(
            roots=np.concatenate([self.roots, other.roots + offset]),
            child=np.concatenate([self.child, other.child + offset]),
            feature=np.concatenate([self.feature, other.feature]),
            threshold=np.concatenate([self.threshold, other.threshold]),
            value=np.concatenate([self.value, other.value]),
        )

    def _leaves(self, features: Array) -> Array:
        """Return the leaf that each row reaches in each tree. All of them go down one level at a time."""
        walk = self._walk
        row_count, column_count = features.shape
        # `take` on a flat array is faster than indexing by row and column.
        flat_features = features.ravel()
        row_starts = np.arange(row_count)[:, None] * column_count
        nodes = np.broadcast_to(walk.roots, (row_count, len(walk.roots)))
        for _ in range(walk.depth):
            goes_right = flat_features.take(walk.feature.take(nodes) + row_starts) > self.threshold.take(nodes)
            nodes = walk.child.take(nodes) + goes_right
        return nodes

    @cached_property
    def _walk(self) -> _Walk:
        return _Walk(
            roots=self.roots.astype(np.intp),
            child=self.child.astype(np.intp),
            feature=self.feature.astype(np.intp),
            depth=self.depth(),
        )
