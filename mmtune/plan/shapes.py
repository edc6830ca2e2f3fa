"""torch.matmul's rules for shapes, and routes from any broadcast to one that ttnn takes."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from mmtune.errors import ShapeError
from mmtune.ops.tensors import TILE

Shape = tuple[int, ...]


def matrix(shape: Shape, transposed: bool) -> Shape:
    """The last two sizes, as the product sees them."""
    return shape[:-3:-1] if transposed else shape[-2:]


def batches(a: Shape, b: Shape) -> tuple[Shape, Shape]:
    """The batch dims of both, padded with ones to the same rank."""
    rank = max(len(a), len(b))
    return (1,) * (rank - len(a)) + a[:-2], (1,) * (rank - len(b)) + b[:-2]


def product_shape(a: Shape, b: Shape, transpose_a: bool, transpose_b: bool) -> Shape:
    """Of operands of rank 2 or more."""
    (M, K), (b_K, N) = matrix(a, transpose_a), matrix(b, transpose_b)
    if b_K != K:
        raise ShapeError(f"mat1 and mat2 shapes cannot be multiplied ({M}x{K} and {b_K}x{N})")
    pairs = list(zip(*batches(a, b), strict=True))
    for dim, (x, y) in enumerate(pairs):
        if x != y and 1 not in (x, y):
            raise ShapeError(
                f"The size of tensor a ({x}) must match the size of tensor b ({y}) at non-singleton dimension {dim}"
            )
    return (*(y if x == 1 else x for x, y in pairs), M, N)


class Side(NamedTuple):
    """What is done to one operand: a view, a repeat over batch dims, and another view."""

    view: Shape
    repeats: Shape
    shape: Shape

    @property
    def is_repeated(self) -> bool:
        return math.prod(self.repeats) > 1


class Route(NamedTuple):
    a: Side
    b: Side
    swapped: bool = False
    """The transposed problem is solved: B^T A^T, whose batch then folds into M."""


def routes(a: Shape, b: Shape, transpose_a: bool, may_swap: bool) -> Iterator[Route]:
    """Each ends in operands whose batch dims are equal, or all 1 on one side. Expanding is the last resort."""
    a_batch, b_batch = batches(a, b)
    a_count, b_count = math.prod(a_batch), math.prod(b_batch)
    if len(a) <= 4 and (
        (b_count == 1 and len(b) <= len(a)) or (len(a) == len(b) and (a_count == 1 or a_batch == b_batch))
    ):
        direct = Route(Side(a, (), a), Side(b, (), b))
    elif 1 in (a_count, b_count):
        direct = Route(Side(a, (), (a_count, *a[-2:])), Side(b, (), (b_count, *b[-2:])))
    else:
        M, kept = a[-2], len(a_batch)
        while kept and b_batch[kept - 1] == 1 and not transpose_a and M % TILE == 0:  # folding these is only a view
            kept -= 1
            M *= a_batch[kept]
        a_batch, b_batch = a_batch[:kept], b_batch[:kept]
        both = tuple(map(max, a_batch, b_batch))
        direct = Route(_expanded(a_batch, both, (M, a[-1])), _expanded(b_batch, both, b[-2:]))
    yield direct
    if may_swap and a_count == 1 and b_count > 1:
        yield Route(Side(a, (), a[-2:]), Side(b, (), (b_count, *b[-2:])), swapped=True)


def _expanded(batch: Shape, to: Shape, last: Shape) -> Side:
    return Side(
        (*batch, *last), (*(want // have for have, want in zip(batch, to, strict=True)), 1, 1), (math.prod(to), *last)
    )
