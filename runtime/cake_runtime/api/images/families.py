"""Runs each family's processor from transformers, without torch, and cuts its output into tiles.

The pixels stay bytes, which are a quarter of the size. The first stage rescales them.
"""

import math
from collections.abc import Mapping
from importlib import import_module
from inspect import signature
from typing import Any, ClassVar, NamedTuple

import numpy
from numpy.typing import NDArray
from PIL.Image import Image

from cake_planner.batching import MAX_BATCH_TOKENS
from cake_planner.model.vision import MAX_PATCHES
from cake_runtime.image_inputs import Arrays

Json = Mapping[str, Any]
_GEMMA4_TOKENS = 280
"""The largest of Gemma 4's sizes that fits in any batch."""


class Tile(NamedTuple):
    arguments: Arrays
    """Those of the model's `get_image_features`."""
    columns: int = 0
    """See `ImageSpan.columns`."""


class Family:
    image_processor_class: ClassVar[str]
    processor_class: ClassVar[str]
    options: ClassVar[Json] = {}
    bidirectional = False

    def __init__(self, config: Json, settings: Json, image_settings: Json, tokenizer: Any) -> None:
        """Takes config.json, processor_config.json and preprocessor_config.json."""
        self._images = _class(self.image_processor_class).from_dict(dict(image_settings))
        self._processor = self._new_processor(settings, _Frozen(tokenizer))
        self.placeholder: str = self._processor.image_token
        """What a chat template writes for an image."""
        self.image_token = self.placeholder
        """The token that takes a feature."""

    def process(self, image: Image) -> tuple[str, list[Tile]]:
        """Returns what replaces the placeholder, and the tower's inputs."""
        inputs = self._images(
            [image],
            do_rescale=False,
            do_normalize=False,
            input_data_format="channels_first",  # It cannot be guessed for 3 x 3 pixels.
            **self.options,
        )
        return self._processor.replace_image_token(inputs, 0), self._tiles(inputs)

    def scale_and_offset(self) -> tuple[NDArray[numpy.float32], NDArray[numpy.float32]]:
        images, ones = self._images, numpy.ones(3)
        factor = images.rescale_factor if images.do_rescale else 1
        mean, std = (images.image_mean, images.image_std) if images.do_normalize else (0, 1)
        scale, offset = (self._by_channel(c * ones / std) for c in (factor, -ones * mean))
        return scale.astype(numpy.float32), offset.astype(numpy.float32)

    def _new_processor(self, settings: Json, tokenizer: Any) -> Any:
        kind = _class(self.processor_class)
        taken = {k: v for k, v in settings.items() if k in signature(kind.__init__).parameters}
        # The parts for video and audio need torch, so they are left out.
        unchecked = type(kind.__name__, (kind,), {"check_argument_for_proper_class": _nothing})
        parts = {"image_processor": self._images, "tokenizer": tokenizer}
        return unchecked(**taken | dict.fromkeys(kind.get_attributes()) | parts)

    def _by_channel(self, values: NDArray[Any]) -> NDArray[Any]:
        """Arranges a value for each colour so that it broadcasts over `pixel_values`."""
        return values.reshape(3, 1, 1)

    def _tiles(self, inputs: Any) -> list[Tile]:
        return [Tile({"pixel_values": pixels[None]}) for pixels in inputs["pixel_values"]]


class _Gemma3(Family):
    image_processor_class = "gemma3.image_processing_pil_gemma3.Gemma3ImageProcessorPil"
    processor_class = "gemma3.processing_gemma3.Gemma3Processor"
    options: ClassVar[Json] = {"do_pan_and_scan": False}
    bidirectional = True

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.image_token = self._processor.tokenizer.image_token


class _Gemma4(Family):
    image_processor_class = "gemma4.image_processing_pil_gemma4.Gemma4ImageProcessorPil"
    processor_class = "gemma4.processing_gemma4.Gemma4Processor"

    def __init__(self, config: Json, *rest: Any) -> None:
        super().__init__(config, *rest)
        images, is_unified = self._images, config["model_type"] == "gemma4_unified"
        attention = config["text_config"].get("use_bidirectional_attention", "vision" * is_unified)
        self.bidirectional = attention == "vision"
        if self.bidirectional and images.max_soft_tokens > MAX_BATCH_TOKENS:
            images.max_soft_tokens = _GEMMA4_TOKENS
        if is_unified:  # Its own processor needs torch, and only merges the patches that pool.
            images.patch_size *= images.pooling_kernel_size
            images.pooling_kernel_size = 1

    def _by_channel(self, values: NDArray[Any]) -> NDArray[Any]:
        return numpy.tile(values, self._images.patch_size**2)

    def _tiles(self, inputs: Any) -> list[Tile]:
        is_real = inputs["image_position_ids"][0, :, 0] >= 0
        return [Tile({k: inputs[k][:, is_real] for k in ("pixel_values", "image_position_ids")})]


class _Qwen(Family):
    image_processor_class = "qwen2_vl.image_processing_pil_qwen2_vl.Qwen2VLImageProcessorPil"
    processor_class = "qwen3_vl.processing_qwen3_vl.Qwen3VLProcessor"

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        size = self._images.size
        size["longest_edge"] = min(size["longest_edge"], MAX_PATCHES * self._images.patch_size**2)

    def _by_channel(self, values: NDArray[Any]) -> NDArray[Any]:
        return values.repeat(self._images.temporal_patch_size * self._images.patch_size**2)

    def _tiles(self, inputs: Any) -> list[Tile]:
        arguments = {name: inputs[name] for name in ("pixel_values", "image_grid_thw")}
        return [Tile(arguments, int(inputs["image_grid_thw"][0, 2]) // self._images.merge_size)]


class _Idefics3(Family):
    image_processor_class = "idefics3.image_processing_pil_idefics3.Idefics3ImageProcessorPil"
    processor_class = "idefics3.processing_idefics3.Idefics3Processor"
    options: ClassVar[Json] = {"do_pad": False, "return_row_col_info": True}

    def _tiles(self, inputs: Any) -> list[Tile]:
        return [Tile({"pixel_values": pixels[None, None]}) for pixels in inputs["pixel_values"][0]]


class _SmolVlm(_Idefics3):
    """Its own processor expands a placeholder alike, but needs a package for videos."""

    image_processor_class = "smolvlm.image_processing_pil_smolvlm.SmolVLMImageProcessorPil"


class _Mistral3(Family):
    image_processor_class = "pixtral.image_processing_pil_pixtral.PixtralImageProcessorPil"

    def __init__(self, config: Json, *rest: Any) -> None:
        patch = config["vision_config"].get("patch_size", 14)
        merge = config.get("spatial_merge_size", 2)
        self._side = patch * merge
        super().__init__(config, *rest)
        size, self._images.patch_size = self._images.size, self._side
        most = math.isqrt(MAX_PATCHES) // merge * self._side
        size["longest_edge"] = min(size["longest_edge"], most)

    def _new_processor(self, settings: Json, tokenizer: Any) -> Any:
        return _PixtralProcessor(self._side, settings)

    def _tiles(self, inputs: Any) -> list[Tile]:
        sizes = numpy.array(inputs["image_sizes"], numpy.int64)
        return [Tile({"pixel_values": inputs["pixel_values"][0][None], "image_sizes": sizes})]


class _PixtralProcessor:
    """transformers' own cannot be imported without torch."""

    def __init__(self, side: int, settings: Json) -> None:
        self._side = side
        self.image_token: str = settings.get("image_token", "[IMG]")
        self._break: str = settings.get("image_break_token", "[IMG_BREAK]")
        self._end: str = settings.get("image_end_token", "[IMG_END]")

    def replace_image_token(self, inputs: Any, index: int) -> str:
        rows, columns = (pixels // self._side for pixels in inputs["image_sizes"][index])
        return self._break.join([self.image_token * columns] * rows) + self._end


FAMILIES: dict[str, type[Family]] = {
    "gemma3": _Gemma3,
    **dict.fromkeys(("gemma4", "gemma4_unified"), _Gemma4),
    "idefics3": _Idefics3,
    "mistral3": _Mistral3,
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen3_vl", "qwen3_vl_moe"), _Qwen),
    "smolvlm": _SmolVlm,
}


def _class(path: str) -> Any:
    module, _, name = path.rpartition(".")
    return getattr(import_module(f"transformers.models.{module}"), name)


def _nothing(*_: object) -> None:
    pass


class _Frozen:
    """A tokenizer to which a processor cannot add tokens, since other threads are using it."""

    add_special_tokens = _nothing

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tokenizer, name)
