"""Sending, stopping, settings, errors and scrolling."""

from playwright.async_api import expect

from cake_runtime.api.errors import ApiError
from tests.runtime.api.page.chat import (
    LONG,
    ask,
    box,
    button,
    converse,
    expect_questions,
    frames,
    stalled,
    submit,
    wait_for_end,
)
from tests.runtime.api.scripted_fake import ScriptedTokenizer, serve_script
from tests.runtime.fakes import FakeRunner
from tests.runtime.rig import until

PHONE = {"width": 360, "height": 640}
LINES = "".join(f"{number}\n" for number in range(900))
DISTANCE_TO_END = "node => node.scrollHeight - node.scrollTop - node.clientHeight"


def limit_prompts(monkeypatch, limit):
    prompt = ScriptedTokenizer.prompt

    def limited(*arguments, **named):
        if len(tokens := prompt(*arguments, **named)) > limit:
            raise ApiError("any words", "messages", "context_length_exceeded")
        return tokens

    monkeypatch.setattr(ScriptedTokenizer, "prompt", limited)


async def test_the_settings_are_sent_kept_and_taken_into_a_new_chat(rig, page, monkeypatch):
    await serve_script(rig, monkeypatch, "Oui")
    await page.goto(rig.url)

    async def request_for(question):
        async with page.expect_request("**/chat/completions") as request:
            await converse(page, question)
        body = (await request.value).post_data_json
        return body["messages"][0], body.get("temperature")

    assert await request_for("one") == ({"role": "user", "content": "one"}, None)
    await button(page, "Settings").press("Enter")
    await page.get_by_label("System prompt").fill("Speak French.")
    temperature = page.get_by_label("Temperature")
    await temperature.fill("7")
    await temperature.press("Enter")
    await expect(temperature).to_be_visible()
    await expect(page.locator("#in-use")).to_have_text("System prompt")
    await temperature.fill("0")
    await temperature.press("Enter")
    await page.reload()
    french = {"role": "system", "content": "Speak French."}, 0
    assert await request_for("two") == french
    await button(page, "New chat").click()
    assert await request_for("three") == french

    await button(page, "Settings").click()
    await page.get_by_label("System prompt").fill("")
    await button(page, "Done").click()
    await page.go_back()
    await expect_questions(page, "one", "two")
    assert await request_for("four") == french


async def test_a_huge_message_shows_once_and_its_error_stays_in_view(rig, page, monkeypatch):
    limit_prompts(monkeypatch, 4000)
    await serve_script(rig, monkeypatch, "Hello")
    await page.set_viewport_size(PHONE)
    await page.goto(rig.url)
    await page.locator("#pipeline summary").click()
    await box(page).focus()
    pasted = "word " * 5000 + "end"
    await submit(page, pasted)
    alert = page.get_by_role("alert")
    await expect(alert).to_have_text(
        "This message is too long for the model's context. Shorten it."
    )
    await expect(box(page)).to_have_value(pasted)
    await expect_questions(page)
    await expect(alert).to_be_in_viewport(ratio=1)
    await expect(button(page, "Send")).to_be_in_viewport(ratio=1)

    await box(page).clear()
    await converse(page, "short")
    await expect(alert).to_be_hidden()


async def test_an_overflow_blames_the_history_or_the_system_prompt(rig, page, monkeypatch):
    limit_prompts(monkeypatch, 100)
    sent = await serve_script(rig, monkeypatch, "Hello")
    await page.goto(rig.url)
    await converse(page, "x" * 98)
    await submit(page, "a")
    alert = page.get_by_role("alert")
    await expect(alert).to_contain_text(
        "This chat has filled the model's context. Start a new chat"
    )
    await button(page, "Send in a new chat").click()
    await expect_questions(page, "a")
    await wait_for_end(page.locator(".reply"))
    assert sent[-1] == [("user", "a")]

    await button(page, "Settings").click()
    await page.get_by_label("System prompt").fill("y" * 200)
    await button(page, "Done").click()
    await box(page).focus()
    await submit(page, "b")
    await expect(alert).to_contain_text("Shorten it under Settings")


async def test_a_refusal_says_what_to_do(rig, page):
    await rig.serve({"a": "0-11"})
    await page.goto(rig.url)
    await box(page).fill("Hi")
    advice = {400: "Change the", 401: "log in", 413: "Shorten", 429: "Wait", 502: "Try again"}
    for status, words in advice.items():
        refuse = lambda route, _, status=status: route.fulfill(status=status, body="<h1>A proxy")  # noqa: E731
        await page.route("**/chat/completions", refuse, times=1)
        await box(page).press("Enter")
        await expect(page.get_by_role("alert")).to_contain_text(words)
        await expect(box(page)).to_have_value("Hi")


async def test_a_question_stopped_before_its_first_token_returns_to_the_box(rig, page, monkeypatch):
    sent = await serve_script(rig, monkeypatch, "Hello")
    await page.goto(rig.url)
    with stalled(rig):
        await expect(await ask(page, "one")).to_contain_text("Waiting for the first token")
        await until(lambda: sent)
        await page.keyboard.insert_text("two")
        await page.keyboard.press("Escape")
        await expect_questions(page)
        await expect(box(page)).to_have_value("one\n\ntwo")
    await converse(page, "!")
    assert sent[-1] == [("user", "one\n\ntwo!")]


async def test_a_question_stopped_while_reasoning_stays_in_the_history(rig, page, monkeypatch):
    sent = await serve_script(rig, monkeypatch, f"<think>{LONG}", delay=0.02)
    await page.goto(rig.url)
    await expect(await ask(page, "one")).to_contain_text("0 1 2")
    await page.keyboard.press("Escape")
    await ask(page, "two")
    await until(lambda: len(sent) == 2)
    await expect_questions(page, "one", "two")
    assert sent[-1] == [("user", "one\n\ntwo")]


async def test_a_second_click_or_a_held_key_does_not_hit_the_other_button(rig, page, monkeypatch):
    await serve_script(rig, monkeypatch, LONG, delay=0.05)
    await page.goto(rig.url)
    await box(page).fill("count")
    await button(page, "Send").dblclick(delay=30)
    reply = page.locator(".reply")
    await expect(reply).to_contain_text("0 1 2")
    await button(page, "Settings").click()
    await page.keyboard.press("Escape")  # This closes only the dialog.
    await expect(reply).to_have_attribute("aria-busy", "true")

    await box(page).fill("draft")
    await button(page, "Stop").dblclick(delay=30)
    await expect(reply.locator(".speed")).to_contain_text("stopped")
    await expect(box(page)).to_have_value("draft")

    await box(page).press("Enter")
    await expect(reply.last).to_contain_text("0 1 2")
    await box(page).fill("another")
    await button(page, "Stop").focus()
    for _ in range(2):
        await page.keyboard.down("Enter")
    await expect(box(page)).to_have_value("another")
    await expect_questions(page, "count", "draft")


async def test_the_view_follows_the_reply_until_the_user_scrolls_up(rig, page, monkeypatch):
    await serve_script(rig, monkeypatch, LINES, {"a": "0-5", "b": "6-11"}, delay=0.01)
    await page.set_viewport_size(PHONE)
    await page.goto(rig.url)
    transcript, answer = page.locator("#transcript"), (await ask(page, "count")).locator(".answer")

    async def distance_after_more_lines():
        await expect(answer).to_contain_text(f"{len((await answer.inner_text()).split()) + 4}\n")
        await frames(page)
        return await transcript.evaluate(DISTANCE_TO_END)

    await expect(answer).to_contain_text("30")
    await box(page).fill("a\n" * 9)
    assert await distance_after_more_lines() < 2
    await box(page).clear()
    assert await distance_after_more_lines() < 2

    await rig.stop_worker("b")
    await expect(page.locator("#warning")).to_be_visible()
    await frames(page)
    assert await transcript.evaluate(DISTANCE_TO_END) < 2
    await rig.start_worker("b", FakeRunner("b", 0.01))
    await expect(page.locator("#warning")).to_be_hidden()
    assert await distance_after_more_lines() < 2

    await transcript.evaluate("node => node.scrollBy(0, -20)")
    assert await distance_after_more_lines() > 60
    await transcript.evaluate("node => node.scrollTo(0, node.scrollHeight)")
    assert await distance_after_more_lines() < 2
