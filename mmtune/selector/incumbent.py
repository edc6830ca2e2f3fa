"""Judge a pick against the config that a program already has. The program's stays unless it is clearly beaten."""

from dataclasses import dataclass

from mmtune import ops
from mmtune.ops import Config
from mmtune.ops.base import to_json
from mmtune.selector import ranker, settings, uncertainty
from mmtune.selector.artifact import Artifact
from mmtune.selector.decision import Decision

ERROR_FACTOR = 1.15
"""A replacement's modelled error is at most this many times the incumbent's. Up to 1.3 is room for that model."""


@dataclass(frozen=True)
class Incumbent:
    """A program's own config, as the models see it."""

    config: Config
    predicted_ns: float
    spread: float
    error: float | None

    @property
    def error_limit(self) -> float | None:
        """Return the largest modelled error that a replacement may have."""
        return None if self.error is None else ERROR_FACTOR * self.error


@dataclass(frozen=True)
class Verdict:
    """Whether a pick may replace an incumbent, and why."""

    replaces: bool
    reason: str
    gain_ns: float = 0
    """The modelled time that the pick saves. It is zero if the pick is ruled out, or was measured to save none."""


def modelled(decision: Decision, config: Config, artifact: Artifact | None = None) -> Incumbent:
    """Model another config on a decision's problem. It is given the time of the decision's other steps too."""
    op = ops.get(decision.tuned_op)
    problem = decision.problem
    chip = decision.chip
    artifact = artifact or settings.artifact_for(op.name, chip.arch) or ranker.untrained(op, chip.arch)
    candidate = op.table(problem, chip, [config])
    ranking = ranker.rank(op, artifact, problem, chip, candidate)
    errors = op.error(problem, chip, candidate)
    other_steps_ns = sum(step.predicted_ns for step in decision.steps if step.name != decision.op)
    return Incumbent(
        config=op.decode(candidate.row(0) | {"is_default": 0}),
        predicted_ns=float(ranking.time_ns[0]) + other_steps_ns,
        spread=float(ranking.spread[0]),
        error=None if errors is None else float(errors[0]),
    )


def judge(decision: Decision, incumbent: Incumbent) -> Verdict:
    """Let a pin decide, then a sweep that timed both, and then the predictions if their ranges are apart."""
    if decision.config == incumbent.config:
        return Verdict(False, "its config is the pick")
    if incumbent.error_limit is not None and (decision.predicted_error or 0) > incumbent.error_limit:
        return Verdict(False, "no other config is as accurate as its own")

    gain_ns = max(incumbent.predicted_ns - decision.predicted_ns, 0)
    if decision.basis == "pinned":
        return Verdict(True, "the pick is pinned", gain_ns)
    for timed in decision.measurement.get("incumbents", ()):
        if to_json(timed["config"]) != to_json(incumbent.config):
            continue
        if timed["beaten"]:
            return Verdict(True, "the pick was measured faster", gain_ns)
        return Verdict(False, "a sweep found nothing faster that is within the error budget")

    _, slowest_pick_ns = decision.predicted_range_ns
    fastest_incumbent_ns, _ = uncertainty.time_range(incumbent.predicted_ns, incumbent.spread)
    if slowest_pick_ns < fastest_incumbent_ns:
        return Verdict(True, "the pick is predicted faster by more than the uncertainty", gain_ns)
    if gain_ns:
        return Verdict(False, "the gain is within the uncertainty; a sweep would settle it", gain_ns)
    return Verdict(False, "nothing is predicted to be faster")
