"""The product of two device tensors as each chip holds them, with one remembered pick for each signature."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import ttnn

from mmtune import ops
from mmtune.errors import InputError, NoConfigError, first_line
from mmtune.measure import tune
from mmtune.ops.chip import chip_of, free_l1_bytes
from mmtune.ops.matmul import Problem, launch
from mmtune.ops.tensors import DRAM, TILE, Memory, tiles
from mmtune.plan import limits
from mmtune.plan import planner as plan
from mmtune.plan.shapes import matrix
from mmtune.runtime import capture, record
from mmtune.selector import picker, settings
from mmtune.selector.decision import Decision

MAX_SIGNATURES = 4096
capture.watch()


class Options(NamedTuple):
    """A call's keywords, as the caller gave them."""

    transpose_a: bool = False
    transpose_b: bool = False
    activation: str | None = None
    dtype: Any = None
    memory_config: Any = None
    compute_kernel_config: Any = None
    core_grid: Any = None
    max_error: float | None = None
    error_limit: float | None = None
    """This one is set by a plan, to the error that its other steps leave to the local matmul."""

    def key(self) -> tuple[Any, ...]:
        compute, grid = self[5:7]
        if compute is None and grid is None:
            return self
        # Both are mutable and hash by identity.
        compute_fields = None if compute is None else _compute_fields(compute)
        return (*self[:5], compute_fields, grid and grid_size(grid), self.max_error, self.error_limit)

    def frozen(self) -> "Options":
        """With copies of what the caller could change later."""
        compute, grid = self[5:7]
        fields = compute and dict(zip(_COMPUTE, _compute_fields(compute), strict=True))
        return self._replace(
            compute_kernel_config=compute and ttnn.WormholeComputeKernelConfig(**fields),
            core_grid=grid and grid_size(grid),
        )


@dataclass
class Pick:
    specs: tuple[Any, Any, Any]
    decision: Decision
    run: Callable[..., Any]
    record_to: Path | None = field(default_factory=settings.record_path)
    fits: set[int] = field(default_factory=set)
    """Amounts of free L1 at which it has run. Emptied when it is replaced, so that whoever holds it asks again."""


_picks: dict[tuple[Any, ...], list[Pick]] = {}


def product(a: Any, b: Any, bias: Any, options: Options) -> tuple[Any, Pick]:
    """And the pick that ran. Operands are tiled and on one device; B's batch dims are A's, or one side's are all 1."""
    pick, free = _find(a, b, bias, options), free_l1_bytes(a.device())
    if pick is None or free not in pick.fits:
        pick = pick_for(a, b, bias, options)
    if pick.record_to:
        record.count(pick.record_to, "matmul", pick.decision.problem)
    if free in pick.fits:
        return pick.run(a, b, bias), pick
    try:
        result = pick.run(a, b, bias)
    except RuntimeError as error:
        result = _after_failure(pick, error, a, b, bias, options)
    if len(pick.fits) > 256:
        pick.fits.clear()
    pick.fits.add(free)
    return result, pick


def pick_for(a: Any, b: Any, bias: Any, options: Options, may_time: bool = True) -> Pick:
    """The signature's pick, made anew only if there is none or it no longer fits the free L1."""
    chip, op = chip_of(device := a.device()), ops.get("matmul")
    pick = _find(a, b, bias, options)
    if pick is not None and (
        not _is_tuned(a, b) or not op.broken_rules(pick.decision.problem, chip, pick.decision.config)
    ):
        return pick
    problem = problem_of(a, b, bias, options)
    if _is_tuned(a, b):
        decision = limits.within(tune.decide(op, problem, chip, device, may_time), options.error_limit)
    else:
        decision = plan.left_to_ttnn(problem, chip)
    specs = a.spec, b.spec, None if bias is None else bias.spec
    new = Pick(specs, decision, _launcher(decision, options))
    if len(_picks) >= MAX_SIGNATURES:
        _picks.pop(next(iter(_picks)), None)
    if not may_time and decision.basis != "measured" and settings.mode() == "tune":
        return new  # the first real call will tune it
    if pick is not None:
        pick.fits.clear()
    key = _key(a, b, options)
    _picks[key] = [new, *(other for other in _picks.get(key, ()) if other is not pick)]
    return new


def forget() -> None:
    _picks.clear()


def _key(a: Any, b: Any, options: Options) -> tuple[Any, ...]:
    """Cheap, and not unique: ttnn's shapes hash by identity, and copying them out costs more than comparing specs."""
    return a.device().id(), a.logical_volume(), b.logical_volume(), options.key()


def _find(a: Any, b: Any, bias: Any, options: Options) -> Pick | None:
    for pick in _picks.get(_key(a, b, options), ()):
        a_spec, b_spec, bias_spec = pick.specs
        same_bias = bias is bias_spec if bias is None or bias_spec is None else bias.spec == bias_spec
        if same_bias and a.spec == a_spec and b.spec == b_spec:
            return pick
    return None


def _launcher(decision: Decision, options: Options) -> Callable[..., Any]:
    compute = options.frozen().compute_kernel_config
    return launch.launcher(decision.problem, decision.chip, decision.config, compute, options.memory_config)


def _after_failure(pick: Pick, error: RuntimeError, a: Any, b: Any, bias: Any, options: Options) -> Any:
    """ttnn refused what the rules allow, as a release that they don't know may. Run the default instead."""
    failed, cause = pick.decision, f"ttnn refused the {pick.decision.family} pick: {first_line(error)}"
    if "Out of Memory" in cause or not _is_tuned(a, b):
        raise error  # the tensors' fault, which no other config would mend
    settings.fallback(cause)
    op, chip = ops.get(failed.tuned_op), replace(failed.chip, l1_bytes=free_l1_bytes(a.device()))
    try:
        decision = picker.decide(op, failed.problem, chip, exclude=[failed.config], keep_default=cause)
    except NoConfigError:
        raise error from None
    decision = limits.within(decision, options.error_limit, exclude=[failed.config])
    run = _launcher(decision, options)
    result = run(a, b, bias)
    pick.decision, pick.run = decision, run
    return result


_COMPUTE = (
    "math_fidelity",
    "math_approx_mode",
    "fp32_dest_acc_en",
    "packer_l1_acc",
    "dst_full_sync_en",
    "throttle_level",
)


_read_compute = attrgetter(*_COMPUTE)


def _compute_fields(config: Any) -> tuple[Any, ...]:
    try:
        fields: tuple[Any, ...] = _read_compute(config)
    except AttributeError:
        raise TypeError(f"compute_kernel_config= must be a ttnn.WormholeComputeKernelConfig, not {config!r}") from None
    return fields


def grid_size(grid: Any) -> tuple[int, int]:
    try:
        x, y = (grid.x, grid.y) if hasattr(grid, "x") else map(int, grid.split("x") if type(grid) is str else grid)
    except (TypeError, ValueError):
        raise TypeError(f"core_grid= must be a ttnn.CoreGrid, (columns, rows) or like '8x4', not {grid!r}") from None
    return x, y


def has_usual_tiles(tensor: Any) -> bool:
    """Tell whether the tensor has plain 32x32 tiles, as a row-major one will once it is tiled."""
    tile = tensor.tile
    return tuple(tile.tile_shape) == (TILE, TILE) and not tile.transpose_of_faces


def _is_tuned(a: Any, b: Any) -> bool:
    return has_usual_tiles(a) and has_usual_tiles(b)


def problem_fields(options: Options) -> dict[str, Any]:
    """The fields of a problem that the keywords decide."""
    for name, kind in (("dtype", ttnn.DataType), ("memory_config", ttnn.MemoryConfig), ("activation", str)):
        if not isinstance(value := getattr(options, name), kind | None):
            raise TypeError(f"{name}= must be a {'name' if kind is str else f'ttnn.{kind.__name__}'}, not {value!r}")
    fields: dict[str, Any] = {
        "open_precision": options.compute_kernel_config is None,
        "max_error": options.max_error,
        "out_dtype": options.dtype.name if options.dtype else "",
        "out_mem": DRAM if options.memory_config is None else str(Memory.from_ttnn(options.memory_config)),
        "activation": options.activation or "",
        "core_grid": "{}x{}".format(*grid_size(options.core_grid)) if options.core_grid else "",
    }
    if (compute := options.compute_kernel_config) is None:
        return fields
    if compute.math_fidelity.name == "Invalid":
        raise InputError("compute_kernel_config has no math_fidelity; give it one, such as ttnn.MathFidelity.HiFi2")
    return fields | {
        "fidelity": compute.math_fidelity.name,
        "math_approx": compute.math_approx_mode,
        "fp32_dest_acc": compute.fp32_dest_acc_en,
        "packer_l1_acc": compute.packer_l1_acc,
        "dst_full_sync": compute.dst_full_sync_en,
        "throttle_level": compute.throttle_level.value,
    }


def problem_of(a: Any, b: Any, bias: Any, options: Options) -> Problem:
    (M, K), (_, N) = matrix(tuple(a.shape), options.transpose_a), matrix(tuple(b.shape), options.transpose_b)
    open_precision = options.compute_kernel_config is None
    if open_precision:  # asked of ttnn, so that it follows the installed release
        plain = ttnn.MatmulParams()
        plain.output_dtype = options.dtype or a.dtype
        options = options._replace(
            compute_kernel_config=ttnn.create_matmul_attributes(a, b, plain, []).compute_kernel_config
        )
    fields: dict[str, Any] = problem_fields(options) | {
        "open_precision": open_precision,
        "transpose_a": options.transpose_a,
        "transpose_b": options.transpose_b,
    }
    for name, tensor in (("a", a), ("b", b)):
        fields[f"batch_{name}"] = math.prod(tuple(tensor.shape)[:-2])
        fields |= {f"{name}_dtype": tensor.dtype.name, f"{name}_mem": str(Memory.from_ttnn(tensor.memory_config()))}
    return Problem(M, K, N, bias="" if bias is None else bias.dtype.name, **fields)


def concrete(memory_config: Any, tensor: Any) -> Any:
    """With a shard shape for the tensor, if the config is sharded and has none."""
    memory, shape = Memory.from_ttnn(memory_config), (1, 1, *tensor.shape)
    if not memory.sharded or memory.cores or memory.layout == "ND_SHARDED":
        return memory_config
    return memory.spread(math.prod(shape[:-2]) * tiles(shape[-2]), tiles(shape[-1]), chip_of(tensor.device())).to_ttnn()
