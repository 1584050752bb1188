"""Images as people save them."""

import base64
import io
import random
import struct

import pytest
from PIL import ExifTags, Image

from tests.support.images import claiming, data_url, saved
from wholeturn.core.errors import RequestError
from wholeturn.core.limits import Limits
from wholeturn.images.decoding import decode

RED, WHITE, GREY = (255, 0, 0), (255, 255, 255), (128, 128, 128)
NOISE = Image.frombytes("RGB", (64, 64), random.Random(0).randbytes(64 * 64 * 3))


def flat(mode, colour):
    return Image.new(mode, (16, 16), colour)


def read(source, **limits):
    return Image.open(io.BytesIO(decode(source, Limits(**limits)).data))


FILES = {
    "jpeg": (saved("red", "JPEG", progressive=True), RED),
    "webp": (saved("red", "WEBP"), RED),
    "bmp": (saved("red", "BMP"), RED),
    "animated gif": (saved("red", "GIF", save_all=True, append_images=[flat("RGB", "blue")]), RED),
    "alpha": (saved(flat("RGBA", (0, 0, 0, 0))), WHITE),
    "half alpha in webp": (saved(flat("RGBA", (0, 0, 0, 127)), "WEBP", lossless=True), GREY),
    "grey with alpha": (saved(flat("LA", (0, 0))), WHITE),
    "palette": (saved(flat("RGB", "red").quantize()), RED),
    "palette with a clear colour": (saved(flat("RGB", "red").quantize(), "GIF", transparency=0), WHITE),
    "rgb with a clear colour": (saved("red", transparency=RED), WHITE),
    "cmyk": (saved(flat("CMYK", (0, 255, 255, 0)), "JPEG"), RED),
    "grey jpeg": (saved(flat("L", 128), "JPEG"), GREY),
    "16 bits": (saved(flat("I;16", 128 << 8)), GREY),
    "16 bits in tiff": (saved(flat("I;16", 128 << 8), "TIFF"), GREY),
    "one bit": (saved(flat("1", 1)), WHITE),
    "damaged exif": (saved("red", exif=b"Exif\0\0not a directory"), RED),
    "megabytes of metadata": (saved("red", icc_profile=b"x" * 2_000_000), RED),
}


@pytest.mark.parametrize("name", FILES)
def test_each_kind_of_file_shows_its_colour_whatever_its_media_type(name):
    data, colour = FILES[name]
    image = read(data_url(data))
    assert (image.mode, image.has_transparency_data) == ("RGB", False)
    assert image.getpixel((8, 8)) == pytest.approx(colour, abs=3)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_a_photograph_is_turned_upright_once(format):
    (lying := Image.new("RGB", (64, 32), "blue")).paste("red", (0, 0, 32, 32))
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    image = read(saved(lying, format, exif=exif))
    assert (image.size, ExifTags.Base.Orientation in image.getexif()) == ((32, 64), False)
    assert image.getpixel((16, 8)) == pytest.approx(RED, abs=3)


def test_every_spelling_of_base64_gives_the_same_image():
    data = saved(NOISE)
    plain = base64.b64encode(data).decode()
    spellings = (
        base64.encodebytes(data).decode().replace("\n", "\r\n"),
        base64.urlsafe_b64encode(data).decode().rstrip("="),
        plain.replace("+", "%2B").replace("=", "%3D"),
    )
    decoded = {decode(f"DATA:image/jpeg;charset=utf-8;BASE64,{text}", Limits()) for text in spellings}
    assert decoded == {decode(data, Limits())}


@pytest.mark.parametrize(
    ("source", "limits", "said"),
    [
        *((saved(NOISE, kind)[:-900], {}, "cut short") for kind in ("PNG", "JPEG", "WEBP", "GIF")),
        (b"", {}, "not a PNG"),
        (b"<svg/>", {}, "not a PNG"),
        (saved("red", "EPS"), {}, "not a PNG"),
        ("data:image/png;base64,not*base64", {}, "not valid base64"),
        (claiming(50_000, 50_000), {}, "64,000,000 pixels"),
        (claiming(10_000, 10_000), {}, "64,000,000 pixels"),
        (saved(), {"max_image_pixels": 64 * 48 - 1}, "--max-image-pixels"),
        (saved(NOISE), {"max_image_bytes": 1000}, "--max-image-bytes"),
        (saved(Image.new("RGB", (1, 201))), {}, "200 to 1"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_image_is_refused_with_its_cause(source, limits, said):
    with pytest.raises(RequestError, match=said):
        read(source, **limits)


def test_a_huge_image_is_shrunk_to_what_a_processor_would_keep():
    assert read(saved(Image.new("1", (8192, 2304)))).size == pytest.approx((7723, 2172), abs=2)


def test_damage_anywhere_gives_an_image_or_a_refusal():
    rng, outcomes = random.Random(0), set()
    for _ in range(300):
        data = bytearray(rng.choice(list(FILES.values()))[0])
        data[rng.randrange(len(data))] = rng.randrange(256)
        try:
            outcomes.add(read(bytes(data), max_image_pixels=10**6).mode)
        except RequestError:
            outcomes.add("refused")
    assert outcomes == {"RGB", "refused"}


def test_a_photograph_is_turned_although_another_of_its_tags_has_the_wrong_type():
    tags = struct.pack(
        "<HHHI4sHHI4sI", 2, ExifTags.Base.Orientation, 3, 1, b"\6", ExifTags.Base.XResolution, 2, 3, b"72", 0
    )
    assert read(saved(Image.new("RGB", (64, 32)), "JPEG", exif=b"Exif\0\0II*\0\x08\0\0\0" + tags)).size == (
        32,
        64,
    )


def test_a_tiff_of_several_pages_is_refused_and_a_thumbnail_is_no_page():
    with pytest.raises(RequestError, match="2 pages"):
        read(saved("red", "TIFF", save_all=True, append_images=[flat("RGB", "blue")]))
    thumbnail = flat("RGB", "blue")
    thumbnail.encoderinfo = {"tiffinfo": {ExifTags.Base.NewSubfileType: 1}}
    assert read(saved("red", "TIFF", save_all=True, append_images=[thumbnail])).getpixel((0, 0)) == RED
