"""The suite for embedders and rerankers: our server, through HTTP, against sentence-transformers.

That library runs in this process, with its default batch size and dtype. Our time includes the
client's, and all share the same cores.
"""

import asyncio
import base64
import random
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import aiohttp
import numpy as np
from sentence_transformers import CrossEncoder, SentenceTransformer

from benchmarks.rows import ROUNDS, Row, best_of
from benchmarks.server import REAL_TEXT, cake, free_address, wait_for

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
TEXTS = 512
DOCUMENTS = 64
"""For each query."""

_PEER = "sentence-transformers"
_SMALL_REQUEST = 32
_MEDIAN_WORDS, _SPREAD, _MOST_WORDS = 40, 1.0, 300
_TOLERANCE = 1e-3


def embeddings(count: int = TEXTS, rounds: int = ROUNDS) -> Iterator[Row]:
    texts = mixed_texts(count)
    compare = partial(_compare, rounds=rounds)
    embedder = SentenceTransformer(EMBEDDER, device="cpu")
    with _served(EMBEDDER) as origin:
        for name, size in ("one request", count), ("requests of 32 at once", _SMALL_REQUEST):
            yield compare(
                f"Embedding {count} texts of mixed length, {name}",
                partial(_embed, origin, _groups(texts, size)),
                partial(embedder.encode, texts),
            )
    searches = [(" ".join(group[0].split()[:8]), group) for group in _groups(texts, DOCUMENTS)]
    reranker = CrossEncoder(RERANKER, device="cpu")
    with _served(RERANKER) as origin:
        yield compare(
            f"Reranking {DOCUMENTS} texts of mixed length, one query at a time",
            lambda: np.concatenate([_rerank(origin, *search) for search in searches]),
            lambda: np.concatenate([reranker.predict([(q, d) for d in ds]) for q, ds in searches]),
        )


def mixed_texts(count: int) -> list[str]:
    """Passages whose lengths are log-normal, from a few words to more than the embedder takes."""
    draw, words = random.Random(0), REAL_TEXT.split()
    texts = []
    for _ in range(count):
        length = min(max(round(_MEDIAN_WORDS * draw.lognormvariate(0, _SPREAD)), 2), _MOST_WORDS)
        start = draw.randrange(len(words) - length)
        texts.append(" ".join(words[start : start + length]))
    return texts


def _compare(
    measure: str, ours: Callable[[], np.ndarray], theirs: Callable[[], np.ndarray], rounds: int
) -> Row:
    """The first run of each warms it up, and shows that both compute the same."""
    np.testing.assert_allclose(ours(), expected := theirs(), atol=_TOLERANCE)

    def rate(work: Callable[[], np.ndarray]) -> float:
        start = time.perf_counter()
        work()
        return len(expected) / (time.perf_counter() - start)

    mine, other = best_of(partial(rate, ours), partial(rate, theirs), rounds=rounds)
    return Row(measure, mine, _PEER, other, "texts/s", at_least=1)


@contextmanager
def _served(model: str) -> Iterator[str]:
    address = free_address()
    with cake("serve", model, "--device=cpu", "--dtype=float32", "--api", address) as process:
        wait_for(f"http://{address}/ready", process)
        yield f"http://{address}"


def _groups(texts: list[str], size: int) -> list[list[str]]:
    return [texts[start : start + size] for start in range(0, len(texts), size)]


def _embed(origin: str, groups: Sequence[list[str]]) -> np.ndarray:
    bodies = [{"input": group, "encoding_format": "base64"} for group in groups]
    items = (item for reply in _post(f"{origin}/v1/embeddings", bodies) for item in reply["data"])
    return np.stack([np.frombuffer(base64.b64decode(i["embedding"]), np.float32) for i in items])


def _rerank(origin: str, query: str, documents: list[str]) -> list[float]:
    [reply] = _post(f"{origin}/v1/rerank", [{"query": query, "documents": documents}])
    return [r["relevance_score"] for r in sorted(reply["results"], key=lambda r: r["index"])]


def _post(url: str, bodies: Sequence[dict]) -> list[dict]:
    """Sends them at once. They ask for truncation, which sentence-transformers always does."""

    async def send(http: aiohttp.ClientSession, body: dict) -> dict:
        async with http.post(url, json=body | {"truncate": True}) as response:
            return await response.json()

    async def send_all() -> list[dict]:
        no_timeout = aiohttp.ClientTimeout()
        async with aiohttp.ClientSession(timeout=no_timeout, raise_for_status=True) as http:
            return await asyncio.gather(*(send(http, body) for body in bodies))

    return asyncio.run(send_all())
