"""The inputs of one request for embeddings or scores, and their results so far. Pure."""

from bisect import bisect_right, insort
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cake_planner.model.shape import PoolingShape
from cake_runtime.batch import Chunk
from cake_runtime.master.request import FinishReason


class PoolingInput(NamedTuple):
    tokens: Sequence[int]
    second_segment: int = 0
    """See `Chunk.second_segment`."""


class PoolingJob:
    def __init__(self, inputs: Sequence[PoolingInput], shape: PoolingShape) -> None:
        self.inputs = inputs
        self.vectors = np.empty((len(inputs), shape.dimensions), np.float32)
        self.finish: FinishReason | None = None
        self.error, self.error_reason = "", "GenerationFailed"
        self._lengths = [len(each.tokens) for each in inputs]
        self.tokens, self.longest = sum(self._lengths), max(self._lengths)
        self.sent = self.computed = 0
        """The tokens of the inputs that have been taken, and of those that are done."""
        self.pending = sorted(range(len(inputs)), key=self._lengths.__getitem__)
        """The indices of the inputs that have not been taken, shortest first."""
        # A score comes whole, from a head that follows the pooling.
        self._mode = shape.mode if shape.task == "embed" else "lasttoken"

    def take(self, room: int) -> int | None:
        """Takes the longest input of at most `room` tokens, which leaves batches nearly full."""
        if not (fitting := bisect_right(self.pending, room, key=self._lengths.__getitem__)):
            return None
        index = self.pending.pop(fitting - 1)
        self.sent += self._lengths[index]
        return index

    def put_back(self, index: int) -> None:
        self.sent -= self._lengths[index]
        insort(self.pending, index, key=self._lengths.__getitem__)

    def record(self, index: int, chunk: Chunk, data: bytes) -> None:
        """Takes the results of an input's chunks in order. A replay begins again at position 0."""
        row, mode = self.vectors[index], self._mode
        if mode in ("mean", "max") or (chunk.start == 0 if mode == "cls" else chunk.samples):
            if len(data) != row.nbytes:
                raise ValueError("the last stage sent a vector of the wrong length")
            vector = np.frombuffer(data, np.float32)
            if chunk.start and mode != "lasttoken":
                vector = row + vector if mode == "mean" else np.maximum(row, vector)
            row[:] = vector
        if chunk.samples:
            if mode == "mean":
                row /= chunk.end
            self.computed += chunk.end
