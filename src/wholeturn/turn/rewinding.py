"""Another try at a value that the grammar allowed and the validator refused."""

import re
from bisect import bisect_right
from itertools import accumulate

from wholeturn.constraints import Violation
from wholeturn.grammar.guide import Guide, allowed_tokens
from wholeturn.schema.validate.faults import NumberFault
from wholeturn.turn.actions import Cut, Remedies, Steer
from wholeturn.turn.rewriting import first_token, rewrite
from wholeturn.turn.transcript import Transcript

_FEW_CHOICES = 256
_MANY_CHOICES = 8192  # more than this, and the model is inside free text
_IN_NUMBER = b"0123456789.eE+-"
# Inserting a missing key or masking a number always makes progress, so they get more tries than a rewind.
_SURE_STEERS_PER_REWIND = 8


class Rewinder:
    """Takes a value back to where it went wrong, and keeps the model from going that way again."""

    def __init__(self, transcript: Transcript, max_rewinds: int) -> None:
        self._transcript = transcript
        self._max_rewinds = max_rewinds
        self._spellings = transcript.plan.model.vocabulary.token_bytes
        self._end_ids = frozenset(transcript.plan.model.end_ids)

    def remedies(self, violation: Violation) -> Remedies:
        transcript, counts = self._transcript, self._transcript.steer_counts
        if counts["key"] + counts["number"] < _SURE_STEERS_PER_REWIND * self._max_rewinds:
            if violation.write:
                if edit := rewrite(transcript, violation.offset, violation.write, transcript.floor):
                    yield Steer("key", violation.reason, *edit)
                yield Cut(transcript.plan.limit)  # the key does not fit
            if violation.number and (steer := self._mask_number(violation, violation.number)):
                yield steer
        if counts["rewind"] < self._max_rewinds and (steer := self._rewind(violation)):
            yield steer
        yield Cut("invalid_output")

    @property
    def _floor(self) -> int:
        forcing = self._transcript.forcing
        return max(self._transcript.floor, forcing.start if forcing else 0)

    def _rewind(self, violation: Violation) -> Steer | None:
        """Go back to the first free choice that spells the value from the fault on, and ban it.

        Bans add up at a position, and one with no choice left backs up further, down to the floor.
        """
        guide, floor = self._transcript.engine_guide(), self._floor
        written = list(guide.tokens)
        first = min(first_token(self._transcript, violation.offset, floor), len(written))
        # The turn's end counts as a choice too: the value may be refused for stopping short.
        while first < len(written) and not self._move(guide, first).is_choice(written[first]):
            first += 1
        for position in reversed(range(floor, first + 1)):
            if ban := self._ban(self._move(guide, position), written[position:]):
                return Steer("rewind", violation.reason, position, ban=ban)
        return None

    def _move(self, guide: Guide, position: int) -> Guide:
        guide.rollback(len(guide.tokens) - position)
        for token in self._transcript.tokens[len(guide.tokens) : position]:
            guide.advance(token)
        return guide

    def _ban(self, guide: Guide, rejected: list[int]) -> frozenset[int]:
        """How `rejected` begins, if banning that leaves the model a choice."""
        if rejected and not guide.is_choice(rejected[0]):
            return frozenset()
        earlier = self._transcript.bans_at(len(guide.tokens))
        bans = earlier | (frozenset(rejected[:1]) or self._end_ids)
        left = allowed_tokens(guide.legal())
        if len(left) > _MANY_CHOICES + len(bans):
            return bans
        spelled = b"".join(self._spellings[token] for token in rejected[:16]).lstrip()
        choices = set(left.tolist()) - bans
        if not spelled[:1].isalnum() and any(b"\n" in self._spellings[token] for token in choices):
            # Between values, the model would only put other whitespace before the same sign.
            same = {t for t in choices if self._spellings[t].lstrip()[:1] in (b"", spelled[:1])}
            return bans | same if same < choices else frozenset()
        if earlier and len(choices) <= _FEW_CHOICES:
            # A model that insists would spell the same word in ever smaller pieces.
            same = {token for token in choices if spelled.startswith(self._spellings[token].lstrip())}
            bans |= same if same < choices else set()
        return bans if choices else frozenset()

    def _mask_number(self, violation: Violation, fault: NumberFault) -> Steer | None:
        """Put in the mask that would have kept the number within its bounds."""
        guide = self._transcript.engine_guide()
        written, number = list(guide.tokens), fault.written.encode()
        forcing = self._transcript.forcing
        first = (
            forcing.start
            if forcing
            else first_token(self._transcript, violation.offset - fault.at, self._floor)
        )
        spelled = [self._spellings[token] for token in written[first:]]
        text, starts = b"".join(spelled), [0, *accumulate(map(len, spelled))]
        if (found := re.search(rb"(?<![\w.])" + re.escape(number) + rb"(?![\d.])", text)) is None:
            return None
        index = bisect_right(starts, found.start() + fault.at) - 1
        before, lead = text[found.start() : starts[index]], text[starts[index] : found.start()].lstrip()
        good = number[: fault.at]

        def is_wrong(token: int) -> bool:
            spelling = b"," if token in self._end_ids else self._spellings[token]
            candidate = before + (spelling if before else spelling.lstrip().removeprefix(lead).lstrip())
            if not candidate.startswith(good) or (good and candidate == good):
                return False
            following = candidate[len(good) :][:1]
            if following and following in _IN_NUMBER:
                return following not in fault.may_follow.encode()
            return not fault.may_end and (bool(good) or not following)

        position = first + index
        left = set(allowed_tokens(self._move(guide, position).legal()).tolist())
        ban = frozenset(filter(is_wrong, left)) if len(left) <= _MANY_CHOICES else frozenset()
        ban |= frozenset(written[position : position + 1])
        if not ban or not left - ban - self._transcript.bans_at(position):
            return None
        return Steer("number", f"{fault.written[:40]} does not meet the schema", position, ban=ban)
