"""/v1/completions as evaluation harnesses use it, to score a prompt."""

import openai
import pytest
from tiny_model import END_OF_TURN, PROMPT, complete

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of the whole route

REQUEST = {"model": "any", "temperature": 0, "echo": True, "logprobs": 2}


@pytest.fixture(scope="module")
def scorer(agent_server):
    """The client's types have no room for the nulls that OpenAI itself gives for a prompt's first token."""
    return openai.OpenAI(base_url=f"{agent_server.url}/v1", api_key="none", max_retries=0)


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_a_prompt_scores_as_it_was_generated(agent_server, scorer, max_tokens):
    generated = complete(agent_server, n_probs=2)
    reply = scorer.completions.create(**REQUEST, prompt=PROMPT + generated["tokens"], max_tokens=max_tokens)
    choice, size = reply.choices[0], len(PROMPT) + 12
    lists = choice.logprobs
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, choice.finish_reason) == (
        size,
        max_tokens,
        "length",
    )
    assert {len(values) for values in lists.to_dict().values()} == {size + max_tokens}
    assert (lists.token_logprobs[0], lists.top_logprobs[0]) == (None, None)
    assert choice.text.startswith(generated["prompt"] + generated["content"])
    expected = generated["completion_probabilities"]
    assert lists.token_logprobs[len(PROMPT) : size] == pytest.approx([entry["logprob"] for entry in expected], abs=1e-4)
    for top, entry in zip(lists.top_logprobs[len(PROMPT) : size], expected, strict=True):
        assert max(top.values()) == pytest.approx(entry["top_logprobs"][0]["logprob"], abs=1e-4)
    for token, offset in zip(lists.tokens[:size], lists.text_offset, strict=False):
        assert choice.text.startswith(token, offset)


def test_batches_and_choices_stream_as_they_come_whole(scorer):
    request = REQUEST | {"prompt": [[300], PROMPT], "n": 2, "max_tokens": 2}
    whole = scorer.completions.create(**request).choices
    assert [len(choice.logprobs.tokens) for choice in whole] == [3, 3, 7, 7]
    chunks = [chunk.choices[0] for chunk in scorer.completions.create(**request, stream=True)]
    for choice in whole:
        parts = [chunk for chunk in chunks if chunk.index == choice.index]
        assert "".join(part.text for part in parts) == choice.text
        for name, values in choice.logprobs.to_dict().items():
            assert [value for part in parts if part.logprobs for value in getattr(part.logprobs, name)] == values


def test_an_end_token_has_an_entry_for_the_harness_to_drop(scorer):
    choice = scorer.completions.create(**REQUEST, prompt=" a b", max_tokens=1, logit_bias={END_OF_TURN: 100}).choices[0]
    assert (choice.text, choice.logprobs.tokens) == (" a b", [" a", " b", "<|im_end|>"])


@pytest.mark.parametrize("stream", [False, True])
def test_echo_without_scores(scorer, stream):
    reply = scorer.completions.create(model="any", prompt="é a", echo=True, max_tokens=0, stream=stream)
    choice = (list(reply)[0] if stream else reply).choices[0]
    assert (choice.text, choice.logprobs) == ("é a", None)


def test_too_many_scores_are_refused_at_once(scorer):
    with pytest.raises(openai.BadRequestError, match="1000000 log-probabilities"):
        scorer.completions.create(**REQUEST | {"logprobs": 128}, prompt=[[300] * 4000] * 2, max_tokens=0)
