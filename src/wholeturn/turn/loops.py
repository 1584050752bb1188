"""Finding exact repetition at the end of a turn."""

from collections.abc import Callable
from dataclasses import dataclass

LOOP_TOKENS = 256  # a shorter run is never a loop
LOOP_REPEATS = 4
_LONGEST_PERIOD_TOKENS = 1024
_GLANCE_TOKENS = 32


@dataclass(frozen=True, slots=True)
class Loop:
    span_tokens: int
    repeats: int


def find_loop(tokens: list[int], spell: Callable[[list[int]], bytes], demanded_chars: int) -> Loop | None:
    """A run that is long, and over twice as long as any that the constraint can demand."""
    if len(tokens) < LOOP_TOKENS:
        return None
    last = tokens[-1]
    for period in range(1, min(_LONGEST_PERIOD_TOKENS, len(tokens) // LOOP_REPEATS) + 1):
        if tokens[-1 - period] != last or not _repeats(tokens, period, period + _GLANCE_TOKENS):
            continue
        span = max(LOOP_TOKENS, LOOP_REPEATS * period)
        if _repeats(tokens, period, span):
            period_chars = len(spell(tokens[-period:]).decode(errors="replace"))
            span = max(span, 2 * demanded_chars * period // max(period_chars, 1))
            return Loop(span, span // period) if _repeats(tokens, period, span) else None
    return None


def _repeats(tokens: list[int], period: int, span: int) -> bool:
    return span <= len(tokens) and tokens[-span:-period] == tokens[period - span :]
