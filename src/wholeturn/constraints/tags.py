"""Reads a structural tag, in the legacy form or xgrammar's, into a graph of text, free text and checkers.

Formats never recurse, so a finite graph holds them all. It is both written as Lark and walked directly.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from wholeturn.constraints.checker import Checker
from wholeturn.constraints.gbnf import GrammarError
from wholeturn.regex.parser import RegexError
from wholeturn.schema.read.document import SchemaError
from wholeturn.schema.walk import pointer

MAX_STATES = 20_000
START, END = 0, 1
_ON_TOKENS = ("token", "exclude_token", "any_tokens", "token_triggered_tags", "token_dispatch")


@dataclass(frozen=True, slots=True)
class FreeText:
    """A stretch of any text in a structural tag."""

    excludes: tuple[str, ...] = ()
    most: int | None = None


Label = str | FreeText | Checker  # "" costs nothing
Edges = list[list[tuple[Label, int]]]  # for each state
Admit = Callable[[str, Any], Checker]  # from a constraint's kind and source
_Build = Callable[[int, int], None]  # adds a part between two states


@dataclass(frozen=True, slots=True)
class _Fields:
    """One object of the tag, with the place to name in a refusal."""

    values: Any
    place: str

    def error(self, reason: str) -> GrammarError:
        return GrammarError(f"at #{self.place}: {reason}")

    def get(self, name: str, kind: type | tuple[type, ...], default: Any = ...) -> Any:
        if not isinstance(self.values, Mapping):
            raise self.error("an object is expected")
        if (value := self.values.get(name)) is None:
            if default is ...:
                raise self.error(f"`{name}` is missing")
            return default
        if not isinstance(value, kind):
            by_token = isinstance(value, Mapping) and value.get("type") == "token"
            raise self.error(
                f"`{name}` "
                + ("names a token, but a constraint is on text" if by_token else "has the wrong type")
            )
        return value

    def strings(self, name: str, default: Any = ...) -> tuple[str, ...]:
        found = self.get(name, list, default)
        if not all(isinstance(each, str) and each for each in found):
            raise self.error(f"`{name}` must list strings that are not empty")
        return tuple(found)

    def child(self, name: str) -> _Fields:
        return _Fields(self.get(name, Mapping), pointer(self.place, name))

    def children(self, name: str) -> list[_Fields]:
        if not (found := self.get(name, list)):
            raise self.error(f"`{name}` is empty")
        return [_Fields(each, f"{self.place}/{name}/{at}") for at, each in enumerate(found)]


def read_tag(source: Any, admit: Admit) -> Edges:
    builder, top = _Builder(admit), _Fields(source, "")
    if top.get("format", Mapping, None) is not None:
        builder.format(top.child("format"), (), START, END)
    else:
        builder.triggered(top, top.children("structures"), (), START, END)
    return builder.edges


class _Builder:
    """`stops` are the strings that end the enclosing tag, which its free text may not hold."""

    def __init__(self, admit: Admit) -> None:
        self.admit = admit
        self.edges: Edges = [[], []]
        self.checkers: dict[str, Checker] = {}

    def state(self) -> int:
        if len(self.edges) >= MAX_STATES:
            raise GrammarError(f"with its repeats spelled out it has more than {MAX_STATES} parts")
        self.edges.append([])
        return len(self.edges) - 1

    def after(self, start: int, label: Label) -> int:
        end = self.state()
        self.link(label, start, end)
        return end

    def link(self, label: Label, start: int, end: int) -> None:
        self.edges[start].append((label, end))

    def format(self, spec: _Fields, stops: tuple[str, ...], start: int, end: int) -> None:
        match kind := spec.get("type", str):
            case "const_string":
                self.link(spec.get("value", str), start, end)
            case "any_text":
                if spec.get("max_tokens", int, None) is not None:
                    raise spec.error("`max_tokens` is not supported; use `max_chars`")
                most = spec.get("max_chars", int, None)
                self.link(FreeText(spec.strings("excludes", ()) + stops, most and max(most, 0)), start, end)
            case "json_schema":
                if (style := spec.get("style", str, "json")) != "json" or spec.get("excludes", list, None):
                    raise spec.error(
                        f"{'`excludes`' if style == 'json' else f'the style {style!r}'} is not supported"
                    )
                if spec.get("max_whitespace_cnt", int, 1) < 1:
                    raise spec.error(
                        "`max_whitespace_cnt` must be at least 1; use whitespace_pattern instead"
                    )
                self.link(self.checker(spec, "json", "json_schema"), start, end)
            case "regex" | "grammar":
                self.link(self.checker(spec, kind, "pattern" if kind == "regex" else "grammar"), start, end)
            case "sequence":
                for element in spec.children("elements"):
                    self.format(element, stops, start, start := self.state())
                self.link("", start, end)
            case "or":
                for element in spec.children("elements"):
                    self.format(element, stops, start, end)
            case "tag":
                self.tag_body(spec, self.after(start, spec.get("begin", str)), end)
            case "triggered_tags":
                self.triggered(spec, spec.children("tags"), stops, start, end)
            case "tags_with_separator":
                self.separated(spec, start, end)
            case "dispatch":
                self.dispatch(spec, stops, start, end)
            case "optional" | "plus" | "star" | "repeat":
                known = {"optional": (0, 1), "plus": (1, -1), "star": (0, -1)}
                least, most = known.get(kind) or (spec.get("min", int), spec.get("max", int))
                if least < 0 or -1 != most < least:
                    raise spec.error("`min` must be 0 or more, and `max` at least that or -1")
                self.repeat(partial(self.format, spec.child("content"), stops), least, most, start, end)
            case _:
                why = (
                    "it works on tokens, and a constraint is on text"
                    if kind in _ON_TOKENS
                    else "it is unknown here"
                )
                raise spec.error(f"the format type {kind!r} is not supported: {why}")

    def checker(self, spec: _Fields, kind: str, name: str) -> Checker:
        place = pointer(spec.place, name)
        if place not in self.checkers:
            source = spec.get(name, object)
            try:
                self.checkers[place] = self.admit(kind, source)
            except (SchemaError, RegexError, GrammarError) as error:
                raise GrammarError(f"in the {name} at #{place}, {error}") from None
        return self.checkers[place]

    def repeat(self, build: _Build, least: int, most: int, start: int, end: int) -> None:
        for done in range(least + 1 if most < 0 else most):
            start = self.after(start, "")
            if done >= least:
                self.link("", start, end)
            build(start, following := self.state())
            if most < 0 and done == least:
                self.link("", following, start)
            start = following
        self.link("", start, end)

    def tag_body(self, tag: _Fields, start: int, end: int) -> None:
        closers = tag.get("end", (str, list))
        closers = (closers,) if isinstance(closers, str) else tuple(closers)
        if not closers or not all(isinstance(closer, str) for closer in closers):
            raise tag.error("`end` must be a string or a list of strings")
        inside = self.state()
        if "content" in tag.values:
            self.format(tag.child("content"), tuple(filter(None, closers)), start, inside)
        else:  # the legacy form
            self.link(self.checker(tag, "json", "schema"), start, inside)
        for closer in closers:
            self.link(closer, inside, end)

    def triggered(
        self, spec: _Fields, tags: list[_Fields], stops: tuple[str, ...], start: int, end: int
    ) -> None:
        triggers = spec.strings("triggers")
        free = FreeText(triggers + spec.strings("excludes", ()) + stops)
        text, choice, closed = self.state(), self.state(), self.state()
        self.link("", start, choice if spec.get("at_least_one", bool, False) else text)
        paused = self.after(text, free)
        self.link("", paused, choice)
        self.link("", paused, end)
        self.link("", closed, end if spec.get("stop_after_first", bool, False) else text)
        fired: dict[str, int] = {}
        for tag in tags:
            begin = tag.get("begin", str)
            if (trigger := next((each for each in triggers if begin.startswith(each)), None)) is None:
                raise tag.error(f"`begin` {begin!r} starts with none of the triggers")
            if trigger not in fired:
                fired[trigger] = self.after(choice, trigger)
            self.tag_body(tag, self.after(fired[trigger], begin.removeprefix(trigger)), closed)

    def separated(self, spec: _Fields, start: int, end: int) -> None:
        choice, closed = self.after(start, ""), self.state()
        for tag in spec.children("tags"):
            self.tag_body(tag, self.after(choice, tag.get("begin", str)), closed)
        self.link("", closed, end)
        if not spec.get("at_least_one", bool, False):
            self.link("", start, end)
        if not spec.get("stop_after_first", bool, False):
            self.link(spec.get("separator", str), closed, choice)

    def dispatch(self, spec: _Fields, stops: tuple[str, ...], start: int, end: int) -> None:
        rules = spec.children("rules")
        for rule in rules:
            if not (
                isinstance(pair := rule.values, list)
                and len(pair) == 2
                and isinstance(pair[0], str)
                and pair[0]
            ):
                raise rule.error("a rule is a pair: a string that is not empty, and a format")
        text = self.after(start, "")
        paused = self.after(
            text, FreeText((*(rule.values[0] for rule in rules), *spec.strings("excludes", ()), *stops))
        )
        self.link("", paused, end)
        for rule in rules:
            content = _Fields(rule.values[1], f"{rule.place}/1")
            self.format(
                content,
                stops,
                self.after(paused, rule.values[0]),
                text if spec.get("loop", bool, True) else end,
            )
