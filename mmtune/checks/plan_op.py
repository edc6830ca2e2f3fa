"""A mesh product as an op whose candidates are its plans, so that `verify` can time the pick against the others."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from mmtune.errors import InputError, unknown
from mmtune.ops import Chip, Config, Op, Table, matmul
from mmtune.ops.collective import LINKS, rings
from mmtune.ops.tensors import DRAM, check_sizes, dtype_named
from mmtune.plan import placement
from mmtune.plan import planner as plan
from mmtune.plan.placement import PARTIAL, REPLICATED, Mesh, Placement
from mmtune.plan.planner import Operand, Plan, Request

_ROLES = {None: "nothing", -1: "N", -2: "M", PARTIAL: "K"}
_DIMS = {
    "a": {"batch": -3, "m": -2, "k": -1},
    "b": {"batch": -3, "k": -2, "n": -1},
    "out": {"batch": -3, "m": -2, "n": -1},
}


def mesh_named(text: str) -> tuple[int, int]:
    rows, _, columns = text.lower().partition("x")
    if not (rows.isdecimal() and columns.isdecimal() and int(rows) * int(columns)):
        raise InputError(f"the mesh is {text!r}; write rows by columns, like 2x4")
    return int(rows), int(columns)


def board_mesh(chip: Chip, shape: tuple[int, int], ring: bool) -> Mesh:
    """A mesh with a fabric, from the board's name alone."""
    return Mesh(
        chip, shape, True, rings(chip.board, shape) if ring else (False, False), (LINKS.get(chip.board, 1),) * 2
    )


def placement_named(tensor: str, text: str, shape: tuple[int, ...], mesh: tuple[int, ...]) -> Placement | None:
    """From `host`, or from `replicate` or a dim's letter, once or for each axis: `K`, `M,replicate`."""
    if text.lower() == "host":
        return None
    names = {"replicate": None} | _DIMS[tensor]
    words = [word.strip().lower() for word in text.split(",")]
    if strange := [word for word in words if word not in names]:
        raise unknown(f"placement of {tensor}", strange[0], names)
    where = placement.parsed([names[word] for word in words], len(shape), mesh)
    if placement.local_shape(shape, where, mesh) is None:
        raise InputError(f"{tensor}, of shape {shape}, does not divide evenly as {text!r} asks; shard another dim")
    return where


def request_named(p: matmul.Problem, mesh: Mesh, a_on: str, b_on: str, out_on: str | None) -> Request:
    """A logical problem on a mesh, with its tensors placed by name."""
    if p.transpose_a or p.transpose_b or p.a.sharded or p.b.sharded:
        raise InputError("a mesh plan is explained for plain interleaved operands; add --mesh 1x1 for one chip's share")
    a, b, out = (p.batch_a, p.M, p.K), (p.batch_b, p.K, p.N), (p.batch, p.M, p.N)
    names: tuple[str, ...] = (
        "out_dtype",
        "out_mem",
        "activation",
        "fidelity",
        "fp32_dest_acc",
        "packer_l1_acc",
        "core_grid",
    )
    names += ("open_precision", "max_error")
    return Request(
        mesh,
        Operand(a, p.a_dtype, p.a_mem, placement_named("a", a_on, a, mesh.shape)),
        Operand(b, p.b_dtype, p.b_mem, placement_named("b", b_on, b, mesh.shape)),
        Operand((1, p.N), str(p.bias), placement=None) if p.bias else None,
        placement_named("out", out_on, out, mesh.shape) if out_on else None,
        tuple((name, getattr(p, name)) for name in names),
    )


@dataclass(frozen=True)
class Problem:
    """Logical sizes, with operands placed by name. The result is replicated, so that all plans end alike."""

    M: int
    K: int
    N: int
    mesh: str = "1x2"
    a: str = "replicate"
    b: str = "N"
    dtype: str = "BFLOAT16"
    ring: bool = False

    def __post_init__(self) -> None:
        check_sizes(M=self.M, K=self.K, N=self.N)
        vars(self)["dtype"] = dtype_named(self.dtype)
        if None in (operand.placement for operand in self.operands()):
            raise InputError("a plan is timed on device tensors; place a and b on a dim, or replicate them")

    def __str__(self) -> str:
        sizes = f"[{self.M}x{self.K}] on {self.a} x [{self.K}x{self.N}] on {self.b}"
        return f"{sizes}, {self.dtype}, {self.mesh} mesh{' with a ring' * self.ring}"

    def operands(self) -> list[Operand]:
        shapes = {"a": (self.M, self.K), "b": (self.K, self.N)}
        return [
            Operand(shape, self.dtype, DRAM, placement_named(n, getattr(self, n), shape, mesh_named(self.mesh)))
            for n, shape in shapes.items()
        ]


@lru_cache(maxsize=16)
def _plans(problem: Problem, chip: Chip) -> dict[tuple[int, ...], Plan]:
    a, b = problem.operands()
    found = plan.plans(Request(board_mesh(chip, mesh_named(problem.mesh), problem.ring), a, b, out=REPLICATED))
    return {_key(each): each for each in found}


def _key(chosen: Plan) -> tuple[int, ...]:
    return (*(list(_ROLES).index(role) for role in chosen.roles), bool(chosen.fused))


class MeshPlan(Op[Problem]):
    name = "mesh_plan"
    problem_type = Problem
    params = ("axis_0", "axis_1", "fused", "plan_ns")
    is_learned = False

    def candidates(self, problem: Problem, chip: Chip) -> Table:
        """List the plans that are within the error budget."""
        allowed = {key: each for key, each in _plans(problem, chip).items() if not each.over_budget}
        rows = [(*key, round(each.decision.predicted_ns)) for key, each in allowed.items()]
        return Table.of_rows(self.params, rows)

    def encode(self, problem: Problem, chip: Chip, config: Config) -> Sequence[int]:
        if (key := self._config_key(config)) not in _plans(problem, chip):
            raise InputError(f"{problem} has no plan {config}")
        return (*key, round(_plans(problem, chip)[key].decision.predicted_ns))

    def _config_key(self, config: Config) -> tuple[int, ...]:
        return (*(list(_ROLES.values()).index(name) for name in config["splits"]), config["fused"])

    def decode(self, row: Mapping[str, int]) -> Config:
        return {"splits": [list(_ROLES.values())[row[axis]] for axis in self.params[:2]], "fused": bool(row["fused"])}

    def estimate(self, x: Table, k: Table) -> Table:
        return Table(time_ns=x.plan_ns * 1.0)

    def mesh(self, problem: Problem, board: str) -> tuple[tuple[int, int], str | None]:
        return mesh_named(problem.mesh), "ring" if problem.ring else "line"

    def operands(self, problem: Problem, device: Any, seed: int | None) -> Sequence[Any]:
        import torch

        from mmtune.runtime.weights import Form, upload

        generator = torch.Generator().manual_seed(seed or 0)
        forms = [Form(o.shape, False, o.dtype, o.placement or REPLICATED, DRAM) for o in problem.operands()]
        return [upload(torch.randn(form.shape, generator=generator), form, device) for form in forms]

    def launcher(self, problem: Problem, config: Config, device: Any) -> Callable[..., Any]:
        from mmtune.runtime.api import call_for

        def run(a: Any, b: Any) -> Any:
            if not calls:
                calls.append(copy.copy(call_for(a, b, out_placement="replicate")[0]))
                calls[0].use(next(p for p in plan.plans(calls[0].request) if _key(p) == self._config_key(config)))
            return calls[0].run(a, b, None, device)

        calls: list[Any] = []
        return run

    def reference(self, problem: Problem, *operands: Any) -> Any:
        import torch

        mesh = mesh_named(problem.mesh)
        a, b = (
            placement.joined(chips.__getitem__, o.placement or REPLICATED, mesh)
            for o, chips in zip(problem.operands(), operands, strict=True)
        )
        return torch.stack([a @ b] * math.prod(mesh))
