"""lm-evaluation-harness scores a multiple-choice task through the server as it does through transformers.

OUTRIDER_REAL_MODEL names a folder that holds the model, for a machine without a network.
"""

import os

import huggingface_hub
import pytest
from live_server import LiveServer

lm_eval, datasets = pytest.importorskip("lm_eval"), pytest.importorskip("datasets")
tasks = pytest.importorskip("lm_eval.tasks")

REPO = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Of a whole answer. transformers computes in FP32, and the server rounds to FP16 in places.
MAX_LOGLIKELIHOOD_ERROR = 0.05
# The first answer is the right one.
QUESTIONS = [
    ("The capital of France is", ["Paris", "Rome", "a small fish"]),
    ("Water freezes at zero degrees", ["Celsius", "Fahrenheit", "of separation"]),
    ("The largest planet in the solar system is", ["Jupiter", "Mars", "the Moon"]),
    ("A spider has", ["eight legs", "six legs", "two wings"]),
    ("Seventeen times three is", ["51", "41", "34"]),
    ("The chemical symbol for tungsten is", ["W", "Tu", "Tg"]),
    ("In German, the city of Cologne is called", ["Köln", "München", "Zürich"]),
    ("The opposite of cold is", ["hot", "wet", "colder"]),
    ("Romeo and Juliet was written by", ["William Shakespeare", "Charles Dickens", "Jane Austen"]),
    ("The capital of Australia is", ["Canberra", "Sydney", "Melbourne"]),
    ("Plants make their food by", ["photosynthesis", "digestion", "evaporation"]),
    ("The square root of 169 is", ["13", "12", "14"]),
]


@pytest.fixture(scope="module")
def folder():
    try:
        return os.environ.get("OUTRIDER_REAL_MODEL") or huggingface_hub.snapshot_download(
            REPO, allow_patterns=["*.json", "model.safetensors"]
        )
    except Exception as error:
        pytest.skip(f"{REPO} is neither cached nor reachable: {error}")


def evaluate(model, /, **model_args):
    """The accuracies, and (log-likelihood, whether it is the greedy continuation) for every answer."""
    rows = [{"question": question, "answers": answers, "label": 0} for question, answers in QUESTIONS]
    task = {
        "task": "facts",
        "custom_dataset": lambda **_: datasets.DatasetDict(test=datasets.Dataset.from_list(rows)),
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "answers",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    }
    manager = tasks.TaskManager(include_defaults=False)
    results = lm_eval.simple_evaluate(model, model_args, tasks=[task], task_manager=manager, bootstrap_iters=0)
    accuracies = [results["results"]["facts"][f"{metric},none"] for metric in ("acc", "acc_norm")]
    return accuracies, [answer for sample in results["samples"]["facts"] for answer in sample["filtered_resps"]]


def test_scores_equal_those_through_transformers(folder, capsys):
    with LiveServer("-m", folder, "-c", 2048, "-np", 4) as server:
        url = f"{server.url}/v1/completions"
        accuracies, answers = evaluate("local-completions", base_url=url, model=folder, tokenizer=folder, batch_size=12)
    expected_accuracies, expected = evaluate("hf", pretrained=folder, dtype="float32", device="cpu", batch_size=12)
    errors = [abs(ours - theirs) for (ours, _), (theirs, _) in zip(answers, expected, strict=True)]
    with capsys.disabled():
        print(f"\nacc, acc_norm: {accuracies}, and {expected_accuracies} through transformers")
        print(f"{len(errors)} log-likelihoods: mean error {sum(errors) / len(errors):.5f}, largest {max(errors):.5f}")
    assert len(errors) == 3 * len(QUESTIONS) and max(errors) < MAX_LOGLIKELIHOOD_ERROR
    assert [is_greedy for _, is_greedy in answers] == [is_greedy for _, is_greedy in expected]
    assert accuracies == expected_accuracies and accuracies[0] > 1 / 3
