"""What a client sees of one choice: any number of deltas, then exactly one `Finished` or `Failed`.

Reasoning comes first. Text and calls follow in the order written. Nothing is ever retracted.
"""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, Self

from wholeturn.core.errors import WholeturnError
from wholeturn.core.insight import Correction, FieldConfidence, Origin, Source, Trace
from wholeturn.core.job import TokenScore
from wholeturn.core.request import ToolCall

FinishReason = Literal["stop", "length", "tool_calls"]
WithheldReason = Literal["unfinished", "invalid", "repeated", "conflict"]
Cause = Literal["max_tokens", "context", "deadline", "loop", "invalid_output", "conflict", "reasoning"]


@dataclass(frozen=True, slots=True)
class ReasoningDelta:
    """More of the model's reasoning."""

    text: str


@dataclass(frozen=True, slots=True)
class TextDelta:
    """More of the visible content."""

    text: str


@dataclass(frozen=True, slots=True)
class CallBegun:
    """Only with `stream_arguments`. A call that begins and is never made was cut, and cannot be parsed."""

    index: int
    id: str
    name: str


@dataclass(frozen=True, slots=True)
class ArgumentsDelta:
    """More JSON of the call that has begun. The last brace comes only once the call is valid."""

    index: int
    text: str


@dataclass(frozen=True, slots=True)
class CallMade:
    """A whole call that has passed validation. With `stream_arguments`, its deltas have all been sent."""

    index: int
    call: ToolCall


@dataclass(frozen=True, slots=True)
class ScoredToken:
    """A token's bytes and logprob, as a client is told them."""

    spelling: bytes
    logprob: float
    alternatives: tuple["ScoredToken", ...] = ()
    id: int = 0
    rank: int | None = None

    @classmethod
    def of(cls, token: int, score: TokenScore, spellings: Sequence[bytes], most: int | None = None) -> Self:
        """With at most `most` alternatives. An id past the vocabulary is padding, and is left out."""
        ranked = enumerate(score.alternatives[:most], 1)
        others = (
            cls(spellings[t], logprob, (), t, rank) for rank, (t, logprob) in ranked if t < len(spellings)
        )
        return cls(spellings[token], score.logprob, tuple(others), token, score.rank)


@dataclass(frozen=True, slots=True)
class Logprobs:
    """Scores of the model's own tokens, in order. Tokens that we wrote have none."""

    tokens: tuple[ScoredToken, ...]


@dataclass(frozen=True, slots=True)
class PromptLogprobs:
    """Scores of the prompt's tokens, before any other event. They are many, so they are spelled on demand."""

    tokens: tuple[int, ...]
    scores: tuple[TokenScore, ...]  # from the second token on
    spellings: Sequence[bytes] = field(repr=False, compare=False)

    def __iter__(self) -> Iterator[ScoredToken]:
        """The first token follows nothing, so its logprob is NaN."""
        for token, score in zip(self.tokens, (TokenScore(float("nan")), *self.scores), strict=True):
            yield ScoredToken.of(token, score, self.spellings)


@dataclass(frozen=True, slots=True)
class WithheldCall:
    """A call that the model began and that was not delivered."""

    name: str | None  # None when the turn ended before the name did
    reason: WithheldReason
    text: str | None = None  # its arguments so far, as JSON, if the caller asked for `withheld_text`


@dataclass(frozen=True, slots=True)
class Closure:
    """What we did that the model did not. Present only when we intervened.

    `cut` and `filled` are JSON Pointers into the content, or into the arguments of the delivered
    call. The empty pointer is the whole value.
    """

    cause: Cause
    cut: tuple[str, ...] = ()
    filled: tuple[str, ...] = ()
    withheld: tuple[WithheldCall, ...] = ()
    reasoning_ended: bool = False  # we ended the reasoning, so that the model would answer
    valid: bool = True  # False when constrained content is delivered as a fragment


@dataclass(frozen=True, slots=True)
class Finished:
    """The terminal event of a choice that delivered an answer."""

    reason: FinishReason
    completion_tokens: int
    reasoning_tokens: int = 0
    closure: Closure | None = None
    stopped_by: str | int | None = None  # the caller's stop string or stop token
    overruled: tuple[str, ...] = ()  # pointers to the values that are not what the model first meant
    cached_tokens: int = 0  # of the prompt, which the engine did not compute again
    confidence: tuple[FieldConfidence, ...] | None = None  # these three only on request
    trace: Trace | None = None
    sources: tuple[Source, ...] | None = None
    corrections: tuple[Correction, ...] = ()
    added_prompt_tokens: int = 0  # that told the model why a value did not fit; usage counts them as prompt
    tokens: tuple[tuple[int, Origin], ...] | None = None  # on request: the ids that spell the answer
    end_token: ScoredToken | None = None  # with logprobs, if the model wrote one within the budget

    def insights(self) -> dict[str, Any]:
        """The fields that go beside `closure`, as JSON values. Those with nothing to say are left out."""
        found: dict[str, Any] = {"overruled": self.overruled} if self.overruled else {}
        if self.corrections:
            found["corrections"] = [asdict(correction) for correction in self.corrections]
        if self.sources is not None:
            found["sources"] = [asdict(source) for source in self.sources]
        if self.confidence is not None:
            found["confidence"] = [asdict(field) for field in self.confidence]
        if self.trace is not None:
            found["trace"] = asdict(self.trace)
        return found


@dataclass(frozen=True, slots=True)
class Failed:
    """The terminal event of a choice that ended in an error."""

    error: WholeturnError
    completion_tokens: int = 0


Delta = ReasoningDelta | TextDelta | CallBegun | ArgumentsDelta | CallMade | Logprobs | PromptLogprobs
Event = Delta | Finished | Failed
