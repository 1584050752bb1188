"""Other spellings of a value that does not fit its schema. A *reading* never changes what the value means."""

import json
import re
from collections.abc import Iterator, Sequence
from decimal import Decimal

from wholeturn.core.fuel import OutOfFuel
from wholeturn.core.json_text import quote
from wholeturn.schema.complete.scalars import automaton_of
from wholeturn.schema.read.shapes import Shape, Strings, Values
from wholeturn.schema.track.misfits import Misfit
from wholeturn.values.moments import DATE, moments_of
from wholeturn.values.numerals import digits_of, numbers_of, quantities_of, scale_of
from wholeturn.values.passages import Passages

_MAX_READ_CHARS = 256
_BOOLEANS = {"true": "true", "yes": "true", "1": "true", "false": "false", "no": "false", "0": "false"}
_ABSENT = re.compile(
    r"|null|none|nil|n/a|unknown|unspecified|not (?:specified|given|provided|mentioned|stated|available)"
)
_BETWEEN_WORDS = re.compile(r"(?<=[^\W\d_])[\s_-]+(?=\w)|(?<=\d)[\s_-]+(?=[^\W\d_])")
_SEPARATORS = re.compile(r"(?<=[\w)])[\s./-]+(?=[\w(])|[()]")
_DECIMAL = re.compile(r"[^\w]*[0-9]+[.,][0-9]+[^0-9]*")
_GROUPINGS = ("", "-", " ", "(", ") ", ")")  # never a point or a colon, which would change a number
_FIXED_PREFIX = re.compile(r"\^([A-Za-z#_-]+)(?![*?{A-Za-z#_-])[^|]*\Z")  # of a pattern
_PHONE_DIGITS = 7  # fewer, as in 12-15 or 1/2, may be a range or a fraction
_WINDOWS_PATH = re.compile(r"[A-Za-z]:\\|\.{1,2}\\")
_CONTROL_ESCAPES = str.maketrans({char: quote(char)[1:-1] for char in "\b\f\n\r\t"})


def respelling(misfit: Misfit, passages: Passages, *, drop_units: bool = False) -> str | None:
    """JSON that fits and means the same, if there is one reading.

    A unit or a currency is dropped only on request, since the model may have to convert it.
    """
    if not misfit.whole or len(misfit.text) > _MAX_READ_CHARS:
        return None
    spellings = _spellings(misfit, passages, drop_units) if misfit.meant is not None else iter(())
    return next((spelling for spelling in spellings if misfit.fits(json.loads(spelling))), None)


def means_absent(meant: object) -> bool:
    """Whether the model says that there is no value."""
    return meant is None or (isinstance(meant, str) and _ABSENT.fullmatch(meant.strip().lower()) is not None)


def literal_escapes(text: str, passages: Passages) -> str:
    """For a string in which the model left a backslash unescaped: the escapes that it did not mean either.

    In `C:\\Music\\new` that is all of them. Elsewhere `\\n` is a line break, but `\\b` is never a backspace.
    """
    literal = text.translate(_CONTROL_ESCAPES)
    return "bfnrt" if _WINDOWS_PATH.match(literal) or passages.passage(literal) else "bf"


def _spellings(misfit: Misfit, passages: Passages, drop_units: bool) -> Iterator[str]:
    text = misfit.text.strip()
    numbers = quantities_of(text) if drop_units and scale_of(text) == 1 else numbers_of(text)
    if len(numbers) > 1 and passages.has_decimal_commas:
        numbers = []
    if re.match("0[0-9]", text):  # a code, which keeps its zeros if it can
        yield quote(text)
    if isinstance(misfit.meant, str):
        yield from map(_number, numbers[:1])
    yield quote(text)
    if isinstance(misfit.meant, float) and misfit.meant.is_integer():
        yield str(int(Decimal(text)))
    yield from _listed(text, misfit.shapes)
    if word := _BOOLEANS.get(text.lower()):
        yield word
    moments = moments_of(text)
    if len(moments) == 1:
        yield from map(quote, moments[0].spellings())
    if not (moments or DATE.search(text)):
        yield from _codes(text, misfit.shapes)


def _number(number: Decimal) -> str:
    return str(int(number)) if number.as_tuple().exponent == 0 else f"{number:f}"


def _listed(text: str, shapes: Sequence[Shape]) -> Iterator[str]:
    """The one member of an enum that differs only in case, or in what stands between its words."""

    def plain(word: str) -> str:
        return _BETWEEN_WORDS.sub("", word.strip()).casefold()

    members = {v for shape in shapes if isinstance(shape, Values) for v in shape.values if isinstance(v, str)}
    wanted = plain(text)
    if len(alike := [member for member in members if plain(member) == wanted]) == 1:
        yield quote(alike[0])


def _codes(text: str, shapes: Sequence[Shape]) -> Iterator[str]:
    """The same letters and digits, in one case and with other separators or none."""
    patterned = [each for each in shapes if isinstance(each, Strings) and (each.patterns or each.formats)]
    if patterned:
        yield from map(quote, (text.upper(), text.lower()))
    if not digits_of(text) or _DECIMAL.fullmatch(text):
        return
    bare = _SEPARATORS.sub("", text)
    if bare == digits_of(text) and len(bare) >= _PHONE_DIGITS and not bare.startswith("0"):
        yield bare
    for shape in patterned:
        for cased in dict.fromkeys((bare, bare.upper(), bare.lower())):
            yield quote(cased)
            yield quote(_grouped(cased, shape))
        if text == digits_of(text) and (prefix := _FIXED_PREFIX.match(next(iter(shape.patterns), ""))):
            yield quote(prefix[1] + text)


def _grouped(bare: str, shape: Strings) -> str:
    """With a separator wherever the shape takes no other character."""
    follow, text = automaton_of(shape).follow, ""
    try:
        for char in bare:
            longer = (text + separator + char for separator in _GROUPINGS)
            text = next(each for each in longer if follow(each)[1] == len(each))
    except (StopIteration, OutOfFuel):
        return bare
    return text
