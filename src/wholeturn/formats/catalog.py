"""The built-in families, and how one is chosen for a model."""

import logging
import re
from collections.abc import Collection, Iterable
from functools import cache
from pathlib import Path

from wholeturn.core.errors import SetupError
from wholeturn.formats.description import Format, read_format

logger = logging.getLogger(__name__)
_FOLDER = Path(__file__).with_name("families")


@cache
def families() -> dict[str, Format]:
    return {file.stem: read_format(file) for file in sorted(_FOLDER.glob("*.toml"))}


def unsupported_family(template: str) -> str | None:
    """The name of a family that we recognise but cannot spell."""
    lines = (_FOLDER / "unsupported.txt").read_text(encoding="utf-8").splitlines()
    signs = (line.split("\t") for line in lines if not line.startswith("#"))
    return next((name for sign, name in signs if sign in template), None)


def choose_format(
    template: str,
    control: Collection[str],
    tool_parser: str | None = None,
    reasoning_parser: str | None = None,
) -> Format:
    """The family that the operator named, or else the one that the template or the vocabulary shows."""
    chosen = _named(tool_parser, template, control) if tool_parser else _detected(template, control)
    if reasoning_parser:
        return _with_reasoning(chosen, reasoning_parser)
    if chosen.reasoning and chosen is families().get(chosen.name):
        # Families share a description with their non-thinking members.
        opener = next(marker for marker in chosen.markers if marker in chosen.reasoning.open[0])
        if opener not in template and opener not in control:
            return chosen.model_copy(update={"reasoning": None})
    return chosen


def _detected(template: str, control: Collection[str]) -> Format:
    if name := unsupported_family(template):
        logger.warning("%s's own call format is not supported: using the generic format", name)
    elif found := _best(families().values(), template, control):
        return found
    else:
        logger.info("The chat template shows no known family: using the generic format")
    return families()["generic"]


def _named(name: str, template: str, control: Collection[str]) -> Format:
    if name.lower().endswith(".toml"):
        return read_format(Path(name).expanduser())
    named = [format for format in families().values() if name == format.name or name in format.parsers]
    if not named:
        known = sorted({alias for format in families().values() for alias in (format.name, *format.parsers)})
        raise SetupError(
            f"unknown tool call parser {name!r}: give a .toml file, or one of {', '.join(known)}"
        )
    return _best(named, template, control) or families().get(name, named[0])


def _best(candidates: Iterable[Format], template: str, control: Collection[str]) -> Format | None:
    signs = sorted(
        ((sign, format) for format in candidates for sign in format.detect), key=lambda s: -len(s[0])
    )
    for evidence in (template, " ".join(control)):
        for patterns, format in signs:
            if all(re.search(pattern, evidence) for pattern in patterns):
                return format
    return None


def _with_reasoning(format: Format, parser: str) -> Format:
    for donor in (format, *families().values()):
        if donor.reasoning and parser in donor.reasoning.parsers:
            markup = "".join(donor.reasoning.open + donor.reasoning.close)
            markers = format.markers + tuple(marker for marker in donor.markers if marker in markup)
            return format.model_copy(update={"reasoning": donor.reasoning, "markers": markers})
    known = sorted(
        {name for donor in families().values() if donor.reasoning for name in donor.reasoning.parsers}
    )
    raise SetupError(f"unknown reasoning parser {parser!r}: give one of {', '.join(known)}")
