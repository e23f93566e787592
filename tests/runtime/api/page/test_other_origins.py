"""A page of another origin calls the API, under a real browser's CORS rules."""

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from playwright.async_api import Error

from tests.runtime.api.scripted_fake import serve_script

STREAM = """async ([url, key]) => {
  const response = await fetch(`${url}/v1/chat/completions`, {
    method: "POST",
    headers: { Authorization: `Bearer ${key}`, "Content-Type": "application/json" },
    body: JSON.stringify({ messages: [{ role: "user", content: "Hi" }], stream: true, odd: 1 }),
  });
  const ignored = response.headers.get("X-Cake-Ignored-Parameters");
  return [response.status, ignored, await response.text()];
}"""


async def blank_page(_):
    return web.Response(content_type="text/html")


async def test_only_an_allowed_origin_reads_a_stream_or_a_refusal(rig, page, monkeypatch):
    async with (
        RawTestServer(blank_page) as allowed,
        RawTestServer(blank_page) as other,
        await page.context.browser.new_page() as tab,  # `page` may only talk to the master.
    ):
        origins = [str(allowed.make_url(""))]
        await serve_script(rig, monkeypatch, "!", api_key="sesame", cors_origins=origins)
        await tab.goto(origins[0])
        status, ignored, stream = await tab.evaluate(STREAM, [rig.url, "sesame"])
        assert (status, ignored) == (200, "odd")
        assert '"!"' in stream and stream.endswith("data: [DONE]\n\n")
        status, _, refusal = await tab.evaluate(STREAM, [rig.url, "wrong"])
        assert status == 401 and "invalid_api_key" in refusal

        await tab.goto(str(other.make_url("")))
        with pytest.raises(Error, match="Failed to fetch"):
            await tab.evaluate(STREAM, [rig.url, "sesame"])
