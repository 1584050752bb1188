"""Writes shapes as a schema in normal form, which the grammar of each encoding is written from.

Each node is `True`, a lone `$ref`, `anyOf` or `enum`, or one `type` with that type's keywords. `False`
marks a forbidden property or item. Definitions are under the root's `$defs`. Parts that no finite value
can fill are cut away, so the grammar has no dead ends that we can see.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from wholeturn.schema.compile.key_order import keys_in_order
from wholeturn.schema.compile.keywords import IN_ORDER, Case, cases_of
from wholeturn.schema.read.algebra import Algebra
from wholeturn.schema.read.document import SchemaError
from wholeturn.schema.read.shapes import ANYTHING, NOTHING, Goal, Shape, goal_of

_INLINE_DEPTH = 12  # so that those who walk it do not recurse far
_GOALS_PER_NODE = 8


class TooManyCases(Exception):
    """Intersections of recursive schemas went on multiplying."""


@dataclass(frozen=True, slots=True)
class Normal:
    """A schema in normal form."""

    schema: dict[str, Any]
    relaxed: dict[Goal, set[str]]  # where the schema is wider than the original, and for which keywords


def normalise(algebra: Algebra, coarse: bool, max_depth: int) -> Normal:
    """Raises SchemaError if it is plain that no value satisfies the schema."""
    root = algebra.flatten(goal_of(algebra.graph.root))
    cases, depths = _explore(algebra, root, coarse, max_depth)
    fillable = _fillable(cases)
    if root not in fillable:
        raise _why_empty(algebra, root, cases, fillable)
    kept = {goal: [each for each in cases[goal] if fillable.issuperset(each.needs)] for goal in fillable}
    return _Writer(kept, depths).write(root)


def _explore(
    algebra: Algebra, root: Goal, coarse: bool, max_depth: int
) -> tuple[dict[Goal, list[Case]], dict[Goal, int]]:
    cases: dict[Goal, list[Case]] = {}
    depths, queue = {root: 0}, [root]
    for goal in queue:
        shapes = algebra.shapes(goal)
        free = len(shapes) == len(ANYTHING) and all(shape in ANYTHING for shape in shapes)
        if coarse and len(queue) > 1000 + _GOALS_PER_NODE * len(algebra.graph.nodes):
            cases[goal] = [Case({}, relaxed={"allOf"})]
        else:
            cases[goal] = [Case({})] if free else list(_cases(shapes, algebra, coarse))
        for child in (child for case in cases[goal] for child in case.children()):
            if child not in depths:
                depths[child] = depths[goal] + 1
                queue.append(child)
        if depths[goal] > max_depth:
            reason = f"through its $refs it nests deeper than max_schema_depth ({max_depth})"
            raise SchemaError(_place(algebra, goal), reason)
        if not coarse and len(queue) > 2000 + _GOALS_PER_NODE * len(algebra.graph.nodes):
            raise TooManyCases
    return cases, depths


def _cases(shapes: list[Shape], algebra: Algebra, coarse: bool) -> Iterator[Case]:
    orders = keys_in_order(shapes, algebra)
    for shape in shapes:
        for case in cases_of(shape, algebra, coarse):
            case.keywords |= {IN_ORDER: orders[shape]} if orders.get(shape) else {}
            yield case


def _fillable(cases: dict[Goal, list[Case]]) -> set[Goal]:
    """The goals with a case that needs only fillable goals: a least fixed point."""
    waiting: dict[Goal, list[tuple[Goal, set[Goal]]]] = defaultdict(list)
    ready = []
    for goal, options in cases.items():
        for case in options:
            needs = set(case.needs)
            ready += [] if needs else [goal]
            for need in needs:
                waiting[need].append((goal, needs))
    fillable = set()
    for goal in ready:
        fillable.add(goal)
        for parent, needs in waiting.pop(goal, ()):
            needs.discard(goal)
            ready += [] if needs else [parent]
    return fillable


def _place(algebra: Algebra, goal: Goal) -> str:
    return algebra.graph.place(goal[0]) if goal else ""


def _why_empty(
    algebra: Algebra, goal: Goal, cases: dict[Goal, list[Case]], fillable: set[Goal]
) -> SchemaError:
    passed, place = set(), ""
    while goal not in passed:
        passed.add(goal)
        place = place if goal == NOTHING else _place(algebra, goal)
        if not cases[goal]:
            reason = algebra.reasons.get(goal) or _unwritten_reason(algebra, goal)
            return SchemaError(place, f"no value satisfies the schema: {reason}")
        case = cases[goal][0]
        goal = next(need for need in case.needs if need not in fillable)
        if goal == NOTHING and (required := case.keywords.get("required")):
            key = next(key for key in required if case.keywords["properties"][key] == NOTHING)
            reason = f"the property {key!r} is required, but its schema or `propertyNames` forbids it"
            return SchemaError(place, f"no value satisfies the schema: {reason}")
    return SchemaError(place, "no value satisfies the schema: it must contain itself, with no way out")


def _unwritten_reason(algebra: Algebra, goal: Goal) -> str:
    reasons = {
        "string": "no string meets its `pattern`, `format` and lengths together",
        "array": "there are too few possible items for its minItems, `uniqueItems` or `contains`",
        "object": "its `required` or minProperties cannot be met with the keys that it allows",
    }
    shapes = algebra.shapes(goal)
    return reasons[shapes[0].kind] if shapes else "`oneOf`, `not` or a condition rules out every value"


class _Writer:
    """Links cases into one schema. A goal gets a definition if it is shared, recursive or deep."""

    def __init__(self, cases: dict[Goal, list[Case]], depths: dict[Goal, int]) -> None:
        self.cases, self.depths = cases, depths
        self.uses = Counter(
            child for options in cases.values() for case in options for child in case.children()
        )
        self.bodies: dict[Goal, dict[str, Any]] = {}
        self.names: dict[Goal, str] = {}
        self.queue: list[Goal] = []

    def write(self, root: Goal) -> Normal:
        self.uses[root] += 1
        top = self.node(root)
        for goal in self.queue:
            options = list(self.options(goal))
            self.bodies[goal].update(options[0] if len(options) == 1 else {"anyOf": options})
        schema = {"anyOf": [top]} if top is True or "$ref" in top else dict(top)
        if self.names:
            schema["$defs"] = {name: self.bodies[goal] for goal, name in self.names.items()}
        relaxed = {goal: {word for each in self.cases[goal] for word in each.relaxed} for goal in self.bodies}
        return Normal(schema, {goal: words for goal, words in relaxed.items() if words})

    def options(self, goal: Goal) -> Iterator[dict[str, Any]]:
        listed = [value for case in self.cases[goal] for value in case.keywords.get("enum", ())]
        yield from (case.linked(self.node) for case in self.cases[goal] if "enum" not in case.keywords)
        if listed:
            yield {"type": "null"} if listed == [None] else {"enum": listed}

    def node(self, goal: Goal) -> Any:
        if goal not in self.cases:
            return False
        if goal not in self.bodies:
            self.bodies[goal] = {}
            options = self.cases[goal]
            if options[0].keywords:
                self.queue.append(goal)
                small = all(case.is_small() for case in options)
                if not small and (
                    self.uses[goal] > 1 or self.depths[goal] % _INLINE_DEPTH == _INLINE_DEPTH - 1
                ):
                    self.names[goal] = f"d{len(self.names)}"
        if not self.cases[goal][0].keywords:
            return True
        return {"$ref": f"#/$defs/{self.names[goal]}"} if goal in self.names else self.bodies[goal]
