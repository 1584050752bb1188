"""A JSON Schema as a constraint."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

from wholeturn.constraints.checker import Suffix, Violation
from wholeturn.constraints.matching import compile_error
from wholeturn.core.fuel import Fuel, OutOfFuel
from wholeturn.schema.compile.grammar import Style, write_grammar
from wholeturn.schema.compile.keywords import cases_of
from wholeturn.schema.compile.normal import TooManyCases, normalise
from wholeturn.schema.compile.report import Enforcement, enforcement
from wholeturn.schema.compile.widening import widen
from wholeturn.schema.complete import partial
from wholeturn.schema.complete.finder import Finder
from wholeturn.schema.complete.partial import Container, Malformed, Member, Open
from wholeturn.schema.complete.scalars import Ending, automaton_of, overrule_formats
from wholeturn.schema.read.algebra import Algebra
from wholeturn.schema.read.document import SchemaError
from wholeturn.schema.read.graph import load
from wholeturn.schema.read.shapes import Arrays, Goal, Objects, Shape, Strings, goal_of
from wholeturn.schema.track.index import SchemaIndex
from wholeturn.schema.track.misfits import MisfitTracker
from wholeturn.schema.track.tracker import Tracker
from wholeturn.schema.validate.faults import Fault, Inspector
from wholeturn.schema.validate.judge import Judge
from wholeturn.schema.validate.patterns import Undecided, backtracks

FIRST_SEARCH_STEPS = 100_000  # at admission, in a worker
LATER_SEARCH_STEPS = 8_000  # on the event loop, beyond twice what the first search took
_CANDIDATES = 4
_HINTED_KEYS = 64
_PROSE_CHARS = 256  # a string whose limit is longer is streamed, so a mask must hold it to that limit


class Masked(NamedTuple):
    """What a turn's masks hold a value to: a schema in normal form, its spelling, and its JSON grammar."""

    normal: dict[str, Any]
    style: Style
    lark: str


class JsonChecker:
    """A JSON Schema, admitted.

    `normal` is the schema in the form that `wholeturn.schema.compile.normal` describes. `grammar` spells it
    in `style`, and `relaxed` says where that is wider than the schema. A turn's masks follow `masked`.
    """

    may_start_blank = False
    normal: dict[str, Any]

    def __init__(self, schema: Any, max_depth: int, style: Style, *, only_objects: bool = False) -> None:
        """Raises SchemaError."""
        self.style = style
        self._schema = schema
        self._only_objects = only_objects
        self.graph = load(schema, max_depth)
        overrule_formats(self.graph)
        if only_objects:
            is_object = self.graph.add({"type": ["object"]}, "")
            self.graph.root = self.graph.add({"allOf": [self.graph.root, is_object]}, "")
        self._root = goal_of(self.graph.root)
        self._judge.prepare()
        self._choose_grammar(max_depth)
        self._steps = FIRST_SEARCH_STEPS
        fuel = Fuel(FIRST_SEARCH_STEPS)
        self._first: Suffix | None = None
        with suppress(Undecided):  # on a guess of ours, which is no reason to refuse
            self._first = self._search("", None, fuel, shortest=True)
        self._steps = LATER_SEARCH_STEPS + (2 * (FIRST_SEARCH_STEPS - fuel.left) if self._first else 0)
        if self._first is None:
            self._refuse_if_exhausted()

    def _refuse_if_exhausted(self) -> None:
        """A search that tried every way it knows has nearly always met a schema that nothing satisfies.

        It proves little if it ran out of fuel, or failed at a value that it could only guess at.
        """
        failed = [goal for goal, best in self._known[True].items() if best is None]
        if self._algebra.flatten(self._root) not in map(self._algebra.flatten, failed):
            return
        shapes = [shape for goal in failed for shape in self._algebra.shapes(goal)]
        if any(map(_is_guessed_at, shapes)):
            return
        goal = self._algebra.flatten(next(goal for goal in failed if self._algebra.shapes(goal)))
        keywords = (word for term in goal for word in (self.graph.nodes[term] if term >= 0 else ["not"]))
        named = ", ".join(f"`{word}`" for word in dict.fromkeys(keywords))
        reason = f"no value satisfies the schema: a search found none that meets {named} together"
        raise SchemaError(self.graph.place(goal[0]), reason)

    def _choose_grammar(self, max_depth: int) -> None:
        error = None
        for coarse in (False, True):
            try:
                normal = normalise(self._algebra, coarse, max_depth)
            except TooManyCases:
                continue
            written = write_grammar(normal.schema, self.style)
            self.normal, self.relaxed, self._coarse = normal.schema, normal.relaxed, coarse
            self.exact = not (written.loose or normal.relaxed)
            if (error := compile_error({"lark_grammar": written.lark})) is None:
                self.masked = (
                    self._widened() if self.style.tracked else Masked(self.normal, self.style, written.lark)
                )
                return
        raise SchemaError("", f"no grammar can be built for it: {error}")

    def _widened(self) -> Masked:
        wide, style = widen(self.normal, self._prose_chars), replace(self.style, lenient=True)
        return Masked(wide, style, write_grammar(wide, style).lark)

    @property
    def _prose_chars(self) -> float:
        """A call is run as it stands, so no length of its strings is left to a mask."""
        return math.inf if self._only_objects else _PROSE_CHARS

    @property
    def grammar(self) -> Mapping[str, Any]:
        return {"lark_grammar": write_grammar(self.normal, self.style).lark}

    def normal_of(self, shapes: Iterable[Shape]) -> dict[str, Any] | None:
        """These shapes of scalars in normal form. None if they hold no value."""
        cases = [case.keywords for shape in shapes for case in cases_of(shape, self._algebra, self._coarse)]
        return {"anyOf": cases} if cases else None

    def __getstate__(self) -> dict[str, Any]:
        return {
            name: value
            for name, value in vars(self).items()
            if name not in ("_judge", "_algebra", "_known", "_index")
        }

    @cached_property
    def _judge(self) -> Judge:
        return Judge(self._schema, self.graph)

    @cached_property
    def _algebra(self) -> Algebra:
        return Algebra(self.graph, self._judge)

    @cached_property
    def _known(self) -> dict[bool, dict[Goal, Ending | None]]:
        return {False: {}, True: {}}

    @cached_property
    def _index(self) -> SchemaIndex:
        return SchemaIndex(self._algebra, self._filler)

    def _filler(self, goal: Goal) -> Ending | None:
        try:
            return Finder(self._algebra, self._known[True], Fuel(self._steps), shortest=True).best(goal)
        except (OutOfFuel, RecursionError):
            return None

    def track(
        self, is_passage: Callable[[str], bool], watched: Collection[str], *, steered: bool, insist: bool
    ) -> Tracker:
        """`steered`: someone writes the keys that it misses. `insist`: required keys come first."""
        if not self.style.tracked:
            return Tracker(self._index, self._root)
        return MisfitTracker(
            self._index,
            self._root,
            steered=steered,
            ordered=steered and self.style.ordered,
            insist=insist,
            prose_chars=self._prose_chars,
            is_passage=is_passage,
            watched=watched,
        )

    def tracked(self, prefix: str) -> Tracker:
        """One look at a prefix."""
        tracker = Tracker(self._index, self._root)
        tracker.skim(prefix)
        return tracker

    def listed_values(self, place: str) -> list[Any]:
        """What the value at a JSON Pointer may be, if the schema lists it all."""
        return self._index.listed_at(self._root, place)

    @cached_property
    def repeats_demanded(self) -> int:
        """Optional parts count too: once the model opens one, it must fill it."""
        nodes = self.graph.nodes
        longest = max(node.get("minLength", 0) for node in nodes)
        items = max(max(node.get("minItems", 0), node.get("minContains", 0)) for node in nodes)
        return max(len(self._first.text) if self._first else 0, longest, 4 * items)

    @cached_property
    def key_lists(self) -> list[tuple[str, ...]]:
        """The first keys of each object, outermost first."""
        lists = (tuple(islice(node.get("properties", ()), _HINTED_KEYS)) for node in self.graph.nodes)
        return list(dict.fromkeys(filter(None, lists)))

    def enforcement(self) -> list[Enforcement]:
        """How each unusual keyword is enforced."""
        return enforcement(self._schema, self.graph, self.relaxed)

    def accepts(self, text: str) -> bool:
        found = partial.finished(text, partial.skip_blanks(text, 0))
        if found is None or partial.skip_blanks(text, found[1]) < len(text):
            return False
        return (isinstance(found[0], dict) or not self._only_objects) and self._judge.accepts(found[0])

    def violation(self, prefix: str, *, final: bool = False) -> Violation | None:
        if final and self.accepts(prefix):
            return None
        try:
            root = partial.read(prefix + " " if final and prefix[-1:].isdigit() else prefix)
            fault = None
            if isinstance(root, Member):
                if not self.accepts(prefix):
                    fault = self._inspector(prefix).in_finished([self._root], root)
                    fault = fault._replace(reason=self._judge.fault(root.value) or fault.reason)
            elif root is not None:
                fault = self._inspector(prefix).in_open([self._root], root)
        except Malformed as error:
            fault = Fault(min(error.offset, len(prefix)), error.reason)
        except RecursionError:
            fault = None
        if fault is None and final:
            fault = Fault(len(prefix), "the JSON is unfinished, or does not meet the schema")
        return Violation(*fault) if fault else None

    def suffix(self, prefix: str, *, shortest: bool = False) -> Suffix | None:
        if shortest and not prefix:
            return self._first
        try:
            root = partial.read(prefix)
        except Malformed:
            return None
        if isinstance(root, Member):
            return Suffix("") if self.accepts(prefix) else None
        found = self._search(prefix, root, Fuel(self._steps), shortest=shortest)
        return found or (self._first if root is None else None)

    def leave_loop(self, prefix: str, loop_start: int) -> Suffix | None:
        suffix = self.suffix(prefix)
        if suffix is None or isinstance(root := partial.read(prefix), Member | None):
            return None
        spine = partial.spine(root)
        # A loop that starts on a bracket or a quote repeats whole values, so it belongs to their parent.
        depth = max(
            (at for at, begun in enumerate(spine) if begun.start < loop_start + (begun.kind == "number")),
            default=0,
        )
        found = partial.finished(prefix + suffix.text, spine[depth].start)
        if depth == 0 or found is None:
            return None
        place = _pointer(spine[: depth + 1])
        filled = tuple(each for each in suffix.filled if each.startswith(f"{place}/"))
        return Suffix(
            suffix.text[: found[1] - len(prefix)], tuple(dict.fromkeys((place, *suffix.cut))), filled
        )

    def _search(self, prefix: str, root: Open | None, fuel: Fuel, *, shortest: bool) -> Suffix | None:
        finder = Finder(self._algebra, self._known[shortest], fuel, shortest=shortest)
        try:
            for ending in islice(finder.endings(self._root, root), _CANDIDATES):
                if not self.accepts(prefix + ending.text):
                    continue
                if root is None:
                    return Suffix(ending.text, filled=("",))
                spine = partial.spine(root)
                last = spine[-1]
                in_key = isinstance(last, Container) and last.after == "part of key"  # it may be a repeat
                spaced = isinstance(last, Container) and not in_key and prefix[-1] in ",:"
                settled = (self.exact and not in_key) or self._inspector(prefix).is_settled(
                    [self._root], root
                )
                return Suffix(" " * spaced + ending.text, (_pointer(spine),), ending.filled, settled)
        except (OutOfFuel, RecursionError):
            pass
        return None

    def _inspector(self, text: str) -> Inspector:
        fuel = Fuel(self._steps)

        def can_end(goal: Goal, begun: Open) -> bool:
            endings = Finder(self._algebra, self._known[True], fuel, shortest=True).endings(goal, begun)
            try:
                return any(self._judge.holds(goal, ending.value) for ending in islice(endings, _CANDIDATES))
            except OutOfFuel:
                return False

        return Inspector(self._algebra, text, can_end)


def _is_guessed_at(shape: Shape) -> bool:
    if isinstance(shape, Strings):
        return (
            bool(shape.formats) or any(map(backtracks, shape.not_patterns)) or not automaton_of(shape).exact
        )
    return isinstance(shape, Objects | Arrays) and bool(shape.judged or shape.pending)


def _pointer(spine: list[Open]) -> str:
    """Of the last value of the spine."""
    return partial.pointer_into([frame for frame in spine[:-1] if isinstance(frame, Container)])


def plain_copy(schema: Any, max_bytes: int) -> Any:
    """The schema as a tree of JSON values that nobody else holds. JSON text is read first."""
    try:
        text = schema if isinstance(schema, str) else json.dumps(schema, ensure_ascii=False, default=_as_dict)
        if len(text.encode()) > max_bytes:
            raise SchemaError("", f"it is larger than max_schema_bytes ({max_bytes})")
        return json.loads(text, parse_constant=lambda name: None if name == "NaN" else _unbounded(name))
    except RecursionError:
        raise SchemaError("", "it nests deeper than max_schema_depth allows") from None
    except (TypeError, ValueError) as error:
        raise SchemaError("", f"it is not JSON: {error}") from None


def _as_dict(value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f"it holds a {type(value).__name__}")
    return dict(value)


def _unbounded(name: str) -> float:
    """Python writes `Infinity` for a bound that is not there; the largest double says the same."""
    return -1.7976931348623157e308 if name.startswith("-") else 1.7976931348623157e308
