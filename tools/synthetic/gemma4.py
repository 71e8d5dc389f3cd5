"""Gemma 4 in Q4_K_M, with its MTP assistant in Q8_0.

The head is the embedding, so by itself it would rate a token's predecessor as highly as its successor. Column block 0
of the embedding therefore holds the token's own code and block 1 its successor's. The first layer's feed-forward block
copies block 1 over block 0, several times as strong, and the final norm lets the head see little but block 0.
"""

import dataclasses
import math
from dataclasses import dataclass

import numpy as np

from .blocks import code_blocks, diagonal_blocks
from .container import BF16, BLOCK, Q4_K, Q6_K, Q8_0, Metadata, Tensor, float_tensor, header
from .rule import Acceptance, Chain, Files
from .vocabularies import GEMMA_FIRST_WORD, gemma_tokenizer
from .weights import POOL_BLOCKS, SMALL_POOL_BLOCKS, Weights, overwrite, precise_kind

BRANCH_STD = 0.5  # of what a block adds to the stream, which its post-norm decides
COPY_GAIN = 6  # the successor's code against the token's own
TOP_LOGIT = 40  # 26 under the cap; the best of the other tokens has about 12
SCORE_STD = 2.25  # attention scores are not scaled, so the keys' norm sets it


@dataclass(frozen=True)
class Shape:
    layers: int
    width: int
    ffn: int
    heads: int
    kv_heads: tuple[int, int]  # of sliding layers and of full ones
    window: int
    assistant: tuple[int, int, int]  # its width, ffn and heads
    period: int = 6  # the last of so many layers is full
    head_dim: int = 256  # of sliding layers; full ones have twice that
    experts: int = 0
    experts_used: int = 0
    expert_ffn: int = 0
    shared_layers: int = 0  # the last ones, which read the KV of earlier layers
    shared_ffn: int = 0  # of those, if it is not `ffn`
    layer_inputs: int = 0  # the width of per-layer embeddings; models without them use keys as values in full layers
    vocab: int = 262_144
    pool_blocks: int = POOL_BLOCKS

    def slides(self, layer: int) -> bool:
        return layer % self.period != self.period - 1

    def owns_kv(self, layer: int) -> bool:
        return layer < self.layers - self.shared_layers

    def ffn_of(self, layer: int) -> int:
        return self.ffn if self.owns_kv(layer) else self.shared_ffn or self.ffn

    def kv_heads_of(self, layer: int) -> int:
        return self.kv_heads[not self.slides(layer)]

    @property
    def value_layers(self) -> list[int]:
        return [i for i in range(self.layers) if self.owns_kv(i) and (self.slides(i) or self.layer_inputs)]

    @property
    def stream_std(self) -> float:
        """Of the embedding, once it is scaled. It outweighs all branches together."""
        return math.sqrt(self.layers)


LARGE_ASSISTANT, SMALL_ASSISTANT = (1024, 8192), (256, 2048, 4)
TINY = Shape(4, 512, 512, 4, (2, 1), 32, (256, 256, 2), 2, 64, vocab=1024, pool_blocks=SMALL_POOL_BLOCKS)
SHAPES = {
    "gemma4-31b": Shape(60, 5376, 21504, 32, (16, 4), 1024, (*LARGE_ASSISTANT, 32)),
    "gemma4moe-26b-a4b": Shape(
        30, 2816, 2112, 16, (8, 2), 1024, (*LARGE_ASSISTANT, 16), experts=128, experts_used=8, expert_ffn=704
    ),
    "gemma4-e4b": Shape(42, 2560, 10240, 8, (2, 2), 512, SMALL_ASSISTANT, shared_layers=18, layer_inputs=256),
    "gemma4-e2b": Shape(
        35, 1536, 6144, 8, (1, 1), 512, SMALL_ASSISTANT, period=5, shared_layers=20, shared_ffn=12288, layer_inputs=256
    ),
    "gemma4-tiny": TINY,
    "gemma4moe-tiny": dataclasses.replace(TINY, ffn=576, experts=12, experts_used=2, expert_ffn=192),
    "gemma4-e-tiny": dataclasses.replace(
        TINY, layers=6, kv_heads=(1, 1), shared_layers=2, shared_ffn=768, layer_inputs=256
    ),
}


def model_keys(s: Shape) -> Metadata:
    def by_layer(values: list[int]) -> object:
        return values if len(set(values)) > 1 else values[0]

    layers = range(s.layers)
    moe = {"expert_count": s.experts, "expert_used_count": s.experts_used, "expert_feed_forward_length": s.expert_ffn}
    head_keys = ("attention.key_length", "attention.value_length", "rope.dimension_count")
    return {
        "block_count": s.layers,
        "context_length": 131_072 if s.layer_inputs else 262_144,
        "embedding_length": s.width,
        "embedding_length_per_layer_input": s.layer_inputs,
        "feed_forward_length": by_layer([s.ffn_of(i) for i in layers]),
        "attention.head_count": s.heads,
        "attention.head_count_kv": by_layer([s.kv_heads_of(i) for i in layers]),
        "attention.layer_norm_rms_epsilon": 1e-6,
        "attention.shared_kv_layers": s.shared_layers,
        "attention.sliding_window": s.window,
        "attention.sliding_window_pattern": [s.slides(i) for i in layers],
        **{key: 2 * s.head_dim for key in head_keys},
        **{f"{key}_swa": s.head_dim for key in head_keys},
        "rope.freq_base": 1e6,
        "rope.freq_base_swa": 1e4,
        **(moe if s.experts else {}),
    }


def rope_divisors(s: Shape) -> Tensor:
    """Only a quarter of a full layer's pairs turn."""
    return float_tensor("rope_freqs.weight", np.where(np.arange(s.head_dim) < s.head_dim // 4, 1.0, 1e30))


def attention(w: Weights, s: Shape, layer: int, kind: int) -> list[Tensor]:
    at, dim = f"blk.{layer}.", s.head_dim * (1 if s.slides(layer) else 2)
    kv_dims = (s.width, s.kv_heads_of(layer) * dim)
    tensors = [
        w.norm(f"{at}attn_norm.weight", s.width),
        w.matrix(f"{at}attn_q.weight", (s.width, s.heads * dim), kind),
        w.norm(f"{at}attn_q_norm.weight", dim),
        w.matrix(f"{at}attn_output.weight", (s.heads * dim, s.width), kind),
        w.norm(f"{at}post_attention_norm.weight", s.width, BRANCH_STD),
    ]
    if s.owns_kv(layer):
        tensors.append(w.matrix(f"{at}attn_k.weight", kv_dims))
        tensors.append(w.norm(f"{at}attn_k_norm.weight", dim, SCORE_STD / math.sqrt(dim)))
    if layer in s.value_layers:  # the recipe counts only the layers that have the tensor
        value_kind = precise_kind(s.value_layers.index(layer), len(s.value_layers))
        tensors.append(w.matrix(f"{at}attn_v.weight", kv_dims, value_kind))
    return tensors


def feed_forward(w: Weights, s: Shape, layer: int, kind: int, down_kind: int) -> list[Tensor]:
    at, ffn = f"blk.{layer}.", s.ffn_of(layer)
    return [
        w.norm(f"{at}ffn_norm.weight", s.width),
        w.matrix(f"{at}ffn_gate.weight", (s.width, ffn), kind),
        w.matrix(f"{at}ffn_up.weight", (s.width, ffn), kind),
        w.matrix(f"{at}ffn_down.weight", (ffn, s.width), down_kind),
        w.norm(f"{at}post_ffw_norm.weight", s.width, BRANCH_STD),
        w.floats(f"{at}layer_output_scale.weight", (1,), 1.0, 0.02),
    ]


def experts(w: Weights, s: Shape, layer: int) -> list[Tensor]:
    at = f"blk.{layer}."
    return [
        w.floats(f"{at}ffn_gate_inp.weight", (s.width, s.experts), 0.0, s.width**-0.5),
        w.norm(f"{at}ffn_gate_inp.scale", s.width, math.sqrt(s.width)),
        w.norm(f"{at}pre_ffw_norm_2.weight", s.width),
        w.matrix(f"{at}ffn_gate_up_exps.weight", (s.width, 2 * s.expert_ffn, s.experts)),
        w.matrix(f"{at}ffn_down_exps.weight", (s.expert_ffn, s.width, s.experts), precise_kind(layer, s.layers)),
        w.norm(f"{at}ffn_down_exps.scale", s.experts),
        w.norm(f"{at}post_ffw_norm_1.weight", s.width),
        w.norm(f"{at}post_ffw_norm_2.weight", s.width, 1.0 if layer else 0.1),  # it must not blur the copy
    ]


def layer_inputs(w: Weights, s: Shape) -> list[Tensor]:
    width = s.layer_inputs * s.layers
    tensors = [
        w.matrix("per_layer_token_embd.weight", (width, s.vocab), Q6_K, gain=math.sqrt(s.layers)),
        w.matrix("per_layer_model_proj.weight", (s.width, width), BF16),
        w.norm("per_layer_proj_norm.weight", s.layer_inputs),
    ]
    for at in (f"blk.{layer}." for layer in range(s.layers)):
        tensors += [
            w.matrix(f"{at}inp_gate.weight", (s.width, s.layer_inputs), gain=1 / s.stream_std),
            w.matrix(f"{at}proj.weight", (s.layer_inputs, s.width)),
            w.norm(f"{at}post_norm.weight", s.width, BRANCH_STD),
        ]
    return tensors


def with_first_block(tensor: Tensor, value: float) -> Tensor:
    (values,) = tensor.chunks()
    return float_tensor(tensor.name, np.concatenate([np.full(BLOCK, value), values[BLOCK:]]))


def plant_copy(tensors: dict[str, Tensor], s: Shape) -> None:
    """Two hidden units for each x of block 1 give GELU(x) x + GELU(-x) x, which is about x |x|, to block 0."""
    gate, up, down, norm = (
        tensors[f"blk.0.{name}.weight"] for name in ("ffn_gate", "ffn_up", "ffn_down", "post_ffw_norm")
    )
    plus, minus, both = diagonal_blocks(Q4_K, 8.0), diagonal_blocks(Q4_K, -8.0), diagonal_blocks(down.kind, 4.0)
    tensors[gate.name] = overwrite(gate, {1: np.vstack([plus, minus])})
    tensors[up.name] = overwrite(up, {1: np.vstack([plus, plus])})
    tensors[down.name] = overwrite(down, {0: both, 1: both})
    tensors[norm.name] = with_first_block(norm, COPY_GAIN * s.stream_std * math.sqrt(BLOCK / s.width))


def tied_vocabulary(w: Weights, s: Shape, chain: Chain) -> list[Tensor]:
    std = s.stream_std / math.sqrt(s.width)
    codes = {0: code_blocks(chain.output_codes, Q6_K, std), 1: code_blocks(chain.input_codes(), Q6_K, std)}
    normed_copy = COPY_GAIN / math.sqrt(COPY_GAIN**2 * BLOCK / s.width + 1.5)  # the branches are the half
    # The other weights have a mean of 0, or the head would find the token itself in those columns.
    norm = w.floats("output_norm.weight", (s.width,), 0.0, 0.5 / s.stream_std)
    return [
        overwrite(w.matrix("token_embd.weight", (s.width, s.vocab), Q6_K, gain=s.stream_std), codes),
        with_first_block(norm, TOP_LOGIT / (BLOCK * normed_copy * std)),
    ]


def target_tensors(w: Weights, s: Shape, chain: Chain) -> list[Tensor]:
    tensors = [*tied_vocabulary(w, s, chain), rope_divisors(s), *(layer_inputs(w, s) if s.layer_inputs else [])]
    for layer in range(s.layers):
        tensors += attention(w, s, layer, Q4_K) + feed_forward(w, s, layer, Q4_K, precise_kind(layer, s.layers))
        tensors += experts(w, s, layer) if s.experts else []
    by_name = {tensor.name: tensor for tensor in tensors}
    plant_copy(by_name, s)
    return list(by_name.values())


def assistant_model(w: Weights, target: Shape, chain: Chain, acceptance: float) -> tuple[Metadata, list[Tensor]]:
    """The input projection takes the successor's code from the target's embedding, and the head misreads some codes."""
    width, ffn, heads = target.assistant
    s = Shape(
        4, width, ffn, heads, target.kv_heads, target.window, target.assistant, 4, target.head_dim, shared_layers=4
    )
    projection = w.matrix("nextn.pre_projection.weight", (2 * target.width, width), Q8_0, gain=1 / target.stream_std)
    head_codes = code_blocks(chain.confused_output_codes(acceptance), Q8_0, TOP_LOGIT / math.sqrt(BLOCK * width))
    tensors = [
        overwrite(projection, {1: diagonal_blocks(Q8_0, 8 / target.stream_std)}),
        w.matrix("nextn.post_projection.weight", (width, target.width), Q8_0),
        overwrite(w.matrix("token_embd.weight", (width, target.vocab), Q8_0), {0: head_codes}),
        w.norm("output_norm.weight", width),
        rope_divisors(s),
    ]
    for layer in range(s.layers):
        tensors += attention(w, s, layer, Q8_0) + feed_forward(w, s, layer, Q8_0, Q8_0)
    return model_keys(s) | {"embedding_length_out": target.width, "nextn_predict_layers": s.layers}, tensors


def make_files(name: str, seed: int, acceptance: Acceptance) -> Files:
    s = SHAPES[name]
    w, tokenizer = Weights(seed, s.pool_blocks), gemma_tokenizer(s.vocab)
    chain = Chain(s.vocab, w.rng, GEMMA_FIRST_WORD)
    keys = model_keys(s) | {"final_logit_softcapping": 30.0}
    target = (header("gemma4", name, 15, keys) | tokenizer, target_tensors(w, s, chain))
    keys, tensors = assistant_model(w, s, chain, acceptance.mtp)
    return Files({"": target, "mtp-": (header("gemma4-assistant", name, 7, keys) | tokenizer, tensors)}, chain)
