"""Plays the kubelets, the masters and the gateway's pods for several clusters in a namespace."""

import time
from collections import defaultdict
from contextlib import ExitStack

import msgspec

from cake_operator.gateways.objects import ROUTES_FILE
from cake_operator.kube.api import path
from cake_operator.kube.kinds import (
    CLUSTER_LABEL,
    CONFIG_MAP,
    GATEWAY,
    POD,
    ROLE_LABEL,
    condition,
    name_of,
)
from cake_planner.schema.feature_levels import FeatureLevel
from cake_planner.schema.gateway_status import GatewayStatus, ModelStatus
from cake_planner.schema.master_status import topology_digest
from cake_planner.schema.names import object_name
from cake_planner.schema.routing_table import RoutingTable
from tests.operator.control_plane import eventually
from tests.operator.world import fake_master


def gateway_manifest(name="models", **spec):
    head = {"apiVersion": GATEWAY.api_version, "kind": GATEWAY.name}
    return head | {"metadata": {"name": name}, "spec": spec}


class Fleet(ExitStack):
    def __init__(self, world):
        super().__init__()
        self.world, self.name = world, "models"
        self.masters = defaultdict(lambda: self.enter_context(fake_master()))
        self.servers = defaultdict(lambda: self.enter_context(fake_master()))
        """The fake server of each gateway pod."""

    def add_gateway(self, name="models", **spec):
        self.name = name
        self.world.create(GATEWAY, gateway_manifest(name, **spec))

    def gateway(self):
        return self.world.plane.must("GET", path(GATEWAY, self.world.namespace, self.name))

    def gateway_is(self, reason, saying=""):
        def check():
            gateway = self.gateway()
            ready = condition(gateway, "Ready")
            assert ready.get("observedGeneration") == gateway["metadata"]["generation"], ready
            assert (ready["reason"], saying in ready["message"]) == (reason, True), ready
            return gateway["status"]

        return eventually(check)

    def run_gateway(self, *models, count=2):
        """Starts the gateway's pods, which list these models."""
        pods = self.world.pods("gateway", count)
        for pod in pods:
            self.world.master = server = self.servers[name_of(pod)]
            server.status = GatewayStatus(models=[ModelStatus(name=name) for name in models])
            self.world.run(pod)
        self.gateway_is("Serving")
        return pods

    def demand(self, model, **fields):
        """Makes the first gateway pod report this about a model."""
        models = next(iter(self.servers.values())).status.models
        models[[each.name for each in models].index(model)] = ModelStatus(name=model, **fields)

    def routes(self):
        where = path(CONFIG_MAP, self.world.namespace, object_name(self.name, "gateway"))
        return eventually(lambda: self.world.plane.must("GET", where))["data"][ROUTES_FILE]

    def digest(self):
        return topology_digest(self.routes())

    def table(self):
        return msgspec.json.decode(self.routes(), type=RoutingTable)

    def entry(self, name, where=lambda entry: True):
        return eventually(
            lambda: next((m for m in self.table().models if m.name == name and where(m)), None)
        )

    def of(self, name):
        """The world, turned to this cluster and its master."""
        self.world.name, self.world.master = name, self.masters[name]
        return self.world

    def pods(self, name, role):
        wanted = {CLUSTER_LABEL: name, ROLE_LABEL: role}.items()
        return [pod for pod in self.world.list(POD) if pod["metadata"]["labels"].items() >= wanted]

    def submit(self, name, level=FeatureLevel.GATEWAY, **spec):
        self.of(name).submit(name, **spec)
        (pod,) = eventually(lambda: self.pods(name, "inspect"))
        self.world.finish_inspection(pod, feature_level=level)

    def start(self, name, **activity):
        """Binds and runs a planned cluster's pods. Its master has a request unless told so."""
        world = self.of(name)
        stages = world.until("Starting")["stages"]
        eventually(lambda: len(self.pods(name, "worker")) == len(stages))
        for stage in stages:
            world.bind(f"{stage['name']}-0", stage["node"])
        world.answer()
        world.master.status.feature_level = FeatureLevel.GATEWAY
        self.report(name, **activity or {"open": 1})
        for pod in (*self.pods(name, "worker"), *eventually(lambda: self.pods(name, "master"))):
            world.run(pod)
        return world.until("Serving")

    def serve(self, name, idle=None, **spec):
        self.submit(name, **spec)
        return self.start(name, **{"idle": idle} if idle else {})

    def report(self, name, open=0, idle=0.0):
        status = self.masters[name].status
        status.open, status.idle_seconds = open, idle

    def end_workers(self, name, but_on=None):
        """Plays the kubelet, which confirms the end of a terminating pod."""
        eventually(
            lambda: all("deletionTimestamp" in p["metadata"] for p in self.pods(name, "worker"))
        )
        for pod in self.pods(name, "worker"):
            if pod["spec"]["nodeName"] != but_on:
                where = path(POD, self.world.namespace, name_of(pod))
                self.world.plane.must("DELETE", f"{where}?gracePeriodSeconds=0")

    def stays(self, name, reason, seconds=6):
        """The default covers a poll of the master and the pass that follows it."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            assert condition(self.of(name).cluster(), "Ready")["reason"] == reason
            time.sleep(0.2)
