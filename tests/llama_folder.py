"""A small Llama with random F16 weights, as a Hugging Face folder. It needs no PyTorch."""

import json
import struct

import numpy as np
from tokenizers import ByteLevelBPETokenizer

TEXT = " ".join(f"{count} {animal}s can't swim" for count in range(2, 30) for animal in ("cat", "hen"))
VOCAB_SIZE, HEAD_SIZE = 300, 32


def tensor_shapes(width, hidden, num_layers):
    shapes = {"model.embed_tokens": (VOCAB_SIZE, width), "lm_head": (VOCAB_SIZE, width), "model.norm": (width,)}
    in_layer = {"input_layernorm": (width,), "post_attention_layernorm": (width,), "mlp.down_proj": (width, hidden)}
    in_layer |= {f"mlp.{name}_proj": (hidden, width) for name in ("gate", "up")}
    in_layer |= {f"self_attn.{name}_proj": (width if name in "qo" else HEAD_SIZE, width) for name in "qkvo"}
    shapes |= {f"model.layers.{layer}.{name}": shape for layer in range(num_layers) for name, shape in in_layer.items()}
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def write_llama_folder(folder, width=256, hidden=256, num_layers=4, changes=None):
    """`changes` gives some tensors' last values."""
    random = np.random.default_rng(0)
    header, data = {}, bytearray()
    for name, shape in tensor_shapes(width, hidden, num_layers).items():
        values = random.normal(size=shape) / shape[-1] ** 0.5 + (len(shape) == 1)
        values.flat[-1] = (changes or {}).get(name, values.flat[-1])
        header[name] = {"dtype": "F16", "shape": shape, "data_offsets": [len(data), len(data) + 2 * values.size]}
        data += values.astype("<f2").tobytes()
    text = json.dumps(header).encode()
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + data)
    config = {
        "model_type": "llama",
        "vocab_size": VOCAB_SIZE,
        "hidden_size": width,
        "intermediate_size": hidden,
        "num_hidden_layers": num_layers,
        "num_attention_heads": width // HEAD_SIZE,
        "num_key_value_heads": 1,
        "max_position_embeddings": 512,
        "eos_token_id": 0,
    }
    (folder / "config.json").write_text(json.dumps(config))
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([TEXT], VOCAB_SIZE, special_tokens=["<|endoftext|>"], show_progress=False)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder
