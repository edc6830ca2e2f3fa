"""Run everything that needs a card, and write a report to attach to a bug: `make card-check`."""

import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from mmtune.errors import InputError
from mmtune.files import write_atomically
from mmtune.ops.chip import MESH_SHAPES, board_named
from mmtune.ops.collective import KINDS
from mmtune.runtime.timers import has_profiler
from mmtune.sweep.supervisor import Target, detected_board, has_card

WORK = Path("build/card-check")
TIMEOUT_S = 3600
MMTUNE, PYTEST = [sys.executable, "-m", "mmtune"], [sys.executable, "-m", "pytest", "-q", "--card"]


def steps(board):
    def sweep(spec, timer):
        options = ["--board", board, "--timer", timer, "--effort", "quick", "--max-configs", "4"]
        return [*MMTUNE, "sweep", str(spec), *options, "--out", f"{WORK}/{timer}"]

    tests = [*PYTEST, "--board", board, "-m", "card"]
    yield "doctor", [*MMTUNE, "doctor"]
    yield "reset", Target(board, "trace").reset()
    yield "values, the gate, traces and tune mode", [*tests, "--mesh", "1x1", "tests/test_sim.py"]
    yield "trace timer", sweep("sweeps/smoke.toml", "trace")
    if has_profiler():
        yield "profiler timer", sweep("sweeps/smoke.toml", "profiler")
    yield "training", [*MMTUNE, "train", f"{WORK}/trace", "--out", f"{WORK}/model"]
    yield "verify", [*tests, "tests/test_search.py"]
    yield "a real model", [sys.executable, "examples/gpt2/run.py", "--board", board]
    if board in MESH_SHAPES:
        yield "meshes", [*tests, "tests/test_mesh.py"]
        line = f'op = "collective"\n[[problems]]\nkind = {list(KINDS)}\nshapes = [[1048576, {MESH_SHAPES[board][1]}]]\n'
        write_atomically(WORK / "collectives.toml", line)
        yield "collectives", sweep(WORK / "collectives.toml", "trace")
    if board == "t3k":
        yield "rings and the fused ops", [*tests, "--fabric", "ring", "tests/test_mesh.py"]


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
