"""Run a config through ttnn's public ops, or write the same call as code to paste."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from mmtune.ops.base import Config
from mmtune.ops.chip import Chip, ttnn_is_at_least
from mmtune.ops.matmul.config import COMPUTE, GRID, MOVES, as_computed
from mmtune.ops.matmul.problem import THROTTLE_LEVELS, Problem
from mmtune.ops.tensors import DRAM, Memory, is_block_float, memory_named, repeated

_CONFIG_CLASSES = {
    "2d": "MatmulMultiCoreReuseMultiCastProgramConfig",
    "1d_in0": "MatmulMultiCoreReuseMultiCast1DProgramConfig",
    "1d_in1": "MatmulMultiCoreReuseMultiCast1DProgramConfig",
    "reuse": "MatmulMultiCoreReuseProgramConfig",
    "dram_sharded": "MatmulMultiCoreReuseMultiCastDRAMShardedProgramConfig",
    "minimal": "MinimalMatmulConfig",
}
_ACTIVATION_ARGUMENTS = {"gelu": ("GELU", 0.0), "gelu_approx": ("GELU", 1.0), "sigmoid": ("SIGMOID", 4.0, 0.0)}


@dataclass(frozen=True)
class Name:
    """A name in ttnn. With `Call` it describes a launch once, so that what is printed is what is run."""

    path: str

    def __repr__(self) -> str:
        return f"ttnn.{self.path}"


@dataclass(frozen=True)
class Call:
    path: str
    args: tuple[Any, ...] = ()
    keywords: dict[str, Any] = field(default_factory=dict)

    def __repr__(self) -> str:
        words = [*map(_text, self.args), *(f"{name}={_text(value)}" for name, value in self.keywords.items())]
        if len(self.keywords) < 4:
            return f"ttnn.{self.path}({', '.join(words)})"
        lines = "".join(f"\n{word}," for word in words).replace("\n", "\n    ")
        return f"ttnn.{self.path}({lines}\n)"


class _Variable(str):
    def __repr__(self) -> str:
        return str(self)


def _text(value: Any) -> str:
    return value.code() if isinstance(value, Memory) else repr(value)


def _built(value: Any) -> Any:
    """The ttnn object that a Name, a Call or a Memory describes."""
    import ttnn

    if isinstance(value, Memory):
        return value.to_ttnn()
    if not isinstance(value, Name | Call):
        return value
    found = ttnn
    for part in value.path.split("."):
        found = getattr(found, part)
    if isinstance(value, Name):
        return found
    return found(*map(_built, value.args), **{name: _built(each) for name, each in value.keywords.items()})


def _activation_call(name: str) -> Call:
    op_type, *params = _ACTIVATION_ARGUMENTS.get(name, (name.upper(),))
    return Call("UnaryWithParam", (Name(f"UnaryOpType.{op_type}"), *params))


def activation(name: str) -> Any:
    return _built(_activation_call(name.strip().lower()))


def keywords(p: Problem, chip: Chip, config: Config) -> dict[str, Any]:
    """The keywords of the ttnn call that runs the config."""
    return {name: _built(value) for name, value in _keywords(p, chip, config).items()}


def function(p: Problem, config: Config) -> str:
    if config["family"] == "minimal":
        return "experimental.minimal_matmul"
    return "linear" if p.bias else "matmul"


def _moves(p: Problem, chip: Chip, config: Config) -> dict[str, list[Call]]:
    """The ops that each tensor goes through, as calls that lack their first argument."""
    dram, family = memory_named(DRAM), config["family"]
    steps: dict[str, list[Call]] = {"a": [], "b": [], "bias": [], "out": []}
    for name, memory, transposed in (("a", p.a, p.transpose_a), ("b", p.b, p.transpose_b)):
        if config.get(f"move_{name}") and memory.sharded:
            steps[name].append(Call("to_memory_config", (dram,)))
        if config.get(f"move_{name}") and transposed and family == "minimal":
            steps[name].append(Call("transpose", (-2, -1), {"memory_config": dram}))
    if config.get("move_a") and family == "dram_sharded":
        cores = config["in0_shard_cores"]
        shards = Memory("L1", "WIDTH_SHARDED", 1, p.Kt // cores, cores, min(cores, chip.grid_x))
        steps["a"].append(Call("to_memory_config", (shards,)))
    if p.bias and p.b.sharded and not config.get("move_b") and family != "minimal":
        steps["bias"].append(Call("to_memory_config", (replace(p.b.spread(p.Kt, p.Nt, chip), shard_h=1),)))
    if config.get("move_out"):
        if family == "dram_sharded" and p.out.sharded:
            steps["out"].append(Call("to_memory_config", (dram,)))
        steps["out"].append(Call("to_memory_config", (p.out.spread(p.rows, p.Nt, chip),)))
    return steps


def compute_config(p: Problem) -> Call:
    """Describe the problem's compute config."""
    fields: dict[str, Any] = {
        "math_fidelity": Name(f"MathFidelity.{p.fidelity}"),
        "math_approx_mode": p.math_approx,
        "fp32_dest_acc_en": p.fp32_dest_acc,
        "packer_l1_acc": p.packer_l1_acc,
    }
    if p.dst_full_sync:
        fields["dst_full_sync_en"] = True
    if p.throttle_level:
        fields["throttle_level"] = Name(f"ThrottleLevel.{THROTTLE_LEVELS[p.throttle_level]}")
    return Call("WormholeComputeKernelConfig", (), fields)


def _keywords(p: Problem, chip: Chip, config: Config) -> dict[str, Any]:
    p = as_computed(p, config)
    family = config["family"]
    activation = _activation_call(p.activation) if p.activation else None
    fields = {k: v for k, v in config.items() if k not in ("family", "in0_shard_cores", COMPUTE, *MOVES)}
    if GRID in fields:
        fields[GRID] = Call("CoreCoord", tuple(fields[GRID]))
    if fields.get("num_workers_per_dram_bank") == 1:
        del fields["num_workers_per_dram_bank"]  # older releases lack the argument

    keywords: dict[str, Any] = {}
    out = memory_named(DRAM) if config.get("move_out") else p.out
    if family == "minimal":
        keywords = {"config": Call(_CONFIG_CLASSES[family], (), fields), "fused_activation": activation}
        out = out.spread(p.rows, p.Nt, chip)
    else:
        keywords = {"transpose_a": p.transpose_a, "transpose_b": p.transpose_b}
        if family == "default":
            keywords["activation"] = activation
        else:
            fields |= {"fused_activation": activation} if activation else {}
            keywords["program_config"] = Call(_CONFIG_CLASSES[family], (), fields)
        # These kernels derive the shards from the config, and the rules have checked that they are the ones asked for.
        out = Memory("L1", "WIDTH_SHARDED") if family == "dram_sharded" else Memory(out.buffer, out.layout)
    return {name: value for name, value in keywords.items() if value} | {
        # Always passed: with a program config and none of these, ttnn drops to LoFi.
        "compute_kernel_config": compute_config(p),
        "dtype": Name(p.out_dtype.lower()),
        "memory_config": out,
    }


def _repeats_a(p: Problem, config: Config) -> bool:
    return bool(config.get("move_a")) and p.batch_a < p.batch_b


def launcher(
    p: Problem, chip: Chip, config: Config, compute_kernel_config: Any = None, memory_config: Any = None
) -> Callable[..., Any]:
    """A function of (a, b, bias). The caller's own ttnn objects, where given, are passed on untouched."""
    import ttnn

    given = keywords(p, chip, config)
    moves = {
        name: [
            (call.path, list(map(_built, call.args)), {k: _built(v) for k, v in call.keywords.items()})
            for call in calls
        ]
        for name, calls in _moves(p, chip, config).items()
    }
    if compute_kernel_config is not None:
        given["compute_kernel_config"] = compute_kernel_config
    if memory_config is not None and (p.out.cores or p.out.layout == "ND_SHARDED"):
        if moves["out"]:
            moves["out"][-1] = ("to_memory_config", [memory_config], {})
        elif config["family"] == "minimal":
            given["memory_config"] = memory_config

    def multiply(a: Any, b: Any, bias: Any = None) -> Any:
        if minimal:
            return ttnn.experimental.minimal_matmul(a, b, bias_tensor=bias, **given)
        if bias is None:
            return ttnn.matmul(a, b, **given)
        if bias.is_sharded() and not moves["bias"]:
            bias = ttnn.to_memory_config(bias, ttnn.DRAM_MEMORY_CONFIG)
        return ttnn.linear(a, b, bias=bias, **given)

    def moved(name: str, tensor: Any) -> Any:
        for path, args, more in moves[name]:
            tensor = getattr(ttnn, path)(tensor, *args, **more)
        return tensor

    def move_and_multiply(a: Any, b: Any, bias: Any = None) -> Any:
        a = moved("a", a)
        if repeat:
            a = repeated(a, [*tuple(b.shape)[:-2], 1, 1])
        return moved("out", multiply(a, moved("b", b), moved("bias", bias)))

    minimal, repeat = config["family"] == "minimal", _repeats_a(p, config)
    return move_and_multiply if repeat or any(moves.values()) else multiply


def code(p: Problem, chip: Chip, config: Config) -> str:
    """Python that computes `out` from the device tensors `a`, `b` and, if there is one, `bias`."""
    moves = _moves(p, chip, config)
    if _repeats_a(p, config):
        moves["a"].append(
            Call("repeat", (_Variable("[*tuple(b.shape)[:-2], 1, 1]"),), {"memory_config": memory_named(DRAM)})
        )
        if is_block_float(p.a_dtype) and not ttnn_is_at_least(0, 81):  # as in `repeated`
            there, back = (Call("typecast", (Name(dtype),)) for dtype in ("bfloat16", p.a_dtype.lower()))
            moves["a"][-1:] = there, moves["a"][-1], back
    lines, names = [], {name: name for name in moves}

    def move(name: str, result: str) -> None:
        for call in moves[name]:
            lines.append(f"{result} = {Call(call.path, (_Variable(names[name]), *call.args), call.keywords)!r}")
            names[name] = result

    move("a", "a_moved")
    move("b", "b_moved")
    move("bias", "bias_moved")
    bias = {"bias_tensor" if config["family"] == "minimal" else "bias": _Variable(names["bias"])} if p.bias else {}
    operands = _Variable(names["a"]), _Variable(names["b"])
    lines.append(f"out = {Call(function(p, config), operands, bias | _keywords(p, chip, config))!r}")
    move("out", "out")
    return "\n".join(lines)
