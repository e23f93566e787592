"""Sends seeded random schemas, patterns and bodies to `cake serve` and a gateway before it.

Both must stay up under a cap on memory, and explain every refusal. A bystander's streams must
not change.
"""

import argparse
import asyncio
import itertools
import json
import random
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import AsyncExitStack, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import aiohttp
import msgspec
import openai
import psutil
from huggingface_hub import snapshot_download

from cake_runtime.api.protocols import POOLING
from cake_runtime.api.relay import messages
from cake_runtime.serving import address_of, listen
from tests.fuzz import inputs
from tests.runtime.api.costly import formatted
from tests.runtime.conftest import SMOLLM
from tests.runtime.tiny import tiny_model
from tests.runtime.tiny_pooling import save_embedder, save_reranker

CLIENTS = 4
MAX_MEMORY_BYTES = 3 << 30
"""The kernel holds each process to this, and the run fails if the processes' sum passes it."""
PATIENCE_SECONDS = 10
"""A client then hangs up, since a costly schema may be slow for the client that sent it."""
BYSTANDER = [{}, formatted({"type": "array", "items": {"type": "boolean"}, "minItems": 20})]


class Server(NamedTuple):
    url: str
    process: psutil.Popen


@contextmanager
def served(folder, pooling):
    """Serves a tiny random model with a real tokenizer. Yields its master and a gateway, and with
    `pooling` a master for each of those tasks."""
    ends = {"bos_token_id": 1, "eos_token_id": 2}
    model = tiny_model("llama", vocab_size=49152, max_position_embeddings=4096, **ends)
    model.save_pretrained(folder)
    for file in Path(snapshot_download(SMOLLM, allow_patterns="*.json")).glob("tokenizer*.json"):
        shutil.copy(file, folder)
    with (
        (folder / "log").open("a") as log,
        _cake(log, "serve", folder, "--device=cpu") as master,
        _cake(log, "gateway", "--backend", master.url) as gateway,
        ExitStack() as stack,
    ):
        servers = {"master": master, "gateway": gateway}
        for task, save in {"embed": save_embedder, "rerank": save_reranker}.items():
            if pooling:
                save(folder / task, "bert")
                servers[task] = stack.enter_context(_cake(log, "serve", folder / task, "--cpu"))
        yield servers


@contextmanager
def _cake(log, *arguments):
    with listen("127.0.0.1:0", "test") as listener:
        address = address_of(listener)
    command = [sys.executable, "-m", "cake_runtime", *arguments, "--api", address]
    with psutil.Popen(command, stderr=log, stdout=subprocess.DEVNULL) as process:
        process.rlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
        try:
            yield Server(f"http://{address}", process)
        finally:
            process.kill()


class Fuzzer:
    def __init__(self, servers, seed):
        self._servers = servers
        makers = [inputs.request] * 4 + [inputs.pooling_request] * ("embed" in servers)
        self._requests = (
            make(random.Random(f"{seed}/{n}")) for n, make in enumerate(itertools.cycle(makers))
        )
        self.outcomes = {target: Counter() for target in (*servers, "relay")}
        self.bystander_replies = self.bystander_refusals = self.peak_bytes = 0

    @property
    def sent(self):
        return sum(outcomes.total() for outcomes in self.outcomes.values())

    async def run(self, goes_on):
        async with aiohttp.ClientSession() as http, AsyncExitStack() as stack:
            clients = [
                openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
                for server in (self._servers["master"], self._servers["gateway"])
            ]
            for client in clients:
                await stack.enter_async_context(client)
            while not await self._is_ready(http):
                await asyncio.sleep(0.2)
            expected = [await _streamed_text(clients[0], options) for options in BYSTANDER]
            numbered, started_at = enumerate(self._requests), time.monotonic()

            async def repeat(action):
                while goes_on(self, time.monotonic() - started_at):
                    await action()

            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(repeat(lambda: self._stand_by(clients, expected)))
                tasks.create_task(repeat(lambda: self._watch(http)))
                for _ in range(CLIENTS):
                    tasks.create_task(repeat(lambda: self._send(http, *next(numbered))))

    async def _is_ready(self, http):
        for name, server in self._servers.items():
            assert server.process.poll() is None, f"the {name} has died"
        try:
            for server in self._servers.values():
                (await http.get(f"{server.url}/ready", raise_for_status=True)).release()
        except aiohttp.ClientError:
            return False
        return True

    async def _watch(self, http):
        assert await self._is_ready(http), "the route broke"
        held = 0
        for _, parent in self._servers.values():
            for process in (parent, *parent.children(recursive=True)):
                with suppress(psutil.NoSuchProcess):
                    held += process.memory_full_info().pss
        self.peak_bytes = max(self.peak_bytes, held)
        assert held < MAX_MEMORY_BYTES
        await asyncio.sleep(0.5)

    async def _stand_by(self, clients, expected):
        for client in clients:
            for options, text in zip(BYSTANDER, expected, strict=True):
                assert await self._text_once_admitted(client, options) == text
                self.bystander_replies += 1

    async def _text_once_admitted(self, client, options):
        """Two requests of 128 choices fill the limit on grammars, until their clients hang up."""
        deadline = time.monotonic() + 2 * PATIENCE_SECONDS
        while True:
            try:
                return await _streamed_text(client, options)
            except openai.RateLimitError:
                if time.monotonic() > deadline:
                    raise
                self.bystander_refusals += 1
                await asyncio.sleep(1)

    async def _send(self, http, number, request):
        path, body = request
        relayed = path.startswith(messages.PREFIX)
        server = "gateway" if number % 2 and not relayed else "master"
        server = POOLING[path][1] if path in POOLING else server
        outcomes, url = self.outcomes["relay" if relayed else server], self._servers[server].url
        try:
            async with (
                asyncio.timeout(PATIENCE_SECONDS),
                http.post(url + path, data=body) as response,
            ):
                status, data = response.status, await response.read()
        except TimeoutError:
            outcomes["hung up"] += 1
            return
        error = _relay_error(status, data) if relayed else _error(data.decode())
        refusals = (400, 409, 413, 429) if relayed else (400, 413, 429)
        if status not in refusals and (error or status != 200):
            assert "schema" in str(error), (
                f"request {number} got {status} from the {server}: {error}"
            )
            status = "failed while replying"
        outcomes[status] += 1


def _error(text):
    last = text.rstrip().rpartition("\n")[2].removeprefix("data: ")
    event = {} if last == "[DONE]" else json.loads(last)
    if isinstance(event, list):  # A ranking in the form of TEI.
        return None
    return (event["response"] if event.get("type") == "response.failed" else event).get("error")


def _relay_error(status, data):
    if status != 200:
        return msgspec.json.decode(data, type=messages.Failure)
    opened, *frames = messages.take_frames(rest := bytearray(data))
    assert not rest
    if isinstance(frames[-1], messages.Failed):
        return frames[-1].failure
    finished = sum(bool(frame.finish_reason) for frame in frames)
    return None if finished == len(opened.prompt_tokens) else "a choice did not finish"


async def _streamed_text(client, options):
    chat = [{"role": "user", "content": "Tell me a story."}]
    stream = await client.chat.completions.create(
        model="any", messages=chat, max_tokens=48, seed=7, temperature=1, stream=True, **options
    )
    return "".join([chunk.choices[0].delta.content or "" async for chunk in stream])


async def fuzz(folder, seed, goes_on, pooling=False):
    """Runs for as long as `goes_on(fuzzer, seconds)` holds."""
    with served(folder, pooling) as servers:
        fuzzer = Fuzzer(servers, seed)
        try:
            await fuzzer.run(goes_on)
        finally:
            log = (folder / "log").read_text()
            print(log[-4000:], file=sys.stderr)
    assert "Traceback" not in log and "The route broke" not in log
    return fuzzer


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        done = asyncio.run(
            fuzz(Path(name), given.seed, lambda _, spent: spent < given.seconds, pooling=True)
        )
    for target, outcomes in done.outcomes.items():
        print(f"{outcomes.total():,} requests to the {target}: {dict(outcomes)}.")
    print(f"All {done.bystander_replies:,} replies to the bystander were equal.")
    print(f"It got 429 and tried again {done.bystander_refusals:,} times.")
    print(f"The servers' processes took at most {done.peak_bytes >> 20:,} MiB together.")
