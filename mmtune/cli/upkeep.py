"""doctor and retrain: what a new ttnn has made stale, and how to refresh it."""

from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from mmtune import __version__, ops
from mmtune.cli.common import ArtifactFile, AsJson, print_json, progress
from mmtune.cli.sweep import AnyBoard, Card, Reset, Timeout, Timer
from mmtune.errors import InputError
from mmtune.ops.chip import BOARDS, board_named, require_ttnn, stand_in, ttnn_version
from mmtune.runtime import settings
from mmtune.runtime.artifact import Artifact


def doctor(board: AnyBoard = None, artifact: ArtifactFile = None, as_json: AsJson = False) -> None:
    """Show the board, the ttnn build, the usable timers, and whether an artifact is stale."""
    from mmtune.runtime.timers import has_profiler
    from mmtune.sweep.supervisor import detected_board, has_card

    op, on_card = ops.get("matmul"), bool(ttnn_version()) and has_card() and not stand_in()
    board = board or (detected_board() if on_card else None)
    timers = (
        ["replay"]
        + ["model"] * bool(ttnn_version())
        + ["trace"] * on_card
        + ["profiler"] * (on_card and has_profiler())
    )
    findings = {
        "mmtune": __version__,
        "ttnn": op.fingerprint() or "not installed; the `ttnn` extra adds it, on Python 3.10 or 3.12",
        "board": board if on_card else f"no card; ttnn runs on a {stand_in()}" if stand_in() else "no card",
        "timers": ", ".join(timers),
    }
    named = [settings.artifact_at(path) for path in ([artifact] if artifact else settings.named_paths())]
    changes = {}
    for name in dict.fromkeys([*([] if artifact else [op.name]), *(each.op for each in named)]):
        arches = {arch for each in named if each.op == name for arch in each.constants}
        if board and not ops.get(name).on_host:
            arches = {board_named(board).arch}
        for arch in sorted(arches or {chip.arch for chip in BOARDS.values()}):
            found, key = settings.artifact_for(name, arch, artifact), f"{f'{name} ' * (name != op.name)}{arch} artifact"
            changes[key] = _changes(found, ops.get(name).fingerprint()) if found else "there is none"
            example = board or next((each for each, chip in BOARDS.items() if chip.arch == arch), arch)
            own = " ARTIFACT=FILE SPECS=FILE" * any(found is each for each in named)
            stale = f"STALE: {changes[key]}; run `make retrain BOARD={example}{own}`"
            findings[key] = stale if changes[key] else _described(found)
    if as_json:
        print_json(findings | {"stale": any(changes.values())})
    else:
        print(*(f"{name:21} {text}" for name, text in findings.items()), sep="\n")


def _changes(artifact: Artifact, installed: str) -> str:
    if not installed or artifact.fingerprint in ("", installed):
        return ""
    (old, old_kernels), (new, new_kernels) = (text.rpartition("+")[::2] for text in (artifact.fingerprint, installed))
    version = f"ttnn went from {old} to {new}" if old != new else f"ttnn is still {new}"
    kernels = f"its {artifact.op} kernels {'have changed' if old_kernels != new_kernels else 'are the same'}"
    return f"{version} and {kernels}, so {len(artifact.winners)} measured picks now count as predictions"


def _described(artifact: Any) -> str:
    rows = artifact.provenance.get("measured_rows", 0)
    build = artifact.fingerprint or "any build"
    return f"made for {build} from {rows:,} measured rows; {len(artifact.winners)} measured picks"


def retrain(
    specs: Annotated[list[Path], typer.Argument(help="The problems to sweep.")],
    work: Annotated[Path, typer.Option(help="The folder for sweeps and the model. Keep it between runs.")],
    board: AnyBoard = None,
    artifact: Annotated[Path | None, typer.Option(help="The artifact to refresh. Default: the one that ships.")] = None,
    audit_spec: Annotated[Path | None, typer.Option(help="Problems for the rule check. Default: the specs'.")] = None,
    audit_limit: Annotated[int, typer.Option(min=1, help="About how many of them.")] = 300,
    timer: Timer = None,
    card: Card = None,
    reset_command: Reset = None,
    timeout: Timeout = 120,
) -> None:
    """After a ttnn bump: check the rules, sweep, train from the artifact, and replace it if the new one is no worse."""
    from mmtune import store
    from mmtune.learn import model, refresh
    from mmtune.sweep import audit, run, runners, spec
    from mmtune.sweep.supervisor import has_card

    loaded = [spec.load(path) for path in specs]
    op, problems = loaded[0].op, [problem for each in loaded for problem in each.problems]
    if any(each.op is not op for each in loaded):
        raise InputError("the specs are for different ops; retrain one op at a time")
    if not op.on_host:
        require_ttnn()
    target = runners.target(op, board, timer, card, reset_command, timeout)
    arch = board_named(target.board).arch
    path = artifact or settings.shipped_path(op.name, arch)
    current = settings.artifact_for(op.name, arch, path)
    assert current is not None
    print(f"{path}: {_changes(current, op.fingerprint()) or 'made for the installed build'}")

    drifted = False
    if not op.on_host:
        pool = spec.load(audit_spec).problems if audit_spec else problems
        pool = pool[:: max(1, len(pool) // audit_limit)]
        unstamped = replace(current, fingerprint="")  # its staleness has just been reported
        result = audit.audit(op, target.board, progress(pool, "problems audited", len(pool)), 0, unstamped)
        print(*result.lines(), sep="\n")
        drifted = bool(result.refused)
        if not has_card():
            print("There is no card, so only the rules were checked. The constants, the trees and the measured picks")
            print("need timings from this build, so the artifact is left as it is. Run this again on a card.")
            raise typer.Exit(drifted)

    with closing(runners.make(op, target, path)) as runner:
        for problem in progress(problems, "problems swept", len(problems)):
            run.sweep_into(work / "data", runner, problem, run.Effort())
    comparison = refresh.refreshed(op, store.read([work / "data"], op.name), current, work / "model")
    print(*comparison.lines(), sep="\n")
    if comparison.no_worse:
        current.save(work / "previous.mmtune")
        model.exported(work / "model", arch if len(current.constants) == 1 else None).save(path)
    print(
        f"{path} is replaced; the old one is {work / 'previous.mmtune'}" if comparison.no_worse else f"{path} is kept"
    )
    raise typer.Exit(drifted or not comparison.no_worse)
