"""The drafts of Gemma 4's assistant agree with those of transformers' own, on random weights."""

import statistics

import pytest

pytest.importorskip("torch")
pytest.importorskip("transformers")

import torch
import transformers
from draft_driver import CHUNK_ROWS, LOGIT_LIMIT, run_driver
from random_models import FIRST_WORD, TRUNK, VOCAB_SIZE, make_model, save_folder
from synthetic import gemma4
from synthetic.container import float_tensor, header, write_gguf

WINDOW, HEAD_DIM, NUM_DRAFTS = 24, 64, 4
# An anchor within the window, at its edge, around the end of a chunk, and after several turns of the ring.
PROMPT_LENGTHS = (2, 9, WINDOW, WINDOW + 1, CHUNK_ROWS, CHUNK_ROWS + 1, CHUNK_ROWS + 2, 300)
SLIDING, FULL = "sliding_attention", "full_attention"
ATTENTION = {"head_dim": HEAD_DIM, "global_head_dim": 2 * HEAD_DIM, "sliding_window": WINDOW}
TARGET = TRUNK | ATTENTION | {"num_hidden_layers": 4, "layer_types": [SLIDING, FULL] * 2, "intermediate_size": 384}
# As in 31B, and as in E2B, whose last caches are not those of its last layers.
VARIANTS = {
    "dense": {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0},
    "shared": {"num_kv_shared_layers": 2, "hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": VOCAB_SIZE},
}
ASSISTANT = {
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_attention_heads": 2,
    "num_hidden_layers": 3,
    "num_kv_shared_layers": 3,
    "layer_types": [SLIDING, SLIDING, FULL],
    "hidden_size_per_layer_input": 0,
    "vocab_size_per_layer_input": 0,
}
GGUF_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "model.layers": "blk",
    "pre_projection": "nextn.pre_projection",
    "post_projection": "nextn.post_projection",
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.o_proj": "attn_output",
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
    "layer_scalar": "layer_output_scale.weight",
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
}


def make_pair(variant):
    config = TARGET | VARIANTS[variant]
    target = make_model(transformers.Gemma4ForCausalLM, transformers.Gemma4TextConfig(**config), torch.float32)
    assistant_config = transformers.Gemma4AssistantConfig(
        text_config=config | ASSISTANT, backbone_hidden_size=config["hidden_size"]
    )
    return target, make_model(transformers.Gemma4AssistantForCausalLM, assistant_config, torch.float32)


def write_assistant(path, assistant):
    c = assistant.config.text_config
    layers = c.num_hidden_layers
    kv_heads = tuple(c.per_layer_config[layer].num_key_value_heads for layer in (0, layers - 1))
    shape = gemma4.Shape(
        layers, c.hidden_size, c.intermediate_size, c.num_attention_heads, kv_heads, WINDOW, None, layers, HEAD_DIM
    )
    keys = gemma4.model_keys(shape) | {
        "embedding_length_out": assistant.config.backbone_hidden_size,
        "attention.layer_norm_rms_epsilon": c.rms_norm_eps,
    }
    tensors = [gemma4.rope_divisors(shape)]
    for name, values in assistant.state_dict().items():
        for theirs, ours in GGUF_NAMES.items():
            name = name.replace(theirs, ours)
        tensors += [] if name == "lm_head.weight" else [float_tensor(name, values.numpy())]
    write_gguf(path, header("gemma4-assistant", path.stem, 0, keys), tensors)
    return path


def expected_logits(target, assistant, prompt, drafts, mistake=None):
    """The query at the anchor sees the keys before it; a window counts the anchor, as it does in llama.cpp."""
    seen = prompt if mistake == "sees the anchor" else prompt[:-1]
    states = target.model(torch.tensor([seen]), use_cache=False, return_shared_kv_states=True)
    num_keys = WINDOW - (2 if mistake == "short window" else 1)
    caches = dict(states.shared_kv_states)
    caches[SLIDING] = tuple(part[:, :, -num_keys:] for part in caches[SLIDING])
    state, logits = states.last_hidden_state[:, [len(prompt) - 2]], []
    for index, token in enumerate([prompt[-1], *drafts[:-1]]):
        output = assistant(
            inputs_embeds=torch.cat([target.get_input_embeddings()(torch.tensor([[token]])), state], -1),
            position_ids=torch.tensor([[len(prompt) - 1 + (index if mistake == "advances" else 0)]]),
            shared_kv_states=caches,
        )
        state = state if mistake == "keeps the target's state" else output.last_hidden_state
        logits.append(output.logits[0, 0])
    return torch.stack(logits)


@pytest.mark.parametrize("variant", VARIANTS)
def test_draft_logits(variant, tmp_path, capsys):
    target, assistant = make_pair(variant)
    save_folder(target, tmp_path / "target", torch.float32)
    prompts = [torch.randint(FIRST_WORD, VOCAB_SIZE, (length,)).tolist() for length in PROMPT_LENGTHS]
    answers = run_driver(tmp_path / "target", write_assistant(tmp_path / "mtp.gguf", assistant), NUM_DRAFTS, prompts)

    def errors(mistake=None):
        differences = [
            torch.tensor(answer["logits"]) - expected_logits(target, assistant, prompt, answer["tokens"], mistake)
            for prompt, answer in zip(prompts, answers, strict=True)
        ]
        return torch.cat(differences).abs().mean(-1).tolist()

    found = errors()
    mistakes = ("sees the anchor", "short window", "advances", "keeps the target's state")
    mistaken = {mistake: statistics.median(errors(mistake)) for mistake in mistakes}
    with capsys.disabled():
        print(
            f"\n{variant}: {len(found)} drafts, logit error median {statistics.median(found):.5f}, "
            f"worst {max(found):.5f}; with the mildest mistake, median {min(mistaken.values()):.3f}",
            end=" ",
        )
    assert all(answer["tokens"] == torch.tensor(answer["logits"]).argmax(-1).tolist() for answer in answers)
    assert statistics.median(found) <= LOGIT_LIMIT and max(found) <= 4 * LOGIT_LIMIT
    assert min(mistaken.values()) > 2 * LOGIT_LIMIT, mistaken
