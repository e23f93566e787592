"""Clusters on one machine: a topology file, and two workers that act as hosts of one core."""

import os
import secrets
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from pathlib import Path

from benchmarks.delayed_link import delayed
from benchmarks.server import Server, cake, free_address, wait_for
from cake_planner.layers import LayerRange
from cake_planner.model.checkpoint import read_folder
from cake_planner.model.shape import ModelShape, model_shape
from cake_planner.schema.topology import WorkerEntry, render_topology


def even_split(shape: ModelShape, stages: int) -> list[LayerRange]:
    ends = (shape.layer_count * index // stages for index in range(stages + 1))
    return [LayerRange(first, end - 1) for first, end in pairwise(ends)]


@contextmanager
def topology_file(workers: Sequence[WorkerEntry]) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "topology.yml")
        file.write_text(render_topology(workers))
        yield file


def master_of(folder: Path, topology: Path) -> tuple[object, ...]:
    return "master", "--model", folder, "--topology", topology


def pinned(host: int) -> tuple[object, ...]:
    """The start of a command that runs on the core of host 0 or host 1."""
    cores = sorted(os.sched_getaffinity(0))
    if len(cores) < 2:
        raise RuntimeError("this benchmark needs two cores")
    # Neighbouring numbers may be two hardware threads of one core.
    return "taskset", "--cpu-list", (cores[0], cores[-1])[host]


@contextmanager
def on_two_hosts(
    folder: Path, *flags: object, link_delay: float = 0, draft_host: int = 0
) -> Iterator[Server]:
    """Host 0 has the master and the first half of the layers.

    Host 1 has the other half, across the link.
    """
    key, workers = secrets.token_hex(), []
    with ExitStack() as stack:
        for host, layers in enumerate(even_split(model_shape(read_folder(folder)), 2)):
            address, probes = free_address(), free_address()
            worker = "worker", "--model", folder, "--device", "cpu", "--no-discovery"
            addresses = "--address", address, "--probe-address", probes
            process = stack.enter_context(cake(*worker, *addresses, launcher=_on(host), key=key))
            wait_for(f"http://{probes}/health", process)
            if host and link_delay:
                address = stack.enter_context(delayed(address, link_delay))
            has_draft = "--draft" in flags and host == draft_host
            workers.append(WorkerEntry(f"host-{host}", address, (layers,), draft=has_draft))
        master = master_of(folder, stack.enter_context(topology_file(workers)))
        yield stack.enter_context(Server.running(folder, *master, *flags, launcher=_on(0), key=key))


def _on(host: int) -> tuple[object, ...]:
    """The master takes the processors under one host name for one device."""
    named = "sh", "-c", f'hostname host-{host} && exec "$@"', "sh"
    return *pinned(host), "unshare", "--user", "--map-root-user", "--uts", *named
