"""A format resolved against one vocabulary."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from wholeturn.core.request import ToolCall
from wholeturn.formats.cursor import END
from wholeturn.formats.description import NOTHING, Format
from wholeturn.formats.encodings import JsonEncoding, LiteralEncoding, make_encoding
from wholeturn.formats.encodings.tagged import TaggedEncoding
from wholeturn.formats.pieces import (
    BLANK,
    NEVER,
    Atom,
    Marker,
    Markers,
    Piece,
    Placeholder,
    begins_with_marker,
    is_token,
    literal,
    names_tool,
)
from wholeturn.formats.quoting import opening_quote

# Where the prompt leaves the model: inside reasoning, past it, free to begin it, or in mid-answer.
Start = Literal["open", "closed", "undecided", "text"]
_NAME = Placeholder("name")
_TAG_START = re.compile(r"[<\[]\W*\w")
_TAG = re.compile(r"<[^<>\n]+>")


@dataclass(frozen=True, slots=True)
class Closing:
    """How a block of free text ends."""

    piece: Piece
    quoted_after: re.Pattern[str]

    @classmethod
    def of(cls, opening: Piece, closing: Piece) -> "Closing | None":
        return (
            cls(closing, opening_quote(opening.as_text.spell(), closing.as_text.spell())) if closing else None
        )


@dataclass(frozen=True, slots=True)
class Cue:
    """What tells a call from text that only looks like one."""

    sure: Piece
    if_offered: Piece  # each holds a name, which must be an offered tool's

    @property
    def spellings(self) -> Piece:
        return self.sure | self.if_offered


class Layout:
    """A format's markup as pieces, with the marker tokens of one vocabulary."""

    def __init__(self, format: Format, control: Mapping[str, int]) -> None:
        self.format = format
        self.markers = Markers(format.markers, control)
        piece = self.markers.piece
        reasoning, preamble, calls = format.reasoning, format.preamble, format.calls

        self.reasoning_open = piece(*reasoning.open) if reasoning else NEVER
        self.reasoning_close = piece(*reasoning.close) if reasoning else NEVER
        self.reasoning_cue = BLANK + self.reasoning_open
        self.reasoning_closing = Closing.of(self.reasoning_open, self.reasoning_close)
        self.stray_reasoning_close = BLANK + self.reasoning_close

        # Where text has markup of its own, a turn is a series of messages.
        self.text_open = piece(*format.text_open)
        self.message_open = self.text_open | (piece(*preamble.open) if preamble else NEVER)
        text_close = piece(*format.text_close or (), *preamble.close if preamble else ())
        self.text_closing = Closing.of(self.text_open, text_close)
        self.text_end = text_close.spell() if text_close else ""

        self.trailer = piece(*format.trailer or ()) + BLANK + literal(END)

        self.calls_open = piece(*calls.open)
        self.head = piece(*calls.head)
        self.nameless_head = piece(*calls.name_last.open) if calls.name_last else NEVER
        self.late_name = piece(*calls.name_last.close) if calls.name_last else NEVER
        self.bare_call = piece(*calls.bare or ())
        self.any_head = self.head | self.nameless_head | self.bare_call
        self.first_head = self.calls_open + self.any_head
        self.separator = piece(*calls.separator)
        # Where a call ends as any message does, any message may follow it.
        self.calls_are_messages = calls.separator[0] in (format.text_close or ()) and calls.open == NOTHING
        self.calls_close = piece(*calls.close)
        self.tail = piece(*calls.tail)
        self.encoding = make_encoding(format.arguments, self.markers, self.head, self.tail)
        if not isinstance(self.encoding, JsonEncoding):
            self.tail = self.encoding.tail

        # A marker can announce a call anywhere in free text. Without one, a call can only start the turn.
        self.call_trigger = self.first_head.marked.triggers
        self.call_cue = self._cue_in_text()
        unmarked = BLANK + self.first_head.where(lambda atoms: not begins_with_marker(atoms))
        self.start_cue = Cue(unmarked.where(lambda atoms: _NAME not in atoms), unmarked.where(names_tool))
        # A separator that closes one group and opens the next is read as just that.
        self.plain_separator = self.separator.where(
            lambda atoms: not any(isinstance(a, Marker) for a in atoms)
        )
        self.next_cue = Cue(self.plain_separator + self.any_head.cue, NEVER)
        self.next_head = (self.separator | self.calls_close + BLANK + self.calls_open) + self.any_head
        self.spaced_first_head = BLANK + self.first_head
        self.spaced_next_head = BLANK + self.next_head

    def _cue_in_text(self) -> Cue:
        """The usual opener commits the model to a call. What text could hold must name a tool too."""
        heads = self.first_head.marked
        usual = heads.alternatives[0][0] if heads else None

        def is_sure(atoms: tuple[Atom, ...]) -> bool:
            if atoms[1:3] == (" ", _NAME):  # as in a sentence about the marker
                return False
            is_tag = isinstance(atoms[0], Marker) and _TAG_START.match(atoms[0].spelling)
            return bool(atoms[0] == usual and is_tag) or is_token(atoms[0]) or _NAME not in atoms

        # Where a call needs no marker at all, the one that it may have is not a word that text would use.
        sure = heads.triggers if self.format.calls.only_at_start else heads.where(is_sure).cue
        named, tags = heads.where(names_tool), NEVER
        if isinstance(self.encoding, TaggedEncoding):
            # A sentence may hold a whole tag, as in "<function=read> takes a path".
            named, tags = named.where(is_sure), named.where(lambda atoms: not is_sure(atoms))
            tags += literal("\n", "<", "{") | self.encoding.first_markup
        return Cue(sure, named.each(lambda atoms: atoms[: atoms.index(_NAME) + 1]) | tags)

    def start_after(self, prompt_tail: str) -> Start:
        if self.format.reasoning and self.format.reasoning.prefilled:
            if prompt_tail.rstrip().endswith(self.reasoning_open.spell().strip()):
                return "open"
            if prompt_tail.rstrip().endswith(self.reasoning_close.spell().strip()):
                return "closed"
        if (opener := self.text_open.spell().strip()) and prompt_tail.rstrip().endswith(opener):
            return "text"
        return "undecided"

    def spell_calls(self, calls: Sequence[ToolCall]) -> str:
        spelled = (
            self.head.spell(name=call.name, index=str(index))
            + self.encoding.write(call.arguments)
            + self.tail.spell()
            for index, call in enumerate(calls)
        )
        return self.calls_open.spell() + self.separator.spell().join(spelled) + self.calls_close.spell()

    def spell_head(self, name: str | None) -> str:
        """What begins a call after free text. With no name, it stops where the name would stand."""
        heads = self.first_head.where(names_tool)
        head = heads if self.text_closing else heads.marked or heads
        if name is None:
            head = head.each(lambda atoms: atoms[: atoms.index(_NAME)])
        return head.spell(name=name or "")

    # For reading slips

    @property
    def has_raw_strings(self) -> bool:
        return self.format.arguments.encoding not in ("json", "pythonic")

    @cached_property
    def key_markup(self) -> Piece:
        return self.encoding.raw.next_key if isinstance(self.encoding, TaggedEncoding) else NEVER

    @cached_property
    def opening_tags(self) -> frozenset[str]:
        """The markers and tags that come before a call's arguments, or that begin one of those."""
        return _tags(self.first_head | self.key_markup.each(lambda atoms: atoms[:1]))

    @cached_property
    def closing_tags(self) -> frozenset[str]:
        values = self.encoding.closer if isinstance(self.encoding, TaggedEncoding) else NEVER
        return _tags(self.tail | self.calls_close | values)

    @cached_property
    def value_tags(self) -> frozenset[str]:
        """Those that stand between two raw strings."""
        if isinstance(self.encoding, TaggedEncoding):
            return _tags(self.key_markup | self.encoding.closer)
        return _tags(self.encoding.raw_quote if isinstance(self.encoding, LiteralEncoding) else NEVER)

    @cached_property
    def call_endings(self) -> tuple[str, ...]:
        """The tags that a call may end with, and the last word of its usual ending."""
        usual = "}" * isinstance(self.encoding, JsonEncoding) + (self.tail + self.calls_close).as_text.spell()
        return tuple(sorted({*_tags(self.tail | self.calls_close), *usual.split()[-1:]}))

    @cached_property
    def after_name(self) -> Piece:
        """What stands between a tool's name and its arguments."""
        return self.head.each(lambda atoms: atoms[atoms.index(_NAME) + 1 :]) | BLANK

    @cached_property
    def half_reasoning_open(self) -> Piece:
        """An opener such as `<|channel>thought` without its marker."""
        rests = self.reasoning_open.marked.each(lambda atoms: atoms[1:])
        return BLANK + rests.where(lambda atoms: _says_something(atoms) and not self.message_open)

    @cached_property
    def fragments(self) -> Piece:
        """The markup of reasoning and messages, from each of its markers on."""
        closing = self.text_closing.piece if self.text_closing else NEVER
        whole = self.reasoning_open | self.reasoning_close | self.message_open | closing
        rests = (atoms[n:] for atoms in whole.alternatives for n, atom in enumerate(atoms) if is_token(atom))
        return Piece(tuple(dict.fromkeys(rests)))


def _says_something(atoms: tuple[Atom, ...]) -> bool:
    return bool(Piece((atoms,)).spell().strip()) or any(isinstance(atom, Placeholder) for atom in atoms)


def _tags(piece: Piece) -> frozenset[str]:
    spelled = (Piece((atoms,)).as_text.spell() for atoms in piece.alternatives)
    tokens = (atom for atoms in piece.alternatives for atom in atoms if isinstance(atom, Marker))
    return frozenset(
        [*_TAG.findall("\n".join(spelled)), *(m.spelling for m in tokens if m.token is not None)]
    )
