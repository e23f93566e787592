"""Plans one pipeline around the layers that `placement.nodes` pins."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice, pairwise, permutations

from cake_planner.errors import CakeError
from cake_planner.inventory.devices import Device
from cake_planner.inventory.nodes import Fleet
from cake_planner.layers import LayerRange
from cake_planner.model import memory
from cake_planner.model.memory import Workload, gib
from cake_planner.model.shape import ModelShape
from cake_planner.placement.capacity import least_first_layers
from cake_planner.placement.draft_hosts import (
    beside_each_stage,
    best_plan,
    likely_hosts,
    with_draft,
)
from cake_planner.placement.estimates import draft_memory, shape_on
from cake_planner.placement.no_fit import WITHOUT_IMAGES, count_of, why_no_fit
from cake_planner.placement.replan import Assignment, gaps_between
from cake_planner.placement.split import Plan, assign, can_hold, fits, plan, size_plan
from cake_planner.schema.spec import PlacementSpec

_GAP_ORDERS = 6

Pins = Mapping[str, LayerRange]
"""The pinned layers by node name, in layer order."""


def read_pins(placement: PlacementSpec, shape: ModelShape, fleet: Fleet) -> Pins:
    pins = []
    for node, settings in placement.nodes.items():
        if settings.layers is not None:
            try:
                pins.append((LayerRange.parse(settings.layers), node))
            except CakeError as error:
                raise CakeError(f"placement.nodes.{node}: {error}", "InvalidSpec") from None
    pins.sort()
    for (layers, node), (later, other) in pairwise(pins):
        if later.first <= layers.last:
            raise CakeError(
                f"the pins {layers} on {node} and {later} on {other} overlap; "
                "give each layer to one node (a range includes both ends)",
                "InvalidSpec",
            )
    reasons = {entry.node: f"is skipped ({entry.reason})" for entry in fleet.skipped}
    usable = {device.node for device in fleet.devices}
    for layers, node in pins:
        pin = f"placement.nodes pins layers {layers} to {node}"
        if layers.last >= shape.layer_count:
            message = f"{pin}, but the model's layers are 0-{shape.layer_count - 1}"
            raise CakeError(message, "InvalidSpec")
        if node not in usable:
            reason = reasons.get(node, "is not a node of this cluster")
            raise CakeError(f"{pin}, which {reason}; fix that, or change the pin", "NoFit")
    return {node: layers for layers, node in pins}


@dataclass(frozen=True)
class PipelineRequirements:
    """The model, workload and placement settings that every pipeline of a cluster must satisfy."""

    shape: ModelShape
    load: Workload
    objective: str
    min_stages: int
    draft: ModelShape | None = None

    def keep(self, previous: Assignment, pins: Pins) -> Plan | None:
        """Returns the plan for `previous` if that assignment still fits and satisfies the pins."""
        for node, pinned in pins.items():
            held = [i for device, layers in previous if device.node == node for i in layers.indices]
            if held != list(pinned.indices):
                return None
        for split in beside_each_stage(previous, self.draft):
            if len(split) >= self.min_stages and fits(self.shape, self.load, split):
                return size_plan(self.shape, self.load, split)
        return None

    def plan(self, devices: Sequence[Device], pins: Pins, previous: Assignment = ()) -> Plan:
        """With a draft model, it plans the layers around each device that might hold that."""
        if not (self.draft and devices):
            return self._plan_layers(devices, pins, previous)
        preferred, plans = [device for device, _ in previous if device in devices], []
        if pins or can_hold(self.shape, self.load, devices, self.min_stages):
            preferred += [stage.device for stage in self._plan_layers(devices, pins).stages]
            for host in likely_hosts(devices, preferred):
                marked = with_draft(devices, host, self.draft)
                if pins or can_hold(self.shape, self.load, marked, self.min_stages):
                    with suppress(CakeError):
                        plans.append(self._plan_layers(marked, pins, previous))
        if plans := [each for each in plans if each.draft_device]:
            return best_plan(plans, self.objective, previous)
        largest = max(devices, key=lambda device: device.usable_bytes)
        marked = with_draft(devices, largest, self.draft)
        if not pins:
            raise CakeError(why_no_fit(self.shape, self.load, marked, self.min_stages), "NoFit")
        size = sum(draft_memory(self.shape, device, self.load) for device in marked)
        raise CakeError(
            f"the pins leave no stage room for the draft model, which needs {gib(size)}; pin fewer "
            "layers to one node, or use a smaller draft model or none",
            "NoFit",
        )

    def _plan_layers(
        self, devices: Sequence[Device], pins: Pins, previous: Assignment = ()
    ) -> Plan:
        if not pins:
            return plan(self.shape, self.load, devices, self.objective, self.min_stages, previous)
        pools = {span: [d for d in devices if d.node == node] for node, span in pins.items()}
        parts = {span: self._assign(pools[span], span) for span in pools}
        for node, span in pins.items():
            if not parts[span]:
                shortage = self._describe_shortage([span], pools[span])
                raise CakeError(
                    f"{node} cannot hold its pinned layers {span}: {shortage}; "
                    "pin fewer layers, or lower context or concurrency",
                    "NoFit",
                )
        spare = [device for device in devices if device.node not in pins]
        parts |= self._assign_gaps(gaps_between([*pins.values()], self.shape.layer_count), spare)
        while sum(map(len, parts.values())) < self.min_stages:
            self._add_stage(parts, pools, spare)
        return size_plan(self.shape, self.load, [s for span in sorted(parts) for s in parts[span]])

    def _assign(self, devices: Sequence[Device], span: LayerRange, stages: int = 1) -> Assignment:
        return assign(self.shape, self.load, devices, span, self.objective, stages)

    def _assign_gaps(
        self, gaps: list[LayerRange], spare: list[Device]
    ) -> dict[LayerRange, Assignment]:
        """Assigns the unpinned layer ranges (gaps) to the spare devices.

        Gaps compete for devices, so a few orders are tried: first with each gap taking the best
        devices, then with each taking the smallest that suffice.
        """
        orders = list(islice(permutations(sorted(gaps, key=len, reverse=True)), _GAP_ORDERS))
        for minimal in False, True:
            for order in orders:
                parts, left = {}, spare
                for gap in order:
                    pools = _smallest_first(left, len(gap)) if minimal else [left]
                    parts[gap] = next(filter(None, (self._assign(p, gap) for p in pools)), [])
                    left = without(left, parts[gap])
                if all(parts.values()):
                    return parts
        raise CakeError(
            f"the pins leave layers {', '.join(map(str, gaps))}, which the other nodes cannot "
            f"hold: {self._describe_shortage(gaps, spare)}; a pinned node holds only its pin, "
            "so widen the pins or add devices",
            "NoFit",
        )

    def _add_stage(
        self,
        parts: dict[LayerRange, Assignment],
        pools: dict[LayerRange, list[Device]],
        spare: list[Device],
    ) -> None:
        for span, part in sorted(parts.items(), key=lambda item: -len(item[0]) / len(item[1])):
            others = [stage for other in parts if other != span for stage in parts[other]]
            if longer := self._assign(pools.get(span, without(spare, others)), span, len(part) + 1):
                parts[span] = longer
                return
        most = sum(map(len, parts.values()))
        raise CakeError(
            f"the pins allow {most} stage{'s' * (most != 1)}, fewer than the {self.min_stages} "
            "that minStages asks for; lower it, or pin fewer layers",
            "NoFit",
        )

    def _describe_shortage(self, spans: list[LayerRange], devices: Sequence[Device]) -> str:
        ranks, blocks = max((d.ranks for d in devices), default=1), memory.needed_blocks(self.load)
        need = ranks * memory.stage_bytes(shape_on(self.shape, ranks), self.load, spans, blocks)
        usable, count = ranks * sum(device.usable_bytes for device in devices), count_of(devices)
        tower = ""
        if spans[0].first == 0 and (size := memory.vision_bytes(self.shape, self.load)):
            least = least_first_layers(self.shape, self.load)
            tower = (
                f", with a vision tower of {gib(size)} beside at least {least} of them unless you "
                f"put {WITHOUT_IMAGES}"
            )
        usage = f"they need {gib(need)} in whole layers{tower}"
        return f"{usage}, and {gib(usable)} is usable on {count}"


def without(devices: Sequence[Device], taken: Assignment) -> list[Device]:
    places = {(device.node, device.slot) for device, _ in taken}
    return [device for device in devices if (device.node, device.slot) not in places]


def _smallest_first(devices: Sequence[Device], most: int) -> Iterator[Sequence[Device]]:
    """Yields device sets to try: each size alone, then the 2, 3, ... smallest, then all."""
    ranked = sorted(devices, key=lambda device: device.usable_bytes)
    yield from ([device] for device in {d.usable_bytes: d for d in ranked}.values())
    yield from (ranked[:count] for count in range(2, min(len(ranked), most)))
    yield ranked
