"""Where a prompt with images may be cut into chunks, and what a chunk then carries. Pure."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from operator import attrgetter

from cake_runtime.batch import ImageSpan

BATCH_IMAGE_BYTES = 4 << 20
"""The most pixel data in a batch, unless it has just one image.

This bounds the frame, and the time for which the vision tower keeps decoding requests waiting.
"""
_START, _END = attrgetter("start"), attrgetter("end")


def overlapping(images: Sequence[ImageSpan], start: int, end: int) -> Sequence[ImageSpan]:
    return images[bisect_right(images, start, key=_END) : bisect_left(images, end, key=_START)]


def cut_by(images: Sequence[ImageSpan], position: int) -> ImageSpan | None:
    """The image that must stay whole, yet has tokens both before this position and from it on."""
    return next((i for i in overlapping(images, position, position) if i.bidirectional), None)


def cut_before(images: Sequence[ImageSpan], position: int) -> int:
    """The last position up to this one at which a chunk may begin."""
    return image.start if (image := cut_by(images, position)) else position


def end_within_budget(images: Sequence[ImageSpan], start: int, end: int, spent: int) -> int:
    """Shortens a chunk for a batch that has `spent` bytes of images already."""
    for image in overlapping(images, start, end):
        if spent and spent + len(image.data) > BATCH_IMAGE_BYTES:
            return max(image.start, start)
        spent += len(image.data)
    return end
