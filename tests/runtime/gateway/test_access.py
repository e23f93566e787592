"""API keys: the gateway's own, and those of the masters behind it."""

import asyncio

import pytest
from msgspec.structs import replace

from cake_planner.schema.routing_table import BackendEntry, ModelEntry, RoutingTable
from tests.runtime.gateway.fleet import restart, table_of, until_generated
from tests.runtime.gateway.test_routing import SIMPLE
from tests.runtime.rig import until


def keyed_table(tmp_path, keys, *masters):
    if keys is not None:
        (tmp_path / "keys").write_text(keys)
    backends = tuple(BackendEntry(master.url) for master in masters)
    entry = ModelEntry("tested", (), backends, True, (str(tmp_path / "keys"),))
    return RoutingTable((replace(entry, asleep=not masters),))


async def statuses(gateway, *keys):
    return [(await gateway.chat("tested", key))[0] for key in keys]


async def test_a_gateway_without_a_key_opens_no_master_that_has_one(fleet):
    master = await fleet.master(api_key="secret")
    for gateway in await fleet.gateway(master), await fleet.gateway(master, backend_key="secret"):
        for path, body in SIMPLE.items():
            answers = [await gateway.post(path, body, key) for key in ("secret", None, "wrong")]
            assert [status for status, _ in answers] == [200, 401, 401], path
        response = await gateway.http.post(
            "/v1/messages", json=SIMPLE["/v1/messages"], headers={"x-api-key": "secret"}
        )
        assert response.status == 200


async def test_only_a_client_with_the_clusters_key_wakes_it(fleet, tmp_path):
    gateway = await fleet.gateway(table=keyed_table(tmp_path, "old\nnew\n"))
    for path, body in SIMPLE.items():
        assert [(await gateway.post(path, body, key))[0] for key in (None, "wrong")] == [401, 401]
    assert gateway.model().idle_seconds is None
    answer = asyncio.create_task(gateway.chat("tested", "new"))
    await until(lambda: gateway.model().waiting)
    master = await fleet.master(api_key="new")
    gateway.gateway.registry.update(keyed_table(tmp_path, "new", master))
    assert (await answer)[0] == 200
    assert await statuses(gateway, "old", "new") == [401, 200]


async def test_a_key_that_the_gateway_cannot_check_wakes_nothing(fleet, tmp_path):
    gateway = await fleet.gateway(table=keyed_table(tmp_path, None))
    assert await statuses(gateway, None, "a guess") == [401, 403]
    master = await fleet.master(api_key="secret")
    gateway.gateway.registry.update(keyed_table(tmp_path, None, master))
    assert await statuses(gateway, "a guess", "secret") == [401, 200]
    assert gateway.model().idle_seconds is None


async def test_the_gateways_own_key_opens_every_model_and_reaches_no_master(fleet, tmp_path):
    keyed, free = await fleet.master(api_key="b"), await fleet.master()
    entries = (
        *keyed_table(tmp_path, "a\nb\nc", keyed).models,
        ModelEntry("free", (), (BackendEntry(free.url),)),
    )
    gateway = await fleet.gateway(table=RoutingTable(entries), api_key="front")
    assert await statuses(gateway, None, "b", "front") == [401, 401, 200]
    assert [(await gateway.chat("free", key))[0] for key in (None, "front")] == [401, 200]
    assert b"front" not in b"".join(keyed.requests + free.requests)
    assert (await gateway.http.get("/v1/models")).status == 401
    assert (await gateway.http.get("/status")).status == 200


async def test_a_master_with_another_key_is_explained(fleet):
    master = await fleet.master(api_key="back")
    status, body = await (await fleet.gateway(master, api_key="front")).chat("tested", "front")
    assert status == 401 and "--backend-key" in body["error"]["message"]
    assert await statuses(await fleet.gateway(master, api_key="back"), "back") == [200]
    gateway = await fleet.gateway(master, api_key="front", backend_key="back")
    assert await statuses(gateway, "front") == [200]


async def test_the_masters_relay_routes_need_its_key(fleet):
    rig = (await fleet.master(api_key="secret")).rig
    for name in ("chat", "completion", "isolation"):
        assert (await rig.http.post(f"/relay/v1/{name}", json={})).status == 401


@pytest.mark.parametrize("own_key", [None, "front"])
async def test_a_reply_goes_on_at_a_master_that_has_been_given_a_key(fleet, own_key):
    master = await fleet.master(0.004)
    gateway = await fleet.gateway(master, api_key=own_key, backend_key=own_key and "secret")
    answer = asyncio.create_task(gateway.chat("tested", own_key or "secret", max_tokens=150))
    (await until_generated([master], 20)).kill()
    assert b"secret" not in b"".join(master.requests)
    await restart(master, api_key="secret")
    assert (await answer)[0] == 200


async def test_a_waiting_request_gets_the_clusters_new_key(fleet, tmp_path):
    gateway = await fleet.gateway(table=keyed_table(tmp_path, "old"), api_key="front")
    answer = asyncio.create_task(gateway.chat("tested", "front"))
    await until(lambda: gateway.model().waiting)
    gateway.gateway.registry.update(keyed_table(tmp_path, "new", await fleet.master(api_key="new")))
    assert (await answer)[0] == 200


async def test_the_page_gets_no_401_for_a_key_that_the_master_refuses(fleet):
    gateway = await fleet.gateway(await fleet.master(api_key="secret"))
    headers = {"Authorization": "Bearer wrong", "X-Cake-Page": "1"}
    response = await gateway.http.post("/v1/completions", json={"prompt": "hi"}, headers=headers)
    assert response.status == 403


@pytest.mark.parametrize("peer_key", [None, "shared"])
async def test_a_stranger_cannot_fill_the_budget_for_bodies_as_a_peer(fleet, peer_key):
    gateway = await fleet.gateway(table=table_of(), api_key="front", peer_key=peer_key)
    reader, writer = await asyncio.open_connection(*gateway.url[len("http://") :].split(":"))
    writer.write(b"POST /relay/v1/peer HTTP/1.1\r\nHost: a\r\nContent-Length: 99\r\n\r\n{")
    assert b" 403 " in await asyncio.wait_for(reader.readline(), 5)
    writer.close()
