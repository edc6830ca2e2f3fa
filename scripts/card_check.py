"""Run everything that needs a card, and write a report to attach to a bug: `make card-check`."""

import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from mmtune.errors import InputError
from mmtune.files import write_atomically
from mmtune.ops.chip import MESH_SHAPES, board_named
from mmtune.runtime.timers import has_profiler
from mmtune.sweep.supervisor import Target, detected_board, has_card

WORK = Path("build/card-check")
TIMEOUT_S = 3600
MMTUNE, PYTEST = [sys.executable, "-m", "mmtune"], [sys.executable, "-m", "pytest", "-q", "--card"]


def steps(board):
    sweep = [*MMTUNE, "sweep", "sweeps/smoke.toml", "--board", board, "--effort", "quick", "--max-configs", "4"]
    yield "doctor", [*MMTUNE, "doctor"]
    yield "reset", Target(board, "trace").reset()
    yield (
        "values, the gate, traces, tune mode and verify",
        [*PYTEST, "-m", "card and not mesh", "--board", board, "--mesh", "1x1"],
    )
    yield "trace timer", [*sweep, "--timer", "trace", "--out", f"{WORK}/trace"]
    if has_profiler():
        yield "profiler timer", [*sweep, "--timer", "profiler", "--out", f"{WORK}/profiler"]
    yield "training", [*MMTUNE, "train", f"{WORK}/trace", "--out", f"{WORK}/model"]
    if board in MESH_SHAPES:
        yield "meshes", [*PYTEST, "-m", "card and mesh", "--board", board]
        collectives = [*sweep[:4], "sweeps/collectives.toml", *sweep[5:]]
        yield "collectives", [*collectives, "--out", f"{WORK}/collectives"]


def run(command):
    try:
        done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, timeout=TIMEOUT_S, check=False)
    except (OSError, subprocess.TimeoutExpired) as error:
        return False, str(error)
    return done.returncode == 0, done.stdout.decode(errors="replace")[-8000:]


def main():
    if not has_card():
        raise InputError("there is no Tenstorrent card in /dev/tenstorrent; run this on a machine with one")
    board = board_named(sys.argv[1]).board if sys.argv[1:] else detected_board()
    shutil.rmtree(WORK, ignore_errors=True)
    sections, failures = [f"# mmtune card check: {board}"], 0
    for name, command in steps(board):
        print(f"{name} ...", file=sys.stderr)
        passed, output = run(command)
        failures += not passed
        indented = "".join(f"    {line}\n" for line in [f"$ {shlex.join(command)}", *output.splitlines()])
        sections.append(f"## {name}: {'passed' if passed else 'FAILED'}\n\n{indented}")
        write_atomically(WORK / "report.md", "\n\n".join(sections))
        if not passed:  # it may have left the card hung
            run(Target(board, "trace").reset())
    print(f"{failures} steps failed; the report is {WORK / 'report.md'}")
    return bool(failures)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except InputError as error:
        print(f"mmtune: {error}", file=sys.stderr)
        sys.exit(2)
