"""Qwen3.5 in Q4_K_M, with its MTP head and a DSpark drafter."""

import math
from dataclasses import dataclass

from .blocks import code_blocks, diagonal_blocks
from .container import BLOCK, Q4_K, Q6_K, Metadata, Tensor, header
from .rule import Acceptance, Chain, Files, planted_vocabulary
from .vocabularies import SPECIALS, tokenizer_metadata
from .weights import Weights, overwrite, precise_kind

HEAD_DIM, ROPE_DIM, DELTA_DIM, CONV_WIDTH = 256, 64, 128, 4


@dataclass(frozen=True)
class Shape:
    layers: int
    width: int
    ffn: int
    heads: int
    kv_heads: int
    delta_k_heads: int
    delta_v_heads: int
    experts: int = 0
    experts_used: int = 0
    vocab: int = 248_320
    planted: bool = True

    @property
    def arch(self) -> str:
        return "qwen35moe" if self.experts else "qwen35"


SHAPES = {
    "qwen35-27b": Shape(64, 5120, 17408, 24, 4, 16, 48),
    "qwen35moe-35b-a3b": Shape(40, 2048, 512, 16, 2, 16, 32, experts=256, experts_used=8),
    "qwen35-0.8b": Shape(24, 1024, 3584, 8, 2, 16, 16),
    "qwen35-tiny": Shape(8, 256, 512, 4, 2, 2, 4, vocab=1024, planted=False),
    "qwen35moe-tiny": Shape(4, 256, 256, 4, 2, 2, 4, experts=8, experts_used=2, vocab=1024, planted=False),
    "qwen35-wide": Shape(4, 5120, 17408, 24, 4, 16, 48, vocab=1024, planted=False),
    "qwen35moe-wide": Shape(4, 2048, 512, 16, 2, 16, 32, experts=256, experts_used=8, vocab=1024, planted=False),
}


def model_metadata(arch: str, name: str, vocab: int, keys: Metadata) -> Metadata:
    common = {"context_length": 262_144, "rope.freq_base": 1e7, "attention.layer_norm_rms_epsilon": 1e-6}
    return header(arch, name, 15, common | keys) | tokenizer_metadata(vocab)


def target_keys(s: Shape) -> Metadata:
    moe = {
        "expert_count": s.experts,
        "expert_used_count": s.experts_used,
        "expert_feed_forward_length": s.ffn,
        "expert_shared_feed_forward_length": s.ffn,
    }
    return {
        "block_count": s.layers,
        "embedding_length": s.width,
        **(moe if s.experts else {"feed_forward_length": s.ffn}),
        "attention.head_count": s.heads,
        "attention.head_count_kv": s.kv_heads,
        "attention.key_length": HEAD_DIM,
        "attention.value_length": HEAD_DIM,
        "rope.dimension_count": ROPE_DIM,
        "rope.dimension_sections": [11, 11, 10, 0],
        "ssm.conv_kernel": CONV_WIDTH,
        "ssm.state_size": DELTA_DIM,
        "ssm.group_count": s.delta_k_heads,
        "ssm.time_step_rank": s.delta_v_heads,
        "ssm.inner_size": s.delta_v_heads * DELTA_DIM,
        "full_attention_interval": 4,
    }


def attention(w: Weights, at: str, s: Shape, kind: int, gain: float) -> list[Tensor]:
    return [
        w.matrix(f"{at}attn_q.weight", (s.width, 2 * s.heads * HEAD_DIM)),
        w.matrix(f"{at}attn_k.weight", (s.width, s.kv_heads * HEAD_DIM)),
        w.matrix(f"{at}attn_v.weight", (s.width, s.kv_heads * HEAD_DIM), kind),
        w.matrix(f"{at}attn_output.weight", (s.heads * HEAD_DIM, s.width), gain=4 * gain),
        w.floats(f"{at}attn_q_norm.weight", (HEAD_DIM,), 1.5, 0.1),
        w.floats(f"{at}attn_k_norm.weight", (HEAD_DIM,), 1.5, 0.1),
    ]


def delta_net(w: Weights, at: str, s: Shape, kind: int, gain: float) -> list[Tensor]:
    values = s.delta_v_heads * DELTA_DIM
    channels = 2 * s.delta_k_heads * DELTA_DIM + values
    return [
        w.matrix(f"{at}attn_qkv.weight", (s.width, channels), kind),
        w.matrix(f"{at}attn_gate.weight", (s.width, values)),
        w.matrix(f"{at}ssm_alpha.weight", (s.width, s.delta_v_heads)),
        w.matrix(f"{at}ssm_beta.weight", (s.width, s.delta_v_heads)),
        w.matrix(f"{at}ssm_out.weight", (values, s.width), gain=gain),
        w.floats(f"{at}ssm_conv1d.weight", (CONV_WIDTH, channels), 0.0, 0.5),
        w.floats(f"{at}ssm_dt.bias", (s.delta_v_heads,), -2.0, 1.0),
        w.floats(f"{at}ssm_a", (s.delta_v_heads,), -0.3, 0.04),
        w.norm(f"{at}ssm_norm.weight", DELTA_DIM),
    ]


def swiglu(w: Weights, at: str, suffix: str, dims: tuple[int, ...], kind: int, gain: float) -> list[Tensor]:
    return [
        w.matrix(f"{at}ffn_gate{suffix}.weight", dims),
        w.matrix(f"{at}ffn_up{suffix}.weight", dims),
        w.matrix(f"{at}ffn_down{suffix}.weight", (dims[1], dims[0], *dims[2:]), kind, gain),
    ]


def block(w: Weights, s: Shape, layer: int) -> list[Tensor]:
    """Decoder block `layer`; block number s.layers is the MTP head's."""
    at, kind, gain = f"blk.{layer}.", precise_kind(layer, s.layers), 0.5 if s.planted else 1.0
    mixer = attention if layer % 4 == 3 or layer == s.layers else delta_net
    tensors = [w.norm(f"{at}attn_norm.weight", s.width), w.norm(f"{at}post_attention_norm.weight", s.width)]
    tensors += mixer(w, at, s, kind, gain)
    if not s.experts:
        return tensors + swiglu(w, at, "", (s.width, s.ffn), kind, gain)
    return [
        *tensors,
        w.floats(f"{at}ffn_gate_inp.weight", (s.width, s.experts), 0.0, s.width**-0.5),
        w.floats(f"{at}ffn_gate_inp_shexp.weight", (s.width,), 0.0, s.width**-0.5),
        *swiglu(w, at, "_exps", (s.width, s.ffn, s.experts), kind, gain),
        *swiglu(w, at, "_shexp", (s.width, s.ffn), kind, gain),
    ]


def vocabulary_tensors(w: Weights, s: Shape, chain: Chain | None, mtp_acceptance: float) -> list[Tensor]:
    dims, output_norm = (s.width, s.vocab), w.norm("output_norm.weight", s.width)
    if chain is None:
        embedding = w.matrix("token_embd.weight", dims, gain=math.sqrt(s.width))
        return [embedding, w.matrix("output.weight", dims, Q6_K, gain=2.0), output_norm]
    # The embedding's column block 1 holds the guess that the MTP head reads.
    return [*planted_vocabulary(w, chain, s.width, s.layers, (Q4_K, Q6_K), (1.0, mtp_acceptance)), output_norm]


def mtp_tensors(w: Weights, s: Shape) -> list[Tensor]:
    """The input projection moves the embedding's guess to where the output head looks."""
    at = f"blk.{s.layers}.nextn."
    return [
        *block(w, s, s.layers),
        overwrite(w.matrix(f"{at}eh_proj.weight", (2 * s.width, s.width)), {1: diagonal_blocks(Q4_K, 4.0)}),
        *(w.norm(f"{at}{name}.weight", s.width) for name in ("enorm", "hnorm", "shared_head_norm")),
    ]


def dspark_model(
    w: Weights, s: Shape, chain: Chain, acceptance: float, layers: int = 5, heads: int = 32
) -> tuple[Metadata, list[Tensor]]:
    """A block drafter whose Markov head holds the guess and whose confidence is its true rate."""
    kv_heads, head_dim, ffn = heads // 4, 128, 3 * s.width
    keys = {
        "block_count": layers,
        "embedding_length": s.width,
        "feed_forward_length": ffn,
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "attention.key_length": head_dim,
        "attention.value_length": head_dim,
        "block_size": 7,
        "target_layers": [2 + i * (s.layers - 4) // (layers - 1) for i in range(layers)],
    }
    rate = min(max(acceptance, 0.01), 0.99)
    previous, following = (
        code_blocks(chain.input_codes(acceptance), Q4_K, 0.5),
        code_blocks(chain.output_codes, Q4_K, 0.3),
    )
    tensors = [
        w.matrix("fc.weight", (layers * s.width, s.width)),
        w.norm("enc.output_norm.weight", s.width),
        w.floats("output_norm.weight", (s.width,), 0.05, 0.0),
        Tensor("markov_w1.weight", (BLOCK, s.vocab), Q4_K, lambda: [previous]),
        Tensor("markov_w2.weight", (BLOCK, s.vocab), Q4_K, lambda: [following]),
        w.floats("conf_proj.weight", (s.width + BLOCK, 1), 0.0, 0.002),
        w.floats("conf_proj.bias", (1,), math.log(rate / (1 - rate)), 0.0),
    ]
    for layer in range(layers):
        at, kind = f"blk.{layer}.", precise_kind(layer, layers)
        tensors += [
            w.norm(f"{at}attn_norm.weight", s.width),
            w.norm(f"{at}ffn_norm.weight", s.width),
            w.norm(f"{at}attn_q_norm.weight", head_dim),
            w.norm(f"{at}attn_k_norm.weight", head_dim),
            w.matrix(f"{at}attn_q.weight", (s.width, heads * head_dim)),
            w.matrix(f"{at}attn_k.weight", (s.width, kv_heads * head_dim)),
            w.matrix(f"{at}attn_v.weight", (s.width, kv_heads * head_dim), kind),
            w.matrix(f"{at}attn_output.weight", (heads * head_dim, s.width)),
            *swiglu(w, at, "", (s.width, ffn), kind, 1.0),
        ]
    return keys, tensors


def make_files(name: str, seed: int, acceptance: Acceptance) -> Files:
    s, w = SHAPES[name], Weights(seed)
    chain = Chain(s.vocab, w.rng) if s.planted else None
    vocabulary = vocabulary_tensors(w, s, chain, acceptance.mtp)
    trunk = [tensor for layer in range(s.layers) for tensor in block(w, s, layer)]
    files = {"": (model_metadata(s.arch, name, s.vocab, target_keys(s)), vocabulary + trunk)}
    if chain is not None:
        keys = target_keys(s) | {"block_count": s.layers + 1, "nextn_predict_layers": 1}
        files["mtp-"] = (model_metadata(s.arch, name, s.vocab, keys), vocabulary + mtp_tensors(w, s))
        keys, tensors = dspark_model(w, s, chain, acceptance.dspark)
        mask = {"tokenizer.ggml.mask_token_id": 256 + SPECIALS.index("<|mask|>")}
        files["dspark-"] = (model_metadata("dflash", name, s.vocab, keys) | mask, tensors)
    return Files(files, chain)
