"""Works out each worker's layers, the KV cache's size and the batch limits of a route. Pure."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise, starmap

import msgspec

from cake_planner.batching import MAX_BATCH_TOKENS
from cake_planner.errors import CakeError
from cake_planner.layers import LayerRange
from cake_planner.model.families import OVERFLOW_FLOAT16
from cake_planner.model.memory import DTYPE_BYTES, Workload, gib, needed_blocks, window_blocks
from cake_planner.model.shape import ModelShape
from cake_planner.model.tensor_parallel import check_divisible
from cake_planner.placement.capacity import MemoryBudget, pipeline_kv_blocks
from cake_planner.schema.feature_levels import FEATURE_LEVEL, FeatureLevel
from cake_planner.schema.topology import WorkerEntry, ordered_segments
from cake_runtime.link.messages import DeviceReport, Hop, RunLabels, WorkerReport
from cake_runtime.master.context import chosen_workload
from cake_runtime.master.limits import (
    BatchLimits,
    attention_parity,
    draft_rows,
    token_budgets,
    waits_for_drafts,
)
from cake_runtime.master.placement import (
    Cards,
    Devices,
    SplitHistory,
    is_exclusive,
    is_mps_shared,
    memory_budgets,
    onto_cards,
    planned,
    without_draft,
)
from cake_runtime.weights.adapters import ServedAdapter

NO_ROOM = ("InsufficientMemory", "NoFit")
"""The reasons of the errors that mean a shortage of memory."""


@dataclass(frozen=True)
class ServingConfig:
    """What the user asked the master to serve, and how."""

    shape: ModelShape
    workload: Workload
    any_dtype: bool = False
    """The user named no dtype, so bfloat16 may become float16 on GPUs that lack it."""
    objective: str | None = "latency"
    """The planner's objective. None uses every worker, as Cake does."""
    min_stages: int = 1
    eager: bool = False
    run: RunLabels | None = None
    any_context: bool = False
    """The user named no context, so that of `workload` is only the shortest."""
    fills_memory: bool = False
    """Whether the KV cache takes all the memory that is left on a GPU of its own."""
    draft_bytes: int = 0
    """The draft model's memory, which is set aside on the device of the worker that has `draft`."""
    adapters: tuple[ServedAdapter, ...] = ()
    """`Chunk.adapter` counts these from 1."""
    aliases: tuple[str, ...] = ()
    """The base model's names beside the served one. Without adapters, any name means it."""
    notes: tuple[str, ...] = ()
    """For `MasterStatus.notes`."""
    without_images: str = ""
    """Why the checkpoint's vision tower cannot be served, with the way out."""


@dataclass(frozen=True)
class RouteLayout:
    workload: Workload
    hops: dict[str, list[Hop]]
    """By worker, in the order of the route. Idle workers are absent."""
    blocks: int
    depth: int
    """How many batches run at once, which is one per device. Stages on one device take turns,
    because a second batch there would only read the same weights twice."""
    limits: BatchLimits = field(default_factory=BatchLimits)
    offloaded: dict[int, int] = field(default_factory=dict)
    """The size of the experts that stay on a host, by their layer."""
    without_images: str = ""
    """Why this route serves only text although images were wanted, and the way out."""


def check_report(report: WorkerReport, shape: ModelShape) -> None:
    if report.feature_level < FeatureLevel.ADAPTERS and shape.pooling:
        raise _too_old(report, "whose embedding or reranking model it cannot run")
    if (theirs := report.shape) is None:  # The worker will get the master's model.
        return
    # An older worker knows no vision tower, and a bundle may lack it.
    shape = msgspec.structs.replace(shape, vision=theirs.vision)
    if not theirs.caches:
        shape = shape.at_level(FeatureLevel.FIRST_RELEASE)
    of_the_repository = {"revision": shape.revision, "smaller_variants": shape.smaller_variants}
    if msgspec.structs.replace(theirs, **of_the_repository) != shape:
        raise CakeError(
            f"it has another model ({theirs.family}, {theirs.layer_count} layers of width "
            f"{theirs.hidden_size}, {theirs.dtype}) than the master; give both the same "
            "--model, and restart both if its files have changed",
            "ModelMismatch",
        )
    if theirs.revision and shape.revision and theirs.revision != shape.revision:
        raise CakeError(
            f"it has revision {theirs.revision} of the model, and the master {shape.revision}; "
            "give both the same --revision",
            "ModelMismatch",
        )


def check_feature_level(report: WorkerReport, shape: ModelShape, workload: Workload) -> None:
    """An older worker ignores the fields that it does not know, and would compute wrongly."""
    is_plain = not (shape.short_context or any(c.window or c.latent for c in shape.caches))
    if report.feature_level < FeatureLevel.KV_CACHE_SPECS and not (
        is_plain and workload.kv_cache_dtype == "auto"
    ):
        raise _too_old(report, "whose KV cache it cannot hold")
    if report.feature_level < FeatureLevel.ADAPTERS and workload.adapter_weights:
        raise _too_old(report, "whose adapters it cannot apply")


def _too_old(report: WorkerReport, problem: str) -> CakeError:
    return CakeError(
        f"{report.name} has the feature level {report.feature_level}, and the master "
        f"{FEATURE_LEVEL}, {problem}; give both the same release",
        "VersionMismatch",
    )


def lay_out(
    serving_config: ServingConfig,
    workers: Sequence[Cards],
    devices: Devices,
    history: SplitHistory | None = None,
    delays: Mapping[str, float] = {},
) -> RouteLayout:
    """`delays` has the seconds from the master to each card, where they have been measured."""
    shape, workload = serving_config.shape, serving_config.workload
    history = history or SplitHistory()
    for ranks in {device.ranks for device in devices.values()}:
        check_divisible(shape, workload, ranks)
    free = without_draft(serving_config.draft_bytes, workers, devices)
    place = partial(_place, serving_config, *free, devices, delays)
    with _naming_what_is_set_aside(serving_config, workers):
        if serving_config.any_context:
            most = shape.max_context
            workload = chosen_workload(lambda *a: place(*a)[1], workload, most, history)
        segments, budgets = place(workload, history)
    hops: dict[str, list[Hop]] = {}
    next_hosts = [*starmap(_next_host, pairwise(worker for worker, _ in segments)), ""]
    for (worker, layers), next_host in zip(segments, next_hosts, strict=True):
        hops.setdefault(worker.name, []).append(Hop(layers, next_host))

    # Only the devices in use decide the dtype. The split stays, since float16 is as large as
    # bfloat16.
    used = {name: devices[name] for name in hops}
    workload = _supported_workload(replace(serving_config, workload=workload), used)
    blocks = pipeline_kv_blocks(budgets.values())
    if all(budget.exclusive for budget in budgets.values()):
        blocks = needed_blocks(workload)  # Larger batches come before the rest of the KV cache.
    limits = BatchLimits()
    if not serving_config.eager:
        limits = BatchLimits(
            min(
                _batch_tokens(shape, b, blocks, [devices[n] for n in on])
                for on, b in budgets.items()
            ),
            min(draft_rows(shape, workload, devices[name]) for name in hops),
            waits_for_drafts=any(
                waits_for_drafts(shape, workload, [layers], devices[worker.name])
                for worker, layers in segments
            ),
        )
    parity = min(attention_parity(shape, workload, devices[name]) for name in hops)
    limits = replace(limits, attention_parity=parity, context=workload.context)
    limits = replace(limits, images=workload.images).for_model(shape)
    blocks = min(budget.kv_blocks_beside(limits.tokens) for budget in budgets.values())
    if (windowed := window_blocks(shape, workload, blocks)) < blocks:
        limits = replace(limits, window=shape.window, window_blocks=windowed)
    offloaded = {index: size for b in budgets.values() for index, size in b.offloaded.items()}
    if offloaded:  # A CPU then multiplies most of the weights.
        limits = replace(limits.conservative(), waits_for_drafts=True).for_model(shape)
    return RouteLayout(workload, hops, blocks, _depth(hops, devices), limits, offloaded)


def _place(
    config: ServingConfig,
    workers: Sequence[Cards],
    free: Devices,
    devices: Devices,
    delays: Mapping[str, float],
    workload: Workload,
    history: SplitHistory,
) -> tuple[Sequence[tuple[WorkerEntry, LayerRange]], dict[tuple[str, ...], MemoryBudget]]:
    """Returns the segments in their order, and the budgets that they fit.

    `free` is what the draft model leaves of `devices`.
    """
    shape, goals = config.shape, (config.objective, config.min_stages)
    if any(cards[0].layers for cards in workers):
        placed = onto_cards(shape, workload, workers, free)
    else:
        free = {card.name: _capped(free[card.name], card) for cards in workers for card in cards}
        placed = planned(shape, workload, workers, free, *goals, history, delays)
    segments = ordered_segments(placed, shape.layer_count)
    held: dict[str, list[LayerRange]] = {}
    for worker, layers in segments:
        held.setdefault(worker.name, []).append(layers)
    budgets, cards = memory_budgets(shape, workload, held, free), {c.name: c for c in placed}
    for names, budget in budgets.items():
        _check_fit(names, budget, devices[names[0]].ranks)
        if all(caps := [cards[name].vram_bytes for name in names]):  # This limits only the spare.
            most = min(budget.usable_bytes, max(sum(caps), budget.needed_bytes))
            budgets[names] = replace(budget, usable_bytes=most)
    return segments, {
        names: replace(b, exclusive=config.fills_memory and is_exclusive(names, cards, devices))
        for names, b in budgets.items()
    }


@contextmanager
def _naming_what_is_set_aside(config: ServingConfig, workers: Sequence[Cards]) -> Iterator[None]:
    """Adds to a shortage of memory what takes some beside the model."""
    try:
        yield
    except CakeError as error:
        if error.reason not in NO_ROOM:
            raise
        causes, workload = [str(error)], config.workload
        host = next((cards[0] for cards in workers if cards[0].draft), None)
        if host and config.draft_bytes:
            causes.append(f"the draft model takes {gib(config.draft_bytes)} on {host.name}")
        if config.adapters:
            names = ", ".join(adapter.name for adapter in config.adapters)
            size = workload.adapter_weights * DTYPE_BYTES[workload.dtype] * config.shape.layer_count
            causes.append(f"the adapters ({names}) take {gib(size)} over all layers")
        raise CakeError("; ".join(causes), error.reason) from None


def _depth(names: Iterable[str], devices: Devices) -> int:
    """MPS runs its clients side by side, so each share counts as a device."""
    ids = Counter(devices[name].id for name in names)
    return sum(count if is_mps_shared(id, devices) else 1 for id, count in ids.items())


def _supported_workload(serving_config: ServingConfig, devices: Devices) -> Workload:
    older = [
        f"{name} ({device.product})" for name, device in devices.items() if not device.bfloat16
    ]
    if serving_config.workload.dtype != "bfloat16" or not older:
        return serving_config.workload
    overflows = serving_config.shape.family in OVERFLOW_FLOAT16
    if serving_config.any_dtype and not overflows:
        return replace(serving_config.workload, dtype="float16")
    raise CakeError(
        f"{', '.join(older)} cannot compute in bfloat16; set the dtype to "
        + ("float32, as this model overflows float16" if overflows else "auto or float16"),
        "UnsupportedDtype",
    )


def _capped(report: DeviceReport, card: WorkerEntry) -> DeviceReport:
    most = min(report.available_bytes, card.vram_bytes or report.available_bytes)
    return msgspec.structs.replace(report, available_bytes=most)


def _next_host(worker: WorkerEntry, following: WorkerEntry) -> str:
    """A loopback address is unreachable from another host, so the master relays that hop."""
    return "" if _is_local(following) and not _is_local(worker) else following.host


def _is_local(worker: WorkerEntry) -> bool:
    loopback = re.match(r"(localhost|127(\.[0-9]+){3}|\[::1\]):", worker.host.lower())
    return worker.beside_master or bool(loopback)


def _check_fit(names: Sequence[str], budget: MemoryBudget, ranks: int) -> None:
    if budget.offloaded_bytes > budget.host_bytes:
        raise CakeError(
            f"{' and '.join(names)} must offload {gib(budget.offloaded_bytes)} of experts, but "
            f"{gib(budget.host_bytes)} of the host's memory is free; move layers to another worker",
            "InsufficientMemory",
        )
    if not budget.fits:
        layers = ", ".join(str(layers) for stage in budget.stages for layers in stage)
        raise CakeError(
            f"the layers {layers} on {' and '.join(names)} need {gib(budget.needed_bytes)} with "
            f"their KV cache{' on each rank' * (ranks > 1)}, but {gib(budget.usable_bytes)} "
            "is free there; move layers to another worker, or lower context or concurrency",
            "InsufficientMemory",
        )


def _batch_tokens(
    shape: ModelShape, budget: MemoryBudget, blocks: int, reports: Sequence[DeviceReport]
) -> int:
    """One device's token budget. It grows only into the memory that the KV cache has left."""
    strictest = min(reports, key=lambda report: report.max_batch_tokens)
    layers = [layers for stage in budget.stages for layers in stage]
    fitting = (
        tokens
        for tokens in token_budgets(shape, budget.workload, layers, strictest)
        if budget.used_bytes(blocks, tokens) <= budget.usable_bytes - budget.headroom
    )
    return max(fitting, default=MAX_BATCH_TOKENS)
