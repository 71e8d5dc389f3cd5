"""Random tensors, and the types that llama.cpp's recipes give them."""

import functools
import math
from collections.abc import Iterator

import numpy as np

from .blocks import pack_q4_k, pack_q5_0, pack_q6_k, pack_q8_0, small_blocks
from .container import BF16, BLOCK, BLOCK_BYTES, MXFP4, Q4_K, Q5_0, Q6_K, Q8_0, Tensor, float_tensor

POOL_BLOCKS = 100_003  # prime, so that rows cut from the pool do not line up
SMALL_POOL_BLOCKS = 4001  # enough for the tiny shapes, and much quicker to draw


def precise_kind(layer: int, layers: int) -> int:
    """Q4_K_M keeps value and down projections at Q6_K in about half of the layers."""
    eighth = layers // 8
    return Q6_K if layer < eighth or layer >= 7 * layers // 8 or (layer - eighth) % 3 == 2 else Q4_K


def fitting_kind(kind: int, num_inputs: int) -> int:
    """A K type gives way to one with smaller blocks where its own do not divide a row."""
    return {Q4_K: Q5_0, Q6_K: Q8_0}.get(kind, kind) if num_inputs % BLOCK else kind


class Weights:
    """Makes random tensors. Large ones are cut from a pool of blocks, which keeps writing disk-bound."""

    def __init__(self, seed: int, pool_blocks: int = POOL_BLOCKS) -> None:
        self.rng = np.random.RandomState(seed)
        self.pool_blocks = pool_blocks
        self.pool = functools.cache(self._make_pool)

    def _draw(self, low: int, high: int, columns: int) -> np.ndarray:
        return self.rng.randint(low, high, (self.pool_blocks, columns), np.uint8)

    def _signed_scales(self, size: float) -> np.ndarray:
        """One for each small block. The signs centre codes whose own mean is not 0."""
        return (self._draw(64, 128, 8) * (self._draw(0, 2, 8) * 2.0 - 1) * size / 97).ravel()

    def _make_pool(self, kind: int, std: float) -> np.ndarray:
        draw = self._draw
        if kind == Q6_K:
            signs = draw(0, 2, 16).astype(np.int8) * 2 - 1
            return pack_q6_k(draw(0, 64, BLOCK), draw(64, 128, 16).astype(np.int8) * signs, std / (18.5 * 97))
        if kind == Q8_0:
            return pack_q8_0(draw(0, 255, BLOCK) - 127, self._signed_scales(std / 73.6))
        if kind == Q5_0:
            return pack_q5_0(draw(0, 32, BLOCK), self._signed_scales(std / 9.25))
        if kind == MXFP4:
            return small_blocks(self._mxfp4_exponents(std), draw(0, 256, BLOCK // 2).reshape(-1, 16))
        if kind == BF16:
            values = (draw(0, 256, BLOCK) - np.float32(127.5)) * np.float32(std / 73.9)
            return (values.view(np.uint32) >> 16).astype(np.uint16).view(np.uint8)
        scale = draw(30, 60, 8)
        d = std / (4.61 * 45)
        return pack_q4_k(draw(0, 16, BLOCK), scale, scale + draw(0, 7, 8) - 3, d, 7.5 * d)

    def _mxfp4_exponents(self, std: float) -> np.ndarray:
        """Scales are powers of two, so two neighbours are mixed to give the spread. Uniform codes have one of 2.93."""
        fraction, exponent = math.frexp(std / 2.93)
        is_larger = self.rng.random_sample((8 * self.pool_blocks, 1)) < (4 * fraction**2 - 1) / 3
        return (126 + exponent + is_larger).astype(np.uint8)

    def matrix(self, name: str, dims: tuple[int, ...], kind: int = Q4_K, gain: float = 1.0) -> Tensor:
        """A matrix whose output has `gain` times the spread of its input."""
        kind = fitting_kind(kind, dims[0])
        pool, start = self.pool(kind, gain / math.sqrt(dims[0])), self.rng.randint(self.pool_blocks)

        def chunks() -> Iterator[np.ndarray]:
            left, at = math.prod(dims) // BLOCK, start
            while left:
                chunk = pool[at : at + left]
                left, at = left - len(chunk), 0
                yield chunk

        return Tensor(name, dims, kind, chunks)

    def floats(self, name: str, dims: tuple[int, ...], mean: float, std: float) -> Tensor:
        return float_tensor(name, self.rng.normal(mean, std, dims[::-1]).astype(np.float32))

    def norm(self, name: str, width: int, mean: float = 1.0) -> Tensor:
        return self.floats(name, (width,), mean, 0.1 * mean)


def overwrite(tensor: Tensor, columns: dict[int, np.ndarray]) -> Tensor:
    """The tensor with the given blocks in place of block number `column` of its first rows."""

    def chunks() -> list[np.ndarray]:
        rows, size = np.concatenate(list(tensor.chunks())).reshape(tensor.dims[1], -1), BLOCK_BYTES[tensor.kind]
        for column, blocks in columns.items():
            rows[: len(blocks), column * size : (column + 1) * size] = blocks
        return [rows]

    return Tensor(tensor.name, tensor.dims, tensor.kind, chunks)
