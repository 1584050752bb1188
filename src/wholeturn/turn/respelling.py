"""Edits the value in hand wherever the model's text has one reading."""

import re
from typing import Literal

from wholeturn.core.insight import Action
from wholeturn.schema.complete.partial import skip_blanks
from wholeturn.schema.track.misfits import DoubtfulEscapes, Misfit, MisfitTracker, MissingEscape
from wholeturn.turn.corrections import Corrections
from wholeturn.turn.transcript import Transcript
from wholeturn.values.facts import is_fact
from wholeturn.values.readings import literal_escapes, means_absent, respelling

# "waiting": the next tokens are needed first.
Outcome = Literal["mended", "waiting", "refused"]
_ESCAPE = re.compile(r"\\(.)")


class Respeller:
    """Mends what a `MisfitTracker` has paused at, with no new job, so that the tracker can read on."""

    def __init__(self, transcript: Transcript, corrections: Corrections) -> None:
        self._transcript = transcript
        self._corrections = corrections

    def mend(self, tracker: MisfitTracker, pause: MissingEscape | DoubtfulEscapes | Misfit) -> Outcome:
        match pause:
            case MissingEscape():
                self._transcript.edit(*pause)
            case DoubtfulEscapes():
                self._escape_backslashes(pause)
            case Misfit():
                return self._read(tracker, pause)
        return "mended"

    def _escape_backslashes(self, string: DoubtfulEscapes) -> None:
        transcript = self._transcript
        letters = literal_escapes(string.text, transcript.plan.passages)
        escapes = _ESCAPE.finditer(transcript.value_part.slice(string.start, string.end))
        for found in reversed([each for each in escapes if each[1] in letters]):
            if (start := string.start + found.start()) >= transcript.committed_length:
                transcript.edit(start, start + 2, "\\" + found[0])

    def _read(self, tracker: MisfitTracker, misfit: Misfit) -> Outcome:
        transcript, plan = self._transcript, self._transcript.plan
        if misfit.start < transcript.committed_length:
            return "refused"
        if misfit.surplus:
            is_kept = plan.policy.on_conflict == "error" and is_fact(misfit, plan.passages)
            return self._omit(tracker, misfit) if misfit.whole and not is_kept else "refused"
        was_told = misfit.pointer in tracker.watched or not transcript.may_ask
        if spelling := respelling(misfit, plan.passages, was_told=was_told):
            return self._replace(misfit, spelling, "respelt")
        is_invented_quote = misfit.is_quote and misfit.whole and not plan.passages.passage(misfit.text)
        if not (means_absent(misfit.meant) or is_invented_quote):
            return "refused"
        return self._replace(misfit, "null", "omitted") if misfit.fits(None) else self._omit(tracker, misfit)

    def _replace(self, misfit: Misfit, spelling: str, action: Action) -> Outcome:
        self._corrections.add(misfit, action)
        self._transcript.edit(misfit.start, misfit.end, spelling)
        return "mended"

    def _omit(self, tracker: MisfitTracker, misfit: Misfit) -> Outcome:
        """A member goes with the comma before it. The first goes with the comma after it."""
        transcript = self._transcript
        start, end, rest = misfit.previous_end or misfit.member_start, misfit.end, ""
        if misfit.member_start is None or start is None or start < transcript.committed_length:
            return "refused"
        if misfit.previous_end is None:
            following = transcript.value_part.slice(end)
            if not (sign := following.lstrip()[:1]):
                return "waiting"
            after = following.index(sign) + 1
            end, rest = (end + skip_blanks(following, after), "") if sign == "," else (end + after, sign)
        self._corrections.add(misfit, "omitted")
        transcript.edit(start, end, rest)
        tracker.omit(start)
        return "mended"
