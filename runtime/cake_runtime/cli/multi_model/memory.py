"""Predicts the memory that a model's `cake serve` takes, with that master's own sums. Pure."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache

import msgspec

from cake_planner.errors import CakeError
from cake_planner.model.memory import CONTEXT_BYTES, MIB, Workload, stage_bytes, usable_bytes
from cake_planner.schema.topology import WorkerEntry
from cake_runtime.cli.multi_model.policy import Memory
from cake_runtime.link.messages import DeviceReport
from cake_runtime.master.layout import ServingConfig, lay_out

PROCESS_BYTES = 400 * MIB
"""An estimate of the host memory that a master, or a worker without its layers, takes."""


@dataclass(frozen=True)
class Machine:
    """The devices that the models share. A `Memory` has a size for each, and last the host's."""

    devices: Sequence[DeviceReport]
    host: DeviceReport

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
    def __init__(self, config: ServingConfig, stages: int | None, machine: Machine) -> None:
        """Raises if the model could not fit even if it had the whole machine."""
        self._stages = stages or max(len(machine.devices), config.min_stages)
        self._machine = machine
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
        places = {f"stage-{n}": n % len(machine.devices) for n in range(self._stages)}
        workers = [[WorkerEntry(name, "127.0.0.1:0", layers=())] for name in places]
        layout = lay_out(config, workers, {name: machine.devices[n] for name, n in places.items()})
        memory = [0] * len(machine.devices) + [PROCESS_BYTES * (1 + self._stages)]
        for name, n in places.items():
            kind, ranges = machine.devices[n].kind, [h.layers for h in layout.hops.get(name, ())]
            size = CONTEXT_BYTES * (kind != "cpu")  # A worker without layers has one too.
            if ranges:
                sizes = layout.blocks, layout.limits.tokens
                size += stage_bytes(config.shape, layout.workload, ranges, *sizes)
            offloaded = sum(layout.offloaded.get(i, 0) for r in ranges for i in r.indices)
            memory[n if kind == "gpu" else -1] += size - offloaded
            memory[-1] += offloaded
        return layout.workload, tuple(memory)


def _with_available(device: DeviceReport, size: int) -> DeviceReport:
    return msgspec.structs.replace(device, available_bytes=max(size, 0))
