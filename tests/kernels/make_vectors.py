"""Write dequantize_vectors.txt: what the gguf package makes of random blocks of each type.

A line is the GGUF type id, a number of blocks, and the CRC-32 of their little-endian FP32 values, with NaN as zero.
The blocks are the high bytes of a linear congruential sequence, and enough to use every entry of every code book.
"""

import zlib
from pathlib import Path

import gguf
import numpy as np

TYPES = (
    *("F32", "F16", "BF16", "Q8_0", "Q4_0", "Q4_K", "Q5_K", "Q6_K", "Q4_1", "Q5_0", "Q5_1", "Q2_K", "Q3_K", "MXFP4"),
    *("IQ4_NL", "IQ4_XS", "IQ3_XXS", "IQ3_S", "IQ2_XXS", "IQ2_XS", "IQ2_S"),
)
NUM_BLOCKS = 2048


def random_bytes(count: int) -> np.ndarray:
    states = [1]
    for _ in range(count):
        states.append((states[-1] * 1664525 + 1013904223) % 2**32)
    return (np.array(states[1:]) >> 24).astype(np.uint8)


def vector(name: str) -> str:
    kind = gguf.GGMLQuantizationType[name]
    with np.errstate(all="ignore"):
        values = gguf.dequantize(random_bytes(NUM_BLOCKS * gguf.GGML_QUANT_SIZES[kind][1]), kind).astype("<f4")
    values[np.isnan(values)] = 0
    return f"{kind.value} {NUM_BLOCKS} {zlib.crc32(values.tobytes())}\n"


if __name__ == "__main__":
    Path(__file__).with_name("dequantize_vectors.txt").write_text("".join(vector(name) for name in TYPES))
