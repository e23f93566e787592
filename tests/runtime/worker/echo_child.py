"""A worker's child process that starts without torch, and sends each message back.

The file that ECHO_CHILD names says what it does at its start: `wait`, `crash`, `refuse` or nothing.
"""

import os
import time
from pathlib import Path

from aiohttp import web

from cake_planner.errors import CakeError
from cake_runtime.cli import worker_child
from cake_runtime.link import connection
from cake_runtime.link.messages import DeviceReport, WorkerFailure
from cake_runtime.serving import serving


class EchoServer:
    is_idle, links, left_at = False, 0, 0.0

    def busy(self):
        return self.links > 0

    def seconds_without_master(self):
        return 0 if self.links else time.monotonic() - self.left_at

    def serving_privately(self, listener):
        app = web.Application()
        app.router.add_get("/link/v1/{side}", self.echo)
        return serving(app, listener)

    async def echo(self, request):
        self.links += 1
        try:
            async with connection.accept(request) as link:
                while not isinstance(message := await link.receive(), WorkerFailure):
                    link.send(message)
                link.send(message)
        except connection.LinkLost:
            pass
        finally:
            self.links, self.left_at = self.links - 1, time.monotonic()
        return link.socket


def open_server(spec):
    while (order := Path(os.environ["ECHO_CHILD"]).read_text()) == "wait":
        time.sleep(0.02)
    if order == "crash":
        os._exit(3)
    if order == "refuse":
        raise CakeError("there is no such GPU", "NoGPU")
    return EchoServer(), DeviceReport(spec.ranks[0], "gpu", "Echo", 1, 1)


print("what a library prints on import", flush=True)
worker_child._open_server = open_server
worker_child.main()
