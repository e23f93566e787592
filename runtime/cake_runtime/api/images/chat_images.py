"""Puts a chat's images into its prompt. No I/O.

While the history is rewritten for the template, an image is a marker in its message's text.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count

import numpy
from transformers.utils.chat_template_utils import mark_control_tokens

from cake_runtime.api.images.processor import ImageProcessor, ProcessedImage
from cake_runtime.api.text.templates.chat_template import TemplateRefusal
from cake_runtime.api.text.tools import Message
from cake_runtime.batch import ImageSpan

# Escaping removes these from a client's text, so it cannot hold a marker.
_OPEN, _CLOSE = mark_control_tokens(" ", re.compile(" ")).split(" ")
_MARKER = re.compile(rf"{_OPEN}image (\d+){_CLOSE}")


class ChatImages:
    def __init__(self, processor: ImageProcessor, images: Sequence[ProcessedImage]) -> None:
        self._processor, self._images = processor, images
        self._numbers = count()
        self._shown: list[ProcessedImage] = []
        """In the order of the last history, where a tool's result may have moved."""

    def next_marker(self) -> str:
        return f"{_OPEN}image {next(self._numbers)}{_CLOSE}"

    def forms(self, history: Sequence[Message]) -> Iterator[list[Message]]:
        """Few templates take a list of parts from a tool, so the second form spells those out."""
        texts = (m["content"] for m in history if isinstance(m["content"], str))
        self._shown = [self._images[int(n)] for text in texts for n in _MARKER.findall(text)]
        for roles in ("user", "tool"), ("user",):
            yield [self._with_images(message, message["role"] in roles) for message in history]

    def expand(self, prompt: str) -> str:
        """Replaces the placeholders that the template wrote, and none that a client did."""
        first, *rest = re.split(f"(?<!{_OPEN}){re.escape(self._processor.placeholder)}", prompt)
        if not len(rest) == len(self._shown) == len(self._images):
            raise TemplateRefusal(f"it shows {len(rest)} of the {len(self._images)} images")
        return first + "".join(i.text + text for i, text in zip(self._shown, rest, strict=True))

    def spans(self, tokens: Sequence[int]) -> list[ImageSpan]:
        """Finds the images in the prompt that was expanded last."""
        positions = numpy.flatnonzero(numpy.equal(tokens, self._processor.token))
        if len(positions) != sum(image.features for image in self._shown):
            raise TemplateRefusal("it writes image tokens of its own")
        spans: list[ImageSpan] = []
        for image in self._shown:
            shift = int(positions[0]) - image.spans[0].start
            spans += (replace(s, start=s.start + shift, end=s.end + shift) for s in image.spans)
            positions = positions[image.features :]
        return spans

    def _with_images(self, message: Message, as_parts: bool) -> Message:
        content = message["content"]
        if not (isinstance(content, str) and _MARKER.search(content)):
            return message
        first, *texts = _MARKER.split(content)[::2]
        if not as_parts:
            return message | {"content": self._processor.spelling.join([first, *texts])}
        parts = _text_part(first)
        for text in texts:
            parts += [{"type": "image"}, *_text_part(text)]
        return message | {"content": parts}


def _text_part(text: str) -> list[Message]:
    return [{"type": "text", "text": text}] if text else []
