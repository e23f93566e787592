"""The settings and the memory of a draft model, which sits beside a stage."""

from cake_planner.batching import BLOCK_TOKENS
from cake_planner.errors import CakeError
from cake_planner.layers import LayerRange
from cake_planner.model import memory
from cake_planner.model.memory import Workload
from cake_planner.model.shape import ModelShape

MAX_DRAFT_TOKENS = 32_768
"""The most that a draft model's KV cache holds. It serves few requests at a time, and a small
model's cache for a longer context would be many times its weights."""


def draft_workload(draft: ModelShape, target: ModelShape, workload: Workload) -> Workload:
    """Beside a quantised model, a 16-bit draft would be slow, and one of 4 bits guesses worse."""
    if target.pooling:
        raise CakeError(
            "the model embeds or reranks, and so has no tokens to guess; leave out the draft model",
            "InvalidDraft",
        )
    if draft.pooling:
        raise CakeError(
            "the draft model embeds or reranks; choose one that generates text", "InvalidDraft"
        )
    if draft.recurrent:
        raise CakeError(
            f"the draft model ({draft.family}) has recurrent layers, which cannot take back a "
            "wrong guess; choose another draft model",
            "InvalidDraft",
        )
    if target.recurrent:
        raise CakeError(
            f"the model ({target.family}) has recurrent layers, which cannot take back a wrong "
            "guess; leave out the draft model",
            "InvalidDraft",
        )
    tokens = min(memory.needed_blocks(workload) * BLOCK_TOKENS, MAX_DRAFT_TOKENS)
    is_quantised = target.format or workload.quantization != "none"
    return memory.workload(
        draft,
        context=min(tokens, draft.short_context or draft.max_context),
        concurrency=workload.concurrency,
        quantization="int8" if is_quantised and not draft.format else "none",
        kv_cache_tokens=tokens,
    )


def draft_bytes(draft: ModelShape, workload: Workload) -> int:
    """The weights, KV cache and activations, for a `draft_workload`. A CUDA context is extra."""
    layers = [LayerRange(0, draft.layer_count - 1)]
    return memory.stage_bytes(draft, workload, layers, memory.needed_blocks(workload))
