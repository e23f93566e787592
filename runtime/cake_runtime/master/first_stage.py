"""The master's end of the link on which every batch enters the pipeline."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from cake_runtime.batch import Chunk
from cake_runtime.link.connection import Link
from cake_runtime.link.messages import MASTER, Cancel, Epoch, Forward, SendStamp


@dataclass(frozen=True)
class FirstStage:
    link: Link
    epoch: Epoch
    stages: Sequence[Link] = ()
    """The link to each stage's worker. It is empty if one is below `FeatureLevel.SPECULATION`."""

    def send_batch(self, batch_id: int, chunks: list[Chunk]) -> None:
        """The result comes back on the last stage's link, to `Route._handle_message`."""
        stamp = SendStamp(MASTER, time.time_ns()) if any(chunk.trace for chunk in chunks) else None
        self.link.send(Forward(self.epoch, batch_id, 0, chunks, stamp=stamp))

    def cancel(self, batch_ids: list[int]) -> None:
        """A result may still come for each."""
        for link in self.stages:
            link.send(Cancel(self.epoch, batch_ids))
