"""Choose a config: enumerate, filter, estimate, rank, and prefer a measurement."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mmtune.errors import AccuracyError, NoConfigError
from mmtune.ops import Chip, Config, Op, Table
from mmtune.ops.table import Array
from mmtune.selector import ranker, settings
from mmtune.selector.artifact import Artifact, hardware_of
from mmtune.selector.decision import Basis, Decision, Step

RUNNERS_UP = 3
ACCURACY_MARGIN = 0.1
"""A predicted gain under this share is within the cost model's error, so no accuracy is given up for it."""
UNLIMITED_L1_BYTES = 2**30


def decide(
    op: Op[Any],
    problem: Any,
    chip: Chip,
    artifact: Artifact | None = None,
    *,
    measured: dict[str, Any] | None = None,
    exclude: Sequence[Config] = (),
    keep_default: str = "",
    among: Table | None = None,
) -> Decision:
    """`measured` is a winner to prefer to the artifact's; `keep_default` is a reason to leave the choice to ttnn."""
    artifact = artifact or settings.artifact_for(op.name, chip.arch)
    if settings.mode() == "off":
        keep_default = "MMTUNE_MODE is off"
    elif artifact is None and not measured and op.is_learned:
        keep_default = f"there is no {op.name} artifact for {chip.arch}"
        settings.fallback(f"{keep_default}; sweep, train and export one, and name it in MMTUNE_ARTIFACT")
    artifact = artifact or ranker.untrained(op, chip.arch)
    exclude = [*exclude, *artifact.denied_for(problem, chip)]
    winners = [measured] if measured else []
    _warn_of_another_grid(artifact, chip)
    if not is_stale(op, artifact):
        winners += [each for each in artifact.winners_for(problem, chip) if each["fingerprint"] == op.fingerprint()]
    measured = next((each for each in winners if _may_run(op, problem, chip, each["config"], exclude)), None)

    candidates = allowed(op, problem, chip, op.contenders(problem, chip), exclude) if among is None else among
    if not len(candidates):
        candidates = allowed(op, problem, chip, op.candidates(problem, chip), exclude)
    if not len(candidates):
        raise _why_none(op, problem, chip, exclude)
    ranking = ranker.rank(op, artifact, problem, chip, candidates, whole=False)
    leaders = [(op.decode(ranking.candidates.row(i)), i) for i in range(min(RUNNERS_UP + 1, len(ranking.time_ns)))]
    defaults = np.flatnonzero(getattr(ranking.candidates, "is_default", 0))

    basis: Basis
    chosen, index, measurement = ranking, 0, {}
    if keep_default and len(defaults):
        basis, reason, index = "default", keep_default, defaults[0]
    elif measured:
        chosen = ranker.rank(op, artifact, problem, chip, op.table(problem, chip, [measured["config"]]))
        measurement = {k: v for k, v in measured.items() if k not in ("config", "fingerprint")}
        basis, reason = "measured", _measured_reason(measurement)
    elif len(defaults) and defaults[0] == 0:
        basis, reason = "default", f"nothing is predicted to beat ttnn's own choice by {ranker.DEFAULT_MARGIN:.0%}"
    else:
        basis, reason = "predicted", "the ranker's first choice"
        if index := _as_accurate_as_plain(op, problem, chip, ranking):
            reason = f"within {ACCURACY_MARGIN:.0%} of the ranker's first choice, and as accurate as the plain call"
        reason += f"; {keep_default}, but ttnn's own choice breaks a rule" if keep_default else ""
    if winners and not measured and (broken := op.broken_rules(problem, chip, winners[0]["config"])):
        reason += f"; the measured winner breaks the rule {broken[0].name}"

    config, time_ns = op.decode(chosen.candidates.row(index)), float(chosen.time_ns[index])
    terms = {name: value for name, value in chosen.terms.row(index).items() if not name.endswith("_ns")}
    errors = op.error(problem, chip, chosen.candidates.take(slice(index, index + 1)))
    return Decision(
        op.name,
        problem,
        chip,
        config,
        basis,
        reason,
        time_ns,
        steps=(Step(op.function(config), time_ns),),
        extrapolating=basis != "measured"
        and (ranking.distance > ranker.NEAR or not artifact.provenance.get("measured_rows")),
        bottleneck=max(terms, key=terms.__getitem__, default=""),
        runners_up=tuple((other, float(ranking.time_ns[i])) for other, i in leaders if other != config)[:RUNNERS_UP],
        measurement=measurement,
        predicted_error=None if errors is None else float(errors[0]),
        plain_error=op.plain_error(problem, chip),
    )


def _as_accurate_as_plain(op: Op[Any], problem: Any, chip: Chip, ranking: ranker.Ranking) -> int:
    """Return the place of the first candidate that has the op's preferred error and is hardly slower, or else 0."""
    preferred_error = op.preferred_error(problem, chip)
    if preferred_error is None:
        return 0
    errors = op.error(problem, chip, ranking.candidates)
    assert errors is not None
    hardly_slower = ranking.time_ns <= (1 + ACCURACY_MARGIN) * ranking.time_ns[0]
    return int(np.argmax(hardly_slower & (errors <= preferred_error)))


def _may_run(op: Op[Any], problem: Any, chip: Chip, config: Config, exclude: Sequence[Config]) -> bool:
    return len(allowed(op, problem, chip, op.table(problem, chip, [config]), exclude)) > 0


def _why_none(op: Op[Any], problem: Any, chip: Chip, exclude: Sequence[Config]) -> NoConfigError:
    """Find what leaves no candidate: the error budget, the free L1, or the layouts."""
    over_budget = op.space(problem, chip, ignoring=["budget"])
    over_budget = over_budget.take(spared(op, problem, chip, over_budget, exclude))
    if len(over_budget) and (errors := op.error(problem, chip, over_budget)) is not None:
        return AccuracyError.for_problem(problem, float(errors.min()))
    roomy = replace(chip, l1_bytes=UNLIMITED_L1_BYTES)
    if not len(op.space(problem, roomy, ignoring=["budget"])):
        return NoConfigError(f"no config for {problem} is valid; try interleaved DRAM tensors and the whole grid")
    return NoConfigError(f"no config for {problem} is valid with {chip.l1_bytes:,} bytes of L1 free; free some L1")


def allowed(op: Op[Any], problem: Any, chip: Chip, candidates: Table, exclude: Sequence[Config] = ()) -> Table:
    """The candidates that pass the rules, less those that are excluded."""
    mask = op.valid(problem, chip, candidates) & spared(op, problem, chip, candidates, exclude)
    return candidates.take(np.flatnonzero(mask))


def spared(op: Op[Any], problem: Any, chip: Chip, candidates: Table, exclude: Sequence[Config]) -> Array:
    mask = np.ones(len(candidates), dtype=bool)
    for config in exclude:
        # A program that failed as an explicit config would fail as the default too.
        row = dict(zip(op.params, op.encode(problem, chip, config), strict=True))
        names = [name for name in op.params if name != "is_default"] or op.params
        mask &= ~np.all([getattr(candidates, name) == row[name] for name in names], axis=0)
    return mask


def is_stale(op: Op[Any], artifact: Artifact) -> bool:
    """Whether the artifact was made for another build than the installed one. Warns once if so."""
    installed = op.fingerprint()
    if stale := bool(artifact.fingerprint and installed and installed != artifact.fingerprint):
        settings.warn_once(
            f"the {op.name} artifact was made for {artifact.fingerprint}, and {installed} is installed, so its "
            "measured picks now count as predictions; `mmtune doctor` says what to run"
        )
    return stale


def _warn_of_another_grid(artifact: Artifact, chip: Chip) -> None:
    ours = hardware_of(chip.key)
    swept = [each for each in artifact.swept_hardware if each.startswith(chip.arch)]
    if swept and ours not in swept:
        settings.warn_once(
            f"the {artifact.op} artifact's measured picks are for another arch, grid and count of DRAM banks "
            f"({', '.join(swept)}) than this chip's ({ours}), so none is used; open the device as the sweep did, or "
            "sweep again with the --dispatch that your program uses"
        )


def _measured_reason(m: dict[str, Any]) -> str:
    ties = f", tied with {m['ties']}" if m["ties"] else ""
    return f"the fastest of {m['timed']} timed out of {m['space_size']:,}{ties}, with {m['noise']:.1%} noise"
