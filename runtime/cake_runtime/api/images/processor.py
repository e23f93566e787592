"""Turns an image's file into its tokens' text and its spans, as the model's processor does."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy

from cake_runtime.api.errors import ApiError
from cake_runtime.api.images.decode import BadImage, decode
from cake_runtime.api.images.families import FAMILIES, Tile
from cake_runtime.api.text.templates.chat_template import TemplateRefusal
from cake_runtime.api.text.tokenizer import Tokenizer
from cake_runtime.batch import ImageSpan
from cake_runtime.image_inputs import pack

_LACKS_TOKEN = "the tokenizer lacks the model's image token; use the model's own"


@dataclass(frozen=True, eq=False)
class ProcessedImage:
    text: str
    """What replaces its placeholder."""
    spans: list[ImageSpan]
    """One for each tile, with the positions that it has among the tokens of `text`."""
    features: int
    """How many of those tokens are the image token."""

    @property
    def size(self) -> int:
        return len(self.text) + sum(len(span.data) for span in self.spans)


class UnusableProcessor(ApiError):
    """The checkpoint's files are at fault, whatever the image."""

    def __init__(self, cause: str) -> None:
        message = f"images are not served, because {cause}"
        super().__init__(message, "messages", "unsupported_content")
        self.cause = cause


class ImageProcessor:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, config = tokenizer, tokenizer.model_config
        try:
            settings, image_settings = _settings(tokenizer.folder())
            family = FAMILIES[config["model_type"]]
            self._family = family(config, settings, image_settings, tokenizer.wrapped)
            self._scale, self._offset = self._family.scale_and_offset()
        except Exception as error:  # transformers raises many kinds for a wrong setting.
            raise UnusableProcessor(
                f"the model's processor cannot be loaded ({str(error)[:200]}); put its own "
                "preprocessor_config.json and processor_config.json beside its weights"
            ) from None
        self.placeholder = self._family.placeholder
        self.token: int = tokenizer.wrapped.get_added_vocab().get(self._family.image_token, -1)
        if self.token < 0:
            raise UnusableProcessor(_LACKS_TOKEN)
        self.spelling = self._spelling()
        """All that the chat template writes for an image."""

    def process(self, data: bytes) -> ProcessedImage:
        image = decode(data)
        try:
            text, tiles = self._family.process(image)
        except (ValueError, ArithmeticError) as error:
            raise BadImage(
                f"has {image.width} x {image.height} pixels, which the model's processor refuses "
                f"({str(error)[:100]}); crop or pad it"
            ) from None
        is_feature = numpy.equal(self._tokenizer.encode(text, False), self.token)
        positions = numpy.flatnonzero(is_feature)
        if not len(positions) or len(positions) % len(tiles):
            raise UnusableProcessor(_LACKS_TOKEN)
        spans = [
            self._span(tile, int(own[0]), is_feature[own[0] : own[-1] + 1])
            for tile, own in zip(tiles, numpy.split(positions, len(tiles)), strict=True)
        ]
        return ProcessedImage(text, spans, len(positions))

    def _span(self, tile: Tile, start: int, is_feature: Any) -> ImageSpan:
        pixels = {"pixel_values": tile.arguments["pixel_values"].astype(numpy.uint8)}
        data = pack(tile.arguments | pixels, self._scale, self._offset, is_feature)
        digest, end = hashlib.sha256(data).digest(), start + len(is_feature)
        return ImageSpan(start, end, digest, data, tile.columns, self._family.bidirectional)

    def _spelling(self) -> str:
        words = [{"type": "text", "text": word} for word in ("TextBefore", "TextAfter")]
        question = {"role": "user", "content": [words[0], {"type": "image"}, words[1]]}
        try:
            text = self._tokenizer.template.render([question])
        except TemplateRefusal:
            text = ""
        if text.count(self.placeholder) != 1:
            raise UnusableProcessor("the model's chat template takes none; use the model's own")
        between = text.partition("TextBefore")[2].partition("TextAfter")[0]
        return between if self.placeholder in between else self.placeholder


def _settings(folder: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """Those of the processor and of its image processor, which newer checkpoints nest in it."""
    path = folder / "processor_config.json"
    settings = json.loads(path.read_bytes()) if path.exists() else {}
    if nested := settings.get("image_processor"):
        return settings, nested
    if not (path := folder / "preprocessor_config.json").exists():
        raise FileNotFoundError(f"{path.name} is missing")
    return settings, json.loads(path.read_bytes())
