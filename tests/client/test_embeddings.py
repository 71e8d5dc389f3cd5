"""Embeddings and reranking, through the routes and the openai client."""

import json
import random
import re
import string
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import make_model as mm
import numpy as np
import openai
import pytest
from live_server import LiveServer
from tiny_encoder import CLS, MAX_TOKENS, SEP, WIDTH, hidden_rows, score, tokens_of, write_encoder
from tiny_model import PROMPT, complete

LIMIT = 3e-3  # of a vector's length; keys and values are rounded to FP16, and on a GPU all activations are
TEXTS = ["hello world", "a", "the quick brown fox jumps over the lazy dog", "z" * 70 + " end"]
QUERY = "which one"


def words(num_tokens, seed=0):
    rng = random.Random(seed)
    return " ".join(rng.choice(string.ascii_lowercase) for _ in range(num_tokens))


def unit(vector):
    return vector / np.linalg.norm(vector)


def assert_close(got, expected):
    assert np.shape(got) == np.shape(expected)
    assert np.max(np.linalg.norm(np.subtract(got, expected), axis=-1) / np.linalg.norm(expected, axis=-1)) < LIMIT


def native(server, content, **fields):
    return [entry["embedding"] for entry in server.post("/embedding", {"content": content} | fields)]


def refusal(server, path, body, status=400):
    got, reply = server.request(path, body)
    assert got == status, reply
    return json.loads(reply)["error"]


@pytest.fixture(scope="module")
def encoder_file(tmp_path_factory):
    return write_encoder(tmp_path_factory.mktemp("encoder") / "mean.gguf", pooling_type=1)


@pytest.fixture(scope="module")
def encoder(encoder_file):
    with LiveServer("-m", encoder_file, "-t", 1, "-a", "bert", "--metrics") as live:
        yield live


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    path = write_encoder(tmp_path_factory.mktemp("reranker") / "rank.gguf", without=())
    with LiveServer("-m", path, "-t", 1, "--reranking") as live:
        yield live


@pytest.mark.parametrize("encoding", [openai.omit, "float"])  # the client asks for base64 by itself
def test_the_openai_client_gets_unit_vectors(encoder, encoding):
    client = openai.OpenAI(base_url=f"{encoder.url}/v1", api_key="none", max_retries=0)
    reply = client.embeddings.create(model="any", input=TEXTS, encoding_format=encoding)
    assert_close([entry.embedding for entry in reply.data], [unit(hidden_rows(text).mean(0)) for text in TEXTS])
    assert [(entry.index, entry.object) for entry in reply.data] == [(i, "embedding") for i in range(len(TEXTS))]
    assert (reply.object, reply.model) == ("list", "bert")
    assert reply.usage.prompt_tokens == reply.usage.total_tokens == sum(len(tokens_of(text)) + 2 for text in TEXTS)

    short = client.embeddings.create(model="any", input=TEXTS[0], dimensions=7, encoding_format=encoding)
    assert_close(short.data[0].embedding, unit(hidden_rows(TEXTS[0]).mean(0)[:7]))


def test_every_form_of_input(encoder):
    ids, expected = [CLS, *tokens_of("ab c"), SEP], [unit(hidden_rows("ab c").mean(0))]
    for content in ["ab c", "ÁB\u200b \n C", ids, [ids], ["ab c"]]:
        assert_close(native(encoder, content), [expected])
    for path, field in [("/embeddings", "input"), ("/v1/embeddings", "content")]:
        assert_close(encoder.post(path, {field: "ab c"})[0]["embedding"], expected)
    assert_close(native(encoder, ""), [[unit(hidden_rows("").mean(0))]])


@pytest.mark.parametrize("norm", [-1, 0, 1, 2, 3, 1000])
def test_embd_normalize(encoder, norm):
    raw = hidden_rows(TEXTS[0]).mean(0)
    largest = np.abs(raw).max()
    length = 1 if norm < 0 else largest / 32760 if norm == 0 else largest * np.linalg.norm(raw / largest, norm)
    assert_close(native(encoder, TEXTS[0], embd_normalize=norm), [[raw / length]])


@pytest.mark.parametrize(("pooling", "rows"), [("cls", slice(1)), ("last", slice(-1, None)), ("none", slice(None))])
def test_the_flags_choose_the_pooling_and_the_norm(encoder_file, pooling, rows):
    with LiveServer("-m", encoder_file, "-t", 1, "--pooling", pooling, "--embd-normalize", -1) as server:
        for text, got in zip(TEXTS, native(server, TEXTS), strict=True):
            assert_close(got, hidden_rows(text)[rows])
        if pooling == "none":
            assert "--pooling" in refusal(server, "/v1/embeddings", {"input": "a"})["message"]
            assert "values" in refusal(server, "/embedding", {"input": [[CLS] * MAX_TOKENS] * 600})["message"]


def test_inputs_share_steps_and_are_counted(encoder):
    texts = [words(1 + i % 5, seed=i) for i in range(300)]
    before = encoder.metrics()
    assert_close(native(encoder, texts), [[unit(hidden_rows(text).mean(0))] for text in texts])
    grown = {name: value - before.get(name, 0) for name, value in encoder.metrics().items()}
    assert grown["llamacpp:prompt_tokens_total"] == sum(len(tokens_of(text)) + 2 for text in texts)
    assert grown["llamacpp:tokens_predicted_total"] == 0
    assert grown["llamacpp:n_decode_total"] < len(texts) / 2


def test_a_long_reply_comes_in_chunks_and_leaves_the_connection_usable(encoder):
    texts = [words(1 + i % 3, seed=i % 7) for i in range(3000)]
    expected = {text: unit(hidden_rows(text).mean(0)) for text in set(texts)}
    with closing(encoder.connect()) as connection:
        for batch, encoding in [(texts, "chunked"), (texts[:5], None)]:
            connection.request("POST", "/v1/embeddings", json.dumps({"input": batch}))
            response = connection.getresponse()
            entries = json.load(response)["data"]
            assert response.getheader("Transfer-Encoding") == encoding and not response.will_close
            assert [entry["index"] for entry in entries] == list(range(len(batch)))
            assert_close([entry["embedding"] for entry in entries], [expected[text] for text in batch])


def test_long_inputs_are_never_cut_or_cached_and_a_short_queue_takes_a_large_batch(encoder_file):
    texts = [words(length) for length in (MAX_TOKENS - 2, 5, 200, 200, 120, 1, MAX_TOKENS - 2)]  # with common prefixes
    expected = [[unit(hidden_rows(text).mean(0))] for text in texts]
    with LiveServer("-m", encoder_file, "-t", 1, "-c", 640, "-np", 3, "--max-queue", 2) as server:
        assert_close(native(server, texts * 2), expected * 2)


def test_a_long_input_is_refused_by_name(encoder, encoder_file):
    error = refusal(encoder, "/v1/embeddings", {"input": ["a", words(MAX_TOKENS - 1)]})
    assert (error["param"], error["type"]) == ("input[1]", "exceed_context_size_error")
    assert (error["n_prompt_tokens"], error["n_ctx"]) == (MAX_TOKENS + 1, MAX_TOKENS)
    assert "1000000 bytes" in refusal(encoder, "/v1/embeddings", {"input": "a" * 1_000_000})["message"]
    with LiveServer("-m", encoder_file, "-t", 1, "-ub", 32) as server:
        assert_close(native(server, words(30)), [[unit(hidden_rows(words(30)).mean(0))]])
        assert re.search("'content'.* 32 tokens.*-ub", refusal(server, "/embedding", {"content": words(31)})["message"])


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"input": None}, "input"),
        ({"input": []}, "input"),
        ({"input": ["a", []]}, "input[1]"),
        ({"input": ["a", {}]}, "input[1]"),
        ({"input": [1, 9999]}, "input[1]"),
        ({"input": ["a"] * 8193}, "input"),
        ({"dimensions": 0}, "dimensions"),
        ({"dimensions": WIDTH + 1}, "dimensions"),
        ({"encoding_format": "int8"}, "encoding_format"),
        ({"embd_normalize": "2"}, "embd_normalize"),
    ],
)
def test_bad_fields(encoder, fields, param):
    assert refusal(encoder, "/v1/embeddings", {"input": "a"} | fields)["param"] == param


def test_each_kind_of_server_says_what_it_does_not_do(encoder, reranker, server):
    chat = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1}
    for path in ("/completion", "/infill", "/v1/completions", "/v1/chat/completions", "/v1/messages"):
        assert "is an encoder" in refusal(encoder, path, chat | {"prompt": "a"})["message"]
    assert "is an encoder" in refusal(encoder, "/v1/responses", {"input": "a"})["message"]
    assert "--reranking" in refusal(encoder, "/rerank", {"query": "a", "documents": ["a"]}, 501)["message"]
    assert "/v1/rerank" in refusal(reranker, "/v1/embeddings", {"input": "a"})["message"]
    assert "--embeddings" in refusal(server, "/v1/embeddings", {"input": "a"}, 501)["message"]


def test_an_encoder_ignores_drafting(encoder, encoder_file):
    with LiveServer("-m", encoder_file, "-t", 1, "--spec-type", "ngram-simple") as live:
        assert_close(native(live, "a b"), native(encoder, "a b"))


def test_a_decoder_ignores_pooling_unless_it_serves_embeddings(model):
    with LiveServer("-m", model, "-c", 256, "-t", 1, "--pooling", "rank") as live:
        assert complete(live, n_predict=1)["tokens_predicted"] == 1
        assert "--pooling is ignored" in live.log()


def test_a_model_that_cannot_rank_does_not_start(encoder_file):
    with pytest.raises(RuntimeError, match="cls.output.weight is missing"):
        LiveServer("-m", encoder_file, "--reranking")


@pytest.mark.parametrize("path", ["/rerank", "/reranking", "/v1/rerank", "/v1/reranking"])
def test_rerank(reranker, path):
    documents = [*TEXTS, ""]
    scores = [score(QUERY, document) for document in documents]
    order = np.argsort(scores)[::-1].tolist()
    close = [pytest.approx(value, abs=LIMIT) for value in scores]

    reply = reranker.post(path, {"query": QUERY, "documents": documents})
    assert reply["results"] == [{"index": i, "relevance_score": close[i]} for i in order]
    assert reply["usage"]["prompt_tokens"] == sum(len(tokens_of(f"{QUERY} {text}")) + 3 for text in documents)
    body = {"query": QUERY, "documents": [{"text": text} for text in documents], "top_n": 2, "return_documents": True}
    assert [entry["document"]["text"] for entry in reranker.post(path, body)["results"]] == [
        documents[i] for i in order[:2]
    ]
    reply = reranker.post(path, {"query": QUERY, "texts": documents, "return_text": True})
    assert reply == [{"index": i, "score": close[i], "text": documents[i]} for i in order]


def test_what_a_client_writes_stays_text(reranker):
    def count(query, document):
        return reranker.post("/rerank", {"query": query, "documents": [document]})["usage"]["prompt_tokens"]

    assert count("[SEP]", "[CLS]") == 3 + 2 * len("[SEP]")
    assert count("{document}", "{query}") == 3 + len("{document}{query}")


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"query": None}, "query"),
        ({"query": words(MAX_TOKENS)}, "query"),
        ({"documents": []}, "documents"),
        ({"documents": ["a", 1]}, "documents[1]"),
        ({"documents": ["a", words(MAX_TOKENS - 3)]}, "documents[1]"),
        ({"query": " " * 30_000, "documents": [""] * 3000}, "documents"),
        ({"top_n": -1}, "top_n"),
    ],
)
def test_bad_rerank_fields(reranker, fields, param):
    assert refusal(reranker, "/rerank", {"query": "a", "documents": ["a"]} | fields)["param"] == param


# In steps of up to 16 rows, a row is the same whatever its companions are.
DECODER_FLAGS = ["-t", 1, "-c", 512, "-np", 3, "-ub", 16, "--embd-normalize", -1, "--embeddings"]
DECODER_INPUTS = [[300 + 7 * i % 600 for i in range(length)] for length in (70, 1, 20, 70)]


@pytest.fixture(scope="module")
def decoder_rows(model):
    with LiveServer("-m", model, *DECODER_FLAGS) as server:
        return [np.array(rows) for rows in native(server, DECODER_INPUTS)]


@pytest.mark.parametrize("pooling", ["mean", "cls", "last"])
def test_a_decoder_pools_across_steps_while_it_generates(model, decoder_rows, pooling):
    pool = {"mean": lambda rows: rows.mean(0), "cls": lambda rows: rows[0], "last": lambda rows: rows[-1]}[pooling]
    with LiveServer("-m", model, *DECODER_FLAGS, "--pooling", pooling) as server, ThreadPoolExecutor() as threads:
        alone = complete(server, prompt=PROMPT)["tokens"]
        beside = threads.submit(complete, server, prompt=PROMPT)
        assert_close(native(server, DECODER_INPUTS), [[pool(rows)] for rows in decoder_rows])
        assert beside.result()["tokens"] == alone


def test_a_decoder_ranks_with_its_template(tmp_path):
    shape, weights = mm.SHAPES["qwen35-tiny"], mm.Weights(0)
    head = weights.rng.normal(0, shape.width**-0.5, (2, shape.width)).astype(np.float32)
    tensors = [*mm.vocabulary_tensors(weights, shape, None, 0), *mm.block(weights, shape, 0)]
    tensors.append(mm.Tensor("cls.output.weight", head.shape[::-1], mm.F32, lambda: [head]))
    keys = mm.target_keys(shape) | {"block_count": 1, "pooling_type": 4}
    form = "<|im_start|>{query}\n{document}<|im_end|>"
    path = tmp_path / "reranker.gguf"
    metadata = mm.model_metadata(shape.arch, "reranker", shape.vocab, keys)
    mm.write_gguf(path, metadata | {"tokenizer.chat_template.rerank": form}, tensors)

    with LiveServer("-m", path, *DECODER_FLAGS, "--pooling", "last") as server:
        rows = native(server, [form.format(query=QUERY, document=text) for text in TEXTS])
    yes, no = np.exp(head @ np.squeeze(rows).T)
    with LiveServer("-m", path, *DECODER_FLAGS) as server:
        reply = server.post("/rerank", {"query": QUERY, "texts": TEXTS})
    assert {entry["index"]: entry["score"] for entry in reply} == pytest.approx(dict(enumerate(yes / (yes + no))), 1e-4)
