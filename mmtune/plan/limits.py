"""The error of a product that takes several steps, and the share of its budget that is left for the local matmul."""

import math
from collections.abc import Sequence

from mmtune import ops
from mmtune.ops import Config
from mmtune.ops.matmul import accuracy
from mmtune.selector import picker
from mmtune.selector.decision import Decision

TF32_ROUNDING = 0.0004
"""The relative L2 error of cutting a value to 10 mantissa bits, as the unpacker does to an fp32 term of a sum."""
NEARLY_AS_ACCURATE = 1.05
"""Where nothing is within a limit, choices this close to the least error count as equals, and the fastest wins."""


def sum_error(chips: int, dtype: str) -> float:
    """Model the relative error that adding partial sums along a line of chips brings.

    Each hop rounds a running sum. After `terms` of them, it has `terms / chips` of the result's variance.
    """
    roundings = sum(terms / chips for terms in range(2, chips + 1))
    return max(accuracy.ROUNDING[dtype], TF32_ROUNDING) * math.sqrt(roundings)


def room(limit: float, other_error: float) -> float:
    """Return the error that may be added in quadrature to `other_error` without passing the limit."""
    return math.sqrt(max(limit**2 - other_error**2, 0))


def within(decision: Decision, limit: float | None, exclude: Sequence[Config] = ()) -> Decision:
    """Return the decision if its error is within the limit, or else the fastest config whose error is.

    If there is no such config, return one of the most accurate. The problem stays as it is, so a tighter limit never
    opens the fidelity to choice as `max_error` does.
    """
    if limit is None or decision.predicted_error is None or decision.predicted_error <= limit:
        return decision
    op = ops.get(decision.tuned_op)
    problem = decision.problem
    chip = decision.chip
    candidates = picker.allowed(op, problem, chip, op.candidates(problem, chip), exclude)
    errors = op.error(problem, chip, candidates)
    assert errors is not None
    if errors.min() > limit:
        limit = NEARLY_AS_ACCURATE * float(errors.min())
    if decision.predicted_error <= limit:
        return decision
    # A measured winner is preferred to any candidate, so the ones that are over the limit have to be excluded.
    exclude = [*exclude, decision.config]
    while True:
        closer = picker.decide(op, problem, chip, among=candidates.take(errors <= limit), exclude=exclude)
        if closer.basis != "measured" or (closer.predicted_error or 0) <= limit:
            return closer
        exclude = [*exclude, closer.config]
