"""Embedding and reranking models behind a gateway."""

import asyncio

import pytest
from msgspec.structs import replace

from cake_planner.schema.routing_table import BackendEntry, ModelEntry, RoutingTable
from tests.runtime.api.bodies_by_route import BODIES, POOLING_BODIES
from tests.runtime.api.pooling.pooling_rig import PoolingRig, assert_close, embed, hold
from tests.runtime.rig import until
from tests.runtime.tiny_pooling import random_texts, save_embedder, save_reranker

TEXTS = random_texts(*range(100, 300, 20))


@pytest.fixture
def pooled(fleet, tmp_path_factory):
    async def start(save=save_embedder, **options):
        folder = tmp_path_factory.mktemp("pooled")
        save(folder / "m", "bert")
        rig = await fleet.enter_async_context(PoolingRig(folder))
        await rig.serve_pooled(folder / "m", {"a": "0-3"}, **options)
        return await fleet.link(rig)

    return start


async def test_one_endpoint_has_all_three_tasks(fleet, pooled):
    masters = {
        "chat": await fleet.master(name="chat"),
        "embed": await pooled(name="embed", api_key="k"),
        "rerank": await pooled(save_reranker, name="rerank"),
    }
    gateway = await fleet.gateway(*masters.values())
    for path, body in POOLING_BODIES.items():
        name = "rerank" if "rerank" in path else "embed"
        assert (await gateway.post(path, body | {"model": name}, "k"))[0] == 200
        assert (await gateway.post(path, body | {"model": name}))[0] == (200, 401)[name == "embed"]
        status, refusal = await gateway.post(path, body | {"model": "chat"})
        assert status == 400 and "chat writes text" in str(refusal["error"])
    for path, body in BODIES.items():
        status, refusal = await gateway.post(path, body | {"model": "rerank"})
        assert status == 400 and "rerank reranks documents" in str(refusal["error"])
    tags = (await (await gateway.http.get("/api/tags")).json())["models"]
    assert {tag["name"]: (tag["task"], *tag["capabilities"]) for tag in tags} == {
        "chat": ("generate", "completion"),
        "embed": ("embed", "embedding"),
        "rerank": ("rerank", "rerank"),
    }


async def test_only_a_valid_request_of_its_task_wakes_a_model(fleet, pooled):
    asleep = ModelEntry("tested", asleep=True, task="embed")
    gateway = await fleet.gateway(table=RoutingTable((asleep,)))
    assert (await gateway.chat("tested"))[1]["error"]["code"] == "wrong_task"
    assert (await gateway.post("/v1/embeddings", {"input": 1}))[0] == 400
    assert (await gateway.http.get("/api/v1/topology")).status == 503
    assert (await (await gateway.http.get("/status?model=tested")).json())["task"] == "embed"
    assert gateway.model().idle_seconds is None

    reply = asyncio.create_task(embed(gateway.client, TEXTS))
    await until(lambda: gateway.model().waiting)
    master = await pooled()
    awake = replace(asleep, asleep=False, backends=(BackendEntry(master.url),))
    gateway.gateway.registry.update(RoutingTable((awake,)))
    assert_close(await reply, await master.rig.embed(TEXTS))
    assert (await (await gateway.http.get("/api/v1/topology")).json())["num_layers"] == 4


@pytest.mark.parametrize("fault", ["crash", "shutdown"])
async def test_a_request_moves_to_another_master(fleet, pooled, fault):
    first, second = await pooled(), await pooled()
    backends = BackendEntry(first.url), BackendEntry(second.url, standby=True)
    gateway = await fleet.gateway(table=RoutingTable((ModelEntry("tested", (), backends),)))
    with hold(first.rig.runners["a"], after=1) as held:
        reply = asyncio.create_task(embed(gateway.client, TEXTS))
        await until(held.is_set)
        if fault == "crash":
            first.kill()
        else:
            first.rig.pipeline.draining = True
            first.rig.engine.abort("the server was shut down")
        assert_close(await reply, await second.rig.embed(TEXTS))
