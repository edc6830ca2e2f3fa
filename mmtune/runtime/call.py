"""One kind of call, worked out once: torch's rules for vectors and empty dims, uploads, the plan, and the label."""

import math
from collections.abc import Callable
from typing import Any

import ttnn

from mmtune.errors import InputError, LabelError, ShapeError
from mmtune.ops.chip import chip_of
from mmtune.ops.matmul import Problem
from mmtune.ops.tensors import dtype_named, is_block_float
from mmtune.plan import placement
from mmtune.plan import planner as plan
from mmtune.plan.placement import REPLICATED, Placement
from mmtune.plan.planner import Operand, Plan, Request
from mmtune.runtime import local, mesh, weights
from mmtune.runtime.local import Options
from mmtune.runtime.operands import HOW_TO_OVERRIDE, Description
from mmtune.runtime.weights import Form
from mmtune.selector.decision import Decision


class Call:
    def __init__(
        self,
        device: Any,
        described: tuple[Description, Description, Description | None],
        options: Options,
        out_placement: Any,
        weight_dtype: Any,
    ) -> None:
        a, b, bias = self.described = described
        if not (a.shape and b.shape):
            raise ShapeError(
                f"both arguments to matmul need to be at least 1D, but they are {len(a.shape)}D and {len(b.shape)}D"
            )
        self.mesh_shape = mesh.shape_of(device)
        self.weight_dtype = weight_dtype
        # A vector is a matrix of one row; on the right it is a transposed one. Its dim is dropped from the result.
        self.dropped = [dim for dim, vector in ((-2, a), (-1, b)) if len(vector.shape) == 1]
        first, self.turn_a = _operand(a, options.transpose_a and -2 not in self.dropped)
        second, self.turn_b = _operand(b, options.transpose_b or -1 in self.dropped)
        if weight_dtype is not None:
            dtype = dtype_named(getattr(weight_dtype, "name", str(weight_dtype)))
            second = second._replace(dtype=dtype, rounded_on_upload=dtype != b.dtype)
            if b.placement is not None and second.dtype != b.dtype:
                raise InputError(f"weight_dtype= can't change a {b.dtype} weight that is placed; use ttnn.typecast")
        self.options = options._replace(
            transpose_a=first.transposed,
            transpose_b=second.transposed,
            dtype=options.dtype or getattr(ttnn.DataType, a.dtype),
        )
        request = Request(
            mesh.mesh_of(device),
            first,
            second,
            fields=tuple(local.problem_fields(self.options).items()),
            has_other_tiles=a.has_other_tiles or b.has_other_tiles,
            result_becomes_rows=self.dropped == [-1],
        )
        try:
            columns = request.shape[-1]
            if bias and (math.prod(bias.shape), bias.shape[-1:]) != (columns, (columns,)):
                raise ShapeError(f"the bias has shape {bias.shape}, and the result has {columns} columns")
        except ShapeError as error:
            if any(any(each.placement or ()) for each in described if each):
                raise LabelError(f"as labelled, {error}; {HOW_TO_OVERRIDE}") from None
            raise
        self.dims = [dim for dim in range(-len(request.shape), 0) if dim not in self.dropped]
        self.shape = tuple(request.shape[dim] for dim in self.dims)
        if out_placement is not None:
            asked = placement.parsed(out_placement, len(self.shape), self.mesh_shape)
            request = request._replace(out=tuple(dim and self.dims[dim] for dim in asked))
        row = _operand(bias, transposed=False)[0]._replace(shape=(1, request.shape[-1])) if bias else None
        self.request = request._replace(bias=row)
        self.program: mesh.Program | None = None
        if 0 in (*first.shape, *second.shape):
            Problem(1, 1, 1, **dict(request.fields))  # the keywords are checked all the same
            self._settle(request.out or REPLICATED)
        else:
            self.use(plan.plans(self.request)[0])

    def use(self, chosen: Plan) -> None:
        """Run this plan from now on."""
        self._settle(chosen.out)
        r, size = self.request, self.mesh_shape
        shapes = (
            placement.even_share(r.a.shape, chosen.a, size),
            placement.even_share(r.b.shape, chosen.b, size),
            placement.even_share(r.shape, chosen.out, size),
        )
        self.program = mesh.Program(chosen, self.options, shapes, self.local_shape)
        b_memory = r.b.memory if chosen.fused or chosen.route.swapped else chosen.decision.problem.b_mem
        self.forms = [
            Form(r.a.shape, self.turn_a, chosen.dtypes["a"], chosen.a, r.a.memory),
            Form(r.b.shape, self.turn_b, chosen.dtypes["b"], chosen.b, b_memory),
            r.bias and Form(r.bias.shape, False, chosen.dtypes["bias"], chosen.bias, r.bias.memory),
        ]

    def _settle(self, out: Placement) -> None:
        self.placement = tuple(dim and self.dims.index(dim) - len(self.dims) for dim in out)
        self.local_shape = placement.even_share(self.shape, self.placement, self.mesh_shape)
        self.label = mesh.topology(self.placement, len(self.shape), self.mesh_shape)

    def decision(self, device: Any) -> Decision:
        if self.program:
            return self.program.plan.decision
        reason = "an operand is empty, so there is nothing to multiply"
        return Decision("matmul", Problem(1, 1, 1), chip_of(device), {"family": "default"}, "default", reason, 0)

    def on_device(self, index: int, tensor: Any, device: Any, keep: bool) -> Any:
        """Operand number `index`, tiled on the device and of rank 2 or more. `keep` caches a host one."""
        described = self.described[index]
        if described is None:
            return None
        if described.on_host:
            form = None if described.placement else self.forms[index]  # one that is cut into shards keeps them
            tensor = (weights.cached if keep else weights.upload)(tensor, form, device)
            if form is not None:
                return tensor
        if described.row_major:
            tensor = ttnn.to_layout(mesh.in_dram(tensor), ttnn.TILE_LAYOUT)
        if described.has_extra_padding:
            tensor = mesh.trimmed(tensor)
        return mesh.reshaped(tensor, (1, described.local_shape[-1])) if self._becomes_row(index, described) else tensor

    def _becomes_row(self, index: int, described: Description) -> bool:
        """A bias that goes straight into the matmul may stay a vector."""
        rank, direct = len(described.shape), self.mesh_shape == (1, 1) and self.program and self.program.in_place
        return rank == 1 if index < 2 else rank > 2 or (rank == 1 and not direct)

    def shortcut(self) -> Callable[[Any, Any, Any], Any] | None:
        """What is left of `run`, but for the label, if device operands and the result need no converting."""
        if (program := self.program) is None or self.dropped:
            return None
        for index, each in enumerate(self.described):
            if each and (each.row_major or each.has_extra_padding or self._becomes_row(index, each)):
                return None
        if not program.in_place:
            return program.run if self.options.memory_config is None else None
        return program.run if any(program.plan.moves.values()) else program.product

    def placed_weight(self, weight: Any, device: Any) -> Any:
        """B on the device as a plain `matmul` takes it: [K, N], or still a vector.

        Transposing a block float would round it again, so that comes back as bf16 unless `weight_dtype` says otherwise.
        """
        tensor, form = self.on_device(1, weight, device, keep=True), self.forms[1]
        assert form is not None
        where = self.described[1].placement or form.placement
        if -1 in self.dropped:
            tensor = mesh.reshaped(tensor, (tensor.shape[-1],))
        elif self.request.b.transposed:
            tensor = ttnn.transpose(mesh.in_dram(mesh.widened(tensor)), -2, -1)
            if self.weight_dtype is not None and tensor.dtype.name != form.dtype:
                tensor = ttnn.typecast(tensor, getattr(ttnn.DataType, form.dtype))
            where = tuple(-3 - dim if dim and dim >= -2 else dim for dim in where)
        tensor.update_tensor_topology(mesh.topology(where, len(tensor.shape), self.mesh_shape))
        return tensor

    def run(self, a: Any, b: Any, bias: Any, device: Any, keep: bool = True) -> Any:
        memory_config = self.options.memory_config
        if self.program is None:
            out = self._empty_sum(bias, device)
        else:
            # Of two host operands the left one is the activation, which is not worth keeping.
            a = self.on_device(0, a, device, keep and not self.described[1].on_host)
            out = self.program.run(a, self.on_device(1, b, device, keep), self.on_device(2, bias, device, keep))
            if self.dropped:
                out = mesh.reshaped(out, self.local_shape)
        if (
            memory_config is not None
            and not (self.program and self.program.in_place and not self.dropped)
            and 0 not in self.shape
        ):
            out = ttnn.to_memory_config(out, local.concrete(memory_config, out))
        if self.mesh_shape != (1, 1):
            out.update_tensor_topology(self.label)
        return out

    def _empty_sum(self, bias: Any, device: Any) -> Any:
        """A sum of nothing is zero, to which the bias and the activation still apply."""
        out = ttnn.zeros(self.local_shape, self.options.dtype, ttnn.TILE_LAYOUT, device)
        if 0 in self.shape:
            return out
        if (row := self.request.bias) is not None:
            where = tuple(dim if dim == -1 else None for dim in self.placement)
            if row.placement not in (None, where):
                raise InputError("with K = 0, the bias must be on the host or placed as the result's columns are")
            self.forms = [None, None, Form(row.shape, False, row.dtype, where, row.memory)]
            bias = self.on_device(2, bias, device, keep=False)
        return mesh.reshaped(mesh.finished(out, bias, self.options.activation), self.local_shape)

    def to_torch(self, out: Any, dtype: Any) -> Any:
        import torch

        if 0 in self.shape:
            return torch.zeros(self.shape, dtype=dtype)
        parts = ttnn.get_device_tensors(out)
        whole = placement.joined(lambda chip: ttnn.to_torch(parts[chip]), self.placement, self.mesh_shape)
        return whole.reshape(self.shape).as_subclass(torch.Tensor).to(dtype, copy=True)  # autograd needs no view


def _operand(described: Description, transposed: bool) -> tuple[Operand, bool]:
    """The operand as a matrix, and whether it is transposed on the host, which saves the device doing so."""
    shape = (1, *described.shape)[-max(2, len(described.shape)) :]
    # Block formats share exponents along rows, so transposing one would round it again.
    if transposed and described.placement is None and len(described.shape) > 1 and not is_block_float(described.dtype):
        return Operand((*shape[:-2], shape[-1], shape[-2]), described.dtype, placement=None), True
    as_given = Operand(shape, described.dtype, described.memory, described.placement, transposed)
    return as_given._replace(has_extra_padding=described.has_extra_padding), False
