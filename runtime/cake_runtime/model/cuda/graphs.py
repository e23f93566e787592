"""Replays a decode step as one CUDA graph, instead of launching hundreds of kernels from Python.

A graph fixes shapes and addresses. So a batch is padded to the next bucket size and copied into
static buffers, from which the kernels read everything else about the batch.
"""

from array import array
from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from cake_runtime.batch import Chunk
from cake_runtime.model.backend import Segment
from cake_runtime.model.cuda.kernels.attention import SHORT_CHUNK
from cake_runtime.model.forward_batch import ForwardBatch, PackedBatch, staged

BUCKETS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128)
"""Batch sizes in tokens. A larger one gains little, and would outgrow the planned activations."""
TABLE_ENTRIES = 1 << 18
_COLUMNS = {
    **dict.fromkeys(("tokens", "positions", "sample_rows", "long_rope", "adapters"), (1, 0)),
    **dict.fromkeys(("state_slots", "slot_mapping", "window_slot_mapping"), (1, -1)),
    **dict.fromkeys(("spans", "window_spans"), (4, -1)),
}
"""Each tensor's numbers for one row, and its padding. A padding row belongs to no chunk."""

Work = Callable[[], object]
Record = Callable[[Work], Work]
"""Captures work that reads and writes only static buffers, and returns a function to replay it."""


class GraphRecorder:
    """Captures CUDA graphs. They can share a pool: they run in turn and keep no result in it."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)
        self._graphs: WeakSet[torch.cuda.CUDAGraph] = WeakSet()

    def __call__(self, work: Work) -> Work:
        # Run once first, because a capture can neither load a Triton kernel nor create a cuBLAS
        # handle.
        work()
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        # A pool is freed with its last graph, so take the pool from a live graph and never store
        # it.
        sibling = next(iter(self._graphs), None)
        pool = None if sibling is None else sibling.pool()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self._stream):
            # In the default mode, a CUDA call on any other thread could spoil the capture.
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            try:
                work()
            finally:
                graph.capture_end()
        self._graphs.add(graph)
        return graph.replay


class PaddedBatches:
    """One static buffer that holds a batch padded to any bucket.

    A write to it is queued, so it runs after any replay that reads the buffer.
    """

    def __init__(self, most_rows: int, device: torch.device, mrope: bool = False) -> None:
        """With `mrope`, every batch has `rope_positions`."""
        self._columns = _COLUMNS | ({"rope_positions": (3, 0)} if mrope else {})
        entries = sum(width for width, _ in self._columns.values()) * most_rows + TABLE_ENTRIES
        self._buffer = torch.zeros(entries, dtype=torch.int32, device=device)
        self._padding = {pad: self._buffer.new_full((4 * most_rows,), pad) for pad in (0, -1)}

    def blank(self, rows: int) -> ForwardBatch:
        """Returns an all-padding batch whose tensors are views that follow batches of `rows`."""
        self.upload(PackedBatch.of(()), rows)
        sizes = {name: width * rows for name, (width, _) in self._columns.items()}
        sizes["block_tables"] = TABLE_ENTRIES
        views: list[Any] = [*self._buffer[: sum(sizes.values())].split([*sizes.values()])]
        return ForwardBatch((), **dict(zip(sizes, views, strict=True)))

    def upload(self, batch: PackedBatch, rows: int) -> None:
        """Pads a batch on the host, and copies it in with one transfer."""
        given, numbers = batch.columns(), array("i")
        if "rope_positions" in self._columns and not given["rope_positions"]:
            given["rope_positions"].extend(p for p in given["positions"] for _ in range(3))
        for name, (width, pad) in self._columns.items():
            numbers += given[name]
            numbers.extend([pad] * (width * rows - len(given[name])))
        numbers += given["block_tables"]
        self._buffer[: len(numbers)].copy_(staged(numbers, self._buffer.device), non_blocking=True)

    def fill(self, batch: ForwardBatch, rows: int) -> None:
        """Copies in, with one kernel, a batch that is on the device already, as a rank's is."""
        windowed, pieces = batch.windowed, list[Tensor]()
        given = {name: getattr(batch, name) for name in self._columns}
        given |= {"window_slot_mapping": windowed.slot_mapping, "window_spans": windowed.spans}
        if "rope_positions" in given and batch.rope_positions is None:
            given["rope_positions"] = batch.positions[:, None].expand(-1, 3).flatten()
        for name, (width, pad) in self._columns.items():
            own = self._buffer[:0] if given[name] is None else given[name]
            pieces += own, self._padding[pad][: width * rows - len(own)]
        pieces.append(batch.block_tables)
        torch.cat(pieces, out=self._buffer[: sum(map(len, pieces))])


def bucket_for(batch: ForwardBatch, buckets: Sequence[int]) -> int | None:
    """Returns the smallest bucket that holds the batch, or None if no graph can run it."""
    is_text = batch.image_features is None and batch.last_keys is None
    fits = len(batch.block_tables) <= TABLE_ENTRIES
    return _bucket(batch.chunks, buckets) if is_text and fits else None


def _bucket(chunks: Sequence[Chunk], buckets: Sequence[int]) -> int | None:
    lengths = [len(chunk.tokens) for chunk in chunks]
    index = bisect_left(buckets, sum(lengths))
    return (
        buckets[index] if index < len(buckets) and max(lengths, default=0) <= SHORT_CHUNK else None
    )


class GraphedSegment:
    """A `Segment` that replays CUDA graphs. `inputs` and `outputs` fit the largest bucket."""

    def __init__(
        self,
        segment: Segment,
        inputs: Tensor,
        outputs: Tensor,
        gives_logits: bool,
        buckets: Sequence[int],
        record: Record,
        mrope: bool = False,
    ) -> None:
        self._segment, self._inputs, self._outputs = segment, inputs, outputs
        self._gives_logits, self._buckets = gives_logits, buckets
        self._batches = PaddedBatches(buckets[-1], inputs.device, mrope)
        # Capture the largest bucket first, so that the smaller ones reuse its memory.
        self._replays = {
            rows: record(partial(_run, segment, self._batches.blank(rows), inputs, outputs))
            for rows in reversed(buckets)
        }

    def __call__(self, batch: ForwardBatch, hidden: Tensor | None) -> Tensor:
        rows = bucket_for(batch, self._buckets)
        if rows is None:
            return self._segment(batch, hidden)
        self._batches.fill(batch, rows)
        results = len(batch.sample_rows if self._gives_logits else batch.tokens)
        return self._replay(rows, hidden)[:results]

    def replay(self, chunks: Sequence[Chunk], hidden: Tensor | None) -> Tensor | None:
        """Runs the chunks without building a `ForwardBatch`, for which an idle GPU would wait.

        Returns None if no graph can run them.
        """
        rows = _bucket(chunks, self._buckets)
        if rows is None or any(chunk.images for chunk in chunks):
            return None
        batch = PackedBatch.of(chunks)
        if batch.size_of("block_tables") > TABLE_ENTRIES:
            return None
        self._batches.upload(batch, rows)
        results = batch.size_of("sample_rows" if self._gives_logits else "tokens")
        return self._replay(rows, hidden)[:results]

    def _replay(self, rows: int, hidden: Tensor | None) -> Tensor:
        if hidden is not None:
            self._inputs[: len(hidden)].copy_(hidden, non_blocking=True)
        self._replays[rows]()
        return self._outputs


def _run(segment: Segment, batch: ForwardBatch, inputs: Tensor, outputs: Tensor) -> None:
    rows = len(batch.tokens)
    outputs[:rows] = segment(batch, inputs[:rows])
