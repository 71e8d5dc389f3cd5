#!/usr/bin/env python3
"""Write a random LoRA adapter for a GGUF model, laid out as llama.cpp's converter lays one out.

It is for measuring what adapters cost, and for comparing two ways of running one. Needs only numpy.
"""

import argparse
import math
import re
import struct
from pathlib import Path
from typing import BinaryIO

import numpy as np
from synthetic.container import Metadata, Tensor, float_tensor, write_gguf

LAYER_TARGETS = r"blk\.\d+\.(attn_\w+|ffn_\w+|ssm_(alpha|beta|out)|inp_gate|proj)"
ALL_TARGETS = f"{LAYER_TARGETS}|token_embd|output"
STRING, ARRAY = 8, 9
SCALAR_BYTES = {0: 1, 1: 1, 2: 2, 3: 2, 4: 4, 5: 4, 6: 4, 7: 1, 10: 8, 11: 8, 12: 8}


def unpack(file: BinaryIO, layout: str) -> tuple[int, ...]:
    return struct.unpack(f"<{layout}", file.read(struct.calcsize(f"<{layout}")))


def read_value(file: BinaryIO, kind: int) -> bytes:
    if kind != ARRAY:
        return file.read(unpack(file, "Q")[0] if kind == STRING else SCALAR_BYTES[kind])
    item_kind, count = unpack(file, "IQ")
    return b"".join(read_value(file, item_kind) for _ in range(count))


def read_header(model: Path) -> tuple[str, dict[str, tuple[int, ...]]]:
    """The architecture, and each tensor's dimensions."""
    with model.open("rb") as file:
        _, _, num_tensors, num_keys = unpack(file, "IIQQ")
        keys = {read_value(file, STRING): read_value(file, unpack(file, "I")[0]) for _ in range(num_keys)}
        shapes = {}
        for _ in range(num_tensors):
            name = read_value(file, STRING).decode()
            shapes[name] = unpack(file, f"{unpack(file, 'I')[0]}Q")
            unpack(file, "IQ")
    return keys[b"general.architecture"].decode(), shapes


def random_adapter(
    model: Path, rank: int = 16, seed: int = 0, targets: str = LAYER_TARGETS, gain: float = 0.2
) -> tuple[Metadata, list[Tensor]]:
    """A pair's term has about `gain` times the spread of its input."""
    architecture, shapes = read_header(model)
    rng, alpha = np.random.default_rng(seed), 2.0 * rank
    tensors = []
    for name, dims in shapes.items():
        if len(dims) == 1 or not re.fullmatch(rf"({targets})\.weight", name):
            continue
        num_inputs, num_outputs, *experts = dims
        a_shape, b_shape = (*experts, rank, num_inputs), (*experts, num_outputs, rank)
        if name == "token_embd.weight":
            a_shape, b_shape = (num_outputs, rank), (num_inputs, rank)
        a = rng.standard_normal(a_shape, np.float32) / math.sqrt(num_inputs)
        b = rng.standard_normal(b_shape, np.float32) * (gain * math.sqrt(rank) / alpha)
        tensors += [float_tensor(f"{name}.lora_a", a), float_tensor(f"{name}.lora_b", b)]
    kind = {"general.architecture": architecture, "general.type": "adapter", "adapter.type": "lora"}
    return {**kind, "adapter.lora.alpha": alpha}, tensors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("adapter", type=Path)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--targets", default=LAYER_TARGETS, help="a regular expression, without the .weight")
    args = parser.parse_args()
    write_gguf(args.adapter, *random_adapter(args.model, args.rank, args.seed, args.targets))


if __name__ == "__main__":
    main()
