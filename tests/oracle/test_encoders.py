"""Embeddings and ranks of small random models, saved by transformers and served by the real program, agree with it."""

import pytest

pytest.importorskip("torch")
pytest.importorskip("transformers")

from random_encoders import CASES

LIMIT = 5e-3  # on a GPU, where every activation is rounded to FP16


@pytest.mark.parametrize("case", CASES)
def test_agrees_with_transformers(case, tmp_path, capsys):
    error = case(tmp_path)
    with capsys.disabled():
        print(f"\n{case.__name__}: largest error {error:.1e}")
    assert error < LIMIT
