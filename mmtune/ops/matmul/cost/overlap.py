"""The time of stages that run at once."""

from mmtune.ops.matmul.columns import Column


def blend(norm: float, first: Column, *others: Column) -> Column:
    """Return a time between the sum and the maximum, for stages that overlap, but not perfectly."""
    total = first**norm
    for stage in others:
        total = total + stage**norm
    return total ** (1 / norm)
