"""Words of our own in a conversation."""

from collections.abc import Sequence
from dataclasses import replace

from wholeturn.core.request import Message


def with_note(messages: Sequence[Message], note: str) -> tuple[Message, ...]:
    """The note goes in the system message, so that requests with the same one share their prefix."""
    if messages and messages[0].role == "system":
        return (replace(messages[0], content=f"{messages[0].content}\n\n{note}".lstrip()), *messages[1:])
    return (Message("system", note), *messages)
