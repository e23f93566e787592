import asyncio

import pytest
from aiohttp import web

from cake_planner.errors import CakeError
from cake_runtime.api.errors import ApiError
from cake_runtime.api.images import fetch
from cake_runtime.api.images.fetch import ImageFetcher
from cake_runtime.api.images.reader import ImageReader
from cake_runtime.serving import address_of, listen, serving
from tests.runtime.api.images.pictures import file_of, noise
from tests.runtime.api.images.test_processor import tokenizer_of

PICTURE = file_of(noise(20, 20))


@pytest.fixture
async def hosts(rig):
    """Two servers, and the requests that each has had."""

    async def answer(http):
        seen[http.host].append(http.path)
        match http.path:
            case "/to":
                raise web.HTTPFound(http.query["url"])
            case "/signed":
                return web.Response(text=http.raw_path)
            case "/loop":
                raise web.HTTPFound("/loop")
            case "/endless" | "/stalled":
                await (response := web.StreamResponse()).prepare(http)
                while True:
                    await response.write(bytes(1 << 16 if http.path == "/endless" else 1))
                    await asyncio.sleep(0.001)
        return web.Response(body=PICTURE, status=200 if http.path == "/picture" else 404)

    seen = {}
    for _ in range(2):
        app, listener = web.Application(), listen("127.0.0.1:0", "test")
        app.router.add_get("/{path}", answer)
        seen[address_of(listener)] = []
        await rig.enter_async_context(serving(app, listener))
    return seen


async def fetched(listed, url, seconds=30):
    return await ImageFetcher(listed).fetch(url, asyncio.get_running_loop().time() + seconds)


async def test_only_a_listed_host_is_asked_even_after_a_redirect(hosts):
    listed, other = hosts
    assert await fetched([listed], f"http://{listed}/to?url=/picture") == PICTURE
    onward = f"http://{listed}/to?url=http://{other}/picture"
    for url in onward, f"http://{other}/picture?secret", f"http://{listed}@{other}/picture":
        with pytest.raises(ApiError, match=f" {other}, which --image-host does not list; send it"):
            await fetched([listed], url)
    with pytest.raises(ApiError, match="does not list"):
        await fetched(["127.0.0.1"], f"http://{other}/picture")
    assert not hosts[other]
    assert await fetched([listed, other], onward) == PICTURE


@pytest.mark.parametrize(
    ("path", "error"),
    [
        ("gone?secret", "status 404"),
        ("loop", "over 3 redirects"),
        ("endless", "over the limit"),
        ("stalled", "took over"),
        ("to?url=picture:1", "neither a data URL nor an HTTP one"),
    ],
)
async def test_a_fetch_has_limits(hosts, monkeypatch, path, error):
    monkeypatch.setattr(fetch, "MAX_IMAGE_BYTES", 1 << 18)
    host, _ = hosts
    with pytest.raises(ApiError, match=error) as raised:
        await fetched([host], f"http://{host}/{path}", 0.1 if path == "stalled" else 30)
    assert "secret" not in str(raised.value)


async def test_a_signed_url_is_sent_as_it_was_written(hosts):
    host, path = next(iter(hosts)), "/signed?key=a%2Fb%3Ac%7e&until=1%2C2"
    assert await fetched([host], f"http://{host}{path}") == path.encode()
    assert await fetched([host], f"http://{host}/signed?a=\u00e9") == b"/signed?a=%C3%A9"


async def test_the_wait_behind_other_fetches_has_the_same_limit(hosts, monkeypatch):
    monkeypatch.setattr(fetch, "FETCH_SECONDS", 0.01)
    monkeypatch.setattr("cake_runtime.api.images.reader._FETCHES", 0)
    host, _ = hosts
    reading = ImageReader(None, [host]).read([(f"http://{host}/picture", "messages")], 999)
    with pytest.raises(CakeError, match="too many images"):
        await asyncio.wait_for(reading.__aenter__(), 10)


async def test_urls_count_before_their_images_are_decoded(monkeypatch):
    monkeypatch.setattr("cake_runtime.api.images.reader.MAX_HELD_BYTES", 100)
    with pytest.raises(CakeError, match="too many images"):
        await ImageReader(None).read([("data:;base64," + "A" * 100, "messages")], 9).__aenter__()


async def test_a_url_is_fetched_each_time_and_only_once_all_are_allowed(hosts, vision_checkpoint):
    listed, other = hosts
    reader = ImageReader(tokenizer_of(vision_checkpoint("gemma3")[1]), [listed])
    good, bad = ((f"http://{host}/picture", "messages") for host in hosts)
    with pytest.raises(ApiError, match=f"image 2 is at {other}"):
        await reader.read([good, bad], 999).__aenter__()
    async with reader.read([good, good], 999) as images:
        assert images._images[0] is images._images[1]
    assert hosts == {listed: ["/picture"] * 2, other: []}


def test_a_name_stands_for_the_default_ports():
    fetcher = ImageFetcher(["Images.example", "[::1]:9000"])
    for url in "https://images.example/a", "http://IMAGES.example:80", "http://[::1]:9000/":
        fetcher.checked(url)
    for url in "http://images.example:81", "http://a.images.example", "", "http://[", "a.png":
        with pytest.raises(ApiError):
            fetcher.checked(url)


@pytest.mark.parametrize("host", ["https://a.example", "*", "*.example", "", "a:b", "a,b"])
def test_a_flag_that_is_not_a_host_is_refused(host):
    with pytest.raises(CakeError, match="--image-host takes"):
        ImageFetcher([host])
