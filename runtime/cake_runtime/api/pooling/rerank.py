"""A request to rerank, as the clients of Cohere, Jina, vLLM and TEI send it. No I/O."""

import secrets
from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any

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
    aliases=ALIASES | {"top_k": "top_n", "texts": "documents", "return_text": "return_documents"},
    harmless=HARMLESS,
    neutral={"max_chunks_per_doc": [1]},
)


class _Rerank(Options, kw_only=True):
    query: str
    documents: list[str | dict[str, Any]]
    top_n: Annotated[int, msgspec.Meta(ge=0)] = 0
    """0 means all."""
    return_documents: bool | None = None
    rank_fields: Annotated[tuple[str, ...], msgspec.Meta(max_length=64)] = ()
    max_tokens_per_doc: Positive | None = None
    raw_scores: bool = False
    use_activation: bool = True

    @property
    def truncates(self) -> bool:
        """Cohere's clients ask for truncation with a length that may be past the context."""
        return super().truncates or self.max_tokens_per_doc is not None


def translate(given: Json, ignored: list[str]) -> PoolingRequest:
    body = _LENIENCY.read(given, _Rerank, ignored)
    is_tei = given.get("documents") is None
    fields = [*dict.fromkeys(body.rank_fields)] or ["text"]
    texts = [_text(document, fields, index) for index, document in enumerate(body.documents)]
    return PoolingRequest(
        texts,
        "texts" if is_tei else "documents",
        body,
        partial(_tei_response, body, texts) if is_tei else partial(_response, body),
        query=body.query,
        input_tokens=body.max_tokens_per_doc,
        raw_scores=body.raw_scores or not body.use_activation,
    )


def _text(document: str | Json, fields: Sequence[str], index: int) -> str:
    """Several fields become lines of a name and a value."""
    if isinstance(document, str):
        return document
    values = {name: document[name] for name in fields if document.get(name) is not None}
    if not (values and all(isinstance(value, str) for value in values.values())):
        raise ApiError(
            f"documents[{index}] needs a string in {' or '.join(map(repr, fields))[:200]}; this "
            "model reads only text, and rank_fields names the fields that hold it",
            "documents",
        )
    if len(fields) == 1:
        return str(values[fields[0]])
    return "\n".join(f"{name}: {value}" for name, value in values.items())


def _ranked(body: _Rerank, pooled: Pooled) -> list[tuple[int, float]]:
    """Equal scores keep the order of their documents."""
    scores = enumerate(pooled.values.ravel().tolist())
    return sorted(scores, key=lambda each: -each[1])[: body.top_n or None]


def _response(body: _Rerank, pooled: Pooled) -> Json:
    def result(index: int, score: float) -> Json:
        entry: Json = {"index": index, "relevance_score": score}
        if body.return_documents is not False:
            document = body.documents[index]
            entry["document"] = {"text": document} if isinstance(document, str) else document
        return entry

    return {
        "id": f"rerank-{secrets.token_hex(12)}",
        "model": pooled.model,
        "results": (result(*each) for each in _ranked(body, pooled)),
        "usage": {"prompt_tokens": pooled.tokens, "total_tokens": pooled.tokens},
        "meta": {"tokens": {"input_tokens": pooled.tokens}},
    }


def _tei_response(body: _Rerank, texts: Sequence[str], pooled: Pooled) -> list[Json]:
    return [
        {"index": index, "score": score} | ({"text": texts[index]} if body.return_documents else {})
        for index, score in _ranked(body, pooled)
    ]
