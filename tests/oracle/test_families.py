"""A small random model of each family, saved by transformers and served by the real program, agrees with it."""

import json
import statistics
from dataclasses import dataclass, field

import pytest

pytest.importorskip("torch")
pytest.importorskip("transformers")

import torch
import transformers
from agreement import LIMIT, check_agreement, complete_all, position_errors, random_prompts
from live_server import LiveServer
from random_models import DENSE, EXPERTS, FIRST_WORD, HYBRID, TRUNK, VOCAB_SIZE, make_model, save_folder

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
