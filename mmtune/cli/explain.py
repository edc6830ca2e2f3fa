"""explain: the pick for a problem, with no device."""

import dataclasses
import json
from typing import Annotated, Any

import numpy as np
import typer

from mmtune import ops
from mmtune.cli.common import BOARD_NAMES, ArtifactFile, AsJson, microseconds, print_json, print_table
from mmtune.errors import InputError, unknown
from mmtune.ops import Chip, Config, Op
from mmtune.ops.chip import CPU, MESH_SHAPES, board_named
from mmtune.ops.device import check_mesh
from mmtune.ops.tensors import memory_named
from mmtune.plan import advice, planner
from mmtune.plan import named as by_name
from mmtune.selector import picker, settings
from mmtune.selector.decision import Decision

Text = Annotated[str | None, typer.Option(show_default=False)]
_LAYOUTS = "dram, l1, l1_height, l1_width, l1_block or dram_width."


def explain(
    context: typer.Context,
    sizes: Annotated[list[str], typer.Argument(metavar="M K N", help="The sizes.")],
    board: Annotated[str | None, typer.Option(help=f"{BOARD_NAMES} Required.")] = None,
    dtype: Annotated[
        str | None, typer.Option(help="Of A, and of the rest unless named: bf16, bfp8, bfp4 or fp32.")
    ] = None,
    b_dtype: Text = None,
    out_dtype: Text = None,
    a_mem: Annotated[str | None, typer.Option(help=_LAYOUTS)] = None,
    b_mem: Text = None,
    out_mem: Text = None,
    batch: Annotated[int | None, typer.Option(help="Of A.")] = None,
    batch_b: Annotated[int | None, typer.Option(help="Of B.")] = None,
    fidelity: Annotated[str | None, typer.Option(help="LoFi, HiFi2, HiFi3 or HiFi4.")] = None,
    max_error: Annotated[
        float | None, typer.Option(help="The relative L2 error allowed. Default: 1.3 times the plain call's.")
    ] = None,
    more: Annotated[
        list[str] | None, typer.Option("--set", help="Any field of the problem, as in a spec: bias=true.")
    ] = None,
    op: Annotated[str, typer.Option(help="Another op takes its own sizes.")] = "matmul",
    mesh: Annotated[
        str | None, typer.Option(help="Such as 2x4, or 1x1 for one chip. Default: the whole board.")
    ] = None,
    ring: Annotated[bool, typer.Option("--ring", help="The mesh has a ring fabric.")] = False,
    a_on: Annotated[
        str, typer.Option(help="On a mesh: replicate, batch, M or K; or one for each axis, as M,K.")
    ] = "replicate",
    b_on: Annotated[str, typer.Option(help="host, replicate, batch, K or N.")] = "host",
    out_on: Annotated[str | None, typer.Option(help="replicate, batch, M or N. Default: the cheapest.")] = None,
    as_json: AsJson = False,
    artifact: ArtifactFile = None,
) -> None:
    """Show the pick, the runners-up, the bottleneck, and ttnn code to paste."""
    numbers = _numbers(sizes, [flag for parameter in context.command.params for flag in parameter.opts])
    if board is None:
        raise InputError("there is no --board; name one, such as --board n150")
    tuned, chip = ops.get(op), board_named(board)
    if tuned.on_host != (chip == CPU):
        raise InputError(f"{op} does not run on {chip.board}; use --board {'cpu' if tuned.on_host else 'n150'}")
    flags = {
        _field_named(tuned, "dtype", or_else="a_dtype"): dtype,
        _field_named(tuned, "batch", or_else="batch_a"): batch,
        "b_dtype": b_dtype,
        "out_dtype": out_dtype,
        "a_mem": a_mem,
        "b_mem": b_mem,
        "out_mem": out_mem,
        "batch_b": batch_b,
        "fidelity": fidelity,
        "max_error": max_error,
    }
    fields = {name: value for name, value in flags.items() if value is not None}
    if artifact:
        settings.artifact_for(op, chip.arch, artifact)  # a wrong one is an error here
    settings.prefer(artifact)
    problem = tuned.concrete(_problem(tuned, numbers, fields | dict(map(_setting, more or ()))), chip)
    _check_fits_grid(problem, chip)
    shape = by_name.mesh_named(mesh) if mesh else MESH_SHAPES.get(chip.board, (1, 1))
    check_mesh(chip.board, shape)
    if op == "matmul" and shape != (1, 1):
        request = by_name.request_named(problem, by_name.board_mesh(chip, shape, ring), a_on, b_on, out_on)
        if ring and not any(request.mesh.rings):
            raise InputError("only a 1x8 t3k and an 8x4 galaxy close into a ring; drop --ring")
        decision, tips = planner.best(request).decision, advice.for_mesh(request)
    elif (a_on, b_on, out_on, ring) != ("replicate", "host", None, False):
        raise InputError("--a-on, --b-on, --out-on and --ring are for matmul on a mesh; drop them, or use --board t3k")
    else:
        decision = picker.decide(tuned, problem, tuned.loaded(problem, chip))
        tips = advice.for_chip(problem, chip) if op == "matmul" else []
    problem, chip = decision.problem, decision.chip
    tuned = ops.get(decision.tuned_op)
    candidates = tuned.candidates(problem, chip)
    size = int(tuned.valid(problem, chip, candidates).sum())
    counts = (
        (rule, int(np.sum(~np.broadcast_to(rule.holds(problem, chip, candidates), len(candidates)))))
        for rule in tuned.rules
    )
    rejected: list[dict[str, Any]] = [
        {"rule": rule.name, "reason": rule.reason, "candidates": count} for rule, count in counts if count
    ]
    if as_json:
        print_json(
            decision.to_json() | {"space_size": size, "rejected": rejected, "advice": [vars(tip) for tip in tips]}
        )
        return
    _print(decision, size)
    if rejected:
        print_table(
            "Ruled out",
            ["rule", "candidates", "reason"],
            ([r["rule"], f"{r['candidates']:,}", r["reason"]] for r in rejected),
        )
    print(decision.code)
    for title, changes in (("Advice", False), ("Advice that changes the result's precision", True)):
        if chosen := [tip for tip in tips if tip.changes_result == changes]:
            print(f"\n{title} (times are modelled)", *chosen, sep="\n\n")


def _field_named(op: Op[Any], name: str, or_else: str) -> str:
    """Return the field that a flag sets. Matmul has a dtype and a batch for each operand, and most ops have one."""
    names = [field.name for field in dataclasses.fields(op.problem_type)]
    if name not in names and or_else in names:
        return or_else
    return name


def _numbers(words: list[str], flags: list[str]) -> list[int]:
    """Unknown flags arrive among the sizes, since a negative size looks like one."""
    for word in words:
        if word.startswith("--"):
            raise unknown("option", word.partition("=")[0], [flag for flag in flags if flag.startswith("--")])
        if not word.removeprefix("-").isdecimal():
            raise InputError(f"{word!r} is not a valid integer; give each size as a whole number")
    return list(map(int, words))


def _setting(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise InputError(f"--set {text} has no value; write it as in bias=true")
    try:
        parsed = json.loads(value)
    except (ValueError, RecursionError):
        return name, value
    return name, parsed if isinstance(parsed, int | float) else value


def _problem(op: Op[Any], sizes: list[int], given: dict[str, Any]) -> Any:
    from mmtune.sweep.spec import check_field

    fields = dataclasses.fields(op.problem_type)
    required = [field.name for field in fields if field.default is dataclasses.MISSING]
    if len(sizes) != len(required):
        raise InputError(f"{op.name} takes {len(required)} sizes, not {len(sizes)}; give {' '.join(required)}")
    for name, value in given.items():
        if name not in (known := [field.name for field in fields]):
            raise unknown("field", name, known)
        check_field(op, name, [value])
    return op.problem_type(**dict(zip(required, sizes, strict=True)) | given)


def _check_fits_grid(problem: object, chip: Chip) -> None:
    """Refuse a core grid or shards that need cores or DRAM banks that the chip lacks."""
    fields = vars(problem)
    board_grid = f"the {chip.grid_x}x{chip.grid_y} grid of {chip.board}"
    if core_grid := fields.get("core_grid"):
        columns, rows = map(int, core_grid.split("x"))
        if columns > chip.grid_x or rows > chip.grid_y:
            raise InputError(f"core_grid is {core_grid}, which {board_grid} can't hold; use a smaller one")
    for name in ("a_mem", "b_mem", "out_mem"):
        memory = memory_named(fields.get(name, "dram"))
        if memory.buffer == "DRAM":
            room = f"the {chip.dram_banks} DRAM banks of {chip.board}"
            fits = memory.cores <= chip.dram_banks
        else:
            room = board_grid
            columns, rows = memory.grid if memory.row else (0, 0)
            fits = memory.cores <= chip.cores and columns <= chip.grid_x and rows <= chip.grid_y
        if not fits:
            raise InputError(f"{name} is {memory}, which {room} can't hold; use fewer shards, or leave their shape out")


def brief(config: Config) -> str:
    return " ".join(f"{name}={value}" for name, value in config.items() if name != "family").replace(
        "compute_with_storage_grid_size", "grid"
    )


def _print(d: Decision, size: int) -> None:
    print(f"{d.problem} on {'each chip of ' * bool(d.placements)}{d.chip.board}\n")
    if d.placements:
        print("placements  " + "; ".join(f"{name} {where}" for name, where in d.placements.items()))
    print(f"pick        {d.op}, {d.family} {brief(d.config)}")
    print(f"basis       {d.basis}: {d.reason}, among {size:,} candidates")
    print(
        f"time        {microseconds(d.predicted_ns)}, modelled"
        + "; extrapolating: nothing like it was timed" * d.extrapolating
    )
    if d.measurement:
        print(f"            {microseconds(d.measurement['time_ns'])}, measured")
    if d.predicted_error is not None:
        print(f"error       {d.predicted_error:.2g} relative L2, modelled; the plain call has {d.plain_error:.2g}")
    print(f"bottleneck  {d.bottleneck or 'unknown: the op has no cost model'}\n")
    if len(d.steps) > 1:
        print_table(
            "Steps",
            ["step", "time", ""],
            ([s.name, microseconds(s.predicted_ns), "measured" if s.measured else "modelled"] for s in d.steps),
        )
    rows = ([str(config.get("family", "")), microseconds(time_ns), brief(config)] for config, time_ns in d.runners_up)
    print_table("Runners-up", ["family", "modelled", "config"], rows)
