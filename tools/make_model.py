#!/usr/bin/env python3
"""Write synthetic GGUF models with the exact shapes and tensor types of published ones.

    make_model.py qwen35-27b DIR    ->  DIR/qwen35-27b.gguf, mtp-qwen35-27b.gguf, dspark-qwen35-27b.gguf
    make_model.py gemma4-31b DIR    ->  DIR/gemma4-31b.gguf, mtp-gemma4-31b.gguf
    make_model.py gpt-oss-20b DIR   ->  DIR/gpt-oss-20b.gguf

Speed and memory depend on shapes and tensor types, not on what the weights mean, so these files
stand in for the real ones where those cannot be downloaded. They say nothing about text quality.

The weights are random except for one planted rule: every token has one fixed successor. A block of
256 embedding columns holds a code for the token, and the successor's output row holds the same code.
The drafts know the successor of a chosen share of the tokens, which sets their acceptance rate while
a server runs its ordinary draft-and-verify path. DIR/NAME.successors.json lists the rule.

The rule survives most kernel bugs, so check numerics by log-probabilities, or with Qwen3.5's tiny and
wide shapes, which have no rule and no drafts. The wide ones are four layers of the large models.
Needs only numpy.
"""

import argparse
import json
from pathlib import Path

from synthetic import gemma4, gpt_oss, qwen35
from synthetic.container import BLOCK, F32, Q4_K, Q6_K, Tensor, encode_string, encode_value, write_gguf
from synthetic.qwen35 import (
    SHAPES,
    Shape,
    block,
    dspark_model,
    model_metadata,
    mtp_tensors,
    target_keys,
    vocabulary_tensors,
)
from synthetic.rule import Acceptance, Chain
from synthetic.vocabularies import FIRST_WORD, SPECIALS, tokenizer_metadata
from synthetic.weights import Weights

# What tests need to write variants of the Qwen3.5 shapes.
__all__ = [
    "BLOCK", "F32", "FIRST_WORD", "Q4_K", "Q6_K", "SHAPES", "SPECIALS", "Chain", "Shape", "Tensor", "Weights", "block",
    "dspark_model", "encode_string", "encode_value", "model_metadata", "mtp_tensors", "target_keys",
    "tokenizer_metadata", "vocabulary_tensors", "write_gguf",
]  # fmt: skip

MAKERS = {name: family.make_files for family in (qwen35, gemma4, gpt_oss) for name in family.SHAPES}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shape", choices=MAKERS)
    parser.add_argument("dir", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--mtp-acceptance", type=float, default=0.94, help="chance that one drafted token is right")
    parser.add_argument("--dspark-acceptance", type=float, default=0.69, help="the same for the DSpark draft")
    args = parser.parse_args()
    args.dir.mkdir(parents=True, exist_ok=True)

    files = MAKERS[args.shape](args.shape, args.seed, Acceptance(args.mtp_acceptance, args.dspark_acceptance))
    for prefix, (metadata, tensors) in files.by_prefix.items():
        write_gguf(args.dir / f"{prefix}{args.shape}.gguf", metadata, tensors)
    if files.chain is not None:
        (args.dir / f"{args.shape}.successors.json").write_text(json.dumps(files.chain.successor.tolist()))


if __name__ == "__main__":
    main()
