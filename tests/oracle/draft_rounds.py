"""Acceptance of greedy drafts: as a server reports it, and as PyTorch works it out for the same text."""

import functools
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch
from draft_training import write_texts


@dataclass(frozen=True)
class Workload:
    prompt_lengths: tuple
    num_tokens: int

    def prompts(self):
        texts = write_texts(len(self.prompt_lengths), max(self.prompt_lengths), seed=3)
        return [text[:length].tolist() for text, length in zip(texts, self.prompt_lengths, strict=True)]


# Short answers weigh the first rounds, which are those that read the prompt's rows.
WORKLOADS = {"short": Workload(tuple(range(8, 40)), 24), "long": Workload((600, 1025, 1500), 96)}


@dataclass(frozen=True)
class Tally:
    num_accepted: int = 0
    num_drafted: int = 0

    def __str__(self):
        return f"{self.num_accepted}/{self.num_drafted} = {self.rate:.3f}"

    @property
    def rate(self):
        return self.num_accepted / self.num_drafted


def total(tallies):
    return Tally(sum(tally.num_accepted for tally in tallies), sum(tally.num_drafted for tally in tallies))


def complete(server, workload, num_clients=1):
    """Each prompt's greedy answer, and the server's own count of its drafts."""
    body = {"n_predict": workload.num_tokens, "temperature": 0, "cache_prompt": False, "return_tokens": True}
    with ThreadPoolExecutor(num_clients) as pool:
        replies = list(
            pool.map(lambda prompt: server.post("/completion", body | {"prompt": prompt}), workload.prompts())
        )
    timings = [reply["timings"] for reply in replies]
    tallies = [Tally(timing.get("draft_n_accepted", 0), timing.get("draft_n", 0)) for timing in timings]
    return [reply["tokens"] for reply in replies], tallies


def simulate(draft, text, prompt_length, max_drafts):
    """The rounds that write `text` after its prompt. `draft(anchors, previous)` gives logits.

    A draft counts only while those before it were right, so the text itself can stand in for them.
    """

    @functools.cache
    def num_right(num_drafts, first_anchor):
        anchors = torch.arange(first_anchor, len(text) - num_drafts)
        rows = anchors[:, None] + torch.arange(num_drafts)
        guesses = draft(anchors[None], text[rows][None])[0].argmax(-1)
        return dict(zip(anchors.tolist(), (guesses == text[rows + 1]).cumprod(-1).sum(-1).tolist(), strict=True))

    rounds, anchor = [], prompt_length
    # A round yields one token more than it accepts, so the last rounds draft less.
    while (num_drafts := min(max_drafts, len(text) - anchor - 2)) > 0:
        num_accepted = num_right(num_drafts, prompt_length if num_drafts == max_drafts else anchor)[anchor]
        rounds.append(Tally(num_accepted, num_drafts))
        anchor += num_accepted + 1
    return total(rounds)
