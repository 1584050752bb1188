"""A shape is a set of values of one JSON type. Shapes can be intersected and complemented.

A shape may be wider than the schema it stands for, never narrower. `pending` lists terms that could
still be folded into it, and `judged` says that only the validator can tell the rest.
"""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cached_property
from itertools import pairwise
from typing import Any, ClassVar

from wholeturn.schema.read.graph import CONSTANT, FALSE, QUOTE, TRUE, Node
from wholeturn.schema.validate.judge import has_format
from wholeturn.schema.validate.patterns import matches

Goal = tuple[int, ...]  # terms that must all hold; () is anything
NOTHING: Goal = (FALSE,)
KINDS = ("object", "array", "string", "number", "boolean", "null")
_KIND_OF = {dict: "object", list: "array", str: "string", int: "number", float: "number", bool: "boolean"}


def kind_of(value: Any) -> str:
    return _KIND_OF.get(type(value), "null")


def goal_of(*terms: int) -> Goal:
    return NOTHING if FALSE in terms else tuple(term for term in dict.fromkeys(terms) if term != TRUE)


def exactly(number: float) -> Fraction:
    """The number as it was written, rather than its nearest binary fraction."""
    return Fraction(repr(number)) if isinstance(number, float) else Fraction(number)


def plain(number: Fraction) -> float:
    return int(number) if number.denominator == 1 else float(number)


@dataclass(frozen=True, kw_only=True, eq=False)
class _Base:
    pending: Goal = ()
    judged: bool = False


@dataclass(frozen=True, eq=False)
class Values(_Base):
    """Listed scalars. Always exact, since each can be put to the validator."""

    kind: str
    values: tuple[Any, ...]

    @cached_property
    def members(self) -> frozenset[Any]:
        return frozenset(self.values)

    @cached_property
    def spellings(self) -> list[tuple[str, Any]]:
        """Shortest first. `false` is the quieter boolean, and no more tokens."""
        spelled = [(json.dumps(value, ensure_ascii=False), value) for value in self.values]
        return sorted(spelled, key=lambda pair: pair[1] if self.kind == "boolean" else len(pair[0]))

    def admits(self, value: Any) -> bool:
        return value in self.members


@dataclass(frozen=True, eq=False)
class Numbers(_Base):
    """The numbers within bounds that are multiples of `step`."""

    kind: ClassVar[str] = "number"
    low: Fraction | None = None
    high: Fraction | None = None
    low_open: bool = False
    high_open: bool = False
    step: Fraction | None = None

    def admits(self, value: Any) -> bool:
        number = exactly(value)
        if self.low is not None and (number <= self.low if self.low_open else number < self.low):
            return False
        if self.high is not None and (number >= self.high if self.high_open else number > self.high):
            return False
        return self.step is None or number % self.step == 0

    def multiples(self, step: Fraction) -> tuple[int | None, int | None]:
        """The least and the greatest n for which `n * step` is within the bounds."""
        first = last = None
        if self.low is not None:
            first = self.low // step + 1 if self.low_open else -(-self.low // step)
        if self.high is not None:
            last = -(-self.high // step) - 1 if self.high_open else self.high // step
        return first, last


@dataclass(frozen=True, eq=False)
class Strings(_Base):
    """The strings that meet lengths, patterns and formats."""

    kind: ClassVar[str] = "string"
    least: int = 0
    most: int | None = None
    patterns: tuple[str, ...] = ()
    formats: tuple[str, ...] = ()
    not_patterns: tuple[str, ...] = ()
    not_values: frozenset[str] = frozenset()
    quote: bool = False  # it must be a passage of the conversation, which only a turn can judge

    def admits(self, value: str) -> bool:
        return (
            self.least <= len(value) <= (len(value) if self.most is None else self.most)
            and value not in self.not_values
            and all(matches(pattern, value) for pattern in self.patterns)
            and all(has_format(name, value) for name in self.formats)
            and not any(matches(pattern, value) for pattern in self.not_patterns)
        )


@dataclass(frozen=True, slots=True)
class Contains:
    """How many of an array's items must meet a term."""

    term: int
    least: int = 1
    most: int | None = None


@dataclass(frozen=True, eq=False)
class Arrays(_Base):
    """The arrays that meet a count and a goal for each item."""

    kind: ClassVar[str] = "array"
    least: int = 0
    most: int | None = None
    prefix: tuple[Goal, ...] = ()
    rest: Goal = ()
    unique: bool = False
    contains: tuple[Contains, ...] = ()

    def goal(self, position: int) -> Goal:
        if self.most is not None and position >= self.most:
            return NOTHING
        return self.prefix[position] if position < len(self.prefix) else self.rest


@dataclass(frozen=True, slots=True)
class UnlistedKeys:
    """One schema's rule for the keys that it does not list."""

    patterns: tuple[tuple[str, int], ...]
    otherwise: int

    def terms(self, key: str) -> list[int]:
        return [term for pattern, term in self.patterns if matches(pattern, key)] or [self.otherwise]


@dataclass(frozen=True, slots=True)
class SomeKey:
    """There must be a key like this, with a value like this."""

    value: Goal = ()
    name: Goal = ()
    pattern: str = ""


@dataclass(frozen=True, eq=False)
class Objects(_Base):
    """The objects that have the required keys and meet a goal for each key."""

    kind: ClassVar[str] = "object"
    least: int = 0
    most: int | None = None
    properties: dict[str, Goal] = field(default_factory=dict)  # with all that applies to each key
    required: tuple[str, ...] = ()
    extras: tuple[UnlistedKeys, ...] = ()
    names: Goal = ()
    some: tuple[SomeKey, ...] = ()  # advice for the finder; such a shape is judged
    unordered: bool = False  # it is a constant, or no one schema lists all the keys

    def goal(self, key: str) -> Goal:
        if (listed := self.properties.get(key)) is not None:
            return listed
        return goal_of(*(term for rule in self.extras for term in rule.terms(key)))

    @cached_property
    def keys(self) -> list[str]:
        """Every key with a name, in the order in which the grammar wants them."""
        return list(dict.fromkeys([*self.properties, *self.required]))

    @cached_property
    def needed(self) -> list[str]:
        required = set(self.required)
        return [key for key in self.keys if key in required]


Shape = Values | Numbers | Strings | Arrays | Objects
# Compared by identity: "no constraint on this type".
FREE: dict[str, Shape] = {
    "object": Objects(),
    "array": Arrays(),
    "string": Strings(),
    "number": Numbers(),
    "boolean": Values("boolean", (True, False)),
    "null": Values("null", (None,)),
}
ANYTHING = list(FREE.values())
_INTEGERS = Numbers(step=Fraction(1))
_KEYWORDS = {
    "object": {"properties", "required", "patternProperties", "additionalProperties", "propertyNames"}
    | {"minProperties", "maxProperties"},
    "array": {"items", "prefixItems", "minItems", "maxItems", "uniqueItems", "contains"},
    "string": {"minLength", "maxLength", "pattern", "format", QUOTE},
    "number": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
}


def own_shapes(node: Node) -> list[Shape]:
    """The shapes of a node's own keywords, at most one of each type. Some may be empty."""
    types = node.get("type", KINDS)
    shapes = []
    for kind in dict.fromkeys("number" if name == "integer" else name for name in types):
        shape = FREE[kind] if _KEYWORDS.get(kind, set()).isdisjoint(node) else _read(kind, node)
        if kind == "number" and "number" not in types:
            shape = meet(shape, _INTEGERS)
        if "enum" in node:
            listed = tuple(dict.fromkeys(value for value in node["enum"] if kind_of(value) == kind))
            if not listed:
                continue
            shape = meet(shape, Values(kind, listed))
        shapes.append(shape)
    return shapes


def _read(kind: str, node: Node) -> Shape:
    get = node.get
    if kind == "string":
        patterns, formats = ((node[key],) if key in node else () for key in ("pattern", "format"))
        return Strings(get("minLength", 0), get("maxLength"), patterns, formats, quote=QUOTE in node)
    if kind == "array":
        contains: tuple[Contains, ...] = ()
        if "contains" in node and (get("minContains") != 0 or "maxContains" in node):
            contains = (Contains(node["contains"], get("minContains", 1), get("maxContains")),)
        prefix, rest = tuple(map(goal_of, get("prefixItems", ()))), goal_of(get("items", TRUE))
        return Arrays(get("minItems", 0), get("maxItems"), prefix, rest, get("uniqueItems", False), contains)
    if kind == "object":
        patterns_, otherwise = tuple(get("patternProperties", {}).items()), get("additionalProperties", TRUE)
        properties = {
            key: goal_of(term, *(also for pattern, also in patterns_ if matches(pattern, key)))
            for key, term in get("properties", {}).items()
        }
        extras = (UnlistedKeys(patterns_, otherwise),) if patterns_ or otherwise != TRUE else ()
        counts = get("minProperties", 0), get("maxProperties")
        required, names = tuple(get("required", ())), goal_of(get("propertyNames", TRUE))
        return Objects(*counts, properties, required, extras, names, unordered=CONSTANT in node)
    low, high, above, below, step = (
        exactly(node[key]) if key in node else None
        for key in ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
    )
    return meet_numbers(
        Numbers(low, high, step=step), Numbers(above, below, above is not None, below is not None)
    )


def meet(left: Shape, right: Shape) -> Shape:
    """The values of both, which are of one type. For listed values, the caller judges what is pending."""
    if right is FREE[right.kind] or left is right:
        return left
    if left is FREE[left.kind]:
        return right
    shape: Shape
    match left, right:
        case Values(), Values() | Numbers() | Strings():
            shape = Values(left.kind, tuple(filter(right.admits, left.values)))
        case Numbers() | Strings(), Values():
            return meet(right, left)
        case Numbers(), Numbers():
            shape = meet_numbers(left, right)
        case Strings(), Strings():
            shape = Strings(
                *_counts(left, right),
                _both(left.patterns, right.patterns),
                _both(left.formats, right.formats),
                _both(left.not_patterns, right.not_patterns),
                left.not_values | right.not_values,
                left.quote or right.quote,
            )
        case Arrays(), Arrays():
            positions = range(max(len(left.prefix), len(right.prefix)))
            shape = Arrays(
                *_counts(left, right),
                tuple(goal_of(*left.goal(at), *right.goal(at)) for at in positions),
                goal_of(*left.rest, *right.rest),
                left.unique or right.unique,
                _both(left.contains, right.contains),
            )
        case Objects(), Objects():
            larger = right if right.properties.keys() > left.properties.keys() else left
            properties = dict(larger.properties)
            for key in (
                (*left.properties, *right.properties) if right.extras or larger is right else right.properties
            ):
                properties[key] = goal_of(*left.goal(key), *right.goal(key))
            shape = Objects(
                *_counts(left, right),
                properties,
                _both(left.required, right.required),
                _both(left.extras, right.extras),
                goal_of(*left.names, *right.names),
                _both(left.some, right.some),
                left.unordered
                or right.unordered
                or len(properties) > max(len(left.properties), len(right.properties)),
            )
        case _:
            raise AssertionError(f"{left.kind} cannot meet {right.kind}")
    pending, judged = _both(left.pending, right.pending), left.judged or right.judged
    return replace(shape, pending=pending, judged=judged) if pending or judged else shape


def meet_numbers(left: Numbers, right: Numbers) -> Numbers:
    lows = [(side.low, side.low_open) for side in (left, right) if side.low is not None]
    highs = [(side.high, not side.high_open) for side in (left, right) if side.high is not None]
    (low, low_open), (high, high_closed) = max(lows, default=(None, False)), min(highs, default=(None, True))
    step = left.step or right.step
    if left.step and right.step:
        numerator = math.lcm(left.step.numerator, right.step.numerator)
        step = Fraction(numerator, math.gcd(left.step.denominator, right.step.denominator))
    return Numbers(low, high, low_open, not high_closed, step)


def _both(left: tuple[Any, ...], right: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(dict.fromkeys(left + right)) if left and right else left or right


def _counts(left: Strings | Arrays | Objects, right: Strings | Arrays | Objects) -> tuple[int, int | None]:
    mosts = [side.most for side in (left, right) if side.most is not None]
    return max(left.least, right.least), min(mosts, default=None)


def contradiction(shape: Shape) -> str | None:
    """Why the shape is empty, if its own keywords show that."""
    if isinstance(shape, Values):
        return None if shape.values else "no value of `enum` or `const` meets the other keywords"
    if isinstance(shape, Numbers):
        if shape.low is None or shape.high is None:
            return None
        low = f"{'exclusiveMinimum' if shape.low_open else 'minimum'} {plain(shape.low)}"
        high = f"{'exclusiveMaximum' if shape.high_open else 'maximum'} {plain(shape.high)}"
        if shape.low > shape.high or (shape.low == shape.high and (shape.low_open or shape.high_open)):
            return f"no number meets both {low} and {high}"
        first, last = shape.multiples(shape.step) if shape.step else (0, 0)
        if shape.step and (first or 0) > (last or 0):
            return f"no multiple of {plain(shape.step)} meets both {low} and {high}"
        return None
    what = {"string": "Length", "array": "Items", "object": "Properties"}[shape.kind]
    if shape.most is not None and shape.least > shape.most:
        return f"min{what} {shape.least} is more than max{what} {shape.most}"
    if isinstance(shape, Arrays):
        for rule in shape.contains:
            if any(most is not None and rule.least > most for most in (rule.most, shape.most)):
                return f"`contains` needs {rule.least} items, more than maxItems or maxContains allows"
    if isinstance(shape, Objects):
        if shape.most is not None and len(shape.required) > shape.most:
            return f"{len(shape.required)} properties are required, but maxProperties is {shape.most}"
        for key in shape.required:
            if shape.goal(key) == NOTHING:
                return f"the property {key!r} is required, but also forbidden (see `additionalProperties`)"
    return None


def complement(shape: Shape) -> Iterator[Shape]:
    """The other values of the type, for a shape that `own_shapes` gave."""
    if isinstance(shape, Values):
        yield from _other_values(shape)
    elif isinstance(shape, Numbers):
        if shape.low is not None:
            yield Numbers(high=shape.low, high_open=not shape.low_open)
        if shape.high is not None:
            yield Numbers(low=shape.high, low_open=not shape.high_open)
        if shape.step is not None:
            yield Numbers(judged=True)
    else:
        if shape.least:
            yield type(shape)(most=shape.least - 1)
        if shape.most is not None:
            yield type(shape)(least=shape.most + 1)
        if isinstance(shape, Strings):
            yield from (Strings(not_patterns=(pattern,)) for pattern in shape.patterns)
            yield from (Strings(judged=True) for _ in shape.formats)
        elif isinstance(shape, Arrays):
            yield from _other_arrays(shape)
        else:
            yield from (Objects(properties={key: NOTHING}) for key in shape.required)
            for key, goal in shape.properties.items():
                yield from (Objects(properties={key: goal_of(~term)}, required=(key,)) for term in goal)
            keys = [SomeKey(name=goal_of(~term)) for term in shape.names]
            for rule in shape.extras:
                keys += [
                    SomeKey(goal_of(~term), pattern=text)
                    for text, term in (*rule.patterns, ("", rule.otherwise))
                ]
            yield from (Objects(least=1, some=(key,), judged=True) for key in keys if key.value != NOTHING)


def _other_values(shape: Values) -> Iterator[Shape]:
    free = FREE[shape.kind]
    if isinstance(free, Values):
        yield Values(shape.kind, tuple(value for value in free.values if value not in shape.members))
    elif shape.kind == "string":
        yield Strings(not_values=shape.members)
    else:
        for low, high in pairwise([None, *sorted(map(exactly, shape.values)), None]):
            yield Numbers(low, high, low is not None, high is not None)


def _other_arrays(shape: Arrays) -> Iterator[Shape]:
    for at, goal in enumerate(shape.prefix):
        yield from (Arrays(least=at + 1, prefix=(*[()] * at, goal_of(~term))) for term in goal)
    for term in shape.rest:
        yield Arrays(least=len(shape.prefix) + 1, contains=(Contains(~term),), judged=bool(shape.prefix))
    if shape.unique:
        yield Arrays(least=2, judged=True)
    for rule in shape.contains:
        if rule.least == 1:
            yield Arrays(rest=goal_of(~rule.term))
        elif rule.least:
            yield Arrays(contains=(Contains(rule.term, 0, rule.least - 1),))
        if rule.most is not None:
            yield Arrays(contains=(Contains(rule.term, rule.most + 1),))
