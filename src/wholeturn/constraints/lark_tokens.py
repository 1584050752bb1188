"""The tokens of a user's Lark grammar, in llguidance's dialect."""

import re
from collections.abc import Iterator

from wholeturn.schema.complete.partial import finished

_STRING = r'"(?:[^"\\\n]|\\.)*"'
_LINE_BREAK = r"\n(?:\s|(?://|\#)[^\n]*)*+"  # with the blank lines and comments after it
_TOKEN = re.compile(
    rf"""(?P<skip>[ \t\r]+|(?://|\#)[^\n]*|->[ \t]*\w+|{_LINE_BREAK}(?=\|)) | (?P<end>{_LINE_BREAK})
      | [?!]?(?P<rule>\w[\w-]*)(?:\.-?\d+)?[ \t]*:(?!:) | (?P<ignore>%ignore)
      | %import[ \t]+common(?:\.(?P<one>\w+)(?:[ \t]*->[ \t]*(?P<alias>\w+))?|[ \t]*\((?P<some>[\w\s,]+)\))
      | (?P<inline>%(?:json|regex|llguidance|int_ranges))\s*(?=\{{)
      | (?P<token><[^<>\s]+>) | (?P<reference>@[\w-]+) | (?P<option>stop|max_tokens|temperature)\s*=(?!=)
      | (?P<low>{_STRING})[ \t]*\.\.[ \t]*(?P<high>{_STRING}) | (?P<string>{_STRING})(?P<any_case>i\b)?
      | /(?P<regex>(?:[^/\\]|\\.)+)/(?P<flags>[imsux]*)
      | (?P<name>\w[\w-]*) | (?P<count>[*+?]|\{{[\d\s,]+\}}|~[ \t]*\d+(?:\.\.\d+)?) | .""",
    re.VERBOSE,
)


def tokens(grammar: str) -> Iterator[re.Match[str]]:
    """Without blanks, comments, or the JSON after an `inline` token. The last is always an `end`."""
    grammar, at = grammar + "\n", 0
    while token := _TOKEN.match(grammar, at):
        at = found[1] if token["inline"] and (found := finished(grammar, token.end())) else token.end()
        if not token["skip"]:
            yield token
