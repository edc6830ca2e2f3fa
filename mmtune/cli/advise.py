"""advise and run: for a model that already exists."""

import os
import shutil
from pathlib import Path
from statistics import median
from typing import Annotated, Any

import typer

from mmtune import frontends, ops
from mmtune.cli.common import ArtifactFile, AsJson, microseconds, print_json, print_table, say
from mmtune.errors import InputError, NoConfigError
from mmtune.files import check_output, write_atomically
from mmtune.ops.base import to_json
from mmtune.ops.chip import require_ttnn
from mmtune.ops.matmul.config import with_shards_of
from mmtune.plan.advice import MIN_GAIN
from mmtune.runtime import record
from mmtune.selector import picker, ranker, settings

_SPEC_HEADER = "# The matmuls of a profile, most called first.\n"


def advise(
    report: Annotated[Path, typer.Argument(help="A Tracy ops_perf_results report, plain or gzipped.")],
    spec: Annotated[Path | None, typer.Option(help="Also write its problems to this file, as a sweep spec.")] = None,
    top: Annotated[int, typer.Option(min=0, help="Print code for this many.")] = 3,
    as_json: AsJson = False,
    artifact: ArtifactFile = None,
) -> None:
    """List a profiled model's matmuls by the time to be won."""
    from mmtune.importers import importer, sheet, tracy

    if spec:
        _check_replaceable(spec)
    calls, skipped = tracy.matmuls(sheet.read(report, tracy.LANDMARKS, "a Tracy ops_perf_results report"))
    if not calls:
        raise InputError(
            f"{report} has no matmul to advise on ({importer.describe(skipped) or 'no rows'}); check the file"
        )
    say(f"skipped {skipped.total():,} rows: {importer.describe(skipped)}")
    items = sorted(
        (_item(each, artifact) for each in tracy.on_slowest_device(calls)), key=lambda item: -item["to_win_ns"]
    )
    if spec:
        counts: dict[str, int] = {}
        for item in items:
            counts[to_json(item["problem"])] = counts.get(to_json(item["problem"]), 0) + item["calls"]
        write_atomically(spec, record.spec_text("matmul", counts, _SPEC_HEADER))
    if as_json:
        print_json([item | {"problem": vars(item["problem"])} for item in items])
        return
    header = ["", "problem", "calls", "ran as", "measured", "modelled", "pick", "pick, modelled", "to be won"]
    rows = [
        [
            str(n),
            str(i["problem"]),
            str(i["calls"]),
            i["config"]["family"],
            microseconds(i["measured_ns"]),
            microseconds(i["predicted_ns"]),
            i["pick"]["family"] if i["pick"] else "",
            microseconds(i["pick_predicted_ns"]),
            microseconds(i["to_win_ns"] or None),
        ]
        for n, i in enumerate(items, 1)
    ]
    print_table("Matmuls by the time to be won", header, rows)
    print("To be won: the measured time of all calls, times the pick's modelled gain over the lower of the two times")
    print(f"before it. Blank where that gain is under {MIN_GAIN:.0%}, or where no config is known for the layout.\n")
    for number, item in enumerate(items[:top], 1):
        if item["to_win_ns"]:
            print(f"# {number}: {item['problem']}\n{item['code']}\n")


def _check_replaceable(spec: Path) -> None:
    """Refuse to write a spec over anything but an earlier one from `advise`."""
    check_output(spec)
    if not spec.is_file():
        return
    header = _SPEC_HEADER.encode()
    with spec.open("rb") as file:
        start = file.read(len(header))
    if start and start != header:
        raise InputError(f"--spec would overwrite {spec}, which `advise` did not write; name a new file")


def _item(calls: Any, artifact_path: Path | None) -> dict[str, Any]:
    op, problem, chip, config = ops.get("matmul"), calls.case.problem, calls.case.chip, calls.case.config
    artifact = settings.artifact_for(op.name, chip.arch, artifact_path) or ranker.untrained(op, chip.arch)
    now_ns = float(ranker.rank(op, artifact, problem, chip, op.table(problem, chip, [config])).time_ns[0])
    item = {
        "problem": problem,
        "calls": len(calls.samples_ns),
        "config": config,
        "measured_ns": median(calls.samples_ns),
        "predicted_ns": now_ns,
    }
    try:
        as_run = with_shards_of(problem, chip, config)
        pick = picker.decide(op, as_run, op.loaded(as_run, chip), artifact)
    except (NoConfigError, InputError):
        return item | {"pick": None, "pick_predicted_ns": None, "to_win_ns": 0, "code": ""}
    # Where the model overrates the present time, it would overrate the gain, so the lower of the two is used.
    gain = 1 - pick.predicted_ns / min(now_ns, item["measured_ns"])
    to_win_ns = sum(calls.samples_ns) * gain if gain > MIN_GAIN else 0
    return item | {
        "pick": pick.config,
        "pick_predicted_ns": pick.predicted_ns,
        "to_win_ns": to_win_ns,
        "code": pick.code,
    }


def run(command: Annotated[list[str], typer.Argument(help="A Python program and its arguments.")]) -> None:
    """Run a ttnn model with its untuned matmul and linear calls sent through the tuner."""
    require_ttnn()
    if not shutil.which(command[0]):
        raise InputError(f"can't run {command[0]!r}; give a program after `--`, such as `python model.py`")
    record.check()
    startup = str(Path(frontends.__file__).with_name("startup"))
    path = os.pathsep.join(filter(None, [startup, os.environ.get("PYTHONPATH")]))
    os.execvpe(command[0], command, dict(os.environ) | {"PYTHONPATH": path})
