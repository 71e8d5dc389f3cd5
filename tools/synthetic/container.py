"""Writes GGUF files, a chunk of a tensor at a time."""

import math
import struct
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

F32, Q5_0, Q8_0, Q4_K, Q6_K, BF16, MXFP4 = 0, 6, 8, 12, 14, 30, 39
BLOCK = 256  # values in a block of the K types, and in eight of the others
BLOCK_BYTES = {F32: 1024, Q5_0: 176, Q8_0: 272, Q4_K: 144, Q6_K: 210, BF16: 512, MXFP4: 136}  # for BLOCK values
ALIGNMENT = 32

Metadata = dict[str, object]


@dataclass(frozen=True)
class Tensor:
    name: str
    dims: tuple[int, ...]  # GGUF order: the contiguous dimension first
    kind: int
    chunks: Callable[[], Iterable[np.ndarray]]

    @property
    def nbytes(self) -> int:
        return math.prod(self.dims) * BLOCK_BYTES[self.kind] // BLOCK


def float_tensor(name: str, values: np.ndarray) -> Tensor:
    return Tensor(name, values.shape[::-1], F32, lambda: [values.astype(np.float32, copy=False)])


def encode_string(text: str) -> bytes:
    data = text.encode()
    return struct.pack("<Q", len(data)) + data


def encode_value(value: object) -> bytes:
    match value:
        case bool():
            return struct.pack("<I?", 7, value)
        case int():
            return struct.pack("<II", 4, value)
        case float():
            return struct.pack("<If", 6, value)
        case str():
            return struct.pack("<I", 8) + encode_string(value)
        case [str(), *_]:
            return struct.pack("<IIQ", 9, 8, len(value)) + b"".join(encode_string(str(v)) for v in value)
        case [bool(), *_]:
            return struct.pack(f"<IIQ{len(value)}?", 9, 7, len(value), *value)
        case [int(), *_]:
            return struct.pack(f"<IIQ{len(value)}i", 9, 5, len(value), *value)
    raise TypeError(f"no GGUF type for {value!r}")


def write_gguf(path: Path, metadata: Metadata, tensors: list[Tensor]) -> None:
    with path.open("wb") as out:
        out.write(b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(metadata)))
        for key, value in metadata.items():
            out.write(encode_string(key) + encode_value(value))
        offset = 0
        for t in tensors:
            out.write(encode_string(t.name) + struct.pack(f"<I{len(t.dims)}QIQ", len(t.dims), *t.dims, t.kind, offset))
            offset += t.nbytes + -t.nbytes % ALIGNMENT
        for t in tensors:
            out.write(bytes(-out.tell() % ALIGNMENT))
            written = sum(out.write(np.ascontiguousarray(chunk).data) for chunk in t.chunks())
            assert written == t.nbytes, t.name
        out.write(bytes(-out.tell() % ALIGNMENT))
    print(f"{path}  {path.stat().st_size:,} bytes")


def header(arch: str, name: str, file_type: int, keys: Metadata) -> Metadata:
    """The general keys, then `keys` under the architecture's prefix."""
    return {
        "general.architecture": arch,
        "general.name": f"synthetic {name}",
        "general.file_type": file_type,
        "general.quantization_version": 2,
        **{f"{arch}.{key}": value for key, value in keys.items()},
    }
