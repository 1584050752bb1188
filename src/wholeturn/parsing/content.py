"""Keeps markup out of free text. The grammar allows anything there, so this is where a model's slips end up.

- A marker token is dropped, with the markup that it is part of, unless the model is quoting it.
- A thought that opens late or with a garbled opener is reasoning, if its closer or a call comes.
- What begins as a call of an offered tool is read as one, or else reported, for the turn to take back.
- Tags that are left over around a call are dropped.

Text that has two readings is held back until the next text decides. What is passed on is never taken back.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from wholeturn.formats.cursor import END, Cursor, Reading
from wholeturn.formats.layout import Layout
from wholeturn.formats.pieces import Piece, literal
from wholeturn.formats.quoting import is_mention, is_quoted, resembles, shortened
from wholeturn.grammar.answer import Answer
from wholeturn.parsing.stray_arguments import TAG
from wholeturn.parsing.stray_calls import Head, StrayCall, StrayCalls, is_call_word

_END = literal(END)
_CALL_MAY_FOLLOW = "\n.!?。！？"  # a call may begin after one of these, and in some formats with no space
_GAP = re.compile(r" {0,3}(?=[{\[])")  # four spaces would make it code
_TAG = re.compile(TAG)
_BRACKETS = rf"[}}\]),;]+(?=\s*(?:{TAG}|[{{\n{END}]|\"\W?name\"|[\w.-]+\())"
# A tag, brackets that markup, a line's end or another call follows, or a fence that ends the text.
_LEFTOVER = re.compile(rf"\s*(?:{TAG}|{_BRACKETS}|`{{3,}}(?=\s*{END}))")
_FENCE_END = re.compile(r"\A[\s}\]]*`{3,}(?:\w*(?=\s*\{))?")
_LEFTOVER_CHARS = 64
_MAX_HOLDS = 128  # in one turn; each reads all the text that is left
# What more text could still make a leftover.
_MAY_BE_LEFTOVER = re.compile(
    r"\s*(?:[}\]),;]+\s*(?:\"[{]?)?[\w.-]*)?(?:<[^<>\n\ud800-\udbff]*|\[/?[A-Z_]*|`+\s*)?"
)


@dataclass(frozen=True, slots=True)
class Slip:
    """A call that has begun in free text, and that has no valid reading."""

    tool: str | None
    text: str  # from where it begins
    call: StrayCall | None = None  # what it says, if only its values are at fault


class Parts(Protocol):
    """Where the filter puts what it has sorted."""

    def add_text(self, text: str) -> None: ...
    def add_reasoning(self, text: str) -> None: ...
    def add_call(self, name: str, arguments: str) -> None: ...


class ContentFilter:
    """Sorts one turn's free text into content, reasoning, calls and markup."""

    def __init__(self, layout: Layout, answer: Answer, parts: Parts, is_text: Callable[[str], bool]) -> None:
        """`is_text` tells whether the caller wants a marker of that spelling left in the content."""
        self.holding = False  # text is held that the turn may have to take back
        self.in_call = False
        self.slip: Slip | None = None
        self._layout = layout
        self._answer = answer
        self._parts = parts
        self._is_text = is_text
        self._stray = StrayCalls(layout, answer.tools) if answer.tools else None
        stops = [*layout.markers.symbols.values(), END, *(_CALL_MAY_FOLLOW if answer.tools else "")]
        self._stop = re.compile("|".join(map(re.escape, stops)))
        self._sent: list[str] = []
        self._holds = 0
        self._has_text = self._line_mentions = self._call_follows = self._was_cut = self._is_idle = False
        self._start(self._read_thought(layout.half_reasoning_open))

    def feed(self, text: str) -> None:
        if self._is_idle and not self._stop.search(text):  # nearly all tokens
            self._send(text)
        elif not self.slip:
            self._cursor.unread += text.removesuffix(END)
            next(self._reading)

    def settle(self, call_follows: bool = False, was_cut: bool = False) -> None:
        """No more text comes, at least for now."""
        if not self.slip:
            self._call_follows, self._was_cut = call_follows, was_cut
            self._cursor.unread += END
            next(self._reading, None)
            self._start(self._skip_leftovers() if call_follows else None)

    def _start(self, first: Reading[object] | None) -> None:
        self._cursor, self._is_idle = Cursor(), False
        self._reading = self._read(first)

    def _read(self, first: Reading[object] | None) -> Reading[None]:
        cursor, may_call = self._cursor, True
        if first:
            yield from first
        while True:
            while may_call and (yield from self._read_call()):
                yield from self._skip_leftovers()
            while (stop := self._stop.search(cursor.unread)) is None:
                self._send(cursor.skip(len(cursor.unread)))
                self._is_idle = True
                yield
                self._is_idle = False
            self._send(cursor.skip(stop.start()))
            if stop[0] == END:
                return
            if stop[0] in _CALL_MAY_FOLLOW:
                self._send(cursor.skip(1))
                may_call = True
            else:
                may_call = yield from self._read_marker()

    def _send(self, text: str) -> None:
        if text:
            self._sent.append(text)
            self._has_text = self._has_text or not text.isspace()
            self._line_mentions = self._line_mentions and "\n" not in text
            self._parts.add_text(text)

    def _before(self) -> str:
        """The text so far, or as much of it as tells whether what comes is quoted."""
        self._sent = [shortened(self._layout.markers.spell_out("".join(self._sent)))]
        return self._sent[0]

    def _hold_until(self, stop: Piece) -> Reading[str]:
        held: list[str] = []
        yield from self._cursor.until(stop, held.append)
        return "".join(held)

    # Markers

    def _read_marker(self) -> Reading[bool]:
        """True if it was markup."""
        cursor, layout = self._cursor, self._layout
        if (yield from self._read_call()):
            yield from self._skip_leftovers()
            return True
        while len(cursor.unread) < 3 and cursor.expects_more:
            yield
        marker, before = cursor.unread[0], self._before()
        if self._line_mentions or is_mention(before, cursor.unread[1:3]):
            self._line_mentions = True
        elif (yield from self._read_thought(layout.reasoning_open | layout.reasoning_open.triggers)):
            return True
        elif (yield from self._read_announced_call(before)):
            yield from self._skip_leftovers()
            return True
        elif not self._is_text(layout.markers.spell_out(marker)):
            if not (yield from cursor.take(layout.fragments)):
                cursor.skip(1)
                yield from self._skip_leftovers()
            return True
        self._send(cursor.skip(1))
        return False

    def _read_thought(self, opener: Piece) -> Reading[bool]:
        """It was one, unless the model ends its turn with neither its closer nor a call."""
        cursor, closer = self._cursor, self._layout.reasoning_close
        if not (opened := (yield from cursor.take(opener))):
            return False
        held = yield from self._hold_until(closer.triggers | _END)
        if cursor.unread == END and not (self._call_follows or self._was_cut):
            cursor.put_back(opened[0] + held)
            return False
        self._parts.add_reasoning(held)
        yield from cursor.take(closer | closer.triggers)
        return True

    # Calls

    def _read_call(self) -> Reading[bool]:
        """Read what has the shape of a call, if that comes next. True if it was a call."""
        cursor, stray = self._cursor, self._stray
        if stray is None:
            return False
        while cursor.unread in ("", " ", "  ", "   "):
            yield
        if gap := _GAP.match(cursor.unread):
            self._send(cursor.skip(gap.end()))
        self.holding = True
        start, head = yield from stray.peek(cursor)
        key = None if start else (yield from cursor.peek(self._layout.key_markup))
        self.holding = False
        if key and stray.lists(key["key"]) and not is_quoted(self._before()):
            return (yield from self._finish_call(lambda text: None))
        if not start or is_quoted(self._before()):
            return False
        if head is None:
            if all(map(self._opens_call if self._call_follows else self._is_left_over, stray.tags_in(start))):
                cursor.skip(len(start) - len(END))
            return False
        is_example = head.is_code and self._has_text and not head.is_announced
        return not is_example and (yield from self._finish_call(lambda text: head))

    def _opens_call(self, tag: str) -> bool:
        return resembles(tag, self._layout.opening_tags) or (is_call_word(tag) and "/" not in tag)

    def _is_left_over(self, tag: str) -> bool:
        """Whether it ends a call of this format, where none has begun."""
        name = re.match(r"</([^<>=]+)>", tag)
        return tag in self._layout.closing_tags and name is not None and f"<{name[1]}" not in self._before()

    def _read_announced_call(self, before: str) -> Reading[bool]:
        """A marker of a call's head or of a key comes, with no sentence or quote around it."""
        stray, marker = self._stray, self._cursor.unread[0]
        if stray is None or self._layout.markers.spell_out(marker) not in self._layout.opening_tags:
            return False
        sent = next((name for name in self._answer.tools if before.endswith(name)), None)
        head = Head(sent, 0, is_announced=True) if sent else None
        return (yield from self._finish_call(lambda text: head or stray.head_after_marker(text)))

    def _finish_call(self, find_head: Callable[[str], Head | None]) -> Reading[bool]:
        """Hold all the text that is left, and then decide. Unless it is a call, the text is put back."""
        assert self._stray
        self._holds += 1
        if self._holds > _MAX_HOLDS:
            return False
        self.holding = self.in_call = True
        text = yield from self._hold_until(_END)
        self._cursor.put_back(text)
        head = find_head(text)
        call = self._stray.read(head, text) if head else None
        if not self._is_meant(text, head, call):
            self.holding = self.in_call = False
            return False
        if self._was_cut or (self._call_follows and not self._answer.parallel):
            call = None
        if not (head and call and call.is_valid):
            self.slip = Slip(call.name if call else head.name if head else None, text, call)
            while True:
                yield
        self.holding = self.in_call = False
        self._parts.add_call(call.name, call.arguments)
        self._cursor.skip(call.end)
        if head.is_fenced:
            self._cursor.unread = _FENCE_END.sub("", self._cursor.unread)
        return True

    def _is_meant(self, text: str, head: Head | None, call: StrayCall | None) -> bool:
        """A call with no marker may be an example. It is meant if it ends the text, or is its first line.

        One that looks like code is meant only if the turn holds nothing but calls.
        """
        assert self._stray
        if head is None:
            return self._was_cut or self._stray.has_arguments(text)
        if call is None:
            is_sure = head.is_announced or not (head.is_fenced or self._has_text)
            return self._was_cut or (is_sure and head.name is not None)
        if head.is_announced or call.is_definition:
            return head.is_announced
        rest = text[call.end :]
        if head.is_fenced and rest.partition("```")[2].strip("` \n"):
            return False
        while found := _LEFTOVER.match(rest + END):
            rest = rest[found.end() :]
        ends_text = not rest.strip() or self._stray.begins(rest.lstrip(), self._was_cut)
        return ends_text or not (head.is_code or self._has_text or rest.partition("\n")[0].strip())

    def _skip_leftovers(self) -> Reading[None]:
        """After a call: its closing markup once more, end tags of nothing, and stray brackets."""
        cursor, layout = self._cursor, self._layout
        while True:
            while len(cursor.unread) < _LEFTOVER_CHARS and _MAY_BE_LEFTOVER.fullmatch(cursor.unread):
                yield
            if (found := _LEFTOVER.match(cursor.unread)) is None:
                break
            markup = layout.markers.spell_out(found[0].strip())
            closes_nothing = markup.startswith("</") and f"<{markup[2:-1]}" not in self._before()
            is_closer = resembles(markup, layout.closing_tags) and markup not in layout.opening_tags
            if _TAG.match(markup) and not (closes_nothing or is_closer):
                break
            cursor.skip(found.end())
        self._send(cursor.skip(len(cursor.unread) - len(cursor.unread.lstrip())))
