"""The command line of `kubectl cake`."""

import io
import json
import os
import signal
import sys
import time
from collections.abc import Sequence
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from cake_operator.kube.kinds import Object
from cake_operator.plugin.compose.translate import ImportOptions, render, translate
from cake_operator.plugin.fleet import live_fleet, saved_nodes
from cake_operator.plugin.live import LiveCluster
from cake_operator.plugin.profile import as_json, chosen_nodes, profile_fleet, show_fleet
from cake_operator.plugin.profile_store import ProfileStore
from cake_operator.plugin.render import plain, show_plan, show_skipped
from cake_operator.plugin.replan import request_replan
from cake_operator.plugin.report import reports, show_report
from cake_operator.plugin.smoketest_jobs import SmoketestSettings
from cake_planner.errors import CakeError
from cake_planner.inventory.occupancy import NOTHING_HELD
from cake_planner.inventory.profiles import Profile
from cake_planner.model.adapter_reader import adapter_weights, read_adapters
from cake_planner.model.checkpoint import Checkpoint, read_folder
from cake_planner.model.hub import read_hub
from cake_planner.model.shape import ModelShape, model_shape
from cake_planner.placement.cluster import NoFit, plan_cluster
from cake_planner.schema.manifest import load_manifest
from cake_planner.schema.spec import AdapterSpec, DraftSpec, ModelSpec
from cake_planner.version import version_option

POLL_SECONDS = 1

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


class Output(StrEnum):
    TABLE = "table"
    JSON = "json"


Kubeconfig = Annotated[
    Path | None, typer.Option(metavar="FILE", help="The kubeconfig of the live cluster.")
]
Context = Annotated[str | None, typer.Option(metavar="NAME", help="The kubeconfig's context.")]
Namespace = Annotated[
    str | None, typer.Option("--namespace", "-n", metavar="NAME", help="Default: the context's.")
]
OperatorNamespace = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="Where profiles are stored. Default: the Helm release's."),
]


@app.callback()
def cake(show_version: Annotated[bool, version_option("kubectl-cake")] = False) -> None:
    """Work with CakeClusters: one model, split over unequal GPUs."""


@app.command()
def plan(
    manifest: Annotated[
        Path,
        typer.Option(
            "--filename", "-f", metavar="MANIFEST", help="A file with a CakeCluster; - is stdin."
        ),
    ],
    nodes: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Saved `kubectl get nodes -o yaml`, in place of the live cluster."
        ),
    ] = None,
    model: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", help="A model's folder or GGUF file, in place of the manifest's."
        ),
    ] = None,
    output: Annotated[
        Output, typer.Option("--output", "-o", help="The JSON has stages, skipped and notes.")
    ] = Output.TABLE,
    namespace: Namespace = None,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    operator_namespace: OperatorNamespace = None,
    draft: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Like --model, for the manifest's draft model."),
    ] = None,
    adapter: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=DIR", help="Like --model, for one of the manifest's adapters."),
    ] = None,
) -> None:
    """Show how a model would be split, and apply nothing. Exits 1 if it does not fit."""
    if nodes and (kubeconfig or context or namespace or operator_namespace):
        raise CakeError(
            "--nodes takes the place of a cluster; leave out --kubeconfig, --context and -n"
            + " and --operator-namespace" * bool(operator_namespace)
        )
    cluster = load_manifest(_or_stdin(manifest))
    if namespace and cluster.namespace not in (None, namespace):
        raise CakeError(f"the manifest is for the namespace {cluster.namespace}; leave out -n")
    profiles: dict[str, Profile | None] = {}
    if nodes:
        fleet, held = saved_nodes(_or_stdin(nodes)), NOTHING_HELD
    else:
        fleet, held, profiles, warnings = live_fleet(
            kubeconfig, context, namespace, cluster, operator_namespace
        )
        for warning in warnings:
            _print_to_stderr(f"warning: {warning}")
    checkpoint = read_folder(model) if model else _read_named_model(cluster.spec.model)
    shape, small = model_shape(checkpoint), _draft_shape(cluster.spec.draft, draft)
    adapters = read_adapters(_adapter_arguments(cluster.spec.adapters, adapter or ()), checkpoint)
    try:
        planned = plan_cluster(
            cluster.spec,
            shape,
            fleet,
            name=cluster.name,
            held=held,
            profiles=profiles,
            draft=small,
            adapter_weights=adapter_weights(adapters, checkpoint),
        )
    except NoFit as error:
        if output is Output.JSON:
            _print_json(stages=[], skipped=error.skipped, reason=error.reason, message=str(error))
        else:
            show_skipped(Console(), error.skipped)
        raise
    if output is Output.JSON:
        notes = [*planned.notes, *planned.hints]
        _print_json(stages=planned.stages, skipped=planned.skipped, notes=notes)
    else:
        show_plan(Console(), cluster, shape, planned)


@app.command()
def status(
    name: Annotated[str | None, typer.Argument(help="Default: all in the namespace.")] = None,
    watch: Annotated[bool, typer.Option("--watch", "-w", help="Show each change.")] = False,
    output: Annotated[Output, typer.Option("--output", "-o")] = Output.TABLE,
    everywhere: Annotated[bool, typer.Option("--all-namespaces", "-A")] = False,
    namespace: Namespace = None,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
) -> None:
    """Show the stages and pods of CakeClusters, and why any is not ready."""
    if everywhere and (name or namespace):
        raise CakeError("--all-namespaces shows every cluster; leave out the name and --namespace")
    live, console = LiveCluster(kubeconfig, context), Console()
    scope = None if everywhere else namespace or live.namespace

    def show(found: list[Object]) -> None:
        if output is Output.JSON:
            print(json.dumps(found[0] if name else found, indent=None if watch else 2), flush=True)
            return
        if watch:
            console.rule(time.strftime("%H:%M:%S"), characters="-", align="left")
        if not found:
            console.print(plain(f"No CakeCluster in {scope or 'any namespace'}."))
        for index, report in enumerate(found):
            console.line(bool(index))
            show_report(console, report)

    found = reports(live, scope, name)
    show(found)
    shown: object = found
    while watch:
        time.sleep(POLL_SECONDS)
        try:
            if (found := reports(live, scope, name)) != shown:
                show(found)
                shown = found
        except CakeError as error:  # A watch continues through an outage of the API server.
            if str(error) != shown:
                _print_to_stderr(f"warning: {error}")
                shown = str(error)


@app.command()
def replan(
    name: Annotated[str, typer.Argument(help="The CakeCluster.")],
    timeout: Annotated[
        int,
        typer.Option(
            min=0, metavar="SECONDS", help="How long to wait for the plan; 0 returns at once."
        ),
    ] = 30,
    namespace: Namespace = None,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
) -> None:
    """Have the operator replan from scratch. Layers that move are loaded again."""
    live = LiveCluster(kubeconfig, context)
    outcome = request_replan(live, namespace or live.namespace, name, timeout)
    Console().print(plain(outcome), soft_wrap=True)


@app.command()
def profile(
    nodes: Annotated[
        list[str] | None, typer.Argument(metavar="[NODE]...", help="Default: all.")
    ] = None,
    selector: Annotated[
        str, typer.Option("--selector", "-l", metavar="LABELS", help="Only nodes that match.")
    ] = "",
    cpu: Annotated[bool, typer.Option("--cpu", help="Also measure nodes without a GPU.")] = False,
    wait: Annotated[bool, typer.Option("--wait", help="Wait for busy nodes.")] = False,
    timeout: Annotated[int, typer.Option(min=1, max=10**6, metavar="SECONDS")] = 900,
    quick: Annotated[bool, typer.Option("--quick", help="Only check; store nothing.")] = False,
    store: Annotated[bool, typer.Option(help="Store the figures for the planner.")] = True,
    image: Annotated[str, typer.Option(help="Default: the operator's runtime image.")] = "",
    pull_secret: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A Secret to pull the image with.")
    ] = None,
    tolerate: Annotated[
        list[str] | None, typer.Option(metavar="KEY", help="Also measure nodes with this taint.")
    ] = None,
    output: Annotated[Output, typer.Option("--output", "-o")] = Output.TABLE,
    namespace: Namespace = None,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    operator_namespace: OperatorNamespace = None,
) -> None:
    """Run `cake smoketest` on each node. Exits 1 if one failed, or none was measured."""
    for ending in (signal.SIGTERM, signal.SIGHUP):  # These signals clean up as Ctrl-C does.
        if signal.getsignal(ending) is signal.SIG_DFL:
            signal.signal(ending, signal.default_int_handler)
    live = LiveCluster(kubeconfig, context)
    settings = SmoketestSettings(
        namespace or live.namespace,
        timeout,
        wait,
        quick,
        cpu,
        image,
        pull_secret or (),
        tolerate or (),
    )
    chosen = chosen_nodes(live, nodes or (), selector)
    profile_store = ProfileStore(live, operator_namespace) if store and not quick else None
    outcomes = profile_fleet(live, chosen, settings, profile_store, _print_to_stderr)
    if output is Output.JSON:
        print(json.dumps(as_json(outcomes), indent=2))
    else:
        show_fleet(Console(), outcomes)
    states = [outcome.state for outcome in outcomes]
    if "Failed" in states:
        raise CakeError(f"{states.count('Failed')} of {len(states)} nodes failed")
    if "Measured" not in states:
        raise CakeError("every node was skipped; for those that are busy, add --wait")


@app.command("import")
def import_compose(
    file: Annotated[Path, typer.Argument(metavar="COMPOSE_FILE")],
    services: Annotated[
        list[str] | None, typer.Argument(help="Default: the services that use a GPU or run Cake.")
    ] = None,
    profile: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Enable a Compose profile; * is all.")
    ] = None,
    env_file: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Variables, in place of .env.")
    ] = None,
    plain: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="A variable or flag that is no secret: print its value."),
    ] = None,
) -> None:
    """Print CakeJobs and CakeClusters for a Compose file, and apply nothing."""
    options = ImportOptions(services or (), profile or (), env_file, plain or ())
    manifests = translate(
        file, os.environ, options, lambda text: _print_to_stderr(f"warning: {text}")
    )
    print(render(manifests), end="")


def _print_to_stderr(text: str) -> None:
    Console(stderr=True).print(plain(text), soft_wrap=True)


def _or_stdin(path: Path) -> Path:
    return Path("/dev/stdin") if str(path) == "-" else path


def _read_named_model(model: ModelSpec) -> Checkpoint:
    if model.id is None:
        raise CakeError(
            "the model is on a volume, which only pods can read; give a copy with --model DIR"
        )
    return read_hub(model.id, model.revision)


def _draft_shape(draft: DraftSpec | None, copy: Path | None) -> ModelShape | None:
    if copy:
        return model_shape(read_folder(copy))
    if draft and not draft.id:
        raise CakeError(
            "the draft model is on a volume, which only pods can read; give a copy with --draft DIR"
        )
    return model_shape(read_hub(draft.id, draft.revision)) if draft and draft.id else None


def _adapter_arguments(adapters: Sequence[AdapterSpec], copies: Sequence[str]) -> list[str]:
    arguments = {
        each.name: each.id and f"{each.name}={each.id}@{each.revision}" for each in adapters
    }
    for copy in copies:
        if (name := copy.partition("=")[0]) not in arguments:
            raise CakeError(f"the manifest has no adapter {name!r}; write --adapter NAME=DIR")
        arguments[name] = copy
    for name, argument in arguments.items():
        if not argument:
            raise CakeError(
                f"the adapter {name} is on a volume, which only pods can read; give a copy with "
                f"--adapter {name}=DIR"
            )
    return list(filter(None, arguments.values()))


def _print_json(**fields: object) -> None:
    print(json.dumps(fields, indent=2))


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="kubectl cake")
    except CakeError as error:
        _print_to_stderr(f"error: {error}")
        raise SystemExit(1) from None


if __name__ == "__main__":
    main()
