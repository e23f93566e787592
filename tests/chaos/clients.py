"""Clients that keep sending the same requests, and compare each reply with the undisturbed one."""

import asyncio
import itertools
from contextlib import asynccontextmanager

from tests.runtime.gateway.outputs import output_of

CLIENTS = 12


class Clients:
    def __init__(self, http, cases):
        """Each case is a path, a body and the undisturbed output."""
        self._http, self._cases = http, itertools.cycle(cases)
        self.finished = self.finished_after_fault = self.dropped = 0
        self._open = {}
        """Whether a fault has begun during each open request."""
        self._stopping = False

    @asynccontextmanager
    async def sending(self):
        """A request that fails, or a reply that differs, ends the block with its error."""
        async with asyncio.TaskGroup() as tasks:
            for _ in range(CLIENTS):
                tasks.create_task(self._keep_sending())
            yield
            self._stopping = True

    def record_fault(self):
        self._open = dict.fromkeys(self._open, True)

    def drop(self, random):
        for request in random.sample([*self._open], min(2, len(self._open))):
            request.cancel()

    async def _keep_sending(self):
        while not self._stopping:
            path, body, undisturbed = next(self._cases)
            request = asyncio.create_task(output_of(self._http, path, body))
            self._open[request] = False
            try:
                await asyncio.wait([request])
            finally:
                request.cancel()
            met_fault = self._open.pop(request)
            if request.cancelled():
                self.dropped += 1
                continue
            output = request.result()
            assert output == undisturbed, f"{path} {body} gave\n{output}\nand not\n{undisturbed}"
            self.finished += 1
            self.finished_after_fault += met_fault
