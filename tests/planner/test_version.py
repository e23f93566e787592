import subprocess
import sys
from importlib.metadata import version

import pytest


def run(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=True)


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("cake_runtime --version", "cake"),
        ("cake_runtime --version serve", "cake"),
        ("cake_operator --version", "cake-operator"),
        ("cake_operator.plugin --version", "kubectl-cake"),
    ],
)
def test_each_command_prints_its_version(line, name):
    assert run("-m", *line.split()).stdout == f"{name} {version('cake-operator')}\n"


def test_cake_imports_none_of_its_commands_for_that():
    imported = run("-X", "importtime", "-m", "cake_runtime", "--version").stderr
    assert "cake_planner.version" in imported and "cake_runtime.cli" not in imported
