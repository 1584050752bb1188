"""Which values are facts, and whether a second try is the same fact.

A *fact* is a value that the conversation gives, or a number, a date or a code that the model keeps after
being told that it does not fit. A fact may be respelt, but never replaced. Any other value is the model's
to choose again: a label, prose, or something that it made up.
"""

import re
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from wholeturn.schema.read.shapes import Strings, Values
from wholeturn.schema.track.misfits import Misfit
from wholeturn.values.moments import DATE, is_same_moment, left_out_of, moments_of, month_named, parts_of
from wholeturn.values.numerals import (
    digits_of,
    numbers_in,
    numbers_in_other_languages,
    quantity_of,
)
from wholeturn.values.passages import UNSPACED, Passages, TextRange
from wholeturn.values.readings import key_word, means_absent
from wholeturn.values.units import (
    Measure,
    currencies_in,
    is_currency_code,
    is_other_unit,
    measures_in,
    needs_conversion,
    unit_named,
)

_PROSE_WORDS, _PROSE_LOWER_CASE_WORDS = 17, 4  # a name, a title or an address has fewer
_PROSE_CHARS = 20  # a `minLength` from here on asks for sentences, and a lower one checks a name
# A short value stands in any long history by chance. By its length, how near the end it must stand to count.
_RECENT_CHARS = {1: 300, 2: 10_000}
_STEM_CHARS = 4  # that two spellings of a word share, as "canceled" and "cancelled" do
_ROUNDING = 0.01  # of a converted unit
_CATCH_ALLS = {"other", "others", "unknown", "none", "misc", "miscellaneous", "general", "n/a"}
# Keys that ask for the model's own judgement or words, whatever it first borrows from the text.
_JUDGEMENT = re.compile(
    r"(?:sentiment|mood|tone|emotion|polarity|label|classification|category|categorie|intent|topic|tag"
    r"|verdict|summary|headline|reason|reasoning|explanation)s?"
)
_IDENTIFIER = re.compile(r"[0-9@]|\w[._]\w|[/\\]\w|\A[A-Z]{3,4}\Z")
# It marks an identifier as copied, whatever stands around it: a long number, or a word's only one.
_SERIAL_NUMBER = re.compile(r"\A[^0-9\s]*([0-9]{3,})[^0-9\s]*\Z|([0-9]{5,})")
_SHORT_CODE = re.compile(r"[A-Z]{2,4}|[a-z]{2,3}")
_CODE = re.compile(r"[A-Z]{1,4}[+#-]{0,3}|\S*(?:[0-9@]|\w[./]\w)\S*")
_SIGNS = re.compile(r"[+#-]*\Z")  # which tell AB+ from AB-, and C++ from C
_NAME = re.compile(r"[^\W\d_]+(?:[ '-][^\W\d_]+)*")
_IN_SENTENCE = re.compile(r"[^\W\d_],? \Z")
_WHOLE_FIELD = re.compile(r": (?:[.,;\n]|\Z)")  # the text around "Dave" in "To: Dave."


def is_fact(misfit: Misfit, passages: Passages) -> bool:
    """Whether the conversation gives the value, in these words or in another unit or language."""
    if misfit.surplus:
        return not misfit.surplus.is_repeat and passages.lists([*misfit.surplus.items, misfit.meant])
    if means_absent(misfit.meant) or _is_free(misfit):
        return False
    if _origin(misfit, passages):
        return True
    if _holds_number(misfit) and (numbers := _numbers(misfit)):
        is_in_words = not {*numbers}.isdisjoint(numbers_in_other_languages(passages.recent))
        return is_in_words or bool(_measures(misfit, passages))
    return is_currency_code(misfit.text) and misfit.text.upper() in currencies_in(passages.recent)


def must_decline(first: Misfit, second: Misfit, passages: Passages) -> bool:
    """The model was told why `first` does not fit, and `second` fits no better."""
    if any(map(_is_catch_all, _members(first))):
        return False
    if is_fact(first, passages):
        return True
    is_kept = first.meant == second.meant and first.whole and second.whole
    if _chooses_label(first):
        return is_kept and first.text.isupper() and _is_unlisted_code(first)
    if is_fact(second, passages):
        return True
    is_date = bool(DATE.search(first.text) or moments_of(first.text))
    return is_kept and (first.meant is None or is_date or bool(_holds_number(first) and _numbers(first)))


def may_replace(first: Misfit, second: Any, passages: Passages) -> bool:
    """Whether the valid `second` may stand for `first`. None also stands for no value."""
    if means_absent(first.meant):
        return not _is_invented(first, second, passages)
    if not is_fact(first, passages):
        return True
    text = first.text
    if _chooses_label(first):
        return _is_same_label(first, second, passages)
    if _holds_number(first) and (digits_of(text) or _numbers(first)):
        return _is_same_number(first, second, passages)
    if isinstance(second, str) and digits_of(text):
        if _holds_moment(first) or moments_of(second) or moments_of(text) or month_named(text):
            return _is_same_date(text, second, passages)
        if _has_format(first, "duration"):
            return numbers_in(second) == numbers_in(text)
        if "." in text + second and (numbers := _bare_numbers(second)) and _bare_numbers(text):
            return numbers[0] in _bare_numbers(text)
    if _IDENTIFIER.search(text):
        return _has_same_characters(text, second)
    if not isinstance(second, str):
        return second is not None
    if _has_only_its_length_wrong(first):  # it may gain words, but is not cut or padded
        return " " in second.strip() and Passages([second]).passage(text) is not None
    # A word may be put into the schema's terms, as "California" into "CA", but it may not be cut.
    return second.strip() not in text


# Where a value comes from


def _origin(misfit: Misfit, passages: Passages) -> TextRange | None:
    if not (misfit.whole or _is_prose(misfit.text)) and (span := passages.passage(misfit.text, is_cut=True)):
        return span
    places = ((core, passages.find(core)) for core in _cores(misfit))
    return next((span for core, span in places if span and _is_recent(core, span, passages)), None)


def _cores(misfit: Misfit) -> Iterator[Any]:
    """The value, and those parts of it that are of its place's kind, such as the number in "1000 mg"."""
    text = misfit.text
    if not _is_prose(text):
        yield misfit.meant
    if not _has_only_its_length_wrong(misfit):
        yield from _numbers(misfit)
        yield from map("".join, _SERIAL_NUMBER.findall(text))
    if _holds_number(misfit):
        yield from (number for number in numbers_in(text) if len(str(number)) > 1)  # not the 1 of "course 1"
    if _holds_moment(misfit):
        yield from DATE.findall(text)


def _is_recent(value: Any, span: TextRange, passages: Passages) -> bool:
    reach = _RECENT_CHARS.get(min(len(str(value)), span.end - span.start))
    return reach is None or passages.chars_after(span) <= reach


def _is_prose(text: str) -> bool:
    """In a script without spaces, two characters count as a word."""
    words = text.split()
    lower_case = sum(word[0].isalpha() and not word[0].isupper() for word in words)
    return (
        len(words) >= _PROSE_WORDS
        or max(lower_case, len(UNSPACED.findall(text)) // 2) >= _PROSE_LOWER_CASE_WORDS
    )


def _numbers(misfit: Misfit) -> list[Decimal]:
    is_number = not isinstance(misfit.meant, str | bool | None)
    return quantity_of(misfit.text).numbers or ([Decimal(repr(misfit.meant))] if is_number else [])


def _bare_numbers(text: str) -> list[Decimal]:
    """Of a text such as `$12.50`, which has no word beside its number."""
    return [] if any(map(str.isalpha, text)) else quantity_of(text).numbers


def _measures(misfit: Misfit, passages: Passages) -> list[Measure]:
    """Those of the conversation that the value repeats, or converts to another unit."""
    span, numbers = _origin(misfit, passages), _numbers(misfit)
    context = misfit.text.join(passages.around(span, 16)) if span else passages.recent
    return [
        measure
        for measure in (*measures_in(misfit.text), *measures_in(context))
        if (measure.number in numbers if span else any(map(measure.converts_to, numbers)))
    ]


# What its place holds


def _is_free(misfit: Misfit) -> bool:
    """Whether the place can take any meaning in other words: it wants a yes, a judgement, or longer text."""
    if misfit.shapes and all(shape.kind in ("boolean", "null") for shape in misfit.shapes):
        return True
    is_judgement = bool(_JUDGEMENT.fullmatch(key_word(misfit.pointer))) and not _CODE.fullmatch(misfit.text)
    if is_judgement and (_chooses_label(misfit) or _has_only_its_length_wrong(misfit)):
        return True
    least = max((shape.least for shape in misfit.shapes if isinstance(shape, Strings)), default=0)
    wants_more = len(misfit.text) < least and (least >= _PROSE_CHARS or is_judgement)
    return wants_more and not _IDENTIFIER.search(misfit.text)


def _members(misfit: Misfit) -> list[str]:
    listed = (shape for shape in misfit.shapes if isinstance(shape, Values) and shape.kind != "null")
    return [str(member) for shape in listed for member in shape.values]


def _labels(misfit: Misfit) -> list[str]:
    return [member for member in _members(misfit) if not _is_catch_all(member)]


def _chooses_label(misfit: Misfit) -> bool:
    shapes = misfit.shapes
    return bool(shapes) and all(isinstance(each, Values) and each.kind != "number" for each in shapes)


def _holds_number(misfit: Misfit) -> bool:
    kinds = {shape.kind for shape in misfit.shapes}
    return "number" in kinds or not (kinds or isinstance(misfit.meant, str))


def _holds_moment(misfit: Misfit) -> bool:
    return _has_format(misfit, "date", "time", "date-time")


def _has_format(misfit: Misfit, *names: str) -> bool:
    return any(isinstance(each, Strings) and {*names} & {*each.formats} for each in misfit.shapes)


def _has_only_its_length_wrong(misfit: Misfit) -> bool:
    return bool(misfit.shapes) and all(
        isinstance(shape, Strings) and not (shape.patterns or shape.formats or shape.quote)
        for shape in misfit.shapes
        if shape.kind != "null"
    )


# Second tries


def _is_invented(first: Misfit, second: Any, passages: Passages) -> bool:
    """The model had no value, and now has a number, a date or an identifier that the conversation lacks."""
    if means_absent(second) or isinstance(second, bool | list | dict) or _chooses_label(first):
        return False
    has_form = any(isinstance(each, Strings) and (each.patterns or each.formats) for each in first.shapes)
    return (has_form or not isinstance(second, str)) and passages.find(second) is None


def _is_catch_all(label: Any) -> bool:
    return str(label).lower() in _CATCH_ALLS


def _is_same_label(first: Misfit, second: Any, passages: Passages) -> bool:
    text, members = first.text, _labels(first)
    if second in text.split() or _has_same_characters(text, second) or (second and _is_catch_all(second)):
        return True
    if all(map(_CODE.fullmatch, members)) and any(map(_CODE.fullmatch, text.split())):
        return False
    if any(map(is_currency_code, members)) and (codes := currencies_in(text)):
        return str(second).upper() in codes
    span = _origin(first, passages)
    if _is_unit(first, span, passages) and is_other_unit(text, str(second)):
        return False
    if _is_stated(first, span, passages) and all(len(word) >= _STEM_CHARS for word in (text, str(second))):
        return str(second)[:_STEM_CHARS].casefold() == text[:_STEM_CHARS].casefold()
    return not (_is_unlisted_code(first) or _is_unlisted_name(first, span, passages))


def _is_stated(misfit: Misfit, span: TextRange | None, passages: Passages) -> bool:
    """Whether the conversation gives the value under its own key, as in "Status: cancelled"."""
    key = key_word(misfit.pointer)
    before = passages.around(span, len(key) + 6)[0] if span and key else ""
    return re.search(rf"{key}\W?\s*[:=]\W*\Z", before, re.IGNORECASE) is not None


def _is_unit(misfit: Misfit, span: TextRange | None, passages: Passages) -> bool:
    """Whether the value is a known unit, or follows a number as one does."""
    return bool(unit_named(misfit.text) or (span and digits_of(passages.around(span, 2)[0])))


def _is_unlisted_code(misfit: Misfit) -> bool:
    """Whether the value and the enum's members are a few letters of one length, as JPY and EUR are."""
    words = [misfit.text, *_labels(misfit)]
    return all(_SHORT_CODE.fullmatch(word) and len(word) == len(misfit.text) for word in words)


def _is_unlisted_name(misfit: Misfit, span: TextRange | None, passages: Passages) -> bool:
    """As Dave is beside Ann and Bob. Only a name has a capital inside a sentence, or as a whole field."""
    words = [misfit.text, *_labels(misfit)]
    if span is None or not all(_NAME.fullmatch(word) and word[0].isupper() for word in words):
        return False
    before, after = passages.around(span, 3)
    stands_as_name = _IN_SENTENCE.search(before) or _WHOLE_FIELD.match(before[-2:] + after)
    return bool(stands_as_name) and passages.texts[span.text][span.start].isupper()


def _is_same_number(first: Misfit, second: Any, passages: Passages) -> bool:
    if isinstance(second, str | bool | None | list | dict):
        return _has_same_characters(first.text, second)
    number, meant = Decimal(repr(second)), _numbers(first)
    if not meant:
        return digits_of(first.text) == digits_of(repr(second)) or number in numbers_in(first.text)
    span = _origin(first, passages)
    after = re.split("[0-9]", passages.around(span, 16)[1])[0] if span else ""
    if (scale := max(quantity_of(first.text).scale, quantity_of(first.text + after).scale)) > 1:
        return number in meant or number / scale in meant
    measures, wanted = _measures(first, passages), unit_named(key_word(first.pointer))
    if wanted and (named := [each for each in measures if needs_conversion(each.unit, wanted) or not span]):
        return any(each.is_in(wanted, number, _ROUNDING) for each in named)
    # If its bare number would fit, the schema is not what changed it: the model has converted a unit.
    bare_fits = bool(quantity_of(first.text).unit) and any(first.fits(float(each)) for each in meant)
    return number in meant or any(
        each.converts_to(number, _ROUNDING)
        for each in measures
        if bare_fits or (each.unit.dimension == "share" and not first.fits(100))
    )


def _is_same_date(first: str, second: str, passages: Passages) -> bool:
    """A model that has put something else in a date's place may put the conversation's date there."""
    is_misplaced = len(parts_of(first)) == 1 and first != digits_of(first) and not moments_of(first)
    as_given = first + "".join(left_out_of(first, passages.recent))
    return is_same_moment(as_given, second) or (is_misplaced and passages.find(second) is not None)


def _has_same_characters(first: str, second: Any) -> bool:
    """An identifier may gain or lose a prefix, as in ORD-4821 for 4821. Nothing else of it may change."""
    if isinstance(second, bool | None | list | dict):
        return False
    ours, theirs = (re.sub(r"[\W_]", "", text).casefold() for text in (first, str(second)))
    if digits_of(ours) != digits_of(theirs) or _SIGNS.findall(first) != _SIGNS.findall(str(second)):
        return False
    if digits_of(ours):
        return ours.endswith(theirs) or theirs.endswith(ours) or second in first.split()
    return ours == theirs or ("." in first and theirs.endswith(ours))  # an address may gain its scheme
