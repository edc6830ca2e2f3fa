"""When a matmul and its one collective may run as one of ttnn's fused ops."""

import math

from mmtune import ops
from mmtune.errors import InputError, NoConfigError
from mmtune.ops import fused
from mmtune.ops.calls import OUT
from mmtune.ops.matmul import Problem
from mmtune.plan import placement as placing
from mmtune.plan.collectives import Collective, Kind
from mmtune.plan.product import Product
from mmtune.plan.split import Split
from mmtune.plan.steps import Local, Steps
from mmtune.selector import picker, settings
from mmtune.selector.decision import Decision


def measured_pick(product: Product, split: Split, local: Problem) -> Decision | None:
    """Return the pick of the fused op that does this split's work, if this build has timed exactly that."""
    request = product.request
    mesh = request.mesh
    is_one_ring = 1 in mesh.shape and any(mesh.rings)
    if not is_one_ring or request.bias or request.activation or product.has_other_tiles or settings.mode() == "off":
        return None
    problem = _fused_problem(product, split, local)
    artifact = settings.artifact_for("fused", mesh.chip.arch)
    if problem is None or artifact is None or not artifact.winners_for(problem, mesh.chip):
        return None
    try:
        decision = picker.decide(ops.get("fused"), problem, mesh.chip, artifact)
    except NoConfigError:
        return None
    return decision if decision.basis == "measured" else None


def write(steps: Steps, product: Product, split: Split, decision: Decision, a: Local, b: Local) -> Local:
    """Add the step of a fused op's pick."""
    problem: fused.Problem = decision.problem
    a = steps.reshaped(a, (1, 1, *a.shape[-2:]))
    b = steps.reshaped(b, (1, 1, *b.shape[-2:]))
    steps.add(fused.lines(problem, decision.chip, decision.config, a.variable, b.variable))
    steps.end_step(problem.kind, decision.measurement["time_ns"], measured=True)
    shape = placing.even_share(product.shape, split.out, steps.mesh.shape)
    return steps.reshaped(Local(OUT, OUT, (1, 1, *shape[-2:]), split.local_out_dtype), shape)


def _fused_problem(product: Product, split: Split, local: Problem) -> fused.Problem | None:
    kind = _kind(split)
    if kind is None or (local.a_dtype, local.b_dtype) != (product.a.dtype, product.b.dtype):
        return None
    if kind == "matmul_reduce_scatter" and local.fp32_dest_acc:  # Its sum over chips takes no compute config.
        return None
    try:
        problem = fused.Problem(
            local.M,
            local.K,
            local.N,
            devices=math.prod(product.request.mesh.shape),
            kind=kind,
            a_dtype=local.a_dtype,
            b_dtype=local.b_dtype,
            out_dtype=local.out_dtype,
            fidelity=local.fidelity,
            fp32_dest_acc=local.fp32_dest_acc,
            packer_l1_acc=local.packer_l1_acc,
        )
    except InputError:  # The fused op doesn't take these sizes.
        return None
    says_it_all = problem.local("") == local.with_fixed_precision()
    return problem if says_it_all else None


def _kind(split: Split) -> str | None:
    """Name the fused op that matches the split's collectives, of which there must be only one."""
    on_a = split.shares["a"].collectives
    if split.shares["b"].collectives:
        return None
    if _is_one_on_columns(on_a, Kind.ALL_GATHER) and not split.out_collectives:
        return "all_gather_matmul"
    if _is_one_on_columns(split.out_collectives, Kind.REDUCE_SCATTER) and not on_a:
        return "matmul_reduce_scatter"
    return None


def _is_one_on_columns(found: list[Collective], kind: Kind) -> bool:
    return [(each.kind, each.dim) for each in found] == [(kind, -1)]
