"""One pipeline of the storm: a master process, three worker processes, and one for the draft."""

import asyncio
from contextlib import AsyncExitStack

from cake_planner.layers import LayerRange
from cake_planner.schema.topology import WorkerEntry, render_topology
from tests.chaos.fleet import PATIENCE_SECONDS, MasterProcess, WorkerProcess
from tests.chaos.workload import CONTEXT
from tests.runtime.rig import KEY

BUSY_REQUESTS = 3


class Replica(AsyncExitStack):
    def __init__(self, model, draft, folder, concurrency):
        super().__init__()
        self._model, self._folder, self._concurrency = model, folder, concurrency
        self._draft_model, self._topology = draft, folder / "topology.yml"

    async def __aenter__(self):
        self._folder.mkdir()
        self.workers = {
            name: await self.enter_async_context(WorkerProcess(str(self._model))) for name in "abc"
        }
        draft = WorkerProcess(str(self._model), str(self._draft_model))
        self.draft = await self.enter_async_context(draft)
        self.draft.kill()  # The undisturbed replies are made without it.
        self.write_split("aabbcc")
        arguments = [
            *(f"--model={self._model}", f"--topology={self._topology}", f"--cluster-key={KEY}"),
            *(f"--context={CONTEXT}", f"--concurrency={self._concurrency}", "--device=cpu"),
            f"--drain-seconds={PATIENCE_SECONDS}",
            f"--draft={self._draft_model}",
        ]
        master = MasterProcess(arguments, self._folder / "master.log")
        self.master = await self.enter_async_context(master)
        return self

    def write_split(self, owners):
        """`owners` names the worker of each layer."""
        entries = [
            WorkerEntry(
                name,
                worker.wire.host,
                tuple(LayerRange(n, n) for n, owner in enumerate(owners) if owner == name),
            )
            for name, worker in self.workers.items()
        ]
        entries.append(WorkerEntry("d", self.draft.wire.host, (), draft=True))
        new = self._topology.with_suffix(".new")
        new.write_text(render_topology(entries))
        new.replace(self._topology)

    async def start_draft(self):
        self.draft.start()
        await self.master.until(lambda status: status.draft.state == "ready")

    def pids(self):
        return [each.process.pid for each in (self.master, *self.workers.values(), self.draft)]

    async def until_ready(self):
        await self.master.until(lambda status: status.state == "ready")

    async def until_busy(self):
        """Returns how many requests are open here."""
        status = await self.master.until(
            lambda s: s.state == "ready" and s.running and s.open >= BUSY_REQUESTS
        )
        return status.open

    async def until_generated(self, tokens):
        """Waits until one master process has generated this many more tokens."""
        least = await self._generated()
        async with asyncio.timeout(PATIENCE_SECONDS):
            while (now := await self._generated()) < least + tokens:
                least = min(least, now)  # A new process counts from 0.
                await asyncio.sleep(0.1)

    async def until_all_blocks_free(self):
        await self.master.until(
            lambda status: all(
                s.free_kv_blocks == s.kv_blocks > 0 == s.running + s.waiting + s.open
                for s in (status, status.draft)
            )
        )

    async def _generated(self):
        return (await self.master.counter("cake_tokens_total", "gen_ai_token_type"))["output"]
