"""The LightGBM ranker: trees that correct the logarithm of the cost model's estimate."""

from collections.abc import Mapping, Sequence
from typing import Any

import lightgbm
import numpy as np

from mmtune.learn.calibrate import on_host, overheads_of, row_weights
from mmtune.learn.dataset import Dataset
from mmtune.ops.table import Array
from mmtune.selector.trees import Trees

ROUNDS = 300
HUBER = 0.08
"""The log error beyond which a row pulls no harder."""
PARAMETERS = {
    "learning_rate": 0.15,
    "max_depth": 6,
    "num_leaves": 32,
    "min_data_in_leaf": 5,
    "lambda_l2": 10.0,
    "feature_fraction": 0.5,
    "extra_trees": True,
    "use_missing": False,
    "feature_pre_filter": False,
    "deterministic": True,
    "force_col_wise": True,
    "verbosity": -1,
}


def boost(
    data: Dataset,
    features: Array,
    names: Sequence[str],
    estimate_ns: Array,
    overheads: Mapping[str, Sequence[float]],
    importance: Array,
    seed: int,
    rounds: int = ROUNDS,
) -> lightgbm.Booster:
    """Fit with a pairwise ranking loss, one group for each problem, plus a weaker loss on absolute time.

    The squared error of the log ratio over all pairs in a group equals that of each row from its group's mean, which
    is how it is computed. Unlike lambdarank it keeps the scores on the scale of time, so one model serves both ends.
    """
    groups, log_time = data.groups(), np.log(data.column("time_ns"))
    absolute, within = row_weights(data, groups, importance)
    totals, host = np.maximum(np.bincount(groups, within), 1e-12), overheads_of(data, overheads)

    sample = slice(None, None, len(data) // 10_000 + 1)

    def objective(correction: Array, _: lightgbm.Dataset) -> tuple[Array, Array]:
        seen, slope, _floor = on_host(estimate_ns * np.exp(correction), *host)
        error = np.log(seen) - log_time
        relative = error - (np.bincount(groups, within * error) / totals)[groups]
        # While most rows are far off, as with no cost model or after a big change, they are no outliers.
        pull_absolute, pull_within = (
            w / np.hypot(1, e / max(HUBER, np.median(abs(e[sample]))))
            for w, e in ((absolute, error), (within, relative))
        )
        ranking = pull_within * relative
        ranking -= within * (np.bincount(groups, ranking) / totals)[groups]
        return slope * (pull_absolute * error + ranking), slope**2 * (pull_absolute + pull_within) + 1e-6

    monotone = [data.op.monotone.get(name, 0) for name in names]
    threads = 1 if len(data) < 50_000 else 0  # on little data, threads only wait for each other
    parameters = PARAMETERS | {
        "objective": objective,
        "seed": seed,
        "monotone_constraints": monotone,
        "num_threads": threads,
    }
    return lightgbm.train(parameters, lightgbm.Dataset(features, log_time, group=np.bincount(groups)), rounds)


def frozen(booster: lightgbm.Booster) -> Trees:
    """The booster's trees as arrays, level by level so that siblings are neighbours."""
    nodes: list[dict[str, Any]] = [tree["tree_structure"] for tree in booster.dump_model()["tree_info"]]
    roots, child = np.arange(len(nodes), dtype=np.int32), []
    for index, node in enumerate(nodes):  # the list grows as it is walked
        child.append(len(nodes) if "threshold" in node else index)
        nodes += [node[side] for side in ("left_child", "right_child") if side in node]
    return Trees(
        roots,
        np.array(child, dtype=np.int32),
        np.array([node.get("split_feature", 0) for node in nodes], dtype=np.int32),
        np.array([node.get("threshold", np.inf) for node in nodes], dtype=np.float64),
        np.array([node.get("leaf_value", 0) for node in nodes], dtype=np.float64),
    )
