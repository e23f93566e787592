"""`cake worker`: starts a worker process, which runs the layers that a master assigns."""

import asyncio
import logging
import math
import os
import secrets
import socket
from collections.abc import Callable, Coroutine
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from ipaddress import ip_address
from typing import TYPE_CHECKING, Annotated

from typer import Option

from cake_planner.errors import CakeError
from cake_planner.model.checkpoint import Checkpoint
from cake_planner.model.hub import read_model
from cake_planner.schema.master_status import LINK_PORT
from cake_planner.schema.spec import is_hub_id
from cake_planner.schema.topology import WorkerEntry, parse_topology
from cake_runtime.cli import options
from cake_runtime.cli.options import HostOptions
from cake_runtime.cli.parent import exit_on_deadlock, exit_with_parent
from cake_runtime.cli.standby import import_model_code
from cake_runtime.discovery.packets import PORT, PROTOCOL, DiscoveredGpu, DiscoveryReply, key_hash
from cake_runtime.discovery.responder import DiscoveryResponder
from cake_runtime.imports import long_lived
from cake_runtime.link.messages import DeviceReport
from cake_runtime.link.tls import Credentials
from cake_runtime.master.topology import read_topology_text
from cake_runtime.serving import Shutdown, address_of, listen
from cake_runtime.weights.folder import record_whole, was_whole
from cake_runtime.worker.model_wait import wait_for_model

if TYPE_CHECKING:
    from cake_runtime.telemetry.worker import WorkerTelemetry
    from cake_runtime.worker.cards.children import Children
    from cake_runtime.worker.link_server import WorkerServer

log = logging.getLogger(__name__)

_MAX_WORKERS_PER_HOST = 64
_BETWEEN_ROUTES_SECONDS = 10.0
"""A worker that has lost its master's link for less than this still counts as that master's."""
_NO_MASTER_SECONDS = 60.0

_option = options.section("Worker")


@dataclass(frozen=True, kw_only=True)
class WorkerOptions:
    """The options that only a worker takes."""

    name: Annotated[
        str | None,
        _option("The worker's name, as in the topology file. [default: based on the host name]"),
    ] = None
    address: Annotated[
        str | None,
        _option(
            "The address that the master connects to. [default: every interface, at the port of "
            f"this worker's entry in --topology, or else at {LINK_PORT}]",
            metavar="HOST:PORT",
        ),
    ] = None
    probe_address: Annotated[
        str | None, _option("The address that serves /health and /metrics.", metavar="HOST:PORT")
    ] = None
    discovery: Annotated[
        bool, _option("Answer masters' UDP broadcasts. Needs --cluster-key and no --topology.")
    ] = True
    socket_fd: Annotated[int | None, Option(hidden=True)] = None


def worker(
    model: Annotated[
        str | None, Option(help=f"{options.MODEL_HELP} [default: receive it from the master]")
    ] = None,
    *,
    worker_options: WorkerOptions,
    host: HostOptions,
) -> None:
    """Run the model layers that a master assigns."""
    from cake_runtime.telemetry.worker import WorkerTelemetry
    from cake_telemetry.sdk import exit_now

    key, entry = host.cluster_key, _topology_entry(worker_options, host)
    if not model and (not key or host.revision):
        raise CakeError(
            "a worker without a model receives it from its master; give both the same "
            "--cluster-key and give the worker no --revision, or give the worker a model"
        )
    discoverable = bool(key and worker_options.discovery and not host.topology)
    if worker_options.socket_fd is not None:
        exit_with_parent(exit_now)
        exit_on_deadlock()
    listener = _listener(worker_options, entry, any_port=discoverable)
    probes = (
        listen(worker_options.probe_address, "--probe-address")
        if worker_options.probe_address
        else None
    )
    ip, port, *_ = listener.getsockname()
    name = entry.name if entry else worker_options.name or _default_name(port)
    telemetry = WorkerTelemetry(os.environ, name)
    is_local = ip_address(ip).is_loopback
    if not key and not is_local:
        log.warning(
            "Anyone who can reach %s can use this worker and read what passes through it. Give "
            "the worker and its master the same --cluster-key.",
            address_of(listener),
        )
    can_respond = discoverable and not is_local and listener.family == socket.AF_INET
    responder = DiscoveryResponder(ip) if can_respond else None
    credentials = Credentials.of(key) if key else None
    checkpoint = None
    if model and host.revision in (None, "", "main") and _is_restart(model, worker_options):
        checkpoint = asyncio.run(wait_for_model(model, listener, probes, credentials))

    log.info("Starting: %s", name)
    import_model_code()
    server, children, first = _open(name, model, checkpoint, host, credentials, telemetry)

    async def announce(devices: list[DeviceReport]) -> None:
        if responder and key:
            await responder.answer(
                _discovery_reply(key, name, port, devices),
                has_master=lambda: server.seconds_without_master() < _BETWEEN_ROUTES_SECONDS,
            )

    async def run() -> None:
        async with children.running() as more:
            await serve([first, *more])

    async def serve(devices: list[DeviceReport]) -> None:
        telemetry.gpus.extend(device.id for device in devices[1:] if device.kind != "cpu")
        products = ", ".join(device.product for device in devices)
        log.info("%s listens on %s, with %s", name, address_of(listener), products)
        if discoverable and not can_respond:
            log.info("Discovery needs a non-loopback IPv4 address; list this worker in a topology")
        await _serve(server, listener, probes, partial(announce, devices), host.drain_seconds)

    asyncio.run(run())
    # Skips the normal teardown: a worker has no state to save, and its compute thread may be
    # blocked in a download.
    exit_now(0)


def _open(
    name: str,
    model: str | None,
    checkpoint: Checkpoint | None,
    host: HostOptions,
    credentials: Credentials | None,
    telemetry: "WorkerTelemetry",
) -> tuple["WorkerServer", "Children", DeviceReport]:
    """Opens the first card, while the processes of the others start."""
    from cake_runtime.worker.cards.child import ChildSpec
    from cake_runtime.worker.cards.children import Children
    from cake_runtime.worker.choose_runner import open_runner
    from cake_runtime.worker.device import stage_devices
    from cake_runtime.worker.link_server import WorkerServer

    with long_lived():  # This imports the model's family.
        stages, is_new = stage_devices(host.chosen_device, host.tensor_parallel), not checkpoint
        checkpoint = checkpoint or (read_model(model, host.revision) if model else None)
        spec = ChildSpec(
            worker=name,
            model=model,
            revision=checkpoint.revision if checkpoint else None,  # A branch may move.
            dtype=None if host.dtype == "auto" else host.dtype,
            cluster_key=host.cluster_key,
            log_level=log.getEffectiveLevel(),
        )
        children = Children(spec, stages)
        children.start()
        runner = open_runner(model, host.revision, stages[0], checkpoint)
    if model and is_new and not spec.revision:
        record_whole(model)
    server = WorkerServer(
        name, runner, credentials, (), spec.dtype, telemetry, None, children, children.folder
    )
    return server, children, runner.describe()


def _is_restart(model: str, worker_options: WorkerOptions) -> bool:
    """Whether the model is a folder that has been whole, as one that a master has read has."""
    if worker_options.socket_fd is not None:  # A master gives a Hub model with its revision.
        return True
    return was_whole(model) and (os.path.lexists(model) or not is_hub_id(model))


def _default_name(port: int) -> str:
    """A restart gets the same name, by which a master gives the worker its old layers."""
    return socket.gethostname() + ("" if port == LINK_PORT else f"-{port}")


def _topology_entry(worker_options: WorkerOptions, host: HostOptions) -> WorkerEntry | None:
    if not host.topology:
        return None
    name = worker_options.name or "worker"
    entries = {entry.name: entry for entry in parse_topology(read_topology_text(host.topology))}
    if name not in entries:
        choices = ", ".join(entries)
        raise CakeError(f"{host.topology} has no worker {name!r}; set --name to one of {choices}")
    return entries[name]


def _listener(
    worker_options: WorkerOptions, entry: WorkerEntry | None, any_port: bool
) -> socket.socket:
    if worker_options.socket_fd is not None:
        logging.getLogger("cake_runtime").setLevel(logging.WARNING)
        return socket.socket(fileno=worker_options.socket_fd)
    if entry and not worker_options.address:
        # The entry's host is how others reach this machine, which may be through NAT.
        everywhere = "[::]" if entry.host.startswith("[") else "0.0.0.0"
        return listen(f"{everywhere}:{entry.host.rpartition(':')[2]}", "--address")
    # Tries the ports in order, so that a restart gets the same port.
    if any_port and not worker_options.address:
        for port in range(LINK_PORT, LINK_PORT + _MAX_WORKERS_PER_HOST):
            with suppress(CakeError):
                return listen(f"0.0.0.0:{port}", "--address")
    return listen(worker_options.address or f"0.0.0.0:{LINK_PORT}", "--address")


def _discovery_reply(key: str, name: str, port: int, devices: list[DeviceReport]) -> DiscoveryReply:
    gpus = [DiscoveredGpu(device.product, device.memory_bytes) for device in devices]
    first = devices[0]
    platform = first.backend, first.hostname, first.os
    return DiscoveryReply(
        key_hash(key), name, port, gpus, *platform, PROTOCOL, secrets.token_hex(8)
    )


def _log_if_no_master(server: "WorkerServer") -> None:
    if math.isinf(server.seconds_without_master()):
        log.info(
            "No master has contacted this worker yet. It needs the master's --cluster-key, and "
            "either an entry in its topology, or the same network and an open UDP port %d",
            PORT,
        )


async def _serve(
    server: "WorkerServer",
    listener: socket.socket,
    probes: socket.socket | None,
    announce: Callable[[], Coroutine[None, None, None]],
    drain: float,
) -> None:
    shutdown = Shutdown()
    async with (
        server.serving_links(listener),
        server.serving_probes(probes) if probes else nullcontext(),
    ):
        announcing = asyncio.create_task(announce())
        asyncio.get_running_loop().call_later(_NO_MASTER_SECONDS, _log_if_no_master, server)
        await shutdown.requested()
        announcing.cancel()
        await shutdown.drain(server.busy, drain)
