"""Tokenizes an internal request, and builds the engine's request and the reply of each choice."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from cake_runtime.api.generation.adapter import Generation
from cake_runtime.api.generation.chat_prompt import prepare_chat
from cake_runtime.api.generation.logprobs_budget import LogprobsBudget
from cake_runtime.api.generation.reply import Reply
from cake_runtime.api.generation.request import ChatRequest, CompletionRequest
from cake_runtime.api.generation.resume import ChoiceProgress, Resume
from cake_runtime.api.generation.sampling import for_choice, logits_settings_of, sampling_of
from cake_runtime.api.images.chat_images import ChatImages
from cake_runtime.api.text.detokenizer import Detokenizer
from cake_runtime.api.text.grammars.grammar import LEAST_GRAMMAR_BYTES, GrammarBudget
from cake_runtime.api.text.grammars.grammar_client import RemoteMatcher
from cake_runtime.api.text.grammars.output_grammar import OutputGrammar
from cake_runtime.api.text.tokenizer import Tokenizer
from cake_runtime.batch import ImageSpan
from cake_runtime.master.engine import Engine
from cake_runtime.master.logits_state import LogitsSettings, LogitsState
from cake_runtime.master.scheduler import Request

_LEAD_TOKENS = 8


class Prompts(NamedTuple):
    tokens: list[list[int]]
    output_grammar: OutputGrammar
    texts: Sequence[str] = ()
    continued: bool = True
    """Whether the reply goes on from the prompt's text, which decides its first space."""
    images: Sequence[ImageSpan] = ()


class ServedModel(NamedTuple):
    name: str
    adapter: int = 0
    """See `Chunk.adapter`."""


class _Choice(NamedTuple):
    number: int
    prompt: list[int]
    limit: int
    progress: ChoiceProgress
    replayed: list[int]


def tokenize(
    params: ChatRequest | CompletionRequest,
    tokenizer: Tokenizer,
    context: int,
    images: ChatImages | None = None,
) -> Prompts:
    if isinstance(params, ChatRequest):
        prompt, output_grammar = prepare_chat(params, tokenizer, context, images)
        spans = images.spans(prompt) if images else ()
        return Prompts([prompt], output_grammar, (), params.continue_final_message, spans)
    prompts = params.prompts
    if params.suffix:
        tokens = [tokenizer.infill_prompt(str(text), params.suffix, context) for text in prompts]
    else:
        tokens = [tokenizer.raw_prompt(prompt, context) for prompt in prompts]
    texts = [p if isinstance(p, str) else tokenizer.decode(p) for p in prompts]
    return Prompts(tokens, OutputGrammar(schema=params.schema), texts)


class ReplyBuilder:
    """It charges grammars and logprobs to the calling task, within budgets that all share."""

    def __init__(self, engine: Engine, tokenizer: Tokenizer) -> None:
        self._engine, self._tokenizer = engine, tokenizer
        self._grammar_budget = GrammarBudget()
        self._logprobs_budget = LogprobsBudget()

    async def build(
        self,
        params: ChatRequest | CompletionRequest,
        prompts: Prompts,
        context: int,
        resume: Resume,
        model: ServedModel,
    ) -> tuple[Generation, list[Reply]]:
        """Builds the reply of every choice that has not finished at another master."""
        tokenizer, replies = self._tokenizer, list[Reply]()
        common = logits_settings_of(params, tokenizer)
        sampling = sampling_of(params, tokenizer.defaults, resume.seed)
        charge, group = self._logprobs_budget.open_account(), object()
        choices = []
        for index, progress in enumerate(resume.progress(len(prompts.tokens) * params.n)):
            if not progress.finished:
                prompt = prompts.tokens[index // params.n]
                limit = min(len(prompt) + max(params.token_limit, 1), context)
                replayed = progress.token_ids(limit - len(prompt), tokenizer.vocab_size)
                choices.append(_Choice(index, prompt, limit, progress, replayed))
                if replayed:
                    await asyncio.sleep(0)
        grammars = await self._grammars(prompts.output_grammar, [c.replayed for c in choices])
        for choice, grammar in zip(choices, grammars, strict=True):
            if replies:  # Each choice copies its prompt, which can take milliseconds.
                await asyncio.sleep(0)
            index, prompt = choice.number, choice.prompt
            has_prompt_scores = choice.progress.begun or choice.replayed
            settings = replace(common, prompt_logprobs=False) if has_prompt_scores else common
            request = Request(
                list(prompt),
                choice.limit,
                sampling
                and for_choice(sampling, index if params.seed is None else index % params.n),
                settings.end_tokens,
                group=group,
                adapter=model.adapter,
                images=prompts.images,
            )
            if grammar or settings != LogitsSettings():
                request.logits_state = LogitsState(prompt, settings, grammar, charge)
            if grammar:
                grammar.on_mask = partial(self._engine.mask_ready, request)
            lead = prompt[-_LEAD_TOKENS:] if prompts.continued else []
            reply = Reply(
                index,
                request,
                Detokenizer(tokenizer.decode, lead),
                params.stops,
                prompts.output_grammar,
                params.min_tokens,
                settings.prompt_logprobs,
                empty=not params.token_limit,
            )
            await reply.replay(choice.replayed, choice.progress)
            replies.append(reply)
        token_bytes = None
        if common.top_logprobs is not None:
            token_bytes = (await tokenizer.grammars.token_bytes()).__getitem__
        return Generation(params, model.name, replies, token_bytes, prompts.texts), replies

    async def _grammars(
        self, output_grammar: OutputGrammar, replayed: list[list[int]]
    ) -> Sequence[RemoteMatcher | None]:
        count = len(replayed)
        if not output_grammar.constrained:
            return [None] * count
        # Reserving the minimum first rejects a burst before anything is compiled.
        self._grammar_budget.reserve(count * LEAST_GRAMMAR_BYTES)
        matchers, size = await self._tokenizer.grammars.compile(output_grammar, count, replayed)
        self._grammar_budget.reserve(max(size - LEAST_GRAMMAR_BYTES, 0))  # The choices share it.
        return matchers
