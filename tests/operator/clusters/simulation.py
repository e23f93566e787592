"""Runs `decide` in a loop with a stand-in for the scheduler, the kubelets and the masters.

It covers sequences that take minutes or hours on a real API server.
"""

import copy
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import msgspec

from cake_operator.clusters import disruption, inspection
from cake_operator.clusters.decide import decide
from cake_operator.clusters.live import live_pipelines
from cake_operator.clusters.observed import Observed
from cake_operator.clusters.sleep import AWAKE
from cake_operator.kube.drift import template_digest
from cake_operator.kube.kinds import DIGEST_ANNOTATION, name_of
from cake_operator.kube.selectors import selects
from cake_operator.resources.objects import TOPOLOGY_FILE
from cake_operator.resources.pods import Image, pinned_node
from cake_planner.inventory.occupancy import gpu_occupancy, gpu_requests
from cake_planner.schema.master_status import MasterStatus, WorkerStatus
from cake_planner.schema.names import master_name, topology_name
from cake_planner.schema.topology import parse_topology
from tests.operator.samples import SHAPE, node, stored

IMAGE = Image("runtime:1")
WRONG_FLAG = "--eagre"
"""A master with this flag crashes."""


class Simulation:
    """Each named node has `cards` GPUs. Masters run on another, unless they have a selector."""

    def __init__(self, nodes, shape=SHAPE, level=0, mebibytes=(), cards=1, **spec):
        sizes = dict.fromkeys(nodes, 24576) | dict(mebibytes)
        self.nodes = {name: node(name, size, cards=cards) for name, size in sizes.items()}
        self.nodes["cpu"] = node("cpu")
        for name in dict(mebibytes):  # The planner would doubt this memory in an L4.
            self.nodes[name]["metadata"]["labels"]["nvidia.com/gpu.product"] = "NVIDIA-H100"
        self.level, self.shape, self.cards, self.sleep = level, shape, cards, AWAKE
        self.spec, self.owned, self.pods, self.routes, self.events = spec, {}, {}, {}, []
        self.now, self.gpu_quota, self.failing_over = datetime(2030, 1, 1, tzinfo=UTC), 99, set()
        self.outages = 0
        """The passes in which nothing served."""
        found = inspection.status_of(stored(**spec), shape, IMAGE.name)
        self.status = {"inspection": msgspec.to_builtins(found), "featureLevel": level}
        self.run(5)
        self.outages = 0

    def change_node(self, name, labels=None, **spec):
        self.nodes[name] = node(name, 24576, **labels or {}) | {"spec": spec}

    def add_draft(self, draft):
        """Edits the spec, and stores the result of the inspection."""
        self.spec["draft"] = {"id": "example/draft"}
        found = inspection.status_of(stored(**self.spec), self.shape, IMAGE.name, draft)
        self.status["inspection"] = msgspec.to_builtins(found)

    def run(self, passes=20, seconds=6):
        for _ in range(passes):
            self.now += timedelta(seconds=seconds)
            self._run_pods()
            cluster = stored(status=self.status, **copy.deepcopy(self.spec))
            observed = self._observe(cluster)
            self.outages += not any(p.route for p in live_pipelines(cluster, observed).values())
            self.decision = decide(cluster, observed, IMAGE, sleep=self.sleep)
            self.budget = disruption.budget(cluster, self.decision.status, observed)[0]
            for item in copy.deepcopy(self.decision.objects):
                item["metadata"] |= {"uid": name_of(item), "creationTimestamp": "1"}
                self.owned[item["kind"], name_of(item)] = item
            for item in self.decision.obsolete:
                del self.owned[item["kind"], name_of(item)]
            self.status = msgspec.to_builtins(self.decision.status)
            if served := self.serving_nodes() and self.decision.status.context:
                self.status["servedContext"] = max(self.decision.status.served_context, served)

    def serving_nodes(self):
        routes = (route for route in self.routes.values() if self._are_up(route))
        return sorted(self.pods[name]["spec"]["nodeName"] for route in routes for name in route)

    def holds_drain_of(self, name):
        pods = [pod for pod in self.pods.values() if pod["spec"].get("nodeName") == name]
        selector = self.budget and self.budget["spec"]["selector"]
        return any(selector and selects(selector, pod["metadata"]["labels"]) for pod in pods)

    def master(self, number=0):
        return self.owned["Deployment", master_name("chat", number)]

    def _observe(self, cluster):
        pods, nodes = list(self.pods.values()), sorted(self.nodes.values(), key=name_of)
        observed = Observed(nodes, dict(self.owned), pods, self.events, None, False, self.now)
        plans = [(cluster.manifest, cluster.parsed_status.stages)]
        answers = {n: self._poll(n) for n in range(3) if self._are_up([master_name("chat", n)])}
        return replace(observed, held=gpu_occupancy(pods, plans, [], cluster.key), answers=answers)

    def _run_pods(self):
        workloads = {n: item for (_, n), item in self.owned.items() if template_digest(item)}
        for name, pod in list(self.pods.items()):
            digest = pod["metadata"]["annotations"][DIGEST_ANNOTATION]
            if digest != template_digest(workloads.get(name, {})):
                del self.pods[name]
                self.routes.pop(name, None)
        self.events = []
        for name, item in workloads.items():
            if not self._are_up([name]):
                self._schedule(name, item)

    def _schedule(self, name, workload):
        pod = copy.deepcopy(workload["spec"]["template"])
        pod["metadata"] |= {"name": f"{name}-0", "namespace": "default", "uid": f"{name}-0"}
        pod["metadata"]["creationTimestamp"] = "1"
        is_worker = workload["kind"] == "StatefulSet"
        taken = [p["spec"].get("nodeName") for n, p in self.pods.items() if "master" not in n]
        if is_worker and name not in self.pods and len(taken) >= self.gpu_quota:
            refusal = {"reason": "FailedCreate", "message": "exceeded quota"}
            self.events.append(refusal | {"involvedObject": {"uid": name}})
            return
        place = pinned_node(pod) if is_worker else "cpu"
        is_barred = self.nodes.get(place, {"spec": "gone"}).get("spec") or pod["spec"].get(
            "nodeSelector"
        )
        there = (p for p in self.pods.values() if p["spec"].get("nodeName") == place)
        is_full = sum(gpu_requests(p).total() for p in (pod, *there)) > self.cards
        if is_full or is_barred or "placeholder" in name:
            condition = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}
        else:
            pod["spec"]["nodeName"] = place
            condition = {"type": "Ready", "status": str(is_worker)}
        self.pods[name] = pod | {"status": {"conditions": [condition]}}

    def _poll(self, number):
        name = master_name("chat", number)
        if WRONG_FLAG in str(self.pods[name]):
            return None
        topology = self.owned["ConfigMap", topology_name("chat", number)]["data"][TOPOLOGY_FILE]
        if self._are_up(wanted := [entry.name for entry in parse_topology(topology)]):
            self.routes[name] = wanted
        route = self.routes.get(name, wanted)
        if not self._are_up(route) or number in self.failing_over:
            return MasterStatus(state="connecting", feature_level=self.level)
        self.pods[name]["status"] = {"conditions": [{"type": "Ready", "status": "True"}]}
        stages = [WorkerStatus(name=worker, host="", state="ready") for worker in route]
        return MasterStatus(state="ready", stages=stages, feature_level=self.level)

    def _are_up(self, names):
        return all(name in self.pods and "nodeName" in self.pods[name]["spec"] for name in names)
