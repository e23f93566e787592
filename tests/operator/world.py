"""The operator's process, and a namespace in which a test plays the user and the kubelets."""

import ipaddress
import os
import random
import sys
import threading
import urllib.request
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from subprocess import check_output

import msgspec

from cake_operator.kube import kinds
from cake_operator.kube.api import path
from cake_operator.kube.kinds import CLUSTER, CONFIG_MAP, NODE, POD, ROLE_LABEL, condition, name_of
from cake_planner.schema.master_status import API_PORT, MasterStatus, WorkerStatus, topology_digest
from cake_planner.schema.names import topology_name
from cake_planner.schema.topology import parse_topology
from tests.operator import samples
from tests.operator.control_plane import eventually, free_port, running
from tests.operator.tools import ROOT, tool

ACCOUNT = "system:serviceaccount:cake-system:cake-operator"
IMAGE = "cake-runtime:test"
UNSCOPED = (NODE, kinds.RESOURCE_SLICE, kinds.RUNTIME_CLASS, kinds.STORAGE_CLASS)


def uids(items):
    return {item["metadata"]["uid"] for item in items}


def container(pod):
    return pod["spec"]["containers"][0]


class Operator:
    """Runs the real operator command, with only the permissions that the chart grants."""

    def __init__(self, plane):
        self.plane = plane
        self.log = plane.folder / "operator.log"
        self.liveness = f"http://127.0.0.1:{free_port()}/healthz"
        self.metrics = f"http://127.0.0.1:{free_port()}/metrics"
        self.stack = ExitStack()
        render = [tool("helm"), "template", "cake-operator", ROOT / "charts" / "cake-operator"]
        render += ["--namespace=cake-system", "--set=fullnameOverride=cake-operator"]
        render += [f"--show-only=templates/{name}.yaml" for name in ("rbac", "serviceaccount")]
        plane.kubectl("create", "namespace", "cake-system")
        plane.kubectl("apply", "-f", "-", stdin=check_output(render, text=True))
        token = plane.kubectl("create", "token", "cake-operator", "-n", "cake-system").stdout
        self.kubeconfig = plane.write_kubeconfig("operator", token.strip())

    def start(self, image=IMAGE):
        self.image = image
        command = [sys.executable, "-m", "cake_operator", f"--liveness={self.liveness}"]
        command.append(f"--metrics={self.metrics}")
        env = os.environ | {"KUBECONFIG": str(self.kubeconfig), "CAKE_RUNTIME_IMAGE": image}
        # The Lease outlasts any test's outage, and a killed process's successor need not wait.
        env |= {"CAKE_LEASE_SECONDS": "600", "K8S_POD_NAME": "cake-operator-0"}
        self.process = self.stack.enter_context(running(command, self.log, env))

    def stop(self):
        self.process.terminate()
        assert self.process.wait(30) == 0, self.log.read_text()

    def restart(self, image=IMAGE):
        eventually(self.is_alive)  # Until it is alive, the process has no handler for SIGTERM.
        self.stop()
        self.start(image)

    def is_alive(self):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with direct.open(self.liveness) as response:
                return response.status == 200
        except OSError:
            return False

    def scrape(self):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(self.metrics) as response:
            return response.read().decode()

    def requests(self):
        """The operator's API calls so far, except watches and the upkeep of its Lease."""
        own = (entry for entry in self.plane.audit() if entry["user"]["username"] == ACCOUNT)
        calls = (entry for entry in own if entry["verb"] != "watch")
        return [entry for entry in calls if "/leases" not in entry["requestURI"]]

    def writes(self):
        return [entry for entry in self.requests() if entry["verb"] not in ("get", "list")]


@contextmanager
def fake_master():
    """A master that serves its `status` attribute on a loopback address of its own."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.polls += 1
            self.send_response(200 if self.path == "/status" else 404)
            self.end_headers()
            self.wfile.write(msgspec.json.encode(server.status))

        def log_message(self, *_):
            pass

    address = ipaddress.ip_address("127.64.0.0") + random.SystemRandom().randrange(1, 1 << 22)
    with HTTPServer((str(address), API_PORT), Handler) as server:
        server.status, server.polls = MasterStatus(state="connecting"), 0
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield server
        server.shutdown()


class World:
    """One CakeCluster, in a namespace that enforces the restricted Pod Security Standard."""

    def __init__(self, plane, namespace, master):
        self.plane, self.namespace, self.master = plane, namespace, master
        self.name = "chat"
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        plane.must("POST", "api/v1/namespaces", {"metadata": {"name": namespace, "labels": labels}})
        account = f"api/v1/namespaces/{namespace}/serviceaccounts/default"
        eventually(lambda: plane.must("GET", account))

    def create(self, kind, item):
        namespace = None if kind in UNSCOPED else self.namespace
        return self.plane.must("POST", path(kind, namespace), item)

    def patch(self, item, change, part=""):
        where = path(kinds.KINDS[item["kind"]], item["metadata"].get("namespace"), name_of(item))
        return self.plane.must("PATCH", where + part, change)

    def delete(self, item):
        where = path(kinds.KINDS[item["kind"]], item["metadata"].get("namespace"), name_of(item))
        self.plane.must("DELETE", where)

    def list(self, kind):
        items = self.plane.must("GET", path(kind, self.namespace))["items"]
        return [item | {"kind": kind.name} for item in items]

    def add_nodes(self, *mebibytes, prefix="node"):
        first = len(self.nodes())
        for number, size in enumerate(mebibytes, first):
            self.create(NODE, samples.node(f"{prefix}-{number}", size))

    def nodes(self):
        return [item | {"kind": "Node"} for item in self.plane.must("GET", path(NODE))["items"]]

    def node(self, name):
        return self.plane.must("GET", path(NODE, name=name))

    def set_ready(self, node, status):
        conditions = [{"type": "Ready", "status": status}]
        self.patch(self.node(node), {"status": {"conditions": conditions}}, "/status")

    def bind(self, pod, node):
        """Plays the scheduler. A pod that has a node stays Terminating once it is deleted."""
        binding = {"metadata": {"name": pod}, "target": {"kind": "Node", "name": node}}
        self.plane.must("POST", f"{path(POD, self.namespace, pod)}/binding", binding)

    def refuse_to_schedule(self, pod):
        no_room = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}
        self.patch(pod, {"status": {"conditions": [no_room]}}, "/status")

    def submit(self, name="chat", **spec):
        self.name = name
        self.create(CLUSTER, samples.manifest(name, self.namespace, **spec))

    def edit(self, **spec):
        self.patch(self.cluster(), {"spec": spec})

    def cluster(self):
        return self.plane.must("GET", path(CLUSTER, self.namespace, self.name))

    def until(self, reason, saying=""):
        """Waits until the Ready condition has this reason for the current spec, and returns the
        status.
        """

        def check():
            cluster = self.cluster()
            ready = condition(cluster, "Ready")
            assert ready.get("observedGeneration") == cluster["metadata"]["generation"], ready
            assert (ready["reason"], saying in ready["message"]) == (reason, True), ready
            return cluster["status"]

        return eventually(check)

    def events(self):
        own = (e for e in self.list(kinds.EVENT) if e["involvedObject"]["kind"] == "CakeCluster")
        in_order = sorted(own, key=lambda event: int(event["metadata"]["resourceVersion"]))
        return [(event["type"], event["reason"]) for event in in_order]

    def pods(self, role, count=1, where=lambda pod: True):
        def check():
            pods = [
                p for p in self.list(POD) if kinds.dig(p, "metadata", "labels", ROLE_LABEL) == role
            ]
            pods = [pod for pod in pods if "deletionTimestamp" not in pod["metadata"]]
            assert len(pods) == count and all(map(where, pods)), list(map(name_of, pods))
            return [pods]  # The outer list is true even when no pods are expected.

        return eventually(check)[0]

    def set_container(self, pod, state, phase="Running", ready=False, **fields):
        image = pod["spec"]["containers"][0]["image"]
        container = {"name": "cake", "image": image, "imageID": "", "restartCount": 0}
        address = self.master.server_address[0]
        status = {
            "phase": phase,
            "podIP": address,
            "podIPs": [{"ip": address}],
            "conditions": [{"type": "Ready", "status": str(ready)}],
            "containerStatuses": [container | {"ready": ready, "state": state} | fields],
        }
        self.patch(pod, {"status": status}, "/status")

    def run(self, pod, ready=True):
        self.set_container(pod, {"running": {}}, ready=ready)

    def crash(self, pod, message):
        last = {"terminated": {"exitCode": 1, "message": message}}
        self.set_container(pod, {"waiting": {"reason": "CrashLoopBackOff"}}, lastState=last)

    def finish_inspection(self, pod=None, **report):
        ended = {"exitCode": 0, "message": samples.report(**{"shape": samples.SHAPE} | report)}
        self.set_container(pod or self.pods("inspect")[0], {"terminated": ended}, phase="Succeeded")

    def topology(self, pipeline=0):
        name = topology_name(self.name, pipeline)
        files = self.plane.must("GET", path(CONFIG_MAP, self.namespace, name))
        return files["data"]["topology.yml"]

    def answer(self, state="ready", progress=1.0, pipeline=0):
        """Makes the master report on the topology that is in the ConfigMap now."""
        text = self.topology(pipeline)
        stages = [
            WorkerStatus(name=worker.name, host=worker.host, state=state, progress=progress)
            for worker in parse_topology(text)
        ]
        self.master.status = MasterStatus(
            state=state, topology=topology_digest(text), stages=stages
        )

    def serve(self, name="chat", **spec):
        """Takes a new cluster all the way to Ready."""
        self.submit(name, **spec)
        self.finish_inspection()
        stages = self.until("Starting")["stages"]
        self.answer()
        for pod in (*self.pods("worker", len(stages)), *self.pods("master")):
            self.run(pod)
        return self.until("Serving")

    def clear(self):
        self.plane.must("DELETE", path(CLUSTER, self.namespace))
        self.plane.must("DELETE", path(kinds.CAKE_JOB, self.namespace))
        self.plane.must("DELETE", path(kinds.GATEWAY, self.namespace))
        # Pods are force-deleted, since no kubelet confirms their end and they would keep their
        # GPUs.
        self.plane.must("DELETE", path(kinds.STATEFUL_SET, self.namespace))
        self.plane.must("DELETE", f"{path(POD, self.namespace)}?gracePeriodSeconds=0")
        for kind in UNSCOPED:
            self.plane.must("DELETE", path(kind))
