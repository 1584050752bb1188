"""Ways to end a string, a number or a listed value, or to write one from nothing."""

import re
import string
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from fractions import Fraction
from itertools import chain, count, islice
from typing import Any, NamedTuple, TypeVar

from wholeturn.core.fuel import Fuel, OutOfFuel
from wholeturn.core.json_text import quote
from wholeturn.core.tenancy import cache_per_tenant
from wholeturn.regex.automaton import Automaton
from wholeturn.regex.parser import parse
from wholeturn.regex.tree import likeliest
from wholeturn.regex.writer import anywhere
from wholeturn.schema.complete.partial import Scalar, finished
from wholeturn.schema.read.graph import Graph
from wholeturn.schema.read.shapes import Numbers, Strings, Values, contradiction, exactly, meet_numbers
from wholeturn.schema.read.string_formats import FORMATS
from wholeturn.schema.validate.patterns import backtracks, matches, stays_matched

MAX_ENDING_CHARS = 1 << 20
MAX_MISSES = 64  # candidates in a row that the validator may turn down
_QUICK_STEPS = 600
_MAX_DIGITS = 330  # a double has no more on either side of the point
_LIKELY_ESCAPED = "".join(dict.fromkeys('\\"na0A /\t\r\b\f' + string.printable))
_T = TypeVar("_T")


class Ending(NamedTuple):
    """One way to finish a value."""

    value: Any  # the whole value, with what was already written
    text: str  # only what must be added
    filled: tuple[str, ...] = ()  # pointers from this value


def interleave(*streams: Iterable[_T]) -> Iterator[_T]:
    waiting = deque(map(iter, streams))
    while waiting:
        stream = waiting.popleft()
        for item in islice(stream, 1):
            yield item
            waiting.append(stream)


def listed_endings(shape: Values, begun: Scalar | None) -> Iterator[Ending]:
    for spelling, value in shape.spellings:
        if begun is None:
            yield Ending(value, spelling)
        elif shape.kind == "string":
            if (rest := rest_of_string(begun, value)) is not None:
                yield Ending(value, rest)
        elif shape.kind == "number":
            number = exactly(value)
            yield from islice(number_endings(Numbers(number, number), begun), 1)
        elif spelling.startswith(begun.text):
            yield Ending(value, spelling[len(begun.text) :])


def rest_of_string(begun: Scalar, value: str) -> str | None:
    """The text, closing quote included, that makes an open string into `value`."""
    if not value.startswith(begun.text):
        return None
    rest = value[len(begun.text) :]
    if not begun.escape:
        return quote(rest)[1:]
    units = rest[:1].encode("utf-16-be").hex()
    long = "".join(f"\\u{units[at : at + 4]}" for at in range(0, len(units), 4))
    for spelling in (quote(rest[:1])[1:-1].replace("/", "\\/"), long):
        if spelling.startswith(begun.escape.lower()):
            return spelling[len(begun.escape) :] + quote(rest[1:])[1:]
    return None


@cache_per_tenant(maxsize=64)
def _automaton(
    patterns: tuple[str, ...], formats: tuple[str, ...], not_patterns: tuple[str, ...]
) -> Automaton:
    wanted = [anywhere(parse(pattern)) for pattern in patterns]
    wanted += [parse(regex) for name in formats if (regex := FORMATS[name].regex)]
    unwanted = [anywhere(parse(pattern)) for pattern in not_patterns]
    # The complement of an approximation would be too narrow.
    return Automaton(wanted, [each for each in unwanted if Automaton([each]).exact])


def automaton_of(shape: Strings) -> Automaton:
    """It matches every string of the shape, lengths aside."""
    return _automaton(shape.patterns, shape.formats, shape.not_patterns)


def string_endings(shape: Strings, begun: Scalar | None, fuel: Fuel, *, shortest: bool) -> Iterator[Ending]:
    if shape.least > MAX_ENDING_CHARS:
        raise OutOfFuel
    written = begun.text if begun else ""
    if is_spoiled(shape, written):
        return
    costly = any(map(backtracks, shape.patterns + shape.not_patterns))
    guesses = [] if shortest else [FORMATS[name].sample for name in shape.formats if not written]
    if not any(FORMATS[name].usual for name in shape.formats):
        guesses.append(written.ljust(shape.least, "a"))
    starts: Iterable[str] = [written]
    if begun and begun.escape:
        longer = (written + char for char in _escaped(begun.escape))
        starts = (start for start in longer if automaton_of(shape).follow(start)[1] == len(start))
    searched = (start + rest for start in starts for rest in _searched(shape, start, fuel))
    misses = 0
    for value in chain(guesses, searched):
        if costly:  # the first try is always paid for, however long the text
            fuel.burn(len(value) * bool(misses))
        text = quote(value) if begun is None else rest_of_string(begun, value)
        if text is not None and shape.admits(value):
            misses = 0
            yield Ending(value, text)
        elif (misses := misses + 1) > MAX_MISSES + len(shape.not_values):
            return


def is_spoiled(shape: Strings, written: str) -> bool:
    """Whether the text holds for good a match that the shape forbids, and that no automaton can follow."""
    return any(backtracks(p) and stays_matched(p) and matches(p, written) for p in shape.not_patterns)


def _searched(shape: Strings, start: str, fuel: Fuel) -> Iterator[str]:
    endings = automaton_of(shape).endings(start, fuel, shape.least, shape.most)
    if not automaton_of(shape).exact:
        guessing = Automaton([anywhere(likeliest(parse(pattern))) for pattern in shape.patterns])
        endings = interleave(endings, guessing.endings(start, fuel, shape.least, shape.most))
    if not start:  # thousands of properties may share one format
        endings = chain(_quick_search(shape) or (), endings)
    if not shape.formats:
        return endings
    # Where the regex is wider than the format, the end of a known good value often serves.
    sample = FORMATS[shape.formats[0]].sample
    tails = (sample[at:] for at in reversed(range(len(sample))))
    usual: Iterable[str] = ()
    if pattern := FORMATS[shape.formats[0]].usual:
        usual = automaton_of(with_pattern(shape, pattern)).endings(start, fuel, shape.least, shape.most)
    return chain(
        islice(usual, MAX_MISSES // 2), islice(endings, 8), tails, ("a", "]", ")", "a]", "))"), endings
    )


def _escaped(escape: str) -> list[str]:
    """Characters that a cut escape could become."""
    begun = Scalar("string", 0, "", escape)
    likely = [char for char in _LIKELY_ESCAPED if rest_of_string(begun, char)]
    digits = (re.sub(r"^\\u?", "", escape) + "0041"[max(len(escape) - 2, 0) :])[:4]
    padded = (
        escape + "\\ud800\\udc00"[len(escape) :] if "d8" <= digits[:2].lower() <= "db" else f"\\u{digits}"
    )
    found = finished(f'"{padded}"', 0)
    return likely + ([found[0]] if found else [])


def number_endings(shape: Numbers, begun: Scalar | None) -> Iterator[Ending]:
    written = begun.text if begun else ""
    if len(written) > 10 * _MAX_DIGITS:
        return
    misses = 0
    for text in chain([written] if written else [], _spellings(shape, written)):
        found = finished(text, 0)
        if found and found[1] == len(text) and text.startswith(written) and shape.admits(found[0]):
            misses = 0
            yield Ending(found[0], text[len(written) :])
        elif (misses := misses + 1) > 16 * MAX_MISSES:
            return


def _spellings(shape: Numbers, written: str) -> Iterator[str]:
    if not written:
        yield from map(_decimal, _simplest(shape))
    elif "e" in written.lower():
        signs = ("", "-") if written[-1] in "eE" else ("",)
        yield from (f"{written}{sign}{power}" for power in range(_MAX_DIGITS) for sign in signs)
    else:
        sign, digits = ("-", written[1:]) if written[0] == "-" else ("", written)
        if sign:
            low, high = (None if bound is None else -bound for bound in (shape.high, shape.low))
            shape = Numbers(low, high, shape.high_open, shape.low_open, shape.step)
        windows = (meet_numbers(shape, window) for window in _windows(digits, shape.high))
        streams = [_simplest(window) for window in islice((w for w in windows if not contradiction(w)), 3)]
        texts = (_decimal(number, digits) for number in interleave(*streams))
        yield from (sign + text for text in chain(sorted(islice(texts, 3), key=len), texts))


def _windows(digits: str, high: Fraction | None) -> Iterator[Numbers]:
    """The ranges of magnitudes whose plain spelling starts with these digits."""
    if not digits:
        yield Numbers(Fraction(0))
        return
    whole, point, fraction = digits.partition(".")
    low, width = Fraction(digits.rstrip(".")), Fraction(1, 10 ** len(fraction))
    for power in range(1 if point or whole == "0" else _MAX_DIGITS):
        if high is not None and low * 10**power > high:
            return
        yield Numbers(low * 10**power, (low + width) * 10**power, high_open=True)


def _simplest(shape: Numbers) -> Iterator[Fraction]:
    """Numbers of the shape: fewest decimals first, then nearest to zero."""

    def grids() -> Iterator[Iterator[Fraction]]:
        for places in range(_MAX_DIGITS):
            grid = meet_numbers(shape, Numbers(step=Fraction(1, 10**places)))
            if not contradiction(grid):
                yield _outwards(grid)
            if grid.step == shape.step:
                return

    return interleave(*islice(grids(), 2))


def _outwards(grid: Numbers) -> Iterator[Fraction]:
    assert grid.step is not None
    first, last = grid.multiples(grid.step)
    start = first if first is not None and first > 0 else last if last is not None and last < 0 else 0
    up = count(start) if last is None else iter(range(start, last + 1))
    down = count(start - 1, -1) if first is None else range(start - 1, first - 1, -1)
    return (multiple * grid.step for multiple in chain(islice(up, 10), interleave(up, down)))


def _decimal(number: Fraction, written: str = "") -> str:
    """With at least the decimals that are already written."""
    places = max(len(written.partition(".")[2]), "." in written)
    while (number * 10**places).denominator != 1:
        places += 1
    digits = str(abs(int(number * 10**places))).rjust(places + 1, "0")
    return "-" * (number < 0) + (f"{digits[:-places]}.{digits[-places:]}" if places else digits)


def is_empty(shape: Strings) -> bool:
    """True only if no string has the shape."""
    return _quick_search(shape) == ()


def _quick_search(shape: Strings) -> tuple[str, ...] | None:
    """The automaton's shortest string, nothing if it has none, or None if that takes long to tell."""
    return _remembered_search(shape.least, shape.most, shape.patterns, shape.formats, shape.not_patterns)


@cache_per_tenant(maxsize=4096)
def _remembered_search(least: int, most: int | None, *rules: tuple[str, ...]) -> tuple[str, ...] | None:
    try:
        return tuple(islice(_automaton(*rules).endings("", Fuel(_QUICK_STEPS), least, most), 1))
    except (OutOfFuel, RecursionError):
        return None


def matches_only(pattern: str, words: Collection[str]) -> bool:
    """True only if the pattern matches no text but these."""
    try:
        texts = _automaton((pattern,), (), ()).endings("", Fuel(_QUICK_STEPS))
        return bool(words) and all(text in words for text in texts)
    except (OutOfFuel, RecursionError):
        return False


def overrule_formats(graph: Graph) -> None:
    """Drop each `format` that the pattern beside it contradicts, as Zod's for a time with no offset does.

    The standard makes a format an annotation, so such a schema has instances.
    """
    for node, place in zip(graph.nodes, graph.places, strict=True):
        both = "pattern" in node and "format" in node
        if both and is_empty(Strings(patterns=(node["pattern"],), formats=(node["format"],))):
            del node["format"]
            graph.overruled.add(place)
            graph.standard = False


def with_pattern(shape: Strings, pattern: str) -> Strings:
    return replace(shape, patterns=(*shape.patterns, pattern))
