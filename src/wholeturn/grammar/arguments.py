"""A tool's schema as a grammar, for the encodings that are not JSON.

These grammars may be wider than the schema: `Turn` has the validator judge each value as it ends.
"""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from wholeturn.constraints import raw_string_terminal
from wholeturn.formats.encodings.json import PYTHON_WORDS, quote
from wholeturn.formats.encodings.literal import BARE_KEY, LiteralEncoding
from wholeturn.formats.encodings.tagged import TaggedEncoding
from wholeturn.formats.pieces import Marker, Piece, literal, slot
from wholeturn.formats.value_schema import Node, ValueSchema, constant_object, other_members
from wholeturn.grammar.lark import ANYTHING, Lark, either, text, without

_TRACKED_KEYS = 64  # the bits of a rule's parameter in llguidance
_BRACKETS = {"array": "[", "object": "{"}
_SINGLE_QUOTED = r"""/'([^'\\\x00-\x1f]|\\['"\\nrt])*'/"""
_PLAIN_QUOTED = r'/"[^"\\\x00-\x1f]*"/'
_NEEDS_NO_ESCAPE = r"/[^'\\\x00-\x1f]*/"


@dataclass(frozen=True, slots=True)
class _Unlisted:
    """Any key but the listed ones, which have schemas of their own."""

    listed: list[str]

    def terminal(self, pattern: str, spell: Callable[[str], str] = str) -> str:
        taken = [text(spell(key)) for key in self.listed]
        return f"({pattern} & ~{either(taken)})" if taken else pattern


class _Values:
    def __init__(self, lark: Lark, json_options: Mapping[str, Any]) -> None:
        self._lark = lark
        self._json_options = json_options

    def _json(self, schema: ValueSchema, branches: list[Node]) -> str:
        return self._lark.embed(
            {"json_schema": {**schema.standalone(branches), "x-guidance": self._json_options}}
        )

    def _raw(self, strings: list[str], end: Piece) -> str:
        """Raw text and its `end`. With no escapes, it cannot hold a delimiter that is text too."""
        markers = (atom for atoms in end.triggers.alternatives for atom in atoms if isinstance(atom, Marker))
        raw = without(either(strings), [marker.text for marker in markers if marker.token is None])
        return self._lark.piece(slot("value") + end, value=raw)

    def _members(
        self,
        schema: ValueSchema,
        node: Node,
        pair: Callable[[str | _Unlisted, ValueSchema], str],
        comma: str = "",
    ) -> str | None:
        """The members of an object in any order, each at most once."""
        required = list(node.get("required", ()))
        listed = {key: other_members(node) for key in required} | dict(node.get("properties", {}))
        values = {key: schema.child(value) for key, value in listed.items() if schema.child(value).branches}
        if not values.keys() >= set(required):
            return None
        pairs = [pair(key, value) for key, value in values.items()]
        tracked, untracked = pairs[:_TRACKED_KEYS], pairs[_TRACKED_KEYS:]
        if (others := schema.child(other_members(node))).branches:
            untracked.append(pair(_Unlisted(list(node.get("properties", {})) + required), others))
        if not tracked and not untracked:
            return self._lark.rule('""')

        first, member, rest = (self._lark.new_name() for _ in range(3))
        enough = f" %if is_ones([0:{min(len(required), _TRACKED_KEYS)}])" if required else ""
        room = "" if untracked else f" %if not(is_ones([0:{len(tracked)}]))"
        choices = [f"{p} {rest}::set_bit({bit}) %if bit_clear({bit})" for bit, p in enumerate(tracked)]
        self._lark.define(f"{member}::_", "\n | ".join(choices + [f"{p} {rest}::_" for p in untracked]))
        self._lark.define(f"{rest}::_", f'""{enough}\n | {text(comma) if comma else ""} {member}::_{room}')
        return self._lark.define(first, f"{member}::0x0" if required else f'{member}::0x0 | ""')


class TaggedValues(_Values):
    def __init__(self, lark: Lark, json_options: Mapping[str, Any], encoding: TaggedEncoding) -> None:
        super().__init__(lark, json_options)
        self._encoding = encoding

    def arguments(self, schema: ValueSchema) -> str:
        objects = (self._members(schema, node, self._pair) for node in schema.objects)
        return self._lark.rule(*filter(None, objects))

    def _pair(self, key: str | _Unlisted, value: ValueSchema) -> str:
        lark, encoding = self._lark, self._encoding

        def opener(close: Piece) -> str:
            name = text(key) if isinstance(key, str) else key.terminal(f"/{BARE_KEY}/")
            return lark.piece(encoding.key_open + slot("key") + close, key=name)

        strings, others = _raw_strings(value.branches), _without_strings(value.branches)
        words = [
            text(spelling)
            for python, word in PYTHON_WORDS.items()
            if value.accepts(json.loads(word))
            for spelling in ([word, python] if encoding.python_words else [word])
        ]
        if strings and others and not encoding.json_key_close and {"type": "string"} not in value.branches:
            # The lexer follows raw text as far as it goes and never backs up, so a string with limits
            # must not hide the other readings: it leaves brackets to them, and takes in their words.
            if brackets := [text(start) for kind, start in _BRACKETS.items() if kind in value.kinds]:
                strings = [f"({either(strings)} & ~({either(brackets)} {ANYTHING}))"]
            strings += words
        options = (
            [f"{opener(encoding.key_close)} {self._raw(strings, encoding.value_end)}"] if strings else []
        )
        if others:
            close, spellings = encoding.json_key_close or encoding.key_close, self._json(value, others)
            options.append(f"{opener(close)} {either([spellings, *words])} {lark.piece(encoding.value_end)}")
        return lark.rule(*options)


class LiteralValues(_Values):
    def __init__(self, lark: Lark, json_options: Mapping[str, Any], encoding: LiteralEncoding) -> None:
        super().__init__(lark, json_options)
        self._encoding = encoding
        self._rules: dict[str, str] = {}

    def arguments(self, schema: ValueSchema) -> str:
        self._rules = {}  # a reference means something else in each tool
        return self._lark.rule(*filter(None, (self._object(schema, node, True) for node in schema.objects)))

    def _value(self, schema: ValueSchema) -> str:
        key = json.dumps(schema.node)
        if key not in self._rules:
            name = self._rules[key] = self._lark.new_name()
            options = [option for branch in schema.branches for option in self._options(schema, branch)]
            self._lark.define(name, " | ".join(options))
        return self._rules[key]

    def _options(self, schema: ValueSchema, node: Node) -> list[str]:
        if "enum" in node:
            strings = [value for value in node["enum"] if isinstance(value, str)]
            others = [self._constant(schema, value) for value in node["enum"] if not isinstance(value, str)]
            return others + (self._string(schema, {"enum": strings}) if strings else [])
        match node["type"]:
            case "string":
                return self._string(schema, node)
            case "boolean" | "null":
                return [
                    self._constant(schema, v) for v in ([None] if node["type"] == "null" else [True, False])
                ]
            case "array":
                return [f'"[" {self._items(schema, node)} "]"']
            case "object":
                members = self._object(schema, node, False)
                return [f'"{{" {members} "}}"'] if members else []
        return [self._json(schema, [node])]

    def _constant(self, schema: ValueSchema, value: Any) -> str:
        if isinstance(value, dict):
            return self._value(schema.child(constant_object(value)))
        if isinstance(value, list):
            items = f" {text(self._encoding.comma)} ".join(
                self._value(schema.child({"enum": [v]})) for v in value
            )
            return f'"[" {items} "]"'
        word = json.dumps(value)
        python = [py for py, same in PYTHON_WORDS.items() if same == word and self._encoding.python]
        return either(map(text, [*python, word]))

    def _string(self, schema: ValueSchema, node: Node) -> list[str]:
        if not self._encoding.python:
            delimiter = self._encoding.raw_quote
            return [f"{self._lark.piece(delimiter)} {self._raw(_raw_strings([node]), delimiter)}"]
        raw = either(_raw_strings([node]))
        single = (
            _SINGLE_QUOTED
            if len(node) == 1 and "type" in node
            else f'"\'" (({raw}) & {_NEEDS_NO_ESCAPE}) "\'"'
        )
        return [self._json(schema, [node]), self._lark.terminal(single)]

    def _items(self, schema: ValueSchema, node: Node) -> str:
        comma, least, most = text(self._encoding.comma), node.get("minItems", 0), node.get("maxItems")
        prefix = [schema.child(item) for item in node.get("prefixItems", ())][:most]
        item = schema.child(node.get("items", True))
        if impossible := [n for n, value in enumerate([*prefix, item]) if not value.branches]:
            prefix, most = prefix[: impossible[0]], impossible[0]
        if not prefix and most != 0:
            prefix = [item]
        rest = '""'
        if most is None or most > len(prefix):
            bounds = f"{max(least - len(prefix), 0)},{'' if most is None else most - len(prefix)}"
            rest = self._lark.rule(f"({comma} {self._value(item)}){{{bounds}}}")
        for n in reversed(range(len(prefix))):
            present = f"{comma if n else ''} {self._value(prefix[n])} {rest}"
            rest = self._lark.rule(present) if n < least else self._lark.rule(present, '""')
        return rest

    def _object(self, schema: ValueSchema, node: Node, top_level: bool) -> str | None:
        encoding = self._encoding
        bare, colon = encoding.has_bare_keys(top_level), text(encoding.colon(top_level))

        def pair(key: str | _Unlisted, value: ValueSchema) -> str:
            if isinstance(key, _Unlisted):
                unlisted = key.terminal(f"/{BARE_KEY}/") if bare else key.terminal(_PLAIN_QUOTED, quote)
                name = self._lark.terminal(unlisted)
            elif bare and re.fullmatch(BARE_KEY, key):
                name = text(key)
            elif encoding.python:
                name = either(
                    [text(quote(key)), text(f"'{key}'")] if key.isidentifier() else [text(quote(key))]
                )
            else:
                name = self._lark.piece(encoding.raw_quote + literal(key) + encoding.raw_quote)
            return f"{name} {colon} {self._value(value)}"

        return self._members(schema, node, pair, encoding.comma)


def _raw_strings(branches: list[Node]) -> list[str]:
    listed = [text(value) for b in branches for value in b.get("enum", ()) if isinstance(value, str)]
    return listed + [f"({raw_string_terminal(b)})" for b in branches if b.get("type") == "string"]


def _without_strings(branches: list[Node]) -> list[Node]:
    kept: list[Node] = [b for b in branches if "enum" not in b and b["type"] != "string"]
    values = [value for b in branches for value in b.get("enum", ()) if not isinstance(value, str)]
    return [*kept, {"enum": values}] if values else kept
