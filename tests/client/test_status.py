"""The routes that generate nothing."""

import pytest
from live_server import wait_until
from tiny_model import CONTEXT_TOKENS, END_OF_TURN, MAX_SEQUENCES, complete


@pytest.mark.parametrize("path", ["/health", "/v1/health"])
def test_health(server, path):
    assert server.get(path) == {"status": "ok"}


def test_props(server, model):
    props = server.get("/props")
    assert props["default_generation_settings"]["n_ctx"] == CONTEXT_TOKENS
    assert props["default_generation_settings"]["params"]["top_k"] == 40
    assert (props["total_slots"], props["model_path"], props["model_alias"]) == (MAX_SEQUENCES, str(model), "tiny")
    assert props["eos_token"] == "<|im_end|>" and "<|im_start|>" in props["chat_template"]


def test_models(server, model):
    models = server.get("/models")
    assert models == server.get("/v1/models")
    assert models["models"][0]["name"] == "tiny"
    assert 0.9 < models["data"][0]["meta"]["size"] / model.stat().st_size <= 1


@pytest.mark.parametrize("text", ["", " a b", "tabs\tand\r\nlines  \0", "日本語 🙂 é", "<|im_end|>"])
def test_tokens_round_trip(server, text):
    assert server.post("/detokenize", server.post("/tokenize", {"content": text})) == {"content": text}


def test_tokenize_options(server):
    assert server.post("/tokenize", {"content": "<|im_end|>"}) == {"tokens": [END_OF_TURN]}
    assert server.post("/tokenize", {"content": "<|im_end|>", "parse_special": False})["tokens"] == list(b"<|im_end|>")
    assert server.post("/tokenize", {"content": "é a", "with_pieces": True})["tokens"] == [
        {"id": 0xC3, "piece": [0xC3]},
        {"id": 0xA9, "piece": [0xA9]},
        {"id": 260, "piece": " a"},
    ]


def test_half_a_character_is_replaced(server):
    assert server.post("/detokenize", {"tokens": [0xC3, 260]}) == {"content": "\ufffd a"}


def test_metrics_count_tokens_and_memory(server):
    def idle_metrics():
        metrics = server.metrics()
        return metrics["llamacpp:requests_processing"] == 0 and metrics

    before = wait_until(idle_metrics, "an idle server")
    complete(server, cache_prompt=False)
    after = wait_until(idle_metrics, "an idle server")
    assert after["llamacpp:prompt_tokens_total"] - before["llamacpp:prompt_tokens_total"] == 5
    assert after["llamacpp:tokens_predicted_total"] - before["llamacpp:tokens_predicted_total"] == 12
    assert after["llamacpp:predicted_tokens_seconds"] > 0
    weights = [size for name, size in after.items() if name.startswith("outrider_memory") and '"weights"' in name]
    assert sum(weights) > 1e6
    changed = {name for name, value in server.metrics().items() if after.get(name) != value}
    assert all(name.startswith("outrider_memory_measured_bytes") for name in changed)  # the system's own figure
