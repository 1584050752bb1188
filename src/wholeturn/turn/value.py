"""The value in hand, be it content or a call's arguments: whether it has gone wrong, and how much is safe.

A *suffix* is text that completes a value. A *checkpoint* is a prefix that is sure to stand, and whose
suffix fits the budget with room for the model to write what is owed. Only text up to a checkpoint is
sent, so whatever comes after it can still be taken back.
"""

from typing import NamedTuple

from wholeturn.constraints import Checker, JsonChecker, Violation
from wholeturn.planning.plan import Plan
from wholeturn.schema.track.index import RemainingCost
from wholeturn.schema.track.tracker import SafePoint, Tracker
from wholeturn.turn.steering import Helm
from wholeturn.turn.transcript import Transcript

# Some checks read the whole value, so in a long one they thin out, and the cost a token stays level.
_THINNING = 64
_LEAST_SHARE_TOKENS, _MOST_SHARE_TOKENS = 12, 256
_MARKUP_BYTES_A_BYTE = 16  # the most that a call's tags add to its JSON


class Checkpoint(NamedTuple):
    tokens: int
    onward: str = ""  # the rest of the prefix, which ends inside the next token


def allowance_tokens(cost: RemainingCost, budget_tokens: int) -> int:
    """What to leave the model, beyond the filler's tokens, for the values that it owes."""
    share = min(max(budget_tokens // 16, _LEAST_SHARE_TOKENS), _MOST_SHARE_TOKENS)
    return cost.short_tokens + min(cost.open_ended * share, max(budget_tokens // 2, _LEAST_SHARE_TOKENS))


class Value:
    def __init__(self, plan: Plan, transcript: Transcript, helm: Helm) -> None:
        self.checkpoint: Checkpoint | None = None
        self._plan = plan
        self._transcript = transcript
        self._helm = helm
        self._tracker: Tracker | None = None
        self._calls = self._start = 0
        self._insist = False
        self._next_reading = 0

    @property
    def checker(self) -> Checker | None:
        calls, answer = self._transcript.parser.calls, self._plan.compiled.answer
        return answer.tools.get(calls[-1].name) if calls else answer.content

    def forget(self) -> None:
        """Tokens were taken back."""
        self._tracker, self._next_reading = None, 0

    def fault(self, *, final: bool = False) -> Violation | None:
        """Read what is new. With `final`, None only if the value is whole and valid."""
        checker, tracker = self.checker, self._catch_up()
        assert checker is not None
        if tracker and (mend := tracker.mend):
            self._insist |= mend.unlisted
            return Violation(mend.offset, f"a required key is due: {mend.key}", write=mend.key)
        if final or (tracker and tracker.suspect):
            if tracker:
                tracker.suspect = False
            return checker.violation(self._transcript.value(), final=final)
        return None

    def advance(self, *, must_fit: bool) -> Violation | None:
        """Move the checkpoint as far as is safe. That may bring a fault to light."""
        transcript, count = self._transcript, len(self._transcript.tokens)
        safe_point = self._tracker.safe_point() if self._tracker else None
        if self._tracker and safe_point is None:
            return None
        room = self._plan.budget_tokens - count
        if safe_point:
            room -= allowance_tokens(safe_point.cost, self._plan.budget_tokens)
            # A token holds at least a byte, so far from the limit there is no need to count.
            if safe_point.plain and (not must_fit or self._most_bytes(safe_point) <= room):
                self._set_checkpoint(safe_point.offset)
                return None
            if safe_point.plain and room <= 0:
                return None
        if count < self._next_reading:
            return None
        self._next_reading = count + (count - self._start) // _THINNING
        checker, value = self.checker, transcript.value()
        assert checker is not None
        prefix = value[: safe_point.offset] if safe_point else value
        suffix = checker.suffix(prefix, shortest=True)
        doubtful = suffix is None or (safe_point and not safe_point.plain)
        if doubtful and (violation := checker.violation(value)):
            return violation
        room -= bool(safe_point)  # which may lie inside a token, and be spelled anew
        if suffix and suffix.settled and (not must_fit or self.ending_tokens(prefix, suffix.text) <= room):
            self._set_checkpoint(len(prefix))
        return None

    def ending_tokens(self, prefix: str, ending: str) -> int:
        """What it costs to end the value, and its call, with this text."""
        return len(self._plan.encode(self._helm.spell(prefix, ending) + self._markup))

    @property
    def _markup(self) -> str:
        layout = self._plan.layout
        return layout.tail.spell() + layout.calls_close.spell() if self._transcript.parser.calls else ""

    def _most_bytes(self, safe_point: SafePoint) -> int:
        if not self._calls:
            return safe_point.cost.filler_bytes
        return safe_point.cost.filler_bytes * _MARKUP_BYTES_A_BYTE + len(
            self._markup.encode(errors="replace")
        )

    def _catch_up(self) -> Tracker | None:
        transcript = self._transcript
        calls = transcript.parser.calls
        if len(calls) != self._calls:
            self._calls, self._tracker, self.checkpoint = len(calls), None, None
        if self._tracker is None:
            self._start = transcript.value_start()
            if not isinstance(checker := self.checker, JsonChecker):
                return None
            self._tracker = checker.track(steered=self._helm.is_verbatim, insist=self._insist)
        self._tracker.feed(transcript.value_part.slice(self._tracker.length))
        return self._tracker

    def _set_checkpoint(self, offset: int) -> None:
        length, count = self._transcript.value_length, len(self._transcript.tokens)
        floor = self.checkpoint.tokens if self.checkpoint else self._start
        while count > floor and length(count) > offset:
            count -= 1
        reached = length(count)
        # Tokens that have added nothing yet may hold a key or a value that is still to be judged.
        while count > floor and length(count - 1) == reached:
            count -= 1
        if reached <= offset:
            onward = self._transcript.value_part.slice(reached, offset) if reached < offset else ""
            self.checkpoint = Checkpoint(count, onward)
