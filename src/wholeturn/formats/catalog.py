"""The descriptions that ship with wholeturn, and vLLM's names for them."""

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


class OtherParsers(BaseModel):
    calls: Mapping[str, str]
    reasoning: tuple[Reasoning, ...]
    answer_tags: Mapping[str, str]


@cache
def families() -> dict[str, Format]:
    return _read_folder("families")


@cache
def fallbacks() -> dict[str, Format]:
    """For models whose templates show their tools but never write a call, so that nothing can be learned."""
    return _read_folder("fallbacks")


@cache
def other_parsers() -> OtherParsers:
    return OtherParsers.model_validate(tomllib.loads((_HERE / "parsers.toml").read_text(encoding="utf-8")))


def _read_folder(name: str) -> dict[str, Format]:
    return {file.stem: read_format(file) for file in sorted((_HERE / name).glob("*.toml"))}


def detect_format(template: str, control: Collection[str]) -> Format | None:
    """The description whose signs the template shows, or else the vocabulary."""
    return _best([*families().values(), *fallbacks().values()], template, control)


def named_family(name: str, template: str, control: Collection[str]) -> Format | None:
    """None for a name that leaves the format to the template."""
    if name.lower().endswith(".toml"):
        return read_format(Path(name).expanduser())
    named = [format for format in families().values() if name == format.name or name in format.parsers]
    if named:
        return _best(named, template, control) or families().get(name, named[0])
    if name == LEARNED or name in other_parsers().calls:
        return None
    known = {alias for format in families().values() for alias in (format.name, *format.parsers)}
    names = ", ".join(sorted({*known, *other_parsers().calls, LEARNED}))
    raise SetupError(f"unknown tool call parser {name!r}: give a .toml file, or one of {names}")


def fallback_for(name: str) -> Format | None:
    return (families() | fallbacks()).get(other_parsers().calls.get(name, ""))


def known_reasoning() -> list[Reasoning]:
    return [
        *(format.reasoning for format in families().values() if format.reasoning),
        *other_parsers().reasoning,
    ]


def named_reasoning(name: str) -> list[Reasoning]:
    if named := [reasoning for reasoning in known_reasoning() if name in reasoning.parsers]:
        return named
    known = sorted({name for reasoning in known_reasoning() for name in reasoning.parsers})
    raise SetupError(f"unknown reasoning parser {name!r}: give one of {', '.join(known)}")


def _best(candidates: Iterable[Format], template: str, control: Collection[str]) -> Format | None:
    signs = sorted(
        ((sign, format) for format in candidates for sign in format.detect), key=lambda s: -len(s[0])
    )
    for evidence in (template, " ".join(control)):
        for patterns, format in signs:
            if all(re.search(pattern, evidence) for pattern in patterns):
                return format
    return None
