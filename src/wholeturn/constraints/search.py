"""Finds an ending for any llguidance grammar, by trying texts on its byte matcher.

The matcher shows only which bytes may come next, so that set stands for its state. A walk takes a move
that closes something whenever it can, and otherwise one that it has not yet made from a state like
this. What it wrote on its detours is then cut out.
"""

from __future__ import annotations

import string
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from llguidance import LLMatcher

from wholeturn.core.fuel import Fuel, OutOfFuel

_ENDINGS = b"\"'>`;\n."
_BEGINNINGS = b"([{<,\\ \t\r"
_PLAIN = (string.digits + string.ascii_letters + string.punctuation).encode()
_BYTE_ORDER = bytes(
    dict.fromkeys([*_ENDINGS, *_PLAIN.translate(None, _BEGINNINGS), *_BEGINNINGS, *range(0xF5)])
)
_MARKS = frozenset(string.punctuation.encode() + b" \n")
_MAX_PHRASES = 256
_MAX_MOVES = 1000  # beyond those that close what is open
_MAX_RUN = 64  # of one byte; a state that takes more is taken for a loop
_DETOUR_BYTES_PER_STEP = 4
_MAX_CUT_MOVES = 32
_FREE_TEXT = 100  # bytes allowed at once, among which a bracket closes nothing


class Phrase(NamedTuple):
    """A literal of the grammar, and where it stands in its sequence."""

    text: str
    first: bool = False
    last: bool = False


@dataclass(frozen=True, slots=True)
class Phrasebook:
    """The texts that a search for a grammar's ending tries, by what they tend to do."""

    closers: tuple[bytes, ...]
    openers: tuple[bytes, ...]
    others: tuple[bytes, ...]  # openers among them, last

    @classmethod
    def of(cls, phrases: Iterable[Phrase]) -> Phrasebook:
        known = [Phrase(text, first=True) for text in "([{"] + [Phrase(text, last=True) for text in ")]}"]
        known += sorted({phrase for phrase in phrases if phrase.text.strip()}, key=lambda p: (len(p.text), p))

        def texts(chosen: Iterable[Phrase]) -> tuple[bytes, ...]:
            return tuple(dict.fromkeys(phrase.text.encode() for phrase in chosen))[:_MAX_PHRASES]

        openers = texts(phrase for phrase in known if phrase.first and not phrase.last)
        closers = texts(p for p in known if p.last and not p.first and p.text.encode() not in openers)
        return cls(
            closers, openers, texts(sorted(known, key=lambda phrase: phrase.first and not phrase.last))
        )


def find_ending(matcher: LLMatcher, prefix: str, book: Phrasebook, fuel: Fuel) -> str | None:
    """`matcher` has read `prefix`."""
    depth = 4 + sum(map(prefix.encode().count, book.openers))
    moves = None
    with suppress(OutOfFuel):
        moves = _Walk(book, depth, fuel).moves(matcher.deep_copy())
        if moves is not None:
            _shorten(matcher, moves, book, fuel)
    return None if moves is None else b"".join(moves).decode()


class _Walk:
    def __init__(self, book: Phrasebook, depth: int, fuel: Fuel) -> None:
        self.book, self.depth, self.fuel = book, depth, fuel
        self.made: Counter[tuple[bytes, bytes]] = Counter()
        self.seen: set[bytes] = set()
        self.loops: set[tuple[bytes, bytes]] = set()

    def moves(self, matcher: LLMatcher) -> list[bytes] | None:
        moves: list[bytes] = []
        detour_bytes = 0
        while not matcher.is_accepting():
            state = matcher.compute_logit_bias()
            self.seen.add(state)
            if len(moves) > self.depth + _MAX_MOVES or matcher.is_error():
                return None
            if not (chosen := self.closing(matcher, state)):
                # In an ambiguous grammar each byte costs more than the last, so a long detour costs extra.
                self.fuel.burn(detour_bytes // _DETOUR_BYTES_PER_STEP)
                if not (chosen := self.exploring(matcher, state)):
                    return None
                detour_bytes += min(len(chosen[0]), _MAX_RUN)
            move, matcher = chosen
            self.made[state, move] += 1
            moves.append(move)
        return moves

    def closing(self, matcher: LLMatcher, state: bytes) -> tuple[bytes, LLMatcher] | None:
        narrow = len(state) - state.count(0) < _FREE_TEXT
        for move, after in self.tried(matcher, state, self.book.closers):
            if after.is_accepting():
                return move, after
            if self.made[state, move] < self.depth and (
                narrow or after.compute_logit_bias() not in self.seen or self.runs_out(after, move)
            ):
                return move, after
        return None

    def runs_out(self, matcher: LLMatcher, closer: bytes) -> bool:
        """Free text takes a closer any number of times. Where it closes something, it soon cannot."""
        repeated = list(closer * self.depth)
        self.fuel.burn(1 + len(repeated) // 64)
        return matcher.deep_copy().try_consume_tokens(repeated) < len(repeated)

    def exploring(self, matcher: LLMatcher, state: bytes) -> tuple[bytes, LLMatcher] | None:
        options = []
        for move, after in self.tried(matcher, state, dict.fromkeys([*_singles(state), *self.book.others])):
            if not after.is_accepting() and len(move) == 1 and after.compute_logit_bias() == state:
                move += self.run(after, move, state)
            if after.is_accepting():
                return move, after
            onward = after.compute_logit_bias()
            opens = move[0] in _BEGINNINGS or any(
                each.startswith(move) or move.startswith(each) for each in self.book.openers
            )
            options.append(
                ((self.made[state, move] + (onward == state) + opens, onward in self.seen), move, after)
            )
        return min(options, key=lambda option: option[0])[1:] if options else None

    def tried(
        self, matcher: LLMatcher, state: bytes, moves: Iterable[bytes]
    ) -> Iterator[tuple[bytes, LLMatcher]]:
        """The legal ones, each with all that the grammar forces after it."""
        for move in (move for move in moves if state[move[0]]):
            self.fuel.burn()
            after = matcher.deep_copy()
            if after.try_consume_tokens(list(move)) < len(move):
                continue
            while not after.is_accepting() and (forced := after.compute_ff_bytes()):
                self.fuel.burn(1 + len(forced) // 16)
                if after.try_consume_tokens(list(forced)) < len(forced):
                    break
                move += forced
            yield move, after

    def run(self, matcher: LLMatcher, byte: bytes, state: bytes) -> bytes:
        """Repeat a byte that seems to change nothing until it does, as in a counted repeat."""
        if (state, byte) in self.loops or (byte not in b"0a" and (state.count(0) < 250 or byte.isspace())):
            return b""
        self.fuel.burn()
        probe = matcher.deep_copy()
        looped = probe.try_consume_tokens([byte[0]] * _MAX_RUN) == _MAX_RUN
        if looped and not probe.is_accepting() and probe.compute_logit_bias() == state:
            self.loops.add((state, byte))
            return b""
        count = 0
        while count < _MAX_RUN and matcher.try_consume_tokens([byte[0]]):
            count += 1
            if matcher.is_accepting() or matcher.compute_logit_bias() != state:
                break
        return byte * count


def _singles(state: bytes) -> list[bytes]:
    """Every mark that is allowed, but of letters and digits only enough to tell keywords apart."""
    allowed = [byte for byte in _BYTE_ORDER if state[byte]]
    kept = {*allowed[:1], *_MARKS}
    for group, most in ((string.digits, 2), (string.ascii_lowercase, 1), (string.ascii_uppercase, 1)):
        members = [byte for byte in group.encode() if state[byte]]
        kept.update(members[:most] if len(members) > min(len(group) - 2, 12) else members)
    return [bytes([byte]) for byte in allowed if byte in kept]


def _shorten(matcher: LLMatcher, moves: list[bytes], book: Phrasebook, fuel: Fuel) -> None:
    """Cut out, in place, every stretch of moves that the ending can do without."""
    start = 0
    while start < len(moves):
        reach = 1 if moves[start].startswith(book.closers) else _MAX_CUT_MOVES
        for end in range(min(len(moves), start + reach), start, -1):
            fuel.burn()
            probe, rest = matcher.deep_copy(), b"".join(moves[:start] + moves[end:])
            if probe.try_consume_tokens(list(rest)) == len(rest) and probe.is_accepting():
                del moves[start:end]
                break
        else:
            start += 1
