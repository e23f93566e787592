"""`previous_response_id` across masters, and across a gateway's replicas."""

import asyncio

import openai
import pytest

from cake_runtime.api import bodies
from cake_runtime.gateway import peers
from tests.runtime.fakes import expected_text
from tests.runtime.rig import until


async def create(gateway, text, key="none", **more):
    responses = gateway.client.with_options(api_key=key).responses
    return await responses.create(model="tested", input=text, max_output_tokens=6, **more)


async def test_a_conversation_outlives_its_master_and_its_gateway(fleet):
    masters = [await fleet.master(), await fleet.master()]
    one, other = await fleet.peered_gateways(*masters)
    first = await create(one, "hello")
    await until(lambda: other.gateway.cache.read(f"/conversation/{first.id}"))
    next(master for master in masters if master.requests).kill()
    await one.stop()
    second = await create(other, "more", previous_response_id=first.id)
    history = f"hello{first.output_text}more"
    assert second.output_text == expected_text(history, 6)
    counted = await other.client.responses.input_tokens.count(
        input="more", previous_response_id=first.id
    )
    assert counted.input_tokens == len(history)


async def test_a_replica_asks_for_what_it_was_not_sent(fleet, monkeypatch):
    monkeypatch.setattr(peers, "_MAX_PUSHES", 0)
    one, other = await fleet.peered_gateways(await fleet.master())
    first = await create(one, "hello")
    items = [
        {"role": "user", "content": "so"},
        {"type": "item_reference", "id": first.output[0].id},
    ]
    referring = await create(other, [*items, {"role": "user", "content": "?"}])
    assert referring.output_text == expected_text(f"so{first.output_text}?", 6)
    assert (await create(other, "more", previous_response_id=first.id)).output_text
    assert (await other.client.responses.retrieve(first.id)).output_text == first.output_text
    await other.client.responses.delete(first.id)
    for gateway in one, other:
        with pytest.raises(openai.NotFoundError):
            await gateway.client.responses.retrieve(first.id)
        with pytest.raises(openai.BadRequestError, match="not stored"):
            await create(gateway, "more", previous_response_id=first.id)


async def test_a_keyed_models_response_needs_the_same_key(fleet):
    gateway = await fleet.gateway(await fleet.master(api_key="secret"))
    first = await create(gateway, "hello", "secret")
    for method in gateway.http.get, gateway.http.delete:
        assert (await method(f"/v1/responses/{first.id}")).status == 404
    assert (await create(gateway, "more", "secret", previous_response_id=first.id)).output_text


async def test_a_stranger_at_a_peers_address_learns_and_changes_nothing(fleet):
    master = await fleet.master()
    gateway = await fleet.gateway(master, peer_key="ours")
    stranger = await fleet.gateway(master, peer_key="theirs")
    tap = await fleet.link(stranger)
    gateway.gateway.registry.discover([master.url], [tap.url])
    first = await create(gateway, "a private matter " * 9)
    await until(lambda: len(b"".join(tap.requests)) > 1000)
    assert not any(word in b"".join(tap.requests) for word in (b"private", b"ours", b"resp_"))
    with pytest.raises(openai.NotFoundError):
        await stranger.client.responses.retrieve(first.id)
    for body in (b"", b"x" * 99):
        assert (await gateway.http.post(peers.PEER_PATH, data=body)).status == 403


async def test_a_made_up_key_beside_the_right_one_opens_no_response(fleet):
    gateway = await fleet.gateway(await fleet.master(api_key="secret"))
    first = await create(gateway, "hello", "none", extra_headers={"x-api-key": "secret"})
    with pytest.raises(openai.NotFoundError):
        await gateway.client.responses.retrieve(first.id)


async def test_a_stored_conversation_counts_as_part_of_the_body(fleet, monkeypatch):
    gateway = await fleet.gateway(master := await fleet.master())
    first = await create(gateway, "x" * 3000)
    master.kill()
    monkeypatch.setattr(bodies, "MAX_HELD_BYTES", 5000)
    waiting = asyncio.create_task(create(gateway, "more", previous_response_id=first.id))
    await until(lambda: gateway.model().waiting)
    with pytest.raises(openai.RateLimitError):
        await create(gateway, "more", previous_response_id=first.id, timeout=5)
    master.revive()
    await waiting
    await until(lambda: not gateway.gateway.busy())
    await create(gateway, "more", previous_response_id=first.id)


async def test_an_entry_too_large_to_push_is_fetched(fleet):
    first, second = (each.gateway.cache for each in await fleet.peered_gateways())
    first.share({"pictures": (data := bytes(9 << 20))})
    await second.fetch(["pictures"])
    assert second.read("pictures") == data
