"""sweep, import, verify and audit. Each imports what it needs, so that the others start fast."""

import json
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from mmtune.cli.common import (
    ArtifactFile,
    AsJson,
    Board,
    duration,
    microseconds,
    print_json,
    print_table,
    progress,
    say,
)
from mmtune.errors import InputError, unknown
from mmtune.files import write_atomically
from mmtune.measure.search import EFFORTS
from mmtune.ops.chip import board_named
from mmtune.selector import settings

if TYPE_CHECKING:
    from mmtune.sweep.runners import Runner
    from mmtune.sweep.spec import Spec
    from mmtune.sweep.supervisor import Target

SpecFile = Annotated[Path, typer.Argument(metavar="SPEC", help="A TOML file of problems.")]
AnyBoard = Annotated[
    str | None, typer.Option(help="n150, n300, t3k, galaxy, p100, p150, p300 or cpu. A card is detected.")
]
Timer = Annotated[str | None, typer.Option(help="trace (the default), profiler, model, replay or wall.")]
Card = Annotated[str | None, typer.Option(help="The card to use and to reset, as TT_VISIBLE_DEVICES numbers them.")]
Reset = Annotated[str | None, typer.Option(help="Run after a hang or a crash. Default: 'tt-smi -r {card}'.")]
Dispatch = Annotated[
    str | None, typer.Option(help="eth or worker: the cores that dispatch. Default: as ttnn opens the board.")
]
Timeout = Annotated[float, typer.Option(min=0.1, help="Seconds after which a config counts as hung.")]
Shard = Annotated[str, typer.Option(metavar="I/N", help="Take the Ith of N even shares of the problems.")]
Recording = Annotated[list[Path] | None, typer.Option("--replay", help="Measurements for --timer replay.")]
Noise = Annotated[float, typer.Option(min=0, max=1, help="Relative noise added to replayed times.")]


_KINDS = {"model": "modelled", "replay": "replayed"}


@contextmanager
def closing(runner: "Runner") -> Iterator["Runner"]:
    try:
        yield runner
    except BaseException:
        runner.close(kill=True)
        raise
    runner.close()


def sweep(
    spec_file: SpecFile,
    out: Annotated[Path, typer.Option(help="The folder for the Parquet files. Run again, the sweep resumes.")],
    board: AnyBoard = None,
    timer: Timer = None,
    effort: Annotated[str, typer.Option(help="quick, normal or exhaustive.")] = "normal",
    max_configs: Annotated[int | None, typer.Option(min=1, help="The most configs to try on one problem.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only count, and estimate the time.")] = False,
    shard: Shard = "1/1",
    ray: Annotated[
        str | None, typer.Option(metavar="[ADDRESS]", help="Run on a Ray cluster, or on this machine's cards.")
    ] = None,
    workers: Annotated[int | None, typer.Option(min=1, help="For a local --ray. Default: one for each card.")] = None,
    artifact: ArtifactFile = None,
    card: Card = None,
    reset_command: Reset = None,
    timeout: Timeout = 120,
    replay: Recording = None,
    noise: Noise = 0,
    dispatch: Dispatch = None,
) -> None:
    """Time candidates into Parquet."""
    from mmtune.sweep import cluster, run, runners, spec

    loaded = spec.load(spec_file)
    if effort not in EFFORTS:
        raise unknown("effort", effort, EFFORTS)
    target = runners.target(loaded.op, board, timer, card, reset_command, timeout, dispatch)
    problems, plan = run.shard(loaded.problems, shard), run.Effort(effort, max_configs, loaded.seed)
    if dry_run:
        configs, seconds = run.estimate(loaded.op, problems, board_named(target.board), target.timer, plan)
        print(
            f"{len(problems):,} problems, about {configs:,} configs, "
            f"roughly {duration(seconds)} with the {target.timer} timer"
        )
        return
    statuses, new_rows = Counter[str](), 0
    with ExitStack() as stack:
        if ray and replay:
            raise InputError("a replay needs no cards; drop --ray")
        if ray:
            model = settings.artifact_for(loaded.op.name, board_named(target.board).arch, artifact)
            cards = workers or cluster.local_workers(loaded.op, target, problems)
            outcomes = cluster.sweep(
                stack.enter_context(cluster.connected(ray, cards)), loaded.op.name, target, model, problems, plan, out
            )
        else:
            runner = stack.enter_context(closing(runners.make(loaded.op, target, artifact, replay or (), noise)))
            outcomes = (run.sweep_into(out, runner, problem, plan) for problem in problems)
        for outcome in progress(outcomes, "problems", len(problems)):
            statuses, new_rows = statuses + outcome.statuses, new_rows + outcome.new_rows
            if outcome.skipped or set(outcome.statuses) - {"ok"}:
                what = f"skipped ({outcome.skipped})" if outcome.skipped else dict(outcome.statuses)
                say(f"{outcome.problem}: {what}")
            if outcome.spread > run.NOISY:
                say(f"{outcome.problem}: the winner's samples spread by {outcome.spread:.0%}; `mmtune verify` it")
    kind = _KINDS.get(target.timer, "measured")
    print(
        f"{out}: {statuses.total():,} {kind} rows, {new_rows:,} new:",
        ", ".join(f"{n:,} {s}" for s, n in statuses.items()),
    )
    if problems and not statuses["ok"]:
        say("no config could be timed")
        raise typer.Exit(1)


def import_(
    files: Annotated[list[Path], typer.Argument(help="Measurement tables or Tracy reports, plain or gzipped.")],
    out: Annotated[Path, typer.Option(help="The folder for the Parquet files.")],
) -> None:
    """Read timings that were taken elsewhere."""
    from mmtune.importers.importer import describe, import_files

    for result in import_files(files, out):
        skipped = f"; skipped {result.skipped.total():,}: {describe(result.skipped)}" if result.skipped else ""
        print(f"{result.path}: {len(result.rows):,} measured rows, {result.added:,} new{skipped}")


def verify(
    spec_file: SpecFile,
    board: AnyBoard = None,
    timer: Timer = None,
    json_file: Annotated[Path | None, typer.Option("--json", help="Also write the table to this file.")] = None,
    artifact: ArtifactFile = None,
    card: Card = None,
    reset_command: Reset = None,
    timeout: Timeout = 120,
    replay: Recording = None,
    noise: Noise = 0,
    dispatch: Dispatch = None,
) -> None:
    """Time each pick against its neighbours. Exits with 1 if one is faster by more than the noise."""
    from mmtune.sweep import runners, spec
    from mmtune.sweep.verify import verify as verify_pick

    loaded, verdicts = spec.load(spec_file), []
    target = runners.target(loaded.op, board, timer, card, reset_command, timeout, dispatch)
    with closing(runners.make(loaded.op, target, artifact, replay or (), noise)) as runner:
        kind = _KINDS.get(target.timer, "measured")
        for problem in progress(loaded.problems, "problems", len(loaded.problems)):
            verdicts.append(verdict := verify_pick(runner, problem))
            rows = [
                [
                    f"the {verdict.basis} pick" if verdict.basis else "the pick",
                    microseconds(verdict.time_ns),
                    "",
                    "",
                    verdict.failure,
                ]
            ]
            for n in verdict.neighbours:
                gap = (
                    [f"{n.time_ns / verdict.time_ns - 1:+.1%}", f"{n.noise:.1%}"]
                    if n.time_ns and verdict.time_ns
                    else ["", ""]
                )
                rows.append(
                    [n.change, microseconds(n.time_ns), *gap, "FASTER" if n.faster else n.status.removeprefix("ok")]
                )
            print(f"{'pass' if verdict.passed else 'FAIL'}: {verdict.problem}")
            print_table("", ["config", f"{kind} time", "against the pick", "noise", ""], rows)
    passed = sum(verdict.passed for verdict in verdicts)
    print(
        f"{passed} of {len(verdicts)} picks pass, on {kind} times"
        + ": this is no proof of speed" * (kind == "modelled")
    )
    if untimed := sum(bool(verdict.failure) for verdict in verdicts):
        print(f"of those that fail, {untimed} could not be timed")
    if alone := sum(v.passed and not any(n.time_ns for n in v.neighbours) for v in verdicts):
        print(f"of those that pass, {alone} had no timed neighbour, which proves nothing")
    if json_file:
        table = [asdict(verdict) | {"passed": verdict.passed} for verdict in verdicts]
        write_atomically(json_file, json.dumps({"format": 1, "times": kind, "problems": table}, indent=1))
    raise typer.Exit(passed < len(verdicts))


def audit(
    spec_file: SpecFile,
    board: Board,
    limit: Annotated[int | None, typer.Option(min=1, help="Take only about this many of the problems.")] = None,
    as_json: AsJson = False,
    artifact: ArtifactFile = None,
    with_values: Annotated[
        bool, typer.Option("--values", help="Compare results with plain ttnn's, on a card or the simulator.")
    ] = False,
    shard: Shard = "1/1",
    card: Card = None,
    reset_command: Reset = None,
    timeout: Timeout = 300,
    dispatch: Dispatch = None,
) -> None:
    """Hold the rules against the installed ttnn on a mock board. Exits with 1 if it refuses what they allow.

    With --values, run real kernels instead, and exit with 1 if a result is wrong or over its error budget.
    """
    from mmtune.sweep import audit as audits
    from mmtune.sweep import run, spec
    from mmtune.sweep.supervisor import UNTIMED, Target

    loaded = spec.load(spec_file)
    stride = max(1, len(loaded.problems) // (limit or len(loaded.problems)))
    problems = list(run.shard(loaded.problems[::stride], shard))
    if with_values:
        target = Target(board_named(board).board, UNTIMED, card, reset_command, timeout, dispatch)
        passed = _audit_values(replace(loaded, problems=problems), target, artifact, as_json)
        raise typer.Exit(not passed)
    if card or reset_command:
        raise InputError("a mock board has no card to name or reset; drop --card and --reset-command, or add --values")
    result = audits.audit(
        loaded.op, board, progress(problems, "problems", len(problems)), loaded.seed, artifact, dispatch
    )
    if as_json:
        print_json(vars(result) | {"too_strict_share": result.too_strict_share})
    else:
        print(*result.lines(), sep="\n")
    raise typer.Exit(bool(result.refused))


def _audit_values(spec: "Spec", target: "Target", artifact: Path | None, as_json: bool) -> bool:
    """Print each problem as it finishes, then the totals. Returns whether the audit passed."""
    from mmtune.sweep import values
    from mmtune.sweep.supervisor import Supervisor

    values.check_target(spec.op, target)
    settings.artifact_for(spec.op.name, board_named(target.board).arch, artifact)  # a bad one is found early
    supervisor = Supervisor(spec.op, target)
    comparisons = []
    try:
        for problem in progress(spec.problems, "problems", len(spec.problems)):
            comparison = values.compare(supervisor, problem, spec.seed, artifact)
            comparisons.append(comparison)
            print(*comparison.lines(), sep="\n", file=sys.stderr if as_json else sys.stdout, flush=True)
    except BaseException:
        supervisor.close(kill=True)
        raise
    supervisor.close()

    if as_json:
        print_json(values.report(comparisons))
    else:
        print(*values.summary(comparisons), sep="\n")
    return values.passed(comparisons)
