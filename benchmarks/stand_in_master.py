"""A master without a model, and its clients, which load a gateway with single tokens.

A stream's next token is sent only when its client has the last one. So the gateway can never read
or write two tokens at once, however busy it is.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from types import SimpleNamespace

import aiohttp
import msgspec
from aiohttp import web

from cake_planner.schema.feature_levels import FEATURE_LEVEL
from cake_planner.schema.master_status import MasterStatus
from cake_runtime.api.generation.adapter import Generation
from cake_runtime.api.generation.request import ChatRequest
from cake_runtime.api.generation.updates import ReplyUpdate, ResumableUpdate
from cake_runtime.api.relay.messages import PATHS, RelayRequest
from cake_runtime.api.relay.writer import RelayWriter
from cake_runtime.api.text.parsers.parts import OutputPart
from cake_runtime.serving import address_of, listen, serving

_MODEL, _FINGERPRINT = "stand-in", {"weights": "none"}
_MARK = b"~"
"""Every token's text has this byte once, and nothing else in a stream has it."""


class StandInMaster:
    def __init__(self) -> None:
        self._received: dict[str, asyncio.Event] = {}
        """By its prompt, whether each stream's client has the last token."""

    @asynccontextmanager
    async def serving(self) -> AsyncIterator["StandInMaster"]:
        app, listener = web.Application(), listen("127.0.0.1:0", "a stand-in")
        app.add_routes([web.get("/status", self._status), web.post(PATHS[ChatRequest], self._chat)])
        self.origin = f"http://{address_of(listener)}"
        async with serving(app, listener):
            yield self

    async def stream_through(self, gateway: str, streams: int, tokens: int) -> int:
        """Runs the streams at once, and returns how many tokens their clients got."""
        connector = aiohttp.TCPConnector(limit=0)
        async with aiohttp.ClientSession(gateway, connector=connector) as http:
            await asyncio.gather(*(self._client(http, str(n), tokens) for n in range(streams)))
        return streams * tokens

    async def _client(self, http: aiohttp.ClientSession, prompt: str, tokens: int) -> None:
        received = self._received[prompt] = asyncio.Event()
        messages = [{"role": "user", "content": prompt}]
        body, count = {"messages": messages, "max_tokens": tokens, "stream": True}, 0
        async with http.post("/v1/chat/completions", json=body, raise_for_status=True) as response:
            while piece := await response.content.readany():
                if _MARK in piece:
                    count += 1
                    received.set()
        if count != tokens:
            raise RuntimeError(f"a stream of {tokens} tokens came in {count} reads")

    async def _status(self, _: web.Request) -> web.Response:
        status = MasterStatus(
            state="ready", model=_MODEL, feature_level=FEATURE_LEVEL, fingerprint=_FINGERPRINT
        )
        return web.json_response(body=msgspec.json.encode(status))

    async def _chat(self, http: web.Request) -> web.StreamResponse:
        params = msgspec.json.decode(await http.read(), type=RelayRequest[ChatRequest]).params
        received = self._received[params.messages[0].content]
        counts = dict.fromkeys(["reply_tokens", "reasoning_tokens", "cached_tokens"], 0)
        reply = SimpleNamespace(choice=0, prompt_tokens=1, stop_string=None, **counts)
        writer = RelayWriter(Generation(params, _MODEL, [reply]), _FINGERPRINT, lambda: False)
        update = ResumableUpdate(0, [OutputPart("content", f" word{_MARK.decode()}")], [])
        update.new_tokens = [1000]
        response = web.StreamResponse(headers={"Content-Type": writer.content_type})
        await response.prepare(http)
        await response.write(writer.start())
        for _ in range(params.token_limit):
            reply.reply_tokens += 1
            received.clear()
            await response.write(writer.push(update))
            await received.wait()
        await response.write(writer.push(ReplyUpdate(0, [], [], "length")) + writer.finish())
        return response
