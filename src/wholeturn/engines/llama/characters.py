"""Tokens that are only part of a character, with which llama-server has trouble.

It keeps back a character's tokens until the last, and sends only that one's id. And it fails a request whose
output is not UTF-8, as one that begins inside a character is not.
"""

import codecs
from collections.abc import Sequence
from functools import cached_property

from wholeturn.core.vocabulary import Vocabulary

_LONGEST_CHARACTER = 4
_MAX_KEPT_BACK = 32


class Characters:
    """Works out how tokens make up characters of several bytes."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary

    def unfinished(self, tokens: Sequence[int]) -> bytes:
        """The bytes of a character that the tokens have begun and not ended."""
        decoder = codecs.getincrementaldecoder("utf-8")(errors="ignore")
        decoder.decode(self._vocabulary.spell(tokens[-_LONGEST_CHARACTER:]))
        return decoder.getstate()[0]

    def may_follow(self, unfinished: bytes, token: int) -> bool:
        try:
            codecs.getincrementaldecoder("utf-8")().decode(unfinished + self._vocabulary.token_bytes[token])
        except (UnicodeDecodeError, IndexError):
            return False
        return True

    def kept_back(self, text: str, last: int, count: int) -> list[int] | None:
        """`count` tokens that spell `text` together with `last`, if there are such."""
        whole, ending = text.encode(), self._vocabulary.token_bytes[last]
        if not whole.endswith(ending) or count > _MAX_KEPT_BACK:
            return None
        rest = whole[: len(whole) - len(ending)]
        ways: dict[int, list[int]] = {0: []}  # by the bytes that they cover
        for _ in range(count):
            ways = {
                end: [*tokens, token]
                for start, tokens in ways.items()
                for end in range(start + 1, len(rest) + 1)
                # A token that ended on a character's edge would have been sent.
                if whole[end] & 0xC0 == 0x80 and (token := self._ids.get(rest[start:end])) is not None
            }
        return ways.get(len(rest))

    @cached_property
    def _ids(self) -> dict[bytes, int]:
        spellings = enumerate(self._vocabulary.token_bytes)
        return {spelling: token for token, spelling in spellings if not spelling.isascii()}
