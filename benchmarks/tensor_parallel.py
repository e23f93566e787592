"""One stream on two ranks with a core each, against one rank on one core."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from unittest import mock

import psutil

from benchmarks.rows import Row, best_of
from benchmarks.server import BARE, Server
from benchmarks.speed import served


def tensor_parallel() -> Iterator[Row]:
    cores = sorted(os.sched_getaffinity(0))
    if len(cores) < 2:
        print("| Two ranks with a core each | unmeasured: there is only one core | | | | |")
        return
    with _pinned(cores[:2]) as two, _pinned(cores[:1]) as one:
        ours, theirs = best_of(*(partial(server.decode, 1) for server in (two, one)))
    yield Row("Two ranks with a core each, one stream", ours, "one rank", theirs, at_least=1.5)


@contextmanager
def _pinned(cores: list[int]) -> Iterator[Server]:
    """Serves with a rank of one thread on each core. The master may run on any core."""
    others = set(psutil.Process().children())
    with (
        mock.patch.dict(os.environ, OMP_NUM_THREADS="1", MKL_NUM_THREADS="1"),
        served(*BARE, "--tensor-parallel", len(cores)) as server,
    ):
        (master,) = set(psutil.Process().children()) - others
        (worker,) = (child for child in master.children() if "worker" in child.cmdline())
        for rank, core in zip([worker, *worker.children()], cores, strict=True):
            for thread in rank.threads():
                os.sched_setaffinity(thread.id, {core})
        yield server
