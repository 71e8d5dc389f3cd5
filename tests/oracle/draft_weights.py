"""The shapes and first weights of the networks in draft_networks.py, and their GGUF files."""

import make_model
import torch
from draft_networks import EPSILON, BlockDrafter, MtpHead, Target

WIDTH, FFN_WIDTH, VOCAB_SIZE, MARKOV_RANK = 256, 256, 384, 32
MASK_TOKEN = 256 + make_model.SPECIALS.index("<|mask|>")
GGUF_I64 = 27

COMMON_KEYS = {"context_length": 8192, "embedding_length": WIDTH, "attention.layer_norm_rms_epsilon": EPSILON}
DENSE = {"feed_forward_length": FFN_WIDTH}
EXPERTS = {
    "expert_count": 8,
    "expert_used_count": 2,
    "expert_feed_forward_length": FFN_WIDTH,
    "expert_shared_feed_forward_length": FFN_WIDTH,
}


def attention_keys(num_heads, num_kv_heads, head_size, rope_base):
    return {
        "attention.head_count": num_heads,
        "attention.head_count_kv": num_kv_heads,
        "attention.key_length": head_size,
        "attention.value_length": head_size,
        "rope.freq_base": rope_base,
    }


# The target and the block drafter differ in heads and RoPE, so that taking one's for the other's shows.
TARGET_KEYS = attention_keys(2, 1, 128, 1000.0) | {
    "block_count": 4,
    "full_attention_interval": 4,
    "rope.dimension_count": 64,
    "rope.dimension_sections": [11, 11, 10, 0],
    "ssm.conv_kernel": 4,
    "ssm.state_size": 128,
    "ssm.group_count": 1,
    "ssm.time_step_rank": 2,
    "ssm.inner_size": 256,
}
BLOCK_KEYS = attention_keys(4, 2, 64, 500.0) | {"block_count": 2, "block_size": 5, "target_layers": [1, 3]}


def matrix(*shape):
    return torch.randn(shape) / shape[-1] ** 0.5


def norm(width=WIDTH, mean=1.0):
    """Uneven, so that one norm cannot stand in for another."""
    return mean * (1 + 0.2 * torch.randn(width))


def named(at, **tensors):
    return {f"{at}{name}.weight": tensor for name, tensor in tensors.items()}


def attention(at, keys, is_gated):
    size = keys["attention.key_length"]
    queries, values = keys["attention.head_count"] * size, keys["attention.head_count_kv"] * size
    return named(
        at,
        attn_q=matrix(queries * (2 if is_gated else 1), WIDTH),
        attn_k=matrix(values, WIDTH),
        attn_v=matrix(values, WIDTH),
        attn_output=matrix(WIDTH, queries),
        attn_q_norm=norm(size, 1.5),
        attn_k_norm=norm(size, 1.5),
    )


def delta_net(at, keys):
    num_heads, values = keys["ssm.time_step_rank"], keys["ssm.inner_size"]
    channels = 2 * keys["ssm.group_count"] * keys["ssm.state_size"] + values
    return {f"{at}ssm_a": torch.full((num_heads,), -1.0), f"{at}ssm_dt.bias": torch.randn(num_heads)} | named(
        at,
        attn_qkv=matrix(channels, WIDTH),
        attn_gate=matrix(values, WIDTH),
        ssm_alpha=matrix(num_heads, WIDTH),
        ssm_beta=matrix(num_heads, WIDTH),
        ssm_conv1d=matrix(channels, keys["ssm.conv_kernel"]),
        ssm_norm=norm(keys["ssm.state_size"]),
        ssm_out=matrix(WIDTH, values),
    )


def swiglu(at, suffix="", stack=()):
    shapes = {"gate": (FFN_WIDTH, WIDTH), "up": (FFN_WIDTH, WIDTH), "down": (WIDTH, FFN_WIDTH)}
    return {f"{at}ffn_{part}{suffix}.weight": matrix(*stack, *shape) for part, shape in shapes.items()}


def qwen35_block(at, keys, is_attention):
    weights = named(at, attn_norm=norm(), post_attention_norm=norm())
    weights |= attention(at, keys, is_gated=True) if is_attention else delta_net(at, keys)
    if "expert_count" not in keys:
        return weights | swiglu(at)
    weights |= named(at, ffn_gate_inp=matrix(keys["expert_count"], WIDTH), ffn_gate_inp_shexp=matrix(WIDTH))
    return weights | swiglu(at, "_exps", [keys["expert_count"]]) | swiglu(at, "_shexp")


def embedding():
    return torch.randn(VOCAB_SIZE, WIDTH)


def new_target(changed_keys=DENSE):
    keys = COMMON_KEYS | TARGET_KEYS | changed_keys
    weights = named("", token_embd=embedding(), output_norm=norm(), output=matrix(VOCAB_SIZE, WIDTH))
    for block in range(keys["block_count"]):
        weights |= qwen35_block(f"blk.{block}.", keys, (block + 1) % keys["full_attention_interval"] == 0)
    return Target(keys, weights)


def new_mtp_head(target, has_own_vocabulary=False, has_own_norm=True):
    block = target.keys["block_count"]
    own = {"eh_proj": matrix(WIDTH, 2 * WIDTH), "enorm": norm(), "hnorm": norm()}
    if has_own_norm:
        own |= {"shared_head_norm": norm()}
    if has_own_vocabulary:
        own |= {"embed_tokens": embedding(), "shared_head_head": matrix(VOCAB_SIZE, WIDTH)}
    weights = qwen35_block(f"blk.{block}.", target.keys, is_attention=True) | named(f"blk.{block}.nextn.", **own)
    return MtpHead(target.keys | {"block_count": block + 1, "nextn_predict_layers": 1}, weights)


def new_block_drafter(changed_keys=None, has_markov_head=True, reduced_size=None):
    keys = COMMON_KEYS | DENSE | BLOCK_KEYS | (changed_keys or {})
    weights = named("", fc=matrix(WIDTH, len(keys["target_layers"]) * WIDTH), output_norm=norm())
    weights |= named("enc.", output_norm=norm())
    for layer in range(keys["block_count"]):
        at = f"blk.{layer}."
        weights |= named(at, attn_norm=norm(), ffn_norm=norm()) | attention(at, keys, is_gated=False) | swiglu(at)
    if has_markov_head:
        weights |= {"conf_proj.bias": torch.randn(1)} | named(
            "",
            markov_w1=torch.randn(VOCAB_SIZE, MARKOV_RANK),
            markov_w2=matrix(reduced_size or VOCAB_SIZE, MARKOV_RANK),
            conf_proj=matrix(1, WIDTH + MARKOV_RANK),
        )
    if reduced_size:
        weights |= named("", token_embd=embedding(), output=matrix(reduced_size, WIDTH))
        weights["d2t"] = torch.randperm(VOCAB_SIZE)[:reduced_size].sort().values
    return BlockDrafter(keys, weights, MASK_TOKEN)


class ExactTensor(make_model.Tensor):
    """FP32 or 64-bit integers, as PyTorch holds them."""

    @property
    def nbytes(self):
        return sum(chunk.nbytes for chunk in self.chunks())


def write(path, architecture, keys, weights, extra_metadata=None):
    def tensor(name, values):
        kind = make_model.F32 if values.is_floating_point() else GGUF_I64
        return ExactTensor(name, tuple(values.shape[::-1]), kind, lambda: [values.numpy()])

    metadata = make_model.model_metadata(architecture, path.stem, VOCAB_SIZE, keys) | {"general.file_type": 0}
    make_model.write_gguf(path, metadata | (extra_metadata or {}), [tensor(*item) for item in weights.items()])
    return path


def architecture_of(target):
    return "qwen35moe" if "expert_count" in target.keys else "qwen35"


def write_target(path, target, embedded_head=None):
    last = embedded_head or target
    return write(path, architecture_of(target), last.keys, target.weights | last.weights)


def write_drafter(path, target, drafter):
    if isinstance(drafter, BlockDrafter):
        mask = {"tokenizer.ggml.mask_token_id": drafter.mask_token}
        return write(path, "dflash", drafter.keys, drafter.weights, mask)
    vocabulary = {name: tensor for name, tensor in target.weights.items() if not name.startswith("blk.")}
    return write(path, architecture_of(target), drafter.keys, vocabulary | drafter.weights)
