"""A grammar in llguidance's Lark as a constraint. Its meaning is whatever llguidance makes of it."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from llguidance import LLMatcher

from wholeturn.constraints.checker import Suffix, Violation
from wholeturn.constraints.matching import byte_matcher, feed
from wholeturn.constraints.search import Phrase, Phrasebook, find_ending
from wholeturn.core.fuel import Fuel

FIRST_SEARCH_STEPS = 40_000
LATER_SEARCH_STEPS = 2_000
_RECENT = 16  # prefixes whose matchers are kept, since several requests may share a checker
_LOCK = threading.Lock()  # a matcher cannot be used, or even copied, by two threads at once


class GrammarChecker:
    """A context-free grammar as a constraint."""

    exact = True

    def __init__(self, lark: str, phrases: Sequence[Phrase] = ()) -> None:
        """The grammar must compile. `phrases` are literals that help to find endings."""
        self.grammar: Mapping[str, Any] = {"lark_grammar": lark}
        self._book = Phrasebook.of(phrases)
        fuel = Fuel(FIRST_SEARCH_STEPS)
        self._first = find_ending(self.matcher_after("")[0], "", self._book, fuel)
        self._steps = LATER_SEARCH_STEPS + (FIRST_SEARCH_STEPS - fuel.left) // 4 * (self._first is not None)
        self.repeats_demanded = len(self._first or "")
        self.may_start_blank = any(self.matcher_after(blank)[1] for blank in " \t\r\n")

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_matchers"}

    @cached_property
    def _matchers(self) -> dict[str, LLMatcher]:
        return {"": byte_matcher(self.grammar)}

    def matcher_after(self, prefix: str) -> tuple[LLMatcher, int]:
        """A matcher of the caller's own that has read as much as is legal, and that length."""
        with _LOCK:
            known = max(filter(prefix.startswith, self._matchers), key=len)
            matcher = self._matchers[known].deep_copy()
        length = len(known) + feed(matcher, prefix[len(known) :])
        if length == len(prefix) and length - len(known) > 64:
            with _LOCK:
                self._matchers[prefix] = matcher.deep_copy()
                for stale in [text for text in self._matchers if text][:-_RECENT]:
                    del self._matchers[stale]
        return matcher, length

    def accepts(self, text: str) -> bool:
        matcher, length = self.matcher_after(text)
        return length == len(text) and matcher.is_accepting()

    def violation(self, prefix: str, *, final: bool = False) -> Violation | None:
        matcher, length = self.matcher_after(prefix)
        if length < len(prefix):
            return Violation(length, "the grammar does not allow this")
        return Violation(length, "the text is unfinished") if final and not matcher.is_accepting() else None

    def suffix(self, prefix: str, *, shortest: bool = False) -> Suffix | None:
        ending = self._first
        if prefix:
            matcher, length = self.matcher_after(prefix)
            ending = (
                find_ending(matcher, prefix, self._book, Fuel(self._steps)) if length == len(prefix) else None
            )
        return None if ending is None else text_suffix(prefix, ending)

    def leave_loop(self, prefix: str, loop_start: int) -> Suffix | None:
        return None


def shared_length(one: str, other: str) -> int:
    pairs = enumerate(zip(one, other, strict=False))
    return next((at for at, (mine, theirs) in pairs if mine != theirs), min(len(one), len(other)))


def text_suffix(prefix: str, ending: str, *, settled: bool = True) -> Suffix:
    """For a constraint whose text is one value."""
    return Suffix(ending, cut=("",), settled=settled) if prefix else Suffix(ending, filled=("",))
