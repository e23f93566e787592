"""Validates frames, so that none can make the kernels read or write out of bounds."""

import math

from cake_planner.batching import BLOCK_TOKENS, MAX_BATCH_SAMPLES, MAX_GPU_BATCH_TOKENS, blocks_for
from cake_planner.model.kv_cache import KV_CACHE_DTYPES
from cake_planner.model.memory import DTYPE_BYTES, QUANTIZATIONS
from cake_planner.model.shape import ModelShape
from cake_runtime.batch import MAX_TOP_LOGPROBS, Chunk, LogitsParams, PromptScoring
from cake_runtime.link.messages import Assignment, BadFrame, Forward


def check_assignment(assign: Assignment, shape: ModelShape) -> None:
    workload = assign.workload
    _require(workload.dtype in DTYPE_BYTES, "its dtype is unknown")
    _require(workload.quantization in QUANTIZATIONS, "its quantization is unknown")
    _require(workload.kv_cache_dtype in KV_CACHE_DTYPES, "its KV cache dtype is unknown")
    _require(assign.window_blocks < assign.blocks < 2**26, "its number of blocks is out of range")
    _require(workload.concurrency > 0, "its concurrency is out of range")
    _require(0 < assign.batch_tokens <= MAX_GPU_BATCH_TOKENS, "its token budget is out of range")
    following = 0
    for hop in assign.hops:
        first, last = hop.layers.first, hop.layers.last
        _require(following <= first <= last < shape.layer_count, "its layers are out of range")
        _require(not hop.next_host or last < shape.layer_count - 1, "its route is broken")
        following = last + 1


def check_batch(batch: Forward, assign: Assignment, shape: ModelShape) -> None:
    chunks = batch.chunks
    rows = sum(len(chunk.tokens) for chunk in chunks)
    _require(any(hop.layers.first == batch.layer for hop in assign.hops), "its layer is not here")
    _require(0 < rows <= assign.batch_tokens, f"it must hold 1 to {assign.batch_tokens} tokens")
    logits = sum(chunk.samples + chunk.scored for chunk in chunks)
    _require(logits <= MAX_BATCH_SAMPLES, "it samples too much")
    wanted = (rows, shape.hidden_size) if batch.layer else None
    _require((batch.hidden and batch.hidden.shape) == wanted, "its activations have another shape")
    for chunk in chunks:
        _require(_within(chunk.tokens, shape.vocab_size), "a token is out of range")
        _require(_within(chunk.blocks, assign.blocks), "a block number is out of range")
        _require(
            0 <= chunk.start < chunk.end <= assign.workload.context, "a position is out of range"
        )
        _require(len(chunk.blocks) == blocks_for(chunk.end), "a block table has the wrong length")
        if assign.window_blocks or chunk.window_blocks is not None:
            _check_window_table(chunk, assign.window_blocks, shape.window)
        _require(0 <= chunk.samples <= len(chunk.tokens), "a chunk samples rows that it lacks")
        _require(0 <= chunk.slot < assign.workload.concurrency, "a slot is out of range")
        if chunk.follows is not None:
            _require(is_only_stage(assign, shape), "only a lone stage can resolve placeholders")
            _require(chunk.samples == len(chunk.tokens), "a placeholder is not in a decode step")
        if params := chunk.sampling:
            _require(
                math.isfinite(params.temperature + params.top_p + params.min_p), "a setting is NaN"
            )
        if chunk.steering:
            _check_logits_params(chunk.steering, chunk.samples, shape.vocab_size)
        if chunk.scoring:
            _check_scoring(chunk.scoring, len(chunk.tokens) - chunk.samples, shape.vocab_size)


def is_only_stage(assign: Assignment, shape: ModelShape) -> bool:
    return [len(hop.layers) for hop in assign.hops] == [shape.layer_count]


def _check_window_table(chunk: Chunk, blocks: int, window: int) -> None:
    table = chunk.window_blocks or []
    _require(_within(table, blocks), "a block number is out of range")
    first = len(chunk.blocks) - len(table)
    oldest = max(chunk.start + 1 - window, 0) // BLOCK_TOKENS
    _require(0 <= first <= oldest, "a window's block table has the wrong length")


def _check_logits_params(params: LogitsParams, samples: int, vocabulary: int) -> None:
    _require(
        _within([0, *params.seen, *params.bias], vocabulary),
        "a steered token is out of range",
    )
    # A checkpoint may name an end token beyond its vocabulary, which the sampler skips.
    _require(min(params.end_tokens, default=0) >= 0, "an end token is out of range")
    _require(len(params.mask) in (0, -(-vocabulary // 8)), "a mask has the wrong length")
    if masks := params.draft_masks:
        _require(len(masks) == samples - 1, "its masks do not match its draft tokens")
        _require({*map(len, masks)} == {len(params.mask)}, "a mask has the wrong length")
    _require(0 <= (params.top_logprobs or 0) <= MAX_TOP_LOGPROBS, "it asks for too many logprobs")
    _require(0 < params.repetition_penalty < math.inf, "a penalty is out of range")
    penalties = params.frequency_penalty + params.presence_penalty
    _require(math.isfinite(sum(params.bias.values()) + penalties), "a bias is not finite")


def _check_scoring(scoring: PromptScoring, rows: int, vocabulary: int) -> None:
    _require(0 < len(scoring.targets) <= rows, "a chunk scores rows that it lacks")
    _require(_within(scoring.targets, vocabulary), "a scored token is out of range")
    _require(0 <= scoring.top_logprobs <= MAX_TOP_LOGPROBS, "it asks for too many logprobs")


def _within(numbers: list[int], limit: int) -> bool:
    return bool(numbers) and min(numbers) >= 0 and max(numbers) < limit


def _require(rule: bool, problem: str) -> None:
    if not rule:
        raise BadFrame(f"a frame was refused: {problem}")
