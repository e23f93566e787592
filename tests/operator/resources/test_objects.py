import pytest

from cake_operator.resources.objects import PipelineVersion, worker
from cake_operator.resources.pods import Image
from cake_planner.inventory.devices import Device
from cake_planner.schema.feature_levels import FeatureLevel
from tests.operator.samples import stored

CLAIM = {"persistentVolumeClaim": {"claimName": "cache"}}


@pytest.mark.parametrize(
    ("cache", "level", "folder"),
    [
        (CLAIM, FeatureLevel.GATEWAY, "/cache/cake/kernels"),
        (CLAIM, FeatureLevel.CLIENT_PROTOCOLS, None),
        ({"hostPath": {"path": "/shared"}}, FeatureLevel.GATEWAY, None),
        (None, FeatureLevel.GATEWAY, None),
    ],
)
def test_kernels_are_kept_only_on_a_volume_of_the_clusters_own(cache, level, folder):
    version = PipelineVersion(Image("runtime"), "main", "cluster-key", level)
    device = Device("node", 0, "cpu", "CPU", 1, 1, 1.0)
    pod = worker(stored(), 0, "worker", device, version, False, cache)["spec"]["template"]["spec"]
    env = {entry["name"]: entry.get("value") for entry in pod["containers"][0]["env"]}
    assert env.get("CAKE_KERNEL_CACHE") == folder
