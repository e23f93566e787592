"""Divides the options of `cake serve` between a gateway and its children, and runs them."""

import asyncio
import logging
import math
import secrets
from collections.abc import Sequence
from dataclasses import replace

import msgspec

from cake_planner.errors import CakeError
from cake_planner.model.draft import draft_bytes, draft_workload
from cake_planner.model.hub import read_model
from cake_planner.model.tensor_parallel import check_divisible
from cake_planner.schema.master_status import Task
from cake_planner.schema.spec import PlacementSpec
from cake_runtime.api.auth import check_login
from cake_runtime.api.generation.defaults import RequestDefaults
from cake_runtime.api.key_file import ApiKeyFile
from cake_runtime.cli import standby
from cake_runtime.cli.flags import as_arguments, given
from cake_runtime.cli.gateway import run_gateway
from cake_runtime.cli.inspect import read_draft
from cake_runtime.cli.master import MasterProcess
from cake_runtime.cli.multi_model.child import Exit, Listener, run_child
from cake_runtime.cli.multi_model.controller import LocalController, LocalModel
from cake_runtime.cli.multi_model.devices import measure_machine
from cake_runtime.cli.multi_model.memory import Footprint
from cake_runtime.master.layout import ServingConfig
from cake_runtime.serving import address_of, listen

log = logging.getLogger(__name__)

_REMOTE_FLAGS = "--topology", "--cluster-key", "--min-workers", "--discovery-timeout"
_ONE_MODEL_FLAGS = "--served-name", "--revision", "--draft", "--draft-revision", "--adapter"


def serve_on_demand(
    masters: Sequence[MasterProcess],
    api: str,
    idle_seconds: float | None,
    wait_seconds: float,
) -> None:
    """`masters` are what `cake serve` would run for each model alone. Their options are equal."""
    standby.dismiss()  # Each child starts workers of its own.
    _check_options(masters)
    host, flags = masters[0].host, masters[0].settings
    key_file = ApiKeyFile(flags.api_key_file) if flags.api_key_file else None
    # Other users of this machine can reach loopback, and must not get round the gateway's key.
    key = secrets.token_hex() if flags.api_key or key_file else None
    with listen(api, "--api") as listener:
        log.info("Starting on %s: %s", address_of(listener), ", ".join(map(_name_of, masters)))
        models, unfit = _local_models(masters, key)
        controller = LocalController(models, unfit, bool(key), idle_seconds or math.inf)
        from cake_runtime.gateway.app import GatewaySettings

        settings = GatewaySettings(
            api_key=flags.api_key,
            key_file=key_file,
            ui_auth=flags.ui_auth,
            backend_key=key,
            cors_origins=flags.cors_origin or (),
            wait_seconds=wait_seconds,
            max_queue=flags.max_queue,
        )
        asyncio.run(run_gateway(settings, controller.run, listener, host.drain_seconds))


def _check_options(masters: Sequence[MasterProcess]) -> None:
    host, settings = masters[0].host, masters[0].settings
    for flag in given(host) + given(settings):
        if flag in _REMOTE_FLAGS:
            variable = " (CAKE_CLUSTER_KEY)" * (flag == "--cluster-key")
            raise CakeError(
                f"{flag}{variable} is for workers on other machines, but several models and "
                "--idle-seconds use only this one; leave it out, or run a `cake serve` for each "
                "model behind `cake gateway`"
            )
        if flag in _ONE_MODEL_FLAGS and len(masters) > 1:
            raise CakeError(
                f"{flag} is about one model, and there are {len(masters)}; leave it out, or run a "
                "`cake serve` for each model behind `cake gateway`"
            )
    names = [master.model for master in masters]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise CakeError(f"{repeated[0]} is given twice; name each model once")
    if settings.ui_auth is not None:
        check_login(settings.ui_auth)


def _name_of(master: MasterProcess) -> str:
    return master.settings.served_name or master.model


def _local_models(
    masters: Sequence[MasterProcess], key: str | None
) -> tuple[list[LocalModel], dict[str, str]]:
    """Returns the models that this machine can load, and the cause for each of the others."""
    children = [_as_child(master, shares=len(masters) > 1) for master in masters]
    machine = measure_machine(masters[0].host.chosen_device)
    models, unfit = [], {}
    for child, config in children:
        try:
            footprint = Footprint(
                config, child.settings.stages, machine, child.host.tensor_parallel
            )
        except CakeError as error:
            unfit[_name_of(child)] = f"this machine cannot load it: {error}"
        else:
            models.append(_local_model(child, config, footprint, key))
    for name, cause in unfit.items():
        if not models:
            raise CakeError(f"{name}: {cause}")
        log.error("[%s] Not served, as %s", name, cause)
    return models, unfit


def _as_child(master: MasterProcess, shares: bool) -> tuple[MasterProcess, ServingConfig]:
    """Reads the model's headers, and takes away the options that are the gateway's."""
    own = replace(master.settings, api_key=None, api_key_file=None, ui_auth=None, cors_origin=None)
    if shares and own.fill_memory is None:
        own = replace(own, fill_memory=False)
    host, placement = master.host, master.placement or PlacementSpec()
    try:
        checkpoint = read_model(master.model, host.revision)
        checkpoint.require_whole(master.model)
        stages = own.stages or placement.min_stages
        config = own.serving_config(
            checkpoint, host.dtype, placement.objective, stages, master.model
        )
        check_divisible(config.shape, config.workload, host.tensor_parallel)
        if own.draft:
            draft = read_draft(own.draft, own.draft_revision, master.model, checkpoint)
            size = draft_bytes(draft, draft_workload(draft, config.shape, config.workload))
            config = replace(config, draft_bytes=size)
            own = replace(own, draft_revision=draft.revision or None)
    except CakeError as error:
        raise CakeError(
            str(error) if master.model in str(error) else f"{master.model}: {error}"
        ) from None
    # Every load gets the same commit, or a reply could not go on after a crash.
    host = replace(host, revision=checkpoint.revision or None, drain_seconds=0)
    if shares and config.shape.pooling:  # The options for chats are the other models'.
        master, own = replace(master, defaults=RequestDefaults()), replace(own, image_host=None)
    return replace(master, host=host, settings=own), config


def _local_model(
    child: MasterProcess, config: ServingConfig, footprint: Footprint, key: str | None
) -> LocalModel:
    name, load = _name_of(child), footprint.workload
    source = ["--", child.model]
    if child.placement:  # A manifest is not read again: it may have changed, or have been a pipe.
        local = PlacementSpec(
            objective=child.placement.objective, min_stages=child.placement.min_stages
        )
        source.insert(0, f"--placement={msgspec.json.encode(local).decode()}")
    sized = replace(
        child.settings, context=load.context, kv_cache_tokens=load.kv_cache_tokens or None
    )

    async def run(has_neighbours: bool, listener: Listener) -> Exit:
        groups = child.host, sized if has_neighbours else child.settings, child.defaults
        arguments = [argument for group in groups for argument in as_arguments(group)]
        return await run_child(name, [*arguments, *source], key, listener)

    task: Task = config.shape.pooling.task if config.shape.pooling else "generate"
    adapters = tuple(adapter.name for adapter in config.adapters)
    return LocalModel(name, load.context, footprint.beside, run, task, load.images, adapters)
