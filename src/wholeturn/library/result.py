"""What the library gives back."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from pydantic import ValidationError

from wholeturn.core.errors import NoValidOutput, WholeturnError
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
    error: WholeturnError | None = None  # only in a batch: elsewhere it is raised
    _value: Callable[[], Value_co] | None = field(default=None, repr=False, compare=False)
    _calls: tuple[ToolCall, ...] = field(default=(), repr=False, compare=False)

    @property
    def value(self) -> Value_co:
        """The answer, as the type that was asked for. Raises `WholeturnError` if the turn holds none."""
        if self._value is None:
            raise self.error or NoValidOutput(
                "This turn holds no value: see its `calls`, `text` and `closure`"
            )
        return self._value()

    @property
    def message(self) -> dict[str, Any]:
        """This turn as a message, to put in the next prompt."""
        calls = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in self._calls
        ]
        return {"role": "assistant", "content": self.text, "reasoning": self.reasoning, "tool_calls": calls}


def collect(
    question: Question, events: Iterable[Event], prompt_tokens: int, warnings: tuple[str, ...]
) -> Result[Any]:
    *deltas, ending = events
    if isinstance(ending, Failed):
        raise ending.error
    assert isinstance(ending, Finished)
    text = "".join(delta.text for delta in deltas if isinstance(delta, TextDelta))
    made = tuple(delta.call for delta in deltas if isinstance(delta, CallMade))
    calls = []
    for call in made:
        offered = question.functions[call.name]
        calls.append(
            Call(call.id, call.name, _typed(offered.read_arguments, call.arguments), offered.function)
        )
    # Under "truncate" a cut answer is a fragment, and has no closure to say so.
    fragment = not ending.closure.valid if ending.closure else ending.reason == "length"
    has_value = not question.constrained or not (made or fragment or question.must_call)
    value = _typed(question.read_value, text) if has_value else None
    return Result(
        text,
        "".join(delta.text for delta in deltas if isinstance(delta, ReasoningDelta)),
        tuple(calls),
        ending.reason,
        ending.closure,
        prompt_tokens,
        ending.completion_tokens,
        warnings,
        _value=(lambda: value) if has_value else None,
        _calls=made,
    )


def _typed(read: Callable[[str], _Read], text: str) -> _Read:
    try:
        return read(text)
    except ValidationError as error:  # a class's own validators say more than its schema can
        raise NoValidOutput(
            f"{text[:200]!r} meets the JSON Schema, but not the Python type: {error}"
        ) from error
