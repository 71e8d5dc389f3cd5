"""Pads a Llama folder with zeros until every row is whole blocks of 256, without changing what it computes.

python tests/full/widen_model.py SOURCE_FOLDER NEW_FOLDER
"""

import json
import math
import shutil
import sys
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file


def read_bfloat16(path):
    """numpy has no such type, so the safetensors package cannot give it."""
    data = np.memmap(path, mode="r")
    header_bytes = int.from_bytes(data[:8], "little")
    header = json.loads(bytes(data[8 : 8 + header_bytes]))
    for name, entry in header.items():
        if name != "__metadata__":
            assert entry["dtype"] == "BF16"
            begin, end = (8 + header_bytes + offset for offset in entry["data_offsets"])
            yield (
                name,
                (data[begin:end].view(np.uint16).astype(np.uint32) << 16).view(np.float32).reshape(entry["shape"]),
            )


def widen(source, folder):
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    config = json.loads((source / "config.json").read_text())
    width, num_heads, num_kv_heads = (
        config[key] for key in ("hidden_size", "num_attention_heads", "num_key_value_heads")
    )
    head_size, group_size = width // num_heads, num_heads // num_kv_heads
    step = math.lcm(256, head_size * group_size)
    new_width = -(-width // step) * step
    new_sizes = {width: new_width, num_kv_heads * head_size: new_width // group_size}
    tensors = {}
    for name, values in read_bfloat16(source / "model.safetensors"):
        padded = np.pad(values, [(0, new_sizes.get(size, size) - size) for size in values.shape])
        # The zeros lower a norm's mean square, which its weight and its epsilon undo.
        tensors[name] = (
            padded * np.float32((width / new_width) ** 0.5) if values.ndim == 1 else padded.astype(np.float16)
        )
    save_file(tensors, folder / "model.safetensors")
    config |= {
        "hidden_size": new_width,
        "num_attention_heads": new_width // head_size,
        "num_key_value_heads": new_width // head_size // group_size,
        "rms_norm_eps": config["rms_norm_eps"] * width / new_width,
    }
    (folder / "config.json").write_text(json.dumps(config))


if __name__ == "__main__":
    widen(Path(sys.argv[1]), Path(sys.argv[2]))
