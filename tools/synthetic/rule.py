"""The planted rule: every token has one fixed successor."""

import math
from dataclasses import dataclass

import numpy as np

from .blocks import code_blocks
from .container import BLOCK, Metadata, Tensor
from .vocabularies import FIRST_WORD
from .weights import Weights, overwrite


class Chain:
    """Each token's successor, and the codes that express it. Only words are ever successors."""

    def __init__(self, vocab: int, rng: np.random.RandomState, first_word: int = FIRST_WORD) -> None:
        self.rng, self.first_word = rng, first_word
        cycle = first_word + rng.permutation(vocab - first_word)
        self.successor = np.empty(vocab, np.int64)
        self.successor[cycle] = np.roll(cycle, -1)
        self.successor[:first_word] = cycle[:first_word]
        self.output_codes = rng.randint(0, 16, (vocab, BLOCK), np.uint8)

    def input_codes(self, share_right: float = 1.0) -> np.ndarray:
        vocab = len(self.successor)
        right = self.rng.random_sample(vocab) < share_right
        return self.output_codes[np.where(right, self.successor, self.rng.randint(self.first_word, vocab, vocab))]

    def confused_output_codes(self, share_right: float) -> np.ndarray:
        """The words outside that share take each other's codes, so a head is as sure when it is wrong."""
        words = np.arange(self.first_word, len(self.successor))
        confused = words[self.rng.random_sample(len(words)) >= share_right]
        codes = self.output_codes.copy()
        codes[confused] = codes[np.roll(confused, 1)]
        return codes


@dataclass(frozen=True)
class Acceptance:
    """The chance that one drafted token is right."""

    mtp: float
    dspark: float


@dataclass(frozen=True)
class Files:
    """What a family makes of a shape."""

    by_prefix: dict[str, tuple[Metadata, list[Tensor]]]  # of the file's name; the model's own is ""
    chain: Chain | None


def planted_vocabulary(
    w: Weights, chain: Chain, width: int, layers: int, kinds: tuple[int, int], shares_right: tuple[float, ...] = (1.0,)
) -> list[Tensor]:
    """An embedding and a head of its own, of those two kinds, for layers that each add about 0.5 to the stream.

    Column block i of the embedding names the successor for shares_right[i] of the tokens. The head reads block 0.
    """
    dims, std = (width, len(chain.successor)), math.sqrt(layers) / 2
    code_std = std * math.sqrt(width / BLOCK)
    embedding = w.matrix("token_embd.weight", dims, kinds[0], gain=std * math.sqrt(width))
    codes = {i: code_blocks(chain.input_codes(share), kinds[0], code_std) for i, share in enumerate(shares_right)}
    head = w.matrix("output.weight", dims, kinds[1], gain=0.5)
    head_codes = code_blocks(chain.output_codes, kinds[1], 5 / math.sqrt(width))
    return [overwrite(embedding, codes), overwrite(head, {0: head_codes})]
