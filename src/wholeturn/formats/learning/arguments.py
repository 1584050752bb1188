"""Which encoding a template writes arguments in, and where in a turn they stand."""

import re
from dataclasses import dataclass
from typing import Any

from wholeturn.formats.learning.markup import Markup
from wholeturn.formats.learning.samples import AWKWARD, KEYS, NUMBER, VALUES

_KEY, _VALUE = KEYS[0], VALUES[0]
_QUOTE = r"""(?:["']|&quot;)"""
_VALUE_STARTS = {
    "number": str(NUMBER),
    "object": r"\{",
    "array": r"\[",
    "boolean": "[Tt]rue",
    "null": "null|None",
}
_CDATA = ("<![CDATA[", "]]>")


class NotLearned(Exception):
    """The samples show something that a description cannot say."""


@dataclass(frozen=True, slots=True)
class LearnedArguments:
    """The encoding of arguments that the samples show."""

    description: dict[str, Any]
    one_string: str  # a regex for the arguments of the sample of that name
    markers: tuple[str, ...] = ()


def find_arguments(texts: dict[str, str], markup: Markup) -> LearnedArguments:
    one = texts["one string"]
    if _VALUE not in one:
        raise NotLearned("it leaves out the arguments of a call")
    if f'\\"{_KEY}\\"' in one:
        raise NotLearned("it writes a call's arguments as a string that holds JSON")
    as_json = rf"\{{\s*{_QUOTE}{_KEY}{_QUOTE}\s*:\s*{_QUOTE}{_VALUE}{_QUOTE}\s*\}}"
    if re.search(as_json, one):
        return LearnedArguments({"encoding": "json"}, as_json)
    if re.search(pythonic := rf"(?<=\()\s*{_KEY}\s*=\s*{_QUOTE}?{_VALUE}{_QUOTE}?\s*(?=\))", one):
        return LearnedArguments({"encoding": "pythonic"}, pythonic)
    if found := re.search(rf"(?<=\{{){_KEY}:\s*(\S+){_VALUE}\1(?=\}})", one):
        return LearnedArguments({"encoding": "gemma", "quote": found[1]}, re.escape(found[0]), (found[1],))
    if found := re.search(rf"{_VALUE}(\n?)(\S*)</{_KEY}>", one):
        return _elements(texts, *found.groups())
    return _tagged(texts, markup)


def _elements(texts: dict[str, str], padding: str, prefix: str) -> LearnedArguments:
    item = re.search(rf"<(\w+)>{_VALUE}", texts.get("array", ""))
    description = {"encoding": "elements", "prefix": prefix, "padding": padding, "item": item and item[1]}
    pair = re.escape(f"{prefix}<{_KEY}>{padding}{_VALUE}{padding}{prefix}</{_KEY}>")
    return LearnedArguments(
        {key: value for key, value in description.items() if value}, pair, (prefix,) if prefix else ()
    )


def _other_keys(texts: dict[str, str], head: str, usual: str) -> list[str]:
    """The markup of a key whose value is no string, where that differs. `head` comes before it."""
    found = (
        re.match(f'(?s){re.escape(head)}(.*)zq{kind}(.*?)(?<!")(?:{start})', texts.get(kind, ""))
        for kind, start in _VALUE_STARTS.items()
    )
    spellings = dict.fromkeys(f"{key[1]}$key{key[2]}" for key in found if key)
    return [spelling for spelling in spellings if spelling != usual]


def _tagged(texts: dict[str, str], markup: Markup) -> LearnedArguments:
    parts = re.fullmatch(
        f"(?s)(.*){_KEY}(.*){_VALUE}(.*){KEYS[1]}.*{VALUES[1]}(.*)", texts.get("two strings", "")
    )
    if parts is None:
        raise NotLearned("it writes arguments in no encoding that is known")
    before, key_close, between, after = parts.groups()
    value_end = markup.shared_start(between, after)
    while value_end and markup.before(between[len(value_end) :], before) is None:
        value_end = value_end[: markup.atoms(value_end)[-1].start()].rstrip()
    key_open = between[len(value_end) :].lstrip()
    value_end = between.removesuffix(key_open)
    pair = re.escape(key_open + _KEY + key_close + _VALUE + value_end.rstrip())
    quoted = key_close.endswith('"') and value_end.startswith('"')
    wrapped = key_close.endswith(_CDATA[0]) and value_end.startswith(_CDATA[1])
    left, right = ('"', '"') if quoted else _CDATA if wrapped else ("", "")
    key_close, value_end = key_close.removesuffix(left), value_end.removeprefix(right)
    closer = markup.opening_marker(value_end)
    if not (closer and key_open and key_close):
        raise NotLearned("its arguments have no markup that ends a value")

    description: dict[str, Any] = {"encoding": "tagged", "key": f"{key_open}$key{key_close}"}
    # A line break before the closing marker is the template's, and a model may leave it out.
    description["value_end"] = list(dict.fromkeys([value_end, value_end.lstrip()]))
    if others := _other_keys(texts, before.removesuffix(key_open), f"{key_open}$key{key_close}"):
        description["json_key"] = others
    description |= {
        "quoted": quoted,
        "python_words": "True" in texts.get("boolean", ""),
        "python_values": "'zqinner'" in texts.get("object", ""),
    }
    if wrapped or AWKWARD.join(_CDATA) in texts.get("awkward string", ""):
        description["wrapper"] = dict(zip(("open", "close"), _CDATA, strict=True))
    usual_gap = value_end[len(value_end.rstrip()) :]
    return LearnedArguments(description, f"{pair}(?:{re.escape(usual_gap)})?", (closer,))
