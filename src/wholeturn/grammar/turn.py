"""One grammar for the whole turn: reasoning, then text or calls.

There is no gate that decides when a constraint begins, so nothing can disagree with the grammar
about where the reasoning ended, wherever that falls in a window of drafts.
"""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from wholeturn.formats.encodings import JsonEncoding, LiteralEncoding, TaggedEncoding
from wholeturn.formats.layout import Layout, Start
from wholeturn.formats.pieces import BLANK, EMPTY, Marker, Piece
from wholeturn.formats.value_schema import Node, ValueSchema
from wholeturn.grammar.answer import Answer
from wholeturn.grammar.arguments import LiteralValues, TaggedValues
from wholeturn.grammar.lark import ANYTHING, Lark, either, text, without

_FIXED_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_INDENTED = {"whitespace_pattern": r"\n {0,32}", "item_separator": ", ?", "key_separator": ": "}
_MAX_INDENTED_TOOLS = 32  # a second grammar for each tool is too dear for more
_ANY_OBJECT = {"type": "object"}


@dataclass(frozen=True, slots=True)
class TurnGrammar:
    """The rules for every start at once: which one applies is known only when the prompt is."""

    rules: str
    subgrammars: tuple[str, ...]
    _serialised: dict[Start, str] = field(default_factory=dict, compare=False)

    def starting(self, start: Start) -> str:
        if start not in self._serialised:
            turn = json.dumps({"name": "turn", "lark_grammar": f"start: from_{start}\n{self.rules}"})
            self._serialised[start] = f'{{"grammars": [{", ".join([turn, *self.subgrammars])}]}}'
        return self._serialised[start]


def build_grammar(layout: Layout, answer: Answer, loose: Collection[str] = ()) -> TurnGrammar:
    """The `loose` tools may write any arguments, which leaves their schemas to the validator."""
    lark = _Builder(layout, answer, loose).build()
    return TurnGrammar("\n".join(lark.lines), tuple(map(json.dumps, lark.subgrammars)))


class _Builder:
    def __init__(self, layout: Layout, answer: Answer, loose: Collection[str]) -> None:
        self._layout = layout
        self._answer = answer
        self._lark = Lark()
        self._free = without(ANYTHING, layout.markers.spelled)
        self._padding = BLANK if answer.skips_blanks else EMPTY
        self._bodies = self._all_bodies(loose)
        self._more_calls = self._after_first_call() if answer.tools else ""

    def build(self) -> Lark:
        lark, layout = self._lark, self._layout
        calls = self._calls_in_answer()
        lark.define("from_closed", " | ".join(self._text(layout.text_open) + calls))
        lark.define("from_text", " | ".join(self._text(EMPTY) + calls))
        if not layout.reasoning_open:
            lark.define("from_undecided", "from_closed")
            return lark
        # The model may try to end here. If it still owes an answer, `Turn` moves it on to one.
        endings = [lark.terminal(self._free), f"{self._free_text_then(layout.reasoning_close)} from_closed"]
        lark.define("from_open", " | ".join(endings + self._calls_after_free_text()))
        lark.define("from_undecided", f"{lark.piece(BLANK + layout.reasoning_open)} from_open | from_closed")
        return lark

    def _text(self, opener: Piece) -> list[str]:
        lark, answer = self._lark, self._answer
        if answer.must_call:
            return []
        if answer.content:
            return [f"{lark.piece(opener + self._padding)} {lark.embed(answer.content.grammar)}"]
        # Where no tool may be called, a model that is denied a marker's token may try to spell it out.
        body = self._free if answer.tools else without(self._free, self._layout.call_markers)
        if not opener and (lookalikes := lark.as_text(BLANK + self._layout.call_lookalike)):
            body = f"{body} & ~({either(lookalikes)} {ANYTHING})"
        return [f"{lark.piece(opener)} {lark.terminal(body)}"]

    def _calls_in_answer(self) -> list[str]:
        lark, layout, answer = self._lark, self._layout, self._answer
        if not answer.tools:
            return []
        if layout.call_trigger and answer.free_text:
            return self._calls_after_free_text()
        opener = (BLANK if answer.free_text else self._padding) + layout.calls_open
        beside_json = answer.content is not None and not layout.call_trigger and not layout.text_open
        first = self._call(opener + layout.head, opener + layout.indented_head, beside_json)
        calls = f"{first} {self._more_calls}"
        if layout.preamble_open and answer.free_text:
            preamble = f"{lark.piece(layout.preamble_open)} {self._free_text_then(layout.preamble_close)}"
            return [calls, f"{preamble} {calls}"]
        return [calls]

    def _calls_after_free_text(self) -> list[str]:
        layout = self._layout
        if not (self._answer.tools and layout.call_trigger):
            return []
        indented = (layout.calls_open + layout.indented_head).by_trigger()
        return [
            f"{self._free_text_until(trigger)} {self._call(rest, indented.get(trigger))} {self._more_calls}"
            for trigger, rest in (layout.calls_open + layout.head).by_trigger().items()
        ]

    def _after_first_call(self) -> str:
        lark, layout = self._lark, self._layout
        close = lark.piece(layout.calls_close)
        if not (self._answer.parallel and layout.format.calls.parallel):
            return close
        separator = lark.piece(layout.separator)
        if not layout.calls_close and layout.separator.spell().isspace():
            close = f"{separator}?"  # a line break after the last call must not commit the model to another
        return f"({separator} {self._call(layout.head, layout.indented_head)})* {close}"

    def _call(self, head: Piece, indented_head: Piece | None, beside_json: bool = False) -> str:
        spell = self._lark.json_lexed if beside_json else self._lark.piece
        return self._lark.rule(
            *(
                f"{spell(piece.fill('name', name))} {body}"
                for name, bodies in self._bodies.items()
                for piece, body in zip((head, indented_head), bodies, strict=False)
                if piece
            )
        )

    def _all_bodies(self, loose: Collection[str]) -> dict[str, list[str]]:
        any_object = {"json_schema": _ANY_OBJECT | {"x-guidance": _FIXED_SPACING}}
        any_arguments = self._body(any_object, _ANY_OBJECT) if loose else []
        return {
            name: any_arguments if name in loose else self._body(tool.grammar, tool.normal)
            for name, tool in self._answer.tools.items()
        }

    def _body(self, grammar: Mapping[str, Any], normal: Node) -> list[str]:
        """A call's arguments and tail: after the usual head, then after the indented one if there is one."""
        lark, layout = self._lark, self._layout
        match layout.encoding:
            case JsonEncoding():
                arguments = lark.embed(grammar)
            case TaggedEncoding() as encoding:
                arguments = TaggedValues(lark, _FIXED_SPACING, encoding).arguments(ValueSchema.of(normal))
            case LiteralEncoding() as encoding:
                arguments = LiteralValues(lark, _FIXED_SPACING, encoding).arguments(ValueSchema.of(normal))
        bodies = [f"{arguments} {lark.piece(layout.tail)}"]
        if layout.indented_head:
            if len(self._answer.tools) <= _MAX_INDENTED_TOOLS and isinstance(layout.encoding, JsonEncoding):
                arguments = lark.embed({"json_schema": {**normal, "x-guidance": _INDENTED}})
            bodies.append(f"{arguments} {lark.piece(BLANK + layout.tail)}")
        return bodies

    def _free_text_then(self, piece: Piece) -> str:
        return either(
            f"{self._free_text_until(trigger)} {self._lark.piece(rest)}"
            for trigger, rest in piece.by_trigger().items()
        )

    def _free_text_until(self, marker: Marker) -> str:
        if marker.token is not None:
            return f"{self._lark.terminal(self._free)} <[{marker.token}]>"
        any_marker = either(map(text, self._layout.markers.spelled))
        return self._lark.terminal(f"({ANYTHING} {text(marker.text)}) & ~({ANYTHING} {any_marker} /(?s:.+)/)")
