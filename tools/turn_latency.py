#!/usr/bin/env python3
"""Time the start of new turns in a long chat, through POST /v1/chat/completions, by the client's clock.

    turn_latency.py http://127.0.0.1:8080 --chat-tokens 16000

The chat is random words, and its first request fills the cache. Needs only the standard library.

kept rows       each reply goes back into the history as it came
rewritten rows  only its second half does, as when a template drops the reasoning, so that half is computed again
"""

import argparse
import json
import random
import statistics
import sys
import time
import urllib.request
from dataclasses import dataclass
from http.client import HTTPResponse
from typing import Any

from serve_bench import FIRST_WORD, SAMPLING

LAST_WORD = 1000  # every model has this many tokens
HISTORY_MESSAGE_TOKENS = 400


@dataclass
class Turn:
    first_token_s: float
    prompt_tokens: int
    cached_tokens: int
    text: str


class Chat:
    def __init__(self, url: str, num_tokens: int) -> None:
        self.url = url
        self.messages: list[dict[str, str]] = []
        for _ in range(max(1, num_tokens // (2 * HISTORY_MESSAGE_TOKENS))):
            for role in ("user", "assistant"):
                self.add(role, self.words(min(HISTORY_MESSAGE_TOKENS, num_tokens // 2)))

    def post(self, path: str, body: dict[str, Any]) -> HTTPResponse:
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(self.url + path, json.dumps(body).encode(), headers)
        response: HTTPResponse = urllib.request.urlopen(request, timeout=600)
        return response

    def words(self, count: int) -> str:
        with self.post("/detokenize", {"tokens": random.choices(range(FIRST_WORD, LAST_WORD), k=count)}) as response:
            return str(json.load(response)["content"])

    def add(self, role: str, text: str) -> None:
        self.messages.append({"role": role, "content": text})

    def ask(self, question_tokens: int, reply_tokens: int) -> Turn:
        self.add("user", self.words(question_tokens))
        body = {"messages": self.messages, "max_tokens": reply_tokens, "ignore_eos": True, **SAMPLING}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        usage: dict[str, Any] = {}
        text, first, start = "", 0.0, time.perf_counter()
        with self.post("/v1/chat/completions", body) as response:
            for event in (json.loads(line[5:]) for line in response if line.startswith(b"data: {")):
                for choice in event["choices"]:
                    text += choice["delta"].get("reasoning_content") or choice["delta"].get("content") or ""
                if text and not first:
                    first = time.perf_counter() - start
                usage = event.get("usage") or usage
        return Turn(first, usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"], text)


def measure(args: argparse.Namespace, replies: str) -> dict[str, Any]:
    chat = Chat(args.url, args.chat_tokens)
    turns = []
    for _ in range(1 + args.turns):
        turn = chat.ask(args.question_tokens, args.reply_tokens)
        chat.add("assistant", turn.text if replies == "kept" else turn.text[len(turn.text) // 2 :])
        turns.append(turn)
    cold, *warm = turns
    return {
        "replies": replies,
        "chat_tokens": cold.prompt_tokens,
        "cold_ms": round(1000 * cold.first_token_s, 1),
        "median_ms": round(1000 * statistics.median(turn.first_token_s for turn in warm), 1),
        "worst_ms": round(1000 * max(turn.first_token_s for turn in warm), 1),
        "most_computed_tokens": max(turn.prompt_tokens - turn.cached_tokens for turn in warm),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url")
    parser.add_argument("--chat-tokens", type=int, default=16000)
    parser.add_argument("--question-tokens", type=int, default=100)
    parser.add_argument("--reply-tokens", type=int, default=200)
    parser.add_argument("--turns", type=int, default=7)
    parser.add_argument("--seed", type=int, help="the default is new words each time, which no earlier run has cached")
    args = parser.parse_args()
    random.seed(args.seed)
    for replies in ("kept", "rewritten"):
        print(json.dumps(measure(args, replies)), flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
