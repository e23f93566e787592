"""The release's version, and the `--version` flag that all the commands share."""

from importlib.metadata import version
from typing import Any

import typer


def print_version(command: str) -> None:
    print(command, version("cake-operator"))


def version_option(command: str) -> Any:
    def print_and_exit(given: bool) -> None:
        if given:
            print_version(command)
            raise typer.Exit

    help = "Print the version and exit."
    return typer.Option("--version", help=help, callback=print_and_exit, is_eager=True)
