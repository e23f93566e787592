import asyncio
import base64

import openai
import pytest

from cake_planner.errors import CakeError
from cake_runtime.api.auth import TOPOLOGY_PATH, auth_middleware
from cake_runtime.api.page import PATHS
from tests.runtime.fakes import expected_text

LOGIN = "zoë:pass:word"
HEADERS = {
    "nothing": "",
    "login": f"Basic {base64.b64encode(LOGIN.encode()).decode()}",
    "wrong login": f"Basic {base64.b64encode(b'zoe:pass').decode()}",
    "key": "bearer sesame",
    "key as a login": "Basic sesame",
}
ALL = set(HEADERS)


@pytest.mark.parametrize(
    ("key", "login", "page", "topology", "api"),
    [
        (None, LOGIN, {"login"}, {"login"}, ALL),
        ("sesame", None, ALL, {"key"}, {"key"}),
        ("sesame", LOGIN, {"login"}, {"login", "key"}, {"key"}),
    ],
)
async def test_which_credentials_each_route_accepts(rig, key, login, page, topology, api):
    await rig.serve({"a": "0-11"}, api_key=key, ui_auth=login)
    chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
    routes = dict.fromkeys(PATHS, page) | dict.fromkeys(["/health", "/ready", "/status"], ALL)
    routes |= {TOPOLOGY_PATH: topology, "/v1/models": api, "/api/v1/chat/completions": api}
    for path, admitted in routes.items():
        method, body = ("POST", chat) if "chat" in path else ("GET", None)
        for name, header in HEADERS.items():
            headers = {"Authorization": header} if header else {}
            async with rig.http.request(method, path, json=body, headers=headers) as response:
                assert response.status == (200 if name in admitted else 401), (path, name)
                if name not in admitted:
                    scheme = response.headers["WWW-Authenticate"].split()[0]
                    assert scheme == ("Basic" if "login" in admitted else "Bearer")


@pytest.mark.parametrize("login", ["", "hunter2", "hunter2:", ":hunter2", "me:hunter2\n"])
def test_a_malformed_login_is_refused_without_being_echoed(login):
    with pytest.raises(CakeError, match="--ui-auth") as refusal:
        auth_middleware(None, login)
    assert "hunter2" not in str(refusal.value)


async def test_the_api_key_protects_every_route_but_the_probes(rig):
    await rig.serve({"a": "0-11"}, api_key="sesame")
    with pytest.raises(openai.AuthenticationError, match="key is wrong"):
        await rig.ask("hello", 1)
    for path in ("/v1/models", "/api/v1/topology", "/v1/../v1/models", "/health/../v1/models"):
        for header in ("", "Bearer", "Bearer sesam", "Bearer sésame", "Basic sesame", "sesame"):
            response = await rig.http.get(path, headers={"Authorization": header})
            assert (response.status, (await response.json())["error"]["code"]) == (
                401,
                "invalid_api_key",
            )
    probes = await asyncio.gather(*map(rig.http.get, ("/health", "/ready", "/status")))
    assert [response.status for response in probes] == [200] * 3
    rig.client.api_key = "sesame"
    assert await rig.text("hello", 3) == expected_text("hello", 3)


async def test_the_key_may_come_in_x_api_key_and_either_header_is_enough(rig):
    await rig.serve({"a": "0-11"}, api_key="sesame", ui_auth=LOGIN)
    for path, headers, status in [
        ("/v1/models", {"X-Api-Key": "sesame"}, 200),
        ("/v1/models", {"x-api-key": "sesame", "Authorization": "Bearer other"}, 200),
        ("/v1/models", {"x-api-key": "other", "Authorization": "Bearer sesame"}, 200),
        ("/v1/models", {"x-api-key": "other", "Authorization": "Bearer other"}, 401),
        ("/v1/models", {"x-api-key": "other", "Authorization": HEADERS["login"]}, 401),
        ("/v1/models", {"x-api-key": ""}, 401),
        (TOPOLOGY_PATH, {"x-api-key": "sesame"}, 200),
        ("/", {"x-api-key": "sesame"}, 401),
        ("/", {"x-api-key": HEADERS["login"].removeprefix("Basic ")}, 401),
    ]:
        assert (await rig.http.get(path, headers=headers)).status == status, (path, headers)
    refusal = await rig.http.get("/v1/models", headers={"x-api-key": "other"})
    assert "key is wrong" in (await refusal.json())["error"]["message"]


async def test_only_the_page_is_refused_the_api_without_a_401(rig):
    await rig.serve({"a": "0-11"}, api_key="sesame", ui_auth=LOGIN)
    for name in ("login", "wrong login"):  # The second may be a proxy's.
        for header, status in {"X-Cake-Page": 403, "User-Agent": 401}.items():
            headers = {"Authorization": HEADERS[name], header: "Mozilla/5.0"}
            response = await rig.http.get("/v1/models", headers=headers)
            error = (await response.json())["error"]
            assert (response.status, error["code"]) == (status, "invalid_api_key")
