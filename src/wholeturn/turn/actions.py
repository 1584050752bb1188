"""What a check can ask of a turn. Only `Turn` carries these out.

A check that finds nothing returns None. Otherwise it returns *remedies*: actions, best first. The grammar
may refuse a steer, and then the next action is tried. The last one is an ending, which cannot fail.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from wholeturn.constraints import Suffix
from wholeturn.core.errors import WholeturnError
from wholeturn.core.events import Cause, WithheldCall
from wholeturn.core.insight import SteerReason
from wholeturn.core.request import Message


class Checkpoint(NamedTuple):
    """A prefix of the turn that is sure to stand, and that can be closed within the budget."""

    tokens: int
    onward: str = ""  # the rest of the prefix, which ends inside the next token


class Forcing(NamedTuple):
    """The exact grammar of one scalar. It replaces the turn's own masks, after so many tokens."""

    grammar: str
    start: int
    is_spent: bool = False  # the engine is past the scalar, which is judged only once its markup has ended


@dataclass(frozen=True, slots=True)
class Close:
    """An ending that we write for the value in hand."""

    kept_tokens: int  # of the model's
    suffix: Suffix
    total_tokens: int
    tool: str | None = None
    from_nothing: bool = False  # the suffix is the whole value


@dataclass(frozen=True, slots=True)
class Steer:
    """A change of course: keep a prefix, write some tokens, and let the model go on in a new job."""

    reason: SteerReason
    detail: str
    keep: int  # tokens
    write: tuple[int, ...] = ()
    ban: frozenset[int] = frozenset()  # as the model's next token
    closes: Suffix | None = None  # what it ends early or fills in, which the closure reports
    ends: bool = False  # the model had ended its turn, so it is not asked to go on
    restates: bool = False  # `write` says again what the model wrote, in fewer tokens
    excludes: tuple[int, ...] = ()  # for the rest of the turn, wherever the grammar has another choice
    commits: Checkpoint | None = None  # where the committed text ends, once it has been restated
    tells: tuple[Message, ...] = ()  # added to the conversation, from which the next jobs' prompt is made
    forces: Forcing | None = None
    withholds: WithheldCall | None = None  # the call that it takes back


@dataclass(frozen=True, slots=True)
class Stop:
    """The turn ends whole, by the model's choice or at the caller's stop."""

    token: int | None = None  # the caller's stop token


@dataclass(frozen=True, slots=True)
class Cut:
    """The turn ends before the model has finished."""

    cause: Cause
    close: Close | None = None  # the ending, if one has been found already
    in_reasoning: bool = False  # there was no room left to end the reasoning and answer


@dataclass(frozen=True, slots=True)
class Abort:
    """The turn ends in an error."""

    error: WholeturnError


Ending = Stop | Cut | Abort
Remedies = Iterable[Steer | Ending]
