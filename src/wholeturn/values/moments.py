"""Dates and times as people write them. No part that the text lacks is added, least of all a time zone."""

import re
from collections import Counter
from collections.abc import Iterator
from datetime import date, datetime, time
from typing import NamedTuple

from dateutil import parser

_MAX_CHARS = 64
# dateutil takes a missing part from a default. Two that differ in every part show which are missing.
_DEFAULTS = datetime(2000, 1, 1), datetime(2004, 3, 3, 1, 0, 0)
_YEAR_FIRST = re.compile(r"\s*[0-9]{4}")
_CLOCK = re.compile(r"[0-9](?::[0-9]{2}|h[0-9]{2}| ?[ap]\.?m\b)", re.IGNORECASE)
_ZONE = re.compile(
    r"(?:(?<=[0-9m]) ?(?:Z|UTC|GMT)|(?<=[0-9m])(?: ?(?:UTC|GMT))? ?(?P<sign>[+-])"
    r"(?P<hours>[01]?[0-9])(?::?(?P<minutes>[0-5][0-9]))?)\s*\Z",
    re.IGNORECASE,
)
_NAMED_ZONE = re.compile(r"(?<=[0-9mM]) (?![AP]M\b|UTC|GMT)[A-Z]{2,5}\s*\Z")
# As in 9:00-10:30.
_PERIOD = re.compile(r"(?<![T0-9:])[0-9]{1,2}(?::[0-9]{2}| ?[apAP][mM]) ?- ?[0-9]{1,2}(?![0-9])")
_LAST_CLOCK = re.compile(r"(?<![0-9:+-])(?P<hour>[0-9]{1,2}):(?P<minute>[0-9]{2})(?::00)?\Z")
_GIVEN_CLOCK = re.compile(
    r"(?<![0-9:])(?P<hour>[0-9]{1,2})(?::(?P<minute>[0-9]{2})(?::00)?|(?= ?(?i:[ap]\.?m\b)))"
    r"(?: ?(?P<half>(?i:[ap]))\.?(?i:m)\b\.?)?(?P<zone> (?:UTC|[A-Z]{1,3}T)\b(?:[+-][0-9:]*[0-9])?)?"
)
_CLOCK_POINT = re.compile(r"(?<=[0-9])\.(?=[0-5][0-9] ?[ap]\.?m\b)", re.IGNORECASE)  # as in 7.30pm
_FRACTION = re.compile(r"(?<=:[0-9]{2}:[0-9]{2})[.,][0-9]{1,6}")
_CHINESE_PARTS = str.maketrans("年月日", "-- ")
_DAY = r"[0-9]{1,2}(?:st|nd|rd|th|\.)?"
# In English, German, French, Spanish, Italian, Portuguese and Dutch. No name stands for two months.
_MONTH_NAMES = (
    "jan january januar janvier enero gennaio janeiro januari",
    "feb february februar février febrero febbraio fevereiro februari",
    "mar march märz mars marzo março maart",
    "apr april avril abril aprile",
    "may mai mayo maggio maio mei",
    "jun june juni juin junio giugno junho",
    "jul july juli juillet julio luglio julho",
    "aug august août agosto augustus",
    "sep sept september septembre septiembre settembre setembro",
    "oct october okt oktober octobre octubre ottobre outubro",
    "nov november novembre noviembre novembro",
    "dec december dez dezember décembre diciembre dicembre dezembro",
)
_MONTH = rf"(?:{'|'.join(' '.join(_MONTH_NAMES).split())})\.?"
# A whole date in running text.
DATE = re.compile(
    rf"(?<![0-9a-z])(?:[0-9]{{4}}[-/.年][0-9]{{1,2}}[-/.月][0-9]{{1,2}}日?"
    r"|[0-9]{1,2}[-/.][0-9]{1,2}[-/.][0-9]{4}"
    rf"|(?:{_DAY}(?: of| de)?[ -]{_MONTH}|{_MONTH} {_DAY})(?:,| de)?[ -][0-9]{{4}})(?![0-9])",
    re.IGNORECASE,
)


class _DateWords(parser.parserinfo):
    MONTHS = [tuple(names.split()) for names in _MONTH_NAMES]  # type: ignore[misc]  # noqa: RUF012
    JUMP = [*parser.parserinfo.JUMP, "de"]  # noqa: RUF012


_WORDS = _DateWords()


class Moment(NamedTuple):
    """A day, a time of day, or both."""

    day: date | None
    clock: time | None
    zone: str  # as RFC 3339 writes it, or "" if the text gives none

    def spellings(self) -> Iterator[str]:
        """Those of ISO 8601, the fullest first, and then two others whose order is never in doubt."""
        clocks = [self.clock.isoformat()] if self.clock else []
        if self.clock and not (self.clock.second or self.clock.microsecond):
            clocks.append(self.clock.isoformat("minutes"))
        for lead in (f"{self.day}T", f"{self.day} ") if self.day else ("",):
            yield from (f"{lead}{clock}{self.zone}" for clock in clocks)
        if self.day and not self.clock:
            yield from (self.day.isoformat(), f"{self.day:%Y/%m/%d}", f"{self.day:%d.%m.%Y}")


def moments_of(text: str) -> list[Moment]:
    """Every moment that the whole text may mean: `03/04/2025` has two."""
    has_clock = _CLOCK.search(text) is not None
    if len(text) > _MAX_CHARS or (has_clock and (_NAMED_ZONE.search(text) or _PERIOD.search(text))):
        return []  # a name such as CST stands for several zones, and the end of a period is no offset
    zone = _ZONE.search(text) if has_clock else None
    bare = _CLOCK_POINT.sub(":", text[: zone.start()] if zone else text).translate(_CHINESE_PARTS)
    orders = (False,) if _YEAR_FIRST.match(text) else (False, True)
    found = (_parse(bare, day_first, has_clock, _offset(zone)) for day_first in orders)
    return list(dict.fromkeys(moment for moment in found if moment and _holds_every_part(moment, bare)))


def left_out_of(text: str, conversation: str) -> tuple[str, str]:
    """The "pm" and the zone that the conversation gives for the time at the text's end, if it is sure."""
    given: set[tuple[str, str]] = set()
    if ours := _LAST_CLOCK.search(text):
        for theirs in _GIVEN_CLOCK.finditer(conversation):
            half, later_by = (theirs["half"] or "").lower(), int(ours["hour"]) - int(theirs["hour"])
            if ours["minute"] == (theirs["minute"] or "00") and (
                later_by == 0 or (later_by, half) == (12, "p")
            ):
                given.add((f" {half}m" if half and not later_by else "", theirs["zone"] or ""))
    return given.pop() if len(given) == 1 else ("", "")


def is_same_moment(first: str, second: str) -> bool:
    """The second may choose between two readings of the first, and add or drop a part. It may change none."""
    theirs = moments_of(second)
    first, named_zones = _NAMED_ZONE.subn("", first)
    if named_zones and any(each.zone in ("Z", "+00:00") for each in theirs):
        return False
    if not moments_of(first) and (dated := DATE.search(first)):
        first = dated[0]
    if theirs and (ours := moments_of(first)):
        return any(
            all(a == b or not (a and b) for a, b in zip(one, other, strict=True))
            and ((one.day and other.day) or (one.clock and other.clock))
            for one in ours
            for other in theirs
        )
    if (month := month_named(first)) and theirs and all(t.day and t.day.month != month for t in theirs):
        return False
    said = parts_of(second)
    said += [part % 100 for part in said if part > 1000] + [part - 12 for part in said if 12 < part < 24]
    return not Counter(parts_of(first)) - Counter(said)


def month_named(text: str) -> int | None:
    return next(filter(None, map(_WORDS.month, re.findall(r"[^\W\d_]+", text))), None)


def parts_of(text: str) -> list[int]:
    """The numbers in a date or a time, whole or not. The name of a month counts as its number."""
    words = re.findall(r"[0-9]{1,9}|[^\W\d_]+", text)
    parts = (int(word) if word.isascii() and word.isdigit() else _WORDS.month(word) for word in words)
    return [part for part in parts if part is not None]


def _parse(text: str, day_first: bool, has_clock: bool, zone: str) -> Moment | None:
    try:
        one, other = (
            parser.parse(text, _WORDS, default=d, dayfirst=day_first, ignoretz=True) for d in _DEFAULTS
        )
    except (ValueError, OverflowError, ArithmeticError):
        return None
    if (one.time() == other.time()) != has_clock:
        return None
    clock = one.time() if has_clock else None
    if one.date() == other.date() and f"{one.year:04}" in text:
        return Moment(one.date(), clock, zone)
    says_no_day = (one.date(), other.date()) == tuple(default.date() for default in _DEFAULTS)
    return Moment(None, clock, zone) if has_clock and says_no_day else None


def _holds_every_part(moment: Moment, text: str) -> bool:
    """dateutil drops what it cannot place: it reads `10:30 11:45` as 11:45."""
    read: list[int] = []
    if day := moment.day:
        read += [day.year, day.month, day.day, int(day.isoformat().replace("-", ""))]
    if clock := moment.clock:
        read += [clock.hour, clock.hour % 12 or 12, clock.minute, clock.second]
    return not Counter(filter(None, parts_of(_FRACTION.sub("", text)))) - Counter(read)


def _offset(zone: re.Match[str] | None) -> str:
    if zone is None:
        return ""
    return f"{zone['sign']}{int(zone['hours']):02}:{zone['minutes'] or '00'}" if zone["sign"] else "Z"
