"""Fit the cost model's constants, and each source's host overhead, to measurements."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import optimize, sparse

from mmtune.learn.dataset import Dataset
from mmtune.ops import Table
from mmtune.ops.table import Array
from mmtune.selector.artifact import Artifact

MAX_ROWS = 8000
"""Plenty for a few dozen constants."""
OVERHEAD_PRIORS_NS = {"host": (10_000.0, 3000.0), "host_trace": (2000.0, 700.0)}
OVERHEAD_SPREAD = 1.5
CHIP_SPREAD = 0.3
"""How far one chip's constant may stray from what the chips share, as a share of the constant's own spread."""
ROW_ERROR = 0.1
"""The log error that is expected of a row. It weighs the data against the priors."""
RANK_WEIGHT = 3.0
"""Of errors within a problem, against errors in absolute time."""
_NORM, _STEP = 4, 1e-4


def on_host(device_ns: Array, floor_ns: Array, added_ns: Array) -> tuple[Array, Array, Array]:
    """The time that a host's clock shows, and the shares of it that are the device's and the floor's.

    Calls can't be dispatched faster than the floor, and a sync adds its own time.
    """
    bound = (device_ns**_NORM + floor_ns**_NORM) ** (1 / _NORM)
    total = bound + added_ns
    return total, bound / total * (device_ns / bound) ** _NORM, bound / total * (floor_ns / bound) ** _NORM


def _overhead_prior(clock: str, known: Mapping[str, Sequence[float]]) -> Sequence[float]:
    return known.get(clock) or OVERHEAD_PRIORS_NS.get(clock.split(" | ")[0], (0.0, 0.0))


def overheads_of(data: Dataset, known: Mapping[str, Sequence[float]]) -> tuple[Array, Array]:
    """Each row's floor and added time."""
    clocks = data.rows["clock"]
    table = {clock: _overhead_prior(clock, known) for clock in clocks.unique()}
    floor, added = (clocks.replace_strict({k: v[i] for k, v in table.items()}).to_numpy() for i in (0, 1))
    return floor, added


def row_weights(data: Dataset, groups: Array, importance: Array) -> tuple[Array, Array]:
    """Weights for absolute error and for error within a problem.

    A problem counts for more the more configs it has, but far less than in proportion. Within it, what matters is the
    order near the best.
    """
    time_ns = data.column("time_ns")
    best = np.minimum.reduceat(time_ns, np.flatnonzero(np.diff(groups, prepend=-1)))[groups]
    sizes, closeness = np.bincount(groups)[groups], (best / time_ns) ** 2
    within = closeness / np.bincount(groups, closeness)[groups] * np.minimum(sizes - 1, 16) ** 0.75
    return importance * np.minimum(sizes, 16) ** 0.5 / sizes, importance * RANK_WEIGHT * within


def calibrate(data: Dataset, start: Artifact, importance: Array, correction: Array, firmness: float = 1) -> Artifact:
    """`start` with new constants and overheads. `correction` is what its trees add, in log time.

    A constant is its prior, times a factor that the chips share, times a smaller one of its own chip. So a chip with
    few timings borrows from the other.
    """
    if len(data) > MAX_ROWS:
        groups = data.groups()
        order = np.random.default_rng(0).permutation(groups[-1] + 1)
        kept = np.isin(groups, order[: np.searchsorted(np.cumsum(np.bincount(groups)[order]), MAX_ROWS) + 1])
        data, importance, correction = data.take(kept), importance[kept], correction[kept]
    op, names, groups = data.op, list(data.op.constants), data.groups()
    parts = [(mask, data.x.take(mask)) for _, mask in data.by_arch()]
    arches = [arch for arch, _ in data.by_arch()]
    arches += sorted(set(start.constants) - set(arches))
    priors = np.array([[start.constants.get(a, {}).get(n, op.constants[n].on(a)) for n in names] for a in arches])
    clocks = sorted(set(data.rows["clock"]) - {""})
    in_clock = np.array([(data.rows["clock"] == clock).to_numpy() for clock in clocks]).reshape(-1, len(data)).T * 1.0
    clock_priors = np.array([_overhead_prior(clock, start.overheads) for clock in clocks]).reshape(-1, 2).T
    spreads = np.array([op.constants[name].spread for name in names]) / firmness
    scale = np.concatenate([spreads, *[spreads * CHIP_SPREAD] * len(arches), [OVERHEAD_SPREAD] * 2 * len(clocks)])
    split = len(names) * (1 + len(arches))
    if not len(scale):
        return replace(start, constants=dict.fromkeys(arches, {}))  # noqa: RUF024

    def unpack(z: Array) -> tuple[Array, Array]:
        shifts = (z * scale)[:split].reshape(1 + len(arches), len(names))
        return priors * np.exp(shifts[0] + shifts[1:]), clock_priors * np.exp((z * scale)[split:].reshape(2, -1))

    def device_ns(constants: Array) -> Array:
        time_ns: Array = np.exp(correction)
        for (mask, x), values in zip(parts, constants, strict=False):
            time_ns[mask] *= op.estimate(x, Table(**dict(zip(names, values, strict=True)))).time_ns
        return time_ns

    absolute, within = row_weights(data, groups, importance)
    members = sparse.csr_matrix((np.ones(len(data)), (groups, np.arange(len(data)))))
    means = sparse.diags(1 / np.maximum(members @ within, 1e-12)) @ members @ sparse.diags(within)
    weights = np.sqrt(np.concatenate([absolute, within]))
    log_time = np.log(data.column("time_ns"))

    def both_errors(errors: Array) -> Array:
        return np.asarray(np.concatenate([errors, errors - (means @ errors)[groups]]) / ROW_ERROR)

    def errors(z: Array) -> tuple[Array, Array, tuple[Array, Array, Array]]:
        constants, overheads = unpack(z)
        device = device_ns(constants)
        seen = on_host(device, *(overheads @ in_clock.T))
        return both_errors(np.log(seen[0]) - log_time), device, seen

    def residuals(z: Array) -> Any:
        error = errors(z)[0]  # damped so that its square grows linearly for outliers
        return np.concatenate([weights * error / (1 + error**2) ** 0.25, z])

    def jacobian(z: Array) -> Any:
        error, device, (_, of_device, of_floor) = errors(z)
        constants = unpack(z)[0]
        nudged = [device_ns(constants * (1 + _STEP * row)) for row in np.eye(len(names))]
        slopes = np.log(np.reshape(nudged, (len(names), len(data))) / device).T / _STEP * of_device[:, None]
        own = [slopes * (parts[i][0][:, None] if i < len(parts) else 0) for i in range(len(arches))]
        columns = [slopes, *own, in_clock * of_floor[:, None], in_clock * (1 - of_device - of_floor)[:, None]]
        damping = weights * (1 + error**2 / 2) / (1 + error**2) ** 1.25
        return np.vstack([both_errors(np.hstack(columns) * scale) * damping[:, None], np.eye(len(z))])

    fit = optimize.least_squares(residuals, np.zeros(len(scale)), jacobian, ftol=3e-4, max_nfev=40)
    constants, overheads = (np.vectorize(lambda v: float(f"{v:.4g}"), otypes=[float])(a) for a in unpack(fit.x))
    return replace(
        start,
        constants={a: dict(zip(names, row, strict=True)) for a, row in zip(arches, constants.tolist(), strict=True)},
        overheads=start.overheads | dict(zip(clocks, overheads.T.tolist(), strict=True)),
    )
