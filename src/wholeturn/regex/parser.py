r"""Reads the regexes that people write, in ECMA-262, Python or Rust spelling.

`\d` and `\w` are ASCII, as JSON Schema has them.
"""

import re
from functools import cache

import regex

from wholeturn.core.tenancy import cache_per_tenant
from wholeturn.regex import tree
from wholeturn.regex.tree import Ahead, Anchor, Chars, Concat, Either, Regex, Repeat, Roughly

MAX_GROUP_DEPTH = 64
MAX_COUNT = 1_000_000

_SPACE = tree.chars(
    [(9, 13), (0x2000, 0x200A), *tree.one_of(" \xa0\u1680\u2028\u2029\u202f\u205f\u3000\ufeff").ranges]
)
_CLASSES = {"d": tree.chars([(48, 57)]), "w": tree.WORD, "s": _SPACE}
_CLASSES |= {name.upper(): tree.all_but(members) for name, members in _CLASSES.items()}
_CONTROLS = {"n": "\n", "r": "\r", "t": "\t", "f": "\f", "v": "\v", "a": "\a", "e": "\x1b", "b": "\b"}
_ANCHORS = {
    "A": Anchor("start"),
    "Z": Anchor("end"),
    "z": Anchor("end"),
    "b": Anchor("boundary"),
    "B": Anchor("no boundary"),
}
_NOT_NEWLINE = tree.all_but(tree.one_of("\n"))
_QUANTIFIER = re.compile(r"[*+?]|\{(\d+)\}|\{(\d+),(\d*)\}|\{,(\d+)\}")
_HEX = re.compile(r"[xu]\{([0-9a-fA-F]+)\}|x([0-9a-fA-F]{2})|u([0-9a-fA-F]{4})|U([0-9a-fA-F]{8})")
_LOW_SURROGATE = re.compile(r"\\u([dD][c-fC-F][0-9a-fA-F]{2})")
_OCTAL = re.compile(r"[0-7]{1,3}")
_CONTROL_LETTER = re.compile(r"c([A-Za-z])")
_PROPERTY = re.compile(r"[pP](?:\{[\w =^&.-]+\}|[A-Z])")
_POSIX = re.compile(r"\[:\^?[a-z]+:\]")
_BACK_REFERENCE = re.compile(r"\\([1-9][0-9]?)|\\k<(\w+)>|\(\?P=(\w+)\)")
_FLAGS = re.compile(r"\?([aimsux]*)(?:-([imsux]+))?([:)])")
_NAME = re.compile(r"\?P?<([^\W\d]\w*)>")
_LOOK = re.compile(r"\?(<?)([=!])")
_BLANK = re.compile(r"(?:\s|#.*)+")


class RegexError(ValueError):
    """The text is not a regex that we can read."""


@cache_per_tenant(maxsize=1024)
def parse(source: str) -> Regex:
    parser = _Parser(source)
    whole = parser.alternatives(depth=0)
    if parser.at < len(source):
        raise parser.error("a `)` has no `(`")
    return whole


@cache
def _every_char() -> str:
    return "".join(map(chr, range(tree.LAST_CODE + 1)))


@cache_per_tenant(maxsize=128)
def _named_class(spelling: str) -> Chars:
    runs = regex.finditer(f"{spelling}+", _every_char())
    return tree.chars((run.start(), run.end() - 1) for run in runs)


def _both_cases(members: Chars) -> Chars:
    codes = (code for low, high in members.ranges for code in range(low, min(high, 0x600) + 1))
    swapped = (other for code in codes if len(other := chr(code).swapcase()) == 1)
    return tree.chars([*members.ranges, *((ord(char), ord(char)) for char in swapped)])


class _Parser:
    def __init__(self, source: str) -> None:
        self.source = source
        self.at = 0
        self.flags: frozenset[str] = frozenset()
        self.groups: dict[str, Regex] = {}
        self.group_count = 0

    def error(self, reason: str) -> RegexError:
        return RegexError(f"{reason} (at character {self.at})")

    def take(self, text: str) -> bool:
        found = self.source.startswith(text, self.at)
        self.at += len(text) * found
        return found

    def match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := pattern.match(self.source, self.at):
            self.at = found.end()
        return found

    def next_char(self, otherwise: str) -> str:
        if self.at == len(self.source):
            raise self.error(otherwise)
        self.at += 1
        return self.source[self.at - 1]

    def skip_blanks(self) -> None:
        if "x" in self.flags:
            self.match(_BLANK)

    def alternatives(self, depth: int) -> Regex:
        if depth > MAX_GROUP_DEPTH:
            raise self.error(f"groups nest more than {MAX_GROUP_DEPTH} deep")
        branches = [self.sequence(depth)]
        while self.take("|"):
            branches.append(self.sequence(depth))
        return branches[0] if len(branches) == 1 else Either(tuple(branches))

    def sequence(self, depth: int) -> Regex:
        items: list[Regex] = []
        self.skip_blanks()
        while self.at < len(self.source) and self.source[self.at] not in "|)":
            item = self.quantified(self.atom(depth))
            items.extend(item.items if isinstance(item, Concat) else [item])
            self.skip_blanks()
        return items[0] if len(items) == 1 else Concat(tuple(items))

    def quantified(self, item: Regex) -> Regex:
        self.skip_blanks()
        if not (found := self.match(_QUANTIFIER)):
            return item
        if len(found[0]) > 24:
            raise self.error(f"a count is over {MAX_COUNT}")
        exactly, low, high, up_to = (int(count) if count else None for count in found.groups())
        least = exactly or low or int(found[0] == "+")
        most = next((count for count in (exactly, high, up_to) if count is not None), None)
        if most is not None and most < least:
            raise self.error(f"the counts in {found[0]} are out of order")
        if least > MAX_COUNT:
            raise self.error(f"a count is over {MAX_COUNT}")
        repeat = Repeat(item, least, 1 if found[0] == "?" else most)
        if self.take("+"):  # possessive: it may match less than the plain repeat
            return Roughly(repeat)
        self.take("?")
        return repeat

    def atom(self, depth: int) -> Regex:
        if found := self.match(_BACK_REFERENCE):
            name = found[found.lastindex or 0]
            if name not in self.groups:
                raise self.error(f"{found[0]} refers to no earlier group")
            return Roughly(Repeat(self.groups[name], 0, 1), self.groups[name])
        if self.source[self.at] in "*+?":
            raise self.error(f"`{self.source[self.at]}` has nothing to repeat")
        match char := self.next_char(""):
            case "(":
                return self.group(depth)
            case "[":
                return self.bracket()
            case ".":
                return tree.ANY_CHAR if "s" in self.flags else _NOT_NEWLINE
            case "^":
                return Anchor("line start" if "m" in self.flags else "start")
            case "$":
                return Anchor("line end" if "m" in self.flags else "end")
            case "\\" if self.source[self.at : self.at + 1] in _ANCHORS:
                return _ANCHORS[self.next_char("")]
        member = self.escape() if char == "\\" else char
        return self.cased(tree.one_of(member)) if isinstance(member, str) else member

    def cased(self, members: Chars) -> Chars:
        return _both_cases(members) if "i" in self.flags else members

    def group(self, depth: int) -> Regex:
        outer_flags, names = self.flags, []
        look, atomic = self.match(_LOOK), self.take("?>")
        if look or atomic:
            pass
        elif flags := self.match(_FLAGS):
            self.flags = (self.flags | set(flags[1])) - set(flags[2] or "")
            if flags[3] == ")":
                return tree.EMPTY
        else:
            self.group_count += 1
            names = [str(self.group_count), *(named.groups() if (named := self.match(_NAME)) else ())]
            if self.source.startswith("?", self.at):
                raise self.error("this kind of `(?` group is not supported")
        inner = self.alternatives(depth + 1)
        if not self.take(")"):
            raise self.error("a `(` is never closed")
        self.flags = outer_flags
        self.groups.update(dict.fromkeys(names, inner))
        if look:
            wanted = look[2] == "="
            return Roughly(tree.EMPTY, inner if wanted else None) if look[1] else Ahead(inner, wanted)
        return Roughly(inner) if atomic else inner

    def bracket(self) -> Chars:
        negated = self.take("^")
        ranges: list[tuple[int, int]] = []
        # `[]` and `[^]` are whole classes in ECMA-262. Elsewhere that `]` is a member, and another follows.
        rest = self.source[self.at + 1 :].partition("[")[0]
        if "]" in rest and self.take("]"):
            ranges.append((93, 93))
        while not self.take("]"):
            low = self.member()
            if isinstance(low, Chars):
                ranges.extend(low.ranges)
            elif self.source.startswith("-]", self.at) or not self.take("-"):
                ranges.append((ord(low), ord(low)))
            elif isinstance(high := self.member(), Chars):
                ranges.extend([*tree.one_of(low + "-").ranges, *high.ranges])
            elif high < low:
                raise self.error(f"the range {low!r}-{high!r} is out of order")
            else:
                ranges.append((ord(low), ord(high)))
        members = self.cased(tree.chars(ranges))
        return tree.all_but(members) if negated else members

    def member(self) -> Chars | str:
        if posix := self.match(_POSIX):
            return self.named(f"(?a:[{posix[0]}])")
        char = self.next_char("a `[` is never closed")
        return self.escape() if char == "\\" else char

    def named(self, spelling: str) -> Chars:
        try:
            return _named_class(spelling)
        except regex.error:
            raise self.error(f"{spelling} is not a known class") from None

    def escape(self) -> Chars | str:
        if found := self.match(_PROPERTY):
            return self.named("\\" + found[0])
        if found := self.match(_HEX):
            code = int(found[found.lastindex or 0], 16)
            if 0xD800 <= code < 0xDC00 and (low := self.match(_LOW_SURROGATE)):
                code = 0x10000 + ((code - 0xD800) << 10) + int(low[1], 16) - 0xDC00
            if code > tree.LAST_CODE:
                raise self.error(f"\\{found[0]} is not a character")
            return chr(code)
        if found := self.match(_OCTAL):
            return chr(int(found[0], 8))
        if found := self.match(_CONTROL_LETTER):
            return chr(ord(found[1]) % 32)
        char = self.next_char("it ends in a backslash")
        if char in _CLASSES:
            return _CLASSES[char]
        if char.isascii() and char.isalnum() and char not in _CONTROLS:
            raise self.error(f"\\{char} is not a known escape")
        return _CONTROLS.get(char, char)
