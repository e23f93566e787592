"""The ResourceSlices of NVIDIA's DRA driver, and the request that claims one of their GPUs.

A GPU's `resource` is its DeviceClass and its UUID, as in `gpu.nvidia.com/GPU-2fa8`. Its name in the
slice would not do: a reboot may change it, and a claim cannot select by it. The resource of
a stage with several GPUs is theirs, joined by commas.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import msgspec

DRIVER = "gpu.nvidia.com"
_DEVICE_CLASSES = {"gpu": "gpu.nvidia.com", "mig": "mig.nvidia.com"}

Object = dict[str, Any]


class _Attribute(msgspec.Struct):
    string: str = ""
    version: str = ""


class _Capacity(msgspec.Struct):
    value: str | int


class _DeviceTaint(msgspec.Struct):
    key: str
    effect: str


class SliceDevice(msgspec.Struct):
    """An entry of a ResourceSlice's `spec.devices`."""

    name: str
    attributes: dict[str, _Attribute] = {}
    capacity: dict[str, _Capacity] = {}
    taints: list[_DeviceTaint] = []

    def text(self, attribute: str) -> str:
        found = self.attributes.get(attribute)
        return found.string or found.version if found else ""

    @property
    def resource(self) -> str:
        """Empty for a device that is passed to a VM, or a MIG slice that is made on demand."""
        device_class, uuid = _DEVICE_CLASSES.get(self.text("type")), self.text("uuid")
        return f"{device_class}/{uuid}" if device_class and re.fullmatch(r"[\w-]+", uuid) else ""

    @property
    def product(self) -> str:
        """The name that GPU feature discovery would give it."""
        product, profile = self.text("productName").replace(" ", "-") or "GPU", self.text("profile")
        return f"{product}-MIG-{profile}" if profile else product


class _Pool(msgspec.Struct):
    name: str
    generation: int = 0


class SliceSpec(msgspec.Struct):
    pool: _Pool
    devices: list[SliceDevice] | None = None


def with_slices(nodes: Iterable[Object], slices: Iterable[Object]) -> list[Object]:
    """Gives each Node the specs of its NVIDIA slices, as `resourceSlices`, for the planner to read.

    A Node without any stays the same object.
    """
    specs = defaultdict(list)
    for item in slices:
        if isinstance(spec := item.get("spec"), dict) and spec.get("driver") == DRIVER:
            specs[str(spec.get("nodeName"))].append(spec)
    attached = []
    for node in nodes:
        metadata = node.get("metadata")  # The planner reports a malformed Node.
        own = specs.get(str(metadata.get("name"))) if isinstance(metadata, dict) else None
        attached.append(node | {"resourceSlices": own} if own else node)
    return attached


def current_devices(specs: Sequence[SliceSpec]) -> list[SliceDevice]:
    """While a driver replaces a pool's slices, only those of the newest generation count."""
    newest = {spec.pool.name: spec.pool for spec in sorted(specs, key=lambda s: s.pool.generation)}
    current = (spec for spec in specs if spec.pool == newest[spec.pool.name])
    return [device for spec in current for device in spec.devices or ()]


def is_claimed(resource: str) -> bool:
    """Whether a pod gets this GPU through a ResourceClaim, and not as an extended resource."""
    return resource.partition("/")[0] in _DEVICE_CLASSES.values()


def joined(cards: Iterable[str]) -> str:
    return ",".join(cards)


def cards_of(resource: str) -> list[str]:
    return resource.split(",")


def device_requests(resource: str) -> list[Object]:
    """A claim's `spec.devices.requests`, with an entry for each GPU of the stage."""
    first, *more = map(device_request, cards_of(resource))
    return [first, *(each | {"name": f"gpu-{rank}"} for rank, each in enumerate(more, 1))]


def device_request(resource: str) -> Object:
    """The entry of a claim's `spec.devices.requests` that selects exactly this GPU."""
    device_class, _, uuid = resource.partition("/")
    attributes = f"device.attributes['{DRIVER}']"
    # An expression that reads a missing attribute fails the whole allocation.
    selector = {"cel": {"expression": f"has({attributes}.uuid) && {attributes}.uuid == '{uuid}'"}}
    return {"name": "gpu", "exactly": {"deviceClassName": device_class, "selectors": [selector]}}


def allocated_devices(claim: Mapping[str, Any]) -> list[tuple[str, str]]:
    """The node and the `allocation_key` of each NVIDIA device that a ResourceClaim holds."""
    allocation = (claim.get("status") or {}).get("allocation") or {}
    results = (allocation.get("devices") or {}).get("results") or ()
    # The driver names each pool after its node. Admin access, as for monitoring, takes no device.
    return [
        (result["pool"], allocation_key(result["device"]))
        for result in results
        if result["driver"] == DRIVER and not result.get("adminAccess")
    ]


def allocation_key(device: str) -> str:
    """The resource under which a claim's hold is listed, since a claim knows only device names."""
    return f"{DRIVER}/{device}"
