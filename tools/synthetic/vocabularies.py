"""Each family's kind of tokenizer, over made-up tokens: the 256 bytes, special ones, then ' a', ' b', ... ' aa'."""

import itertools
import string
from pathlib import Path

from .container import Metadata

NORMAL, CONTROL, USER_DEFINED, BYTE = 1, 3, 4, 6  # token types

SPECIALS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|mask|>"]
FIRST_WORD = 256 + len(SPECIALS)
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

HARMONY_SPECIALS = [
    f"<|{name}|>" for name in "startoftext endoftext return constrain channel start end message call".split()
]
HARMONY_FIRST_WORD = 256 + len(HARMONY_SPECIALS)

GEMMA_CONTROLS = ["<pad>", "<eos>", "<bos>", "<|turn>", "<turn|>", "<|think|>", "<|tool>", "<tool|>"]
GEMMA_TAGS = '<|channel> <channel|> <|tool_call> <tool_call|> <|tool_response> <tool_response|> <|"|>'.split()
GEMMA_CHARACTERS = ["\u2581", "\n", *string.ascii_letters]  # the rest fall back to bytes
GEMMA_FIRST_WORD = 256 + len(GEMMA_CONTROLS + GEMMA_TAGS + GEMMA_CHARACTERS)


def word_keys(space: str, others: list[str], other_types: list[int], vocab: int) -> Metadata:
    """The tokens, their types and the merges, with words after `others`."""
    spellings = (p for n in itertools.count(1) for p in itertools.product(string.ascii_lowercase, repeat=n))
    words = [space + "".join(p) for p in itertools.islice(spellings, vocab - len(others))]
    return {
        "tokenizer.ggml.tokens": others + words,
        "tokenizer.ggml.token_type": other_types + [NORMAL] * len(words),
        "tokenizer.ggml.merges": [f"{w[:-1]} {w[-1]}" for w in words],
    }


def byte_level_keys(splitter: str, specials: list[str], vocab: int) -> Metadata:
    printable = {*range(33, 127), *range(161, 173), *range(174, 256)}
    stand_ins = itertools.count(256)
    byte_tokens = [chr(b if b in printable else next(stand_ins)) for b in range(256)]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": splitter,
        **word_keys(byte_tokens[32], byte_tokens + specials, [NORMAL] * 256 + [CONTROL] * len(specials), vocab),
    }


def template(name: str) -> str:
    return Path(__file__).with_name(f"{name}.jinja").read_text()


def tokenizer_metadata(vocab: int) -> Metadata:
    """Qwen3.5's kind."""
    return byte_level_keys("qwen35", SPECIALS, vocab) | {
        "tokenizer.ggml.eos_token_id": 256 + SPECIALS.index("<|im_end|>"),
        "tokenizer.ggml.padding_token_id": 256,
        "tokenizer.ggml.add_bos_token": False,
        "tokenizer.chat_template": CHATML,
    }


def harmony_tokenizer(vocab: int) -> Metadata:
    return byte_level_keys("gpt-4o", HARMONY_SPECIALS, vocab) | {
        "tokenizer.ggml.bos_token_id": 256 + HARMONY_SPECIALS.index("<|startoftext|>"),
        "tokenizer.ggml.eos_token_id": 256 + HARMONY_SPECIALS.index("<|return|>"),
        "tokenizer.ggml.padding_token_id": 256 + HARMONY_SPECIALS.index("<|endoftext|>"),
        "tokenizer.chat_template": template("harmony"),
    }


def gemma_tokenizer(vocab: int) -> Metadata:
    byte_tokens = [f"<0x{b:02X}>" for b in range(256)]
    groups = {BYTE: byte_tokens, CONTROL: GEMMA_CONTROLS, USER_DEFINED: GEMMA_TAGS, NORMAL: GEMMA_CHARACTERS}
    others = [token for tokens in groups.values() for token in tokens]
    return {
        "tokenizer.ggml.model": "gemma4",
        **word_keys(GEMMA_CHARACTERS[0], others, [kind for kind, tokens in groups.items() for _ in tokens], vocab),
        "tokenizer.ggml.bos_token_id": others.index("<bos>"),
        "tokenizer.ggml.eos_token_id": others.index("<eos>"),
        "tokenizer.ggml.padding_token_id": others.index("<pad>"),
        "tokenizer.ggml.add_bos_token": True,
        "tokenizer.ggml.add_space_prefix": False,
        "tokenizer.chat_template": template("gemma4"),
    }
