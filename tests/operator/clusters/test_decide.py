"""From a spec and what was observed to the objects that should exist."""

from datetime import UTC, datetime, timedelta

import msgspec
import pytest

from cake_operator.clusters import inspection
from cake_operator.clusters.decide import decide
from cake_operator.clusters.observed import Observed, observe
from cake_operator.kube.drift import covers
from cake_operator.kube.kinds import digest, name_of
from cake_operator.kube.store import ObjectStore
from cake_operator.resources.pods import GPU_TOLERATION, Image
from cake_planner.inventory.resource_slices import with_slices
from cake_planner.schema.feature_levels import FEATURE_LEVEL
from cake_planner.schema.topology import parse_topology
from tests.operator.samples import COMMIT, HUB, SHAPE, node, report, stored
from tests.planner.inventory.dra_samples import card, resource_slice

NODES = (node("big", 16384), node("small", 8192), node("plain"))
ON_HOSTS = {"volume": {"hostPath": {"path": "/srv/models"}, "subPath": "llama"}}
ON_CLAIM = {"volume": {"persistentVolumeClaim": {"claimName": "models"}}}


def run(cluster, nodes=NODES, owned=(), pods=(), claim=None, nvidia_runtime=False, second=0):
    owned = {(item["kind"], name_of(item)): item for item in owned}
    now = datetime(2030, 1, 1, tzinfo=UTC) + timedelta(seconds=second)
    observed = Observed(sorted(nodes, key=name_of), owned, pods, [], claim, nvidia_runtime, now)
    return decide(cluster, observed, Image("cake-runtime:1"))


def inspected(status=None, **spec):
    """`status` is typed or JSON."""
    found = inspection.status_of(stored(**spec), SHAPE)
    return stored(status=msgspec.to_builtins(status or {}) | {"inspection": found}, **spec)


def claim(*modes):
    return {"metadata": {"name": "models"}, "spec": {"accessModes": modes}}


def of_kind(decision, kind):
    return [item for item in decision.objects if item["kind"] == kind]


def pod(decision, kind):
    return of_kind(decision, kind)[0]["spec"]["template"]["spec"]


def container(decision, kind):
    return pod(decision, kind)["containers"][0]


def env(decision, kind):
    entries = container(decision, kind)["env"]
    return {entry["name"]: entry.get("value", entry.get("valueFrom")) for entry in entries}


def named_nodes(pod):
    required = pod["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]
    return [term["matchFields"][0]["values"] for term in required["nodeSelectorTerms"]]


def test_each_stage_has_a_pinned_worker_that_the_topology_names():
    decision = run(inspected())
    stages, workers = decision.status.stages, of_kind(decision, "StatefulSet")
    topology = parse_topology(of_kind(decision, "ConfigMap")[0]["data"]["topology.yml"])
    assert {stage.node for stage in stages} == {"big", "small"}
    for stage, worker, entry in zip(stages, workers, topology, strict=True):
        name, service = name_of(worker), worker["spec"]["serviceName"]
        assert stage.name == entry.name == name
        assert entry.host == f"{name}-0.{service}.default.svc:10128"
        assert list(map(str, entry.layers)) == [stage.layers]
        assert named_nodes(worker["spec"]["template"]["spec"]) == [[stage.node]]
    (headless,) = (s["spec"] for s in of_kind(decision, "Service") if name_of(s) == service)
    assert headless["publishNotReadyAddresses"]


def test_another_split_changes_only_the_topology():
    before, after = run(inspected()), run(inspected(), [node("big", 12288), node("small", 12288)])
    assert [item["kind"] for item in after.objects if item not in before.objects] == ["ConfigMap"]


def test_only_a_gpu_worker_gets_a_gpu():
    decision = run(inspected(), nvidia_runtime=True)
    assert container(decision, "StatefulSet")["resources"]["limits"] == {"nvidia.com/gpu": 1}
    assert pod(decision, "StatefulSet")["runtimeClassName"] == "nvidia"
    assert GPU_TOLERATION in pod(decision, "StatefulSet")["tolerations"]
    assert env(decision, "StatefulSet")["CAKE_DEVICE"] == "cuda"
    assert "NVIDIA_VISIBLE_DEVICES" not in env(decision, "StatefulSet")

    on_cpu = run(inspected(placement={"allowCPU": True}), [node("plain")], nvidia_runtime=True)
    assert env(on_cpu, "StatefulSet")["CAKE_DEVICE"] == "cpu"
    for kind in ("StatefulSet", "Deployment"):
        assert "limits" not in container(on_cpu, kind)["resources"]
        assert "runtimeClassName" not in pod(on_cpu, kind)
        assert env(on_cpu, kind)["NVIDIA_VISIBLE_DEVICES"] == "void"


def test_the_spec_overrides_the_operator():
    worker = {
        "image": "mine:2",
        "env": [{"name": "CAKE_DEVICE", "value": "cpu"}],
        "runtimeClassName": "",
        "resources": {"limits": {"memory": "30Gi"}},
    }
    decision = run(inspected(worker=worker), nvidia_runtime=True)
    cake = container(decision, "StatefulSet")
    assert [entry for entry in cake["env"] if entry["name"] == "CAKE_DEVICE"] == worker["env"]
    assert cake["resources"] == {"limits": {"memory": "30Gi", "nvidia.com/gpu": 1}}
    assert "runtimeClassName" not in pod(decision, "StatefulSet")
    assert (cake["image"], container(decision, "Deployment")["image"]) == (
        "mine:2",
        "cake-runtime:1",
    )


def test_the_master_joins_its_service_once_ready_and_then_stays():
    cake = container(run(inspected()), "Deployment")
    paths = {key: value["httpGet"]["path"] for key, value in cake.items() if key.endswith("Probe")}
    assert paths == {
        "startupProbe": "/ready",
        "readinessProbe": "/health",
        "livenessProbe": "/health",
    }
    assert cake["startupProbe"]["failureThreshold"] * cake["startupProbe"]["periodSeconds"] > 86400


def test_every_pod_gets_the_resolved_commit_and_the_token_but_no_account():
    token = {"name": "hf", "key": "token"}
    decision = run(inspected(model=HUB | {"tokenSecretRef": token}))
    for kind in ("StatefulSet", "Deployment"):
        assert f"--revision={COMMIT}" in container(decision, kind)["args"]
        assert env(decision, kind)["HF_TOKEN"] == {"secretKeyRef": token}
        assert pod(decision, kind)["automountServiceAccountToken"] is False


def test_the_kubelet_expands_nothing_in_a_users_text():
    decision = run(stored(model=HUB | {"revision": "$(HF_TOKEN)"}))
    assert "--revision=$$(HF_TOKEN)" in container(decision, "Job")["args"]


def test_a_host_path_is_read_where_the_workers_are():
    inspecting, serving = run(stored(model=ON_HOSTS)), run(inspected(model=ON_HOSTS))
    assert named_nodes(pod(inspecting, "Job")) == [["big"], ["small"]]
    assert container(inspecting, "Job")["args"][-1] == "/models/llama"
    assert "podAffinity" in pod(serving, "Deployment")["affinity"]
    mount = {"name": "model", "mountPath": "/models", "readOnly": True}
    assert mount in container(serving, "StatefulSet")["volumeMounts"]

    told = {"model": ON_HOSTS, "master": {"nodeSelector": {"disk": "models"}}}
    assert "affinity" not in pod(run(stored(**told)), "Job")
    assert "podAffinity" not in pod(run(inspected(**told)), "Deployment")["affinity"]


def test_a_host_path_is_not_looked_for_on_nodes_that_cannot_serve():
    decision = run(stored(model=ON_HOSTS), [node("plain")])
    assert (decision.objects, decision.blocker.reason) == ([], "NoGPULabels")
    assert [entry.node for entry in decision.status.skipped] == ["plain"]


def test_a_safeguard_that_was_removed_is_drift():
    wanted = pod(run(inspected()), "StatefulSet")
    edited = {key: value for key, value in wanted.items() if key != "automountServiceAccountToken"}
    assert covers(wanted, wanted)
    assert not covers(edited, wanted)


@pytest.mark.parametrize(
    ("modes", "reason"),
    [
        (["ReadWriteOnce"], "ClaimNotShareable"),
        (["ReadWriteOncePod"], "ClaimNotShareable"),
        (["ReadWriteOnce", "ReadOnlyMany"], None),
        (["ReadWriteMany"], None),
    ],
)
def test_a_claim_must_reach_every_node(modes, reason):
    blocker = run(inspected(model=ON_CLAIM), claim=claim(*modes)).blocker
    assert (blocker and blocker.reason) == reason


@pytest.mark.parametrize(
    ("change", "again"),
    [({"revision": "v2"}, True), ({"id": "example/other"}, True), ({"dtype": "float16"}, False)],
)
def test_only_another_checkpoint_is_inspected_again(change, again):
    cluster = stored(model=HUB | change, status=inspected().parsed_status)
    assert bool(of_kind(run(cluster), "Job")) == again


def test_only_an_edit_of_the_placement_plans_afresh():
    status = run(inspected()).status
    more = [*NODES, node("huge", 81920)]
    assert run(inspected(status), more).status.stages == status.stages
    edited = run(inspected(status, placement={"tolerations": [{"operator": "Exists"}]}), more)
    assert [stage.node for stage in edited.status.stages] == ["huge"]


def test_an_edit_of_the_grace_period_moves_nothing():
    status = run(inspected()).status
    edited = inspected(status, placement={"gracePeriodSeconds": 60})
    assert run(edited, [*NODES, node("huge", 81920)]).status.stages == status.stages


def test_a_spec_that_the_parser_refuses_takes_nothing_down():
    images = {"worker": {"image": "mine:1"}, "master": {"image": "mine:1"}}
    before = run(inspected(**images))
    refused = stored(status=before.status, concurrency=0, **images)
    after = run(refused, owned=before.objects)
    assert observe(ObjectStore(), refused).claim is None
    assert (after.blocker.reason, after.objects, after.obsolete) == ("InvalidSpec", [], [])
    assert (after.status.stages, after.status.runtime_image) == (before.status.stages, None)


def test_an_explicit_default_reaches_the_pod_and_the_digests_as_it_is_stored():
    toleration = {"key": "spot", "operator": "Equal", "value": "", "effect": ""}
    tolerant = {"tolerations": [toleration]}
    decision = run(inspected(placement=tolerant, master=tolerant))
    assert pod(decision, "Deployment")["tolerations"] == [GPU_TOLERATION, toleration, toleration]
    assert pod(decision, "StatefulSet")["tolerations"] == [GPU_TOLERATION, toleration]

    volume = {"persistentVolumeClaim": {"claimName": "models", "readOnly": False}, "subPath": ""}
    assert inspection.source_of(stored(model={"volume": volume})) == digest([None, "main", volume])


def test_each_lost_node_has_a_grace_period_of_its_own():
    big, small, spare = node("big", 16384), node("small", 8192), node("spare", 24576)
    status = run(inspected(), [big, small]).status
    for second, nodes, left in [(0, [big], 10), (7, [], 3), (8, [small], 9), (16, [small], 1)]:
        decision = run(inspected(status), [*nodes, spare], second=second)
        assert (decision.blocker.reason, decision.lost_nodes.seconds_left) == ("NodeLost", left)
        assert decision.objects == decision.obsolete == []
        status = decision.status
    decision = run(inspected(status), [small, spare], second=17)
    assert "spare" in [stage.node for stage in decision.status.stages]


def test_a_cluster_that_is_still_loading_keeps_its_image():
    image = {"name": "cake-runtime:0", "pullPolicy": "Never", "served": False}
    owned = run(inspected({"runtimeImage": image | {"served": True}})).objects
    for phase, name, kinds in [
        ("Loading", "cake-runtime:0", ("StatefulSet", "Deployment")),
        ("Failed", "cake-runtime:1", ("Job",)),
    ]:
        decision = run(inspected({"runtimeImage": image, "phase": phase}), owned=owned)
        images = {container(decision, kind)["image"] for kind in kinds}
        assert images == {decision.status.runtime_image.name} == {name}


def test_a_context_longer_than_the_model_allows_is_refused():
    assert "set context between 1 and 131072" in str(run(inspected(context=200000)).blocker)


def after_inspection(exit_code, message):
    (job,) = run(stored()).objects
    ended = {"terminated": {"exitCode": exit_code, "message": message}}
    metadata = job["spec"]["template"]["metadata"] | {"name": "pod", "creationTimestamp": ""}
    status = {"containerStatuses": [{"name": "cake", "state": ended}]}
    return run(stored(), owned=[job], pods=[{"metadata": metadata, "status": status}])


def test_the_job_stays_until_the_status_has_the_shape():
    decision = after_inspection(0, report(shape=SHAPE))
    assert inspection.recorded_shape(stored(status=decision.status)) == SHAPE
    assert decision.obsolete == []


@pytest.mark.parametrize(
    ("exit_code", "message", "reason"),
    [
        (1, report(reason="UnsupportedModel", message="use llama"), "UnsupportedModel"),
        (1, "Traceback\nImportError: torch", "Crashed"),
        (1, report(reason="not one word"), "Crashed"),
        (0, "", "InspectionFailed"),
        (0, "[" * 4096, "InspectionFailed"),
        (0, report(shape=msgspec.structs.replace(SHAPE, layer_count=10**9)), "InspectionFailed"),
        (0, report(shape=msgspec.structs.replace(SHAPE, kv_heads=0)), "InspectionFailed"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_failed_inspection_has_a_reason(exit_code, message, reason):
    decision = after_inspection(exit_code, message)
    assert (decision.blocker.reason, decision.status.inspection) == (reason, None)


def test_a_job_whose_pod_was_deleted_before_its_report_was_read_is_replaced():
    (job,) = run(stored()).objects
    job["metadata"]["uid"] = "1"
    job["status"] = {"conditions": [{"type": "Complete", "status": "True"}]}
    decision = run(stored(), owned=[job])
    assert (decision.objects, decision.obsolete) == ([], [job])


def two_pipelines():
    nodes = [node(f"n{number}", 12288) for number in range(4)]
    return nodes, run(inspected(replicas=2), nodes)


def cordoned(nodes, *stages):
    names = {stage.node for stage in stages}
    return [n | {"spec": {"unschedulable": name_of(n) in names}} for n in nodes]


def after_grace(before, nodes, **spec):
    waiting = run(inspected(before.status, replicas=2), nodes, before.objects)
    return run(inspected(waiting.status, replicas=2, **spec), nodes, before.objects, second=10)


def test_a_pipeline_that_cannot_be_replanned_is_left_running():
    nodes, before = two_pipelines()
    stages = before.status.stages
    after = after_grace(before, cordoned(nodes, stages[0]))
    assert (after.status.stages, after.obsolete) == (stages, [])
    assert "only 1 of 2 replicas" in str(after.shortfall)

    both = cordoned(nodes, stages[0], stages[2])
    other = run(inspected(after.status, replicas=2), both, before.objects, second=60)
    assert (other.blocker.reason, other.lost_nodes.seconds_left) == ("NodeLost", 10)

    more = [*cordoned(nodes, stages[0]), node("spare", 12288)]
    replanned = run(inspected(after.status, replicas=2), more, before.objects, second=60)
    assert (replanned.shortfall, len(replanned.status.stages)) == (None, 4)
    assert list(map(name_of, replanned.obsolete)) == [stages[0].name]


@pytest.mark.parametrize(("lost", "edit"), [((0, 2), {}), ((0,), {"concurrency": 2})])
def test_a_stale_pipeline_goes_when_another_takes_its_device_or_the_spec_changes(lost, edit):
    nodes, before = two_pipelines()
    stages = before.status.stages
    after = after_grace(before, cordoned(nodes, *(stages[i] for i in lost)), **edit)
    assert [stage.pipeline for stage in after.status.stages] == [1, 1]
    assert {stage.name for stage in stages[:2]} < set(map(name_of, after.obsolete))


def test_a_group_of_claimed_cards_is_not_lost_when_another_card_appears():
    def nodes(*numbers):
        cards = (card(f"gpu-{n}", "NVIDIA L4", "23034Mi") for n in numbers)
        return with_slices([node("a")], [resource_slice("a", *cards)])

    placement = {"tensorParallel": 2}
    first = run(inspected({"featureLevel": FEATURE_LEVEL}, placement=placement), nodes(1, 2))
    later = run(inspected(first.status, placement=placement), nodes(0, 1, 2))
    assert len(first.status.stages) == 1
    assert (later.status.lost, later.status.stages) == ([], first.status.stages)
