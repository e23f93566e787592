"""How a gateway names and routes adapters. The fake model ignores their weights."""

import asyncio
from types import SimpleNamespace

import openai
import pytest

from cake_planner.schema.routing_table import BackendEntry, ModelEntry, RoutingTable
from cake_runtime.cli.client import ChatClient
from cake_runtime.weights.adapters import ServedAdapter
from tests.runtime.fakes import expected_text
from tests.runtime.gateway.fleet import until_generated
from tests.runtime.rig import until


def adapters(**digests):
    return tuple(ServedAdapter(name, digest) for name, digest in digests.items())


async def reply_to(gateway, model, tokens=4):
    return await gateway.client.chat.completions.create(
        model=model, messages=[{"role": "user", "content": "hello"}], max_tokens=tokens
    )


async def test_adapters_are_listed_and_chosen_by_name(fleet):
    one = await fleet.master(name="one", adapters=adapters(own="1", both="2", two="3"))
    two = await fleet.master(name="two", adapters=adapters(both="4"))
    gateway = await fleet.gateway(one, two)
    listed = {m.id: getattr(m, "parent", None) async for m in gateway.client.models.list()}
    assert listed == {
        "one": None,
        "two": None,
        "own": "one",
        "one:both": "one",
        "one:two": "one",
        "two:both": "two",
    }
    tags = (await (await gateway.http.get("/api/tags")).json())["models"]
    assert [tag["name"] for tag in tags] == [*listed]
    for name, master, served in [
        ("own:latest", one, "own"),
        ("one:both", one, "both"),
        ("two:both", two, "both"),
        ("one:two", one, "two"),
        ("two", two, "two"),
    ]:
        master.requests.clear()
        assert (await reply_to(gateway, name)).model == served and master.requests
    with pytest.raises(openai.BadRequestError, match="use one:both or two:both"):
        await reply_to(gateway, "both")


async def test_a_request_wakes_the_model_and_waits_for_a_master_with_its_adapter(fleet):
    def table(*masters, names=("new",)):
        backends = tuple(BackendEntry(master.url) for master in masters)
        entry = ModelEntry("tested", (), backends, asleep=not masters, adapters=names)
        return RoutingTable((entry, ModelEntry("other")))

    gateway = await fleet.gateway(table=table(names=("new", "dropped")))
    reply, dropped = (asyncio.create_task(reply_to(gateway, n)) for n in ("new", "dropped"))
    await until(lambda: gateway.model().waiting == 2)
    gateway.gateway.registry.update(table(old := await fleet.master()))
    with pytest.raises(openai.NotFoundError, match="dropped is no longer served"):
        await dropped
    await reply_to(gateway, "tested")
    assert not reply.done()
    gateway.gateway.registry.update(table(old, await fleet.master(adapters=adapters(new="1"))))
    assert (await reply).model == "new"


@pytest.mark.parametrize(("model", "resumes"), [("tested", True), ("same", True), ("new", False)])
async def test_a_resume_needs_only_its_own_adapter_to_be_equal(fleet, model, resumes):
    first = await fleet.master(0.004, adapters=adapters(same="1", new="2"))
    second = await fleet.master(adapters=adapters(more="0", new="3", same="1"))
    backends = BackendEntry(first.url), BackendEntry(second.url, standby=True)
    gateway = await fleet.gateway(table=RoutingTable((ModelEntry("tested", (), backends),)))
    reply = asyncio.create_task(reply_to(gateway, model, 100))
    (await until_generated([first], 20)).kill()
    if resumes:
        assert (await reply).choices[0].message.content == expected_text("hello", 100)
    else:
        with pytest.raises(openai.ConflictError, match="differs in its adapter new"):
            await reply


async def test_a_master_takes_the_same_spellings(fleet):
    master = (await fleet.master(adapters=adapters(own="1"))).rig
    for name in "own:latest", "tested:own", "tested:own:latest":
        assert (await reply_to(master, name)).model == "own"
    with pytest.raises(openai.NotFoundError):
        await reply_to(master, "other:own")


async def test_with_adapters_an_unknown_name_gets_404(fleet):
    master = await fleet.master(adapters=adapters(sql="1"), aliases=("cluster",))
    gateway = await fleet.gateway(master)
    async with openai.AsyncOpenAI(base_url=f"{master.url}/v1", api_key="none") as client:
        direct = SimpleNamespace(client=client)
        assert (await reply_to(direct, "cluster")).model == "tested"
        for server, url in (direct, master.url), (gateway, gateway.url):
            for name, served in ("", "tested"), ("tested", "tested"), ("sql:latest", "sql"):
                assert (await reply_to(server, name)).model == served
            with pytest.raises(openai.NotFoundError, match="there is no model 'sqll'"):
                await reply_to(server, "sqll")
            with pytest.raises(openai.NotFoundError):
                await server.client.models.retrieve("sqll")
            await asyncio.to_thread(ChatClient(f"{url}/v1", None).check)
