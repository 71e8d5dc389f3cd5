"""RoPE flags turn a plain model into the one that transformers makes from a scaled config; cache types stay close."""

import math
import statistics

import pytest

pytest.importorskip("torch")
pytest.importorskip("transformers")

import torch
import transformers
from agreement import LIMIT, check_agreement, complete_all, position_errors, random_prompts
from live_server import LiveServer
from random_models import DENSE, FIRST_WORD, TRUNK, VOCAB_SIZE, make_model, save_folder

PROMPTS = random_prompts(range(FIRST_WORD, VOCAB_SIZE))
FILE_TOKENS = 512
PLAIN = {"rope_type": "default", "rope_theta": 1e4}
LINEAR = PLAIN | {"rope_type": "linear", "factor": 4.0}
YARN = LINEAR | {"rope_type": "yarn", "original_max_position_embeddings": 256}
TUNED_YARN = YARN | {"beta_fast": 8.0, "beta_slow": 2.0, "attention_factor": 0.9 * (1 + 0.1 * math.log(4))}
AS_YARN = "--rope-scaling yarn --rope-scale 4 --yarn-orig-ctx 256"
# The file's RoPE, the flags, and the RoPE and the model's length that they come to.
ROPE_CASES = {
    "base-and-linear": (PLAIN, "--rope-freq-base 5e4 --rope-freq-scale 0.25", LINEAR | {"rope_theta": 5e4}, 512),
    "yarn": (PLAIN, f"{AS_YARN} --yarn-beta-fast 8 --yarn-beta-slow 2 --yarn-attn-factor 0.9", TUNED_YARN, 1024),
    "other-factor": (YARN, "--rope-scale 8", YARN | {"factor": 8.0}, 2048),
    "no-extrapolation": (YARN, "--yarn-ext-factor 0", LINEAR, 512),
    "none": (YARN, "--rope-scaling none", PLAIN, 512),
}


def build(rope):
    fields = TRUNK | DENSE | {"rope_parameters": dict(rope), "max_position_embeddings": FILE_TOKENS}
    return make_model(transformers.Qwen2ForCausalLM, transformers.Qwen2Config(**fields), torch.bfloat16)


def serve(model, folder, flags):
    save_folder(model, folder, torch.bfloat16)
    with LiveServer("-m", folder, "-c", 1024, "-np", len(PROMPTS), *flags.split()) as server:
        length = server.get("/v1/models")["data"][0]["meta"]["n_ctx_train"]
        return complete_all(server, PROMPTS, banned=range(FIRST_WORD)), length


@pytest.mark.parametrize("name", ROPE_CASES)
def test_rope_flags_agree_with_transformers(name, tmp_path, capsys):
    file_rope, flags, expected_rope, expected_length = ROPE_CASES[name]
    stored = build(file_rope)
    completions, length = serve(stored, tmp_path, flags)
    check_agreement(name, position_errors(build(expected_rope), PROMPTS, completions), capsys)
    assert statistics.median(position_errors(stored, PROMPTS, completions)) > LIMIT
    assert length == expected_length


# Rounding errs by about 1/600 of a value in BF16, 1/190 in Q8_0 and 1/12 in Q4_0.
@pytest.mark.parametrize(("cache_type", "limit"), [("bf16", 3 * LIMIT), ("q8_0", 0.06), ("q4_0", 0.6)])
def test_cache_types_stay_close_to_transformers(cache_type, limit, tmp_path, capsys):
    model = build(PLAIN)
    completions, _ = serve(model, tmp_path, f"-ctk {cache_type} -ctv {cache_type}")
    errors = position_errors(model, PROMPTS, completions)
    check_agreement(cache_type, errors, capsys, limit)
    assert statistics.median(errors) > limit / 30, "the cache seems to be in FP16"
