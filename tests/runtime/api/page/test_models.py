"""The web UI's choice of model, against a real gateway."""

import json

import pytest
from playwright.async_api import expect

from cake_planner.schema.routing_table import BackendEntry, ModelEntry, RoutingTable
from cake_runtime.master.scheduler import Scheduler
from cake_runtime.weights.adapters import ServedAdapter
from tests.runtime.api.page.chat import (
    ask,
    box,
    button,
    converse,
    expect_questions,
    open_chat,
    submit,
    wait_for_end,
)
from tests.runtime.api.scripted_fake import serve_script
from tests.runtime.gateway.fleet import Fleet

ODD = "org/<b>b</b>&c=#d"


class Site:
    def __init__(self, fleet, rig, monkeypatch):
        self._fleet, self._rig, self._monkeypatch = fleet, rig, monkeypatch
        self.sent = {}

    async def model(self, name, key=None, **entry):
        rig = await self._fleet.rig()
        self.sent[name] = await serve_script(rig, self._monkeypatch, "Yes", name=name, api_key=key)
        return ModelEntry(name, backends=(BackendEntry(rig.url),), **entry)

    async def open(self, page, *models, **settings):
        self.gateway = await self._fleet.gateway(table=RoutingTable(models), **settings)
        self._rig.url = self.gateway.url  # The only server that the page may ask.
        await page.goto(self.gateway.url)

    def route(self, *models):
        self.gateway.gateway.registry.update(RoutingTable(models))

    def questions(self):
        return {name: [chat[-1][1] for chat in chats] for name, chats in self.sent.items()}


@pytest.fixture
async def site(rig, tmp_path, monkeypatch):
    async with Fleet(tmp_path) as fleet:
        yield Site(fleet, rig, monkeypatch)


def choice(page):
    return page.get_by_role("combobox", name="Model")


async def test_each_conversation_keeps_its_model(site, page):
    await site.open(page, await site.model("a", aliases=("org/a",)), await site.model(ODD))
    await converse(page, "one")
    await expect(choice(page).locator("option")).to_have_text(["a", ODD])
    await button(page, "New chat").click()
    await choice(page).select_option(ODD)
    await expect(page).to_have_title(f"{ODD} · Cake")
    await expect(page.locator("header b")).to_have_count(0)
    await box(page).focus()
    await converse(page, "two")
    await open_chat(page, "one")
    await expect(choice(page)).to_have_value("a")
    await page.reload()
    await converse(page, "three")
    await button(page, "New chat").click()
    await converse(page, "four")
    assert site.questions() == {"a": ["one", "three"], ODD: ["two", "four"]}


async def test_one_model_has_no_choice_and_a_released_conversation_goes_on(site, page):
    await site.open(page, await site.model("org/a", aliases=("alias",)))
    turn = {"question": "old", "reasoning": "", "answer": "Yes", "speed": "", "ending": ""}
    settings = {"system": "", "temperature": ""}
    stored = json.dumps({"version": 1, "updated": 1, "settings": settings, "turns": [turn]})
    await page.evaluate("text => localStorage.setItem('cake.conversation.old', text)", stored)
    await open_chat(page, "old")
    await expect_questions(page, "old")
    await converse(page, "new")
    assert site.questions() == {"org/a": ["new"]}
    await expect(page.get_by_role("heading", level=1)).to_have_text("a")
    await expect(choice(page)).to_be_hidden()


async def test_only_a_message_wakes_a_model(site, page):
    awake, woken = await site.model("a"), await site.model("b")
    await site.open(page, awake, ModelEntry("b", asleep=True))
    await expect(page.locator("#stages li")).to_have_count(1)
    await choice(page).select_option("b")
    await expect(page.locator("#state")).to_have_text("asleep")
    await expect(page.locator("#stages li")).to_have_count(0)
    assert site.gateway.model("b").idle_seconds is None
    await box(page).focus()
    reply = await ask(page, "hello")
    await expect(page.locator("#state")).to_have_text("waking")
    await expect(reply).to_contain_text("Waking the model…")
    site.route(awake, woken)
    await wait_for_end(reply)
    await expect(reply.locator(".answer")).to_have_text("Yes")
    await expect(page.locator("#state")).to_have_text("ready")

    site.route(awake, ModelEntry("b", failed=True, message="it has no <room>"))
    await expect(page.locator("#state")).to_have_text("failed")
    await submit(page, "again")
    await expect(page.get_by_role("alert")).to_contain_text("it has no <room>")
    await expect(box(page)).to_have_value("again")


async def test_no_other_model_answers_for_one_that_has_gone(site, page):
    gone, other = await site.model("a"), await site.model("b")
    await site.open(page, gone, other)
    await converse(page, "one")
    site.route(other)
    await expect(page.locator("#state")).to_have_text("unavailable")
    await submit(page, "two")
    await expect(page.get_by_role("alert")).to_contain_text("no longer served here. Choose another")
    await choice(page).select_option("b")
    await expect(choice(page)).to_be_hidden()
    await button(page, "Send").click()
    await expect(page.locator(".answer")).to_have_text(["Yes", "Yes"])
    assert site.questions() == {"a": ["one"], "b": ["two"]}
    site.route()
    await button(page, "New chat").click()
    await expect(page.locator("#warning")).to_contain_text("no model yet")


async def enter_key(page, title, key):
    await expect(page.get_by_role("dialog", name=title)).to_be_visible()
    await page.get_by_label("API key", exact=True).fill(key)
    await page.keyboard.press("Enter")
    await expect(page.locator("#lock")).to_be_hidden()


async def test_each_model_of_an_open_gateway_may_need_its_own_key(site, page):
    await site.open(page, await site.model("a", "key-a"), await site.model("b", "key-b"))
    await submit(page, "one")
    await enter_key(page, "a needs an API key", "wrong")
    await page.keyboard.press("Enter")
    await expect(page.locator("#key-error")).to_contain_text("refused")
    await enter_key(page, "a needs an API key", "key-a")
    await converse(page, "")
    await choice(page).select_option("b")
    await box(page).focus()
    await submit(page, "two")
    await enter_key(page, "b needs an API key", "key-b")
    await converse(page, "")
    await page.reload()
    await choice(page).select_option("a")
    await box(page).focus()
    await converse(page, "three")
    assert site.questions() == {"a": ["one", "three"], "b": ["two"]}


async def test_a_gateways_own_key_opens_every_model(site, page):
    models = await site.model("a", "inner"), await site.model("b", "inner")
    await site.open(page, *models, api_key="outer", backend_key="inner")
    await enter_key(page, "This server needs an API key", "outer")
    await choice(page).select_option("b")
    await box(page).focus()
    await converse(page, "one")
    assert site.questions() == {"a": [], "b": ["one"]}


@pytest.mark.parametrize("through_gateway", [False, True])
async def test_an_adapter_can_be_chosen(site, rig, page, monkeypatch, through_gateway):
    adapters = (ServedAdapter("sql", "1"),)
    await serve_script(rig, monkeypatch, "Yes", name="a", adapters=adapters)
    numbers, add = [], Scheduler.add
    monkeypatch.setattr(
        Scheduler, "add", lambda *both: numbers.append(both[1].adapter) or add(*both)
    )
    if through_gateway:
        await site.open(page, ModelEntry("a", backends=(BackendEntry(rig.url),)))
    else:
        await page.goto(rig.url)
    await expect(choice(page).locator("option")).to_have_text(["a", "a:sql"])
    await converse(page, "one")
    await choice(page).select_option("a:sql")
    await expect(page).to_have_title("a:sql · Cake")
    await box(page).focus()
    await converse(page, "two")
    assert numbers == [0, 1]
