"""Decodes an image to the RGB pixels that a person would see. Limits are checked first. No I/O."""

import base64
import io
import math
from contextlib import suppress
from urllib.parse import unquote

import numpy
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError

from cake_runtime.api.errors import ApiError

MAX_IMAGE_BYTES = 20 << 20
MAX_PIXELS = 1 << 25
"""It admits a screenshot of 8K. Decoding takes up to 16 bytes for each pixel."""
MAX_JPEG_PIXELS = 1 << 26
"""It admits a phone's photo of 64 megapixels."""
_KEPT_PIXELS = 1 << 24
"""No model sees more, so a larger image is shrunk before a processor makes its copies."""
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF")
_URL_SAFE = str.maketrans("-_", "+/", " \t\r\n")


class BadImage(ApiError):
    """Its message goes on from words such as "image 1"."""

    def __init__(self, fault: str, status: int = 400) -> None:
        super().__init__(fault, None, "invalid_image", status)


def too_many_bytes() -> BadImage:
    return BadImage(f"is over the limit of {MAX_IMAGE_BYTES >> 20} MiB; send a smaller one", 413)


def is_data_url(url: str) -> bool:
    return url[:5].lower() == "data:"


def check_data_url(url: str) -> None:
    """Its media type is not checked, since clients often guess it."""
    if not (header := url[: url.find(",", 0, 256) + 1]).lower().endswith(";base64,"):
        raise BadImage("is not a data URL in base64; send data:image/png;base64,DATA")
    if (len(url) - len(header) - url.count("=", -2)) * 3 // 4 > MAX_IMAGE_BYTES:
        raise too_many_bytes()


def data_of(url: str) -> bytes:
    """Takes base64 in lines, in the alphabet for URLs, and without its padding."""
    text = unquote(url.partition(",")[2]).translate(_URL_SAFE).rstrip("=")
    try:
        return base64.b64decode(text + "=" * (-len(text) % 4), validate=True)
    except ValueError:
        raise BadImage("is not valid base64; encode the file's bytes again") from None


def decode(data: bytes) -> Image.Image:
    """An animation gives its first frame."""
    try:
        image = Image.open(io.BytesIO(data), formats=_FORMATS)  # It reads only the header.
        limit = MAX_JPEG_PIXELS if image.format in ("JPEG", "MPO") else MAX_PIXELS
        if image.width * image.height > limit:
            raise Image.DecompressionBombError
        return _as_seen(image)
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        limits = f"{MAX_PIXELS:,} pixels, or {MAX_JPEG_PIXELS:,} for a JPEG"
        raise BadImage(f"is over the limit of {limits}; scale it down", 413) from None
    except UnidentifiedImageError:
        raise BadImage("is not a JPEG, PNG, WebP or GIF file; convert it to one") from None
    except Exception as error:  # Pillow's decoders raise many kinds.
        raise BadImage(f"is damaged ({str(error)[:100]}); save it again") from None


def _as_seen(image: Image.Image) -> Image.Image:
    if (factor := _excess(image)) > 1:  # A JPEG can be decoded at a lower resolution.
        image.draft(None, (max(image.width // factor, 1), max(image.height // factor, 1)))
    image.load()
    with suppress(Exception):  # A viewer shows a picture whose metadata is damaged.
        ImageOps.exif_transpose(image, in_place=True)
    image = _rgb(image)
    return image.reduce(factor) if (factor := _excess(image)) > 1 else image


def _excess(image: Image.Image) -> int:
    return math.ceil(math.sqrt(image.width * image.height / _KEPT_PIXELS))


def _rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # Pillow would clip 16-bit grey to white.
        values = numpy.asarray(image)
        grey = (values >> 8).astype(numpy.uint8)
        grey[values == image.info.get("transparency", -1)] = 255
        image = Image.fromarray(grey)
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        with suppress(ImageCms.PyCMSError):
            screen = ImageCms.createProfile("sRGB")
            shown = ImageCms.profileToProfile(image, io.BytesIO(profile), screen, outputMode="RGB")
            image = shown or image
    if image.has_transparency_data:  # The colour under a transparent pixel is arbitrary.
        image = image if image.mode == "RGBA" else image.convert("RGBA")
        page = Image.new("RGB", image.size, "white")
        page.paste(image, mask=image)
        return page
    return image if image.mode == "RGB" else image.convert("RGB")
