"""LoRA adapters through the flags and routes. tests/oracle/test_peft.py checks their arithmetic."""

import json
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tiny_encoder
from live_server import BINARY, LiveServer
from make_adapter import ALL_TARGETS, random_adapter
from synthetic.container import float_tensor, write_gguf
from tiny_model import PROMPT, body, complete

# In steps of up to 16 rows, neither companions nor the cache change a reply.
FLAGS = ["-c", 2048, "-np", 4, "-ub", 16, "-t", 1]
LONG_PROMPT = [300 + 37 * i % 700 for i in range(70)]
QUERY = "blk.3.attn_q.weight"


def scales(*values):
    return [{"id": index, "scale": scale} for index, scale in enumerate(values)]


def answer(server, **fields):
    return complete(server, **{"n_predict": 4, "n_probs": 2} | fields)["completion_probabilities"]


@pytest.fixture(scope="module")
def adapters(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    keys, tensors = random_adapter(model, rank=4, targets=ALL_TARGETS)
    write_gguf(folder / "all.gguf", keys | {"adapter.lora.task_name": "poems"}, tensors)
    write_gguf(folder / "up.gguf", *random_adapter(model, rank=11, seed=1, targets=r"blk\.\d\.(ffn_up|attn_v)"))
    return folder / "all.gguf", folder / "up.gguf"


@pytest.fixture(scope="module")
def adapted(model, adapters):
    with LiveServer("-m", model, *FLAGS, "--lora", adapters[0], "--lora-scaled", f"{adapters[1]}:0.5") as live:
        yield live


def test_adapters_are_listed(adapted, adapters, server):
    assert adapted.get("/lora-adapters") == [
        {"id": 0, "path": str(adapters[0]), "scale": 1, "task_name": "poems", "prompt_prefix": ""},
        {"id": 1, "path": str(adapters[1]), "scale": 0.5, "task_name": "", "prompt_prefix": ""},
    ]
    assert server.get("/lora-adapters") == []


def test_a_request_has_the_servers_scales_unless_it_names_its_own(adapted):
    usual = answer(adapted)
    assert usual == answer(adapted, lora=[]) == answer(adapted, lora=scales(1, 0.5))
    second_alone = answer(adapted, lora=[{"id": 1, "scale": 2}])
    assert usual != second_alone == answer(adapted, lora=scales(0, 2))
    try:
        assert adapted.post("/lora-adapters", [{"id": 1, "scale": 2}]) == {"success": True}
        assert [adapter["scale"] for adapter in adapted.get("/lora-adapters")] == [0, 2]
        assert answer(adapted) == second_alone
        assert complete(adapted, n_predict=1)["generation_settings"]["lora"] == scales(0, 2)
    finally:
        adapted.post("/lora-adapters", scales(1, 0.5))


def test_a_decision_takes_the_scales_of_its_request(adapted):
    asked = {"state": "late", "questions": {"q": {"type": "noul", "instructions": "Angry?"}}}

    def decide(**fields):
        return adapted.post("/v1/systemone", asked | fields)["answers"]["q"]["noul"]

    assert decide(lora=scales(0, 0)) != decide() == decide(lora=scales(1, 0.5))
    assert adapted.request("/v1/systemone", asked | {"lora": [{"id": 2}]})[0] == 400


def test_scale_0_is_the_plain_model(adapted, server):
    assert answer(adapted, lora=scales(0, 0)) == answer(server) != answer(adapted)


def test_companions_with_other_adapters_change_nothing(adapted):
    mixes = [scales(0, 0), scales(1, 0), scales(0, -1), scales(0.3, 2)]

    def ask(mix):
        return answer(adapted, lora=mix, n_predict=12, cache_prompt=False)

    alone = [ask(mix) for mix in mixes]
    assert len({json.dumps(reply) for reply in alone}) == len(mixes)
    with ThreadPoolExecutor(len(mixes)) as pool:
        assert list(pool.map(ask, mixes)) == alone


def test_cached_prefixes_never_cross_adapters_or_scales(adapted):
    def ask(mix):
        reply = complete(adapted, prompt=LONG_PROMPT, lora=mix, n_predict=1, n_probs=2)
        return reply["timings"]["cache_n"], reply["completion_probabilities"]

    mixes = [scales(0, 0), scales(1, 0), scales(0, 1), scales(0, 0.99)]
    first = [ask(mix) for mix in mixes]
    assert [num_cached for num_cached, _ in first] == [0] * len(mixes)
    for mix, (_, expected) in zip(mixes, first, strict=True):
        num_cached, reply = ask(mix)
        assert num_cached >= 64 and reply == expected


@pytest.mark.parametrize(
    "path, fields, text_of",
    [
        ("/v1/completions", {"prompt": PROMPT}, lambda reply: reply["choices"][0]["text"]),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}]}, lambda reply: reply["choices"]),
        ("/v1/responses", {"input": "a", "max_output_tokens": 4}, lambda reply: reply["output"][0]["content"]),
        ("/v1/messages", {"messages": [{"role": "user", "content": "a"}]}, lambda reply: reply["content"]),
    ],
)
def test_every_dialect_takes_scales(adapted, path, fields, text_of):
    def ask(mix):
        common = {"max_tokens": 4, "temperature": 0, "logit_bias": body()["logit_bias"], "lora": mix}
        return text_of(adapted.post(path, common | fields))

    assert ask(scales(0, 0)) != ask(scales(5, 0))


@pytest.mark.parametrize(
    "entries, field",
    [
        ([{"id": 2, "scale": 1}], "[0].id"),
        ([{"id": 0}, {"scale": 1}], "[1].id"),
        ([{"id": 0, "scale": "1"}], "[0].scale"),
        ([{"id": 0, "scale": 1e30}], "[0].scale"),
        ([1], "[0]"),
    ],
)
def test_bad_scales_are_refused_and_change_nothing(adapted, entries, field):
    for path, sent, name in [("/completion", body(lora=entries), "lora"), ("/lora-adapters", entries, "")]:
        status, reply = adapted.request(path, sent)
        assert status == 400 and json.loads(reply)["error"]["param"] == name + field
    assert [adapter["scale"] for adapter in adapted.get("/lora-adapters")] == [1, 0.5]


def test_bodies_of_the_wrong_kind_are_refused(adapted, server):
    assert b"must be a JSON array" in adapted.request("/lora-adapters", {"id": 0})[1]
    assert b"must be an array" in adapted.request("/completion", body(lora={"id": 0}))[1]
    assert b"without --lora" in server.request("/completion", body(lora=scales(1)))[1]


def test_drafting_changes_nothing(model, adapters, adapted):
    flags = ["--lora", ",".join(map(str, adapters)), "--lora-init-without-apply"]
    with LiveServer("-m", model, *FLAGS, *flags, "--spec-type", "ngram-simple", "--spec-policy", "fixed") as drafting:
        assert [adapter["scale"] for adapter in drafting.get("/lora-adapters")] == [0, 0]
        fields = {"lora": scales(1, -1), "n_predict": 60, "n_probs": 2, "logit_bias": [[300, 30], [301, 30]]}
        fields |= {"temperature": 2, "top_k": 2, "seed": 1}  # so that only some drafts stand
        reply = complete(drafting, **fields)
    assert 0 < reply["timings"]["draft_n_accepted"] < reply["timings"]["draft_n"]
    assert reply["completion_probabilities"] == answer(adapted, **fields)


def test_a_saved_sequence_keeps_to_its_adapters_contents(model, adapters, tmp_path):
    def serve(*paths):
        return LiveServer("-m", model, *FLAGS, "--slot-save-path", tmp_path, "--lora", ",".join(map(str, paths)))

    def num_cached(server, mix):
        return complete(server, prompt=[*LONG_PROMPT, 300], lora=mix, n_predict=1)["timings"]["cache_n"]

    with serve(adapters[0]) as first:
        complete(first, prompt=LONG_PROMPT, n_predict=1, id_slot=0)
        first.post("/slots/0?action=save", {"filename": "saved"})
    with serve(adapters[1], shutil.copy(adapters[0], tmp_path / "renamed.gguf")) as second:
        second.post("/slots/0?action=restore", {"filename": "saved"})
        assert num_cached(second, scales(0, 1)) >= 64
        assert num_cached(second, scales(1, 0)) == 0


def test_an_encoders_adapter_gives_what_merging_it_would(tmp_path, monkeypatch):
    encoder = tiny_encoder.write_encoder(tmp_path / "encoder.gguf")
    keys, tensors = random_adapter(encoder, rank=3, targets=ALL_TARGETS)
    write_gguf(tmp_path / "a.gguf", keys, tensors)
    flags = ["--embeddings", "--pooling", "mean", "-t", 1, "--lora", tmp_path / "a.gguf"]
    with LiveServer("-m", encoder, *flags) as live:
        reply = live.post("/v1/embeddings", {"input": "a cab", "embd_normalize": -1})
    served = pytest.approx(reply["data"][0]["embedding"], abs=0.01)
    assert tiny_encoder.hidden_rows("a cab").mean(0).tolist() != served
    for a, b in zip(tensors[::2], tensors[1::2], strict=True):
        name, (down,), (up,) = a.name.removesuffix(".lora_a"), a.chunks(), b.chunks()
        term = keys["adapter.lora.alpha"] / 3 * (down @ up.T if name == "token_embd.weight" else up @ down)
        monkeypatch.setitem(tiny_encoder.WEIGHTS, name, tiny_encoder.WEIGHTS[name] + term)
    assert tiny_encoder.hidden_rows("a cab").mean(0).tolist() == served


def run_outrider(*arguments):
    return subprocess.run([BINARY, *map(str, arguments)], capture_output=True, text=True, timeout=300)


def test_adapters_are_in_the_plan(model, tmp_path):
    write_gguf(tmp_path / "a.gguf", *random_adapter(model, rank=128))

    def weights_bytes(*flags):
        plan = json.loads(run_outrider("inspect", "plan", "-m", model, "-ngl", 0, "--json", *flags).stdout)
        return plan["pools"][0]["purposes"]["weights"]

    more_bytes = weights_bytes("--lora", tmp_path / "a.gguf") - weights_bytes()
    assert more_bytes == pytest.approx((tmp_path / "a.gguf").stat().st_size, abs=2**21)


def pair(name, num_inputs=256, num_outputs=2048, value=1.0):
    return {f"{name}.lora_a": np.full((2, num_inputs), value), f"{name}.lora_b": np.ones((num_outputs, 2))}


@pytest.mark.parametrize(
    "keys, tensors, cause",
    [
        ({"general.type": "model"}, pair(QUERY), "not an adapter"),
        ({"adapter.type": "control_vector"}, pair(QUERY), "not a LoRA adapter"),
        ({"general.architecture": "llama"}, pair(QUERY), "another model's adapter"),
        ({"adapter.alora.invocation_tokens": [1]}, pair(QUERY), "activated LoRA"),
        ({"adapter.lora.alpha": float("inf")}, pair(QUERY), "alpha is not a finite"),
        ({}, {}, "no low-rank pair"),
        ({}, {f"{QUERY}.lora_b": np.ones((2048, 2))}, f"has no '{QUERY}.lora_a'"),
        ({}, pair(QUERY, num_inputs=128), "has shape [128, 2] where the model needs [256, 2]"),
        ({}, pair(QUERY, num_outputs=8), "has shape [2, 8] where the model needs [2, 2048]"),
        ({}, pair(QUERY, value=np.nan), "not finite"),
        ({}, pair("blk.9.attn_q.weight"), "'blk.9.attn_q.weight', which the model does not have"),
        ({}, pair("blk.0.ssm_conv1d.weight"), "'blk.0.ssm_conv1d.weight', which is not supported"),
        ({}, pair(QUERY) | {"output_norm.weight": np.zeros(256)}, "'output_norm.weight' is not half"),
    ],
)
def test_an_adapter_that_cannot_be_applied_is_refused_by_name(model, tmp_path, keys, tensors, cause):
    path = tmp_path / "a.gguf"
    write_gguf(path, random_adapter(model, targets="")[0] | keys, [float_tensor(*item) for item in tensors.items()])
    result = run_outrider("serve", "-m", model, "-ngl", 0, "-c", 256, "--port", 0, "--lora", path)
    assert result.returncode != 0 and f"adapter {path}: " in result.stderr and cause in result.stderr
