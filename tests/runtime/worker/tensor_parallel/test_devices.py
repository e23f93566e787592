from types import SimpleNamespace

import pytest
import torch

from cake_planner.errors import CakeError
from cake_runtime.cli.local_workers import local_devices
from cake_runtime.link.messages import DeviceReport
from cake_runtime.worker.device import stage_devices
from cake_runtime.worker.tensor_parallel.runner import joint_report


@pytest.fixture(autouse=True)
def four_cards(monkeypatch):
    cards = [SimpleNamespace(name=name) for name in ("A100", "T4", "A100", "T4")]
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(cards))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: cards[device.index])


@pytest.mark.parametrize(
    ("device", "ranks", "stages"),
    [
        ("cpu", 1, ["cpu"]),
        ("cpu", 2, ["cpu,cpu"]),
        ("cpu,cpu", 1, ["cpu", "cpu"]),
        ("cpu,cpu", 2, ["cpu,cpu"]),
        ("cuda", 1, ["cuda:0", "cuda:1", "cuda:2", "cuda:3"]),
        ("cuda:0, 2,cuda:1,3", 2, ["cuda:0,cuda:2", "cuda:1,cuda:3"]),
    ],
)
def test_neighbouring_devices_make_a_stage(device, ranks, stages):
    assert stage_devices(device, ranks) == [stage.split(",") for stage in stages]
    assert local_devices(device, None, 1, ranks) == stages


def test_further_local_stages_share_the_devices():
    assert local_devices("0,2", 2, 1, 2) == ["cuda:0,cuda:2"] * 2


@pytest.mark.parametrize(
    ("device", "ranks", "error"),
    [
        ("cuda", 2, "need equal devices, but cuda:0 is A100, cuda:1 is T4"),
        ("cpu,0", 2, "need equal devices, but cpu is the CPU, cuda:0 is A100"),
        ("cuda", 3, "needs a multiple of 3 devices, but there are 4"),
        ("cuda:1", 2, "needs a multiple of 2 devices, but there is 1"),
        ("0,0", 2, "each rank needs a GPU of its own"),
        ("0,", 1, "'' is not a device"),
    ],
)
def test_devices_that_make_no_stage_are_refused(device, ranks, error):
    with pytest.raises(CakeError, match=error):
        stage_devices(device, ranks)


def test_a_stage_reports_its_first_card_with_the_least_free_memory():
    cards = [DeviceReport(id, "gpu", "T4", 16, free) for id, free in (("a", 14), ("b", 9))]
    assert joint_report(cards) == DeviceReport("a", "gpu", "T4", 16, 9, ranks=2)
