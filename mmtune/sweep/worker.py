"""The process that holds the device. It answers one request at a time, and may hang or die at any of them."""

import ctypes
import json
import signal
import sys
from contextlib import ExitStack
from multiprocessing.connection import Connection
from typing import Any

from mmtune import ops
from mmtune.errors import InputError, first_line
from mmtune.ops.chip import CPU, chip_of, stand_in
from mmtune.ops.device import open_board
from mmtune.ops.tensors import fill_l1
from mmtune.runtime.bench import Bench
from mmtune.runtime.timers import TRACE_REGION_BYTES

_PR_SET_PDEATHSIG = 1


class Server:
    def __init__(self) -> None:
        self.stack = ExitStack()
        self.device: Any = None
        self.bench: Bench | None = None
        self.ballast: Any = None

    def open(self, board: str, shape: list[int], fabric: str | None, traces: bool) -> dict[str, Any]:
        if board == CPU.board:
            return vars(CPU)
        options = {"trace_region_size": TRACE_REGION_BYTES} if traces else {}
        self.device = self.stack.enter_context(open_board(board, (shape[0], shape[1]), fabric, **options))
        return vars(chip_of(self.device))

    def load(self, op: str, problem: dict[str, Any], pressure: float) -> dict[str, Any]:
        self.bench = self.ballast = None  # its operands go before the next ones come
        if self.device is not None:
            self.device.clear_program_cache()  # cached programs hold their kernels in the device's DRAM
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


def main() -> None:
    # A worker that hangs in the driver would outlive a killed sweep, and keep the card.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    connection, server = Connection(int(sys.argv[1])), Server()
    with server.stack:
        while True:
            try:
                method, arguments = json.loads(connection.recv_bytes())
            except (EOFError, ConnectionError):
                server.bench = server.ballast = None
                return
            try:
                reply = ["ok", getattr(server, method)(*arguments)]
            except InputError as error:
                reply = ["bad input", str(error)]
            except Exception as error:
                reply = ["error", first_line(error)]
            connection.send_bytes(json.dumps(reply).encode())


if __name__ == "__main__":
    main()
