"""Finishing what the model did not, within the budget and with no forward pass."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from wholeturn.constraints import JsonChecker, Suffix
from wholeturn.parsing.parser import Phase
from wholeturn.planning.plan import Plan
from wholeturn.turn.transcript import Transcript
from wholeturn.turn.value import Value

_SINGLE_STEPS = 32  # back from a position with no suffix, before the steps begin to double
MAX_SEARCHES = 96
_ESCAPE_BEGUN = re.compile(r"\\(u[0-9a-fA-F]{0,3})?\Z")


@dataclass(frozen=True, slots=True)
class Close:
    kept_tokens: int  # of the model's
    suffix: Suffix
    total_tokens: int
    tool: str | None = None
    from_nothing: bool = False  # the suffix is the whole value


class Closer:
    def __init__(self, plan: Plan, transcript: Transcript, value: Value) -> None:
        self._plan = plan
        self._transcript = transcript
        self._value = value

    def close_value(self, floor: int) -> Close | None:
        """The latest ending that fits, walking back through the tokens after `floor`."""
        checkpoint = self._value.checkpoint
        found = self.walk_back(floor, lambda count: (self.close_at(count), 0))
        if found is None and checkpoint:
            found = self.close_at(checkpoint.tokens, checkpoint.onward)
            return found if found and found.total_tokens <= self._plan.budget_tokens else None
        return found or self.start_afresh()

    def walk_back(self, floor: int, attempt: Callable[[int], tuple[Close | None, int]]) -> Close | None:
        """`attempt` gives the ending after a number of tokens, and how many more to leave free."""
        count, floor = len(self._transcript), max(floor, self._transcript.value_start())
        for misses in range(MAX_SEARCHES):
            close, spare = attempt(count)
            overshoot = close.total_tokens + spare - self._plan.budget_tokens if close else 0
            if close and overshoot <= 0:
                return close
            if count <= floor:
                break
            count = max(count - max(overshoot // 2, 1 << max((misses - _SINGLE_STEPS) // 4, 0)), floor)
        return None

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
        transcript, checker = self._transcript, self._value.checker
        calls, mark = transcript.parser.calls, transcript.marks[count]
        if checker is None or not (onward or mark.phase is (Phase.ARGUMENTS if calls else Phase.TEXT)):
            return None
        prefix = transcript.value(count)
        if isinstance(checker, JsonChecker) and _ends_inside_escape(prefix + onward):
            return None  # finishing it would put in a character that the model never meant
        close = None
        for shortest in (False, True):  # the schema's defaults are preferred, where they fit
            suffix = checker.suffix(prefix + onward, shortest=shortest)
            # The finder is not trusted either: what is delivered is what the validator saw.
            if suffix is None or not checker.accepts(prefix + onward + suffix.text):
                continue
            suffix = replace(suffix, text=onward + suffix.text)
            total = count + self._value.ending_tokens(prefix, suffix.text)
            close = Close(count, suffix, total, calls[-1].name if calls else None)
            if total <= self._plan.budget_tokens:
                break
        return close


def _ends_inside_escape(json_prefix: str) -> bool:
    if not (found := _ESCAPE_BEGUN.search(json_prefix, max(len(json_prefix) - 5, 0))):
        return False
    before = json_prefix[: found.start()]
    return (len(before) - len(before.rstrip("\\"))) % 2 == 0
