"""Run a plan, and read and write the labels of mesh tensors."""

import math
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import ttnn

from mmtune import ops
from mmtune.ops import Config, collective, resources
from mmtune.ops.chip import chip_of, free_l1_bytes, ttnn_is_at_least
from mmtune.ops.matmul import launch
from mmtune.ops.tensors import TILE, is_block_float, repeated
from mmtune.plan.placement import Mesh, Move, Placement
from mmtune.plan.planner import Moves, Plan, is_aligned
from mmtune.plan.shapes import Shape, Side
from mmtune.runtime import local
from mmtune.runtime.local import Options


def shape_of(device: Any) -> Shape:
    return (1, *device.shape)[-2:]


def mesh_of(device: Any) -> Mesh:
    """Describe an open mesh, with the links and rings that ttnn finds on it."""
    chip = chip_of(device)
    shape = shape_of(device)
    fabric = ttnn.get_fabric_config().name
    if fabric == "DISABLED" or shape == (1, 1):
        return Mesh(chip, shape)
    rings: tuple[bool, ...] = (False, False)
    if fabric == "FABRIC_1D_RING":
        rings = resources.kept(device, ("rings", shape), partial(_rings, device, chip.board))
    return Mesh(chip, shape, True, rings, (_links(device, 0), _links(device, 1)))


def _rings(device: Any, board: str) -> tuple[bool, ...]:
    """Tell which axes have their ends wired together. A ring on any other may hang."""
    shape = shape_of(device)
    # Only from this release on is ttnn's answer known to come from the wiring, and not from the axis's length.
    if not (ttnn_is_at_least(0, 81) and hasattr(ttnn, "get_usable_topology")):
        return collective.rings(board, shape)
    probe = ttnn.allocate_tensor_on_device(ttnn.Shape([TILE, TILE]), ttnn.bfloat16, ttnn.TILE_LAYOUT, device)
    return tuple(
        size > 2 and ttnn.get_usable_topology(probe, cluster_axis=axis) == ttnn.Topology.Ring
        for axis, size in enumerate(shape)
    )


def _links(device: Any, axis: int) -> int:
    """Count the usable links between neighbours along an axis. One is assumed where ttnn is too old to say."""
    if shape_of(device)[axis] == 1 or not hasattr(ttnn, "get_num_links"):
        return 1
    return max(1, int(ttnn.get_num_links(device, axis)))


def label(tensor: Any, mesh: Shape) -> list[Any] | None:
    """The tensor's placements, for all the chips in order or for each axis. None if they are for another mesh."""
    topology = tensor.tensor_topology()
    placements, shape = topology.placements(), tuple(topology.distribution_shape())
    sharded = [each for each, size in zip(placements, shape, strict=True) if hasattr(each, "dim") and size > 1]
    if not sharded:
        return [None]
    if shape == mesh:
        return list(placements)
    return sharded if len(sharded) == 1 and max(shape) == mesh[0] * mesh[1] else None


def _config(placement: Placement, rank: int, mesh: Shape) -> tuple[list[Any], Any]:
    """ttnn can't name one dim on two axes, but says the same with one axis over all the chips."""
    dims = [ttnn.PlacementReplicate() if dim is None else ttnn.PlacementShard(dim + rank) for dim in placement]
    if placement[0] is not None and placement[0] == placement[1]:
        return dims[:1], ttnn.MeshShape([mesh[0] * mesh[1]])
    return dims, ttnn.MeshShape(*mesh)


@lru_cache(maxsize=256)
def topology(placement: Placement, rank: int, mesh: Shape) -> Any:
    placements, shape = _config(placement, rank, mesh)
    return ttnn.TensorTopology(
        shape, placements, [ttnn.MeshCoordinate(r, c) for r in range(mesh[0]) for c in range(mesh[1])]
    )


def mapper(device: Any, placement: Placement, rank: int) -> Any:
    if not any(placement):
        return None
    return ttnn.create_mesh_mapper(device, ttnn.MeshMapperConfig(*_config(placement, rank, shape_of(device))))


def in_dram(tensor: Any) -> Any:
    return (
        ttnn.to_memory_config(tensor, ttnn.DRAM_MEMORY_CONFIG)
        if tensor.memory_config() != ttnn.DRAM_MEMORY_CONFIG
        else tensor
    )


def reshaped(tensor: Any, shape: Shape) -> Any:
    now = tuple(tensor.shape)
    if now == shape:
        return tensor
    if not local.has_usual_tiles(tensor) and (1, 1, *now)[-2:] == (1, 1, *shape)[-2:]:
        return ttnn.experimental.view(in_dram(tensor), shape)  # ttnn.reshape would pad it to 32x32 tiles
    return ttnn.reshape(in_dram(tensor), shape)


def widened(tensor: Any) -> Any:
    """Return a block-float tensor as bf16, which holds its values exactly however they are then rearranged."""
    return ttnn.typecast(in_dram(tensor), ttnn.bfloat16) if is_block_float(tensor.dtype.name) else tensor


def has_extra_padding(tensor: Any) -> bool:
    """Tell whether the tensor is padded past the next tile, as `ttnn.tilize_with_val_padding` can leave it."""
    if tensor.volume() == tensor.logical_volume():  # the usual case, and much quicker to ask about
        return False
    shape: Shape = (1, 1, *tensor.shape)
    padded_shape: Shape = (1, 1, *tensor.padded_shape)
    *batch, height, width = shape
    tile_height, tile_width = tensor.tile.tile_shape if tensor.layout == ttnn.TILE_LAYOUT else (TILE, TILE)
    *padded_batch, padded_height, padded_width = padded_shape
    return bool(
        padded_height >= height + tile_height
        or padded_width >= width + tile_width
        or math.prod(padded_batch) > math.prod(batch)
    )


def trimmed(tensor: Any) -> Any:
    """Return a tiled tensor with no padding past the next tile. It is a copy in DRAM if there was any.

    ttnn's matmul takes its loops from the padded shapes and its output from the logical ones, so with more padding
    it accepts the call and computes wrong values.
    """
    if not has_extra_padding(tensor):
        return tensor
    shape = tuple(tensor.shape)
    padded = tensor.padded_shape
    ends = (1,) * (len(padded) - len(shape)) + shape
    # The padding is first made part of the shape. Otherwise a copy to DRAM would put the tiles in the wrong places.
    whole = in_dram(ttnn.reshape(tensor, padded, padded))
    return reshaped(ttnn.slice(whole, (0,) * len(ends), ends), shape)


def mover(moves: Moves, dtype_name: str, arch: str) -> Callable[[Any], Any]:
    """Return a function that makes the moves in the given dtype, with what can be worked out ahead."""
    steps = [_step(move, config, arch) for move, config in moves]
    dtype = getattr(ttnn.DataType, dtype_name)

    def moved(tensor: Any) -> Any:
        tensor = in_dram(tensor)
        if tensor.dtype != dtype:
            tensor = ttnn.typecast(tensor, dtype)
        for step in steps:
            tensor = step(tensor)
        return tensor

    return moved


def _step(move: Move, config: Config | None, arch: str) -> Callable[[Any], Any]:
    if config is None:
        return partial(_partitioned, move)
    compute = collective.fp32_compute_config(arch) if move.fp32_acc else None
    if move.kind != "gather_and_sum":
        return collective.bound(move.kind, move.dim + len(move.full), move.axis, config, compute)
    gather = collective.bound("all_gather", 0, move.axis, config)
    one_term = (1, math.prod(move.full[:-2]), *move.full[-2:])

    def gather_and_sum(tensor: Any) -> Any:
        terms = gather(reshaped(tensor, one_term))
        return reshaped(ttnn.sum(terms, 0, keepdim=True, compute_kernel_config=compute), move.full)

    return gather_and_sum


def _partitioned(move: Move, tensor: Any) -> Any:
    dim = move.dim + len(move.full)
    if is_aligned(move, shape_of(tensor.device())):
        return ttnn.mesh_partition(tensor, dim, cluster_axis=move.axis)
    rows = ttnn.mesh_partition(ttnn.to_layout(tensor, ttnn.ROW_MAJOR_LAYOUT), dim, cluster_axis=move.axis)
    return ttnn.to_layout(rows, ttnn.TILE_LAYOUT)


def _lowered(tensor: Any, side: Side) -> Any:
    if side.is_repeated:
        tensor = repeated(in_dram(reshaped(tensor, side.view)), side.repeats)
    return reshaped(tensor, side.shape)


def finished(out: Any, bias: Any, activation: str | None) -> Any:
    out = out if bias is None else ttnn.add(out, in_dram(bias))
    return ttnn.unary_chain(out, [launch.activation(activation)]) if activation else out


class Program:
    """A plan with what each call would otherwise work out again.

    `shapes` are each chip's shares of A, B and the result. `final_shape` is the last without a vector's dim.
    """

    def __init__(self, plan: Plan, options: Options, shapes: tuple[Shape, Shape, Shape], final_shape: Shape) -> None:
        self.plan, self.options, self.shape = plan, options, shapes[2]
        self.final_shape = final_shape
        p, route = plan.decision.problem, plan.route
        self.is_lowered = route.swapped or (route.a.shape, route.b.shape) != shapes[:2]
        self.in_place = not (plan.moves["out"] or plan.fused or plan.finishes_late or self.is_lowered)
        dtypes = plan.dtypes | {"out": p.out_dtype}
        self._movers = [
            mover(plan.moves[name], dtypes[name], plan.decision.chip.arch) if plan.moves[name] else None
            for name in ("a", "b", "bias", "out")
        ]
        self.pick: local.Pick | None = None
        self.local = options._replace(
            transpose_a=not options.transpose_b if route.swapped else options.transpose_a,
            transpose_b=not options.transpose_a if route.swapped else options.transpose_b,
            activation=None if plan.finishes_late else options.activation,
            dtype=getattr(ttnn.DataType, p.out_dtype),
            memory_config=options.memory_config if self.in_place else None,
            error_limit=plan.local_limit,
        )

    def run(self, a: Any, b: Any, bias: Any) -> Any:
        """The result, in any memory and with any view of its batch dims unless `in_place`."""
        for_a, for_b, for_bias, for_out = self._movers
        if fused := self.plan.fused:
            make = partial(ops.get("fused").launcher, fused.problem, fused.config, a.device())
            run = resources.kept(a.device(), (fused.problem, str(fused.config)), make)
            out = reshaped(run(*(reshaped(t, (1, 1, *tuple(t.shape)[-2:])) for t in (a, b))), self.shape)
        else:
            a, b = for_a(a) if for_a else a, for_b(b) if for_b else b
            bias = for_bias(bias) if for_bias else bias
            multiply = self._lowered_product if self.is_lowered else self.product
            out = multiply(a, b, None if self.plan.finishes_late else bias)
            out = for_out(out) if for_out else out
        if self.plan.finishes_late:
            out = finished(out, bias, self.options.activation)
            if out.dtype != self.options.dtype:
                out = ttnn.typecast(reshaped(out, self.final_shape), self.options.dtype)
        return out

    def _lowered_product(self, a: Any, b: Any, bias: Any) -> Any:
        route, after = self.plan.route, self.plan.moves["out"]
        a, b = _lowered(a, route.a), _lowered(b, route.b)
        out = ttnn.transpose(self.product(b, a, None), -2, -1) if route.swapped else self.product(a, b, bias)
        return reshaped(out, after[0][0].before(shape_of(out.device())) if after else self.shape)

    def product(self, a: Any, b: Any, bias: Any) -> Any:
        """The operands have the same specs on every call, so only the free L1 can outdate the pick."""
        if (pick := self.pick) and free_l1_bytes(a.device()) in pick.fits:
            return pick.run(a, b, bias)
        out, pick = local.product(a, b, bias, self.local)
        self.pick = None if pick.record_to else pick  # a recording counts every call
        return out
