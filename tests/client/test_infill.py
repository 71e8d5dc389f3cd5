"""/infill, on a tiny model that is given the tokens for it."""

import json
import sys

import make_model
import pytest
from live_server import LiveServer
from tiny_model import ONLY_WORDS, VOCAB_SIZE

CONTEXT_TOKENS = 256
MARKERS = ["<|fim_prefix|>", "<|fim_suffix|>", "<M>", "<|repo_name|>", "<|file_sep|>"]
HEADING = "<|repo_name|>myproject\n"
THIS_FILE = "<|file_sep|>filename\n<|fim_prefix|>"


@pytest.fixture(scope="module")
def coder(tmp_path_factory):
    """The markers replace the last words. The middle one is known only by its id, and the others by their spelling."""
    metadata = make_model.tokenizer_metadata(VOCAB_SIZE)
    metadata["tokenizer.ggml.tokens"][-len(MARKERS) :] = MARKERS
    metadata["tokenizer.ggml.token_type"][-len(MARKERS) :] = [3] * len(MARKERS)
    del metadata["tokenizer.ggml.merges"][-len(MARKERS) :]
    metadata["tokenizer.ggml.fim_mid_token_id"] = metadata["tokenizer.ggml.tokens"].index("<M>")
    folder = tmp_path_factory.mktemp("coder")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(make_model.qwen35, "tokenizer_metadata", lambda _: metadata)
        patch.setattr(sys, "argv", ["make_model.py", "qwen35-tiny", str(folder)])
        make_model.main()
    with LiveServer("-m", folder / "qwen35-tiny.gguf", "-c", CONTEXT_TOKENS, "-t", 1) as live:
        yield live


def infill(server, **fields):
    defaults = {
        "input_prefix": "def",
        "input_suffix": "end",
        "n_predict": 4,
        "logit_bias": ONLY_WORDS,
        "ignore_eos": True,
    }
    return server.post("/infill", defaults | fields)


def test_the_prompt_has_other_files_and_then_this_one(coder):
    reply = infill(coder, prompt="(x", input_extra=[{"filename": "a.py", "text": "one"}, {"text": "two"}])
    others = "<|file_sep|>a.py\none<|file_sep|>tmp\ntwo"
    assert reply["prompt"] == f"{HEADING}{others}{THIS_FILE}def(x<|fim_suffix|>end<M>"
    assert reply["tokens_predicted"] == 4


def test_a_marker_in_a_file_stays_text(coder):
    plain = infill(coder, input_prefix="", input_extra=[{"text": ""}])["tokens_evaluated"]
    assert infill(coder, input_prefix="<M>", input_extra=[{"text": "<M>"}])["tokens_evaluated"] == plain + 6


def test_long_files_are_cut_around_the_cursor(coder):
    long = "x" * 5000
    reply = infill(coder, input_prefix=long + "1", input_suffix="2" + long, input_extra=[{"text": long}], n_predict=20)
    assert "x1<|fim_suffix|>2x" in reply["prompt"] and f"x{THIS_FILE}" in reply["prompt"]
    assert reply["tokens_predicted"] == 20 and reply["tokens_evaluated"] > CONTEXT_TOKENS - 30


def test_a_request_as_an_editor_sends_it(coder):
    fields = {"n_indent": 2, "t_max_prompt_ms": 500, "t_max_predict_ms": 600_000, "cache_prompt": True, "n_predict": 64}
    fields |= {
        "samplers": ["top_k", "top_p", "infill"],
        "response_fields": ["content", "stop_type", "tokens_predicted"],
    }
    reply = infill(coder, **fields, logit_bias=[], ignore_eos=False, grammar=r'root ::= "1\n  2\n3" "4"{50}')
    assert reply == {"content": "1\n  2\n", "stop_type": "limit", "tokens_predicted": 7}


def test_refusals(coder, server):
    status, reply = server.request("/infill", {"input_prefix": "a", "input_suffix": "b"})
    assert (status, json.loads(reply)["error"]["type"]) == (501, "not_supported_error")
    status, reply = coder.request("/infill", {"input_prefix": "a"})
    assert (status, json.loads(reply)["error"]["param"]) == (400, "input_suffix")
