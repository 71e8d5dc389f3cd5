#!/usr/bin/env python3
"""Write the first inputs of every fuzz target: make_seeds.py FOLDER. A target's source says what its parts are."""

import base64
import json
import math
import struct
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

Seeds = Iterator[list[Any]]  # each is a list of parts: bytes, text, or JSON

TEXT = "ab  cab<s>'s 123\r\n日本語 e\u0301 🙂"
SCHEMA = {
    "type": "object",
    "properties": {
        "a": {"type": "string", "minLength": 1, "pattern": "^[a-c]+(x|y)?$"},
        "b": {"type": "array", "items": {"type": "integer", "minimum": -3, "maximum": 120}, "maxItems": 3},
        "c": {"anyOf": [{"enum": [1, "x", None]}, {"$ref": "#"}, {"type": "string", "format": "date"}]},
    },
    "required": ["a"],
    "additionalProperties": False,
}
TURNS = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
WIDTH = 8
# A one-layer Llama, by GGUF's name and by Hugging Face's.
TENSORS = [
    ("token_embd", "model.embed_tokens", [2, WIDTH]),
    ("output_norm", "model.norm", [WIDTH]),
    ("blk.0.attn_norm", "model.layers.0.input_layernorm", [WIDTH]),
    ("blk.0.ffn_norm", "model.layers.0.post_attention_layernorm", [WIDTH]),
    ("blk.0.attn_output", "model.layers.0.self_attn.o_proj", [WIDTH, WIDTH]),
    *((f"blk.0.attn_{x}", f"model.layers.0.self_attn.{x}_proj", [WIDTH, WIDTH]) for x in "qkv"),
    *((f"blk.0.ffn_{x}", f"model.layers.0.mlp.{x}_proj", [WIDTH, WIDTH]) for x in ("gate", "up", "down")),
]


def gguf_value(value: Any) -> tuple[int, bytes]:
    if isinstance(value, str):
        return 8, struct.pack("<Q", len(value.encode())) + value.encode()
    if isinstance(value, list):
        items = [gguf_value(item) for item in value]
        return 9, struct.pack("<IQ", items[0][0], len(items)) + b"".join(data for _, data in items)
    return (6, struct.pack("<f", value)) if isinstance(value, float) else (5, struct.pack("<i", value))


def gguf() -> Seeds:
    sizes = {"block_count": 1, "context_length": 64, "embedding_length": WIDTH, "feed_forward_length": WIDTH}
    sizes |= {"attention.head_count": 1, "attention.head_count_kv": 1, "rope.dimension_count": 8}
    delta = {f"ssm.{key}": 2 for key in ("conv_kernel", "state_size", "group_count", "time_step_rank", "inner_size")}
    for family, kind, more in [("llama", "llama", {}), ("qwen3", "gpt2", {}), ("qwen35", "gpt2", delta)]:
        keys: dict[str, Any] = {"general.architecture": family, f"{family}.attention.layer_norm_rms_epsilon": 1e-5}
        keys |= {f"{family}.{key}": value for key, value in (sizes | more).items()}
        words = {"model": kind, "pre": "qwen2", "tokens": ["a", "aa"], "token_type": [1, 1], "scores": [0.0, -1.0]}
        keys |= {f"tokenizer.ggml.{key}": v for key, v in (words | {"merges": ["a a"], "eos_token_id": 1}).items()}
        header = b"GGUF" + struct.pack("<IQQ", 3, len(TENSORS), len(keys))
        for key, value in keys.items():
            code, data = gguf_value(value)
            header += gguf_value(key)[1] + struct.pack("<I", code) + data
        offset = 0
        for name, _, shape in TENSORS:
            header += gguf_value(f"{name}.weight")[1]
            header += struct.pack(f"<I{len(shape)}QIQ", len(shape), *reversed(shape), 0, offset)
            offset += 4 * math.prod(shape)
        yield [header]


def encoder_header() -> dict[str, Any]:
    """Of a one-layer RoBERTa with a classifier."""
    layer = ["attention.self.query", "attention.self.key", "attention.self.value", "intermediate.dense"]
    layer += [f"{block}output.{part}" for block in ("attention.", "") for part in ("dense", "LayerNorm")]
    modules = ["embeddings.position_embeddings", "embeddings.LayerNorm", "classifier.dense", "classifier.out_proj"]
    shapes = {"embeddings.word_embeddings.weight": [2, WIDTH]}
    for name in [*modules, *(f"encoder.layer.0.{part}" for part in layer)]:
        is_norm = name.endswith("LayerNorm")
        shapes |= {f"{name}.weight": [WIDTH], f"{name}.bias": [WIDTH]} if is_norm else {f"{name}.weight": [WIDTH] * 2}
    header, size = {}, 0
    for name, shape in shapes.items():
        start, size = size, size + 2 * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, size]}
    return header


def safetensors() -> Seeds:
    header, size = {}, 0
    for _, name, shape in TENSORS:
        start, size = size, size + 2 * math.prod(shape)
        header[f"{name}.weight"] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, size]}
    config: dict[str, Any] = {"vocab_size": 2, "hidden_size": WIDTH, "intermediate_size": WIDTH, "num_hidden_layers": 1}
    config |= {"num_attention_heads": 1, "max_position_embeddings": 64, "tie_word_embeddings": True}
    config |= {"num_key_value_heads": 1, "num_experts": 2, "moe_intermediate_size": 8, "norm_topk_prob": True}
    config |= {f"linear_{key}": 8 for key in ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim")}
    for family in ("llama", "qwen2", "qwen3", "qwen3_moe", "qwen3_5_text"):
        yield [config | {"model_type": family, "head_dim": WIDTH}, header, "", bytes(size)]
    config |= {"model_type": "llama"}
    yield [config, header, {"weight_map": dict.fromkeys(header, "a.safetensors")}, bytes(size)]
    yield [config, "", "", struct.pack("<Q", 2) + b"{}"]
    yield [config | {"model_type": "roberta", "max_position_embeddings": WIDTH}, encoder_header(), "", bytes(4096)]


def tokenizers() -> Seeds:
    def message(tag: int, data: bytes) -> bytes:
        return bytes([tag, len(data)]) + data

    visible = [byte for byte in range(256) if 33 <= byte <= 126 or (byte >= 161 and byte != 173)]
    alphabet = [chr(code) for code in (*visible, *range(256, 512 - len(visible)))]
    model = {"type": "BPE", "vocab": {w: i for i, w in enumerate([*alphabet, "ab"])}, "merges": ["a b"]}
    split = {"type": "Split", "pattern": {"Regex": r"\p{L}+|\s+"}, "behavior": "Isolated", "invert": False}
    steps = [split, {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False}]
    whole = {"model": model, "added_tokens": [{"id": 257, "content": "<s>", "special": True, "lstrip": True}]}
    whole |= {"normalizer": {"type": "NFC"}, "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps}}
    settings = {"bos_token": "<s>", "eos_token": {"content": "<s>"}, "add_bos_token": True, "chat_template": TURNS}
    yield [TEXT, json.dumps(whole, ensure_ascii=False), settings]
    pieces = [("<unk>", 2), ("<s>", 3), ("</s>", 3), ("▁", 1), ("a", 1), ("b", 1), ("ab", 1)]
    pieces += [(f"<0x{byte:02X}>", 6) for byte in range(256)]
    proto = b"".join(message(10, message(10, w.encode()) + b"\x15\0\0\0\0\x18" + bytes([kind])) for w, kind in pieces)
    normalizer = message(26, message(10, b"identity") + b"\x18\x01\x20\x00")
    yield [TEXT, "", settings, proto + message(18, b"\x18\x02\x98\x02\x01") + normalizer]
    vocabulary = {word: i for i, word in enumerate(["[UNK]", "a", "##b", "c"])}
    bert = {"normalizer": {"type": "BertNormalizer"}, "pre_tokenizer": {"type": "BertPreTokenizer"}}
    ends = {"post_processor": {"type": "BertProcessing", "cls": ["a", 1], "sep": ["c", 3]}}
    yield [TEXT, {"model": {"type": "WordPiece", "vocab": vocabulary, "unk_token": "[UNK]"}} | bert | ends]
    # A trie in which "a" becomes "b": the root, the node of that byte, and its leaf.
    table = struct.pack("<4I", 12, 0x60 << 10, 3 << 10 | 0x100 | 0x61, 1 << 31) + b"b\0"
    mapped = {"normalizer": {"type": "Precompiled", "precompiled_charsmap": base64.b64encode(table).decode()}}
    unigram = {"type": "Unigram", "unk_id": 0, "vocab": [[word, -1.5] for word, _ in pieces[:7]]}
    yield [TEXT, {"model": unigram, "pre_tokenizer": {"type": "Metaspace", "replacement": "▁"}} | mapped]


def jinja() -> Seeds:
    yield [TURNS + "{{ tools | tojson(indent=2) }}", TEXT]
    for line in (Path(__file__).parent.parent / "oracle" / "jinja_cases.txt").read_text().splitlines()[2:]:
        yield [line if "{%" in line or "{{" in line else "{{ " + line + " }}", TEXT]


def tool_calls() -> Seeds:
    arguments = '{"a": "x\\n\\u00e9", "b": [1, 2]}'
    replies = [
        f'<think>hm</think>So:<tool_call>\n{{"name": "f", "arguments": {arguments}}}\n</tool_call>',
        "<tool_call>\n<function=f>\n<parameter=a>\nx\n</parameter>\n<parameter=b>\n[1]\n</parameter>\n</function>",
        '<|channel>thought\nhm<channel|><|tool_call>call:f{a:<|"|>x<|"|>,b:[1,2]}<tool_call|>',
        "<|channel|>analysis<|message|>hm<|end|><|start|>assistant<|channel|>commentary to=functions.f<|message|>{}",
    ]
    for reply in replies:  # a template that spells a call is taken to use that syntax
        yield [TURNS + "{# " + reply + " #}{{ tools }}", SCHEMA, reply]
    for call, reply in [
        ("<function=NAME>ARGUMENTS</function>", "<|python_tag|>print(1)"),
        (">>>NAME\nARGUMENTS", f"all\nhi>>>f\n{arguments}"),
        ('<|start_header_id|>{"name": "NAME", "parameters": ARGUMENTS}', '<|python_tag|>f.call(a="x", b=[1])'),
    ]:
        written = call.replace("NAME", "{{ c.function.name }}")
        written = written.replace("ARGUMENTS", "{{ c.function.arguments | tojson }}")
        source = TURNS + "{{ tools }}{% for m in messages %}{% for c in m.tool_calls %}" + written + "{% endfor %}" * 2
        yield [source, SCHEMA, reply]
        yield [source, SCHEMA, call.replace("NAME", "f").replace("ARGUMENTS", arguments).split("|>")[-1]]


def grammars() -> Seeds:
    for num_dice in range(30, 36):
        yield [SCHEMA, bytes(range(num_dice))]
    yield ['root ::= item ("," item){0,3} # a list\nitem ::= [a-c\\x41]+ | "\\u00e9" . | [^0-9]? "(" root ")"', TEXT]


def http() -> Seeds:
    for cut in "\x00\x06\x7f":
        yield [cut + "GET http://a/b?c HTTP/1.0\r\nConnection: keep-alive\r\nOrigin: x\r\nX-Request-Id: 1\r\n\r\n"]
        yield [cut + "POST / HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: 2\r\n\r\n{}"]
        yield [cut + "POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n2;a=b\r\n{}\r\n0\r\nA: b\r\n\r\n"]


def requests() -> Seeds:
    sampling = {"temperature": 0.5, "top_k": 3, "top_p": 0.9, "seed": 1, "max_tokens": 99, "stop": ["z"]}
    user = {"role": "user", "content": [{"type": "text", "text": TEXT}]}
    tool = {"name": "f", "description": "d", "parameters": SCHEMA}
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    chat = [user, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "1", "content": "x"}]
    use = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "f", "input": {}}]}
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "x"}]}
    items = [{"role": "user", "content": "a"}, {"type": "function_call", "call_id": "1", "name": "f", "arguments": ""}]
    shaped = {"type": "json_schema", "json_schema": {"name": "s", "schema": SCHEMA}}
    bodies: list[tuple[str, dict[str, Any]]] = [
        ("/completion", {"prompt": ["a", 5], "n_probs": 2, "logit_bias": [[1, False]], "grammar": 'root ::= "a"'}),
        ("/v1/completions", {"prompt": ["a", "bc"], "n": 2, "logprobs": 1, "echo": True}),
        ("/v1/chat/completions", {"messages": chat, "tools": [{"type": "function", "function": tool}]}),
        ("/v1/chat/completions", {"messages": [user], "response_format": shaped, "logprobs": True}),
        ("/v1/messages", {"messages": [user, use, result], "tools": [{"name": "f", "input_schema": SCHEMA}]}),
        ("/v1/responses", {"input": items, "instructions": "i", "tools": [{"type": "function"} | tool]}),
        ("/apply-template", {"messages": chat}),
        ("/infill", {"input_prefix": "a", "input_suffix": "b", "input_extra": [{"filename": "f", "text": "t"}]}),
        ("/v1/embeddings", {"input": [TEXT, [1, 2]], "dimensions": 3, "encoding_format": "base64"}),
        ("/embedding", {"content": TEXT, "embd_normalize": 3}),
        ("/rerank", {"query": "{document}", "documents": [TEXT, {"text": "b"}], "top_n": 1, "return_documents": True}),
        ("/v1/systemone", {"state": 1, "questions": {"q": {"type": "score", "instructions": "", "criteria": [1, 2]}}}),
        ("/tokenize", {"content": TEXT, "with_pieces": True}),
        ("/detokenize", {"tokens": [1, 200, 260]}),
    ]
    reply = 'a<tool_call>\n{"name": "f", "arguments": {"a": "b"}}\n</tool_call>'
    for path, body in bodies:
        for stream in (False, True):
            yield [path, sampling | body | {"stream": stream}, reply]


def slot_file() -> Seeds:
    saved = (Path(__file__).parent.parent / "client" / "slot-v1.bin").read_bytes()
    yield [saved]
    yield [saved[16 : 16 + struct.unpack_from("<I", saved, 12)[0]]]


def settings() -> Seeds:
    for flags in [
        "-m a.gguf -ngl all -c 4096 -np 4 -fa --host ::1 --port=0 --api-key a,b --cors-origins http://a",
        "-hf a/b:Q4_K_M -ot exps=CPU -ctk f16 --memory-limit host=1.5GiB --temp 0.5 --spec-type draft-mtp -lv 3",
        '--config a --chat-template-file b --chat-template-kwargs {"a":1} --no-mmap --reasoning-budget 0',
    ]:
        file = '\ufeff# a comment\r\nmodel = "a b"\r\nctx-size = 512\r\nLLAMA_ARG_N_PARALLEL=2\r\n'
        yield [flags.replace(" ", "\n"), "LLAMA_ARG_CTX_SIZE=8\nLLAMA_API_KEY=k\nLLAMA_ARG_NO_MMAP=1", file]


def as_bytes(part: Any) -> bytes:
    return part if isinstance(part, bytes) else (part if isinstance(part, str) else json.dumps(part)).encode()


if __name__ == "__main__":
    for target in (gguf, safetensors, slot_file, tokenizers, jinja, tool_calls, grammars, http, requests, settings):
        folder = Path(sys.argv[1]) / target.__name__
        folder.mkdir(parents=True, exist_ok=True)
        for number, parts in enumerate(target()):
            (folder / str(number)).write_bytes(b"\n#PART\n".join(map(as_bytes, parts)))
