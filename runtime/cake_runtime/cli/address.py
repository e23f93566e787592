"""`--host` and `--port`, which each set one half of the API's address."""

import re
from dataclasses import dataclass
from typing import Annotated

from typer import Context, Option

from cake_planner.errors import CakeError

_ADDRESS = re.compile(r"(?P<host>\[.+\]|[^:]*)(?::(?P<port>[0-9]+))?")


def _check_host(context: Context, host: str | None) -> str | None:
    if host is None:
        return None
    if not host or host.count(":") == 1 or "/" in host or "]:" in host:
        raise CakeError(f"--host {host!r} is not a host; write it like 0.0.0.0, and use --port too")
    host = f"[{host.strip('[]')}]" if ":" in host else host
    _refuse_conflict(context, "host", host)
    return host


def _check_port(context: Context, port: int | None) -> int | None:
    if port is not None:
        _refuse_conflict(context, "port", str(port))
    return port


def _refuse_conflict(context: Context, half: str, value: str) -> None:
    """A flag overrides the default and CAKE_API, but no other flag. `--api` is parsed first."""
    api, source = context.params["api"], context.get_parameter_source("api")
    match = _ADDRESS.fullmatch(api)
    if source and source.name == "COMMANDLINE" and match and match[half] not in (None, "", value):
        raise CakeError(f"--{half} {value} conflicts with --api {api}; leave out one of them")


@dataclass(frozen=True, kw_only=True)
class AddressOptions:
    api_host: Annotated[
        str | None,
        Option("--host", metavar="HOST", help="Sets only the host of --api.", callback=_check_host),
    ] = None
    port: Annotated[
        int | None,
        Option(help="Sets only the port of --api.", min=0, max=65535, callback=_check_port),
    ] = None

    def applied_to(self, api: str) -> str:
        """A malformed address is left as it is, for `listen` to explain."""
        match = _ADDRESS.fullmatch(api)
        if not match or (self.port is None and not match["port"]):
            return api
        port = match["port"] if self.port is None else self.port
        return f"{self.api_host or match['host']}:{port}"
