"""Units of measure and currencies, as far as is needed to tell a conversion from another value."""

import math
import re
from collections.abc import Iterator
from decimal import Decimal
from typing import NamedTuple

from wholeturn.values.numerals import NUMERAL, in_digits, numbers_of

_CURRENCIES = {
    "EUR": "€ euro",
    "GBP": "£ pound sterling",
    "USD": "$ dollar",
    "CAD": "$ dollar",
    "AUD": "$ dollar",
    "CHF": "franc franken",
    "JPY": "¥ 円 yen",
    "CNY": "¥ 元 yuan",
    "INR": "₹ rupee",
    "KRW": "₩",
    "RUB": "₽ rouble ruble",
    "PLN": "zł złoty zloty",
    "MXN": "peso",
    "SEK": "kr krona kronor",
    "NOK": "kr krone kroner",
    "DKK": "kr krone kroner",
}
_YEAR_S = 365 * 86400
# For each dimension, the names of each size.
_SIZES: dict[str, dict[float, str]] = {
    "mass": {1e-6: "mcg µg microgram", 1e-3: "mg milligram", 1: "g gram", 1e3: "kg kilo kilogram"}
    | {1e6: "tonne", 28.35: "oz ounce", 453.6: "lb"},
    "length": {1e-3: "mm", 0.01: "cm", 1: "m meter metre", 1e3: "km kilometer kilometre"}
    | {0.0254: "inch inches", 0.3048: "ft foot feet", 1609.344: "mile"},
    "volume": {1e-3: "ml", 0.01: "cl", 1: "l liter litre"},
    "time": {1e-3: "ms millisecond", 1: "s sec second", 60: "min minute", 3600: "h hr hour"}
    | {86400: "day", 7 * 86400: "week", _YEAR_S / 12: "month", _YEAR_S: "year"},
    "data": {1: "byte", 1e3: "kb", 1e6: "mb", 1e9: "gb", 2**10: "kib", 2**20: "mib", 2**30: "gib"},
    "money": {0.01: "cent pence", 1: " ".join([*_CURRENCIES, *_CURRENCIES.values()]).lower()},
    "share": {0.01: "% pct percent", 1: "fraction ratio"},
}
_NAME = r"[^\W\d_]+|[^\w\s]"  # a word, or a sign
_MEASURE = re.compile(rf"(?P<before>[^\w\s]?)(?P<number>{NUMERAL.pattern})[ -]?(?P<after>{_NAME})?")


class Unit(NamedTuple):
    """A unit of measure."""

    dimension: str
    size: float


_UNITS = {
    name: Unit(dimension, size)
    for dimension, sizes in _SIZES.items()
    for size, names in sizes.items()
    for name in names.split()
}
_DISTINCT_UNITS = frozenset(_UNITS.values())


class Measure(NamedTuple):
    """A number with its unit."""

    number: Decimal
    unit: Unit

    def is_in(self, unit: Unit, number: Decimal, tolerance: float = 1e-9) -> bool:
        """Whether it comes to `number` of this unit."""
        ours, theirs = float(self.number) * self.unit.size, float(number) * unit.size
        return unit.dimension == self.unit.dimension and math.isclose(ours, theirs, rel_tol=tolerance)

    def converts_to(self, number: Decimal, tolerance: float = 1e-9) -> bool:
        """Whether it comes to `number` of any other unit."""
        return any(self.is_in(unit, number, tolerance) for unit in _DISTINCT_UNITS if unit != self.unit)


def unit_named(word: str) -> Unit | None:
    return _UNITS.get(word.lower()) or _UNITS.get(word.lower().removesuffix("s"))


def is_other_unit(first: str, second: str) -> bool:
    """Whether `second` is a unit that `first` does not name. It may abbreviate a name that is not known."""
    first, unit = first.lower().replace("pound", "lb"), unit_named(second)
    if unit is None or unit.dimension == "money":
        return False
    if known := unit_named(first):
        return known != unit
    return not re.match(".*".join(map(re.escape, second.lower().removesuffix("s") or "s")), first)


def needs_conversion(unit: Unit | None, wanted: Unit | None) -> bool:
    return bool(unit and wanted and unit.dimension == wanted.dimension and unit != wanted)


def measures_in(text: str) -> Iterator[Measure]:
    """Each number of a running text that stands beside a unit or a currency."""
    for found in _MEASURE.finditer(in_digits(text).replace("per cent", "%")):
        if unit := unit_named(found["after"] or "") or unit_named(found["before"]):
            yield from (Measure(number, unit) for number in numbers_of(found["number"]))


def currencies_in(text: str) -> list[str]:
    """The codes that the text's signs and words may stand for: `£` has one, and `$` several."""
    words = {form for word in re.findall(_NAME, text.lower()) for form in (word, word.removesuffix("s"))}
    return [code for code, names in _CURRENCIES.items() if not words.isdisjoint(names.split())]


def is_currency_code(word: str) -> bool:
    return word.upper() in _CURRENCIES
