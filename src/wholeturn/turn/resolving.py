"""What is done about a value that does not fit and has no reading.

The model is told why, once, and writes the value again. If it is a fact, it may come back only as the same
fact, and otherwise the turn declines. Any other value is *forced* if it still does not fit: the model writes
it a third time, under its exact grammar.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from wholeturn.constraints import Violation
from wholeturn.core.limits import Limits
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
from wholeturn.values.facts import is_copied, is_same_fact, must_decline
from wholeturn.values.rules import rule_of

_MAX_FORCES = 3  # of one value: another steer may cut a forcing short


@dataclass(slots=True)
class _Attempt:
    """A value that the model is writing again, or has."""

    first: Misfit
    is_fact: bool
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
        limits: Limits,
    ) -> None:
        self._plan = transcript.plan
        self._transcript = transcript
        self._value = value
        self._outbox = outbox
        self._corrections = corrections
        self._rewinder = Rewinder(transcript, limits.max_rewinds)
        self._max_asks = limits.max_asks
        self._keeps_facts = self._plan.policy.on_conflict == "error"
        self._attempts: dict[str, _Attempt] = {}  # by the pointer that the caller is told
        self._forced: _Attempt | None = None

    def check(self, *, final: bool = False) -> Remedies | None:
        """With `final`, None only if the value is whole and valid."""
        if self._transcript.steer_counts["conflict"]:  # it has been refused one call, and begins another
            return [Cut("conflict")]
        found = self._value.violation(final=final)
        if self._attempts and (remedies := self._check_second_tries(final and found is None)):
            return remedies
        return self.remedies(found) if found else None

    def remedies(self, found: Misfit | Violation) -> Remedies:
        if isinstance(found, Misfit):
            return self._resolve(found)
        fact = self._blamed_fact(found)
        return self._resolve(fact) if fact else self._rewinder.remedies(found)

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
        transcript, passages = self._transcript, self._plan.passages
        back, pointer = back_to(transcript, misfit.start), self._corrections.pointer(misfit.pointer)
        if attempt := self._attempts.get(pointer):
            attempt.is_settled = False
            is_kept = (
                self._keeps_facts and not attempt.forces and must_decline(attempt.first, misfit, passages)
            )
        else:
            is_kept = self._keeps_facts and is_copied(misfit, passages)
            attempt = self._attempts[pointer] = _Attempt(misfit, is_kept)
            self._value.watched.add(misfit.pointer)
            if self._plan.may_ask and transcript.steer_counts["ask"] < self._max_asks:
                again = back or Rewrite(first_token(transcript, misfit.start, transcript.floor), ())
                if transcript.value_length(again.keep) <= misfit.start:
                    yield Steer("ask", self._fault(misfit), *again, tells=complaint(transcript, misfit))
        if is_kept or misfit.is_quote:
            yield from self._decline(attempt.first if attempt.is_fact else misfit)
        if (
            back
            and not transcript.forcing
            and attempt.forces < _MAX_FORCES
            and (grammar := self._grammar(misfit))
        ):
            attempt.forces += 1
            self._forced = attempt
            yield Steer("force", self._fault(misfit), *back, forces=Forcing(grammar, back.total_tokens))
        checker, text = transcript.checker, transcript.value_part.slice(0, misfit.end)
        violation = checker and checker.violation(f"{text} " if misfit.whole else text)
        yield from self._rewinder.remedies(violation or Violation(misfit.start, self._fault(misfit)))

    def _check_second_tries(self, is_whole: bool) -> Remedies | None:
        """In a whole value, a second try that never came was left out."""
        tries: list[tuple[str, Any]] = self._value.take_seen()
        if is_whole and not self._transcript.closing_steers:
            pending = self._value.watched - {pointer for pointer, _ in tries}
            tries += [(each, None) for each in sorted(pending) if not self._attempt_at(each).is_settled]
        for pointer, value in tries:
            attempt = self._attempt_at(pointer)
            if attempt.is_fact and not is_same_fact(attempt.first, value, self._plan.passages):
                return self._decline(attempt.first)
            if not attempt.is_recorded:
                self._corrections.add(attempt.first, "forced" if attempt.forces else "rewritten")
            attempt.is_settled = attempt.is_recorded = True
        return None

    def _attempt_at(self, inner: str) -> _Attempt:
        return self._attempts[self._corrections.pointer(inner)]

    def _blamed_fact(self, violation: Violation) -> Misfit | None:
        """A scalar may fit its own place, yet break a rule that spans several. A rewind would bend it."""
        if not self._keeps_facts or violation.write or violation.reason == REPEATED_ITEM:
            return None
        checker, text = self._transcript.json_checker, self._transcript.value()
        if checker is None or not checker.style.tracked:
            return None
        try:
            members = list(members_of(text[: self._value.judged_length]))
        except Malformed:
            return None
        for pointer, member in members:
            if member.start <= violation.offset < member.end and not isinstance(member.value, dict | list):
                frames = checker.tracked(text[: member.start]).frames
                written = "" if isinstance(member.value, str) else text[member.start : member.end]
                misfit = Misfit(
                    pointer,
                    member.value,
                    member.start,
                    member.end,
                    [],
                    lambda _: False,
                    written,
                    closers=closers_of(frames),
                )
                return misfit if is_copied(misfit, self._plan.passages) else None
        return None

    def _decline(self, misfit: Misfit) -> Remedies:
        self._corrections.add(misfit, "declined")
        return decline(self._transcript, self._outbox, misfit, self._corrections.pointer(misfit.pointer))

    def _grammar(self, misfit: Misfit) -> str | None:
        checker = self._transcript.json_checker
        normal = checker.normal_of(misfit.shapes) if checker else None
        encoding = self._plan.layout.encoding if self._transcript.parser.calls else None
        return (
            scalar_grammar(encoding, normal, len(misfit.closers), self._plan.request.tenant)
            if normal
            else None
        )

    def _fault(self, misfit: Misfit) -> str:
        return f"{misfit.pointer or 'the value'} {rule_of(misfit.shapes)}, and was {misfit.text[:80]}"
