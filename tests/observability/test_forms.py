"""Checks the stack as rendered by the real Helm and Docker Compose, and that the two agree."""

import re
import subprocess
from pathlib import Path

import pytest
import yaml

from cake_operator.kube.kinds import GATEWAY_LABEL
from tests.observability.stack import (
    CHART,
    CREDENTIALS,
    FILES,
    MODES,
    compose,
    dotenv,
    pods,
    render,
    services,
    template,
)
from tests.operator.tools import ROOT, tool


@pytest.fixture(scope="module", params=MODES)
def mode(request):
    return request.param


@pytest.fixture(scope="module")
def chart(mode):
    return render(mode=mode)


@pytest.fixture(scope="module")
def composed(mode, tmp_path_factory):
    variables = CREDENTIALS | {"MODE": mode, "COMPOSE_PROFILES": "gpu"}
    return services(dotenv(tmp_path_factory.mktemp(mode), variables))


def containers(chart):
    return {name: pod["spec"]["containers"][0] for name, pod in pods(chart).items()}


def test_the_chart_passes_the_strict_linter():
    done = subprocess.run([tool("helm"), "lint", "--strict", CHART], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def test_helm_and_compose_run_the_same_pinned_images(mode, chart, composed):
    images = {name: container["image"] for name, container in containers(chart).items()}
    assert images == {name: s["image"] for name, s in composed.items() if name != "kibana-setup"}
    assert all(re.fullmatch(r"([\w-]+/)?[\w-]+:v?\d+\.\d+\.\d+\S*", i) for i in images.values())
    assert ({"jaeger", "elasticsearch", "kibana"} <= images.keys()) == (mode == "local")
    for name in ("node-exporter", "prometheus"):
        unescaped = [word.replace("$$", "$") for word in composed[name]["command"]]
        assert containers(chart)[name]["args"] == unescaped


def test_the_collector_gets_only_the_secrets_of_its_mode(mode, chart, composed):
    read = set(re.findall(r"\$\{env:(\w+)", (FILES / f"collector/{mode}.yaml").read_text()))
    collector = containers(chart)["collector"]
    assert {v["valueFrom"]["secretKeyRef"]["key"] for v in collector.get("env") or []} == read
    assert set(composed["collector"].get("environment", {})) == read
    assert collector["args"][-1] == composed["collector"]["command"][-1]
    mounted = {f"--config=/etc/cake/{name}" for name in chart["ConfigMap", "collector"]["data"]}
    assert set(collector["args"]) == mounted


def test_every_file_that_is_mounted_exists(chart, composed):
    for service in composed.values():
        for volume in service.get("volumes", []):
            assert volume["type"] == "volume" or Path(volume["source"]).exists()
    for name, container in containers(chart).items():
        for mount in container.get("volumeMounts", []):
            assert "subPath" not in mount or mount["subPath"] in chart["ConfigMap", name]["data"]


def test_nothing_can_be_read_without_a_login(mode, chart, composed):
    reachable = {"collector", "grafana"} | ({"kibana"} if mode == "local" else set())
    assert {name for name, service in composed.items() if "ports" in service} == reachable
    assert {p["host_ip"] for name in reachable for p in composed[name]["ports"]} == {"127.0.0.1"}
    assert not any("network_mode" in service for service in composed.values())
    for name, pod in pods(chart).items():
        policy = chart["NetworkPolicy", name]["spec"]
        assert policy["podSelector"]["matchLabels"] == pod["metadata"]["labels"]
        assert ("from" not in policy["ingress"][0]) == (name in reachable)
        assert "hostNetwork" not in pod["spec"]
    assert not any("type" in o["spec"] for (kind, _), o in chart.items() if kind == "Service")


def test_each_address_in_a_config_is_a_service(chart):
    ports = {
        f"{name}:{port['port']}"
        for (kind, name), found in chart.items()
        if kind == "Service"
        for port in found["spec"]["ports"]
    }
    texts = [t for (kind, _), o in chart.items() if kind == "ConfigMap" for t in o["data"].values()]
    addresses = set(re.findall(r"\b[a-z]+:\d{4,5}\b", "".join(texts)))
    assert {"prometheus:9090"} <= addresses <= ports


@pytest.mark.parametrize(
    ("variables", "named"),
    [
        ({}, "STACK_PASSWORD"),
        (CREDENTIALS | {"MODE": "weave", "WANDB_ENTITY": ""}, "WANDB_ENTITY"),
        (CREDENTIALS | {"MODE": "honeycomb", "HONEYCOMB_API_KEY": ""}, "HONEYCOMB_API_KEY"),
        (CREDENTIALS | {"MODE": "zipkin"}, "modes/zipkin.yaml"),
    ],
)
def test_compose_names_what_is_missing(tmp_path, variables, named):
    done = compose(dotenv(tmp_path, variables))
    assert done.returncode != 0
    assert named in done.stderr


def test_an_env_file_may_be_saved_on_windows(tmp_path):
    variables = CREDENTIALS | {"MODE": "weave"}
    clean = services(dotenv(tmp_path, variables))
    assert services(dotenv(tmp_path, variables, "\r\n", "utf-8-sig")) == clean


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"mode": "zipkin"}, "honeycomb"),
        ({"grafana": {"password": "sesame"}}, "password"),
        ({"prometheus": {"storage": "lots"}}, "storage"),
        ({"secretName": ""}, "secretName"),
    ],
)
def test_helm_refuses_a_mistaken_value_by_name(values, named):
    done = template(**values)
    assert done.returncode != 0
    assert named in done.stderr


def test_storage_placement_and_exporters_follow_their_values():
    off, spot = {"enabled": False}, {"spot": "false"}
    grafana = {"storage": "", "nodeSelector": spot}
    chart = render(grafana=grafana, storageClassName="fast", nodeExporter=off, dcgmExporter=off)
    assert {"name": "data", "emptyDir": {}} in pods(chart)["grafana"]["spec"]["volumes"]
    assert pods(chart)["grafana"]["spec"]["nodeSelector"] == spot
    assert chart["PersistentVolumeClaim", "prometheus"]["spec"]["storageClassName"] == "fast"
    assert ("PersistentVolumeClaim", "grafana") not in chart
    assert not any(kind == "DaemonSet" for kind, _ in chart)


def test_pod_monitors_scrape_and_label_as_the_charts_prometheus_does():
    chart = render(podMonitor={"enabled": True, "labels": {"release": "mine"}})
    monitor = chart["PodMonitor", "cake"]
    assert monitor["metadata"]["labels"] == {"release": "mine"}
    endpoints = monitor["spec"]["podMetricsEndpoints"]
    assert [endpoint["port"] for endpoint in endpoints] == ["http", "probe"]
    labels = {rule.get("targetLabel") for rule in endpoints[0]["relabelings"]}
    assert labels >= {"job", "instance", "namespace", "cake_cluster"}
    gateways = chart["PodMonitor", "cake-gateway"]["spec"]
    assert gateways["selector"]["matchExpressions"][0]["key"] == GATEWAY_LABEL
    assert [endpoint["port"] for endpoint in gateways["podMetricsEndpoints"]] == ["http"]
    assert chart["PodMonitor", "cake-operator"]["spec"]["selector"]["matchLabels"]
    rules = yaml.safe_load((FILES / "prometheus/alerts.yaml").read_text())
    assert chart["PrometheusRule", "cake"]["spec"] == rules


def test_the_guide_names_every_value_and_alert():
    named = set(re.findall(r"`(\w+)[.`]", (ROOT / "docs/guides/observability.md").read_text()))
    assert set(yaml.safe_load((CHART / "values.yaml").read_text())) <= named
    assert set(re.findall(r"alert: (\w+)", (FILES / "prometheus/alerts.yaml").read_text())) <= named
