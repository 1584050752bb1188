"""A custom tool's arguments: one string, which must match the caller's regex or Lark grammar."""

import json
import re
from contextlib import suppress
from typing import Any

from wholeturn.constraints.checker import Checker, Violation
from wholeturn.constraints.json_checker import JsonChecker
from wholeturn.constraints.lark_outline import Outline, outline
from wholeturn.core.json_text import STRING_CHARACTER
from wholeturn.core.request import TEXT_INPUT, Constraint
from wholeturn.regex import writer
from wholeturn.regex.parser import parse
from wholeturn.schema.compile.grammar import Style
from wholeturn.schema.read.document import SchemaError

_INPUT = re.compile(rf'[^"]*"[^"]*"[^"]*"(?P<text>(?:{STRING_CHARACTER})*+)(?P<closed>")?')


class _JudgedInput(JsonChecker):
    """The masks hold the text to an outline of the grammar, or to nothing, so the grammar judges it."""

    def __init__(self, schema: Any, max_depth: int, style: Style, text_checker: Checker) -> None:
        self._text_checker = text_checker
        super().__init__(schema, max_depth, style, only_objects=True)
        self.exact = False

    def accepts(self, text: str) -> bool:
        return super().accepts(text) and self._text_checker.accepts(json.loads(text)[TEXT_INPUT])

    def violation(self, prefix: str, *, final: bool = False) -> Violation | None:
        if found := _INPUT.match(prefix):
            text = json.loads(f'"{found["text"]}"', strict=False)
            if fault := self._text_checker.violation(text, final=bool(found["closed"])):
                before = re.compile(f"(?:{STRING_CHARACTER}){{{fault.offset}}}+").match(
                    prefix, found.start("text")
                )
                return Violation(before.end() if before else found.end("text"), fault.reason)
        return super().violation(prefix, final=final)


def input_checker(grammar: Constraint, text_checker: Checker, max_depth: int, style: Style) -> JsonChecker:
    """`text_checker` is `grammar`, admitted."""
    if grammar.kind == "regex":
        regex = writer.without_edge_anchors(parse(grammar.source))
        masked: Outline | None = Outline(regex, writer.is_plain(regex))
    else:
        masked = outline(grammar.source)
    if masked:
        schema = _arguments({"pattern": f"^(?:{writer.write(masked.regex)})$"})
        with suppress(SchemaError):  # the pattern is too large to compile
            if masked.exact:
                return JsonChecker(schema, max_depth, style, only_objects=True)
            return _JudgedInput(schema, max_depth, style, text_checker)
    return _JudgedInput(_arguments({}), max_depth, style, text_checker)


def _arguments(limits: dict[str, str]) -> dict[str, Any]:
    return {
        "type": "object",
        "properties": {TEXT_INPUT: {"type": "string", **limits}},
        "required": [TEXT_INPUT],
        "additionalProperties": False,
    }
