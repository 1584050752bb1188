"""What a place in a schema allows, in words for the model and for the caller."""

import json
from fractions import Fraction

from wholeturn.schema.read.shapes import Numbers, Shape, Strings, Values, plain
from wholeturn.schema.track.misfits import Misfit

_MAX_SHOWN_CHARS = 600  # of an enum or a pattern
# With letters in place of digits, since a model would copy an example.
_FORMATS = {
    "date": "a date in the form YYYY-MM-DD",
    "time": "a time in the form HH:MM:SS, with a time zone such as Z",
    "date-time": "a date and time in the form YYYY-MM-DDTHH:MM:SS, with a time zone such as Z",
}


def rule_of(misfit: Misfit) -> str:
    """Such as "must be an integer of at most 100". With no shapes, only the rest of the value is at fault."""
    if surplus := misfit.surplus:
        return (
            "must not repeat an item"
            if surplus.is_repeat
            else f"must not come after item {len(surplus.items)}, the last that the list may hold"
        )
    options = dict.fromkeys(map(_described, misfit.shapes))
    return f"must be {' or '.join(options)}" if options else "must go with the other values"


def _described(shape: Shape) -> str:
    match shape:
        case Values(values=[only]):
            return _clipped(json.dumps(only, ensure_ascii=False))
        case Values():
            return "one of " + _clipped(json.dumps(shape.values, ensure_ascii=False)[1:-1])
        case Numbers():
            return _numbers(shape)
        case Strings():
            return _strings(shape)
    return f"an {shape.kind}"


def _numbers(shape: Numbers) -> str:
    def bound(words: str, number: Fraction | None) -> list[str]:
        return [] if number is None else [f"{words} {plain(number)}"]

    limits = bound("more than" if shape.low_open else "at least", shape.low)
    limits += bound("less than" if shape.high_open else "at most", shape.high)
    limits += bound("a multiple of", None if shape.step == 1 else shape.step)
    noun = "an integer" if shape.step and shape.step.denominator == 1 else "a number"
    return f"{noun} that is {' and '.join(limits)}" if limits else noun


def _strings(shape: Strings) -> str:
    nouns = [_FORMATS.get(name, f"a string in the format {name}") for name in shape.formats]
    nouns += ["a passage of the conversation"] if shape.quote else []
    limits = [f"matches {_clipped(pattern)}" for pattern in shape.patterns]
    limits += [f"does not match {_clipped(pattern)}" for pattern in shape.not_patterns]
    limits += [f"is not {_clipped(', '.join(sorted(shape.not_values)))}"] if shape.not_values else []
    limits += [f"has at least {shape.least} characters"] if shape.least else []
    limits += [] if shape.most is None else [f"has at most {shape.most} characters"]
    noun = " and ".join(nouns) or "a string"
    return f"{noun} that {' and '.join(limits)}" if limits else noun


def _clipped(text: str) -> str:
    return text if len(text) <= _MAX_SHOWN_CHARS else text[:_MAX_SHOWN_CHARS] + "…"
