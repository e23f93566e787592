"""An upgrade from the last release. Each test continues from the previous one."""

import os

import pytest

from tests.e2e import answers
from tests.e2e.testbed import eventually, helm, install_chart, machines

NAME = "smollm"
KEY = "a-key-for-this-test"
QUESTION = "Why is the sky blue?"


@pytest.fixture(scope="module", autouse=True)
def released(namespace, manifest):
    """Installs the released chart from scratch, and serves a model that any two nodes can hold."""
    helm("uninstall", "cake-operator", "--wait")
    kinds = "cakeclusters", "cakegateways", "cakejobs"
    namespace.kubectl("delete", "crd", *(f"{kind}.cakecluster.io" for kind in kinds))
    chart = f"{os.environ['RELEASED_SOURCE']}/charts/cake-operator"
    images = "--set=image.tag=released,runtimeImage.tag=released"
    helm("install", "cake-operator", chart, "--wait", images)
    namespace.kubectl("create", "secret", "generic", "api", f"--from-literal=key={KEY}")
    spec = manifest["spec"] | {"context": 256, "api": {"keySecretRef": {"name": "api"}}}
    spec["master"] = spec["master"] | {"nodeSelector": {"kubernetes.io/hostname": "node-3"}}
    namespace.apply(manifest | {"spec": spec})
    namespace.ready(NAME)


def answer(namespace):
    with namespace.port_forward(NAME) as url:
        return "".join(answers.streamed(url, QUESTION, KEY))


def test_upgrading_the_chart_restarts_no_model_pod(namespace):
    before = namespace.processes()

    install_chart()

    def has_taken_over():
        assert namespace.get("poddisruptionbudgets")["items"]
        assert "cake-runtime:e2e" in str(namespace.ready(NAME).get("notes"))

    eventually(has_taken_over, seconds=60)
    assert answer(namespace) == answers.unsplit(QUESTION)
    assert namespace.processes() == before


def test_the_new_operator_takes_the_old_runtime_through_a_lost_node(namespace, operator):
    stages = {stage["node"]: f"{stage['name']}-0" for stage in namespace.ready(NAME)["stages"]}
    operators = {pod["spec"]["nodeName"] for pod in operator.get("pods")["items"]}
    victim = min(stages.keys() - {"node-3"}, key=operators.__contains__)
    survivors = {pod: run for pod, run in namespace.processes().items() if pod != stages[victim]}

    def has_moved():
        assert victim not in {stage["node"] for stage in namespace.ready(NAME)["stages"]}

    machines("kill-node", victim)
    try:
        eventually(has_moved)
        assert answer(namespace) == answers.unsplit(QUESTION)
        assert namespace.processes().items() >= survivors.items()
        images = {pod["spec"]["containers"][0]["image"] for pod in namespace.get("pods")["items"]}
        assert images == {"cake-runtime:released"}
    finally:
        machines("start-node", victim)
