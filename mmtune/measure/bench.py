"""One problem on an open device: check its configs, then time them."""

from collections.abc import Callable
from functools import partial
from typing import Any

from mmtune.errors import first_line
from mmtune.measure import gate
from mmtune.measure.host_faults import raise_if_host_error
from mmtune.measure.timers import TIMERS
from mmtune.ops import Chip, Config, Op
from mmtune.ops.base import to_json
from mmtune.ops.chip import CPU, chip_of

_SEED = 1


class Bench:
    def __init__(self, op: Op[Any], problem: Any, device: Any, with_values: bool) -> None:
        """Without values, as on a mock board, a config is only checked for being accepted."""
        self.op, self.problem, self.device, self.with_values = op, problem, device, with_values
        self._calls: dict[str, Callable[[], Any]] = {}
        self._baseline: gate.Errors | str = self._run_baseline() if with_values else ""
        self.operands = op.operands(problem, device, _SEED if with_values else None)

    def chip(self) -> Chip:
        return CPU if self.op.on_host else chip_of(self.device)

    def _run_baseline(self) -> gate.Errors | str:
        """Its errors, or why there are none. It also leaves the reference, for the same values."""
        found = self.op.baseline(self.problem, self.chip())
        if found is None:
            return "no baseline config is valid"
        problem, config = found
        try:
            operands = self.op.operands(problem, self.device, _SEED)
            self._reference = self.op.reference(problem, *map(gate.to_host, operands))
            result = gate.to_host(self.op.launcher(problem, config, self.device)(*operands))
        except RuntimeError as error:
            raise_if_host_error(error)
            return f"the baseline did not run: {first_line(error)}"
        errors = gate.errors(result, self._reference)
        return errors if errors.l2 <= gate.MAX_BASELINE_ERROR else f"the baseline is itself wrong: {errors}"

    def _call(self, config: Config) -> Callable[[], Any]:
        if (key := to_json(config)) not in self._calls:
            self._calls[key] = partial(self.op.launcher(self.problem, config, self.device), *self.operands)
        return self._calls[key]

    def check(self, config: Config) -> tuple[str, str]:
        """Return the config's status (`ok`, `refused`, `inaccurate` or `wrong`) and its cause."""
        if self.with_values and isinstance(self._baseline, str):
            return "refused", self._baseline  # not "wrong", which would deny a config that may be fine
        try:
            if not self.with_values:
                self._call(config)()
                return "ok", ""
            call = self._call(config)
            result, canary_lives = (gate.to_host(call()), True) if self.op.on_host else gate.guarded(self.device, call)
        except (RuntimeError, TypeError, ValueError) as error:
            raise_if_host_error(error)
            return "refused", first_line(error)
        assert isinstance(self._baseline, gate.Errors)
        errors = gate.errors(result, self._reference)
        if not canary_lives:
            return "wrong", "it wrote past the end of its output"
        modelled_error = gate.modelled_error(self.op, self.problem, self.chip(), config)
        allowed_error = self.op.allowed_error(self.problem, max(self._baseline.l2, gate.ERROR_FLOOR))
        return gate.verdict(errors, self._baseline, modelled_error, allowed_error)

    def time(self, config: Config, timer: str, samples: int) -> list[float]:
        return TIMERS[timer].run(self.device, self._call(config), samples)
