"""Published embedding models and rerankers, against sentence-transformers."""

import huggingface_hub
import numpy as np
import openai
import pytest
import sentence_transformers
from live_server import LiveServer

QUERIES = ["How many people live in Berlin?", "what do pandas eat", "Restart a systemd service", "café crème recipe"]
PASSAGES = [
    "Berlin had 3,520,031 registered inhabitants in an area of 891.82 square kilometres.",
    "Berlin is well known for its museums, and Munich for its beer.",
    "The giant panda (Ailuropoda melanoleuca) eats almost nothing but bamboo.",
    "pandas is a Python library for tables: df.groupby('x').mean()",
    "Run `sudo systemctl restart nginx.service`, then read the journal.",
    "Un café crème se prépare avec un espresso et du lait chaud. Très bon!",
    "東京は日本の首都です。 Москва — столица России. 😀",
    "a",
    "The river rose all night, and by morning the lower town was under water. " * 14,
]


def published(repo):
    try:
        return huggingface_hub.snapshot_download(repo, allow_patterns=["*.json", "vocab.txt", "model.safetensors"])
    except Exception as error:
        pytest.skip(f"{repo} is neither cached nor reachable: {error}")


def test_vectors_are_those_of_sentence_transformers(capsys):
    folder, texts = published("sentence-transformers/all-MiniLM-L6-v2"), QUERIES + PASSAGES
    expected = sentence_transformers.SentenceTransformer(folder, device="cpu").encode(texts)
    with LiveServer("-m", folder) as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
        got = np.array([entry.embedding for entry in client.embeddings.create(model="any", input=texts).data])
    cosines = (got * expected).sum(1) / np.linalg.norm(got, axis=1) / np.linalg.norm(expected, axis=1)
    with capsys.disabled():
        print(f"\nlowest cosine {cosines.min():.7f}")
    assert cosines.min() >= 0.999


def test_rankings_are_those_of_sentence_transformers(capsys):
    folder = published("cross-encoder/ms-marco-MiniLM-L6-v2")
    reference, errors = sentence_transformers.CrossEncoder(folder, device="cpu"), []
    with LiveServer("-m", folder, "--reranking") as server:
        for query in QUERIES:
            expected = reference.rank(query, PASSAGES)
            got = server.post("/v1/rerank", {"query": query, "documents": PASSAGES})["results"]
            assert [entry["index"] for entry in got] == [entry["corpus_id"] for entry in expected]
            errors += [abs(a["relevance_score"] - b["score"]) for a, b in zip(got, expected, strict=True)]
    with capsys.disabled():
        print(f"\nlargest error of a score {max(errors):.1e}")
    assert max(errors) < 0.05
