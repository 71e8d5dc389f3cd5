"""The prompts and the arithmetic of /v1/systemone, as docs/api.md gives them, for tests to compare with."""

import math
import string


def options_of(question):
    """Each option's name, its label, and its line in the prompt (or None)."""
    criteria = question.get("criteria") or {}
    if question["type"] == "noul":
        labels = {"true": "Yes", "false": "No"}
        return [(key, label, criteria.get(key) and f"{label}: {criteria[key]}") for key, label in labels.items()]
    if question["type"] == "score":
        texts = {str(level): text for level, text in enumerate(criteria)}
    else:
        texts = {name: f"{name}: {text}" if text else name for name, text in criteria.items()}
    numbers = [str(i + 1).zfill(len(str(len(texts)))) for i in range(len(texts))]
    labels = string.ascii_uppercase if len(texts) <= 26 else numbers
    return [(name, label, f"{label}. {text}") for (name, text), label in zip(texts.items(), labels, strict=False)]


def user_message(state, question):
    options = options_of(question)
    kind = "letter" if len(options) <= 26 else "number"
    form = "Yes or No" if question["type"] == "noul" else f"the {kind} of the best option"
    lines = [f"Question: {question['instructions']}", *filter(None, (line for _, _, line in options))]
    return "\n".join([state, "", *lines, f"Answer with {form}, and nothing else."])


def label_probabilities(labels, logits_after, path=()):
    """`labels` maps names to tuples of tokens, and `logits_after(path, tokens)` scores those that may come next."""
    if len(labels) == 1:
        return dict.fromkeys(labels, 1.0)
    tokens = sorted({label[len(path)] for label in labels.values()})
    logits = logits_after(path, tokens) if len(tokens) > 1 else [0]
    weights = [math.exp(logit - max(logits)) for logit in logits]
    result = {}
    for token, weight in zip(tokens, weights, strict=True):
        later = {name: label for name, label in labels.items() if label[len(path)] == token}
        shares = label_probabilities(later, logits_after, (*path, token))
        result |= {name: share * weight / sum(weights) for name, share in shares.items()}
    return result


def probabilities_in(answer):
    return (
        {"true": answer["noul"], "false": 1 - answer["noul"]} if answer["type"] == "noul" else answer["probabilities"]
    )
