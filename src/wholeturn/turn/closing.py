"""Finishing what the model did not, within the budget and with no forward pass.

A *witness* is text that completes a value. A *checkpoint* is a number of tokens whose witness fits
the budget. Nothing past the last checkpoint has been sent, so closing may drop those tokens.
"""

import re
from dataclasses import dataclass

from wholeturn.constraints import Checker, JsonChecker, Witness
from wholeturn.turn.parser import Phase
from wholeturn.turn.plan import Plan
from wholeturn.turn.transcript import Transcript

_SINGLE_STEPS = 16  # back from a position with no witness, before the steps begin to double
_MAX_SEARCHES = 96
_ESCAPE_BEGUN = re.compile(r"\\(u[0-9a-fA-F]{0,3})?\Z")


@dataclass(frozen=True, slots=True)
class Close:
    kept_tokens: int  # of the model's
    witness: Witness
    total_tokens: int
    tool: str | None = None
    from_nothing: bool = False  # the witness is the whole value


class Closer:
    def __init__(self, plan: Plan, transcript: Transcript) -> None:
        self._plan = plan
        self._transcript = transcript
        self.checkpoint: Close | None = None

    @property
    def checker(self) -> Checker | None:
        """The judge of the value being written: the latest call's arguments, or else the content."""
        calls, answer = self._transcript.parser.calls, self._plan.contract.answer
        return answer.tools.get(calls[-1].name) if calls else answer.content

    def try_checkpoint(self) -> Witness | None:
        """Move the checkpoint up to the last token, if that is safe. Returns the witness there, if any."""
        count = len(self._transcript)
        if (ending := self._ending_at(count, exact=False)) is None:
            return None
        fits = ending.total_tokens <= self._plan.budget_tokens or self._plan.on_limit == "truncate"
        if fits and ending.witness.settled:
            self.checkpoint = ending
        return ending.witness

    def close_value(self) -> Close | None:
        """The latest ending that fits, walking back through the tokens that were not sent."""
        transcript, budget = self._transcript, self._plan.budget_tokens
        floor = self.checkpoint.kept_tokens if self.checkpoint else transcript.value_start()
        count = len(transcript)
        for misses in range(_MAX_SEARCHES):
            if (ending := self._ending_at(count)) and ending.total_tokens <= budget:
                return ending
            if count <= floor:
                break
            overshoot = ending.total_tokens - budget if ending else 0
            count = max(count - max(overshoot // 2, 1 << max((misses - _SINGLE_STEPS) // 4, 0)), floor)
        return self._ending_at(floor) if self.checkpoint else self.start_afresh()

    def start_afresh(self) -> Close | None:
        """The shortest answer, straight after the reasoning."""
        plan, shortest = self._plan, self._plan.contract.shortest
        if shortest is None or plan.needed_tokens > plan.budget_tokens:
            return None
        marks = self._transcript.marks
        cost = len(plan.reasoning_close) + len(shortest.tokens)
        kept = next((n for n in reversed(range(len(marks))) if marks[n].phase is Phase.REASONING), None)
        if kept is None or cost > plan.budget_tokens:
            kept, cost = 0, len(shortest.tokens)
        kept = min(kept, plan.budget_tokens - cost)
        return Close(kept, shortest.witness, kept + cost, shortest.tool, from_nothing=True)

    def spell(self, prefix: str, more: str) -> str:
        """What the model would write to add the JSON `more` to the value."""
        if not self._transcript.parser.calls:
            return more
        write = self._plan.layout.encoding.write
        written, longer = write(prefix), write(prefix + more)
        while not longer.startswith(written):  # a word or a key can be spelled anew once it is whole
            written = written[:-1]
        return longer[len(written) :]

    def _ending_at(self, count: int, exact: bool = True) -> Close | None:
        transcript, layout, checker = self._transcript, self._plan.layout, self.checker
        calls, mark = transcript.parser.calls, transcript.marks[count]
        if checker is None or mark.phase is not (Phase.ARGUMENTS if calls else Phase.TEXT):
            return None
        prefix, left = transcript.value(count), self._plan.budget_tokens - count
        if isinstance(checker, JsonChecker) and _ends_inside_escape(prefix):
            return None  # finishing it would put in a character that the model never meant
        markup = layout.tail.spell() + layout.calls_close.spell() if calls else ""
        ending = None
        for shortest in (False, True):  # the schema's defaults are preferred, where they fit
            witness = checker.witness(prefix, shortest=shortest)
            # The finder is not trusted either: what is delivered is what the validator saw.
            if witness is None or not checker.accepts(prefix + witness.text):
                continue
            text = self.spell(prefix, witness.text) + markup
            # A token holds at least a byte, so far from the limit there is no need to count.
            cost = 4 * len(text) if not exact and 4 * len(text) <= left else len(self._plan.encode(text))
            ending = Close(count, witness, count + cost, calls[-1].name if calls else None)
            if cost <= left:
                break
        return ending


def _ends_inside_escape(json_prefix: str) -> bool:
    if not (found := _ESCAPE_BEGUN.search(json_prefix, max(len(json_prefix) - 5, 0))):
        return False
    before = json_prefix[: found.start()]
    return (len(before) - len(before.rstrip("\\"))) % 2 == 0
