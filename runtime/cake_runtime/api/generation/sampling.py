"""Turns a request's parameters into the engine's settings for sampling and logits. No I/O."""

import secrets
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from cake_runtime.api.errors import ApiError
from cake_runtime.api.generation.request import ChatRequest, CommonParameters, CompletionRequest
from cake_runtime.api.text.tokenizer import GenerationConfig, Tokenizer
from cake_runtime.batch import SamplingParams
from cake_runtime.master.logits_state import LogitsSettings

_SEED_STRIDE = 0x9E3779B97F4A7C15
"""The step between the seeds of a request's choices, large so that nearby seeds never overlap."""


def sampling_of(
    params: CommonParameters, defaults: GenerationConfig, seed: int | None = None
) -> SamplingParams | None:
    """Takes each value from the request, then the generation config, then the neutral default.

    Returns None for greedy decoding. `seed` is for a request that has none.
    """

    def value(name: str, neutral: float) -> Any:
        given = (getattr(source, name) for source in (params, defaults))
        return next((choice for choice in given if choice is not None), neutral)

    if not value("temperature", 1.0):
        return None
    seeds = params.seed, seed, secrets.randbits(63)
    return SamplingParams(
        temperature=value("temperature", 1.0),
        top_p=value("top_p", 1.0),
        top_k=max(value("top_k", 0), 0),
        min_p=value("min_p", 0.0),
        seed=next(given for given in seeds if given is not None) % 2**63,
    )


def for_choice(sampling: SamplingParams, index: int) -> SamplingParams:
    return replace(sampling, seed=(sampling.seed + index * _SEED_STRIDE) % 2**63)


def end_tokens_of(params: ChatRequest | CompletionRequest, tokenizer: Tokenizer) -> frozenset[int]:
    check_tokens(params.stop_token_ids, tokenizer, "stop_token_ids")
    own = frozenset(params.stop_token_ids)
    if params.ignore_eos:
        return own
    infills = isinstance(params, CompletionRequest) and params.suffix
    return own.union(tokenizer.end_tokens, tokenizer.infill_end_tokens if infills else ())


def logits_settings_of(
    params: ChatRequest | CompletionRequest, tokenizer: Tokenizer
) -> LogitsSettings:
    bias = {int(token): value for token, value in params.logit_bias.items()}
    check_tokens(bias, tokenizer, "logit_bias")
    if params.min_tokens > params.token_limit:
        raise ApiError(f"min_tokens is over the limit of {params.token_limit}", "min_tokens")
    repetition = params.repetition_penalty or tokenizer.defaults.repetition_penalty or 1.0
    window = None if params.repeat_last_n == -1 else params.repeat_last_n
    if repetition == 1 or window == 0:  # Either value disables the penalty.
        repetition, window = 1.0, None
    if isinstance(params, ChatRequest):
        top, echo = params.top_logprobs if params.logprobs else None, False
    else:
        top, echo = params.logprobs, params.echo
    return LogitsSettings(
        bias,
        params.frequency_penalty,
        params.presence_penalty,
        repetition,
        top,
        window,
        prompt_logprobs=echo and top is not None,
        min_tokens=params.min_tokens,
        end_tokens=end_tokens_of(params, tokenizer),
    )


def check_tokens(tokens: Collection[int], tokenizer: Tokenizer, param: str) -> None:
    if tokens and max(tokens) >= tokenizer.vocab_size:
        raise ApiError(f"this model's tokens are 0 to {tokenizer.vocab_size - 1}", param)
