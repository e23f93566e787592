"""Turns the stages' vectors into embeddings or scores. Pure."""

from typing import Any

import numpy as np

from cake_planner.errors import CakeError
from cake_planner.model.pooling import PoolingSettings
from cake_runtime.api.pooling.request import PoolingRequest
from cake_runtime.master.logits_state import NOT_FINITE_ERROR

Matrix = np.ndarray[Any, np.dtype[np.float32]]

_LEAST_NORM = 1e-12
"""As in torch's `normalize`, so that a vector of zeros stays one."""


def outputs(vectors: Matrix, request: PoolingRequest, settings: PoolingSettings) -> Matrix:
    """It changes `vectors`, which may be large."""
    if not np.isfinite(vectors).all():
        raise CakeError(NOT_FINITE_ERROR, "GenerationFailed")
    if settings.task == "rerank":
        if settings.activation == "sigmoid" and not request.raw_scores:
            vectors[:] = np.exp(-np.logaddexp(0, -vectors))
        return vectors
    # A client that asks for fewer dimensions still expects length 1, as OpenAI gives it. The
    # model's own `truncate_dim` follows its normalisation.
    shortened = vectors[:, : request.dimensions or settings.truncate_dim]
    if settings.normalize if request.normalize is None else request.normalize:
        measured = shortened if request.dimensions or request.normalize else vectors
        norms = np.sqrt(np.einsum("ij,ij->i", measured, measured))
        shortened /= np.maximum(norms, _LEAST_NORM)[:, None]
    return shortened
