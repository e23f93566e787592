"""Replays a decode step as one CUDA graph, instead of launching hundreds of kernels from Python.

A graph fixes shapes and addresses. So a batch is padded to the next bucket size and copied into
static buffers, from which the kernels read everything else about the batch.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from cake_runtime.model.backend import Segment
from cake_runtime.model.cuda.kernels.attention import SHORT_CHUNK
from cake_runtime.model.forward_batch import ForwardBatch

BUCKETS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128)
"""Batch sizes in tokens. A larger one gains little, and would outgrow the planned activations."""
TABLE_ENTRIES = 1 << 18
_ROW_ENTRIES = 19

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

    A padding row has token 0, no adapter and KV cache slot -1, and belongs to no chunk. A padding
    span is all -1, and so is its state slot.
    """

    def __init__(self, most_rows: int, device: torch.device, mrope: bool = False) -> None:
        """With `mrope`, every batch has `rope_positions`."""
        self._axes = 3 * mrope
        self._buffer = torch.zeros(
            _ROW_ENTRIES * most_rows + TABLE_ENTRIES, dtype=torch.int32, device=device
        )
        self._zeros = self._buffer.new_zeros(3 * most_rows)
        self._minus_ones = self._buffer.new_full((4 * most_rows,), -1)

    def blank(self, rows: int) -> ForwardBatch:
        """Returns an all-padding batch whose tensors are views that `fill` updates for `rows`."""
        empty: list[Any] = [self._zeros[:0]] * 7
        self.fill(ForwardBatch((), *empty), rows)
        sizes = dict.fromkeys(("state_slots", "tokens", "positions"), rows)
        sizes |= {"slot_mapping": rows, "sample_rows": rows, "spans": 4 * rows, "long_rope": rows}
        sizes |= {"window_slot_mapping": rows, "window_spans": 4 * rows}
        sizes |= {"adapters": rows} | ({"rope_positions": self._axes * rows} if self._axes else {})
        sizes |= {"block_tables": TABLE_ENTRIES}
        views: list[Any] = [*self._buffer[: sum(sizes.values())].split([*sizes.values()])]
        return ForwardBatch((), **dict(zip(sizes, views, strict=True)))

    def fill(self, batch: ForwardBatch, rows: int) -> None:
        """Copies a batch in with one kernel, which runs after any replay that reads the buffer."""
        padding, windowed = rows - len(batch.tokens), batch.windowed
        state_slots = self._zeros[:0] if batch.state_slots is None else batch.state_slots
        adapters = self._zeros[:0] if batch.adapters is None else batch.adapters
        pieces = (
            *(state_slots, self._minus_ones[: rows - len(state_slots)]),
            *(batch.tokens, self._zeros[:padding]),
            *(batch.positions, self._zeros[:padding]),
            *(batch.slot_mapping, self._minus_ones[:padding]),
            *(batch.sample_rows, self._zeros[: rows - len(batch.sample_rows)]),
            *(batch.spans, self._minus_ones[: 4 * rows - len(batch.spans)]),
            *(batch.long_rope_rows, self._zeros[:padding]),
            *(windowed.slot_mapping, self._minus_ones[:padding]),
            *(windowed.spans, self._minus_ones[: 4 * rows - len(batch.spans)]),
            *(adapters, self._zeros[: rows - len(adapters)]),
            *((_rope_positions(batch), self._zeros[: 3 * padding]) if self._axes else ()),
            batch.block_tables,
        )
        torch.cat(pieces, out=self._buffer[: sum(map(len, pieces))])


def _rope_positions(batch: ForwardBatch) -> Tensor:
    given = batch.rope_positions
    return batch.positions[:, None].expand(-1, 3).flatten() if given is None else given


def bucket_for(batch: ForwardBatch, buckets: Sequence[int]) -> int | None:
    """Returns the smallest bucket that holds the batch, or None if no graph can run it."""
    index = bisect_left(buckets, len(batch.tokens))
    decodes = all(len(chunk.tokens) <= SHORT_CHUNK for chunk in batch.chunks)
    fits = index < len(buckets) and len(batch.block_tables) <= TABLE_ENTRIES
    is_text = batch.image_features is None and batch.last_keys is None
    return buckets[index] if decodes and fits and is_text else None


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
        if hidden is not None:
            self._inputs[: len(hidden)] = hidden
        self._replays[rows]()
        return self._outputs[: len(batch.sample_rows if self._gives_logits else batch.tokens)]


def _run(segment: Segment, batch: ForwardBatch, inputs: Tensor, outputs: Tensor) -> None:
    rows = len(batch.tokens)
    outputs[:rows] = segment(batch, inputs[:rows])
