"""Small models with random weights, built and saved by transformers."""

import itertools
import string

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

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
    for name, weight in model.named_parameters():
        values = draw_weight(name, weight)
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
