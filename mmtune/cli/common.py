"""What the commands share. Results go to stdout, and all else to stderr."""

import json
import math
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from mmtune.ops.chip import BOARDS

T = TypeVar("T")
BOARD_NAMES = f"One of {', '.join(BOARDS)}."
Board = Annotated[str, typer.Option(help=BOARD_NAMES)]
Data = Annotated[list[Path], typer.Argument(help="Folders that `sweep` or `import` wrote.")]
ArtifactFile = Annotated[Path | None, typer.Option("--artifact", help="Use this artifact, not the one that ships.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
OpName = Annotated[str | None, typer.Option("--op", help="The op, if it is not matmul.")]


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=1))


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Cells are never read as markup."""
    table = Table(title=Text(title, "bold"), title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False)
    for name in header:
        table.add_column(Text(name), overflow="fold")
    for row in rows:
        table.add_row(*map(Text, row))
    Console(width=None if sys.stdout.isatty() else 200).print(table)


def microseconds(time_ns: float | None) -> str:
    return "" if time_ns is None or math.isnan(time_ns) else f"{time_ns / 1e3:,.1f} us"


def duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def progress(items: Iterable[T], what: str, total: int) -> Iterator[T]:
    """A line with the time left, now and then. Plain lines suit a log as well as a terminal."""
    first = last = time.monotonic()
    for done, item in enumerate(items, 1):
        yield item
        now = time.monotonic()
        first = now if done == 1 else first  # the first item pays for starting up, so it is left out of the rate
        if now - last > 5 and done < total:
            left = f", about {duration((now - first) / (done - 1) * (total - done))} left" if done > 1 else ""
            say(f"{done:,}/{total:,} {what}{left}")
            last = now
