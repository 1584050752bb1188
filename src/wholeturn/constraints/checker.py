"""What the rest of the system needs from a constraint: a grammar, a judge and a way to finish.

Every method is a pure function of its text, does bounded work, and may be called from any thread.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from wholeturn.schema.validate.faults import NumberFault


@dataclass(frozen=True, slots=True)
class Suffix:
    """Text that turns a prefix into a valid whole. Pointers are JSON Pointers; "" is the whole value."""

    text: str
    cut: tuple[str, ...] = ()  # the innermost value that the model began and we ended
    filled: tuple[str, ...] = ()  # values that we wrote from nothing
    # False while the prefix is inside a value that only the validator can judge: hold it back.
    settled: bool = True


@dataclass(frozen=True, slots=True)
class Violation:
    """A place where a text breaks its constraint, whatever follows."""

    offset: int  # in characters: where the model should choose again
    reason: str
    number: NumberFault | None = None
    write: str = ""  # what must come at `offset`, where only one thing can


class Checker(Protocol):
    """An admitted constraint. It can be pickled; native parts are rebuilt on first use."""

    @property
    def grammar(self) -> Mapping[str, Any]:
        """One llguidance grammar, as `{"lark_grammar": ...}`."""

    @property
    def exact(self) -> bool:
        """False when the grammar is wider than the constraint, so values must be judged as they end."""

    @property
    def may_start_blank(self) -> bool:
        """Whether leading whitespace can be part of the content."""

    @property
    def repeats_demanded(self) -> int:
        """The most characters of pure repetition that the constraint can force."""

    def accepts(self, text: str) -> bool:
        """Judge a whole text against the caller's original constraint."""

    def violation(self, prefix: str, *, final: bool = False) -> Violation | None:
        """The first fault that no continuation can mend. With `final`, None only if `accepts`."""

    def suffix(self, prefix: str, *, shortest: bool = False) -> Suffix | None:
        """A short ending that `accepts` has approved, or None if none was found.

        It fills in the least surprising values, such as a schema's `default`, unless `shortest` is set.
        """

    def leave_loop(self, prefix: str, loop_start: int) -> Suffix | None:
        """Text that ends only the innermost value that spans `prefix[loop_start:]`.

        None when there is no such smaller value. The text need not complete the whole.
        """
