"""Says one shape in the keywords that llguidance enforces, and notes what had to be left to the validator."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import lru_cache
from itertools import combinations, permutations
from math import perm
from typing import Any

from wholeturn.regex import tree, writer
from wholeturn.regex.parser import parse
from wholeturn.regex.tree import Regex
from wholeturn.schema.compile.any_order import HINT, MAX_BITS
from wholeturn.schema.complete.scalars import is_empty, matches_only
from wholeturn.schema.read.algebra import Algebra
from wholeturn.schema.read.shapes import (
    FREE,
    NOTHING,
    Arrays,
    Extras,
    Goal,
    Numbers,
    Objects,
    Shape,
    Strings,
    Values,
    goal_of,
    meet_numbers,
    plain,
)
from wholeturn.schema.read.string_formats import FORMATS
from wholeturn.schema.validate.judge import matches

LOGIC = "logic"  # stands for `not`, `oneOf`, conditions and `unevaluated*` among relaxed keywords
REPEATED_KEYS = "repeated keys"  # and this for a grammar that lets a listed key come twice
_EXACT_NUMBERS = 2**53  # llguidance holds numbers as doubles
_MAX_STEP_DIGITS = 10**6
_MAX_LISTED_MULTIPLES = 64
_MAX_COUNT = 10**9  # and counts in 32 bits
_MAX_ORDERS = 120  # of a small set of unique items, spelled out one by one
_MAX_KEY_PATTERNS = 24
_MAX_COMPILED_KEYS = 400
MANY_OPTIONAL_KEYS = 6  # from here on, a model cannot be expected to keep their order
_SORTED_BY_DESIGN = 4  # fewer keys are often in alphabetical order by chance
_NATIVE_FORMATS = {
    "date-time",
    "time",
    "date",
    "duration",
    "email",
    "hostname",
    "ipv4",
    "ipv6",
    "uuid",
    "uri",
}


@dataclass(frozen=True, slots=True)
class Dialect:
    signed_multiples: bool = True  # llguidance 1.7.6 refuses every negative number under `multipleOf`
    coarse: bool = False  # only types and structure, for a schema that llguidance refused in full


@dataclass(slots=True)
class Case:
    """One node of the normal form, with goals in the place of its subschemas."""

    keywords: dict[str, Any]
    needs: list[Goal] = field(default_factory=list)  # what every instance must hold a value of
    relaxed: set[str] = field(default_factory=set)
    hinted: dict[str, Any] = field(default_factory=dict)  # more keywords, for `any_order` alone
    mended: set[str] = field(default_factory=set)  # the relaxed keywords that those enforce after all

    def with_hints(self) -> Case:
        repeats = {REPEATED_KEYS} if self.hinted.get(HINT) == "repeats" else set()
        return Case(self.keywords | self.hinted, self.needs, self.relaxed - self.mended | repeats)

    def children(self) -> list[Goal]:
        found: list[Goal] = []

        def note(goal: Goal) -> None:
            found.append(goal)

        self.linked(note)
        return found + self.needs

    def linked(self, link: Callable[[Goal], Any]) -> dict[str, Any]:
        node = dict(self.keywords)
        for keyword, value in self.keywords.items():
            if keyword in ("items", "additionalProperties"):
                node[keyword] = link(value)
            elif keyword in ("properties", "patternProperties"):
                node[keyword] = {key: link(goal) for key, goal in value.items()}
            elif keyword == "prefixItems":
                node[keyword] = [link(item) if isinstance(item, tuple) else item for item in value]
        return node

    def is_small(self) -> bool:
        return (
            not self.children() and "pattern" not in self.keywords and len(self.keywords.get("enum", ())) < 4
        )


def cases_of(shape: Shape, algebra: Algebra, dialect: Dialect) -> Iterator[Case]:
    """Nothing, if the shape turns out to be empty."""
    found: Iterator[Case]
    match shape:
        case Values():
            found = _listed(shape)
        case Numbers():
            found = _numbers(shape, dialect)
        case Strings():
            found = _strings(shape, dialect)
        case Arrays():
            found = _arrays(shape, algebra, dialect)
        case Objects():
            found = _objects(shape, algebra, dialect)
    for case in found:
        if shape.pending or shape.judged:
            case.relaxed.add(LOGIC)
        yield case


def _listed(shape: Values) -> Iterator[Case]:
    if shape is FREE["boolean"]:
        yield Case({"type": "boolean"})
    elif shape.kind == "number" and any(abs(value) > _EXACT_NUMBERS for value in shape.values):
        yield Case({"type": "number"}, relaxed={"enum", "const"})
    else:
        yield Case({"enum": list(shape.values)})


def _numbers(shape: Numbers, dialect: Dialect) -> Iterator[Case]:
    integer = shape.step is not None and shape.step.denominator == 1
    stepped = shape.step not in (None, 1)
    if stepped and not dialect.signed_multiples and (shape.low is None or shape.low < 0):
        negative = meet_numbers(shape, Numbers(high=Fraction(0), high_open=True))
        for case in _numbers(replace(negative, step=Fraction(1) if integer else None), dialect):
            yield replace(case, relaxed=case.relaxed | {"multipleOf"})
        shape = meet_numbers(shape, Numbers(low=Fraction(0)))
        if shape.high is not None and (shape.high < 0 or (shape.high == 0 and shape.high_open)):
            return
    if shape.step is not None and not integer:
        # llguidance 1.9 may allow no spelling of a multiple near a bound: between 0.25 and 0.35 it wants
        # 0.3 written as 0.30, and under a step of 0.1 as 0.3. So bounds are multiples, and a few are listed.
        step, (first, last) = shape.step, shape.multiples(shape.step)
        low, high = (None if count is None else count * step for count in (first, last))
        shape = Numbers(low, high, step=step)
        if first is not None and last is not None and last - first < _MAX_LISTED_MULTIPLES:
            yield Case({"enum": [plain(count * step) for count in range(first, last + 1)]})
    case = Case({"type": "integer" if integer else "number"})
    bounds = [
        ("exclusiveMinimum" if shape.low_open else "minimum", shape.low),
        ("exclusiveMaximum" if shape.high_open else "maximum", shape.high),
    ]
    for keyword, bound in bounds:
        if bound is None:
            continue
        if abs(bound) <= _EXACT_NUMBERS and not dialect.coarse:
            case.keywords[keyword] = plain(bound)
        else:
            case.relaxed.add(keyword)
            if (bound > 0) == ("inimum" in keyword) and not dialect.coarse:  # it can still point the way
                case.keywords[keyword] = _EXACT_NUMBERS - 1 if bound > 0 else 1 - _EXACT_NUMBERS
    if shape.low is not None and shape.high is not None and shape.high - shape.low < 1 and not integer:
        # llguidance 1.9 lets 0 through when a number must be above 0 and at most 0.5.
        case.relaxed |= {word for word, bound in bounds if word.startswith("exclusive")}
    if shape.step is not None and stepped:
        if max(shape.step.numerator, shape.step.denominator) > _MAX_STEP_DIGITS or dialect.coarse:
            case.relaxed.add("multipleOf")
        else:
            case.keywords["multipleOf"] = plain(shape.step)
            if not integer and len(case.keywords) > 2:  # it can lead into a number that has no ending
                case.relaxed.add("multipleOf")
    yield case


def _counts(case: Case, what: str, least: int, most: int | None) -> None:
    if least:
        case.keywords[f"min{what}"] = min(least, _MAX_COUNT)
    if most is not None and most <= _MAX_COUNT:
        case.keywords[f"max{what}"] = most


def _anchored(whole: Regex) -> str:
    return f"^(?:{writer.write(whole)})$"


@lru_cache(maxsize=1024)
def _searching(pattern: str) -> tuple[str, bool]:
    """A pattern as llguidance should get it, and whether that is exact."""
    whole = writer.anywhere(parse(pattern))
    return _anchored(whole), writer.is_plain(whole)


@lru_cache(maxsize=64)
def _format_pattern(name: str) -> str | None:
    regex = FORMATS[name].regex
    return regex and _anchored(parse(regex))


def string_case(shape: Strings) -> Case:
    """llguidance takes one pattern, and one of its own formats. Ours are tighter, so we prefer them."""
    case = Case({"type": "string"})
    _counts(case, "Length", shape.least, shape.most)
    formats = list(shape.formats)
    if shape.patterns:
        case.keywords["pattern"], exact = _searching(shape.patterns[0])
        case.relaxed |= set() if exact and len(shape.patterns) == 1 else {"pattern"}
        if formats and formats[0] in _NATIVE_FORMATS:
            case.keywords["format"] = formats[0]
    elif formats and (pattern := _format_pattern(formats[0])):
        case.keywords["pattern"] = pattern
        formats = formats[FORMATS[formats[0]].exact :]
    elif shape.not_values and len(words := "".join(shape.not_values)) <= 200 and words.isprintable():
        case.keywords["pattern"] = _anchored(_other_than(shape.not_values))
        shape = replace(shape, not_values=frozenset())
    case.relaxed |= {"format"} if formats else set()
    case.relaxed |= {LOGIC} if shape.not_patterns or shape.not_values else set()
    return case


def _other_than(words: frozenset[str]) -> Regex:
    """Every text that leaves the trie of these words, or stops short inside it."""
    stems = sorted({word[:length] for word in words for length in range(len(word) + 1)})
    options: list[Regex] = []
    for stem in stems:
        onward = tree.one_of(
            "".join(word[len(stem) : len(stem) + 1] for word in words if word.startswith(stem))
        )
        leaving = tree.Concat((tree.all_but(onward), tree.ANY_TEXT))
        options.append(tree.Concat((tree.literal(stem), tree.Repeat(leaving, int(stem in words), 1))))
    return tree.Either(tuple(options))


def _strings(shape: Strings, dialect: Dialect) -> Iterator[Case]:
    rules = len(shape.patterns + shape.formats + shape.not_patterns)
    combined = rules + (shape.least > 0 or shape.most is not None) > 1
    asserting = shape.not_patterns or not all(_searching(pattern)[1] for pattern in shape.patterns)
    if rules and (combined or asserting) and is_empty(shape):
        return
    if dialect.coarse and shape is not FREE["string"]:
        yield Case({"type": "string"}, relaxed={"pattern", "format", "minLength", "maxLength"})
    else:
        yield string_case(shape)


def _arrays(shape: Arrays, algebra: Algebra, dialect: Dialect) -> Iterator[Case]:
    prefix, rest = [algebra.flatten(goal) for goal in shape.prefix[: shape.most]], algebra.flatten(shape.rest)
    case = Case({"type": "array"}, needs=[*prefix, rest][: shape.least])
    least, most = max([shape.least, *(rule.least for rule in shape.contains)]), shape.most
    if not prefix:
        case.needs += [algebra.flatten((*rest, rule.term)) for rule in shape.contains if rule.least]
    if shape.unique and (most is None or most > 1):
        choices = [] if prefix else algebra.shapes(rest)
        if choices and all(isinstance(each, Values) and not each.judged for each in choices):
            values = [value for each in choices if isinstance(each, Values) for value in each.values]
            most = len(values) if most is None else min(most, len(values))
            if least > most:
                return
            if not shape.contains and most <= 5 and perm(len(values), most) <= _MAX_ORDERS:
                for order in permutations(values, most):
                    items = [{"enum": [value]} for value in order]
                    yield Case({"type": "array", "prefixItems": items, "items": NOTHING, "minItems": least})
                return
            if len(values) <= MAX_BITS and not dialect.coarse:
                case.hinted[HINT] = values
                case.mended.add("uniqueItems")
        case.relaxed.add("uniqueItems")
    case.relaxed |= {"contains"} if shape.contains else set()
    case.keywords |= ({"prefixItems": prefix} if prefix else {}) | ({"items": rest} if rest else {})
    if dialect.coarse and (least > 1 or most is not None):
        least, most = min(least, 1), None
        case.relaxed |= {"minItems", "maxItems"}
    _counts(case, "Items", least, most)
    yield case


def _objects(shape: Objects, algebra: Algebra, dialect: Dialect) -> Iterator[Case]:
    case = Case({"type": "object"})
    keys, extras = shape.keys, shape.extras
    if shape.names:
        keys, extras = _with_names(shape, algebra, case)
    properties = {key: algebra.flatten(shape.goal(key)) for key in keys}
    properties |= {key: NOTHING for key in keys if shape.names and not algebra.judge.holds(shape.names, key)}
    patterns, otherwise = _unlisted(extras, properties, algebra, case, dialect)
    case.needs = [properties[key] for key in shape.required]
    required = set(shape.required)
    optional = [key for key, goal in properties.items() if goal != NOTHING and key not in required]
    closed = otherwise == NOTHING and not patterns
    if closed and len(shape.required) + len(optional) < shape.least:
        return
    if shape.most == len(shape.required):
        properties, patterns, otherwise = {key: properties[key] for key in shape.needed}, {}, NOTHING
    else:
        least = shape.least if shape.least > len(shape.required) else 0
        most = None if closed and len(shape.required) + len(optional) <= (shape.most or 0) else shape.most
        at_most_one = closed and not shape.required and least <= 1 and most in (None, 1)
        if (not optional or at_most_one) and not dialect.coarse:
            _counts(case, "Properties", least, most)
        else:
            case.relaxed |= {"minProperties"} if least else set()
            case.relaxed |= set() if most is None else {"maxProperties"}
        if len(shape.required) + len(optional) <= MAX_BITS and not dialect.coarse:
            scattered = shape.merged or len(properties) > len(shape.properties)
            _free_order(case, shape, len(optional), closed=closed, scattered=scattered)
        elif len(optional) > MAX_BITS:
            case.hinted[HINT] = "repeats"
    if len(properties) > _MAX_COMPILED_KEYS:
        case.hinted.setdefault(HINT, "none")
    case.keywords |= {"properties": properties} if properties else {}
    case.keywords |= {"required": shape.needed} if shape.required else {}
    case.keywords |= {"patternProperties": patterns} if patterns else {}
    case.keywords |= {"additionalProperties": otherwise} if otherwise else {}
    yield case


def _free_order(case: Case, shape: Objects, optional: int, *, closed: bool, scattered: bool) -> None:
    """Keys keep the schema's order, which authors rely on, unless it has none or too many are optional.

    Keys are `scattered` if no one `properties` lists them all. A serialiser that sorts keys destroys the
    order too, which is certain when `required` still has another.
    """
    counted = shape.least > len(shape.required) or shape.most is not None
    if counted and not optional:
        return
    alphabetical = list(shape.properties) == sorted(shape.properties)
    many = 1 if alphabetical and len(shape.properties) >= _SORTED_BY_DESIGN else MANY_OPTIONAL_KEYS
    if (alphabetical and list(shape.required) != shape.needed) or (
        scattered and len(shape.required) + optional > 1
    ):
        case.hinted[HINT] = "all"
    elif optional >= many or (counted and closed and case.relaxed):
        case.hinted[HINT] = "optional"
    if case.hinted and closed:
        case.hinted |= {"minProperties": shape.least, "maxProperties": shape.most}
        case.mended |= {"minProperties", "maxProperties"}


def _with_names(shape: Objects, algebra: Algebra, case: Case) -> tuple[list[str], tuple[Extras, ...]]:
    """`propertyNames` as one more rule for unlisted keys."""
    forbid = NOTHING[0]
    names = [each for each in algebra.shapes(shape.names) if each.kind == "string"]
    if not names:
        return shape.keys, (Extras((), forbid),)
    if FREE["string"] in names:
        return shape.keys, shape.extras
    pattern = None
    if len(names) == 1 and not (names[0].pending or names[0].judged):
        if isinstance(only := names[0], Values):
            return list(dict.fromkeys([*shape.keys, *only.values])), (Extras((), forbid),)
        assert isinstance(only, Strings)
        said = string_case(only)
        lengths = f"^[\\s\\S]{writer.counts(only.least, only.most)}$"
        pattern = said.keywords.get("pattern", lengths)
        if not said.relaxed and ("pattern" not in said.keywords or len(said.keywords) == 2):
            return shape.keys, (*shape.extras, Extras(((pattern, 0),), forbid))
    case.relaxed.add("propertyNames")
    if pattern is None or any(rule.patterns for rule in shape.extras):
        return shape.keys, shape.extras
    return shape.keys, (*shape.extras, Extras(((pattern, 0),), forbid))


def _unlisted(
    extras: tuple[Extras, ...],
    properties: Mapping[str, Goal],
    algebra: Algebra,
    case: Case,
    dialect: Dialect,
) -> tuple[dict[str, Goal], Goal]:
    """`patternProperties`, whose patterns llguidance needs to be disjoint, and `additionalProperties`."""
    otherwise = algebra.flatten(goal_of(*(rule.otherwise for rule in extras)))
    sources = list(dict.fromkeys(pattern for rule in extras for pattern, _ in rule.patterns))
    # After a comma, a pattern with no key left to match would be a dead end.
    sources = [source for source in sources if not matches_only(source, properties)]
    if not sources:
        return {}, otherwise
    goals = {
        source: algebra.flatten(
            goal_of(*(dict(rule.patterns).get(source, rule.otherwise) for rule in extras))
        )
        for source in sources
    }
    usable = not dialect.coarse and all(_searching(source)[1] for source in sources)
    if usable and _are_disjoint(tuple(sources)):
        for key, goal in properties.items():  # llguidance applies a pattern to listed keys as well
            for source in sources:
                if goal != NOTHING and not set(goals[source]) <= set(goal) and matches(source, key):
                    goals[source] = tuple(term for term in goals[source] if term in goal)
                    case.relaxed.add("patternProperties")
        return {_searching(source)[0]: goal for source, goal in goals.items()}, otherwise
    # A key that some pattern may match gets what all such keys have in common.
    case.relaxed |= {"patternProperties", "propertyNames"}
    common: list[int] = []
    for rule in extras:
        terms = {term for _, term in rule.patterns}
        if goal_of(rule.otherwise) != NOTHING or not terms:
            terms.add(rule.otherwise)
        common += terms if len(terms) == 1 else []
    shared = algebra.flatten(goal_of(*common))
    if dialect.coarse or otherwise != NOTHING:
        return {}, shared
    listed = [goal for key, goal in properties.items() if any(matches(source, key) for source in sources)]
    union = "|".join(_searching(source)[0][1:-1] for source in sources)
    return {f"^(?:{union})$": () if listed else shared}, NOTHING


@lru_cache(maxsize=256)
def _are_disjoint(patterns: tuple[str, ...]) -> bool:
    if len(patterns) > _MAX_KEY_PATTERNS:
        return False
    return all(is_empty(Strings(patterns=pair)) for pair in combinations(patterns, 2))


def raw_string_terminal(node: Mapping[str, Any]) -> str:
    """A Lark terminal for the unescaped text of a string node in normal form."""
    parts = [_searching(node["pattern"])[0][1:-1]] if "pattern" in node else []
    if (regex := FORMATS[node["format"]].regex if "format" in node else None) is not None:
        parts.append(writer.write(parse(regex)))
    if not parts or "minLength" in node or "maxLength" in node:
        parts.append("(?s:.)" + writer.counts(node.get("minLength", 0), node.get("maxLength")))
    return " & ".join(f"/{part}/" for part in parts)
