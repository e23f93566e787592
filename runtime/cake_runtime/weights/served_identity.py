"""The identity of the weights that a master serves, which it sends with every assignment."""

import asyncio
import hashlib
import json
import threading
from collections.abc import Collection, Mapping
from dataclasses import replace

from cake_planner.errors import CakeError
from cake_planner.model.checkpoint import Checkpoint
from cake_runtime.weights.fetch import OnProgress
from cake_runtime.weights.files import TensorFiles
from cake_runtime.weights.identity import (
    Identity,
    all_parts,
    model_digests,
    part_digests,
    spot_checks,
    spot_digest,
    spot_sample,
)


class ServedIdentity:
    """A digest never changes once it is known, so the master serves one model for its whole life.

    A folder is sampled at once. A Hub model is named by its commit, and is sampled only for a
    worker that has no commit to compare.
    """

    def __init__(self, model: str, checkpoint: Checkpoint) -> None:
        self._model = model
        self._files = TensorFiles(model, checkpoint)
        self._parts = all_parts(checkpoint)
        self.digests: Identity = model_digests(checkpoint)
        if not checkpoint.revision:
            self.digests |= self._sample(self._parts, lambda *_: None)
        known = json.dumps([checkpoint.revision, self.digests], sort_keys=True)
        self.fingerprint = hashlib.sha256(known.encode()).hexdigest()[:16]
        """Equal for masters of the same commit and variant, or of copies of the same folder."""

    def learn(self, loaded: Mapping[str, str]) -> None:
        """Holds later workers to the parts that a worker has loaded, if they are not known yet."""
        self.digests = {p: d for p, d in loaded.items() if p in self._parts} | self.digests

    async def cover(self, parts: Collection[str]) -> None:
        """Finds digests for these parts, for a worker that reads them from a folder."""
        if not (unknown := [p for p in parts if p in self._parts and p not in self.digests]):
            return
        cancelled = threading.Event()

        def stop_if_cancelled(*_: object) -> None:
            if cancelled.is_set():
                raise asyncio.CancelledError

        try:
            found = await asyncio.to_thread(self._sample, unknown, stop_if_cancelled)
        except CakeError as error:
            raise CakeError(
                f"its folder cannot be compared with {self._model}: {error}; or else give the "
                "master a copy of that folder as its model",
                error.reason,
            ) from None
        finally:
            cancelled.set()
        self.digests = found | self.digests

    def _sample(self, parts: Collection[str], progress: OnProgress) -> Identity:
        tensors = {name: t for part in parts for name, t in self._parts[part].items()}
        if self._files.in_whole_files(tensors.values()):
            self._files.fetch(tensors.values(), progress)
            return part_digests({p: self._parts[p] for p in parts}, self._files.read_samples)
        spots = {}
        for name in spot_checks(tensors):
            start, sample = tensors[name].start, spot_sample(tensors[name])
            spots[name] = replace(
                tensors[name], start=start + sample.start, end=start + sample.stop
            )
        self._files.fetch(spots.values(), progress)
        return {
            name: spot_digest(name, t, self._files.read_samples(t, [range(t.end - t.start)]))
            for name, t in spots.items()
        }
