"""Turns Kubernetes Nodes into devices, and gives a reason for each node that it skips."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import msgspec

from cake_planner.errors import CakeError
from cake_planner.inventory import gpus
from cake_planner.inventory.devices import (
    Device,
    MemoryCeiling,
    SkipCause,
    SkippedNode,
    Unusable,
    bandwidth_of,
    cause_of,
)
from cake_planner.inventory.dra import free_gpus
from cake_planner.inventory.gpus import GPU
from cake_planner.inventory.occupancy import NOTHING_HELD, GpuOccupancy, GpuReservation
from cake_planner.inventory.profiles import Profile, current_profiles, with_measurements
from cake_planner.inventory.resource_slices import SliceSpec, current_devices
from cake_planner.model.memory import PROCESS_BYTES, usable_bytes
from cake_planner.schema.quantity import parse_quantity
from cake_planner.schema.spec import PlacementSpec, Toleration

GPU_TOLERATION = Toleration(key=GPU, operator="Exists", effect="NoSchedule")


class NodeInventory(NamedTuple):
    """What one node offers one cluster. It depends on no other node."""

    devices: Sequence[Device]
    skipped: SkippedNode | None
    labelled: bool
    warnings: Sequence[str] = ()
    holders: Sequence[GpuReservation] = ()
    """The other workloads on the node's GPUs."""
    profile: Profile | None = None


@dataclass(frozen=True)
class Fleet:
    """The devices of a Kubernetes cluster that a plan may use, and the skipped nodes."""

    devices: tuple[Device, ...]
    skipped: tuple[SkippedNode, ...]
    """In the order of their causes, and then by name."""
    labelled: bool
    """Whether any node, usable or not, has labels or an override that describe its GPUs."""
    warnings: tuple[tuple[str, str], ...] = ()
    """Pairs of a node name and a warning that applies to plans that use the node."""
    holders: tuple[GpuReservation, ...] = ()

    @classmethod
    def of(cls, inventory: Mapping[str, NodeInventory]) -> "Fleet":
        nodes = sorted(inventory.items())
        devices = [device for _, node in nodes for device in node.devices]
        measured = {name: node.profile for name, node in nodes if node.profile}
        skipped = (node.skipped for _, node in nodes if node.skipped)
        return cls(
            tuple(with_measurements(devices, measured)),
            tuple(sorted(skipped, key=lambda entry: (entry.cause, not entry.has_gpu))),
            any(node.labelled for _, node in nodes),
            tuple((name, text) for name, node in nodes for text in node.warnings),
            tuple(hold for _, node in nodes for hold in node.holders),
        )

    @property
    def names(self) -> set[str]:
        return {device.node for device in self.devices} | {entry.node for entry in self.skipped}


class _NodeMetadata(msgspec.Struct, rename="camel"):
    name: str
    labels: dict[str, str | int | float | bool | None] | None = None
    deletion_timestamp: Any = None


class _Taint(msgspec.Struct):
    key: str
    effect: str
    value: str | None = None


class _NodeSpec(msgspec.Struct):
    unschedulable: bool | None = None
    taints: list[_Taint] | None = None


class _Condition(msgspec.Struct):
    type: str
    status: str | bool


class _NodeStatus(msgspec.Struct):
    allocatable: dict[str, str | int] | None = None
    capacity: dict[str, str | int] | None = None
    conditions: list[_Condition] | None = None


class _Node(msgspec.Struct, rename="camel"):
    metadata: _NodeMetadata
    spec: _NodeSpec | None = None
    status: _NodeStatus | None = None
    resource_slices: list[SliceSpec] = []
    """Added by `resource_slices.with_slices`."""


def read_fleet(
    nodes: Iterable[Mapping[str, Any]],
    placement: PlacementSpec,
    memory_limit: int | None = None,
    held: GpuOccupancy = NOTHING_HELD,
    ceilings: Mapping[str, MemoryCeiling] = {},
    in_use: Callable[[Device], bool] = lambda device: False,
    profiles: Mapping[str, Profile | None] = {},
    default_image: bool = False,
) -> Fleet:
    """Lists the free devices, from what `read_inventory` finds on each node."""
    return Fleet.of(
        read_inventory(
            nodes, placement, memory_limit, held, ceilings, in_use, profiles, default_image
        )
    )


def read_inventory(
    nodes: Iterable[Mapping[str, Any]],
    placement: PlacementSpec,
    memory_limit: int | None,
    held: GpuOccupancy,
    ceilings: Mapping[str, MemoryCeiling],
    in_use: Callable[[Device], bool],
    profiles: Mapping[str, Profile | None],
    default_image: bool = False,
    host_memory: bool = False,
    planned: Collection[str] = (),
) -> dict[str, NodeInventory]:
    """Reads each node. `memory_limit` is the worker pod's, and bounds a stage on a CPU.

    If other workloads hold some of a node's GPUs, the devices that are `in_use` are kept first.
    With `default_image`, the GPUs that this image does not support are skipped.
    With `host_memory`, each GPU gets its `host_bytes`. `planned` is for `rank_groups`, and
    defaults to the resources of `held.own_plan`.
    """
    overrides = {
        name: parse_quantity(settings.memory, f"placement.nodes.{name}.memory")
        for name, settings in placement.nodes.items()
        if settings.memory is not None
    }
    nodes = list(nodes)
    planned = planned or {stage.resource for stage in held.own_plan}
    by_name = _by_name(nodes)
    measured, profile_warnings = current_profiles(profiles, nodes)
    unused_profiles, ranks = dict(profile_warnings), placement.ranks
    takes_cpus = placement.allow_cpu or placement.cpu_only

    def read(name: str, node: _Node) -> NodeInventory:
        ceiling, override = ceilings.get(name, MemoryCeiling()), overrides.get(name)
        cards = _gpus_of(node, override, ceiling)
        warnings: list[str] = []
        try:
            _check_schedulable(node, placement)
            if cards.present and not placement.cpu_only:
                found, warnings = free_gpus(cards, held, in_use, default_image, ranks, planned)
                if host_memory:
                    found = _with_host_memory(found, cards, memory_limit)
            elif takes_cpus:
                found = [_cpu(name, cards.allocatable, override, memory_limit, ranks)]
            else:
                raise CakeError("no GPU labels, and placement.allowCPU is off")
        except CakeError as error:
            cause = cause_of(error) if cards.present or takes_cpus else SkipCause.NO_GPU
            skipped = SkippedNode(name, str(error), cards.present, cause)
            holders = _holders(held, name) if cause is SkipCause.HELD else ()
            return NodeInventory((), skipped, cards.described, holders=holders)
        if (limit := ceiling.usable_bytes) is not None:
            found = [replace(d, usable_bytes=min(d.usable_bytes, limit)) for d in found]
        if cards.present and placement.cpu_only:  # Its profile and its holders concern the GPUs.
            return NodeInventory(found, None, cards.described)
        if name in unused_profiles:
            warnings.insert(0, unused_profiles[name])
        holders = _holders(held, name)
        return NodeInventory(found, None, cards.described, warnings, holders, measured.get(name))

    return {name: read(name, node) for name, node in by_name.items()}


def schedulable_gpus(
    nodes: Iterable[Mapping[str, Any]], placement: PlacementSpec
) -> dict[str, gpus.NodeGpus | CakeError]:
    """Returns each node's GPUs, or the reason why no pod can be scheduled there."""
    found: dict[str, gpus.NodeGpus | CakeError] = {}
    for name, node in sorted(_by_name(nodes).items()):
        cards = _gpus_of(node, None, MemoryCeiling())
        try:
            _check_schedulable(node, placement)
            found[name] = cards
        except CakeError as error:
            found[name] = error if cards.present else Unusable(str(error), SkipCause.NO_GPU)
    return found


def _gpus_of(node: _Node, override: int | None, ceiling: MemoryCeiling) -> gpus.NodeGpus:
    labels = {key: _label_text(value) for key, value in (node.metadata.labels or {}).items()}
    status = node.status or _NodeStatus()
    allocatable, capacity = status.allocatable or {}, status.capacity or {}
    return gpus.NodeGpus(
        node.metadata.name,
        gpus.nvidia_labels(labels),
        allocatable,
        capacity,
        override,
        ceiling,
        current_devices(node.resource_slices),
    )


def _with_host_memory(found: list[Device], cards: gpus.NodeGpus, limit: int | None) -> list[Device]:
    """The node's memory is divided among all its GPUs, unless the worker has a limit of its own."""
    total = parse_quantity(cards.allocatable.get("memory", 0), "allocatable memory")
    resources = {device.resource for device in found}
    counts = (parse_quantity(cards.allocatable.get(name, 0), name) for name in resources)
    share = min(limit, total) if limit else total // max(sum(counts), len(cards.slice_devices), 1)
    host_bytes, workers = usable_bytes("cpu", share), total // max(share, 1)
    return [
        replace(device, host_bytes=host_bytes) if device.kind == "gpu" and n < workers else device
        for n, device in enumerate(found)
    ]


def _holders(held: GpuOccupancy, node: str) -> Sequence[GpuReservation]:
    queues = held.by_node.get(node, {}).values()
    return tuple(hold for queue in queues for hold in queue if not hold.ours)


def _by_name(nodes: Iterable[Mapping[str, Any]]) -> dict[str, _Node]:
    try:
        parsed = msgspec.convert(list(nodes), list[_Node])
    except msgspec.ValidationError as error:
        raise CakeError(f"a Node object is malformed: {error}") from None
    by_name: dict[str, _Node] = {}
    for node in parsed:
        if by_name.setdefault(node.metadata.name, node) is not node:
            raise CakeError(f"the Node {node.metadata.name!r} is listed twice; keep one")
    return by_name


def _label_text(value: str | float | None) -> str:
    """Converts a label to text, since a hand-written node list may not quote numbers or `true`."""
    return value if isinstance(value, str) else "" if value is None else str(value).lower()


def _check_schedulable(node: _Node, placement: PlacementSpec) -> None:
    labels = node.metadata.labels or {}
    for key, value in sorted(placement.node_selector.items()):
        if key not in labels or _label_text(labels[key]) != value:
            raise Unusable(
                f"placement.nodeSelector wants the label {key}={value}", SkipCause.OTHER_POOL
            )
    spec, status = node.spec or _NodeSpec(), node.status or _NodeStatus()
    if node.metadata.deletion_timestamp:
        raise Unusable("being deleted", SkipCause.UNAVAILABLE)
    if spec.unschedulable:
        raise Unusable("cordoned", SkipCause.UNAVAILABLE)
    if not any(c.type == "Ready" and str(c.status) == "True" for c in status.conditions or ()):
        raise Unusable("not ready", SkipCause.UNAVAILABLE)
    tolerations = (GPU_TOLERATION, *placement.tolerations)
    for taint in spec.taints or ():
        if taint.effect != "PreferNoSchedule" and not any(
            _tolerates(t, taint) for t in tolerations
        ):
            value = f"={taint.value}" if taint.value else ""
            raise Unusable(
                f"the taint {taint.key}{value}:{taint.effect} is not in placement.tolerations",
                SkipCause.TAINT,
            )


def _tolerates(toleration: Toleration, taint: _Taint) -> bool:
    return (
        toleration.effect in ("", taint.effect)
        and toleration.key in ("", taint.key)
        and (toleration.operator == "Exists" or toleration.value == (taint.value or ""))
    )


def _cpu(
    node: str,
    allocatable: Mapping[str, str | int],
    override: int | None,
    limit: int | None,
    ranks: int,
) -> Device:
    memory = override
    if memory is None:
        memory = parse_quantity(allocatable.get("memory", 0), "allocatable memory")
    if not memory:
        raise CakeError("no allocatable memory")
    if limit and (memory := min(memory, limit - (ranks - 1) * PROCESS_BYTES)) <= 0:
        raise CakeError(f"worker.resources.limits.memory is too low for {ranks} processes")
    bandwidth = bandwidth_of("cpu", "CPU", memory)
    whole = Device(node, 0, "cpu", "CPU", memory, usable_bytes("cpu", memory), bandwidth)
    return whole.with_ranks(ranks)
