import json
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager, suppress

import openai
import psutil
import pytest

from cake_runtime.serving import address_of, listen
from tests.telemetry.receiver import receiving

CAKE = [sys.executable, "-m", "cake_runtime"]
HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def folder(tiny_checkpoint):
    return tiny_checkpoint("qwen3")[1]


@pytest.fixture
def exported(monkeypatch):
    """The telemetry that processes flush at exit. The export interval is too long to fire first."""
    with receiving("grpc") as got:
        for name, value in (got.environment | {"OTEL_BSP_SCHEDULE_DELAY": "600000"}).items():
            monkeypatch.setenv(name, value)
        yield got


def cake(*arguments):
    return subprocess.run(
        [*CAKE, *map(str, arguments)], capture_output=True, text=True, timeout=300
    )


def free_address():
    with listen("127.0.0.1:0", "test") as listener:
        return address_of(listener)


@contextmanager
def running(*arguments):
    with subprocess.Popen([*CAKE, *map(str, arguments)]) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_for(url, process):
    while process.poll() is None:
        with suppress(OSError), urllib.request.urlopen(url, timeout=5) as response:
            return json.load(response)
        time.sleep(0.2)
    raise AssertionError(f"the process ended with {process.returncode}")


def stages_of(server):
    return [child for child in psutil.Process(server.pid).children() if "worker" in child.cmdline()]


def completion_tokens(api):
    with openai.OpenAI(base_url=f"http://{api}/v1", api_key="none") as client:
        reply = client.chat.completions.create(model="", messages=HI, max_tokens=4, seed=1)
    return reply.usage.completion_tokens


def test_serve_runs_a_manifest_and_its_workers_exit_with_it(folder, tmp_path, exported):
    spec = {"model": {"volume": {"hostPath": {"path": folder}}}, "context": 256}
    spec |= {"placement": {"minStages": 2}, "telemetry": {"userId": "lab"}}
    header = {"apiVersion": "cakecluster.io/v1alpha1", "kind": "CakeCluster"}
    manifest, api = tmp_path / "cluster.yaml", free_address()
    manifest.write_text(json.dumps(header | {"metadata": {"name": "tiny"}, "spec": spec}))
    with running("serve", "-f", manifest, "--api", api, "--dtype", "float16") as server:
        wait_for(f"http://{api}/ready", server)
        status = wait_for(f"http://{api}/status", server)
        assert (len(status["stages"]), status["context"], status["dtype"]) == (2, 256, "float16")
        assert completion_tokens(api) == 4
        children, workers = psutil.Process(server.pid).children(), stages_of(server)
        assert {worker.environ()["CAKE_USER_ID"] for worker in workers} == {"lab"}
    _, alive = psutil.wait_procs(children, timeout=10)
    assert len(workers) == 2
    assert all(worker.status() == psutil.STATUS_ZOMBIE for worker in alive)
    stages = {span.name for _, span in exported.traces if span.name.startswith("stage")}
    assert stages == {"stage stage-0", "stage stage-1"}


def test_a_master_and_a_worker_connect_through_a_topology_and_drain_on_sigterm(
    folder, tmp_path, exported
):
    api, link, probes = free_address(), free_address(), free_address()
    topology = tmp_path / "topology.yml"
    text = f"# Home\r\nden:\r\n  host: {link}\r\n  layers: [model.layers.0-3]\r\n"
    topology.write_text(text, encoding="utf-8-sig")
    common = "--model", folder, "--topology", topology
    common += "--cluster-key", "shared"
    addresses = "--address", link, "--probe-address", probes
    listening = "--host", "127.0.0.1", "--port", api.partition(":")[2]
    with (
        running("master", *common, *listening, "--cors-origin=*", "--eager") as master,
        running("worker", *common, "--name", "den", *addresses) as worker,
    ):
        wait_for(f"http://{probes}/health", worker)
        wait_for(f"http://{api}/ready", master)
        assert completion_tokens(api) == 4
        with urllib.request.urlopen(f"http://{api}/health") as response:
            assert response.headers["Access-Control-Allow-Origin"] == "*"
        with openai.OpenAI(base_url=f"http://{api}/v1", api_key="none", max_retries=0) as client:
            stream = client.chat.completions.create(
                model="", messages=HI, max_tokens=300, temperature=0, stream=True
            )
            master.terminate()
            worker.terminate()
            assert list(stream)[-1].choices[0].finish_reason == "length"
        assert (master.wait(60), worker.wait(60)) == (0, 0)
    sources = {span.name: source for source, span in exported.traces}
    master_resource, worker_resource = sources["prefill"], sources["stage den"]
    assert (master_resource["service.name"], worker_resource["service.name"]) == (
        "cake-master",
        "cake-worker",
    )
    assert master_resource["cake.run.id"] == worker_resource["cake.run.id"]


def test_a_worker_on_a_non_loopback_address_warns_without_a_key(tmp_path):
    # The worker exits on the missing model, before it accepts a connection.
    open_worker = "worker", "--model", tmp_path, "--address", "0.0.0.0:0"
    assert "Anyone who can reach" in cake(*open_worker).stderr
    assert "Anyone" not in cake(*open_worker, "--cluster-key", "shared").stderr


def test_an_empty_key_is_refused_and_not_treated_as_unset(folder, monkeypatch):
    monkeypatch.setenv("CAKE_API_KEY", "")
    assert "error: CAKE_API_KEY" in cake("serve", folder).stderr


def test_inspect_prints_the_shape_or_reports_the_error(folder, tmp_path):
    assert json.loads(cake("inspect", folder).stdout)["layerCount"] == 4
    report = tmp_path / "report"
    cake("inspect", "--report", report, folder)
    assert json.loads(report.read_text())["feature_level"] >= 1
    assert cake("inspect", "--report", report, tmp_path / "nothing").returncode == 1
    assert json.loads(report.read_text())["reason"] == "ModelNotFound"


def test_mistakes_get_one_line_and_no_traceback(folder, tmp_path):
    (tmp_path / "blob").write_bytes(b"GGUF")
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    (tmp_path / "topology.yml").write_text("den: {host: 'a:1', layers: [model.layers.0-3]}")
    (tmp_path / "keyed.yaml").write_text(
        "{apiVersion: cakecluster.io/v1alpha1, kind: CakeCluster, metadata: {name: a},"
        " spec: {model: {id: a/b}, api: {keySecretRef: {name: api, key: key}}}}"
    )
    topology = "--model", folder, "--topology", tmp_path / "topology.yml"
    unreadable = "--model", folder, "--topology", tmp_path / "none"
    with listen("127.0.0.1:0", "test") as taken:
        for arguments, words in [
            (["serve"], "name one model"),
            (["serve", tmp_path / "blob"], "GGUF"),
            (["serve", "-f", tmp_path / "keyed.yaml"], "CAKE_API_KEY"),
            (["serve", tmp_path], "gpt2"),
            (["serve", folder, "--stages", 5], "at most 4 stages"),
            (["serve", folder, "--context", 5000], "between 1 and 1024"),
            (["serve", folder, "--dtype", "int3"], "bfloat16"),
            (["serve", folder, "--api", "8080"], "127.0.0.1:8080"),
            (["serve", folder, "--api", address_of(taken)], "already in use"),
            (["master", *unreadable, "--api", "127.0.0.1:0"], "cannot read"),
            (["worker", *topology, "--name", "attic"], "den"),
            (["worker", *topology, "--temperature=0"], "--temperature is a setting of the master"),
            (["run", "--cluster-key=k", "-n", 5], "--sample-len is a setting of the master"),
            (["run"], "--cluster-key"),
            (["serve", folder, "--expert-offload"], "no experts to offload"),
            (["worker", *topology, "--expert-offload"], "is a setting of the master"),
            (["serve", folder, "--min-workers", 2], "needs --cluster-key"),
        ]:
            result = cake(*arguments)
            assert (result.returncode, result.stderr.count("\n")) == (1, 1), result.stderr
            assert result.stderr.startswith("error: ") and words in result.stderr, result.stderr
