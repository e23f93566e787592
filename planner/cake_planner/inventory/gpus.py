"""Reads a node's GPUs from its labels and resources: whole, time-sliced, MPS or MIG."""

import math
import re
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from cake_planner.errors import CakeError
from cake_planner.inventory.devices import (
    Device,
    MemoryCeiling,
    SkipCause,
    Unusable,
    bandwidth_of,
    cause_of,
    most_memory,
)
from cake_planner.inventory.occupancy import VENDOR, GpuOccupancy, GpuReservation
from cake_planner.inventory.products import GKE_MIB
from cake_planner.inventory.resource_slices import SliceDevice
from cake_planner.model.memory import MIB, gib, usable_bytes
from cake_planner.schema.quantity import parse_quantity

GPU = f"{VENDOR}gpu"
MIG = f"{VENDOR}mig-"
MAX_GPUS_PER_NODE = 256
MIXED = "mixed GPUs"
"""The product name for a node with several GPU models, whichever one its labels now show."""
MIG_SLICES = "MIG slices"

_GKE = "cloud.google.com/gke-"
_AWS = ("karpenter.k8s.aws/instance-gpu-", "eks.amazonaws.com/instance-gpu-")
"""The labels of Karpenter and of EKS Auto Mode differ only in their prefix."""
_MIG_PROFILE = re.compile(f"{MIG}([1-7])([cg])")
_MIG_COMPUTE_SLICES = 7
_ROUNDING = 1.05
"""How far a label's memory may exceed the nominal size."""
_UNIFIED = re.compile(r"\b(gb10|thor|orin)\b", re.IGNORECASE)


def nvidia_labels(labels: dict[str, str]) -> dict[str, str]:
    """Returns GPU feature discovery's labels, or translates GKE's or AWS's into them."""
    if f"{GPU}.memory" in labels or f"{GPU}.product" in labels:
        return labels
    cloud: dict[str, object] = {}
    if product := labels.get(f"{_GKE}accelerator"):
        cloud = {
            "product": product,
            "memory": GKE_MIB.get(product.removesuffix("-vws")),
            "replicas": labels.get(f"{_GKE}max-shared-clients-per-gpu"),
            "sharing-strategy": labels.get(f"{_GKE}gpu-sharing-strategy"),
        }
        if profile := labels.get(f"{_GKE}gpu-partition-size"):
            size = re.fullmatch(r"[0-9]g\.([0-9]{1,3})gb", profile)
            # A MIG profile's name rounds its memory up, so read it as decimal gigabytes.
            memory = size and int(size[1]) * 10**9 // MIB
            cloud |= {"product": f"{product}-MIG-{profile}", "memory": memory}
    for prefix in _AWS:
        if not cloud and labels.get(f"{prefix}manufacturer", "nvidia") == "nvidia":
            names = {"product": "name", "memory": "memory", "count": "count"}
            cloud = {
                k: labels[prefix + name] for k, name in names.items() if prefix + name in labels
            }
    return {f"{GPU}.{k}": str(v) for k, v in cloud.items() if v is not None} | labels


@dataclass(frozen=True)
class GpuResource:
    """One GPU resource of a node, for CakeJobs. Unlike a plan, a job needs no memory size."""

    resource: str
    units: int
    per_pod: int
    time_sliced: bool
    product: str
    memory_bytes: int | None


@dataclass(frozen=True)
class NodeGpus:
    """The GPU labels and resources of one node, with its memory override and observed limits."""

    node: str
    labels: Mapping[str, str]
    allocatable: Mapping[str, str | int]
    capacity: Mapping[str, str | int]
    override: int | None
    ceiling: MemoryCeiling
    slice_devices: Sequence[SliceDevice] = ()
    """What the DRA driver lists for the node, which `dra.py` reads."""

    @property
    def present(self) -> bool:
        return self.labelled or self.has_units or bool(self.slice_devices)

    @property
    def described(self) -> bool:
        return (
            self.labelled
            or bool(self.slice_devices)
            or (self.override is not None and self.present)
        )

    @property
    def has_units(self) -> bool:
        """Whether the device plugin offers any GPU."""
        return any(str(self.allocatable[resource]) != "0" for resource in self._resources())

    def free(
        self, held: GpuOccupancy, in_use: Callable[[Device], bool]
    ) -> tuple[list[Device], list[str]]:
        """Returns the devices that a plan may use, and warnings. Raises if there are none."""
        devices: list[Device] = []
        warnings: list[str] = []
        reasons: list[CakeError] = []
        for resource in self._resources():
            try:
                if units := self._units(resource):
                    offered = self._devices(resource, units, warnings)
                    reservations = held.granted(self.node, resource, units)
                    if reservations:
                        offered.sort(key=lambda device: not in_use(device))
                    devices += offered[: self._free_units(resource, units, reservations, warnings)]
            except CakeError as reason:
                reasons.append(reason)
        if devices:
            return devices, [*warnings, *map(str, reasons)]
        if self.labels.get(f"{GPU}.product", "").endswith("-MIG-INVALID"):
            raise CakeError(
                "its MIG layout is invalid; the single strategy needs one profile throughout"
            )
        if reasons:
            raise Unusable("; ".join(map(str, reasons)), min(map(cause_of, reasons)))
        raise CakeError(f"no allocatable {GPU}; see whether NVIDIA's device plugin runs there")

    def offers(self) -> list[GpuResource]:
        offers = []
        for resource in self._resources():
            units = self._units(resource)
            shares, sliced = self._shares(resource), self._time_sliced(resource)
            product, mib = self._label(resource, "product")[1], self._number(resource, "memory")
            memory = mib and mib * MIB // (1 if sliced else shares)
            if units > (self._number(resource, "count") or units) * shares and not sliced:
                product, memory = MIXED, None  # The kubelet may pick a GPU that no label describes.
            per_pod = 1 if sliced or shares > 1 else units  # Two shares may lie on the same GPU.
            offers.append(GpuResource(resource, units, per_pod, sliced, product or "", memory))
        return [offer for offer in offers if offer.units]

    @cached_property
    def labelled(self) -> bool:
        sized = any(self._label(r, "memory")[1] is not None for r in (GPU, *self._resources()))
        return sized or f"{GPU}.product" in self.labels

    @property
    def _override_hint(self) -> str:
        return f"set placement.nodes.{self.node}.memory"

    def _resources(self) -> list[str]:
        """Lists whole GPUs first. A custom resource name counts if labels describe it."""
        return sorted(
            (
                resource
                for resource in self.allocatable
                if resource.startswith(VENDOR)
                and (
                    (base := resource.removesuffix(".shared")) == GPU
                    or base.startswith(MIG)
                    or f"{base}.memory" in self.labels
                )
            ),
            key=lambda resource: (not resource.startswith(GPU), resource),
        )

    def _units(self, resource: str) -> int:
        """The allocatable units, less the whole GPUs that a node still lists once they are sliced.

        A pod that requests one of those is scheduled, but gets no GPU.
        """
        units = parse_quantity(self.allocatable[resource], f"allocatable {resource}")
        if resource.removesuffix(".shared") != GPU or not (sliced := self._sliced_gpus()):
            return units
        if self._number(GPU, "replicas") == 0:  # Feature discovery found no GPU without MIG.
            return 0
        count = self._number(GPU, "count")
        return units if count is None else min(units, max(count - sliced, 0) * self._shares(GPU))

    def _sliced_gpus(self) -> int:
        """The fewest GPUs of the labelled model that can hold the labelled MIG slices."""
        model = self.labels.get(f"{GPU}.product", "").removesuffix("-SHARED")
        compute = mib = 0
        for resource in self.allocatable:
            if not (profile := _MIG_PROFILE.match(resource)):
                continue
            parent = (self._label(resource, "product")[1] or model).partition("-MIG-")[0]
            if parent == model and self._units(resource):
                count = self._number(resource, "count") or 0
                compute += count * int(profile[1])
                if profile[2] == "g":  # Compute instances, such as 1c.3g.20gb, share their memory.
                    mib += count * self._labelled_mib(resource)
        by_memory = mib / (self._labelled_mib(GPU) * _ROUNDING or math.inf)
        return math.ceil(max(compute / _MIG_COMPUTE_SLICES, by_memory))

    def _labelled_mib(self, resource: str) -> int:
        """The memory label, or 0 if it is absent or malformed."""
        text = self._label(resource, "memory")[1] or ""
        return int(text) if re.fullmatch("[0-9]{1,7}", text) else 0

    def _label(self, resource: str, name: str) -> tuple[str, str | None]:
        key = f"{resource.removesuffix('.shared')}.{name}"  # Labels omit the `.shared` suffix.
        return key, self.labels.get(key)

    def _number(self, resource: str, name: str) -> int | None:
        key, text = self._label(resource, name)
        if text is not None and not re.fullmatch("[0-9]{1,7}", text):
            hint = f"; correct it, or {self._override_hint}" * (name == "memory")
            raise CakeError(
                f"the label {key} is {text!r:.70}, not a whole number of 1-7 digits{hint}"
            )
        return None if text is None else int(text)

    def _shares(self, resource: str) -> int:
        return self._number(resource, "replicas") or 1

    def _time_sliced(self, resource: str) -> bool:
        shares = self._shares(resource)
        if shares > 1:
            return self._label(resource, "sharing-strategy")[1] != "mps"
        return resource.endswith(".shared")

    def _devices(self, resource: str, units: int, warnings: list[str]) -> list[Device]:
        product = self._label(resource, "product")[1]
        if not product:
            product = self.labels.get(f"{GPU}.product") or "GPU"
            product += f"-MIG-{resource.removeprefix(MIG)}" * resource.startswith(MIG)
        kind = device_kind(product)
        memory, shares = self._memory(resource, kind), self._shares(resource)
        plausible = self._plausible(resource, product, warnings)

        gpu_count = self._number(resource, "count")
        # Check the capacity too: an unhealthy GPU is not allocatable, but it may be the one that
        # the labels describe.
        installed = max(
            units, parse_quantity(self.capacity.get(resource, 0), f"capacity {resource}")
        )
        shares_unknown = resource.endswith(".shared") and shares == 1
        if gpu_count is not None and installed > gpu_count * shares and not shares_unknown:
            if self.override is None:
                raise CakeError(
                    f"it offers {installed} GPUs but its labels describe {gpu_count * shares}, "
                    f"as when a node has two models of card; {self._override_hint} to that of the "
                    "smallest (if they are shares of one card, give GPU feature discovery the "
                    "sharing config)"
                )
            product = MIXED
        smallest = self.ceiling.card_bytes
        if smallest is not None and self.override is None:
            memory, product, plausible = min(smallest, memory), MIXED, None

        if self._time_sliced(resource):
            units = 1  # Two time slices may lie on the same GPU and would then share its memory.
            if (gpu_count or 1) > 1:
                warnings.append(f"its {gpu_count} cards count as one: two slices may be one card")
        else:
            memory, plausible = memory // shares, plausible and plausible // shares
        usable = usable_bytes(kind, memory)
        if not usable:
            source = f"{self._label(resource, 'memory')[0]}, which is in MiB,"
            if self.override is not None:
                source = f"placement.nodes.{self.node}.memory, which needs a unit as in 24Gi,"
            raise CakeError(
                f"{source} gives {gib(memory)} per device, which leaves nothing after the reserve"
            )
        bandwidth = bandwidth_of(kind, product, memory)
        if not self._time_sliced(resource):
            bandwidth /= shares  # MPS divides a GPU's threads as well as its memory.
        return [
            Device(
                self.node,
                slot,
                kind,
                product,
                memory,
                usable,
                bandwidth,
                resource,
                plausible_bytes=plausible,
                shared=self._time_sliced(resource) or self.override is not None,
                share=self._share(resource, product),
            )
            for slot in slots_of(resource)[:units]
        ]

    def _share(self, resource: str, product: str) -> str:
        if self._time_sliced(resource):
            return "time-sliced GPUs"
        if self._shares(resource) > 1:
            return "MPS shares"
        return MIG_SLICES if resource.startswith(MIG) else share_of(product)

    def _memory(self, resource: str, kind: str) -> int:
        if self.override is not None:
            product = self._label(resource, "product")[1] or ""
            is_slice = resource.startswith(MIG) or "-MIG-" in product
            if is_slice and (size := self._labelled_mib(resource)):
                # The override is the size of a whole GPU, so it must not enlarge a MIG slice.
                return min(self.override, size * MIB)
            return self.override
        if (mib := self._number(resource, "memory")) is not None:
            return mib * MIB
        if kind == "unified":
            raise CakeError(
                f"its GPU shares the machine's memory, which no label gives; {self._override_hint}"
            )
        raise CakeError(
            f"no {self._label(resource, 'memory')[0]} label, which GPU feature discovery writes; "
            f"or {self._override_hint}"
        )

    def _plausible(self, resource: str, product: str, warnings: list[str]) -> int | None:
        """The most memory that the product can have, if its label says more."""
        most, labelled = most_memory(product), self._labelled_mib(resource) * MIB
        if not most or labelled <= most * _ROUNDING or self.override is not None:
            return None
        warnings.append(
            f"its memory label says {gib(labelled)}, but the product {product} has at most "
            f"{gib(most)}, so a new plan believes the label only if nothing else fits; correct the "
            f"label, or {self._override_hint}"
        )
        return most

    def _free_units(
        self, resource: str, units: int, reservations: list[GpuReservation], warnings: list[str]
    ) -> int:
        """Returns how many units other workloads leave free. If none, the error names them."""
        others = [reservation for reservation in reservations if not reservation.ours]
        left = units - sum(reservation.units for reservation in others)
        if left and others and self._time_sliced(resource):
            # A CakeCluster plans with the whole GPU's memory, even if it has only a time slice.
            first = next((reservation for reservation in reservations if reservation.whole), None)
            if first and not first.ours and self.override is None:
                raise Unusable(
                    f"its time-sliced card is held by {first.holder}; to share it, "
                    f"{self._override_hint} to each cluster's part",
                    SkipCause.HELD,
                )
            warnings.append(
                f"its card is time-sliced with {holder_names(others)}, so less may be free"
            )
        if not left:
            raise Unusable(
                f"every {resource} there is held by {holder_names(others)}", SkipCause.HELD
            )
        return left


def device_kind(product: str) -> str:
    return "unified" if _UNIFIED.search(product) else "gpu"


def share_of(product: str) -> str:
    """The `Device.share` that a product's name shows."""
    return MIG_SLICES if "-MIG-" in product else MIXED if product == MIXED else ""


def slots_of(resource: str) -> range:
    """Derives the slots from the resource name alone, so that a new resource renames no stage."""
    first = 0 if resource == GPU else zlib.crc32(resource.encode()) * MAX_GPUS_PER_NODE
    return range(first, first + MAX_GPUS_PER_NODE)


def holder_names(holds: list[GpuReservation]) -> str:
    names = list(dict.fromkeys(hold.holder for hold in holds))
    return ", ".join(names[:3]) + f" and {len(names) - 3} more" * (len(names) > 3)
