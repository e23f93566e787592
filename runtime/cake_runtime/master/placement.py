"""Turns the workers' device reports into the planner's terms, and places layers with it. Pure.

Each GPU of a worker has a `WorkerEntry` of its own here, called a card. Several workers may see
the same GPU.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import msgspec

from cake_planner.errors import CakeError
from cake_planner.inventory.devices import Device, bandwidth_of
from cake_planner.layers import LayerRange
from cake_planner.model import memory
from cake_planner.model.memory import CONTEXT_BYTES, Segments, Workload
from cake_planner.model.shape import ModelShape
from cake_planner.placement.capacity import MemoryBudget
from cake_planner.placement.estimates import link_delay, rank_draft_bytes, shape_on
from cake_planner.placement.split import in_slot_order, plan
from cake_planner.schema.topology import WorkerEntry
from cake_runtime.link.messages import DeviceReport

Devices = Mapping[str, DeviceReport]
"""The report of each card, by the card's name."""
Cards = Sequence[WorkerEntry]
"""The cards of one worker. The first has the worker's name, and its layers from the topology."""

_Fleet = frozenset[tuple[str, str, int]]
"""Each card's name, product and memory cap. Its address and its free memory may change."""
_Split = list[tuple[str, LayerRange]]
_MAX_SPLITS = 32
_IDLE_SHARE = 0.9
"""With less of its usable memory free, a GPU is in use by another program."""


class SplitHistory:
    """The splits of one master's life, so that a worker that returns gets its cached layers."""

    def __init__(self) -> None:
        self._splits: dict[_Fleet, _Split] = {}
        self.context = 0
        """The context that the first route chose, if the user has set none."""

    def record(self, fleet: _Fleet, split: _Split) -> None:
        self._splits.pop(fleet, None)
        self._splits = dict([(fleet, split), *self._splits.items()][:_MAX_SPLITS])

    def closest(self, fleet: _Fleet) -> _Split:
        """The latest split of the smallest fleet that had all these cards, if there was one."""
        including = [earlier for earlier in self._splits if earlier >= fleet]
        return self._splits[min(including, key=len)] if including else []


def budget_of(device: str, reports: Devices) -> int:
    """The memory that all the workers on the device with this id may use together."""
    first, *later = sorted(
        (report for report in reports.values() if report.id == device),
        key=lambda report: -report.available_bytes,
    )
    if is_mps_shared(device, reports):
        # Each share has a limit of its own. This only guards against limits that add up to more
        # than the GPU, and it is how the planner counts equal shares.
        shares = 1 + len(later)
        return shares * memory.usable_bytes(first.kind, first.memory_bytes // shares)
    # The largest report is the earliest: later workers found their neighbours' weights there
    # already. But the earliest did not see the CUDA contexts of the later ones.
    contexts = CONTEXT_BYTES * sum(report.backend.startswith("CUDA") for report in later)
    return max(first.available_bytes - contexts, 0)


def without_draft(
    draft_bytes: int, workers: Sequence[Cards], reports: Devices
) -> tuple[Sequence[Cards], Devices]:
    """The cards and their reports, less the memory of the draft model."""
    host = next((cards[0] for cards in workers if cards[0].draft), None)
    if not (host and draft_bytes):
        return workers, reports
    own = reports[host.name]
    size = rank_draft_bytes(draft_bytes, own.kind, own.ranks)
    if size > (free := min(own.available_bytes, host.vram_bytes or own.available_bytes)):
        raise CakeError(
            f"the draft model needs {memory.gib(size)} on {host.name}, but {memory.gib(free)} is "
            "free there; use a smaller draft model or none, or lower context or concurrency",
            "InsufficientMemory",
        )
    is_share = is_mps_shared(own.id, reports)
    smaller = {
        name: msgspec.structs.replace(report, available_bytes=max(report.available_bytes - size, 0))
        for name, report in reports.items()
        if name == host.name or (report.id == own.id and not is_share)
    }
    capped = replace(host, vram_bytes=host.vram_bytes and max(host.vram_bytes - size, 1))
    workers = [[capped if card is host else card for card in cards] for cards in workers]
    return workers, {**reports, **smaller}


def is_mps_shared(device: str, reports: Devices) -> bool:
    """A worker that finds the GPU nearly full may not notice MPS, so one report is enough."""
    return any(report.id == device and report.mps for report in reports.values())


def memory_budgets(
    shape: ModelShape, workload: Workload, layers: Mapping[str, Segments], reports: Devices
) -> dict[tuple[str, ...], MemoryBudget]:
    """Every budget that these cards' layers must fit, by the names of the cards that draw on it.

    Each device has one. Under MPS, each worker's share is a further one. Under tensor parallelism,
    a budget is that of one rank.
    """
    on_device = defaultdict(list)
    for name in layers:
        on_device[reports[name].id].append(name)
    usable: dict[tuple[str, ...], int] = {}
    for device, names in on_device.items():
        if is_mps_shared(device, reports):
            usable |= {(name,): reports[name].available_bytes for name in names}
        total = budget_of(device, reports)
        usable[tuple(names)] = min(total, usable.get(tuple(names), total))

    def budget(names: tuple[str, ...], size: int) -> MemoryBudget:
        stages = [layers[name] for name in names if layers[name]]
        ranks = min(reports[name].ranks for name in names)
        own, host_bytes = shape_on(shape, ranks), _host_share(names[0], reports)
        return MemoryBudget(own, workload, size, stages, host_bytes=host_bytes)

    return {names: budget(names, size) for names, size in usable.items()}


def _host_share(name: str, reports: Devices) -> int:
    """The GPUs of one host get equal parts of its memory."""
    host = reports[name].hostname
    gpus = {
        report.id for report in reports.values() if report.hostname == host and report.host_bytes
    }
    return reports[name].host_bytes // max(len(gpus), 1)


def is_exclusive(names: Sequence[str], cards: Mapping[str, WorkerEntry], reports: Devices) -> bool:
    """Whether these cards have a GPU or an MPS share to themselves, and no cap on its memory."""
    report = reports[names[0]]
    if report.kind != "gpu" or any(cards[name].vram_bytes for name in names):
        return False
    is_idle = report.available_bytes >= _IDLE_SHARE * memory.usable_bytes(
        "gpu", report.memory_bytes
    )
    return is_mps_shared(report.id, reports) or (is_idle and len(names) == 1)


def onto_cards(
    shape: ModelShape, workload: Workload, workers: Sequence[Cards], reports: Devices
) -> list[WorkerEntry]:
    """Spreads the layers that a topology gives each worker over that worker's GPUs.

    A worker fills its emptiest GPU and then the next, so workers that see the same GPUs end up
    on different ones.
    """
    held: dict[WorkerEntry, list[LayerRange]] = defaultdict(list)

    def spare_bytes(card: WorkerEntry) -> int:
        layers = {other.name: held.get(other, []) for other in (*held, card)}
        budgets = memory_budgets(shape, workload, layers, reports)
        return min(b.usable_bytes - b.needed_bytes for on, b in budgets.items() if card.name in on)

    for cards in sorted(workers, key=len):  # Workers with one GPU have no choice, and go first.
        if len(cards) == 1:
            held[cards[0]] = list(cards[0].layers)
            continue
        unused = list(cards)
        unused.remove(card := max(unused, key=spare_bytes))
        for layer in sorted(index for layers in cards[0].layers for index in layers.indices):
            held[card] = _with_layer(before := held[card], layer)
            while spare_bytes(card) < 0 and unused:
                held[card] = before
                unused.remove(card := max(unused, key=spare_bytes))
                held[card] = _with_layer(before := [], layer)
    return [replace(card, layers=tuple(ranges)) for card, ranges in held.items()]


def planned(
    shape: ModelShape,
    workload: Workload,
    workers: Sequence[Cards],
    reports: Devices,
    objective: str | None,
    min_stages: int,
    history: SplitHistory | None = None,
    delays: Mapping[str, float] = {},
) -> list[WorkerEntry]:
    """The planner's split. Without an objective, each GPU gets layers in proportion to its speed.

    An earlier split of these cards is kept if it fits, and the new one is added to `history`.
    """
    cards, history = _distinct_cards(workers, reports), history or SplitHistory()
    fleet = frozenset((card.name, reports[card.name].product, card.vram_bytes) for card in cards)
    budgets = memory_budgets(shape, workload, {card.name: [] for card in cards}, reports)

    def device(slot: int, card: WorkerEntry) -> Device:
        report = reports[card.name]
        usable = min(b.usable_bytes // len(on) for on, b in budgets.items() if card.name in on)
        bandwidth = bandwidth_of(report.kind, report.product, report.memory_bytes)
        node = _node_of(card)
        measured = [delays[c.name] for c in cards if _node_of(c) == node and delays.get(c.name)]
        sizes, host_bytes = (
            (report.memory_bytes, usable, bandwidth),
            _host_share(card.name, reports),
        )
        plain = Device(node, slot, report.kind, report.product, *sizes, host_bytes=host_bytes)
        return replace(plain, ranks=report.ranks, delay=link_delay(min(measured, default=0)))

    def split(among: Sequence[Device], objective: str, least: int) -> list[WorkerEntry]:
        best = plan(shape, workload, among, objective, least, previous)
        stages = (best if previous else in_slot_order(shape, workload, best)).stages
        history.record(fleet, [(cards[stage.device.slot].name, stage.layers) for stage in stages])
        return [replace(cards[stage.device.slot], layers=(stage.layers,)) for stage in stages]

    devices = [device(slot, card) for slot, card in enumerate(cards)]
    by_name = {cards[each.slot].name: each for each in devices}
    previous = [(by_name[n], layers) for n, layers in history.closest(fleet) if n in by_name]
    if not objective:  # A CPU would slow the GPUs down, so it is used only if they are too small.
        gpus = [each for each in devices if each.kind != "cpu"] or devices
        for least in _halving(min(len(gpus), shape.layer_count)):
            with suppress(CakeError):
                return split(gpus, "throughput", least)
    return split(devices, objective or "latency", min_stages)


def _distinct_cards(workers: Sequence[Cards], reports: Devices) -> list[WorkerEntry]:
    """Gives each device to one of the workers that see it.

    A worker that is left without a device shares its first one, unless it is the master's own.
    """
    views: dict[str, list[tuple[WorkerEntry, WorkerEntry]]] = defaultdict(list)
    for cards in workers:
        for card in cards:
            views[reports[card.name].id].append((cards[0], card))
    given: dict[WorkerEntry, list[WorkerEntry]] = {cards[0]: [] for cards in workers}
    for candidates in sorted(views.values(), key=len):
        worker, card = min(candidates, key=lambda pair: (pair[0].own, len(given[pair[0]])))
        given[worker].append(card)
    return [card for w, cards in given.items() for card in cards or ([] if w.own else [w])]


def _node_of(card: WorkerEntry) -> str:
    return card.host.rpartition(":")[0]


def _halving(number: int) -> Iterator[int]:
    while number:
        yield number
        number //= 2


def _with_layer(ranges: list[LayerRange], layer: int) -> list[LayerRange]:
    if ranges and ranges[-1].last == layer - 1:
        return [*ranges[:-1], LayerRange(ranges[-1].first, layer)]
    return [*ranges, LayerRange(layer, layer)]
