"""The drafters agree with PyTorch's. Verification hides a wrong drafter, so their own results are compared.

The first run trains for about two minutes on one core, or for seconds on a GPU. OUTRIDER_TRAINED names a folder that
keeps the result.
"""

import functools
import os
import statistics
from dataclasses import dataclass, replace
from pathlib import Path

import pytest

pytest.importorskip("torch")

import torch
from draft_driver import CHUNK_ROWS, LOGIT_LIMIT, run_driver
from draft_networks import Network
from draft_rounds import WORKLOADS, Tally, complete, simulate, total
from draft_training import trained_networks, write_texts
from draft_weights import (
    EXPERTS,
    attention_keys,
    new_block_drafter,
    new_mtp_head,
    new_target,
    write_drafter,
    write_target,
)
from live_server import LiveServer

# A near-tie that falls the other way moves the rounds after it.
ACCEPTANCE_LIMIT = 0.02
# Some mistakes leave the rate much as it was, but change which drafts are right.
MIN_SHARE_EQUAL = 0.85
ACCEPTANCE_FLOOR, ACCEPTANCE_CEILING = 0.4, 0.9
NUM_CLIENTS = 4
# An anchor just before, at and after the end of a chunk, and after several chunks.
PROMPT_LENGTHS = (2, 9, 40, CHUNK_ROWS, CHUNK_ROWS + 1, CHUNK_ROWS + 2, 131, 300, 700)
WINDOW = {"attention.sliding_window": 24, "attention.sliding_window_pattern": [True, False]}
SCALES = {"embedding_scale": 3.0, "attention.scale": 0.2, "attention.value_scale": 0.7}
YARN = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.scaling.original_context_length": 2048}


@dataclass
class Pair:
    target: Network
    drafter: Network
    target_path: Path
    draft_path: Path | None  # None: embedded in the target
    num_drafts: int


# name: (target's file, draft file, drafter, number of drafts)
TRAINED = {
    "mtp": ("target.gguf", "mtp-target.gguf", "mtp", 3),
    "mtp-embedded": ("target-with-mtp.gguf", None, "mtp", 3),
    "dspark": ("target.gguf", "dspark-target.gguf", "dspark", 5),
    "dspark-part-block": ("target.gguf", "dspark-target.gguf", "dspark", 3),
}
# name: (the drafter for a target, number of drafts)
UNTRAINED = {
    "mtp-moe": (new_mtp_head, 4),
    "mtp-own-vocabulary": (lambda target: new_mtp_head(target, has_own_vocabulary=True, has_own_norm=False), 4),
    "dspark-moe": (lambda _: new_block_drafter({"target_layers": [3, 0, 2]}), 5),
    "dspark-reduced-vocabulary": (lambda _: new_block_drafter(reduced_size=160), 5),
    "dspark-window": (lambda _: new_block_drafter(WINDOW), 5),
    "dspark-after-anchor": (lambda _: new_block_drafter({"sample_from_anchor": False}), 4),
    "dspark-causal": (lambda _: new_block_drafter(WINDOW | {"attention.causal": True}), 5),
    "dspark-scales": (lambda _: new_block_drafter(SCALES), 5),
    "dspark-yarn": (lambda _: new_block_drafter(YARN | {"rope.dimension_sections": [32, 0, 0, 0]}), 5),
    "dflash": (lambda _: new_block_drafter(attention_keys(3, 1, 128, 1e6), has_markov_head=False), 4),
}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = Path(os.environ.get("OUTRIDER_TRAINED") or tmp_path_factory.mktemp("trained"))
    networks = trained_networks(folder)
    return {
        name: Pair(networks["target"], networks[drafter], folder / target, draft and folder / draft, num_drafts)
        for name, (target, draft, drafter, num_drafts) in TRAINED.items()
    }


def untrained_pair(name, folder):
    torch.manual_seed(0)
    target = new_target(EXPERTS) if name.endswith("moe") else new_target()
    make_drafter, num_drafts = UNTRAINED[name]
    drafter = make_drafter(target)
    paths = write_target(folder / "target.gguf", target), write_drafter(folder / "draft.gguf", target, drafter)
    return Pair(target, drafter, *paths, num_drafts)


@pytest.fixture
def report(capsys):
    def write(line):
        with capsys.disabled():
            print(f"\n{line}", end=" ")

    return write


# Mistakes that an implementation might make, as changes to what PyTorch's drafter is given. Each check is repeated
# with them, to show that it would notice.


def with_rows(states, change):
    return replace(states, residuals=change(states.residuals), final=change(states.final))


def rows_one_late(states, _):
    return with_rows(states, lambda rows: rows.roll(1, 1))


def prompt_rows_missing(states, prompt_length):
    """The last row stays, as it does where only rows with logits are tapped."""
    return with_rows(states, lambda rows: rows.index_fill(1, torch.arange(prompt_length - 1), 0))


def taps_one_block_early(states, _):
    return replace(states, residuals=states.residuals.roll(1, 2), final=states.residuals[:, :, -1])


def taps_from_wrong_end(states, _):
    return replace(states, residuals=states.residuals.flip(2), final=states.residuals[:, :, 0])


MISTAKES = (rows_one_late, prompt_rows_missing, taps_from_wrong_end)
# Neighbouring blocks hold much the same, so only logits show this one for sure.
SLIGHT_MISTAKES = (taps_one_block_early,)


def draft_errors(pair, all_states, answers):
    """For each draft, the mean absolute error of its logits and the error of its confidence, both sorted."""
    logit_errors, confidence_errors = [], []
    for states, answer in zip(all_states, answers, strict=True):
        anchor = states.tokens.shape[1] - 1
        previous = torch.tensor([[[states.tokens[0, anchor], *answer["tokens"][:-1]]]])
        logits, confidences = pair.drafter.draft(pair.target, states, torch.tensor([[anchor]]), previous)
        ids = pair.drafter.weights.get("d2t", torch.arange(logits.shape[-1]))
        ours, logits = torch.tensor(answer["logits"]), logits[0, 0][:, ids]
        assert ours.shape == (pair.num_drafts, len(ids))
        assert answer["tokens"] == ids[ours.argmax(-1)].tolist()
        # Without a head of its own, a draft's confidence is its share among the best ten.
        confidences = logits.topk(10).values.softmax(-1)[:, 0] if confidences is None else confidences[0, 0]
        logit_errors += (ours - logits).abs().mean(-1).tolist()
        confidence_errors += (torch.tensor(answer["confidences"]) - confidences).abs().tolist()
    return sorted(logit_errors), sorted(confidence_errors)


@pytest.mark.parametrize("name", [*TRAINED, *UNTRAINED])
def test_draft_logits_and_confidences(name, request, tmp_path, report):
    pair = request.getfixturevalue("trained")[name] if name in TRAINED else untrained_pair(name, tmp_path)
    texts = write_texts(len(PROMPT_LENGTHS), max(PROMPT_LENGTHS), seed=4)
    prompts = [text[:length] for text, length in zip(texts, PROMPT_LENGTHS, strict=True)]
    answers = run_driver(pair.target_path, pair.draft_path, pair.num_drafts, [prompt.tolist() for prompt in prompts])
    all_states = [pair.target.run(prompt[None]) for prompt in prompts]

    logit_errors, confidence_errors = draft_errors(pair, all_states, answers)
    mistaken = {}
    for mistake in MISTAKES + SLIGHT_MISTAKES:
        wrong_states = [mistake(states, states.tokens.shape[1] - 1) for states in all_states]
        mistaken[mistake.__name__] = statistics.median(draft_errors(pair, wrong_states, answers)[0])
    report(
        f"{name}: {len(logit_errors)} drafts, logit error median {statistics.median(logit_errors):.5f}, "
        f"worst {logit_errors[-1]:.5f}, confidence error worst {confidence_errors[-1]:.5f}; "
        f"with the mildest mistake, median {min(mistaken.values()):.3f}"
    )
    # A near-tie in a router may fall the other way, which moves one prompt's drafts a long way.
    worst = -1 - (pair.num_drafts if name.endswith("moe") else 0)
    assert statistics.median(logit_errors) <= LOGIT_LIMIT
    assert logit_errors[worst] <= 4 * LOGIT_LIMIT
    assert confidence_errors[worst] <= 2 * LOGIT_LIMIT
    assert min(mistaken.values()) > 2 * LOGIT_LIMIT, mistaken


def serve(pair, is_drafting=True):
    flags = ["--spec-policy", "fixed", "--spec-draft-n-max", pair.num_drafts]
    flags += ["-md", pair.draft_path] if pair.draft_path else []
    flags = flags if is_drafting else ["--spec-type", "none"]
    return LiveServer("-m", pair.target_path, "-c", 8192, "-np", NUM_CLIENTS, "-ub", 256, *flags)


def complete_workloads(server):
    return {name: complete(server, workload) for name, workload in WORKLOADS.items()}


def run_target(pair, workload, answers):
    """For each prompt: its length, its answer, and PyTorch's states of the two."""
    return [
        (len(prompt), answer, pair.target.run(torch.tensor([prompt + answer])))
        for prompt, answer in zip(WORKLOADS[workload].prompts(), answers, strict=True)
    ]


@pytest.fixture(scope="module")
def plain_texts(trained):
    pair, texts = trained["mtp"], {}
    with serve(pair, is_drafting=False) as server:
        served = complete_workloads(server)
    for name, (answers, tallies) in served.items():
        assert total(tallies) == Tally()
        texts[name] = run_target(pair, name, answers)
    return texts


@pytest.mark.parametrize("workload", WORKLOADS)
def test_plain_text_is_pytorchs(workload, trained, plain_texts):
    for prompt_length, answer, states in plain_texts[workload]:
        assert len(answer) == WORKLOADS[workload].num_tokens
        logits = trained["mtp"].target.logits(states.final[0, prompt_length - 1 : -1])
        assert (logits.amax(-1) - logits[range(len(answer)), answer]).max() <= 2 * LOGIT_LIMIT


def simulate_all(pair, texts, mistake=lambda states, _: states):
    def draft(states, anchors, previous):
        return pair.drafter.draft(pair.target, states, anchors, previous)[0]

    return [
        simulate(functools.partial(draft, mistake(states, length)), states.tokens[0], length, pair.num_drafts)
        for length, _, states in texts
    ]


def share_equal(ours, theirs):
    return statistics.mean(one == other for one, other in zip(ours, theirs, strict=True))


@pytest.mark.parametrize("name", TRAINED)
def test_acceptance_and_text(name, trained, plain_texts, report):
    pair = trained[name]
    with serve(pair) as server:
        served = complete_workloads(server)
    shares = {}
    for workload, (answers, ours) in served.items():
        expected = simulate_all(pair, plain_texts[workload])
        shares[workload] = share_equal(ours, expected)
        report(
            f"{name}, {workload} prompts: accepted {total(ours)}, PyTorch {total(expected)}, "
            f"the same counts for {shares[workload]:.0%} of prompts"
        )
        assert answers == [answer for _, answer, _ in plain_texts[workload]]
        assert abs(total(ours).rate - total(expected).rate) <= ACCEPTANCE_LIMIT
        assert ACCEPTANCE_FLOOR <= total(ours).rate <= ACCEPTANCE_CEILING
    assert shares["short"] >= MIN_SHARE_EQUAL

    for mistake in MISTAKES:
        mistaken = simulate_all(pair, plain_texts["short"], mistake)
        share = share_equal(served["short"][1], mistaken)
        report(f"  with {mistake.__name__}: PyTorch {total(mistaken)}, the same counts for {share:.0%}")
        assert share < MIN_SHARE_EQUAL


@pytest.mark.parametrize("name", ["mtp", "dspark"])
def test_acceptance_in_batches(name, trained, report):
    """Several sequences draft at once, beside others' prompts, and slots are used again."""
    pair = trained[name]
    with serve(pair) as server:
        answers, ours = complete(server, WORKLOADS["short"], NUM_CLIENTS)
    expected = simulate_all(pair, run_target(pair, "short", answers))
    share = share_equal(ours, expected)
    report(
        f"{name}, {NUM_CLIENTS} clients: accepted {total(ours)}, PyTorch {total(expected)}, "
        f"the same counts for {share:.0%} of prompts"
    )
    assert abs(total(ours).rate - total(expected).rate) <= ACCEPTANCE_LIMIT
    assert share >= MIN_SHARE_EQUAL
