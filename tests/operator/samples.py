"""A model, nodes and CakeClusters for tests to start from."""

import msgspec

from cake_operator.clusters.cluster import CakeCluster
from cake_planner.model.shape import Inspection, LayerShape, ModelShape, VisionShape

COMMIT = "0123456789abcdef0123456789abcdef01234567"
HUB = {"id": "example/llama-8b"}
# About 15 GiB in bfloat16.
SHAPE = ModelShape(
    family="llama",
    dtype="bfloat16",
    layer_count=32,
    hidden_size=4096,
    intermediate_size=14336,
    vocab_size=128256,
    max_context=131072,
    heads=32,
    kv_heads=8,
    head_dim=128,
    tied=False,
    layer=LayerShape(matrix_weights=218103808, matrix_rows=43008, other_weights=8192),
    revision=COMMIT,
)
DRAFT = msgspec.structs.replace(
    SHAPE,
    layer_count=16,
    hidden_size=2048,
    head_dim=64,
    tied=True,
    layer=LayerShape(60817408, 23552, 4096),
    revision="d" * 40,
)
WITH_TOWER = msgspec.structs.replace(SHAPE, vision=VisionShape(1 << 29, 1 << 26, layers=4))
"""The tower takes 1.25 GiB."""


def report(**fields):
    return msgspec.json.encode(Inspection(**fields)).decode()


def node(name, mebibytes=None, cards=1, **labels):
    allocatable = {"memory": "64Gi"}
    if mebibytes:
        allocatable["nvidia.com/gpu"] = str(cards)
        labels |= {
            "nvidia.com/gpu.count": str(cards),
            "nvidia.com/gpu.memory": str(mebibytes),
            "nvidia.com/gpu.product": "NVIDIA-L4",
        }
    return {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": name, "labels": labels},
        "status": {
            "capacity": allocatable,
            "allocatable": allocatable,
            "conditions": [{"type": "Ready", "status": "True"}],
        },
    }


def manifest(name="chat", namespace="default", **spec):
    return {
        "apiVersion": "cakecluster.io/v1alpha1",
        "kind": "CakeCluster",
        "metadata": {"name": name, "namespace": namespace},
        "spec": {"model": HUB} | spec,
    }


def stored(name="chat", status=None, **fields):
    """A cluster as the API server would return it, with the defaults that test_crd.py checks."""
    item = manifest(name, **fields)
    spec = item["spec"]
    spec["model"] = {"revision": "main", "dtype": "auto", "quantization": "none"} | spec["model"]
    spec["placement"] = {"objective": "latency", "minStages": 1} | spec.get("placement", {})
    item["spec"] = {"concurrency": 4, "api": {"serviceType": "ClusterIP"}} | spec
    item["metadata"] |= {"uid": "uid-of-the-cluster", "generation": 1}
    return CakeCluster(item | {"status": msgspec.to_builtins(status or {})})
