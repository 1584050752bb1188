"""A tool's schema as a grammar, in each encoding.

These grammars may be wider than the schema: `Turn` has the validator judge each value as it ends.
"""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from wholeturn.constraints import JsonChecker
from wholeturn.core.json_text import quote
from wholeturn.formats.encodings import ElementEncoding, Encoding, JsonEncoding
from wholeturn.formats.encodings.envelope import envelope_keys
from wholeturn.formats.encodings.json import PYTHON_WORDS
from wholeturn.formats.encodings.literal import BARE_WORDS, DIGIT_GROUP, KEY_PART, NUMERAL, LiteralEncoding
from wholeturn.formats.encodings.tagged import KeyMarkup, TaggedEncoding
from wholeturn.formats.pieces import BLANK, BLANK_PATTERN, SLOT_PATTERNS, Piece, is_token, slot
from wholeturn.formats.value_schema import Node, ValueSchema, constant_object, kind_of, other_members
from wholeturn.grammar.lark import ANYTHING, Lark, class_of, either, not_starting, pattern, text
from wholeturn.grammar.raw_text import raw_strings, raw_text_rule
from wholeturn.grammar.union_conflicts import union_conflicts
from wholeturn.regex import writer
from wholeturn.schema.compile.any_order import Once, any_order
from wholeturn.schema.compile.grammar import ANY_BLANK, Style, write_grammar
from wholeturn.schema.compile.numbers import listed_number_regex, number_regex
from wholeturn.schema.compile.strings import literal_terminal, raw_string_terminal, string_terminal

ANY_OBJECT: Node = {"type": "object"}
# These begin as any arguments do, and are far quicker to compile.
DEFERRED_ARGUMENTS: Node = {"type": "object", "additionalProperties": {"enum": [None]}}
_OBJECT_AS_TEXT = {"type": "string", "pattern": r"\s*\{[\s\S]*"}  # in normal form, so it matches whole
_BRACKETS = {"array": "[", "object": "{"}
_ESCAPE = r"\\(?s:.)"  # the parser keeps an unknown one as it stands, as in a regex or a path
_WORDS = [text(word) for pair in PYTHON_WORDS.items() for word in pair]
_BARE_RUN = r"[^,()\[\]{}<\n]*"
_BARE_STRING = rf"""[^\s,:=()\[\]{{}}<"']{_BARE_RUN}(?:(?:\({_BARE_RUN}\)|\[{_BARE_RUN}\]){_BARE_RUN})*"""
_INNER_SIGN = re.compile(r"\b[:=,]")  # the parser looks for a listed key of Gemma's past these
_SIGNS = {":": "[:=]", "[": r"[\[(]", "]": r"[\])]"}  # that may stand for each other


def arguments_rule(lark: Lark, encoding: Encoding, tool: JsonChecker, instead: Node | None = None) -> str:
    """`instead` takes the place of the tool's own schema."""
    schema = ValueSchema.of(instead or tool.masked.normal)
    style = replace(tool.masked.style, tracked=False)
    match encoding:
        case JsonEncoding():
            return lark.embed(
                {"lark_grammar": write_grammar(instead, style).lark if instead else tool.masked.lark}
            )
        case TaggedEncoding():
            return _TaggedValues(lark, style, encoding).arguments(schema)
        case ElementEncoding():
            return _ElementValues(lark, style, encoding).arguments(schema)
        case LiteralEncoding():
            return _LiteralValues(lark, encoding, style.lenient).arguments(schema)


def scalar_grammar(encoding: Encoding | None, normal: Node, depth: int, tenant: str) -> str:
    """The exact grammar of one scalar that stands so deep in a call's arguments, or in content.

    It admits a few signs after the scalar, since one token often ends a value and begins the next.
    The tenant's name keeps it apart in every cache.
    """
    lark, value, style = Lark(), ValueSchema.of(normal), Style(every_escape=False)
    match encoding:
        case TaggedEncoding() if depth == 1:
            rule, after = _TaggedValues(lark, style, encoding).scalar(value), r"\n"
        case ElementEncoding() if depth == 1 or encoding.item:
            rule, after = _ElementValues(lark, style, encoding).scalar(value), r"\n"
        case LiteralEncoding():
            rule, after = f'" "? {_LiteralValues(lark, encoding).value(value)}', r"[)\]}]{1,8},?|,"
        case _:
            rule = f'" "? {lark.embed({"lark_grammar": write_grammar(normal, style).lark})}'
            after = r'[ \t\r\n,\]}][ \t\r\n,\[\]{}"]{0,200}'
    start = {
        "lark_grammar": "\n".join([f"start: {rule} /{after}/?", *lark.lines, f"// {json.dumps(tenant)}"])
    }
    return json.dumps({"grammars": [start, *lark.subgrammars]})


@dataclass(frozen=True, slots=True)
class _Unlisted:
    """Any key but the listed ones, which have schemas of their own."""

    listed: list[str]

    def terminal(self, regex: str, spell: Callable[[str], str] = str) -> str:
        taken = [text(spell(key)) for key in self.listed]
        return f"({pattern(regex)} & ~{either(taken)})" if taken else pattern(regex)


_Pair = Callable[[str | _Unlisted, ValueSchema], str]


def _members(
    lark: Lark, schema: ValueSchema, node: Node, pair: _Pair, comma: str = "", untyped: bool = False
) -> str | None:
    """The members of an object in any order, each at most once. None: no object fits.

    `untyped` says that the markup does not tell a string from other values.
    """
    required = dict.fromkeys(node.get("required", ()))
    listed = {key: other_members(node) for key in required} | dict(node.get("properties", {}))
    values = {key: schema.child(value) for key, value in listed.items() if schema.child(value).branches}
    if not values.keys() >= required.keys():
        return None
    members = [Once(pair(key, value), key in required) for key, value in values.items()]
    places = {key: place for place, key in enumerate(values)}
    for key, conflict in (union_conflicts(schema, node, values) if untyped else {}).items():
        until = [places[settling] for settling in conflict.settled_by]
        members[places[key]] = replace(
            members[places[key]], early=pair(key, conflict.strings), early_until=until
        )
    others = schema.child(other_members(node))
    other = pair(_Unlisted(list(listed)), others) if others.branches else ""
    if not members and not other:
        return lark.rule('""')
    name = lark.new_name("m")
    lark.lines += any_order(name, members, comma, other)
    some = f"{name} {comma}?" if comma else name  # Python allows a comma after the last
    return lark.rule(some) if required else lark.rule(some, '""')


class _TaggedValues:
    def __init__(self, lark: Lark, style: Style, encoding: TaggedEncoding) -> None:
        self._lark = lark
        self._encoding = encoding
        self._literals = _LiteralValues(lark, encoding.literals, style.lenient)

    def arguments(self, schema: ValueSchema) -> str:
        untyped = self._encoding.keys[0].holds == "either"
        objects = (_members(self._lark, schema, node, self._pair, untyped=untyped) for node in schema.objects)
        envelopes = (self._envelope(key, schema) for key in envelope_keys(self._encoding.envelopes, schema))
        as_json = (
            f"{self._lark.piece(BLANK)} {self._any_object} {self._lark.piece(self._encoding.after_value)}"
        )
        return self._lark.rule(*filter(None, objects), *envelopes, as_json)

    def scalar(self, value: ValueSchema) -> str:
        """One value through its closer, behind whichever markup of a key."""
        holds = {markup.holds for markup in self._encoding.keys}
        others = _without_strings(value.branches)
        rules = [self._raw(value, bool(others))] if "string" in value.kinds and holds != {"json"} else []
        if written := value.branches if "json" in holds else others:
            rules.append(self._json(value, written, once=True))
        return self._lark.rule(*rules)

    @cached_property
    def _any_object(self) -> str:
        """All tools share one rule for the rare slips that put their arguments in an object."""
        return self._literals.value(ValueSchema.of(ANY_OBJECT))

    def _envelope(self, key: str, schema: ValueSchema) -> str:
        as_json = as_text = self._closed(self._any_object, self._lark.piece(BLANK))
        if "string" in schema.member(key).kinds:  # that raw string would hide the JSON from the lexer
            as_text = self._raw(schema.child(_OBJECT_AS_TEXT), beside_json=False)
            as_json = as_text if self._reads_raw(schema.member(key)) else as_json
        openers: dict[str, list[KeyMarkup]] = {}
        for markup in self._encoding.keys:
            openers.setdefault(as_json if markup.holds == "json" else as_text, []).append(markup)
        return self._any_of(key, openers)

    def _pair(self, key: str | _Unlisted, value: ValueSchema) -> str:
        lark, encoding = self._lark, self._encoding
        strings, others = "string" in value.kinds, value.kinds - {"string"}
        if value.accepts_any_string and not value.has_containers:
            others = frozenset()  # raw text takes in every scalar
        openers: dict[str, list[KeyMarkup]] = {}
        for markup in encoding.keys:
            if markup.holds == "json" and not self._reads_raw(value):
                rules = [self._json(value, value.branches)]
            elif markup.holds == "string" and strings:
                rules = [self._raw(value, beside_json=False)]
            else:
                rules = [self._raw(value, beside_json=bool(others))] if strings else []
                rules += [self._json(value, _without_strings(value.branches))] if others else []
            if rules:
                openers.setdefault(lark.rule(*rules), []).append(markup)
        return self._any_of(key, openers)

    def _reads_raw(self, value: ValueSchema) -> bool:
        """Whether it is raw text even if the markup says JSON, so that a missed closer is found there too."""
        return value.accepts_any_string and not (value.has_containers or self._encoding.quoted)

    def _any_of(self, key: str | _Unlisted, openers: dict[str, list[KeyMarkup]]) -> str:
        """A member: each rule for its value, behind the markups that may open it."""
        lark, encoding = self._lark, self._encoding
        end = lark.piece(encoding.after_closer + encoding.after_value)
        return lark.rule(*(f"{self._opener(key, markups)} {rule} {end}" for rule, markups in openers.items()))

    def _opener(self, key: str | _Unlisted, markups: list[KeyMarkup]) -> str:
        spellings = Piece(tuple(a for m in markups for a in (m.open + slot("key") + m.close).alternatives))
        if isinstance(key, _Unlisted):
            closes = (markup.close for markup in self._encoding.keys)
            stops = {close.spell()[0] for close in closes if not is_token(close.alternatives[0][0])}
            name = key.terminal(f"[^{class_of({*stops, *'<>', chr(10)})}]+")
        else:
            name = text(key)
        return self._lark.piece(self._encoding.before_markup + spellings, key=name)

    def _raw(self, value: ValueSchema, beside_json: bool) -> str:
        # The lexer follows raw text as far as it goes and never backs up, so a string with limits
        # must not hide the other readings: it leaves brackets to them, and takes in words and numbers.
        brackets = _brackets(value) if beside_json else []
        words = [*_words(value, self._encoding.python_words), *_numbers(value)] if beside_json else []
        rule = raw_text_rule(self._lark, self._encoding.raw, value.branches, brackets, words)
        if self._encoding.unclosed_end and value.accepts_any_string:
            # Its next token is the call's end, which is then markup and not more of the string.
            unclosed = self._lark.piece(slot("value") + self._encoding.unclosed_end, value="/[^<]*/")
            return self._lark.rule(rule, unclosed)
        return rule

    def _json(self, value: ValueSchema, others: list[Node], once: bool = False) -> str:
        """JSON, or the same as Python prints it."""
        # Beside a raw string, whitespace is part of that string.
        lead = "" if "string" in value.kinds else self._lark.piece(BLANK)
        return self._closed(self._literals.value(value.child({"anyOf": others})), lead, once)

    def _closed(self, rule: str, lead: str, once: bool = False) -> str:
        closer = self._lark.piece(BLANK + self._encoding.closer)
        again = "" if once else f"{closer}?"  # a model may repeat it
        return self._lark.rule(f"{lead} {rule} {closer} {again}")


class _ElementValues:
    def __init__(self, lark: Lark, style: Style, encoding: ElementEncoding) -> None:
        self._lark = lark
        self._style = style
        self._encoding = encoding
        self._rules: dict[str, str] = {}

    def arguments(self, schema: ValueSchema) -> str:
        objects = (_members(self._lark, schema, node, self._element, untyped=True) for node in schema.objects)
        return self._lark.rule(*filter(None, objects))

    def scalar(self, value: ValueSchema) -> str:
        """One value through the closing tag of whichever key."""
        return either(self._contents(pattern(SLOT_PATTERNS["key"]), value))

    def _element(self, key: str | _Unlisted, value: ValueSchema) -> str:
        lark = self._lark
        name = key.terminal(SLOT_PATTERNS["key"]) if isinstance(key, _Unlisted) else text(key)
        if (known := json.dumps([name, value.node])) not in self._rules:
            rule = self._rules[known] = lark.new_name()
            contents = either(self._contents(name, value))
            lark.define(rule, f"{lark.piece(BLANK + self._encoding.open, key=name)} {contents}")
        return self._rules[known]

    def _contents(self, name: str, value: ValueSchema) -> Iterator[str]:
        """Each kind of content, through the closing tag."""
        lark, encoding = self._lark, self._encoding
        if strings := raw_strings(value.branches):
            # It must not hide other readings, just as in `_TaggedValues`.
            brackets = _brackets(value)
            if not value.accepts_any_string or (brackets and encoding.item):
                opener = encoding.open.each(lambda atoms: atoms[:1])  # a token is never taken for text
                first = [] if any(map(is_token, opener.alternatives[0])) else [text(opener.spell()[0])]
                starts = first if brackets and encoding.item else brackets
                limited = not_starting(either(strings), starts)
                strings = [limited, *_words(value, as_python=False), *_numbers(value)]
            closers = lark.as_text(encoding.close.as_text, key=name)
            body = f"({either(strings)} & ~({ANYTHING} {either(closers)} {ANYTHING}))"
            yield lark.piece(slot("value") + encoding.close, value=body, key=name)
        close = lark.piece(BLANK + encoding.close, key=name)
        others = _without_strings(value.branches)
        nested = [node for node in others if encoding.item and node.get("type") in _BRACKETS]
        if written := [node for node in others if node not in nested]:
            grammar = write_grammar(value.standalone(written), self._style).lark
            yield f"{lark.embed({'lark_grammar': grammar})} {close}"
        for node in nested:
            if node["type"] == "array":
                items = value.child({"anyOf": [*node.get("prefixItems", ()), node.get("items", True)]})
                counts = writer.counts(node.get("minItems", 0), node.get("maxItems"))
                elements = self._element(encoding.item or "", items) + counts if items.branches else ""
                yield f"{elements} {close}"
            elif members := _members(lark, value, node, self._element, untyped=True):
                yield f"{members} {close}"


class _LiteralValues:
    """As in JSON's grammar, whitespace is part of the brackets and separators."""

    def __init__(self, lark: Lark, encoding: LiteralEncoding, lenient: bool = False) -> None:
        self._lark = lark
        self._lenient = lenient
        self._encoding = encoding
        self._rules: dict[str, str] = {}  # a reference means something else in each tool
        self._comma = self._sign(",")

    def _sign(self, sign: str) -> str:
        # The parser looks no further than a `Blank` past a raw string.
        before = "" if sign in "[{" else ANY_BLANK if self._encoding.python else BLANK_PATTERN
        either_sign = _SIGNS.get(sign) or re.escape(sign)
        return self._lark.terminal(pattern(before + either_sign + ("" if sign in "]}" else ANY_BLANK)))

    def arguments(self, schema: ValueSchema) -> str:
        objects = self._lark.rule(
            *filter(None, (self._object(schema, node, True) for node in schema.objects))
        )
        return f"{self._lark.piece(BLANK)} {objects}"

    def value(self, schema: ValueSchema) -> str:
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
            return others + (self._string({"enum": strings}) if strings else [])
        match node["type"]:
            case "string":
                return self._string(node)
            case "boolean":
                return [self._constant(schema, True), self._constant(schema, False)]
            case "null":
                return [self._constant(schema, None)]
            case "array":
                return [self._bracketed("[", self._items(schema, node), "]")]
            case "object":
                members = self._object(schema, node, False)
                return [self._bracketed("{", members, "}")] if members else []
        return [self._lark.terminal(f"/{number_regex(node, self._lenient)}/")]

    def _bracketed(self, opener: str, inside: str, closer: str) -> str:
        return f"{self._sign(opener)} {inside} {self._sign(closer)}"

    def _constant(self, schema: ValueSchema, value: Any) -> str:
        if isinstance(value, dict):
            return self.value(schema.child(constant_object(value)))
        if isinstance(value, list):
            items = (self.value(schema.child({"enum": [item]})) for item in value)
            return self._bracketed("[", f" {self._comma} ".join(items), "]")
        if value is not None and not isinstance(value, bool):
            return self._lark.terminal(f"/{listed_number_regex(value)}/")
        return self._lark.terminal(either([text(repr(value)), text(json.dumps(value))]))

    def _string(self, node: Node) -> list[str]:
        """Gemma's own strings are raw, but it slips into quoted and bare ones."""
        lark, encoding = self._lark, self._encoding
        if "enum" in node:
            raw = either(map(text, node["enum"]))
            spellings = [literal_terminal(value, every_escape=False) for value in node["enum"]]
            quoted = [
                either([*spellings, *(text(spell(v)) for v in node["enum"] for spell in (repr, ascii))])
            ]
        elif {"pattern", "format"} & node.keys():
            raw = f"({raw_string_terminal(node)})"
            quoted = [string_terminal(node, every_escape=False), rf""""'" ({raw} & /[^'\\\n]*/) "'" """]
        else:
            raw, quoted = f"({raw_string_terminal(node)})", _python_strings(node)
        options = list(map(lark.terminal, quoted))
        if not encoding.python:
            bare = lark.terminal(
                not_starting(f"{raw} & {pattern(_BARE_STRING)}", [] if self._lenient else _WORDS)
            )
            options.append(f"{bare} {lark.piece(encoding.raw_quote)}?")
            options.append(f"{lark.piece(encoding.raw_quote)} {raw_text_rule(lark, encoding.raw, [node])}")
        return options

    def _items(self, schema: ValueSchema, node: Node) -> str:
        comma, least, most = self._comma, node.get("minItems", 0), node.get("maxItems")
        prefix = [schema.child(item) for item in node.get("prefixItems", ())][:most]
        item = schema.child(node.get("items", True))
        if impossible := [n for n, value in enumerate([*prefix, item]) if not value.branches]:
            prefix, most = prefix[: impossible[0]], impossible[0]
        if not prefix and most != 0:
            prefix = [item]
        rest = '""'
        if most is None or most > len(prefix):
            bounds = f"{max(least - len(prefix), 0)},{'' if most is None else most - len(prefix)}"
            rest = self._lark.rule(f"({comma} {self.value(item)}){{{bounds}}}")
        for n in reversed(range(len(prefix))):
            present = f"{comma if n else ''} {self.value(prefix[n])} {rest} {'' if n else comma + '?'}"
            rest = self._lark.rule(present) if n < least else self._lark.rule(present, '""')
        return rest

    def _object(self, schema: ValueSchema, node: Node, top_level: bool) -> str | None:
        lark, python = self._lark, self._encoding.python

        def pair(key: str | _Unlisted, value: ValueSchema) -> str:
            return f"{self._key(key, self._encoding.has_bare_keys(top_level))} {self._member_value(value)}"

        comma = self._comma if python else lark.rule(self._comma, '""')  # Gemma may leave one out
        return _members(lark, schema, node, pair, comma)

    def _key(self, key: str | _Unlisted, may_be_bare: bool) -> str:
        """With its colon. A bare key may hold spaces, so those around it must be in the same lexeme."""
        lark, encoding, colon = self._lark, self._encoding, self._sign(":")
        if isinstance(key, _Unlisted):
            plain = [key.terminal(encoding.bare_key if may_be_bare else "-?[0-9]+")]
            plain += [key.terminal(_quoted('"'), quote), key.terminal(_quoted("'"), repr)]
            raw = key.terminal(r"[^<\n]*")
        else:
            raw, tried = text(key), key if encoding.python else _INNER_SIGN.sub("", key)
            plain = [raw] if may_be_bare and re.fullmatch(encoding.bare_key, tried) else []
            if not (plain and encoding.python):
                plain += [literal_terminal(key, every_escape=False), text(repr(key))]
        if encoding.python:
            return lark.terminal(f"{either(plain)} {colon}")
        name = lark.terminal(f"{pattern(BLANK_PATTERN)} {either(plain)} {colon}")
        more = f"{lark.terminal(pattern(KEY_PART + '{1,7}'))}?" if isinstance(key, _Unlisted) else ""
        quoted = lark.piece(encoding.raw_quote + slot("key") + encoding.raw_quote, key=raw)
        return either([f"{name} {more}", f"{quoted} {colon}"])

    def _member_value(self, value: ValueSchema) -> str:
        """A comma that no key follows is part of the value. A mask would leave 1 of `1,200`."""
        lark, options = self._lark, [self.value(value)]
        if self._lenient and "number" in value.kinds:
            number, digits = (lark.terminal(f"/{each}/") for each in (number_regex({}, True), DIGIT_GROUP))
            options.append(f"{number} ({self._comma} {digits}){{1,6}}")
        if value.accepts_any_string and not self._encoding.python:
            first = lark.terminal(f"{pattern(_BARE_STRING)} & ~{either([pattern(NUMERAL.pattern), *_WORDS])}")
            words = lark.terminal(pattern(BARE_WORDS))
            options.append(f"{first} ({self._comma} {words})+ {lark.piece(self._encoding.raw_quote)}")
        return lark.rule(*options)


def _brackets(value: ValueSchema) -> list[str]:
    return [text(start) for kind, start in _BRACKETS.items() if kind in value.kinds]


def _words(value: ValueSchema, as_python: bool) -> list[str]:
    return [
        text(spelling)
        for python, word in PYTHON_WORDS.items()
        if value.accepts(json.loads(word))
        for spelling in ([word, python] if as_python else [word])
    ]


def _numbers(value: ValueSchema) -> list[str]:
    free = [node for node in value.branches if "enum" not in node and node["type"] in ("integer", "number")]
    listed = [each for each in value.listed_values if kind_of(each) == "number"]
    return [f"/{regex}/" for regex in (*map(number_regex, free), *map(listed_number_regex, listed))]


def _quoted(sign: str) -> str:
    plain = rf"[^{sign}\\]*"
    return f"{sign}{plain}(?:{_ESCAPE}{plain})*{sign}"


def _python_strings(node: Node) -> list[str]:
    if {"minLength", "maxLength"} & node.keys():
        counts = writer.counts(node.get("minLength", 0), node.get("maxLength"))
        return [string_terminal(node, every_escape=True), pattern(rf"'(?:[^'\\\n]|{_ESCAPE}){counts}'")]
    long = (
        rf"{s * 3}[^{s}\\]*(?:(?:{s}{{0,2}}{_ESCAPE}|{s}{{1,2}}[^{s}\\])[^{s}\\]*)*{s * 3}" for s in "\"'"
    )
    return list(map(pattern, [_quoted('"'), _quoted("'"), *long]))


def _without_strings(branches: list[Node]) -> list[Node]:
    kept: list[Node] = [b for b in branches if "enum" not in b and b["type"] != "string"]
    values = [value for b in branches for value in b.get("enum", ()) if not isinstance(value, str)]
    return [*kept, {"enum": values}] if values else kept
