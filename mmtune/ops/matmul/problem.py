"""A matmul problem: everything about a call that the tuner may not change."""

import re
from dataclasses import dataclass, replace
from functools import lru_cache
from numbers import Real

from mmtune.errors import InputError, unknown
from mmtune.ops.chip import WORMHOLE, Chip
from mmtune.ops.tensors import DRAM, TILE_BYTES, Memory, check_sizes, dtype_named, memory_named, tiles

FIDELITIES = ("LoFi", "HiFi2", "HiFi3", "HiFi4")
ACTIVATIONS = ("relu", "relu6", "gelu", "gelu_approx", "silu", "sigmoid", "tanh")
THROTTLE_LEVELS = ("NO_THROTTLE", "LEVEL_1", "LEVEL_2", "LEVEL_3", "LEVEL_4", "LEVEL_5")
MAX_TENSOR_BYTES = 2**36
DEST_TILES = 8
DEST_TILES_FP32 = 4
"""The tiles that the destination registers hold, in 16 bits and in 32."""


class ChipsChoice(str):
    """A fidelity that was left open and depends on the chip: for fp32, ttnn takes HiFi3 on Wormhole."""

    def on(self, chip: Chip) -> str:
        return "HiFi3" if chip.arch == WORMHOLE else str(self)


@dataclass(frozen=True)
class Problem:
    """`[batch_a, M, K] x [batch_b, K, N]`. Precision that is left open becomes plain `ttnn.matmul`'s."""

    M: int
    K: int
    N: int
    batch_a: int = 1
    batch_b: int = 1
    a_dtype: str = "BFLOAT16"
    b_dtype: str = ""
    out_dtype: str = ""
    a_mem: str = DRAM
    b_mem: str = DRAM
    out_mem: str = DRAM
    transpose_a: bool = False
    """A is stored as [K, M]."""
    transpose_b: bool = False
    bias: str | bool = ""
    """The bias's dtype, or empty for none."""
    activation: str = ""
    fidelity: str = ""
    fp32_dest_acc: bool | None = None
    packer_l1_acc: bool | None = None
    dst_full_sync: bool = False
    math_approx: bool = False
    core_grid: str = ""
    """Such as 8x4: the cores that the pick is confined to."""
    open_precision: bool = False
    """The caller gave no compute config. The fields above hold the plain call's, and a candidate may change them."""
    max_error: float | None = None
    """The relative L2 error that is allowed. Without it, the plain call's error sets the budget."""
    throttle_level: int = 0
    """From 1 to 5, the compute config slows the matrix unit, which is the way round power-related hangs."""

    def __post_init__(self) -> None:
        check_sizes(M=self.M, K=self.K, N=self.N, batch_a=self.batch_a, batch_b=self.batch_b)
        a_dtype = dtype_named(self.a_dtype)
        b_dtype, out_dtype = dtype_named(self.b_dtype or a_dtype), dtype_named(self.out_dtype or a_dtype)
        fp32_out = out_dtype == "FLOAT32"
        states_accumulation = self.fp32_dest_acc is not None or self.packer_l1_acc is not None
        states_a_mode = self.dst_full_sync or self.math_approx or self.throttle_level
        states_precision = self.fidelity or states_accumulation or states_a_mode
        vars(self).update(
            open_precision=self.open_precision or not states_precision,
            max_error=checked_max_error(self.max_error),
            a_dtype=a_dtype,
            b_dtype=b_dtype,
            out_dtype=out_dtype,
            a_mem=str(memory_named(self.a_mem)),
            b_mem=str(memory_named(self.b_mem)),
            out_mem=str(memory_named(self.out_mem)),
            bias=_bias_dtype(self.bias),
            activation=_one_of("activation", self.activation, ACTIVATIONS),
            fidelity=_one_of("fidelity", self.fidelity, FIDELITIES) or _plain_fidelity(a_dtype, b_dtype),
            fp32_dest_acc=fp32_out if self.fp32_dest_acc is None else self.fp32_dest_acc,
            packer_l1_acc=not fp32_out if self.packer_l1_acc is None else self.packer_l1_acc,
        )
        if self.batch_a != self.batch_b and min(self.batch_a, self.batch_b) > 1:
            raise InputError(
                f"batch_a is {self.batch_a} and batch_b is {self.batch_b}; make them equal, or one of them 1"
            )
        if type(self.throttle_level) is not int or not 0 <= self.throttle_level < len(THROTTLE_LEVELS):
            raise InputError(f"throttle_level is {self.throttle_level!r}; give a whole number from 0 to 5")
        if self.core_grid and not re.fullmatch(r"[1-9]\d*x[1-9]\d*", self.core_grid):
            raise InputError(f"core_grid is {self.core_grid!r}; write columns by rows, like 8x4")
        largest = max(
            self.batch_a * self.Mt * self.Kt * TILE_BYTES[a_dtype],
            self.batch_b * self.Kt * self.Nt * TILE_BYTES[b_dtype],
            self.rows * self.Nt * TILE_BYTES[out_dtype],
        )
        if largest > MAX_TENSOR_BYTES:
            raise InputError(f"{self} has a tensor of {largest >> 30:,} GiB, which no chip holds; use smaller sizes")

    def __str__(self) -> str:
        a, b = (f"{batch}x" * (batch > 1) for batch in (self.batch_a, self.batch_b))
        words = [f"[{a}{self.M}x{self.K}] x [{b}{self.K}x{self.N}]", f"{self.a_dtype}*{self.b_dtype}", self.fidelity]
        words += [f"{name}={value}" for name in ("a_mem", "b_mem", "out_mem") if (value := getattr(self, name)) != DRAM]
        words += [name for name in ("transpose_a", "transpose_b", "bias") if getattr(self, name)]
        if self.throttle_level:
            words.append(f"throttle_level={self.throttle_level}")
        if self.max_error:
            words.append(f"max_error={self.max_error:g}")
        return " ".join([*words, self.activation]).strip()

    def with_fixed_precision(self) -> "Problem":
        """Return the problem of a caller who passes this compute config, and states no error."""
        return replace(self, open_precision=False, max_error=None)

    @property
    def Mt(self) -> int:
        return tiles(self.M)

    @property
    def Kt(self) -> int:
        return tiles(self.K)

    @property
    def Nt(self) -> int:
        return tiles(self.N)

    @property
    def batch(self) -> int:
        return max(self.batch_a, self.batch_b)

    @property
    def rows(self) -> int:
        """The output's height in tiles, over all batches."""
        return self.batch * self.Mt

    @property
    def a(self) -> Memory:
        return memory_named(self.a_mem)

    @property
    def b(self) -> Memory:
        return memory_named(self.b_mem)

    @property
    def out(self) -> Memory:
        return memory_named(self.out_mem)

    @property
    def a_tiles(self) -> tuple[int, int]:
        """A's height and width as stored."""
        return (self.batch_a * self.Kt, self.Mt) if self.transpose_a else (self.batch_a * self.Mt, self.Kt)

    @property
    def b_tiles(self) -> tuple[int, int]:
        return (self.batch_b * self.Nt, self.Kt) if self.transpose_b else (self.batch_b * self.Kt, self.Nt)

    @property
    def tile_bytes(self) -> tuple[int, int, int, int]:
        """Of A, B, the output and the bias."""
        bias = TILE_BYTES.get(str(self.bias), 0)
        return TILE_BYTES[self.a_dtype], TILE_BYTES[self.b_dtype], TILE_BYTES[self.out_dtype], bias

    @property
    def phases(self) -> int:
        """Passes of the matrix unit for one tile product."""
        return FIDELITIES.index(self.fidelity) + 1

    @property
    def dest_tiles(self) -> int:
        """The largest subblock. Full sync would allow twice as many tiles, which are not tried."""
        return DEST_TILES_FP32 if self.fp32_dest_acc else DEST_TILES

    def grid(self, chip: Chip) -> tuple[int, int]:
        """The cores that a candidate may use."""
        if not self.core_grid:
            return chip.grid_x, chip.grid_y
        x, y = map(int, self.core_grid.split("x"))
        return min(x, chip.grid_x), min(y, chip.grid_y)


def checked_max_error(value: object) -> float | None:
    """Raise InputError unless the value is a relative error, or None."""
    if value is None:
        return None
    if not isinstance(value, Real) or not 0 < float(value) < 1:
        raise InputError(f"max_error is {value!r}; give a relative error between 0 and 1, such as 0.01")
    return float(value)


@lru_cache(maxsize=256)
def _one_of(what: str, name: str, known: tuple[str, ...]) -> str:
    spellings = {each.lower(): each for each in known} | {"": "", "none": ""}
    if name.strip().lower() not in spellings:
        raise unknown(what, name, known)
    return spellings[name.strip().lower()]


def _bias_dtype(bias: str | bool) -> str:
    try:
        return "BFLOAT16" if bias is True else dtype_named(bias) if bias else ""
    except InputError:
        raise InputError(f"bias is {bias!r}; give true or false without quotes, or a dtype such as bf16") from None


def _plain_fidelity(a_dtype: str, b_dtype: str) -> str:
    if a_dtype == b_dtype == "FLOAT32":
        return ChipsChoice("HiFi4")
    return "LoFi" if a_dtype.endswith("_B") and b_dtype.endswith("_B") else "HiFi2"
