"""Cheap guesses at the next token, from the text so far and from the grammar.

A guess only decides what is fed to the model early. A wrong one costs time and changes nothing.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from wholeturn.engines.local.runner import TokenIds
from wholeturn.model.vocabulary import Vocabulary

_WINDOW_TOKENS = 16384  # how far back a match is looked for
_FEW_TOKENS = 256  # a mask this small may be the ways to spell one text
_FROM_GRAMMAR = 0
# How often a guess is right before a job has a record of its own, by kind: from the grammar, then
# from a match of one token, of two, and so on.
_PRIOR_RATES = (0.9, 0.3, 0.45, 0.6, 0.7, 0.8)
_PRIOR_WEIGHT = 4.0


@dataclass(frozen=True, slots=True)
class Guess:
    token: int
    kind: int
    chance: float


def token_letters(vocabulary: Vocabulary) -> list[str]:
    """One character for each token, so that `str.rfind` can search tokens.

    Tokens that differ only by a leading space or case share one: a name copied into a JSON string
    loses the space that it had in the prompt.
    """
    first: dict[bytes, str] = {}
    letters = [
        first.setdefault(spelling.removeprefix(b" ").lower(), chr(token))
        for token, spelling in enumerate(vocabulary.token_bytes)
    ]
    return letters + [chr(token) for token in range(len(letters), vocabulary.size)]


class Drafter:
    """Guesses for one job, and learns how far to trust each kind of guess."""

    def __init__(self, vocabulary: Vocabulary, letters: Sequence[str], context: Sequence[int]) -> None:
        self._spellings = vocabulary.token_bytes
        self._letters = letters
        self._tokens: list[int] = []
        self._text = ""
        self._right = [rate * _PRIOR_WEIGHT for rate in _PRIOR_RATES]
        self._tried = [_PRIOR_WEIGHT] * len(_PRIOR_RATES)
        self.extend(context[-_WINDOW_TOKENS:])

    def extend(self, tokens: Sequence[int]) -> None:
        self._tokens += tokens
        self._text += self._spell(tokens)
        if len(self._tokens) > 2 * _WINDOW_TOKENS:
            self._tokens, self._text = self._tokens[-_WINDOW_TOKENS:], self._text[-_WINDOW_TOKENS:]

    def learn(self, guess: Guess, right: bool) -> None:
        self._right[guess.kind] += right
        self._tried[guess.kind] += 1

    def guess(self, ahead: Sequence[int], allowed: TokenIds | None) -> Guess | None:
        """The likeliest token to follow the context and `ahead`."""
        guesses = [guess for guess in (self._from_grammar(allowed), self._from_text(ahead, allowed)) if guess]
        return max(guesses, key=lambda guess: guess.chance, default=None)

    def _from_text(self, ahead: Sequence[int], allowed: TokenIds | None) -> Guess | None:
        """What followed the last time that the same few tokens appeared."""
        longest = len(_PRIOR_RATES) - 1
        tail = self._text[-longest:] + self._spell(ahead[-longest:])
        for length in range(min(longest, len(tail)), 0, -1):
            found = self._text.rfind(tail[-length:], 0, -1)
            if found >= 0 and self._is_allowed(token := self._tokens[found + length], allowed):
                return self._rated(token, length)
        return None

    def _from_grammar(self, allowed: TokenIds | None) -> Guess | None:
        """The longest token that every choice agrees with.

        The last token of a forced text is left to the model, which might merge it with what follows:
        ` "` against ` "$`. It seldom does.
        """
        if allowed is None or len(allowed) > _FEW_TOKENS:
            return None
        choices = sorted((self._spellings[token], token) for token in allowed.tolist())
        guess = None
        for spelling, token in choices:
            if not choices[-1][0].startswith(spelling):
                break
            guess = self._rated(token, _FROM_GRAMMAR)
        return guess

    def _is_allowed(self, token: int, allowed: TokenIds | None) -> bool:
        if allowed is None:
            return token < len(self._spellings)
        return bool(allowed[min(int(np.searchsorted(allowed, token)), len(allowed) - 1)] == token)

    def _rated(self, token: int, kind: int) -> Guess:
        return Guess(token, kind, self._right[kind] / self._tried[kind])

    def _spell(self, tokens: Sequence[int]) -> str:
        return "".join([self._letters[token] for token in tokens])
