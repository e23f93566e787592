"""Real masters and workers that produce data for every dashboard panel, and the panels' queries."""

import asyncio
import json
import re
from contextlib import AsyncExitStack, asynccontextmanager, closing, suppress
from types import SimpleNamespace

import aiohttp
import openai
import pynvml
import yaml

from cake_operator.kube.kinds import CLUSTER, ClusterKey
from cake_operator.telemetry import ReconcileMetrics, serving_metrics
from cake_planner.schema.routing_table import ModelEntry, RoutingTable
from cake_recipes.telemetry import TelemetryCallback
from cake_runtime.serving import address_of, listen
from cake_runtime.telemetry.worker import WorkerTelemetry
from cake_runtime.worker.link_server import WorkerServer
from cake_telemetry.sdk import Telemetry
from tests.observability.stack import FILES
from tests.operator.control_plane import free_port
from tests.runtime.fakes import FakeRunner
from tests.runtime.gateway.fleet import Fleet
from tests.runtime.rig import Rig, hurry_verdicts
from tests.runtime.wire import Wire

NVML = {
    "nvmlInit": None,
    "nvmlDeviceGetHandleByUUID": "handle",
    "nvmlDeviceGetUtilizationRates": SimpleNamespace(gpu=40),
    "nvmlDeviceGetMemoryInfo": SimpleNamespace(used=1, free=2),
    "nvmlDeviceGetTemperature": 90,
    "nvmlDeviceGetPowerUsage": 70_000,
}
VARIABLES = {"$namespace": ".*", "$cluster": ".*", "$__rate_interval": "1m"}


def alerts():
    [group] = yaml.safe_load((FILES / "prometheus/alerts.yaml").read_text())["groups"]
    return {rule["alert"]: rule["expr"] for rule in group["rules"]}


def queries():
    """Returns the dashboard's queries, and each alert's query without its threshold."""
    panels = json.loads((FILES / "grafana/dashboard.json").read_text())["panels"]
    drawn = [target["expr"] for panel in panels for target in panel.get("targets", [])]
    filled = [re.sub(r"\$\w+", lambda name: VARIABLES[name[0]], query) for query in drawn]
    return filled + [re.sub(r"\s(==|>) [\d.]+$", "", query) for query in alerts().values()]


async def ask(prometheus, query):
    url = f"http://{prometheus}/api/v1/query"
    async with aiohttp.request("POST", url, data={"query": query}) as response:
        assert response.status in (200, 503), f"{query}: {await response.text()}"  # 503: starting
        found = (await response.json())["data"]["result"] if response.ok else []
    return [series for series in found if series["value"][1] != "NaN"]


async def without_data(prometheus, wanted, seconds=60):
    """Returns the queries that give no number before the timeout."""
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            while wanted:
                await asyncio.sleep(0.5)
                with suppress(aiohttp.ClientConnectionError):
                    wanted = [query for query in wanted if not await ask(prometheus, query)]
    return wanted


@asynccontextmanager
async def activity(folder, monkeypatch):
    """Runs a pipeline with a slow stage and one with a slow link. Yields (cluster, role, port)s."""
    hurry_verdicts(monkeypatch)
    for name, reading in NVML.items():
        monkeypatch.setattr(pynvml, name, lambda *_, reading=reading: reading)
    async with AsyncExitStack() as stack:
        enter, rigs, pods = stack.enter_async_context, [], []
        for cluster in ("slow-stage", "slow-link"):
            (folder / cluster).mkdir()
            rigs.append(rig := await enter(Rig(folder / cluster)))
            for name in "abc":
                delay = 0.06 if (cluster, name) == ("slow-stage", "b") else 0.003
                runner, telemetry = FakeRunner(name, delay), WorkerTelemetry({})
                await rig.start_worker(name, runner, telemetry=telemetry)
                probes = listen("127.0.0.1:0", "test")
                pods.append((cluster, "worker", _port(address_of(probes))))
                await enter(_probes(name, telemetry, probes))
            if cluster == "slow-link":
                rig.hosts["b"] = (await enter(Wire(rig.hosts["b"], pause=0.1))).host
            await rig.serve({"a": "0-3", "b": "4-7", "c": "8-11"})
            pods.append((cluster, "master", _port(rig.url)))
        asleep = RoutingTable((ModelEntry("never", asleep=True),))
        gateway = await (await enter(Fleet(folder))).gateway(table=asleep, wait_seconds=0.1)
        pods.append(("", "gateway", _port(gateway.url)))
        # The recipes have no metrics port, so their metrics are served on the operator's here.
        others, port = stack.enter_context(closing(Telemetry("cake-operator"))), free_port()
        await enter(serving_metrics(others, f"http://127.0.0.1:{port}/metrics"))
        jobs = *map(_chat, rigs), _wait_in_vain(gateway), _reconcile_and_train(others)
        tasks = list(map(asyncio.create_task, jobs))
        try:
            yield [*pods, ("", "operator", port)]
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)


def _port(address):
    return int(address.rpartition(":")[2])


def _probes(name, telemetry, listener):
    """The rig opens no probe port, so a second server exposes the worker's metrics."""
    probe_server = WorkerServer(name, FakeRunner(name, kind="cpu"), telemetry=telemetry)
    return probe_server.serving_probes(listener)


async def _chat(rig):
    while True:
        await rig.text("The same long prompt, which the prefix cache will come to hold.", 8)
        rig.runners["a"].faults.append(RuntimeError("a fault on purpose"))
        with suppress(openai.APIError):
            await rig.text("Doomed", 1)


async def _wait_in_vain(gateway):
    while True:
        await gateway.chat("never")


async def _reconcile_and_train(telemetry):
    async def fail(_):
        raise OSError

    reconcile = ReconcileMetrics(telemetry).measured(CLUSTER, fail)
    callback = TelemetryCallback(telemetry)
    callback.on_log(None, None, None, logs={"loss": 0.5})
    while True:
        with suppress(OSError):
            await reconcile(ClusterKey("default", "chat"))
        callback.on_step_end(None, None, None)
        await asyncio.sleep(0.2)
