"""A stage of two ranks, and a draft model. Neither may change the text."""

import json
from urllib.request import urlopen

import pytest

from tests.e2e import answers, hub
from tests.e2e.conftest import GPUS
from tests.e2e.testbed import eventually, machines

QUESTION = "Why is the sky blue?"


@pytest.fixture
def two_gpus(operator):
    """One node has two fake GPUs for the time of a test. The ranks run on its CPU, with gloo."""
    product, mebibytes = GPUS[node := "node-2"]
    machines("gpu", node, 2, product, 4096)
    yield node
    machines("gpu", node, 1, product, mebibytes)


def status_at(url):
    with urlopen(f"{url}/status") as response:
        return json.load(response)


def serve(namespace, manifest, name, **spec):
    spec = manifest["spec"] | {"context": 256} | spec
    namespace.apply(manifest | {"metadata": {"name": name}, "spec": spec})
    return namespace.ready(name)


def test_a_stage_of_two_ranks_gives_the_text_of_the_unsplit_model(namespace, manifest, two_gpus):
    (stage,) = serve(namespace, manifest, "ranks", placement={"tensorParallel": 2})["stages"]

    assert (stage["node"], stage["tensorParallel"]) == (two_gpus, 2)
    (worker,) = namespace.get(f"pod/{stage['name']}-0")["spec"]["containers"]
    assert worker["resources"]["limits"]["nvidia.com/gpu"] == "2"
    with namespace.port_forward("ranks") as url:
        assert "".join(answers.streamed(url, QUESTION)) == answers.unsplit(QUESTION)
    assert all(restarts == 0 for _, restarts in namespace.processes().values())
    namespace.kubectl("delete", "cakecluster/ranks", "--cascade=foreground", "--timeout=2m")


def test_a_draft_model_changes_no_text(namespace, manifest):
    """The model is its own draft, since the test bed has no smaller one of its family."""
    placement = {"minStages": 2, "nodes": {"node-1": {"memory": "3Gi"}}}
    status = serve(namespace, manifest, "drafted", draft={"id": hub.MODEL}, placement=placement)

    assert [stage["node"] for stage in status["stages"] if "draftBytes" in stage] == ["node-1"]
    assert status["inspection"]["draft"]["revision"] == hub.snapshot().name
    with namespace.port_forward("drafted") as url:

        def draft_is_ready():
            assert status_at(url)["draft"]["state"] == "ready"

        eventually(draft_is_ready)
        assert "".join(answers.streamed(url, QUESTION)) == answers.unsplit(QUESTION)
        draft_is_ready()
    assert all(restarts == 0 for _, restarts in namespace.processes().values())
