"""The string formats that we enforce, as regexes for the grammar and for finding endings."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class StringFormat:
    """What is known about one value of the `format` keyword."""

    sample: str  # what we fill in
    regex: str | None = None  # matches whole values
    exact: bool = False  # if not, the regex is wider than the format and the validator decides
    usual: str | None = None  # a pattern for the values that stricter readers, such as Pydantic, take too


_YEAR = r"(?:[1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_FOURTH = r"(?:0[48]|[2468][048]|[13579][26])"
_DAY_OF_YEAR = (
    r"(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
)
_DATE = rf"(?:{_YEAR}-{_DAY_OF_YEAR}|(?:\d\d{_FOURTH}|{_FOURTH}00)-02-29)"
_CLOCK = r"(?:[01]\d|2[0-3]):[0-5]\d"
_TIME = rf"(?:{_CLOCK}:[0-5]\d(?:\.\d+)?(?:[Zz]|[+-]{_CLOCK})|23:59:60(?:\.\d+)?(?:[Zz]|\+00:00))"
_SPAN = r"T(?:\d+H(?:\d+M)?(?:\d+S)?|\d+M(?:\d+S)?|\d+S)"
_DURATION = rf"P(?:\d+W|{_SPAN}|(?:\d+Y(?:\d+M)?(?:\d+D)?|\d+M(?:\d+D)?|\d+D)(?:{_SPAN})?)"
_OCTET = r"(?:\d|[1-9]\d|1\d\d|2[0-4]\d|25[0-5])"
_IPV4 = rf"{_OCTET}(?:\.{_OCTET}){{3}}"
_HEX = "[0-9a-fA-F]"


def _ipv6() -> str:
    def groups(most: int) -> str:
        return f"(?:{_HEX}{{1,4}}(?::{_HEX}{{1,4}}){{0,{most - 1}}})?" if most else ""

    shortened = [f"{groups(left)}::{groups(7 - left)}" for left in range(8)]
    dotted = rf"(?:{groups(5)}::|{_HEX}{{1,4}}:)(?:{_HEX}{{1,4}}:){{0,5}}{_IPV4}"
    return "|".join([f"{_HEX}{{1,4}}(?::{_HEX}{{1,4}}){{7}}", *shortened, dotted])


def _address(letters: str, *, absolute: bool) -> str:
    def char(more: str) -> str:
        return rf"(?:[\w.~!$&'()*+,;={letters}{more}-]|%{_HEX}{_HEX})"

    host = rf"//(?:{char(':')}*@)?(?:\[[\w:.]+\]|{char('')}*)(?::\d*)?(?:/{char(':@/')}*)?"
    whole = rf"[a-zA-Z][a-zA-Z\d+.-]*:(?:{host}|/?(?:{char(':@')}{char(':@/')}*)?)"
    relative = rf"{host}|{char('@')}+(?:/{char(':@/')}*)?|/(?:{char(':@')}{char(':@/')}*)?|"
    return rf"(?:{whole}{'' if absolute else '|' + relative})(?:\?{char(':@/?')}*)?(?:#{char(':@/?')}*)?"


_WIDE = r"\u00a0-\U0010ffff"
_LABEL = r"[a-zA-Z\d](?:[a-zA-Z\d-]*[a-zA-Z\d])?"
_HOST = rf"{_LABEL}(?:\.{_LABEL})*"
_ATOM = r"[\w!#$%&'*+/=?^`{|}~-]+"
_MAILBOX = rf"^{_ATOM}(?:\.{_ATOM})*@(?:{_LABEL}\.)+[a-zA-Z]{{2,}}$"
_WEB = rf"^https?://{_HOST}(?::\d{{1,4}})?(?:[/?#].*)?$"
_NO_LEAP_SECOND = r"(?:^|[Tt])\d\d:\d\d:[0-5]"
_POINTER = r"(?:/(?:[^~/]|~[01])*)*"

FORMATS = {
    "date": StringFormat("1970-01-01", _DATE, exact=True),
    "time": StringFormat("00:00:00Z", _TIME, exact=True, usual=_NO_LEAP_SECOND),
    "date-time": StringFormat(
        "1970-01-01T00:00:00Z", f"{_DATE}[Tt]{_TIME}", exact=True, usual=_NO_LEAP_SECOND
    ),
    "duration": StringFormat("P0D", _DURATION),
    "uuid": StringFormat(
        "00000000-0000-0000-0000-000000000000", f"{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}", exact=True
    ),
    "ipv4": StringFormat("0.0.0.0", _IPV4, exact=True),
    "ipv6": StringFormat("::", _ipv6()),
    "hostname": StringFormat("example.com", _HOST),
    "idn-hostname": StringFormat("example.com", r"[^\x00-\x20]+"),
    "email": StringFormat(
        "a@example.com", rf'(?:{_ATOM}(?:\.{_ATOM})*|"[ -~]+")@(?:{_HOST}|\[[\w:.]+\])', usual=_MAILBOX
    ),
    "idn-email": StringFormat("a@example.com", r"[^\x00-\x1f]+@[^\x00-\x20@]+", usual=_MAILBOX),
    "uri": StringFormat("https://example.com", _address("", absolute=True), usual=_WEB),
    "uri-reference": StringFormat("", _address("", absolute=False)),
    "iri": StringFormat("https://example.com", _address(_WIDE, absolute=True), usual=_WEB),
    "iri-reference": StringFormat("", _address(_WIDE, absolute=False)),
    "uri-template": StringFormat("", r"(?:[^\x00-\x20{}]|\{[^\x00-\x20{}]+\})*"),
    "json-pointer": StringFormat("", _POINTER, exact=True),
    "relative-json-pointer": StringFormat("0", rf"(?:0|[1-9]\d*)(?:#|{_POINTER})", exact=True),
    "regex": StringFormat(""),
}

# Pydantic's own formats are not enforced, but what we fill in should still load.
SAMPLES_OF_OTHER_FORMATS = {
    **{f"uuid{version}": f"00000000-0000-{version}000-8000-000000000000" for version in range(1, 9)},
    **dict.fromkeys(("ipvanyaddress", "ipvanyinterface", "ipv4interface"), "0.0.0.0"),
    **dict.fromkeys(("ipvanynetwork", "ipv4network"), "0.0.0.0/0"),
    **dict.fromkeys(("ipv6network", "ipv6interface"), "::/0"),
    "name-email": "a@example.com",
}
