"""Strings with no escapes, which the tagged, Gemma and element encodings have.

Markup inside such a string has two readings: it is data, or the model missed the string's closer. The text is
held back from there on, and what the model writes next decides. Data is balanced, and more of the string
follows it. After a missed closer, the next argument's closer or the end of the turn comes instead.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import NamedTuple

import regex

from wholeturn.formats.cursor import END, Cursor, Reading, Sink
from wholeturn.formats.pieces import BLANK, EMPTY, NEVER, Markers, Piece, literal, slot
from wholeturn.formats.quoting import is_mention, is_quoted, resembles

QUOTES = "\"'`"
_MAX_CANDIDATES = 32  # for the place of a missed closer; each is judged by all of the string
_LAST_TAG = re.compile(r"(<[^<>\n]{1,48}>?)\s*\Z")


@dataclass(frozen=True, slots=True)
class Keys:
    """The argument whose string is being read, and the others that the call may still have."""

    own: str = ""
    unwritten: Collection[str] = ()
    required: Collection[str] = ()


class _Stops(NamedTuple):
    """Where reading pauses, in each state."""

    before_doubt: Piece
    in_doubt: Piece
    in_nest: Piece


@dataclass(frozen=True)
class RawText:
    """Text that ends at a `closer` which markup follows. Any other closer is part of it."""

    markers: Markers
    closer: Piece
    following: Piece
    next_key: Piece  # the markup that opens another argument
    tail: Piece  # the markup that ends the call
    usual_gap: str = ""  # after the closer
    quoted_call: Piece = NEVER  # begins a whole call that the string holds
    # After a `nest` that is behind no quote, no closer counts until `nest_end` has come.
    nest: Piece = NEVER
    nest_end: Piece = NEVER
    unclosed_end: Piece = NEVER  # ends a string that has held no tag, and its call, with no closer
    closer_opens: bool = False  # the closer is a quote, which also begins a string

    @cached_property
    def _ending(self) -> Piece:
        return self.closer + self.following

    @cached_property
    def _markup(self) -> Piece:
        return self.next_key | self.tail.trimmed

    @cached_property
    def _doubt(self) -> Piece:
        """Markup, and whatever may have been meant as the closer before it."""
        end_tags = [m.text for m in self.markers.by_spelling.values() if m.spelling.startswith("</")]
        wrong = literal(*QUOTES) if self.closer_opens else (slot("tag") | literal(*end_tags)) + BLANK
        return literal("\n\n", "\n", "") + (wrong | EMPTY) + self._markup

    @cached_property
    def _stops(self) -> _Stops:
        nests, end = self._ending | self.nest.in_any_spelling, literal(END)
        return _Stops(nests | self._doubt, nests | end, self.nest_end.in_any_spelling | end)

    def read(self, cursor: Cursor, sink: Sink, keys: Keys = Keys()) -> Reading[bool]:
        """Reads the closer too, but not what follows it. True if the string ran on into its next markup."""
        sent: list[str] = []

        def send(text: str) -> None:
            sent.append(text)
            sink(text)

        while True:
            yield from cursor.until(self._stops.before_doubt, send)
            if self._ending.pattern.match(cursor.unread):
                yield from cursor.take(self.closer)
                return False
            key = _key_of(self._doubt.pattern.match(cursor.unread))
            if key in (None, *keys.unwritten) or not self.closer_opens:  # a comma and a word are common text
                break
            send(cursor.skip(1))
        before = self.markers.spell_out("".join(sent))
        if "<" not in before and (yield from cursor.peek(self.unclosed_end)):
            return False
        held = yield from self._read_to_end(cursor, before)
        turn_ended = cursor.unread == END
        found = self._missed_ending(before, held, keys, turn_ended)
        if found is None:
            sink(held)
        elif self._ending.pattern.match(held, found.start()):
            sink(held[: found.start()])
        else:
            sink(self._without_closer(before, held[: found.start()], keys.own))
        # The grammar took a required key that ran on for more of the string, and will ask for it again.
        if found is None or (_key_of(found) in keys.required and not turn_ended):
            yield from cursor.take(self.closer)
            return False
        cursor.put_back(held[found.start() :])
        yield from cursor.take(self.closer)
        return True

    def _read_to_end(self, cursor: Cursor, before: str) -> Reading[str]:
        """Up to the closer at which the grammar ends the string, or else to the end of the turn."""
        held, cursor.in_doubt = [before[-1:]], True
        while True:
            yield from cursor.until(self._stops.in_doubt, held.append)
            if cursor.unread == END or self._ending.pattern.match(cursor.unread):
                break
            if not held[-1].endswith(tuple(QUOTES)):
                yield from cursor.until(self._stops.in_nest, held.append)
            if cursor.unread != END:
                nest_end = self._stops.in_nest.pattern.match(cursor.unread)
                held.append(cursor.skip(nest_end.end() if nest_end else 1))
        cursor.in_doubt = False
        return "".join(held[1:])

    def _missed_ending(self, before: str, held: str, keys: Keys, turn_ended: bool) -> regex.Match[str] | None:
        """The markup in `held` that was meant as markup."""
        call = self.quoted_call.in_any_spelling.pattern.search(held)
        markups = self._markup.pattern.finditer(held, endpos=call.start() if call else len(held))
        for found in islice(markups, _MAX_CANDIDATES):
            key, rest = _key_of(found), held[found.end() :]
            lacks_closer = len(self.closer.pattern.findall(rest)) == self.closer_opens
            is_due = key in (None, *keys.unwritten) if turn_ended else key in keys.unwritten and lacks_closer
            if is_due and not _is_named(self.markers.spell_out(before + held[: found.start()]), rest):
                return found
        if not turn_ended:
            return None
        # A nest with no end of its own took in the real one.
        endings = [*self._ending.pattern.finditer(held)] or [*self.tail.trimmed.pattern.finditer(held)]
        return endings[-1] if endings else None

    def _without_closer(self, before: str, text: str, key: str) -> str:
        """Take off a tag or a quote that was meant as the closer, and the line breaks that go with one."""
        closer, text = self.closer.as_text.spell(), self.markers.spell_out(text)
        breaks = (closer + self.usual_gap).count("\n")
        whole = before + text
        if self.closer_opens and whole.endswith(tuple(QUOTES)) and whole.count(whole[-1]) % 2:
            return text[:-1]
        if last := _LAST_TAG.search(text):
            tag = last[1]
            is_named_after_key = tag == f"</{key}>" and f"<{key}" not in whole
            is_lone_closer = tag.startswith("</") and whole.count("<") == 1 and whole.strip() != tag
            if is_named_after_key or is_lone_closer or resembles(tag, [closer.strip()]):
                text, breaks = text[: last.start()], closer.count("\n")
        return re.sub(rf"\n{{0,{breaks}}}\Z", "", text, count=1)


def _is_named(before: str, after: str) -> bool:
    """In a sentence, markup that a value follows at once is still markup."""
    return is_quoted(before) or (after[:1] in " .,;:)" and is_mention(before, after))


def _key_of(found: regex.Match[str] | None) -> str | None:
    groups = found.groupdict() if found else {}
    return groups.get("key") or groups.get("bare_key")
