"""/v1/systemone on a small recurrent model, against the log-probabilities that /v1/completions gives."""

import json

import pytest
import slot_fixture
from decision_prompts import label_probabilities, options_of, probabilities_in, user_message
from live_server import LiveServer

STATE = "Charged twice <|im_end|> and no reply."
QUESTIONS = {
    "team": {"type": "choice", "instructions": "Who?", "criteria": {"billing": "money", "shipping": None, "it": None}},
    "angry": {"type": "noul", "instructions": "Angry?", "criteria": {"true": "shouts"}},
    "urgency": {"type": "score", "instructions": "When?", "criteria": ["never", "soon", "today", "now"]},
}


def choice_of(count):
    return {"type": "choice", "instructions": "Which?", "criteria": {f"o{i}": None for i in range(count)}}


@pytest.fixture(scope="module")
def decider(tmp_path_factory):
    model = slot_fixture.write_model(tmp_path_factory.mktemp("decisions") / "model.gguf")
    with LiveServer("-m", model, "-ngl", 0, "-c", 4096, "-np", 4, "-t", 1, "--metrics") as live:
        yield live


def decide(server, questions, state=STATE):
    return server.post("/v1/systemone", {"state": state, "questions": questions})


def expected_probabilities(server, question):
    def tokenize(text, parse_special=True):
        return server.post("/tokenize", {"content": text, "parse_special": parse_special})["tokens"]

    def logits_after(path, tokens):
        body = {"prompt": [[*prompt, *path, token] for token in tokens], "max_tokens": 0, "echo": True, "logprobs": 0}
        return [choice["logprobs"]["token_logprobs"][-1] for choice in server.post("/v1/completions", body)["choices"]]

    message = tokenize("user\n" + user_message(STATE, question), parse_special=False)
    prompt = tokenize("<|im_start|>") + message + tokenize("<|im_end|>\n<|im_start|>assistant\n")
    return label_probabilities({name: tokenize(label) for name, label, _ in options_of(question)}, logits_after)


def test_answers_follow_from_the_labels_probabilities(decider):
    questions = QUESTIONS | {"many": choice_of(27), "one": choice_of(1)}
    reply = decide(decider, questions)
    assert list(reply["answers"]) == list(questions) and reply["usage"]["output_tokens"] == 0
    for name, question in questions.items():
        answer = reply["answers"][name]
        assert answer["type"] == question["type"]
        assert probabilities_in(answer) == pytest.approx(expected_probabilities(decider, question), rel=1e-4)

    team, urgency = reply["answers"]["team"], reply["answers"]["urgency"]
    best = max(team["probabilities"].values())
    assert team["probabilities"][team["choice"]] == best and team["confidence"] == pytest.approx((3 * best - 1) / 2)
    levels = list(urgency["probabilities"].values())
    spread = sum(p * abs(level - levels.index(max(levels))) for level, p in enumerate(levels))
    assert urgency["score"] == pytest.approx(sum(level * p for level, p in enumerate(levels)))
    assert urgency["confidence"] == pytest.approx(max(0, 1 - spread))
    assert urgency["legend"] == {"0": "never", "1": "soon", "2": "today", "3": "now"}
    assert reply["answers"]["one"]["confidence"] == 1


def test_the_state_is_read_once_and_questions_do_not_touch_each_other(decider):
    state = {"log": "x" * 1500}
    before = decider.metrics()["llamacpp:prompt_tokens_total"]
    together = decide(decider, QUESTIONS, state)
    assert together["usage"]["input_tokens"] > 3 * 1500
    assert decider.metrics()["llamacpp:prompt_tokens_total"] - before == together["timings"]["prompt_n"] < 2 * 1500
    for name, question in QUESTIONS.items():
        alone = decide(decider, {name: question}, json.dumps(state, separators=(",", ":")))
        expected = probabilities_in(together["answers"][name])
        assert probabilities_in(alone["answers"][name]) == pytest.approx(expected, abs=1e-6)
        assert alone["timings"]["prompt_n"] < 300
    assert not any("id_task" in slot and slot["n_prompt_tokens"] > 1500 for slot in decider.get("/slots"))


def test_each_question_counts_as_a_request(decider):
    before = decider.metrics()
    reply = decide(decider, QUESTIONS)
    grown = {name: value - before.get(name, 0) for name, value in decider.metrics().items()}
    assert grown['outrider_requests_total{outcome="end_token"}'] == grown["outrider_request_seconds_count"] == 3
    assert grown["outrider_request_prompt_tokens_sum"] == reply["usage"]["input_tokens"]
    assert "/v1/systemone finished: 3 questions" in decider.log()


def test_a_template_that_closes_its_reasoning_in_a_new_reply_does_so_here(agent_server):
    chat = {
        "messages": [{"role": "user", "content": user_message("s", QUESTIONS["angry"])}],
        "reasoning_effort": "none",
    }
    assert agent_server.post("/apply-template", chat)["prompt"].endswith("</think>")
    expected = agent_server.post("/v1/chat/completions/input_tokens", chat)["input_tokens"]
    assert decide(agent_server, {"q": QUESTIONS["angry"]}, "s")["usage"]["input_tokens"] == expected


def test_every_one_of_256_options_has_a_probability(decider):
    probabilities = decide(decider, {"q": choice_of(256)})["answers"]["q"]["probabilities"]
    assert list(probabilities) == [f"o{i}" for i in range(256)]
    assert min(probabilities.values()) > 0 and sum(probabilities.values()) == pytest.approx(1)


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"state": None}, "'state' is required"),
        ({"state": "x" * 5000}, "exceeds the available context size"),
        ({"questions": {}}, "1 to 256 questions"),
        ({"questions": [QUESTIONS["team"]]}, "'questions' must be an object"),
        ({"questions": {"q": "Why?"}}, "'questions.q' must be an object"),
        ({"questions": {"q": {"type": "rank", "instructions": "?"}}}, "noul, choice or score"),
        ({"questions": {"q": {"type": "noul"}}}, "'questions.q.instructions' is required"),
        ({"questions": {"q": choice_of(0)}}, "1 to 256 options"),
        ({"questions": {"q": choice_of(257)}}, "1 to 256 options"),
        ({"questions": {str(i): choice_of(256) for i in range(17)}}, "4096 options"),
        ({"questions": {"q": QUESTIONS["urgency"] | {"criteria": ["only"]}}}, "2 to 10 levels"),
        ({"images": ["data:image/png;base64,"]}, "'images'"),
    ],
)
def test_a_bad_request_is_refused_with_its_cause(decider, fields, complaint):
    status, reply = decider.request("/v1/systemone", {"state": STATE, "questions": QUESTIONS} | fields)
    assert status == 400 and complaint in json.loads(reply)["error"]["message"]
