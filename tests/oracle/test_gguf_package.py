"""Files that the gguf package names, quantises and lays out agree with transformers on the same weights."""

import pytest

pytest.importorskip("torch")
pytest.importorskip("transformers")
pytest.importorskip("gguf")

import gguf
import numpy as np
import torch
import transformers
from agreement import LIMIT, check_agreement, complete_all, in_8_bits, position_errors, random_prompts
from live_server import NGL, LiveServer
from random_models import DENSE, FIRST_WORD, TRUNK, VOCAB_SIZE, make_model
from windowed_gguf import add_tokenizer

PROMPTS = random_prompts(range(FIRST_WORD, VOCAB_SIZE))
# The package cannot quantise to these types. For each, the bytes at which a block's FP16 units lie, and their ratios.
UNITS = {
    "Q2_K": {80: 1, 82: 1.5},
    "Q3_K": {108: 1},
    "Q4_K": {0: 1, 2: 7.5},
    "Q5_K": {0: 1, 2: 15.5},
    "Q6_K": {208: 1},
} | {name: {0: 1} for name in ("IQ4_NL", "IQ4_XS", "IQ3_S", "IQ3_XXS", "IQ2_S", "IQ2_XS", "IQ2_XXS")}
KINDS = ("Q8_0", "Q5_1", "Q5_0", "Q4_1", "Q4_0", "MXFP4", *UNITS)


def add_keys(writer, config):
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    add_tokenizer(writer)


def blocks_like(weight, kind):
    """The weight as `kind`, or else random blocks whose values have the same spread."""
    if kind.name not in UNITS:
        return gguf.quantize(weight, kind)
    block_values, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    random = np.random.default_rng(weight.view(np.uint32).flat[0])
    blocks = random.integers(0, 256, (weight.size // block_values, block_bytes), np.uint8)
    units = random.uniform(0.5, 1.5, (len(blocks), 1)) * random.choice([-1, 1], (len(blocks), 1))

    def with_units(factor):
        for at, ratio in UNITS[kind.name].items():
            blocks[:, at : at + 2] = (units * ratio * factor).astype("<f2").view(np.uint8)
        return blocks.reshape(len(weight), -1)

    return with_units(weight.std() / gguf.dequantize(with_units(1), kind).std())


def write_and_round(model, path, kind, tensors_per_file):
    """Writes the model's matrices as `kind`, and leaves the model with the values that the file holds."""
    writer = gguf.GGUFWriter(path, "qwen3", split_max_tensors=tensors_per_file, small_first_shard=tensors_per_file > 0)
    add_keys(writer, model.config)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, model.config.num_hidden_layers)
    for name, weight in model.named_parameters():
        stored_kind = kind if weight.dim() == 2 else gguf.GGMLQuantizationType.F32
        stored = blocks_like(weight.numpy(), stored_kind)
        weight.copy_(torch.from_numpy(gguf.dequantize(stored, stored_kind)))
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), stored, raw_dtype=stored_kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def shift_from_8_bit_inputs(model):
    """How far the model's own log-probabilities move when its products read inputs as the CPU's quantised ones do."""
    tokens = torch.tensor([PROMPTS[1]])
    exact = model(tokens).logits.log_softmax(-1)
    linears = [m for m in model.modules() if isinstance(m, torch.nn.Linear)]
    hooks = [m.register_forward_pre_hook(lambda _, inputs: in_8_bits(inputs[0])) for m in linears]
    rounded = model(tokens).logits.log_softmax(-1)
    for hook in hooks:
        hook.remove()
    return float((rounded - exact).abs().mean())


@pytest.mark.parametrize(("kind", "tensors_per_file"), [("F16", 0), ("BF16", 10), *((kind, 0) for kind in KINDS)])
def test_file_agrees_with_transformers(kind, tensors_per_file, tmp_path, capsys):
    config = transformers.Qwen3Config(**TRUNK, **DENSE, head_dim=64)
    model = make_model(transformers.Qwen3ForCausalLM, config, torch.float32)
    write_and_round(model, tmp_path / "model.gguf", gguf.GGMLQuantizationType[kind], tensors_per_file)
    files = sorted(tmp_path.glob("*.gguf"))
    assert len(files) == (4 if tensors_per_file else 1)

    with LiveServer("-m", files[0], "-c", 1024, "-np", len(PROMPTS)) as server:
        completions = complete_all(server, PROMPTS, banned=range(FIRST_WORD))
    # The rounding is chaotic, so the reference can tell its size but not its direction.
    limit = LIMIT + (shift_from_8_bit_inputs(model) if NGL == "0" and kind in KINDS else 0)
    check_agreement(f"qwen3 {kind}", position_errors(model, PROMPTS, completions), capsys, limit)
