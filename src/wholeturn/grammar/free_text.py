"""Free text in a grammar, up to the marker that ends it.

A marker ends a stretch of text only at a *place* where it is not quoted. Anywhere else it stays inside
the stretch's lexeme: as plain text if it has no token, and by its token's twin if it has (see `Guide`).
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from wholeturn.formats.pieces import NEVER, Marker, Piece, is_token
from wholeturn.grammar.lark import ANYTHING, Lark, avoiding, before_tag_ends, either, not_starting, text

_SIGNS = "<>=\"'"  # llguidance allows all the tokens without these at one stroke (see `Guide`)


@dataclass(frozen=True, slots=True)
class Stretch:
    """The rules for one stretch of free text."""

    to_end: str  # a rule for text that no marker ends
    through: dict[Marker, str]  # for each marker, a rule for the text before it and the marker itself


@dataclass(frozen=True, slots=True)
class FreeTextRules:
    """Writes the rules for free text, given where a marker in it counts as markup."""

    lark: Lark
    place: str  # matches the text before a marker that is markup
    not_first: Piece = NEVER  # how the text may not begin
    names: str = ""  # what fills a name there; by default, any name

    def until(self, markers: Iterable[Marker]) -> Stretch:
        markers, place = list(markers), self.place
        spelled = [marker.text for marker in markers if marker.token is None]
        ended = f"{place} {either(map(text, spelled))}"
        unended = f" & ~({ended} {ANYTHING})" if spelled else ""
        through = {
            marker: self._lexeme(f"({place} {text(marker.text)}) & ~({ended} /(?s:.+)/)")
            if marker.token is None
            else f"{self._lexeme(place + unended)} <[{marker.token}]>"
            for marker in markers
        }
        return Stretch(self.without(spelled), through)

    def without(self, spellings: Sequence[str]) -> str:
        """A rule for text that holds none of `spellings` where they would be markup.

        Only its first lexeme matters. The others admit nothing more, but make masks cheap while they match.
        """
        bodies = [ANYTHING]
        if spellings:
            exact = f"{ANYTHING} & ~({self.place} {either(map(text, spellings))} {ANYTHING})"
            bodies = [exact, avoiding(spellings), *before_tag_ends(spellings)]
        lexemes = list(map(self._lexeme, bodies))
        starts = [
            Piece((atoms,)).spell() for atoms in self.not_first.alternatives if not any(map(is_token, atoms))
        ]
        if starts and (signs := min(sum(map(value.count, _SIGNS)) for value in (*starts, *spellings))):
            more = f"([{_SIGNS}][^{_SIGNS}]*){{0,{signs - 1}}}" if signs > 1 else ""
            lexemes.append(self.lark.terminal(f"/[^{_SIGNS}]*{more}/"))
        return self.lark.rule(*lexemes)

    def _lexeme(self, body: str) -> str:
        return self.lark.terminal(not_starting(body, self.lark.as_text(self.not_first, name=self.names)))
