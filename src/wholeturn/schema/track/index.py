"""What a tracker asks about each place in a schema, worked out once for all the turns that use it."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from itertools import accumulate, takewhile
from typing import Any, NamedTuple

from wholeturn.schema.compile.key_order import keys_in_order
from wholeturn.schema.complete.scalars import Ending
from wholeturn.schema.read.algebra import Algebra
from wholeturn.schema.read.shapes import FREE, KINDS, Arrays, Goal, Numbers, Objects, Shape, Strings, Values
from wholeturn.schema.walk import steps_of

# Tokens that a model is likely to want for a value, beyond those of its filler.
_NUMBER_TOKENS, _FORMATTED_TOKENS, _CHARS_PER_TOKEN = 6, 12, 3
_MEMBER_BYTES = len(', "": ')
_ESCAPED_BYTES = 6


class RemainingCost(NamedTuple):
    """What an open value still owes."""

    filler_bytes: int = 0  # at most, of the shortest ending
    values: int = 0
    short_tokens: int = 0  # that the model is likely to want for the numbers and listed values among them
    open_ended: int = 0  # how many of them could be of any length

    def plus(self, other: RemainingCost, times: int = 1, lead_bytes: int = 0) -> RemainingCost:
        return RemainingCost(
            self[0] + times * (other[0] + lead_bytes),
            self[1] + times * other[1],
            self[2] + times * other[2],
            self[3] + times * other[3],
        )


class NodeInfo:
    """The values that meet one goal."""

    def __init__(self, index: SchemaIndex, goal: Goal) -> None:
        self.goal = goal
        self._index = index
        self._shapes = index.algebra.shapes(goal)
        self.of_kind = {kind: [shape for shape in self._shapes if shape.kind == kind] for kind in KINDS}
        # Every member of a plain container is judged alone, so what is written stays right whatever follows.
        self.plain = {kind: all(map(_is_plain, self.of_kind[kind])) for kind in ("object", "array")}
        # A string that may end after any character.
        self.text = next((s for s in self._shapes if isinstance(s, Strings) and _is_plain(s)), None)
        self.any_of_type = {kind for shape in self._shapes for kind in _whole_types(shape)}
        self._has_quotes = any(isinstance(shape, Strings) and shape.quote for shape in self._shapes)

    def refuses_point(self, value: Any) -> bool:
        """Draft 4 takes no `12.0` for an integer, though the later drafts that judge each part do."""
        is_old = self._index.algebra.graph.draft == 4
        return is_old and isinstance(value, float) and all(map(_is_integral, self.of_kind["number"]))

    def needs_passage(self, value: Any) -> bool:
        """Whether this value, which is valid, may stand only as a quotation."""
        return (
            self._has_quotes
            and isinstance(value, str)
            and not any(
                shape.admits(value)
                for shape in self.of_kind["string"]
                if isinstance(shape, Values) or (isinstance(shape, Strings) and not shape.quote)
            )
        )

    @cached_property
    def key_orders(self) -> dict[Shape, list[str]]:
        return keys_in_order(self._shapes, self._index.algebra)

    @cached_property
    def cost(self) -> RemainingCost | None:
        """Of a value that has not begun. None if no filler was found."""
        if (filler := self._index.filler(self.goal)) is None:
            return None
        return self._likely_cost(filler.value)._replace(filler_bytes=len(filler.text.encode()))

    def _likely_cost(self, filler: Any) -> RemainingCost:
        if isinstance(filler, dict) and filler and (shape := self._branch_of(filler)):
            cost = RemainingCost()
            for key, value in filler.items():
                cost = cost.plus(self._index.place(shape.goal(key))._likely_cost(value))
            return cost
        tokens = [0]
        for each in self._shapes:
            if isinstance(each, Values):
                tokens.append(max(len(spelling) for spelling, _ in each.spellings) // _CHARS_PER_TOKEN)
            elif isinstance(each, Numbers):
                tokens.append(_NUMBER_TOKENS)
            elif isinstance(each, Strings) and each.formats:
                tokens.append(_FORMATTED_TOKENS)
            else:
                return RemainingCost(values=1, open_ended=1)
        return RemainingCost(values=1, short_tokens=max(tokens))

    def _branch_of(self, filler: dict[str, Any]) -> Objects | None:
        """The branch of a union that this object belongs to."""
        holds = self._index.algebra.judge.holds
        for shape in self.of_kind["object"]:
            assert isinstance(shape, Objects)
            if all(holds(shape.goal(key), value) for key, value in filler.items()):
                return shape
        return None


class SchemaIndex:
    """Keeps a `NodeInfo` for each place in a schema that a value has reached."""

    def __init__(self, algebra: Algebra, filler: Callable[[Goal], Ending | None]) -> None:
        self.algebra = algebra
        self.filler = filler
        self._places: dict[Goal, NodeInfo] = {}
        self._last_keys_owed: dict[Objects, list[RemainingCost]] = {}

    def place(self, goal: Goal) -> NodeInfo:
        return self._places.get(goal) or self._places.setdefault(goal, NodeInfo(self, goal))

    def owed_keys(self, shape: Objects, keys: list[str], cost: RemainingCost) -> RemainingCost | None:
        # The owed keys are nearly always the last few, so their sums are kept.
        if (sums := self._last_keys_owed.get(shape)) is None:
            costs = (self._key_cost(shape, key) for key in reversed(shape.needed))
            sums = self._last_keys_owed[shape] = list(
                accumulate(filter(None, takewhile(bool, costs)), RemainingCost.plus)
            )
        if len(keys) <= len(sums) and keys[0] == shape.needed[-len(keys)]:
            return cost.plus(sums[len(keys) - 1])
        for key in keys:
            if (more := self._key_cost(shape, key)) is None:
                return None
            cost = cost.plus(more)
        return cost

    def _key_cost(self, shape: Objects, key: str) -> RemainingCost | None:
        key_bytes = len(key) if key.isascii() and key.isidentifier() else _ESCAPED_BYTES * len(key)
        cost = self.place(shape.goal(key)).cost
        return cost and RemainingCost().plus(cost, lead_bytes=key_bytes + _MEMBER_BYTES)

    def owed_items(self, shape: Arrays, written: int, cost: RemainingCost) -> RemainingCost | None:
        for position in range(written, min(shape.least, max(len(shape.prefix), written) + 1)):
            if (more := self.place(shape.goal(position)).cost) is None:
                return None
            cost = cost.plus(more, 1 if position < len(shape.prefix) else shape.least - position, len(", "))
        return cost

    def listed_at(self, goal: Goal, pointer: str) -> list[Any]:
        shapes = self.algebra.shapes(goal)
        for key in steps_of(pointer):
            goals = [shape.goal(key) for shape in shapes if isinstance(shape, Objects)]
            goals += [
                s.goal(int(key)) for s in shapes if isinstance(s, Arrays) and key.isascii() and key.isdigit()
            ]
            shapes = [shape for goal in dict.fromkeys(goals) for shape in self.algebra.shapes(goal)]
        listed = [shape for shape in shapes if isinstance(shape, Values)]
        spelled = dict(spelling for shape in listed for spelling in shape.spellings)
        return list(spelled.values()) if len(listed) == len(shapes) else []


def _is_plain(shape: Shape) -> bool:
    if shape.pending or shape.judged:
        return False
    match shape:
        case Objects():
            return not shape.names and shape.most is None and shape.least <= len(shape.required)
        case Arrays():
            return not (shape.unique or shape.contains)
        case Strings():
            return not (shape.patterns or shape.formats or shape.not_patterns or shape.not_values)
    return True


def _is_integral(shape: Shape) -> bool:
    if isinstance(shape, Values):
        return all(isinstance(value, int) for value in shape.values)
    return isinstance(shape, Numbers) and shape.step is not None and shape.step.denominator == 1


def _whole_types(shape: Shape) -> tuple[type, ...]:
    """The Python types of which the shape holds every value."""
    if isinstance(shape, Numbers) and shape.low is shape.high is None and _is_plain(shape):
        return (int, float) if shape.step is None else (int,) if shape.step == 1 else ()
    free: dict[str, tuple[type, ...]] = {"string": (str,), "boolean": (bool,), "null": (type(None),)}
    return free.get(shape.kind, ()) if shape is FREE[shape.kind] else ()
