"""A decision: what will run, and what that rests on."""

from dataclasses import dataclass, field
from typing import Any, Literal

from mmtune import ops
from mmtune.ops import Chip, Config

Basis = Literal["measured", "predicted", "default"]


@dataclass(frozen=True)
class Step:
    name: str
    predicted_ns: float
    measured: bool = False
    """Otherwise the time is modelled."""


@dataclass(frozen=True)
class Decision:
    tuned_op: str
    problem: Any
    chip: Chip
    config: Config
    basis: Basis
    reason: str
    predicted_ns: float
    """The modelled device time of all the steps, whatever the basis."""
    steps: tuple[Step, ...] = ()
    extrapolating: bool = False
    """No timed problem is near this one, so the pick leans on the cost model alone."""
    bottleneck: str = ""
    runners_up: tuple[tuple[Config, float], ...] = ()
    """Configs and their modelled times in ns."""
    measurement: dict[str, Any] = field(default_factory=dict)
    """For a measured pick: time_ns, noise, timed, space_size and ties."""
    placements: dict[str, str] = field(default_factory=dict)
    """On a mesh: how a, b and out lie along each axis during and after the product. The problem is one chip's."""
    predicted_error: float | None = None
    """The modelled relative L2 error of the result. None if the op has no error model."""
    plain_error: float | None = None
    """The same for the plain ttnn call."""

    @property
    def op(self) -> str:
        """The ttnn function that runs the config."""
        return ops.get(self.tuned_op).function(self.config)

    @property
    def family(self) -> str:
        return str(self.config.get("family", self.tuned_op))

    @property
    def code(self) -> str:
        """ttnn code to paste. Of a plan with several steps, it is the product's alone, and says so."""
        note = f"# One step of: {'; '.join(step.name for step in self.steps)}\n" if len(self.steps) > 1 else ""
        return note + ops.get(self.tuned_op).code(self.problem, self.chip, self.config)

    def to_json(self) -> dict[str, Any]:
        return {
            "problem": vars(self.problem),
            "chip": vars(self.chip),
            **{name: getattr(self, name) for name in ("op", "family", "config", "basis", "reason", "predicted_ns")},
            "predicted_error": self.predicted_error,
            "plain_error": self.plain_error,
            "predicted_is": "modelled",
            "measurement": self.measurement or None,
            "extrapolating": self.extrapolating,
            "bottleneck": self.bottleneck,
            "placements": self.placements,
            "steps": [vars(step) for step in self.steps],
            "runners_up": [{"config": config, "predicted_ns": time_ns} for config, time_ns in self.runners_up],
            "code": self.code,
        }
