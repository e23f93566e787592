"""Predicts the memory that a model's `cake serve` takes, with that master's own sums. Pure."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache

import msgspec

from cake_planner.errors import CakeError
from cake_planner.model.memory import (
    CONTEXT_BYTES,
    PROCESS_BYTES,
    Workload,
    stage_bytes,
    usable_bytes,
)
from cake_planner.model.tensor_parallel import rank_shape
from cake_planner.schema.topology import WorkerEntry
from cake_runtime.cli.multi_model.policy import Memory
from cake_runtime.link.messages import DeviceReport
from cake_runtime.master.layout import ServingConfig, lay_out


@dataclass(frozen=True)
class Machine:
    """The devices that the models share. A `Memory` has a size for each, and last the host's."""

    devices: Sequence[DeviceReport]
    host: DeviceReport

    def groups(self, ranks: int) -> list[Sequence[int]]:
        """The indices of the devices that can be the ranks of one stage."""
        if self.devices[0].kind == "cpu":
            return [[0] * ranks]
        if ranks > (count := len(self.devices)):
            raise CakeError(f"--tensor-parallel is {ranks}, but there are fewer GPUs ({count})")
        return [range(first, first + ranks) for first in range(0, count - ranks + 1, ranks)]

    def report(self, group: Sequence[int]) -> DeviceReport:
        """What a worker with these ranks reports."""
        least = min(self.devices[n].available_bytes // group.count(n) for n in group)
        first = self.devices[group[0]]
        return msgspec.structs.replace(first, available_bytes=least, ranks=len(group))

    def without(self, taken: Sequence[Memory]) -> "Machine":
        """The machine as a new worker finds it.

        It finds the host's memory still free, because pages are touched late, and because it knows
        only the limit of its cgroup.
        """
        devices = [
            _with_available(device, device.available_bytes - sum(each[n] for each in taken))
            for n, device in enumerate(self.devices)
        ]
        return Machine(devices, self.host)

    def emptied(self) -> "Machine":
        """The machine if no other program used it."""
        host_bytes = usable_bytes("cpu", self.host.memory_bytes)
        devices = [
            msgspec.structs.replace(
                device,
                available_bytes=usable_bytes(device.kind, device.memory_bytes),
                host_bytes=host_bytes if device.kind == "gpu" else 0,
            )
            for device in self.devices
        ]
        return Machine(devices, _with_available(self.host, host_bytes))


class Footprint:
    def __init__(
        self, config: ServingConfig, stages: int | None, machine: Machine, ranks: int = 1
    ) -> None:
        """Raises if the model could not fit even if it had the whole machine."""
        self._stages = stages or max(len(machine.groups(ranks)), config.min_stages)
        self._machine, self._ranks = machine, ranks
        try:
            workload, self._alone = self._lay_out(config, machine)
        except CakeError:  # Another program may have freed its memory by the time of the load.
            workload, self._alone = self._lay_out(config, machine.emptied())
        self.workload = replace(workload, dtype=config.workload.dtype)
        """Its context when it is alone. It gets no shorter one to fit beside other models."""
        self._config = replace(config, workload=self.workload, any_context=False)
        self.beside = lru_cache(maxsize=256)(self._beside)

    def _beside(self, others: tuple[Memory, ...]) -> Memory | None:
        """A model that is alone is always tried, so that its master has the last word."""
        if not others:
            return self._alone
        with suppress(CakeError):
            _, memory = self._lay_out(self._config, self._machine.without(others))
            if sum(each[-1] for each in (memory, *others)) <= self._machine.host.available_bytes:
                return memory
        return None

    def _lay_out(self, config: ServingConfig, machine: Machine) -> tuple[Workload, Memory]:
        groups = machine.groups(self._ranks)
        places = {f"stage-{n}": groups[n % len(groups)] for n in range(self._stages)}
        workers = [[WorkerEntry(n, "127.0.0.1:0", (), draft=n == "stage-0")] for n in places]
        layout = lay_out(config, workers, {name: machine.report(on) for name, on in places.items()})
        memory, own = [0] * (len(machine.devices) + 1), rank_shape(config.shape, self._ranks)
        memory[-1] += PROCESS_BYTES  # The master's.

        def add_process(device: int, size: int, offloaded: int = 0) -> None:
            kind = machine.devices[device].kind
            size += CONTEXT_BYTES * (kind != "cpu")  # A worker without layers has one too.
            memory[device if kind == "gpu" else -1] += size - offloaded
            memory[-1] += PROCESS_BYTES + offloaded

        for name, devices in places.items():
            ranges, size = [hop.layers for hop in layout.hops.get(name, ())], 0
            if ranges:
                size = stage_bytes(
                    own, layout.workload, ranges, layout.blocks, layout.limits.tokens
                )
            for device in devices:
                add_process(
                    device, size, sum(layout.offloaded.get(i, 0) for r in ranges for i in r.indices)
                )
        if config.draft_bytes:
            add_process(0, config.draft_bytes)
        return layout.workload, tuple(memory)


def _with_available(device: DeviceReport, size: int) -> DeviceReport:
    return msgspec.structs.replace(device, available_bytes=max(size, 0))
