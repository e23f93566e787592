"""Validates frames, so that none can make the kernels read or write out of bounds."""

import math
from collections.abc import Collection, Mapping

from cake_planner.batching import BLOCK_TOKENS, MAX_BATCH_SAMPLES, MAX_GPU_BATCH_TOKENS, blocks_for
from cake_planner.model.kv_cache import KV_CACHE_DTYPES
from cake_planner.model.memory import DTYPE_BYTES, QUANTIZATIONS
from cake_planner.model.shape import ModelShape
from cake_planner.model.vision_limits import KEPT_TOKENS
from cake_runtime.batch import MAX_TOP_LOGPROBS, Chunk, LogitsParams, PromptScoring, SamplingParams
from cake_runtime.link.messages import Assignment, BadFrame, Forward

_MAX_SPAN = 2 * KEPT_TOKENS
"""Mistral ends each row of an image with a token."""
_MAX_DIGEST_BYTES = 64


def check_assignment(assign: Assignment, shape: ModelShape) -> None:
    workload = assign.workload
    require(workload.dtype in DTYPE_BYTES, "its dtype is unknown")
    require(workload.quantization in QUANTIZATIONS, "its quantization is unknown")
    require(workload.kv_cache_dtype in KV_CACHE_DTYPES, "its KV cache dtype is unknown")
    require(assign.window_blocks < assign.blocks < 2**26, "its number of blocks is out of range")
    require(workload.concurrency > 0, "its concurrency is out of range")
    require(0 < assign.batch_tokens <= MAX_GPU_BATCH_TOKENS, "its token budget is out of range")
    # An encoder looks its positions up in a table.
    fits = not shape.is_encoder or workload.context <= shape.max_context
    require(fits, "its context is out of range")
    following = 0
    for hop in assign.hops:
        first, last = hop.layers.first, hop.layers.last
        require(following <= first <= last < shape.layer_count, "its layers are out of range")
        require(not hop.next_host or last < shape.layer_count - 1, "its route is broken")
        if workload.images and first == 0:
            layers = shape.vision.layers if shape.vision else math.inf
            require(layers <= last + 1, "its first stage cannot take images")
        following = last + 1


def check_batch(
    batch: Forward, assign: Assignment, shape: ModelShape, checks_held: bool = True
) -> None:
    """`checks_held` is off where a `DeltaDecoder` has checked each value that it holds."""
    chunks = batch.chunks
    rows = sum(len(chunk.tokens) for chunk in chunks)
    require(any(hop.layers.first == batch.layer for hop in assign.hops), "its layer is not here")
    require(0 < rows <= assign.batch_tokens, f"it must hold 1 to {assign.batch_tokens} tokens")
    logits = sum(chunk.samples + chunk.scored for chunk in chunks)
    require(bool(shape.pooling) or logits <= MAX_BATCH_SAMPLES, "it samples too much")
    wanted = (rows, shape.hidden_size) if batch.layer else None
    require((batch.hidden and batch.hidden.shape) == wanted, "its activations have another shape")
    check_numbers([t for chunk in chunks for t in chunk.tokens], shape.vocab_size, "a token")
    for chunk in chunks:
        if checks_held:
            _check_held(chunk, assign, shape.vocab_size)
        end = chunk.end
        require(0 <= chunk.start < end <= assign.workload.context, "a position is out of range")
        blocks = 0 if shape.is_encoder else blocks_for(end)
        require(len(chunk.blocks) == blocks, "a block table has the wrong length")
        require(0 <= chunk.adapter <= len(assign.adapters), "an adapter is out of range")
        require(0 <= chunk.second_segment <= end, "a position is out of range")
        if shape.pooling:
            _check_pooled(chunk, shape.is_encoder)
        if chunk.images or chunk.rope_shift:
            require(assign.workload.images, "it has images, which are turned off")
            _check_images(chunk, assign.workload.context)
        if assign.window_blocks or chunk.window_blocks is not None:
            _check_window_table(chunk, shape.window)
        require(0 <= chunk.samples <= len(chunk.tokens), "a chunk samples rows that it lacks")
        require(0 <= chunk.slot < assign.workload.concurrency, "a slot is out of range")
        if chunk.follows is not None:
            require(is_only_stage(assign, shape), "only a lone stage can resolve placeholders")
            require(chunk.samples == len(chunk.tokens), "a placeholder is not in a decode step")
        if (params := chunk.steering) and (params.mask or params.draft_masks):
            _check_masks(params, chunk.samples, shape.vocab_size)
        if chunk.scoring:
            _check_scoring(chunk.scoring, len(chunk.tokens) - chunk.samples, shape.vocab_size)


def check_numbers(numbers: Collection[int], limit: int, what: str) -> None:
    if numbers:
        require(min(numbers) >= 0 and max(numbers) < limit, f"{what} is out of range")


def check_bias(bias: Mapping[int, float], vocabulary: int) -> None:
    check_numbers(bias, vocabulary, "a steered token")
    require(math.isfinite(sum(bias.values())), "a bias is not finite")


def check_settings(sampling: SamplingParams | None, params: LogitsParams | None) -> None:
    if sampling:
        total = sampling.temperature + sampling.top_p + sampling.min_p
        require(math.isfinite(total), "a setting is NaN")
    if not params:
        return
    # A checkpoint may name an end token beyond its vocabulary, which the sampler skips.
    require(min(params.end_tokens, default=0) >= 0, "an end token is out of range")
    require(0 <= (params.top_logprobs or 0) <= MAX_TOP_LOGPROBS, "it asks for too many logprobs")
    require(0 < params.repetition_penalty < math.inf, "a penalty is out of range")
    penalties = params.frequency_penalty + params.presence_penalty
    require(math.isfinite(penalties), "a bias is not finite")


def is_only_stage(assign: Assignment, shape: ModelShape) -> bool:
    return [len(hop.layers) for hop in assign.hops] == [shape.layer_count]


def _check_held(chunk: Chunk, assign: Assignment, vocabulary: int) -> None:
    check_numbers(chunk.blocks, assign.blocks, "a block number")
    check_numbers(chunk.window_blocks or (), assign.window_blocks, "a block number")
    check_settings(chunk.sampling, chunk.steering)
    if params := chunk.steering:
        check_numbers(params.seen, vocabulary, "a steered token")
        check_bias(params.bias, vocabulary)


def _check_window_table(chunk: Chunk, window: int) -> None:
    table = chunk.window_blocks or ()
    first = len(chunk.blocks) - len(table)
    oldest = max(chunk.start + 1 - window, 0) // BLOCK_TOKENS
    require(bool(table) and 0 <= first <= oldest, "a window's block table has the wrong length")


def _check_pooled(chunk: Chunk, is_encoder: bool) -> None:
    is_plain = chunk.samples <= 1 and not chunk.scoring and chunk.follows is None
    require(is_plain, "it asks a pooling model for tokens")
    require(not (is_encoder and chunk.start), "an encoder's input is not one chunk")


def _check_images(chunk: Chunk, context: int) -> None:
    """The first stage checks their data, in `model/vision/inputs.py`."""
    first = min(chunk.start, chunk.images[0].start) if chunk.images else chunk.start
    require(-first <= chunk.rope_shift <= 0, "a RoPE shift is out of range")
    following = 0
    for image in chunk.images:
        length = image.end - image.start
        require(chunk.follows is None, "a placeholder is not in a decode step")
        require(following <= image.start < image.end <= context, "an image is out of place")
        require(image.start < chunk.end and chunk.start < image.end, "an image is out of place")
        require(
            length <= _MAX_SPAN and len(image.digest) <= _MAX_DIGEST_BYTES, "an image is too long"
        )
        is_grid = image.columns >= 0 and length % (image.columns or 1) == 0
        require(is_grid, "an image's rows are not whole")
        is_whole = chunk.start <= image.start and image.end <= chunk.end
        require(is_whole or not image.bidirectional, "a chunk cuts a bidirectional image")
        following = image.end


def _check_masks(params: LogitsParams, samples: int, vocabulary: int) -> None:
    masks = params.draft_masks
    require(len(masks) in (0, samples - 1), "its masks do not match its draft tokens")
    sizes = {len(params.mask), *map(len, masks)}
    require(sizes == {-(-vocabulary // 8)}, "a mask has the wrong length")


def _check_scoring(scoring: PromptScoring, rows: int, vocabulary: int) -> None:
    require(0 < len(scoring.targets) <= rows, "a chunk scores rows that it lacks")
    check_numbers(scoring.targets, vocabulary, "a scored token")
    require(0 <= scoring.top_logprobs <= MAX_TOP_LOGPROBS, "it asks for too many logprobs")


def require(rule: bool, problem: str) -> None:
    if not rule:
        raise BadFrame(f"a frame was refused: {problem}")
