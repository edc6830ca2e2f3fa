"""A program that was written for 64bc345, on its public interface alone. It must keep running as it is."""

from dataclasses import dataclass

import torch

import mmtune
from mmtune.errors import (
    CardLostError,
    FallbackError,
    FallbackWarning,
    InputError,
    LabelError,
    NoConfigError,
    ShapeError,
)
from mmtune.ops import Chip, Config, Constant, Op, Rule, Table


@dataclass(frozen=True)
class Problem:
    size: int


class Doubling(Op[Problem]):
    """A plug-in that uses each name that the guide has one import."""

    name = "doubling"
    problem_type = Problem
    params = ("chunk",)
    on_host = True
    rules = (Rule("fits", "a chunk is no larger than the input", lambda p, chip, c: c.chunk <= p.size),)
    constants = {"call": Constant(1000, "ns a chunk", 1)}  # noqa: RUF012

    def candidates(self, problem: Problem, chip: Chip) -> Table:
        return Table.product(chunk=(16, 32, 64))

    def estimate(self, x: Table, k: Table) -> Table:
        return Table(time_ns=x.size / x.chunk * k.call)

    def operands(self, problem, device, seed):
        return [torch.linspace(-1, 1, problem.size)]

    def launcher(self, problem: Problem, config: Config, device):
        return lambda x: torch.cat([2 * part for part in x.split(config["chunk"])])

    def reference(self, problem, x):
        return 2 * x


def use_the_plug_in():
    double = mmtune.select("doubling", size=32)
    assert double.decision.config == {"chunk": 32}
    assert double(torch.ones(32)).sum() == 64


def use_the_errors():
    assert issubclass(InputError, ValueError)
    assert issubclass(LabelError, InputError)
    assert issubclass(FallbackWarning, UserWarning)
    for error in (CardLostError, FallbackError, LabelError, NoConfigError, ShapeError):
        assert issubclass(error, RuntimeError)


def use_a_mesh(mesh):
    import ttnn

    weight = torch.ones(128, 256, dtype=torch.bfloat16)
    x = ttnn.from_torch(weight[:32], layout=ttnn.TILE_LAYOUT, device=mesh)

    hidden = mmtune.linear(x, weight, weight[0, :128], activation="relu", out_placement=-1)
    assert tuple(hidden.shape) == (32, 64)
    assert tuple(mmtune.redistribute(hidden, "replicate").shape) == (32, 128)
    out = mmtune.matmul(hidden, weight, placements=(-1, None), out_placement="replicate")
    assert tuple(out.shape) == (32, 256)

    decision = mmtune.explain(x, weight, transpose_b=True, out_placement="replicate")
    assert isinstance(decision, mmtune.Decision)
    assert decision.basis in ("measured", "predicted", "default")
    assert decision.placements["out"] == "replicate"
    assert decision.op in decision.code
    assert decision.family == decision.config["family"]
    assert decision.predicted_ns > 0
    assert all(step.name and step.predicted_ns >= 0 for step in decision.steps)
    for name in ("reason", "extrapolating", "bottleneck", "runners_up", "measurement"):
        assert hasattr(decision, name), name

    assert isinstance(mmtune.place(weight, like=x, transpose_b=True), ttnn.Tensor)
    mmtune.invalidate(weight)
    mmtune.invalidate()

    square = ttnn.allocate_tensor_on_device(ttnn.Shape([2048, 2048]), ttnn.bfloat16, ttnn.TILE_LAYOUT, mesh)
    advice = mmtune.advise(square, square, placements=(-1, -2), out_placement="replicate")
    assert advice
    for each in advice:
        assert isinstance(each, mmtune.Advice)
        assert each.after_ns < each.before_ns

    reports = []
    with mmtune.patched(reports.append):
        ttnn.matmul(x, x, transpose_b=True)
    assert "1 calls tuned" in reports[0]

    assert tuple(mmtune.einsum("mk,nk->mn", weight, weight, device=mesh).shape) == (128, 128)
    scaled = mmtune.scaled_matmul(x, weight.T, 1.0, 1.0, 1.0, dtype=ttnn.bfloat8_b)
    assert scaled.dtype == ttnn.bfloat8_b

    try:
        mmtune.matmul(x, x)
    except ShapeError:
        return
    raise AssertionError("shapes that don't match were multiplied")


if __name__ == "__main__":
    use_the_errors()
    use_the_plug_in()
    assert "TT_METAL_MOCK_CLUSTER_DESC_PATH" in mmtune.mock.environment("n300")
    with mmtune.mock.open("n300", (1, 2), fabric="line") as mesh:
        use_a_mesh(mesh)
    print("done")
