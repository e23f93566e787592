"""Runs a `cake serve` for one `cake chat MODEL`. The server exits whenever the chat does."""

import os
import re
import secrets
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from cake_planner.errors import CakeError
from cake_runtime.cli.client import ChatClient
from cake_telemetry.settings import grace_seconds

SERVE_COMMAND = sys.executable, "-P", "-m", "cake_runtime", "serve", "--exit-with-parent"


@contextmanager
def private_server(arguments: list[str]) -> Iterator[ChatClient]:
    grace = grace_seconds(os.environ)
    key = secrets.token_hex()  # Other users of this machine can reach loopback.
    # A new session keeps Ctrl-C, which stops a reply, from reaching the server.
    with subprocess.Popen(
        [*SERVE_COMMAND, *arguments],
        env=os.environ | {"CAKE_API": "127.0.0.1:0", "CAKE_API_KEY": key},
        stdin=subprocess.PIPE,
        stdout=sys.stderr,
        stderr=subprocess.PIPE,
        start_new_session=True,
    ) as server:
        assert server.stderr
        # Duplicates the descriptor, because the thread below may still read after this block ends.
        log = os.fdopen(os.dup(server.stderr.fileno()), errors="replace")
        try:
            url = _wait_until_ready(log)
            threading.Thread(target=sys.stderr.writelines, args=[log], daemon=True).start()
            yield ChatClient(url, key)
        finally:
            if grace:
                server.terminate()
                with suppress(subprocess.TimeoutExpired):
                    server.wait(grace)
            server.kill()  # Its workers exit with it.


def _wait_until_ready(log: Iterator[str]) -> str:
    for line in log:
        if ready := re.search(r" Ready at (http://\S+): ", line):
            return ready[1]
        sys.stderr.write(line)
    raise CakeError("the model did not start; the cause is above")
