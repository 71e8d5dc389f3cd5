"""The routes that generate nothing."""

import re

import pytest
from live_server import LiveServer, wait_until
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
    assert props["n_layers"] > 0 and (props["n_gpu_layers"] > 0) == props["device"].startswith("cuda")


def test_flags_give_the_defaults_of_fields(model):
    flags = ["--temp", 2, "--top-k", 7, "--seed", 5, "-n", 6, "--presence-penalty", 0.5, "--no-cache-prompt"]
    with LiveServer("-m", model, "-c", 256, "-t", 1, *flags) as live:
        expected = {"temperature": 2, "top_k": 7, "seed": 5, "n_predict": 6, "presence_penalty": 0.5}
        expected["cache_prompt"] = False
        assert expected.items() <= live.get("/props")["default_generation_settings"]["params"].items()
        reply = complete(live, temperature=None, n_predict=None)
        assert expected.items() <= reply["generation_settings"].items() and reply["tokens_predicted"] == 6
        own = {"temperature": 1, "top_k": 0, "seed": 4294967295, "n_predict": 9, "presence_penalty": 0}
        assert own.items() <= complete(live, **own)["generation_settings"].items()


def test_a_request_leaves_one_line_in_the_log_without_its_text(model):
    with LiveServer("-m", model, "-c", 256, "-t", 1) as live:
        live.post("/v1/completions", {"prompt": "SECRET", "max_tokens": 2, "n": 3, "ignore_eos": True})
        wait_until(lambda: "finished" in live.log(), "the request's line")
        (line,) = (line for line in live.log().splitlines() if "finished" in line)
        assert re.search(r"request [\w-]+ /v1/completions finished: 6 prompt tokens .* 6 generated", line)
        assert "SECRET" not in live.log()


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
