"""Runs the models that embed or rerank: encoders, and decoders without an LM head."""
