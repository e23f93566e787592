"""A master of release 0.1.0, which reports no feature level and cannot resume."""

import asyncio

import openai
import pytest

from cake_runtime.master import pipeline
from tests.runtime.fakes import expected_text
from tests.runtime.gateway.fleet import table_of, until_generated
from tests.runtime.rig import until


@pytest.fixture(autouse=True)
def first_release(monkeypatch):
    monkeypatch.setattr(pipeline, "FEATURE_LEVEL", 0)


async def test_it_gets_the_clients_own_request(fleet):
    gateway = await fleet.gateway(master := await fleet.master(api_key="none"))
    assert await gateway.text("hello", 20) == expected_text("hello", 20)
    assert (await gateway.chat("tested", "wrong"))[0] == 401
    status, body = await gateway.chat("tested", "none", logit_bias={"99999": 1})
    assert (status, body["error"]["param"]) == (400, "logit_bias")
    assert b"/relay/" not in b"".join(master.requests)


async def test_its_stream_ends_with_an_error_but_an_unanswered_request_is_sent_again(fleet):
    first, second = await fleet.master(0.004), await fleet.master()
    second.kill()
    gateway = await fleet.gateway(table=table_of(tested=[first, second]))
    streamed, whole = (asyncio.create_task(ask("hi", 600)) for ask in (gateway.text, gateway.ask))
    await until(lambda: len(first.rig.engine.scheduler.running) == 2)
    await until_generated([first], 30)
    first.kill(), second.revive()
    with pytest.raises(openai.APIError, match="cannot resume replies"):
        await streamed
    assert (await whole).choices[0].message.content == expected_text("hi", 600)


async def test_a_request_is_sent_to_at_most_two_masters_that_crash(fleet):
    masters = [await fleet.master() for _ in range(3)]
    for master in masters:
        master.poison = b"hemlock"
    gateway = await fleet.gateway(*masters)
    with pytest.raises(openai.InternalServerError, match="two masters stopped"):
        await gateway.ask("hemlock", 3)
    assert sum(master.deaths for master in masters) == 2
