"""Writes Gemma 4 and gpt-oss models as GGUF files, under the names and keys that the gguf package gives them."""

import json

import gguf
import torch
from random_models import END_TOKEN, VOCAB_SIZE, make_tokenizer


def add_tokenizer(writer):
    bpe = json.loads(make_tokenizer().backend_tokenizer.to_str())["model"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    writer.add_token_list(sorted(bpe["vocab"], key=bpe["vocab"].get))
    writer.add_token_types([gguf.TokenType.CONTROL if i == END_TOKEN else 1 for i in range(VOCAB_SIZE)])
    writer.add_token_merges([" ".join(pair) for pair in bpe["merges"]])
    writer.add_eos_token_id(END_TOKEN)


def add_gemma_keys(writer, model):
    config, layers = model.config, model.model.layers
    sliding, full = layers[0].self_attn.head_dim, layers[-1].self_attn.head_dim
    writer.add_feed_forward_length([layer.mlp.intermediate_size for layer in layers])
    writer.add_head_count_kv([config.num_attention_heads // layer.self_attn.num_key_value_groups for layer in layers])
    writer.add_sliding_window_pattern([layer.self_attn.is_sliding for layer in layers])
    for add in (writer.add_key_length, writer.add_value_length, writer.add_rope_dimension_count):
        add(full)
    for add in (writer.add_key_length_swa, writer.add_value_length_swa, writer.add_rope_dimension_count_swa):
        add(sliding)
    writer.add_rope_freq_base(config.rope_parameters["full_attention"]["rope_theta"])
    writer.add_rope_freq_base_swa(config.rope_parameters["sliding_attention"]["rope_theta"])
    writer.add_shared_kv_layers(config.num_kv_shared_layers)
    writer.add_embedding_length_per_layer_input(config.hidden_size_per_layer_input)
    writer.add_final_logit_softcapping(config.final_logit_softcapping)
    if config.enable_moe_block:
        writer.add_expert_count(config.num_experts)
        writer.add_expert_used_count(config.top_k_experts)
        writer.add_expert_feed_forward_length(config.moe_intermediate_size)


def gemma_tensors(model):
    """Under the names that the package's table knows."""
    yield "rope_freqs.weight", torch.where(model.model.rotary_emb.full_attention_inv_freq > 0, 1.0, 1e30)
    for name, weight in model.state_dict().items():
        if name == "lm_head.weight":
            continue
        if name.endswith(("layer_scalar", "_proj")):
            name += ".weight"
        name = name.replace("router.per_expert_scale", "experts.down_proj.scale")
        yield name.replace("router.scale", "router.proj.scale"), weight


def add_gpt_oss_keys(writer, model):
    config, rope = model.config, model.config.rope_parameters
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_expert_count(config.num_local_experts)
    writer.add_expert_used_count(config.num_experts_per_tok)
    writer.add_expert_feed_forward_length(config.intermediate_size)
    writer.add_rope_freq_base(rope["rope_theta"])
    writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
    writer.add_rope_scaling_factor(rope["factor"])
    writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
    # The published files lack this key, and their models do not truncate.
    if rope["truncate"]:
        writer.add_bool("gpt-oss.rope.scaling.yarn_truncate", True)


def gpt_oss_tensors(model):
    for name, weight in model.state_dict().items():
        if ".experts." not in name:
            yield name.replace("sinks", "sinks.weight"), weight
            continue
        suffix = ".bias" if name.endswith("_bias") else ".weight"
        stem = name.removesuffix("_bias")
        rows = weight if suffix == ".bias" else weight.transpose(1, 2)
        if stem.endswith("down_proj"):
            yield stem + suffix, rows
        else:
            yield stem.replace("gate_up", "gate") + suffix, rows[:, 0::2]
            yield stem.replace("gate_up", "up") + suffix, rows[:, 1::2]


FAMILIES = {
    "gemma4_text": (gguf.MODEL_ARCH.GEMMA4, add_gemma_keys, gemma_tensors),
    "gpt_oss": (gguf.MODEL_ARCH.GPT_OSS, add_gpt_oss_keys, gpt_oss_tensors),
}


def write_gguf(model, path, has_mxfp4_experts=False):
    """All else is F32."""
    config = model.config
    architecture, add_keys, tensors = FAMILIES[config.model_type]
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture])
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_sliding_window(config.sliding_window)
    add_keys(writer, model)
    add_tokenizer(writer)
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    for name, weight in tensors(model):
        is_quantized = has_mxfp4_experts and weight.dim() == 3
        kind = gguf.GGMLQuantizationType["MXFP4" if is_quantized else "F32"]
        stored = gguf.quantize(weight.contiguous().numpy(), kind)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight", ".bias", ".scale")), stored, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
