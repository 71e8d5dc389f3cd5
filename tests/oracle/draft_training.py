"""Trains a tiny target, an MTP head and a DSpark drafter, and writes them as GGUF.

    PYTHONPATH=tools python tests/oracle/draft_training.py FOLDER

The language has 64 words in 8 groups. The last word sets the next one's group, and the word LAG places back sets
which member it is, so a drafter has to find one exact row of its context. After some words the group is a toss-up,
where the target's greedy choice hangs on its whole context and no drafter can always be right.
"""

import hashlib
import sys
import time
from pathlib import Path

import torch
from draft_networks import States, rows_at
from draft_weights import new_block_drafter, new_mtp_head, new_target, write_drafter, write_target
from make_model import FIRST_WORD
from torch.nn import functional

NUM_GROUPS, GROUP_SIZE, LAG = 8, 8, 4
NUM_WORDS = NUM_GROUPS * GROUP_SIZE
TOSS_UP_SHARE, NOISE_SHARE = 0.3, 0.05
TEXT_LENGTH, NUM_TEXTS, NUM_ANCHORS = 1024, 16, 64
TARGET_STEPS, DRAFTER_STEPS = 120, 300


def write_texts(num_texts, length, seed):
    """Tokens [num_texts, length] of the language."""
    generator = torch.Generator().manual_seed(0)
    groups, members = (torch.randperm(NUM_WORDS, generator=generator) % n for n in (NUM_GROUPS, GROUP_SIZE))
    is_toss_up = torch.randperm(NUM_WORDS, generator=generator) < TOSS_UP_SHARE * NUM_WORDS
    generator.manual_seed(seed)
    words = torch.randint(NUM_WORDS, (length, num_texts), generator=generator)
    tosses = torch.randint(NUM_GROUPS, words.shape, generator=generator)
    is_noise = torch.rand(words.shape, generator=generator) < NOISE_SHARE
    for i in range(LAG, length):
        group = torch.where(is_toss_up[words[i - 1]], tosses[i], groups[words[i - 1]])
        words[i] = torch.where(is_noise[i], words[i], group * GROUP_SIZE + members[words[i - LAG]])
    return FIRST_WORD + words.T


def move(network, device):
    network.weights = {name: tensor.detach().to(device) for name, tensor in network.weights.items()}


def fit(name, network, loss_at, num_steps, rate):
    start = time.monotonic()
    # ssm_a stays as it is, since it has to be negative.
    trained = [tensor.requires_grad_() for key, tensor in network.weights.items() if not key.endswith("ssm_a")]
    optimizer = torch.optim.Adam(trained, betas=(0.9, 0.95), fused=True)
    for step in range(num_steps):
        optimizer.param_groups[0]["lr"] = rate * min((step + 1) / 10, 1, 2 * (1 - step / num_steps))
        optimizer.zero_grad()
        loss = loss_at(step)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
    move(network, loss.device)
    print(f"{name}: loss {loss.item():.3f} after {num_steps} steps, {time.monotonic() - start:.1f} s", flush=True)


def train_target(target, device):
    batches = write_texts(TARGET_STEPS * 8, 65, seed=1).to(device).split(8)

    def loss_at(step):
        logits = target.logits(target.run(batches[step][:, :-1]).final)
        return functional.cross_entropy(logits.mT, batches[step][:, 1:])

    fit("target", target, loss_at, TARGET_STEPS, 2e-3)


def draw_batch(corpus, step, num_drafts):
    """Stretches of the corpus and anchors in them. Short ones first: among few rows the right one is soon found."""
    is_long = step > DRAFTER_STEPS // 2 and step % 2 == 0
    num_stretches, length = (1, TEXT_LENGTH) if is_long else (16, 16)
    device = corpus.tokens.device
    texts = torch.randint(NUM_TEXTS, (num_stretches, 1)).to(device)
    rows = (torch.randint(TEXT_LENGTH - length + 1, (num_stretches, 1)) + torch.arange(length)).to(device)
    anchors = torch.randint(LAG, length - num_drafts + 1, (num_stretches, NUM_ANCHORS // num_stretches))
    return States(*(part[texts, rows] for part in vars(corpus).values())), anchors.to(device)


def train_drafter(name, drafter, target, corpus, num_drafts):
    """Against the target's distribution; the confidence head learns how much of it the draft's shares."""

    def loss_at(step):
        states, anchors = draw_batch(corpus, step, num_drafts)
        rows = anchors[..., None] + torch.arange(num_drafts, device=anchors.device)
        teacher = target.logits(rows_at(states.final, rows)).softmax(-1)
        logits, confidences = drafter.draft(target, states, anchors, rows_at(states.tokens, rows))
        loss = functional.cross_entropy(logits.flatten(0, 2), teacher.flatten(0, 2))
        if confidences is None:
            return loss
        overlap = torch.minimum(logits.detach().softmax(-1), teacher).sum(-1).clamp(max=1)
        return loss + functional.binary_cross_entropy(confidences, overlap)

    fit(name, drafter, loss_at, DRAFTER_STEPS, 2e-3)


def train(networks):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    for network in networks.values():
        move(network, device)
    target = networks["target"]
    train_target(target, device)
    corpus = target.run(write_texts(NUM_TEXTS, TEXT_LENGTH, seed=2).to(device))
    train_drafter("mtp", networks["mtp"], target, corpus, 3)
    train_drafter("dspark", networks["dspark"], target, corpus, networks["dspark"].keys["block_size"])
    for network in networks.values():
        move(network, "cpu")


def trained_networks(folder):
    """The networks by name, with their GGUF files in `folder`. Trains unless the folder has these sources' result."""
    sources = (Path(__file__).with_name(f"draft_{part}.py") for part in ("networks", "weights", "training"))
    saved = folder / f"weights-{hashlib.sha256(b''.join(map(Path.read_bytes, sources))).hexdigest()[:12]}.pt"
    torch.manual_seed(0)
    target = new_target()
    networks = {"target": target, "mtp": new_mtp_head(target), "dspark": new_block_drafter()}
    if saved.exists():
        for name, weights in torch.load(saved).items():
            networks[name].weights = weights
    else:
        train(networks)
        folder.mkdir(parents=True, exist_ok=True)
        torch.save({name: network.weights for name, network in networks.items()}, saved)
    write_target(folder / "target.gguf", target)
    write_target(folder / "target-with-mtp.gguf", target, networks["mtp"])
    for name in ("mtp", "dspark"):
        write_drafter(folder / f"{name}-target.gguf", target, networks[name])
    return networks


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    trained_networks(Path(sys.argv[1]))
