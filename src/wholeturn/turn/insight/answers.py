"""The values of an answer, each with the tokens that spelled it."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from wholeturn.constraints import Checker, JsonChecker
from wholeturn.schema.complete.partial import Malformed, Member, members_of
from wholeturn.turn.actions import Close
from wholeturn.turn.transcript import Transcript


@dataclass(frozen=True)
class Spelled:
    """The content, or one call's arguments."""

    place: str  # what its pointers begin with
    text: str
    checker: Checker
    first_token: int
    lengths: list[int]  # of the text, before each of its tokens and after the last

    @cached_property
    def members(self) -> list[tuple[str, Member]]:
        if not isinstance(self.checker, JsonChecker):
            return [("", Member("", self.text, 0, 0, len(self.text)))]
        try:
            return list(members_of(self.text))
        except Malformed:
            return []

    def offset_at(self, position: int) -> int | None:
        """Where the token at this position of the turn begins, if it is one of this value's."""
        index = position - self.first_token
        return self.lengths[index] if 0 <= index < len(self.lengths) else None

    def tokens_of(self, start: int, end: int) -> range:
        """Those that may spell a stretch, and the one after. Some encodings reveal text only at its end."""
        lengths = self.lengths
        first = bisect_left(lengths, lengths[max(bisect_right(lengths, start) - 1, 0)])
        if lengths[first] == start and first and self.text[lengths[first - 1] : start].count('"') > 1:
            first -= 1  # a parser may give a whole key only once it has seen the value begin
        return range(
            self.first_token + first, self.first_token + min(bisect_right(lengths, end), len(lengths) - 1)
        )

    def pointer_at(self, offset: int) -> str | None:
        """Of the innermost member whose key or value holds this character."""
        at = bisect_right(self.members, offset, key=lambda pair: pair[1].key_start)
        inner = (self.members[index] for index in reversed(range(at)))
        return next((self.place + place for place, member in inner if offset < member.end), None)


def spelled_values(transcript: Transcript, close: Close | None, calls: int) -> Iterator[Spelled]:
    """The first `calls` calls or, if there are none, the content. `close` is the ending that we wrote."""
    answer, parser = transcript.plan.compiled.answer, transcript.parser
    if close and close.from_nothing:
        return
    marks = transcript.marks[: close.kept_tokens + 1] if close else transcript.marks
    ending = close.suffix.text if close else ""
    if not calls and answer.content:
        first = max(bisect_left(marks, True, key=lambda mark: mark.text > 0 or mark.edited) - 1, 0)
        lengths = [mark.text for mark in marks[first:]]
        yield Spelled("", parser.text.slice(0, lengths[-1]) + ending, answer.content, first, lengths)
    for number, call in enumerate(parser.calls[:calls]):
        first, last = (
            bisect_left(marks, count, key=lambda mark: mark.calls) for count in (number + 1, number + 2)
        )
        lengths = [0, *(mark.arguments for mark in marks[first:last])]
        if (
            call.name in answer.tools and len(lengths) > 2
        ):  # a call that was adopted whole has no tokens of its own
            text = call.arguments.slice(0, lengths[-1]) + ending
            yield Spelled(f"/{number}", text, answer.tools[call.name], first - 1, lengths)
