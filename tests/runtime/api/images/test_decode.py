import struct
import zlib

import numpy
import pytest
from PIL import Image, ImageFile

from cake_runtime.api.images import decode as decoding
from cake_runtime.api.images.decode import BadImage, check_data_url, data_of, decode
from tests.runtime.api.images.pictures import base64_of, file_of, noise

RED, BLUE, WHITE = (255, 0, 0), (0, 0, 255), (255, 255, 255)


def halves(left=RED, right=BLUE, mode="RGB"):
    image = Image.new(mode, (64, 32), left)
    image.paste(Image.new(mode, (32, 32), right), (32, 0))
    return image


def turned(format):
    """As a phone stores a picture that it took on its side."""
    exif = Image.Exif()
    exif[0x0112] = 6
    return file_of(halves().transpose(Image.Transpose.ROTATE_90), format, exif=exif)


def palette(format):
    image = halves(0, 1, "P")
    image.putpalette([*RED, 0, 0, 0])
    return file_of(image, format, transparency=1)


SEEN = {
    "rotated JPEG": (turned("JPEG"), RED, BLUE),
    "rotated WebP": (turned("WEBP"), RED, BLUE),
    "damaged EXIF": (file_of(halves(), "JPEG", exif=b"Exif\0\0nonsense"), RED, BLUE),
    "alpha": (file_of(halves((*RED, 128), (0, 0, 0, 0), "RGBA")), (255, 127, 127), WHITE),
    "WebP with alpha": (file_of(halves((*RED, 255), (0, 0, 0, 0), "RGBA"), "WEBP"), RED, WHITE),
    "grey with alpha": (file_of(halves((0, 255), (0, 0), "LA")), (0, 0, 0), WHITE),
    "transparent colour": (file_of(halves(), transparency=BLUE), RED, WHITE),
    "palette": (palette("PNG"), RED, WHITE),
    "16 bits": (file_of(halves(0x4040, 0x100, "I;16"), transparency=0x100), (64,) * 3, WHITE),
    "1 bit": (file_of(halves(0, 1, "1")), (0, 0, 0), WHITE),
    "CMYK": (file_of(halves().convert("CMYK"), "JPEG"), RED, BLUE),
    "CMYK with a damaged profile": (
        file_of(halves().convert("CMYK"), "JPEG", icc_profile=b"nonsense"),
        RED,
        BLUE,
    ),
    "GIF": (palette("GIF"), RED, WHITE),
    "animation": (file_of(halves(), "GIF", save_all=True, append_images=[halves(BLUE)]), RED, BLUE),
}


@pytest.mark.parametrize("name", SEEN)
def test_a_file_is_read_as_people_see_it(name):
    data, left, right = SEEN[name]
    image = decode(data)
    assert (image.mode, image.size) == ("RGB", (64, 32))
    assert numpy.allclose(
        [image.getpixel((8, 16)), image.getpixel((56, 16))], [left, right], atol=4
    )


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_a_picture_larger_than_any_model_sees_is_shrunk(monkeypatch, format):
    monkeypatch.setattr(decoding, "_KEPT_PIXELS", 600)
    assert decode(turned(format)).size == (32, 16)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [5793, 10_000, 100_000])
def test_too_many_pixels_are_refused_from_the_header(monkeypatch, side):
    data = file_of(halves())
    header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    monkeypatch.setattr(ImageFile.ImageFile, "load", None)
    with pytest.raises(BadImage, match="over the limit of 33,554,432 pixels"):
        decode(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])


def test_a_jpeg_has_a_limit_of_its_own(monkeypatch):
    monkeypatch.setattr(decoding, "MAX_PIXELS", 1)
    monkeypatch.setattr(decoding, "MAX_JPEG_PIXELS", 100)
    decode(file_of(noise(10, 10), "JPEG"))
    with pytest.raises(BadImage, match="over the limit"):
        decode(file_of(noise(10, 11), "JPEG"))


@pytest.mark.parametrize("data", [b"", b"<svg/>", file_of(halves(), "TIFF")])
def test_other_formats_are_refused(data):
    with pytest.raises(BadImage, match="is not a JPEG, PNG, WebP or GIF"):
        decode(data)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "GIF"])
def test_a_damaged_file_is_read_or_refused(format):
    data, random = file_of(noise(20, 20), format), numpy.random.default_rng(0)
    with pytest.raises(BadImage, match="is damaged"):
        decode(data[:-200])
    for _ in range(100):
        damaged = bytearray(data)
        damaged[random.integers(len(data))] = random.integers(256)
        try:
            assert decode(bytes(damaged)).mode == "RGB"
        except BadImage as error:
            assert error.status in (400, 413)


def test_base64_is_taken_as_clients_write_it():
    data = bytes(range(256))
    text = base64_of(data)
    spellings = text, text.rstrip("="), f"{text[:76]}\r\n{text[76:]}\n", text.replace("+", "%2B")
    for spelling in *spellings, text.replace("+", "-").replace("/", "_"):
        assert data_of(f"data:;base64,{spelling}") == data
    for spelling in "é", "a", "a*aa":
        with pytest.raises(BadImage, match="not valid base64"):
            data_of(f"data:;base64,{spelling}")


def test_the_limit_on_bytes_is_exact(monkeypatch):
    monkeypatch.setattr(decoding, "MAX_IMAGE_BYTES", 100)
    check_data_url(f"DATA:image/png;base64,{base64_of(bytes(100))}")
    with pytest.raises(BadImage, match="over the limit"):
        check_data_url(f"data:image/png;base64,{base64_of(bytes(101))}")
