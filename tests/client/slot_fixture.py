"""The model that slot-v1.bin was saved with. Neither may change: the pair stands for users' files of that version.

The weights come from integer arithmetic, so they are the same with any numpy. The heads are too small for CUDA.
"""

import math
import zlib
from pathlib import Path

import make_model as mm
import numpy as np

FILE = Path(__file__).with_name("slot-v1.bin")
PROMPT = [260 + 37 * i % 700 for i in range(70)]
REPLY = [308, 861, 338, 572, 881, 1010]
WIDTH, HEAD, VOCAB = 96, 32, 1024  # the embedding is large enough that only samples of it identify the model

KEYS = {
    "block_count": 2,
    "embedding_length": WIDTH,
    "feed_forward_length": 32,
    "attention.head_count": 1,
    "attention.head_count_kv": 1,
    "attention.key_length": HEAD,
    "attention.value_length": HEAD,
    "rope.dimension_count": 16,
    "rope.dimension_sections": [3, 3, 2, 0],
    "ssm.conv_kernel": 4,
    "ssm.state_size": HEAD,
    "ssm.group_count": 1,
    "ssm.time_step_rank": 1,
    "ssm.inner_size": HEAD,
    "full_attention_interval": 2,
}
FEED_FORWARD = {
    "attn_norm.weight": (WIDTH,),
    "post_attention_norm.weight": (WIDTH,),
    "ffn_gate.weight": (WIDTH, 32),
    "ffn_up.weight": (WIDTH, 32),
    "ffn_down.weight": (32, WIDTH),
}
DELTA_NET = {
    "attn_qkv.weight": (WIDTH, 3 * HEAD),
    "attn_gate.weight": (WIDTH, HEAD),
    "ssm_alpha.weight": (WIDTH, 1),
    "ssm_beta.weight": (WIDTH, 1),
    "ssm_out.weight": (HEAD, WIDTH),
    "ssm_conv1d.weight": (4, 3 * HEAD),
    "ssm_dt.bias": (1,),
    "ssm_a": (1,),
    "ssm_norm.weight": (HEAD,),
}
ATTENTION = {
    "attn_q.weight": (WIDTH, 2 * HEAD),
    "attn_k.weight": (WIDTH, HEAD),
    "attn_v.weight": (WIDTH, HEAD),
    "attn_output.weight": (HEAD, WIDTH),
    "attn_q_norm.weight": (HEAD,),
    "attn_k_norm.weight": (HEAD,),
}


def tensor(name, dims):
    index = np.arange(math.prod(dims), dtype=np.uint64) + np.uint64(zlib.crc32(name.encode()))
    bits = index * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(31))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (bits >> np.uint64(56)).astype(np.float32) / 512 - 0.25
    if "norm" in name:
        values += 1
    if name.endswith("ssm_a"):
        values[:] = -1 / 32
    return mm.Tensor(name, dims, mm.F32, lambda: [values])


def write_model(path):
    shapes = {"token_embd.weight": (WIDTH, VOCAB), "output.weight": (WIDTH, VOCAB), "output_norm.weight": (WIDTH,)}
    for layer, mixer in enumerate([DELTA_NET, ATTENTION]):
        shapes |= {f"blk.{layer}.{name}": dims for name, dims in (FEED_FORWARD | mixer).items()}
    metadata = mm.model_metadata("qwen35", "fixture", VOCAB, KEYS)
    mm.write_gguf(path, metadata, [tensor(name, dims) for name, dims in shapes.items()])
    return path
