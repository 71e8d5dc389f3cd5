"""gpt-oss as it is published: MXFP4 experts, and Q8_0 elsewhere."""

from dataclasses import dataclass

from .container import MXFP4, Q8_0, Metadata, Tensor, header
from .rule import Acceptance, Chain, Files, planted_vocabulary
from .vocabularies import HARMONY_FIRST_WORD, harmony_tokenizer
from .weights import POOL_BLOCKS, SMALL_POOL_BLOCKS, Weights

HEAD_DIM, EXPERTS_USED = 64, 4
BIAS_STD = 0.02  # what all tokens have in common favours some experts, so there is little of it


@dataclass(frozen=True)
class Shape:
    layers: int
    experts: int
    width: int = 2880  # of the stream, and of an expert
    heads: int = 64
    kv_heads: int = 8
    window: int = 128
    vocab: int = 201_088
    pool_blocks: int = POOL_BLOCKS


SHAPES = {
    "gpt-oss-20b": Shape(24, 32),
    "gpt-oss-120b": Shape(36, 128),
    "gpt-oss-tiny": Shape(4, 8, width=320, heads=8, kv_heads=1, window=32, vocab=1024, pool_blocks=SMALL_POOL_BLOCKS),
}


def model_keys(s: Shape) -> Metadata:
    return {
        "block_count": s.layers,
        "context_length": 131_072,
        "embedding_length": s.width,
        "feed_forward_length": s.width,
        "attention.head_count": s.heads,
        "attention.head_count_kv": s.kv_heads,
        "attention.key_length": HEAD_DIM,
        "attention.value_length": HEAD_DIM,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "attention.sliding_window": s.window,
        "expert_count": s.experts,
        "expert_used_count": EXPERTS_USED,
        "expert_feed_forward_length": s.width,
        "rope.freq_base": 150_000.0,
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": 32.0,
        "rope.scaling.original_context_length": 4096,
    }


def linear(w: Weights, name: str, dims: tuple[int, ...], kind: int, gain: float = 1, bias: float = 0) -> list[Tensor]:
    return [w.matrix(f"{name}.weight", dims, kind, gain), w.floats(f"{name}.bias", dims[1:], bias, BIAS_STD)]


def block(w: Weights, s: Shape, layer: int) -> list[Tensor]:
    at, experts = f"blk.{layer}.", (s.width, s.width, s.experts)
    return [
        w.norm(f"{at}attn_norm.weight", s.width),
        *linear(w, f"{at}attn_q", (s.width, s.heads * HEAD_DIM), Q8_0),
        *linear(w, f"{at}attn_k", (s.width, s.kv_heads * HEAD_DIM), Q8_0),
        *linear(w, f"{at}attn_v", (s.width, s.kv_heads * HEAD_DIM), Q8_0),
        *linear(w, f"{at}attn_output", (s.heads * HEAD_DIM, s.width), Q8_0, gain=0.5),
        w.floats(f"{at}attn_sinks.weight", (s.heads,), 2.0, 1.0),
        w.norm(f"{at}post_attention_norm.weight", s.width),
        w.floats(f"{at}ffn_gate_inp.weight", (s.width, s.experts), 0.0, s.width**-0.5),
        w.floats(f"{at}ffn_gate_inp.bias", (s.experts,), 0.0, BIAS_STD),
        *linear(w, f"{at}ffn_gate_exps", experts, MXFP4),
        *linear(w, f"{at}ffn_up_exps", experts, MXFP4, bias=-1),  # the activation adds 1
        *linear(w, f"{at}ffn_down_exps", experts, MXFP4),
    ]


def make_files(name: str, seed: int, _: Acceptance) -> Files:
    s = SHAPES[name]
    w = Weights(seed, s.pool_blocks)
    chain = Chain(s.vocab, w.rng, HARMONY_FIRST_WORD)
    tensors = [*planted_vocabulary(w, chain, s.width, s.layers, (Q8_0, Q8_0)), w.norm("output_norm.weight", s.width)]
    tensors += [tensor for layer in range(s.layers) for tensor in block(w, s, layer)]
    return Files({"": (header("gpt-oss", name, 38, model_keys(s)) | harmony_tokenizer(s.vocab), tensors)}, chain)
