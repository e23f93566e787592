"""What one costly client does to a short chat and to a running stream."""

import asyncio
import json
import os
import resource
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path
from unittest.mock import patch

import aiohttp

from benchmarks.models import long_context_folder
from benchmarks.rows import Row
from benchmarks.server import BARE, Server
from cake_runtime.serving import MAX_CONNECTIONS
from tests.runtime.api.costly import COSTLY_PATTERN, formatted, ref_chain

Load = Callable[[aiohttp.ClientSession], Awaitable[None]]

_CHAT = "/v1/chat/completions"
_TEXT = "/v1/completions"
_FATAL_TOKEN = 16
_ENDLESS = {"logit_bias": dict.fromkeys(map(str, range(_FATAL_TOKEN + 1)), -100)}
"""SmolLM2's special tokens come first, and its end token is among them."""
_ROUNDS = 5
_FIRST_CHAT_SECONDS, _BETWEEN_CHATS_SECONDS, _HOLD_SECONDS = 0.05, 1.0, 5.0


def fairness() -> Iterator[Row]:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(2 * MAX_CONNECTIONS, most), most))
    folder, flags = long_context_folder(), ("--device=cpu", "--context=32768", "--concurrency=4")
    paths = [str(Path(__file__).with_name("crashing_stage")), os.environ.get("PYTHONPATH", "")]
    crashing = {"PYTHONPATH": os.pathsep.join(paths), "FATAL_TOKEN": str(_FATAL_TOKEN)}
    with (
        patch.dict(os.environ, crashing),
        Server.running(folder, "serve", folder, *flags, *BARE) as server,
    ):
        ordinary = _post(_chat(server.prompt(512), max_tokens=1), 200)
        asyncio.run(_beside(server.origin, ordinary))
        for name, load in _loads(server).items():
            rounds = [asyncio.run(_beside(server.origin, ordinary)) for _ in range(_ROUNDS)]
            usual = (max(column) for column in zip(*rounds, strict=True))
            ours = asyncio.run(_beside(server.origin, load))
            for measure, *figures in zip(("first token", "longest gap"), ours, usual, strict=True):
                mine, theirs = (1000 * seconds for seconds in figures)
                yield Row(
                    f"{name}, {measure}", mine, "512 tokens", theirs, "ms", at_most=3, digits=0
                )


def _loads(server: Server) -> dict[str, Load]:
    logprobs = {"logprobs": True, "top_logprobs": 20, **_ENDLESS}
    scored = {"prompt": server.prompt(4000), "echo": True, "logprobs": 20, "max_tokens": 0}
    return {
        "A chain of 1,000 `$defs`": _post(_chat("Hi", **formatted(ref_chain(1000))), 400),
        "A costly pattern, 16 choices": _post(
            _chat("Hi", n=16, max_tokens=100, **formatted(COSTLY_PATTERN)), 200, 500
        ),
        "A prompt of 30,000 tokens": _post(_chat(server.prompt(30_000), max_tokens=1), 200),
        "2.6 million CJK characters": _post(_chat("語" * 2_600_000), 400),
        "Logprobs, 16 long choices": _post(_chat("Hi", n=16, max_tokens=4000, **logprobs), 200),
        "Logprobs, 128 choices": _post(_chat("Hi", n=128, max_tokens=100, **logprobs), 200),
        "A scored prompt of 4,000 tokens": _post(json.dumps(scored).encode(), 200, path=_TEXT),
        # Two connections are left for the stream and the chat, which would otherwise get 503.
        "2,046 busy connections": _uploads(server.origin, MAX_CONNECTIONS - 2),
        "1,024 unfinished uploads": _uploads(server.origin, 1024),
        "A request that kills the stage": _post(
            json.dumps({"prompt": [_FATAL_TOKEN]}).encode(), 500, path=_TEXT
        ),
    }


def _chat(text: str, **options: object) -> bytes:
    body = {"messages": [{"role": "user", "content": text}], **options}
    return json.dumps(body, ensure_ascii=False).encode()


def _post(body: bytes, *statuses: int, path: str = _CHAT) -> Load:
    async def load(http: aiohttp.ClientSession) -> None:
        async with http.post(path, data=body) as response:
            assert response.status in statuses, await response.text()
            async for _ in response.content.iter_any():
                pass

    return load


def _uploads(origin: str, count: int) -> Load:
    async def load(_: aiohttp.ClientSession) -> None:
        with ExitStack() as stack:
            for _number in range(count):
                _, writer = await asyncio.open_connection(
                    *origin.removeprefix("http://").split(":")
                )
                stack.callback(writer.close)
                writer.write(f"POST {_CHAT} HTTP/1.1\r\nHost: a\r\n".encode())
                writer.write(b"Content-Length: 9\r\n\r\n{")
            await asyncio.sleep(_HOLD_SECONDS)

    return load


async def _beside(origin: str, load: Load) -> tuple[float, float]:
    """The slowest first token of the chats sent during `load`, and a stream's longest gap."""
    arrivals: list[float] = []
    waits: list[float] = []

    async def stream() -> None:
        body = _chat("Write a story.", stream=True, max_tokens=30_000, **_ENDLESS)
        async with http.post(_CHAT, data=body, raise_for_status=True) as response:
            async for line in response.content:
                if b'"delta":{"content"' in line:
                    arrivals.append(time.perf_counter())

    async def more_tokens() -> None:
        count = len(arrivals) + 4
        while len(arrivals) < count:
            assert not streaming.done(), "the running stream has ended"
            await asyncio.sleep(0.01)

    async with aiohttp.ClientSession(origin, timeout=aiohttp.ClientTimeout()) as http:
        streaming = asyncio.create_task(stream())
        await more_tokens()
        loading = asyncio.ensure_future(load(http))
        await asyncio.sleep(_FIRST_CHAT_SECONDS)
        while not (waits and loading.done()):
            start = time.perf_counter()
            await _post(_chat("hello", max_tokens=1), 200)(http)
            waits.append(time.perf_counter() - start)
            await asyncio.wait([loading], timeout=_BETWEEN_CHATS_SECONDS)
        await loading
        await more_tokens()
        streaming.cancel()
    return max(waits), max(later - earlier for earlier, later in pairwise(arrivals))
