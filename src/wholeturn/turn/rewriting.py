"""Turns a change to the value's JSON into tokens, however the model's family spells that value."""

from bisect import bisect_right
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
    while keep > floor and not transcript.marks[keep].whole_character:
        keep -= 1
    if keep < floor:
        return None
    kept = transcript.value(keep)
    text = spell(transcript, kept, transcript.value()[len(kept) : offset] + onward)
    if keep == start < len(transcript) and transcript.is_verbatim:  # its first token may begin with markup
        first = plan.model.vocabulary.spell(transcript.tokens[keep : keep + 1]).decode(errors="ignore")
        text = first.removesuffix(transcript.value(keep + 1)) + text
    found = Rewrite(keep, tuple(plan.encode(text)))
    return found if found.total_tokens <= plan.budget_tokens else None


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
