"""Writes the response of OpenAI's chat and text completions."""

from collections.abc import Sequence

import msgspec

from cake_runtime.api.errors import ApiError
from cake_runtime.api.generation.adapter import Generation, ResponseWriter
from cake_runtime.api.generation.leniency import Json
from cake_runtime.api.generation.request import CompletionRequest, StreamOptions
from cake_runtime.api.generation.updates import ReplyUpdate
from cake_runtime.api.openai.choices import ChatChoice, Choice, TextChoice
from cake_runtime.api.sse import COMMENT, data_event


class CompletionWriter(ResponseWriter):
    def __init__(self, generation: Generation, function_call: bool = False) -> None:
        """With `function_call`, a call has the form that OpenAI had before `tool_calls`."""
        params = generation.params
        self._generation, self._function_call = generation, function_call
        self._options = params.stream_options or StreamOptions()
        self._choices = _choices(generation)
        self._unopened = set(range(len(self._choices)))
        self._totals = [ReplyUpdate(index, [], []) for index in range(len(self._choices))]
        prefix, kind = "chatcmpl", "chat.completion.chunk" if params.stream else "chat.completion"
        if isinstance(params, CompletionRequest):
            prefix, kind = "cmpl", "text_completion"
        self.id = f"{prefix}-{generation.id}"
        self._head: Json = {
            "id": self.id,
            "object": kind,
            "created": generation.created,
            "model": generation.model,
        }

    def push(self, update: ReplyUpdate) -> bytes:
        index = update.choice
        if not self._generation.params.stream:
            total = self._totals[index]
            total.parts.extend(update.parts)
            total.scores.extend(update.scores)
            if update.finish_reason:
                self._totals[index] = total._replace(finish_reason=update.finish_reason)
            return b""
        choice = self._choices[index]
        opening = choice.opening() if index in self._unopened else None
        self._unopened.discard(index)
        return b"".join(map(self._chunk_event, filter(None, [opening, choice.chunk(update)])))

    def finish(self) -> bytes:
        done = data_event(b"[DONE]")
        if self._options.include_usage:
            return self._event({"choices": [], "usage": self._generation.usage()}) + done
        return done

    def fail(self, error: ApiError) -> bytes:
        return data_event(msgspec.json.encode(error.body()))

    def keep_alive(self) -> bytes:
        return COMMENT

    def whole(self) -> Json:
        choices = (
            self._in_clients_form(self._choices[total.choice].whole(total, iter), "message")
            for total in self._totals
        )
        return self._head | {"choices": choices, "usage": self._generation.usage()}

    def _chunk_event(self, chunk: Json) -> bytes:
        fields: Json = {"choices": [self._in_clients_form(chunk, "delta")]}
        if self._options.continuous_usage_stats:
            fields["usage"] = self._generation.usage()
        elif self._options.include_usage:
            fields["usage"] = None
        return self._event(fields)

    def _event(self, fields: Json) -> bytes:
        return data_event(msgspec.json.encode(self._head | fields))

    def _in_clients_form(self, choice: Json, key: str) -> Json:
        if self._function_call:
            if calls := choice[key].pop("tool_calls", None):
                choice[key]["function_call"] = calls[0]["function"]
            if choice["finish_reason"] == "tool_calls":
                choice["finish_reason"] = "function_call"
        return choice


def _choices(generation: Generation) -> Sequence[Choice]:
    params, token_bytes = generation.params, generation.token_bytes
    if not isinstance(params, CompletionRequest):
        return [ChatChoice(reply.choice, token_bytes) for reply in generation.replies]
    return [
        TextChoice(
            reply.choice,
            token_bytes,
            generation.prompt_texts[reply.choice // params.n],
            params.echo,
            reply.prompt_tokens if params.echo and token_bytes else 0,
        )
        for reply in generation.replies
    ]
