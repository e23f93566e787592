"""Images on a worker: the vision tower, its inputs, and M-RoPE."""
