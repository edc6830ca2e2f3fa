"""Hold the rules against the installed ttnn on a mock board: what we allow and it refuses, and the reverse."""

import random
from collections import Counter
from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from mmtune.errors import InputError, NoConfigError
from mmtune.ops import Chip, Config, Op, Table
from mmtune.ops.base import to_json
from mmtune.ops.chip import board_named
from mmtune.selector import picker
from mmtune.selector.artifact import Artifact
from mmtune.sweep.runners import Modelled
from mmtune.sweep.supervisor import Failure, Supervisor, Target

PRESSURES = (0, 0, 0, 0.3, 0.6, 0.85)
"""Shares of the free L1 that another tensor takes while a problem is audited."""


@dataclass
class Audit:
    counts: Counter[str] = field(default_factory=Counter)
    refused: list[dict[str, Any]] = field(default_factory=list)
    """What passes the rules and ttnn refuses. Each one breaks a promise."""
    too_strict: Counter[str] = field(default_factory=Counter)
    """For each rule, the configs that it rejects and ttnn accepts. Hazards are left out: that is their point."""

    @property
    def too_strict_share(self) -> float:
        return self.counts["rejected but accepted"] / max(1, self.counts["rejected"])

    def lines(self) -> list[str]:
        n = self.counts
        return [
            f"ttnn refused {len(self.refused)} of {n['picks']:,} picks ({n['explicit picks']:,} of them explicit) and "
            f"{n['candidates']:,} random valid candidates; {n['too big']:,} problems were too big for the chip",
            *(
                f"  drifted: {each['cause']}\n    {to_json(each['config'])}\n    {to_json(each['problem'])}"
                for each in self.refused[:10]
            ),
            f"ttnn accepted {self.too_strict_share:.1%} of {n['rejected']:,} configs that a check rejects",
            *(f"  {count} by {name}" for name, count in self.too_strict.most_common()),
        ]


def audit(
    op: Op[Any],
    board: str,
    problems: Iterable[Any],
    seed: int,
    artifact: Path | Artifact | None = None,
    dispatch: str | None = None,
) -> Audit:
    """For each problem: the pick, a random valid candidate, and a random candidate that a check rejects."""
    runner = Modelled(op, Target(board_named(board).board, "model", dispatch=dispatch), artifact)
    with closing(runner):
        return _audit(runner, runner.supervisor, problems, seed)


def _audit(runner: Modelled, supervisor: Supervisor, problems: Iterable[Any], seed: int) -> Audit:
    op, result = runner.op, Audit()
    for problem in problems:
        problem = op.concrete(problem, supervisor.chip(problem))
        rng = random.Random(f"{seed} {to_json(problem)}")
        try:
            chip = supervisor.load(problem, rng.choice(PRESSURES))
            pick = picker.decide(op, problem, chip, runner.artifact(chip.arch)).config
        except (Failure, NoConfigError):
            supervisor.recover()
            result.counts["too big"] += 1
            continue
        result.counts["explicit picks"] += pick.get("family") != "default"
        space = op.space(problem, chip)
        for kind, config in (("picks", pick), ("candidates", op.decode(space.row(any_family(space, rng))))):
            result.counts[kind] += 1
            if cause := _refusal(supervisor, config):
                result.refused.append(
                    {"problem": vars(problem), "l1_bytes": chip.l1_bytes, "config": config, "cause": cause}
                )
        if found := _rejected(op, problem, chip, space, rng):
            result.counts["rejected"] += 1
            if not _refusal(supervisor, found[0]):
                result.counts["rejected but accepted"] += 1
                result.too_strict.update(found[1])
    return result


def _refusal(supervisor: Supervisor, config: Config) -> str:
    try:
        supervisor.check(config)
    except Failure as failure:
        supervisor.recover()
        return failure.detail
    return ""


def any_family(space: Table, rng: random.Random) -> int:
    """A random row, with each family as likely as another however few rows it has."""
    kinds = np.where(getattr(space, "is_default", 0), -1, getattr(space, "family", np.zeros(len(space))))
    return int(rng.choice(np.flatnonzero(kinds == rng.choice(np.unique(kinds).tolist())).tolist()))


def _rejected(
    op: Op[Any], problem: Any, chip: Chip, space: Table, rng: random.Random
) -> tuple[Config, list[str]] | None:
    """A valid config with one field changed so that it breaks a check and no hazard, and the checks that it breaks."""
    for _ in range(30):
        config = op.decode(space.row(any_family(space, rng)))
        name = rng.choice(sorted(config))
        value = config[name]
        if not all(isinstance(each, int) for each in (value if isinstance(value, list) else [value])):
            continue
        if isinstance(value, list):
            config[name] = [max(1, size + rng.choice((-1, 0, 4))) for size in value]
        else:
            config[name] = (
                not value if isinstance(value, bool) else rng.choice((value + 1, 2 * value, 8 * value, value // 2 or 1))
            )
        try:
            broken = op.broken_rules(problem, chip, config)
        except InputError:
            continue
        if broken and all(rule.kind == "check" for rule in broken):
            return config, [rule.name for rule in broken]
    return None
