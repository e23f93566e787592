import os

import pytest
import yaml

from tests.e2e import hub
from tests.e2e.testbed import HOST, OPERATOR_NAMESPACE, ROOT, Namespace, install_chart, machines

# Real GPU products with reduced memory: the example needs all three nodes, and with a context of
# 256 it fits on any two.
GPUS = {
    "node-1": ("NVIDIA-GeForce-RTX-4090", 1300),
    "node-2": ("NVIDIA-A10G", 1280),
    "node-3": ("Tesla-T4", 1260),
}


@pytest.fixture(scope="session")
def operator():
    """Gives the three nodes different fake GPUs, and installs the operator's chart."""
    if "TESTBED_STATE" not in os.environ:
        pytest.exit("These tests need the cluster that `make e2e` starts.", returncode=1)
    for node, (product, mebibytes) in GPUS.items():
        machines("gpu", node, 1, product, mebibytes)
    home = Namespace(OPERATOR_NAMESPACE)
    home.create()
    install_chart()
    return home


@pytest.fixture(scope="module")
def namespace(request, operator):
    """A namespace for one test file. Deleting it frees the GPUs for the next."""
    own = Namespace(request.path.stem.replace("_", "-"))
    own.create()
    yield own
    # After a failure the pods stay, so that run.sh can save their logs.
    if not request.session.shouldfail:
        _stop_gateways(own)
        own.kubectl("delete", "namespace", own.name, "--timeout=2m")


def _stop_gateways(namespace):
    """While pods remain, the namespace controller waits half of their longest grace period
    before it looks again. For a gateway, that is five minutes."""
    pods = "pods", "--selector=app.kubernetes.io/component=gateway"
    if namespace.kubectl("get", *pods, "--output=name"):
        namespace.kubectl("delete", "cakegateways", "--all")
        namespace.kubectl("wait", "--for=delete", *pods, "--timeout=2m")


@pytest.fixture(scope="session")
def hub_endpoint(operator):
    with hub.serving(HOST) as endpoint:
        yield endpoint


@pytest.fixture(scope="module")
def manifest(hub_endpoint):
    """The example manifest, in float32 for exact text, and on the CPU since the GPUs are fake."""
    example = yaml.safe_load((ROOT / "examples/smollm.yaml").read_text())
    endpoint = {"name": "HF_ENDPOINT", "value": hub_endpoint}
    device = {"name": "CAKE_DEVICE", "value": "cpu"}
    threads = {"name": "OMP_NUM_THREADS", "value": "1"}  # the nodes share this machine's cores
    example["spec"]["model"]["dtype"] = "float32"
    example["spec"]["master"] = {"env": [endpoint]}
    example["spec"]["worker"] = {"env": [endpoint, device, threads]}
    return example


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed:
        for name in ("operator", "namespace"):
            if found := item.funcargs.get(name):
                report.sections.append((f"namespace {found.name}", found.report()))
    return report
