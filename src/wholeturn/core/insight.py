"""Why an answer is what it is. These are plain JSON values, so every wire format writes them alike.

A pointer is a JSON Pointer into the content. In a turn that makes calls it begins with the call's
number instead, so `/1/path` is the argument `path` of the second call.
"""

from dataclasses import dataclass
from typing import Any, Literal

Origin = Literal["chosen", "forced", "drafted", "written"]
SteerReason = Literal[
    "fault",
    "rewind",
    "key",
    "number",
    "ask",
    "force",
    "release",
    "conflict",
    "format",
    "reasoning",
    "loop",
    "whitespace",
    "budget",
]
Action = Literal["respelt", "omitted", "rewritten", "forced", "declined", "kept"]


@dataclass(frozen=True, slots=True)
class Correction:
    """A value that did not fit the schema as the model first wrote it, and what became of it."""

    pointer: str
    meant: Any
    rule: str  # such as "must be at most 100"
    action: Action


@dataclass(frozen=True, slots=True)
class Source:
    """Where a value stands in the conversation: a message, and characters of its text. None if nowhere."""

    pointer: str
    message: int | None = None
    start: int | None = None
    end: int | None = None


@dataclass(frozen=True, slots=True)
class OtherValue:
    """A member of an enum that the model did not choose."""

    value: Any
    probability: float


@dataclass(frozen=True, slots=True)
class FieldConfidence:
    """The model's probability for one value of the answer."""

    pointer: str
    probability: float
    alternatives: tuple[OtherValue, ...] = ()  # the rest of an enum, likeliest first


@dataclass(frozen=True, slots=True)
class OtherToken:
    """A token that the model did not choose."""

    text: str
    probability: float


@dataclass(frozen=True, slots=True)
class TracedToken:
    """One token of a trace, and who put it there."""

    id: int
    text: str  # the characters that it completes
    origin: Origin
    taken_back: bool = False
    probability: float | None = None  # before any mask; None for a token that we wrote
    alternatives: tuple[OtherToken, ...] = ()  # the model's own favourites, likeliest first
    pointer: str | None = None  # the value that it is part of


@dataclass(frozen=True, slots=True)
class TracedSteer:
    """A point at which we changed the course of a turn."""

    at: int  # how many of the trace's tokens came before it
    reason: str  # a `SteerReason`, or the closure's cause for the ending that we wrote
    detail: str


@dataclass(frozen=True, slots=True)
class Trace:
    """The prompt, and every token and steer of a turn."""

    prompt: str
    tokens: tuple[TracedToken, ...]  # those that were not taken back spell the turn
    steers: tuple[TracedSteer, ...]
