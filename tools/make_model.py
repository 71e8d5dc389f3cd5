#!/usr/bin/env python3
"""Write synthetic Q4_K_M GGUF models with the exact shapes of published ones.

    make_model.py qwen35-27b DIR    ->  DIR/qwen35-27b.gguf, mtp-qwen35-27b.gguf, dspark-qwen35-27b.gguf

Speed and memory depend on shapes and tensor types, not on what the weights mean, so these files
stand in for the real ones where those cannot be downloaded. They say nothing about text quality.

The weights are random except for one planted rule: every token has one fixed successor. The first
256 embedding columns hold a code for the token, and the successor's output row holds the same code.
The drafts know the successor of a chosen share of the tokens, which sets their acceptance rate while
a server runs its ordinary draft-and-verify path. DIR/NAME.successors.json lists the rule.

The rule survives most kernel bugs, so check numerics with the *-tiny and *-wide shapes, which have
no rule and no drafts. The wide ones are four layers of the large models. Needs only numpy.
"""

import argparse
import functools
import itertools
import json
import math
import string
import struct
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

F32, Q4_K, Q6_K = 0, 12, 14
BLOCK = 256
BLOCK_BYTES = {Q4_K: 144, Q6_K: 210}
ALIGNMENT = 32
POOL_BLOCKS = 100_003  # prime, so that rows cut from the pool do not line up
HEAD_DIM, ROPE_DIM, DELTA_DIM, CONV_WIDTH = 256, 64, 128, 4
SPECIALS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|mask|>"]
FIRST_WORD = 256 + len(SPECIALS)
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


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


@dataclass(frozen=True)
class Tensor:
    name: str
    dims: tuple[int, ...]  # GGUF order: the contiguous dimension first
    kind: int
    chunks: Callable[[], Iterable[np.ndarray]]

    @property
    def nbytes(self) -> int:
        count = math.prod(self.dims)
        return count * 4 if self.kind == F32 else count // BLOCK * BLOCK_BYTES[self.kind]


# ---- GGUF container ----


def encode_string(text: str) -> bytes:
    data = text.encode()
    return struct.pack("<Q", len(data)) + data


def encode_value(value: object) -> bytes:
    match value:
        case bool():
            return struct.pack("<I?", 7, value)
        case int():
            return struct.pack("<II", 4, value)
        case float():
            return struct.pack("<If", 6, value)
        case str():
            return struct.pack("<I", 8) + encode_string(value)
        case [str(), *_]:
            return struct.pack("<IIQ", 9, 8, len(value)) + b"".join(encode_string(str(v)) for v in value)
        case [bool(), *_]:
            return struct.pack(f"<IIQ{len(value)}?", 9, 7, len(value), *value)
        case [int(), *_]:
            return struct.pack(f"<IIQ{len(value)}i", 9, 5, len(value), *value)
    raise TypeError(f"no GGUF type for {value!r}")


def write_gguf(path: Path, metadata: dict[str, object], tensors: list[Tensor]) -> None:
    with path.open("wb") as out:
        out.write(b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(metadata)))
        for key, value in metadata.items():
            out.write(encode_string(key) + encode_value(value))
        offset = 0
        for t in tensors:
            out.write(encode_string(t.name) + struct.pack(f"<I{len(t.dims)}QIQ", len(t.dims), *t.dims, t.kind, offset))
            offset += t.nbytes + -t.nbytes % ALIGNMENT
        for t in tensors:
            out.write(bytes(-out.tell() % ALIGNMENT))
            written = sum(out.write(np.ascontiguousarray(chunk).data) for chunk in t.chunks())
            assert written == t.nbytes, t.name
        out.write(bytes(-out.tell() % ALIGNMENT))
    print(f"{path}  {path.stat().st_size:,} bytes")


# ---- Quantised blocks ----


def half_column(value: float, rows: int) -> np.ndarray:
    return np.full((rows, 1), value, np.float16).view(np.uint8)


def pack_q4_k(q: np.ndarray, scale: np.ndarray, minimum: np.ndarray, d: float, dmin: float) -> np.ndarray:
    """Blocks with weights d * scale * q - dmin * minimum; q is [n, 256], scale and minimum [n, 8]."""
    pairs = q.reshape(-1, 4, 2, 32)
    return np.hstack(
        [
            half_column(d, len(q)),
            half_column(dmin, len(q)),
            scale[:, :4] | (scale[:, 4:] >> 4 << 6),
            minimum[:, :4] | (minimum[:, 4:] >> 4 << 6),
            (scale[:, 4:] & 15) | (minimum[:, 4:] << 4),
            (pairs[:, :, 0] | (pairs[:, :, 1] << 4)).reshape(-1, 128),
        ]
    )


def pack_q6_k(q: np.ndarray, scale: np.ndarray, d: float) -> np.ndarray:
    """Blocks with weights d * scale * (q - 32); q is [n, 256], scale [n, 16]."""
    quarters = q.reshape(-1, 2, 4, 32)
    low, high = quarters & 15, quarters >> 4
    return np.hstack(
        [
            (low[:, :, :2] | (low[:, :, 2:] << 4)).reshape(-1, 128),
            (high[:, :, 0] | (high[:, :, 1] << 2) | (high[:, :, 2] << 4) | (high[:, :, 3] << 6)).reshape(-1, 64),
            scale.view(np.uint8),
            half_column(d, len(q)),
        ]
    )


def code_blocks(codes: np.ndarray, kind: int, std: float) -> np.ndarray:
    """One block per row of 4-bit codes, with weights proportional to code - 7.5 in either type."""
    step = std / 4.61
    if kind == Q6_K:
        return pack_q6_k(codes * 4 + 2, np.full((len(codes), 16), 64, np.int8), step / 256)
    scale = np.full((len(codes), 8), 32, np.uint8)
    return pack_q4_k(codes, scale, scale, step / 32, 7.5 * step / 32)


class Weights:
    """Makes random tensors. Large ones are cut from a pool of blocks, which keeps writing disk-bound."""

    def __init__(self, seed: int) -> None:
        self.rng = np.random.RandomState(seed)
        self.pool = functools.cache(self._make_pool)

    def _make_pool(self, kind: int, std: float) -> np.ndarray:
        def draw(low: int, high: int, columns: int) -> np.ndarray:
            return self.rng.randint(low, high, (POOL_BLOCKS, columns), np.uint8)

        if kind == Q6_K:
            signs = draw(0, 2, 16).astype(np.int8) * 2 - 1
            return pack_q6_k(draw(0, 64, BLOCK), draw(64, 128, 16).astype(np.int8) * signs, std / (18.5 * 97))
        scale = draw(30, 60, 8)
        d = std / (4.61 * 45)
        return pack_q4_k(draw(0, 16, BLOCK), scale, scale + draw(0, 7, 8) - 3, d, 7.5 * d)

    def matrix(self, name: str, dims: tuple[int, ...], kind: int = Q4_K, gain: float = 1.0) -> Tensor:
        """A matrix whose output has `gain` times the spread of its input."""
        pool, start = self.pool(kind, gain / math.sqrt(dims[0])), self.rng.randint(POOL_BLOCKS)

        def chunks() -> Iterator[np.ndarray]:
            left, at = math.prod(dims) // BLOCK, start
            while left:
                chunk = pool[at : at + left]
                left, at = left - len(chunk), 0
                yield chunk

        return Tensor(name, dims, kind, chunks)

    def floats(self, name: str, dims: tuple[int, ...], mean: float, std: float) -> Tensor:
        values = self.rng.normal(mean, std, dims[::-1]).astype(np.float32)
        return Tensor(name, dims, F32, lambda: [values])

    def norm(self, name: str, width: int) -> Tensor:
        return self.floats(name, (width,), 1.0, 0.1)


def overwrite(tensor: Tensor, columns: dict[int, np.ndarray]) -> Tensor:
    """The tensor with the given blocks in place of block number `column` of its first rows."""

    def chunks() -> list[np.ndarray]:
        rows = np.concatenate(list(tensor.chunks())).reshape(tensor.dims[1], -1, BLOCK_BYTES[tensor.kind])
        for column, blocks in columns.items():
            rows[: len(blocks), column] = blocks
        return [rows]

    return Tensor(tensor.name, tensor.dims, tensor.kind, chunks)


# ---- The planted rule ----


class Chain:
    """Each token's successor, and the codes that express it. Only words are ever successors."""

    def __init__(self, vocab: int, rng: np.random.RandomState) -> None:
        self.rng = rng
        cycle = FIRST_WORD + rng.permutation(vocab - FIRST_WORD)
        self.successor = np.empty(vocab, np.int64)
        self.successor[cycle] = np.roll(cycle, -1)
        self.successor[:FIRST_WORD] = cycle[:FIRST_WORD]
        self.output_codes = rng.randint(0, 16, (vocab, BLOCK), np.uint8)

    def input_codes(self, share_right: float = 1.0) -> np.ndarray:
        vocab = len(self.successor)
        right = self.rng.random_sample(vocab) < share_right
        return self.output_codes[np.where(right, self.successor, self.rng.randint(FIRST_WORD, vocab, vocab))]


# ---- Models ----


def tokenizer_metadata(vocab: int) -> dict[str, object]:
    """Byte-level BPE: the 256 bytes, the special tokens, then ' a', ' b', ... ' aa', ' ab', ..."""
    printable = {*range(33, 127), *range(161, 173), *range(174, 256)}
    stand_ins = itertools.count(256)
    byte_tokens = [chr(b if b in printable else next(stand_ins)) for b in range(256)]
    spellings = (p for n in itertools.count(1) for p in itertools.product(string.ascii_lowercase, repeat=n))
    words = [byte_tokens[32] + "".join(p) for p in itertools.islice(spellings, vocab - FIRST_WORD)]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "qwen35",
        "tokenizer.ggml.tokens": byte_tokens + SPECIALS + words,
        "tokenizer.ggml.token_type": [1] * 256 + [3] * len(SPECIALS) + [1] * len(words),
        "tokenizer.ggml.merges": [f"{w[:-1]} {w[-1]}" for w in words],
        "tokenizer.ggml.eos_token_id": 256 + SPECIALS.index("<|im_end|>"),
        "tokenizer.ggml.padding_token_id": 256,
        "tokenizer.ggml.add_bos_token": False,
        "tokenizer.chat_template": CHATML,
    }


def model_metadata(arch: str, name: str, vocab: int, keys: dict[str, object]) -> dict[str, object]:
    common = {"context_length": 262_144, "rope.freq_base": 1e7, "attention.layer_norm_rms_epsilon": 1e-6}
    return {
        "general.architecture": arch,
        "general.name": f"synthetic {name}",
        "general.file_type": 15,
        "general.quantization_version": 2,
        **{f"{arch}.{key}": value for key, value in (common | keys).items()},
        **tokenizer_metadata(vocab),
    }


def target_keys(s: Shape) -> dict[str, object]:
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


def precise_kind(layer: int, layers: int) -> int:
    """Q4_K_M keeps value and down projections at Q6_K in about half of the layers."""
    eighth = layers // 8
    return Q6_K if layer < eighth or layer >= 7 * layers // 8 or (layer - eighth) % 3 == 2 else Q4_K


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
    # Column block 0 names the successor; block 1 holds the guess that the MTP head reads.
    std = math.sqrt(s.layers) / 2
    code_std = std * math.sqrt(s.width / BLOCK)
    embedding = overwrite(
        w.matrix("token_embd.weight", dims, gain=std * math.sqrt(s.width)),
        {
            0: code_blocks(chain.input_codes(), Q4_K, code_std),
            1: code_blocks(chain.input_codes(mtp_acceptance), Q4_K, code_std),
        },
    )
    planted_rows = code_blocks(chain.output_codes, Q6_K, 5 / math.sqrt(s.width))
    return [embedding, overwrite(w.matrix("output.weight", dims, Q6_K, gain=0.5), {0: planted_rows}), output_norm]


def mtp_tensors(w: Weights, s: Shape) -> list[Tensor]:
    """The input projection moves the embedding's guess to where the output head looks."""
    at = f"blk.{s.layers}.nextn."
    ones = np.ones((BLOCK, 8), np.uint8)
    identity = pack_q4_k(np.eye(BLOCK, dtype=np.uint8), ones, 0 * ones, 4.0, 0.0)
    return [
        *block(w, s, s.layers),
        overwrite(w.matrix(f"{at}eh_proj.weight", (2 * s.width, s.width)), {1: identity}),
        *(w.norm(f"{at}{name}.weight", s.width) for name in ("enorm", "hnorm", "shared_head_norm")),
    ]


def dspark_model(w: Weights, s: Shape, chain: Chain, acceptance: float) -> tuple[dict[str, object], list[Tensor]]:
    """A five-layer block drafter whose Markov head holds the guess and whose confidence is its true rate."""
    layers, heads, kv_heads, head_dim, ffn = 5, 32, 8, 128, 3 * s.width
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("dir", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--mtp-acceptance", type=float, default=0.94, help="chance that one drafted token is right")
    parser.add_argument("--dspark-acceptance", type=float, default=0.69, help="the same for the DSpark draft")
    args = parser.parse_args()
    name, s, w = args.shape, SHAPES[args.shape], Weights(args.seed)
    args.dir.mkdir(parents=True, exist_ok=True)

    chain = Chain(s.vocab, w.rng) if s.planted else None
    vocabulary = vocabulary_tensors(w, s, chain, args.mtp_acceptance)
    trunk = [tensor for layer in range(s.layers) for tensor in block(w, s, layer)]
    write_gguf(args.dir / f"{name}.gguf", model_metadata(s.arch, name, s.vocab, target_keys(s)), vocabulary + trunk)
    if chain is None:
        return
    (args.dir / f"{name}.successors.json").write_text(json.dumps(chain.successor.tolist()))

    keys = target_keys(s) | {"block_count": s.layers + 1, "nextn_predict_layers": 1}
    write_gguf(
        args.dir / f"mtp-{name}.gguf", model_metadata(s.arch, name, s.vocab, keys), vocabulary + mtp_tensors(w, s)
    )

    keys, tensors = dspark_model(w, s, chain, args.dspark_acceptance)
    mask = {"tokenizer.ggml.mask_token_id": 256 + SPECIALS.index("<|mask|>")}
    write_gguf(args.dir / f"dspark-{name}.gguf", model_metadata("dflash", name, s.vocab, keys) | mask, tensors)


if __name__ == "__main__":
    main()
