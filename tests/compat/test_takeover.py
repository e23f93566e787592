"""The operator takes over the objects of an earlier release, against a real API server."""

import base64
import json
import re
import urllib.request
from contextlib import ExitStack
from copy import deepcopy
from unittest.mock import ANY

import psutil
import pytest

from cake_operator.kube import kinds
from cake_operator.kube.api import path
from cake_operator.kube.kinds import name_of
from tests.compat.releases import NAMESPACE, RELEASES, read_objects, start_cluster_pods, start_pod
from tests.operator.control_plane import control_plane, eventually
from tests.operator.world import Operator, World, fake_master, uids

NEW_IMAGE = "cake-runtime:newer"
ETCD_PREFIXES = {
    "CakeCluster": "cakecluster.io/cakeclusters",
    "CakeJob": "cakecluster.io/cakejobs",
    "Node": "minions",
    "Service": "services/specs",
}
"""Any other kind is stored under its plural."""


def etcd_url(plane):
    commands = (child.cmdline() for child in psutil.Process().children())
    [etcd] = (command for command in commands if f"--data-dir={plane.folder / 'etcd'}" in command)
    return next(each for each in etcd if each.startswith("--listen-client-urls=")).split("=")[1]


def restore(plane, objects):
    """Writes the objects to the control plane's etcd, as restoring a backup would.

    Creating them through the API server would give them new uids, and the operator derives names,
    digests and the telemetry's run id from those. This also keeps generations and field managers.
    """
    url, direct = etcd_url(plane), urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for item in objects:
        prefix = ETCD_PREFIXES.get(item["kind"], kinds.KINDS[item["kind"]].plural)
        parts = "/registry", prefix, item["metadata"].get("namespace"), name_of(item)
        entry = {"key": "/".join(filter(None, parts)), "value": json.dumps(item)}
        body = {field: base64.b64encode(text.encode()).decode() for field, text in entry.items()}
        direct.open(f"{url}/v3/kv/put", json.dumps(body).encode()).close()


def location(item):
    return path(kinds.KINDS[item["kind"]], item["metadata"].get("namespace"), name_of(item))


class Upgrade:
    """Restores a release's objects, starts their pods, and then starts the present operator.

    It takes a snapshot before the operator starts and one after it has reconciled everything, so
    a test that changes the control plane affects no test of those snapshots.
    """

    def __init__(self, release, folder, stack):
        self.plane = stack.enter_context(control_plane(folder))
        self.operator = Operator(self.plane)
        stack.enter_context(self.operator.stack)
        self.world = World(self.plane, NAMESPACE, stack.enter_context(fake_master()))
        self.recorded = read_objects(release)
        restore(self.plane, self.recorded)

        answers = json.loads((release / "master_answers.json").read_text())
        stages = [s for c in self.of_kind("CakeCluster") for s in c["status"].get("stages", [])]
        self.job_pod = start_pod(self.world, "running", "batch")
        start_cluster_pods(self.world, stack, stages, answers)
        self.before, self.pods_before = self.snapshot(), self.world.list(kinds.POD)

        self.operator.start(NEW_IMAGE)
        eventually(self.has_reconciled_everything)
        self.after, self.pods_after = self.snapshot(), self.world.list(kinds.POD)
        self.writes = self.operator.writes()

    def of_kind(self, *names):
        found = [item for item in self.recorded if item["kind"] in names]
        assert {item["kind"] for item in found} == set(names)
        return found

    def snapshot(self):
        return {location(item): self.plane.request("GET", location(item)) for item in self.recorded}

    def status(self, kind, name):
        return self.plane.must("GET", path(kind, NAMESPACE, name))["status"]

    def has_reconciled_everything(self):
        """A cluster's first pass adds a note about the new image, and that causes a second pass.

        The pass over a CakeJob writes nothing, so only the operator's metrics show it.
        """
        assert self.operator.is_alive(), self.operator.log.read_text()
        clusters = self.of_kind("CakeCluster")
        for name in map(name_of, clusters):
            assert NEW_IMAGE in str(self.status(kinds.CLUSTER, name).get("notes")), name
        unfinished = [job for job in self.of_kind("CakeJob") if "exitCode" not in job["status"]]
        metrics = self.operator.scrape()
        for kind, least in {"CakeCluster": 2 * len(clusters), "CakeJob": len(unfinished)}.items():
            counter = rf'reconciles_total\{{.*kind="{kind}".*result="success".*\}} (\S+)'
            assert sum(map(float, re.findall(counter, metrics))) >= least, kind
        return True


@pytest.fixture(scope="module", params=RELEASES, ids=lambda folder: folder.name)
def upgrade(request, tmp_path_factory):
    with ExitStack() as stack:
        upgrade = Upgrade(request.param, tmp_path_factory.mktemp("control-plane"), stack)
        yield upgrade
        assert "Traceback" not in upgrade.operator.log.read_text()


def test_the_present_crds_keep_and_accept_every_stored_field(upgrade):
    for recorded in upgrade.of_kind("CakeCluster", "CakeJob"):
        served = upgrade.before[location(recorded)]
        assert (served["spec"], served["status"]) == (recorded["spec"], recorded["status"])
        # An update is not validated where it changes nothing, so this tries to create a copy.
        copy = recorded | {"metadata": {"name": "copy"}}
        where = path(kinds.KINDS[recorded["kind"]], NAMESPACE)
        upgrade.plane.must("POST", f"{where}?dryRun=All&fieldValidation=Strict", copy)


def test_no_pod_template_changes_and_no_pod_is_replaced(upgrade):
    for recorded in upgrade.of_kind("StatefulSet", "Deployment", "Job"):
        live = upgrade.after[location(recorded)]
        assert live.get("spec") == recorded["spec"], name_of(recorded)
        for field in ("uid", "generation", "ownerReferences"):
            assert live["metadata"][field] == recorded["metadata"][field], name_of(recorded)
    remaining = [pod for pod in upgrade.pods_after if "deletionTimestamp" not in pod["metadata"]]
    assert uids(remaining) == uids(upgrade.pods_before)


def test_topologies_keys_services_and_caches_are_unchanged(upgrade):
    others = "ConfigMap", "Secret", "Service", "NetworkPolicy", "PersistentVolumeClaim"
    for recorded in upgrade.of_kind(*others):
        live = upgrade.after[location(recorded)]
        assert live == recorded | {"metadata": recorded["metadata"] | {"resourceVersion": ANY}}


def test_the_operator_starts_no_inspection_job_and_adds_only_budgets(upgrade):
    targets = (call["objectRef"] for call in upgrade.writes)
    written = {(target["resource"], target.get("subresource")) for target in targets}
    assert written == {("cakeclusters", "status"), ("poddisruptionbudgets", None)}


def without_estimates(notes):
    """The release assumed cheaper hops, so it estimated other speeds."""
    return [re.sub(r"estimated [\d.]+ times", "estimated", note) for note in notes]


def test_each_cluster_keeps_its_plan_and_its_whole_status(upgrade):
    clusters = upgrade.of_kind("CakeCluster")
    assert sorted(cluster["status"]["readyReplicas"] for cluster in clusters) == [0, 1, 2]
    for recorded in clusters:
        status = upgrade.after[location(recorded)]["status"]
        notes = [note for note in status["notes"] if NEW_IMAGE not in note]
        wanted = deepcopy(recorded["status"])
        ready, context = wanted["conditions"][1], recorded["spec"].get("context", 4096)
        if status["phase"] == "Stopped":  # The release wrote False, which Helm waits on for ever.
            ready |= {"status": "True", "lastTransitionTime": ANY}
        else:
            ready["message"] += f" with a context of {context} tokens"
            wanted |= {"context": context, "servedContext": context, "contextDigest": ANY}
        wanted["notes"] = without_estimates(wanted.get("notes", []))
        assert status | {"notes": without_estimates(notes)} == wanted


def test_each_job_keeps_its_whole_status(upgrade):
    jobs = upgrade.of_kind("CakeJob")
    results = {job["status"]["phase"]: job["status"].get("exitCode") for job in jobs}
    assert results == {"Succeeded": 0, "Failed": 3, "Running": None, "Waiting": None}
    for recorded in jobs:
        assert upgrade.after[location(recorded)]["status"] == recorded["status"]


def test_the_running_job_ends_and_the_waiting_job_gets_its_gpu(upgrade):
    recorded = {name_of(job): job["status"] for job in upgrade.of_kind("CakeJob")}
    upgrade.world.set_container(upgrade.job_pod, {"terminated": {"exitCode": 0}}, "Succeeded")
    eventually(lambda: "jobUID" in upgrade.status(kinds.CAKE_JOB, "waiting"))

    def ended():
        status = upgrade.status(kinds.CAKE_JOB, "running")
        return status["phase"] == "Succeeded" and status

    assert eventually(ended)["jobUID"] == recorded["running"]["jobUID"]
    assert upgrade.status(kinds.CAKE_JOB, "waiting")["nodes"] == ["batch"]
    for name in ("succeeded", "failed"):
        assert upgrade.status(kinds.CAKE_JOB, name) == recorded[name]
