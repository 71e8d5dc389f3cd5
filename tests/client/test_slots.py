"""Slots as llama-server's clients use them, and saved files across restarts."""

import json
import os
import random
import shutil
import subprocess
from contextlib import closing

import make_model as mm
import pytest
import slot_fixture
from live_server import BINARY, NGL, LiveServer, make_model, wait_until
from make_adapter import random_adapter
from service_helpers import ask
from stand_in_gpu import FOLDER, stand_in_gpu
from test_drafting import write_models
from test_prefix_cache import TOLERANCE, check_as_if_uncached, logprobs, words
from tiny_model import CONTEXT_TOKENS, END_OF_TURN, MAX_SEQUENCES, START_OF_TURN, body, complete

OPENING = [END_OF_TURN, START_OF_TURN, 300, 301]
CHAT = words(random.Random(1), 90) + OPENING
FIXED = ["--spec-policy", "fixed"]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return write_models(mm.SHAPES["qwen35-tiny"], tmp_path_factory.mktemp("slot-models"))


@pytest.fixture(scope="module")
def small_model(tmp_path_factory):
    return slot_fixture.write_model(tmp_path_factory.mktemp("slot-fixture") / "model.gguf")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("slots")


@pytest.fixture(scope="module")
def small(small_model, folder):
    with serve(small_model, folder, "-ngl", 0) as live:
        yield live


def serve(model, folder, *flags, **options):
    return LiveServer("-m", model, "-c", 1024, "-np", 2, "-t", 1, "--slot-save-path", folder, *flags, **options)


def act(server, action, filename="a", slot=0):
    return server.post(f"/slots/{slot}?action={action}", {"filename": filename})


def refusal(server, action, filename, slot=0, status=400):
    code, reply = server.request(f"/slots/{slot}?action={action}", {"filename": filename})
    assert code == status, reply
    return json.loads(reply)["error"]["message"]


def save_chat(server, chat=CHAT):
    """Returns the prompt of a next turn that has the reply unchanged, and the tokens that were saved."""
    reply = complete(server, prompt=chat, id_slot=1)
    num_saved = act(server, "save", slot=1)["n_saved"]
    assert num_saved == reply["tokens_cached"]
    return chat + reply["tokens"] + [400, 401] + OPENING, num_saved


def check_restored(server, next_turn, num_saved, chat=CHAT, is_recomputed=False):
    restored = act(server, "restore")
    assert (restored["n_restored"], restored["n_recomputed"]) == (num_saved, num_saved if is_recomputed else 0)
    assert check_as_if_uncached(server, next_turn)["timings"]["cache_n"] >= num_saved - 3  # the last round's drafts
    rewritten = chat[:-2] + [500, 501] + OPENING
    assert check_as_if_uncached(server, rewritten)["timings"]["cache_n"] >= len(chat) - len(OPENING)


def test_the_list_shows_what_each_slot_ran(server):
    reply = complete(server, id_slot=MAX_SEQUENCES + 1, cache_prompt=False, top_k=7, stop=["secret"])
    slots = server.get("/slots?fail_on_no_slot=1")
    assert [(slot["id"], slot["n_ctx"]) for slot in slots] == [(i, CONTEXT_TOKENS) for i in range(MAX_SEQUENCES)]
    slot = slots[reply["id_slot"]]
    assert (slot["id"], slot["is_processing"], slot["speculative"], slot["params"]["top_k"]) == (1, False, False, 7)
    assert (slot["n_prompt_tokens"], slot["n_prompt_tokens_processed"], slot["n_prompt_tokens_cache"]) == (16, 5, 0)
    assert slot["next_token"] == [{"has_next_token": False, "has_new_line": False, "n_remain": 0, "n_decoded": 12}]
    assert "secret" not in json.dumps(slots)
    assert server.get("/props")["endpoint_slots"] is True
    assert "--slot-save-path" in refusal(server, "erase", "a", status=501)
    assert complete(server, id_slot="0", n_keep="all")["id_slot"] in range(MAX_SEQUENCES)


def test_a_busy_server_says_so_when_asked_and_the_list_can_be_off(small_model, tmp_path):
    with serve(small_model, tmp_path, "-ngl", 0, "-np", 1, "--context-shift") as server:
        connection = server.connect()
        connection.request("POST", "/completion", json.dumps(body(n_predict=-1, ignore_eos=True)))
        wait_until(lambda: server.get("/slots")[0]["is_processing"], "the request to start")
        assert server.request("/slots?fail_on_no_slot=1")[0] == 503
        connection.close()
        assert act(server, "save")["n_saved"] > 0
        assert server.request("/slots?fail_on_no_slot=1")[0] == 200
    with serve(small_model, tmp_path, "-ngl", 0, "--no-slots", "--api-prefix", "/llm") as server:
        assert server.request("/llm/slots")[0] == 501
        assert server.post("/llm/slots/0?action=erase", b"") == {"id_slot": 0, "n_erased": 0}


@pytest.mark.parametrize("drafter", ["mtp", "dspark"])
def test_a_restored_chat_goes_on_after_a_restart_with_other_sizes(models, tmp_path, drafter):
    drafting = ["-md", models / f"{drafter}.gguf", *FIXED]
    with serve(models / "plain.gguf", tmp_path, *drafting, "--draft-max", 3) as server:
        saved = save_chat(server)
    with serve(models / "plain.gguf", tmp_path, *drafting, "--draft-max", 2, "-c", 700, "-np", 3) as server:
        check_restored(server, *saved)
    if drafter == "mtp":
        with serve(models / "plain.gguf", tmp_path) as server:
            check_restored(server, *saved)
        with serve(models / "plain.gguf", tmp_path, "-md", models / "dspark.gguf", *FIXED) as server:
            check_restored(server, *saved, is_recomputed=True)


@pytest.mark.skipif(not FOLDER.exists(), reason="the target stand_in_gpu is not built")
def test_both_sites_of_a_split_model_are_saved(model, tmp_path):
    with serve(model, tmp_path, "-ngl", 4, env=stand_in_gpu()) as server:
        saved = save_chat(server)
    with serve(model, tmp_path, "-ngl", 4, env=stand_in_gpu()) as server:
        check_restored(server, *saved)
    with serve(model, tmp_path, "-ngl", 2, env=stand_in_gpu()) as server:
        check_restored(server, *saved, is_recomputed=True)


@pytest.mark.parametrize("shape", ["gemma4-tiny", "gpt-oss-tiny"])
def test_the_rings_of_windowed_layers_are_saved(shape, tmp_path):
    model, chat = make_model(shape, tmp_path), words(random.Random(2), 300)
    with serve(model, tmp_path) as server:
        next_turn, num_saved = save_chat(server, chat)
    with serve(model, tmp_path, "-np", 3) as server:
        assert act(server, "restore")["n_recomputed"] == 0
        assert check_as_if_uncached(server, next_turn)["timings"]["cache_n"] == num_saved
        assert check_as_if_uncached(server, chat[:-2] + [500, 501])["timings"]["cache_n"] >= len(chat) - 8


def test_a_file_of_version_1_opens(small, folder):
    """If only the comparison fails, a layout has changed and kStateLayoutVersion has not."""
    shutil.copy(slot_fixture.FILE, folder / "v1")
    act(small, "erase", slot=0), act(small, "erase", slot=1)
    tokens = slot_fixture.PROMPT + slot_fixture.REPLY
    restored = act(small, "restore", "v1")
    assert (restored["n_restored"], restored["n_read"]) == (len(tokens) - 1, slot_fixture.FILE.stat().st_size)
    cached, fresh = (complete(small, prompt=[*tokens, 400], n_probs=3, cache_prompt=flag) for flag in (True, False))
    assert cached["timings"]["cache_n"] == len(tokens) - 1
    # The file's state was computed by another processor's kernels.
    assert cached["tokens"] == fresh["tokens"] and logprobs(cached) == pytest.approx(logprobs(fresh), abs=2e-3)


def test_an_erased_slot_is_computed_again_until_it_is_restored(small, folder):
    prompt = words(random.Random(3), 80)
    complete(small, prompt=prompt, id_slot=0)
    saved = act(small, "save", "chat ü.bin")
    assert saved["n_written"] == (folder / "chat ü.bin").stat().st_size and saved["timings"]["save_ms"] > 0
    assert small.post("/slots/0?action=erase", b"") == {"id_slot": 0, "n_erased": 91}
    assert complete(small, prompt=prompt, id_slot=0)["timings"]["cache_n"] == 0
    act(small, "erase")
    assert act(small, "restore", "chat ü.bin", slot=1)["n_restored"] == 91
    assert complete(small, prompt=prompt, id_slot=1)["timings"]["cache_n"] >= 78


def test_names_that_leave_the_folder_are_refused(small, folder, tmp_path):
    act(small, "save", "inside")
    outside = shutil.copy(folder / "inside", tmp_path / "outside")
    before = outside.stat()
    (folder / "link").symlink_to(outside)
    (folder / "dangling").symlink_to(tmp_path / "new")
    (folder / "below").symlink_to(tmp_path)
    os.mkfifo(folder / "pipe")
    for action in ("save", "restore"):
        for name in ("", ".", "..", "../x", str(outside), "below/outside", "a\\b", "a\0b", "a\nb", "x" * 256):
            assert refusal(small, action, name).startswith("Invalid filename")
        assert all("link" in refusal(small, action, name) for name in ("link", "dangling", "below"))
        assert "regular file" in refusal(small, action, "pipe")
        assert "'filename'" in refusal(small, action, None)
    assert os.listdir(tmp_path) == ["outside"] and outside.stat().st_mtime_ns == before.st_mtime_ns
    assert "Invalid action" in refusal(small, "load", "a")
    assert all("Invalid slot ID" in refusal(small, "erase", "a", slot) for slot in ("x", "", -1, "1x", 10**20))


def test_damaged_files_are_refused_by_their_cause(small, folder):
    sound = slot_fixture.FILE.read_bytes()
    num_tokens = complete(small, id_slot=0)["tokens_cached"]
    for content, cause in [
        (b"", "ends early"),
        (sound[:-1], "ends early"),
        (sound[:-99] + bytes([sound[-99] ^ 1]) + sound[-98:], "checksum"),
        (sound[:8] + b"\2" + sound[9:], "version 2"),
        (b"qsgg" + sound[4:], "llama-server"),
        (b"some other file's bytes", "not a saved slot"),
    ]:
        (folder / "bad").write_bytes(content)
        assert cause in refusal(small, "restore", "bad")
    assert "no such file" in refusal(small, "restore", "absent")
    assert small.get("/slots")[0]["n_prompt_tokens"] == num_tokens


def test_a_file_knows_its_weights_and_what_else_its_state_depends_on(small_model, tmp_path):
    shutil.copy(slot_fixture.FILE, tmp_path / "v1")
    weights = bytearray(small_model.read_bytes())
    weights[-100] ^= 1
    (tmp_path / "tuned.gguf").write_bytes(weights)
    with serve(tmp_path / "tuned.gguf", tmp_path, "-ngl", 0) as server:
        assert "another model" in refusal(server, "restore", "v1")
    with serve(small_model, tmp_path, "-ngl", 0, "-c", 64) as server:
        assert "raise -c" in refusal(server, "restore", "v1")
    with serve(small_model, tmp_path, "-ngl", 0) as server:
        saved = save_chat(server)
    for flags in (["--rope-freq-base", 5000], ["-ctk", "bf16"]):
        with serve(small_model, tmp_path, "-ngl", 0, *flags) as server:
            check_restored(server, *saved, is_recomputed=True)


def test_a_restore_that_finds_the_queue_full_says_when_to_try_again(small_model, tmp_path):
    with serve(small_model, tmp_path) as live:
        live.post("/completion", {"prompt": "a" * 20, "n_predict": 1, "id_slot": 1})
        act(live, "save", slot=1)
    flags = ["--rope-freq-base", 77, "--max-queue", 0, "--context-shift"]  # so that the state must be computed
    with serve(small_model, tmp_path, *flags) as live, closing(live.connect()) as busy:
        endless = {"prompt": "b", "n": 2, "id_slot": 0, "ignore_eos": True, "stream": True}
        busy.request("POST", "/completion", json.dumps(endless))
        stream = busy.getresponse()
        assert stream.status == 200
        response = ask(live.connect(), "POST", "/slots/1?action=restore", {"filename": "a"})
        assert response.status == 503 and "is full" in response.text
        assert int(response.getheader("Retry-After")) >= 1


def test_a_file_finds_its_adapter_by_content_and_serves_only_its_scales(small_model, tmp_path):
    first, second = tmp_path / "first.gguf", tmp_path / "second.gguf"
    for seed, path in enumerate((first, second)):
        mm.write_gguf(path, *random_adapter(small_model, rank=4, seed=seed, targets=r"blk\.\d\.(ffn_up|attn_v)"))
    with serve(small_model, tmp_path, "-ngl", 0, "--lora-scaled", f"{first}:0.5") as server:
        saved = save_chat(server)
    with serve(small_model, tmp_path, "-ngl", 0, "--lora-scaled", f"{second}:0,{first}:0.5") as server:
        check_restored(server, *saved)
        assert complete(server, prompt=CHAT, lora=[{"id": 0, "scale": 0.5}])["timings"]["cache_n"] == 0
    with serve(small_model, tmp_path, "-ngl", 0, "--lora-scaled", f"{second}:0.5") as server:
        assert "adapter" in refusal(server, "restore", "a")


def test_a_save_that_fails_leaves_the_old_file_and_nothing_else(small_model, tmp_path):
    (tmp_path / "a").write_text("old")
    (tmp_path / ".outrider-partial-1").write_text("of a server that was killed")
    with serve(small_model, tmp_path, "-ngl", 0, launcher=["prlimit", "--fsize=20000"]) as server:
        complete(server, prompt=CHAT, id_slot=0)
        assert "File too large" in refusal(server, "save", "a", status=500)
        assert os.listdir(tmp_path) == ["a"] and (tmp_path / "a").read_text() == "old"


def test_a_missing_folder_stops_start_up(model, tmp_path):
    command = [BINARY, "serve", "--port", "0", "-ngl", NGL, "-m", model, "--slot-save-path", tmp_path / "absent"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1 and "is no folder" in result.stderr


def test_a_shifted_reply_is_the_reply_to_what_was_kept(models):
    prompt = words(random.Random(4), 120)
    with LiveServer(
        "-m", models / "embedded.gguf", *FIXED, "-c", 128, "-t", 1, "--context-shift", "--keep", 10
    ) as live:
        for fields, kept, discarded in [({}, 10, 58), ({"n_keep": 30, "n_discard": 20}, 30, 20)]:
            reply = complete(live, prompt=prompt, n_predict=25, n_probs=3, **fields)
            assert (reply["truncated"], reply["tokens_predicted"], reply["tokens_evaluated"]) == (True, 25, 120)
            assert reply["tokens_cached"] == live.get("/slots")[reply["id_slot"]]["n_prompt_tokens"] == 144 - discarded
            full = prompt + reply["tokens"][:8]
            rest = full[:kept] + full[kept + discarded :]
            alone = complete(live, prompt=rest, n_predict=17, n_probs=3, cache_prompt=False)
            assert reply["tokens"][8:] == alone["tokens"] and not alone["truncated"]
            assert logprobs(reply)[8 * 3 :] == pytest.approx(logprobs(alone), abs=TOLERANCE)
        assert complete(live, prompt=prompt, n_predict=-2)["tokens_predicted"] == 8
        assert live.request("/completion", body(prompt=prompt * 2))[0] == 400
        assert live.request("/completion", body(n_discard=-1))[0] == 400
