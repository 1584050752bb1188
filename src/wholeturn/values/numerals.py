"""Numbers as people write them: `1,200.50`, `1.200,50`, `1 200`, `$250`, `1.5 million`, `forty-one`."""

import re
from collections.abc import Iterator
from decimal import Decimal
from typing import NamedTuple

from text_to_num import alpha2digit

_MAX_CHARS = 64  # of one number
_LANGUAGES = ("de", "es", "fr", "it", "nl", "pt")
_GAP = "[ \u00a0\u202f'’_]"
# The digits of a number in running text, with whatever separates them.
NUMERAL = re.compile(r"[0-9]+(?:[.,'’][0-9]+)*")
SPACED_NUMERAL = re.compile(rf"(?<![0-9.,])[0-9]{{1,3}}(?:{_GAP}[0-9]{{3}})+(?:[.,][0-9]+)?(?![0-9])")
_SIGNED = re.compile(r"\s*(?P<sign>[-−+]?)(?P<digits>.*?)\s*")
# Each way to group digits, with its decimal mark. A lone `1,200` or `1.200` matches two of them.
_NOTATIONS = (
    re.compile(r"(?P<whole>[0-9]*)(?:\.(?P<fraction>[0-9]*))?"),
    re.compile(r"(?P<whole>[1-9][0-9]{0,2}(?:,[0-9]{2,3})*,[0-9]{3})(?:\.(?P<fraction>[0-9]+))?"),
    re.compile(rf"(?P<whole>[1-9][0-9]{{0,2}}(?:{_GAP}[0-9]{{3}})+)(?:[.,](?P<fraction>[0-9]+))?"),
    re.compile(r"(?P<whole>[1-9][0-9]{0,2}(?:\.[0-9]{3})+)(?:,(?P<fraction>[0-9]+))?"),
    re.compile(r"(?P<whole>[0-9]+),(?P<fraction>[0-9]+)"),
)
_DECIMAL_COMMA = re.compile(
    r"(?<![\w.,])(?:[0-9]{1,3}(?:\.[0-9]{3})+,[0-9]+|[0-9]+,[0-9]{2})(?![0-9]|[.,]\w)"
)
_QUANTITY = re.compile(
    r"\s*(?P<minus>[-−]?)(?P<currency>[A-Z]{0,3}[^\w\s<>≤≥~−-]?\s?)(?<![A-Z](?=-))"
    rf"(?P<number>[-−]?(?:{SPACED_NUMERAL.pattern}|{NUMERAL.pattern}))\s*(?P<unit>[^0-9]{{0,16}})"
)
_FACTORS = {
    "dozen": 12,
    "hundred": 100,
    "lakh": 10**5,
    "crore": 10**7,
    "trillion": 10**12,
    **dict.fromkeys(("k", "thousand"), 10**3),
    **dict.fromkeys(("m", "mio", "million", "millions", "millionen", "millones", "milioni"), 10**6),
    **dict.fromkeys(("b", "bn", "billion", "mrd", "milliarden", "milliards"), 10**9),
}
# Of the single letters, a small m is metres and a small b bits.
_SCALE = re.compile(rf"(?![mb]\b)(?ai:{'|'.join(_FACTORS)})\b")
_SCALED = re.compile(rf"(?<![0-9.,'’])(?P<number>(?>{NUMERAL.pattern})) ?(?P<scale>{_SCALE.pattern})")
_WORD = (
    r"(?:zero|one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|hundred|thousand|[mb]illion"
    r"|(?:twen|thir|fou?r|fif|six|seven|eigh|nine)(?:teen|ty))\b"
)
_WORDS = re.compile(rf"(?<![0-9] )\b{_WORD}(?:(?:[ -]| and | point ){_WORD}){{0,16}}", re.IGNORECASE)


class Quantity(NamedTuple):
    """A number, and what stands beside it."""

    numbers: list[Decimal]  # each reading of its digits
    unit: str  # or a currency, or any other words
    scale: int  # what a word such as "million" multiplies it by


def numbers_of(text: str) -> list[Decimal]:
    """Every number that the whole text may mean. The reading with a decimal point comes first."""
    signed = _SIGNED.fullmatch(in_digits(text)) if len(text) <= _MAX_CHARS else None
    if signed is None or not NUMERAL.search(signed["digits"]):
        return []
    sign = "-" if signed["sign"] in ("-", "−") else ""
    found = filter(None, (notation.fullmatch(signed["digits"]) for notation in _NOTATIONS))
    return [Decimal(f"{sign}0{digits_of(each['whole'])}.{each['fraction'] or ''}") for each in found]


def quantity_of(text: str) -> Quantity:
    """The same for a text that holds one number beside a currency or a unit."""
    found = _QUANTITY.fullmatch(in_digits(text)) if len(text) <= _MAX_CHARS else None
    if (numbers := numbers_of(text)) or found is None:
        return Quantity(numbers, "", 1)
    scale = _SCALE.match(found["unit"])
    numbers, unit = numbers_of(found["minus"] + found["number"]), found["currency"] + found["unit"]
    return Quantity(numbers, unit.strip(), _FACTORS[scale[0].lower()] if scale else 1)


def numbers_in(text: str) -> list[Decimal]:
    """Every reading of each numeral in a running text."""
    return [number for numeral in NUMERAL.findall(text) for number in numbers_of(numeral)]


def numbers_in_other_languages(text: str) -> list[Decimal]:
    """Those over ten that are written in words. A smaller one's word is too often another word too."""
    words = re.sub(r"\S*\d\S*", ",", text)
    return [n for language in _LANGUAGES for n in numbers_in(alpha2digit(words, language)) if n > 10]


def numbers_in_words(text: str) -> Iterator[tuple[Decimal, tuple[int, int]]]:
    """Each number of a running text that is written wholly or partly in English words, and its place."""
    for found in _SCALED.finditer(text):
        factor = _FACTORS[found["scale"].lower()]
        yield from ((number * factor, found.span()) for number in numbers_of(found["number"]))
    for found in _WORDS.finditer(text):
        yield from ((number, found.span()) for number in numbers_in(in_digits(found[0])))


def has_decimal_commas(text: str) -> bool:
    """Whether the text writes some number as `12,50`, which puts its `1,200` in doubt."""
    return _DECIMAL_COMMA.search(text) is not None


def digits_of(text: str) -> str:
    return re.sub("[^0-9]", "", text)


def in_digits(text: str) -> str:
    """With English words for numbers, and the digits of other scripts, written as 0 to 9."""
    return _WORDS.sub(lambda found: alpha2digit(found[0], "en", 0), ascii_digits(text))


def ascii_digits(text: str) -> str:
    return text if text.isascii() else re.sub(r"\d", lambda digit: str(int(digit[0])), text)
