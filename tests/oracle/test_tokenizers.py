"""Our tokenizers give the same ids and text as Hugging Face's `tokenizers` and Google's `sentencepiece`.

Two published tokenizers are fetched. The other families' are trained here, with their published pre-tokenizers.
"""

import io
import json
import random
import struct
import unicodedata

import pytest
import sentencepiece
from make_model import encode_string, encode_value
from text_driver import ask, published_folder
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

FRAGMENTS = [
    *"the The THE quick Brown foxes jumped HelloWorld XMLHttpRequest snake_case don't I'LL we'Re it'ſ o’clock".split(),
    *"1 12 123 1234 1234567 3.14 1,000 ٣٤٥٦ ½ Ⅷ x² 0x1F ... !? --> // /> {} ``` $€ \\ \" ' 's <0x41> ▁ Ġ".split(),
    *"naïve nai\u0308ve e\u0301\u0323 \u0301 \u212b ǅ ʰ ﬁ Straße İı Привет Ελλάς 世界 こんにちは \uf900".split(),
    *"한국어 \u1112\u1161\u11ab 가\u11a7 नमस्ते \u0958 สวัสดี مَرْحَبًا שָׁלוֹם 😀 👩\u200d👩\u200d👧 🇫🇷 ❤\ufe0f 𝒜".split(),
    *[" "] * 30,
    *["  ", "    ", "\t", "\n", "\n\n", "\r\n", "\r", " \n ", "\x0b", "\x0c", "\x1c", "\x00", "\x04", "\x7f", "\x85"],
    *["\xa0", "\xad", "\u180e", "\u200b", "\u2003", "\u2028", "\u3000", "\ufeff", "\ufffd", "\ue000", "\U0010ffff"],
]
SPECIALS = ["<|im_start|>", "<|im_end|>", "<s>", "</s>", "<|endoftext|>"]
PLAIN_ADDED = ["<think>", "<think>>", "<é>"]

# Characters that have not changed since Unicode 3.2, so that the libraries' versions of Unicode do not matter.
OLD_CHARACTERS = [
    c
    for c in map(chr, range(0x3400))
    if unicodedata.ucd_3_2_0.category(c) == unicodedata.category(c) not in ("Cn", "Cs", "Co")
]


def awkward_texts(count, seed, markers=()):
    rng = random.Random(seed)

    def fragment():
        if rng.random() < 0.1:
            return rng.choice(OLD_CHARACTERS)
        return rng.choice(FRAGMENTS + list(markers)) * rng.choice([1, 1, 1, 1, 1, 2, 5])

    return ["".join(fragment() for _ in range(rng.randrange(25))) for _ in range(count)]


CORPUS = awkward_texts(1500, seed=1)
TEXTS = [*FRAGMENTS, *awkward_texts(1500, seed=2, markers=[*SPECIALS, *PLAIN_ADDED, "<|im_", "<"])]
TEXTS += [unit * 3000 for unit in ["a", "A", " ", "\n", " \n", "7", "!", "世", "\u0301\u0323"]]


def check(reference, *source, parse_special=True):
    reference.encode_special_tokens = not parse_special
    requests = [
        {"text": text, "add_special": index % 2 == 1, "parse_special": parse_special}
        for index, text in enumerate(TEXTS)
    ]
    for request, reply in zip(requests, ask(requests, *source), strict=True):
        tokens = reference.encode(request["text"], add_special_tokens=request["add_special"]).ids
        assert reply["tokens"] == tokens, ascii(request)
        if "<é>" not in request["text"]:  # Hugging Face decodes an added token as if its letters stood for bytes
            assert reply["text"] == reference.decode(tokens, skip_special_tokens=False), ascii(request)


def check_folder(reference, folder):
    reference.save(str(folder / "tokenizer.json"))
    check(reference, folder, reference.get_vocab_size() + 7)
    check(reference, folder, reference.get_vocab_size(), parse_special=False)


def check_gguf(reference, folder, pre):
    """With no more keys than a converter writes."""
    spellings = [reference.id_to_token(token) for token in range(reference.get_vocab_size())]
    added = reference.get_added_tokens_decoder()
    keys = {
        "model": "gpt2",
        "pre": pre,
        "tokens": spellings,
        "token_type": [1 if i not in added else 3 if added[i].special else 4 for i in range(len(spellings))],
        "merges": [" ".join(pair) for pair in json.loads(reference.to_str())["model"]["merges"]],
    }
    if "<s>" in spellings:
        keys["bos_token_id"] = spellings.index("<s>")
    check(reference, write_vocabulary(folder, keys))


def write_vocabulary(folder, keys):
    parts = [b"GGUF" + struct.pack("<IQQ", 3, 0, len(keys))]
    for key, value in keys.items():
        parts.append(encode_string(f"tokenizer.ggml.{key}"))
        if key == "scores":
            parts.append(struct.pack(f"<IIQ{len(value)}f", 9, 6, len(value), *value))  # an array of F32
        else:
            parts.append(encode_value(value))
    (folder / "vocabulary.gguf").write_bytes(b"".join(parts) + bytes(32))
    return folder / "vocabulary.gguf"


def starts_with_bos(tokenizer):
    return processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", tokenizer.token_to_id("<s>"))])


@pytest.mark.parametrize(
    ("repo", "pre"), [("HuggingFaceTB/SmolLM2-135M-Instruct", "smollm"), ("openai-community/gpt2", "gpt-2")]
)
def test_published_tokenizer(repo, pre, tmp_path):
    folder = published_folder(repo)
    reference = Tokenizer.from_file(str(folder / "tokenizer.json"))
    check(reference, folder, reference.get_vocab_size())
    check_gguf(reference, tmp_path, pre)


CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
SPACES = r"|\s*[\r\n]+|\s+(?!\S)|\s+"
UPPER_FIRST = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
LOWER_LAST = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
PATTERNS = {
    "qwen2": CONTRACTION + r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*" + SPACES,
    "qwen35": CONTRACTION + r"|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*" + SPACES,
    "llama-bpe": CONTRACTION + r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*" + SPACES,
    "gpt-4o": f"{LOWER_LAST}{CONTRACTION}?|{UPPER_FIRST}{CONTRACTION}?"
    + r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*"
    + SPACES,
    "tekken": f"{LOWER_LAST}|{UPPER_FIRST}" + r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*" + SPACES,
}


@pytest.fixture(scope="module")
def byte_level_model():
    """Trained on unsplit text, so that a word cut in the wrong place gives other tokens."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    tokenizer.train_from_iterator(CORPUS, trainers.BpeTrainer(vocab_size=6000, initial_alphabet=alphabet))
    model = json.loads(tokenizer.to_str())["model"]
    # Without some of its merges, it has words that only the whole-word shortcut reaches.
    return model["vocab"], [tuple(pair) for index, pair in enumerate(model["merges"]) if index % 20 != 19]


def add_markers(tokenizer):
    tokenizer.add_special_tokens(SPECIALS)
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in PLAIN_ADDED])


@pytest.mark.parametrize("pre", PATTERNS)
def test_byte_level_family(pre, byte_level_model, tmp_path):
    is_qwen = pre.startswith("qwen")
    reference = Tokenizer(models.BPE(*byte_level_model, ignore_merges=not is_qwen))
    reference.normalizer = normalizers.NFC() if is_qwen else None
    reference.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(PATTERNS[pre]), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    reference.decoder = decoders.ByteLevel()
    add_markers(reference)
    if pre in ("llama-bpe", "tekken"):
        reference.post_processor = processors.Sequence([processors.ByteLevel(), starts_with_bos(reference)])
    check_folder(reference, tmp_path)
    check_gguf(reference, tmp_path, pre)


def test_prefix_space_and_tokens_that_swallow_spaces(byte_level_model, tmp_path):
    reference = Tokenizer(models.BPE(*byte_level_model))
    reference.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    reference.decoder = decoders.ByteLevel()
    reference.add_special_tokens([AddedToken("<s>", lstrip=True), AddedToken("</s>", rstrip=True)])
    check_folder(reference, tmp_path)


@pytest.fixture(scope="module")
def sentencepiece_model():
    """With Llama 2's settings."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=model,
        model_type="bpe",
        vocab_size=1500,
        character_coverage=0.98,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        split_digits=True,
        minloglevel=2,
    )
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


def test_sentencepiece_model(sentencepiece_model, tmp_path):
    model = sentencepiece_model
    ids = range(model.vocab_size())
    (tmp_path / "tokenizer.model").write_bytes(model.serialized_model_proto())
    keys = {
        "model": "llama",
        "tokens": [model.id_to_piece(i) for i in ids],
        "scores": [model.get_score(i) for i in ids],
        "token_type": [
            2 if model.is_unknown(i) else 3 if model.is_control(i) else 6 if model.is_byte(i) else 1 for i in ids
        ],
    }
    requests = [{"text": text, "parse_special": False} for text in TEXTS]
    for source in [(tmp_path, len(ids) + 3), (write_vocabulary(tmp_path, keys),)]:
        for text, reply in zip(TEXTS, ask(requests, *source), strict=True):
            assert reply == {"tokens": model.encode(text), "text": model.decode(model.encode(text))}, ascii(text)


@pytest.mark.parametrize("scheme", ["legacy", "first", "always", "never", "split"])
def test_sentencepiece_as_tokenizer_json(scheme, sentencepiece_model, tmp_path):
    vocab = {sentencepiece_model.id_to_piece(i): i for i in range(sentencepiece_model.vocab_size())}
    cuts = ((piece[:i], piece[i:]) for piece in vocab for i in range(1, len(piece)))
    merges = [(left, right) for left, right in cuts if left in vocab and right in vocab]
    reference = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    if scheme == "legacy":
        reference.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    elif scheme == "split":
        reference.pre_tokenizer = pre_tokenizers.Metaspace(split=True)
    else:
        reference.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    reference.decoder = decoders.Sequence(steps + ([] if scheme == "never" else [decoders.Strip(" ", left=1)]))
    add_markers(reference)
    reference.post_processor = starts_with_bos(reference)
    check_folder(reference, tmp_path)


def test_gemma(sentencepiece_model, tmp_path):
    # As in Gemma's vocabulary, newlines join nothing but each other, and merges reach every run that is a token.
    pieces = [sentencepiece_model.id_to_piece(i) for i in range(sentencepiece_model.vocab_size())]
    vocab = {piece: i for i, piece in enumerate([*(piece for piece in pieces if "\n" not in piece), "\n", "\n\n"])}
    cuts = ((piece[:i], piece[i:]) for piece in vocab if "\n" not in piece for i in range(1, len(piece)))
    merges = [(left, right) for left, right in cuts if left in vocab and right in vocab][::-1] + [("\n", "\n")]
    reference = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    reference.normalizer = normalizers.Replace(" ", "▁")
    reference.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    reference.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    reference.add_special_tokens(["<unk>", "<s>", "</s>"])
    reference.post_processor = starts_with_bos(reference)
    check_folder(reference, tmp_path)

    # Published files have scores that mean nothing, and some deny the BOS.
    types = [3 if i < 3 else 6 if piece.startswith("<0x") and len(piece) == 6 else 1 for piece, i in vocab.items()]
    keys = {"model": "gemma4", "tokens": list(vocab), "token_type": types, "scores": [-1000.0] * len(vocab)}
    keys |= {"merges": [" ".join(pair) for pair in merges], "bos_token_id": vocab["<s>"], "add_bos_token": False}
    check(reference, write_vocabulary(tmp_path, keys))
