"""Vets a user's Lark grammar, which becomes one part of the grammar for a whole turn."""

import json
import re

from wholeturn.constraints.gbnf import GrammarError, Translation
from wholeturn.schema.partial import finished

_TOKEN = re.compile(
    r"""(?P<comment>(?://|\#)[^\n]*) | (?P<string>"(?:[^"\\\n]|\\.)*") | (?P<regex>/(?:[^/\\]|\\.)+/)
      | (?P<inline>%(?:json|regex|llguidance|int_ranges))\s*(?=\{) | (?P<token><[^<>\s]+>) | (?P<reference>@[\w-]+)
      | \b(?P<option>stop|max_tokens|temperature)\s*=(?!=)""",
    re.VERBOSE,
)
_REFUSED_OPTIONS = {
    "stop": "use `suffix=` or `lazy`, which keep the text that ends the lexeme",
    "max_tokens": "bound the lexeme by characters, as in /.{0,200}/",
    "temperature": "set it on the request",
}
_LITERAL_IN_REGEX = re.compile(r"(?:[^\\.\[\](){}*+?|^$]|\\[^\w])+(?![*?{])")


def vet(text: str) -> Translation:
    """Refuses what cannot be part of a larger grammar, or cannot be checked as text."""
    phrases: list[str] = []
    kept, copied, at = [], 0, 0
    while token := _TOKEN.search(text, at):
        at = token.end()
        if problem := _problem(token):
            line = text.count("\n", 0, token.start()) + 1
            raise GrammarError(f"line {line}: {problem}")
        if token["string"] and (found := finished(token[0], 0)):
            phrases.append(found[0])
        elif token["regex"]:
            phrases += [re.sub(r"\\(.)", r"\1", run) for run in _LITERAL_IN_REGEX.findall(token[0][1:-1])]
        elif token["inline"] and (found := finished(text, at)):
            if token["inline"] == "%llguidance":
                # These two would change how the whole turn is matched.
                options = {
                    key: value
                    for key, value in found[0].items()
                    if key not in ("no_forcing", "allow_invalid_utf8")
                }
                kept += [text[copied:at], json.dumps(options)]
                copied = found[1]
            at = found[1]
    return Translation("".join([*kept, text[copied:]]), phrases, None)


def _problem(token: re.Match[str]) -> str | None:
    if token["token"]:
        return (
            f"{token[0]} names a token, but a constraint is on text; put it in quotes to match its spelling"
        )
    if token["reference"]:
        return f"{token[0]} refers to another grammar, and there is none"
    if token["option"]:
        return f"`{token['option']}=` is not supported; {_REFUSED_OPTIONS[token['option']]}"
    return None
