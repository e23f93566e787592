"""Fetches an image's URL, from the hosts that --image-host lists and no others."""

import asyncio
import re
from collections.abc import Sequence

import aiohttp
from yarl import URL

from cake_planner.errors import CakeError
from cake_runtime.api.images.decode import MAX_IMAGE_BYTES, BadImage, too_many_bytes

FETCH_SECONDS = 30.0
"""For all of a request's images together."""
MAX_REDIRECTS = 3
_REDIRECTS = (301, 302, 303, 307, 308)
_ENCODED = re.compile("[!-~]+")
_WAY_OUT = "send it as a data URL"
_HEADERS = {"Accept": "image/jpeg, image/png, image/webp, image/gif", "Accept-Encoding": "identity"}


class ImageFetcher:
    def __init__(self, hosts: Sequence[str]) -> None:
        """A host without a port stands for the default ports of HTTP and HTTPS."""
        self._hosts = set(map(_host_and_port, hosts))

    def checked(self, address: str, base: URL | None = None) -> URL:
        """No error quotes more than the host, since the rest may hold a signature."""
        try:
            url = base.join(_parsed(address)) if base else _parsed(address)
        except ValueError:
            url = URL()
        if url.scheme not in ("http", "https") or not url.raw_host:
            raise BadImage(f"is at neither a data URL nor an HTTP one; {_WAY_OUT}")
        ports = (url.port, None) if url.is_default_port() else (url.port,)
        if self._hosts.isdisjoint((url.raw_host, port) for port in ports):
            raise BadImage(
                f"{'redirects to' if base else 'is at'} {_host(url)}, which --image-host does not "
                f"list; {_WAY_OUT}"
            )
        return url

    async def fetch(self, address: str, deadline: float) -> bytes:
        url = self.checked(address)
        try:
            async with (
                asyncio.timeout_at(deadline),
                aiohttp.ClientSession(headers=_HEADERS, auto_decompress=False) as session,
            ):
                for _ in range(1 + MAX_REDIRECTS):
                    async with session.get(url, allow_redirects=False) as response:
                        if response.status not in _REDIRECTS:
                            return await _body(response)
                        url = self.checked(response.headers.get("Location", ""), url)
            cause = f"over {MAX_REDIRECTS} redirects"
        except TimeoutError:
            cause = f"the request's images took over {FETCH_SECONDS:g} s"
        except aiohttp.ClientResponseError as error:
            cause = f"status {error.status}"
        except (aiohttp.ClientError, OSError, ValueError) as error:
            cause = type(error).__name__
        raise BadImage(f"could not be fetched from {_host(url)} ({cause}); {_WAY_OUT}")


def _parsed(address: str) -> URL:
    """yarl would change the escapes of the path and the query, which a signature may cover."""
    url = URL(address)
    if not _ENCODED.fullmatch(address):
        return url
    given = URL(address, encoded=True)
    path, query = given.raw_path, given.raw_query_string
    return URL.build(
        scheme=url.scheme, authority=url.raw_authority, path=path, query_string=query, encoded=True
    )


async def _body(response: aiohttp.ClientResponse) -> bytes:
    response.raise_for_status()
    body = bytearray()
    while max(len(body), response.content_length or 0) <= MAX_IMAGE_BYTES:
        if not (piece := await response.content.readany()):
            return bytes(body)
        body += piece
    raise too_many_bytes()


def _host(url: URL) -> str:
    return str(url.host_port_subcomponent)[:100]


def _host_and_port(host: str) -> tuple[str, int | None]:
    try:
        url = URL(f"//{host}")
        if url.raw_host and set(host).isdisjoint("/@*?#, "):
            return url.raw_host, url.explicit_port
    except ValueError:
        pass
    raise CakeError(
        "--image-host takes one host's name, with a port unless that is 80 or 443, such as "
        "images.example.com or minio:9000; leave out the scheme, the path and any wildcard",
        "InvalidArgument",
    )
