"""Finds the image features of a batch's rows. An image that chunks cut is encoded only once."""

import logging
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from cachetools import LRUCache
from torch import Tensor

from cake_planner.model.vision_limits import KEPT_TOKENS
from cake_runtime.batch import Chunk, ChunkFailed, ImageSpan
from cake_runtime.model.errors import is_out_of_memory
from cake_runtime.model.forward_batch import ImageFeatures
from cake_runtime.model.vision.inputs import BadImage, read_input, require
from cake_runtime.model.vision.tower import Tower

log = logging.getLogger(__name__)


class _Encoded(NamedTuple):
    features: Tensor
    is_feature: Tensor


class ImageEncoder:
    def __init__(self, tower: Tower) -> None:
        self._tower = tower
        self._recent: LRUCache[bytes, _Encoded] = LRUCache(
            KEPT_TOKENS, lambda encoded: encoded.features.shape[1]
        )

    def features(self, chunks: Sequence[Chunk]) -> ImageFeatures | None:
        """Returns None if no row takes a feature. Raises ChunkFailed for a chunk's bad image."""
        pieces: list[ImageFeatures] = []
        row = 0
        for index, chunk in enumerate(chunks):
            try:
                pieces += (_within(chunk, row, *pair) for pair in self._encode(chunk.images))
            except Exception as error:
                if isinstance(error, torch.AcceleratorError) and not is_out_of_memory(error):
                    raise  # It may last, so the runner must see it and check the GPU.
                raise ChunkFailed(_cause(error), index) from None
            row += len(chunk.tokens)
        if not any(len(piece.rows) for piece in pieces):
            return None
        rows, features = zip(*pieces, strict=True)
        return ImageFeatures(
            torch.cat(rows).to(self._tower.device, torch.int32), torch.cat(features, 1)
        )

    def _encode(self, spans: Sequence[ImageSpan]) -> Iterator[tuple[ImageSpan, _Encoded]]:
        missing = []
        for span in spans:
            if encoded := self._recent.get(span.digest):
                yield span, encoded
            else:
                missing.append(span)
        for first in range(0, len(missing), self._tower.batch_size):
            group = missing[first : first + self._tower.batch_size]
            inputs = [read_input(span.data, self._tower.config) for span in group]
            for span, own, features in zip(group, inputs, self._tower.encode(inputs), strict=True):
                tokens = features.shape[1]
                require(tokens == int(own.is_feature.sum()), "its features and tokens differ")
                require(0 < tokens <= KEPT_TOKENS, f"it must have 1 to {KEPT_TOKENS} tokens")
                finite = bool(features.isfinite().all())
                require(finite, "its features are not finite; use --dtype bfloat16 or float32")
                self._recent[span.digest] = encoded = _Encoded(features, own.is_feature)
                yield span, encoded


class NoEncoder:
    """Takes the place of a tower that cannot be loaded, so that the model still serves text."""

    def __init__(self, cause: str) -> None:
        self.cause = cause
        log.warning("This model takes no images: %s", cause)

    def features(self, chunks: Sequence[Chunk]) -> None:
        first = next(i for i, chunk in enumerate(chunks) if chunk.images)
        raise ChunkFailed(f"this model takes no images: {self.cause}", first)


def _cause(error: Exception) -> str:
    if isinstance(error, BadImage):
        return f"an image cannot be read: {error}"
    if is_out_of_memory(error):
        return "the device ran out of memory for an image; send a smaller one"
    log.error("The vision tower failed", exc_info=error)
    return f"the vision tower failed on an image ({type(error).__name__}); see the worker's log"


def _within(chunk: Chunk, row: int, span: ImageSpan, encoded: _Encoded) -> ImageFeatures:
    """The part of an image that lies in a chunk, whose first row is `row`."""
    require(encoded.is_feature.shape == (span.end - span.start,), "its span has another length")
    positions = span.start + encoded.is_feature.nonzero()[:, 0]
    own = slice(int((positions < chunk.start).sum()), int((positions < chunk.end).sum()))
    # A copy, so that the batch does not keep the whole image's features.
    return ImageFeatures(positions[own] + row - chunk.start, encoded.features[:, own].clone())
