"""Reads an image as people save it, and gives it back upright, opaque and in 8-bit RGB."""

import binascii
import hashlib
import io
import math
import warnings
from contextlib import suppress
from urllib.parse import unquote_to_bytes

import numpy as np
from PIL import (
    ExifTags,
    Image,
    ImageOps,
    ImageSequence,
    PngImagePlugin,
    TiffImagePlugin,
    UnidentifiedImageError,
)

from wholeturn.core.errors import RequestError
from wholeturn.core.job import ImageFile
from wholeturn.core.limits import Limits

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")  # some of Pillow's others run outside programs
_KEPT_PIXELS = 4096 * 4096  # the most that common processors keep
_MAX_ASPECT = 200  # a processor that scales the short side up would run out of memory on a sliver
_THUMBNAIL_OR_MASK = 0b101  # bits of a TIFF frame's type
_URL_SAFE = bytes.maketrans(b"-_", b"+/")


def decode(source: str | bytes, limits: Limits) -> ImageFile:
    """Decode a data URL or a file's bytes. The caller adds to a refusal which part of the request it is."""
    data = _unpacked(source) if isinstance(source, str) else source
    if len(data) > limits.max_image_bytes:
        raise too_many_bytes(limits)
    # Editors leave megabytes of metadata in one chunk. Pillow's bound on all chunks together still holds.
    PngImagePlugin.MAX_TEXT_CHUNK = limits.max_image_bytes
    try:
        with warnings.catch_warnings(action="ignore"):  # of large images and of damaged metadata
            data = _normalised(data, limits)
    except (RequestError, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise _too_many_pixels(min(limits.max_image_pixels, 2 * (Image.MAX_IMAGE_PIXELS or 0))) from None
    except UnidentifiedImageError:
        raise RequestError("the image is not a PNG, JPEG, WebP, GIF, BMP or TIFF file") from None
    except Exception as error:  # Pillow's readers raise many types
        raise RequestError(f"the image is damaged or cut short ({str(error)[:200]})") from None
    return ImageFile(data, hashlib.sha256(data).digest())


def turn_upright(image: Image.Image) -> bool:
    """Turn it in place. False if it is known to need no turning."""
    # Damaged EXIF is no reason to refuse good pixels. Pillow turns them before it rewrites the other tags.
    with suppress(Exception):
        if image.getexif().get(ExifTags.Base.Orientation, 1) == 1:
            return False
        ImageOps.exif_transpose(image, in_place=True)
    return True


def page_numbers(image: Image.Image) -> list[int]:
    """The frames that are pages of a document. A thumbnail is not one, nor a later frame of an animation."""
    if not isinstance(image, TiffImagePlugin.TiffImageFile):
        return [0]
    pages = [
        number
        for number, _ in enumerate(ImageSequence.Iterator(image))
        if not image.tag_v2.get(ExifTags.Base.NewSubfileType, 0) & _THUMBNAIL_OR_MASK
    ] or [0]
    image.seek(pages[0])
    return pages


def too_many_bytes(limits: Limits) -> RequestError:
    return RequestError(
        f"the image is over the limit of {limits.max_image_bytes:,} bytes (--max-image-bytes)"
    )


def _too_many_pixels(limit: int) -> RequestError:
    return RequestError(f"the image is over the limit of {limit:,} pixels (--max-image-pixels)")


def _unpacked(url: str) -> bytes:
    """The bytes of a data URL. Its media type is ignored, since clients often get it wrong."""
    head, _, payload = url.partition(",")
    data = unquote_to_bytes(payload)
    if "base64" not in head.lower():
        return data
    data = data.translate(_URL_SAFE, b" \t\r\n=")
    try:
        return binascii.a2b_base64(data + b"=" * (-len(data) % 4), strict_mode=True)
    except binascii.Error:
        raise RequestError("the image's data is not valid base64, or is cut short") from None


def _normalised(data: bytes, limits: Limits) -> bytes:
    image: Image.Image = Image.open(io.BytesIO(data), formats=_FORMATS)  # reads only the header
    if (pages := len(page_numbers(image))) > 1:  # the first alone would pass for the whole document
        raise RequestError(f"the image is a TIFF file of {pages} pages: send each page as an image")
    (width, height), pixels = image.size, math.prod(image.size)
    if pixels > limits.max_image_pixels:
        raise _too_many_pixels(limits.max_image_pixels)
    if max(image.size) > _MAX_ASPECT * min(image.size):
        raise RequestError(f"the image is {width} by {height} pixels, over the limit of {_MAX_ASPECT} to 1")
    image.load()
    turned = turn_upright(image)
    if (image.format, image.mode) == ("JPEG", "RGB") and not turned and pixels <= _KEPT_PIXELS:
        return data  # as a PNG, a photograph is ten times the size
    image = _in_rgb(image)
    if pixels > _KEPT_PIXELS:
        scale = math.sqrt(_KEPT_PIXELS / pixels)
        image.thumbnail((image.width * scale, image.height * scale))
    image.info = {}
    image.save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()


def _in_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white
        levels = np.asarray(image)
        grey = (levels.clip(0, 65535) >> 8).astype(np.uint8)
        image = Image.fromarray(np.where(levels == image.info.get("transparency", -1), np.uint8(255), grey))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
