"""Turns a change to the value's JSON into tokens, however the model's family spells that value."""

from bisect import bisect_left, bisect_right
from typing import NamedTuple

from wholeturn.turn.transcript import Transcript


class Rewrite(NamedTuple):
    """The tokens to keep, and those to write after them."""

    keep: int
    write: tuple[int, ...]

    @property
    def total_tokens(self) -> int:
        return self.keep + len(self.write)


def rewrite(transcript: Transcript, offset: int, onward: str, floor: int) -> Rewrite | None:
    """Make the value go on with the JSON `onward` from `offset`. None if `floor` or the budget forbids it."""
    plan, start = transcript.plan, transcript.value_start()
    floor = max(floor, start)
    keep = floor + bisect_right(range(floor, len(transcript) + 1), offset, key=transcript.value_length) - 1
    while keep > floor and not transcript.marks[keep].may_cut:
        keep -= 1
    if keep < floor:
        return None
    kept = transcript.value(keep)
    text = spell(transcript, kept, transcript.value()[len(kept) : offset] + onward)
    if keep == start < len(transcript) and transcript.is_verbatim:  # its first token may begin with markup
        first = plan.model.vocabulary.spell(transcript.tokens[keep : keep + 1]).decode(errors="ignore")
        opener = transcript.value()[:1]
        text = (
            first.partition(opener)[0] if opener in ("{", "[") else first.removesuffix(first.lstrip())
        ) + text
    found = Rewrite(keep, tuple(plan.encode(text)))
    return found if found.total_tokens <= plan.budget_tokens else None


def first_token(transcript: Transcript, offset: int, floor: int) -> int:
    """The first that may spell the value from `offset` on.

    Some encodings reveal a key or a value only at its end, so this is where the JSON last grew.
    """
    length, counts = transcript.value_length, range(floor, len(transcript) + 1)
    culprit = floor + max(bisect_right(counts, offset, key=length) - 1, 0)
    return floor + bisect_left(counts, length(culprit), key=length)


def back_to(transcript: Transcript, start: int) -> Rewrite | None:
    """Make the model write again the scalar that begins at `start`. Its key stays, and its markup."""
    plan, floor = transcript.plan, transcript.floor
    if transcript.is_verbatim:  # a space belongs to the value's first token
        return rewrite(transcript, start - (transcript.value()[:start][-1:] == " "), "", floor)
    if (found := transcript.lead_to(start)) is None or found[0] < floor:
        return None
    back = Rewrite(found[0], tuple(plan.encode(found[1].rstrip(" "))))
    return back if back.total_tokens <= plan.budget_tokens else None


def spell(transcript: Transcript, prefix: str, more: str) -> str:
    """What the model would write to add the JSON `more` to the value."""
    if transcript.is_verbatim:
        return more
    write = transcript.plan.layout.encoding.write
    written, longer = write(prefix), write(prefix + more)
    while not longer.startswith(written):  # a word or a key can be spelled anew once it is whole
        written = written[:-1]
    return longer[len(written) :]


def ending_tokens(transcript: Transcript, prefix: str, ending: str) -> int:
    """What it costs to end the value, and its call, with this text."""
    return len(transcript.plan.encode(spell(transcript, prefix, ending) + closing_markup(transcript)))


def closing_markup(transcript: Transcript) -> str:
    layout = transcript.plan.layout
    return layout.tail.spell() + layout.calls_close.spell() if transcript.parser.calls else ""
