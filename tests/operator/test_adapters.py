"""`spec.adapters`, and what masters say of images, against a real API server."""

import msgspec

from cake_operator.kube.kinds import JOB, STATEFUL_SET
from cake_planner.model.adapters import AdapterShape
from cake_planner.schema.feature_levels import FeatureLevel
from tests.operator import samples
from tests.operator.control_plane import eventually
from tests.operator.gateways.fleet import Fleet
from tests.operator.test_drafts_and_ranks import environment, notes
from tests.operator.world import container, uids

LEVEL = int(FeatureLevel.ADAPTERS)
SQL, LAW = ({"name": name, "id": f"example/{name}"} for name in ("sql", "law"))
SQL_COMMIT = "5" * 40


def start(world, **fields):
    eventually(world.topology)
    world.answer()
    world.master.status = msgspec.structs.replace(
        world.master.status, feature_level=LEVEL, **fields
    )
    for pod in (*world.pods("worker"), *world.pods("master")):
        world.run(pod)
    return world.until("Serving")


def inspection_of(world, *lines):
    wanted = "\n".join(lines)
    return world.pods("inspect", where=lambda p: environment(p).get("CAKE_ADAPTERS") == wanted)[0]


def passes(world, pod, *names, weights=10**6):
    adapters = [AdapterShape(name, 16, SQL_COMMIT) for name in names]
    world.finish_inspection(pod, feature_level=LEVEL, adapters=adapters, adapter_weights=weights)


def master_with(world, *arguments):
    def has_them(pod):
        given = (a.removeprefix("--adapter=") for a in container(pod)["args"] if "--adapter" in a)
        return tuple(given) == arguments

    return world.pods("master", where=has_them)


def test_adapters_are_checked_added_and_removed_without_restarting_a_worker(world):
    world.add_nodes(24576)
    world.submit(rollout={"surge": False})
    world.finish_inspection(feature_level=LEVEL)
    before, workers = start(world), uids(world.pods("worker"))
    pinned = f"sql=example/sql@{SQL_COMMIT}"

    world.edit(adapters=[SQL])
    job = inspection_of(world, "sql=example/sql@main")
    world.until("Inspecting", saying="checking the adapters")
    passes(world, job, "sql")
    masters = uids(master_with(world, pinned))
    status = start(world)
    assert status["adapters"] == [SQL | {"revision": "main", "commit": SQL_COMMIT, "rank": 16}]
    eventually(lambda: not world.list(JOB))

    world.edit(adapters=[SQL, LAW])
    job = inspection_of(world, pinned, "law=example/law@main")
    world.crash(job, samples.report(reason="UnsupportedAdapter", message="law uses use_dora"))
    refused = world.until("AdaptersRefused", saying="law uses use_dora")
    assert (refused["adapters"], refused["readyReplicas"]) == (status["adapters"], 1)

    world.edit(adapters=[SQL, LAW | {"revision": "v2"}])
    job = inspection_of(world, pinned, "law=example/law@v2")
    passes(world, job, "sql", "law", weights=10**8)
    world.until("AdaptersRefused", saying="MiB for them on node-0; lower context")
    assert uids(world.pods("master")) == masters

    world.edit(adapters=None)
    master_with(world)
    after = start(world)
    assert uids(world.pods("worker")) == workers and "adapters" not in after
    for field in "stages", "context", "inspection":
        assert after[field] == before[field]


def test_adapters_on_the_volume_and_a_token_for_the_hubs_concern_only_the_master(world):
    world.add_nodes(24576)
    claim = {"accessModes": ["ReadOnlyMany"], "resources": {"requests": {"storage": "1Gi"}}}
    where = f"api/v1/namespaces/{world.namespace}/persistentvolumeclaims"
    world.plane.must("POST", where, {"metadata": {"name": "models"}, "spec": claim})
    model = {"volume": {"persistentVolumeClaim": {"claimName": "models"}, "subPath": "base"}}
    world.submit(model=model, rollout={"surge": False})
    world.finish_inspection(feature_level=LEVEL)
    start(world)
    workers = uids(world.pods("worker"))

    own = {"name": "dpo", "subPath": "out/adapter"}
    world.edit(model={"tokenSecretRef": {"name": "hub"}}, adapters=[own, SQL])
    job = inspection_of(world, "dpo=/models/out/adapter", "sql=example/sql@main")
    passes(world, job, "dpo", "sql")
    (master,) = master_with(world, "dpo=/models/out/adapter", f"sql=example/sql@{SQL_COMMIT}")
    start(world)
    assert "HF_TOKEN" in environment(master) and "HF_TOKEN" in environment(job)
    assert uids(world.pods("worker")) == workers


def test_an_older_image_is_refused_by_name(world):
    world.add_nodes(24576)
    world.submit(adapters=[SQL], master={"args": ["--no-images"]})
    world.finish_inspection(feature_level=LEVEL - 1)
    world.until("ImageTooOld", saying="for adapters and --no-images in master.args; annotate")
    assert not world.list(STATEFUL_SET)


def test_the_masters_notes_and_images_reach_the_status(world):
    world.add_nodes(24576)
    world.submit()
    world.finish_inspection(shape=samples.WITH_TOWER, feature_level=LEVEL)
    status = start(world, images=True)
    assert status["images"] and status["stages"][0]["visionBytes"] == 1280 << 20
    assert container(world.pods("master")[0])["resources"]["requests"]["memory"] == "1536Mi"

    world.master.status.images, world.master.status.notes = False, ["a worker is too old"]
    eventually(lambda: "a worker is too old" in notes(world))
    assert "images" not in world.cluster()["status"]


def test_a_gateway_learns_the_names_of_adapters_and_reports_a_clash(world):
    world.add_nodes(24576, 24576)
    with Fleet(world) as fleet:
        fleet.add_gateway()
        for name, names in {"chat": ["sql", "coder"], "coder": ["sql", "law"]}.items():
            adapters = [{"name": each, "id": f"{name}/{each}"} for each in names]
            fleet.of(name).submit(name, adapters=adapters)
            passes(world, eventually(lambda name=name: fleet.pods(name, "inspect"))[0], *names)
        assert fleet.entry("coder", lambda entry: entry.adapters == ("law",)).task == "generate"
        assert fleet.entry("chat").adapters == ("sql",)
        clashes = [
            "requests for coder go to coder, and not to the adapter of chat; rename that adapter",
            "requests for sql go to another adapter, of chat, and not to the adapter of coder; "
            "rename that adapter",
        ]
        eventually(lambda: fleet.gateway()["status"].get("notes") == clashes)
