"""A structural tag as a constraint. Each schema, regex or grammar inside it is judged by its own checker."""

from __future__ import annotations

import heapq
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from wholeturn.constraints.checker import Checker, Suffix, Violation
from wholeturn.constraints.grammar_checker import shared_length, text_suffix
from wholeturn.constraints.json_checker import JsonChecker
from wholeturn.constraints.regex_checker import RegexChecker
from wholeturn.constraints.tags import END, START, Edges, FreeText, Label
from wholeturn.core.fuel import Fuel, OutOfFuel
from wholeturn.regex import writer
from wholeturn.schema.compile.strings import lark_string
from wholeturn.schema.complete import partial

_STEPS = 20_000  # places at which a part may start, in one reading
_CANDIDATES = 8
_NUMBER_SO_FAR = re.compile(r"-?[0-9][0-9.eE+-]*")
_Edge = tuple[Label, int]


class _InHand(NamedTuple):
    """A part that runs to the end of the text."""

    label: Label
    start: int
    target: int


@dataclass(slots=True)
class _Reading:
    accepted: bool = False
    in_hand: list[_InHand] = field(default_factory=list)
    faults: list[tuple[int, Violation]] = field(default_factory=list)  # with the start of each one's part


class TagChecker:
    """A structural tag as a constraint."""

    def __init__(self, edges: Edges) -> None:
        states = {START, *(target for outgoing in edges for label, target in outgoing if label != "")}
        closures = {state: _closure(edges, state) for state in sorted(states)}
        self._final = {state for state, reached in closures.items() if END in reached}
        self._edges = {
            state: [edge for each in reached for edge in edges[each] if edge[0] != ""]
            for state, reached in closures.items()
        }
        labels = {label for outgoing in edges for label, _ in outgoing}
        checkers = [label for label in labels if not isinstance(label, str | FreeText)]
        self.exact = all(checker.exact for checker in checkers)
        self.grammar: Mapping[str, Any] = {"lark_grammar": _Lark(self._edges, self._final).text()}
        self._rest = self._shortest_rests()
        self.repeats_demanded = max(
            [len(self._rest.get(START, "")), *(each.repeats_demanded for each in checkers)]
        )
        self.may_start_blank = any(self.violation(blank) is None for blank in " \t\r\n")

    def _shortest_rests(self) -> dict[int, str]:
        incoming: dict[int, list[tuple[str, int]]] = defaultdict(list)
        for state, outgoing in self._edges.items():
            for label, target in outgoing:
                if (suffix := _ending(label, "", shortest=True)) is not None:
                    incoming[target].append((suffix.text, state))
        rests: dict[int, str] = {}
        queue = [(0, "", state) for state in sorted(self._final)]
        while queue:
            _, rest, state = heapq.heappop(queue)
            if state not in rests:
                rests[state] = rest
                for text, source in incoming[state]:
                    heapq.heappush(queue, (len(text + rest), text + rest, source))
        return rests

    def _read(self, text: str) -> _Reading:
        reading, fuel = _Reading(), Fuel(_STEPS)
        seen, stack = {(START, 0)}, [(START, 0)]
        try:
            while stack:
                state, at = stack.pop()
                reading.accepted |= at == len(text) and state in self._final
                if state in self._final and at < len(text):
                    reading.faults.append((at, Violation(at, "text follows the end of the structure")))
                for label, target in self._edges[state]:
                    for end in self._ends(text, _InHand(label, at, target), reading):
                        fuel.burn()
                        if (target, end) not in seen:
                            seen.add((target, end))
                            stack.append((target, end))
        except OutOfFuel:
            pass
        return reading

    def _ends(self, text: str, part: _InHand, reading: _Reading) -> Iterator[int]:
        """Where the part could end. It is noted if it is still open, or if it fails."""
        label, at, target = part
        if isinstance(label, JsonChecker):
            found = partial.finished(text, at)
            if found is None or _NUMBER_SO_FAR.fullmatch(text, at):
                reading.in_hand += [] if text[at : at + 1].isspace() else [part]
            if found is not None:
                if (fault := label.violation(text[at : found[1]], final=True)) is None:
                    yield found[1]
                else:
                    reading.faults.append((at, replace(fault, offset=at + fault.offset)))
            return
        reach = _reach(label, text, at)
        if isinstance(label, str) and reach == at + len(label):
            yield reach
            return
        if reach == len(text):
            reading.in_hand.append(part)
        else:
            reading.faults.append((at, Violation(reach, "the structural tag does not allow this")))
        if not isinstance(label, str):
            ends = sorted({reach, *self._handovers(text, at, reach, target)})
            yield from (end for end in ends if isinstance(label, FreeText) or label.accepts(text[at:end]))

    def _handovers(self, text: str, first: int, last: int, state: int) -> Iterator[int]:
        """The places in a stretch at which what comes next could begin."""
        for label in dict.fromkeys(label for label, _ in self._edges[state]):
            if isinstance(label, str):
                at = text.find(label, first, last + len(label))
                while at >= 0:
                    yield at
                    at = text.find(label, at + 1, last + len(label))
                cut = range(max(first, len(text) - len(label) + 1), last + 1)
                yield from (at for at in cut if label.startswith(text[at:]))
            elif isinstance(label, FreeText):
                yield first
            else:
                openers = {char for char in set(text[first : last + 1]) if label.violation(char) is None}
                yield from (at for at in range(first, min(last + 1, len(text))) if text[at] in openers)

    def accepts(self, text: str) -> bool:
        return self._read(text).accepted

    def violation(self, prefix: str, *, final: bool = False) -> Violation | None:
        reading = self._read(prefix)
        if reading.accepted:
            return None
        for label, start, _ in reading.in_hand:
            fault = label.violation(prefix[start:]) if isinstance(label, JsonChecker) else None
            if fault is None:
                return Violation(len(prefix), "the structure is unfinished") if final else None
            reading.faults.append((start, replace(fault, offset=start + fault.offset)))
        if not reading.faults:
            return Violation(len(prefix), "the structure could not be read") if final else None
        return max(reading.faults, key=lambda fault: (fault[0], fault[1].offset))[1]

    def suffix(self, prefix: str, *, shortest: bool = False) -> Suffix | None:
        reading = self._read(prefix)
        if reading.accepted:
            return Suffix("")
        options = [
            (ending.text + self._rest[target], ending.settled)
            for label, start, target in reading.in_hand
            if target in self._rest and (ending := _ending(label, prefix[start:], shortest=shortest))
        ]
        for text, settled in sorted(options, key=lambda option: len(option[0]))[:_CANDIDATES]:
            if self.accepts(prefix + text):
                return text_suffix(prefix, text, settled=settled)
        return None

    def leave_loop(self, prefix: str, loop_start: int) -> Suffix | None:
        for label, start, target in self._read(prefix).in_hand:
            if start > loop_start or isinstance(label, str):
                continue
            if isinstance(label, JsonChecker):
                inner = label.leave_loop(prefix[start:], loop_start - start) or label.suffix(prefix[start:])
                if inner is not None:
                    return text_suffix(prefix, inner.text)
            elif target not in self._final and (ending := _ending(label, prefix[start:], shortest=False)):
                closers = [closer for closer, _ in self._edges[target] if isinstance(closer, str)]
                if closers:
                    return text_suffix(prefix, ending.text + closers[0])
        return None


def _closure(edges: Edges, state: int) -> dict[int, None]:
    reached, stack = {state: None}, [state]
    while stack:
        for label, target in edges[stack.pop()]:
            if label == "" and target not in reached:
                reached[target] = None
                stack.append(target)
    return reached


def _reach(label: Label, text: str, at: int) -> int:
    """How far the text stays within the part."""
    if isinstance(label, str):
        return at + (
            len(label) if text.startswith(label, at) else shared_length(label, text[at : at + len(label)])
        )
    if isinstance(label, FreeText):
        reach = len(text) if label.most is None else min(len(text), at + label.most)
        for word in label.excludes:
            if (found := text.find(word, at, reach)) >= 0:
                reach = found + len(word) - 1
        return reach
    fault = label.violation(text[at:])
    return len(text) if fault is None else at + fault.offset


def _ending(label: Label, written: str, *, shortest: bool) -> Suffix | None:
    if isinstance(label, str | FreeText):
        return Suffix(label[len(written) :] if isinstance(label, str) else "")
    return label.suffix(written, shortest=shortest)


class _Lark:
    """One rule for each state.

    The lexer is greedy and never backs up, so free text or a regex would swallow the start of the text
    that follows it. The two become one lazy lexeme instead.
    """

    def __init__(self, edges: dict[int, list[_Edge]], final: set[int]) -> None:
        self.edges, self.final = edges, final
        self.names: dict[Any, str] = {}
        self.lines: list[str] = []

    def text(self) -> str:
        rules = [
            f"s{state}: {' | '.join(self.options(state, outgoing))}" for state, outgoing in self.edges.items()
        ]
        return "\n".join([f"start: s{START}", *rules, *self.lines, ""])

    def options(self, state: int, outgoing: list[_Edge]) -> Iterator[str]:
        if state in self.final:
            yield '""'
        for label, target in outgoing:
            if not isinstance(label, FreeText | RegexChecker) or (name := self.symbol(label)).islower():
                yield f"{self.symbol(label)} s{target}"
                continue
            if target in self.final:
                yield name
            for following, after in self.edges[target]:
                if isinstance(following, str):
                    body = f"{name} {lark_string(following)}"
                    yield f"{self.define(body, 'until', body, '[lazy]')} s{after}"
            others = [edge for edge in self.edges[target] if not isinstance(edge[0], str)]
            if others:
                yield f"{name} {self.rest(target, others)}"

    def rest(self, state: int, outgoing: list[_Edge]) -> str:
        if state not in self.names:
            self.names[state] = f"o{state}"
            self.lines.append(f"o{state}: {' | '.join(self.options(-1, outgoing))}")
        return self.names[state]

    def define(self, key: Any, stem: str, body: str, attributes: str = "") -> str:
        if key not in self.names:
            self.names[key] = f"{stem}{len(self.names)}"
            self.lines.append(f"{self.names[key]}{attributes}: {body}")
        return self.names[key]

    def symbol(self, label: Label) -> str:
        if isinstance(label, str):
            return lark_string(label)
        if label in self.names:
            return self.names[label]
        if isinstance(label, FreeText):
            words = " | ".join(map(lark_string, label.excludes))
            without = f" & ~(/(?s:.*)/ ({words}) /(?s:.*)/)" if words else ""
            return self.define(label, "FREE", f"/(?s:.){writer.counts(0, label.most)}/{without}")
        if isinstance(label, RegexChecker) and label.terminal:
            return self.define(label, "MATCH", label.terminal)
        return self.define(label, "inner", _inline(label))


def _inline(checker: Checker) -> str:
    return f"%lark {{\n{checker.grammar['lark_grammar']}\n}}"
