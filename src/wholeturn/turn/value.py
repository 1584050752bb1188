"""Follows the value in hand: whether it has gone wrong, and how much of it is safe to send.

A *suffix* is text that completes a value. A *checkpoint* is a prefix that is sure to stand, and whose
suffix fits the budget with room for the model to write what is owed. Only text up to a checkpoint is
sent, so whatever comes after it can still be taken back.
"""

from typing import Any

from wholeturn.constraints import Violation
from wholeturn.schema.complete.partial import Scalar
from wholeturn.schema.track.index import RemainingCost
from wholeturn.schema.track.misfits import Misfit, MisfitTracker, StrayComma
from wholeturn.schema.track.tracker import SafePoint, Tracker
from wholeturn.schema.validate.faults import NumberFault
from wholeturn.turn.actions import Checkpoint
from wholeturn.turn.respelling import Respeller
from wholeturn.turn.rewriting import closing_markup, ending_tokens
from wholeturn.turn.transcript import Transcript

# Some checks read the whole value, so in a long one they thin out, and the cost a token stays level.
_THINNING = 64
_LEAST_SHARE_TOKENS, _MOST_SHARE_TOKENS = 12, 256
_MARKUP_BYTES_PER_BYTE = 16  # the most that a call's tags add to its JSON


def allowance_tokens(cost: RemainingCost, budget_tokens: int) -> int:
    """What to leave the model, beyond the filler's tokens, for the values that it owes."""
    share = min(max(budget_tokens // 16, _LEAST_SHARE_TOKENS), _MOST_SHARE_TOKENS)
    return cost.short_tokens + min(cost.open_ended * share, max(budget_tokens // 2, _LEAST_SHARE_TOKENS))


class ValueTracker:
    """Reads the value in hand as it grows, so that a check costs no more when the value is long."""

    def __init__(self, transcript: Transcript, respeller: Respeller) -> None:
        self._transcript = transcript
        self._budget_tokens = transcript.plan.budget_tokens
        self._watched: set[str] = set()
        self._respeller = respeller
        self._tracker: Tracker | None = None
        self._calls = self._start = self._read_before = 0
        self._insist = False  # the model has made up a key, so required keys come first from now on
        self._next_reading = 0

    @property
    def judged_length(self) -> int:
        return self._tracker.judged_length if self._tracker else self._transcript.value_part.length

    def forget(self, kept_length: int) -> None:
        """Read from the start again, because all but so much of the value was taken back."""
        self._read_before = min(self._tracker.length if self._tracker else self._read_before, kept_length)
        self._tracker, self._next_reading = None, 0

    def watch(self, pointer: str) -> None:
        """Note the valid values that come at this place of the value in hand."""
        self._watched.add(pointer)

    def take_seen(self) -> list[tuple[str, Any]]:
        """Those that were noted since the last call, by pointer."""
        return self._tracker.take_seen() if isinstance(self._tracker, MisfitTracker) else []

    def violation(self, *, final: bool = False) -> Misfit | Violation | None:
        """Read what is new, and respell what can be. With `final`, None only for a whole, valid value."""
        found = self._catch_up(final)
        tracker, checker = self._tracker, self._transcript.checker
        assert checker is not None
        if tracker and (missing := tracker.missing_key):
            self._insist |= missing.unlisted
            return Violation(missing.offset, f"a required key is due: {missing.key}", write=missing.key)
        if tracker and tracker.take_suspicion() and (violation := checker.violation(self._judged_text())):
            return violation
        return found or (checker.violation(self._transcript.value(), final=True) if final else None)

    def advance(self, *, must_fit: bool) -> Checkpoint | Violation | None:
        """The furthest checkpoint, if there is a new one. The search for it may find a violation instead."""
        transcript, count = self._transcript, len(self._transcript.tokens)
        point = self._tracker.safe_point() if self._tracker else None
        if self._tracker and point is None:
            return None
        left = self._budget_tokens - count
        if point:
            left -= allowance_tokens(point.cost, self._budget_tokens)
            # A token holds at least a byte, so far from the limit there is no need to count.
            if point.plain and (not must_fit or self._most_bytes(point) <= left):
                return self._checkpoint_at(point.offset)
            if point.plain and left <= 0:
                return None
            left -= 1  # the point may lie inside a token, which is then spelled anew
        if count < self._next_reading:
            return None
        self._next_reading = count + (count - self._start) // _THINNING
        checker, value = transcript.checker, transcript.value()
        assert checker is not None
        prefix = value[: point.offset] if point else value
        suffix = checker.suffix(prefix, shortest=True)
        self._next_reading += len(suffix.text) // _THINNING if suffix else 0  # a long one is dear to count
        doubtful = suffix is None or (point and not point.plain)
        if doubtful and (violation := checker.violation(self._judged_text())):
            return violation
        if (
            suffix
            and suffix.settled
            and (not must_fit or ending_tokens(transcript, prefix, suffix.text) <= left)
        ):
            return self._checkpoint_at(len(prefix))
        return None

    def _most_bytes(self, point: SafePoint) -> int:
        if not self._calls:
            return point.cost.filler_bytes
        markup = closing_markup(self._transcript).encode(errors="replace")
        return point.cost.filler_bytes * _MARKUP_BYTES_PER_BYTE + len(markup)

    def _judged_text(self) -> str:
        return self._transcript.value_part.slice(0, self.judged_length)

    def _catch_up(self, final: bool) -> Misfit | Violation | None:
        transcript, part = self._transcript, self._transcript.value_part
        if len(transcript.parser.calls) != self._calls:
            self._calls, self._tracker, self._read_before = len(transcript.parser.calls), None, 0
            self._watched.clear()
        if self._tracker is None:
            self._start = transcript.value_start()
            if (checker := transcript.json_checker) is None:
                return None
            self._tracker = checker.track(
                self._is_passage, self._watched, steered=transcript.is_verbatim, insist=self._insist
            )
            self._tracker.skim(part.slice(0, self._read_before))
        tracker = self._tracker
        while True:
            tracker.feed(part.slice(tracker.length))
            if final and isinstance(tracker.root, Scalar) and tracker.root.kind == "number":
                tracker.feed("\n")  # nothing else shows where a lone number ends
            if not isinstance(tracker, MisfitTracker) or (pause := tracker.pause) is None:
                return None
            if isinstance(pause, StrayComma):
                fault = NumberFault(pause.written, pause.written.index(","), may_follow="", may_end=True)
                return Violation(pause.start + fault.at, "the object can take no more keys", fault)
            outcome = self._respeller.mend(tracker, pause)
            if outcome != "mended":
                return pause if outcome == "refused" and isinstance(pause, Misfit) else None

    def _is_passage(self, text: str) -> bool:
        return self._transcript.plan.passages.passage(text) is not None

    def _checkpoint_at(self, offset: int) -> Checkpoint | None:
        transcript = self._transcript
        length, count = transcript.value_length, len(transcript.tokens)
        floor = max(transcript.committed.tokens, self._start)
        while count > floor and length(count) > offset:
            count -= 1
        reached = length(count)
        # Tokens that have added nothing yet may hold a key or a value that is still to be judged.
        while count > floor and length(count - 1) == reached:
            count -= 1
        if reached > offset:
            return None
        return Checkpoint(count, transcript.value_part.slice(reached, offset) if reached < offset else "")
