"""Turns a caller's constraint into a checker, or into a refusal that names the place and the reason."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from wholeturn.constraints import gbnf, lark
from wholeturn.constraints.checker import Checker
from wholeturn.constraints.gbnf import GrammarError
from wholeturn.constraints.grammar_checker import GrammarChecker
from wholeturn.constraints.json_checker import JsonChecker, plain_copy
from wholeturn.constraints.matching import compile_error
from wholeturn.constraints.regex_checker import ChoiceChecker, RegexChecker, regex_checker
from wholeturn.constraints.tag_checker import TagChecker
from wholeturn.constraints.tags import read_tag
from wholeturn.core.errors import RequestError
from wholeturn.core.limits import Limits
from wholeturn.core.policy import JsonLayout
from wholeturn.core.request import Constraint, Tool
from wholeturn.regex import tree, writer
from wholeturn.regex.parser import RegexError, parse
from wholeturn.schema.compile.grammar import Style
from wholeturn.schema.read.document import SchemaError

_NO_ARGUMENTS = {"type": "object", "additionalProperties": False}
_NOUNS = {"json": "JSON Schema", "choice": "choice list", "structural_tag": "structural tag"}


def admit(constraint: Constraint, limits: Limits, layout: JsonLayout = "natural") -> Checker:
    """Raises RequestError. It may take long or crash in native code, so run it where it can be killed."""
    style = _style(layout, constraint.whitespace_pattern)
    with _refusing(f"The {_NOUNS.get(constraint.kind, constraint.kind)}", constraint.param):
        return _checker(constraint.kind, constraint.source, limits, style)


def admit_tool(
    tool: Tool,
    param: str,
    limits: Limits,
    whitespace_pattern: str | None = None,
) -> JsonChecker:
    """The same for a tool's arguments, which are always an object."""
    style = _style("any_order", whitespace_pattern)
    with _refusing(f"The parameters of the tool {tool.name!r}", param):
        schema = plain_copy(
            _NO_ARGUMENTS if tool.parameters is None else tool.parameters, limits.max_schema_bytes
        )
        return JsonChecker(schema, limits.max_schema_depth, style, only_objects=True)


@contextmanager
def _refusing(subject: str, param: str) -> Iterator[None]:
    try:
        yield
    except (SchemaError, RegexError, GrammarError) as error:
        raise RequestError(f"{subject} cannot be served: {error}", param) from None
    except RecursionError:
        raise RequestError(f"{subject} cannot be served: it nests too deep", param) from None


def _checker(kind: str, source: Any, limits: Limits, style: Style) -> Checker:
    match kind:
        case "json":
            return JsonChecker(plain_copy(source, limits.max_schema_bytes), limits.max_schema_depth, style)
        case "regex":
            return _compiling(regex_checker(_text(source, limits)))
        case "choice":
            if not isinstance(source, list | tuple) or not all(isinstance(choice, str) for choice in source):
                raise GrammarError("`choice` must be a list of strings")
            if not source:
                raise GrammarError("`choice` is empty, so no answer is possible")
            _text("".join(source), limits)
            return _compiling(ChoiceChecker(source))
        case "grammar":
            return _grammar(_text(source, limits).removeprefix("\ufeff"))
        case "structural_tag":
            edges = read_tag(
                plain_copy(source, limits.max_schema_bytes),
                partial(_checker, limits=limits, style=replace(style, tracked=False)),
            )
            return _compiling(TagChecker(edges))
    raise GrammarError(f"{kind!r} is not a kind of constraint")


def _grammar(text: str) -> Checker:
    translation = gbnf.translate(text) if gbnf.is_gbnf(text) else lark.vet(text)
    if error := compile_error({"lark_grammar": translation.lark}):
        raise GrammarError(error)
    if translation.regex is not None:
        return RegexChecker(translation.regex, lark=translation.lark)
    return GrammarChecker(translation.lark, translation.phrases)


def _compiling(checker: Checker) -> Checker:
    if error := compile_error(checker.grammar):
        raise GrammarError(error)
    return checker


def _text(source: Any, limits: Limits) -> str:
    if not isinstance(source, str):
        raise GrammarError("it must be a string")
    try:
        size = len(source.encode())
    except UnicodeEncodeError:
        raise GrammarError("it holds half of a surrogate pair") from None
    if size > limits.max_schema_bytes:
        raise GrammarError(f"it is larger than max_schema_bytes ({limits.max_schema_bytes})")
    return source


def _style(layout: JsonLayout, whitespace_pattern: str | None) -> Style:
    blank = None if whitespace_pattern is None else _blank(whitespace_pattern)
    return Style(layout == "natural", blank, tracked=True)


def _blank(pattern: str) -> str:
    """The regex that follows a comma or a colon. Of the caller's, only JSON's whitespace counts."""
    with _refusing("The whitespace_pattern", "whitespace_pattern"):
        narrowed = _only_blanks(writer.without_edge_anchors(parse(pattern)))
    return f"(?:{writer.write(narrowed)})" if writer.write(narrowed) else ""


def _only_blanks(node: tree.Regex) -> tree.Regex:
    match node:
        case tree.Chars():
            if not (blanks := "".join(char for char in " \t\r\n" if char in node)):
                raise RegexError("it may match only spaces, tabs and line breaks")
            return tree.one_of(blanks)
        case tree.Concat(items) | tree.Either(items):
            return type(node)(tuple(map(_only_blanks, items)))
        case tree.Repeat(item, least, most):
            return tree.Repeat(_only_blanks(item), least, most)
    raise RegexError("it may not hold anchors, look-around or back-references")
