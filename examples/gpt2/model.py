"""GPT-2 in ttnn. It takes its matmul as a parameter, and knows nothing of mmtune."""

from collections.abc import Callable
from typing import Any

import torch
import ttnn

Matmul = Callable[..., ttnn.Tensor]
"""Called as `matmul(a, b, bias=..., transpose_b=...)`. On a mesh, every chip must get the whole result."""
Cache = list[tuple[ttnn.Tensor, ttnn.Tensor]]
"""Each layer's keys and values, as [1, heads, tokens, head size]."""

MASKED = -1e9
"""Finite, so that no kernel has to subtract one infinity from another."""


def download(tensor: ttnn.Tensor) -> torch.Tensor:
    """The first chip's copy of a replicated tensor."""
    return ttnn.to_torch(ttnn.get_device_tensors(tensor)[0]).float()


class GPT2:
    """A Hugging Face `GPT2LMHeadModel`, in bfloat16, for one sequence. Activations are replicated over a mesh.

    With `host_weights`, the matmul is handed torch weights and places them itself. With `host_norms`, torch
    computes the layer norms.
    """

    def __init__(
        self, source: Any, device: Any, matmul: Matmul, *, host_weights: bool = False, host_norms: bool = False
    ) -> None:
        self.config, self.device, self.matmul, self.host_norms = source.config, device, matmul, host_norms
        if self.config.model_type != "gpt2" or self.config.activation_function != "gelu_new":
            raise ValueError("the model must have GPT-2's architecture and its activation, gelu_new")
        if self.config.n_embd // self.config.n_head % ttnn.TILE_SIZE:
            raise ValueError(f"ttnn splits heads only if their size is a multiple of {ttnn.TILE_SIZE}")
        self.token_table = source.transformer.wte.weight.detach()
        self.position_table = source.transformer.wpe.weight.detach()

        place = (lambda values: values.bfloat16().contiguous()) if host_weights else self.upload
        # Hugging Face's Conv1D holds its weight as [K, N] already. Only the head needs turning.
        self.weights = {"head.weight": place(source.lm_head.weight.detach().T)}
        for name, values in source.transformer.state_dict().items():
            values = values.reshape(-1, values.shape[-1])
            if "ln_" in name:
                self.weights[name] = self.upload(values)
            elif name.startswith("h."):
                self.weights[name] = place(values)

    def upload(self, values: torch.Tensor) -> ttnn.Tensor:
        return ttnn.from_torch(
            values.bfloat16().contiguous(),  # ttnn would convert on the device, which the Wormhole simulator refuses
            dtype=ttnn.bfloat16,
            layout=ttnn.TILE_LAYOUT,
            device=self.device,
            mesh_mapper=ttnn.ReplicateTensorToMesh(self.device),
        )

    def inputs(self, tokens: torch.Tensor, start: int = 0) -> tuple[ttnn.Tensor, ttnn.Tensor]:
        """The embeddings and the causal mask of tokens that follow `start` cached ones.

        They are made apart from `forward`, because a trace can hold no transfer from the host.
        """
        end = start + len(tokens)
        embedded = self.token_table[tokens] + self.position_table[start:end]
        mask = torch.full((1, 1, len(tokens), end), MASKED).triu(start + 1)
        return self.upload(embedded[None]), self.upload(mask)

    def forward(self, x: ttnn.Tensor, mask: ttnn.Tensor, cache: Cache | None = None) -> tuple[ttnn.Tensor, Cache]:
        """Logits of [1, tokens, vocabulary], and a longer cache. `cache` is left as it is, so a step can be rerun."""
        longer: Cache = []
        for layer in range(self.config.n_layer):
            name = f"h.{layer}"
            q, k, v = ttnn.transformer.split_query_key_value_and_split_heads(
                self._linear(self._layer_norm(x, f"{name}.ln_1"), f"{name}.attn.c_attn"),
                num_heads=self.config.n_head,
                transpose_key=False,
            )
            if cache:
                k, v = (ttnn.concat([old, new], dim=2) for old, new in zip(cache[layer], (k, v), strict=True))
            longer.append((k, v))
            scores = ttnn.multiply(self.matmul(q, k, transpose_b=True), self._attention_scale(layer))
            weights = ttnn.softmax(ttnn.add(scores, mask), dim=-1, numeric_stable=True)
            attended = ttnn.transformer.concatenate_heads(self.matmul(weights, v))
            x = ttnn.add(x, self._linear(attended, f"{name}.attn.c_proj"))
            hidden = self._linear(self._layer_norm(x, f"{name}.ln_2"), f"{name}.mlp.c_fc")
            hidden = ttnn.gelu(hidden, variant=ttnn.GeluVariant.Tanh)
            x = ttnn.add(x, self._linear(hidden, f"{name}.mlp.c_proj"))
        return self._linear(self._layer_norm(x, "ln_f"), "head"), longer

    def _attention_scale(self, layer: int) -> float:
        scale = (self.config.n_embd // self.config.n_head) ** -0.5 if self.config.scale_attn_weights else 1.0
        return scale / (layer + 1) if self.config.scale_attn_by_inverse_layer_idx else scale

    def _linear(self, x: ttnn.Tensor, name: str) -> ttnn.Tensor:
        return self.matmul(x, self.weights[f"{name}.weight"], bias=self.weights.get(f"{name}.bias"))

    def _layer_norm(self, x: ttnn.Tensor, name: str) -> ttnn.Tensor:
        weight, bias = self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]
        epsilon = self.config.layer_norm_epsilon
        if self.host_norms:
            normed = torch.nn.functional.layer_norm(download(x), (self.config.n_embd,), eps=epsilon)
            return self.upload(normed * download(weight) + download(bias))
        return ttnn.layer_norm(x, weight=weight, bias=bias, epsilon=epsilon)
