"""A CakeGateway's objects, routing table and status, on a real API server."""

import time

import pytest

from cake_operator.kube.api import path
from cake_operator.kube.kinds import (
    BUDGET,
    DEPLOYMENT,
    GATEWAY,
    GATEWAY_LABEL,
    POD,
    ROUTES_ANNOTATION,
    SECRET,
    SERVICE,
    UPGRADE_ANNOTATION,
    dig,
    name_of,
)
from cake_operator.kube.selectors import selects
from cake_planner.errors import CakeError
from cake_planner.schema.gateway_spec import GatewaySpec
from cake_planner.schema.routing_table import BackendEntry
from cake_planner.schema.spec import parse_as
from tests.operator import samples
from tests.operator.control_plane import eventually
from tests.operator.gateways.fleet import gateway_manifest
from tests.operator.tools import ROOT
from tests.operator.world import IMAGE, container, uids


def own(world, kind):
    def listed():
        return [i for i in world.list(kind) if dig(i, "metadata", "labels", GATEWAY_LABEL)]

    (item,) = eventually(listed)
    return item


def test_a_gateway_without_a_spec_gets_two_pods_a_service_a_budget_and_a_key(fleet, world):
    manifest = gateway_manifest()
    del manifest["spec"]
    world.create(GATEWAY, manifest)
    assert "matches no CakeCluster" in fleet.gateway_is("Starting", "0 of 2")["notes"][0]

    pods = fleet.run_gateway()  # The namespace enforces the restricted standard.

    status, service, budget = fleet.gateway()["status"], own(world, SERVICE), own(world, BUDGET)
    assert (status["phase"], status["readyReplicas"]) == ("Ready", 2)
    assert (name_of(service), service["spec"]["ports"][0]["port"]) == ("models", 8080)
    assert budget["spec"]["maxUnavailable"] == 1
    for pod in pods:
        assert pod["metadata"]["labels"].items() >= service["spec"]["selector"].items()
        assert selects(budget["spec"]["selector"], pod["metadata"]["labels"])
        assert pod["spec"]["terminationGracePeriodSeconds"] > 600
    args = [
        "gateway",
        "--api=0.0.0.0:8080",
        "--routes=/etc/cake/routes.json",
        "--drain-seconds=600",
    ]
    assert container(pods[0])["args"] == args
    env = {each["name"]: each for each in container(pods[0])["env"]}
    assert env["CAKE_PEER_KEY"]["valueFrom"]["secretKeyRef"]["name"] == name_of(own(world, SECRET))
    assert "CAKE_API_KEY_FILE" not in env
    addresses = sorted(f"http://{s.server_address[0]}:8080" for s in fleet.servers.values())
    assert list(fleet.table().peers) == addresses

    world.plane.kubectl("scale", "-n", world.namespace, "cakegw/models", "--replicas=0")
    world.pods("gateway", 0)
    fleet.gateway_is("ScaledToZero")
    world.delete(fleet.gateway())
    eventually(lambda: not world.list(SERVICE) + world.list(DEPLOYMENT) + world.list(SECRET))


def test_the_table_follows_the_selected_clusters_and_reaches_the_pods(fleet, world, operator):
    world.add_nodes(24576)
    fleet.add_gateway(selector={"matchLabels": {"tier": "public"}})
    before = fleet.run_gateway()
    fleet.serve("chat")
    assert fleet.table().models == ()

    world.patch(world.cluster(), {"metadata": {"labels": {"tier": "public"}}})

    entry, (master,) = fleet.entry("chat"), fleet.pods("chat", "master")
    service = BackendEntry(f"http://chat.{world.namespace}.svc:8080", standby=True)
    at_pod = BackendEntry(f"http://{master['status']['podIP']}:8080", name_of(master))
    assert (entry.aliases, entry.backends) == ((samples.HUB["id"],), (at_pod, service))
    assert (entry.keyed, entry.message) == (False, "")
    assert entry.context == world.cluster()["status"]["context"]

    def annotation(pod):
        return dig(pod, "metadata", "annotations", ROUTES_ANNOTATION, default="")

    first, *_ = world.pods("gateway", 2, lambda pod: fleet.digest() in annotation(pod))
    # These pods still report the old table, as if their kubelets had read it too early.
    world.pods("gateway", 2, lambda pod: annotation(pod) != annotation(first))
    for server in fleet.servers.values():
        server.status.routes = fleet.digest()
    eventually(lambda: fleet.gateway()["status"]["readyModels"] == "1/1")
    time.sleep(1)
    writes = len(operator.writes())
    world.patch(world.cluster(), {"metadata": {"annotations": {"cause": "a pass"}}})
    time.sleep(2)
    assert operator.writes()[writes:] == []

    world.delete(master)
    fleet.entry("chat", lambda entry: entry.backends == (service,) and entry.message)
    world.delete(world.cluster())
    eventually(lambda: fleet.table().models == ())
    assert uids(world.pods("gateway", 2)) == uids(before)


def test_keys_are_mounted_and_only_a_clusters_is_optional(fleet, world):
    world.submit(api={"keySecretRef": {"name": "chat-keys"}})
    fleet.add_gateway(api={"keySecretRef": {"name": "front"}}, pod={"args": ["--max-queue=9"]})

    entry, pod = fleet.entry("chat"), world.pods("gateway", 2)[0]

    volumes = {volume["name"]: volume for volume in pod["spec"]["volumes"]}
    mounts = {mount["name"]: mount["mountPath"] for mount in container(pod)["volumeMounts"]}
    ((source,),) = (each.values() for each in volumes["cluster-keys"]["projected"]["sources"])
    assert (source["name"], source["optional"]) == ("chat-keys", True)
    assert entry.keyed
    assert entry.key_files == (f"{mounts['cluster-keys']}/{source['items'][0]['path']}",)
    secret = volumes["api-keys"]["secret"]
    assert (secret["secretName"], secret.get("optional")) == ("front", None)
    own_file = f"{mounts['api-keys']}/{secret['items'][0]['path']}"
    assert {"name": "CAKE_API_KEY_FILE", "value": own_file} in container(pod)["env"]
    assert container(pod)["args"][-1] == "--max-queue=9"


def test_whoever_comes_second_is_told_who_has_the_name(fleet, world):
    world.add_nodes(24576)
    fleet.serve("chat")
    fleet.add_gateway("chat")
    assert fleet.gateway_is("NameTaken", "belongs to the CakeCluster chat")["phase"] == "Failed"
    world.pods("gateway", 0)

    world.delete(world.cluster())
    fleet.gateway_is("Starting")
    world.plane.must("DELETE", f"{path(POD, world.namespace)}?gracePeriodSeconds=0")
    fleet.submit("chat")

    world.until("NameTaken", "belongs to the CakeGateway chat")
    assert fleet.entry("chat").backends == ()  # The gateway must not send requests to itself.


def test_a_pod_that_fails_or_does_not_answer_is_reported(fleet, world):
    fleet.add_gateway()
    first, _ = fleet.run_gateway()
    fleet.servers[name_of(first)].status = "nonsense"
    fleet.gateway_is("GatewayUnreachable", name_of(first))
    world.crash(first, "error: no such option --max-queu")
    status = fleet.gateway_is("Crashed", "--max-queu")
    assert [each["type"] for each in status["conditions"]] == ["Ready", "Stalled"]


def test_a_gateway_keeps_its_image_until_it_is_asked_to_upgrade(fleet, world, operator):
    fleet.add_gateway()
    before = fleet.run_gateway()

    operator.restart("cake-runtime:next")

    eventually(lambda: "cakegateway/models" in str(fleet.gateway()["status"]["notes"]))
    assert container(own(world, DEPLOYMENT)["spec"]["template"])["image"] == IMAGE
    upgrade = {UPGRADE_ANNOTATION: "cake-runtime:next"}
    world.patch(fleet.gateway(), {"metadata": {"annotations": upgrade}})
    pods = world.pods("gateway", 4)  # No old pod goes before a new one is ready.
    new = [pod for pod in pods if container(pod)["image"] == "cake-runtime:next"]
    assert uids(pods) - uids(new) == uids(before)


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ({"selector": {"matchExpressions": [{"key": "a", "operator": "In"}]}}, "give values"),
        (
            {
                "selector": {
                    "matchExpressions": [{"key": "a", "operator": "Exists", "values": ["b"]}]
                }
            },
            "give values",
        ),
        ({"pod": {"args": ["--routes=/tmp/x"]}}, "the operator sets"),
        ({"pod": {"args": ["--api-key", "x"]}}, "holds a secret"),
        ({"pod": {"labels": {GATEWAY_LABEL: "other"}}}, "use other keys"),
        ({"replicas": -1}, "replicas"),
    ],
)
def test_the_api_server_and_the_parser_refuse_a_bad_spec(plane, spec, words):
    where = f"{path(GATEWAY, 'default')}?dryRun=All"
    assert words in plane.request("POST", where, gateway_manifest(**spec))["message"]
    with pytest.raises(CakeError, match=words):
        parse_as(GatewaySpec, spec)


def test_the_example_is_accepted(plane):
    plane.kubectl(
        "create", "--dry-run=server", "--validate=strict", "-f", ROOT / "examples/gateway"
    )


def test_clusters_are_served_without_the_gateways_crd(fleet, world, operator):
    definition = ROOT / "crds/cakegateways.yaml"
    eventually(operator.is_alive)
    operator.stop()
    world.plane.kubectl("delete", "-f", definition)
    try:
        operator.start()
        world.add_nodes(24576)
        fleet.serve("chat", idleSeconds=1, idle=99)
        assert "no CakeGateway CRD" in operator.log.read_text()
    finally:
        world.plane.kubectl("apply", "-f", definition)
        world.plane.kubectl("wait", "--for=condition=Established", "-f", definition)
        operator.restart()
        eventually(operator.is_alive)
