"""The markup around a call's arguments, from what one call and two calls have in common."""

import re
from collections.abc import Callable
from typing import Any

from wholeturn.formats.learning.arguments import LearnedArguments, NotLearned
from wholeturn.formats.learning.markup import Markup
from wholeturn.formats.learning.samples import IDS, NAMES

_MAX_WORDS = 20
_COUNTER = re.compile(r"(?:(?<![\w$])|(?<=call_)|(?<=\$name_))[012](?!\w)")


def find_calls(
    texts: dict[str, str], arguments: LearnedArguments, markup: Markup, ids: str
) -> dict[str, Any]:
    """The `calls` section of a description. `texts` hold no reasoning."""

    def around_arguments(name: str) -> list[str]:
        parts = re.split(arguments.one_string, texts.get(name, ""))
        return [_with_slots(part, ids) for part in parts]

    before, after, *more = around_arguments("one string")
    if more:
        raise NotLearned("it writes a call's arguments twice")
    if max(len(before.split()), len(after.split())) > _MAX_WORDS:
        raise NotLearned("it writes prose around a call")
    opening, head, tail, separator, closing = "", before, after, "", ""
    if parallel := len(two := around_arguments("two calls")) == 3:
        between = two[1]
        head = markup.shared_end(before, between)
        if (atoms := markup.atoms(head)) and atoms[0][0] == atoms[-1][0] and atoms[0][0] in markup.tokens:
            head = head[atoms[0].end() :]  # what ends this tag ends the one before it too
        opening, gap = before.removesuffix(head), markup.before(head, between) or ""
        tail = markup.shared_start(after, gap)
        separator, closing = markup.after(tail, gap) or "", after[len(tail) :]
    if arguments.description["encoding"] == "pythonic" and not parallel and "[" in head:
        opening, bracket, head = head.rpartition("[")
        opening, tail, closing = opening + bracket, after[:1], after[1:]

    def spelling(text: str) -> str:
        return markup.flexible(text, as_json=arguments.description["encoding"] in ("json", "pythonic"))

    calls: dict[str, Any] = {
        "parallel": parallel,
        "ids": "numbered" if "functions.$name:$index" in head else ids,
    }
    nothing = "{}" if arguments.description["encoding"] == "json" else ""
    bare = markup.before(
        closing, markup.after(opening, _with_slots(texts.get("no arguments", ""), ids)) or ""
    )
    if bare and not markup.same(bare, head + nothing + tail):
        calls["bare"] = spelling(bare.strip())
    if "$name" not in head:
        head, tail, calls["name_last"] = _name_first(head, tail, spelling)
    # Whitespace before a marker belongs to no one. Before a word it may be part of the markup.
    first = opening + head
    indent = (
        "" if markup.opening_marker(first) else first[: len(first) - len(first.lstrip())][-1:].strip("\n")
    )
    opening = indent + opening.lstrip() if opening.strip() else indent
    return calls | {
        "open": spelling(opening),
        "head": spelling(head.lstrip() if not opening.strip() else head),
        "tail": spelling(tail),
        "separator": spelling(separator) or "~",
        "close": spelling(closing.rstrip()),
    }


def _with_slots(text: str, ids: str) -> str:
    text = re.sub("|".join(NAMES), "$name", text)
    return _COUNTER.sub("$index", re.sub("|".join(IDS), "$id" if ids == "alnum9" else "$word", text))


def _name_first(head: str, tail: str, spelling: Callable[[str], str]) -> tuple[str, str, dict[str, str]]:
    """A JSON object that holds the name after the arguments can as well hold it before them."""
    late = re.match(r'\s*,\s*("\w+"\s*:\s*"\$name")', tail)
    before, brace, key = head.rpartition("{")
    if not (late and brace):
        raise NotLearned("it does not name the tool before the arguments")
    name_last = {"open": spelling(head.lstrip()), "close": spelling(late[0])}
    return f"{before}{{{late[1]}, {key}", tail[late.end() :], name_last
