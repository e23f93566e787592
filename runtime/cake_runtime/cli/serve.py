"""`cake serve` and `cake master`: run a master and its HTTP API."""

import logging
import os
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import msgspec
from typer import Argument, Option

from cake_planner.errors import CakeError
from cake_planner.schema.manifest import load_manifest
from cake_planner.schema.master_status import API_PORT
from cake_planner.schema.spec import AdapterSpec, ClusterSpec, DraftSpec, PlacementSpec, VolumeSpec
from cake_runtime.cli import options, parent
from cake_runtime.cli.address import AddressOptions
from cake_runtime.cli.flags import with_groups_of
from cake_runtime.cli.master import MasterProcess
from cake_runtime.cli.multi_model.child import exit_code_for_memory
from cake_runtime.cli.multi_model.server import serve_on_demand
from cake_runtime.cli.options import HostOptions, MasterOptions, SamplingOptions
from cake_runtime.gateway.limits import WAIT_SECONDS

log = logging.getLogger(__name__)


def serve(
    model: Annotated[str | None, Argument(help=options.MODEL_HELP)] = None,
    manifest: Annotated[
        Path | None,
        Option(
            "--filename",
            "-f",
            help="A CakeCluster manifest to serve on this machine. Flags override its fields.",
        ),
    ] = None,
    api: options.Api = f"127.0.0.1:{API_PORT}",
    *,
    more_models: Annotated[
        list[str] | None,
        Argument(metavar="MODEL", help="Further models to serve on the same port."),
    ] = None,
    idle_seconds: options.IdleSeconds = None,
    wait_seconds: options.WaitSeconds = WAIT_SECONDS,
    address: AddressOptions = AddressOptions(),  # noqa: B008  It is frozen.
    host: HostOptions,
    settings: MasterOptions,
    sampling: SamplingOptions,
    exit_with_parent: Annotated[bool, Option("--exit-with-parent", hidden=True)] = False,
    placement: Annotated[str | None, Option(hidden=True)] = None,
) -> None:
    """Serve a model over an OpenAI-compatible API.

    The model runs on this machine by default, on the workers of a --topology file, or on the
    workers that are discovered on the LAN with the same --cluster-key.

    Several models share this machine. Each is loaded when a request names it, and the least
    recently used is unloaded when memory is short.
    """
    if exit_with_parent:
        parent.exit_with_parent()
        parent.exit_on_deadlock()
    api = address.applied_to(api)
    if model and not manifest:
        names = model, *(more_models or ())
        spec = _decode_placement(placement) if placement else None
        masters = [MasterProcess(name, host, settings, sampling, placement=spec) for name in names]
    elif manifest and not model:
        masters = [_master_from_spec(load_manifest(manifest).spec, host, settings, sampling)]
    else:
        raise CakeError("name one model: `cake serve MODEL` or `cake serve -f MANIFEST`")
    if idle_seconds is not None and not idle_seconds > 0:
        raise CakeError(f"--idle-seconds is {idle_seconds:g}; give more than 0, or leave it out")
    if more_models or idle_seconds:
        serve_on_demand(masters, api, idle_seconds, wait_seconds)
    elif wait_seconds != WAIT_SECONDS:
        raise CakeError(
            "--wait-seconds is for models that are loaded on demand; name several models, add "
            "--idle-seconds, or leave it out"
        )
    else:
        with exit_code_for_memory() if exit_with_parent else nullcontext():
            masters[0].serve(api)


@with_groups_of(serve)
def master(model: options.Model, api: options.Api = f"0.0.0.0:{API_PORT}", **groups: Any) -> None:
    """Serve a model from a container.

    This is `cake serve` with the model given by --model, and with an API that listens on every
    interface by default.
    """
    serve(model, api=api, **groups)


def _decode_placement(text: str) -> PlacementSpec:
    try:
        return msgspec.json.decode(text, type=PlacementSpec)
    except (msgspec.DecodeError, UnicodeError):
        raise CakeError("--placement is internal; put the placement in a manifest") from None


def _master_from_spec(
    spec: ClusterSpec, host: HostOptions, flags: MasterOptions, sampling: SamplingOptions
) -> MasterProcess:
    if spec.api.key_secret_ref and not (flags.api_key or flags.api_key_file):
        raise CakeError("the manifest takes its API key from a Secret; here, set CAKE_API_KEY")
    if spec.model.id:
        model = spec.model.id
    elif spec.model.volume and spec.model.volume.host_path:
        model = str(Path(spec.model.volume.host_path.path, spec.model.volume.sub_path))
    else:
        raise CakeError("only a cluster can mount this model's volume; run `cake serve FOLDER`")
    log.info("Serving the manifest locally; its settings for nodes, pods and Secrets are ignored")
    # Local workers inherit these variables. Those that are already set take precedence.
    if spec.telemetry:
        os.environ.update(spec.telemetry.variables | os.environ)
    host = replace(
        host,
        revision=host.revision or spec.model.revision,
        dtype=host.dtype or spec.model.dtype,
        cpu=host.cpu or (spec.placement.cpu_only and host.device == HostOptions().device),
        tensor_parallel=host.tensor_parallel if host.tensor_parallel > 1 else spec.placement.ranks,
    )
    if spec.draft and not flags.draft:
        flags = _with_draft(flags, spec.draft, spec.model.volume)
    settings = replace(
        flags,
        quantization=flags.quantization or spec.model.quantization,
        kv_cache_dtype=flags.kv_cache_dtype or spec.model.kv_cache_dtype,
        expert_offload=flags.expert_offload or spec.placement.expert_offload,
        context=spec.context if flags.context is None else flags.context,
        adapter=flags.adapter
        or [_adapter_flag(a, spec.model.volume) for a in spec.adapters]
        or None,
        concurrency=spec.concurrency if flags.concurrency is None else flags.concurrency,
    )
    return MasterProcess(model, host, settings, sampling, placement=spec.placement)


def _adapter_flag(adapter: AdapterSpec, volume: VolumeSpec | None) -> str:
    if adapter.id:
        return f"{adapter.name}={adapter.id}@{adapter.revision}"
    assert adapter.sub_path and volume and volume.host_path, "the model is on this volume too"
    return f"{adapter.name}={Path(volume.host_path.path, adapter.sub_path)}"


def _with_draft(flags: MasterOptions, draft: DraftSpec, volume: VolumeSpec | None) -> MasterOptions:
    if draft.id:
        return replace(flags, draft=draft.id, draft_revision=flags.draft_revision or draft.revision)
    assert draft.sub_path and volume and volume.host_path, "the model is on this volume too"
    return replace(flags, draft=str(Path(volume.host_path.path, draft.sub_path)))
