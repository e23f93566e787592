"""Conversations and drafts are kept in the browser."""

import json

from playwright.async_api import expect

from tests.runtime.api.page.chat import (
    LONG,
    ask,
    box,
    button,
    converse,
    expect_questions,
    open_chat,
    stalled,
    submit,
)
from tests.runtime.api.scripted_fake import serve_script
from tests.runtime.rig import until

FILL_STORAGE = """() => {
  for (let size = 1 << 22, count = 0; size; ) {
    try { localStorage.setItem(`other${count++}`, "x".repeat(size)) } catch { size >>= 1 }
  }
}"""
BLOCK_STORAGE = """for (const name of ["localStorage", "sessionStorage"]) {
  Object.defineProperty(window, name, { get() { throw new DOMException("", "SecurityError") } });
}"""


async def expect_chats(page, *titles):
    await button(page, "Chats").click()
    await expect(page.locator("#chat-list a > :first-child")).to_have_text(list(titles))
    await page.keyboard.press("Escape")
    await box(page).focus()


async def delete_chat(page, title, accept=True):
    page.once("dialog", lambda dialog: dialog.accept() if accept else dialog.dismiss())
    await button(page, "Chats").click()
    await button(page, f"Delete {title}").click()
    await page.keyboard.press("Escape")
    await box(page).focus()


async def another_tab(page, url):
    tab = await page.context.new_page()
    await tab.goto(url)
    return tab


async def test_a_chat_and_its_draft_survive_reload_back_and_new_chat(rig, page, monkeypatch):
    sent = await serve_script(rig, monkeypatch, "<think>Hmm.</think>**Yes**")
    await page.goto(rig.url)
    await converse(page, "one")
    shown = await page.locator("#turns").inner_html()
    await page.keyboard.type("two")

    async def expect_the_first_chat():
        await expect(box(page)).to_have_value("two")
        assert await page.locator("#turns").inner_html() == shown

    await page.reload()
    await expect_the_first_chat()
    await page.goto("about:blank")
    await page.go_back(wait_until="commit")  # A page from the back/forward cache has no load event.
    await expect_the_first_chat()
    await button(page, "New chat").dblclick()
    await expect_questions(page)
    await page.keyboard.type("only a draft")
    await page.go_back(wait_until="commit")
    await expect_the_first_chat()
    await open_chat(page, "only a draft")
    await expect(box(page)).to_have_value("only a draft")

    tab = await another_tab(page, rig.url)
    await page.close()
    await expect_questions(tab)
    await open_chat(tab, "one")
    await expect(box(tab)).to_have_value("two")
    await converse(tab, "!")
    assert sent[-1] == [("user", "one"), ("assistant", "**Yes**"), ("user", "two!")]


async def test_a_deleted_chat_leaves_nothing_behind(rig, page, monkeypatch):
    await serve_script(rig, monkeypatch, "Yes")
    await page.goto(rig.url)
    await converse(page, "one")
    await button(page, "New chat").click()
    await converse(page, "two")
    await page.keyboard.type("draft")
    await delete_chat(page, "one", accept=False)
    await expect_chats(page, "two", "one")
    await delete_chat(page, "one")
    await expect_questions(page, "two")
    await delete_chat(page, "two")
    await expect_questions(page)
    await page.reload()
    assert await page.evaluate("localStorage.length") == 0


async def test_leaving_in_mid_reply_keeps_what_had_arrived(rig, page, monkeypatch):
    sent = await serve_script(rig, monkeypatch, LONG, delay=0.03)
    await page.goto(rig.url)
    await expect(await ask(page, "one")).to_contain_text("0 1 2 3")
    await page.reload()
    await expect(page.locator(".answer")).to_contain_text("0 1 2 3")
    await expect(page.locator(".speed")).to_contain_text("unfinished")
    await expect(await ask(page, "two")).to_contain_text("0 1 2")
    assert sent[-1][1][1].startswith("0 1 2 3")
    await button(page, "New chat").click()
    await until(rig.all_blocks_free)
    await page.go_back()
    await expect(page.locator(".answer").nth(1)).to_contain_text("0 1 2")

    with stalled(rig):
        await submit(page, "three")
        await until(lambda: len(sent) == 3)
        await page.reload()
        await expect_questions(page, "one", "two")
        await expect(box(page)).to_have_value("three")


async def test_two_tabs_keep_each_others_work(rig, page, monkeypatch):
    sent = await serve_script(rig, monkeypatch, "Yes")
    await page.goto(rig.url)
    tab = await another_tab(page, rig.url)
    await converse(page, "one")
    await converse(tab, "other")
    await expect_chats(tab, "other", "one")

    await open_chat(tab, "one")
    await expect_questions(tab, "one")
    await converse(tab, "two")
    await expect(page.locator(".answer")).to_have_text(["Yes", "Yes"])
    assert page.url == tab.url

    with stalled(rig):  # Both tabs go on from the same turn.
        await submit(page, "three")
        await expect_questions(tab, "one", "two", "three")
        await submit(tab, "four")
        await until(lambda: len(sent) == 5)
    for each in (page, tab):
        await expect(button(each, "Stop")).to_be_hidden()
        await each.reload()
    await expect(page.locator(".answer")).to_have_text(["Yes"] * 3)
    await expect_questions(tab, "one", "two", "three", "four")

    await tab.goto(page.url)
    await expect_questions(tab, "one", "two", "three")
    await box(page).fill("left")
    await page.reload()
    await tab.wait_for_function("() => JSON.stringify(localStorage).includes('left')")
    await box(tab).fill("right")
    await expect(tab).not_to_have_url(page.url)
    for each, draft in ((tab, "right"), (page, "left")):
        await each.reload()
        await expect(box(each)).to_have_value(draft)


async def test_full_storage_is_reported_and_deleting_a_chat_makes_room(rig, page, monkeypatch):
    await serve_script(rig, monkeypatch, "Yes")
    await page.goto(rig.url)
    await box(page).fill("old " * 500)
    await button(page, "New chat").click()
    await page.evaluate(FILL_STORAGE)
    await converse(page, "one", "two")
    await expect(page.locator("#storage")).to_contain_text("storage is full")
    await expect_questions(page, "one", "two")
    await delete_chat(page, ("old " * 20).strip())
    await expect(page.locator("#storage")).to_be_hidden()
    await page.reload()
    await expect_questions(page, "one", "two")


async def test_blocked_storage_is_reported_and_chats_last_as_long_as_the_page(
    rig, page, monkeypatch
):
    await serve_script(rig, monkeypatch, "Yes", api_key="sesame")
    await page.add_init_script(BLOCK_STORAGE)
    await page.goto(rig.url)
    await page.get_by_role("textbox", name="API key").fill("sesame")
    await page.keyboard.press("Enter")
    await converse(page, "one")
    await expect(page.locator("#storage")).to_contain_text("blocks this page's storage")
    await button(page, "New chat").click()
    await converse(page, "two")
    await open_chat(page, "one")
    await expect_questions(page, "one")
    await expect(page.locator(".answer")).to_have_text("Yes")


async def test_version_1_is_read_and_other_data_is_left_alone(rig, page, monkeypatch):
    turn = {"question": "kept", "reasoning": "", "answer": "Yes", "speed": "", "ending": ""}
    settings = {"system": "", "temperature": ""}
    good = {"version": 1, "updated": 1, "settings": settings, "turns": [turn]}
    changes = [{"version": 2}, {"turns": 3}, {"turns": [None]}, {"settings": None}]
    bad = ["{", "null", *(json.dumps(good | change) for change in changes)]
    stored = {f"cake.conversation.{index}": text for index, text in enumerate(bad)}
    stored |= {
        "cake.conversation.good": json.dumps(good),
        "cake.settings": "[]",
        "cake.draft.good": "7",
    }
    await serve_script(rig, monkeypatch, "Yes")
    await page.goto(f"{rig.url}/health")
    await page.evaluate("stored => Object.assign(localStorage, stored)", stored)

    await page.goto(f"{rig.url}/#2")
    await converse(page, "one")
    await button(page, "Chats").click()
    await expect(button(page, "Delete Unreadable chat")).to_have_count(len(bad))
    await page.get_by_role("link", name="kept").click()
    await expect_questions(page, "kept")
    assert stored.items() <= (await page.evaluate("({ ...localStorage })")).items()
