"""Keep a worker on the device through hangs and crashes."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

from mmtune import mock
from mmtune.errors import CardLostError, InputError
from mmtune.ops import Chip, Config, Op
from mmtune.ops.chip import BOARDS, CPU, require_ttnn, stand_in
from mmtune.runtime.timers import PROFILER_VARIABLES, has_profiler

UNTIMED = "none"
"""The timer of a target that runs real kernels only for their values."""
START_TIMEOUT_S = 300
LOAD_TIMEOUTS = 5
"""Loading a problem runs the baseline and an fp32 reference, so it gets this many timeouts."""
ATTEMPTS = 3
RETRY_PAUSE_S = 2
MOCK_CONFIGS = 1500
"""A mock worker is replaced after this many configs, and its kernel cache (0.3 MB each) is emptied."""


class Failure(Exception):
    def __init__(self, status: str, detail: str) -> None:
        super().__init__(detail)
        self.status, self.detail = status, detail


@dataclass(frozen=True)
class Target:
    """Where a sweep runs, and how that is looked after."""

    board: str
    timer: str
    card: str | None = None
    """As tt-smi numbers them. None is the first visible card for a one-card board, and all for a larger one."""
    reset_command: str | None = None
    timeout_s: float = 120
    dispatch: str | None = None

    @property
    def cards(self) -> str:
        return self.card or (",".join(visible_cards()) if self.takes_all_cards else (visible_cards() or ["0"])[0])

    @property
    def takes_all_cards(self) -> bool:
        return self.board in ("t3k", "galaxy")

    def reset(self) -> list[str]:
        """The command as words. It is never given to a shell."""
        on_card = self.timer in ("trace", "profiler", UNTIMED) and not stand_in()
        command = ("tt-smi -r {card}" if on_card else "") if self.reset_command is None else self.reset_command
        try:
            words = [word.replace("{card}", self.cards) for word in shlex.split(command)]
        except ValueError as error:
            raise InputError(f"--reset-command can't be read ({error}); check its quotes") from None
        return [word for word in words if word]


class Supervisor:
    def __init__(self, op: Op[Any], target: Target) -> None:
        self.op, self.target = op, target
        self._process: subprocess.Popen[bytes] | None = None
        self._mesh: Any = None
        self._problem: Any = None
        self._loaded = False
        self._configs = 0
        self._environment: dict[str, str] = {}
        if target.timer == "model" and not op.on_host:
            self._environment = mock.environment(target.board)
        elif not op.on_host and not stand_in():
            self._environment = {"TT_VISIBLE_DEVICES": target.cards} if target.cards else {}
            self._environment |= dict.fromkeys(PROFILER_VARIABLES, "1") if target.timer == "profiler" else {}
        if target.timer == UNTIMED:  # the values must be a pick's, and not a fallback's
            self._environment |= {"MMTUNE_STRICT": "1", "MMTUNE_MODE": "predict"}

    def chip(self, problem: Any) -> Chip:
        """The chip with nothing on it. Opens the mesh that the problem needs."""
        if self._process is None or self._mesh != self.op.mesh(problem, self.target.board):
            self.close()
            self._mesh = self.op.mesh(problem, self.target.board)
            try:
                self._start()
            except Failure as failure:
                raise CardLostError(
                    f"{self.target.board} did not open ({failure}); check it with `mmtune doctor`"
                ) from None
        return self._chip

    def load(self, problem: Any, pressure: float = 0) -> Chip:
        """Put a problem's operands on the device, and fill a share of the L1 beside them. Returns the chip as left."""
        self.chip(problem)
        self._problem, self._loaded = (problem, pressure), False
        chip = Chip(**self._supervised("load", self.op.name, vars(problem), pressure, timeouts=LOAD_TIMEOUTS))
        self._loaded = True
        return chip

    def check(self, config: Config) -> None:
        """Raises Failure unless the config is accepted and, where there are values, right."""
        self._configs += 1
        if self.target.timer == "model" and self._configs % MOCK_CONFIGS == 0 and not self.op.on_host:
            self.close()
            shutil.rmtree(self._environment["TT_METAL_CACHE"], ignore_errors=True)
        self._reload()
        status, detail = self._supervised("check", config)
        if status == "wrong":
            self._loaded = False  # it may have written over the operands
        if status != "ok":
            raise Failure(status, detail)

    def time(self, config: Config, samples: int) -> list[float]:
        self._reload()
        return list(self._supervised("time", config, self.target.timer, samples))

    def request(self, method: str, *arguments: Any) -> Any:
        """Call a method of the worker's `Server`. Raises Failure if it raises, hangs or dies."""
        return self._supervised(method, *arguments)

    def _reload(self) -> None:
        if not self._loaded:
            try:
                self.load(*self._problem)
            except Failure as failure:  # no fault of the next config
                raise CardLostError(
                    f"a problem that loaded before no longer does ({failure}); reset the card"
                ) from None

    def _supervised(self, method: str, *arguments: Any, timeouts: int = 1) -> Any:
        try:
            return self._ask(method, *arguments, timeout_s=self.target.timeout_s * timeouts)
        except Failure as failure:
            if failure.status in ("hang", "crash"):
                self.close(kill=True)
            raise

    def recover(self) -> None:
        """After a hang or a crash: reset the card and start a new worker. Does nothing if the worker is well."""
        if self._process is not None:
            return
        for attempt in range(ATTEMPTS):
            try:
                self.reset()
                self._start()
            except Failure as failure:
                cause = failure.detail
                time.sleep(RETRY_PAUSE_S * attempt)
            else:
                return
        raise CardLostError(
            f"the card did not come back after {ATTEMPTS} resets ({cause}); "
            "power-cycle it, then run the same command to resume"
        )

    def reset(self) -> None:
        if not (command := self.target.reset()):
            return
        try:
            done = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=2, timeout=START_TIMEOUT_S, check=False)
        except (OSError, subprocess.TimeoutExpired) as error:
            raise Failure("crash", f"`{shlex.join(command)}` did not run: {error}") from None
        if done.returncode:
            raise Failure("crash", f"`{shlex.join(command)}` exited with {done.returncode}")

    def _start(self) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "mmtune.sweep.worker", str(theirs.fileno())],
                env=dict(os.environ) | self._environment,
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=2,  # ttnn logs to stdout, which is for results
                start_new_session=True,  # Ctrl-C is for the sweep to handle
            )
        try:
            found = self._ask(
                "open", self.target.board, *self._mesh, self.target.timer == "trace", timeout_s=START_TIMEOUT_S
            )
        except BaseException:
            self.close(kill=True)
            raise
        self._chip = Chip(**found)

    def _ask(self, method: str, *arguments: Any, timeout_s: float) -> Any:
        assert self._process is not None
        try:
            self._connection.send_bytes(json.dumps([method, arguments]).encode())
            if not self._connection.poll(timeout_s):
                raise Failure("hang", f"no answer in {timeout_s:g} s")
            outcome, value = json.loads(self._connection.recv_bytes())
        except (EOFError, ConnectionError):
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(10)
            code = self._process.returncode or 0
            how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with {code}"
            raise Failure("crash", f"the worker {how}") from None
        if outcome == "bad input":
            raise InputError(value)
        if outcome == "error":
            raise Failure("refused", value)
        return value

    def close(self, kill: bool = False) -> None:
        process, self._process, self._loaded = self._process, None, False
        if process is None:
            return
        self._connection.close()
        with suppress(subprocess.TimeoutExpired):
            process.wait(0 if kill else 30)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # with any compilers that it started
        with suppress(subprocess.TimeoutExpired):
            process.wait(30)


def detected_board() -> str:
    """The card's board, asked of ttnn in a process of its own so that this one never holds the card."""
    if stand_in() or not has_card():
        raise InputError("there is no card to detect; name a --board (in make, BOARD=), and sweep with --timer model")
    require_ttnn()
    ask = "import ttnn; print('board', ttnn.cluster.get_cluster_type().name)"
    done = subprocess.run(
        [sys.executable, "-c", ask], capture_output=True, text=True, check=False, timeout=START_TIMEOUT_S
    )
    found = re.search(r"^board (\w+)$", done.stdout, re.MULTILINE)
    if not found or (board := found[1].lower().partition("_")[0]) not in BOARDS:
        raise InputError(f"ttnn reports {found[1] if found else 'no board'}; name the nearest --board")
    return board


def visible_cards() -> list[str]:
    """Those that TT_VISIBLE_DEVICES confines this process to, if it does. The others may be someone else's."""
    return os.environ.get("TT_VISIBLE_DEVICES", "").replace(",", " ").split()


def card_count() -> int:
    present = len(list(Path("/dev/tenstorrent").glob("[0-9]*")))
    return min(present, len(visible_cards()) or present)


def has_card() -> bool:
    return card_count() > 0


def check_target(op: Op[Any], target: Target) -> None:
    """Refuse, before anything starts, a sweep that can't work or whose times would be taken for a card's."""
    if op.on_host != (target.board == CPU.board) or (target.timer == "wall") > op.on_host:
        needs = "--board cpu --timer wall" if op.on_host else f"a board such as {next(iter(BOARDS))}, and --timer trace"
        raise InputError(f"{op.name} can't run on {target.board} with the {target.timer} timer; use {needs}")
    if target.timer not in ("trace", "profiler"):
        return
    if op.on_host:
        raise InputError(f"{op.name} runs on the host; use --timer wall")
    require_ttnn()
    if found := stand_in():
        raise InputError(
            f"--timer {target.timer} on a {found} would store made-up times as measured; use --timer model"
        )
    if not has_card():
        raise InputError("there is no Tenstorrent card in /dev/tenstorrent; use --timer model, or run this on a card")
    if target.timer == "profiler" and not has_profiler():
        raise InputError("this ttnn has no device profiler; use --timer trace, or build tt-metal with Tracy")
    check_reset_command(target)


def check_reset_command(target: Target) -> None:
    if (command := target.reset()) and not shutil.which(command[0]):
        raise InputError(f"the reset command {command[0]} is not installed; install it, or give --reset-command")
