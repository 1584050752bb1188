"""What is done about a value that does not fit and has no reading.

The model is told why, once, and writes the value again. If it is a fact, it may come back only as the same
fact, and otherwise the turn declines. Any other value is *forced* if it still does not fit: the model writes
it a third time, under its exact grammar.
"""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from wholeturn.constraints import Violation
from wholeturn.grammar.arguments import scalar_grammar
from wholeturn.grammar.guide import allowed_tokens
from wholeturn.schema.complete.partial import Malformed, members_of
from wholeturn.schema.track.misfits import Misfit, closers_of
from wholeturn.schema.validate.faults import REPEATED_ITEM
from wholeturn.turn.actions import Cut, Forcing, Remedies, Steer
from wholeturn.turn.corrections import Corrections
from wholeturn.turn.declining import decline
from wholeturn.turn.outbox import Outbox
from wholeturn.turn.prompts import complaint
from wholeturn.turn.rewinding import Rewinder
from wholeturn.turn.rewriting import Rewrite, back_to, first_token
from wholeturn.turn.transcript import Transcript
from wholeturn.turn.value import ValueTracker
from wholeturn.values.facts import is_fact, may_replace, must_decline
from wholeturn.values.rules import rule_of

_MAX_FORCES = 3  # of one value: another steer may cut a forcing short


@dataclass(slots=True)
class _Attempt:
    """A value that the model is writing again, or has."""

    first: Misfit
    calls: int  # that had begun
    forces: int = 0
    is_settled: bool = False  # a valid value stands in its place
    is_recorded: bool = False


class Resolver:
    """Checks the value in hand, and chooses the remedies for what is wrong with it."""

    def __init__(
        self,
        transcript: Transcript,
        value: ValueTracker,
        outbox: Outbox,
        corrections: Corrections,
        max_rewinds: int,
    ) -> None:
        self._plan = transcript.plan
        self._transcript = transcript
        self._value = value
        self._outbox = outbox
        self._corrections = corrections
        self._rewinder = Rewinder(transcript, max_rewinds)
        self._keeps_facts = self._plan.policy.on_conflict == "error"
        self._attempts: dict[str, _Attempt] = {}  # by the pointer that the caller is told
        self._forced: _Attempt | None = None

    def check(self, *, final: bool = False) -> Remedies | None:
        """With `final`, None only if the value is whole and valid."""
        if self._transcript.declined_calls:  # it has been refused one call, and begins another
            return [Cut("conflict")]
        found = self._value.violation(final=final)
        if self._attempts and (remedies := self._check_second_tries(final and found is None)):
            return remedies
        return self.remedies(found) if found else None

    def remedies(self, found: Misfit | Violation) -> Remedies:
        if isinstance(found, Misfit):
            return self._end_list(found) if found.surplus else self._resolve(found)
        blamed = self._blamed_scalar(found) if self._keeps_facts else None
        # A rewind would bend a fact.
        return self._resolve(blamed) if blamed and self._is_fact(blamed) else self._rewinder.remedies(found)

    def release(self) -> Remedies | None:
        """Give the turn its own masks back, once the forced value is whole."""
        if not (self._forced and self._forced.is_settled):
            return None
        return [Steer("release", "the forced value is valid", len(self._transcript))]

    def after_refusal(self, token: int) -> Remedies | None:
        """A scalar's own grammar does not know what may follow it. None if the engine is at fault."""
        transcript, count, forcing = self._transcript, len(self._transcript), self._transcript.forcing
        if forcing is None or forcing.is_spent or token in transcript.bans_at(count):
            return None
        guide = transcript.engine_guide()
        if len(guide.tokens) < count or not guide.fork().advance(token):
            return None
        if token in self._plan.model.end_ids or not np.any(guide.legal() & transcript.guide.legal()):
            return [
                Steer("release", "the forced value has ended", count, forces=forcing._replace(is_spent=True))
            ]
        ban = frozenset(allowed_tokens(guide.legal() & ~transcript.guide.legal()).tolist()) | {token}
        return [Steer("force", "that cannot follow the value", count, ban=ban)]

    def _resolve(self, misfit: Misfit) -> Remedies:
        transcript, passages, fault = self._transcript, self._plan.passages, _fault(misfit)
        back, pointer = back_to(transcript, misfit.start), self._corrections.pointer(misfit.pointer)
        if attempt := self._attempts.get(pointer):
            attempt.is_settled = False
            declines = (
                self._keeps_facts and not attempt.forces and must_decline(attempt.first, misfit, passages)
            )
        else:
            attempt = self._attempts[pointer] = _Attempt(misfit, len(transcript.parser.calls))
            declines = self._is_fact(misfit)
            self._value.watch(misfit.pointer)
            again = back or Rewrite(first_token(transcript, misfit.start, transcript.floor), ())
            if transcript.may_ask and transcript.value_length(again.keep) <= misfit.start:
                yield Steer("ask", fault, *again, tells=complaint(transcript, misfit))
        if declines or misfit.is_quote:
            yield from self._decline(attempt.first if self._is_fact(attempt.first) else misfit)
        may_force = not transcript.forcing and attempt.forces < _MAX_FORCES
        if back and may_force and (grammar := self._grammar(misfit)):
            attempt.forces += 1
            self._forced = attempt
            yield Steer("force", fault, *back, forces=Forcing(grammar, back.total_tokens))
        checker, text = transcript.checker, transcript.value_part.slice(0, misfit.end)
        violation = checker and checker.violation(f"{text} " if misfit.whole else text)
        yield from self._rewinder.remedies(violation or Violation(misfit.start, fault))

    def _end_list(self, misfit: Misfit) -> Remedies:
        """For an item that could not simply be left out. Asking again would not make room for it."""
        if self._is_fact(misfit):
            return self._decline(misfit)
        return self._rewinder.remedies(
            Violation(misfit.previous_end or misfit.start, _fault(misfit), write="]")
        )

    def _check_second_tries(self, is_whole: bool) -> Remedies | None:
        """In a whole value, a second try that never came was left out."""
        calls, seen = len(self._transcript.parser.calls), self._value.take_seen()
        tries = [(self._attempts[self._corrections.pointer(inner)], value) for inner, value in seen]
        if is_whole and not self._transcript.closing_steers:
            unsettled = (
                each for each in self._attempts.values() if each.calls == calls and not each.is_settled
            )
            tries += [(each, None) for each in unsettled if each.first.pointer not in dict(seen)]
        for attempt, value in tries:
            if self._keeps_facts and not may_replace(attempt.first, value, self._plan.passages):
                return self._decline(attempt.first)
            if not attempt.is_recorded:
                self._corrections.add(attempt.first, "forced" if attempt.forces else "rewritten")
            attempt.is_settled = attempt.is_recorded = True
        return None

    def _is_fact(self, misfit: Misfit) -> bool:
        return self._keeps_facts and is_fact(misfit, self._plan.passages)

    def _blamed_scalar(self, violation: Violation) -> Misfit | None:
        """A scalar may fit its own place, yet break a rule that spans several."""
        checker, text = self._transcript.json_checker, self._transcript.value()
        if violation.write or violation.reason == REPEATED_ITEM or not (checker and checker.style.tracked):
            return None
        with suppress(Malformed):
            for pointer, (_, value, _, start, end) in members_of(text[: self._value.judged_length]):
                if start <= violation.offset < end and not isinstance(value, dict | list):
                    written = "" if isinstance(value, str) else text[start:end]
                    closers = closers_of(checker.tracked(text[:start]).frames)
                    return Misfit(pointer, value, start, end, [], lambda _: False, written, closers=closers)
        return None

    def _decline(self, misfit: Misfit) -> Remedies:
        self._corrections.add(misfit, "declined")
        return decline(self._transcript, self._outbox, misfit, self._corrections.pointer(misfit.pointer))

    def _grammar(self, misfit: Misfit) -> str | None:
        checker = self._transcript.json_checker
        normal = checker.normal_of(misfit.shapes) if checker else None
        encoding = self._plan.layout.encoding if self._transcript.parser.calls else None
        tenant = self._plan.request.tenant
        return scalar_grammar(encoding, normal, len(misfit.closers), tenant) if normal else None


def _fault(misfit: Misfit) -> str:
    return f"{misfit.pointer or 'the value'} {rule_of(misfit)}, and was {misfit.text[:80]}"
