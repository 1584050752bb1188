"""Writes the normal form as a Lark grammar that admits every spelling of a valid value.

A mask that refuses what a model meant does not make it start again: it goes on from a prefix that
means something else. So wherever this grammar cannot be exact it is loose, and the validator judges.

llguidance's lexer is greedy and never backs up, so whitespace is part of the brackets and separators,
which are the same lexemes in every branch of a union.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from wholeturn.regex import writer
from wholeturn.schema.compile.any_order import MAX_BITS, Once, any_order
from wholeturn.schema.compile.keywords import DISTINCT, IN_ORDER
from wholeturn.schema.compile.numbers import listed_number_regex, number_regex
from wholeturn.schema.compile.strings import (
    lark_string,
    lenient_string_terminal,
    literal_terminal,
    pattern_terminal,
    string_terminal,
)

Node = Mapping[str, Any]
# Room for any indentation, yet bounded, or a model could write blanks up to its limit.
ANY_BLANK = r"[ \t]{0,32}(?:(?:\r?\n){1,3}[ \t]{0,128})?"
_MAX_ESCAPED_CHARS = 4096  # of listed strings: past this, letters have one spelling
_DIGIT_GROUP = "/,[0-9][0-9.]{0,12}/"
_ANY_KEY = r"[\s\S]*"
_ANY_VALUE = {
    "anyOf": [{"type": kind} for kind in ("object", "array", "string", "number", "boolean", "null")]
}


@dataclass(frozen=True, slots=True)
class Style:
    """Which spellings a grammar admits. The default is all of them."""

    ordered: bool = False  # required keys keep the schema's order
    separator_blank: str | None = None  # a regex for what follows commas and colons, and then nothing else
    # A `Tracker` follows the value, and steers a model that leaves out a required key or writes one early.
    # Where unlisted keys are allowed, a mask cannot: it would only turn the key into an unlisted one.
    tracked: bool = False
    # Strings and numbers may be spelled as JSON does not allow, since a `MisfitTracker` will read them.
    lenient: bool = False
    # Without this a letter has no escape. A model that is being forced would take `\u0052` for a way out.
    every_escape: bool = True


@dataclass(frozen=True, slots=True)
class JsonGrammar:
    """A Lark grammar for one schema."""

    lark: str
    loose: bool  # it admits something that the normal form does not


def write_grammar(schema: Node, style: Style = Style()) -> JsonGrammar:
    """`schema` is in normal form."""
    rules = _Rules(style)
    top = rules.new_value({key: value for key, value in schema.items() if key != "$defs"})
    definitions = [f"{name}: {rules.value(node)}" for name, node in schema.get("$defs", {}).items()]
    return JsonGrammar("\n".join([f"start: {top}", *definitions, *rules.lines, ""]), rules.loose)


class _Rules:
    def __init__(self, style: Style) -> None:
        self.style = style
        self.loose = False
        self.lines: list[str] = []
        self.names: dict[str, str] = {}
        self.written: dict[int, str] = {}  # small nodes are shared
        self.blank = ANY_BLANK if style.separator_blank is None else ""
        after = self.blank or style.separator_blank
        self.lines += [f"COMMA: /{self.blank},{after}/", f"COLON: /{self.blank}:{after}/"]

    def define(self, body: str, initial: str = "r") -> str:
        if body not in self.names:
            self.names[body] = f"{initial}{len(self.lines)}"
            self.lines.append(f"{self.names[body]}: {body}")
        return self.names[body]

    def terminal(self, options: Iterable[str]) -> str:
        return self.define(" | ".join(options), "T")

    def value(self, node: Any) -> str:
        if id(node) not in self.written:
            if node is True:
                self.written[id(node)] = "any"
                self.lines.append(f"any: {self.new_value(_ANY_VALUE)}")
            else:
                self.written[id(node)] = self.new_value(node)
        return self.written[id(node)]

    def new_value(self, node: Node) -> str:
        if "$ref" in node:
            return str(node["$ref"]).rpartition("/")[2]
        if "anyOf" in node:
            return self.define(" | ".join(map(self.value, node["anyOf"])))
        if "enum" in node:
            return self.listed(node["enum"])
        match node.get("type"):
            case "object":
                owes = node.get("minProperties") or (node.get("required") and not self.is_steered(node))
                return self.bracketed("{", self.members(node), "}", not owes)
            case "array":
                items = self.distinct_items(node) if DISTINCT in node else self.items(node)
                return self.bracketed("[", items, "]", not node.get("minItems"))
            case "string" if self.style.lenient and "pattern" not in node:
                return self.terminal([lenient_string_terminal(node)])
            case "string":
                return self.terminal([string_terminal(node, self.style.every_escape)])
            case "number" | "integer":
                self.loose |= node != {"type": "number"}
                return self.terminal([f"/{number_regex(node, self.style.lenient)}/"])
            case "boolean":
                return self.listed([True, False])
            case "null":
                return self.listed([None])
        return self.value(True)

    def listed(self, values: list[Any]) -> str:
        few = sum(len(value) for value in values if isinstance(value, str)) <= _MAX_ESCAPED_CHARS

        def spellings(value: Any) -> str:
            if isinstance(value, str):
                return literal_terminal(value, few and self.style.every_escape)
            if value is None or isinstance(value, bool):
                return lark_string({None: "null", True: "true", False: "false"}[value])
            return f"/{listed_number_regex(value)}/"

        return self.terminal(map(spellings, values))

    def bracketed(self, opener: str, inside: str, closer: str, may_be_empty: bool) -> str:
        start, end = (
            self.terminal([rf"/\{opener}{self.blank}/"]),
            self.terminal([rf"/{self.blank}\{closer}/"]),
        )
        options = [f"{start} {inside} {end}"] if inside else []
        return self.define(" | ".join([*options, f'{start} "{closer}"'] if may_be_empty else options))

    def machine(self, members: list[Once], other: str = "", **options: Any) -> str:
        name = f"m{len(self.lines)}"
        self.lines += any_order(name, members, "COMMA", other, **options)
        return name

    def repeated(self, item: str, least: int, most: int | None) -> str:
        """One or more."""
        more = "" if most == 1 else f"(COMMA {item}){writer.counts(max(least - 1, 0), most and most - 1)}"
        return f"{item} {more}"

    # Arrays

    def items(self, node: Node) -> str:
        least, most, rest = node.get("minItems", 0), node.get("maxItems"), node.get("items", True)
        prefix = node.get("prefixItems", [])[:most]
        if False in prefix:
            prefix, rest = prefix[: prefix.index(False)], False
        tail = ""
        if rest is not False and (most is None or most > len(prefix)):
            tail = self.repeated(self.value(rest), least - len(prefix), most and most - len(prefix))
        for count, item in reversed(list(enumerate(prefix, 1))):
            later = f"(COMMA {tail}){'?' if count >= least else ''}" if tail else ""
            tail = self.define(f"{self.value(item)} {later}")
        return tail

    def distinct_items(self, node: Node) -> str:
        items = [Once(self.listed([value])) for value in node[DISTINCT]]
        least, other = node.get("minItems", 0), ""
        if self.style.lenient and least <= 1:  # an unlisted item is not counted, even once it has been read
            listed = self.listed(node[DISTINCT])
            other = self.terminal([f"{self.terminal([lenient_string_terminal({})])} & ~{listed}"])
        return self.machine(items, other, least=least, most=node.get("maxItems"))

    # Objects

    def is_steered(self, node: Node) -> bool:
        others = [node.get("additionalProperties", True), *node.get("patternProperties", {}).values()]
        listed = len(node.get("properties", ()))
        return self.style.tracked and listed <= MAX_BITS and any(other is not False for other in others)

    def pair(self, keys: list[str], value: Any) -> str:
        spellings = self.terminal(literal_terminal(key, every_escape=False) for key in keys)
        return f"{spellings} COLON {self.member_value(value)}"

    def member_value(self, node: Any) -> str:
        """After a comma, a digit can only go on with the number: a mask would leave 1 of `1,200`."""
        rule = self.value(node)
        branches = (_ANY_VALUE if node is True else node).get("anyOf", ())
        number = next((each for each in branches if each.get("type") == "number"), None)
        if not self.style.lenient or number is None:
            return rule
        return self.define(f"{rule} | {self.value(number)} {self.terminal([_DIGIT_GROUP])}{{1,6}}")

    def members(self, node: Node) -> str:
        properties = {key: value for key, value in node.get("properties", {}).items() if value is not False}
        required, other = dict.fromkeys(node.get("required", ())), self.unlisted(node)
        least, most = node.get("minProperties", 0), node.get("maxProperties")
        if not properties:
            return other and self.repeated(other, least, most)
        in_order = node.get(IN_ORDER, []) if self.style.ordered else []
        if self.is_steered(node):
            self.loose |= bool(required)
            required, in_order = {}, []
        elif len(properties) > MAX_BITS or (len(in_order) == len(properties) and not other):
            return self.many_members(node, properties, other, in_order)
        # Under `maxProperties` the required keys must have the lowest bits.
        keys = [*required, *(key for key in properties if key not in required)]
        members: list[Once] = []
        previous: int | None = None
        for bit, key in enumerate(keys):
            after = previous if key in in_order else None
            members.append(Once(self.pair([key], properties[key]), key in required, after))
            previous = bit if key in in_order else previous
        return self.machine(members, other, least=least, most=most)

    def many_members(self, node: Node, properties: Node, other: str, in_order: list[str]) -> str:
        """Keys that have no bit of their own. Those with the same rule for their value are one lexeme,
        since each lexeme that could still come is an item of the parser's row.
        """
        required = node.get("required", [])
        ordered = len(in_order) == len(required)
        owed = dict.fromkeys(required if ordered else required[:MAX_BITS])
        alike: dict[str, list[str]] = {}
        for key, value in properties.items():
            if key not in owed:
                alike.setdefault(self.value(value), []).append(key)
        self.loose |= bool(alike)
        options = [self.pair(keys, properties[keys[0]]) for keys in alike.values()] + (
            [other] if other else []
        )
        other = self.define(" | ".join(options)) if options else ""
        pairs = [self.pair([key], properties[key]) for key in owed]
        if not pairs:
            return self.repeated(other, 0, 1 if node.get("maxProperties") == 1 else None)
        if not ordered:
            return self.machine([Once(pair, required=True) for pair in pairs], other)
        # One flat rule, since llguidance follows a chain of rules by recursion, and overflows its stack.
        more = self.define(f"(COMMA {other})*") if other else ""
        return (f"({other} COMMA)* " if other else "") + " COMMA ".join(f"{pair} {more}" for pair in pairs)

    def unlisted(self, node: Node) -> str:
        """A rule for any one member whose key is not listed, or "" if there can be none."""
        listed = [literal_terminal(key, every_escape=False) for key in node.get("properties", ())]
        patterns = {
            pattern_terminal(key, False): value for key, value in node.get("patternProperties", {}).items()
        }
        options = [(pattern, listed, value) for pattern, value in patterns.items()]
        any_key = pattern_terminal(_ANY_KEY, every_escape=not (listed or patterns))
        options.append((any_key, [*listed, *patterns], node.get("additionalProperties", True)))
        # With the quotes inside each operand, llguidance can take whole slices of the vocabulary at once.
        members = [
            f"{self.terminal([f'{self.terminal([key])} & ~{self.terminal(taken)}' if taken else key])} "
            f"COLON {self.member_value(value)}"
            for key, taken, value in options
            if value is not False
        ]
        return self.define(" | ".join(members)) if members else ""
