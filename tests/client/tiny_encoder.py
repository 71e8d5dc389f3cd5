"""A small BERT with random weights, as llama.cpp's converter would write it, and its forward pass in NumPy."""

import math
import string

import make_model as mm
import numpy as np

WIDTH, HIDDEN, NUM_HEADS, NUM_LAYERS, MAX_TOKENS = 48, 80, 3, 2, 300
PAD, UNK, CLS, SEP = range(4)
TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *(lead + c for lead in ("▁", "") for c in string.ascii_lowercase)]


def tokens_of(text):
    """Of words in a to z: a token for each letter."""
    return [TOKENS.index(c if place else "▁" + c) for word in text.split() for place, c in enumerate(word)]


def draw_weights():
    rng = np.random.default_rng(0)
    tables = {"token_embd": len(TOKENS), "position_embd": MAX_TOKENS, "token_types": 2}
    weights = {f"{name}.weight": rng.normal(size=(rows, WIDTH)) for name, rows in tables.items()}
    norms, linears = ["token_embd_norm"], {"cls": (WIDTH, WIDTH), "cls.output": (1, WIDTH)}
    for block in (f"blk.{layer}." for layer in range(NUM_LAYERS)):
        norms += [block + "attn_output_norm", block + "layer_output_norm"]
        linears |= {f"{block}attn_{part}": (WIDTH, WIDTH) for part in ("q", "k", "v", "output")}
        linears |= {block + "ffn_up": (HIDDEN, WIDTH), block + "ffn_down": (WIDTH, HIDDEN)}
    for name in norms:
        weights |= {f"{name}.weight": rng.normal(1, 0.2, WIDTH), f"{name}.bias": rng.normal(0, 0.2, WIDTH)}
    for name, shape in linears.items():
        weights[f"{name}.weight"] = rng.normal(0, shape[1] ** -0.5, shape)
        weights[f"{name}.bias"] = rng.normal(0, 0.2, shape[0])
    return {name: values.astype(np.float32) for name, values in weights.items()}


WEIGHTS = draw_weights()


def write_encoder(path, without=("cls",), **more_keys):
    """Leaves out the tensors whose names start with one of `without`."""
    keys = {"block_count": NUM_LAYERS, "context_length": MAX_TOKENS, "embedding_length": WIDTH}
    keys |= {"feed_forward_length": HIDDEN, "attention.head_count": NUM_HEADS, "attention.causal": False}
    keys |= {"attention.layer_norm_epsilon": 1e-12} | more_keys
    metadata = {"general.architecture": "bert"} | {f"bert.{key}": value for key, value in keys.items()}
    words = {"model": "bert", "tokens": TOKENS, "token_type": [3] * 4 + [1] * (len(TOKENS) - 4)}
    words |= {"unknown_token_id": UNK, "cls_token_id": CLS, "seperator_token_id": SEP}
    tensors = [
        mm.Tensor(name, values.shape[::-1], mm.F32, lambda values=values: [values])
        for name, values in WEIGHTS.items()
        if not name.startswith(without)
    ]
    mm.write_gguf(path, metadata | {f"tokenizer.ggml.{key}": value for key, value in words.items()}, tensors)
    return path


def linear(name, x):
    return x @ WEIGHTS[f"{name}.weight"].T + WEIGHTS[f"{name}.bias"]


def norm(name, x):
    centred = x - x.mean(-1, keepdims=True)
    return centred / centred.std(-1, keepdims=True) * WEIGHTS[f"{name}.weight"] + WEIGHTS[f"{name}.bias"]


def attend(block, x):
    q, k, v = (linear(f"{block}attn_{part}", x).reshape(len(x), NUM_HEADS, -1).swapaxes(0, 1) for part in "qkv")
    shares = np.exp(q @ k.swapaxes(1, 2) / math.sqrt(WIDTH / NUM_HEADS))
    return linear(block + "attn_output", (shares / shares.sum(-1, keepdims=True) @ v).swapaxes(0, 1).reshape(x.shape))


def hidden_rows(text, second_text=None):
    tokens = [CLS, *tokens_of(text), SEP]
    types = [0] * len(tokens)
    if second_text is not None:
        tokens += [*tokens_of(second_text), SEP]
        types += [1] * (len(tokens) - len(types))
    x = WEIGHTS["token_embd.weight"][tokens] + WEIGHTS["position_embd.weight"][: len(tokens)]
    x = norm("token_embd_norm", x.astype(np.float64) + WEIGHTS["token_types.weight"][types])
    for block in (f"blk.{layer}." for layer in range(NUM_LAYERS)):
        x = norm(block + "attn_output_norm", x + attend(block, x))
        up = linear(block + "ffn_up", x)
        gelu = up * (1 + np.vectorize(math.erf)(up / math.sqrt(2))) / 2
        x = norm(block + "layer_output_norm", x + linear(block + "ffn_down", gelu))
    return x


def score(query, document):
    return linear("cls.output", np.tanh(linear("cls", hidden_rows(query, document)[0])))[0]
