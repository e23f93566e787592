"""The CRD's defaults and validation rules, against a real API server."""

import pytest
import yaml

from tests.operator.tools import ROOT

HUB = {"id": "Qwen/Qwen3-32B"}
FOLDER = {"hostPath": {"path": "/models"}}
SQL, ON_VOLUME = {"name": "sql", "id": "org/sql-lora"}, {"name": "sql", "subPath": "sql"}


def submit(plane, spec, name="chat"):
    manifest = {
        "apiVersion": "cakecluster.io/v1alpha1",
        "kind": "CakeCluster",
        "metadata": {"name": name},
        "spec": {"model": HUB} | spec,
    }
    path = "apis/cakecluster.io/v1alpha1/namespaces/default/cakeclusters"
    return plane.request("POST", f"{path}?dryRun=All&fieldValidation=Strict", manifest)


def volume(**fields):
    return {"model": {"volume": fields}}


def tolerating(**fields):
    return {"placement": {"tolerations": [fields]}}


def cache(**fields):
    return {"model": HUB | {"cache": fields}}


def on_node(**fields):
    return {"placement": {"nodes": {"spark-1": fields}}}


def test_defaults(plane):
    assert submit(plane, {})["spec"] == {
        "model": HUB | {"revision": "main", "dtype": "auto", "quantization": "none"},
        "concurrency": 4,
        "replicas": 1,
        "placement": {
            "objective": "latency",
            "minStages": 1,
            "allowCPU": False,
            "gracePeriodSeconds": 10,
        },
        "api": {"serviceType": "ClusterIP"},
    }


@pytest.mark.parametrize(
    "spec",
    [
        {"model": {"id": "gpt2", "revision": "refs/pr/1", "tokenSecretRef": {"name": "hf"}}},
        {"model": {"id": "unsloth/Qwen3-32B-GGUF:UD-Q4_K_XL"}},
        volume(**FOLDER, subPath="a..b/c"),
        volume(persistentVolumeClaim={"claimName": "models", "readOnly": True}),
        volume(nfs={"server": "nas", "path": "/export"}),
        tolerating(operator="Exists"),
        {"replicas": 0},
        {"adapters": [SQL | {"revision": "v2"}], "placement": {"cpuOnly": True}},
        volume(**FOLDER) | {"adapters": [SQL, {"name": "dpo-1.0", "subPath": "out/adapter"}]},
        {"model": {"volume": FOLDER, "tokenSecretRef": {"name": "hf"}}, "adapters": [SQL]},
        {"draft": {"id": "Qwen/Qwen3-0.6B", "revision": "v2"}, "placement": {"tensorParallel": 8}},
        volume(**FOLDER) | {"draft": {"subPath": "small"}},
        {"model": {"volume": FOLDER, "tokenSecretRef": {"name": "hf"}}, "draft": HUB},
        {"telemetry": {"otlpEndpoint": "", "spanGroups": [], "runId": "", "userId": ""}},
        {"telemetry": {"otlpEndpoint": "https://[fd00::1]:4318/otlp", "userId": "Zoë, lab 2"}},
        cache(),
        cache(storageClassName="fast", size="1.5Ti"),
        cache(hostPath="/var/cache"),
        on_node(memory="100Gi", layers="9-15"),
        on_node(memory=1 << 34, layers="3"),
        tolerating(key="spot", value="yes", effect="NoExecute", tolerationSeconds=5),
        {"worker": {"resources": {"limits": {"cpu": 2, "memory": "1.5Gi"}}}},
        {"master": {"nodeSelector": {"disk": "ssd"}, "env": [{"name": "A", "value": "b"}]}},
    ],
    ids=str,
)
def test_accepted(plane, spec):
    answer = submit(plane, spec)
    assert answer["kind"] == "CakeCluster", answer["message"]


@pytest.mark.parametrize(
    ("spec", "cure"),
    [
        ({"model": {}}, "set model.id to a Hub id"),
        ({"model": HUB | {"volume": FOLDER}}, "remove one"),
        ({"model": {"volume": FOLDER, "revision": "v2"}}, "remove model.revision"),
        ({"model": {"volume": FOLDER, "tokenSecretRef": {"name": "hf"}}}, "needs no Hub token"),
        ({"model": {"id": "/models/llama"}}, "for a folder, use model.volume"),
        ({"model": {"id": "https://huggingface.co/Qwen/Qwen3-32B"}}, "write a Hub id"),
        ({"model": {"id": "llama3.2:3b"}}, "write a Hub id"),
        ({"model": {"id": "--help"}}, "write a Hub id"),
        ({"model": HUB | {"dtype": "fp8"}}, "supported values"),
        (volume(), "exactly one of"),
        (volume(**FOLDER, nfs={"server": "nas", "path": "/export"}), "exactly one of"),
        (volume(hostPath={"path": "models"}), "beginning with /"),
        (volume(**FOLDER, subPath="a/../../etc"), "inside the volume"),
        (volume(**FOLDER, subPath="/etc"), "inside the volume"),
        ({"replicas": -1}, "greater than or equal to 0"),
        ({"adapters": [{"name": "sql"}]}, "give an adapter a Hub id"),
        ({"adapters": [SQL, SQL]}, "Duplicate value"),
        ({"adapters": [SQL | {"name": "a=b"}]}, "letters, digits"),
        ({"adapters": [SQL | {"name": "chat"}]}, "the cluster's own name"),
        ({"model": {"id": "sql"}, "adapters": [SQL]}, "the model's own name"),
        ({"adapters": [SQL | {"id": "/models/sql"}]}, "for a folder, use subPath"),
        ({"adapters": [SQL | {"revision": "a\nb=c/d"}]}, "should match"),
        ({"adapters": [SQL | {"name": f"a{n}"} for n in range(33)]}, "at most 32"),
        ({"adapters": [ON_VOLUME]}, "set model.volume, or use its id"),
        (volume(**FOLDER) | {"adapters": [SQL | ON_VOLUME]}, "remove one"),
        (volume(**FOLDER) | {"adapters": [ON_VOLUME | {"subPath": "../a"}]}, "inside the volume"),
        (volume(**FOLDER) | {"adapters": [ON_VOLUME | {"revision": "b"}]}, "no revisions"),
        ({"master": {"args": ["--adapter=a=b/c"]}}, "use its field"),
        ({"placement": {"cpuOnly": True}, "scaleUp": {"gpuMemory": "8Gi"}}, "takes no GPU"),
        ({"placement": {"cpuOnly": True, "expertOffload": True}}, "takes no GPU"),
        ({"draft": {}}, "set draft.id"),
        ({"draft": {"id": "/models/small"}}, "for a folder, use draft.subPath"),
        ({"draft": {"subPath": "small"}}, "set model.volume, or use draft.id"),
        (volume(**FOLDER) | {"draft": HUB | {"subPath": "small"}}, "remove one"),
        (volume(**FOLDER) | {"draft": {"subPath": "../small"}}, "inside the volume"),
        (volume(**FOLDER) | {"draft": {"subPath": "a", "revision": "b"}}, "remove draft.revision"),
        ({"placement": {"tensorParallel": 0}}, "greater than or equal to 1"),
        ({"placement": {"tensorParallel": 65}}, "less than or equal to 64"),
        ({"worker": {"args": ["--tensor-parallel=2"]}}, "field of the spec"),
        ({"master": {"args": ["--draft", "gpt2"]}}, "field of the spec"),
        (cache(storageClassName="fast", hostPath="/a"), "remove one"),
        (cache(hostPath="/a", size="1Gi"), "remove size"),
        (cache(hostPath="cache"), "beginning with /"),
        (cache(size=100), "with its unit"),
        ({"model": {"volume": FOLDER, "cache": {"size": "1Gi"}}}, "remove model.cache"),
        (on_node(memory="24576"), "with its unit"),
        (on_node(memory="24GB"), "should match"),
        (on_node(layers="15-9"), "such as 0-15"),
        (on_node(layers="0..15"), "such as 0-15"),
        ({"worker": {"resources": {"limits": {"nvidia.com/mig-1g.5gb": 1}}}}, "hands out the GPUs"),
        ({"telemetry": {"otlpEndpoint": "collector:4317"}}, "like http://collector:4317"),
        ({"telemetry": {"otlpEndpoint": "https://me:secret@collector"}}, "no password"),
        ({"telemetry": {"otlpEndpoint": "http://collector:4318/v1/traces"}}, "remove /v1/"),
        ({"telemetry": {"spanGroups": ["stage"]}}, "supported values"),
        ({"context": 0}, "greater than or equal to 1"),
        ({"idleSeconds": 0}, "greater than or equal to 1"),
        ({"concurrency": 0}, "greater than or equal to 1"),
        ({"placement": {"minStages": 0}}, "greater than or equal to 1"),
        ({"placement": {"gracePeriodSeconds": -1}}, "greater than or equal to 0"),
        ({"api": {"keySecretRef": {"key": "key"}}}, "name: Required"),
        ({"placement": {"objective": "cost"}}, "supported values"),
        (tolerating(value="yes"), "name a key"),
        (tolerating(key="spot", operator="Exists", value="yes"), "remove value"),
        (tolerating(key="spot", tolerationSeconds=5), "set effect to NoExecute"),
        ({"worker": {"resources": {"limits": {"nvidia.com/gpu": 2}}}}, "hands out the GPUs"),
        ({"worker": {"resources": {"limits": {"memory": "4GB"}}}}, "should match"),
        ({"worker": {"env": [{"name": "A"}, {"name": "A"}]}}, "Duplicate value"),
        (
            {"master": {"env": [{"name": "A", "value": "b", "valueFrom": {"fieldRef": {}}}]}},
            "fieldPath: Required",
        ),
        (
            {
                "master": {
                    "env": [
                        {"name": "A", "value": "b", "valueFrom": {"fieldRef": {"fieldPath": "c"}}}
                    ]
                }
            },
            "remove one",
        ),
        ({"worker": {"labels": {"cakecluster.io/cluster": "x"}}}, "the operator sets"),
        ({"worker": {"nodeSelector": {"a": "b"}}}, "unknown field"),
    ],
    ids=str,
)
def test_refused(plane, spec, cure):
    assert cure in submit(plane, spec).get("message", "accepted")


@pytest.mark.parametrize("name", ["llama3.1", "7b", "a" * 64])
def test_a_name_that_no_service_can_have_is_refused(plane, name):
    assert "the API Service takes the cluster's name" in submit(plane, {}, name)["message"]


@pytest.mark.parametrize("example", sorted((ROOT / "examples").glob("*.yaml")), ids=str)
def test_examples_are_accepted(plane, example):
    for manifest in yaml.safe_load_all(example.read_text()):
        if manifest["kind"] == "CakeCluster":
            answer = submit(plane, manifest["spec"], manifest["metadata"]["name"])
            assert answer["kind"] == "CakeCluster", answer["message"]
