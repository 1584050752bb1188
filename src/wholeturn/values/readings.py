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
from wholeturn.schema.walk import steps_of
from wholeturn.values.moments import DATE, left_out_of, moments_of
from wholeturn.values.numerals import digits_of, quantity_of
from wholeturn.values.passages import Passages
from wholeturn.values.units import currencies_in, needs_conversion, unit_named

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
_PHONE_DIGITS = 7
_RANGE_OR_FRACTION = re.compile(r"([0-9]+) ?- ?([1-9][0-9]*)|[0-9]+ ?/ ?[0-9]{1,3}")
_VERSION_OR_ADDRESS = re.compile(r"[0-9]+(?:\.[0-9]{1,3}){2,3}")
_KEY_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+")
_WINDOWS_PATH = re.compile(r"[A-Za-z]:\\|\.{1,2}\\")
_CONTROL_ESCAPES = str.maketrans({char: quote(char)[1:-1] for char in "\b\f\n\r\t"})


def respelling(misfit: Misfit, passages: Passages, *, was_told: bool) -> str | None:
    """JSON that fits and means the same, if there is one reading.

    A unit or a time of day is dropped only once the model `was_told`, since it may have to convert it.
    """
    if not misfit.whole or len(misfit.text) > _MAX_READ_CHARS:
        return None
    spellings = _spellings(misfit, passages, was_told) if misfit.meant is not None else iter(())
    return next((spelling for spelling in spellings if misfit.fits(json.loads(spelling))), None)


def means_absent(meant: object) -> bool:
    """Whether the model says that there is no value."""
    return meant is None or (isinstance(meant, str) and _ABSENT.fullmatch(meant.strip().lower()) is not None)


def key_word(pointer: str) -> str:
    """The last word of the innermost key, which says what a value is: "mg" for `/doses/0/dailyMg`."""
    words = _KEY_WORD.findall(" ".join(steps_of(pointer)))
    return words[-1].lower() if words else ""


def literal_escapes(text: str, passages: Passages) -> str:
    """For a string in which the model left a backslash unescaped: the escapes that it did not mean either.

    In `C:\\Music\\new` that is all of them. Elsewhere `\\n` is a line break, but `\\b` is never a backspace.
    """
    literal = text.translate(_CONTROL_ESCAPES)
    return "bfnrt" if _WINDOWS_PATH.match(literal) or passages.passage(literal) else "bf"


def _spellings(misfit: Misfit, passages: Passages, was_told: bool) -> Iterator[str]:
    text = misfit.text.strip()
    if re.match("0[0-9]", text):  # a code, which keeps its zeros if it can
        yield quote(text)
    if isinstance(misfit.meant, str):
        yield from _numbers(misfit, passages, was_told)
    yield quote(text)
    if isinstance(misfit.meant, float) and misfit.meant.is_integer():
        yield str(int(Decimal(text)))
    yield from _listed(text, misfit.shapes)
    if word := _BOOLEANS.get(text.lower()):
        yield word
    if text.isalpha() or len(text) == 1:
        yield from _currencies(misfit, was_told)
    half_of_day, _ = left_out_of(text, passages.recent)
    moments = moments_of(text + half_of_day)
    if len(moments) == 1:
        yield from map(quote, moments[0].spellings())
        if was_told and moments[0].day:
            yield quote(moments[0].day.isoformat())
    if not (moments or DATE.search(text)):
        yield from _codes(text, misfit.shapes)


def _numbers(misfit: Misfit, passages: Passages, was_told: bool) -> Iterator[str]:
    """Other words beside a number may change it, so only a unit is dropped, and only the key's own."""
    numbers, words, scale = quantity_of(misfit.text)
    unit, wanted = unit_named(words), unit_named(key_word(misfit.pointer))
    is_bare = not words or (was_told and unit and scale == 1 and not needs_conversion(unit, wanted))
    if is_bare and not (len(numbers) > 1 and passages.has_decimal_commas):
        yield from (f"{number:f}" for number in numbers[:1])


def _currencies(misfit: Misfit, was_told: bool) -> Iterator[str]:
    """`£` has one reading. `$` has one only among the schema's codes, so the model is asked first."""
    codes = currencies_in(misfit.text)
    fitting = [code for code in codes if misfit.fits(code)]
    fitting += [json.loads(member) for code in codes for member in _listed(code, misfit.shapes)]
    if len({*fitting}) == 1 and (was_told or len(codes) == 1):
        yield quote(fitting[0])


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
    if not digits_of(text) or _has_meaningful_separators(text):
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


def _has_meaningful_separators(text: str) -> bool:
    if found := _RANGE_OR_FRACTION.fullmatch(text):
        return not found[1] or int(found[1]) < int(found[2])
    return bool(_DECIMAL.fullmatch(text) or _VERSION_OR_ADDRESS.fullmatch(text))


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
