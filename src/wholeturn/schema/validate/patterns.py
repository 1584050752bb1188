"""Matching a `pattern`, where giving up is never taken for an answer.

jsonschema-rs backtracks for look-around and back-references, and calls a text that reaches its limit a
mismatch. That would refuse a long valid string, and under `not` accept an invalid one.
"""

from contextlib import suppress

import jsonschema_rs

from wholeturn.core.errors import TooSlow
from wholeturn.core.fuel import OutOfFuel
from wholeturn.core.tenancy import cache_per_tenant
from wholeturn.regex import tree, writer
from wholeturn.regex.automaton import Automaton
from wholeturn.regex.parser import parse
from wholeturn.schema.read.graph import DOT_ALL

_LEAST_BACKTRACKS, _BACKTRACKS_PER_CHAR = 1 << 17, 16
_SIZE_LIMIT_BYTES = 64 << 20


class Undecided(TooSlow):
    """No verdict is to be had, so the request ends."""


def regex_options(backtracks: int = _LEAST_BACKTRACKS) -> jsonschema_rs.FancyRegexOptions:
    return jsonschema_rs.FancyRegexOptions(backtrack_limit=backtracks, size_limit=_SIZE_LIMIT_BYTES)


@cache_per_tenant(maxsize=512)
def _validator(pattern: str, backtracks: int) -> jsonschema_rs.Validator:
    return jsonschema_rs.Draft202012Validator({"pattern": pattern}, pattern_options=regex_options(backtracks))


@cache_per_tenant(maxsize=512)
def readable(pattern: str) -> str:
    """The pattern, spelled anew if the validator cannot read it as written."""
    with suppress(ValueError):
        if not DOT_ALL.search(pattern):
            _validator(pattern, _LEAST_BACKTRACKS)
            return pattern
    whole = writer.anywhere(parse(pattern))
    return f"^{writer.write(whole)}$".replace("(?s:.)", r"[\s\S]") if writer.is_plain(whole) else pattern


@cache_per_tenant(maxsize=512)
def backtracks(pattern: str) -> bool:
    return not writer.is_plain(writer.anywhere(parse(pattern)))


@cache_per_tenant(maxsize=512)
def stays_matched(pattern: str) -> bool:
    """Whether a text that holds a match still does whatever is added to it."""
    parts = tree.walk(parse(pattern))
    return not any(
        isinstance(p, tree.Ahead) or (isinstance(p, tree.Anchor) and "start" not in p.kind) for p in parts
    )


def matches(pattern: str, text: str) -> bool:
    """Raises Undecided."""
    if not backtracks(pattern):
        return _validator(readable(pattern), _LEAST_BACKTRACKS).is_valid(text)
    allowed = max(_LEAST_BACKTRACKS, 1 << (_BACKTRACKS_PER_CHAR * len(text)).bit_length())
    validator = _validator(readable(pattern), allowed)
    try:
        validator.validate(text)
    except jsonschema_rs.ValidationError as error:
        if isinstance(error.kind, jsonschema_rs.ValidationErrorKind.Pattern):
            return False
        with suppress(OutOfFuel, RecursionError):
            if (automaton := Automaton([writer.anywhere(parse(pattern))])).exact:
                return automaton.matches(text)
        raise Undecided(
            f"The pattern {pattern[:80]!r} needs too much backtracking on a string of {len(text)} "
            "characters: simplify it, or give the string a maxLength"
        ) from None
    return True
