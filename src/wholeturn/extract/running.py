"""From items to their outcomes, one for each and in their order."""

from array import array
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

from wholeturn.core.errors import (
    EngineUnavailable,
    Overloaded,
    RequestError,
    Unauthorized,
    WholeturnError,
)
from wholeturn.extract.inputs import Inputs, Item
from wholeturn.extract.places import places
from wholeturn.extract.rows import Outcome
from wholeturn.library import Result
from wholeturn.library.prompts import Prompt

Ask = Callable[[Iterable[Prompt]], Iterator[Result[Any]]]


class BadInput(RequestError):
    """An input could not be read, so the model was not asked."""

    code = "bad_input"


class NeedsVision(RequestError):
    """An input is an image or a scan, and the model cannot see."""

    code = "needs_vision"


@dataclass(slots=True)
class Survey:
    """What a first pass over the inputs found."""

    digests: "array[int]" = field(default_factory=lambda: array("q"))
    broken: int = 0
    first_error: str | None = None


def survey(inputs: Inputs) -> Survey:
    found = Survey()
    for item in inputs:
        found.digests.append(inputs.digest(item))
        if item.error:
            found.broken, found.first_error = found.broken + 1, found.first_error or item.error
    return found


def outcomes(items: Iterable[Item], instruction: str, ask: Ask) -> Iterator[Outcome]:
    """`ask` is called only if some item can be read, so that no model is loaded for nothing.

    Raises `WholeturnError` for a failure that is no fault of its input. That input then has no outcome.
    """
    waiting: deque[Item] = deque()

    def readable() -> Iterator[Prompt]:
        for item in items:
            waiting.append(item)
            if not item.error:
                yield _prompt(instruction, item)

    def unreadable() -> Iterator[Outcome]:
        while waiting and (error := waiting[0].error):
            yield Outcome(waiting.popleft().id, Result(error=BadInput(error)))

    prompts = readable()
    if (first := next(prompts, None)) is not None:
        for result in ask(chain([first], prompts)):
            yield from unreadable()
            yield _outcome(waiting.popleft(), result)
    yield from unreadable()


def _outcome(item: Item, result: Result[Any]) -> Outcome:
    result = replace(
        result, warnings=(*filter(None, (each.warning for each in item.sections)), *result.warnings)
    )
    if result.error is None:
        return Outcome(item.id, result, places(result.text, item.sections))
    if _would_fail_any_input(result.error):
        raise result.error
    scan = next((each for each in item.sections if isinstance(each.content, bytes)), None)
    if scan and "reads text only" in result.error.message:
        what = f"{item.id} is a scan ({scan.name} is an image)" if scan.name else f"{item.id} is an image"
        advice = "Give such files to a model that sees, with another --output"
        result = Result(error=NeedsVision(f"{what}, and this model reads text only. {advice}"))
    return Outcome(item.id, result)


def _prompt(instruction: str, item: Item) -> Prompt:
    text = "\n\n".join(filter(None, (instruction, item.text)))
    images: list[str | bytes] = [each.content for each in item.sections if isinstance(each.content, bytes)]
    return [*images, *filter(None, [text])] if images else text


def _would_fail_any_input(error: WholeturnError) -> bool:
    if isinstance(error, EngineUnavailable | Overloaded | Unauthorized):
        return True
    return error.code == RequestError.code and not (error.param or "messages").startswith("messages")
