"""Constrained decoding: grammars, and the processes that turn them into token masks."""
