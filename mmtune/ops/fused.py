"""ttnn's fused all-gather-matmul and matmul-reduce-scatter, on a ring. A mesh plan uses one only if it was measured."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from mmtune.errors import InputError, unknown
from mmtune.ops import collective, matmul
from mmtune.ops.base import Config, Op, Rule
from mmtune.ops.calls import DEVICE, OUT, Item, Kept, Line, Name, Variable, call
from mmtune.ops.chip import Chip, chip_of
from mmtune.ops.dtypes import DType
from mmtune.ops.matmul import launch
from mmtune.ops.matmul.candidate import TWO_D, Candidate
from mmtune.ops.program import program
from mmtune.ops.table import Array, Table
from mmtune.ops.tensors import TILE, check_sizes, make_mesh_tensor
from mmtune.ops.types import Device, Tensor, TorchTensor

KINDS = ("all_gather_matmul", "matmul_reduce_scatter")
COLLECTIVE_ROWS = 2
"""The last rows of the grid, which are left to the collective's workers."""
_SMALLEST_RING = 3
_MATMUL = matmul.Matmul()


@dataclass(frozen=True)
class Problem:
    """M, K and N are those of each chip's matmul: K after the gather, and N before the scatter."""

    M: int
    K: int
    N: int
    devices: int
    kind: str = KINDS[0]
    a_dtype: str = "BFLOAT16"
    b_dtype: str = ""
    out_dtype: str = ""
    fidelity: str = ""
    fp32_dest_acc: bool | None = None
    packer_l1_acc: bool | None = None

    def __post_init__(self) -> None:
        check_sizes(devices=self.devices)
        if self.kind not in KINDS:
            raise unknown("fused op", self.kind, KINDS)
        # The matmul's problem checks the fields that the two share, and fills in those that were left empty.
        filled = vars(self.local(""))
        vars(self).update({name: filled[name] for name in vars(self) if name in filled})
        split_size = self.K if self.gathers else self.N
        has_whole_tiles = self.M % TILE == 0 and split_size % (TILE * self.devices) == 0
        if self.devices < _SMALLEST_RING or not has_whole_tiles:
            raise InputError(
                f"{self.kind} needs a ring of {_SMALLEST_RING} or more chips with whole tiles on each",
                "change the sizes",
            )

    @property
    def gathers(self) -> bool:
        """Tell whether an all_gather comes before the matmul. If not, a reduce_scatter comes after it."""
        return self.kind == "all_gather_matmul"

    def local(self, core_grid: str) -> matmul.Problem:
        """Return each chip's matmul, on a grid such as `8x6`, or on the whole chip if that is empty."""
        fields = {name: value for name, value in vars(self).items() if name not in ("devices", "kind")}
        return matmul.Problem(**fields, core_grid=core_grid)


def _local(problem: Problem, chip: Chip) -> matmul.Problem:
    """Return each chip's matmul, on the cores that the collective leaves free."""
    return problem.local(f"{chip.grid_x}x{chip.grid_y - COLLECTIVE_ROWS}")


def _with_semaphores(chip: Chip) -> Chip:
    """Return the chip without the L1 that the collective's semaphores take."""
    return replace(chip, l1_bytes=chip.l1_bytes - collective.SEMAPHORE_BYTES)


def lines(p: Problem, chip: Chip, config: Config, a: Variable, b: Variable) -> list[Line]:
    """Write the lines that leave the result of rank-4 operands in `out`."""
    keywords = launch.keywords(_local(p, chip), chip, config)
    keywords["memory_config_mm"] = keywords.pop("memory_config")
    keywords |= {"dim": collective.WIDTH_DIM, "num_links": 1, "topology": Name("Topology.Ring")}
    offset = call("CoreCoord", 0, chip.grid_y - COLLECTIVE_ROWS)
    semaphores, synchronisation = collective.semaphores(chip, p.kind, count=2 if p.gathers else 3)
    keywords |= synchronisation
    if p.gathers:
        keywords |= {"persistent_output_buffer": None, "all_gather_core_grid_offset": offset}
        results = call("experimental.all_gather_matmul_async", a, b, memory_config_ag=launch.IN_DRAM, **keywords)
        return [semaphores, Line(OUT, Item(results, 1))]

    partial_sums = _persistent_buffer(p, "partial_sums", width=p.N)
    scattered = _persistent_buffer(p, "scattered", width=p.N // p.devices)
    keywords |= {"persistent_intermediate_buffer": partial_sums.target, "persistent_output_buffer": scattered.target}
    keywords |= {"reduce_scatter_core_grid_offset": offset, "memory_config_rs": launch.IN_DRAM}
    results = call("experimental.matmul_reduce_scatter_async", a, b, **keywords)
    # The next call reuses the persistent output, so the caller gets a copy.
    return [semaphores, partial_sums, scattered, Line(OUT, call("clone", Item(results, 1)))]


def _persistent_buffer(p: Problem, name: str, width: int) -> Line:
    shape = call("Shape", [1, 1, p.M, width])
    dtype = launch.dtype_name(DType(p.out_dtype))
    allocation = call("allocate_tensor_on_device", shape, dtype, Name("TILE_LAYOUT"), DEVICE, launch.IN_DRAM)
    return Line(Variable(name), Kept((name, p.M, width, p.out_dtype), allocation))


def _unfused(p: Problem, device: Device) -> Callable[[Tensor, Tensor], Tensor]:
    """Return the two ops one after the other, which is the gate's baseline."""
    default = {"family": "default"}
    multiply = launch.launcher(p.local(""), chip_of(device), default)
    if p.gathers:
        gather = collective.launcher("all_gather", default, device)
        return lambda a, b: multiply(gather(a), b)
    scatter = collective.launcher("reduce_scatter", default, device)
    return lambda a, b: scatter(multiply(a, b))


class Fused(Op[Problem]):
    """A fused op is tuned over the 2D configs of its matmul."""

    name = "fused"
    problem_type = Problem
    params = Candidate._fields
    constants = _MATMUL.constants
    kernel_folders = (
        *_MATMUL.kernel_folders[:1],
        "experimental/ccl/all_gather_async",
        "experimental/ccl/reduce_scatter_minimal_async",
    )
    rules = (
        Rule(
            "matmul",
            "the matmul passes its own rules, beside the collective's cores",
            lambda p, chip, c: _MATMUL.valid(_local(p, chip), _with_semaphores(chip), c),
        ),
        Rule(
            "one_block",
            "one output block a core, and K blocks within one chip's slice: the matmul follows the collective once",
            lambda p, chip, c: (
                (c.out_block_h == c.per_core_M)
                & (c.out_block_w == c.per_core_N)
                & (not p.gathers or p.K // TILE // p.devices % c.in0_block_w == 0)
            ),
            "hazard",
        ),
    )

    # With no timings of the fused ops to model them on, the matmul's own estimate orders the search.
    work = staticmethod(_MATMUL.work)
    estimate = staticmethod(_MATMUL.estimate)
    features = staticmethod(_MATMUL.features)
    decode = staticmethod(_MATMUL.decode)

    def candidates(self, problem: Problem, chip: Chip) -> Table:
        c = _MATMUL.candidates(_local(problem, chip), chip)
        return c.take(np.flatnonzero((c.family == TWO_D) & (c.transpose_mcast == 0) & (c.is_default == 0)))

    def encode(self, problem: Problem, chip: Chip, config: Config) -> Sequence[int]:
        return _MATMUL.encode(_local(problem, chip), chip, config)

    def facts(self, problem: Problem, chip: Chip) -> dict[str, float]:
        return _MATMUL.facts(_local(problem, chip), chip)

    def error(self, problem: Problem, chip: Chip, candidates: Table) -> Array:
        """Model the error of each chip's matmul. A plan adds that of the sum over chips."""
        return _MATMUL.error(_local(problem, chip), chip, candidates)

    def mesh(self, problem: Problem, board: str) -> tuple[tuple[int, int], str | None]:
        return collective.line_of(board, problem.devices), "ring"

    def operands(self, problem: Problem, device: Device, seed: int | None) -> Sequence[Tensor]:
        a_width = problem.K // problem.devices if problem.gathers else problem.K
        b_seed = seed + 1 if seed else seed
        a = make_mesh_tensor((1, 1, problem.M, a_width), problem.a_dtype, device, seed)
        b = make_mesh_tensor((1, 1, problem.K, problem.N), problem.b_dtype, device, b_seed)
        return [a, b]

    def launcher(self, problem: Problem, config: Config, device: Device) -> Callable[..., Tensor]:
        if config["family"] == "unfused":
            return _unfused(problem, device)
        a = Variable("a")
        b = Variable("b")
        run = program(lines(problem, chip_of(device), config, a, b), [a, b, DEVICE])
        return lambda *operands: run(*operands, device)

    def baseline(self, problem: Problem, chip: Chip) -> tuple[Problem, Config] | None:
        return problem, {"family": "unfused"}

    def reference(self, problem: Problem, *operands: TorchTensor) -> TorchTensor:
        import torch

        a, b = operands
        if problem.gathers:
            return torch.cat(list(a), -1) @ b
        sum_over_chips = (a @ b).sum(0)
        return torch.stack(sum_over_chips.chunk(problem.devices, -1))

    def function(self, config: Config) -> str:
        return "fused matmul"
