"""Dataclass fields that carry their own help text, for flags and metrics."""

from dataclasses import field
from typing import TypeVar

_Value = TypeVar("_Value")


def described(default: _Value, meaning: str, **metadata: object) -> _Value:
    """A field with `meaning` under the key "help" of its metadata."""
    return field(default=default, metadata={"help": meaning, **metadata})
