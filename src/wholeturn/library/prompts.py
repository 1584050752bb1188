"""A prompt as a Python caller gives it, images included, as the messages of a chat completion."""

import base64
import io
from collections.abc import Iterable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from PIL import Image

from wholeturn.core.errors import RequestError
from wholeturn.images.decoding import turn_upright

ImageSource = PathLike[str] | bytes | Image.Image
# One user message, whole or in parts, or messages as OpenAI's API takes them. A string is always text.
Prompt = str | ImageSource | Sequence[str | ImageSource] | Sequence[Mapping[str, Any]]

_IMAGES = (PathLike, bytes, Image.Image)
_PNG_MODES = ("1", "L", "LA", "I;16", "P", "RGB", "RGBA")


def messages_of(prompt: Prompt) -> list[dict[str, Any]]:
    if isinstance(prompt, (str, *_IMAGES)):
        return [{"role": "user", "content": _content(prompt)}]
    if isinstance(prompt, Iterable) and not isinstance(prompt, Mapping):
        items: list[Any] = list(prompt)
        if any(isinstance(item, _IMAGES) for item in items):
            return [{"role": "user", "content": _content(items)}]
        try:
            messages = list(map(dict, items))
        except (TypeError, ValueError):
            pass
        else:
            return [message | {"content": _content(message.get("content"))} for message in messages]
    raise RequestError(
        f"A prompt is a string, a list of messages, or a list of text and images, not {prompt!r:.80}",
        "messages",
    )


def _content(given: object) -> object:
    if isinstance(given, _IMAGES):
        return [_part(given)]
    return list(map(_part, given)) if isinstance(given, list | tuple) else given


def _part(given: object) -> object:
    if isinstance(given, str):
        return {"type": "text", "text": given}
    if not isinstance(given, _IMAGES):
        return given
    try:
        data = _bytes_of(given)
    except (OSError, ValueError) as error:
        raise RequestError(f"An image cannot be read: {error}", "messages") from error
    # The bytes say what format they are in, whatever the media type does.
    return {
        "type": "image_url",
        "image_url": {"url": f"data:image/png;base64,{base64.b64encode(data).decode()}"},
    }


def _bytes_of(image: ImageSource) -> bytes:
    if isinstance(image, Image.Image):
        turn_upright(upright := image.copy())
        if upright.mode not in _PNG_MODES:
            upright = upright.convert("RGBA")
        upright.save(file := io.BytesIO(), "PNG", compress_level=1)
        return file.getvalue()
    return image if isinstance(image, bytes) else Path(image).read_bytes()
