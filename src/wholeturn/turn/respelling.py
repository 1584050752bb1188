"""Edits the value in hand wherever the model's text has one reading."""

import re
from typing import Literal

from wholeturn.schema.complete.partial import skip_blanks
from wholeturn.schema.track.misfits import DoubtfulEscapes, Misfit, MisfitTracker, MissingEscape
from wholeturn.turn.corrections import Corrections
from wholeturn.turn.transcript import Transcript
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
        has_had_its_say = not plan.may_ask or misfit.pointer in tracker.watched
        spelling = respelling(misfit, plan.passages, drop_units=has_had_its_say)
        is_invented_quote = misfit.is_quote and misfit.whole and not plan.passages.passage(misfit.text)
        if spelling is None and (means_absent(misfit.meant) or is_invented_quote):
            if not misfit.fits(None):
                return self._omit(tracker, misfit)
            self._corrections.add(misfit, "omitted")
            transcript.edit(misfit.start, misfit.end, "null")
        elif spelling is None:
            return "refused"
        else:
            self._corrections.add(misfit, "respelt")
            transcript.edit(misfit.start, misfit.end, spelling)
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
            end += (
                skip_blanks(following, following.index(sign) + 1)
                if sign == ","
                else following.index(sign) + 1
            )
            rest = "" if sign == "," else sign
        self._corrections.add(misfit, "omitted")
        transcript.edit(start, end, rest)
        tracker.omit(start)
        return "mended"
