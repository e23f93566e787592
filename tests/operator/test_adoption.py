"""What platforms ask of a CakeCluster: pod settings, autoscalers and `helm --wait`."""

import json
import subprocess

import pytest

from cake_operator.kube.kinds import CLUSTER, DEPLOYMENT, NODE, SERVICE, condition, name_of
from tests.operator import samples
from tests.operator.control_plane import eventually
from tests.operator.tools import tool
from tests.operator.world import container

POOL = {"pool": "gpu"}


def test_pod_and_service_settings_reach_their_objects(world):
    accounts = f"api/v1/namespaces/{world.namespace}/serviceaccounts"
    world.plane.must("POST", accounts, {"metadata": {"name": "models"}})
    in_zone = {"matchExpressions": [{"key": "zone", "operator": "In", "values": ["a"]}]}
    zone = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [in_zone]}}
    world.add_nodes(24576)
    world.serve(
        model=samples.HUB | {"cache": {"storageClassName": "fast"}},
        api={"serviceAnnotations": {"example.com/internal": "true"}},
        worker={"securityContext": {}, "serviceAccountName": "models", "args": ["--device=0"]},
        master={"securityContext": {"runAsUser": 1234}, "affinity": {"nodeAffinity": zone}},
    )

    (worker,), (master,) = world.pods("worker"), world.pods("master")
    safe = {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}}
    assert worker["spec"]["securityContext"] == safe
    assert master["spec"]["securityContext"] == safe | {"runAsUser": 1234}
    assert worker["spec"]["serviceAccountName"] == "models"
    assert container(worker)["args"][-1] == "--device=0"
    assert master["spec"]["affinity"]["nodeAffinity"] == zone
    assert "podAntiAffinity" in master["spec"]["affinity"]

    def annotations():
        (api,) = (service for service in world.list(SERVICE) if name_of(service) == "chat")
        return api["metadata"]["annotations"]

    assert annotations()["example.com/internal"] == "true"
    world.edit(api=None)
    eventually(lambda: "example.com/internal" not in annotations())


@pytest.mark.parametrize("flag", ["--context=9", "--api-key", "--port=9000", "--host"])
def test_args_cannot_override_the_plan_or_hold_a_secret(world, flag):
    manifest = samples.manifest(namespace=world.namespace, master={"args": [flag]})
    with pytest.raises(AssertionError, match="use its field of the spec"):
        world.create(CLUSTER, manifest)


def test_pending_pods_ask_for_the_missing_gpus_until_the_plan_fits(world):
    def add_node(name, mebibytes):
        world.create(NODE, samples.node(name, mebibytes, **POOL))

    def pending(count, of):
        pods = world.pods("placeholder", of)
        unbound = [pod for pod in pods if "nodeName" not in pod["spec"]]
        assert len(unbound) == count
        return unbound

    world.submit(placement={"nodeSelector": POOL})
    world.finish_inspection()
    world.until("NoGPULabels")
    assert not world.list(DEPLOYMENT)

    world.edit(scaleUp={"gpuMemory": "1Gi"})
    assert "raise scaleUp.maxGPUs" in str(world.until("NoGPULabels")["notes"])

    world.edit(scaleUp={"gpuMemory": "12Gi"})
    first, _ = pending(2, of=2)
    # Karpenter ignores a pod with matchFields, and no autoscaler can add a node of a given name.
    assert "affinity" not in first["spec"] and first["spec"]["nodeSelector"] == POOL
    assert container(first)["resources"]["limits"] == {"nvidia.com/gpu": "1"}

    add_node("new-0", 12288)
    world.bind(name_of(first), "new-0")
    eventually(lambda: "for 1 more GPU" in str(world.cluster()["status"]["notes"]))
    eventually(lambda: pending(1, of=2))

    add_node("new-1", 12288)
    assert len(world.until("Starting")["stages"]) == 2
    world.pods("placeholder", 0)


@pytest.mark.parametrize(("replicas", "succeeds"), [(0, True), (1, False)])
def test_helm_waits_for_the_real_outcome(world, tmp_path, replicas, succeeds):
    """The namespace refuses the hostPath, so the cluster fails unless it has no replicas."""
    world.add_nodes(24576)
    model = {"volume": {"hostPath": {"path": "/models"}}}
    manifest = samples.manifest(namespace=world.namespace, replicas=replicas, model=model)
    (tmp_path / "templates").mkdir()
    (tmp_path / "templates" / "cluster.yaml").write_text(json.dumps(manifest, indent=1))
    (tmp_path / "Chart.yaml").write_text("{apiVersion: v2, name: model, version: 1.0.0}")
    command = [tool("helm"), "install", "model", tmp_path, "--wait", "--timeout=8s"]
    command += [f"--kubeconfig={world.plane.kubeconfig}", f"--namespace={world.namespace}"]

    done = subprocess.run(command, capture_output=True, text=True)

    assert (done.returncode == 0) == succeeds, done.stderr
    world.until("ScaledToZero" if succeeds else "PodRefused")
    assert condition(world.cluster(), "Stalled").get("status") == (None if succeeds else "True")


def test_a_cluster_that_no_operator_has_seen_is_not_current(world):
    where = f"apis/cakecluster.io/v1alpha1/namespaces/{world.namespace}/cakeclusters"
    created = world.plane.must("POST", where, samples.manifest(namespace=world.namespace))
    assert created["status"] == {"observedGeneration": -1}
