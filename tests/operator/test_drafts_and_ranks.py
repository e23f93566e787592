"""`spec.draft`, `placement.tensorParallel` and the links' delays, against a real API server."""

import msgspec

from cake_operator.kube.kinds import DEPLOYMENT, NODE, STATEFUL_SET, name_of
from cake_planner.schema.feature_levels import FeatureLevel
from cake_planner.schema.master_status import MasterStatus
from cake_planner.schema.topology import parse_topology
from tests.operator import samples
from tests.operator.control_plane import eventually
from tests.operator.samples import DRAFT
from tests.operator.world import container, uids

LEVEL = int(FeatureLevel.SPECULATION)
SMALL = {"id": "example/llama-1b"}


def start(world, stages):
    eventually(lambda: len(parse_topology(world.topology())) == stages)
    answer(world)
    for pod in (*world.pods("worker", stages), *world.pods("master")):
        world.run(pod)
    return world.until("Serving")


def answer(world, delay=0.0, **fields):
    world.answer()
    stages = [msgspec.structs.replace(s, link_seconds=delay) for s in world.master.status.stages]
    changes = {"stages": stages, "feature_level": LEVEL} | fields
    world.master.status = msgspec.structs.replace(world.master.status, **changes)


def notes(world):
    return " ".join(world.cluster()["status"].get("notes", []))


def draft_hosts(world):
    return [worker.description for worker in parse_topology(world.topology()) if worker.draft]


def environment(pod):
    return {entry["name"]: entry.get("value") for entry in container(pod)["env"]}


def test_a_draft_is_checked_and_added_without_restarting_a_worker(world):
    world.add_nodes(24576)
    world.submit(rollout={"surge": False})
    world.finish_inspection(feature_level=LEVEL)
    start(world, 1)
    workers, masters = uids(world.pods("worker")), uids(world.pods("master"))

    world.edit(draft={"id": "example/other"})
    (job,) = world.pods("inspect", where=lambda pod: "CAKE_DRAFT" in environment(pod))
    assert f"--revision={samples.COMMIT}" in container(job)["args"]
    world.crash(job, samples.report(reason="InvalidDraft", message="it has another vocabulary"))
    world.until("InvalidDraft", saying="another vocabulary")
    assert uids(world.pods("master")) == masters

    world.edit(draft=SMALL)
    (job,) = world.pods("inspect", where=lambda pod: SMALL["id"] in environment(pod).values())
    world.finish_inspection(job, feature_level=LEVEL, draft=DRAFT)
    flags = {f"--draft={SMALL['id']}", f"--draft-revision={DRAFT.revision}"}
    world.pods("master", where=lambda pod: flags <= set(container(pod)["args"]))
    (stage,) = start(world, 1)["stages"]
    assert 2 << 30 < stage["draftBytes"] < stage["usedBytes"]
    assert (draft_hosts(world), uids(world.pods("worker"))) == (["on node-0"], workers)

    answer(world, draft=MasterStatus(state="failed", message="out of memory"))
    eventually(lambda: "without its draft model, which has failed: out of memory" in notes(world))
    assert world.cluster()["status"]["phase"] == "Ready"


def test_after_a_loss_the_same_master_serves_without_the_draft_until_there_is_room(world):
    world.add_nodes(11264, 11264, 11264)
    world.submit(draft=SMALL, placement={"gracePeriodSeconds": 0})
    world.finish_inspection(feature_level=LEVEL, draft=DRAFT)
    start(world, 3)
    masters = uids(world.pods("master"))

    world.delete(world.node("node-2"))
    eventually(lambda: "has no room for the draft model" in notes(world))
    start(world, 2)
    assert not draft_hosts(world)

    world.create(NODE, samples.node("new", 11264))
    for pod in world.pods("worker", 3):
        world.run(pod)
    start(world, 3)
    assert len(draft_hosts(world)) == 1 and "draft" not in notes(world)
    assert uids(world.pods("master")) == masters


def test_an_older_image_is_refused_by_name(world):
    world.add_nodes(24576)
    world.submit(draft=SMALL, placement={"tensorParallel": 2})
    world.finish_inspection(feature_level=LEVEL - 1)
    world.until("ImageTooOld", saying="too old for draft and placement.tensorParallel; annotate")
    assert not world.list(STATEFUL_SET)


def test_a_stage_of_two_ranks_is_one_pod_that_holds_two_gpus(world):
    world.create(NODE, samples.node("three", 12288, cards=3))
    world.submit(placement={"tensorParallel": 2})
    world.finish_inspection(feature_level=LEVEL)
    (stage,) = start(world, 1)["stages"]
    (pod,) = world.pods("worker")
    assert stage["tensorParallel"] == 2 and "--tensor-parallel=2" in container(pod)["args"]
    assert container(pod)["resources"]["limits"] == {"nvidia.com/gpu": "2"}
    assert container(pod)["resources"]["requests"]["memory"] == "1Gi"
    assert {"name": "shm", "mountPath": "/dev/shm"} in container(pod)["volumeMounts"]

    scale_up = {"gpuMemory": "12Gi", "maxGPUs": 5}
    world.submit("second", placement={"tensorParallel": 2}, scaleUp=scale_up)
    world.finish_inspection(feature_level=LEVEL)
    world.until("NoFit", saying=f"1 free, and CakeCluster {world.namespace}/chat holds the rest")
    (asking,) = (item for item in world.list(DEPLOYMENT) if "placeholder" in name_of(item))
    limits = container(asking["spec"]["template"])["resources"]["limits"]
    assert (asking["spec"]["replicas"], limits) == (1, {"nvidia.com/gpu": "2"})
    assert "for 2 more GPUs" in notes(world)


def test_a_measured_delay_is_stored_and_moves_nothing(world):
    world.add_nodes(24576, 24576)
    world.submit()
    world.finish_inspection(feature_level=LEVEL)
    before = start(world, 1)
    answer(world, delay=0.0204)
    links = eventually(lambda: world.cluster()["status"].get("links"))
    assert links == [{"node": "node-0", "delayMilliseconds": 20}]
    assert world.cluster()["status"]["stages"] == before["stages"]
