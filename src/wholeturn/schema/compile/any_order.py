"""Writes the normal form as Lark, for the objects and arrays whose members may come in any order.

llguidance's JSON compiler fixes the order of keys, so a model that writes a late key first loses all
the earlier ones. A parametric rule keeps one bit for each key instead: any order, each key once, and
every required key before the closing brace. The same bits make listed items unique. Every part that
has no such object or array in it still goes to the JSON compiler.
"""

import json
from collections.abc import Mapping
from typing import Any

from wholeturn.regex import writer

MAX_BITS = 64
# Its value says what may move: "optional" keys, "all" keys, or the listed "items" of an array, each once.
# "repeats" is for more optional keys than there are bits: they may move, and the validator counts them.
# With "none" nothing moves, but the object is too long for the JSON compiler, which recurses on each key.
HINT = "x-any-order"
_PLAIN_KEY = r'/"[^"\\\x00-\x1f\x7f]*"/'
_ANY_KEY = r'/"(?:[^"\\\x00-\x1f\x7f]|\\["\\bfnrt])*"/'


def lark_string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def _spelled(value: Any) -> str:
    return lark_string(json.dumps(value, ensure_ascii=False))


def to_lark(schema: Mapping[str, Any], options: Mapping[str, Any]) -> str:
    """`schema` is in normal form, with hints. `options` is its `x-guidance`."""
    rules = _Rules(options)
    top = rules.new_value({key: value for key, value in schema.items() if key != "$defs"})
    definitions = [f"{name}: {rules.value(node)}" for name, node in schema.get("$defs", {}).items()]
    separators = [f"COMMA: /{options['item_separator']}/", f"COLON: /{options['key_separator']}/"]
    return "\n".join([f"start: {top}", *definitions, *separators, *rules.lines, ""])


def _children(node: Mapping[str, Any]) -> list[Any]:
    return [
        *node.get("anyOf", ()),
        *node.get("prefixItems", ()),
        *node.get("properties", {}).values(),
        *node.get("patternProperties", {}).values(),
        *(node[key] for key in ("items", "additionalProperties") if key in node),
    ]


def _stands_alone(node: Any) -> bool:
    return isinstance(node, bool) or (
        HINT not in node and "$ref" not in node and all(map(_stands_alone, _children(node)))
    )


def _all_of(conditions: list[str]) -> str:
    condition = conditions[0] if conditions else "true"
    for other in conditions[1:]:
        condition = f"and({condition}, {other})"
    return condition


class _Rules:
    def __init__(self, options: Mapping[str, Any]) -> None:
        self.options = options
        self.lines: list[str] = []
        self.names: dict[str, str] = {}
        self.written: dict[int, str] = {}  # small nodes are shared

    def define(self, body: str, initial: str = "r") -> str:
        if body not in self.names:
            self.names[body] = f"{initial}{len(self.lines)}"
            self.lines.append(f"{self.names[body]}: {body}")
        return self.names[body]

    def value(self, node: Any) -> str:
        if id(node) not in self.written:
            self.written[id(node)] = self.new_value(node)
        return self.written[id(node)]

    def new_value(self, node: Any) -> str:
        if _stands_alone(node):
            schema = {**({} if node is True else node), "x-guidance": self.options}
            return self.define(f"%json {json.dumps(schema)}")
        if "$ref" in node:
            return str(node["$ref"]).rpartition("/")[2]
        if "anyOf" in node:
            return self.define(" | ".join(map(self.value, node["anyOf"])))
        if node["type"] == "array":
            return self.define(f'"[" {self.distinct_items(node) if HINT in node else self.items(node)} "]"')
        return self.define(f'"{{" {self.members(node)} "}}"')

    def items(self, node: Mapping[str, Any]) -> str:
        least, most, rest = node.get("minItems", 0), node.get("maxItems"), node.get("items", True)
        prefix = node.get("prefixItems", [])[:most]
        if False in prefix:
            prefix, rest = prefix[: prefix.index(False)], False
        if not prefix and rest is not False and most != 0:
            prefix = [rest]
        tail = '""'
        if rest is not False and (most is None or most > len(prefix)):
            counts = writer.counts(max(least - len(prefix), 0), most and most - len(prefix))
            tail = f"(COMMA {self.value(rest)}){counts}"
        for at, item in reversed(list(enumerate(prefix))):
            optional = "?" if at >= least else ""
            tail = self.define(f"({'COMMA' if at else ''} {self.value(item)} {tail}){optional}")
        return tail

    def distinct_items(self, node: Mapping[str, Any]) -> str:
        values = node[HINT]
        room = (
            [f"bit_count_lt(_, {node['maxItems']})"] if node.get("maxItems", MAX_BITS) < len(values) else []
        )
        moves = [
            (_spelled(value), f"set_bit({bit})", [f"bit_clear({bit})", *room])
            for bit, value in enumerate(values)
        ]
        return self.machine(moves, [f"bit_count_ge(_, {node.get('minItems', 0)})"])

    def members(self, node: Mapping[str, Any]) -> str:
        required = node.get("required", [])
        if node.get(HINT) == "repeats":
            return self.many_members(node)
        listed = {
            key: self.define(f"{_spelled(key)} COLON {self.value(value)}")
            for key, value in node.get("properties", {}).items()
            if value is not False
        }
        extra = self.unlisted(node)
        least, most = node.get("minProperties", 0), node.get("maxProperties")
        if node.get(HINT) in ("all", "optional"):
            return self.in_any_order(listed, required, extra, node[HINT] == "all", least, most)
        if len(listed) > len(required) and most == 1:
            return f"({' | '.join(listed.values())}){'' if least else '?'}"
        # What may follow once something is written, and what may come first.
        least, most = max(least - len(required), 0), None if most is None else most - len(required)
        later = f"(COMMA {extra}){writer.counts(least, most)}" if extra and most != 0 else '""'
        first = [] if least else ['""']
        if extra and most != 0:
            more = (
                "" if most == 1 else f"(COMMA {extra}){writer.counts(max(least - 1, 0), most and most - 1)}"
            )
            first.append(f"{extra} {more}")
        owed = set(required)
        members = [(member, "" if key in owed else "?") for key, member in listed.items()]
        # Only keys up to the first required one can open the object. The others are one flat rule, since
        # llguidance follows a chain of rules by recursion, and overflows its stack.
        openers = next((at + 1 for at, (_, mark) in enumerate(members) if not mark), len(members))
        later = self.define(
            " ".join([*(f"(COMMA {member}){mark}" for member, mark in members[openers:]), later])
        )
        for member, mark in reversed(members[:openers]):
            first = [f"{member} {later}", *(first if mark else [])]
            later = self.define(f"(COMMA {member}){mark} {later}")
        return self.define(" | ".join(first))

    def many_members(self, node: Mapping[str, Any]) -> str:
        """Optional keys with the same rule for their value are one lexeme, so that masks stay cheap.

        Kept in order, every key that could still come is an item of the parser's row.
        """
        properties, required = node["properties"], dict.fromkeys(node.get("required", ()))
        alike: dict[str, list[str]] = {}
        for key, value in properties.items():
            if value is not False and key not in required:
                alike.setdefault(self.value(value), []).append(_spelled(key))
        options = [f"{self.define(' | '.join(keys), 'K')} COLON {value}" for value, keys in alike.items()]
        optional = self.define(" | ".join(filter(None, [*options, self.unlisted(node)])))
        more = self.define(f"(COMMA {optional})*")
        if not required:
            members = optional if node.get("maxProperties") == 1 else f"{optional} {more}"
            return members if node.get("minProperties") else f"({members})?"
        owed = (f"{_spelled(key)} COLON {self.value(properties[key])} {more}" for key in required)
        return f"({optional} COMMA)* {' COMMA '.join(owed)}"

    def in_any_order(
        self,
        listed: dict[str, str],
        required: list[str],
        extra: str,
        free: bool,
        least: int,
        most: int | None,
    ) -> str:
        keys = [*required, *(key for key in listed if key not in required)]
        room = []
        if most is not None and not extra and most < len(keys):
            room = [f"bit_count_lt([{len(required)}:{len(keys)}], {most - len(required)})"]
        moves = [(extra, "_", list[str]())] if extra else []
        for bit, key in enumerate(keys):
            in_turn = [f"bit_set({bit - 1})"] if 0 < bit < len(required) and not free else []
            when = [f"bit_clear({bit})", *(in_turn if bit < len(required) else room)]
            moves.append((listed[key], f"set_bit({bit})", when))
        done = [f"is_ones([0:{len(required)}])"] if required else []
        return self.machine(moves, done + ([f"bit_count_ge(_, {least})"] if least and not extra else []))

    def machine(self, moves: list[tuple[str, str, list[str]]], done: list[str]) -> str:
        """Members separated by commas. Each move is a member, the bits after it, and when it may come."""
        name = f"m{len(self.lines)}"
        options = [f"{member} {name}_after::{bits} %if {_all_of(when)}" for member, bits, when in moves]
        # No comma unless something can follow it.
        more = _any_of([_all_of(when) for *_, when in moves])
        stop = f'"" %if {_all_of(done)}'
        self.lines += [
            f"{name}_next::_: {' | '.join(options)}",
            f"{name}_after::_: {stop} | COMMA {name}_next::_ %if {more}",
            f"{name}::_: {stop} | {name}_next::_",
        ]
        return f"{name}::0x0"

    def unlisted(self, node: Mapping[str, Any]) -> str:
        """A rule for any one member whose key is not listed, or "" if there can be none."""
        listed = " | ".join(map(_spelled, node.get("properties", ())))
        # With the quotes inside each operand, llguidance can take whole slices of the vocabulary at once.
        new = f" & ~({listed})" if listed else ""
        patterns = {
            f'/"{pattern[1:-1]}"/': value for pattern, value in node.get("patternProperties", {}).items()
        }
        options = [(f"{_PLAIN_KEY} & {pattern}{new}", value) for pattern, value in patterns.items()]
        others = f"{_PLAIN_KEY} & ~({' | '.join(patterns)})" if patterns else _ANY_KEY
        options.append((others + new, node.get("additionalProperties", True)))
        members = [
            f"{self.define(key, 'K')} COLON {self.value(value)}"
            for key, value in options
            if value is not False
        ]
        return self.define(" | ".join(members)) if members else ""


def _any_of(conditions: list[str]) -> str:
    if "true" in conditions:
        return "true"
    if len(conditions) == 1:
        return conditions[0]
    half = len(conditions) // 2
    return f"or({_any_of(conditions[:half])}, {_any_of(conditions[half:])})"
