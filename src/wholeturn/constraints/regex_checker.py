"""A regex, or a list of choices, as a constraint. Both are judged apart from llguidance if possible."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import islice, takewhile
from typing import Any

import regex

from wholeturn.constraints.checker import Suffix, Violation
from wholeturn.constraints.grammar_checker import GrammarChecker, shared_length, text_suffix
from wholeturn.core.fuel import Fuel, OutOfFuel
from wholeturn.regex import writer
from wholeturn.regex.automaton import Automaton, TooManyThreads
from wholeturn.regex.parser import RegexError, parse
from wholeturn.regex.tree import Regex, likeliest
from wholeturn.schema.compile.strings import lark_string
from wholeturn.schema.validate.patterns import Undecided

FIRST_SEARCH_STEPS = 50_000
LATER_SEARCH_STEPS = 3_000
_CANDIDATES = 200
_BACKTRACKING_TIMEOUT_S, _TIMEOUT_S_PER_CHAR = 0.25, 2e-6
_TOO_HARD = (OutOfFuel, RecursionError)


class RegexChecker:
    """The automaton judges. If nested counts swamp it, llguidance does, and back-references go to `regex`."""

    def __init__(self, tree: Regex, source: str = "", lark: str | None = None) -> None:
        """`source` is needed if the tree holds what no automaton follows. Raises RegexError."""
        self._tree = tree
        self._backtracking = None if self._automaton.exact else _compiled(source)
        self.terminal, self.exact = ("", True) if lark else writer.terminal(tree)
        self._lark = lark or f"start: MATCH\nMATCH: {self.terminal}\n"
        self.grammar: Mapping[str, Any] = {"lark_grammar": self._lark}
        self._first: str | None = None
        try:
            self._first = self._search("", FIRST_SEARCH_STEPS)
            if self._first is None and self._automaton.exact:
                raise RegexError("no text matches it")
        except (*_TOO_HARD, Undecided):
            pass
        self.repeats_demanded = max(self._automaton.longest_forced_repeat, len(self._first or ""))
        self.may_start_blank = any(self.violation(blank) is None for blank in " \t\r\n")

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_automaton"}

    @cached_property
    def _automaton(self) -> Automaton:
        return Automaton([self._tree])

    @cached_property
    def _fallback(self) -> GrammarChecker:
        return GrammarChecker(self._lark)

    def accepts(self, text: str) -> bool:
        if self._backtracking is not None:
            try:
                timeout_s = _BACKTRACKING_TIMEOUT_S + _TIMEOUT_S_PER_CHAR * len(text)
                return self._backtracking.fullmatch(text, timeout=timeout_s) is not None
            except TimeoutError:
                raise Undecided("The regex needs too much backtracking on this output: simplify it") from None
        try:
            return self._automaton.matches(text)
        except _TOO_HARD:
            return self.exact and self._fallback.accepts(text)

    def violation(self, prefix: str, *, final: bool = False) -> Violation | None:
        try:
            length = self._automaton.follow(prefix)[1]
        except _TOO_HARD:
            length = self._fallback.matcher_after(prefix)[1]
        if length == len(prefix) and self._backtracking is not None and not self._could_match(prefix):
            length = bisect_left(
                range(1, len(prefix)), True, key=lambda end: not self._could_match(prefix[:end])
            )
        if length < len(prefix):
            return Violation(length, "no match of the regex starts like this")
        return (
            Violation(length, "the text does not match the regex")
            if final and not self.accepts(prefix)
            else None
        )

    def _could_match(self, prefix: str) -> bool:
        assert self._backtracking is not None
        try:
            return (
                self._backtracking.fullmatch(prefix, partial=True, timeout=_BACKTRACKING_TIMEOUT_S)
                is not None
            )
        except TimeoutError:
            return True

    def suffix(self, prefix: str, *, shortest: bool = False) -> Suffix | None:
        try:
            ending = (
                self._search(prefix, LATER_SEARCH_STEPS + 2 * len(self._first or ""))
                if prefix
                else self._first
            )
        except (TooManyThreads, RecursionError):
            found = self._fallback.suffix(prefix) if self.exact and self._first is not None else None
            ending = found.text if found else None
        except OutOfFuel:
            ending = None
        return None if ending is None else text_suffix(prefix, ending)

    def _search(self, prefix: str, steps: int) -> str | None:
        endings = self._automaton.endings(prefix, Fuel(steps))
        if self._backtracking is None:
            return next(endings, None)
        # A back-reference repeats something that is already there.
        echoes = (
            prefix[start:end] for start in range(min(len(prefix), 24)) for end in range(start, start + 24)
        )
        guessed = list(islice(endings, _CANDIDATES))
        candidates = [
            *guessed,
            *islice(Automaton([likeliest(self._tree)]).endings(prefix, Fuel(steps)), 1),
            *(echo + rest for echo in dict.fromkeys(echoes) for rest in guessed[:1]),
        ]
        return next((ending for ending in sorted(candidates, key=len) if self.accepts(prefix + ending)), None)

    def leave_loop(self, prefix: str, loop_start: int) -> Suffix | None:
        return None


def _compiled(source: str) -> regex.Pattern[str]:
    try:
        return regex.compile(regex.sub(r"(?<!\\)\\k<(\w+)>", r"\\g<\1>", source), regex.ASCII)
    except regex.error as error:
        raise RegexError(str(error)) from None


def regex_checker(source: str) -> RegexChecker:
    return RegexChecker(parse(source), source)


class ChoiceChecker:
    """A list of strings as a constraint."""

    exact = True

    def __init__(self, choices: Sequence[str]) -> None:
        self._choices = sorted(set(choices))
        self._shortest = min(choices, key=len)
        options = " | ".join(map(lark_string, self._choices))
        self.grammar: Mapping[str, Any] = {"lark_grammar": f"start: CHOICE\nCHOICE: {options}\n"}
        self.may_start_blank = any(choice[:1].isspace() for choice in choices)
        self.repeats_demanded = max(map(len, choices))

    def _starting(self, prefix: str) -> list[str]:
        following = islice(self._choices, bisect_left(self._choices, prefix), None)
        return list(takewhile(lambda choice: choice.startswith(prefix), following))

    def accepts(self, text: str) -> bool:
        at = bisect_left(self._choices, text)
        return self._choices[at : at + 1] == [text]

    def violation(self, prefix: str, *, final: bool = False) -> Violation | None:
        at = bisect_left(self._choices, prefix)
        length = max(shared_length(prefix, near) for near in self._choices[max(at - 1, 0) : at + 1])
        if length < len(prefix) or (final and not self.accepts(prefix)):
            return Violation(length, "this is not one of the choices")
        return None

    def suffix(self, prefix: str, *, shortest: bool = False) -> Suffix | None:
        choice = min(self._starting(prefix), key=len, default=None) if prefix else self._shortest
        return None if choice is None else text_suffix(prefix, choice[len(prefix) :])

    def leave_loop(self, prefix: str, loop_start: int) -> Suffix | None:
        return None
