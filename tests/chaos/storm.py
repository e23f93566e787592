"""Injects seeded faults under load, and checks that no request fails and no token is lost.

A gateway stands before two replicas of a tiny random model. Each is a master process, three
worker processes and one for a draft model, joined over TLS. Every reply must equal the one that a
master gave to the same request, without that model and before the faults began. Then memory use
must not grow over 10,000 requests.
"""

import argparse
import asyncio
import sys
import tempfile
import time
from collections import Counter
from contextlib import AsyncExitStack
from pathlib import Path
from random import Random

import psutil

from cake_planner.model.memory import MIB
from tests.chaos import faults, workload
from tests.chaos.clients import Clients
from tests.chaos.fleet import GatewayProcess
from tests.chaos.replica import Replica
from tests.runtime.gateway.outputs import output_of

MAX_GROWTH_BYTES = 4 * MIB
FAULTS_IN_A_ROW = 2
RECOVERY_TOKENS = 256
"""A replica generates this many after each row of faults. A request that is in flight at four
breaks of a route, with hardly a token between them, is rightly failed as their cause."""


class Storm(AsyncExitStack):
    def __init__(self, folder, seed):
        super().__init__()
        self._folder, self._random = folder, Random(seed)
        self.faults, self.met, self.resumed = Counter(), Counter(), Counter()
        """By kind: the faults, the requests open at their replicas, and the gateway's resumes."""
        self._master_fault = asyncio.Lock()
        self._drafts = Counter()
        """For each result, the most draft tokens that one master process has counted."""

    async def __aenter__(self):
        workload.save_models(model := self._folder / "model", draft := self._folder / "draft")
        # The first replica's KV cache is so small that its requests are often preempted.
        self.replicas = [
            await self.enter_async_context(Replica(model, draft, self._folder / name, concurrency))
            for name, concurrency in [("small", 1), ("large", 8)]
        ]
        backends = [f"--backend={replica.master.url}" for replica in self.replicas]
        gateway = GatewayProcess(backends, self._folder / "gateway.log")
        self.gateway = await self.enter_async_context(gateway)
        self.push(self._check_logs)
        return self

    async def run_faults(self, count):
        self.clients = Clients(self.gateway.http, await self._undisturbed_cases())
        for replica in self.replicas:
            await replica.start_draft()
        kinds = iter(faults.schedule(count, self._random))
        async with self.clients.sending(), asyncio.TaskGroup() as tasks:
            for replica in self.replicas:
                tasks.create_task(self._disturb(replica, kinds, Random(self._random.random())))
        for replica in self.replicas:
            await replica.until_all_blocks_free()
        await self.gateway.until(lambda s: s.models[0].open == s.models[0].resuming == 0)
        await self._report()
        self._check_counts()

    async def memory_growth(self, requests):
        """Returns the growth of the gateway, a master and its workers.

        The warm-up is as long, since glibc's heap grows by some MiB before it reuses its gaps.
        """
        replica, other = self.replicas
        await other.aclose()  # So that one master gets all the requests.
        pids = [self.gateway.process.pid, *replica.pids()]

        async def sizes_after(count):
            for _ in range(count // 20):
                batch = [workload.short_request(self._random) for _ in range(20)]
                await asyncio.gather(*(output_of(self.gateway.http, *each) for each in batch))
            return [*map(_anonymous_bytes, pids)]

        warm = await sizes_after(requests)
        return [now - then for now, then in zip(await sizes_after(requests), warm, strict=True)]

    async def _undisturbed_cases(self):
        for replica in self.replicas:
            await replica.until_ready()
        await self.gateway.until(lambda s: s.models and s.models[0].ready_backends == 2)
        requests, http = workload.long_requests(self._random), self.replicas[1].master.http
        self._random.shuffle(requests)
        outputs = await asyncio.gather(*(output_of(http, *request) for request in requests))
        return [(*request, output) for request, output in zip(requests, outputs, strict=True)]

    async def _disturb(self, replica, kinds, random):
        for number, kind in enumerate(kinds):
            if number % FAULTS_IN_A_ROW == 0:
                await replica.until_generated(RECOVERY_TOKENS)
            if kind in faults.MASTER_FAULTS:
                await self._inject_at_master(kind, replica, random)
            else:
                await self._inject(kind, replica, random)

    async def _inject_at_master(self, kind, replica, random):
        """One at a time, since a request that two masters crash on is failed as their cause."""
        async with self._master_fault:
            before = sum((await self.gateway.resumes()).values())
            await self._inject(kind, replica, random)
            await replica.until_ready()
            await self.gateway.until(lambda status: not status.models[0].resuming)
            self.resumed[kind] += sum((await self.gateway.resumes()).values()) - before

    async def _inject(self, kind, replica, random):
        await replica.until_busy()
        await asyncio.sleep(random.uniform(0, 0.15))
        met = await replica.until_busy()
        self._drafts |= await replica.master.counter("cake_draft_tokens_total", "result")
        self.met[kind] += met
        self.faults[kind] += 1
        if self.faults.total() % 100 == 0:
            print(f"{self.faults.total()} faults, {self.clients.finished} replies", flush=True)
        self.clients.record_fault()
        await faults.inject(kind, replica, self, random)

    async def _report(self):
        clients = self.clients
        print(f"{'Fault':32}{'Times':>6}{'Requests met':>14}{'Resumes':>9}")
        for kind in faults.PIPELINE_FAULTS | faults.MASTER_FAULTS:
            print(f"{kind:32}{self.faults[kind]:6}{self.met[kind]:14}{self.resumed[kind]:9}")
        print(f"The gateway's resumes, by cause: {await self.gateway.resumes()}.")
        print(f"The most draft tokens in one master's life: {dict(self._drafts)}.")
        print(f"All {clients.finished:,} replies equal the undisturbed ones, and none failed.")
        print(f"{clients.finished_after_fault:,} of them were open when a fault began.")
        print(f"Clients dropped {clients.dropped:,} more. Every block is free.", flush=True)

    def _check_counts(self):
        """A storm whose faults missed the requests would prove nothing."""
        count = self.faults.total()
        assert self._drafts["accepted"] > self._drafts["rejected"] > 0
        assert self.clients.finished >= count
        assert self.clients.finished_after_fault >= count
        for kind in faults.LOSSES_OF_A_MASTER:
            assert self.resumed[kind] >= self.faults[kind], kind

    def _check_logs(self, error, *_):
        logs = {path: path.read_text() for path in self._folder.rglob("*.log")}
        faulty = [path for path, text in logs.items() if "Traceback" in text]
        for path in logs if error else faulty:
            start = logs[path].find("Traceback") if path in faulty else -3000
            print(f"{path}:\n{logs[path][start:][:6000]}", file=sys.stderr)
        assert error or not faulty


def _anonymous_bytes(pid):
    """The RSS without pages of files, which the kernel may drop, and so hide a leak."""
    memory = psutil.Process(pid).memory_info()
    return memory.rss - memory.shared


async def main(faults, seed, requests):
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        async with Storm(Path(folder), seed) as storm:
            await storm.run_faults(faults)
            print(f"The faults took {time.monotonic() - began:.0f} s.", flush=True)
            growth = await storm.memory_growth(requests)
    sizes = ", ".join(f"{size / MIB:+.1f}" for size in growth)
    print(f"Over {requests:,} requests, the gateway, a master and its workers grew by {sizes} MiB.")
    assert max(growth) < MAX_GROWTH_BYTES


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--requests", type=int, default=10_000)
    asyncio.run(main(**vars(parser.parse_args())))
