"""Turns a goal into a union of shapes, one level of the value at a time.

`anyOf` and `oneOf` are always spread into cases. Conditions and negations multiply cases, so they are
spread only while the union stays small. The rest stay pending, for the finder to fold in one by one.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations
from typing import Any

from wholeturn.schema.complete.scalars import is_empty
from wholeturn.schema.read.graph import FALSE, TRUE, Graph
from wholeturn.schema.read.shapes import (
    ANYTHING,
    FREE,
    KINDS,
    NOTHING,
    Arrays,
    Goal,
    Objects,
    Shape,
    Strings,
    UnlistedKeys,
    Values,
    complement,
    contradiction,
    goal_of,
    meet,
    own_shapes,
)
from wholeturn.schema.validate.judge import Judge

MAX_PRODUCT = 64  # cases from multiplying unions
MAX_CASES = 16  # cases that conditions may make of one shape
MAX_CASE_KEYS = 600  # keys in all those cases together
MAX_RIVALS = 100  # branches of a `oneOf` that are compared in pairs
MAX_FOLDS = 96  # of pending terms into the cases of one shape
_LOOK_DEPTH = 3
_MAX_PAIRS = 256


class Algebra:
    """Works out the shapes of the values that meet a goal."""

    def __init__(self, graph: Graph, judge: Judge) -> None:
        self.graph = graph
        self.judge = judge
        self.reasons: dict[Goal, str] = {}  # for goals that came out empty
        self._flat: dict[Goal, Goal] = {}
        self._of_term: dict[int, list[Shape]] = {TRUE: ANYTHING, FALSE: []}
        self._rough: dict[Goal, list[Shape]] = {(): ANYTHING}
        self._tight: dict[Goal, list[Shape]] = {}
        self._known_apart: dict[tuple[Goal, Goal, int], bool] = {}

    def shapes(self, goal: Goal) -> list[Shape]:
        if (known := self._tight.get(goal)) is None:
            flat = self.flatten(goal)
            if (known := self._tight.get(flat)) is None:
                rough = self.rough(flat)
                known = [case for shape in rough for case in self._tighten(shape, MAX_PRODUCT // len(rough))]
            self._tight[goal] = self._tight[flat] = known
        return known

    def flatten(self, goal: Goal) -> Goal:
        """The same goal with every `allOf` opened, so that equal goals look equal."""
        if (known := self._flat.get(goal)) is None:
            terms = [term for term in self._opened(goal) if term < 0 or self._says_something(term)]
            contrary = not {~term for term in terms}.isdisjoint(terms)
            known = self._flat[goal] = NOTHING if contrary else goal_of(*terms)
        return known

    def defaults(self, goal: Goal) -> list[Any]:
        """The outermost first."""
        defaults = self.graph.defaults
        terms = sorted(term for term in self._opened(goal) if term in defaults) if defaults else []
        return [defaults[term] for term in dict.fromkeys([*goal, *terms]) if term in defaults]

    def _opened(self, goal: Goal) -> Iterator[int]:
        seen, stack = set(), [(term, False) for term in reversed(goal)]
        while stack:
            term, opened = stack.pop()
            if opened:
                yield term
            elif term not in seen:
                seen.add(term)
                parts = self.graph.nodes[term].get("allOf", ()) if term >= 0 else ()
                stack += [(term, True), *((part, False) for part in reversed(parts))]

    def _says_something(self, index: int) -> bool:
        return any(keyword != "allOf" for keyword in self.graph.nodes[index])

    def rough(self, goal: Goal) -> list[Shape]:
        """Shapes found without looking into members or items, so recursive schemas do no harm."""
        if (known := self._rough.get(goal)) is not None:
            return known
        flat = self.flatten(goal)
        soft = [term for term in flat if term < 0 or term in self.graph.conditions]
        shapes = ANYTHING
        for term in [*(term for term in flat if term not in soft), *soft]:
            shapes, reason = self._conjoin(shapes, term, soft=term in soft)
            if not shapes:
                self.reasons[flat] = reason
                break
        self._rough[goal] = shapes
        return shapes

    def _conjoin(self, shapes: list[Shape], term: int, *, soft: bool) -> tuple[list[Shape], str]:
        cases = self._term_shapes(term)
        if not cases:
            return [], self.reasons.get((term,), "it allows no value")
        if shapes is ANYTHING and not soft:
            return cases, ""
        reason = "`not` or a condition rules out every value" if soft else "its parts ask for different types"
        result: list[Shape] = []
        for shape in shapes:
            alike = [case for case in cases if case.kind == shape.kind]
            many = soft or (len(shapes) > 1 and len(shapes) * len(alike) > MAX_PRODUCT)
            if FREE[shape.kind] in alike:
                met = [shape]
            elif len(alike) > 1 and many:
                met = [self._settled(replace(shape, pending=(*shape.pending, term)))]
            else:
                met = [self._meet(shape, case, term) for case in alike]
            for each in met:
                if why := contradiction(each):
                    reason = why
                else:
                    result.append(each)
        return result, reason

    def _meet(self, shape: Shape, case: Shape, term: int) -> Shape:
        both = meet(shape, case)
        if isinstance(both, Values) and case.judged:
            both = replace(both, pending=(*both.pending, term))
        return self._settled(both)

    def _settled(self, shape: Shape) -> Shape:
        if isinstance(shape, Values) and shape.pending:
            kept = tuple(value for value in shape.values if self.judge.holds(shape.pending, value))
            return Values(shape.kind, kept, judged=shape.judged)
        return shape

    def _term_shapes(self, term: int) -> list[Shape]:
        if (known := self._of_term.get(term)) is None:
            shapes = self._positive(term) if term >= 0 else self._negative(~term)
            known = self._of_term[term] = _union([shape for shape in shapes if not contradiction(shape)])
            if not known and shapes:
                self.reasons[term,] = contradiction(shapes[0]) or ""
        return known

    def _positive(self, index: int) -> list[Shape]:
        node = self.graph.nodes[index]
        if "allOf" in node:
            return self._unevaluated(index)
        if (branches := node.get("anyOf", node.get("oneOf"))) is None:
            if "enum" in node:
                wrong_type = "no value of `enum` or `const` has the right type"
                self.reasons[index,] = wrong_type if node["enum"] else "its `enum` is empty"
            return own_shapes(node)
        self.reasons[index,] = "none of its alternatives can be met"
        shapes: list[Shape] = []
        for at, branch in enumerate(branches):
            cases = self.rough(goal_of(branch))
            if "oneOf" in node:
                cases = [self._alone(case, index, at) for case in cases]
            shapes += cases
        return shapes

    def _alone(self, shape: Shape, index: int, at: int) -> Shape:
        """A shape of one branch of a `oneOf`, which no other branch may match."""
        branches = self.graph.nodes[index]["oneOf"]
        if isinstance(shape, Values):
            return self._settled(replace(shape, pending=(index,)))
        if len(branches) > MAX_RIVALS:
            return replace(shape, judged=True)
        others = branches[:at] + branches[at + 1 :]
        rivals = [~other for other in others if any(each.kind == shape.kind for each in self.rough((other,)))]
        return replace(shape, pending=(*shape.pending, *rivals)) if rivals else shape

    def _negative(self, index: int) -> list[Shape]:
        node = self.graph.nodes[index]
        self.reasons[~index,] = "`not` rules out every value"
        if "anyOf" in node:
            return self.rough(goal_of(*(~branch for branch in node["anyOf"])))
        if node.keys() == {"allOf"}:
            return [shape for part in node["allOf"] for shape in self.rough(goal_of(~part))]
        if "oneOf" in node and len(branches := node["oneOf"]) <= 4:
            goals = [tuple(~branch for branch in branches), *combinations(branches, 2)]
            return [shape for goal in goals for shape in self.rough(goal_of(*goal))]
        if "allOf" in node or "oneOf" in node:
            return [
                self._settled(replace(shape, pending=(~index,)))
                if isinstance(shape, Values)
                else replace(shape, judged=True)
                for shape in ANYTHING
            ]
        own = {shape.kind: shape for shape in own_shapes(node) if not contradiction(shape)}
        return [other for kind in KINDS for other in (complement(own[kind]) if kind in own else [FREE[kind]])]

    def _unevaluated(self, index: int) -> list[Shape]:
        """`unevaluated*` as `additionalProperties` and `items`, beside all that its parts may evaluate."""
        node = self.graph.nodes[index]
        parts: dict[tuple[int, bool], None] = {}  # and whether each applies only in some cases
        stack = [(part, False) for part in reversed(node["allOf"])]
        while stack:
            term, maybe = entry = stack.pop()
            if term > 0 and entry not in parts:
                parts[entry] = None
                for sort in ("allOf", "anyOf", "oneOf"):
                    stack += [
                        (sub, maybe or sort != "allOf") for sub in self.graph.nodes[term].get(sort, ())[::-1]
                    ]
        nodes = [(self.graph.nodes[term], maybe) for term, maybe in parts]

        def doubtful(*keywords: str) -> bool:
            return any(maybe and not part.keys().isdisjoint(keywords) for part, maybe in nodes)

        def used(*keywords: str) -> bool:
            return any(not part.keys().isdisjoint(keywords) for part, _ in nodes)

        shapes = dict(FREE)
        if (rest := node.get("unevaluatedProperties", TRUE)) != TRUE:
            takers = ("additionalProperties", "unevaluatedProperties")
            judged = doubtful("properties", "patternProperties", *takers)
            keys: dict[str, Goal] = {key: () for part, _ in nodes for key in part.get("properties", ())}
            patterns = {(key, TRUE): None for part, _ in nodes for key in part.get("patternProperties", ())}
            extras = () if used(*takers) else (UnlistedKeys(tuple(patterns), rest),)
            shapes["object"] = Objects(properties=keys, extras=extras, judged=judged)
        if (rest := node.get("unevaluatedItems", TRUE)) != TRUE:
            judged = doubtful("prefixItems", "items", "unevaluatedItems") or used("contains")
            length = max((len(part.get("prefixItems", ())) for part, _ in nodes), default=0)
            tail = () if used("items", "unevaluatedItems", "contains") else goal_of(rest)
            shapes["array"] = Arrays(prefix=((),) * length, rest=tail, judged=judged)
        return list(shapes.values())

    def refine(self, shape: Shape, term: int) -> list[Shape]:
        """The cases of a shape once a pending term is folded in."""
        rest = replace(shape, pending=tuple(other for other in shape.pending if other != term))
        if self._implies(rest, term):
            return [rest]
        cases = [case for case in self._term_shapes(term) if not self._disjoint(rest, case, _LOOK_DEPTH)]
        if FREE[shape.kind] in cases:
            return [rest]
        return [both for case in cases if not contradiction(both := self._meet(rest, case, term))]

    def _implies(self, shape: Shape, term: int) -> bool:
        return all(self._disjoint(shape, other, _LOOK_DEPTH) for other in self.rough(goal_of(~term)))

    def _tighten(self, shape: Shape, room: int) -> list[Shape]:
        if not shape.pending:
            return [shape]
        # Terms that the shape already meets go first, so that they are not looked at again in every case.
        bare = replace(shape, pending=())
        shape = replace(shape, pending=tuple(term for term in shape.pending if not self._implies(bare, term)))
        size = len(shape.properties) if isinstance(shape, Objects) else 0
        room = max(1, min(room, MAX_CASES, MAX_CASE_KEYS // (size + 1)))
        done: list[Shape] = []
        stack: list[tuple[Shape, frozenset[int]]] = [(shape, frozenset())]
        for _ in range(MAX_FOLDS):
            if not stack:
                break
            shape, passed = stack.pop()
            term = next((term for term in shape.pending if term not in passed), None)
            if term is None:
                done.append(shape)
            elif len(cases := self.refine(shape, term)) <= max(1, room - len(done) - len(stack)):
                stack += [(case, passed) for case in reversed(cases)]
            else:
                stack.append((shape, passed | {term}))
        return done + [shape for shape, _ in stack]

    def _disjoint(self, left: Shape, right: Shape, depth: int) -> bool:
        """True only if no value has both shapes."""
        if left.kind != right.kind:
            return True
        if isinstance(left, Objects) and isinstance(right, Objects):
            pairs = ((left.goal(key), right.goal(key)) for key in (*left.required, *right.required))
            return any(self._apart(*pair, depth) for pair in pairs)
        if isinstance(left, Arrays) and isinstance(right, Arrays):
            needed = range(min(max(left.least, right.least), max(len(left.prefix), len(right.prefix)) + 1))
            if any(self._apart(left.goal(at), right.goal(at), depth) for at in needed):
                return True
        both = self._settled(meet(left, right))
        return contradiction(both) is not None or (isinstance(both, Strings) and is_empty(both))

    def _apart(self, left: Goal, right: Goal, depth: int) -> bool:
        if NOTHING in (left, right):
            return True
        if not left or not right or left == right or depth == 0:
            return False
        if (known := self._known_apart.get((left, right, depth))) is None:
            lefts, rights = self.rough(left), self.rough(right)
            known = self._known_apart[left, right, depth] = self.flatten(left + right) == NOTHING or (
                len(lefts) * len(rights) <= _MAX_PAIRS
                and all(self._disjoint(one, other, depth - 1) for one in lefts for other in rights)
            )
        return known


def _union(shapes: list[Shape]) -> list[Shape]:
    """Without the shapes that a free one covers, and with listed values gathered by type."""
    if len(shapes) < 2:
        return shapes
    free = {shape.kind for shape in shapes if shape is FREE[shape.kind]}
    groups: dict[Any, list[Shape]] = {}
    for shape in shapes:
        if shape.kind not in free or shape is FREE[shape.kind]:
            gathered = isinstance(shape, Values) and not shape.judged
            groups.setdefault(shape.kind if gathered else shape, []).append(shape)
    result = []
    for first, *others in groups.values():
        if any(other is not first for other in others):
            lists = [shape.values for shape in (first, *others) if isinstance(shape, Values)]
            first = Values(first.kind, tuple(dict.fromkeys(value for values in lists for value in values)))
        result.append(first)
    return result
