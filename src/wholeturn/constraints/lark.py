"""Vets a user's Lark grammar, which becomes one part of the grammar for a whole turn."""

import json
import re

from wholeturn.constraints.gbnf import GrammarError, Translation
from wholeturn.constraints.lark_tokens import tokens
from wholeturn.constraints.search import Phrase
from wholeturn.schema.complete.partial import finished

_REFUSED_OPTIONS = {
    "stop": "use `suffix=` or `lazy`, which keep the text that ends the lexeme",
    "max_tokens": "bound the lexeme by characters, as in /.{0,200}/",
    "temperature": "set it on the request",
}
_WHOLE_TURN_OPTIONS = ("no_forcing", "allow_invalid_utf8")  # they would change how all of it is matched
_LITERAL_IN_REGEX = re.compile(r"(?:[^\\.\[\](){}*+?|^$]|\\[^\w])+(?![*?{])")


def vet(text: str) -> Translation:
    """Refuses what cannot be part of a larger grammar, or cannot be checked as text."""
    phrases: list[Phrase] = []
    kept, copied, read = [], 0, list(tokens(text))
    for at, token in enumerate(read):
        if problem := _problem(token):
            line = text.count("\n", 0, token.start()) + 1
            raise GrammarError(f"line {line}: {problem}")
        for string in filter(None, token.group("string", "low", "high")):
            if found := finished(string, 0):
                first = read[at - 1][0].endswith((":", "|", "(", "["))
                phrases.append(Phrase(found[0], first, last=read[at + 1][0].startswith(tuple("|)]\n"))))
        if token["regex"]:
            phrases += [
                Phrase(re.sub(r"\\(.)", r"\1", run)) for run in _LITERAL_IN_REGEX.findall(token["regex"])
            ]
        elif token["inline"] == "%llguidance" and (found := finished(text, token.end())):
            options = {key: value for key, value in found[0].items() if key not in _WHOLE_TURN_OPTIONS}
            kept += [text[copied : token.end()], json.dumps(options)]
            copied = found[1]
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
