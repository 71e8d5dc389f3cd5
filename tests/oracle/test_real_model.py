"""A published chat model, fetched with -hf, agrees with transformers and answers the official client sensibly.

OUTRIDER_REAL_MODEL names a folder that holds the model, for a machine without a network.
"""

import math
import os

import huggingface_hub
import openai
import pytest
from decision_prompts import label_probabilities, options_of, probabilities_in, user_message
from live_server import LiveServer

REPO = "HuggingFaceTB/SmolLM2-135M-Instruct"
FOLDER = os.environ.get("OUTRIDER_REAL_MODEL")
STORY = (
    "The lighthouse on the northern cape was built in 1874, after three ships had run aground there in a single "
    "winter. Its first keeper, a former sailmaker, climbed the 212 steps every evening to light the oil lamp, and "
    "wound the clockwork that turned the lens every four hours until dawn. Supplies came by boat once a month, if "
    "the weather allowed it. The lamp was electrified in 1931, and the last keeper left in 1988. Today the tower is"
    " a museum."
)


@pytest.fixture(scope="module")
def server():
    if not FOLDER and not huggingface_hub.try_to_load_from_cache(REPO, "model.safetensors"):
        try:
            huggingface_hub.model_info(REPO, timeout=20)
        except Exception as error:
            pytest.skip(f"{REPO} is neither cached nor reachable: {error}")
    with LiveServer(*(("-m", FOLDER) if FOLDER else ("-hf", REPO)), "-c", 2048, "-np", 4) as live:
        yield live


@pytest.fixture(scope="module")
def reference(server):
    """Read without the network, so from the very files that the server put in the cache."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    options = {"pretrained_model_name_or_path": FOLDER or REPO, "local_files_only": True}
    model = transformers.AutoModelForCausalLM.from_pretrained(**options, dtype=torch.float32)
    return model.eval(), transformers.AutoTokenizer.from_pretrained(**options)


@pytest.fixture(scope="module")
def client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)


def ask(question):
    return [{"role": "user", "content": question}]


def chat_tokens(tokenizer, messages):
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)


def test_log_probabilities_agree_with_transformers(server, reference, capsys):
    from agreement import check_agreement, complete_all, position_errors  # it needs PyTorch

    model, tokenizer = reference
    prompts = [
        chat_tokens(tokenizer, ask(f"{STORY}\n\nSummarise this.")),
        tokenizer.encode(STORY),
        tokenizer.encode("def fibonacci(n):"),
    ]
    assert len(prompts[1]) > 100
    check_agreement(REPO, position_errors(model, prompts, complete_all(server, prompts)), capsys)


def test_greedy_reply_is_the_one_that_transformers_gives(server, reference):
    model, tokenizer = reference
    messages = ask("What is the capital of France?")
    prompt = chat_tokens(tokenizer, messages)
    inputs = tokenizer.pad({"input_ids": [prompt]}, return_tensors="pt")
    expected = model.generate(**inputs, do_sample=False, max_new_tokens=12)[0, len(prompt) :]
    reply = server.post("/v1/chat/completions", {"messages": messages, "temperature": 0, "max_tokens": 12})
    assert reply["usage"]["prompt_tokens"] == len(prompt)
    assert reply["choices"][0]["message"]["content"] == tokenizer.decode(expected, skip_special_tokens=True)


def test_decisions_have_the_probabilities_that_transformers_gives(server, reference, capsys):
    import torch

    model, tokenizer = reference
    kinds = {"lighthouse": "a tower with a lamp", "castle": None, "bridge": None}
    years = {str(year): None for year in range(1860, 1890)}
    questions = {
        "kind": {"type": "choice", "instructions": "What building is this about?", "criteria": kinds},
        "year": {"type": "choice", "instructions": "When was it built?", "criteria": years},
        "museum": {"type": "noul", "instructions": "Is it a museum today?"},
        "age": {"type": "score", "instructions": "How old is it?", "criteria": ["new", "old", "ancient"]},
    }
    answers = server.post("/v1/systemone", {"state": STORY, "questions": questions})["answers"]
    errors = []
    for name, question in questions.items():
        prompt = chat_tokens(tokenizer, ask(user_message(STORY, question)))

        def logits_after(path, tokens, prompt=prompt):
            with torch.no_grad():
                return model(torch.tensor([[*prompt, *path]]), logits_to_keep=1).logits[0, -1, tokens].tolist()

        labels = {option: tokenizer.encode(label) for option, label, _ in options_of(question)}
        expected, found = label_probabilities(labels, logits_after), probabilities_in(answers[name])
        assert found.keys() == expected.keys()
        errors += [abs(math.log(found[option] / expected[option])) for option in expected]
    with capsys.disabled():
        print(f"\n{REPO}: the logarithms of {len(errors)} decisions' probabilities differ by up to {max(errors):.4f}")
    assert max(errors) < 0.03


@pytest.mark.parametrize(
    ("question", "answer"),
    [("What is the capital of France?", "Paris"), (f"{STORY}\n\nIn which year was the lighthouse built?", "1874")],
    ids=["knowledge", "reading"],
)
def test_answers_are_sensible_streamed_or_not(client, question, answer):
    request = {"model": REPO, "messages": ask(question), "temperature": 0, "max_tokens": 100}
    choice = client.chat.completions.create(**request).choices[0]
    assert answer in choice.message.content
    assert choice.finish_reason == "stop"
    chunks = client.chat.completions.create(**request, stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices) == choice.message.content
