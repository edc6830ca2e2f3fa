"""The folder that `train` writes, and the artifact that is exported from it."""

import itertools
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from mmtune import store
from mmtune.errors import InputError
from mmtune.files import digest, write_atomically
from mmtune.learn import dataset
from mmtune.learn.train import Recipe, fit
from mmtune.measure.search import winner
from mmtune.ops import Config, Op
from mmtune.ops.base import ABOUT_VALUES, to_json
from mmtune.selector import artifact
from mmtune.selector.artifact import MODEL_FILE, Artifact, entry_key

BASE_FILE, EVALUATION_FILE = "base.mmtune", "evaluation.json"
_HEADLINE = ("rows", "problems", "top1", "top3", "within_5_percent", "worst", "median_error")


def train(op: Op[Any], rows: pl.DataFrame, recipe: Recipe, folder: Path) -> Artifact:
    model = with_entries(op, fit(dataset.of(op, rows), recipe), rows, recipe.base.fingerprint if recipe.base else None)
    if recipe.base:
        recipe.base.save(folder / BASE_FILE)
    model.save(folder / MODEL_FILE)
    return model


def with_entries(op: Op[Any], model: Artifact, rows: pl.DataFrame, base_build: str | None = None) -> Artifact:
    """Add the winners of our own measured sweeps, and deny what hung, crashed or was wrong in them.

    What failed on another build is allowed again once this one has timed it.
    """
    swept = rows.filter(pl.col("measured") & (pl.col("op") == op.name) & pl.col("space_size").is_not_null())
    builds = swept["fingerprint"].unique().to_list()
    # A model trained away from the card, or on another ttnn, is for the build that was swept.
    elsewhere = len(builds) == 1 and not (op.fingerprint() and op.fingerprint() == base_build)
    build = builds[0] if elsewhere else model.fingerprint
    winners, passed = dict(model.winners), set()
    failures = [(key, config, base_build) for key, configs in model.denied.items() for config in configs]
    for part in swept.partition_by("problem_id"):
        group = part.to_dicts()
        key, its_build = entry_key(store.chip_of_row(group[0]).key, group[0]["problem"]), group[0]["fingerprint"]
        failures += [(key, json.loads(row["config"]), its_build) for row in group if row["status"] in store.FAILED]
        timed = [(json.loads(row["config"]), row["samples_ns"]) for row in group if row["status"] == "ok"]
        if timed and its_build == build:
            if accurate := _accurate(op, group[0], timed):
                winners[key] = winner(accurate, group[0]["space_size"]) | {"fingerprint": build}
            passed |= {(key, to_json(config)) for config, _ in timed}
    denied: dict[str, list[Any]] = {}
    listed = set()
    for key, config, its_build in failures:
        failure = (key, to_json(config))
        if (its_build == build or failure not in passed) and failure not in listed:
            listed.add(failure)
            denied.setdefault(key, []).append(config)
    current = {key: entry for key, entry in winners.items() if entry["fingerprint"] == build}
    return replace(model, winners=current, denied=denied, fingerprint=build)


def _accurate(
    op: Op[Any], row: dict[str, Any], timed: list[tuple[Config, list[float]]]
) -> list[tuple[Config, list[float]]]:
    """Keep the timed configs that may win. An older sweep timed some that are over the error budget."""
    problem = op.problem_type(**json.loads(row["problem"]))
    chip = store.chip_of_row(row)
    candidates = op.table(problem, chip, [config for config, _ in timed])
    passes = np.all([op.valid(problem, chip, candidates, kind) for kind in ABOUT_VALUES], axis=0)
    return list(itertools.compress(timed, passes))


def recipe_of(path: Path, model: Artifact) -> Recipe:
    """How to refit the model, for cross-validation."""
    has_base = model.provenance.get("has_base") and (path / BASE_FILE).is_file()
    return Recipe(model.provenance.get("seed", 0), artifact.load(path / BASE_FILE) if has_base else None)


def keep_evaluation(folder: Path, model: Artifact, report: dict[str, Any]) -> None:
    """Leave the headline figures in a model's folder, for `export` to put in the manifest."""
    figures = {
        kind: {name: report[kind].get(name) for name in _HEADLINE} for kind in ("measured", "modelled") if report[kind]
    }
    rounded = json.loads(json.dumps(figures), parse_float=lambda text: round(float(text), 4))
    kept = {"format": 1, "model": digest(model.to_bytes()), "held_out": {"method": report["method"], **rounded}}
    write_atomically(folder / EVALUATION_FILE, json.dumps(kept, indent=1))


def exported(path: Path, arch: str | None) -> Artifact:
    """The model for one chip, or for all that it knows. The trees are shared between the chips."""
    model = artifact.load(path)
    if (path / EVALUATION_FILE).is_file():
        try:
            kept = json.loads((path / EVALUATION_FILE).read_text())
            model = replace(model, held_out=kept["held_out"]) if kept["model"] == digest(model.to_bytes()) else model
        except (ValueError, KeyError, TypeError):
            raise InputError(
                f"{path / EVALUATION_FILE} is damaged; remove it, and run `mmtune evaluate` again"
            ) from None
    if arch is None:
        return model
    model.require(arch)
    winners = {key: entry for key, entry in model.winners.items() if f" {arch} " in key}
    denied = {key: configs for key, configs in model.denied.items() if f" {arch} " in key}
    return replace(model, constants={arch: model.constants[arch]}, winners=winners, denied=denied)
