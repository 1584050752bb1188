"""Finds an ending for any llguidance grammar, by trying texts on its byte matcher.

The matcher shows only which bytes may come next, so that set stands for its state. A walk prefers
moves that close something and moves that it has not yet made from a state like this one. What it
wrote on its detours is then cut out.
"""

import string
from collections import Counter
from collections.abc import Iterator, Sequence

from llguidance import LLMatcher

from wholeturn.schema.fuel import Fuel, OutOfFuel

_CLOSERS = b"\"')]}>`;\n."
_OPENERS = b"([{<,\\ \t\r"
_PLAIN = (string.digits + string.ascii_letters + string.punctuation).encode()
_BYTE_ORDER = bytes(
    dict.fromkeys([*_CLOSERS, *(b for b in _PLAIN if b not in _OPENERS), *_OPENERS, *range(0xF5)])
)
_MAX_RUN = 4096  # of one byte; a state that takes more is a loop
_MAX_CUT_MOVES = 96


def find_ending(matcher: LLMatcher, phrases: Sequence[bytes], fuel: Fuel) -> str | None:
    """`phrases` are the grammar's own literals and other texts that may end something, best first."""
    moves = None
    try:
        moves = _walk(matcher.deep_copy(), phrases, fuel)
        if moves is not None:
            _shorten(matcher, moves, fuel)
    except OutOfFuel:
        pass
    return None if moves is None else b"".join(moves).decode()


def _ends(matcher: LLMatcher, data: bytes) -> bool:
    probe = matcher.deep_copy()
    return probe.try_consume_tokens(list(data)) == len(data) and probe.is_accepting()


def _walk(matcher: LLMatcher, phrases: Sequence[bytes], fuel: Fuel) -> list[bytes] | None:
    moves: list[bytes] = []
    made: Counter[tuple[bytes, bytes]] = Counter()
    seen: Counter[bytes] = Counter()
    while not matcher.is_accepting():
        state = matcher.compute_logit_bias()
        if matcher.is_error():
            return None
        seen[state] += 1
        options = []
        for rank, (move, after) in enumerate(_options(matcher, state, phrases, fuel)):
            if after.is_accepting():
                return [*moves, move]
            onward = after.compute_logit_bias()
            closes = move[0] in _CLOSERS[:5] and move[0] not in b"\"'" and onward != state
            wear = 0 if closes and made[state, move] < 64 else made[state, move]
            opens = move[0] in _OPENERS or move[-1] in _OPENERS[:3]
            options.append(
                ((wear + (onward == state) + opens, not closes, seen[onward] > 0, rank), move, after)
            )
        if not options:
            return None
        _, move, matcher = min(options, key=lambda option: option[0])
        made[state, move] += 1
        moves.append(move)
    return moves


def _options(
    matcher: LLMatcher, state: bytes, phrases: Sequence[bytes], fuel: Fuel
) -> Iterator[tuple[bytes, LLMatcher]]:
    """Legal moves, each with all that the grammar forces after it."""
    singles = [bytes([byte]) for byte in _BYTE_ORDER if state[byte]]
    marks = [move for move in singles if (not move.isalnum() and 0x20 <= move[0] < 0x7F) or move == b"\n"]
    few = {*marks, *[move for move in singles if move.isdigit()][:2], *singles[:1]}
    for test in (bytes.islower, bytes.isupper):
        few.update([move for move in singles if test(move)][: 26 if len(singles) < 40 else 1])
    candidates = [move for move in singles if move in few] + [each for each in phrases if state[each[0]]]
    for move in dict.fromkeys(candidates):
        fuel.burn()
        after = matcher.deep_copy()
        if after.try_consume_tokens(list(move)) < len(move):
            continue
        if len(move) == 1 and not after.is_accepting() and after.compute_logit_bias() == state:
            move += _run(after, move, state, fuel)
        while not after.is_accepting() and (forced := after.compute_ff_bytes()):
            fuel.burn(1 + len(forced) // 16)
            if after.try_consume_tokens(list(forced)) < len(forced):
                break
            move += forced
        yield move, after


def _run(matcher: LLMatcher, byte: bytes, state: bytes, fuel: Fuel) -> bytes:
    """Repeat a byte that seems to change nothing until it does: counts and nested brackets look like that."""
    if not (byte in b"0a" or byte in _CLOSERS[2:5] or state.count(0) > 250):
        return b""
    length = 1
    while length <= _MAX_RUN:
        fuel.burn(1 + length // 64)
        probe = matcher.deep_copy()
        taken = probe.try_consume_tokens([byte[0]] * length)
        if taken < length or probe.is_accepting() or probe.compute_logit_bias() != state:
            break
        length *= 8
    else:
        return b""
    for count in range(1, length + 1):
        fuel.burn(count % 8 == 0)
        if not matcher.try_consume_tokens([byte[0]]):
            return byte * (count - 1)
        if matcher.is_accepting() or matcher.compute_logit_bias() != state:
            break
    return byte * count


def _shorten(matcher: LLMatcher, moves: list[bytes], fuel: Fuel) -> None:
    """Cut out, in place, every stretch of moves that the ending can do without."""
    start = 0
    while start < len(moves):
        for end in range(min(len(moves), start + _MAX_CUT_MOVES), start, -1):
            fuel.burn()
            if _ends(matcher, b"".join(moves[:start] + moves[end:])):
                del moves[start:end]
                break
        else:
            start += 1
