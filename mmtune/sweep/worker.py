"""The process that holds the device. It answers one request at a time, and may hang or die at any of them."""

import ctypes
import json
import signal
import sys
from contextlib import ExitStack
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from mmtune import ops
from mmtune.checks.differential import MATMUL, Trial
from mmtune.errors import AccuracyError, HostFaultError, InputError, first_line
from mmtune.measure import gate
from mmtune.measure.bench import Bench
from mmtune.measure.host_faults import raise_if_host_error
from mmtune.measure.timers import TRACE_REGION_BYTES
from mmtune.ops.chip import CPU, chip_of, stand_in
from mmtune.ops.device import open_board
from mmtune.ops.tensors import fill_l1
from mmtune.selector import settings

_PR_SET_PDEATHSIG = 1


class Server:
    def __init__(self) -> None:
        self.stack = ExitStack()
        self.device: Any = None
        self.bench: Bench | None = None
        self.ballast: Any = None
        self.trial: Trial | None = None

    def open(
        self, board: str, shape: list[int], fabric: str | None, traces: bool, dispatch: str | None
    ) -> dict[str, Any]:
        if board == CPU.board:
            return vars(CPU)
        options = {"trace_region_size": TRACE_REGION_BYTES} if traces else {}
        opened = open_board(board, (shape[0], shape[1]), fabric, dispatch=dispatch, **options)
        self.device = self.stack.enter_context(opened)
        return vars(chip_of(self.device))

    def unload(self) -> None:
        self.bench = self.ballast = self.trial = None

    def _make_room(self) -> None:
        """Free the last problem's operands before the next ones come."""
        self.unload()
        if self.device is not None:
            self.device.clear_program_cache()  # cached programs hold their kernels in the device's DRAM

    def load(self, op: str, problem: dict[str, Any], pressure: float) -> dict[str, Any]:
        self._make_room()
        found = ops.get(op)
        self.bench = Bench(
            found, found.problem_type(**problem), self.device, found.on_host or stand_in() != "mock board"
        )
        if found.on_host:
            return vars(CPU)
        self.ballast = fill_l1(self.device, int(pressure * chip_of(self.device).l1_bytes))
        return vars(chip_of(self.device))

    def check(self, config: dict[str, Any]) -> tuple[str, str]:
        assert self.bench is not None
        return self.bench.check(config)

    def time(self, config: dict[str, Any], timer: str, samples: int) -> list[float]:
        assert self.bench is not None
        return self.bench.time(config, timer, samples)

    def load_trial(self, problem: dict[str, Any], seed: int, artifact: str | None) -> tuple[dict[str, Any], list[str]]:
        """Make the operands of `audit --values`. Returns the chip as they leave it, and their origins."""
        self._make_room()
        settings.prefer(Path(artifact) if artifact else None)
        self.trial = Trial(MATMUL.problem_type(**problem), self.device, seed)
        return vars(chip_of(self.device)), self.trial.origins

    def explain_trial(self) -> dict[str, Any]:
        """Describe the pick, or say why the problem's max_error can't be met."""
        assert self.trial is not None
        try:
            decision = self.trial.decision()
        except AccuracyError as error:
            if not self.trial.problem.max_error:
                raise
            return {"unmet": str(error)}
        except InputError as error:  # one problem that mmtune turns down must not end the audit
            raise RuntimeError(str(error)) from None
        return {"config": decision.config, "predicted_error": decision.predicted_error}

    def run_trial(self, way: str, *arguments: Any) -> gate.Errors:
        errors: gate.Errors = getattr(self.trial, way)(*arguments)
        return errors


def _reply_to(error: Exception) -> list[str]:
    """Say whose fault an error is: the host's, the user's, or that of the config at hand."""
    try:
        raise_if_host_error(error)
    except HostFaultError as fault:
        return ["host fault", str(fault)]
    if isinstance(error, InputError):
        return ["bad input", str(error)]
    return ["error", first_line(error)]


def main() -> None:
    # A worker that hangs in the driver would outlive a killed sweep, and keep the card.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    connection, server = Connection(int(sys.argv[1])), Server()
    with server.stack:
        while True:
            try:
                method, arguments = json.loads(connection.recv_bytes())
            except (EOFError, ConnectionError):
                server.unload()
                return
            try:
                reply = ["ok", getattr(server, method)(*arguments)]
            except Exception as error:
                reply = _reply_to(error)
            connection.send_bytes(json.dumps(reply).encode())


if __name__ == "__main__":
    main()
