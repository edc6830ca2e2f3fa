"""ttnn's fused all-gather-matmul and matmul-reduce-scatter, on a ring. A mesh plan uses one only if it was measured."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mmtune.errors import InputError, unknown
from mmtune.ops import collective, matmul, resources
from mmtune.ops.base import Config, Op, Rule
from mmtune.ops.chip import Chip, chip_of
from mmtune.ops.matmul import launch
from mmtune.ops.matmul.candidate import TWO_D, Candidate
from mmtune.ops.table import Array, Table
from mmtune.ops.tensors import TILE, check_sizes, make_mesh_tensor, make_tensor, memory_named

KINDS = ("all_gather_matmul", "matmul_reduce_scatter")
COLLECTIVE_ROWS = 2
"""The last rows of the grid, which are left to the collective's workers."""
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
        filled = vars(self.local(""))
        vars(self).update({name: filled[name] for name in vars(self) if name in filled})
        if self.devices < 3 or self.M % TILE or (self.K if self.gathers else self.N) % (TILE * self.devices):
            raise InputError(f"{self.kind} needs a ring of 3 or more chips with whole tiles on each; change the sizes")

    @property
    def gathers(self) -> bool:
        return self.kind == KINDS[0]

    def local(self, core_grid: str) -> matmul.Problem:
        return matmul.Problem(
            **{k: v for k, v in vars(self).items() if k not in ("devices", "kind")}, core_grid=core_grid
        )


def _local(problem: Problem, chip: Chip) -> matmul.Problem:
    return problem.local(f"{chip.grid_x}x{chip.grid_y - COLLECTIVE_ROWS}")


def _with_semaphores(chip: Chip) -> Chip:
    return replace(chip, l1_bytes=chip.l1_bytes - 4096)


class Fused(Op[Problem]):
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
    work, estimate, features = (
        staticmethod(_MATMUL.work),
        staticmethod(_MATMUL.estimate),
        staticmethod(_MATMUL.features),
    )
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

    def operands(self, problem: Problem, device: Any, seed: int | None) -> Sequence[Any]:
        p = problem
        a = make_mesh_tensor((1, 1, p.M, p.K // p.devices if p.gathers else p.K), p.a_dtype, device, seed)
        return [a, make_mesh_tensor((1, 1, p.K, p.N), p.b_dtype, device, seed and seed + 1)]

    def launcher(self, problem: Problem, config: Config, device: Any) -> Callable[..., Any]:
        import ttnn

        chip, dram, p = chip_of(device), ttnn.DRAM_MEMORY_CONFIG, problem
        if config["family"] == "unfused":  # the gate's baseline
            plain, default = launch.launcher(p.local(""), chip, {"family": "default"}), {"family": "default"}
            kind, axis = "all_gather" if p.gathers else "reduce_scatter", int(device.shape[1] > 1)
            move = collective.bound(kind, 3, axis, default)
            if p.gathers:
                return lambda a, b: plain(move(a), b)
            return lambda a, b: move(plain(a, b))
        keywords = launch.keywords(_local(p, chip), chip, config)
        keywords["memory_config_mm"] = keywords.pop("memory_config")
        keywords |= {"dim": 3, "num_links": 1, "topology": ttnn.Topology.Ring}
        offset = ttnn.CoreCoord(0, chip.grid_y - COLLECTIVE_ROWS)

        def synchronised(
            count: int,
        ) -> dict[str, Any]:  # without the barrier, a fast chip overwrites a slow one's input
            signals, barrier = resources.semaphores(device, p.kind, count)
            return keywords | {"multi_device_global_semaphore": signals, "barrier_semaphore": barrier}

        def gather_matmul(a: Any, b: Any) -> Any:
            more = {"persistent_output_buffer": None, "all_gather_core_grid_offset": offset, "memory_config_ag": dram}
            return ttnn.experimental.all_gather_matmul_async(a, b, **more, **synchronised(2))[1]

        def buffer(width: int) -> Any:
            shape = (1, 1, p.M, width)
            return resources.kept(
                device,
                (shape, p.out_dtype, width == p.N),
                lambda: make_tensor(shape, p.out_dtype, memory_named("dram"), device, None),
            )

        def matmul_scatter(a: Any, b: Any) -> Any:
            more = {"persistent_intermediate_buffer": buffer(p.N), "persistent_output_buffer": buffer(p.N // p.devices)}
            more |= {"reduce_scatter_core_grid_offset": offset, "memory_config_rs": dram}
            # The next call reuses the persistent output, so the caller gets a copy.
            return ttnn.clone(ttnn.experimental.matmul_reduce_scatter_async(a, b, **more, **synchronised(3))[1])

        return gather_matmul if p.gathers else matmul_scatter

    def baseline(self, problem: Problem, chip: Chip) -> tuple[Problem, Config] | None:
        return problem, {"family": "unfused"}

    def reference(self, problem: Problem, *operands: Any) -> Any:
        import torch

        a, b = operands
        return torch.cat(list(a), -1) @ b if problem.gathers else torch.stack((a @ b).sum(0).chunk(problem.devices, -1))

    def function(self, config: Config) -> str:
        return "fused matmul"
