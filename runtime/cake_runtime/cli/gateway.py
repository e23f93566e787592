"""`cake gateway`: one endpoint for several masters."""

import asyncio
import logging
import os
import socket
from collections.abc import Callable, Coroutine
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cake_planner.errors import CakeError
from cake_planner.schema.master_status import API_PORT
from cake_runtime.api.key_file import ApiKeyFile
from cake_runtime.cli import options
from cake_runtime.cli.address import AddressOptions
from cake_runtime.gateway.limits import MAX_WAITING, WAIT_SECONDS
from cake_runtime.serving import Shutdown, address_of, listen, serving, tune_gc_for_streaming

if TYPE_CHECKING:
    from cake_runtime.gateway.app import Gateway, GatewaySettings

log = logging.getLogger(__name__)

LINGER_SECONDS = 5
"""Kubernetes goes on sending new connections to a pod for a moment after its SIGTERM."""

Controller = Callable[["Gateway"], Coroutine[None, None, None]]
"""Keeps a gateway's registry up to date, until it is cancelled or has nothing more to do."""

_models = options.section("Models")
_serving = options.section("Serving")


def gateway(
    backend: Annotated[
        list[str] | None,
        _models(
            "The URL of a master. Repeat it for several. Masters that report the same model name "
            "are its replicas.",
            metavar="URL",
        ),
    ] = None,
    routes: Annotated[
        Path | None,
        _models(
            "A routing table to use instead of --backend, as the operator writes it. It is read "
            "again when it changes.",
            metavar="FILE",
            readable=False,
        ),
    ] = None,
    peer: Annotated[
        list[str] | None,
        _models(
            "The URL of another replica of this gateway, with which it shares stored responses. "
            "Repeat it for several.",
            metavar="URL",
        ),
    ] = None,
    api: options.Api = f"127.0.0.1:{API_PORT}",
    *,
    address: AddressOptions = AddressOptions(),  # noqa: B008  It is frozen.
    wait_seconds: options.WaitSeconds = WAIT_SECONDS,
    max_queue: Annotated[
        int,
        _serving("How many requests may wait for one model. Further ones get HTTP 429.", min=1),
    ] = MAX_WAITING,
    drain_seconds: options.DrainSeconds = options.DRAIN_SECONDS,
    api_key: options.ApiKey = None,
    api_key_file: options.ApiKeyFilePath = None,
    backend_key: options.BackendKey = None,
    peer_key: options.PeerKey = None,
    ui_auth: options.UiAuth = None,
    cors_origin: options.CorsOrigins = None,
) -> None:
    """Serve several models, or replicas of one, on one endpoint.

    A request waits while its model starts, and goes on at another master if its own is lost.
    """
    from cake_runtime.gateway.app import GatewaySettings
    from cake_runtime.gateway.routes_file import RoutesFile, base_url

    if bool(backend) == bool(routes):
        raise CakeError("give either --backend URL for each master, or --routes FILE")
    if peer and (routes or not peer_key):
        raise CakeError("--peer needs --backend, and the same --peer-key at every replica")
    urls = [*dict.fromkeys(base_url(url, "--backend") for url in backend or ())]
    peers = [base_url(url, "--peer") for url in peer or ()]
    file = RoutesFile(routes) if routes else None

    async def control(gateway: "Gateway") -> None:
        if file:
            await file.follow(gateway.registry.update)
        else:
            gateway.registry.discover(urls, peers)

    settings = GatewaySettings(
        api_key=api_key,
        key_file=ApiKeyFile(api_key_file) if api_key_file else None,
        ui_auth=ui_auth,
        backend_key=backend_key,
        peer_key=peer_key,
        cors_origins=cors_origin or (),
        wait_seconds=wait_seconds,
        max_queue=max_queue,
    )
    listener = listen(address.applied_to(api), "--api")
    linger = LINGER_SECONDS if "KUBERNETES_SERVICE_HOST" in os.environ else 0
    asyncio.run(run_gateway(settings, control, listener, drain_seconds, linger))


async def run_gateway(
    settings: "GatewaySettings",
    controller: Controller,
    listener: socket.socket,
    drain_seconds: float,
    linger_seconds: float = 0,
) -> None:
    from cake_runtime.gateway.app import open_gateway
    from cake_telemetry.sdk import Telemetry

    shutdown, clock = Shutdown(), asyncio.get_running_loop().time
    with closing(Telemetry("cake-gateway")) as telemetry:
        async with open_gateway(settings, telemetry) as gateway, asyncio.TaskGroup() as tasks:
            control = tasks.create_task(controller(gateway))
            await asyncio.sleep(0)
            await gateway.registry.polled()
            tune_gc_for_streaming()
            url = f"http://{address_of(listener)}/v1"
            async with serving(gateway.app, listener):
                names = ", ".join(gateway.registry.models) or "no model yet"
                log.info("Ready at %s: %s", url, names)
                await shutdown.requested()
                gateway.draining, until = True, clock() + linger_seconds
                await shutdown.drain(lambda: gateway.busy() or clock() < until, drain_seconds)
                gateway.close()
            control.cancel()
