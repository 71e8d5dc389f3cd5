"""The clients of soak.py: bare HTTP, and the good and bad habits that real clients have."""

import asyncio
import json
import random
import socket
import sys
import time
from collections import Counter
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any, Self

PATIENCE_S = 600  # only ends a request that hangs
NUM_CASES = 16
GREEDY = {"temperature": 0, "ignore_eos": True}


class Refused(Exception):
    """A 503 that says when to come back."""


class WrongReply(Exception):
    pass


def expect(got: object, wanted: object) -> None:
    if got != wanted:
        raise WrongReply(f"got {got!r}, wanted {wanted!r}")


def request_bytes(path: str, body: Any = None) -> bytes:
    payload = b"" if body is None else json.dumps(body).encode()
    head = f"{'GET' if body is None else 'POST'} {path} HTTP/1.1\r\nHost: soak\r\nContent-Length: {len(payload)}\r\n"
    return head.encode() + b"\r\n" + payload


class Link:
    """A connection, which is dropped at the end of its block. A narrow one buffers little, so it soon pushes back."""

    def __init__(self, port: int, is_narrow: bool = False) -> None:
        self.port, self.is_narrow = port, is_narrow
        self.headers: dict[str, str] = {}

    async def __aenter__(self) -> Self:
        sock = socket.socket()
        sock.setblocking(False)
        if self.is_narrow:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        await asyncio.get_running_loop().sock_connect(sock, ("127.0.0.1", self.port))
        self.reader, self.writer = await asyncio.open_connection(sock=sock, limit=2048 if self.is_narrow else 2**16)
        return self

    async def __aexit__(self, *_: object) -> None:
        self.writer.transport.abort()

    def send(self, data: bytes) -> None:
        self.writer.write(data)

    async def read_head(self, status: int = 200) -> None:
        first, *lines = (await self.reader.readuntil(b"\r\n\r\n")).decode().lower().strip().split("\r\n")
        self.headers = dict(line.split(": ", 1) for line in lines)
        if "retry-after" in self.headers:
            raise Refused((await self.read_body()).decode())
        expect(int(first.split()[1]), status)

    async def read_body(self) -> bytes:
        return await self.reader.readexactly(int(self.headers["content-length"]))

    async def read_events(self) -> AsyncIterator[Any]:
        while size := int(await self.reader.readline(), 16):
            for line in (await self.reader.readexactly(size + 2)).split(b"\n"):
                if line.startswith(b"data: {"):
                    yield json.loads(line[6:])
        await self.reader.readline()

    async def fetch(self, path: str, body: Any = None, status: int = 200) -> bytes:
        self.send(request_bytes(path, body))
        await self.read_head(status)
        return await self.read_body()


@dataclass
class Case:
    """Two requests, and what the idle server answered."""

    native: dict[str, Any]
    tokens: list[int]
    chat: dict[str, Any]
    text: str


async def make_cases(port: int, rng: random.Random) -> list[Case]:
    cases = []
    async with Link(port) as link:
        for _ in range(NUM_CASES):
            prompt = " ".join(rng.choices("abcdefgh", k=rng.choice([2, 8, 20, 150])))
            native = GREEDY | {"prompt": prompt, "n_predict": rng.randint(4, 16), "return_tokens": True}
            chat = GREEDY | {"messages": [{"role": "user", "content": prompt}], "max_tokens": 6}
            tokens = json.loads(await link.fetch("/completion", native))["tokens"]
            expect(len(tokens), native["n_predict"])
            message = json.loads(await link.fetch("/v1/chat/completions", chat))["choices"][0]["message"]
            cases.append(Case(native, tokens, chat, message["content"]))
    return cases


class Client:
    """Takes up one habit after another, and counts each by its name."""

    def __init__(self, port: int, cases: list[Case], rng: random.Random, tally: Counter[str]) -> None:
        self.port, self.cases, self.rng, self.tally = port, cases, rng, tally

    async def run_until(self, end: float) -> None:
        habits = [self.whole, self.stream, self.chat] * 2 + [self.keep_alive, self.slow_sender, self.slow_reader]
        habits += [self.half_sent, self.leave_at_once, self.leave_in_stream]
        while time.monotonic() < end:
            habit = self.rng.choice(habits)
            try:
                async with asyncio.timeout(PATIENCE_S), Link(self.port, habit == self.slow_reader) as link:
                    await habit(link, self.rng.choice(self.cases))
                self.tally[habit.__name__] += 1
            except Refused:
                self.tally["refused"] += 1
                await asyncio.sleep(1)
            except (WrongReply, OSError, EOFError, LookupError, ValueError) as error:
                self.tally["wrong"] += 1
                print(f"{habit.__name__}: {error!r}", file=sys.stderr)

    async def whole(self, link: Link, case: Case) -> None:
        expect(json.loads(await link.fetch("/completion", case.native))["tokens"], case.tokens)

    async def stream(self, link: Link, case: Case) -> None:
        link.send(request_bytes("/completion", case.native | {"stream": True}))
        await link.read_head()
        expect([token async for event in link.read_events() for token in event["tokens"]], case.tokens)

    async def chat(self, link: Link, case: Case) -> None:
        link.send(request_bytes("/v1/chat/completions", case.chat | {"stream": True}))
        await link.read_head()
        parts = [event["choices"][0]["delta"].get("content") or "" async for event in link.read_events()]
        expect("".join(parts), case.text)

    async def keep_alive(self, link: Link, case: Case) -> None:
        text = f"{self.rng.random()} é 日本語" * self.rng.randint(1, 300)
        tokens = json.loads(await link.fetch("/tokenize", {"content": text}))
        expect(json.loads(await link.fetch("/detokenize", tokens)), {"content": text})
        expect(json.loads(await link.fetch("/completion", case.native | {"top_p": "a"}, 400))["error"]["code"], 400)
        expect(json.loads(await link.fetch("/health")), {"status": "ok"})
        expect(b"llamacpp:requests_processing" in await link.fetch("/metrics"), True)

    async def slow_sender(self, link: Link, case: Case) -> None:
        request = request_bytes("/completion", case.native)
        for start in range(0, len(request), 40):
            link.send(request[start : start + 40])
            await asyncio.sleep(self.rng.uniform(0, 0.3))
        await link.read_head()
        expect(json.loads(await link.read_body())["tokens"], case.tokens)

    async def slow_reader(self, link: Link, case: Case) -> None:
        link.send(request_bytes("/completion", case.native | {"stream": True, "n_probs": 128}))  # 10 kB a token
        await link.read_head()
        tokens = []
        async for event in link.read_events():
            tokens += event["tokens"]
            await asyncio.sleep(self.rng.uniform(0, 1))
        expect(tokens, case.tokens)

    async def half_sent(self, link: Link, case: Case) -> None:
        request = request_bytes("/completion", case.native)
        num_sent = self.rng.randrange(1, len(request))
        link.send(request[:num_sent])
        if num_sent < request.index(b"\r\n\r\n"):
            await link.read_head(408)
        else:
            await asyncio.sleep(self.rng.uniform(0, 10))

    async def leave_at_once(self, link: Link, case: Case) -> None:
        link.send(request_bytes("/completion", case.native | {"n_predict": -1}))
        await asyncio.sleep(self.rng.choice([0, 0.01, 1]))

    async def leave_in_stream(self, link: Link, case: Case) -> None:
        link.send(request_bytes("/completion", case.native | {"n_predict": -1, "stream": True}))
        await link.read_head()
        expect((await anext(link.read_events()))["tokens"], case.tokens[:1])
