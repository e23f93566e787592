"""`cake run`: answers one prompt, or runs a worker, as the same command of Cake does."""

import asyncio
import secrets
import sys
from dataclasses import replace
from typing import Annotated

from typer import Argument

from cake_planner.errors import CakeError
from cake_runtime.cli import options
from cake_runtime.cli.chat import Conversation, piped_message
from cake_runtime.cli.client import ChatClient
from cake_runtime.cli.flags import MASTERS, WORKERS, given, refusal
from cake_runtime.cli.master import MasterProcess
from cake_runtime.cli.options import HostOptions, MasterOptions, SamplingOptions
from cake_runtime.cli.worker import WorkerOptions, worker
from cake_runtime.master.pipeline import Pipeline

_POLL_SECONDS = 0.05


def run(
    model: Annotated[str | None, Argument(help=options.MODEL_HELP)] = None,
    prompt: Annotated[str | None, Argument(help="The prompt. [default: standard input]")] = None,
    *,
    worker_options: WorkerOptions,
    host: HostOptions,
    settings: MasterOptions,
    sampling: SamplingOptions,
) -> None:
    """Print a model's reply to one prompt, or run a worker.

    Without a model, or with a worker's option such as --name, this is `cake worker`.
    """
    if prompt is not None and (flags := given(worker_options)):
        raise refusal(flags[0], WORKERS)
    if not model or given(worker_options):
        # The keys are exempt: they may come from environment variables that all containers share.
        without_keys = replace(settings, api_key=None, api_key_file=None, ui_auth=None)
        if flags := given(without_keys) + given(sampling):
            raise refusal(flags[0], MASTERS)
        worker(model, worker_options=worker_options, host=host)
        return
    if len(settings.adapter or ()) > 1:
        raise CakeError("one prompt takes one adapter; give --adapter once")
    if prompt is None and sys.stdin.isatty():
        raise CakeError("give a PROMPT or pipe one in; for a conversation, use `cake chat MODEL`")
    question = piped_message() if prompt is None else prompt
    key = secrets.token_hex()  # Other users of this machine can reach loopback.

    async def ask(pipeline: Pipeline, url: str) -> None:
        while not pipeline.ready:
            await asyncio.sleep(_POLL_SECONDS)
        chosen = {"model": next(iter(pipeline.status().adapters), None)}
        await asyncio.to_thread(Conversation(ChatClient(url, key), None, chosen).ask, question)

    MasterProcess(model, host, replace(settings, api_key=key), sampling).serve("127.0.0.1:0", ask)
