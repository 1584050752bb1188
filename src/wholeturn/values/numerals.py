"""Numbers as people write them: `1,200.50`, `1.200,50`, `1 200`, `007`, `$250`, `1.5 million`."""

import re
from decimal import Decimal

MAX_NUMERAL_CHARS = 64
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
    r"\s*(?P<minus>[-−]?)(?:[A-Z]{0,3}[^\w\s<>≤≥~−-]?\s?)"  # a currency
    rf"(?P<number>[-−]?(?:{SPACED_NUMERAL.pattern}|{NUMERAL.pattern}))\s*(?P<unit>[^0-9]{{0,16}})"
)
_SCALE = re.compile(r"[kKMB]\b|(?i:bn|mio|thousand|million|billion|trillion|hundred|dozen|lakh|crore)\b")


def numbers_of(text: str) -> list[Decimal]:
    """Every number that the whole text may mean. The reading with a decimal point comes first."""
    signed = _SIGNED.fullmatch(text) if len(text) <= MAX_NUMERAL_CHARS else None
    if signed is None or not NUMERAL.search(text):
        return []
    sign = "-" if signed["sign"] in ("-", "−") else ""
    found = filter(None, (notation.fullmatch(signed["digits"]) for notation in _NOTATIONS))
    return [Decimal(f"{sign}0{digits_of(each['whole'])}.{each['fraction'] or ''}") for each in found]


def quantities_of(text: str) -> list[Decimal]:
    """The same for a text that holds one number beside a currency or a unit."""
    found = _QUANTITY.fullmatch(text) if len(text) <= MAX_NUMERAL_CHARS else None
    return numbers_of(found["minus"] + found["number"]) if found else []


def is_scaled(text: str) -> bool:
    """Whether a word such as "million" says that the digits are not the number."""
    found = _QUANTITY.fullmatch(text) if len(text) <= MAX_NUMERAL_CHARS else None
    return bool(found and _SCALE.match(found["unit"]))


def has_decimal_commas(text: str) -> bool:
    """Whether the text writes some number as `12,50`, which puts its `1,200` in doubt."""
    return _DECIMAL_COMMA.search(text) is not None


def digits_of(text: str) -> str:
    return re.sub("[^0-9]", "", text)
