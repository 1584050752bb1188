"""Says one shape in the keywords that a grammar can enforce, and notes what is left to the validator."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import combinations
from typing import Any

from wholeturn.regex import tree, writer
from wholeturn.regex.parser import parse
from wholeturn.regex.tree import Regex
from wholeturn.schema.compile.any_order import MAX_BITS
from wholeturn.schema.complete.scalars import is_empty, matches_only
from wholeturn.schema.read.algebra import Algebra
from wholeturn.schema.read.shapes import (
    FREE,
    NOTHING,
    Arrays,
    Goal,
    Numbers,
    Objects,
    Shape,
    Strings,
    UnlistedKeys,
    Values,
    goal_of,
    plain,
)
from wholeturn.schema.read.string_formats import FORMATS

LOGIC = "logic"  # stands for `not`, `oneOf`, conditions and `unevaluated*` among relaxed keywords
REPEATED_KEYS = "repeated keys"  # and this for a grammar that lets a listed key come twice
IN_ORDER = "x-in-order"  # the required keys that keep their order in a `response_format`
DISTINCT = "x-distinct"  # the listed values of an array's items, each of which may come once
_MAX_BOUND = 10**24  # a regex for a range grows with the square of its digits
_MAX_COUNT = 10**9  # llguidance counts in 32 bits
_MAX_KEY_PATTERNS = 24


@dataclass(slots=True)
class Case:
    """One node of the normal form, with goals in the place of its subschemas."""

    keywords: dict[str, Any]
    needs: list[Goal] = field(default_factory=list)  # what every instance must hold a value of
    relaxed: set[str] = field(default_factory=set)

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


def cases_of(shape: Shape, algebra: Algebra, coarse: bool) -> Iterator[Case]:
    """Nothing, if the shape turns out to be empty. `coarse` keeps only types and structure."""
    found: Iterator[Case]
    match shape:
        case Values():
            found = _listed(shape)
        case Numbers():
            found = _numbers(shape, coarse)
        case Strings():
            found = _strings(shape, coarse)
        case Arrays():
            found = _arrays(shape, algebra, coarse)
        case Objects():
            found = _objects(shape, algebra, coarse)
    for case in found:
        if shape.pending or shape.judged:
            case.relaxed.add(LOGIC)
        yield case


def _listed(shape: Values) -> Iterator[Case]:
    if shape is FREE["boolean"]:
        yield Case({"type": "boolean"})
    else:
        yield Case({"enum": list(shape.values)})


def _numbers(shape: Numbers, coarse: bool) -> Iterator[Case]:
    integer = shape.step is not None and shape.step.denominator == 1
    case = Case({"type": "integer" if integer else "number"})
    if shape.step is not None:  # the bounds close in on the first and last multiples
        low, high = (None if count is None else count * shape.step for count in shape.multiples(shape.step))
        shape = Numbers(low, high, step=shape.step)
    for side, bound, is_open in (
        ("inimum", shape.low, shape.low_open),
        ("aximum", shape.high, shape.high_open),
    ):
        if bound is not None:
            in_grammar = abs(bound) <= _MAX_BOUND and not coarse
            case.keywords |= (
                {f"exclusiveM{side}" if is_open else f"m{side}": plain(bound)} if in_grammar else {}
            )
            case.relaxed |= set() if integer and in_grammar else {f"m{side}", f"exclusiveM{side}"}
    if shape.step is not None and shape.step != 1:
        case.keywords["multipleOf"] = plain(shape.step)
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
    """The grammar takes one pattern and one format."""
    case = Case({"type": "string"})
    _counts(case, "Length", shape.least, shape.most)
    formats = list(shape.formats)
    if shape.patterns:
        case.keywords["pattern"], exact = _searching(shape.patterns[0])
        case.relaxed |= set() if exact and len(shape.patterns) == 1 else {"pattern"}
        if formats and FORMATS[formats[0]].regex:
            case.keywords["format"] = formats[0]
    elif formats and (pattern := _format_pattern(formats[0])):
        case.keywords["pattern"] = pattern
        formats = formats[FORMATS[formats[0]].exact :]
    elif shape.not_values and len(words := "".join(shape.not_values)) <= 200 and words.isprintable():
        case.keywords["pattern"] = other_than(shape.not_values)
        shape = replace(shape, not_values=frozenset())
    case.relaxed |= {"format"} if formats else set()
    case.relaxed |= {LOGIC} if shape.not_patterns or shape.not_values else set()
    return case


def other_than(words: frozenset[str]) -> str:
    """A pattern for every text that leaves the trie of these words, or stops short inside it."""
    stems = sorted({word[:length] for word in words for length in range(len(word) + 1)})
    options: list[Regex] = []
    for stem in stems:
        onward = tree.one_of(
            "".join(word[len(stem) : len(stem) + 1] for word in words if word.startswith(stem))
        )
        leaving = tree.Concat((tree.all_but(onward), tree.ANY_TEXT))
        options.append(tree.Concat((tree.literal(stem), tree.Repeat(leaving, int(stem in words), 1))))
    return _anchored(tree.Either(tuple(options)))


def _strings(shape: Strings, coarse: bool) -> Iterator[Case]:
    rules = len(shape.patterns + shape.formats + shape.not_patterns)
    combined = rules + (shape.least > 0 or shape.most is not None) > 1
    asserting = shape.not_patterns or not all(_searching(pattern)[1] for pattern in shape.patterns)
    if rules and (combined or asserting) and is_empty(shape):
        return
    if coarse and shape is not FREE["string"]:
        yield Case({"type": "string"}, relaxed={"pattern", "format", "minLength", "maxLength"})
    else:
        yield string_case(shape)


def _arrays(shape: Arrays, algebra: Algebra, coarse: bool) -> Iterator[Case]:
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
            if len(values) <= MAX_BITS and not coarse:
                case.keywords[DISTINCT] = values
        case.relaxed |= set() if DISTINCT in case.keywords else {"uniqueItems"}
    case.relaxed |= {"contains"} if shape.contains else set()
    case.keywords |= ({"prefixItems": prefix} if prefix else {}) | ({"items": rest} if rest else {})
    if coarse and (least > 1 or most is not None):
        least, most = min(least, 1), None
        case.relaxed |= {"minItems", "maxItems"}
    _counts(case, "Items", least, most)
    yield case


def _objects(shape: Objects, algebra: Algebra, coarse: bool) -> Iterator[Case]:
    case = Case({"type": "object"})
    keys, extras = shape.keys, shape.extras
    if shape.names:
        keys, extras = _with_names(shape, algebra, case)
    properties = {key: algebra.flatten(shape.goal(key)) for key in keys}
    properties |= {key: NOTHING for key in keys if shape.names and not algebra.judge.holds(shape.names, key)}
    patterns, otherwise = _unlisted(extras, properties, algebra, case, coarse)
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
        listed = len(shape.required) + len(optional)
        at_most_one = closed and not shape.required and least <= 1 and most in (None, 1)
        if (not listed or at_most_one or (closed and listed <= MAX_BITS)) and not coarse:
            _counts(case, "Properties", least, most)
        else:
            case.relaxed |= {"minProperties"} if least else set()
            case.relaxed |= set() if most is None else {"maxProperties"}
        case.relaxed |= {REPEATED_KEYS} if optional and listed > MAX_BITS else set()
    case.keywords |= {"properties": properties} if properties else {}
    case.keywords |= {"required": shape.needed} if shape.required else {}
    case.keywords |= {"patternProperties": patterns} if patterns else {}
    case.keywords |= {"additionalProperties": otherwise} if otherwise else {}
    yield case


def _with_names(shape: Objects, algebra: Algebra, case: Case) -> tuple[list[str], tuple[UnlistedKeys, ...]]:
    """`propertyNames` as one more rule for unlisted keys."""
    forbid = NOTHING[0]
    names = [each for each in algebra.shapes(shape.names) if each.kind == "string"]
    if not names:
        return shape.keys, (UnlistedKeys((), forbid),)
    if FREE["string"] in names:
        return shape.keys, shape.extras
    pattern = None
    if len(names) == 1 and not (names[0].pending or names[0].judged):
        if isinstance(only := names[0], Values):
            return list(dict.fromkeys([*shape.keys, *only.values])), (UnlistedKeys((), forbid),)
        assert isinstance(only, Strings)
        said = string_case(only)
        lengths = f"^[\\s\\S]{writer.counts(only.least, only.most)}$"
        pattern = said.keywords.get("pattern", lengths)
        if not said.relaxed and ("pattern" not in said.keywords or len(said.keywords) == 2):
            return shape.keys, (*shape.extras, UnlistedKeys(((pattern, 0),), forbid))
    case.relaxed.add("propertyNames")
    if pattern is None or any(rule.patterns for rule in shape.extras):
        return shape.keys, shape.extras
    return shape.keys, (*shape.extras, UnlistedKeys(((pattern, 0),), forbid))


def _unlisted(
    extras: tuple[UnlistedKeys, ...],
    properties: Mapping[str, Goal],
    algebra: Algebra,
    case: Case,
    coarse: bool,
) -> tuple[dict[str, Goal], Goal]:
    """`patternProperties`, whose patterns must be disjoint, and `additionalProperties`."""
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
    usable = not coarse and all(_searching(source)[1] for source in sources)
    if usable and _are_disjoint(tuple(sources)):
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
    if coarse or otherwise != NOTHING:
        return {}, shared
    union = "|".join(_searching(source)[0][1:-1] for source in sources)
    return {f"^(?:{union})$": shared}, NOTHING


@lru_cache(maxsize=256)
def _are_disjoint(patterns: tuple[str, ...]) -> bool:
    if len(patterns) > _MAX_KEY_PATTERNS:
        return False
    return all(is_empty(Strings(patterns=pair)) for pair in combinations(patterns, 2))
