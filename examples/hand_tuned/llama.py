"""One layer of Llama 3.1 8B with hand-written configs, in plain ttnn. It knows nothing of mmtune.

    mmtune mock --board n150 -- mmtune run --override -- python examples/hand_tuned/llama.py

The weights are left uninitialised and there is no rotary embedding: this is for layouts and times, not for text.
"""

import math

import ttnn

TILE = 32
WIDTH = 4096
HIDDEN = 14336
HEADS = 32
KV_HEADS = 8
HEAD_WIDTH = 128
QKV_WIDTH = (HEADS + 2 * KV_HEADS) * HEAD_WIDTH
USERS = 32
CONTEXT = 128
GRID_SIDE = 8
DECODE_CORES = ttnn.CoreGrid(x=8, y=4)
SHARDED = ttnn.L1_WIDTH_SHARDED_MEMORY_CONFIG
HIFI2 = ttnn.WormholeComputeKernelConfig(
    math_fidelity=ttnn.MathFidelity.HiFi2, math_approx_mode=False, fp32_dest_acc_en=True, packer_l1_acc=True
)


def empty(shape, device, dtype=ttnn.bfloat16, memory_config=ttnn.DRAM_MEMORY_CONFIG):
    return ttnn.allocate_tensor_on_device(ttnn.Shape(shape), dtype, ttnn.TILE_LAYOUT, device, memory_config)


def weight(K, N, device):
    """Make a bfp8 weight that is width-sharded over the DRAM banks."""
    banks = device.dram_grid_size().x
    grid = ttnn.CoreRangeSet([ttnn.CoreRange(ttnn.CoreCoord(0, 0), ttnn.CoreCoord(banks - 1, 0))])
    shards = ttnn.ShardSpec(grid, [K, TILE * math.ceil(N / TILE / banks)], ttnn.ShardOrientation.ROW_MAJOR)
    memory_config = ttnn.MemoryConfig(ttnn.TensorMemoryLayout.WIDTH_SHARDED, ttnn.BufferType.DRAM, shards)
    return empty([1, 1, K, N], device, ttnn.bfloat8_b, memory_config)


def across_cores(width):
    return ttnn.create_sharded_memory_config((USERS, width), DECODE_CORES, ttnn.ShardStrategy.WIDTH)


def decode_config(w):
    *_, K, N = w.shape
    shard_tiles = K // TILE // DECODE_CORES.num_cores
    return ttnn.MatmulMultiCoreReuseMultiCastDRAMShardedProgramConfig(
        in0_block_w=math.gcd(shard_tiles, 4), per_core_M=1, per_core_N=N // TILE // DECODE_CORES.num_cores
    )


def prefill_config(tokens, w, in0_block_w, subblock_w):
    return ttnn.MatmulMultiCoreReuseMultiCastProgramConfig(
        compute_with_storage_grid_size=(GRID_SIDE, GRID_SIDE),
        in0_block_w=in0_block_w,
        out_subblock_h=1,
        out_subblock_w=subblock_w,
        per_core_M=math.ceil(tokens / TILE / GRID_SIDE),
        per_core_N=w.shape[-1] // TILE // GRID_SIDE,
        transpose_mcast=False,
    )


class Layer:
    def __init__(self, device):
        self.qkv = weight(WIDTH, QKV_WIDTH, device)
        self.wo = weight(WIDTH, WIDTH, device)
        self.w1 = weight(WIDTH, HIDDEN, device)
        self.w3 = weight(WIDTH, HIDDEN, device)
        self.w2 = weight(HIDDEN, WIDTH, device)
        self.keys = empty([USERS, KV_HEADS, CONTEXT, HEAD_WIDTH], device, ttnn.bfloat8_b)
        self.values = empty([USERS, KV_HEADS, CONTEXT, HEAD_WIDTH], device, ttnn.bfloat8_b)

    def prefill(self, x):
        tokens = x.shape[-2]
        # A first port often leaves this one at the config that always fits.
        qkv_config = prefill_config(tokens, self.qkv, in0_block_w=1, subblock_w=1)
        qkv = ttnn.linear(ttnn.rms_norm(x), self.qkv, program_config=qkv_config, compute_kernel_config=HIFI2)
        q, k, v = ttnn.experimental.nlp_create_qkv_heads(
            qkv, num_heads=HEADS, num_kv_heads=KV_HEADS, transpose_k_heads=False
        )
        heads = ttnn.experimental.nlp_concat_heads(ttnn.transformer.scaled_dot_product_attention(q, k, v))
        wo_config = prefill_config(tokens, self.wo, in0_block_w=8, subblock_w=4)
        x = x + ttnn.linear(heads, self.wo, program_config=wo_config, compute_kernel_config=HIFI2)

        normed = ttnn.rms_norm(x)
        up_config = prefill_config(tokens, self.w1, in0_block_w=2, subblock_w=4)
        gate = ttnn.linear(normed, self.w1, program_config=up_config, compute_kernel_config=HIFI2)
        up = ttnn.linear(normed, self.w3, program_config=up_config, compute_kernel_config=HIFI2)
        hidden = ttnn.mul(gate, up, input_tensor_a_activations=[ttnn.UnaryOpType.SILU])
        down_config = prefill_config(tokens, self.w2, in0_block_w=8, subblock_w=4)
        return x + ttnn.linear(hidden, self.w2, program_config=down_config, compute_kernel_config=HIFI2)

    def decode(self, x):
        qkv = self._project(ttnn.rms_norm(x), self.qkv)
        qkv = ttnn.sharded_to_interleaved(qkv, ttnn.L1_MEMORY_CONFIG)
        q, _, _ = ttnn.experimental.nlp_create_qkv_heads_decode(
            qkv, num_heads=HEADS, num_kv_heads=KV_HEADS, memory_config=ttnn.L1_HEIGHT_SHARDED_MEMORY_CONFIG
        )
        attended = ttnn.transformer.scaled_dot_product_attention_decode(
            q, self.keys, self.values, cur_pos=[0] * USERS, memory_config=ttnn.DRAM_MEMORY_CONFIG
        )
        heads = ttnn.to_memory_config(ttnn.reshape(attended, (1, 1, USERS, WIDTH)), across_cores(WIDTH))
        x = ttnn.add(x, self._project(heads, self.wo), memory_config=x.memory_config())

        normed = ttnn.rms_norm(x)
        gate = self._project(normed, self.w1)
        up = self._project(normed, self.w3)
        hidden = ttnn.mul(gate, up, input_tensor_a_activations=[ttnn.UnaryOpType.SILU])
        return ttnn.add(x, self._project(hidden, self.w2), memory_config=x.memory_config())

    def _project(self, x, w):
        return ttnn.linear(x, w, program_config=decode_config(w), compute_kernel_config=HIFI2, memory_config=SHARDED)


def run(device):
    layer = Layer(device)
    prefilled = layer.prefill(empty([1, 1, 512, WIDTH], device))
    decoded = layer.decode(empty([1, 1, USERS, WIDTH], device, memory_config=across_cores(WIDTH)))
    return prefilled, decoded


if __name__ == "__main__":
    with ttnn.manage_device(0) as opened:
        run(opened)
