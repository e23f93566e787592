"""Loads a stage's parts, on a CPU several at a time.

A slab is too small to keep every core busy, and faulting in its destination takes one core alone.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Executor, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import Any

import torch

from cake_runtime.model.malloc import return_freed_memory, reuse_freed_memory

_MAX_THREADS = 4
"""Each thread needs memory for its slabs, and takes turns at the interpreter's lock."""
_PARTS_PER_TRIM = 8
"""glibc keeps about 2 MiB of slabs for each layer, but what it returns must be faulted in again."""


def load_parts(
    load: Callable[[str], Any],
    names: Sequence[str],
    parts: dict[str, Any],
    before_each: Callable[[], None],
    device: torch.device,
) -> None:
    """Adds each part to `parts`. If a call raises, the parts that have begun still end first."""

    def add(name: str) -> None:
        with torch.inference_mode():
            parts[name] = load(name)

    threads = min(torch.get_num_threads(), _MAX_THREADS) if device.type == "cpu" else 1
    running: set[Future[None]] = set()
    reuse_freed_memory()
    with _pool(threads) as pool:
        for count, name in enumerate(names, 1):
            running = _wait_until_at_most(threads - 1, running)
            before_each()
            if count % _PARTS_PER_TRIM == 0:
                return_freed_memory()
            if pool:
                running.add(pool.submit(add, name))
            else:
                add(name)
        _wait_until_at_most(0, running)
    return_freed_memory()


def _wait_until_at_most(count: int, running: set[Future[None]]) -> set[Future[None]]:
    while len(running) > count:
        done, running = wait(running, return_when=FIRST_COMPLETED)
        for future in done:
            future.result()
    return running


@contextmanager
def _pool(threads: int) -> Iterator[Executor | None]:
    """Threads that share out the cores. A lone load stays on the caller's thread, and its GPU."""
    if threads == 1:
        yield None
        return
    cores = torch.get_num_threads()
    share = cores // threads
    try:
        with ThreadPoolExecutor(threads, "load", torch.set_num_threads, (share,)) as pool:
            yield pool
    finally:
        torch.set_num_threads(cores)  # The last call sets the default of every later thread.
