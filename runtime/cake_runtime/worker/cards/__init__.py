"""The processes of a worker: one for each card after the first, and one for a draft model."""
