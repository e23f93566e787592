"""OpenAI's and Ollama's requests for embeddings, and their responses. No I/O."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import msgspec

from cake_runtime.api.errors import ApiError
from cake_runtime.api.generation.leniency import Json, Leniency
from cake_runtime.api.pooling.request import (
    ALIASES,
    HARMLESS,
    Options,
    Pooled,
    PoolingRequest,
    Positive,
)

_LENIENCY = Leniency(
    aliases=ALIASES | {"output_dimension": "dimensions", "normalized": "normalize"},
    harmless=HARMLESS,
    neutral={
        "add_special_tokens": [True],
        "embed_dtype": ["float32"],
        "output_dtype": ["float"],
        "endianness": ["native", "little"],
    },
    refused={
        "add_special_tokens": "send lists of tokens, which get no special tokens",
        "embed_dtype": "ask for float32",
        "output_dtype": "ask for float",
        "endianness": "ask for little",
        "messages": "send texts in `input`",
    },
)
_OLLAMA_LENIENCY = replace(_LENIENCY, harmless={*HARMLESS, "keep_alive"})


class _Embed(Options, kw_only=True):
    dimensions: Positive | None = None
    normalize: bool | None = None
    input_type: Literal["query", "search_query", "document", "search_document", "passage", None] = (
        None
    )


class _OpenAi(_Embed, kw_only=True):
    input: str | list[str | int | list[int]]
    encoding_format: Literal["float", "base64"] = "float"


class _Ollama(_Embed, kw_only=True):
    input: str | list[str] = ""
    prompt: str = ""
    truncate: bool = True
    options: dict[str, Any] = msgspec.field(default_factory=dict)


def translate_openai(given: Json, ignored: list[str]) -> PoolingRequest:
    body = _LENIENCY.read(given, _OpenAi, ignored)
    inputs: list[Any] = [body.input] if isinstance(body.input, str) else body.input
    if len(kinds := set(map(type, inputs))) != 1:
        message = "input must be a text or a list of tokens, or a list of one or more of either"
        raise ApiError(message, "input")
    write = partial(_openai_response, body.encoding_format == "base64")
    return _request(body, [inputs] if kinds == {int} else inputs, "input", write)


def translate_ollama(given: Json, ignored: list[str]) -> PoolingRequest:
    """A request without input asks to load the model."""
    body = _ollama_body(given, ignored, unused="prompt")
    inputs = [body.input] if isinstance(body.input, str) and body.input else body.input
    return _request(body, inputs, "input", _ollama_response)


def translate_old_ollama(given: Json, ignored: list[str]) -> PoolingRequest:
    body = _ollama_body(given, ignored, unused="input")
    inputs = [body.prompt] if body.prompt else []
    return _request(body, inputs, "prompt", lambda out: {"embedding": out.values.ravel().tolist()})


def _ollama_body(given: Json, ignored: list[str], unused: str) -> _Ollama:
    body = _OLLAMA_LENIENCY.read(given, _Ollama, ignored)
    if getattr(body, unused):
        raise ApiError("/api/embed takes `input`, and /api/embeddings takes `prompt`", unused)
    ignored += (f"options.{name}" for name, value in body.options.items() if value is not None)
    return body


def _request(
    body: _Embed,
    inputs: Sequence[str] | Sequence[list[int]],
    param: str,
    write: Callable[[Pooled], Json],
) -> PoolingRequest:
    request = PoolingRequest(
        inputs, param, body, write, dimensions=body.dimensions, normalize=body.normalize
    )
    if not body.input_type:
        return request
    return replace(request, role="query" if body.input_type.endswith("query") else "document")


def _openai_response(as_base64: bool, pooled: Pooled) -> Json:
    rows = (row.tobytes() if as_base64 else row.tolist() for row in pooled.values)
    return {
        "object": "list",
        "data": (
            {"object": "embedding", "index": index, "embedding": row}  # Bytes become base64.
            for index, row in enumerate(rows)
        ),
        "model": pooled.model,
        "usage": {"prompt_tokens": pooled.tokens, "total_tokens": pooled.tokens},
    }


def _ollama_response(pooled: Pooled) -> Json:
    return {
        "model": pooled.model,
        "embeddings": (row.tolist() for row in pooled.values),
        "total_duration": round(pooled.seconds * 1e9),
        "load_duration": 0,
        "prompt_eval_count": pooled.tokens,
    }
