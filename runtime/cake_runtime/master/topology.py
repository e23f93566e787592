"""The master's topology: either a fixed list of workers, or a file that is watched for changes."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from cake_planner.errors import CakeError
from cake_planner.schema.master_status import MasterStatus, topology_digest
from cake_planner.schema.topology import (
    MAX_TOPOLOGY_CHARACTERS,
    WorkerEntry,
    fit_to_model,
    ordered_segments,
    parse_topology,
)

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.25


class Topology:
    def __init__(self, workers: list[WorkerEntry], digest: str = "") -> None:
        self.workers, self.digest = workers, digest
        self.draft_host: WorkerEntry | None = None
        """The worker that runs the draft model, if one is named. It need not be a stage."""
        self.changed = asyncio.Event()
        """The pipeline clears this event when it starts a route on the new workers."""

    def replace(self, workers: list[WorkerEntry], digest: str = "") -> None:
        self.workers, self.digest = workers, digest
        self.changed.set()

    async def watch(self, status: Callable[[], MasterStatus]) -> None:
        """Runs as long as the pipeline does. A subclass calls `replace` from here."""


class TopologyFile(Topology):
    def __init__(
        self, path: Path, layer_count: int, own: Callable[[], WorkerEntry] | None = None
    ) -> None:
        """`own` returns the worker on this host, which takes the layers that the file gives no
        worker."""
        super().__init__([])
        self._path = path
        self._layer_count = layer_count
        self._own = own
        self._seen = ""
        self._refresh()

    async def watch(self, status: Callable[[], MasterStatus]) -> None:
        last_error = ""
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            try:
                self._refresh()
            except CakeError as error:
                if str(error) != last_error:
                    log.warning("Keeping the previous split: %s", error)
                last_error = str(error)

    def _refresh(self) -> None:
        text = read_topology_text(self._path)
        if (digest := topology_digest(text)) in (self.digest, self._seen):
            return
        self._seen, workers = digest, parse_topology(text, warn=log.warning)
        hosts = [worker for worker in workers if worker.draft]
        if len(hosts) > 1:
            raise CakeError(
                f"the topology is not valid: {hosts[0].name} and {hosts[1].name} both have "
                "`draft`; give it to one",
                "InvalidTopology",
            )
        if any(worker.layers for worker in workers):
            workers = self._with_gaps_filled(workers)
        elif self._own:
            workers.append(self._own_entry(workers))
        self.draft_host = hosts[0] if hosts else None
        self.replace(workers, digest)

    def _with_gaps_filled(self, listed: list[WorkerEntry]) -> list[WorkerEntry]:
        fitted = fit_to_model(listed, self._layer_count)
        for warning in fitted.warnings:
            log.warning("%s", warning)
        workers = [worker for worker in fitted.workers if worker.layers]
        if fitted.gaps and self._own:
            gaps = ", ".join(map(str, fitted.gaps))
            log.info("No worker has the layers %s, so they run on this host", gaps)
            workers.append(replace(self._own_entry(listed), layers=fitted.gaps))
        ordered_segments(workers, self._layer_count)
        return workers

    def _own_entry(self, listed: list[WorkerEntry]) -> WorkerEntry:
        assert self._own
        own = self._own()
        own = replace(own, draft=own.draft and not any(worker.draft for worker in listed))
        clash = any(worker.name == own.name for worker in listed)
        return replace(own, name=f"{own.name}@{own.host}") if clash else own


def read_topology_text(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            return file.read(MAX_TOPOLOGY_CHARACTERS + 1)
    except OSError as error:
        raise CakeError(f"cannot read the topology {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise CakeError(f"the topology {path} is not UTF-8; save it as that") from None
