"""The record of the values that did not fit as the model first wrote them."""

from typing import NamedTuple

from wholeturn.core.insight import Action, Correction
from wholeturn.schema.track.misfits import Misfit
from wholeturn.turn.actions import Close
from wholeturn.turn.transcript import Transcript
from wholeturn.values.readings import means_absent
from wholeturn.values.rules import rule_of


class _Entry(NamedTuple):
    calls: int  # that had begun
    start: int  # in that value, or -1 if no take-back is to remove it
    correction: Correction


class Corrections:
    """Keeps a turn's corrections, and forgets those whose values are taken back."""

    def __init__(self, transcript: Transcript) -> None:
        self.respelt: dict[str, str] = {}  # by pointer, how the model spelled the value
        self._transcript = transcript
        self._entries: list[_Entry] = []

    def pointer(self, inner: str) -> str:
        """A pointer into the value in hand, as the caller is told it."""
        calls = len(self._transcript.parser.calls)
        return f"/{calls - 1}{inner}" if calls else inner

    def add(self, misfit: Misfit, action: Action) -> None:
        """A reading belongs to the text that it was made in. The other actions outlast a take-back."""
        correction = Correction(self.pointer(misfit.pointer), misfit.meant, rule_of(misfit), action)
        start = misfit.start if action in ("respelt", "omitted") else -1
        self._entries.append(_Entry(len(self._transcript.parser.calls), start, correction))
        if action == "respelt":
            self.respelt[correction.pointer] = misfit.text

    def record(self, call_number: int, correction: Correction) -> None:
        """For a call that is about to be sent."""
        self._entries.append(_Entry(call_number + 1, -1, correction))

    def take_back(self, calls: int, kept_length: int, *, restated: bool) -> None:
        """Only so much stays of the value that was in hand. If that is `restated`, its readings stand."""
        if restated:
            self._entries = [entry._replace(start=-1) for entry in self._entries]
            return
        gone = [each for each in self._entries if each.calls == calls and each.start >= kept_length]
        for entry in gone:
            self._entries.remove(entry)
            self.respelt.pop(entry.correction.pointer, None)

    def delivered(self, calls: int, close: Close | None) -> tuple[Correction, ...]:
        """Those of the content, or of the first `calls` calls, and every refusal."""
        if close:
            kept_length = 0 if close.from_nothing else self._transcript.value_length(close.kept_tokens)
            self.take_back(len(self._transcript.parser.calls), kept_length, restated=False)
        return tuple(
            entry.correction
            for entry in self._entries
            if entry.calls <= calls or entry.correction.action == "declined"
        )


def overrules(correction: Correction) -> bool:
    """Whether the answer holds another value than the model first meant, or lacks it."""
    if correction.action == "omitted":
        return not means_absent(correction.meant)
    return correction.action in ("rewritten", "forced")
