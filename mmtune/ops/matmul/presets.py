"""The matmuls of real transformer models, from the sizes in their published configs."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from mmtune.errors import unknown
from mmtune.ops.table import ceil_div
from mmtune.ops.tensors import check_sizes


class Model(NamedTuple):
    width: int
    mlp: int
    heads: int
    kv_heads: int
    head_dim: int
    bias: bool = False


MODELS = {
    "llama-3.2-1b": Model(2048, 8192, 32, 8, 64),
    "llama-3.1-8b": Model(4096, 14336, 32, 8, 128),
    "llama-3.1-70b": Model(8192, 28672, 64, 8, 128),
    "qwen2.5-7b": Model(3584, 18944, 28, 4, 128),
    "gpt2": Model(768, 3072, 12, 12, 64, bias=True),
    "bert-large": Model(1024, 4096, 16, 16, 64, bias=True),
    "vit-base": Model(768, 3072, 12, 12, 64, bias=True),
    "vit-large": Model(1024, 4096, 16, 16, 64, bias=True),
    "dit-xl": Model(1152, 4608, 16, 16, 72, bias=True),
    "sd3.5-large": Model(2432, 9728, 38, 38, 64, bias=True),
    "flux.1": Model(3072, 12288, 24, 24, 128, bias=True),
}
OPTIONS = ("tokens", "batch", "chips", "part")


def problems(name: str, options: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """One chip's share of a layer, split over `chips` by heads and by the MLP's columns."""
    if name.lower() not in MODELS:
        raise unknown("model", name, MODELS)
    model, part = MODELS[name.lower()], options.get("part", "linear")
    tokens, batch, chips = options.get("tokens", 32), options.get("batch", 1), options.get("chips", 1)
    check_sizes(tokens=tokens, batch=batch, chips=chips)
    heads, kv_heads, mlp = (ceil_div(size, chips) for size in (model.heads, model.kv_heads, model.mlp))
    if part == "linear":
        qkv, merged = (heads + 2 * kv_heads) * model.head_dim, heads * model.head_dim
        for K, N in ((model.width, qkv), (merged, model.width), (model.width, mlp), (mlp, model.width)):
            yield {"batch_a": batch, "M": tokens, "K": K, "N": N, "bias": model.bias}
    elif part == "attention":
        both = {"batch_a": batch * heads, "batch_b": batch * heads, "M": tokens}
        yield both | {"K": model.head_dim, "N": tokens, "transpose_b": True}
        yield both | {"K": tokens, "N": model.head_dim}
    else:
        raise unknown("part", part, ("linear", "attention"))
