"""Boosted trees as plain arrays, evaluated with numpy."""

from dataclasses import dataclass, field

import numpy as np

from mmtune.ops.table import Array

MAX_DEPTH = 32
_CHUNK = 512


@dataclass(frozen=True)
class Trees:
    """The nodes of all trees. A node's children are `child` and `child + 1`; a leaf is its own child."""

    roots: Array = field(default_factory=lambda: np.zeros(0, np.int32))
    child: Array = field(default_factory=lambda: np.zeros(0, np.int32))
    feature: Array = field(default_factory=lambda: np.zeros(0, np.int32))
    threshold: Array = field(default_factory=lambda: np.zeros(0))
    """Rows above it go right. Infinite at a leaf."""
    value: Array = field(default_factory=lambda: np.zeros(0))

    def depth(self) -> int:
        level, depth = self.roots, 0
        while len(inner := level[np.isfinite(self.threshold[level])]):
            level, depth = np.unique(np.concatenate([self.child[inner], self.child[inner] + 1])), depth + 1
            if depth > MAX_DEPTH:
                raise ValueError("the trees have a cycle")
        return depth

    def __post_init__(self) -> None:
        # Indexing is fastest with the platform's own integers.
        vars(self)["_walk"] = (*(a.astype(np.intp) for a in (self.roots, self.child, self.feature)), self.depth())

    def __call__(self, features: Array) -> Array:
        """The sum over the trees, for each row of features."""
        roots, child, feature, depth = vars(self)["_walk"]
        sums = np.zeros(len(features))
        for start in range(0, len(features), _CHUNK):
            chunk = np.ascontiguousarray(features[start : start + _CHUNK])
            flat, row_starts = chunk.ravel(), np.arange(len(chunk))[:, None] * chunk.shape[1]
            node = np.broadcast_to(roots, (len(chunk), len(roots)))
            for _ in range(depth):
                node = child.take(node) + (flat.take(feature.take(node) + row_starts) > self.threshold.take(node))
            sums[start : start + _CHUNK] = self.value.take(node).sum(axis=1)
        return sums

    def __add__(self, other: "Trees") -> "Trees":
        shift = {"roots": len(self.child), "child": len(self.child)}
        names = ("roots", "child", "feature", "threshold", "value")
        return Trees(*(np.concatenate([getattr(self, n), getattr(other, n) + shift.get(n, 0)]) for n in names))
