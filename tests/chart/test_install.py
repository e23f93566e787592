"""The chart, as a real helm installs it on a real API server."""

import json
import re
import shutil

import pytest
import yaml

from tests.chart.test_chart import CHART, helm
from tests.operator.control_plane import control_plane, eventually, running
from tests.operator.tools import ROOT, tool

CRD = "apis/apiextensions.k8s.io/v1/customresourcedefinitions/cakejobs.cakecluster.io"


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    with control_plane(tmp_path_factory.mktemp("control-plane")) as plane:
        yield plane


@pytest.fixture
def run(plane):
    """Runs helm, and afterwards uninstalls what is left."""

    def run(*arguments):
        return helm(f"--kubeconfig={plane.kubeconfig}", *arguments)

    yield run
    for release in json.loads(run("list", "--all-namespaces", "--output=json").stdout):
        succeeds(run("uninstall", release["name"], "--namespace", release["namespace"]))


def succeeds(done):
    assert done.returncode == 0, done.stderr


def test_another_release_name_works_with_the_crds_that_were_kept(plane, run, tmp_path):
    plane.kubectl("delete", "-f", ROOT / "crds")
    succeeds(run("install", "first", CHART))
    plane.kubectl("wait", "--for=condition=Established", "-f", ROOT / "crds")
    plane.kubectl("create", "-f", ROOT / "examples/jobs/shell.yaml")
    second = ["second", "--namespace=other"]
    refused = run("install", *second, CHART, "--create-namespace")
    assert "the release default/first already runs" in refused.stderr

    succeeds(run("uninstall", "first"))
    succeeds(run("install", *second, CHART, "--create-namespace"))
    succeeds(run("upgrade", *second, CHART))

    # A chart with other CRDs must not run on the old ones, and its error has the cure.
    newer = shutil.copytree(CHART, tmp_path / "newer")
    definition = newer / "files/cakejobs.yaml"
    definition.write_text(definition.read_text().replace("What to run,", "A newer text,"))
    cure = re.findall(r"kubectl (.*)", run("upgrade", *second, newer).stderr)
    assert len(cure) == 2
    for command in cure:
        plane.kubectl(*command.split())
    succeeds(run("upgrade", *second, newer))
    assert "A newer text" in str(plane.must("GET", CRD))
    succeeds(run("upgrade", *second, CHART))
    plane.kubectl("get", "-f", ROOT / "examples/jobs/shell.yaml")


def test_the_built_in_roles_gain_the_resources_in_their_namespace(plane, run):
    succeeds(run("install", "roles", CHART))
    for role in ("admin", "edit", "view"):
        plane.kubectl("create", "rolebinding", role, f"--clusterrole={role}", f"--user={role}")

    def who_may(verb, resource, subresource="", namespace="default"):
        action = {"group": "cakecluster.io", "resource": resource, "subresource": subresource}
        action |= {"verb": verb, "namespace": namespace}

        def may(user):
            review = {"spec": {"user": user, "resourceAttributes": action}}
            answer = plane.must("POST", "apis/authorization.k8s.io/v1/subjectaccessreviews", review)
            return answer["status"]["allowed"]

        return list(filter(may, ("admin", "edit", "view")))

    aggregator = [tool("kube-controller-manager"), f"--kubeconfig={plane.kubeconfig}"]
    aggregator += [
        "--controllers=clusterrole-aggregation",
        "--leader-elect=false",
        "--secure-port=0",
    ]
    with running(aggregator, plane.folder / "aggregator.log"):
        eventually(lambda: who_may("watch", "cakejobs") == ["admin", "edit", "view"])
    for resource in ("cakeclusters", "cakegateways", "cakejobs"):
        assert who_may("list", resource) == ["admin", "edit", "view"]
        assert who_may("create", resource) == who_may("delete", resource) == ["admin", "edit"]
        assert who_may("patch", resource, "status") == []
        assert who_may("list", resource, namespace="kube-system") == []
    for resource in ("cakeclusters", "cakegateways"):
        assert who_may("patch", resource, "scale") == ["admin", "edit"]


def test_the_api_server_accepts_the_guides_recipes_of_built_in_kinds(plane):
    guide = (ROOT / "docs/guides/gitops.md").read_text()
    blocks = re.findall(r"^```yaml\n(.*?)^```", guide, re.MULTILINE | re.DOTALL)
    recipes = {item["kind"]: block for block in blocks for item in yaml.safe_load_all(block)}
    for namespace in ("ml", "argocd"):
        plane.must("POST", "api/v1/namespaces", {"metadata": {"name": namespace}})
    built_in = "---\n".join(recipes[k] for k in ("Ingress", "HorizontalPodAutoscaler", "ConfigMap"))
    plane.kubectl("create", "--dry-run=server", "--validate=strict", "-f", "-", stdin=built_in)
