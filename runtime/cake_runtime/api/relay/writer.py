"""Writes a master's replies for a gateway, which puts them into its client's protocol."""

from collections.abc import Callable

from cake_runtime.api.errors import ApiError
from cake_runtime.api.generation.adapter import Generation, ResponseWriter
from cake_runtime.api.generation.defaults import RequestDefaults
from cake_runtime.api.generation.leniency import Json
from cake_runtime.api.generation.resume import Fingerprint
from cake_runtime.api.generation.updates import ReplyUpdate, ResumableUpdate
from cake_runtime.api.relay import messages
from cake_runtime.api.relay.messages import Delta, Failed, Failure, Opened, encode
from cake_runtime.master.logits_state import PackedAlternatives


class RelayWriter(ResponseWriter):
    content_type = messages.CONTENT_TYPE

    def __init__(
        self,
        generation: Generation,
        fingerprint: Fingerprint,
        draining: Callable[[], bool],
        defaults: RequestDefaults | None = None,
    ) -> None:
        self.id = f"relay-{generation.id}"
        self._generation, self._fingerprint, self._draining = generation, fingerprint, draining
        self._defaults = defaults
        self._replies = {reply.choice: reply for reply in generation.replies}
        self._named: set[int] = set()

    def start(self) -> bytes:
        generation = self._generation
        prompts = [reply.prompt_tokens for reply in generation.replies], [*generation.prompt_texts]
        has_scores = generation.token_bytes is not None
        opened = Opened(generation.model, self._fingerprint, *prompts, has_scores, self._defaults)
        return encode(opened)

    def push(self, update: ReplyUpdate) -> bytes:
        reply = self._replies[update.choice]
        delta = Delta(
            update.choice,
            update.parts,
            [(t, s.logprob, PackedAlternatives.of(s.top).packed) for t, s in update.scores],
            update.finish_reason,
            [*update.new_tokens] if isinstance(update, ResumableUpdate) else None,
            self._new_token_bytes(update),
            reply.reply_tokens,
            reply.reasoning_tokens,
            reply.cached_tokens,
            reply.stop_string,
        )
        return encode(delta)

    def finish(self) -> bytes:
        return messages.KEEP_ALIVE

    def fail(self, error: ApiError) -> bytes:
        return encode(Failed(Failure.of(error), self._draining()))

    def keep_alive(self) -> bytes:
        return messages.KEEP_ALIVE

    def whole(self) -> Json:
        raise AssertionError("a relayed response is always a stream")

    def _new_token_bytes(self, update: ReplyUpdate) -> dict[int, bytes]:
        if not (token_bytes := self._generation.token_bytes):
            return {}
        tokens = {token for token, _ in update.scores}
        tokens.update(other for _, score in update.scores for other, _ in score.top)
        tokens -= self._named
        self._named |= tokens
        return {token: token_bytes(token) for token in tokens}
