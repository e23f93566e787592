"""Logits processors (repetition penalty, bias, minimum length, grammar) and log-probabilities."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

import torch
from torch import Tensor

from cake_runtime.batch import NOT_FINITE, Chunk, LogitsParams, PromptScores, TokenLogprobs, may_bar
from cake_runtime.bias import Bias
from cake_runtime.model.pinned import AsyncDownload, upload

BAND_ROWS = 32
"""How many rows of logits are copied to float32 at once, which bounds a large batch's memory."""

_MIN_LOGPROB = -9999.0
"""JSON has no infinity, so OpenAI's API sends this value in its place."""


def process_logits(logits: Tensor, chunks: Sequence[Chunk]) -> Tensor:
    """Returns a float32 copy with the repetition penalty, the bias and the mask applied in turn."""
    processed = logits.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
    rows = list(_rows_with_params(chunks))
    seen = [
        (row, logits_params.penalised(drafts), logits_params)
        for row, logits_params, drafts in rows
        if logits_params.seen
    ]
    biased = [(row, *bias.as_arrays()) for row, bias in _row_biases(chunks, logits.shape[1])]
    masks = {row: params.row_mask(len(drafts)) for row, params, drafts in rows if params.mask}
    penalties = array("f", [1]) * len(logits)
    for row, _, logits_params in seen:
        penalties[row] = logits_params.repetition_penalty
    seen_rows, seen_tokens, factors, bias_rows, bias_tokens, biases, mask_rows, packed = upload(
        logits.device,
        *_coordinates((row, tokens) for row, tokens, _ in seen),
        penalties,
        *_coordinates((row, tokens) for row, tokens, _ in biased),
        array("f", b"".join(values for _, _, values in biased)),
        array("q", masks),
        array("B", b"".join(masks.values())),
    )
    if seen:
        values, factor = processed[seen_rows, seen_tokens], factors[seen_rows]
        processed[seen_rows, seen_tokens] = torch.where(
            values < 0, values * factor, values / factor
        )
    if biased:
        processed[bias_rows, bias_tokens] += biases
    if masks:
        shifts = torch.arange(8, dtype=torch.uint8, device=processed.device)
        bits = packed.view(len(masks), -1, 1) >> shifts & 1
        disallowed = bits.flatten(1)[:, : processed.shape[1]] == 0
        processed[mask_rows] = processed[mask_rows].masked_fill_(disallowed, -torch.inf)
    return processed


class Logprobs:
    """The log-probabilities of the rows that ask for them, computed on the logits' device."""

    def __init__(self, logits: Tensor, chunks: Sequence[Chunk], tokens: Tensor) -> None:
        self._counts = {
            row: logits_params.top_logprobs
            for row, logits_params, _ in _rows_with_params(chunks)
            if logits_params.top_logprobs is not None
        }
        self.tensors: Sequence[Tensor] = ()
        """The top tokens, their log-probabilities, and the sampled tokens' log-probabilities."""
        if self._counts:
            (rows,) = upload(logits.device, array("q", self._counts))
            count = min(max(self._counts.values()), logits.shape[1])
            bands = [_logprobs(logits, tokens, band, count) for band in rows.split(BAND_ROWS)]
            joined = map(torch.cat, zip(*bands, strict=True))
            self.tensors = list(joined) if len(bands) > 1 else bands[0]

    def scores(self, tokens: Sequence[int], tensors: Sequence[Tensor]) -> dict[int, TokenLogprobs]:
        """Returns the log-probabilities by row. `tensors` is `self.tensors` or a copy of it."""
        lists = (tensor.tolist() for tensor in tensors)
        return {
            row: TokenLogprobs(logprob, list(zip(best, values, strict=True))[:count])
            for (row, count), best, values, (logprob,) in zip(
                self._counts.items(), *lists, strict=True
            )
            if tokens[row] != NOT_FINITE
        }


class PromptLogprobs:
    """The log-probabilities of prompt tokens. `logits` has the chunks' scored rows, in order."""

    def __init__(self, logits: Tensor, chunks: Sequence[Chunk]) -> None:
        self._scorings = {i: chunk.scoring for i, chunk in enumerate(chunks) if chunk.scoring}
        scorings = self._scorings.values()
        count = min(max(scoring.top_logprobs for scoring in scorings), logits.shape[1])
        rows, targets = upload(
            logits.device,
            array("q", range(len(logits))),
            array("q", (token for scoring in scorings for token in scoring.targets)),
        )
        bands = [_logprobs(logits, targets, band, count) for band in rows.split(BAND_ROWS)]
        joined = map(torch.cat, zip(*bands, strict=True))
        self._download = AsyncDownload(*joined, logits.amax(1).isfinite())

    def scores(self) -> dict[int, PromptScores]:
        """Waits for the log-probabilities, and returns them by chunk."""
        rows = zip(*(tensor.tolist() for tensor in self._download.wait()), strict=True)
        return {
            index: [
                TokenLogprobs(logprob, list(zip(best, values, strict=True))[: scoring.top_logprobs])
                if is_finite
                else None
                for best, values, (logprob,), is_finite in islice(rows, len(scoring.targets))
            ]
            for index, scoring in self._scorings.items()
        }


def token_logprobs(
    logits: Tensor, chunks: Sequence[Chunk], tokens: Sequence[int]
) -> dict[int, TokenLogprobs]:
    """Returns the log-probabilities by row, for the rows that ask for them."""
    logprobs = Logprobs(logits, chunks, *upload(logits.device, array("q", tokens)))
    return logprobs.scores(tokens, logprobs.tensors)


def _logprobs(logits: Tensor, tokens: Tensor, rows: Tensor, count: int) -> tuple[Tensor, ...]:
    logprobs = logits.index_select(0, rows).log_softmax(1, dtype=torch.float32)
    logprobs = logprobs.nan_to_num_(_MIN_LOGPROB).clamp_min_(_MIN_LOGPROB)
    values, best = logprobs.topk(count)
    sampled = tokens.index_select(0, rows).clamp_min_(0)
    return best, values, logprobs.gather(1, sampled[:, None])


def _rows_with_params(chunks: Sequence[Chunk]) -> Iterator[tuple[int, LogitsParams, list[int]]]:
    """Yields each row that has `LogitsParams`, with the drafts that precede the row's token."""
    first = 0
    for chunk in chunks:
        if chunk.steering:
            drafts = chunk.drafts
            for index in range(chunk.samples):
                yield first + index, chunk.steering, drafts[:index]
        first += chunk.samples


def _row_biases(chunks: Sequence[Chunk], vocabulary: int) -> Iterator[tuple[int, Bias]]:
    """Yields each row that has a bias. Below `min_length`, the bias bars the end tokens."""
    first = 0
    for chunk in chunks:
        if (params := chunk.steering) and chunk.samples:
            ban = {token: -torch.inf for token in params.end_tokens if token < vocabulary}
            for index, bias in enumerate(params.row_biases(chunk.drafts)):
                is_early = ban and chunk.end - chunk.samples + 1 + index < params.min_length
                if is_early and may_bar(params.row_mask(index), ban):
                    yield first + index, Bias(bias) | ban
                elif bias:
                    yield first + index, Bias(bias)
        first += chunk.samples


def _coordinates(
    tokens_by_row: Iterable[tuple[int, Sequence[int]]],
) -> tuple["array[int]", "array[int]"]:
    rows, columns = array("q"), array("q")
    for row, tokens in tokens_by_row:
        rows += array("q", [row]) * len(tokens)
        columns += array("q", tokens)
    return rows, columns
