"""Finding exact repetition at the end of a turn.

No test tells a loop from a table of zeros, so length decides. Rows and lists repeat honestly for
thousands of tokens. Words and sentences seldom do, so they get an eighth of that.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass

LOOP_REPEATS = 4
_SHORTEST_LOOP_TOKENS = 256  # however little of the context is left
_PROSE_DIVISOR = 8
_LONGEST_PERIOD_TOKENS = 1024
_GLANCE_TOKENS = 32
_LINE_BREAK = re.compile(r"\n|\\n")
_SENTENCE_END = re.compile(r"[^\W\d][.!?。]\s*(?:\n|\\n)")
_BETWEEN_CELLS = re.compile(r"[,;|\t\[\]{}<>]")
_NEXT_ITEM = re.compile(r'"[\]}]*,\s*[\[{]*"|":|(?:\n|\\n) *[-*|] ')  # of JSON, a list or a table
_NOT_WORDS = re.compile(r"[^\w\s]|[\d_]")


@dataclass(frozen=True, slots=True)
class Loop:
    span_tokens: int
    repeats: int


@dataclass(frozen=True, slots=True)
class LoopThresholds:
    """How many tokens of repetition make a loop."""

    rows_tokens: int
    prose_tokens: int

    @classmethod
    def of(cls, loop_tokens: int, room_tokens: int) -> "LoopThresholds":
        """A loop ends well before the context does."""
        least = min(loop_tokens, _SHORTEST_LOOP_TOKENS)
        rows = max(min(loop_tokens, room_tokens * 2 // 3), least)
        return cls(rows, max(min(loop_tokens // _PROSE_DIVISOR, room_tokens // 4), least))


def find_loop(
    tokens: list[int], spell: Callable[[list[int]], bytes], thresholds: LoopThresholds, demanded_chars: int
) -> Loop | None:
    """A run that outlasts our patience, and is over twice as long as any that the constraint can demand."""
    if len(tokens) < thresholds.prose_tokens:
        return None
    last = tokens[-1]
    for period in range(1, min(_LONGEST_PERIOD_TOKENS, len(tokens) // LOOP_REPEATS) + 1):
        if tokens[-1 - period] != last or not _repeats(
            tokens, period, min(period + _GLANCE_TOKENS, len(tokens))
        ):
            continue
        span = max(thresholds.prose_tokens, LOOP_REPEATS * period)
        if _repeats(tokens, period, span):
            text = spell(tokens[-period:]).decode(errors="replace")
            span = max(span, 2 * demanded_chars * period // max(len(text), 1))
            span = max(span, thresholds.rows_tokens) if _is_rows(text + text) else span
            return Loop(span, span // period) if _repeats(tokens, period, span) else None
    return None


def _is_rows(text: str) -> bool:
    if not _LINE_BREAK.sub("", text).strip():
        return False
    is_dense = len(_NOT_WORDS.findall(text)) * 8 > len(text)
    if _NEXT_ITEM.search(text) or (is_dense and _BETWEEN_CELLS.search(text)):
        return True
    return bool(_LINE_BREAK.search(text) and not _SENTENCE_END.search(text)) or not re.search(
        r"[^\d\s.-]|^\d+$", text
    )


def _repeats(tokens: list[int], period: int, span: int) -> bool:
    return span <= len(tokens) and tokens[-span:-period] == tokens[period - span :]
