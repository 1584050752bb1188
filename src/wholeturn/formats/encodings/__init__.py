"""The ways in which families spell arguments. Each converts to and from JSON, piece by piece,
so that validation and closing only ever see JSON.

`read` consumes the arguments of one call and passes JSON on, never taking any back.
`write` spells a prefix of a JSON object.
"""

from wholeturn.formats.description import (
    Arguments,
    ElementArguments,
    JsonArguments,
    LiteralArguments,
    TaggedArguments,
)
from wholeturn.formats.encodings.elements import ElementEncoding
from wholeturn.formats.encodings.json import JsonEncoding
from wholeturn.formats.encodings.literal import LiteralEncoding
from wholeturn.formats.encodings.tagged import TaggedEncoding
from wholeturn.formats.pieces import Markers, Piece

__all__ = [
    "ElementEncoding",
    "Encoding",
    "JsonEncoding",
    "LiteralEncoding",
    "TaggedEncoding",
    "make_encoding",
]

Encoding = JsonEncoding | TaggedEncoding | ElementEncoding | LiteralEncoding


def make_encoding(arguments: Arguments, markers: Markers, head: Piece, tail: Piece) -> Encoding:
    """`head` and `tail` are the markup on both sides of the arguments."""
    match arguments:
        case JsonArguments():
            return JsonEncoding()
        case TaggedArguments():
            return TaggedEncoding(arguments, markers, head, tail)
        case ElementArguments():
            return ElementEncoding(arguments, markers, tail)
        case LiteralArguments():
            return LiteralEncoding(arguments, markers, head, tail)
