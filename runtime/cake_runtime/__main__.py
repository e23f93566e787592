"""The `cake` command."""

import logging
import os
import signal
import sys
from typing import Annotated

import typer

from cake_planner.errors import CakeError
from cake_planner.version import print_version, version_option
from cake_runtime.imports import allow_lean_imports, long_lived


def main() -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    allow_lean_imports()
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("cake_runtime").setLevel(logging.INFO)
    # A container's PID 1 ignores SIGTERM by default. A server replaces this handler with its drain.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    try:
        if sys.argv[1:] == ["--version"]:  # Importing the commands takes most of a second.
            print_version("cake")
        else:
            from cake_runtime.cli.standby import await_activation, standby_worker

            with standby_worker(sys.argv[1:]):
                with long_lived():
                    commands = _commands()
                commands(await_activation(sys.argv[1:]), prog_name="cake")
    except* (CakeError, OSError) as errors:
        sys.exit(f"error: {_first_error(errors)}")
    except* ModuleNotFoundError as errors:
        sys.exit(
            f"error: {_first_error(errors)}; install the runtime with `pip install '.[runtime]'`"
        )


def _commands() -> typer.Typer:
    from cake_runtime.cli.chat import chat
    from cake_runtime.cli.flags import CakeCompatibleCommand, with_option_groups
    from cake_runtime.cli.gateway import gateway
    from cake_runtime.cli.inspect import inspect
    from cake_runtime.cli.models import list_models, pull, rm
    from cake_runtime.cli.run import run
    from cake_runtime.cli.serve import master, serve
    from cake_runtime.cli.smoketest import smoketest
    from cake_runtime.cli.split import split
    from cake_runtime.cli.worker import worker

    app = typer.Typer(
        help="Serve one large language model across GPUs of different sizes and speeds.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )

    @app.callback()
    def cake(_: Annotated[bool, version_option("cake")] = False) -> None:
        pass

    for command in (serve, run, chat, master, worker, gateway, inspect, pull, rm, split, smoketest):
        app.command(cls=CakeCompatibleCommand)(with_option_groups(command))
    app.command("list")(list_models)
    return app


def _first_error(error: BaseException) -> BaseException:
    return _first_error(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


if __name__ == "__main__":
    main()
