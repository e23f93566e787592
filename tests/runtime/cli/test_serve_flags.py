import pytest
from typer.testing import CliRunner

from cake_planner.errors import CakeError
from cake_runtime.__main__ import _commands
from cake_runtime.cli.master import MasterProcess

SERVE, MASTER = "serve m", "master --model m"


@pytest.fixture
def cake(monkeypatch):
    """Runs a command, and returns the address and the settings that its master would have."""
    started = []
    monkeypatch.setattr(
        MasterProcess, "serve", lambda self, api: started.extend((api, self.settings))
    )

    def run(line, variable=None):
        environment = {"CAKE_API": variable}
        CliRunner().invoke(_commands(), line, env=environment, catch_exceptions=False)
        return started

    return run


@pytest.mark.parametrize(
    ("line", "variable", "address"),
    [
        (SERVE, None, "127.0.0.1:8080"),
        (f"{SERVE} --port 9000", None, "127.0.0.1:9000"),
        (f"{MASTER} --port 0", None, "0.0.0.0:0"),
        (f"{SERVE} --host 0.0.0.0", None, "0.0.0.0:8080"),
        (f"{SERVE} --host :: --port 9000", None, "[::]:9000"),
        (f"{MASTER} --host [::1]", None, "[::1]:8080"),
        (f"{SERVE} --port 9000", "[::1]:7000", "[::1]:9000"),
        (f"{MASTER} --host localhost", "0.0.0.0:7000", "localhost:7000"),
        (f"{SERVE} --port 9000 --api localhost", None, "localhost:9000"),
        (f"{SERVE} --api localhost:9000 --port 9000", "0.0.0.0:7000", "localhost:9000"),
    ],
)
def test_host_and_port_each_set_half_of_the_address(cake, line, variable, address):
    assert cake(line, variable)[0] == address


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (f"{SERVE} --port 9000 --api 127.0.0.1:8080", "--port 9000 conflicts with --api"),
        (f"{MASTER} --api 0.0.0.0:8080 --port 9000", "--port 9000 conflicts with --api"),
        (f"{SERVE} --host localhost --api 0.0.0.0:80", "--host localhost conflicts with --api"),
        (f"{SERVE} --host localhost:80", "is not a host"),
        (f"{SERVE} --host http://localhost", "is not a host"),
        (f"{SERVE} --host ''", "is not a host"),
        (f"{MASTER} --cors-origin example.com", "is not an origin"),
        ("worker --port 9000", "a worker takes --address"),
        ("worker --strict", "is a setting of the master"),
    ],
)
def test_a_mistake_is_explained(cake, line, words):
    with pytest.raises(CakeError, match=words):
        cake(line)


@pytest.mark.parametrize("command", [SERVE, MASTER])
def test_origins_add_up(cake, command):
    _, settings = cake(f"{command} --strict --cors-origin HTTP://a/ --cors-origin=http://b:81")
    assert (settings.strict, settings.cors_origin) == (True, ["http://a", "http://b:81"])
