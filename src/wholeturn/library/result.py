"""What the library gives back."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Generic, TypeVar

from pydantic import ValidationError
from pydantic_core import to_jsonable_python

from wholeturn.core.errors import FilledAnswer, NoValidOutput, UnfinishedAnswer, WholeturnError
from wholeturn.core.events import (
    CallMade,
    Closure,
    Event,
    Failed,
    Finished,
    FinishReason,
    ReasoningDelta,
    TextDelta,
)
from wholeturn.core.insight import Correction, FieldConfidence, Source, Trace
from wholeturn.core.request import ToolCall
from wholeturn.library.question import Function, Question

Value_co = TypeVar("Value_co", covariant=True)
_Read = TypeVar("_Read")


@dataclass(frozen=True, slots=True)
class Call:
    """A call that the model asked for. Nothing has been run."""

    id: str
    name: str
    arguments: dict[str, Any]  # as the function's own types
    function: Function = field(repr=False)

    def run(self) -> Any:
        return self.function(**self.arguments)


@dataclass(frozen=True)
class Result(Generic[Value_co]):
    """One turn. `closure` is None unless wholeturn finished or withheld something."""

    text: str = ""
    reasoning: str = ""
    calls: tuple[Call, ...] = ()
    finish_reason: FinishReason | None = None  # None when it failed
    closure: Closure | None = None
    prompt_tokens: int = 0
    completion_tokens: int = 0
    warnings: tuple[str, ...] = ()
    error: WholeturnError | None = None  # why there is no value
    overruled: tuple[str, ...] = ()
    confidence: Mapping[str, FieldConfidence] | None = field(default=None, hash=False)  # by JSON Pointer
    trace: Trace | None = field(default=None, repr=False)
    attempts: int = 1  # more if a validator had us ask again; the token counts cover them all
    corrections: tuple[Correction, ...] = field(default=(), hash=False)
    sources: Mapping[str, Source] | None = field(default=None, hash=False)  # by JSON Pointer
    _value: tuple[Value_co] | None = field(default=None, repr=False, compare=False)  # a value may be None
    _calls: tuple[ToolCall, ...] = field(default=(), repr=False, compare=False)

    @property
    def value(self) -> Value_co:
        """The answer, as the type that was asked for. Raises `WholeturnError` if the turn holds none.

        An answer that was cut or filled in counts as none, unless `on_limit` was "accept".
        """
        if self._value is None:
            raise self.error or NoValidOutput(
                "This turn holds no value: see its `calls`, `text` and `closure`"
            )
        return self._value[0]

    @property
    def message(self) -> dict[str, Any]:
        """This turn as a message, to put in the next prompt."""
        calls = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in self._calls
        ]
        return {"role": "assistant", "content": self.text, "reasoning": self.reasoning, "tool_calls": calls}

    def dump(self) -> dict[str, Any]:
        """Every field as plain JSON values. `value` is None if the turn holds none."""
        error = self.error and {"code": self.error.code, "message": self.error.message, **self.error.details}
        plain = {each.name: getattr(self, each.name) for each in fields(self) if each.name[0] != "_"} | {
            "calls": [{"id": call.id, "name": call.name, "arguments": call.arguments} for call in self.calls],
            "error": error,
        }
        dumped: dict[str, Any] = to_jsonable_python({"value": self._value and self._value[0], **plain})
        return dumped


class Rejected(Exception):
    """An answer that meets the JSON Schema and fails a class's own validators, which can say more."""

    def __init__(self, text: str, faults: ValidationError, tokens: int) -> None:
        self.text, self.faults, self.tokens = text, faults, tokens

    def error(self) -> NoValidOutput:
        return NoValidOutput(
            f"{self.text[:200]!r} meets the JSON Schema, but not the Python type: {self.faults}"
        )

    def messages(self) -> list[dict[str, Any]]:
        """What tells the model to try again."""
        faults = "".join(
            f"- {'.'.join(map(str, fault['loc'])) or 'the answer'}: {fault['msg']}\n"
            for fault in self.faults.errors()
        )
        return [
            {"role": "assistant", "content": self.text},
            {"role": "user", "content": f"That was rejected:\n{faults}Answer again, with this corrected."},
        ]


def collect(
    question: Question, events: Iterable[Event], prompt_tokens: int, warnings: tuple[str, ...]
) -> Result[Any]:
    *deltas, ending = events
    if isinstance(ending, Failed):
        raise ending.error
    assert isinstance(ending, Finished)

    def typed(read: Callable[[str], _Read], text: str) -> _Read:
        try:
            return read(text)
        except ValidationError as error:
            raise Rejected(text, error, ending.completion_tokens) from error

    text = "".join(delta.text for delta in deltas if isinstance(delta, TextDelta))
    made = tuple(delta.call for delta in deltas if isinstance(delta, CallMade))
    calls = []
    for call in made:
        offered = question.functions[call.name]
        calls.append(
            Call(call.id, call.name, typed(offered.read_arguments, call.arguments), offered.function)
        )
    owes_value = question.constraint is not None and not (made or question.must_call)
    error = _unfinished(ending) if owes_value else None
    has_value = question.constraint is None or (owes_value and not error)
    return Result(
        text,
        "".join(delta.text for delta in deltas if isinstance(delta, ReasoningDelta)),
        tuple(calls),
        ending.reason,
        ending.closure,
        prompt_tokens + ending.added_prompt_tokens,
        ending.completion_tokens,
        warnings,
        error,
        overruled=ending.overruled,
        confidence=None if ending.confidence is None else {each.pointer: each for each in ending.confidence},
        trace=ending.trace,
        corrections=ending.corrections,
        sources=None if ending.sources is None else {each.pointer: each for each in ending.sources},
        _value=(typed(question.read_value, text),) if has_value else None,
        _calls=made,
    )


def _unfinished(ending: Finished) -> UnfinishedAnswer | None:
    """Under "accept", an answer that we closed ends as any other does, and so is not caught here."""
    closure = ending.closure or Closure("max_tokens", valid=ending.reason != "length")  # "truncate" has none
    if closure.valid and ending.reason != "length":
        return None
    places = ", ".join(pointer or "the whole value" for pointer in closure.filled[:5])
    what = f"was cut, and {places} had to be made up" if places else "was cut"
    advice = {"max_tokens": ". Raise max_tokens", "context": ". Shorten the prompt"}.get(closure.cause, "")
    kind = FilledAnswer if closure.filled else UnfinishedAnswer
    return kind(f"This turn holds no value: the answer {what} ({closure.cause}){advice}")
