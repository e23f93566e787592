"""The operator's main loop: it wires the informers to the work queues and runs the reconcilers."""

import asyncio
import logging
import os
import secrets
import signal
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from typing import Any

import aiohttp
import kopf
from aiohttp import web

from cake_operator.clusters.reconcile import ClusterReconciler
from cake_operator.endpoint import serving_url
from cake_operator.gateways.reconcile import GatewayReconciler
from cake_operator.health.gateways import GatewayPoller
from cake_operator.health.masters import MasterPoller
from cake_operator.jobs.reconcile import JobReconciler
from cake_operator.kube.api import KubeClient, KubeError
from cake_operator.kube.gpu_pod_informer import GpuPodInformer
from cake_operator.kube.informer import Informer, kopf_settings
from cake_operator.kube.kinds import (
    CAKE_JOB,
    CLUSTER,
    GATEWAY,
    WATCHED,
    ClusterKey,
    GatewayKey,
    JobKey,
)
from cake_operator.kube.lease import LEASE_SECONDS, LeaderElection
from cake_operator.kube.store import ObjectStore
from cake_operator.kube.workqueue import WorkQueue
from cake_operator.ledger import GpuLedger, Key
from cake_operator.resources.pods import Image
from cake_operator.telemetry import ReconcileMetrics, serving_metrics
from cake_planner.errors import CakeError
from cake_telemetry.sdk import Telemetry

PARALLEL_PASSES = 8

log = logging.getLogger(__name__)


@contextmanager
def _plain_errors(action: str) -> Iterator[None]:
    """Turns a start that cannot work into a plain error, where kopf would retry silently."""
    try:
        yield
    except kopf.LoginError:
        raise CakeError("found no credentials; set KUBECONFIG, or install the Helm chart") from None
    except KubeError as error:
        advice = "the Helm chart installs the CRD and the roles that the operator needs"
        raise CakeError(f"cannot {action}: {error}; {advice}") from None
    except (aiohttp.ClientError, TimeoutError) as error:
        raise CakeError(f"cannot reach the API server: {error or 'it does not answer'}") from None


async def connect(session: aiohttp.ClientSession, informer: Informer) -> KubeClient:
    """Logs in and fills the store."""
    with _plain_errors("log in"):
        api = KubeClient(session)
    for kind in WATCHED:
        with _plain_errors(f"list {kind.plural}"):
            await informer.fill(api, kind)
    return api


async def operate(
    image: Image,
    own_namespace: str,
    telemetry: Telemetry,
    liveness: str | None,
    metrics: str | None,
    lease_seconds: int = LEASE_SECONDS,
    own_deployment: str = "",
) -> None:
    """Stands by until it holds the Lease, and then reconciles, until SIGTERM or SIGINT."""
    with suppress(asyncio.CancelledError):
        async with AsyncExitStack() as stack:
            _cancel_on_signals()
            asyncio.get_running_loop().set_exception_handler(report_unless_closing)
            session = await stack.enter_async_context(aiohttp.ClientSession())
            with _plain_errors(f"list {CLUSTER.plural}"):
                api = KubeClient(session)
                await api.uids(CLUSTER)  # A standby that could never work must not look healthy.
            election = LeaderElection(
                api, own_namespace, _identity(), lease_seconds, own_deployment
            )
            stack.push_async_callback(election.release)
            with _plain_errors(f"take {election}"):
                await election.attempt()
            await stack.enter_async_context(serving_metrics(telemetry, metrics))
            if liveness:
                await stack.enter_async_context(_answering_probes(liveness))
            async with election.leading():
                await _reconcile(image, own_namespace, telemetry, election)


def _cancel_on_signals() -> None:
    """kopf replaces these handlers with its own once it runs."""
    task = asyncio.current_task()
    assert task
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, task.cancel)


def report_unless_closing(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """kopf leaves a watch's generators open if it is cancelled during an event.

    asyncio then closes them all at once on exit, and reports that they got in each other's way.
    """
    if "asyncgen" not in context:
        loop.default_exception_handler(context)


def _identity() -> str:
    """A restarted container takes its pod's Lease back at once, since the old one has ended."""
    return os.environ.get("K8S_POD_NAME") or f"{socket.gethostname()}_{secrets.token_hex(4)}"


@asynccontextmanager
async def _answering_probes(url: str) -> AsyncIterator[None]:
    """kopf's own endpoint would not do, because a standby does not run kopf."""

    async def healthy(_: web.Request) -> web.Response:
        response = web.json_response({})
        response.force_close()  # On exit, kopf waits for the task of every open connection.
        return response

    async with serving_url(url, healthy):
        yield


async def _reconcile(
    image: Image, own_namespace: str, telemetry: Telemetry, election: LeaderElection
) -> None:
    """Lists only now, so that the ledger has all that the Lease's last holder promised."""
    store, queue = ObjectStore(own_namespace), WorkQueue[ClusterKey]()
    job_queue, gateway_queue = WorkQueue[JobKey](), WorkQueue[GatewayKey]()
    gpu_pod_informer = GpuPodInformer()

    def enqueue(key: Key | GatewayKey) -> None:
        if isinstance(key, JobKey):
            job_queue.add(key)
        elif isinstance(key, GatewayKey):
            gateway_queue.add(key)
        else:
            queue.add(key)

    ledger = GpuLedger(store, gpu_pod_informer, enqueue)
    informer = Informer(store, ledger, enqueue)
    # Masters that do not answer must not use up the connections that the API server needs.
    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(connector=connector, middlewares=[election.fence]) as session:
        api = await connect(session, informer)
        masters = MasterPoller(session, queue.add)
        gateway_pods = GatewayPoller(session, gateway_queue.add, queue.add)
        reconciler = ClusterReconciler(api, store, ledger, masters, image, queue, gateway_pods)
        gateways = GatewayReconciler(api, store, gateway_pods, image, gateway_queue, queue.add)
        jobs = JobReconciler(api, store, ledger, image, job_queue)
        informer.wake_jobs()
        jobs.wake_expiring()
        registry = informer.registry()

        async def reconcile_cluster(key: ClusterKey) -> bool:
            # All that a routing table shows causes a cluster's pass, or is written by one.
            try:
                return await reconciler.reconcile(key)
            finally:
                gateways.enqueue_all(key.namespace)

        async def work() -> None:
            await asyncio.gather(gpu_pod_informer.follow(api, ledger.gpu_pods_changed), serve())

        async def serve() -> None:
            await gpu_pod_informer.listed.wait()
            log.info("Serving CakeClusters in every namespace, with the image %s", image.name)
            measured = ReconcileMetrics(telemetry).measured
            cluster_pass = measured(CLUSTER, reconcile_cluster)
            job_pass = measured(CAKE_JOB, jobs.reconcile)
            gateway_pass = measured(GATEWAY, gateways.reconcile)
            passes = (queue.work(cluster_pass) for _ in range(PARALLEL_PASSES))
            job_passes = (job_queue.work(job_pass) for _ in range(PARALLEL_PASSES))
            gateway_passes = (gateway_queue.work(gateway_pass) for _ in range(PARALLEL_PASSES))
            await asyncio.gather(informer.sweep(api), *passes, *job_passes, *gateway_passes)

        @kopf.on.cleanup(registry=registry)
        async def stop(**_: Any) -> None:
            working.cancel()
            masters.close()
            gateway_pods.close()

        # The reconcilers and kopf share a task group, so that the process exits if either fails.
        async with asyncio.TaskGroup() as tasks:
            working = tasks.create_task(work())
            await kopf.operator(
                registry=registry, settings=kopf_settings(), clusterwide=True, standalone=True
            )
            working.cancel()
