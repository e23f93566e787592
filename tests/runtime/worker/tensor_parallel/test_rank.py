"""What a rank says if the ranks cannot connect."""

import pytest
import torch

from cake_planner.errors import CakeError
from cake_runtime.model.tensor_parallel.group import DistributedGroup
from cake_runtime.worker.tensor_parallel import rank
from cake_runtime.worker.tensor_parallel.rank import Rank, RankSettings
from tests.runtime.discovery.lan import eventually


@pytest.fixture
def settings():
    settings = RankSettings.of(["cpu"])
    yield settings
    settings.close()


def test_a_wrong_first_sum_is_refused(monkeypatch, settings):
    monkeypatch.setattr(DistributedGroup, "_sum_in_place", lambda _, tensor: torch.zero_(tensor))
    with pytest.raises(CakeError, match=r"sum came out wrong.*NCCL_P2P_DISABLE=1"):
        Rank(settings)


def test_a_first_sum_that_hangs_is_explained(monkeypatch, settings, caplog):
    def hang(*_):
        eventually(lambda: "NCCL_P2P_DISABLE=1" in caplog.text, 30)

    monkeypatch.setattr(rank, "_SLOW_SECONDS", 0)
    monkeypatch.setattr(DistributedGroup, "_sum_in_place", hang)
    Rank(settings)
