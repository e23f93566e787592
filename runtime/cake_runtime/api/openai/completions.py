"""The handlers of POST /v1/chat/completions and /v1/completions."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import msgspec
from aiohttp import web

from cake_planner.errors import CakeError
from cake_runtime.api.bodies import BodyReader
from cake_runtime.api.errors import ApiError
from cake_runtime.api.generation.chat_prompt import prepare_chat
from cake_runtime.api.generation.defaults import RequestDefaults
from cake_runtime.api.generation.http_span import HttpSpan
from cake_runtime.api.generation.logprobs_budget import LogprobsBudget
from cake_runtime.api.generation.reply import Reply, ReplyUpdate, usage
from cake_runtime.api.generation.request import (
    ChatRequest,
    CommonParameters,
    CompletionRequest,
    parse_chat,
    parse_completion,
)
from cake_runtime.api.json_stream import send_json
from cake_runtime.api.openai.choices import ChatChoice, Choice, Json, TextChoice, TokenBytes
from cake_runtime.api.sse import merged, send_events
from cake_runtime.api.text.detokenizer import Detokenizer
from cake_runtime.api.text.grammar import LEAST_GRAMMAR_BYTES, GrammarBudget
from cake_runtime.api.text.grammar_client import RemoteMatcher
from cake_runtime.api.text.output_grammar import OutputGrammar
from cake_runtime.api.text.tokenizer import GenerationConfig, Tokenizer
from cake_runtime.batch import SamplingParams
from cake_runtime.master.engine import Engine
from cake_runtime.master.logits_state import LogitsSettings, LogitsState
from cake_runtime.master.pipeline import Pipeline
from cake_runtime.master.scheduler import Request
from cake_runtime.telemetry.master import RequestMetrics
from cake_telemetry.sdk import Telemetry

_SEED_STRIDE = 0x9E3779B97F4A7C15
"""The step between the seeds of a request's choices, large so that nearby seeds never overlap."""
_LEAD_TOKENS = 8
PAUSE_WAIT_SECONDS = 30.0
"""How long a new request waits for a pipeline that has served before to be ready again."""
_POLL_SECONDS = 0.05
_SMALL_BODY_BYTES = 32 << 10
_T = TypeVar("_T")


@dataclass
class _Completion:
    """A validated request that is ready for the engine, with one reply per choice."""

    params: CommonParameters
    replies: list[Reply]
    choices: Sequence[Choice]
    id_prefix: str
    object: str


class CompletionHandlers:
    """Validates and tokenizes a request, submits it to the engine, and writes the response."""

    def __init__(
        self,
        pipeline: Pipeline,
        engine: Engine,
        tokenizer: Tokenizer,
        defaults: RequestDefaults,
        telemetry: Telemetry,
    ) -> None:
        self._pipeline = pipeline
        self._engine = engine
        self._tokenizer = tokenizer
        self._defaults = defaults
        status = pipeline.status()
        self._model, self._first_context = status.model, status.context
        metrics = RequestMetrics(telemetry.meter)
        self._http_span = partial(HttpSpan, telemetry, metrics, self._model, tokenizer.decode)
        self._bodies = BodyReader()
        self._grammar_budget = GrammarBudget()
        self._logprobs_budget = LogprobsBudget()
        # Small bodies have their own thread, so that they do not wait behind large ones.
        self._small_bodies = ThreadPoolExecutor(1, "tokenizer-small")
        self._large_bodies = ThreadPoolExecutor(1, "tokenizer-large")

    @property
    def _context(self) -> int:
        return self._engine.context or self._first_context

    async def complete(self, http: web.Request) -> web.StreamResponse:
        with self._http_span("chat", http.headers) as http_span:
            completion = await self._admit(http, self._prepare_chat_completion)
            return await self._respond(http, completion, http_span)

    async def complete_text(self, http: web.Request) -> web.StreamResponse:
        with self._http_span("text_completion", http.headers) as http_span:
            completion = await self._admit(http, self._prepare_text_completion)
            return await self._respond(http, completion, http_span)

    async def _admit(
        self, http: web.Request, read: Callable[[bytearray], Awaitable[_Completion]]
    ) -> _Completion:
        pipeline, engine = self._pipeline, self._engine
        if not (pipeline.ready or pipeline.status().recovering):
            raise self._not_ready()
        with engine.upload():
            async with self._bodies.read(http) as body:
                with engine.place_in_queue():
                    completion = await read(body)
        with engine.place_in_queue(len(completion.replies)):
            deadline = time.monotonic() + PAUSE_WAIT_SECONDS
            # A request that came before the drain began is still served.
            while not (pipeline.ready or pipeline.draining):
                if time.monotonic() > deadline:
                    raise self._not_ready()
                await asyncio.sleep(_POLL_SECONDS)
        return completion

    def _not_ready(self) -> CakeError:
        return CakeError(f"the model is not ready: {self._pipeline.status().message}", "NotReady")

    async def _off_loop(self, body: bytearray, work: Callable[[], _T]) -> _T:
        thread = self._small_bodies if len(body) <= _SMALL_BODY_BYTES else self._large_bodies
        return await asyncio.get_running_loop().run_in_executor(thread, work)

    async def _prepare_chat_completion(self, body: bytearray) -> _Completion:
        def tokenize() -> tuple[ChatRequest, list[int], OutputGrammar]:
            chat = self._defaults.fill(parse_chat(body))
            return chat, *prepare_chat(chat, self._tokenizer, self._context)

        chat, prompt, output_grammar = await self._off_loop(body, tokenize)
        top = chat.top_logprobs if chat.logprobs else None
        replies = await self._replies(chat, [prompt], output_grammar, top)
        token_bytes = await self._token_bytes(top)
        choices = [ChatChoice(reply.choice, token_bytes) for reply in replies]
        kind = "chat.completion.chunk" if chat.stream else "chat.completion"
        return _Completion(chat, replies, choices, "chatcmpl", kind)

    async def _prepare_text_completion(self, body: bytearray) -> _Completion:
        tokenizer = self._tokenizer

        def tokenize() -> tuple[CompletionRequest, list[list[int]], list[str]]:
            params = self._defaults.fill(parse_completion(body))
            prompts = [tokenizer.raw_prompt(prompt, self._context) for prompt in params.prompts]
            texts = [p if isinstance(p, str) else tokenizer.decode(p) for p in params.prompts]
            return params, prompts, texts

        params, prompts, texts = await self._off_loop(body, tokenize)
        output_grammar = OutputGrammar(schema=params.schema)
        replies = await self._replies(
            params, prompts, output_grammar, params.logprobs, continuing=True
        )
        token_bytes = await self._token_bytes(params.logprobs)
        choices = [
            TextChoice(i, token_bytes, texts[i // params.n], params.echo)
            for i in range(len(replies))
        ]
        return _Completion(params, replies, choices, "cmpl", "text_completion")

    async def _replies(
        self,
        params: CommonParameters,
        prompts: list[list[int]],
        output_grammar: OutputGrammar,
        top_logprobs: int | None,
        continuing: bool = False,
    ) -> list[Reply]:
        tokenizer, replies = self._tokenizer, []
        logits_settings = _logits_settings(
            params, tokenizer, top_logprobs, self._defaults.repeat_last_n
        )
        sampling = sampling_of(params, tokenizer.defaults)
        max_new_tokens = min(
            filter(None, (params.max_completion_tokens, params.max_tokens, self._context))
        )
        charge, group = self._logprobs_budget.open_account(), object()
        for index, grammar in enumerate(
            await self._grammars(output_grammar, len(prompts) * params.n)
        ):
            prompt = prompts[index // params.n]
            request = Request(
                list(prompt),
                min(len(prompt) + max_new_tokens, self._context),
                sampling
                and _for_choice(sampling, index if params.seed is None else index % params.n),
                tokenizer.end_tokens,
                group=group,
            )
            if grammar or logits_settings != LogitsSettings():
                request.logits_state = LogitsState(prompt, logits_settings, grammar, charge)
            if grammar:
                grammar.on_mask = partial(self._engine.mask_ready, request)
            text = Detokenizer(tokenizer.decode, prompt[-_LEAD_TOKENS:] if continuing else [])
            replies.append(Reply(index, request, text, params.stops, output_grammar))
        return replies

    async def _grammars(
        self, output_grammar: OutputGrammar, count: int
    ) -> Sequence[RemoteMatcher | None]:
        if not output_grammar.constrained:
            return [None] * count
        # Reserving the minimum first rejects a burst before anything is compiled.
        self._grammar_budget.reserve(count * LEAST_GRAMMAR_BYTES)
        matchers, size = await self._tokenizer.grammars.compile(output_grammar, count)
        self._grammar_budget.reserve(max(size - LEAST_GRAMMAR_BYTES, 0))  # The choices share it.
        return matchers

    async def _token_bytes(self, top_logprobs: int | None) -> TokenBytes | None:
        if top_logprobs is None:
            return None
        return (await self._tokenizer.grammars.token_bytes()).__getitem__

    async def _respond(
        self, http: web.Request, completion: _Completion, http_span: HttpSpan
    ) -> web.StreamResponse:
        head: Json = {
            "id": f"{completion.id_prefix}-{secrets.token_hex(12)}",
            "object": completion.object,
            "created": int(time.time()),
            "model": self._model,
        }
        engine = self._engine
        request_tracers = http_span.follow(head["id"], completion.params, completion.replies)
        with ExitStack() as stack:
            sources = []
            for reply, request_tracer in zip(completion.replies, request_tracers, strict=True):
                arrivals = stack.enter_context(engine.generate(reply.request, request_tracer))
                sources.append(reply.updates(arrivals, engine.cancel))
            updates = stack.enter_context(merged(sources))
            if completion.params.stream:
                return await send_events(http, _events(head, completion, updates))
            totals = [ReplyUpdate(reply.choice, [], []) for reply in completion.replies]
            async for index, parts, scores, finish_reason in updates:
                totals[index].parts.extend(parts)
                totals[index].scores.extend(scores)
                if finish_reason:
                    totals[index] = totals[index]._replace(finish_reason=finish_reason)
        choices = (completion.choices[total.choice].whole(total, iter) for total in totals)
        counts = usage(completion.replies, completion.params.n)
        return await send_json(http, head | {"choices": choices, "usage": counts})


def sampling_of(params: CommonParameters, defaults: GenerationConfig) -> SamplingParams | None:
    """Takes each value from the request, then the generation config, then the neutral default.

    Returns None for greedy decoding.
    """

    def value(name: str, neutral: float) -> Any:
        given = (getattr(source, name) for source in (params, defaults))
        return next((choice for choice in given if choice is not None), neutral)

    if not value("temperature", 1.0):
        return None
    return SamplingParams(
        temperature=value("temperature", 1.0),
        top_p=value("top_p", 1.0),
        top_k=max(value("top_k", 0), 0),
        min_p=value("min_p", 0.0),
        seed=secrets.randbits(63) if params.seed is None else params.seed % 2**63,
    )


def _for_choice(sampling: SamplingParams, index: int) -> SamplingParams:
    return replace(sampling, seed=(sampling.seed + index * _SEED_STRIDE) % 2**63)


def _logits_settings(
    params: CommonParameters, tokenizer: Tokenizer, top_logprobs: int | None, window: int | None
) -> LogitsSettings:
    bias = {int(token): value for token, value in params.logit_bias.items()}
    if bias and max(bias) >= tokenizer.vocab_size:
        raise ApiError(f"this model's tokens are 0 to {tokenizer.vocab_size - 1}", "logit_bias")
    repetition = params.repetition_penalty or tokenizer.defaults.repetition_penalty or 1.0
    if repetition == 1 or window == 0:  # Either value disables the penalty.
        repetition, window = 1.0, None
    return LogitsSettings(
        bias, params.frequency_penalty, params.presence_penalty, repetition, top_logprobs, window
    )


async def _events(
    head: Json, completion: _Completion, updates: AsyncIterator[ReplyUpdate]
) -> AsyncIterator[bytes]:
    options = completion.params.stream_options
    with_usage = options and options.include_usage
    continuous_usage = options and options.continuous_usage_stats
    if with_usage:
        head = head | {"usage": None}
    for choice in completion.choices:
        if opening := choice.opening():
            yield msgspec.json.encode(head | {"choices": [opening]})
    try:
        async for update in updates:
            if continuous_usage:
                head = head | {"usage": usage(completion.replies, completion.params.n)}
            yield msgspec.json.encode(
                head | {"choices": [completion.choices[update.choice].chunk(update)]}
            )
    except CakeError as error:
        yield msgspec.json.encode(ApiError.of(error).body())
        return
    if with_usage:
        yield msgspec.json.encode(
            head | {"choices": [], "usage": usage(completion.replies, completion.params.n)}
        )
    yield b"[DONE]"
