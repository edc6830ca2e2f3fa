"""Commands about boards."""

import os
import signal
import subprocess
from typing import Annotated

import typer

from mmtune import mock as mock_boards
from mmtune.cli.common import Board, say
from mmtune.errors import InputError

_KILLED_BY_SIGNAL = 128
"""A shell reports a program that a signal ended as this plus the signal's number."""


def mock(
    command: Annotated[list[str], typer.Argument(help="The program and its arguments.")],
    board: Board,
    dispatch: Annotated[
        str | None, typer.Option(help="eth or worker, if the program does not use ttnn's default dispatch cores.")
    ] = None,
) -> None:
    """Run any ttnn program on a mock board. Values read back are zeros."""
    environment = dict(os.environ) | mock_boards.environment(board, dispatch)
    try:
        child = subprocess.Popen(command, env=environment)
    except OSError as error:
        raise InputError(f"can't run {command[0]!r} ({error.strerror}); give a program after `--`") from None
    say(mock_boards.NOTICE.format(board))
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The terminal sends it to the child too.
    signal.signal(signal.SIGTERM, lambda *_: child.terminate())
    code = child.wait()
    if code < 0:
        signal_number = -code
        raise typer.Exit(_KILLED_BY_SIGNAL + signal_number)
    raise typer.Exit(code)
