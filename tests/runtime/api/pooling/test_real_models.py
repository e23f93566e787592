"""The published models give what sentence-transformers does, through each protocol's client."""

import numpy as np
import ollama
import openai
import pytest
from sentence_transformers import CrossEncoder, SentenceTransformer

from tests.runtime.api.pooling.pooling_rig import assert_close

pytestmark = pytest.mark.external

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
TEXTS = [
    "Berlin has 3.5 million inhabitants.",
    "  Crème brûlée, 東京 and 🍰\r\nhave [SEP] nothing in common. ",
    "",
    "A layer cake is baked in several tins, and then stacked. " * 9,
]
LONG = "Every stage of a pipeline holds some of the layers. " * 700


async def test_embeddings(rig):
    reference = SentenceTransformer(EMBEDDER, device="cpu")
    await rig.serve_pooled(EMBEDDER, {"a": "0-5"})
    expected, create = reference.encode(TEXTS), rig.client.embeddings.create
    assert_close(await rig.embed(TEXTS), expected)  # The client asks for base64.
    tokens = reference.tokenizer(TEXTS)["input_ids"]
    floats = await create(model="any", input=tokens, encoding_format="float")
    assert_close([item.embedding for item in floats.data], expected)
    assert floats.usage.prompt_tokens == floats.usage.total_tokens == sum(map(len, tokens))
    for one in TEXTS[0], tokens[0]:
        assert_close(await rig.embed(one), expected[:1])
    short = reference.encode(TEXTS, truncate_dim=64, normalize_embeddings=True)
    assert_close(
        [i.embedding for i in (await create(model="", input=TEXTS, dimensions=64)).data], short
    )

    with pytest.raises(openai.BadRequestError, match=r"256 tokens, and input\[1\].*truncate"):
        await rig.embed(["a", LONG])
    truncated = reference.encode([LONG])
    assert_close(await rig.embed(LONG, truncate=True), truncated)

    client = ollama.AsyncClient(rig.url)
    response = await client.embed("any", [*TEXTS, LONG], keep_alive="5m")
    assert_close(response.embeddings, np.vstack([expected, truncated]))
    assert response.prompt_eval_count == sum(map(len, tokens)) + 256
    assert_close((await client.embeddings("any", TEXTS[0])).embedding, expected[0])
    assert (await client.embed("any")).embeddings == []
    assert (await client.show("any")).capabilities == ["embedding"]
    with pytest.raises(ollama.ResponseError, match="maximum context length"):
        await client.embed("any", LONG, truncate=False)


async def test_reranking(rig):
    reference, query = CrossEncoder(RERANKER, device="cpu"), "How many people live in Berlin?"
    await rig.serve_pooled(RERANKER, {"a": "0-2", "b": "3-5"})
    body = {"model": "any", "query": query, "documents": [*TEXTS[::-1], LONG], "truncate": True}
    ranked = await rig.client.post("/rerank", body=body | {"top_n": 4}, cast_to=object)
    expected = reference.rank(query, body["documents"], top_k=4, return_documents=True)
    assert [(r["index"], r["document"]["text"]) for r in ranked["results"]] == [
        (r["corpus_id"], r["text"]) for r in expected
    ]
    assert_close([r["relevance_score"] for r in ranked["results"]], [r["score"] for r in expected])
    long_query = LONG[:1500]
    assert_close(
        await rig.scores(long_query, [LONG], truncate_prompt_tokens=-1),
        reference.predict([(long_query, LONG)]),
    )
