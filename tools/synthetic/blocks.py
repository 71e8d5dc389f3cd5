"""Packs codes into quantised blocks. A row of every result is the bytes of BLOCK values."""

import numpy as np

from .container import BLOCK, Q4_K, Q5_0, Q6_K, Q8_0


def half_column(value: float, rows: int) -> np.ndarray:
    return np.full((rows, 1), value, np.float16).view(np.uint8)


def pack_q4_k(q: np.ndarray, scale: np.ndarray, minimum: np.ndarray, d: float, dmin: float) -> np.ndarray:
    """Blocks with weights d * scale * q - dmin * minimum; q is [n, 256], scale and minimum [n, 8]."""
    pairs = q.reshape(-1, 4, 2, 32)
    return np.hstack(
        [
            half_column(d, len(q)),
            half_column(dmin, len(q)),
            scale[:, :4] | (scale[:, 4:] >> 4 << 6),
            minimum[:, :4] | (minimum[:, 4:] >> 4 << 6),
            (scale[:, 4:] & 15) | (minimum[:, 4:] << 4),
            (pairs[:, :, 0] | (pairs[:, :, 1] << 4)).reshape(-1, 128),
        ]
    )


def pack_q6_k(q: np.ndarray, scale: np.ndarray, d: float) -> np.ndarray:
    """Blocks with weights d * scale * (q - 32); q is [n, 256], scale [n, 16]."""
    quarters = q.reshape(-1, 2, 4, 32)
    low, high = quarters & 15, quarters >> 4
    return np.hstack(
        [
            (low[:, :, :2] | (low[:, :, 2:] << 4)).reshape(-1, 128),
            (high[:, :, 0] | (high[:, :, 1] << 2) | (high[:, :, 2] << 4) | (high[:, :, 3] << 6)).reshape(-1, 64),
            scale.view(np.uint8),
            half_column(d, len(q)),
        ]
    )


def small_blocks(*fields: np.ndarray) -> np.ndarray:
    """Joins the fields of blocks of 32 values, a block in each of their rows, and puts eight blocks in a row."""
    blocks = np.hstack(fields)
    return blocks.reshape(len(blocks) // 8, -1)


def half_scales(d: float | np.ndarray, count: int) -> np.ndarray:
    return np.full(count, d, np.float16).view(np.uint8).reshape(-1, 2)


def pack_q8_0(q: np.ndarray, d: float | np.ndarray) -> np.ndarray:
    """Weights d * q; q is [n, 256] and signed, and d one number or [8 n]."""
    q = q.astype(np.int8, copy=False).view(np.uint8).reshape(-1, 32)
    return small_blocks(half_scales(d, len(q)), q)


def pack_q5_0(q: np.ndarray, d: float | np.ndarray) -> np.ndarray:
    """Weights d * (q - 16); q is [n, 256], and d one number or [8 n]."""
    q = q.reshape(-1, 32)
    high = np.packbits(q >> 4, axis=1, bitorder="little")
    return small_blocks(half_scales(d, len(q)), high, (q[:, :16] & 15) | (q[:, 16:] << 4))


def code_blocks(codes: np.ndarray, kind: int, std: float) -> np.ndarray:
    """For rows of uniform 4-bit codes, weights that are proportional to code - 7.5 in every type."""
    step = std / 4.61
    if kind == Q8_0:
        return pack_q8_0(codes.view(np.int8) * 2 - 15, step / 2)
    if kind == Q6_K:
        return pack_q6_k(codes * 4 + 2, np.full((len(codes), 16), 64, np.int8), step / 256)
    scale = np.full((len(codes), 8), 32, np.uint8)
    return pack_q4_k(codes, scale, scale, step / 32, 7.5 * step / 32)


def diagonal_blocks(kind: int, weight: float) -> np.ndarray:
    """The identity matrix of BLOCK rows, times `weight`."""
    eye, ones = np.eye(BLOCK, dtype=np.uint8), np.ones((BLOCK, 8), np.uint8)
    packers = {
        Q4_K: lambda: pack_q4_k(eye, ones, 0 * ones, weight, 0.0),
        Q6_K: lambda: pack_q6_k(eye + 32, np.ones((BLOCK, 16), np.int8), weight),
        Q5_0: lambda: pack_q5_0(eye + 16, weight),
        Q8_0: lambda: pack_q8_0(eye, weight),
    }
    return packers[kind]()
