"""The runtime for any op: `mmtune.select`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from mmtune import ops
from mmtune.errors import InputError
from mmtune.measure import tune
from mmtune.ops.chip import CPU, chip_of
from mmtune.runtime import record
from mmtune.selector import settings
from mmtune.selector.decision import Decision


@dataclass
class Selected:
    """An op with its pick for one problem. Call it with the operands."""

    decision: Decision
    device: Any
    run: Callable[..., Any] = field(init=False)

    def __post_init__(self) -> None:
        self._record_to = settings.record_path()
        self.run = ops.get(self.decision.tuned_op).launcher(self.decision.problem, self.decision.config, self.device)

    def __call__(self, *operands: Any) -> Any:
        d, op = self.decision, ops.get(self.decision.tuned_op)
        if not op.on_host and (chip := chip_of(self.device)) != d.chip and op.broken_rules(d.problem, chip, d.config):
            self.decision = tune.decide(op, d.problem, chip, self.device)  # L1 has filled since
            self.__post_init__()
        if self._record_to:
            record.count(self._record_to, op.name, d.problem)
        return self.run(*operands)


def select(op: str, *sizes: int, device: Any = None, **fields: Any) -> Selected:
    """Pick a config for a problem of any registered op, given as the op's `Problem` takes it."""
    found = ops.get(op)
    if device is None and not found.on_host:
        raise InputError(f"{op} runs on a device; pass device=")
    chip = CPU if found.on_host else chip_of(device)
    return Selected(
        tune.decide(found, found.concrete(found.problem_type(*sizes, **fields), chip), chip, device), device
    )
