"""ttnn's scaled dot-product attention: the grid and the two chunk sizes. It registers by entry point, as any op can."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from mmtune.errors import InputError
from mmtune.ops import Chip, Config, Constant, Op, Rule, Table
from mmtune.ops.tensors import DRAM, TILE, TILE_BYTES, check_sizes, dtype_named, make_tensor, memory_named


@dataclass(frozen=True)
class Problem:
    heads: int
    tokens: int
    head_dim: int
    batch: int = 1
    kv_heads: int = 0
    """Fewer than `heads` for grouped queries."""
    causal: bool = True
    dtype: str = "BFLOAT16"

    def __post_init__(self) -> None:
        vars(self).update(kv_heads=self.kv_heads or self.heads, dtype=dtype_named(self.dtype))
        check_sizes(**{name: getattr(self, name) for name in ("heads", "tokens", "head_dim", "batch", "kv_heads")})
        if self.head_dim % TILE or self.heads % self.kv_heads or self.dtype == "FLOAT32":
            raise InputError(
                "attention takes no fp32, a head_dim in whole tiles, and kv_heads that divide heads; change them"
            )


def l1_bytes(p: Problem, c: Table) -> Any:
    """At most: Q, K and V double-buffered, the output, and in bf16 the scores, running outputs and statistics."""
    q, k, d = c.q_chunk_size // TILE, c.k_chunk_size // TILE, p.head_dim // TILE
    tiles = 2 * q * d + 4 * k * d + np.maximum(q * d, 16)
    return tiles * TILE_BYTES[p.dtype] + (q * k + 2 * q * d + 5 * q + 8) * TILE_BYTES["BFLOAT16"]


class Attention(Op[Problem]):
    name = "sdpa"
    problem_type = Problem
    params = ("is_default", "grid_x", "grid_y", "q_chunk_size", "k_chunk_size")
    kernel_folders = ("transformer/sdpa/device/kernels",)
    rules = (
        Rule(
            "grid",
            "the grid is within the chip's",
            lambda p, chip, c: (c.grid_x <= chip.grid_x) & (c.grid_y <= chip.grid_y),
        ),
        Rule(
            "chunks",
            "chunks are whole tiles",
            lambda p, chip, c: (c.q_chunk_size % TILE == 0) & (c.k_chunk_size % TILE == 0),
        ),
        Rule("l1_fit", "the buffers fit the L1 that is free", lambda p, chip, c: l1_bytes(p, c) <= chip.l1_bytes),
    )
    constants = {  # noqa: RUF012
        "product": Constant(35, "ns a tile product", 1),
        "softmax": Constant(150, "ns a tile of scores", 1),
        "step": Constant(1000, "ns a pair of chunks", 1),
        "dram": Constant(0.005, "ns a byte", 1),
    }

    def candidates(self, problem: Problem, chip: Chip) -> Table:
        chunks = [
            size for size in (32, 64, 96, 128, 192, 256, 384, 512, 1024) if size < 2 * problem.tokens or size == TILE
        ]
        grids = {
            "grid_x": sorted({min(8, chip.grid_x), chip.grid_x}),
            "grid_y": sorted({chip.grid_y // 2, chip.grid_y}),
        }
        tuned = Table.product(is_default=[0], **grids, q_chunk_size=chunks, k_chunk_size=chunks)
        return Table.concat([self.table(problem, chip, [{"family": "default"}]), tuned])

    def encode(self, problem: Problem, chip: Chip, config: Config) -> Sequence[int]:
        is_default = config.get("family") == "default"
        return (1, chip.grid_x, chip.grid_y, TILE, TILE) if is_default else super().encode(problem, chip, config)

    def facts(self, problem: Problem, chip: Chip) -> dict[str, float]:
        return super().facts(problem, chip) | {"tile_bytes": TILE_BYTES[problem.dtype]}

    def estimate(self, x: Table, k: Table) -> Table:
        """Cores share the query chunks, and each chunk walks all of K and V, or half of them if causal."""
        q_tiles, k_tiles, d = x.q_chunk_size / TILE, x.k_chunk_size / TILE, x.head_dim / TILE
        chunks = x.batch * x.heads * np.ceil(x.tokens / x.q_chunk_size)
        steps = np.ceil(
            np.where(x.causal, np.minimum(x.tokens, (x.tokens + x.q_chunk_size) / 2), x.tokens) / x.k_chunk_size
        )
        rounds = np.ceil(chunks / (x.grid_x * x.grid_y))
        compute = rounds * steps * (q_tiles * k_tiles * (2 * d * k.product + k.softmax) + k.step)
        dram = chunks * 2 * (steps * k_tiles + q_tiles) * d * x.tile_bytes * k.dram
        return Table(time_ns=np.hypot(compute, dram), compute=compute, dram=dram)

    def features(self, x: Table, estimate: Table) -> Mapping[str, Any]:
        return vars(x) | {"dram_share": estimate.dram / estimate.time_ns}

    def operands(self, problem: Problem, device: Any, seed: int | None) -> Sequence[Any]:
        p = problem
        shapes = [(p.batch, heads, p.tokens, p.head_dim) for heads in (p.heads, p.kv_heads, p.kv_heads)]
        return [
            make_tensor(shape, p.dtype, memory_named(DRAM), device, None if seed is None else seed + i)
            for i, shape in enumerate(shapes)
        ]

    def launcher(self, problem: Problem, config: Config, device: Any) -> Callable[..., Any]:
        import ttnn

        attend = partial(ttnn.transformer.scaled_dot_product_attention, is_causal=problem.causal)
        if config.get("family") == "default":
            return attend
        grid, chunks = (
            ttnn.CoreCoord(config["grid_x"], config["grid_y"]),
            {name: config[name] for name in self.params[3:]},
        )
        return partial(attend, program_config=ttnn.SDPAProgramConfig(compute_with_storage_grid_size=grid, **chunks))

    def reference(self, problem: Problem, *operands: Any) -> Any:
        import torch

        return torch.nn.functional.scaled_dot_product_attention(*operands, is_causal=problem.causal, enable_gqa=True)

    def function(self, config: Config) -> str:
        return "scaled_dot_product_attention"

    def code(self, problem: Problem, chip: Chip, config: Config) -> str:
        call = f"out = ttnn.transformer.scaled_dot_product_attention(q, k, v, is_causal={problem.causal}"
        if config.get("family") == "default":
            return f"{call})"
        fields = "compute_with_storage_grid_size=({grid_x}, {grid_y}), "
        fields += "q_chunk_size={q_chunk_size}, k_chunk_size={k_chunk_size}"
        return f"{call}, program_config=ttnn.SDPAProgramConfig({fields.format(**config)}))"
