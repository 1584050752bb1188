"""Images as files, and as each API's parts."""

import base64
import io
import struct
import zlib

from PIL import Image

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"


def saved(image="red", format="PNG", **options):
    image = Image.new("RGB", (64, 48), image) if isinstance(image, str) else image
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def claiming(width, height):
    """A small PNG whose header claims this size."""
    data = saved()
    header = b"IHDR" + struct.pack("!II", width, height) + data[24:29]
    return data[:12] + header + struct.pack("!I", zlib.crc32(header)) + data[33:]


def data_url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def part(source, path=CHAT):
    """`source` is a file's bytes, or a URL."""
    url = source if isinstance(source, str) else data_url(source)
    if path == CHAT:
        return {"type": "image_url", "image_url": {"url": url}}
    if path == RESPONSES:
        return {"type": "input_image", "image_url": url}
    if isinstance(source, str):
        return {"type": "image", "source": {"type": "url", "url": url}}
    data = url.partition(",")[2]
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}


def user(*parts):
    return {"role": "user", "content": list(parts)}
