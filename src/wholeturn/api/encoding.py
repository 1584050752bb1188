"""What every wire format's writer shares.

Each batch of events is folded into an `EventBatch` for each choice, and fed to an `Encoder`. A whole
response is fed the same batches as a stream, so the two cannot differ.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, Protocol, assert_never

import msgspec

from wholeturn.core.errors import WholeturnError
from wholeturn.core.events import (
    ArgumentsDelta,
    CallBegun,
    CallMade,
    Cause,
    Closure,
    Event,
    Failed,
    Finished,
    Logprobs,
    PromptLogprobs,
    ReasoningDelta,
    ScoredToken,
    TextDelta,
)
from wholeturn.core.job import LEAST_LOGPROB
from wholeturn.core.request import Request
from wholeturn.protocol.body import Json

to_json = msgspec.json.Encoder().encode
RunKind = Literal["reasoning", "text", "arguments"]


@dataclass(slots=True)
class DeltaRun:
    """Deltas of one kind that came in a row."""

    kind: RunKind
    texts: list[str]


@dataclass(slots=True)
class EventBatch:
    """Some of one choice's events, in the order in which they were written."""

    parts: list[DeltaRun | CallBegun | CallMade] = field(default_factory=list)
    scores: list[ScoredToken] = field(default_factory=list)
    prompt_scores: PromptLogprobs | None = None
    finished: Finished | None = None

    def write(self, kind: RunKind, text: str) -> None:
        if self.parts and isinstance(last := self.parts[-1], DeltaRun) and last.kind == kind:
            last.texts.append(text)
        else:
            self.parts.append(DeltaRun(kind, [text]))


def fold(events: Iterable[tuple[int, Event]]) -> tuple[dict[int, EventBatch], WholeturnError | None]:
    """The events by choice, and the first failure among them."""
    batches: dict[int, EventBatch] = {}
    failure = None
    for index, event in events:
        batch = batches.get(index) or batches.setdefault(index, EventBatch())
        match event:
            case TextDelta():
                batch.write("text", event.text)
            case ReasoningDelta():
                batch.write("reasoning", event.text)
            case ArgumentsDelta():
                batch.write("arguments", event.text)
            case CallBegun() | CallMade():
                batch.parts.append(event)
            case Logprobs():
                batch.scores.extend(event.tokens)
            case PromptLogprobs():
                batch.prompt_scores = event
            case Finished():
                batch.finished = event
            case Failed():
                failure = failure or event.error
            case _:
                assert_never(event)
    return batches, failure


@dataclass(frozen=True, slots=True)
class ResponseMeta:
    """What is known of an answer before its first event."""

    id: str
    created_s: int
    model: str
    stream: bool
    prompt_tokens: int
    context_tokens: int
    choices: int
    warnings: tuple[str, ...]
    places: Sequence[Json] = ()  # as in `DecodedRequest`
    prompts: Sequence[Sequence[int]] = ()  # the token ids of each prompt

    def warned(self) -> Json:
        return {"warnings": self.warnings} if self.warnings else {}

    def cause(self, finished: Finished) -> Cause:
        """Why a turn ended as `length`. Free text that meets a limit has no closure to say so."""
        if finished.closure:
            return finished.closure.cause
        full = self.prompt_tokens + finished.completion_tokens >= self.context_tokens
        return "context" if full else "max_tokens"


class Encoder(Protocol):
    """Writes one answer.

    For a stream: `start`, then `feed` and `alive` any number of times, then `finish` or `abort`.
    For a whole response: `feed` any number of times, then `finish`, which gives the body.
    """

    def start(self) -> bytes: ...

    def feed(self, index: int, batch: EventBatch) -> bytes: ...

    def alive(self) -> bytes:
        """An event that adds nothing. Some clients do not count an SSE comment as a sign of life."""

    async def finish(self) -> bytes: ...

    def abort(self, error: WholeturnError) -> bytes: ...


@dataclass(frozen=True, slots=True)
class DecodedRequest:
    """A decoded body: what to generate, and how to write the answer."""

    requests: tuple[Request, ...]
    stream: bool
    encoder: Callable[[ResponseMeta], Encoder]
    warnings: tuple[str, ...] = ()
    places: Sequence[Json] = ()  # for each message of the conversation, where the caller wrote it
    held_tools: frozenset[str] = frozenset()  # whose calls are sent only whole, even with `stream_arguments`


Headers = Mapping[str, str]  # with names in lower case


def one_line(value: object) -> bytes:
    """JSON for an event. Common line readers also split at these characters, which would cut it in two."""
    data = to_json(value)
    if data.isascii():
        return data
    data = data.replace(b"\xc2\x85", rb"\u0085")
    return data.replace(b"\xe2\x80\xa8", rb"\u2028").replace(b"\xe2\x80\xa9", rb"\u2029")


def sse(data: Json) -> bytes:
    return b"data: %b\n\n" % one_line(data)


def named_sse(data: Json) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (data["type"].encode(), one_line(data))


def own_fields(finished: Finished, meta: ResponseMeta) -> Json:
    """What wholeturn tells of a turn beyond the vendor's format. Each appears only if it has something."""
    closure = {"closure": closure_json(finished.closure)} if finished.closure else {}
    # msgspec writes these dataclasses a hundred times faster than they are copied into dicts.
    large = {
        name: value for name in ("confidence", "trace") if (value := getattr(finished, name)) is not None
    }
    fields: Json = closure | replace(finished, confidence=None, trace=None).insights() | large
    for source in fields.get("sources", ()):
        if source["message"] in range(len(meta.places)):
            source |= meta.places[source["message"]]
    return fields


def closure_json(closure: Closure) -> Json:
    withheld = [
        {"name": call.name, "reason": call.reason} | ({} if call.text is None else {"text": call.text})
        for call in closure.withheld
    ]
    return {
        "cause": closure.cause,
        "cut": closure.cut,
        "filled": closure.filled,
        "withheld": withheld,
        "reasoning_ended": closure.reasoning_ended,
        "valid": closure.valid,
    }


def spelling(token: ScoredToken, as_id: bool = False) -> str:
    return f"token_id:{token.id}" if as_id else token.spelling.decode(errors="replace")


def logprob(token: ScoredToken) -> float:
    return max(LEAST_LOGPROB, token.logprob)


def token_logprobs(tokens: Iterable[ScoredToken], as_ids: bool = False) -> list[msgspec.Raw]:
    """Written as JSON at once, so that a long answer's last step only copies bytes."""

    def scored(token: ScoredToken) -> Json:
        return {"token": spelling(token, as_ids), "logprob": logprob(token), "bytes": list(token.spelling)}

    return [
        msgspec.Raw(to_json(scored(token) | {"top_logprobs": list(map(scored, token.alternatives))}))
        for token in tokens
    ]


def prompt_logprobs(scores: PromptLogprobs) -> list[msgspec.Raw | None]:
    """vLLM's form: for each token after the first, its own entry and those of its alternatives, by id."""

    def entry(token: ScoredToken) -> Json:
        return {"logprob": logprob(token), "rank": token.rank, "decoded_token": spelling(token)}

    entries = ({each.id: entry(each) for each in (token, *token.alternatives)} for token in scores)
    return [msgspec.Raw(to_json(each)) if at else None for at, each in enumerate(entries)]
