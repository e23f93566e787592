"""Reads a node's GPUs card by card, where Dynamic Resource Allocation (DRA) offers them."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

from cake_planner.errors import CakeError
from cake_planner.inventory.devices import Device, SkipCause, Unusable, bandwidth_of, cause_of
from cake_planner.inventory.gpus import NodeGpus, device_kind, holder_names, share_of, slots_of
from cake_planner.inventory.image_support import check_gpu, check_labels
from cake_planner.inventory.occupancy import GpuOccupancy, GpuReservation
from cake_planner.inventory.ranks import rank_groups, too_few
from cake_planner.inventory.resource_slices import SliceDevice, allocation_key, is_claimed
from cake_planner.model.memory import gib, usable_bytes
from cake_planner.schema.quantity import parse_quantity

Queues = Mapping[str, Sequence[GpuReservation]]


def free_gpus(
    gpus: NodeGpus,
    held: GpuOccupancy,
    in_use: Callable[[Device], bool],
    default_image: bool,
    ranks: int = 1,
    planned: Collection[str] = (),
) -> tuple[list[Device], list[str]]:
    """The devices that a plan may use, and warnings. Raises if there are none.

    The device plugin and the DRA driver do not know what the other has handed out. So a node's GPUs
    come from only one of them: the one that is in use there, or else the one that describes them.
    """
    queues = held.by_node.get(gpus.node, {})
    claimed, counted = holds_by_kind(queues)
    if any(hold.ours for hold in (*claimed, *counted)):
        use_dra = any(hold.ours for hold in claimed)
    elif claimed or counted:
        use_dra = not counted
    else:
        models = {each.product for each in gpus.slice_devices if each.text("type") == "gpu"}
        use_dra = bool(gpus.slice_devices) and (
            len(models) > 1 or not gpus.has_units or not gpus.labelled
        )
    if use_dra:
        devices, warnings = _SliceGpus(gpus, queues, default_image).free()
    elif gpus.slice_devices and not gpus.has_units:
        raise _clash(counted)
    else:
        if default_image:
            check_labels(gpus.labels, "worker.image")
        devices, warnings = gpus.free(held, in_use)
    if ranks > 1:
        if not (groups := rank_groups(devices, ranks, in_use, planned)):
            raise too_few(devices, ranks, [hold for hold in (*claimed, *counted) if not hold.ours])
        devices = groups
    if not (claimed and counted):
        return devices, warnings
    if not (devices := list(filter(in_use, devices))):  # Any other may be in use after all.
        raise _clash(counted)
    return devices, [*warnings, str(_clash(counted))]


def holds_by_kind(queues: Queues) -> tuple[list[GpuReservation], list[GpuReservation]]:
    """A node's reservations through DRA, and those of extended resources."""
    claimed = [hold for key, queue in queues.items() if is_claimed(key) for hold in queue]
    counted = [hold for key, queue in queues.items() if not is_claimed(key) for hold in queue]
    return claimed, counted


def _clash(counted: list[GpuReservation]) -> Unusable:
    return Unusable(
        f"DRA offers its GPUs, but {holder_names(counted)} holds some through the device plugin, "
        "and nothing says which; stop that workload, or scale it to 0 and back",
        SkipCause.HELD,
    )


@dataclass(frozen=True)
class _SliceGpus:
    gpus: NodeGpus
    queues: Queues
    default_image: bool

    def free(self) -> tuple[list[Device], list[str]]:
        cards = {each.resource: each for each in self.gpus.slice_devices if each.resource}
        # Some versions of the driver also list a GPU whose slices exist.
        sliced = {card.text("parentUUID") for card in cards.values()}
        devices, reasons = [], []
        for _, card in sorted(cards.items()):
            try:
                if card.text("uuid") not in sliced:
                    devices.append(self._device(card))
            except CakeError as error:
                reasons.append(Unusable(f"{card.name}: {error}", cause_of(error)))
        if devices:
            return devices, [str(each) for each in reasons if each.cause is not SkipCause.HELD]
        if not self.gpus.slice_devices:
            raise CakeError(
                "its GPUs are held through DRA, but it has no ResourceSlice; see whether NVIDIA's "
                "DRA driver runs there, or scale the holder to 0 and back"
            )
        if not reasons:
            raise CakeError("its ResourceSlices list no whole GPU and no MIG slice that exists")
        first = min(reasons, key=lambda reason: reason.cause)
        more = f"; {len(reasons) - 1} more cannot be used either" * (len(reasons) > 1)
        raise Unusable(f"{first}{more}", first.cause)

    def _device(self, card: SliceDevice) -> Device:
        self._check_usable(card)
        kind, memory = device_kind(card.product), self._memory(card)
        if not (usable := usable_bytes(kind, memory)):
            raise CakeError(f"its {gib(memory)} leave nothing after the reserve")
        slot, bandwidth = slots_of(card.resource)[0], bandwidth_of(kind, card.product, memory)
        sizes, shared = (memory, usable, bandwidth), self.gpus.override is not None
        place = self.gpus.node, slot, kind, card.product
        return Device(*place, *sizes, card.resource, shared=shared, share=share_of(card.product))

    def _check_usable(self, card: SliceDevice) -> None:
        if self.default_image:
            versions = card.text("cudaComputeCapability"), card.text("driverVersion")
            arch = self.gpus.labels.get("kubernetes.io/arch", "")
            check_gpu(card.product, *versions, arch, "worker.image")
        for taint in card.taints:
            if taint.effect in ("NoSchedule", "NoExecute"):
                raise CakeError(f"it has the device taint {taint.key}:{taint.effect}")
        # A claim on a slice that is made on demand, or on the GPU as a VM's device, takes it too.
        uuid = card.text("uuid")
        forms = (
            d for d in self.gpus.slice_devices if uuid in (d.text("uuid"), d.text("parentUUID"))
        )
        keys = [*(allocation_key(device.name) for device in (card, *forms)), card.resource]
        first = next((hold for key in keys for hold in self.queues.get(key, ())), None)
        if first and not first.ours:
            raise Unusable(f"it is held by {first.holder}", SkipCause.HELD)

    def _memory(self, card: SliceDevice) -> int:
        """An override can only lower a size that the driver gives."""
        listed = card.capacity.get("memory")
        sizes = listed and parse_quantity(listed.value, "its memory"), self.gpus.override
        if not (known := [size for size in sizes if size]):
            raise CakeError(
                f"its slice gives no memory; set placement.nodes.{self.gpus.node}.memory"
            )
        return min(known)
