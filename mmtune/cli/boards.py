"""Commands about boards."""

import os
import signal
import subprocess
from typing import Annotated

import typer

from mmtune import mock as mock_boards
from mmtune.cli.common import Board, say
from mmtune.errors import InputError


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
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the terminal sends it to the child too
    signal.signal(signal.SIGTERM, lambda *_: child.terminate())
    code = child.wait()
    raise typer.Exit(code if code >= 0 else 128 - code)
