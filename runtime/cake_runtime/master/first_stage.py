"""The master's end of the link on which every batch enters the pipeline."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from cake_runtime.batch import Chunk
from cake_runtime.link.connection import Link
from cake_runtime.link.deltas import DeltaEncoder
from cake_runtime.link.messages import MASTER, Cancel, Epoch, Forward, SendStamp

FORGET_SECONDS = 2.0
"""The stages forget a request after one to two times this without a chunk, as when it has ended."""
_NO_BATCH = -1


@dataclass(frozen=True)
class FirstStage:
    link: Link
    epoch: Epoch
    stages: Sequence[Link] = ()
    """The link to each stage's worker. It is empty if one is below `FeatureLevel.SPECULATION`."""
    _encoder: DeltaEncoder = field(default_factory=DeltaEncoder, init=False, compare=False)
    _last_images: set[bytes] = field(default_factory=set, init=False, compare=False)

    def send_batch(self, batch_id: int, chunks: list[Chunk]) -> None:
        """The result comes back on the last stage's link, to `Route._handle_message`."""
        stamp = SendStamp(MASTER, time.time_ns()) if any(chunk.trace for chunk in chunks) else None
        whole, delta = ([], self._encoder.encode(chunks)) if self.stages else (chunks, None)
        images = self._images(chunks)
        self.link.send(
            Forward(self.epoch, batch_id, 0, whole, stamp=stamp, delta=delta, images=images)
        )

    def _images(self, chunks: list[Chunk]) -> dict[bytes, bytes]:
        """A large image overlaps several chunks, and is sent only with the first."""
        spans, kept = (image for chunk in chunks for image in chunk.images), self._last_images
        if images := {i.digest: b"" if i.digest in kept else i.data for i in spans}:
            kept.clear()
            kept.update(images)
        return images

    def cancel(self, batch_ids: list[int]) -> None:
        """A result may still come for each."""
        for link in self.stages:
            link.send(Cancel(self.epoch, batch_ids))

    async def forget_idle_requests(self) -> None:
        """Runs for as long as the route does."""
        while True:
            await asyncio.sleep(FORGET_SECONDS)
            if delta := self._encoder.forget_idle():
                self.link.send(Forward(self.epoch, _NO_BATCH, 0, [], delta=delta, dropped=True))
