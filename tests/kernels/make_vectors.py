"""Write dequantize_vectors.txt: random blocks of each type, and their values by the gguf package.

A line is the GGUF type id, the blocks in hexadecimal, and the little-endian FP32 values in hexadecimal.
"""

from pathlib import Path

import gguf
import numpy as np

TYPES = ("F32", "F16", "BF16", "Q8_0", "Q4_0", "Q4_K", "Q5_K", "Q6_K")


def vector(name: str, rng: np.random.Generator) -> str:
    kind = gguf.GGMLQuantizationType[name]
    block_values, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    num_blocks = max(2, 64 // block_values)
    while True:
        blocks = rng.integers(0, 256, num_blocks * block_bytes, np.uint8)
        with np.errstate(all="ignore"):
            values = gguf.dequantize(blocks, kind).astype("<f4")
        if np.isfinite(values).all():
            return f"{kind.value} {blocks.tobytes().hex()} {values.tobytes().hex()}\n"


if __name__ == "__main__":
    generator = np.random.default_rng(0)
    Path(__file__).with_name("dequantize_vectors.txt").write_text("".join(vector(name, generator) for name in TYPES))
