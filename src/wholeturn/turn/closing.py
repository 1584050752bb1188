"""Finishing what the model did not, within the budget and with no forward pass."""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import replace

from wholeturn.core.json_text import ends_inside_escape
from wholeturn.parsing.parser import Phase
from wholeturn.turn.actions import Close
from wholeturn.turn.rewriting import ending_tokens
from wholeturn.turn.transcript import Transcript

_SINGLE_STEPS = 32  # back from a position with no suffix, before the steps begin to double
MAX_SEARCHES = 96


class Closer:
    """Searches for endings of the value in hand."""

    def __init__(self, transcript: Transcript) -> None:
        self._plan = transcript.plan
        self._transcript = transcript

    def close_value(self) -> Close | None:
        """The latest ending that fits, walking back through the tokens that may be taken back."""
        committed = self._transcript.committed
        found = self.walk_back(lambda count: (self.close_at(count), 0))
        if found is None and committed > (self._transcript.value_start(), ""):
            found = self.close_at(committed.tokens, committed.onward)
            return found if found and found.total_tokens <= self._plan.budget_tokens else None
        return found or self.start_afresh()

    def walk_back(self, attempt: Callable[[int], tuple[Close | None, int]]) -> Close | None:
        """`attempt` gives the ending after a number of tokens, and how many more to leave free."""
        floor = self._transcript.floor
        count = max(self._last_honest_count(), floor)
        for misses in range(MAX_SEARCHES):
            close, spare = attempt(count)
            overshoot = close.total_tokens + spare - self._plan.budget_tokens if close else 0
            if close and overshoot <= 0:
                return close
            if count <= floor:
                break
            count = max(count - max(overshoot // 2, 1 << max((misses - _SINGLE_STEPS) // 4, 0)), floor)
        return None

    def _last_honest_count(self) -> int:
        """The first half of a scalar that does not fit may fit, as 25 of 250 does, but it was never meant."""
        transcript, checker, count = self._transcript, self._transcript.json_checker, len(self._transcript)
        if checker is None or checker.suffix(value := transcript.value(), shortest=True):
            return count
        tracker = checker.track(lambda _: True, (), steered=False, insist=False)
        tracker.skim(value)
        return bisect_right(range(count + 1), tracker.judged_length, key=transcript.value_length) - 1

    def start_afresh(self) -> Close | None:
        """The shortest answer, straight after the reasoning."""
        plan, shortest = self._plan, self._plan.compiled.shortest
        if shortest is None or plan.needed_tokens > plan.budget_tokens:
            return None
        marks = self._transcript.marks
        cost = len(plan.reasoning_close) + len(shortest.tokens)
        kept = next((n for n in reversed(range(len(marks))) if marks[n].phase is Phase.REASONING), None)
        if kept is None or cost > plan.budget_tokens:
            kept, cost = 0, len(shortest.tokens)
        kept = min(kept, plan.budget_tokens - cost)
        return Close(kept, shortest.suffix, kept + cost, shortest.tool, from_nothing=True)

    def close_at(self, count: int, onward: str = "") -> Close | None:
        """The ending after `count` tokens, which begins with `onward`. It may not fit."""
        transcript, checker = self._transcript, self._transcript.checker
        calls, mark = transcript.parser.calls, transcript.marks[count]
        if checker is None or not (onward or mark.phase is (Phase.ARGUMENTS if calls else Phase.TEXT)):
            return None
        prefix = transcript.value(count)
        if transcript.json_checker and ends_inside_escape(prefix + onward):
            return None  # finishing it would put in a character that the model never meant
        close = None
        for shortest in (False, True):  # the schema's defaults are preferred, where they fit
            suffix = checker.suffix(prefix + onward, shortest=shortest)
            # The finder is not trusted either: what is delivered is what the validator saw.
            if suffix is None or not checker.accepts(prefix + onward + suffix.text):
                continue
            suffix = replace(suffix, text=onward + suffix.text)
            total = count + ending_tokens(transcript, prefix, suffix.text)
            close = Close(count, suffix, total, calls[-1].name if calls else None)
            if total <= self._plan.budget_tokens:
                break
        return close
