"""Plans for a product on one chip or a mesh: collectives around the tuned local matmul. No device is needed."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product
from typing import Any, NamedTuple

from mmtune import ops
from mmtune.errors import AccuracyError, InputError, NoConfigError
from mmtune.measure import tune
from mmtune.ops import Chip, Config, collective
from mmtune.ops.base import to_json
from mmtune.ops.chip import DRAM_PEAK_GBPS, WORMHOLE
from mmtune.ops.matmul import Problem, accuracy, budget
from mmtune.ops.matmul.config import as_computed
from mmtune.ops.matmul.hazards import WORMHOLE_MAX_DRAM_SHARDED_N
from mmtune.ops.matmul.problem import ChipsChoice
from mmtune.ops.tensors import DRAM, TILE, TILE_BYTES, is_block_float, memory_named, tiles
from mmtune.plan import limits
from mmtune.plan import placement as placing
from mmtune.plan.placement import PARTIAL, REPLICATED, Mesh, Move, Placement
from mmtune.plan.shapes import Route, Shape, batches, matrix, product_shape, routes
from mmtune.selector import picker, settings
from mmtune.selector.artifact import entry_key
from mmtune.selector.decision import Decision, Step

SMALL_OP_NS = 3000
"""The fixed cost of a copy, an add or an activation."""
SHARDED_WEIGHT_MARGIN = 0.03
"""DRAM-sharded weights suit decode alone, so they must win by this much."""
WIDE_DTYPE = "BFLOAT16"
"""It holds every bfp8 and bfp4 value exactly, and shares no exponents."""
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
    has_extra_padding: bool = False
    """It is padded past the next tile, and is trimmed first."""
    rounded_on_upload: bool = False
    """It is on the host in another dtype, so a cut before that first rounding costs no accuracy."""


class Request(NamedTuple):
    mesh: Mesh
    a: Operand
    b: Operand
    bias: Operand | None = None
    out: Placement | None = None
    fields: tuple[tuple[str, Any], ...] = ()
    """The rest of the matmul problem: out_dtype, out_mem, activation, precision, core_grid and max_error."""
    has_other_tiles: bool = False
    """An operand's tiles are not the usual 32x32, so the config is left to ttnn."""
    result_becomes_rows: bool = False
    """B is a vector, so the one column of the result is reshaped into rows."""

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
    dtypes: dict[str, str]
    """Of a, b and any bias as they are multiplied."""
    widens: bool = False
    """A block-float operand is cut or joined inside a tile, so it is used as bf16."""
    local_limit: float | None = None
    """The error that the other steps leave to the local matmul. None if its own budget is the product's."""
    over_budget: bool = False
    fused: Decision | None = None


def plans(request: Request) -> list[Plan]:
    """Return every plan, the best first: within the error budget, then in the caller's dtypes, then the cheapest."""
    mesh, shape = request.mesh, request.shape
    if request.out:
        placing.even_share(shape, request.out, mesh.shape)  # for its error
    dims = [dim for dim in range(-1, -len(shape) - 1, -1) if shape[dim] > 1]
    found: list[Plan] = []
    failure = None
    best_error = math.inf
    for roles in product(*([None, *dims, PARTIAL] if size > 1 else [None] for size in mesh.shape)):
        finishes = product(*([None, *dims] if role == PARTIAL else [role] for role in roles))
        for out in [request.out] if request.out else finishes:
            try:
                found += _with_roles(request, roles, out)
            except AccuracyError as error:
                best_error = min(best_error, error.best_error)
            except NoConfigError as error:
                failure = error
    if not found and best_error == math.inf:
        raise failure or InputError(NO_FABRIC)
    if all(plan.over_budget for plan in found):
        found = _most_accurate(request, found, best_error)
    return sorted(found, key=lambda plan: (plan.over_budget, plan.widens, plan.decision.predicted_ns))


def _most_accurate(request: Request, found: list[Plan], best_error: float) -> list[Plan]:
    """Admit the most accurate of plans that are all over budget, or raise if the caller stated the limit.

    `best_error` is the least that the plans with no local config could have reached.
    """
    errors = [plan.decision.predicted_error or 0 for plan in found]
    whole = _whole(request)
    if whole.max_error is not None or not found:
        raise AccuracyError.for_problem(whole, min([best_error, *errors]))
    limit = limits.NEARLY_AS_ACCURATE * min(errors)
    return [replace(plan, over_budget=error > limit) for plan, error in zip(found, errors, strict=True)]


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
    out_dtype = fields.get("out_dtype") or request.a.dtype
    out_moves = placing.moves(shape, roles, out, mesh.shape)
    regroups_result = request.result_becomes_rows or not all(is_aligned(move, mesh.shape) for move in out_moves)
    late = (
        PARTIAL in roles
        or (request.bias is not None and math.prod(b[:-2]) > 1)
        or (is_block_float(out_dtype) and regroups_result)
    )
    # A result is rounded to a block format only once, when it is complete and has its final form.
    sum_dtype = WIDE_DTYPE if late and is_block_float(out_dtype) else out_dtype
    bias_at = tuple(dim if dim == -1 else None for dim in (out if late else roles))
    wanted = {"a": (request.a, a_at), "b": (request.b, b_at)}
    if request.bias:
        wanted["bias"] = (request.bias, bias_at)
    needed = {name: _moves_to(mesh, operand, target) for name, (operand, target) in wanted.items()}
    if not mesh.fabric and any(move.kind != "partition" for each in (*needed.values(), out_moves) for move in each):
        return

    moves: dict[str, Moves] = {"bias": ()}
    dtypes: dict[str, str] = {}
    preparing: list[Step] = []
    for name, (operand, target) in wanted.items():
        dtypes[name] = exact_dtype(mesh, operand, target)
        preparing += _conversions(mesh, name, operand, dtypes[name])
        moves[name], steps = _all_costed(mesh, name, needed[name], dtypes[name])
        preparing += steps
    widens = any(dtypes[name] != operand.dtype for name, (operand, _) in wanted.items())
    as_moved = request._replace(a=request.a._replace(dtype=dtypes["a"]), b=request.b._replace(dtype=dtypes["b"]))

    after = [request.bias and "add the bias", fields.get("activation"), sum_dtype != out_dtype and "typecast"]
    finishing = [_copy(mesh.chip, str(name), local_out, sum_dtype) for name in after if name and late]
    later_error = _later_error(request, roles, sum_dtype) if late else 0.0
    fields |= {"out_dtype": sum_dtype, "bias": "" if late else dtypes.get("bias", "")}
    fields |= {"activation": ""} if late else {}
    if widens and fields.get("open_precision"):
        fields["fidelity"] = ""  # The plain call's fidelity follows the dtypes.
    for route in routes(a, b, request.a.transposed, _may_swap(request, out_dtype)):
        reshaped = route.swapped or (route.a.shape, route.b.shape) != (a, b)
        memories = {
            "a_mem": DRAM if moves["a"] or route.a.shape != a else request.a.memory,
            "b_mem": DRAM if moves["b"] or route.b.shape != b else request.b.memory,
            "out_mem": DRAM if out_moves or reshaped or late else fields.get("out_mem", DRAM),
        }
        is_one_matmul = mesh.shape == (1, 1) and not late and not route.swapped
        allowed = None if is_one_matmul or request.has_other_tiles else _budget(request)
        local_limit = None if allowed is None else limits.room(allowed.limit, later_error)
        try:
            decision = _local(as_moved, route, fields | memories, local_limit)
        except AccuracyError as error:
            raise AccuracyError(str(error), math.hypot(error.best_error, later_error)) from None

        in_fp32 = bool(as_computed(decision.problem, decision.config).fp32_dest_acc)
        sums = [part for move in out_moves for part in _as_summed(mesh, move, in_fp32)]
        out_configs, out_steps = _all_costed(mesh, "out", sums, sum_dtype)
        before = [
            _copy(mesh.chip, f"repeat {n}", s.shape, dtypes[n])
            for n, s in (("a", route.a), ("b", route.b))
            if s.is_repeated
        ]
        turn = [_copy(mesh.chip, "transpose the result", local_out, sum_dtype)] * route.swapped
        decision = _with_steps(decision, (*preparing, *before, *decision.steps, *turn, *out_steps, *finishing))
        if allowed is not None:
            whole_error = math.hypot(decision.predicted_error or 0, later_error)
            decision = replace(decision, predicted_error=whole_error, plain_error=allowed.plain_error)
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
        plan = Plan(
            roles,
            a_at,
            b_at,
            bias_at,
            out,
            moves | {"out": out_configs},
            route,
            decision,
            late,
            dtypes,
            widens=widens,
            local_limit=local_limit,
            over_budget=allowed is not None and not allowed.admits(decision),
        )
        yield plan
        if allowed is not None:
            yield from _fused(request, plan, allowed, later_error)


def _may_swap(request: Request, out_dtype: str) -> bool:
    """Tell whether the transposed product gives the same numbers.

    Fidelity treats the two operands differently, and transposing a block float would round it again.
    """
    has_block_floats = is_block_float(request.a.dtype) or is_block_float(out_dtype)
    return request.a.dtype == request.b.dtype and not (request.bias or has_block_floats or request.has_other_tiles)


def _moves_to(mesh: Mesh, operand: Operand, target: Placement) -> list[Move]:
    """Return the moves on the device. A host operand needs none, since it is uploaded as the plan wants it."""
    return placing.moves(operand.shape, operand.placement, target, mesh.shape) if operand.placement else []


def exact_dtype(mesh: Mesh, operand: Operand, target: Placement) -> str:
    """Return a dtype in which the operand keeps its values on the way to another placement.

    That is its own, unless it is a block float that is cut or joined inside a tile.
    """
    if not is_block_float(operand.dtype) or operand.rounded_on_upload:
        return operand.dtype
    if operand.placement is None:
        # The host cuts between rows exactly. Cutting a row changes which values share an exponent.
        parts = placing.cuts(target, -1, mesh.shape)
        keeps_blocks = parts == 1 or operand.shape[-1] % (parts * TILE) == 0
    else:
        keeps_blocks = all(is_aligned(move, mesh.shape) for move in _moves_to(mesh, operand, target))
    return operand.dtype if keeps_blocks else WIDE_DTYPE


def _conversions(mesh: Mesh, name: str, operand: Operand, dtype: str) -> list[Step]:
    """Return the copies that a device operand goes through before any collective."""
    if operand.placement is None:
        return []
    shape = placing.even_share(operand.shape, operand.placement, mesh.shape)
    steps = []
    if operand.has_extra_padding:
        steps.append(_copy(mesh.chip, f"trim the padding of {name}", shape, operand.dtype))
    if dtype != operand.dtype:
        steps.append(_copy(mesh.chip, f"typecast {name} to {dtype}", shape, dtype))
    return steps


def _as_summed(mesh: Mesh, move: Move, in_fp32: bool) -> list[Move]:
    """Return the moves that make this one safely, and that add in fp32 if the product does.

    `ttnn.all_reduce` takes no compute config, and hangs along a long axis, so then its parts are run one by one.
    """
    if move.kind == "reduce_scatter":
        return [move._replace(fp32_acc=in_fp32)]
    chips = mesh.shape[move.axis]
    if move.kind != "all_reduce" or not (in_fp32 or chips >= collective.ALL_REDUCE_HANGS_AT):
        return [move]
    for dim in range(-1, -len(move.full) - 1, -1):
        scatter = Move("reduce_scatter", move.axis, dim, move.full, in_fp32)
        if move.full[dim] % chips == 0 and is_aligned(scatter, mesh.shape):
            return [scatter, Move("all_gather", move.axis, dim, move.full)]
    return [move._replace(kind="gather_and_sum", fp32_acc=True)]


def _later_error(request: Request, roles: Placement, sum_dtype: str) -> float:
    """Model the error of the steps after the local matmul, in a plan that finishes late."""
    fields = dict(request.fields)
    sizes = [size for size, role in zip(request.mesh.shape, roles, strict=True) if role == PARTIAL]
    errors = [limits.sum_error(chips, sum_dtype) for chips in sizes]
    errors += [accuracy.ROUNDING[sum_dtype] for step in (request.bias, fields.get("activation")) if step]
    if (out_dtype := fields.get("out_dtype") or request.a.dtype) != sum_dtype:
        errors.append(accuracy.ROUNDING[out_dtype])
    return math.hypot(*errors)


class _Budget(NamedTuple):
    """The errors that the plans of one product are held to."""

    plain_error: float
    limit: float
    unavoidable_error: float
    """That of a sum over chips which plain ttnn would need too. It is forgiven if the limit leaves it no room."""

    def admits(self, decision: Decision) -> bool:
        return (decision.predicted_error or 0) <= math.hypot(self.limit, self.unavoidable_error)


def _budget(request: Request) -> _Budget:
    chip = request.mesh.chip
    whole = _on(chip, _whole(request))
    unavoidable_error = 0.0
    if whole.max_error is None and request.a.placement and request.b.placement:
        a_on_k, b_on_k = _operand_placements(request, (PARTIAL, PARTIAL))
        sum_dtype = WIDE_DTYPE if is_block_float(whole.out_dtype) else whole.out_dtype
        for axis, chips in enumerate(request.mesh.shape):
            if request.a.placement[axis] == a_on_k[axis] and request.b.placement[axis] == b_on_k[axis]:
                unavoidable_error = math.hypot(unavoidable_error, limits.sum_error(chips, sum_dtype))
    return _Budget(budget.plain_error(whole, chip), budget.limit(whole, chip), unavoidable_error)


def _whole(request: Request) -> Problem:
    """Return the logical product as a problem for one chip, on interleaved tensors."""
    a, b = request.a, request.b
    *batch_dims, M, N = request.shape
    K = matrix(a.shape, a.transposed)[1]
    batch = math.prod(batch_dims)
    batch_b = batch if math.prod(b.shape[:-2]) > 1 else 1
    fields: dict[str, Any] = dict(request.fields)
    fields |= {
        "a_dtype": a.dtype,
        "b_dtype": b.dtype,
        "out_mem": DRAM,
        "transpose_a": a.transposed,
        "transpose_b": b.transposed,
        "bias": request.bias.dtype if request.bias else "",
    }
    try:
        return Problem(M, K, N, batch, batch_b, **fields)
    except InputError:  # No one chip could hold it, so the measure is the plain call on one chip's rows.
        return Problem(math.ceil(M / math.prod(request.mesh.shape)), K, N, **fields)


def _with_steps(decision: Decision, steps: tuple[Step, ...]) -> Decision:
    return replace(decision, steps=steps, predicted_ns=sum(step.predicted_ns for step in steps))


def _local(request: Request, route: Route, fields: dict[str, Any], error_limit: float | None) -> Decision:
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
        swapped = Problem(N, K, M, counts[1], 1, b.dtype, a.dtype, **fields)
        return _decide("matmul", _on(chip, swapped), chip, error_limit)
    problem = Problem(
        M, K, N, counts[0], counts[1], a.dtype, b.dtype, transpose_a=a.transposed, transpose_b=b.transposed, **fields
    )
    problem = _on(chip, problem)
    if request.has_other_tiles:
        return left_to_ttnn(problem, chip)
    decision = _decide("matmul", problem, chip, error_limit)
    shards_may_hang = chip.arch == WORMHOLE and N > WORMHOLE_MAX_DRAM_SHARDED_N
    may_shard = b.placement is None and not b.transposed and route.b.view == route.b.shape and not shards_may_hang
    if may_shard and problem.rows == 1:
        shards = str(memory_named("dram_width").spread(problem.Kt, problem.Nt, chip))
        with suppress(NoConfigError):
            sharded = _decide("matmul", replace(problem, b_mem=shards), chip, error_limit)
            is_faster = sharded.predicted_ns < (1 - SHARDED_WEIGHT_MARGIN) * decision.predicted_ns
            allowed_error = math.inf if error_limit is None else max(error_limit, decision.predicted_error or 0)
            if is_faster and (sharded.predicted_error or 0) <= allowed_error:
                return sharded
    return decision


def _on(chip: Chip, problem: Problem) -> Problem:
    """Return the problem with the fidelity that the plain call has on this chip."""
    if isinstance(problem.fidelity, ChipsChoice):
        return replace(problem, fidelity=problem.fidelity.on(chip))
    return problem


def left_to_ttnn(problem: Problem, chip: Chip) -> Decision:
    """Return the decision for operands whose tiles are not 32x32. Its time is that of the same sizes in such tiles."""
    if problem.max_error is not None:
        raise InputError("max_error= needs 32x32 tiles, the only ones whose error is modelled; leave it out")
    time_ns = math.nan
    with suppress(NoConfigError):
        time_ns = _decide("matmul", problem, chip, None).predicted_ns
    steps = (Step("matmul", time_ns),)
    return Decision(
        "matmul", problem, chip, {"family": "default"}, "default", "only 32x32 tiles are tuned", time_ns, steps
    )


@lru_cache(maxsize=1024)
def _decide(op: str, problem: Any, chip: Chip, error_limit: float | None) -> Decision:
    if error_limit is not None:
        return limits.within(_decide(op, problem, chip, None), error_limit)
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


def _all_costed(mesh: Mesh, tensor: str, moves: list[Move], dtype: str) -> tuple[Moves, list[Step]]:
    costed = [_costed(mesh, tensor, move, dtype) for move in moves]
    return tuple((move, config) for move, config, _ in costed), [step for _, _, step in costed]


def _costed(mesh: Mesh, tensor: str, move: Move, dtype: str) -> tuple[Move, Config | None, Step]:
    size, devices = tensor_bytes(move.full, dtype), mesh.shape[move.axis]
    if move.kind == "gather_and_sum":
        stack = (devices, *move.full)
        _, config, gather = _costed(mesh, tensor, Move("all_gather", move.axis, -len(stack), stack), dtype)
        time_ns = gather.predicted_ns + copy_ns(mesh.chip, size * devices / 2)  # The sum reads much and writes little.
        return move, config, Step(f"all_gather {tensor} along mesh axis {move.axis} and sum it", time_ns)
    name = (
        f"{move.kind} {tensor}{'' if move.kind == 'all_reduce' else f' on dim {move.dim}'} along mesh axis {move.axis}"
    )
    detour_ns = 0 if is_aligned(move, mesh.shape) or move.kind == "all_reduce" else 3 * copy_ns(mesh.chip, size)
    if move.kind == "partition":
        return move, None, Step(name, copy_ns(mesh.chip, size / devices) + detour_ns)
    problem = ops.get("collective").problem_type(
        size, devices, move.kind, dtype, mesh.rings[move.axis], mesh.links[move.axis]
    )
    decision = _decide("collective", problem, mesh.chip, None)
    return move, decision.config, Step(name, decision.predicted_ns + detour_ns)


def redistribution(mesh: Mesh, operand: Operand, target: Placement) -> tuple[Moves, float]:
    """The moves that give a device tensor another placement, and their time in ns."""
    found = placing.moves(operand.shape, operand.placement or REPLICATED, target, mesh.shape)
    moves, steps = _all_costed(mesh, "it", found, exact_dtype(mesh, operand, target))
    return moves, sum(step.predicted_ns for step in steps)


def _fused(request: Request, plan: Plan, allowed: _Budget, later_error: float) -> Iterator[Plan]:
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
        or plan.widens
        or dict(request.fields).get("activation")
        or settings.mode() == "off"
    ):
        return
    if kind == "matmul_reduce_scatter" and local.fp32_dest_acc:  # Its sum over chips takes no compute config.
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
    try:
        fused = picker.decide(op, problem, mesh.chip, artifact)
    except NoConfigError:
        return
    if fused.basis != "measured":
        return
    decision = replace(
        _with_steps(fused, (Step(kind, fused.measurement["time_ns"], measured=True),)),
        placements=plan.decision.placements,
        predicted_error=math.hypot(fused.predicted_error or 0, later_error),
        plain_error=allowed.plain_error,
    )
    yield replace(plan, fused=fused, decision=decision, over_budget=not allowed.admits(decision))
