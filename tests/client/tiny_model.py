"""What the tests know of make_model.py's tiny models, and of how the shared server is started."""

CONTEXT_TOKENS, MAX_SEQUENCES = 2048, 3
VOCAB_SIZE = 1024
END_OF_TEXT, START_OF_TURN, END_OF_TURN = 256, 257, 258
FIRST_WORD = 260  # ids below 256 are bytes, and from here on they are " a", " b", ...
ONLY_WORDS = [[token, False] for token in range(FIRST_WORD)]
PROMPT = [300, 417, 522, 901, 333]


def complete(server, **fields):
    """Twelve greedy words after PROMPT, unless the fields say otherwise."""
    return server.post("/completion", body(**fields))


def body(**fields):
    defaults = {"prompt": PROMPT, "n_predict": 12, "temperature": 0, "logit_bias": ONLY_WORDS, "return_tokens": True}
    return defaults | fields
