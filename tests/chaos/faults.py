"""The kinds of fault, and how often each occurs."""

import asyncio
import os
import signal

from cake_runtime.gateway.backend import SILENCE_SECONDS
from tests.chaos.fleet import HEARTBEAT_SECONDS, PATIENCE_SECONDS
from tests.chaos.workload import LAYERS
from tests.runtime.rig import until

PIPELINE_FAULTS = {
    "kill worker": 125,
    "freeze worker": 125,
    "cut link": 125,
    "reset link": 125,
    "kill draft": 30,
    "freeze draft": 30,
    "drop clients": 130,
    "new split": 130,
}
MASTER_FAULTS = {
    "kill master": 60,
    "kill both masters": 20,
    "terminate master": 20,
    "terminate master without drain": 20,
    "freeze master briefly": 45,
    "freeze master for long": 15,
}
"""The numbers are those of a run of 1,000 faults."""
LOSSES_OF_A_MASTER = [
    *("kill master", "kill both masters"),
    *("terminate master without drain", "freeze master for long"),
]
"""After these, the gateway must resume the master's requests."""

_OUTAGES = [0.3 * HEARTBEAT_SECONDS, 2 * HEARTBEAT_SECONDS]
"""The shorter stays below the heartbeat's timeout, and the longer exceeds it."""
_MISSED_POLL_SECONDS = 3.5
"""A freeze in which the gateway stops sending new requests, but waits for the open ones."""


def schedule(count, random):
    """Every kind occurs once, and the rest in proportion."""
    weights = PIPELINE_FAULTS | MASTER_FAULTS
    ranked = sorted((n / weight, kind) for kind, weight in weights.items() for n in range(count))
    return random.sample([kind for _, kind in ranked[:count]], count)


async def inject(kind, replica, storm, random):
    """Returns when the fault has ended, which is before the replica has recovered."""
    worker, master = random.choice([*replica.workers.values()]), replica.master
    worker = replica.draft if kind.endswith("draft") else worker
    match kind:
        case "kill worker" | "kill draft":
            worker.kill()
            worker.start()
        case "freeze worker" | "freeze draft":
            await _freeze(worker, random.choice(_OUTAGES))
        case "cut link":
            worker.wire.cut()
            await asyncio.sleep(random.choice(_OUTAGES))
            worker.wire.restore()
        case "reset link":
            worker.wire.reset()
        case "drop clients":
            storm.clients.drop(random)
        case "new split":
            replica.write_split(random.choices([*replica.workers], k=LAYERS))
        case "kill master":
            _kill([master])
        case "kill both masters":
            _kill([each.master for each in storm.replicas])
        case "terminate master":
            await _terminate(master, [signal.SIGTERM])
        case "terminate master without drain":
            # A second signal ends the drain. The kernel would merge two equal ones.
            await _terminate(master, [signal.SIGTERM, signal.SIGINT])
        case "freeze master briefly":
            await _freeze(master, random.choice([*_OUTAGES, _MISSED_POLL_SECONDS]))
        case "freeze master for long":
            await _freeze(master, SILENCE_SECONDS + _MISSED_POLL_SECONDS)
        case _:
            raise ValueError(kind)


async def _freeze(target, seconds):
    os.kill(target.process.pid, signal.SIGSTOP)
    await asyncio.sleep(seconds)
    os.kill(target.process.pid, signal.SIGCONT)


def _kill(masters):
    # A request that resumed at the second master just before its death would be blamed for both.
    for master in masters:
        os.kill(master.process.pid, signal.SIGSTOP)
    for master in masters:
        master.kill()
    for master in masters:
        master.start()


async def _terminate(master, signals):
    for number in signals:
        os.kill(master.process.pid, number)
    await until(lambda: not master.alive(), PATIENCE_SECONDS)
    assert master.process.exitcode == 0
    master.start()
