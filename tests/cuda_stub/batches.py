"""The prefill and decode batches that the stub tests run through a stage."""

from dataclasses import replace

from cake_planner.batching import MAX_BATCH_SAMPLES, MAX_GPU_BATCH_TOKENS, blocks_for
from cake_runtime.batch import Chunk, LogitsParams, PromptScoring, SamplingParams

CONTEXT = 4096
STREAMS = 32
LONGEST_PREFILL = 2048

# Triton recompiles a kernel for an integer that is 1 or a multiple of 16, and for a pointer's
# alignment. So these row counts lie on and next to the powers of two.
_ROWS = (1, 2, 3, 4, 5, 8, 9, 15, 16, 17, 31, 32, 33, 48, 63, 64, 65, 100, 128, 129, 200, 256, 257)
_LONG_ROWS = (400, 512, 513, 777, 1024, 1025, 1500, LONGEST_PREFILL)


def sampling_settings(vocabulary):
    """Returns named pairs of `SamplingParams` and `LogitsParams`."""
    seen, bias = list(range(500)), {3: -1.0, 9: 2.0}
    mask = b"\x55" * (4 * -(-vocabulary // 32))
    return {
        "greedy": (None, None),
        "temperature": (SamplingParams(0.8), None),
        "top_p": (SamplingParams(0.8, top_p=0.9), None),
        "top_k": (SamplingParams(0.8, top_k=40), None),
        "a large top_k": (SamplingParams(0.8, top_k=5000), None),
        "min_p": (SamplingParams(0.8, min_p=0.05), None),
        "a penalty": (None, LogitsParams(repetition_penalty=1.2, seen=seen)),
        "a bias": (None, LogitsParams(bias=bias)),
        "a mask": (None, LogitsParams(mask=mask)),
        "min_tokens": (None, LogitsParams(end_tokens=[2, 7], min_length=CONTEXT)),
        "a log-probability": (None, LogitsParams(top_logprobs=0)),
        "top log-probabilities": (None, LogitsParams(top_logprobs=20)),
        "every setting": (
            SamplingParams(0.8, 0.9, 40, 0.05),
            LogitsParams(1.2, seen, bias, mask, 5),
        ),
    }


def decoding_steps(vocabulary):
    """Returns decode batches, keyed by their number of streams and the name of their settings."""
    settings = sampling_settings(vocabulary)
    steps = {
        (streams, name): [_chunk(stream, 1, 1, *params) for stream in range(streams)]
        for name, params in settings.items()
        for streams in (1, STREAMS)
    }
    kinds = list(settings.values())
    steps[STREAMS, "mixed settings"] = [
        _chunk(stream, 1, 1, *kinds[stream % len(kinds)]) for stream in range(STREAMS)
    ]
    return steps


def other_batches(vocabulary):
    """Returns named batches: prefills, chunks with drafts, and decode batches of other sizes."""
    params = sampling_settings(vocabulary)["every setting"]
    batches = {}
    for rows in (*_ROWS, *_LONG_ROWS):
        batches[f"a prompt of {rows}"] = [_chunk(0, rows, 1, start=0)]
        batches[f"a prompt's last {rows}"] = [_chunk(0, rows, 1, *params, start=CONTEXT - rows)]
    prompts = range(MAX_GPU_BATCH_TOKENS // CONTEXT)
    batches["the largest batch"] = [_chunk(stream, CONTEXT, 1, start=0) for stream in prompts]
    for rows in (7, 128, 500):
        batches[f"a prompt's middle {rows}"] = [_chunk(0, rows, 0)]
        decoding = [_chunk(stream, 1, 1) for stream in range(1, 12)]
        batches[f"a prompt of {rows} beside decodes"] = [*decoding, _chunk(0, rows, 1, start=0)]
    for streams in (2, 3, 7, 16, 17):
        batches[f"{streams} streams"] = [_chunk(stream, 1, 1) for stream in range(streams)]
    for streams, rows in (1, 6), (3, 4), (STREAMS, 5), (STREAMS, MAX_BATCH_SAMPLES // STREAMS):
        drafts = [_chunk(stream, rows, rows, *params) for stream in range(streams)]
        batches[f"{streams} streams of {rows} rows"] = drafts
    for streams, rows in (0, 7), (0, MAX_BATCH_SAMPLES), (16, MAX_BATCH_SAMPLES - 16):
        decoding = [_chunk(stream + 1, 1, 1, *params) for stream in range(streams)]
        scored = replace(_chunk(0, rows, 1, *params), scoring=PromptScoring([1] * (rows - 1), 20))
        batches[f"a scored prompt of {rows}"] = [*decoding, scored]
    return batches


def _chunk(stream, rows, samples, sampling=None, logits_params=None, start=None):
    start = 1000 + 37 * stream if start is None else start
    first = stream * blocks_for(CONTEXT)
    block_table = list(range(first, first + blocks_for(start + rows)))
    return Chunk(
        [1] * rows, start, block_table, samples, sampling, slot=stream, steering=logits_params
    )
