"""Small models with random weights, built and saved by transformers."""

import itertools
import json
import string

import safetensors.torch
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

VOCAB_SIZE = 1024
END_TOKEN = 256
FIRST_WORD = 257

# The widths all differ, so that a mix-up of two cannot go unseen.
TRUNK = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "rms_norm_eps": 1e-5,
    "bos_token_id": None,
    "eos_token_id": END_TOKEN,
}
DENSE = {"intermediate_size": 768}
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 512}
# With 2 key heads and 3 value heads for each, every wrong order of the value heads shows.
HYBRID = {
    "num_hidden_layers": 4,
    "head_dim": 256,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
}
# A ring is two pages here, so long prompts go round it. The heads are of the published sizes.
WINDOW = {"sliding_window": 70}
GEMMA = WINDOW | {
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
    "head_dim": 256,
    "global_head_dim": 512,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 8.0,
}
GPT_OSS = WINDOW | {
    "num_hidden_layers": 3,
    "num_attention_heads": 8,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "intermediate_size": 96,
    "num_local_experts": 8,
    "num_experts_per_tok": 4,
}

# Mean and deviation by the end of a name. Gemma's scores have no scale but that of its keys, a sink must weigh as much
# as many keys, and gpt-oss's experts must reach their clamps.
FAMILY_WEIGHTS = {
    "gemma4_text": {
        "k_norm.weight": (0.08, 0.02),
        "layer_scalar": (0.8, 0.2),
        "router.scale": (32, 8),
        "per_expert_scale": (1, 0.3),
    },
    "gpt_oss": {"sinks": (4, 1), "gate_up_proj": (0, 0.25), "down_proj": (0, 0.01), "_proj_bias": (0, 0.5)},
}


def make_tokenizer():
    """Byte-level BPE: the 256 bytes, the end token, then ' a', ' b', ... ' aa', ' ab', ..."""
    spellings = ("".join(p) for n in (1, 2, 3) for p in itertools.product(string.ascii_lowercase, repeat=n))
    words = ["Ġ" + spelling for spelling in itertools.islice(spellings, VOCAB_SIZE - FIRST_WORD)]
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "<|endoftext|>", *words]
    tokenizer = Tokenizer(models.BPE({t: i for i, t in enumerate(tokens)}, [(w[:-1], w[-1]) for w in words]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=tokens[END_TOKEN])


def draw_weight(name, weight):
    """transformers' own initial weights are so small, and its norms so plain, that most mistakes would not show."""
    noise = torch.randn_like(weight)
    if name.endswith("A_log"):
        return noise * 0.7 - 1.5
    if name.endswith("dt_bias"):
        return noise - 1.5
    if "norm" in name:
        return weight + noise * 0.25
    if weight.dim() == 1:
        return noise * 0.3
    gain = 2.0 if name.endswith(("lm_head.weight", "embed_tokens.weight", "mlp.gate.weight")) else 1.0
    return noise * gain / weight.shape[-1] ** 0.5


def make_model(model_class, config, stored_as):
    """The model computes in FP32, on weights that `stored_as` holds exactly."""
    torch.manual_seed(0)
    model = model_class(config).eval().requires_grad_(False)
    is_hybrid = hasattr(config.get_text_config(), "linear_num_key_heads")
    special = FAMILY_WEIGHTS.get(config.get_text_config().model_type, {})
    scalars = [(name, buffer) for name, buffer in model.named_buffers() if name.endswith("layer_scalar")]
    for name, weight in [*model.named_parameters(), *scalars]:
        values = draw_weight(name, weight)
        for mean, deviation in (spread for ending, spread in special.items() if name.endswith(ending)):
            values = mean + deviation * torch.randn_like(weight)
        # A hybrid's one attention layer is made sharper and louder, or the other layers would drown it.
        if is_hybrid and name.endswith("q_norm.weight"):
            values += 1.5
        if is_hybrid and name.endswith("o_proj.weight"):
            values *= 4
        weight.copy_(values.to(stored_as))
    return model


def save_folder(model, folder, stored_as, **options):
    weights = {name: weight.to(stored_as) for name, weight in model.state_dict().items()}
    if model.config.tie_word_embeddings:
        del weights["lm_head.weight"]
    model.save_pretrained(folder, state_dict=weights, **options)
    make_tokenizer().save_pretrained(folder)


def make_experts_mxfp4(model, folder):
    """Gives a saved gpt-oss random MXFP4 blocks as the published checkpoints hold them, and `model` their values."""
    stored = safetensors.torch.load_file(folder / "model.safetensors")
    for name, weight in model.named_parameters():
        if weight.dim() != 3:
            continue
        num_experts, num_inputs, num_outputs = weight.shape
        shape = (num_experts, num_outputs, num_inputs // 32)
        blocks = torch.randint(256, (*shape, 16), dtype=torch.uint8)
        scales = torch.randint(2, shape, dtype=torch.uint8) + 127 + int((weight.std() / 6).log2())
        weight.copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))
        del stored[name]
        stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
    safetensors.torch.save_file(stored, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "mxfp4"}}))
