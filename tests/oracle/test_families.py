"""A small random model of each family, saved by transformers and served by the real program, agrees with it.

With llama-server on the PATH, the windowed families' GGUF files are also compared with what that makes of them.
"""

import json
import shutil
import statistics
from dataclasses import dataclass, field

import pytest

pytest.importorskip("torch")
pytest.importorskip("transformers")

import torch
import transformers
from agreement import LIMIT, check_agreement, complete_all, in_8_bits, position_errors, post_all, random_prompts
from live_server import NGL, LiveServer
from llama_server import LlamaServer
from random_models import (
    DENSE,
    EXPERTS,
    FIRST_WORD,
    GEMMA,
    GPT_OSS,
    HYBRID,
    TRUNK,
    VOCAB_SIZE,
    WINDOW,
    make_experts_mxfp4,
    make_model,
    save_folder,
)

PROMPTS = random_prompts(range(FIRST_WORD, VOCAB_SIZE))
SHARED_EXPERT = {"shared_expert_intermediate_size": 768}
TIED = {"tie_word_embeddings": True}
VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 256}


def rope(kind, base, **fields):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": base, **fields}}


@dataclass
class Case:
    class_name: str
    config: dict
    stored_as: torch.dtype = torch.bfloat16
    save_options: dict = field(default_factory=dict)
    spelled_as_version_4: bool = False

    def build(self):
        model_class = getattr(transformers, self.class_name)
        return make_model(model_class, model_class.config_class(**json.loads(json.dumps(self.config))), self.stored_as)

    def serve(self, model, folder):
        save_folder(model, folder, self.stored_as, **self.save_options)
        if self.spelled_as_version_4:
            config = json.loads((folder / "config.json").read_text())
            scaling = config.pop("rope_parameters")
            scaling["type"] = scaling.pop("rope_type")
            config |= {"rope_theta": scaling.pop("rope_theta"), "rope_scaling": scaling}
            (folder / "config.json").write_text(json.dumps(config))
        with LiveServer("-m", folder, "-c", 1024, "-np", len(PROMPTS)) as server:
            return complete_all(server, PROMPTS, banned=range(FIRST_WORD))


LLAMA3 = rope("llama3", 5e5, factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=64)
YARN = rope("yarn", 1e4, factor=4.0, original_max_position_embeddings=256)
CASES = {
    "llama": Case("LlamaForCausalLM", TRUNK | DENSE | LLAMA3 | TIED | {"attention_bias": True}),
    "llama-mistral": Case(
        "MistralForCausalLM",
        TRUNK | DENSE | rope("linear", 1e6, factor=4.0) | {"head_dim": 128, "sliding_window": None},
        stored_as=torch.float16,
        spelled_as_version_4=True,
    ),
    "qwen2": Case("Qwen2ForCausalLM", TRUNK | DENSE | YARN, save_options={"max_shard_size": "1MB"}),
    "qwen3": Case("Qwen3ForCausalLM", TRUNK | DENSE | rope("default", 1e6) | {"head_dim": 128}, torch.float32),
    "qwen3moe": Case("Qwen3MoeForCausalLM", TRUNK | EXPERTS | {"head_dim": 128, "norm_topk_prob": True}),
    "qwen35": Case("Qwen3_5ForCausalLM", TRUNK | DENSE | HYBRID | TIED),
    "qwen35moe": Case("Qwen3_5MoeForCausalLM", TRUNK | EXPERTS | SHARED_EXPERT | HYBRID),
    # As the published checkpoints are: inside a multimodal model, with all experts in one tensor.
    "qwen35moe-multimodal": Case(
        "Qwen3_5MoeForConditionalGeneration",
        {"text_config": TRUNK | EXPERTS | SHARED_EXPERT | HYBRID, "vision_config": VISION},
        save_options={"save_original_format": False},
    ),
}

GEMMA_LARGE = TRUNK | DENSE | GEMMA | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA_EXPERTS = {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 3, "moe_intermediate_size": 96}
GEMMA_SMALL = (
    TRUNK
    | GEMMA
    | {
        "intermediate_size": 384,
        "num_hidden_layers": 6,
        "layer_types": GEMMA["layer_types"] * 2,
        "num_kv_shared_layers": 3,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 64,
        "vocab_size_per_layer_input": VOCAB_SIZE,
    }
)
GEMMA_VISION = {
    "num_hidden_layers": 1,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "position_embedding_size": 16,
}
OSS_YARN = {"factor": 32.0, "original_max_position_embeddings": 32}
WINDOWED_CASES = {
    "gemma4": Case("Gemma4ForCausalLM", GEMMA_LARGE),
    "gemma4-moe": Case("Gemma4ForCausalLM", GEMMA_LARGE | GEMMA_EXPERTS),
    "gemma4-small": Case("Gemma4ForCausalLM", GEMMA_SMALL),
    "gpt-oss-moe": Case("GptOssForCausalLM", TRUNK | GPT_OSS | rope("yarn", 15e4, truncate=False, **OSS_YARN)),
}
CASES |= WINDOWED_CASES | {
    "llama-mistral-window": Case("MistralForCausalLM", TRUNK | DENSE | WINDOW),
    "gemma4-multimodal": Case(
        "Gemma4ForConditionalGeneration", {"text_config": GEMMA_LARGE, "vision_config": GEMMA_VISION}
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_family_agrees_with_transformers(name, tmp_path, capsys):
    model = CASES[name].build()
    completions = CASES[name].serve(model, tmp_path)
    check_agreement(name, position_errors(model, PROMPTS, completions), capsys, has_router="moe" in name)

    # The comparison is sharp enough to notice RoPE turning a twentieth too fast.
    for buffer_name, buffer in model.named_buffers():
        if buffer_name.endswith("inv_freq"):
            buffer *= 1.05
    assert statistics.median(position_errors(model, PROMPTS, completions)) > LIMIT


def write_gguf(model, folder, **options):
    pytest.importorskip("gguf")
    import windowed_gguf  # noqa: PLC0415

    windowed_gguf.write_gguf(model, folder / "model.gguf", **options)
    return folder / "model.gguf"


def continue_cached(server):
    """The long prompts go on from snapshots of their windows. Gives the new prompts and their positions."""
    firsts = post_all(server, PROMPTS[1:], range(FIRST_WORD), cache_prompt=True)
    prompts = [
        prompt + [position["id"] for position in reply["completion_probabilities"]] + PROMPTS[2][:length]
        for prompt, reply, length in zip(PROMPTS[1:], firsts, (150, 5), strict=True)
    ]
    replies = post_all(server, prompts, range(FIRST_WORD), cache_prompt=True)
    assert all(reply["timings"]["cache_n"] >= len(first) for reply, first in zip(replies, PROMPTS[1:], strict=True))
    return prompts, [reply["completion_probabilities"] for reply in replies]


@pytest.mark.parametrize("placement", ["", "-ngl 2", "-ngl 4", "--n-cpu-moe 2"])
@pytest.mark.parametrize("name", WINDOWED_CASES)
def test_windowed_model_agrees_in_chunks_and_from_the_cache(name, placement, tmp_path, capsys):
    if placement and (NGL == "0" or ("moe" in placement and "moe" not in name)):
        pytest.skip("there is nothing to split")
    model = CASES[name].build()
    save_folder(model, tmp_path, torch.bfloat16)
    path = tmp_path if placement else write_gguf(model, tmp_path)
    with LiveServer("-m", path, "-c", 2048, "-np", 3, "-ub", 50, *placement.split()) as server:
        completions = complete_all(server, PROMPTS, banned=range(FIRST_WORD))
        longer_prompts, continuations = continue_cached(server)
    errors = position_errors(model, PROMPTS + longer_prompts, completions + continuations)
    check_agreement(f"{name} {placement or 'GGUF'}", errors, capsys, has_router="moe" in name)


def shift_from_8_bit_experts(model):
    """How far the model's log-probabilities move when its experts read their inputs as the CPU's MXFP4 ones do."""
    tokens = torch.tensor([PROMPTS[1]])
    exact = model(tokens).logits.log_softmax(-1)
    with pytest.MonkeyPatch.context() as patch:
        for experts in (layer.mlp.experts for layer in model.model.layers):
            patch.setattr(experts, "forward", lambda x, *rest, run=experts.forward: run(in_8_bits(x), *rest))
            patch.setattr(experts, "_apply_gate", lambda x, gate=experts._apply_gate: in_8_bits(gate(x)))
        return float((model(tokens).logits.log_softmax(-1) - exact).abs().median())


@pytest.mark.parametrize("kind", ["folder", "GGUF"])
def test_mxfp4_experts_agree_with_transformers(kind, tmp_path, capsys):
    model = CASES["gpt-oss-moe"].build()
    save_folder(model, tmp_path, torch.bfloat16)
    make_experts_mxfp4(model, tmp_path)
    path = tmp_path if kind == "folder" else write_gguf(model, tmp_path, has_mxfp4_experts=True)
    with LiveServer("-m", path, "-c", 1024, "-np", len(PROMPTS)) as server:
        completions = complete_all(server, PROMPTS, banned=range(FIRST_WORD))
    limit = LIMIT + (shift_from_8_bit_experts(model) if NGL == "0" else 0)
    check_agreement(
        f"gpt-oss MXFP4 {kind}", position_errors(model, PROMPTS, completions), capsys, limit, has_router=True
    )


@pytest.mark.skipif(not shutil.which("llama-server"), reason="llama-server is not on the PATH")
@pytest.mark.parametrize("name", WINDOWED_CASES)
def test_windowed_file_agrees_with_llama_cpp(name, tmp_path, capsys):
    case = CASES[name]
    if name.startswith("gpt-oss"):  # llama.cpp always truncates YaRN's ramp
        case = Case(case.class_name, case.config | rope("yarn", 15e4, truncate=True, **OSS_YARN))
    path = write_gguf(case.build(), tmp_path)
    with LiveServer("-m", path, "-c", 1024, "-np", len(PROMPTS)) as server:
        ours = complete_all(server, PROMPTS, banned=range(FIRST_WORD))
    errors = []
    with LlamaServer(path) as peer:
        for prompt, positions in zip(PROMPTS, ours, strict=True):
            for step, position in enumerate(positions):
                theirs = peer.logprobs(prompt + [earlier["id"] for earlier in positions[:step]], VOCAB_SIZE)
                errors.append(statistics.mean(abs(it["logprob"] - theirs[it["id"]]) for it in position["top_logprobs"]))
    check_agreement(f"{name} against llama.cpp", sorted(errors), capsys, has_router="moe" in name)
