"""Reads the routing table's file, and again whenever it changes."""

import asyncio
import logging
from collections.abc import Callable
from pathlib import Path

import msgspec
from yarl import URL

from cake_planner.errors import CakeError
from cake_planner.schema.master_status import topology_digest
from cake_planner.schema.routing_table import RoutingTable
from cake_runtime.throttled_log import ThrottledLog

log = logging.getLogger(__name__)

MAX_CHARACTERS = 4 << 20
_POLL_SECONDS = 0.1


def base_url(text: str, source: str) -> str:
    """A server's URL, in the form to which paths are added. Clients' URLs often end in /v1."""
    try:
        url = URL(text.strip() if "://" in text else f"http://{text.strip()}")
        is_valid = url.scheme in ("http", "https") and url.host and " " not in url.host and url.port
    except ValueError:
        is_valid = False
    if not is_valid or url.query_string or url.fragment or url.user or url.password:
        # The text is not quoted, because it may hold a password.
        raise CakeError(f"{source} needs a URL like http://10.0.0.5:8080, with no login or query")
    return str(url).rstrip("/").removesuffix("/v1")


class RoutesFile:
    def __init__(self, path: Path) -> None:
        self._path, self.digest, self.table = path, "", RoutingTable()
        self._refresh()

    async def follow(self, apply: Callable[[RoutingTable, str], None]) -> None:
        """Applies the table with its digest, now and after each change."""
        warnings = ThrottledLog(log)
        apply(self.table, self.digest)
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            try:
                if self._refresh():
                    apply(self.table, self.digest)
            except CakeError as error:
                warnings.warning(f"Keeping the previous routes: {error}")

    def _refresh(self) -> bool:
        try:
            # A pipe could not be read twice, and opening one may block every stream.
            if self._path.is_fifo():
                raise CakeError(f"--routes {self._path} is a pipe; name a regular file")
            with self._path.open(encoding="utf-8-sig") as file:
                text = file.read(MAX_CHARACTERS)
            if (digest := topology_digest(text)) == self.digest:
                return False
            table = msgspec.json.decode(text, type=RoutingTable)
        except OSError as error:
            raise CakeError(f"cannot read --routes {self._path}: {error.strerror}") from None
        except (ValueError, RecursionError) as error:
            raise CakeError(
                f"--routes {self._path} is not a routing table in JSON and UTF-8, of at most "
                f"{MAX_CHARACTERS >> 20} MiB: {error}"
            ) from None
        self.table, self.digest = self._checked(table), digest
        return True

    def _checked(self, table: RoutingTable) -> RoutingTable:
        source, replace = f"each master and peer in {self._path}", msgspec.structs.replace
        if len({model.name for model in table.models}) < len(table.models):
            raise CakeError(f"two models in {self._path} have the same name; rename one")
        models = (
            replace(m, backends=tuple(replace(b, url=base_url(b.url, source)) for b in m.backends))
            for m in table.models
        )
        return RoutingTable(tuple(models), tuple(base_url(peer, source) for peer in table.peers))
