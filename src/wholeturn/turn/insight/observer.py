"""Watches a turn, and adds what it saw to the turn's ending. It never changes the turn."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice

from wholeturn.core.events import Finished
from wholeturn.core.insight import FieldConfidence
from wholeturn.core.job import TokenScore
from wholeturn.turn.actions import Close, Steer
from wholeturn.turn.corrections import Corrections, overrules
from wholeturn.turn.insight.answers import Spelled, spelled_values
from wholeturn.turn.insight.confidence import confidences, with_containers
from wholeturn.turn.insight.delivered import delivered_tokens
from wholeturn.turn.insight.sources import sources
from wholeturn.turn.insight.tracing import Tracer
from wholeturn.turn.transcript import Transcript

_GAP, _SIGN = re.compile(r"[\s,:]*"), re.compile(r"\S")
_COMPARED_TOKENS = 8  # the model wanted `},` and got `}`: only what follows shows whether that mattered


class Observer:
    """Collects the overruled values, the confidence and the trace of one turn."""

    def __init__(self, transcript: Transcript, corrections: Corrections) -> None:
        plan = self._plan = transcript.plan
        self._transcript = transcript
        self._corrections = corrections
        self._spellings = plan.model.vocabulary.token_bytes
        extras = plan.request.extras
        self._tracer = Tracer(transcript) if extras.trace or extras.return_token_ids else None
        # By position, the token that the model wanted there. None where the validator refused its choice.
        self._wanted: dict[int, int | None] = {}
        # What is known by pointer already, since the tokens that showed it have been written anew.
        self._overruled: dict[str, None] = {}
        self._confidence: dict[str, FieldConfidence] = {}

    def overruled(self, position: int, wanted: int | None) -> None:
        self._wanted.setdefault(position, wanted)

    def scored(self, token: int, score: TokenScore) -> None:
        """Before the token is taken. Scores show an overruled choice on any engine."""
        wanted = score.alternatives[0][0] if score.alternatives else token
        if wanted != token and not self._transcript.guide.fork().advance(wanted):
            self.overruled(len(self._transcript), wanted)

    def catch_up(self) -> None:
        if self._tracer:
            self._tracer.catch_up()

    def note(self, reason: str, detail: str) -> None:
        """Mark the trace here, though the turn keeps its course."""
        if self._tracer:
            self._tracer.catch_up()
            self._tracer.steered(reason, detail, len(self._transcript), ())

    def before(self, steer: Steer) -> None:
        self.catch_up()
        if steer.restates:
            self._read(None, len(self._transcript.parser.calls))

    def after(self, steer: Steer) -> None:
        self._wanted = {at: wanted for at, wanted in self._wanted.items() if at < steer.keep}
        if steer.reason in ("rewind", "key", "number"):
            self.overruled(len(self._transcript), None)
        if self._tracer:
            self._tracer.steered(steer.reason, steer.detail, steer.keep, steer.write, steer.restates)

    def report(self, finished: Finished, close: Close | None, calls: int) -> Finished:
        """`calls` is how many were delivered."""
        extras = self._plan.request.extras
        corrections = self._corrections.delivered(calls, close)
        self._overruled |= dict.fromkeys(each.pointer for each in corrections if overrules(each))
        finished = replace(finished, corrections=corrections)
        if extras.sources:
            finished = replace(finished, sources=tuple(sources(self._transcript, close, calls)))
        if not (self._wanted or self._overruled or extras.confidence or self._tracer):
            return finished
        values = self._read(close, calls)
        finished = replace(finished, overruled=tuple(self._overruled))
        if extras.confidence:
            delivered = (value.place + place for value in values for place, _ in value.members)
            filled = tuple(
                f"{'/0' * bool(calls)}{place}/" for place in (close.suffix.filled if close else ())
            )
            written = (p for p in delivered if p in self._confidence and not f"{p}/".startswith(filled))
            finished = replace(
                finished, confidence=with_containers({p: self._confidence[p] for p in written})
            )
        if self._tracer:
            self._tracer.catch_up()
            if close and finished.closure:
                ending = self._plan.encode(close.suffix.text)
                self._tracer.steered(finished.closure.cause, "the ending", close.kept_tokens, ending)
            if extras.trace:
                finished = replace(finished, trace=self._tracer.trace(self._pointers(values)))
            if extras.return_token_ids:
                tokens = delivered_tokens(self._tracer.standing(), self._transcript, close, calls)
                finished = replace(finished, tokens=tokens)
        return finished

    def _read(self, close: Close | None, calls: int) -> list[Spelled]:
        values = list(spelled_values(self._transcript, close, calls))
        for value in values:
            # Only a finished member has a place, and the one in hand may have been overruled too.
            ending = (
                self._wanted
                and not self._transcript.guide.ended
                and value.checker.suffix(value.text, shortest=True)
            )
            whole = replace(value, text=value.text + ending.text) if ending else value
            for position, wanted in self._wanted.items():
                if (pointer := self._overruled_at(whole, position, wanted)) is not None:
                    self._overruled[pointer] = None
            if self._plan.request.extras.confidence:
                for found in confidences(value, self._transcript, self._corrections.respelt):
                    self._confidence.setdefault(found.pointer, found)
        return values

    def _overruled_at(self, value: Spelled, position: int, wanted: int | None) -> str | None:
        """None if the text differs from the wanted token only in spacing, or outside the value."""
        offset, opens = value.offset_at(position), value.text[:1] in "{["
        if offset is None or (opens and position == value.first_token and wanted is not None):
            return None
        offset = max(offset, opens)
        if wanted is not None and position < len(self._transcript):
            following = self._transcript.tokens[position : position + _COMPARED_TOKENS]
            meant, taken = self._without_spaces([wanted]), self._without_spaces(following)
            if not meant or (taken and (meant.startswith(taken) or taken.startswith(meant))):
                return None
            alike = len(os.path.commonprefix([meant, taken]))  # noqa: RUF071
            for sign in islice(_SIGN.finditer(value.text, offset), alike):
                offset = sign.end()
        gap = _GAP.match(value.text, offset)
        assert gap
        goes_on = wanted is None or self._spellings[wanted].lstrip()[:1] not in b",]}"
        cuts_number = goes_on and value.text[offset - 1 : offset].isdigit()
        return value.pointer_at(offset - 1 if cuts_number else gap.end())

    def _without_spaces(self, tokens: Sequence[int]) -> bytes:
        return b"".join(b"".join(self._spellings[token] for token in tokens).split())

    def _pointers(self, values: list[Spelled]) -> list[str | None]:
        pointers: list[str | None] = [None] * len(self._transcript)
        for value in values:
            for place, member in value.members:  # outermost first, so the innermost has the last word
                if not (isinstance(member.value, dict | list) and member.value):
                    for position in value.tokens_of(member.start, member.end - 1):
                        pointers[position] = value.place + place
        return pointers
