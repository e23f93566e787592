"""The sizes that the planner's sums, the master's batches and the worker's kernels agree on."""

BLOCK_TOKENS = 16
"""Tokens in one block of the KV cache."""
MAX_BATCH_TOKENS = 512
"""Tokens in one batch, as every device takes and a plan counts. A longer prompt is cut up."""
MAX_GPU_BATCH_TOKENS = 8192
"""What a fast card may be given instead, out of the memory that its plan leaves spare."""
MAX_BATCH_SAMPLES = 256
"""Rows of logits in one batch."""


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)
