"""A string with no escapes in a grammar, through the marker that closes it.

Each closer ends a lexeme. After it, the next markup competes with more of the string, which may not
begin as that markup does.
"""

from collections.abc import Sequence

from wholeturn.formats.encodings.raw import QUOTES, RawText
from wholeturn.formats.pieces import Marker, Piece, slot
from wholeturn.formats.value_schema import Node
from wholeturn.grammar.lark import (
    ANYTHING,
    Lark,
    avoiding,
    before_tag_ends,
    class_of,
    either,
    not_starting,
    text,
    without,
)
from wholeturn.schema.compile.strings import raw_string_terminal


def raw_text_rule(
    lark: Lark,
    raw: RawText,
    branches: Sequence[Node],
    not_first: Sequence[str] = (),
    words: Sequence[str] = (),
) -> str:
    """The strings of `branches`. Those with limits may not begin as `not_first` says, and take in `words`."""
    writer = _RawRules(lark, raw)
    strings = [branch for branch in branches if branch.get("type") == "string" and "enum" not in branch]
    if any(raw_string_terminal(node) == raw_string_terminal({}) for node in strings):
        return writer.any_string()
    listed = _listed(branches)
    options = [writer.closed(either([*listed, *words]))] if listed or words else []
    for node in strings:
        body = not_starting(f"({raw_string_terminal(node)})", not_first)
        # Where the string cannot end yet, a closer's token would otherwise be taken for text.
        can_end_anywhere = not (node.get("minLength") or {"pattern", "format"} & node.keys())
        closed = writer.closed(without(body, writer.spelled if can_end_anywhere else writer.spellings))
        options.append(closed if {"pattern", "format"} & node.keys() else f"{closed} {writer.going_on()}")
    return lark.rule(*options)


def raw_strings(branches: Sequence[Node]) -> list[str]:
    free = (node for node in branches if node.get("type") == "string")
    return _listed(branches) + [f"({raw_string_terminal(node)})" for node in free]


def _listed(branches: Sequence[Node]) -> list[str]:
    return [text(value) for branch in branches for value in branch.get("enum", ()) if isinstance(value, str)]


class _RawRules:
    def __init__(self, lark: Lark, raw: RawText) -> None:
        self._lark = lark
        self._raw = raw
        markers = dict.fromkeys(atoms[-1] for atoms in raw.closer.alternatives)
        self.spellings = [marker.spelling for marker in markers if isinstance(marker, Marker)]
        self.spelled = [m.spelling for m in markers if isinstance(m, Marker) and m.token is None]
        self._markup = lark.as_text(raw.following.as_text)
        # Any text may come before a closer, so one with no text of its own stands for all.
        self._closer_of_any = raw.closer.where(lambda atoms: len(atoms) == 1) or raw.closer
        self._nest = lark.as_text(raw.nest.as_text)
        self._nest_end = either(lark.as_text(raw.nest_end.as_text))

    def closed(self, body: str) -> str:
        return self._lark.piece(slot("value") + self._raw.closer, value=body)

    def any_string(self) -> str:
        if not self.spelled:
            return self._lark.rule(f"{either(map(self._stretch, self._bodies()))} {self.going_on()}")
        # A string that has held no tag so far is over if a tag comes where markup usually does. If it were
        # not, a model that leaves out a required key would be led to spell its next tag into the string.
        firsts = {marker[0] for marker in self.spelled}
        plain = f"/[^{class_of(firsts)}]*/"
        tag = [text(self._raw.usual_gap + first) for first in firsts]
        after_plain = self._lark.rule(f"{self._stretches(tag)} {self.going_on()}", '""')
        tagged = [f"({without(ANYTHING, self.spelled)} & ~{plain})", avoiding(self.spelled, "+")]
        tagged += before_tag_ends(self.spelled) + self._with_nests()
        return self._lark.rule(
            f"{self._stretch(plain)} {after_plain}",
            f"{either(map(self._stretch, tagged))} {self.going_on()}",
        )

    def going_on(self) -> str:
        return f"{self._stretches()}*"

    def _stretches(self, not_first: Sequence[str] = ()) -> str:
        """More of the string, after a closer."""
        bodies = [not_starting(body, [*self._markup, *not_first]) for body in self._bodies()]
        # These admit nothing more, but make masks cheap while the next markup is being written.
        markup = [Piece((atoms,)).spell() for atoms in self._raw.following.as_text.trimmed.alternatives]
        if in_tag := before_tag_ends([*markup, *self.spellings]):
            bodies += ["/[^<]*/", *(() if not_first else in_tag)]
        return self._lark.rule(*map(self._stretch, bodies))

    def _bodies(self) -> list[str]:
        """Text up to a closer. The last of these only makes masks cheap."""
        if self.spelled:
            return [without(ANYTHING, self.spelled), *self._with_nests(), avoiding(self.spelled)]
        if not self._nest:
            return [ANYTHING]
        # While a nest is open the lexeme cannot end, so the closer's token is taken for text.
        firsts = self._raw.nest.each(lambda atoms: atoms[:1]).as_text.alternatives
        return [f"{ANYTHING} & ~({self._open_nest(ANYTHING)})", avoiding([str(first) for (first,) in firsts])]

    def _with_nests(self) -> list[str]:
        """The lexer is greedy, so it follows this text past the closers of its nests."""
        plain = without(ANYTHING, self.spelled)
        return [f"({self._open_nest(plain)} {self._nest_end})+ {plain}"] if self._nest else []

    def _open_nest(self, before: str) -> str:
        inside = f"({ANYTHING} & ~({ANYTHING} {self._nest_end} {ANYTHING}))"
        unquoted = f"({ANYTHING} /[^{class_of(QUOTES)}]/)?"
        lead = unquoted if before == ANYTHING else f"(({unquoted}) & {before})"
        return f"{lead} {either(self._nest)} {inside}"

    def _stretch(self, body: str) -> str:
        return self._lark.piece(slot("value") + self._closer_of_any, value=f"({body})")
