"""The sampler: greedy, temperature, top-k, top-p and min-p sampling on the logits' device.

A random draw depends only on (seed, position). So batching, speculative decoding and replaying a
request never change its text.

On a GPU, which kernels are launched never depends on the logits. So the sampler is queued while the
forward pass still runs, and the host waits only once, for the result.
"""

import hashlib
import math
import struct
from array import array
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cake_runtime.batch import NOT_FINITE, Chunk, SamplingParams, StepResult
from cake_runtime.model.logits_processors import BAND_ROWS, Logprobs, PromptLogprobs, process_logits
from cake_runtime.model.pinned import AsyncDownload, upload

_CANDIDATES = 256
"""This many tokens nearly always cover top_k, top_p and min_p, which avoids a full sort."""
_FIXED_ONE = 2.0**40
"""A probability of 1 in the fixed-point format of the cumulative sums."""
_ELEMENTS_AT_ONCE = 1 << 22
_MAX_RUN = 64
"""How many logits a GPU compares in the first step of finding the largest."""
_GPU_SORT_ROWS = 16
"""How many rows a GPU sorts at once. A sort takes about 50 bytes for each logit."""


class PendingSample:
    """Sampled tokens whose copy to the host may not have finished."""

    def __init__(
        self,
        tokens: Tensor,
        logprobs: Logprobs | None = None,
        prompt_logprobs: PromptLogprobs | None = None,
    ) -> None:
        self.tokens = tokens
        """The tokens on the logits' device, for later kernels to read. They may be NOT_FINITE."""
        self._logprobs, self._prompt_logprobs = logprobs, prompt_logprobs
        self._download = AsyncDownload(tokens, *(logprobs.tensors if logprobs else ()))

    def result(self) -> StepResult:
        """Waits for these tokens, but not for work that was queued after them."""
        picked, *rest = self._download.wait()
        tokens: list[int] = picked.tolist()
        scores = self._logprobs.scores(tokens, rest) if self._logprobs else {}
        prompt_scores = self._prompt_logprobs.scores() if self._prompt_logprobs else {}
        return StepResult(tokens, scores, prompt_logprobs=prompt_scores)


def sample(logits: Tensor, chunks: Sequence[Chunk]) -> StepResult:
    """Samples a token for each of the chunks' sampled rows, and scores the rows after those."""
    return queue_sample(logits, chunks).result()


@torch.inference_mode()
def queue_sample(logits: Tensor, chunks: Sequence[Chunk]) -> PendingSample:
    """Works like `sample`, but does not wait. Work queued afterwards may overwrite the logits."""
    prompt_logprobs = None
    if any(chunk.scoring for chunk in chunks):
        samples = sum(chunk.samples for chunk in chunks)
        logits, prompt_logprobs = logits[:samples], PromptLogprobs(logits[samples:], chunks)
    if not any(chunk.steering for chunk in chunks):
        return PendingSample(_sample_tokens(logits, chunks), None, prompt_logprobs)
    picked = [_process_and_sample(logits[rows], band) for rows, band in _bands(chunks)]
    tokens = torch.cat(picked) if len(picked) > 1 else picked[0]
    return PendingSample(tokens, Logprobs(logits, chunks, tokens), prompt_logprobs)


def uniform(seed: int, position: int) -> float:
    """Returns a pseudo-random number in [0, 1) that float32 holds exactly."""
    digest = hashlib.blake2b(struct.pack("<QQ", seed % 2**64, position), digest_size=3).digest()
    return int.from_bytes(digest) / 2**24


class _SamplingTensors(NamedTuple):
    """The rows' sampling parameters, each as float32 [rows, 1]."""

    temperature: Tensor
    uniform_draw: Tensor
    top_p: Tensor
    top_k: Tensor
    min_p: Tensor


def _bands(chunks: Sequence[Chunk]) -> Iterator[tuple[slice, Sequence[Chunk]]]:
    """Groups whole chunks into bands of at most BAND_ROWS rows. A larger chunk is its own band."""
    first = start = stop = 0
    for index, chunk in enumerate(chunks):
        if start < stop and stop + chunk.samples - start > BAND_ROWS:
            yield slice(start, stop), chunks[first:index]
            first, start = index, stop
        stop += chunk.samples
    yield slice(start, stop), chunks[first:]


def _process_and_sample(logits: Tensor, chunks: Sequence[Chunk]) -> Tensor:
    changes = any(
        params.seen or params.bias or params.mask or params.end_tokens or params.counts
        for chunk in chunks
        if (params := chunk.steering)
    )
    return _sample_tokens(process_logits(logits, chunks) if changes else logits, chunks)


def _sample_tokens(logits: Tensor, chunks: Sequence[Chunk]) -> Tensor:
    row_params = [(c.sampling, c.end - back) for c in chunks for back in reversed(range(c.samples))]
    if not row_params:
        return torch.empty(0, dtype=torch.int64, device=logits.device)
    max_logits, tokens = _max(logits)
    vocabulary, on_host = logits.shape[1], _is_on_host(logits)
    by_width: dict[int, list[int]] = {}
    for row, (sampling_params, _) in enumerate(row_params):
        if sampling_params and sampling_params.temperature > 0:
            width = _candidate_count(sampling_params, vocabulary, on_host)
            by_width.setdefault(width, []).append(row)
    widths: list[int] = []
    tables: list[array[Any]] = []
    for width, group in by_width.items():
        gpu_height = _GPU_SORT_ROWS if width == vocabulary else BAND_ROWS
        height = max(1, _ELEMENTS_AT_ONCE // vocabulary) if on_host else gpu_height
        for start in range(0, len(group), height):
            band = array("q", group[start : start + height])
            widths.append(width)
            numbers = [x for row in band for x in _sampling_row(*row_params[row])]
            tables += [band, array("f", numbers)]
    uploaded = upload(logits.device, *tables)
    for width, rows, table in zip(widths, uploaded[0::2], uploaded[1::2], strict=True):
        params = _SamplingTensors(*table.view(len(rows), -1, 1).unbind(1))
        band_logits = logits.index_select(0, rows)
        probs = band_logits - max_logits.index_select(0, rows).float()[:, None]
        probs = probs.div_(params.temperature).softmax(1)
        if width:
            drawn = _draw_filtered(band_logits, probs, params, width)
        else:
            cumulative = _fixed_point_cumsum(probs)
            drawn = _draw(cumulative, cumulative[:, -1:], params.uniform_draw)
        tokens.index_copy_(0, rows, drawn[:, 0])
    # Zero times infinity is NaN. `isfinite` would take twice as many kernel launches.
    return tokens.masked_fill_((max_logits * 0).isnan(), NOT_FINITE)


def _max(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Works like `logits.max(1)`. torch would search a row on one SM, so a GPU takes two steps."""
    if _is_on_host(logits):
        return logits.max(1)
    runs = torch.unflatten(logits, 1, (-1, math.gcd(logits.shape[1], _MAX_RUN)))
    maxima, places = runs.max(2)
    maximum, run = maxima.max(1)
    return maximum, places.gather(1, run[:, None])[:, 0].add_(run, alpha=runs.shape[2])


def _is_on_host(logits: Tensor) -> bool:
    """Whether the host can read the tensor's values without waiting for a device."""
    return logits.is_cpu


def _candidate_count(sampling_params: SamplingParams, vocabulary: int, on_host: bool) -> int:
    """Returns how many of the top tokens to rank, or 0 if there is no filter to apply.

    Only a small top_k guarantees in advance that _CANDIDATES tokens are enough. A CPU always tries
    that many first, because it can check the result without a sync.
    """
    if not (sampling_params.top_p < 1 or sampling_params.top_k > 0 or sampling_params.min_p > 0):
        return 0
    if on_host or 0 < sampling_params.top_k <= _CANDIDATES:
        return min(_CANDIDATES, vocabulary)
    return vocabulary


def _sampling_row(sampling_params: SamplingParams | None, position: int) -> tuple[float, ...]:
    """Returns one row of `_SamplingTensors`."""
    assert sampling_params is not None
    temperature = max(sampling_params.temperature, 1e-6)
    return (
        temperature,
        uniform(sampling_params.seed, position),
        sampling_params.top_p,
        sampling_params.top_k or float("inf"),
        sampling_params.min_p,
    )


def _draw(cumulative: Tensor, total: Tensor, uniform_draw: Tensor) -> Tensor:
    """Samples by inverting the cumulative distribution, truncated at `total`."""
    threshold = (uniform_draw.double() * total).long()
    return torch.searchsorted(cumulative, threshold, right=True).clamp_max_(cumulative.shape[1] - 1)


def _fixed_point_cumsum(probs: Tensor) -> Tensor:
    """Sums in integers, because a GPU adds floats in an order that depends on the batch size."""
    units = (probs * _FIXED_ONE).long()
    if len(units) == 1 or _is_on_host(units):
        return units.cumsum_(1)
    # torch scans each row of a matrix on one SM, but a flat tensor on all SMs. So the rows are
    # flattened, and each row first subtracts the total of the previous row.
    units[1:, 0].sub_(units[:-1].sum(1))
    return units.view(-1).cumsum(0).view_as(units)


def _draw_filtered(logits: Tensor, probs: Tensor, params: _SamplingTensors, width: int) -> Tensor:
    """Applies top_k, then top_p to what is left, then min_p, as transformers does."""
    _, uniform_draw, top_p, top_k, min_p = params
    vocabulary, on_host = probs.shape[1], _is_on_host(probs)
    if width < vocabulary or on_host:
        ranked, tokens = probs.topk(width)
    else:  # A GPU uses radix sort, where 16-bit logits take half the passes of float32 probs.
        tokens = logits.argsort(dim=1, descending=True, stable=True)
        ranked = probs.gather(1, tokens)
    cumulative = _fixed_point_cumsum(ranked)
    last_of_top_k = (top_k.clamp(1, width) - 1).long()
    mass = (cumulative.gather(1, last_of_top_k) / _FIXED_ONE).masked_fill_(top_k >= vocabulary, 1)
    before = (cumulative / _FIXED_ONE).sub_(ranked)
    within = (before < top_p * mass).logical_and_(ranked >= min_p * ranked[:, :1])
    last = (within.sum(1, keepdim=True) - 1).clamp_min_(0).minimum(last_of_top_k)
    drawn = tokens.gather(1, _draw(cumulative, cumulative.gather(1, last), uniform_draw))
    if on_host and width < vocabulary:
        # Redo only the truncated rows, because ties break differently at another width.
        full = (last == width - 1) & (ranked[:, -1:] > 0)
        truncated = (full | ((width < top_k) & (top_k < vocabulary)))[:, 0]
        if truncated.any():
            redo = _SamplingTensors(*(column[truncated] for column in params))
            drawn[truncated] = _draw_filtered(logits[truncated], probs[truncated], redo, vocabulary)
    return drawn
