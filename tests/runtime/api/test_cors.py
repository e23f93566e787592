import pytest

from cake_planner.errors import CakeError
from cake_runtime.api.cors import parse_origin

ORIGIN = "https://chat.example.com"
CHAT = "/v1/chat/completions"
BODY = {"model": "any", "messages": [{"role": "user", "content": "hi"}], "max_tokens": 3}
KEY = {"Authorization": "Bearer key"}
ALLOWED = "Access-Control-Allow-Origin"
CLIENT_HEADERS = [
    "authorization,content-type,x-stainless-lang,x-stainless-retry-count,openai-organization",
    "anthropic-dangerous-direct-browser-access,anthropic-version,content-type,x-api-key",
    "content-type,user-agent",
]


async def serve(rig, *origins, **options):
    await rig.serve({"a": "0-11"}, api_key="key", cors_origins=origins, **options)


async def preflight(rig, origin=ORIGIN, asked="content-type"):
    headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
    headers["Access-Control-Request-Headers"] = asked
    async with rig.http.options(CHAT, headers=headers) as response:
        return response


async def post(rig, path=CHAT, origin=ORIGIN, headers=KEY, **body):
    async with rig.http.post(path, json=BODY | body, headers=headers | {"Origin": origin}) as reply:
        await reply.read()
        return reply


@pytest.mark.parametrize(
    ("text", "origin"),
    [
        ("HTTPS://Chat.Example.com/", ORIGIN),
        ("https://chat.example.com:443", ORIGIN),
        ("http://localhost:443", "http://localhost:443"),
        ("http://[::1]:3000/", "http://[::1]:3000"),
        ("chrome-extension://abcdef", "chrome-extension://abcdef"),
        ("*", "*"),
    ],
)
def test_an_origin_is_written_as_a_browser_sends_it(text, origin):
    assert parse_origin(text) == origin


@pytest.mark.parametrize(
    "text",
    [
        *("", "null", "localhost:3000", "http://", "https://*.example.com", f"{ORIGIN}/chat"),
        *(f"{ORIGIN},{ORIGIN}", f"{ORIGIN}:99999", "https://me@example.com", f"{ORIGIN}\n"),
    ],
)
def test_what_no_browser_would_send_is_refused(text):
    with pytest.raises(CakeError, match=r"--cors-origin .* is not an origin"):
        parse_origin(text)


async def test_it_is_off_by_default(rig):
    await serve(rig)
    for response in (await preflight(rig), await post(rig)):
        assert not {ALLOWED, "Vary"} & set(response.headers)


async def test_a_preflight_needs_no_key_and_allows_the_clients_headers(rig):
    await serve(rig, "http://localhost:3000", "HTTPS://Chat.example.com/")
    for asked in CLIENT_HEADERS:
        response = await preflight(rig, asked=asked)
        assert (response.status, response.headers[ALLOWED]) == (204, ORIGIN)
        assert response.headers["Access-Control-Allow-Headers"] == asked
        assert "POST" in response.headers["Access-Control-Allow-Methods"]
    async with rig.http.options(CHAT, headers={"Origin": ORIGIN}) as no_preflight:
        assert no_preflight.status == 401


@pytest.mark.parametrize("allowed", [ORIGIN, "*"])
async def test_replies_streams_and_errors_can_be_read(rig, allowed):
    await serve(rig, allowed, max_queue=1)
    responses = [await post(rig), await post(rig, stream=True), await post(rig, max_tokens="x")]
    responses += [await post(rig, headers={}), await post(rig, "/nothing"), await post(rig, n=2)]
    assert [response.status for response in responses] == [200, 200, 400, 401, 404, 429]
    for headers in (response.headers for response in responses):
        assert (headers[ALLOWED], headers["Vary"]) == (allowed, "Origin")
        exposed = set(headers["Access-Control-Expose-Headers"].split(", "))
        assert {"Retry-After", "X-Cake-Ignored-Parameters"} <= exposed
        assert "Access-Control-Allow-Credentials" not in headers


async def test_another_origin_can_read_nothing(rig):
    await serve(rig, ORIGIN)
    for origin in (f"{ORIGIN}.example.org", f"{ORIGIN}:8443", "http://chat.example.com", "null"):
        refusal, reply = await preflight(rig, origin), await post(rig, origin=origin)
        assert (refusal.status, reply.headers["Vary"]) == (403, "Origin")
        assert ALLOWED not in refusal.headers and ALLOWED not in reply.headers
