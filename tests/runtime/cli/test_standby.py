"""The order in which `cake serve` starts."""

import os
import socket
import subprocess

import psutil
import pytest

from cake_runtime.cli.standby import wants_standby
from tests.runtime.cli.test_commands import CAKE, stages_of
from tests.runtime.cli.test_local_workers import serving


@pytest.mark.parametrize(
    ("command", "environment", "expected"),
    [
        ("serve org/model --stages 2", {}, True),
        ("master --model=org/model", {}, True),
        ("master --model=org/model --topology=/etc/topology.yml", {}, False),
        ("serve org/model --cluster-key secret", {}, False),
        ("serve org/model", {"CAKE_CLUSTER_KEY": "secret"}, False),
        ("serve --help", {}, False),
        ("serve -f cluster.yaml", {}, False),
        ("worker --standby", {}, False),
        ("", {}, False),
    ],
)
def test_only_a_local_server_starts_a_worker_early(command, environment, expected):
    assert wants_standby(command.split(), environment) == expected


def test_a_line_and_a_worker_come_before_the_hub_answers_and_an_error_ends_the_worker(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as hub:
        hub.settimeout(120)
        settings = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.getsockname()[1]}", "NO_PROXY": "*"}
        settings |= {"CAKE_CACHE": str(tmp_path), "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "0"}
        command = [*CAKE, "serve", "org/model", "--api=127.0.0.1:0"]
        with subprocess.Popen(
            command, env=os.environ | settings, stderr=subprocess.PIPE, text=True
        ) as server:
            with hub.accept()[0]:
                assert "Looking up org/model" in server.stderr.readline()
                [stage] = stages_of(server)
                hub.close()
            assert "cannot reach the Hub" in server.stderr.read()
    assert not stage.is_running()


def test_the_early_worker_serves_and_is_the_only_process_with_torch(tiny_checkpoint):
    def has_torch(process):
        return any("libtorch" in mapping.path for mapping in process.memory_maps())

    with serving(tiny_checkpoint("llama")[1]) as server:
        stage, master = server.next_stage(), psutil.Process(server.process.pid)
        server.answer()
        assert stage.cmdline()[-1] == "--standby"
        assert list(filter(has_torch, [master, *master.children()])) == [stage]


def test_a_worker_on_standby_ends_if_its_master_does():
    done = subprocess.run([*CAKE, "worker", "--standby"], input=b'[["wor', capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
