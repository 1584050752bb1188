"""Regexes for the spellings of a number.

No regex can say which exponents keep a number within its bounds, and a mask that refuses the `e` of
`3e-05` leaves 3. So the validator judges the number. The grammar holds its sign to the bounds, and the
digits of an integer, which nobody writes as `250e-1`.
"""

import math
from collections.abc import Mapping
from decimal import Decimal
from fractions import Fraction
from typing import Any

from wholeturn.schema.compile.digits import decimal_range, either
from wholeturn.schema.read.shapes import exactly

_EXPONENT = r"[eE][+-]?[0-9]{1,4}"
_TAIL = rf"(?:\.[0-9]+(?:{_EXPONENT})?|{_EXPONENT})"
_ZEROS = "0{0,20}"
BARE_TEXT = "x-bare-text"  # marks a number that stands where a string should, and may go on as text
_LENIENT_NUMBER = r"-?[0-9][0-9._:\x2feE+-]*[kKMB%]?"
_LENIENT_TEXT = r'-?[0-9][^,\[\]{}()<"\\\x00-\x1f]{0,64}'


def number_regex(node: Mapping[str, Any], lenient: bool = False) -> str:
    """For a `number` or an `integer` in normal form. A `lenient` one also admits `007`, `1/2` and `5k`."""
    if lenient:
        return _LENIENT_TEXT if BARE_TEXT in node else _LENIENT_NUMBER
    low, high = (_bound(node, side) for side in ("inimum", "aximum"))
    whole = node["type"] == "integer"
    options = []
    if high is None or high >= 0:
        options += _magnitudes("", max(low or Fraction(0), Fraction(0)), high, whole)
    if low is None or low < 0 or (low == 0 and not whole and "minimum" in node):  # for -0.0
        options += _magnitudes("-", max(-(high or Fraction(0)), Fraction(0)), low and -low, whole)
    return either(options)


def _bound(node: Mapping[str, Any], side: str) -> Fraction | None:
    bound = node.get(f"m{side}", node.get(f"exclusiveM{side}"))
    return None if bound is None else exactly(bound)


def _magnitudes(sign: str, low: Fraction, high: Fraction | None, whole: bool) -> list[str]:
    first, last = math.floor(low), None if high is None else math.floor(high)
    if not whole and high != 0:
        first, last = 0, None
    options = [f"{sign}{decimal_range(first, last)}{_TAIL}?"]
    if first > 1 and (leading := _leading_digits(first, last)):
        options.append(f"{sign}[{leading}]{_TAIL}")
    return options


def _leading_digits(first: int, last: int | None) -> str:
    powers = [10**power for power in range(len(str(first)) - 1, len(str(first)) + 1)]
    return "".join(
        str(digit)
        for digit in range(1, 10)
        if any((digit + 1) * power > first and (last is None or digit * power <= last) for power in powers)
    )


def listed_number_regex(value: float) -> str:
    """One number, plain or in scientific notation, with any trailing zeros."""
    number = Decimal(repr(value))
    if not number:
        return rf"0(?:\.0{_ZEROS})?"
    sign, digits, power = "-" * (number < 0), "".join(map(str, number.as_tuple().digits)), number.adjusted()
    exponent = f"[eE]{'-' if power < 0 else '[+]?'}0{{0,2}}{abs(power)}"
    whole, _, fraction = f"{number.copy_abs():f}".partition(".")
    return sign + either([_padded(whole, fraction), _padded(digits[0], digits[1:]) + exponent])


def _padded(whole: str, fraction: str) -> str:
    fraction = fraction.rstrip("0")
    return rf"{whole}\.{fraction}{_ZEROS}" if fraction else rf"{whole}(?:\.0{_ZEROS})?"
