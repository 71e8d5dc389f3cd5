"""Random adapters, saved by peft and served by the real program, agree with peft.

With OUTRIDER_LLAMA_CPP naming llama.cpp's source, so do the GGUF files that its converter makes of them.
"""

import json
import os
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

pytest.importorskip("torch")
pytest.importorskip("peft")

import peft
import torch
import transformers
from agreement import LIMIT, NUM_PROBS, NUM_STEPS, check_agreement, position_errors, random_prompts
from live_server import BINARY, LiveServer
from random_models import DENSE, EXPERTS, FIRST_WORD, HYBRID, TRUNK, VOCAB_SIZE, make_model, save_folder

LLAMA_CPP = os.environ.get("OUTRIDER_LLAMA_CPP")
PROMPTS = [prompt[:40] for prompt in random_prompts(range(FIRST_WORD, VOCAB_SIZE))[:2]]
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
FEED_FORWARD = ["gate_proj", "up_proj", "down_proj"]
DELTA_NET = ["in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj"]
VOCABULARY = ["embed_tokens", "lm_head"]
ROUTED = ["mlp.gate.weight", "mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
SHARED = [f"shared_expert.{name}" for name in FEED_FORWARD] + ["shared_expert_gate"]

# A model, and the modules and parameters that its first adapter changes.
CASES = {
    "llama": ("LlamaForCausalLM", TRUNK | DENSE, ATTENTION + FEED_FORWARD + VOCABULARY, None),
    "llama-tied": ("LlamaForCausalLM", TRUNK | DENSE | {"tie_word_embeddings": True}, VOCABULARY, None),
    "qwen3moe": ("Qwen3MoeForCausalLM", TRUNK | EXPERTS | {"head_dim": 128, "norm_topk_prob": True}, ATTENTION, ROUTED),
    "qwen35": ("Qwen3_5ForCausalLM", TRUNK | DENSE | HYBRID, ATTENTION + FEED_FORWARD + DELTA_NET, None),
    "qwen35moe": (
        "Qwen3_5MoeForCausalLM",
        TRUNK | EXPERTS | HYBRID | {"shared_expert_intermediate_size": 768},
        SHARED,
        ROUTED,
    ),
}
MIXES = [(1, 0), (0, -0.7), (0.5, 1), (0, 0)]


def make_adapted(name, folder, second_options):
    """Saves base/, first/ and second/. The second adapter has another rank, and few modules."""
    class_name, config, modules, parameters = CASES[name]
    model_class = getattr(transformers, class_name)
    base = make_model(model_class, model_class.config_class(**json.loads(json.dumps(config))), torch.bfloat16)
    save_folder(base, folder / "base", torch.bfloat16)
    first = peft.LoraConfig(r=6, lora_alpha=12, target_modules=modules, target_parameters=parameters)
    model = peft.get_peft_model(base, first, adapter_name="first")
    second = peft.LoraConfig(r=12, lora_alpha=4, target_modules=["k_proj", "o_proj"], **second_options)
    model.add_adapter("second", second)
    for weight_name, weight in model.requires_grad_(False).named_parameters():
        if "lora_" in weight_name:
            is_a = "_A" in weight_name
            weight.copy_(torch.randn_like(weight) * (min(max(weight.shape), 256) ** -0.5 if is_a else 0.06))
    model.save_pretrained(folder)
    model.base_model.set_adapter(["first", "second"], inference_mode=True)
    return model.eval()


def set_scales(model, mix):
    for module in model.modules():
        if isinstance(module, peft.tuners.lora.LoraLayer):
            for adapter, scale in zip(("first", "second"), mix, strict=True):
                module.set_scale(adapter, scale)


def complete_mixes(base, adapters):
    """For each mix, each prompt's greedy positions. All are sent at once, so that steps hold several mixes."""
    body = {"n_predict": NUM_STEPS, "n_probs": NUM_PROBS, "temperature": 0, "ignore_eos": True}
    body["logit_bias"] = [[token, False] for token in range(FIRST_WORD)]
    bodies = [
        body | {"prompt": prompt, "lora": [{"id": index, "scale": scale} for index, scale in enumerate(mix)]}
        for mix in MIXES
        for prompt in PROMPTS
    ]
    flags = ["-m", base, "-c", 1024, "-np", len(bodies), "--lora", ",".join(map(str, adapters))]
    with LiveServer(*flags) as server, ThreadPoolExecutor(len(bodies)) as pool:
        replies = list(pool.map(lambda sent: server.post("/completion", sent)["completion_probabilities"], bodies))
    return [replies[first : first + len(PROMPTS)] for first in range(0, len(replies), len(PROMPTS))]


def check_mixes(name, model, completions, capsys):
    errors = []
    for mix, served in zip(MIXES, completions, strict=True):
        set_scales(model, mix)
        errors.append(position_errors(model, PROMPTS, served))
        check_agreement(f"{name} {mix}", errors[-1], capsys, has_router="moe" in name)

    # The comparison is sharp enough to notice a scale that is a tenth too large.
    set_scales(model, (1.1, 0))
    assert statistics.median(position_errors(model, PROMPTS, completions[0])) > LIMIT


@pytest.mark.parametrize("name", CASES)
def test_folders_agree_with_peft(name, tmp_path, capsys):
    options = {"rank_pattern": {"o_proj": 3}, "alpha_pattern": {"k_proj": 9}, "use_rslora": True}
    model = make_adapted(name, tmp_path, options)
    check_mixes(name, model, complete_mixes(tmp_path / "base", [tmp_path / "first", tmp_path / "second"]), capsys)


@pytest.mark.skipif(not LLAMA_CPP, reason="OUTRIDER_LLAMA_CPP does not name llama.cpp's source")
def test_converted_files_agree_with_peft(tmp_path, capsys):
    model = make_adapted("llama", tmp_path, {})
    for adapter, kind in [("first", "f32"), ("second", "f16")]:
        converter = [sys.executable, Path(LLAMA_CPP) / "convert_lora_to_gguf.py", "--base", "base", "--outtype", kind]
        subprocess.run([*converter, "--outfile", f"{adapter}.gguf", adapter], cwd=tmp_path, check=True)
    completions = complete_mixes(tmp_path / "base", [tmp_path / "first.gguf", tmp_path / "second.gguf"])
    check_mixes("llama, converted", model, completions, capsys)


@pytest.mark.parametrize(
    "options, cause",
    [
        ({"use_dora": True}, "use_dora is set"),
        ({"modules_to_save": ["norm"]}, "is not half of a low-rank pair"),
        ({"init_lora_weights": "olora"}, "changes the base model"),
        ({"alpha_pattern": {"[kq]_proj": 2}}, "regular expression"),
    ],
)
def test_other_methods_are_refused_by_name(tmp_path, options, cause):
    base = make_model(transformers.LlamaForCausalLM, transformers.LlamaConfig(**TRUNK | DENSE), torch.bfloat16)
    save_folder(base, tmp_path / "base", torch.bfloat16)
    peft.get_peft_model(base, peft.LoraConfig(target_modules=["k_proj"], **options)).save_pretrained(tmp_path / "a")
    command = [BINARY, "inspect", "plan", "-ngl", "0", "-m", tmp_path / "base", "--lora", tmp_path / "a"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode != 0 and cause in result.stderr
