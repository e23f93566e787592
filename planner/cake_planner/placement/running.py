"""Keeps the device of a stage that works, whatever its node's labels and taints now say."""

from collections.abc import Iterable
from dataclasses import replace

from cake_planner.inventory.devices import Device, bandwidth_of
from cake_planner.inventory.gpus import device_kind, slots_of
from cake_planner.inventory.nodes import Fleet
from cake_planner.model.memory import usable_bytes
from cake_planner.schema.names import worker_name
from cake_planner.schema.status import StageStatus


def with_running(fleet: Fleet, cluster: str, stages: Iterable[StageStatus]) -> Fleet:
    """Adds the devices of these stages that the fleet lacks, as their status describes them."""
    for stage in stages:
        slots = slots_of(stage.resource) if stage.resource else range(1)
        named = (
            s for s in slots if worker_name(cluster, stage.pipeline, stage.node, s) == stage.name
        )
        slot = next(named, None)
        if slot is None or any((d.node, d.slot) == (stage.node, slot) for d in fleet.devices):
            continue
        reasons = (entry.reason for entry in fleet.skipped if entry.node == stage.node)
        reason = next(reasons, "it offers fewer devices")
        warning = f"its worker serves and stays, but a new plan could not use it: {reason}"
        fleet = replace(
            fleet,
            devices=(*fleet.devices, _device(stage, slot)),
            warnings=(*fleet.warnings, (stage.node, warning)),
        )
    return fleet


def _device(stage: StageStatus, slot: int) -> Device:
    kind = device_kind(stage.product) if stage.resource else "cpu"
    memory = stage.memory_bytes * (stage.ranks if kind == "cpu" else 1)
    usable, bandwidth = usable_bytes(kind, memory), bandwidth_of(kind, stage.product, memory)
    sizes = memory, usable, bandwidth
    return Device(
        stage.node,
        slot,
        kind,
        stage.product,
        *sizes,
        stage.resource,
        shared=stage.shared,
        host_bytes=stage.host_bytes,
        share="GPUs that its labels no longer describe",
    ).with_ranks(stage.ranks)
