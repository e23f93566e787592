from pathlib import Path

import pytest

from cake_planner.placement.cluster import plan_cluster
from cake_planner.schema.manifest import load_manifest
from tests.planner.samples import (
    LLAMA_1B,
    LLAMA_8B,
    LLAMA_70B,
    QWEN_32B,
    mixed_fleet,
    node,
    shape_of,
)

EXAMPLES = Path(__file__).parents[3] / "examples"
GPU = "nvidia.com/gpu"
HOME = [
    node("desktop", "NVIDIA-GeForce-RTX-4090", 24564),
    node("server", "NVIDIA-GeForce-RTX-3090", 24576, offers={GPU: "2"}),
    node("spark", labels={f"{GPU}.product": "NVIDIA-GB10"}, offers={GPU: "1"}),
]
SPOT = {"key": "cloud.google.com/gke-spot", "value": "true", "effect": "NoSchedule"}
L4 = {"cloud.google.com/gke-accelerator": "nvidia-l4"}
POOL = [node(f"pool-{n}", labels=L4, offers={GPU: "4"}, taints=[SPOT]) for n in range(4)]
FLEETS = {
    "home-lab": (QWEN_32B, HOME),
    "cloud-pool": (LLAMA_70B, POOL),
    "air-gapped": (QWEN_32B, mixed_fleet()[:4]),
    "low-latency": (QWEN_32B, [node("twins", "NVIDIA-L40S", 46068, 2)]),
    "smollm": (LLAMA_8B, mixed_fleet()[:4]),
}


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.yaml")), ids=lambda path: path.stem)
def test_an_example_plans_on_the_fleet_that_it_describes(path):
    manifest = load_manifest(path)
    config, nodes = FLEETS.get(path.stem, FLEETS["smollm"])
    draft = shape_of(LLAMA_1B) if manifest.spec.draft else None
    planned = plan_cluster(manifest.spec, shape_of(config), nodes, name=manifest.name, draft=draft)
    assert len(planned.pipelines) == manifest.spec.replicas
    assert (planned.skipped, planned.notes) == ([], [])
