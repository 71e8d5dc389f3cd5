"""Measures how far a served model's log-probabilities are from those of transformers."""

import random
import statistics
from concurrent.futures import ThreadPoolExecutor

import torch
from live_server import NGL

NUM_STEPS, NUM_PROBS = 8, 20
# Both paths keep keys and values in 16 bits. The GPU's products round their inputs to 16 bits too.
LIMIT = 0.01 if NGL == "0" else 0.03


def random_prompts(tokens):
    """Long enough to cross pages of the cache and chunks of the delta rule, and to feel RoPE's slow pairs."""
    generator = random.Random(0)
    return [generator.choices(tokens, k=length) for length in (3, 131, 300)]


def post_all(server, prompts, banned=(), **fields):
    """Each prompt's greedy reply. The prompts are sent at once, so that steps are batched."""
    body = {"n_predict": NUM_STEPS, "n_probs": NUM_PROBS, "temperature": 0, "ignore_eos": True, "cache_prompt": False}
    body["logit_bias"] = [[token, False] for token in banned]
    with ThreadPoolExecutor(len(prompts)) as pool:
        return list(pool.map(lambda prompt: server.post("/completion", body | fields | {"prompt": prompt}), prompts))


def complete_all(server, prompts, banned=()):
    return [reply["completion_probabilities"] for reply in post_all(server, prompts, banned)]


def position_errors(model, prompts, completions):
    """For each position, the mean absolute error over the tokens that either side ranks first, or the server lists."""
    errors = []
    for prompt, positions in zip(prompts, completions, strict=True):
        assert len(positions) == NUM_STEPS
        tokens = prompt + [position["id"] for position in positions[:-1]]
        with torch.no_grad():
            rows = model(torch.tensor([tokens]), use_cache=False).logits[0, -NUM_STEPS:].log_softmax(-1)
        for row, position in zip(rows, positions, strict=True):
            served = {entry["id"]: entry["logprob"] for entry in position["top_logprobs"]}
            assert len(served) == NUM_PROBS
            served.setdefault(int(row.argmax()), min(served.values()))
            errors.append(statistics.mean(abs(logprob - float(row[token])) for token, logprob in served.items()))
    return sorted(errors)


def in_8_bits(values):
    """As the CPU's quantised products read their inputs."""
    groups = values.unflatten(-1, (-1, 32))
    scales = groups.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
    return ((groups / scales).round() * scales).flatten(-2)


def check_agreement(name, errors, capsys, limit=LIMIT, has_router=False):
    """A near-tie in a router may fall the other way, which moves a few positions a long way."""
    median, worst = statistics.median(errors), errors[-1]
    with capsys.disabled():
        print(f"\n{name}: {len(errors)} positions, median error {median:.5f}, worst {worst:.5f}", end=" ")
    assert median <= limit
    assert (errors[len(errors) * 9 // 10] if has_router else worst) <= 4 * limit
