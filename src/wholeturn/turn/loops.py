"""Finding exact repetition at the end of a turn, and leaving it.

No test tells a loop from a table of zeros, so length decides. Rows and lists repeat honestly for
thousands of tokens. Words and sentences seldom do, so they get an eighth of that.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass

from wholeturn.parsing.parser import Phase
from wholeturn.turn.actions import Cut, Remedies, Steer
from wholeturn.turn.reasoning import end_reasoning
from wholeturn.turn.rewriting import spell
from wholeturn.turn.transcript import Transcript

LOOP_REPEATS = 4
_CHECK_EVERY_TOKENS = 64
_MAX_LOOPS_LEFT = 3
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
    """A run of exact repetition that reaches the end of the turn."""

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


class LoopGuard:
    """Looks for a loop now and then, and ends only the part that loops where it can."""

    def __init__(self, transcript: Transcript) -> None:
        plan = self._plan = transcript.plan
        self._transcript = transcript
        self._thresholds = LoopThresholds.of(plan.policy.loop_tokens, plan.room_tokens)
        # Nothing counts as a loop before `min_tokens`, since the caller asked for that length.
        self._first_check = plan.rules.min_tokens if plan.policy.loop_tokens else plan.room_tokens + 1
        self.next_check = self._first_check

    def forget(self) -> None:
        """Look again at once, because tokens were taken back."""
        self.next_check = max(len(self._transcript), self._first_check)

    def check(self, may_close: bool) -> Remedies | None:
        transcript, count = self._transcript, len(self._transcript)
        mark = transcript.marks[-1]
        # A loop cannot be left inside a character, so wait a little for the end of one.
        if not mark.whole_character and count < self.next_check + _CHECK_EVERY_TOKENS:
            return None
        self.next_check = count + _CHECK_EVERY_TOKENS
        checker = transcript.checker if mark.phase is not Phase.REASONING else None
        demanded = checker.repeats_demanded if checker else 0
        loop = find_loop(transcript.tokens, self._plan.model.vocabulary.spell, self._thresholds, demanded)
        if loop is None:
            return None
        if mark.phase is Phase.REASONING:
            return end_reasoning(transcript, "it loops")
        if not (checker and transcript.in_value):
            return [Cut("loop")]
        prefix = transcript.value()
        leaving = checker.leave_loop(prefix, transcript.value_length(count - loop.span_tokens))
        ending = leaving or checker.suffix(prefix)
        if ending and ending.filled and loop.repeats <= demanded:  # the schema demands more of these
            self.next_check = count + loop.span_tokens
            return None
        if leaving and may_close and transcript.steer_counts["loop"] < _MAX_LOOPS_LEFT:
            tokens = tuple(self._plan.encode(spell(transcript, prefix, leaving.text)))
            if tokens and count + len(tokens) < self._plan.budget_tokens:
                return [Steer("loop", f"{loop.repeats} repeats", count, tokens, closes=leaving), Cut("loop")]
        return [Cut("loop")]

    def check_calls(self, repeats: int, span_tokens: int) -> Remedies | None:
        """Whole calls loop once enough of them repeat earlier ones, over enough tokens."""
        loops = repeats >= LOOP_REPEATS - 1 and 0 < self._thresholds.prose_tokens <= span_tokens
        return [Cut("loop")] if loops else None


def find_loop(
    tokens: list[int], spell: Callable[[list[int]], bytes], thresholds: LoopThresholds, demanded_chars: int
) -> Loop | None:
    """A run that passes its threshold, and is over twice as long as any that the constraint can demand."""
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
