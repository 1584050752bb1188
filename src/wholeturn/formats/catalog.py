"""The registry of formats: the descriptions in `families/`, and vLLM's names for them."""

import re
import tomllib
from collections.abc import Collection, Iterable, Mapping
from functools import cache
from pathlib import Path

from pydantic import BaseModel

from wholeturn.core.errors import SetupError
from wholeturn.formats.description import Format, Reasoning, read_format
from wholeturn.formats.learning.derive import LEARNED

_HERE = Path(__file__).parent


class ReasoningParsers(BaseModel):
    """vLLM's reasoning parsers that belong to no family."""

    reasoning: tuple[Reasoning, ...]
    answer_tags: Mapping[str, str]


@cache
def bundled() -> dict[str, Format]:
    return {file.stem: read_format(file) for file in sorted((_HERE / "families").glob("*.toml"))}


def families() -> dict[str, Format]:
    """The descriptions that hold for a whole family, and that can be asked for by name."""
    return {name: format for name, format in bundled().items() if not format.fallback}


@cache
def reasoning_parsers() -> ReasoningParsers:
    return ReasoningParsers.model_validate(tomllib.loads((_HERE / "reasoning.toml").read_text("utf-8")))


def named_family(name: str, template: str, control: Collection[str]) -> Format | None:
    """None for a name that leaves the format to the template."""
    if name.lower().endswith(".toml"):
        return read_format(Path(name).expanduser())
    if named := [format for format in families().values() if name in (format.name, *format.parsers)]:
        return _best(named, template, control) or families().get(name, named[0])
    known = {LEARNED, *families()}
    known |= {alias for format in bundled().values() for alias in format.parsers + format.fallback_for}
    if name in known:
        return None
    raise SetupError(
        f"unknown tool call parser {name!r}: give a .toml file, or one of {', '.join(sorted(known))}"
    )


def likely_family(name: str | None, template: str, control: Collection[str]) -> Format | None:
    """The description that vLLM's name suggests, or else the signs in the template or the vocabulary."""
    suggested = (format for format in bundled().values() if name in format.fallback_for and not format.taught)
    return next(suggested, None) or _best(bundled().values(), template, control)


def known_reasoning() -> list[Reasoning]:
    own = (format.reasoning for format in families().values() if format.reasoning)
    return [*own, *reasoning_parsers().reasoning]


def named_reasoning(name: str) -> list[Reasoning]:
    if named := [reasoning for reasoning in known_reasoning() if name in reasoning.parsers]:
        return named
    known = sorted({name for reasoning in known_reasoning() for name in reasoning.parsers})
    raise SetupError(f"unknown reasoning parser {name!r}: give one of {', '.join(known)}")


def _best(candidates: Iterable[Format], template: str, control: Collection[str]) -> Format | None:
    signs = [(patterns, format) for format in candidates for patterns in format.detect]
    signs.sort(key=lambda sign: (-len(sign[0]), sign[1].fallback))
    for evidence in (template, " ".join(control)):
        for patterns, format in signs:
            if all(re.search(pattern, evidence) for pattern in patterns):
                return format
    return None
