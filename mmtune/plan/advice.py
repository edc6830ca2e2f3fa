"""What the caller could change to make a product faster. Every figure comes from the cost model."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from mmtune import ops
from mmtune.errors import InputError, NoConfigError
from mmtune.ops import Chip
from mmtune.ops.matmul import Problem, accuracy, launch
from mmtune.ops.matmul.hazards import too_wide_for_dram_shards
from mmtune.ops.matmul.l1 import operand_bytes
from mmtune.ops.matmul.problem import FIDELITIES
from mmtune.ops.table import divisors
from mmtune.ops.tensors import DRAM, TILE, memory_named
from mmtune.plan import placement
from mmtune.plan import planner as plan
from mmtune.plan.planner import Request, copy_ns
from mmtune.selector import picker
from mmtune.selector.decision import Decision

MIN_GAIN = 0.1
"""Gains below this are within the model's error, and go unsaid."""
_LOWER_DTYPE = {"FLOAT32": "BFLOAT16", "BFLOAT16": "BFLOAT8_B", "BFLOAT8_B": "BFLOAT4_B"}


@dataclass(frozen=True)
class Advice:
    change: str
    before_ns: float
    after_ns: float
    conversion_ns: float
    """Paid once if the tensor is made that way or kept; otherwise at each call."""
    code: str
    """It leaves the product in `out`, given the device tensors `a`, `b` and any `bias`."""
    changes_result: bool = False
    before_error: float | None = None
    after_error: float | None = None
    """For advice that changes the result: the modelled relative L2 errors, against the operands as they are now."""

    def __str__(self) -> str:
        times = f"{self.before_ns / 1e3:,.1f} us -> {self.after_ns / 1e3:,.1f} us"
        times += f", and {self.conversion_ns / 1e3:,.1f} us to convert"
        if self.before_error is not None:
            times += f"; error {self.before_error:.2g} -> {self.after_error:.2g}"
        return "\n    ".join([f"{self.change}: {times}", *self.code.splitlines()])


def for_chip(p: Problem, chip: Chip, fixed: Collection[str] = (), operands_loaded: bool = False) -> list[Advice]:
    """The best advice of each kind. Tensors named in `fixed` are left alone."""
    op = ops.get("matmul")
    if operands_loaded:
        chip = replace(chip, l1_bytes=chip.l1_bytes + operand_bytes(p, chip))
    now = picker.decide(op, p, op.loaded(p, chip))
    before = now.predicted_ns
    best: dict[str, Advice] = {}
    for kind, change, fields, lines in _changes(p, chip):
        tensors = {name.split("_")[0] for name in fields} | ({"a", "b"} if kind == "padding" else set())
        try:
            other = replace(p, **fields)
            if other == p or tensors & set(fixed):
                continue
            then = picker.decide(op, other, op.loaded(other, chip))
        except (InputError, NoConfigError):  # it doesn't fit
            continue
        after = then.predicted_ns
        if after < (1 - MIN_GAIN) * before and (kind not in best or after < best[kind].after_ns):
            sizes = {"a": other.a_tiles, "b": other.b_tiles}
            conversion = sum(
                copy_ns(chip, h * w * size)
                for (name, (h, w)), size in zip(sizes.items(), p.tile_bytes, strict=False)
                if name in tensors
            )
            code = "\n".join([*lines, _call(other)])
            best[kind] = Advice(change, before, after, conversion, code)
            if kind in ("dtype", "fidelity"):
                best[kind] = _with_errors(best[kind], now, then)
    return sorted(best.values(), key=lambda advice: (advice.changes_result, advice.after_ns))


def _with_errors(advice: Advice, now: Decision, then: Decision) -> Advice:
    """Mark advice as changing the result. Storing B in another dtype rounds it, which adds to the product's error."""
    b_dtype = then.problem.b_dtype
    rounding_of_b = 0 if b_dtype == now.problem.b_dtype else accuracy.ROUNDING[b_dtype]
    after_error = math.hypot(then.predicted_error or 0, rounding_of_b)
    return replace(advice, changes_result=True, before_error=now.predicted_error, after_error=after_error)


def _changes(p: Problem, chip: Chip) -> Iterator[tuple[str, str, dict[str, Any], list[str]]]:
    """A kind, the change in words, the problem's new fields, and the lines that make it."""

    def moved(name: str, memory: str) -> tuple[dict[str, Any], list[str]]:
        tiles = {"a": p.a_tiles, "b": p.b_tiles, "out": (p.rows, p.Nt)}[name]
        spread = memory_named(memory).spread(*tiles, chip)
        source = f"ttnn.to_memory_config({name}, ttnn.DRAM_MEMORY_CONFIG)" if getattr(p, name).sharded else name
        lines = [] if name == "out" else [f"{name} = ttnn.to_memory_config({source}, {spread.code()})"]
        return {f"{name}_mem": memory if name == "out" else str(spread)}, lines

    layouts = {
        "l1": "interleaved",
        "l1_height": "height-sharded",
        "l1_width": "width-sharded",
        "l1_block": "block-sharded",
    }
    for memory, words in layouts.items():
        yield "a", f"keep A {words} in L1", *moved("a", memory)
        yield "out", f"leave the output {words} in L1", *moved("out", memory)
    if p.batch_b == 1 and not p.transpose_b and not too_wide_for_dram_shards(p.Nt, chip):
        yield "b", "width-shard B over the DRAM banks", *moved("b", "dram_width")
    if p.b.sharded:
        yield "b", "interleave B in DRAM", *moved("b", "dram")
    # A Kt with few divisors leaves in0_block_w no choice. Zeros along K change nothing.
    if not (p.a.sharded or p.b.sharded) and max(d for d in divisors(p.Kt) if d <= 16) < 4 < p.Kt:
        K = -(-p.Kt // 4) * 4 * TILE
        pads = [[(0, K - p.K), (0, 0)][:: 1 if first else -1] for first in (p.transpose_a, not p.transpose_b)]
        lines = [
            f"{n} = ttnn.pad({n}, [(0, 0)] * (len({n}.shape) - 2) + {pad}, 0.0)"
            for n, pad in zip("ab", pads, strict=True)
        ]
        yield "padding", f"pad K from {p.K} to {K} with zeros", {"K": K}, lines
    if p.max_error:  # The caller has said how much precision is needed, and the pick has used what is spare.
        return
    if lower := _LOWER_DTYPE.get(p.b_dtype):
        fields = {"b_dtype": lower}
        if p.open_precision:  # The plain call's fidelity follows the dtypes.
            fields["fidelity"] = ""
        yield "dtype", f"store B as {lower}", fields, [f"b = ttnn.typecast(b, ttnn.{lower.lower()})"]
    if p.phases > 1:
        fidelity = FIDELITIES[p.phases - 2]
        yield "fidelity", f"compute at {fidelity}", {"fidelity": fidelity, "open_precision": False}, []


def _call(p: Problem) -> str:
    words = ["a", "b", *(f"{name}=True" for name in ("transpose_a", "transpose_b") if getattr(p, name))]
    words += ["bias=bias"] * bool(p.bias) + [f"activation={p.activation!r}"] * bool(p.activation)
    words += [f"dtype=ttnn.{p.out_dtype.lower()}"] * (p.out_dtype != p.a_dtype)
    words += [f"memory_config={p.out.code()}"] * (p.out_mem != DRAM)
    words += [f"core_grid=({p.core_grid.replace('x', ', ')})"] * bool(p.core_grid)
    if p.max_error:
        words.append(f"max_error={p.max_error}")
    if not p.open_precision:
        words.append(f"compute_kernel_config={launch.compute_config(p)!r}")
    return f"out = mmtune.matmul({', '.join(words)})"


def for_mesh(request: Request) -> list[Advice]:
    """Another placement of B, which is usually a weight, or of the result. A's is taken as given."""
    mesh, b, before = request.mesh.shape, request.b, plan.plans(request)[0].decision.predicted_ns
    found = []
    if b.placement is not None:
        best = None
        for where in product(*([None, -1, -2] if size > 1 else [None] for size in mesh)):
            if where != b.placement and placement.local_shape(b.shape, where, mesh):
                after = _cheapest(request._replace(b=b._replace(placement=where)))
                best = min(best or (after, where), (after, where), key=lambda each: each[0])
        if best and best[0] < (1 - MIN_GAIN) * before:
            words = placement.named(best[1], "NK" if b.transposed else "KN", mesh)
            conversion = plan.redistribution(request.mesh, b, best[1])[1]
            found.append(
                Advice(f"place B as {words}", before, best[0], conversion, _mesh_code(request, best[1], request.out))
            )
    if request.out is not None and (after := _cheapest(request._replace(out=None))) < (1 - MIN_GAIN) * before:
        found.append(Advice("leave the result sharded", before, after, 0, _mesh_code(request, None, None)))
    return sorted(found, key=lambda advice: advice.after_ns)


def _cheapest(request: Request) -> float:
    try:
        return plan.plans(request)[0].decision.predicted_ns
    except (InputError, NoConfigError):  # it would need a fabric, or doesn't fit
        return float("inf")


def _mesh_code(request: Request, b_at: placement.Placement | None, out: placement.Placement | None) -> str:
    fields, b = dict(request.fields), request.b
    sized = Problem(
        1,
        1,
        1,
        1,
        1,
        request.a.dtype,
        b.dtype,
        transpose_a=request.a.transposed,
        transpose_b=b.transposed,
        bias=bool(request.bias),
        **fields,
    )
    call = _call(sized) if out is None else f"{_call(sized)[:-1]}, out_placement={out})"
    return call if b_at is None else f"b = mmtune.redistribute(b, {b_at})\n{call}"
