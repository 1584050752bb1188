"""Tokenises a long text in pieces, and remembers them, so that an agent's history is tokenised once.

Prompts are made in short-lived workers. The pieces are kept in memory that is mapped before those
are forked, so all share it. A worker may be killed at any moment, so nothing is locked: each entry
carries a checksum, and one that was torn or overwritten is a miss.
"""

import hashlib
import mmap
import re
import struct
import zlib
from array import array
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any

from wholeturn.core.limits import MIB
from wholeturn.core.tenancy import TENANT

Encode = Callable[[str], list[int]]

_PIECE_CHARS = 16384
_CONTEXT_CHARS = 96  # on each side of a cut; more than any token spans
# Every pre-tokenizer ends a word here, whatever stands further off. The second kind is before markup,
# the only place at which a tokenizer that adds a leading space can be cut.
_PLACES = [re.compile(rf"(?<=[^\W_])(?=[{signs}])") for signs in (r' \n",.:;)}，。、', r"<\[")]
_TRIES = 8  # for each kind of place
_MIN_KEPT_CHARS = 256

_RING_BYTES = 128 * MIB  # four bytes a token; untouched pages cost nothing
_SLOTS = 1 << 20
_OFFSET = struct.Struct("I")
_ENTRY = struct.Struct("II")  # the size of the tokens, and a checksum of them with their key
_RING_START = _OFFSET.size * (1 + _SLOTS)  # the place of the next entry comes first, then the slots


class TokenCache:
    """The tokens of pieces of text, for one tokenizer. A copy sent to another process starts empty."""

    def __init__(self, token_bytes: Sequence[bytes], ring_bytes: int = _RING_BYTES) -> None:
        self._spellings = b"\0".join(token_bytes)
        self._ring_bytes = ring_bytes
        self._memory = mmap.mmap(-1, _RING_START + ring_bytes)

    def __reduce__(self) -> tuple[Any, ...]:
        return TokenCache, ([self._spellings], self._ring_bytes)

    def encode(self, text: str, encode: Encode) -> list[int]:
        """The same tokens as `encode(text)`, in time that grows with the new text."""
        tokens: list[int] = []
        start = 0
        for beyond in range(_PIECE_CHARS, len(text) - _CONTEXT_CHARS, _PIECE_CHARS):
            for cut in _places(text, beyond):
                key = _key(text[start : cut + _CONTEXT_CHARS], cut - start)
                piece = self._get(key)
                if piece is None and self._is_clean(text, cut, encode):
                    piece = self._put(key, encode(text[start:cut]))
                if piece is not None:
                    tokens += piece
                    start = cut
                    break
        tokens += self._whole(text[start:], encode)
        return tokens

    def _is_clean(self, text: str, cut: int, encode: Encode) -> bool:
        """Whether the two sides of a cut are tokenised apart as they are together.

        In a long repetition, merges depend on where it began. So no token may be able to span the cut,
        and then only rules that reach a short way are left, on which the tokenizer is asked.
        """
        before, after = text[cut - _CONTEXT_CHARS : cut], text[cut : cut + _CONTEXT_CHARS]
        if before[-1].encode()[-1:] + after[0].encode()[:1] in self._spellings:
            return False
        return encode(before) + encode(after) == encode(before + after)

    def _whole(self, text: str, encode: Encode) -> Sequence[int]:
        if len(text) < _MIN_KEPT_CHARS:
            return encode(text)
        key = _key(text, len(text))
        return self._get(key) or self._put(key, encode(text))

    def _get(self, key: bytes) -> Sequence[int] | None:
        (at,) = _OFFSET.unpack_from(self._memory, _slot(key))
        if not _RING_START <= at <= len(self._memory) - _ENTRY.size:
            return None
        size, checksum = _ENTRY.unpack_from(self._memory, at)
        if size > self._ring_bytes // 8:
            return None
        data = self._memory[at + _ENTRY.size : at + _ENTRY.size + len(key) + size]
        return array("I", data[len(key) :]) if data.startswith(key) and zlib.crc32(data) == checksum else None

    def _put(self, key: bytes, tokens: list[int]) -> list[int]:
        data = key + array("I", tokens).tobytes()
        entry = _ENTRY.pack(len(data) - len(key), zlib.crc32(data)) + data
        if len(entry) <= self._ring_bytes // 8:
            (at,) = _OFFSET.unpack_from(self._memory, 0)
            if not _RING_START <= at <= len(self._memory) - len(entry):
                at = _RING_START
            _OFFSET.pack_into(self._memory, 0, at + len(entry))
            self._memory[at : at + len(entry)] = entry
            _OFFSET.pack_into(self._memory, _slot(key), at)
        return tokens


def _places(text: str, start: int) -> Iterator[int]:
    end = min(start + _PIECE_CHARS, len(text)) - _CONTEXT_CHARS
    for pattern in _PLACES:
        yield from (found.start() for found in islice(pattern.finditer(text, start, end), _TRIES))


def _key(text: str, length: int) -> bytes:
    return hashlib.sha256(f"{TENANT.get()!r} {length} {text}".encode(errors="surrogatepass")).digest()


def _slot(key: bytes) -> int:
    return _OFFSET.size * (1 + int.from_bytes(key[:4]) % _SLOTS)
