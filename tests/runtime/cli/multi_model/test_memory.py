from dataclasses import replace

import msgspec
import pytest

from cake_planner.errors import CakeError
from cake_planner.model.memory import GIB, usable_bytes, workload
from cake_runtime.cli.multi_model import devices
from cake_runtime.cli.multi_model.memory import PROCESS_BYTES, Footprint, Machine
from cake_runtime.link.messages import DeviceReport
from cake_runtime.master.layout import ServingConfig
from tests.runtime.fakes import SHAPE
from tests.runtime.master.test_layout import LLAMA_8B

LLAMA = msgspec.structs.replace(LLAMA_8B, heads=32, kv_heads=8, head_dim=128, max_context=1 << 17)
CONFIG = ServingConfig(LLAMA, workload(LLAMA), any_context=True)


def report(kind, gib, name="host", free=None):
    available = usable_bytes(kind, gib * GIB) if free is None else int(free * GIB)
    return DeviceReport(name, kind, "Test", gib * GIB, available)


def gpus(*sizes, free=None):
    cards = [report("gpu", size, f"gpu-{n}", free) for n, size in enumerate(sizes)]
    return Machine(cards, report("cpu", 64))


def copies(config, machine):
    """The memory of as many copies of a model as fit."""
    footprint, taken = Footprint(config, None, machine), ()
    while memory := footprint.beside(taken):
        taken += (memory,)
    return taken


def test_models_share_a_gpu_unless_one_fills_it():
    shared = copies(CONFIG, gpus(80))
    assert len(shared) >= 3 and sum(gpu for gpu, _ in shared) <= 80 * GIB
    assert len(copies(replace(CONFIG, fills_memory=True), gpus(80))) == 1


def test_the_second_model_takes_the_other_gpu():
    first, second = copies(CONFIG, gpus(32, 32))
    assert {first.index(max(first)), second.index(max(second))} == {0, 1}


def test_a_model_is_split_over_gpus_that_are_each_too_small():
    ((one, other, _),) = copies(CONFIG, gpus(16, 16))
    assert min(one, other) > GIB and one + other > 15 * GIB


def test_ranks_and_a_draft_are_counted_on_their_own_gpus():
    fixed = replace(CONFIG, any_context=False)
    first, second, spare, _ = Footprint(fixed, None, gpus(16, 16, 16), 2).beside(())
    assert 8 * GIB < first == second < 12 * GIB and spare == 0
    drafting = Footprint(replace(fixed, draft_bytes=2 * GIB), None, gpus(16, 16), 2).beside(())
    assert drafting[0] - drafting[1] > 2 * GIB
    with pytest.raises(CakeError, match=r"--tensor-parallel is 4, but there are fewer GPUs \(2\)"):
        Footprint(fixed, None, gpus(16, 16), 4)


def test_the_processes_of_small_models_fill_a_host():
    host = report("cpu", 8, free=6.9 * PROCESS_BYTES / GIB)
    assert len(copies(ServingConfig(SHAPE, workload(SHAPE)), Machine([host], host))) == 3


def test_only_the_size_of_the_devices_rules_a_model_out():
    assert len(copies(CONFIG, gpus(24, free=1))) == 1
    with pytest.raises(CakeError, match="KV cache"):
        Footprint(CONFIG, None, gpus(12))


def test_the_host_is_as_large_as_its_cgroup(monkeypatch):
    monkeypatch.setattr(devices, "memory_limit", lambda: GIB)
    machine = devices.measure_machine("cpu")
    assert machine.devices == [machine.host] and machine.host.memory_bytes == GIB
    assert machine.host.available_bytes < GIB


def test_another_process_asks_torch_about_the_devices(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr("cake_runtime.cli.local_workers._has_gpu_driver", lambda: True)
    (device,) = devices.measure_machine("auto").devices
    assert (device.kind, device.backend) == ("cpu", "CPU")
    with pytest.raises(CakeError, match=r"^the device cuda was asked for, but there is no usable"):
        devices.measure_machine("cuda")
