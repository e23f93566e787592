"""The routes of tiny models, against sentence-transformers."""

import copy
import json
import random

import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer

from cake_runtime.api.generation.ignored import IGNORED_HEADER
from cake_runtime.api.pooling import tokenizer
from cake_runtime.api.pooling.request import MAX_INPUTS
from cake_runtime.api.protocols import POOLING
from tests.runtime.api.bodies_by_route import BODIES, POOLING_BODIES, places
from tests.runtime.api.pooling.pooling_rig import assert_close
from tests.runtime.tiny_pooling import random_texts, save_embedder, save_reranker

WHOLE, SPLIT = {"a": "0-3"}, {"a": "0-1", "b": "2-3"}
PROMPTS = {"query": "w1 w2 ", "document": "w3 ", "title": "w4 w5 w6 "}
TEXTS = random_texts(1, 7, 300, 40, 310, 200, 16)


def update_json(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


@pytest.mark.parametrize("mode", ["lasttoken", "mean", "max", "cls"])
async def test_a_decoder_in_two_stages_pools_across_chunks(rig, tmp_path, mode):
    save_embedder(tmp_path / "m", "qwen3", mode, normalize=mode == "lasttoken")
    await rig.serve_pooled(tmp_path / "m", SPLIT)
    expected = SentenceTransformer(str(tmp_path / "m"), device="cpu").encode(TEXTS)
    assert_close(await rig.embed(TEXTS), expected)
    batches = rig.runners["b"].batches
    assert any(chunk.start for batch in batches for chunk in batch)
    batches.clear()
    assert_close(await rig.embed(TEXTS), expected)
    computed = sum(len(chunk.tokens) for batch in batches for chunk in batch)
    assert (computed < 200) == (mode == "lasttoken"), "only that mode can use the prefix cache"
    assert rig.all_blocks_free()


async def test_prompts_and_lower_case_follow_the_files(rig, tmp_path):
    save_embedder(folder := tmp_path / "m", "bert", prompts=PROMPTS)
    settings = {"default_prompt_name": "title", "truncate_dim": 48}
    update_json(folder / "config_sentence_transformers.json", **settings)
    update_json(folder / "sentence_bert_config.json", do_lower_case=True)
    await rig.serve_pooled(folder, WHOLE)
    reference, texts = SentenceTransformer(str(folder), device="cpu"), ["W7 w8", TEXTS[3]]
    assert_close(await rig.embed(texts), reference.encode(texts))
    assert_close(await rig.embed(texts, prompt_name="query"), reference.encode_query(texts))
    assert_close(await rig.embed(texts, input_type="search_query"), reference.encode_query(texts))
    assert_close(await rig.embed(texts, input_type="passage"), reference.encode_document(texts))


async def test_truncation_keeps_either_end_and_the_special_tokens(rig, tmp_path):
    save_embedder(tmp_path / "m", "bert")
    await rig.serve_pooled(tmp_path / "m", WHOLE)
    reference = SentenceTransformer(str(tmp_path / "m"), device="cpu")
    [text] = random_texts(2000)
    sparse = text.replace(" ", " " * 40)  # Its first characters have too few tokens.
    tokens = reference.tokenizer(text)["input_ids"]
    for side in "right", "left":
        for limit in 320, 20:
            reference.tokenizer.truncation_side, reference.max_seq_length = side, limit
            options = {"truncate_prompt_tokens": limit, "truncation_direction": side}
            for given in text, sparse, tokens:
                assert_close(await rig.embed(given, **options), reference.encode([text]))
    fitting, over = random_texts(318, 319)
    assert (await rig.post("/v1/embeddings", input=fitting))[0] == 200
    error = (await rig.post("/v1/embeddings", input=over))[1]["error"]
    assert error["code"] == "context_length_exceeded" and "takes 321 tokens" in error["message"]


@pytest.mark.parametrize("family", ["bert", "xlm-roberta", "qwen3"])
async def test_pairs_are_scored_and_truncated_as_in_a_cross_encoder(rig, tmp_path, family):
    save_reranker(tmp_path / "m", family)
    await rig.serve_pooled(tmp_path / "m", SPLIT)
    reference = CrossEncoder(str(tmp_path / "m"), device="cpu")
    for query in random_texts(5, 159, 310):
        pairs = [(query, text) for text in TEXTS]
        assert_close(await rig.scores(query, TEXTS, truncate=True), reference.predict(pairs))
    raw = reference.predict(pairs[:2], activation_fn=torch.nn.Identity())
    assert_close(await rig.scores(query, TEXTS[:2], raw_scores=True), raw)


async def test_each_reranking_client_gets_its_form(rig, tmp_path):
    save_reranker(tmp_path / "m", "bert")
    await rig.serve_pooled(tmp_path / "m", WHOLE)
    texts = ["w1 w2 w3", "w4", "w5 w6"]
    scores = await rig.scores("w9", texts)
    order = sorted(range(3), key=lambda index: -scores[index])

    objects = [{"text": text, "id": 7} for text in texts]
    for path in "/v1/rerank", "/v2/rerank", "/rerank", "/v1/reranking":
        _, body = await rig.post(path, query="w9", documents=objects, top_n=2, model="m")
        assert [r["document"] for r in body["results"]] == [objects[i] for i in order[:2]]
        assert body["usage"]["total_tokens"] == 18
    _, body = await rig.post("/v1/rerank", query="w9", documents=texts, return_documents=False)
    assert set(body["results"][0]) == {"index", "relevance_score"}
    _, body = await rig.post("/rerank", query="w9", texts=texts, return_text=True)
    assert [(r["index"], r["text"]) for r in body] == [(i, texts[i]) for i in order]
    assert_close([r["score"] for r in body], sorted(scores, reverse=True))

    titled = [{"title": text} for text in texts]
    assert_close(await rig.scores("w9", titled, rank_fields=["title"]), scores)
    assert_close(await rig.scores("w9", ["w5 w6 w7"], max_tokens_per_doc=2), scores[2:])
    long = random_texts(400)
    cut = await rig.scores("w9", long, truncate=True)
    assert_close(await rig.scores("w9", long, max_tokens_per_doc=4096), cut)
    assert await rig.scores("w9", []) == []
    for documents, words in (titled, "rank_fields"), (random_texts(317), "with the query"):
        status, body = await rig.post("/v1/rerank", query="w9", documents=documents)
        assert status == 400 and words in body["error"]["message"]


async def test_bad_input_is_refused_with_its_cause(rig, tmp_path, monkeypatch):
    save_embedder(tmp_path / "m", "bert", prompts=PROMPTS)
    await rig.serve_pooled(tmp_path / "m", WHOLE)
    monkeypatch.setattr(tokenizer, "MAX_REQUEST_TOKENS", 1000)
    monkeypatch.setattr(tokenizer, "MAX_READ_CHARACTERS", 5000)
    for body, status, words in [
        ({}, 400, "required field `input`"),
        ({"input": []}, 400, "one or more"),
        ({"input": ["w1", [1]]}, 400, "one or more of either"),
        ({"input": [[1], []]}, 400, "input[1] has no tokens"),
        ({"input": [1, 101]}, 400, "from 0 to 100"),
        ({"input": [-1]}, 400, "from 0 to 100"),
        ({"input": [2**63]}, 400, "from 0 to 100"),
        ({"input": [1] * 321}, 400, "takes 321 tokens"),
        ({"input": [1], "prompt_name": "query"}, 400, "tokens get no prompt"),
        ({"input": "w1", "prompt_name": "x"}, 400, "use query, document, title"),
        ({"input": "w1", "dimensions": 65}, 400, "has 64 dimensions"),
        ({"input": "w1", "dimensions": 0}, 400, "dimensions"),
        ({"input": "w1", "encoding_format": "hex"}, 400, "encoding_format"),
        ({"input": "w1", "truncate_prompt_tokens": 2}, 400, "from 3 to 320"),
        ({"input": "w1", "truncate_prompt_tokens": 321}, 400, "from 3 to 320"),
        ({"input": "w1", "embed_dtype": "fp8"}, 400, "ask for float32"),
        ({"input": ["w1"] * (MAX_INPUTS + 1)}, 413, "send several"),
        ({"input": ["w1"] * 400}, 413, "over 1,000 tokens"),
        ({"input": " " * 6000, "truncate": True}, 413, "over 5,000 characters"),
    ]:
        given, response = await rig.post("/v1/embeddings", **body)
        assert given == status and words in response["error"]["message"], body
    assert "takes `input`" in (await rig.post("/api/embed", prompt="w1"))[1]["error"]
    assert not rig.runners["a"].batches
    response = await rig.http.post("/api/embed", json={"input": "w1", "options": {"num_ctx": 9}})
    assert response.headers[IGNORED_HEADER] == "options.num_ctx"


@pytest.mark.parametrize("save", [save_embedder, save_reranker])
async def test_damaged_bodies_get_an_answer_or_a_refusal(rig, tmp_path, save):
    save(tmp_path / "m", "bert")
    await rig.serve_pooled(tmp_path / "m", WHOLE)
    values = [None, True, -1, 0, 2**70, 0.5, "", "w1", [], [[]], ["w1", 1], {}, {"text": 1}]
    choices, task = random.Random(0), rig.pipeline.status().task
    for path, valid in POOLING_BODIES.items():
        if POOLING[path][1] == task:
            assert (await rig.post(path, **valid))[0] == 200
            for index in range(len(places(valid))):
                for value in choices.sample(values, 6):
                    parent, key = places(body := copy.deepcopy(valid))[index]
                    parent[key] = value
                    assert (await rig.post(path, **body))[0] in (200, 400), body


async def test_a_request_for_another_task_is_told_what_the_model_does(rig, tmp_path):
    save_embedder(tmp_path / "m", "bert")
    await rig.serve_pooled(tmp_path / "m", WHOLE)
    for path, body in [
        *BODIES.items(),
        ("/v1/rerank", {}),
        ("/tokenize", {"messages": BODIES["/api/chat"]["messages"][:1]}),
    ]:
        status, response = await rig.post(path, **body)
        assert status == 400 and "tested makes embeddings, and" in str(response["error"]), path
        assert "use it with /v1/embeddings" in str(response["error"])
    assert (await rig.post("/tokenize", prompt="w0"))[1]["tokens"] == [0, 4, 2]
    [listed] = (await (await rig.http.get("/api/tags")).json())["models"]
    assert (listed["task"], listed["capabilities"]) == ("embed", ["embedding"])

    await rig.stop_master()
    await rig.serve({"fake": "0-11"})
    for path in POOLING:
        status, response = await rig.post(path)
        assert status == 400 and "tested writes text, and" in str(response["error"])
