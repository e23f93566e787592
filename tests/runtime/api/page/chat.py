"""What a user does on the page."""

import threading
from contextlib import contextmanager

from playwright.async_api import expect

LONG = "".join(f"{number} " for number in range(900))


def box(page):
    return page.get_by_role("textbox", name="Message")


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


async def submit(page, question):
    await expect(box(page)).to_be_focused()
    await page.keyboard.insert_text(question)
    await page.keyboard.press("Enter")


async def ask(page, question):
    await submit(page, question)
    return page.locator(".reply").last


async def wait_for_end(reply):
    await expect(reply).to_have_attribute("aria-busy", "false")


async def converse(page, *questions):
    for question in questions:
        await wait_for_end(await ask(page, question))


async def expect_questions(page, *questions):
    await expect(page.locator(".question")).to_have_text(list(questions))


async def open_chat(page, title):
    await button(page, "Chats").click()
    await page.get_by_role("link", name=title).click()


async def frames(page):
    """Waits until the page has laid out and scrolled for all that has happened."""
    await page.evaluate(
        "async () => { for (const _ of 'abc') await new Promise(requestAnimationFrame) }"
    )


@contextmanager
def stalled(rig):
    """The first stage computes nothing inside this block."""
    release = threading.Event()
    rig._servers[0]._compute.submit(release.wait)
    try:
        yield
    finally:
        release.set()
