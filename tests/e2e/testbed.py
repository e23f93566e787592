"""The cluster that run.sh has started, driven with the commands that a user would type."""

import json
import os
import re
import subprocess
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
HOST = "10.77.0.1"
"""The address at which pods reach a server that a test runs."""
OPERATOR_NAMESPACE = "cake-system"


def run(*command, stdin=None):
    done = subprocess.run(command, input=stdin, capture_output=True, text=True)
    assert done.returncode == 0, f"{command} failed:\n{done.stdout}{done.stderr}"
    return done.stdout


def machines(verb, *arguments):
    """Runs a subcommand of cluster.sh: gpu, kill-node or start-node."""
    run(ROOT / "tests/e2e/cluster.sh", verb, *map(str, arguments))


def helm(*arguments):
    return run("helm", f"--namespace={OPERATOR_NAMESPACE}", *arguments)


def install_chart(*options):
    images = "--set=image.tag=e2e,runtimeImage.tag=e2e"
    chart = ROOT / "charts/cake-operator"
    return helm("upgrade", "--install", "cake-operator", chart, "--wait", images, *options)


def eventually(check, seconds=480):
    """Retries `check` until its assertions hold, and returns its result."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            return check()
        except AssertionError:
            if time.monotonic() > deadline:
                raise
        time.sleep(2)


@dataclass(frozen=True)
class Namespace:
    name: str

    def create(self):
        """Creates the namespace, with the restricted Pod Security Standard enforced."""
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        metadata = {"name": self.name, "labels": labels}
        self.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})
        eventually(lambda: self.get("serviceaccount/default"))

    def kubectl(self, *arguments, stdin=None):
        return run("kubectl", f"--namespace={self.name}", *arguments, stdin=stdin)

    def attach(self, target, typed):
        """Runs `kubectl attach` on a pseudo-terminal, types `typed`, and waits for it to exit."""
        keyboard, terminal = os.openpty()
        with os.fdopen(keyboard, "wb", buffering=0) as keys, os.fdopen(terminal, "rb") as stdin:
            keys.write(typed.encode())
            command = ["kubectl", f"--namespace={self.name}", "attach", "-it", target]
            subprocess.run(command, stdin=stdin, stdout=stdin, timeout=60, check=True)

    def apply(self, manifest):
        self.kubectl("apply", "--filename=-", stdin=json.dumps(manifest))

    def get(self, what):
        return json.loads(self.kubectl("get", what, "--output=json"))

    def contents(self):
        """Lists the namespace's objects, except Events and those that every namespace has."""
        listing = ["api-resources", "--namespaced", "--verbs=list", "--output=name"]
        kinds = set(self.kubectl(*listing).split()) - {"events", "events.events.k8s.io"}
        found = self.kubectl("get", ",".join(kinds), "--output=name").split()
        return set(found) - {"configmap/kube-root-ca.crt", "serviceaccount/default"}

    def emptied(self):
        """Waits until the namespace is empty, since garbage collection follows a deletion."""

        def check():
            left = self.contents()
            assert not left, left

        eventually(check, seconds=90)

    def processes(self):
        """The running pods. An entry changes when its pod is replaced or restarts."""
        return {
            pod["metadata"]["name"]: (
                pod["metadata"]["uid"],
                pod["status"]["containerStatuses"][0]["restartCount"],
            )
            for pod in self.get("pods")["items"]
            if pod["status"]["phase"] == "Running"
        }

    def ready(self, cluster):
        """Waits until a CakeCluster serves its current spec, and returns its status."""

        def check():
            found = self.get(f"cakecluster/{cluster}")
            status = found.get("status", {})
            assert status.get("observedGeneration") == found["metadata"]["generation"]
            assert status["phase"] == "Ready", status["conditions"]
            return status

        return eventually(check)

    @contextmanager
    def port_forward(self, service):
        """Yields a local URL of a CakeCluster's API."""
        target = f"service/{service}"
        command = ["kubectl", f"--namespace={self.name}", "port-forward", target, ":8080"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as forwarder:
            try:
                address = re.search(r"127\.0\.0\.1:\d+", forwarder.stdout.readline())
                assert address, f"kubectl could not forward {target}"
                yield f"http://{address[0]}"
            finally:
                forwarder.kill()

    def report(self):
        """Collects diagnostics for a failure: objects, Events and the end of each pod's log."""
        pods = self.kubectl("get", "pods", "--output=name").split()
        views = [
            ["get", "cakeclusters,cakegateways,cakejobs,pods", "--output=wide"],
            ["events"],
            *(["logs", "--prefix", "--tail=40", pod] for pod in pods),
        ]
        commands = (["kubectl", f"--namespace={self.name}", *view] for view in views)
        return "\n".join(
            subprocess.run(command, capture_output=True, text=True).stdout for command in commands
        )
