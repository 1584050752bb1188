"""What every wire format's writer shares.

Events are folded into `Passage`s. A stream folds each batch that it reads, and a whole response
folds them all at once, so the two cannot differ.
"""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Protocol, assert_never

from wholeturn.api.body import Json
from wholeturn.core.errors import WholeturnError
from wholeturn.core.events import (
    ArgumentsDelta,
    CallBegun,
    CallMade,
    Closure,
    Event,
    Failed,
    Finished,
    Logprobs,
    ReasoningDelta,
    ScoredToken,
    TextDelta,
)
from wholeturn.core.request import Request

_LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks

# ASCII only: common line readers also split at U+2028 and U+0085, which would cut an event in two.
_event_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode


@dataclass(slots=True)
class Passage:
    """A run of one choice's events, in the order in which they are written."""

    reasoning: list[str] = field(default_factory=list)
    text: list[str] = field(default_factory=list)
    calls: list[CallMade] = field(default_factory=list)
    scores: list[ScoredToken] = field(default_factory=list)
    finished: Finished | None = None


def fold(events: Iterable[tuple[int, Event]], passages: dict[int, Passage]) -> WholeturnError | None:
    """Add the events to `passages`, by choice. Return the first failure among them."""
    failure = None
    for index, event in events:
        passage = passages.get(index) or passages.setdefault(index, Passage())
        match event:
            case TextDelta():
                passage.text.append(event.text)
            case ReasoningDelta():
                passage.reasoning.append(event.text)
            case CallMade():
                passage.calls.append(event)
            case CallBegun() | ArgumentsDelta():
                pass
            case Logprobs():
                passage.scores.extend(event.tokens)
            case Finished():
                passage.finished = event
            case Failed():
                failure = failure or event.error
            case _:
                assert_never(event)
    return failure


@dataclass(frozen=True, slots=True)
class Heading:
    """What is known of an answer before its first event."""

    id: str
    created_s: int
    model: str
    prompt_tokens: int
    choices: int
    warnings: tuple[str, ...]

    def warned(self) -> Json:
        return {"warnings": self.warnings} if self.warnings else {}


class Encoder(Protocol):
    """Writes one answer: `whole` alone, or `start`, `feed` any number of times, then `finish` or `abort`."""

    def whole(self, passages: dict[int, Passage]) -> Json: ...

    def start(self) -> str: ...

    def feed(self, index: int, passage: Passage) -> str: ...

    def finish(self) -> str: ...

    def abort(self, error: WholeturnError) -> str: ...


@dataclass(frozen=True, slots=True)
class Exchange:
    """A decoded body: what to generate, and how to write the answer."""

    requests: tuple[Request, ...]
    stream: bool
    encoder: Callable[[Heading], Encoder]
    warnings: tuple[str, ...] = ()


def sse(data: Json) -> str:
    return f"data: {_event_json(data)}\n\n"


def named_sse(data: Json) -> str:
    return f"event: {data['type']}\ndata: {_event_json(data)}\n\n"


def closure_field(closure: Closure | None) -> Json:
    if closure is None:
        return {}
    return {
        "closure": {
            "cause": closure.cause,
            "cut": closure.cut,
            "filled": closure.filled,
            "withheld": [{"name": call.name, "reason": call.reason} for call in closure.withheld],
            "reasoning_ended": closure.reasoning_ended,
            "valid": closure.valid,
        }
    }


def spelling(token: ScoredToken) -> str:
    return token.spelling.decode(errors="replace")


def logprob(token: ScoredToken) -> float:
    return max(_LOWEST_LOGPROB, token.logprob)


def token_logprobs(tokens: Iterable[ScoredToken]) -> list[Json]:
    def scored(token: ScoredToken) -> Json:
        return {"token": spelling(token), "logprob": logprob(token), "bytes": list(token.spelling)}

    return [scored(token) | {"top_logprobs": list(map(scored, token.alternatives))} for token in tokens]
