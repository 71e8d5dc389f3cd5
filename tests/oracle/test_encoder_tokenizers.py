"""The tokenizers of BERT, RoBERTa and XLM-R give the same ids as Hugging Face's `tokenizers`."""

import base64
import json

import pytest
from test_tokenizers import FRAGMENTS, awkward_texts, write_vocabulary
from text_driver import ask, published_folder
from tokenizers import Tokenizer

MARKERS = ["[CLS]", "[SEP]", "[cls]", "##ing", "<s>", "</s>", "<unk>", "<mask>", "ａ\u0301", "㍿", "Σ", "\u0130"]
TEXTS = ["", *FRAGMENTS, *awkward_texts(600, seed=3, markers=MARKERS), "a" * 100, "a" * 101, "é" * 100, "世" * 500]
SQUEEZE = {"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": " "}
STRIP = {"type": "Strip", "strip_left": False, "strip_right": True}


def published(repo):
    return json.loads((published_folder(repo) / "tokenizer.json").read_text()) | {"truncation": None, "padding": None}


def check(definition, *source, texts=TEXTS):
    reference = Tokenizer.from_str(json.dumps(definition))
    replies = ask([{"text": text, "add_special": True} for text in texts], *source)
    for text, reply in zip(texts, replies, strict=True):
        assert reply["tokens"] == reference.encode(text).ids, ascii(text)


def check_folder(definition, folder, **options):
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    check(definition, folder, len(definition["model"]["vocab"]) + 5, **options)


def token_types(definition):
    special = {token["id"] for token in definition["added_tokens"]}
    return [3 if i in special else 1 for i in range(len(definition["model"]["vocab"]))]


@pytest.mark.parametrize(
    ("repo", "changes"),
    [
        ("sentence-transformers/all-MiniLM-L6-v2", {}),
        ("sentence-transformers/all-MiniLM-L6-v2", {"strip_accents": False, "handle_chinese_chars": False}),
        ("google-bert/bert-base-cased", {}),
    ],
)
def test_word_piece(repo, changes, tmp_path):
    definition = published(repo)
    definition["normalizer"] |= changes
    check_folder(definition, tmp_path)
    if changes:
        return
    vocabulary, types = definition["model"]["vocab"], token_types(definition)
    pieces = zip(sorted(vocabulary, key=vocabulary.get), types, strict=True)
    tokens = [piece if kind == 3 else piece[2:] if piece.startswith("##") else "▁" + piece for piece, kind in pieces]
    case = {} if definition["normalizer"]["lowercase"] else {"normalizer.lowercase": False}
    check(definition, write_vocabulary(tmp_path, {"model": "bert", "tokens": tokens, "token_type": types} | case))


def test_roberta(tmp_path):
    check_folder(published("FacebookAI/roberta-base"), tmp_path)


@pytest.fixture(scope="module")
def xlm_roberta():
    """With its commonest pieces and a sample of the rest, which loads sooner and leaves more characters unknown."""
    definition = published("FacebookAI/xlm-roberta-base")
    pieces = definition["model"]["vocab"]
    definition["model"]["vocab"] = pieces[:15_000] + pieces[15_000:-1:20]
    definition["added_tokens"].pop()
    return definition


def test_unigram(xlm_roberta, tmp_path):
    check_folder(xlm_roberta, tmp_path)
    tokens, scores = map(list, zip(*xlm_roberta["model"]["vocab"], strict=True))
    keys = {"model": "t5", "tokens": tokens, "scores": scores, "token_type": token_types(xlm_roberta)}
    keys |= {"bos_token_id": 0, "eos_token_id": 2, "unknown_token_id": 3, "add_bos_token": True}
    keys |= {"add_space_prefix": True, "remove_extra_whitespaces": True}
    keys["precompiled_charsmap"] = list(base64.b64decode(xlm_roberta["normalizer"]["precompiled_charsmap"]))
    check(xlm_roberta, write_vocabulary(tmp_path, keys))


@pytest.mark.parametrize(
    "steps", [[], [SQUEEZE], [STRIP, SQUEEZE | {"content": "▁"}]], ids=["none", "squeeze", "strip"]
)
def test_unigram_with_other_treatments_of_spaces(xlm_roberta, steps, tmp_path):
    normalizer = {"type": "Sequence", "normalizers": [xlm_roberta["normalizer"], *steps]}
    splitter = xlm_roberta["pre_tokenizer"]["pretokenizers"][-1]
    # Within a text, Strip's variant takes U+0085 for a space, as WhitespaceSplit does.
    texts = [text for text in TEXTS if STRIP not in steps or "\x85" not in text]
    check_folder(xlm_roberta | {"normalizer": normalizer, "pre_tokenizer": splitter}, tmp_path, texts=texts)
