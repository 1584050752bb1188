"""Which values are facts, and whether a second try is the same fact.

A *fact* is a value that the model copied from the conversation, or a number, a date or a code that it keeps
after being told that it does not fit. A fact may be respelt, but never replaced. Any other value is the
model's to choose again: a label, prose, or something that it made up.
"""

import re
from collections import Counter
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from wholeturn.schema.read.shapes import Strings, Values
from wholeturn.schema.track.misfits import Misfit
from wholeturn.values.moments import DATE, moments_of, parts_of
from wholeturn.values.numerals import NUMERAL, digits_of, numbers_of, quantities_of, scale_of
from wholeturn.values.passages import Passages, TextRange
from wholeturn.values.readings import means_absent

_FACT_WORDS = 6  # more are prose
# A short value stands in any long history by chance. By its length, how near the end it must stand to count.
_RECENT_CHARS = {1: 300, 2: 10_000}
_TIME_FORMATS = {"date", "time", "date-time"}
_CATCH_ALLS = {"other", "others", "unknown", "none", "misc", "miscellaneous", "general", "n/a"}
_IDENTIFIER = re.compile(r"[0-9@]|\w[./_]\w")
_SERIAL_NUMBER = re.compile(r"[0-9]{5,}")  # it marks an identifier as copied, whatever stands around it
_CODE = re.compile(r"[A-Z]{1,4}|\S*[0-9]\S*")
_CAPITALS = re.compile(r"[A-Z]{2,4}")
_NAME = re.compile(r"[^\W\d_]+(?:[ '-][^\W\d_]+)*")
_IN_SENTENCE = re.compile(r"[^\W\d_],? \Z")


def is_copied(misfit: Misfit, passages: Passages) -> bool:
    """Whether the model took the value from the conversation, and it is short enough to be a fact."""
    return _origin(misfit, passages) is not None


def must_decline(first: Misfit, second: Misfit, passages: Passages) -> bool:
    """The model was told why `first` does not fit, and `second` fits no better."""
    if is_copied(first, passages):
        return True
    is_kept = first.meant == second.meant and first.whole and second.whole
    if _chooses_label(first):
        return is_kept and _is_unlisted_code(first)
    if is_copied(second, passages):
        return True
    is_date = bool(DATE.search(first.text) or moments_of(first.text))
    return is_kept and (first.meant is None or is_date or bool(_holds_number(first) and _quantities(first)))


def is_same_fact(first: Misfit, second: Any, passages: Passages) -> bool:
    """Whether the valid `second` may stand for `first`, which was copied. None also stands for no value."""
    text = first.text
    if _chooses_label(first):
        is_named = second in text.split() or _same_characters(text, second)
        return is_named or not _is_name_or_code(first, passages)
    if _holds_number(first) and (digits_of(text) or _quantities(first)):
        return _same_number(first, second, passages)
    if isinstance(second, str) and digits_of(text) and (_holds_moment(first) or moments_of(second)):
        # A model that has put something else in a date's place may put the conversation's date there.
        is_misplaced = len(parts_of(text)) == 1 and text != digits_of(text) and not moments_of(text)
        dated = DATE.search(text) if not moments_of(text) else None
        return _same_moment(dated[0] if dated else text, second) or (
            is_misplaced and passages.find(second) is not None
        )
    if isinstance(second, str) and "." in second and numbers_of(text) and numbers_of(second):
        return numbers_of(second)[0] in numbers_of(text)
    if _IDENTIFIER.search(text):
        return _same_characters(text, second)
    # A word may be put into the schema's terms, as "California" into "CA", but it may not be cut or dropped.
    is_shorter = isinstance(second, str) and (second.strip() in text or _only_too_long(first))
    return second is not None and not is_shorter


def _origin(misfit: Misfit, passages: Passages) -> TextRange | None:
    if means_absent(misfit.meant) or _is_free(misfit):
        return None
    places = ((core, passages.find(core)) for core in _cores(misfit))
    return next((span for core, span in places if span and _is_recent(core, span, passages)), None)


def _cores(misfit: Misfit) -> Iterator[Any]:
    """The value, and those parts of it that are of its place's kind, such as the number in "1000 mg"."""
    text = misfit.text
    if len(text.split()) <= _FACT_WORDS:
        yield misfit.meant
        yield from _quantities(misfit)
        yield from _SERIAL_NUMBER.findall(text)
    if _holds_number(misfit):
        yield from (number for number in _numerals(text) if len(str(number)) > 1)  # not the 1 of "course 1"
    if _holds_moment(misfit):
        yield from DATE.findall(text)


def _is_recent(value: Any, span: TextRange, passages: Passages) -> bool:
    reach = _RECENT_CHARS.get(min(len(str(value)), span.end - span.start))
    return reach is None or passages.chars_after(span) <= reach


def _numerals(text: str) -> list[Decimal]:
    return [number for numeral in NUMERAL.findall(text) for number in numbers_of(numeral)]


def _is_free(misfit: Misfit) -> bool:
    """Whether the place can take any meaning in other words: it wants a yes, a catch-all, or longer text."""
    if all(shape.kind in ("boolean", "null") for shape in misfit.shapes):
        return bool(misfit.shapes)
    if not _CATCH_ALLS.isdisjoint(str(member).lower() for member in _members(misfit)):
        return True
    is_short = any(isinstance(shape, Strings) and len(misfit.text) < shape.least for shape in misfit.shapes)
    return is_short and not _IDENTIFIER.search(misfit.text)


def _members(misfit: Misfit) -> list[Any]:
    listed = (shape for shape in misfit.shapes if isinstance(shape, Values) and shape.kind != "null")
    return [member for shape in listed for member in shape.values]


def _chooses_label(misfit: Misfit) -> bool:
    shapes = misfit.shapes
    return bool(shapes) and all(isinstance(each, Values) and each.kind != "number" for each in shapes)


def _holds_number(misfit: Misfit) -> bool:
    kinds = {shape.kind for shape in misfit.shapes}
    return "number" in kinds or not (kinds or isinstance(misfit.meant, str))


def _holds_moment(misfit: Misfit) -> bool:
    return any(isinstance(each, Strings) and _TIME_FORMATS & {*each.formats} for each in misfit.shapes)


def _only_too_long(misfit: Misfit) -> bool:
    return all(
        isinstance(shape, Strings) and not (shape.patterns or shape.formats) and shape.most is not None
        for shape in misfit.shapes
        if shape.kind != "null"
    )


def _is_unlisted_code(misfit: Misfit) -> bool:
    """Whether the value and the enum's members are capitals of one length, as JPY and EUR are."""
    words = [misfit.text, *map(str, _members(misfit))]
    return all(_CAPITALS.fullmatch(word) and len(word) == len(misfit.text) for word in words)


def _is_name_or_code(misfit: Misfit, passages: Passages) -> bool:
    """Whether the value is one more of the enum's own kind, as CHF is beside EUR, and Dave beside Ann."""
    words = [misfit.text, *map(str, _members(misfit))]
    if all(map(_CODE.fullmatch, words[1:])) and any(map(_CODE.fullmatch, misfit.text.split())):
        return True
    span = _origin(misfit, passages)
    if span is None or not all(_NAME.fullmatch(word) and word[0].isupper() for word in words):
        return False
    # Only a name has a capital inside a sentence.
    is_capital = passages.texts[span.text][span.start].isupper()
    return is_capital and _IN_SENTENCE.search(passages.around(span, 3)[0]) is not None


def _quantities(misfit: Misfit) -> list[Decimal]:
    is_number = not isinstance(misfit.meant, str | bool | None)
    return quantities_of(misfit.text) or ([Decimal(repr(misfit.meant))] if is_number else [])


def _same_number(first: Misfit, second: Any, passages: Passages) -> bool:
    if isinstance(second, str | bool | None | list | dict):
        return _same_characters(first.text, second)
    number, meant = Decimal(repr(second)), _quantities(first)
    is_only_digits = digits_of(first.text) == digits_of(repr(second))
    if number in meant or (not meant and (is_only_digits or number in _numerals(first.text))):
        return True
    span = _origin(first, passages)
    after = passages.around(span, 16)[1] if span else ""
    if re.search(r"%|per ?cent", first.text + after[:9]) and 100 * number in meant:
        return True
    if (scale := max(scale_of(first.text), scale_of(first.text + re.split(r"[0-9]", after)[0]))) > 1:
        return number / scale in meant
    # If its bare number would fit, the schema is not what changed it: the model has converted a unit.
    has_unit = isinstance(first.meant, str) and not numbers_of(first.meant)
    return has_unit and any(first.fits(float(each)) for each in meant)


def _same_moment(first: str, second: str) -> bool:
    """The model may choose between two readings, and add or drop a part. It may change none."""
    ours, theirs = moments_of(first), moments_of(second)
    if ours and theirs:
        return any(
            all(a == b or not (a and b) for a, b in zip(one, other, strict=True))
            and ((one.day and other.day) or (one.clock and other.clock))
            for one in ours
            for other in theirs
        )
    said = parts_of(second)
    said += [part % 100 for part in said if part > 1000] + [part - 12 for part in said if 12 < part < 24]
    return not Counter(parts_of(first)) - Counter(said)


def _same_characters(first: str, second: Any) -> bool:
    """Letters may be put before or after an identifier, as in ORD-4821 for 4821. No digit may change."""
    if isinstance(second, bool | None | list | dict):
        return False
    ours, theirs = (re.sub(r"[\W_]", "", text).casefold() for text in (first, str(second)))
    is_affixed = theirs.endswith(ours) or (bool(digits_of(ours)) and (ours in theirs or theirs in ours))
    return digits_of(ours) == digits_of(theirs) and is_affixed
