"""Sends seeded random schemas, patterns and bodies to `cake serve`, under a cap on memory.

The server must stay up and explain every refusal, and a bystander's streams must not change.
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
from contextlib import contextmanager, suppress
from pathlib import Path

import aiohttp
import openai
import psutil
from huggingface_hub import snapshot_download

from cake_runtime.serving import address_of, listen
from tests.fuzz import inputs
from tests.runtime.api.costly import formatted
from tests.runtime.conftest import SMOLLM
from tests.runtime.tiny import tiny_model

CLIENTS = 4
MAX_MEMORY_BYTES = 3 << 30
"""The kernel holds each process to this, and the run fails if the processes' sum passes it."""
PATIENCE_SECONDS = 10
"""A client then hangs up, since a costly schema may be slow for the client that sent it."""
BYSTANDER = [{}, formatted({"type": "array", "items": {"type": "boolean"}, "minItems": 20})]


@contextmanager
def served(folder):
    """Serves a tiny random model with a real tokenizer. Yields the URL and the process."""
    ends = {"bos_token_id": 1, "eos_token_id": 2}
    model = tiny_model("llama", vocab_size=49152, max_position_embeddings=4096, **ends)
    model.save_pretrained(folder)
    for file in Path(snapshot_download(SMOLLM, allow_patterns="*.json")).glob("tokenizer*.json"):
        shutil.copy(file, folder)
    with listen("127.0.0.1:0", "test") as listener:
        address = address_of(listener)
    command = [sys.executable, "-m", "cake_runtime", "serve", folder, "--device=cpu"]
    with (
        (folder / "log").open("w") as log,
        psutil.Popen([*command, "--api", address], stderr=log, stdout=subprocess.DEVNULL) as server,
    ):
        server.rlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
        try:
            yield f"http://{address}", server
        finally:
            server.kill()


class Fuzzer:
    def __init__(self, url, server, seed):
        self._url, self._server = url, server
        self._requests = (inputs.request(random.Random(f"{seed}/{n}")) for n in itertools.count())
        self.outcomes, self.bystander_replies, self.peak_bytes = Counter(), 0, 0

    async def run(self, goes_on):
        client = openai.AsyncOpenAI(base_url=f"{self._url}/v1", api_key="none", max_retries=0)
        async with aiohttp.ClientSession(self._url) as http, client:
            while not await self._is_ready(http):
                await asyncio.sleep(0.2)
            expected = [await _streamed_text(client, options) for options in BYSTANDER]
            numbered, started_at = enumerate(self._requests), time.monotonic()

            async def repeat(action):
                while goes_on(self, time.monotonic() - started_at):
                    await action()

            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(repeat(lambda: self._stand_by(client, expected)))
                tasks.create_task(repeat(lambda: self._watch(http)))
                for _ in range(CLIENTS):
                    tasks.create_task(repeat(lambda: self._send(http, *next(numbered))))

    async def _is_ready(self, http):
        assert self._server.poll() is None, "the server has died"
        with suppress(aiohttp.ClientConnectionError):
            async with http.get("/ready") as response:
                return response.ok
        return False

    async def _watch(self, http):
        assert await self._is_ready(http), "the route broke"
        held = 0
        for process in (self._server, *self._server.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                held += process.memory_full_info().pss
        self.peak_bytes = max(self.peak_bytes, held)
        assert held < MAX_MEMORY_BYTES
        await asyncio.sleep(0.5)

    async def _stand_by(self, client, expected):
        for options, text in zip(BYSTANDER, expected, strict=True):
            assert await _streamed_text(client, options) == text
            self.bystander_replies += 1

    async def _send(self, http, number, request):
        path, body = request
        try:
            async with asyncio.timeout(PATIENCE_SECONDS), http.post(path, data=body) as response:
                status, text = response.status, await response.text()
        except TimeoutError:
            self.outcomes["hung up"] += 1
            return
        last = text.rstrip().rpartition("\n")[2].removeprefix("data: ")
        event = {} if last == "[DONE]" else json.loads(last)
        error = (event["response"] if event.get("type") == "response.failed" else event).get(
            "error"
        )
        if status not in (400, 413, 429) and (error or status != 200):
            assert "schema" in str(error), f"request {number} got {status}: {error}"
            status = "failed while replying"
        self.outcomes[status] += 1


async def _streamed_text(client, options):
    messages = [{"role": "user", "content": "Tell me a story."}]
    stream = await client.chat.completions.create(
        model="any", messages=messages, max_tokens=48, seed=7, temperature=1, stream=True, **options
    )
    return "".join([chunk.choices[0].delta.content or "" async for chunk in stream])


async def fuzz(folder, seed, goes_on):
    """Runs for as long as `goes_on(fuzzer, seconds)` holds."""
    with served(folder) as (url, server):
        fuzzer = Fuzzer(url, server, seed)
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
        done = asyncio.run(fuzz(Path(name), given.seed, lambda _, spent: spent < given.seconds))
    print(f"{done.outcomes.total():,} requests: {dict(done.outcomes)}.")
    print(f"All {done.bystander_replies:,} replies to the bystander were equal.")
    print(f"The server's processes took at most {done.peak_bytes >> 20:,} MiB together.")
