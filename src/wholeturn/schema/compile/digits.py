"""Regexes for ranges of whole numbers."""

_DIGITS = "0123456789abcdef"


def decimal_range(low: int, high: int | None) -> str:
    """Numbers from `low` to `high`, neither negative, with no leading zero."""
    first, last = len(str(low)), len(str(low if high is None else high))
    if first == last and high is not None:
        return _between(str(low), str(high), 10)
    options = [_between(str(low), "9" * first, 10)]
    if high is None or last > first + 1:
        options.append(f"[1-9][0-9]{{{first},{'' if high is None else last - 2}}}")
    if high is not None:
        options.append(_between(str(10 ** (last - 1)), str(high), 10))
    return either(options)


def hex_range(low: int, high: int) -> str:
    """Four hexadecimal digits, in either case."""
    return _between(f"{low:04x}", f"{high:04x}", 16)


def either(options: list[str]) -> str:
    return options[0] if len(options) == 1 else f"(?:{'|'.join(options)})"


def _between(low: str, high: str, base: int) -> str:
    if not low:
        return ""
    first, last, rest = _DIGITS.index(low[0]), _DIGITS.index(high[0]), len(low) - 1
    if first == last:
        return _digit(first, first) + _between(low[1:], high[1:], base)
    bottom, top, options = "0" * rest, _DIGITS[base - 1] * rest, []
    if low[1:] != bottom:
        options.append(_digit(first, first) + _between(low[1:], top, base))
        first += 1
    if high[1:] != top:
        options.append(_digit(last, last) + _between(bottom, high[1:], base))
        last -= 1
    if first <= last:
        options.append(_digit(first, last) + (f"{_digit(0, base - 1)}{{{rest}}}" if rest else ""))
    return either(options)


def _digit(first: int, last: int) -> str:
    if first == last < 10:
        return str(first)
    letters = f"{_DIGITS[max(first, 10)]}-{_DIGITS[last]}" if last >= 10 else ""
    return f"[{f'{first}-{min(last, 9)}' if first < 10 else ''}{letters}{letters.upper()}]"
