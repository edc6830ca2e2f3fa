"""Judge the policy that ships: the runtime cuts the space before it ranks, and may pick what nobody timed."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache
from statistics import median
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from mmtune.errors import AccuracyError, NoConfigError
from mmtune.learn import evaluate
from mmtune.learn.dataset import Dataset
from mmtune.learn.evaluate import Fold, Scores
from mmtune.learn.space_rank import matches
from mmtune.learn.train import Recipe, fit
from mmtune.ops import Chip, Config, Op, Table
from mmtune.selector import picker, ranker
from mmtune.selector.artifact import Artifact

TIE = 1.02
"""Two times within this factor count as the same."""


class Timed(NamedTuple):
    """A config that someone timed, with the problem as it ran on it."""

    problem: Any
    config: Config
    time_ns: float


@dataclass(frozen=True)
class Outcome:
    """How the runtime does on one problem. The ratios are of predicted times, and None if there is no pick."""

    in_space: bool
    """The winner, or a timed config that ties with it, passes the rules."""
    reachable: bool
    """Such a config also survives the beam and the shortlist."""
    any_survives: bool
    cut_ratio: float | None = None
    """The pick's time over that of the ranker's choice from the whole space."""
    claimed_ratio: float | None = None
    """The measured winner's time over the pick's."""
    seed_ratio: float | None = None
    """The time of another seed's pick over this one's."""


def figures(data: Dataset, rows: pl.DataFrame, folds: Iterable[Fold], recipe: Recipe) -> Scores:
    """Judge the measured problems of `rows` that have enough configs, each with the model of its fold."""
    measured = evaluate.averaged(rows.filter("measured"))
    dense = evaluate.problems(measured).filter(pl.col("explicit") >= evaluate.DENSE)
    judged = measured.filter(pl.col("safe"), pl.col("problem_id").is_in(dense["problem_id"].to_list()))
    rows_by_id = judged.partition_by("problem_id", as_dict=True)
    problem_ids = data.column("problem_id")

    outcomes = []
    for fold in folds:
        starts = [span.start for span in data.spans() if fold.test[span.start]]
        starts = [start for start in starts if (problem_ids[start],) in rows_by_id]
        reseeded = None
        if starts and fold.is_refitted:
            reseeded = fit(data.take(~fold.test), replace(recipe, seed=recipe.seed ^ 1))  # any other seed would do
        for start in starts:
            problem, chip = data.case(start)
            timed = _timed(data.op, problem, chip, rows_by_id[problem_ids[start],])
            outcomes.append(judge(data.op, chip, timed, fold.model, reseeded))
    return summed_up(outcomes)


def _timed(op: Op[Any], problem: Any, chip: Chip, rows: pl.DataFrame) -> list[Timed]:
    timed = []
    for text, time_ns in rows.select("config", "time_ns").iter_rows():
        config = json.loads(text)
        timed.append(Timed(op.as_timed(problem, chip, config), config, time_ns))
    return timed


def judge(op: Op[Any], chip: Chip, timed: list[Timed], model: Artifact, reseeded: Artifact | None) -> Outcome:
    """Judge one problem. `reseeded` is the same model, trained with another seed."""
    model = _serving(model, chip)
    winner = min(timed, key=lambda each: each.time_ns)
    ties = [each for each in timed if each.time_ns <= TIE * winner.time_ns]

    @cache
    def space(problem: Any) -> Table:
        return op.space(problem, chip)

    @cache
    def shortlist(problem: Any) -> Table:
        return _shortlist(op, problem, chip, model)

    def predicted_ns(config: Config) -> float:
        candidate = op.table(winner.problem, chip, [config])
        return float(ranker.rank(op, model, winner.problem, chip, candidate).time_ns[0])

    outcome = Outcome(
        in_space=any(_holds(op, chip, space(each.problem), each) for each in ties),
        reachable=any(_holds(op, chip, shortlist(each.problem), each) for each in ties),
        any_survives=any(_holds(op, chip, shortlist(each.problem), each) for each in timed),
    )
    try:
        pick_ns = predicted_ns(picker.decide(op, winner.problem, chip, model).config)
    except (NoConfigError, AccuracyError):
        return outcome
    uncut_ns = float(ranker.rank(op, model, winner.problem, chip, space(winner.problem)).time_ns[0])
    outcome = replace(outcome, cut_ratio=pick_ns / uncut_ns, claimed_ratio=predicted_ns(winner.config) / pick_ns)
    if reseeded is None:
        return outcome
    other_pick = picker.decide(op, winner.problem, chip, _serving(reseeded, chip)).config
    return replace(outcome, seed_ratio=predicted_ns(other_pick) / pick_ns)


def _serving(model: Artifact, chip: Chip) -> Artifact:
    """Return the model, with the op's priors for this chip if it was trained on none of its rows."""
    if chip.arch in model.constants:
        return model
    return replace(model, constants=model.constants | {chip.arch: {}})


def _shortlist(op: Op[Any], problem: Any, chip: Chip, model: Artifact) -> Table:
    """Return the candidates that the runtime's trees get to see."""
    problem = op.same_search(problem)
    candidates = picker.allowed(op, problem, chip, op.contenders(problem, chip))
    if not len(candidates):
        candidates = op.space(problem, chip)
    if not len(candidates):
        return candidates
    return ranker.rank(op, model, problem, chip, candidates, shortlist=True).candidates


def _holds(op: Op[Any], chip: Chip, candidates: Table, timed: Timed) -> bool:
    """Tell whether a candidate runs the timed program. A default is the same as the config that it resolves to."""
    identity = op.identity(timed.problem, chip, timed.config)
    identity.pop("is_default", None)
    return bool(len(matches(candidates, identity)))


def summed_up(outcomes: list[Outcome]) -> Scores:
    """Return the shares over all problems. One that no problem bears on is None."""
    gains = [each.claimed_ratio - 1 for each in outcomes if each.claimed_ratio]
    seed_ratios = [each.seed_ratio for each in outcomes if each.seed_ratio]
    return {
        "problems": len(outcomes),
        "in_space": _share([each.in_space for each in outcomes]),
        "reachable": _share([each.reachable for each in outcomes]),
        "no_timed_config_survives": _share([not each.any_survives for each in outcomes]),
        "cuts_cost": _share([each.cut_ratio > TIE for each in outcomes if each.cut_ratio]),
        "median_claimed_gain": median(gains) if gains else None,
        "changed_by_seed": _share([max(ratio, 1 / ratio) > TIE for ratio in seed_ratios]),
    }


def _share(flags: list[bool]) -> float | None:
    if not flags:
        return None
    return float(np.mean(flags))
