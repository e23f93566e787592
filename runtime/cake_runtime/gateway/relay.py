"""One request's replies, as they come from one master after another in the relay protocol."""

import asyncio
import secrets
from collections.abc import AsyncGenerator, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

import aiohttp
import msgspec

from cake_planner.schema.feature_levels import FeatureLevel
from cake_runtime.api.errors import ApiError, CannotResume
from cake_runtime.api.generation.adapter import Generation, Translation
from cake_runtime.api.generation.content import without_images
from cake_runtime.api.generation.defaults import RequestDefaults
from cake_runtime.api.generation.ignored import IGNORED_HEADER, MAX_NAMES
from cake_runtime.api.generation.request import ChatRequest
from cake_runtime.api.generation.resume import ChoiceProgress, Resume
from cake_runtime.api.generation.updates import ReplyUpdate
from cake_runtime.api.relay import messages
from cake_runtime.api.relay.messages import Delta, Failed, Failure, Opened, RelayRequest
from cake_runtime.batch import TokenLogprobs
from cake_runtime.gateway.backend import Backend, read_at_most
from cake_runtime.gateway.dispatch import Dispatch, Refused
from cake_runtime.gateway.proxy import MAX_ERROR_BYTES, raise_if_busy
from cake_runtime.master.logits_state import SCORE_BYTES, PackedAlternatives

_END_SECONDS = 0.1


class Accepted(NamedTuple):
    generation: Generation
    headers: dict[str, str]


@dataclass
class RemoteReply:
    choice: int
    prompt_tokens: int
    reply_tokens: int = 0
    reasoning_tokens: int = 0
    cached_tokens: int = 0
    stop_string: str | None = None
    finish: str | None = None
    tokens: list[int] = field(default_factory=list)
    """Those that account for what the client has been given."""
    replayed: int = 0
    """How many of them the present master was sent."""
    characters: int = 0
    begun: bool = False
    held: list[ReplyUpdate] = field(default_factory=list)
    """Updates that the client gets only with a later one, as another master would repeat them."""

    def progress(self) -> ChoiceProgress:
        if self.finish:
            return ChoiceProgress(finished=True)
        return ChoiceProgress(" ".join(map(str, self.tokens)), self.characters, self.begun)

    def take(self, delta: Delta) -> list[ReplyUpdate]:
        """Returns the updates that the client may now be given."""
        scores = [(t, TokenLogprobs(p, PackedAlternatives(top))) for t, p, top in delta.scores]
        self.held.append(ReplyUpdate(self.choice, delta.parts, scores, delta.finish_reason))
        if delta.new_tokens is None and not delta.finish_reason:
            return []
        if not self.begun:  # A replay's hits in the prefix cache are not the client's.
            self.begun, self.cached_tokens = True, delta.cached_tokens
        self.reply_tokens, self.reasoning_tokens = delta.reply_tokens, delta.reasoning_tokens
        self.finish, self.stop_string = delta.finish_reason, delta.stop_string
        self.tokens += delta.new_tokens or ()
        updates, self.held = self.held, []
        for update in updates:
            for part in update.parts:
                self.characters += len(part.text)
        return updates


class RelayedRequest:
    def __init__(
        self, dispatch: Dispatch, translation: Translation, charge: Callable[[int], str]
    ) -> None:
        """`charge` is given the bytes of the log-probabilities, and may return an error."""
        self._dispatch, self._translation, self._charge = dispatch, translation, charge
        self._seed = secrets.randbits(63)
        self._defaults: RequestDefaults | None = None
        self._replies: list[RemoteReply] = []
        self._token_bytes: dict[int, bytes] = {}

    async def attempt(self, backend: Backend) -> AsyncGenerator[Accepted | ReplyUpdate, None]:
        """The first master to accept the request makes this yield `Accepted`."""
        dispatch, path = self._dispatch, messages.PATHS[type(self._translation.params)]
        unfinished = {reply.choice: reply for reply in self._replies if not reply.finish}
        for reply in unfinished.values():
            reply.held.clear()
            reply.replayed = len(reply.tokens)
        body = self._body(backend)
        async with dispatch.request(backend, "POST", path, body) as response:
            await _raise_if_refused(response)
            body.clear()
            buffer = bytearray()
            while piece := await backend.read(response):
                buffer += piece
                for frame in messages.take_frames(buffer):
                    if isinstance(frame, Delta):
                        if frame.choice not in unfinished:
                            raise msgspec.DecodeError("no such choice is open")
                        for update in self._take(unfinished[frame.choice], frame):
                            yield update
                        if frame.finish_reason:
                            del unfinished[frame.choice]
                    elif isinstance(frame, Failed):
                        raise _as_error(frame)
                    elif not self._replies:
                        yield self._accepted(frame, response)
                        unfinished = dict(enumerate(self._replies))
                    else:
                        self._check_resumed(frame)
                if self._replies and not unfinished:
                    await _finish(backend, response)
                    return
            raise aiohttp.ClientPayloadError

    def _body(self, backend: Backend) -> bytearray:
        translation, fingerprint = self._translation, self._dispatch.fingerprint or {}
        progress = [reply.progress() for reply in self._replies]
        resume = Resume(self._seed, fingerprint, self._defaults, progress)
        # The client's name for the base model may be an adapter's at the master, and the reverse.
        params = msgspec.structs.replace(translation.params, model=self._dispatch.adapter)
        ignored = list(translation.ignored)
        is_older = backend.status and backend.status.feature_level < FeatureLevel.ADAPTERS
        if is_older and isinstance(params, ChatRequest):
            params = without_images(params, ignored, "the master runs an older release; upgrade it")
        ignored = [*islice(dict.fromkeys(ignored), MAX_NAMES)]
        request = RelayRequest(params, resume, ignored, dict(translation.names))
        msgspec.json.Encoder().encode_into(request, body := bytearray())
        return body

    def _check_resumed(self, opened: Opened) -> None:
        """A master without a vision tower reads a note in place of a tool's image."""
        before = self._replies[0].prompt_tokens
        if self._dispatch.has_images and opened.prompt_tokens[:1] != [before]:
            raise CannotResume("the new master differs in how it reads the images")

    def _accepted(self, opened: Opened, response: aiohttp.ClientResponse) -> Accepted:
        if not opened.prompt_tokens:
            raise msgspec.DecodeError("the response has no choices")
        if self._dispatch.adapter not in ("", opened.model):  # It has changed since its last poll.
            raise Refused(ApiError("the master lacks the adapter", code="not_ready", status=503))
        self._dispatch.fingerprint, self._defaults = opened.fingerprint, opened.defaults
        self._dispatch.progressed(0)
        self._replies = [RemoteReply(*each) for each in enumerate(opened.prompt_tokens)]
        token_bytes = self._token_bytes.__getitem__ if opened.has_scores else None
        params, ignored = self._translation.params, response.headers.get(IGNORED_HEADER)
        generation = Generation(
            params, opened.model, self._replies, token_bytes, opened.prompt_texts
        )
        return Accepted(generation, {IGNORED_HEADER: ignored} if ignored else {})

    def _take(self, reply: RemoteReply, delta: Delta) -> list[ReplyUpdate]:
        if delta.scores:
            self._token_bytes |= delta.token_bytes
            if error := self._charge(sum(SCORE_BYTES + len(top) for *_, top in delta.scores)):
                raise ApiError(error, code="generation_failed", status=500)
        updates = reply.take(delta)
        if delta.new_tokens:
            self._dispatch.progressed(len(reply.tokens) - reply.replayed)
        return updates


async def _finish(backend: Backend, response: aiohttp.ClientResponse) -> None:
    """Reads a response's end, which lets its connection be used again. Losing it costs nothing."""
    with suppress(aiohttp.ClientError, OSError):
        async with asyncio.timeout(_END_SECONDS):
            while await backend.read(response):
                pass


async def _raise_if_refused(response: aiohttp.ClientResponse) -> None:
    await raise_if_busy(response)
    if not response.ok:
        body = await read_at_most(response, MAX_ERROR_BYTES)
        raise msgspec.json.decode(body, type=Failure).error()


def _as_error(failed: Failed) -> Exception:
    error = failed.failure.error()
    if failed.draining and error.code == "generation_failed":
        return Refused(ApiError(str(error), code="not_ready", status=503))
    return error
