"""How the model punctuates, learned from all jobs: ` "` after `":`, or the end after a call's closing tag.

A grammar leaves these to the model, which then nearly always does the same. Only punctuation and control
tokens are remembered, so no job's words or numbers can show in another's guesses.
"""

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache

from wholeturn.core.vocabulary import Vocabulary
from wholeturn.engines.local.network import TokenIds, is_among

CONTEXT_TOKENS = 3
_WORD, _NUMBER = -1, -2  # stand for all the tokens that are not remembered
_MAX_CONTEXTS = 1 << 14  # then it starts afresh
_DOUBT = 0.7  # as if the model had done something else this many times
_FOLLOWERS_KEPT = 6
_SHAPES_KEPT = 1024


class NgramProposer:
    """Guesses punctuation from the last few tokens. One thread records, and any may ask."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._shape = lru_cache(_SHAPES_KEPT)(self._shape_of)
        self._counts: dict[tuple[int | None, ...], Counter[int]] = {}

    def record(self, before: Sequence[int], allowed: TokenIds | None, token: int) -> None:
        if len(self._counts) > _MAX_CONTEXTS:
            self._counts = {}
        for context in self._contexts(before, allowed):
            counts = Counter(self._counts.get(context))  # a copy, since another thread may be reading
            counts[self._shape(token)] += 1
            self._counts[context] = Counter(dict(counts.most_common(_FOLLOWERS_KEPT)))

    def likeliest(self, before: Sequence[int], allowed: TokenIds | None) -> tuple[int, float] | None:
        """A token and its chance, from the most exact context that has been met."""
        for context in self._contexts(before, allowed):
            counts = self._counts.get(context, Counter())
            possible = {shape: n for shape, n in counts.items() if shape < 0 or is_among(shape, allowed)}
            if possible:
                token = max(possible, key=lambda shape: possible[shape] * (shape >= 0))
                return (token, possible[token] / (sum(possible.values()) + _DOUBT)) if token >= 0 else None
        return None

    def _contexts(self, before: Sequence[int], allowed: TokenIds | None) -> list[tuple[int | None, ...]]:
        """The size of a mask says much about the place in a grammar."""
        shapes = [self._shape(token) for token in before[-CONTEXT_TOKENS:]]
        size = -1 if allowed is None else len(allowed)
        return [(size, *shapes), (size, *shapes[-1:]), (None, *shapes), (None, *shapes[-1:])]

    def _shape_of(self, token: int) -> int:
        if token in self._vocabulary.control_ids or token >= len(self._vocabulary.token_bytes):
            return token
        spelling = self._vocabulary.token_bytes[token]
        if any(byte > 127 or chr(byte).isalpha() for byte in spelling):
            return _WORD
        return _NUMBER if any(chr(byte).isdigit() for byte in spelling) else token
