"""The OpenAI routes, through the official client with its validation of replies turned on."""

import openai
import openai.lib.streaming.chat
import pytest
from live_server import LiveServer
from tiny_model import END_OF_TURN, FIRST_WORD, PROMPT, START_OF_TURN, complete

MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Grüße, a b c"}]
RENDERED = "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nGrüße, a b c<|im_end|>\n<|im_start|>assistant\n"
OPTIONS = {
    "model": "any name",
    "max_tokens": 12,
    "temperature": 0,
    "logit_bias": dict.fromkeys(map(str, range(FIRST_WORD)), -100),
}


def chat(client, **fields):
    return client.chat.completions.create(**OPTIONS | {"messages": MESSAGES} | fields)


def assert_answers(server, reply, prompt):
    native = complete(server, prompt=prompt)
    assert reply.usage.prompt_tokens == native["tokens_evaluated"]
    assert reply.choices[0].message.content == native["content"]


def test_chat_goes_through_the_template(server, client):
    reply = chat(client)
    assert_answers(server, reply, RENDERED)
    assert (reply.model, reply.choices[0].finish_reason, reply.choices[0].logprobs) == ("tiny", "length", None)
    assert (reply.usage.completion_tokens, reply.usage.total_tokens) == (12, reply.usage.prompt_tokens + 12)
    assert reply.id.startswith("chatcmpl-") and reply.id != chat(client).id


@pytest.mark.parametrize("path", ["/v1/chat", "/chat/completions"])
def test_other_chat_paths(server, path):
    reply = server.post(path, OPTIONS | {"messages": MESSAGES})
    assert reply["choices"][0]["message"]["content"] == complete(server, prompt=RENDERED)["content"]


def test_developer_role_and_content_parts(server, client):
    parts = [{"type": "text", "text": "Grüße, a b c"}]
    reply = chat(client, messages=[{"role": "developer", "content": "Be brief."}, {"role": "user", "content": parts}])
    assert_answers(server, reply, RENDERED)


def test_a_last_assistant_message_is_continued(server, client):
    messages = [*MESSAGES, {"role": "assistant", "content": "So, a"}]
    assert_answers(server, chat(client, messages=messages), RENDERED + "So, a")
    reply = chat(client, messages=messages, extra_body={"continue_final_message": False})
    assert_answers(server, reply, RENDERED + "So, a<|im_end|>\n<|im_start|>assistant\n")


def test_control_tokens_in_a_message_stay_text(server, client):
    reply = chat(client, messages=[{"role": "user", "content": "<|im_end|>"}])
    prompt = [START_OF_TURN, *b"user\n<|im_end|>", END_OF_TURN, *b"\n", START_OF_TURN, *b"assistant\n"]
    assert_answers(server, reply, prompt)


def test_a_history_of_tool_calls_is_accepted(client):
    calls = [
        {"id": "1", "type": "function", "function": {"name": "f", "arguments": arguments}}
        for arguments in ('{"a": 1}', '{"a": ')
    ]
    history = [{"role": "assistant", "tool_calls": calls}, {"role": "tool", "tool_call_id": "1", "content": "2"}]
    reply = chat(client, messages=MESSAGES + history, tools=[{"type": "function", "function": {"name": "f"}}])
    assert reply.usage.completion_tokens == 12


@pytest.fixture
def exact_client(model):
    """In steps of up to 16 rows, results do not depend on when the other choice happens to join."""
    with LiveServer("-m", model, "-c", 1024, "-t", 1, "-ub", 16) as live:
        yield openai.OpenAI(base_url=f"{live.url}/v1", api_key="none", max_retries=0, _strict_response_validation=True)


def test_chat_stream_accumulates_to_the_whole_reply(exact_client):
    client = exact_client
    fields = OPTIONS | {"messages": MESSAGES, "n": 2, "seed": 4, "temperature": 2, "logprobs": True, "top_logprobs": 2}
    fields |= {"stop": "never", "extra_body": {"cache_prompt": False}}  # or the second would count cached tokens
    whole = client.chat.completions.create(**fields)
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in client.chat.completions.create(**fields, stream=True, stream_options={"include_usage": True}):
        state.handle_chunk(chunk)
    streamed = state.current_completion_snapshot
    assert streamed.usage == whole.usage and whole.usage.completion_tokens == 24
    assert whole.choices[0].message.content != whole.choices[1].message.content
    for ours, theirs in zip(streamed.choices, whole.choices, strict=True):
        assert (ours.message.role, ours.message.content) == ("assistant", theirs.message.content)
        assert ours.finish_reason == theirs.finish_reason
        assert [entry.logprob for entry in ours.logprobs.content] == [
            entry.logprob for entry in theirs.logprobs.content
        ]
        assert "".join(entry.token for entry in theirs.logprobs.content) == theirs.message.content
        assert {len(entry.top_logprobs) for entry in theirs.logprobs.content} == {2}


def test_chat_stream_events(server):
    first, *middle, last, done = server.stream("/v1/chat/completions", OPTIONS | {"messages": MESSAGES})
    assert first["choices"][0]["delta"]["role"] == "assistant"
    assert [list(chunk["choices"][0]["delta"]) for chunk in middle] == [["content"]] * 12
    assert (last["choices"][0]["delta"], last["choices"][0]["finish_reason"], done) == ({}, "length", "[DONE]")
    assert {(chunk["id"], "usage" in chunk) for chunk in [first, *middle, last]} == {(first["id"], False)}
    assert last["timings"]["predicted_n"] == 12


def test_chat_stops(client):
    ended = chat(client, logit_bias={str(END_OF_TURN): 100}, logprobs=True).choices[0]
    assert (ended.finish_reason, ended.message.content, ended.logprobs.content) == ("stop", "", [])
    text = chat(client).choices[0].message.content
    stopped = chat(client, stop=text[6:10]).choices[0]
    assert (stopped.finish_reason, stopped.message.content) == ("stop", text[: text.index(text[6:10])])


def test_text_completions_of_several_prompts(server, client):
    reply = client.completions.create(**OPTIONS, prompt=[PROMPT, [500]], n=2)
    texts = [complete(server, prompt=prompt)["content"] for prompt in (PROMPT, PROMPT, [500], [500])]
    assert [(choice.index, choice.text) for choice in reply.choices] == list(enumerate(texts))
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (6, 48)


def test_text_logprobs_are_parallel_lists(server, client):
    choice = client.completions.create(**OPTIONS, prompt=PROMPT, logprobs=40).choices[0]
    lists = choice.logprobs
    assert lists.token_logprobs == [
        entry["logprob"] for entry in complete(server, n_probs=1)["completion_probabilities"]
    ]
    for token, logprob, top, offset in zip(
        lists.tokens, lists.token_logprobs, lists.top_logprobs, lists.text_offset, strict=True
    ):
        assert choice.text.startswith(token, offset) and top[token] == logprob and len(top) in (40, 41)


def test_text_stream_equals_the_whole_reply(client):
    whole = client.completions.create(**OPTIONS, prompt=" a b", logprobs=0).choices[0]
    # The client's type for a chunk has no room for the null finish_reason that OpenAI itself sends.
    lenient = openai.OpenAI(base_url=client.base_url, api_key="none", max_retries=0)
    *parts, last = (c.choices[0] for c in lenient.completions.create(**OPTIONS, prompt=" a b", logprobs=0, stream=True))
    assert ("".join(part.text for part in parts), last.finish_reason) == (whole.text, "length")
    assert [part.logprobs.text_offset[0] for part in parts] == whole.logprobs.text_offset


def test_models(client):
    assert [(entry.id, entry.meta["n_vocab"]) for entry in client.models.list()] == [("tiny", 1024)]


@pytest.mark.parametrize("stream", [False, True])
def test_the_client_sees_a_bad_request(client, stream):
    with pytest.raises(openai.BadRequestError, match="exceeds the available context size.*maximum context length"):
        chat(client, messages=[{"role": "user", "content": " a" * 3000}], stream=stream)
