"""The `cake-operator` command."""

import asyncio
import logging
import os
from contextlib import ExitStack, closing
from enum import StrEnum
from importlib.metadata import version
from typing import Annotated
from urllib.parse import urlsplit

import typer

from cake_operator.kube.lease import LEASE_SECONDS
from cake_operator.process import operate
from cake_operator.resources.pods import Image
from cake_operator.resources.profiles import DEFAULT_NAMESPACE
from cake_planner.errors import CakeError
from cake_planner.version import version_option
from cake_telemetry.sdk import Telemetry

EXAMPLE_URLS = {
    "--liveness": "http://0.0.0.0:8080/healthz",
    "--metrics": "http://0.0.0.0:9090/metrics",
}

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


class PullPolicy(StrEnum):
    ALWAYS = "Always"
    IF_NOT_PRESENT = "IfNotPresent"
    NEVER = "Never"


@app.command()
def run(
    runtime_image: Annotated[
        str,
        typer.Option(
            envvar="CAKE_RUNTIME_IMAGE",
            help="The image of a CakeCluster, CakeGateway or CakeJob that names none.",
        ),
    ] = f"cake-runtime:{version('cake-operator')}",
    runtime_image_pull_policy: Annotated[
        PullPolicy,
        typer.Option(envvar="CAKE_RUNTIME_IMAGE_PULL_POLICY", help="When to pull that image."),
    ] = PullPolicy.IF_NOT_PRESENT,
    own_namespace: Annotated[
        str,
        typer.Option(
            envvar="CAKE_OWN_NAMESPACE",
            help="The namespace of its Lease, and the only one whose profiles count.",
        ),
    ] = DEFAULT_NAMESPACE,
    liveness: Annotated[
        str | None,
        typer.Option(help=f"Where to answer probes, such as {EXAMPLE_URLS['--liveness']}."),
    ] = None,
    metrics: Annotated[
        str | None,
        typer.Option(help=f"Where to answer Prometheus, such as {EXAMPLE_URLS['--metrics']}."),
    ] = None,
    lease_seconds: Annotated[
        int,
        typer.Option(
            envvar="CAKE_LEASE_SECONDS",
            min=4,
            max=3600,
            help="How long a standby waits for an operator that no longer renews its Lease.",
        ),
    ] = LEASE_SECONDS,
    own_deployment: Annotated[
        str,
        typer.Option(
            envvar="CAKE_OWN_DEPLOYMENT", help="The operator's Deployment, which owns the Lease."
        ),
    ] = "",
    show_version: Annotated[bool, version_option("cake-operator")] = False,
) -> None:
    """Run the CakeClusters, CakeGateways and CakeJobs of every namespace.

    It logs in with KUBECONFIG, or with the pod's account.
    """
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    for chatty in ("kopf", "aiohttp.access"):
        logging.getLogger(chatty).setLevel(logging.WARNING)
    if os.environ.get("KUBECONFIG"):
        # Inside a pod, kopf would prefer the pod's account to the file that was asked for.
        os.environ.pop("KUBERNETES_SERVICE_HOST", None)
    try:
        asyncio.run(_try_listening({"--liveness": liveness, "--metrics": metrics}))
        image = Image(runtime_image, runtime_image_pull_policy.value)
        with closing(Telemetry("cake-operator")) as telemetry:
            lease = lease_seconds, own_deployment
            asyncio.run(operate(image, own_namespace, telemetry, liveness, metrics, *lease))
    except CakeError as error:
        typer.echo(f"error: {error}", err=True)
        raise typer.Exit(1) from None


async def _try_listening(urls: dict[str, str | None]) -> None:
    """Checks that each address can be bound. A bad one would fail late, with a traceback."""
    # The ports are held together, in case both options name the same one.
    with ExitStack() as held:
        for option, given in urls.items():
            if not given:
                continue
            try:
                url = urlsplit(given)
                if url.scheme != "http" or not url.hostname or not url.port:
                    raise ValueError(f"write it like {EXAMPLE_URLS[option]}")
                loop = asyncio.get_running_loop()
                server = await loop.create_server(asyncio.Protocol, url.hostname, url.port)
                held.callback(server.close)
            except (OSError, ValueError) as error:
                raise CakeError(f"cannot listen at {option}={given}: {error}") from None


def main() -> None:
    app()


if __name__ == "__main__":
    main()
