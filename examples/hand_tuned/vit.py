"""One block of ViT-Base, block-sharded on 6x8 cores, in plain ttnn. It knows nothing of mmtune.

    mmtune mock --board n150 -- mmtune run --override -- python examples/hand_tuned/vit.py

Every op needs the shards that the one before it leaves. The weights are left uninitialised.
"""

import ttnn

TILE = 32
IMAGES = 8
TOKENS = 224
WIDTH = 768
HEADS = 12
HEAD_WIDTH = WIDTH // HEADS
COLUMNS = 6
ROWS = 8
BLOCKS = ttnn.L1_BLOCK_SHARDED_MEMORY_CONFIG
BY_HEAD = ttnn.L1_HEIGHT_SHARDED_MEMORY_CONFIG
TOKEN_TILES = TOKENS // TILE
HEADS_PER_CORE = IMAGES * HEADS // (COLUMNS * ROWS)


def empty(shape, device, memory_config=ttnn.DRAM_MEMORY_CONFIG):
    return ttnn.allocate_tensor_on_device(ttnn.Shape(shape), ttnn.bfloat8_b, ttnn.TILE_LAYOUT, device, memory_config)


def linear_config(N, in0_block_w, subblock_w, activation=None):
    return ttnn.MatmulMultiCoreReuseMultiCastProgramConfig(
        compute_with_storage_grid_size=(COLUMNS, ROWS),
        in0_block_w=in0_block_w,
        out_subblock_h=1,
        out_subblock_w=subblock_w,
        per_core_M=TOKEN_TILES,
        per_core_N=N // TILE // COLUMNS,
        transpose_mcast=False,
        fused_activation=activation,
    )


def attention_config(K, N):
    return ttnn.MatmulMultiCoreReuseProgramConfig(
        compute_with_storage_grid_size=(COLUMNS, ROWS),
        in0_block_w=K // TILE,
        out_subblock_h=1,
        out_subblock_w=N // TILE,
        per_core_M=HEADS_PER_CORE * TOKEN_TILES,
        per_core_N=N // TILE,
    )


class Linear:
    def __init__(self, K, N, device, config=None):
        self.weight = empty([K, N], device)
        self.bias = empty([1, N], device)
        self.config = config

    def __call__(self, x):
        return ttnn.linear(x, self.weight, bias=self.bias, memory_config=BLOCKS, program_config=self.config)


class Block:
    def __init__(self, device):
        gelu = (ttnn.UnaryOpType.GELU, True)
        self.qkv = Linear(WIDTH, 3 * WIDTH, device)
        self.projection = Linear(WIDTH, WIDTH, device, linear_config(WIDTH, in0_block_w=4, subblock_w=4))
        self.up = Linear(WIDTH, 4 * WIDTH, device, linear_config(4 * WIDTH, 4, subblock_w=8, activation=gelu))
        self.down = Linear(4 * WIDTH, WIDTH, device, linear_config(WIDTH, in0_block_w=1, subblock_w=1))

    def __call__(self, x):
        qkv = self.qkv(ttnn.layer_norm(x))
        q, k, v = ttnn.transformer.split_query_key_value_and_split_heads(qkv, num_heads=HEADS, memory_config=BY_HEAD)
        scores = ttnn.matmul(q, k, memory_config=BY_HEAD, program_config=attention_config(HEAD_WIDTH, TOKENS))
        del qkv, q, k
        softmax_config = ttnn.SoftmaxShardedMultiCoreProgramConfig(
            compute_with_storage_grid_size=(COLUMNS, ROWS),
            subblock_w=TOKEN_TILES,
            block_h=HEADS_PER_CORE * TOKEN_TILES,
            block_w=TOKEN_TILES,
        )
        shares = ttnn.softmax_in_place(scores, program_config=softmax_config)
        heads = ttnn.matmul(shares, v, memory_config=BY_HEAD, program_config=attention_config(TOKENS, HEAD_WIDTH))
        del scores, shares, v
        x = ttnn.add(x, self.projection(ttnn.transformer.concatenate_heads(heads, memory_config=BLOCKS)))
        return ttnn.add(x, self.down(self.up(ttnn.layer_norm(x))))


def run(device):
    shape = (IMAGES, TOKENS, WIDTH)
    blocks = ttnn.create_sharded_memory_config(shape, ttnn.CoreGrid(x=COLUMNS, y=ROWS), ttnn.ShardStrategy.BLOCK)
    return (Block(device)(empty(list(shape), device, blocks)),)


if __name__ == "__main__":
    with ttnn.manage_device(0) as opened:
        run(opened)
