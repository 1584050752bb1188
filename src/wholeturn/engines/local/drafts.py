"""Cheap guesses at the next token, from the schema's keys, the text so far and n-grams.

A guess only decides what is fed to the model early. A wrong one costs time and changes nothing.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from wholeturn.core.vocabulary import Vocabulary
from wholeturn.engines.local.key_drafts import TAIL_BYTES, KeyDrafter
from wholeturn.engines.local.network import TokenIds, is_among
from wholeturn.engines.local.ngrams import CONTEXT_TOKENS, NgramProposer

_WINDOW_BYTES = 1 << 16  # how far back a match is looked for
_TOKEN_BYTES = 20  # enough text to tell its first token
_NOT_TEXT = b"\xff"
_FROM_KEYS, _FROM_NGRAMS = 0, None
# How often a guess is right before a job has a record of its own, by kind: from the keys of the schema, and
# then from a match of one token, of two, and so on.
_PRIOR_RATES = (0.9, 0.3, 0.45, 0.6, 0.7, 0.8)
_OPENS_VALUE = re.compile(rb'"?:? ?"')
_ENDS_PHRASE = re.compile(rb"[,.:?]( [^\"]|\Z)")
_PRIOR_WEIGHT = 4.0
_LONGEST_MATCH = len(_PRIOR_RATES) - 1


@dataclass(frozen=True, slots=True)
class Guess:
    """A draft token, the source that it came from, and its chance of being right."""

    token: int
    kind: int | None
    chance: float


class Drafter:
    """Guesses for one job, and learns how far to trust each kind of guess.

    It matches bytes, not tokens: ` Lisbon` is one token in a prompt, and three after a JSON quote.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        context: Sequence[int],
        key_lists: Sequence[Sequence[str]] = (),
        ngrams: NgramProposer | None = None,
    ) -> None:
        self._ngrams = ngrams or NgramProposer(vocabulary)
        self._vocabulary = vocabulary
        self._spellings = vocabulary.token_bytes
        self._recent: list[int] = []
        self._text = bytearray()
        self._right = [rate * _PRIOR_WEIGHT for rate in _PRIOR_RATES]
        self._tried = [_PRIOR_WEIGHT] * len(_PRIOR_RATES)
        self.extend(context[-_WINDOW_BYTES:])
        self._keys = KeyDrafter(key_lists, bytes(self._text)) if key_lists else None

    def extend(self, tokens: Sequence[int]) -> None:
        self._recent = [*self._recent, *tokens][-_LONGEST_MATCH:]
        self._text += b"".join(map(self._spell, tokens))
        del self._text[:-_WINDOW_BYTES]

    def learn(self, before: Sequence[int], allowed: TokenIds | None, guess: Guess | None, token: int) -> None:
        """The model chose `token`, after the tokens `before`."""
        self._ngrams.record(before, allowed, token)
        if guess and guess.kind is not _FROM_NGRAMS:
            self._right[guess.kind] += guess.token == token
            self._tried[guess.kind] += 1

    def guess(self, ahead: Sequence[int], allowed: TokenIds | None) -> Guess | None:
        """The likeliest token to follow the context and `ahead`."""
        guess = self._from_keys(ahead, allowed) or self._from_text(ahead, allowed)
        ngram = self._ngrams.likeliest([*self._recent, *ahead[-CONTEXT_TOKENS:]], allowed)
        if ngram and (guess is None or ngram[1] > guess.chance):
            return Guess(ngram[0], _FROM_NGRAMS, ngram[1])
        return guess

    def _from_keys(self, ahead: Sequence[int], allowed: TokenIds | None) -> Guess | None:
        if self._keys is None or allowed is None:
            return None
        written = self._text[self._text.rfind(_NOT_TEXT) + 1 :][-TAIL_BYTES:] + b"".join(
            map(self._spell, ahead)
        )
        for text in self._keys.continuations(bytes(written)):
            tokens = self._vocabulary.encode(text.decode(errors="ignore"))
            if tokens and is_among(tokens[0], allowed):
                return self._rated(tokens[0], _FROM_KEYS)
        return None

    def _from_text(self, ahead: Sequence[int], allowed: TokenIds | None) -> Guess | None:
        """What followed the last time that the text of the last few tokens appeared."""
        tail = [self._spell(token) for token in [*self._recent, *ahead[-_LONGEST_MATCH:]][-_LONGEST_MATCH:]]
        for length in range(len(tail), 0, -1):
            text = b"".join(tail[-length:])
            # A word that opens a string had a space before it in the prompt, and maybe no capital.
            opens_word = length < len(tail) and not tail[-length - 1][-1:].isalnum() and text[:1].isalnum()
            in_json = self._keys is not None and length < _LONGEST_MATCH
            if in_json and _OPENS_VALUE.fullmatch(text):  # it would guess the value before
                return None
            for wanted in (b" " + text, text, text.lower()) if opens_word else (text,):
                following = self._text_after(wanted)
                if in_json and _ENDS_PHRASE.match(following):  # the value ends here, as the n-grams can tell
                    return None
                token = next(iter(self._vocabulary.encode(following.decode(errors="ignore"))), None)
                if token is not None and is_among(token, allowed):
                    return self._rated(token, length)
        return None

    def _text_after(self, text: bytes) -> bytes:
        found = self._text.rfind(text, 0, -1)
        start = found + len(text)
        return b"" if found < 0 else bytes(self._text[start : start + _TOKEN_BYTES]).partition(_NOT_TEXT)[0]

    def _rated(self, token: int, kind: int) -> Guess:
        return Guess(token, kind, self._right[kind] / self._tried[kind])

    def _spell(self, token: int) -> bytes:
        is_text = token < len(self._spellings) and token not in self._vocabulary.control_ids
        return self._spellings[token] if is_text else _NOT_TEXT
