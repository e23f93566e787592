"""No request through a gateway fails. Each test continues from the previous one."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import openai
import pytest

from tests.e2e import answers
from tests.e2e.testbed import eventually, machines
from tests.e2e.traffic import steady_traffic, url_of

NAME, GATEWAY = "smollm", "models"
KEY = "the-key-of-the-gateway"
SUBJECTS = ["a fox", "a ship", "a king", "a robot", "a river", "a baker", "a storm", "a clock"]
QUESTIONS = [f"Write a long story about {subject}." for subject in SUBJECTS]
TOKENS = 72
HOSTNAME = "kubernetes.io/hostname"


@pytest.fixture(scope="module")
def safe_node(operator):
    """The operator's node, which is never killed. A stream cannot outlive its gateway pod."""
    pods = operator.get("pods")["items"]
    return next(p["spec"]["nodeName"] for p in pods if "deletionTimestamp" not in p["metadata"])


@pytest.fixture(scope="module")
def cluster(manifest, safe_node):
    """It needs any two of the three nodes, and has a key that the clients do not know."""
    elsewhere = {
        "matchExpressions": [{"key": HOSTNAME, "operator": "NotIn", "values": [safe_node]}]
    }
    required = {
        "requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [elsewhere]}
    }
    master = manifest["spec"]["master"] | {"affinity": {"nodeAffinity": required}}
    spec = {"context": 256, "master": master, "api": {"keySecretRef": {"name": "cluster"}}}
    return manifest | {"spec": manifest["spec"] | spec}


@pytest.fixture(scope="module")
def url(namespace, cluster, safe_node):
    for name, key in (("gateway", KEY), ("cluster", "the-key-of-the-clusters")):
        namespace.kubectl("create", "secret", "generic", name, f"--from-literal=key={key}")
    namespace.apply(cluster)
    spec = {
        "api": {"keySecretRef": {"name": "gateway"}},
        "pod": {"nodeSelector": {HOSTNAME: safe_node}},
    }
    head = {"apiVersion": cluster["apiVersion"], "kind": "CakeGateway"}
    namespace.apply(head | {"metadata": {"name": GATEWAY}, "spec": spec})
    namespace.ready(NAME)
    gateway_settles(namespace)
    return url_of(namespace, GATEWAY)


@pytest.fixture(scope="module")
def undisturbed(url):
    with ThreadPoolExecutor(len(QUESTIONS)) as pool:
        return list(pool.map(lambda q: "".join(answers.streamed(url, q, KEY, TOKENS)), QUESTIONS))


def gateway_settles(namespace):
    """Waits for two ready pods, and for the end of any that were replaced."""

    def check():
        assert namespace.get(f"cakegateway/{GATEWAY}")["status"].get("phase") == "Ready"
        assert len(pods_of(namespace, "gateway")) == 2

    eventually(check, seconds=120)
    time.sleep(3)  # kube-proxy needs a moment to learn of the pods.


def pods_of(namespace, role):
    selector = f"--selector=app.kubernetes.io/component={role}"
    return json.loads(namespace.kubectl("get", "pods", selector, "--output=json"))["items"]


@contextmanager
def eight_streams(url, undisturbed):
    """Keeps eight streams open, and enters once each has begun. Fails on exit if a text differs."""
    stop, pieces = threading.Event(), [[] for _ in QUESTIONS]

    def client(question, expected, received):
        while not stop.is_set():
            received.clear()
            for piece in answers.streamed(url, question, KEY, TOKENS):
                received.append(piece)
            assert "".join(received) == expected

    with ThreadPoolExecutor(len(QUESTIONS)) as pool:
        work = zip(QUESTIONS, undisturbed, pieces, strict=True)
        clients = [pool.submit(client, *each) for each in work]
        try:
            while min(map(len, pieces)) < 3 and not any(each.done() for each in clients):
                time.sleep(0.01)
            yield
        finally:
            stop.set()
        for each in clients:
            each.result()


@contextmanager
def master_replaced_under_load(namespace, url, undisturbed):
    """Yields the master's pod, and keeps up the load until another pod serves in its place."""
    (old,) = pods_of(namespace, "master")

    def replaced():
        uids = [pod["metadata"]["uid"] for pod in pods_of(namespace, "master")]
        assert len(uids) == 1 and old["metadata"]["uid"] not in uids

    with steady_traffic(url, lambda: KEY), eight_streams(url, undisturbed):
        yield old
        eventually(replaced, seconds=180)
        namespace.ready(NAME)


def test_no_request_fails_when_the_masters_pod_is_deleted(namespace, url, undisturbed):
    with master_replaced_under_load(namespace, url, undisturbed) as master:
        namespace.kubectl("delete", "pod", master["metadata"]["name"], "--wait=false")


def test_no_request_fails_when_the_masters_node_is_killed(namespace, url, undisturbed):
    dead = []
    try:
        with master_replaced_under_load(namespace, url, undisturbed) as master:
            dead.append(master["spec"]["nodeName"])
            machines("kill-node", *dead)
    finally:
        for node in dead:
            machines("start-node", node)


def test_no_request_fails_when_the_context_is_edited(namespace, url, undisturbed):
    with master_replaced_under_load(namespace, url, undisturbed):
        patch = json.dumps({"spec": {"context": 240}})
        namespace.kubectl("patch", "cakecluster", NAME, "--type=merge", f"--patch={patch}")
    assert namespace.ready(NAME)["context"] == 240


def test_two_clusters_that_cannot_both_fit_answer_in_turn(namespace, url, cluster):
    namespace.kubectl("delete", "cakecluster", NAME)

    def gpus_are_free():
        assert not pods_of(namespace, "worker")

    eventually(gpus_are_free, seconds=120)
    names, spec = ["first", "second"], cluster["spec"] | {"idleSeconds": 3600}
    both = [cluster | {"metadata": {"name": name}, "spec": spec} for name in names]
    namespace.apply({"apiVersion": "v1", "kind": "List", "items": both})

    def status(name):
        return namespace.get(f"cakecluster/{name}")["status"]

    def one_sleeps():
        asleep = [name for name in names if status(name).get("phase") == "Asleep"]
        assert len(asleep) == 1
        return asleep[0]

    def ask(name, key=KEY):
        return "".join(answers.streamed(url, QUESTIONS[0], key, model=name))

    sleeper = eventually(one_sleeps, seconds=120)
    (other,) = set(names) - {sleeper}
    gateway_settles(namespace)
    with openai.OpenAI(base_url=f"{url}/v1", api_key=KEY) as client:
        assert {model.id for model in client.models.list()} >= set(names)
    with pytest.raises(openai.AuthenticationError):
        ask(sleeper, "another-key")
    expected = answers.unsplit(QUESTIONS[0])
    assert one_sleeps() == sleeper

    assert ask(sleeper) == expected
    assert status(other)["sleep"]["gaveWayTo"] == f"CakeCluster {namespace.name}/{sleeper}"
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(ask, names)) == [expected] * 2
    assert one_sleeps() == sleeper
    for name in names:
        assert namespace.get(f"cakecluster/{name}")["spec"]["replicas"] == 1
