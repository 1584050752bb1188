"""Call ids in the shape that a family's template demands."""

import hashlib
import re

from wholeturn.formats.description import Format


def new_call_id(format: Format, name: str, number: int, nonce: str) -> str:
    """`number` counts calls across the conversation."""
    if format.calls.ids == "numbered":
        return f"functions.{name}:{number}"
    digest = hashlib.sha256(f"{nonce}/{number}".encode()).hexdigest()
    return digest[:9] if format.calls.ids == "alnum9" else f"call_{digest[:24]}"


def past_call_id(format: Format, given: str, name: str, number: int) -> str:
    """Foreign ids are hashed rather than cut: a suffix can collide, or hold an underscore."""
    fits = format.calls.ids == "random" or (
        format.calls.ids == "alnum9" and re.fullmatch("[a-zA-Z0-9]{9}", given)
    )
    return given if fits and given else new_call_id(format, name, number, given)
