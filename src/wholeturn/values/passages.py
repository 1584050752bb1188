"""Where a value stands in a conversation, apart from case, spacing and the way a number is written."""

import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from decimal import Decimal
from functools import cache, cached_property
from itertools import accumulate, islice
from typing import Any, NamedTuple

from wholeturn.core.insight import Source
from wholeturn.schema.walk import pointer
from wholeturn.values.moments import DATE, moments_of, parts_of
from wholeturn.values.numerals import (
    NUMERAL,
    SPACED_NUMERAL,
    ascii_digits,
    digits_of,
    has_decimal_commas,
    numbers_in_words,
    numbers_of,
)

_WORD = re.compile(r"\S+")
_CELL = re.compile(r"[^,]+")
_CODE, _CODE_DIGITS = re.compile(r"[\w\s()+/-]{1,48}", re.ASCII), 6
UNSPACED = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\ud7a3]")  # Thai to Korean, by letter
_RECENT_CHARS = 2000
_BETWEEN_ITEMS = r"\W{1,8}(?:\w{1,3}\W{1,8})?"  # a comma, and perhaps "and" or the next item's number
_LISTED_ITEMS = 4  # so many in a row show a list
_MAX_HITS = 1000  # inside longer words, in one text


class TextRange(NamedTuple):
    """Characters of one text."""

    text: int
    start: int
    end: int


class Passages:
    """Searches some texts. The last place in the last text wins. Indexes are built when first needed."""

    def __init__(self, texts: Sequence[str]) -> None:
        self.texts = texts
        self._squeezed = cache(lambda index: _squeeze(texts[index]))
        self._words = cache(lambda index: _word_starts(texts[index]))

    def find(self, value: Any) -> TextRange | None:
        """A string as a passage, a date or a code. A number in any notation, and with either sign."""
        if isinstance(value, str):
            return self.passage(value) or self._date(value) or self._code(value)
        if isinstance(value, bool) or not isinstance(value, int | float | Decimal):
            return None
        return self._numbers.get(abs(Decimal(str(value)))) or self._code(str(value))

    def passage(self, quote: str, *, is_cut: bool = False) -> TextRange | None:
        """It must begin and end where words do, unless it `is_cut`: "art" is no passage of "party"."""
        wanted = _squeeze(quote)
        spans = (span for index in reversed(range(len(self.texts))) for span in self._hits(index, wanted))
        return next((span for span in spans if is_cut or self._is_whole(span)), None) if wanted else None

    def lists(self, items: Sequence[Any]) -> bool:
        """Whether a text names the last of these one after another, as "Ada, Ben and Cy" does."""
        row = _BETWEEN_ITEMS.join(re.escape(str(item)) for item in items[-_LISTED_ITEMS:])
        return any(map(re.compile(rf"(?<!\w){row}(?!\w)", re.IGNORECASE).search, self.texts))

    def chars_after(self, span: TextRange) -> int:
        return sum(map(len, self.texts[span.text :])) - span.end

    def around(self, span: TextRange, chars: int) -> tuple[str, str]:
        text = self.texts[span.text]
        return text[max(span.start - chars, 0) : span.start], text[span.end : span.end + chars]

    @cached_property
    def recent(self) -> str:
        """The end of the conversation, which is all that the looser searches look at."""
        return "\n".join(text[-_RECENT_CHARS:] for text in self.texts)[-_RECENT_CHARS:]

    @cached_property
    def has_decimal_commas(self) -> bool:
        return any(map(has_decimal_commas, self.texts))

    def _hits(self, index: int, wanted: str) -> Iterator[TextRange]:
        squeezed = self._squeezed(index)
        end = len(squeezed)
        for _ in range(_MAX_HITS):
            if (at := squeezed.rfind(wanted, 0, end)) < 0:
                return
            end = at + len(wanted) - 1
            yield TextRange(index, self._unsqueezed(index, at), self._unsqueezed(index, end) + 1)

    def _unsqueezed(self, index: int, offset: int) -> int:
        starts, squeezed_starts = self._words(index)
        word = bisect_right(squeezed_starts, offset) - 1
        return starts[word] + offset - squeezed_starts[word]

    def _is_whole(self, span: TextRange) -> bool:
        text = self.texts[span.text]
        edges = (text[at - 1 : at + 1] for at in (span.start, span.end) if 0 < at < len(text))
        return not any((edge.isalpha() and not UNSPACED.search(edge)) or edge.isdigit() for edge in edges)

    def _date(self, text: str) -> TextRange | None:
        """A date that does not exist, such as `2025-02-30`, is found by its numbers alone."""
        if (found := DATE.match(text)) is None or (found.end() < len(text) and not moments_of(text)):
            return None
        days = {moment.day for moment in moments_of(found[0])}
        for written, span in reversed(self._dates.get(_sorted_parts(found[0]), {}).items()):
            if not days or any(days == {moment.day} for moment in moments_of(written)):
                return span
        return None

    def _code(self, text: str) -> TextRange | None:
        """The same letters and digits with other separators, as in a phone number."""
        if not _CODE.fullmatch(text) or len(digits_of(text)) < _CODE_DIGITS:
            return None
        pattern = re.compile(r"[\s()./-]{0,3}".join(filter(str.isalnum, text)), re.IGNORECASE)
        spans = (
            TextRange(index, *found.span())
            for index in reversed(range(len(self.texts)))
            for found in reversed(list(islice(pattern.finditer(self.texts[index]), _MAX_HITS)))
        )
        return next(filter(self._is_whole, spans), None)

    @cached_property
    def _dates(self) -> dict[tuple[int, ...], dict[str, TextRange]]:
        """By their numbers, and then by spelling. Parsing each would take seconds in a long table."""
        dates: dict[tuple[int, ...], dict[str, TextRange]] = {}
        for index, text in enumerate(self.texts):
            for found in DATE.finditer(text):
                spellings = dates.setdefault(_sorted_parts(found[0]), {})
                spellings.pop(found[0], None)  # so that the last one comes last
                spellings[found[0]] = TextRange(index, *found.span())
        return dates

    @cached_property
    def _numbers(self) -> dict[Decimal, TextRange]:
        numbers: dict[Decimal, TextRange] = {}
        readings = cache(numbers_of)
        for index, text in enumerate(map(ascii_digits, self.texts)):
            numbers |= {number: TextRange(index, *place) for number, place in numbers_in_words(text)}
            for found in (*SPACED_NUMERAL.finditer(text), *NUMERAL.finditer(text)):
                # A comma may also part two numbers, as in a row of a table.
                for each in (*_CELL.finditer(text, *found.span()), found):
                    numbers |= dict.fromkeys(readings(each[0]), TextRange(index, *each.span()))
        return numbers


def sources_of(value: Any, passages: Passages, place: str = "") -> Iterator[Source]:
    """The source of each string and number in a JSON value, which stands at the pointer `place`."""
    if isinstance(value, dict | list):
        for step, member in value.items() if isinstance(value, dict) else enumerate(value):
            yield from sources_of(member, passages, pointer(place, step))
    elif not isinstance(value, bool | None):
        yield Source(place, *(passages.find(value) or ()))


def _sorted_parts(date: str) -> tuple[int, ...]:
    return tuple(sorted(parts_of(date)))


def _squeeze(text: str) -> str:
    """Lower case, with no whitespace. Every other character stays one character."""
    return "".join(text.replace("İ", "i").lower().replace("ς", "σ").split())


def _word_starts(text: str) -> tuple[list[int], list[int]]:
    """Where each word begins in the text, and in the squeezed text."""
    words = [found.span() for found in _WORD.finditer(text)]
    return [start for start, _ in words], [0, *accumulate(end - start for start, end in words[:-1])]
