"""From items to rows, one for each and in their order."""

import hashlib
import json
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import tee
from pathlib import Path
from typing import Any

from tqdm import tqdm

from wholeturn.core.errors import (
    EngineUnavailable,
    Overloaded,
    RequestError,
    Unauthorized,
    WholeturnError,
)
from wholeturn.extract.inputs import Item
from wholeturn.extract.results import ResultsFile
from wholeturn.library import LLM, Result
from wholeturn.library.prompts import Prompt
from wholeturn.library.question import Options

_MOST_WARNINGS = 10
_LOGGED_EVERY_S = 10.0


class BadInput(RequestError):
    """An input could not be read, so the model was not asked."""

    code = "bad_input"


@dataclass(frozen=True, slots=True)
class InputSummary:
    """What a first pass over the inputs found."""

    count: int
    broken: int
    first_error: str | None
    digest: str  # of what was read, so that the same rows in another spelling are the same input


def summarise(items: Iterable[Item]) -> InputSummary:
    count, broken, first_error, digest = 0, 0, None, hashlib.sha256()
    for item in items:
        count, broken, first_error = count + 1, broken + bool(item.error), first_error or item.error
        content = item.content
        if isinstance(content, Path):
            content = hashlib.sha256(content.read_bytes()).hexdigest()
        digest.update(json.dumps([item.id, content]).encode())
    return InputSummary(count, broken, first_error, digest.hexdigest())


def extract(
    llm: LLM,
    items: Iterator[Item],
    total: int,
    instruction: str,
    output: object,
    options: Options,
    results: ResultsFile,
) -> None:
    """Raises `WholeturnError` for a failure that is no fault of its input. That input then has no row yet."""
    items, ahead = tee(items)
    answers = llm.map(
        (_prompt(instruction, item) for item in ahead if not item.error), output=output, **options
    )
    warned: set[str] = set()
    pause_s = 0.1 if sys.stderr.isatty() else _LOGGED_EVERY_S
    with tqdm(initial=results.count, total=total, unit="row", mininterval=pause_s) as bar:
        for item in items:
            result: Result[Any] = Result(error=BadInput(item.error)) if item.error else next(answers)
            if result.error and _would_fail_any_input(result.error):
                raise result.error
            results.add(item.id, result)
            for warning in result.warnings:
                if warning not in warned and len(warned) < _MOST_WARNINGS:
                    warned.add(warning)
                    bar.write(f"Warning, first for {item.id!r}: {warning}", file=sys.stderr)
            bar.set_postfix(errors=results.failed, refresh=False)
            bar.update()


def _prompt(instruction: str, item: Item) -> Prompt:
    if isinstance(item.content, str):
        return f"{instruction}\n\n{item.content}".lstrip()
    parts: list[str | Path] = [item.content, instruction]
    return parts if instruction else item.content


def _would_fail_any_input(error: WholeturnError) -> bool:
    if isinstance(error, EngineUnavailable | Overloaded | Unauthorized):
        return True
    return error.code == RequestError.code and not (error.param or "messages").startswith("messages")
