"""The chart on a real API server, where a real Prometheus finds and scrapes real pipelines."""

import asyncio
import json
import re

import pytest
import yaml

from cake_operator.gateways.gateway import CakeGateway
from cake_operator.gateways.objects import deployment
from cake_operator.resources.pods import Image
from tests.chart import test_chart as operator_chart
from tests.observability.activity import activity, alerts, ask, queries, without_data
from tests.observability.stack import FILES, MODES, program, render
from tests.operator.control_plane import control_plane, free_port, running
from tests.operator.resources.test_golden import templates

PODS = "api/v1/namespaces/chat/pods"


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    with control_plane(tmp_path_factory.mktemp("control-plane")) as plane:
        labels = {"pod-security.kubernetes.io/warn": "restricted"}
        for metadata in ({"name": "watch", "labels": labels}, {"name": "chat"}):
            plane.must("POST", "api/v1/namespaces", {"metadata": metadata})
        yield plane


def apply(plane, objects, *options):
    items = json.dumps({"apiVersion": "v1", "kind": "List", "items": list(objects)})
    return plane.kubectl("apply", "--server-side", "--filename=-", *options, stdin=items)


@pytest.mark.parametrize("mode", MODES)
def test_the_chart_is_accepted_and_only_the_exporters_need_privileges(plane, mode):
    done = apply(plane, render(mode=mode).values(), "--dry-run=server", "--validate=strict")
    warnings = done.stderr.splitlines()
    assert len(warnings) == 2, warnings
    assert "dcgm-exporter" in warnings[0]
    assert "hostPath" in warnings[1]


def create_pod(plane, cluster, role, port):
    """Creates a pod with the real template's labels and ports, which points at a local port."""
    if role == "operator":
        template, serving = operator_chart.pod_of(operator_chart.render()), 9090
    elif role == "gateway":
        metadata = {"name": "models", "namespace": "chat", "uid": "1", "generation": 1}
        gateway = CakeGateway({"metadata": metadata, "spec": {}})
        template, serving = deployment(gateway, Image("cake"), "key", [])["spec"]["template"], 8080
    else:
        template = next(t for t in templates().values() if role in t["metadata"]["labels"].values())
        template["metadata"]["labels"]["cakecluster.io/cluster"] = cluster
        serving = {"master": 8080, "worker": 10129}[role]
    ports = [
        known | {"containerPort": port if known["containerPort"] == serving else free_port()}
        for known in template["spec"]["containers"][0]["ports"]
    ]
    metadata = {"name": f"{role}-{port}", "labels": template["metadata"]["labels"]}
    spec = {"containers": [{"name": "cake", "image": "cake", "ports": ports}]}
    plane.must("POST", PODS, {"metadata": metadata, "spec": spec})
    status = {"phase": "Running", "podIP": "127.0.0.1"}
    plane.must("PATCH", f"{PODS}/{metadata['name']}/status", {"status": status})


@pytest.fixture
def prometheus(plane):
    """The command that runs the chart's scrape jobs and rules, under the chart's account."""
    chart = render()
    kinds = ("ServiceAccount", "ClusterRole", "ClusterRoleBinding")
    apply(plane, (found for (kind, _), found in chart.items() if kind in kinds))
    token = plane.kubectl("create", "token", "prometheus", "--namespace=watch").stdout
    config = yaml.safe_load(chart["ConfigMap", "prometheus"]["data"]["scrape.yaml"])
    for job in config["scrape_configs"]:
        [discovery] = job["kubernetes_sd_configs"]
        discovery["kubeconfig_file"] = str(plane.write_kubeconfig("prometheus", token))
    config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    config["rule_files"] = [str(FILES / "prometheus/alerts.yaml")]
    (path := plane.folder / "prometheus.yaml").write_text(json.dumps(config))
    return [program("prometheus"), f"--config.file={path}", f"--storage.tsdb.path={path}.data"]


async def test_every_query_on_our_metrics_returns_data(plane, prometheus, tmp_path, monkeypatch):
    address = f"127.0.0.1:{free_port()}"
    exporter_queries = [query for query in queries() if re.search(r"\b(DCGM|node)_", query)]
    cake_queries = [query for query in queries() if query not in exporter_queries]
    async with activity(tmp_path, monkeypatch) as pods:
        for pod in pods:
            await asyncio.to_thread(create_pod, plane, *pod)
        with running([*prometheus, f"--web.listen-address={address}"], tmp_path / "log"):
            assert await without_data(address, [*cake_queries, f"sum(up) == {len(pods)}"]) == []
            for query in exporter_queries:
                assert await ask(address, query) == []  # This checks only that they parse.

            targets = [series["metric"] for series in await ask(address, "up")]
            assert sorted((t.get("cake_cluster", ""), t["job"]) for t in targets) == sorted(
                (cluster, f"cake-{role}") for cluster, role, _ in pods
            )
            named = [
                f'cake_bottleneck{{cake_cluster="slow-{part}", part="{part}", stage="{stage}"}} > 0'
                for part, stage in (("stage", "b"), ("link", "a"))
            ]
            due = [
                "CakeGpuHot",
                "CakeReconcilesFail",
                "CakeRequestsFail",
                "CakeGatewayRequestsFail",
            ]
            pending = [f'ALERTS{{alertname="{name}"}}' for name in due]
            assert await without_data(address, named + pending) == []
            for name in ("CakeNotReady", "CakeUnreachable", "CakeFailsOverOften"):
                assert await ask(address, alerts()[name]) == []
