"""Call mmtune.matmul on a mock board. On a card, open the device with ttnn instead."""

import torch

import mmtune

with mmtune.mock.open("p150") as device:
    import ttnn

    for M, K, N in [(2048, 4096, 4096), (32, 4096, 1024), (784, 192, 576)]:
        a, b = (
            ttnn.from_torch(torch.randn(shape), dtype=ttnn.bfloat16, layout=ttnn.TILE_LAYOUT, device=device)
            for shape in ((M, K), (K, N))
        )
        out, why = mmtune.matmul(a, b), mmtune.explain(a, b)
        print(f"{M}x{K}x{N} -> {tuple(out.shape)}: {why.family}, {why.basis}, {why.predicted_ns / 1e3:.0f} us modelled")
