"""Vets a user's Lark grammar, which becomes one part of the grammar for a whole turn."""

import json
import re

from wholeturn.constraints.gbnf import GrammarError, Translation
from wholeturn.constraints.search import Phrase
from wholeturn.schema.complete.partial import finished

_TOKEN = re.compile(
    r"""(?P<comment>(?://|\#)[^\n]*) | (?P<string>"(?:[^"\\\n]|\\.)*") | (?P<regex>/(?:[^/\\]|\\.)+/)
      | (?P<inline>%(?:json|regex|llguidance|int_ranges))\s*(?=\{) | (?P<token><[^<>\s]+>)
      | (?P<reference>@[\w-]+) | \b(?P<option>stop|max_tokens|temperature)\s*=(?!=)""",
    re.VERBOSE,
)
_REFUSED_OPTIONS = {
    "stop": "use `suffix=` or `lazy`, which keep the text that ends the lexeme",
    "max_tokens": "bound the lexeme by characters, as in /.{0,200}/",
    "temperature": "set it on the request",
}
_SEQUENCE_END = re.compile(r"i?[ \t]*(?:[|)\]\r\n#]|//|->|$)")
_LITERAL_IN_REGEX = re.compile(r"(?:[^\\.\[\](){}*+?|^$]|\\[^\w])+(?![*?{])")


def vet(text: str) -> Translation:
    """Refuses what cannot be part of a larger grammar, or cannot be checked as text."""
    phrases: list[Phrase] = []
    kept, copied, at = [], 0, 0
    while token := _TOKEN.search(text, at):
        at = token.end()
        if problem := _problem(token):
            line = text.count("\n", 0, token.start()) + 1
            raise GrammarError(f"line {line}: {problem}")
        if token["string"] and (found := finished(token[0], 0)):
            first = text[max(token.start() - 80, 0) : token.start()].rstrip().endswith((":", "|", "(", "["))
            phrases.append(Phrase(found[0], first, last=_SEQUENCE_END.match(text, at) is not None))
        elif token["regex"]:
            runs = _LITERAL_IN_REGEX.findall(token[0][1:-1])
            phrases += [Phrase(re.sub(r"\\(.)", r"\1", run)) for run in runs]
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
