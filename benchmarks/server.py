"""A `cake` process, measured from outside through its HTTP API."""

import asyncio
import json
import multiprocessing
import os
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from pydoc_data.topics import topics

import aiohttp
from transformers import AutoTokenizer

from benchmarks.peers import PROMPT, STEPS
from cake_runtime.serving import address_of, listen

REAL_TEXT = " ".join(" ".join(text for _, text in sorted(topics.items())).split())
"""The Python language reference, which ships with every Python installation."""
BARE = "--no-prefix-cache", "--no-speculation"
FORK = multiprocessing.get_context("fork")

_LONG_ANSWER = "\nNow write a story of a thousand words about a baker and her village."
_COUNTED = {"include_usage": True, "continuous_usage_stats": True}
_DRAFT_LOAD_SECONDS = 300


@dataclass
class Stream:
    arrivals: list[float] = field(default_factory=list)
    """The arrival time of each streamed chunk. A chunk holds one token or more."""
    usage: dict = field(default_factory=dict)
    events: list[tuple[float, bytes]] = field(default_factory=list)
    """Each event of the reply and its arrival time. Parsing them waits until the timing is over."""

    @cached_property
    def progress(self) -> list[tuple[float, int]]:
        """When each event came, and the reply's tokens by then. It needs continuous usage."""
        return [(at, json.loads(event)["usage"]["completion_tokens"]) for at, event in self.events]

    def tokens_by(self, moment: float) -> int:
        return max((tokens for at, tokens in self.progress if at <= moment), default=0)

    @property
    def model(self) -> str:
        return json.loads(self.events[0][1])["model"]

    @property
    def text(self) -> str:
        """The content, and the name and arguments of each tool call."""
        pieces = []
        for _, event in self.events:
            delta = json.loads(event)["choices"][0]["delta"]
            pieces.append(delta.get("content") or "")
            for call in delta.get("tool_calls", ()):
                pieces += (call["function"].get(key) or "" for key in ("name", "arguments"))
        return "".join(pieces)


def serial_rate(replies: Sequence[Stream]) -> float:
    """Tokens per second after each reply's first event, for replies that ran one at a time."""
    spans = [(reply.progress[0], reply.progress[-1]) for reply in replies]
    tokens = sum(last - first for (_, first), (_, last) in spans)
    return tokens / sum(end - start for (start, _), (end, _) in spans)


def concurrent_rate(replies: Sequence[Stream]) -> float:
    """Tokens per second from the last stream's first token until one hits the limit.

    A stream that ends early leaves a gap, which lowers the result.
    """
    start = max(reply.progress[0][0] for reply in replies)
    ends = [reply.progress[-1] for reply in replies]
    longest = max(tokens for _, tokens in ends)
    end = min(at for at, tokens in ends if tokens == longest)
    return sum(reply.tokens_by(end) - reply.tokens_by(start) for reply in replies) / (end - start)


def free_address() -> str:
    with listen("127.0.0.1:0", "a benchmark") as listener:
        return address_of(listener)


def cake(
    *arguments: object, launcher: Sequence[object] = (), key: str = ""
) -> AbstractContextManager[subprocess.Popen]:
    """`launcher` is a command that executes the rest, such as `taskset`. `key` is a cluster key."""
    environment = os.environ | ({"CAKE_CLUSTER_KEY": key} if key else {})
    return child(*launcher, sys.executable, "-m", "cake_runtime", *arguments, env=environment)


@contextmanager
def child(*command: object, **options: object) -> Iterator[subprocess.Popen]:
    with subprocess.Popen([*map(str, command)], stderr=subprocess.DEVNULL, **options) as process:
        try:
            yield process
        finally:
            process.terminate()


@contextmanager
def forked(work: Callable[..., object], *arguments: object) -> Iterator[None]:
    process = FORK.Process(target=work, args=arguments)
    process.start()
    try:
        yield
    finally:
        process.terminate()
        process.join()


def wait_for(url: str, process: subprocess.Popen) -> None:
    while process.poll() is None:
        with suppress(OSError), urllib.request.urlopen(url, timeout=5):
            return
        time.sleep(0.2)
    raise RuntimeError(f"this failed; run it to see why: {' '.join(process.args)}")


class Server:
    def __init__(self, address: str, folder: Path) -> None:
        self.origin = f"http://{address}"
        self._url = f"{self.origin}/v1/chat/completions"
        self._tokenizer = AutoTokenizer.from_pretrained(folder)
        self._preamble = []
        if self._template_tokens() >= PROMPT:  # The template's own system prompt leaves no room.
            self._preamble = [{"role": "system", "content": "You are a writer."}]

    @classmethod
    @contextmanager
    def running(cls, folder: Path, *arguments: object, **options: object) -> Iterator["Server"]:
        """The options are those of `cake`."""
        address = free_address()
        with cake(*arguments, "--api", address, **options) as process:
            wait_for(f"http://{address}/ready", process)
            server = cls(address, folder)
            if "--draft" in arguments:
                server._wait_for_draft()
            yield server

    def prompt(self, tokens: int, variant: int = 0) -> str:
        """Returns a prompt that asks for a long reply, `tokens` long with the chat template."""
        words = self._tokenizer.encode(REAL_TEXT[variant * 997 :][: tokens * 8])
        return self._tokenizer.decode(words[: tokens - self._template_tokens()]) + _LONG_ANSWER

    def ask(
        self, prompts: list[str], max_tokens: int, models: Sequence[str] = (), **fields: object
    ) -> list[Stream]:
        """Sends the prompts at once, each to its own of `models`. `fields` go into every body."""
        fields["max_tokens"] = max_tokens
        bodies = [fields | {"model": model} for model in models] or [fields] * len(prompts)

        async def all_at_once() -> list[Stream]:
            connector, no_timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout()
            async with aiohttp.ClientSession(connector=connector, timeout=no_timeout) as http:
                return await asyncio.gather(*map(partial(self._stream, http), prompts, bodies))

        return asyncio.run(all_at_once())

    def first_token_seconds(self, prompt: str) -> float:
        start = time.perf_counter()
        self.ask([prompt], 1)
        return time.perf_counter() - start

    def prefill(self, tokens: int) -> float:
        return tokens / self.first_token_seconds(self.prompt(tokens))

    def ask_counted(self, prompt: str, max_tokens: int, **fields: object) -> Stream:
        """Each event counts the tokens so far. A field `messages` replaces the prompt."""
        return self.ask([prompt], max_tokens, stream_options=_COUNTED, **fields)[0]

    def ask_serially(self, prompts: list[str], max_tokens: int) -> list[Stream]:
        return [self.ask_counted(prompt, max_tokens) for prompt in prompts]

    def ask_concurrently(
        self, streams: int, prompt: int = PROMPT, steps: int = STEPS, models: Sequence[str] = ()
    ) -> list[Stream]:
        prompts = [self.prompt(prompt, index) for index in range(streams)]
        return self.ask(prompts, 1 + steps, models, stream_options=_COUNTED)

    def decode(self, streams: int, prompt: int = PROMPT) -> float:
        return concurrent_rate(self.ask_concurrently(streams, prompt))

    def reply_rate(self, prompts: list[str], max_tokens: int) -> float:
        return serial_rate(self.ask_serially(prompts, max_tokens))

    def _wait_for_draft(self) -> None:
        """A master is ready before its draft model is, and serves even if that fails."""
        deadline = time.monotonic() + _DRAFT_LOAD_SECONDS
        while time.monotonic() < deadline:
            with urllib.request.urlopen(f"{self.origin}/status", timeout=5) as response:
                draft = json.load(response).get("draft")
            if draft and draft["state"] == "ready":
                return
            time.sleep(0.2)
        raise RuntimeError(f"the draft model did not load; its status is {draft}")

    def _chat(self, prompt: str) -> list[dict[str, str]]:
        return [*self._preamble, {"role": "user", "content": prompt}]

    def _template_tokens(self) -> int:
        chat = self._chat(_LONG_ANSWER)
        frame = self._tokenizer.apply_chat_template(chat, add_generation_prompt=True)
        return len(frame["input_ids"])

    async def _stream(self, http: aiohttp.ClientSession, prompt: str, fields: dict) -> Stream:
        body = {
            "messages": self._chat(prompt),
            "temperature": 0,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        stream = Stream()
        async with http.post(self._url, json=body | fields, raise_for_status=True) as response:
            async for line in response.content:
                if b'"delta":' in line:
                    now = time.perf_counter()
                    stream.events.append((now, line.removeprefix(b"data: ")))
                    if b'"delta":{"content"' in line:
                        stream.arrivals.append(now)
                elif b'"choices":[]' in line:
                    stream.usage = json.loads(line.removeprefix(b"data: "))["usage"]
        return stream
