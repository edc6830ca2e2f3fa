"""Plans for a product on one chip or a mesh: collectives around the tuned local matmul. No device is needed."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product
from typing import Any, NamedTuple

from mmtune import ops
from mmtune.errors import InputError, NoConfigError
from mmtune.ops import Chip, Config
from mmtune.ops.base import to_json
from mmtune.ops.chip import DRAM_PEAK_GBPS
from mmtune.ops.matmul import Problem
from mmtune.ops.tensors import DRAM, TILE, TILE_BYTES, memory_named, tiles
from mmtune.runtime import placement as placing
from mmtune.runtime import selector, settings, tune
from mmtune.runtime.artifact import entry_key
from mmtune.runtime.decision import Decision, Step
from mmtune.runtime.placement import PARTIAL, REPLICATED, Mesh, Move, Placement
from mmtune.runtime.shapes import Route, Shape, batches, matrix, product_shape, routes

SMALL_OP_NS = 3000
"""The fixed cost of a copy, an add or an activation."""
SHARDED_WEIGHT_MARGIN = 0.03
"""DRAM-sharded weights suit decode alone, so they must win by this much."""
NO_FABRIC = (
    "this product needs a collective, and the mesh was opened without a fabric; call "
    "ttnn.set_fabric_config(ttnn.FabricConfig.FABRIC_1D) before ttnn.open_mesh_device"
)


class Operand(NamedTuple):
    shape: Shape
    """Logical, and of rank 2 or more."""
    dtype: str
    memory: str = DRAM
    placement: Placement | None = REPLICATED
    """None if it is still on the host, and may be placed in any way."""
    transposed: bool = False


class Request(NamedTuple):
    mesh: Mesh
    a: Operand
    b: Operand
    bias: Operand | None = None
    out: Placement | None = None
    fields: tuple[tuple[str, Any], ...] = ()
    """The rest of the matmul problem: out_dtype, out_mem, activation, precision and core_grid."""

    @property
    def shape(self) -> Shape:
        return product_shape(self.a.shape, self.b.shape, self.a.transposed, self.b.transposed)


Moves = tuple[tuple[Move, Config | None], ...]


@dataclass(frozen=True)
class Plan:
    roles: Placement
    """What each mesh axis splits: a dim of the result, K (as PARTIAL), or nothing."""
    a: Placement
    b: Placement
    bias: Placement
    out: Placement
    moves: dict[str, Moves]
    """For a, b, bias and out."""
    route: Route
    decision: Decision
    """Of the local matmul, with the steps and the time of the whole plan."""
    finishes_late: bool
    """The bias and the activation are steps of their own: after a sum over chips, or with a B too batched to fuse."""
    fused: Decision | None = None


def plans(request: Request) -> list[Plan]:
    """Every plan, the cheapest first."""
    mesh, shape = request.mesh, request.shape
    if request.out:
        placing.even_share(shape, request.out, mesh.shape)  # for its error
    dims = [dim for dim in range(-1, -len(shape) - 1, -1) if shape[dim] > 1]
    found: list[Plan] = []
    failure = None
    for roles in product(*([None, *dims, PARTIAL] if size > 1 else [None] for size in mesh.shape)):
        finishes = product(*([None, *dims] if role == PARTIAL else [role] for role in roles))
        for out in [request.out] if request.out else finishes:
            try:
                found += _with_roles(request, roles, out)
            except NoConfigError as error:
                failure = error
    if not found:
        raise failure or InputError(NO_FABRIC)
    return sorted(found, key=lambda plan: plan.decision.predicted_ns)


def _operand_placements(request: Request, roles: Placement) -> Iterator[Placement]:
    for operand, own, other in ((request.a, -2, -1), (request.b, -1, -2)):
        shape = operand.shape
        stored = {PARTIAL: own if operand.transposed else other, own: other if operand.transposed else own}
        stored |= {dim: dim for dim in range(-len(shape), -2) if shape[dim] > 1}
        yield tuple(None if role is None else stored.get(role) for role in roles)


def _with_roles(request: Request, roles: Placement, out: Placement) -> Iterator[Plan]:
    mesh, shape, fields = request.mesh, request.shape, dict(request.fields)
    a_at, b_at = _operand_placements(request, roles)
    a, b = (
        placing.local_shape(request.a.shape, a_at, mesh.shape),
        placing.local_shape(request.b.shape, b_at, mesh.shape),
    )
    local_out = placing.local_shape(shape, out, mesh.shape)
    if a is None or b is None or local_out is None:
        return
    late = PARTIAL in roles or (request.bias is not None and math.prod(b[:-2]) > 1)
    out_dtype = fields.get("out_dtype") or request.a.dtype
    # Partial sums are never rounded to a block format.
    sum_dtype = "BFLOAT16" if late and out_dtype.endswith("_B") else out_dtype
    bias_at = tuple(dim if dim == -1 else None for dim in (out if late else roles))
    wanted = {"a": (request.a, a_at), "b": (request.b, b_at), "bias": (request.bias, bias_at)}
    wanted["out"] = (Operand(shape, sum_dtype, placement=roles), out)
    needed = {
        name: placing.moves(operand.shape, operand.placement, target, mesh.shape)
        if operand and operand.placement
        else []
        for name, (operand, target) in wanted.items()
    }
    if not mesh.fabric and any(move.kind != "partition" for each in needed.values() for move in each):
        return
    moves: dict[str, Moves] = {}
    steps: dict[str, list[Step]] = {}
    for name, (operand, _) in wanted.items():
        costed = [_costed(mesh, name, move, operand.dtype) for move in needed[name] if operand]
        moves[name], steps[name] = tuple(each[:2] for each in costed), [each[2] for each in costed]

    after = [request.bias and "add the bias", fields.get("activation"), sum_dtype != out_dtype and "typecast"]
    steps["out"] += [_copy(mesh.chip, str(name), local_out, sum_dtype) for name in after if name and late]
    fields |= {"out_dtype": sum_dtype, "bias": request.bias.dtype if request.bias and not late else ""}
    fields |= {"activation": ""} if late else {}
    may_swap = request.a.dtype == request.b.dtype and not request.bias  # fidelity treats the two operands differently
    for route in routes(a, b, request.a.transposed, may_swap):
        reshaped = route.swapped or (route.a.shape, route.b.shape) != (a, b)
        memories = {
            "a_mem": DRAM if moves["a"] or route.a.shape != a else request.a.memory,
            "b_mem": DRAM if moves["b"] or route.b.shape != b else request.b.memory,
            "out_mem": DRAM if moves["out"] or reshaped or late else fields.get("out_mem", DRAM),
        }
        decision = _local(request, route, fields | memories)
        before = [
            _copy(mesh.chip, f"repeat {n}", s.shape, o.dtype)
            for n, s, o in (("a", route.a, request.a), ("b", route.b, request.b))
            if s.is_repeated
        ]
        turn = [_copy(mesh.chip, "transpose the result", local_out, sum_dtype)] * route.swapped
        every = (*steps["a"], *steps["b"], *steps["bias"], *before, *decision.steps, *turn, *steps["out"])
        if mesh.shape != (1, 1):
            named = (
                ("a", a_at, request.a.transposed, "MK"),
                ("b", b_at, request.b.transposed, "KN"),
                ("out", out, False, "MN"),
            )
            decision = replace(
                decision,
                placements={
                    n: placing.named(at, letters[::-1] if turned else letters, mesh.shape)
                    for n, at, turned, letters in named
                },
            )
        plan = Plan(roles, a_at, b_at, bias_at, out, moves, route, _with_steps(decision, every), late)
        yield plan
        yield from _fused(request, plan)


def _with_steps(decision: Decision, steps: tuple[Step, ...]) -> Decision:
    return replace(decision, steps=steps, predicted_ns=sum(step.predicted_ns for step in steps))


def _local(request: Request, route: Route, fields: dict[str, Any]) -> Decision:
    """The local matmul. A weight that is still on the host is transposed there, and gets the faster of two layouts."""
    a, b, chip = request.a, request.b, request.mesh.chip
    (M, K), (_, N) = matrix(route.a.shape, a.transposed), matrix(route.b.shape, b.transposed)
    counts = [math.prod(batch) for batch in batches(route.a.shape, route.b.shape)]
    if route.swapped:
        fields = fields | {
            "a_mem": fields["b_mem"],
            "b_mem": fields["a_mem"],
            "transpose_a": not b.transposed,
            "transpose_b": not a.transposed,
        }
        return _decide("matmul", Problem(N, K, M, counts[1], 1, b.dtype, a.dtype, **fields), chip)
    problem = Problem(
        M, K, N, counts[0], counts[1], a.dtype, b.dtype, transpose_a=a.transposed, transpose_b=b.transposed, **fields
    )
    decision = _decide("matmul", problem, chip)
    if b.placement is None and problem.rows == 1 and not b.transposed and route.b.view == route.b.shape:
        shards = str(memory_named("dram_width").spread(problem.Kt, problem.Nt, chip))
        with suppress(NoConfigError):
            sharded = _decide("matmul", replace(problem, b_mem=shards), chip)
            return sharded if sharded.predicted_ns < (1 - SHARDED_WEIGHT_MARGIN) * decision.predicted_ns else decision
    return decision


@lru_cache(maxsize=1024)
def _decide(op: str, problem: Any, chip: Chip) -> Decision:
    return tune.decide(ops.get(op), problem, chip, None, may_time=False)


def tensor_bytes(shape: Shape, dtype: str) -> int:
    return math.prod(shape[:-2]) * tiles(shape[-2]) * tiles(shape[-1]) * TILE_BYTES[dtype]


def copy_ns(chip: Chip, size_bytes: float) -> float:
    """An op that reads and writes this much DRAM, at the 60% of peak that interleaved traffic reaches."""
    return SMALL_OP_NS + 2 * size_bytes / (0.6 * DRAM_PEAK_GBPS[chip.arch])


def _copy(chip: Chip, name: str, shape: Shape, dtype: str) -> Step:
    return Step(name, copy_ns(chip, tensor_bytes(shape, dtype)))


def is_aligned(move: Move, mesh: Shape) -> bool:
    """Whether the cut falls between tiles. If not, ttnn goes through row-major copies."""
    return move.dim < -2 or move.full[move.dim] // mesh[move.axis] % TILE == 0


def _costed(mesh: Mesh, tensor: str, move: Move, dtype: str) -> tuple[Move, Config | None, Step]:
    size, devices = tensor_bytes(move.full, dtype), mesh.shape[move.axis]
    name = (
        f"{move.kind} {tensor}{'' if move.kind == 'all_reduce' else f' on dim {move.dim}'} along mesh axis {move.axis}"
    )
    detour_ns = 0 if is_aligned(move, mesh.shape) or move.kind == "all_reduce" else 3 * copy_ns(mesh.chip, size)
    if move.kind == "partition":
        return move, None, Step(name, copy_ns(mesh.chip, size / devices) + detour_ns)
    problem = ops.get("collective").problem_type(
        size, devices, move.kind, dtype, mesh.rings[move.axis], mesh.links[move.axis]
    )
    decision = _decide("collective", problem, mesh.chip)
    return move, decision.config, Step(name, decision.predicted_ns + detour_ns)


def redistribution(mesh: Mesh, operand: Operand, target: Placement) -> tuple[Moves, float]:
    """The moves that give a device tensor another placement, and their time in ns."""
    found = placing.moves(operand.shape, operand.placement or REPLICATED, target, mesh.shape)
    costed = [_costed(mesh, "it", move, operand.dtype) for move in found]
    return tuple(each[:2] for each in costed), sum(each[2].predicted_ns for each in costed)


def _fused(request: Request, plan: Plan) -> Iterator[Plan]:
    """The same plan with its one collective fused into the matmul, if this build has timed exactly that."""
    found = [(name, move) for name, moves in plan.moves.items() for move, _ in moves]
    kinds = {("a", "all_gather", -1): "all_gather_matmul", ("out", "reduce_scatter", -1): "matmul_reduce_scatter"}
    if len(found) != 1 or not (kind := kinds.get((found[0][0], found[0][1].kind, found[0][1].dim))):
        return
    op, mesh, local = ops.get("fused"), request.mesh, plan.decision.problem
    if (
        1 not in mesh.shape
        or not any(mesh.rings)
        or request.bias
        or dict(request.fields).get("activation")
        or settings.mode() == "off"
    ):
        return
    try:
        shared = {
            name: getattr(local, name)
            for name in ("a_dtype", "b_dtype", "out_dtype", "fidelity", "fp32_dest_acc", "packer_l1_acc")
        }
        problem = op.problem_type(local.M, local.K, local.N, math.prod(mesh.shape), kind, **shared)
    except InputError:  # sizes that the fused op doesn't take
        return
    artifact = settings.artifact_for(op.name, mesh.chip.arch)
    if problem.local("") != local.with_fixed_precision():
        return
    if not artifact or entry_key(mesh.chip.key, to_json(problem)) not in artifact.winners:
        return
    if (fused := selector.decide(op, problem, mesh.chip, artifact)).basis == "measured":
        step = Step(kind, fused.measurement["time_ns"], measured=True)
        yield replace(
            plan, fused=fused, decision=_with_steps(replace(fused, placements=plan.decision.placements), (step,))
        )
