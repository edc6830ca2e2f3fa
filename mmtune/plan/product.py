"""torch.matmul's reading of a request: vectors become matrices, and their extra dims are dropped from the result."""

import math
from dataclasses import dataclass

from mmtune.errors import InputError, LabelError, ShapeError
from mmtune.ops.dtypes import DType
from mmtune.plan.placement import AxisPlacement, Placement, Shard, is_sharded
from mmtune.plan.request import Operand, Request
from mmtune.plan.shapes import Shape, product_shape

HOW_TO_OVERRIDE = (
    "ttnn's ops often leave a false topology, so say how the operands really lie, as in placements=(-1, 'replicate')"
)


@dataclass(frozen=True)
class Matrix:
    """An operand as the device multiplies it."""

    name: str
    operand: Operand
    shape: Shape
    """The logical shape, of rank 2 or more, after any transpose on the host."""
    dtype: DType
    transposed: bool = False
    """The matmul reads it transposed."""
    transposed_on_host: bool = False

    @property
    def is_whole_on_host(self) -> bool:
        return self.operand.placement is None

    @property
    def rounded_on_upload(self) -> bool:
        """Tell whether it is on the host in another dtype, so that a cut before that first rounding is harmless."""
        return self.dtype != self.operand.dtype


@dataclass(frozen=True)
class Product:
    """A request as a product of two matrices, each with any batch dims."""

    request: Request
    a: Matrix
    b: Matrix
    bias: Matrix | None
    shape: Shape
    """The logical shape of the matrix product."""
    kept_dims: tuple[int, ...]
    """The dims of that shape which the result has."""
    out_dtype: DType

    @property
    def result_shape(self) -> Shape:
        return tuple(self.shape[dim] for dim in self.kept_dims)

    @property
    def matrices(self) -> list[Matrix]:
        return [each for each in (self.a, self.b, self.bias) if each]

    @property
    def is_empty(self) -> bool:
        return 0 in self.a.shape or 0 in self.b.shape

    @property
    def has_other_tiles(self) -> bool:
        return self.a.operand.has_other_tiles or self.b.operand.has_other_tiles

    @property
    def column_becomes_rows(self) -> bool:
        """Tell whether only B is a vector, so that the one column of the product is reshaped into rows."""
        return -1 not in self.kept_dims and -2 in self.kept_dims

    def asked_placement(self) -> Placement | None:
        """Return the caller's `out_placement` in the dims of the matrix product."""
        if self.request.out_placement is None:
            return None
        return tuple(
            Shard(self.kept_dims[each.dim]) if isinstance(each, Shard) else each for each in self.request.out_placement
        )

    def result_placement(self, placement: Placement) -> Placement:
        """Turn a placement of the matrix product into one of the result."""
        return tuple(self._in_result(each) for each in placement)

    def _in_result(self, placement: AxisPlacement) -> AxisPlacement:
        if not isinstance(placement, Shard):
            return placement
        return Shard(self.kept_dims.index(placement.dim) - len(self.kept_dims))


def product_of(request: Request) -> Product:
    """Check the shapes as torch does, and describe the product."""
    a_rank = len(request.a.shape)
    b_rank = len(request.b.shape)
    if not (a_rank and b_rank):
        raise ShapeError(f"both arguments to matmul need to be at least 1D, but they are {a_rank}D and {b_rank}D")
    # A vector is a matrix of one row. On the right, it is a transposed one.
    a = _matrix("a", request.a, request.a.dtype, transposed=request.transpose_a and a_rank > 1)
    b = _matrix("b", request.b, _weight_dtype(request), transposed=request.transpose_b or b_rank == 1)
    try:
        shape = product_shape(a.shape, b.shape, a.transposed, b.transposed)
        bias = _bias_row(request.bias, columns=shape[-1])
    except ShapeError as error:
        if any(each and is_sharded(each.placement) for each in (request.a, request.b, request.bias)):
            raise LabelError(f"by their topologies, {error}; {HOW_TO_OVERRIDE}") from None
        raise
    dropped = [dim for dim, rank in ((-2, a_rank), (-1, b_rank)) if rank == 1]
    kept_dims = tuple(dim for dim in range(-len(shape), 0) if dim not in dropped)
    return Product(request, a, b, bias, shape, kept_dims, request.out_dtype or request.a.dtype)


def _weight_dtype(request: Request) -> DType:
    dtype = request.weight_dtype or request.b.dtype
    if request.b.placement is not None and dtype != request.b.dtype:
        raise InputError(f"weight_dtype= can't change a {request.b.dtype} weight that is placed; use ttnn.typecast")
    return dtype


def _matrix(name: str, operand: Operand, dtype: DType, transposed: bool) -> Matrix:
    if len(operand.shape) == 1:
        return Matrix(name, operand, (1, *operand.shape), dtype, transposed)
    # The host's transpose saves the device one, but would round a block float again: its rows share exponents.
    if transposed and operand.placement is None and not operand.dtype.is_block_float:
        *batch, height, width = operand.shape
        return Matrix(name, operand, (*batch, width, height), dtype, transposed_on_host=True)
    return Matrix(name, operand, operand.shape, dtype, transposed)


def _bias_row(bias: Operand | None, columns: int) -> Matrix | None:
    if bias is None:
        return None
    if math.prod(bias.shape) != columns or bias.shape[-1:] != (columns,):
        raise ShapeError(f"the bias has shape {bias.shape}, and the result has {columns} columns")
    return Matrix("bias", bias, (1, columns), bias.dtype)
