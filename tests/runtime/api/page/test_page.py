"""The web UI in headless Chromium, against a real master."""

import re

from playwright.async_api import expect

from tests.runtime.api.page.chat import (
    LONG,
    ask,
    box,
    button,
    converse,
    stalled,
    submit,
    wait_for_end,
)
from tests.runtime.api.scripted_fake import serve_script
from tests.runtime.fakes import FakeRunner
from tests.runtime.rig import hurry_verdicts, until

TWO = {"a": "0-3,8-11", "b": "4-7"}


async def test_a_keyboard_only_conversation_shows_html_as_text(rig, page, monkeypatch):
    markup = '<img src=x onerror="alert(1)"><script>alert(1)</script>'
    script = f"**Yes** {markup} ![picture]({{}}/leak.png)".format("http://example.invalid")
    sent = await serve_script(rig, monkeypatch, script, delay=0.002)
    await page.goto(rig.url)
    reply = await ask(page, "<i>one</i>")
    await expect(reply.locator(".answer")).to_have_text(f"Yes {markup} picture")
    await expect(reply.locator("strong")).to_have_text("Yes")
    await expect(reply.get_by_role("link")).to_have_attribute("rel", "noopener noreferrer")
    await expect(page.locator("#transcript :is(img, script, i)")).to_have_count(0)
    await wait_for_end(reply)
    await expect(reply.locator(".speed")).to_have_text(
        re.compile(rf"\d tokens/s · {len(script) + 1} tokens")
    )

    await wait_for_end(await ask(page, "two"))
    assert sent[-1] == [("user", "<i>one</i>"), ("assistant", script), ("user", "two")]
    await page.get_by_role("button", name="New chat").press("Enter")
    await wait_for_end(await ask(page, "three"))
    assert sent[-1] == [("user", "three")]


async def test_reasoning_is_shown_separately_and_not_sent_back(rig, page, monkeypatch):
    sent = await serve_script(rig, monkeypatch, "<think>Hmm.</think>Four.")
    await page.goto(rig.url)
    reply = await ask(page, "2+2")
    await expect(reply.locator(".answer")).to_have_text("Four.")
    await wait_for_end(reply)
    await expect(reply.get_by_text("Hmm.")).to_be_hidden()
    await reply.get_by_text("Reasoning").press("Enter")
    await expect(reply.get_by_text("Hmm.")).to_be_visible()
    await box(page).focus()
    await wait_for_end(await ask(page, "Sure?"))
    assert sent[-1][1] == ("assistant", "Four.")


async def test_stopping_frees_the_request_and_an_error_keeps_the_question(rig, page, monkeypatch):
    await serve_script(rig, monkeypatch, LONG, delay=0.05)
    await page.goto(rig.url)
    for stop in (
        page.get_by_role("button", name="Stop").click,
        lambda: page.press("body", "Escape"),
    ):
        reply = await ask(page, "count")
        await expect(reply).to_contain_text("0 1 2")
        await expect(reply.locator(".speed")).to_contain_text("tokens/s")
        await stop()
        await expect(reply.locator(".speed")).to_contain_text("stopped")
        await until(rig.all_blocks_free, 10)

    reply = await ask(page, "again")
    await expect(reply).to_contain_text("0 1 2")
    rig.engine.abort("the <b>card</b> melted")
    await expect(page.get_by_role("alert")).to_contain_text("The <b>card</b> melted. Try again.")
    await expect(reply.locator(".speed")).to_contain_text("unfinished")
    await rig.stop_master()
    await expect(page.locator("#state")).to_have_text("offline")
    await submit(page, "anyone?")
    await expect(page.get_by_role("alert")).to_contain_text(
        "does not answer. Check that the server"
    )
    await expect(box(page)).to_have_value("anyone?")


async def test_the_pipeline_view_shows_a_failover_and_the_reply_resumes(rig, page, monkeypatch):
    await serve_script(rig, monkeypatch, LONG, TWO, delay=0.02)
    described = rig.topology_path.read_text().replace("b:\n", "b:\n  description: on <attic>\n")
    rig.topology_path.write_text(described)
    await page.goto(rig.url)
    second = page.locator("#stages li").last
    await expect(second).to_have_text(
        re.compile(r"on <attic>Fakelayers 4-7Memory.* of 8.0 GiBLoad0%")
    )
    await expect(page.locator("#layers span")).to_have_text(["0-3", "4-7", "8-11"])

    reply = await ask(page, "count")
    await expect(second).to_contain_text(re.compile("Load[1-9]"))
    await rig.stop_worker("b")
    await expect(page.locator("#warning")).to_contain_text(
        re.compile(r"Failover under way.*\s.*\bb\b")
    )
    await expect(page.locator("#stages .state")).to_have_text(["waiting", "connecting"])
    before = await reply.locator(".answer").inner_text()
    await rig.start_worker("b")
    await expect(page.locator("#warning")).to_be_hidden()
    await expect(reply.locator(".answer")).to_contain_text(LONG[: len(before) + 20])


async def test_the_bottleneck_is_named_and_marked_only_while_it_works(rig, page, monkeypatch):
    hurry_verdicts(monkeypatch)
    await serve_script(rig, monkeypatch, LONG, {"stage-0": "0-5", "stage-1": "6-11"})
    monkeypatch.setattr("cake_runtime.master.bottleneck.LINGER_SECONDS", 3600)
    rig.runners["stage-1"].delay = 0.1
    await page.goto(rig.url)
    await expect(page.locator("#stages li")).to_have_count(2)
    await expect(page.locator("#bottleneck")).to_be_hidden()
    await ask(page, "count")
    await expect(page.locator("#bottleneck")).to_contain_text("Bottleneck: stage-1 is the slowest")
    await expect(page.locator("#stages li:last-child .slowest")).to_contain_text(
        "Load · bottleneck"
    )
    await expect(page.locator(".slowest")).to_have_count(1)
    with stalled(rig):  # The request runs, but stage-1 has nothing to do.
        await expect(page.locator("#stages li").last).to_contain_text("Load0%")
        await expect(page.locator("#bottleneck")).to_be_hidden()
    await expect(page.locator("#bottleneck")).to_be_visible()
    await button(page, "Stop").click()
    await expect(page.locator("#bottleneck")).to_be_hidden()
    await expect(page.locator(".slowest")).to_have_count(0)


async def test_a_lost_fast_path_shows_on_its_stage(rig, page, monkeypatch):
    monkeypatch.setattr(FakeRunner, "lost_paths", {"CUDA graphs": "<b>no</b>"}, raising=False)
    await serve_script(rig, monkeypatch, LONG, {"a": "0-11"})
    await page.goto(rig.url)
    lost = page.locator("#stages li .lost")
    await expect(lost).to_have_text("Lost fast path (CUDA graphs): <b>no</b>")


async def test_the_api_key_is_entered_once_on_a_phone_in_dark_mode(rig, page, monkeypatch):
    wide = f"```\n{'x' * 99}\n```\n{'y' * 99}"
    await serve_script(rig, monkeypatch, wide, api_key="sésame ключ")
    await page.set_viewport_size({"width": 320, "height": 600})
    await page.emulate_media(color_scheme="dark")
    await page.goto(rig.url)
    key = page.get_by_role("textbox", name="API key")
    await expect(key).to_be_focused()
    await key.fill("wrong")
    await key.press("Enter")
    await expect(page.get_by_role("alert")).to_contain_text("refused the API key")
    await key.fill("sésame ключ")
    await key.press("Enter")
    await expect(key).to_be_hidden()

    await page.reload()
    await expect((await ask(page, "wide")).locator(".answer")).to_contain_text("y" * 99)
    await page.locator("#pipeline summary").press("Enter")
    await expect(page.locator("#stages li")).to_be_in_viewport()
    await expect(page.get_by_role("button", name="Send")).to_be_in_viewport(ratio=1)
    overflowing = "all => all.filter(box => box.scrollWidth > box.clientWidth).length"
    assert not await page.locator("html, aside, #transcript").evaluate_all(overflowing)
    await expect(page.locator("body")).to_have_css("background-color", "rgb(25, 24, 23)")


async def test_a_login_in_the_address_and_a_key_work_together(rig, page, monkeypatch):
    await serve_script(rig, monkeypatch, "Hello", api_key="sesame", ui_auth="me:secret")
    await page.goto(rig.url.replace("//", "//me:secret@"))
    await page.get_by_role("textbox", name="API key").fill("sesame")
    await page.keyboard.press("Enter")
    await expect(page.get_by_role("textbox", name="API key")).to_be_hidden()
    await page.goto(rig.url)  # The browser has stored both the login and the key.
    await expect((await ask(page, "Hi")).locator(".answer")).to_have_text("Hello")


async def test_the_login_is_asked_for_once_and_the_key_does_not_outlast_the_tab(
    rig, page, monkeypatch
):
    await serve_script(rig, monkeypatch, "Hello", api_key="sesame", ui_auth="me:secret")
    devtools, prompts = await page.context.new_cdp_session(page), []

    async def resume(event):
        await devtools.send("Fetch.continueRequest", {"requestId": event["requestId"]})

    async def log_in(event):
        prompts.append(event["request"]["url"])
        login = {"response": "ProvideCredentials", "username": "me", "password": "secret"}
        answer = {"requestId": event["requestId"], "authChallengeResponse": login}
        await devtools.send("Fetch.continueWithAuth", answer)

    devtools.on("Fetch.requestPaused", resume)
    devtools.on("Fetch.authRequired", log_in)
    documents = [{"resourceType": "Document"}]
    await devtools.send("Fetch.enable", {"handleAuthRequests": True, "patterns": documents})
    await page.goto(rig.url)
    key = page.get_by_role("textbox", name="API key")
    await key.fill("wrong")
    await key.press("Enter")
    await expect(page.get_by_role("alert")).to_contain_text("refused the API key")
    await key.fill("sesame")
    await key.press("Enter")
    await expect(key).to_be_hidden()
    await page.reload()
    await converse(page, "Hi")
    await expect(page.locator(".answer")).to_have_text("Hello")
    assert prompts == [f"{rig.url}/"]
    lasting = await page.evaluate("JSON.stringify(localStorage) + document.cookie + location")
    assert "Hello" in lasting
    assert "sesame" not in lasting
