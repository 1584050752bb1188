"""Some templates never write a past call, but show the model an example of one. SmolLM3's does."""

import json
import re
from dataclasses import dataclass
from typing import Any, Self

from wholeturn.formats.learning.samples import NAMES

# A JSON object with blanks to fill in, or a list of those, between a pair of tags.
_EXAMPLE = re.compile(
    r'(?P<open><(?P<tag>[^<>\s]+)>\s*(?P<list>\[\s*)?)\{\s*"name"\s*:[^,\n]{1,60},\s*"(?P<key>\w+)"\s*:'
    r".{1,300}?(?P<close>(?(list)\])\s*</(?P=tag)>)",
    re.DOTALL,
)


@dataclass(frozen=True, slots=True)
class Example:
    """The example of a call in a template's instructions."""

    open: str
    arguments_key: str
    close: str
    listed: bool  # all calls stand in one list

    @classmethod
    def find(cls, prompt: str) -> Self | None:
        found = _EXAMPLE.search(prompt)
        return cls(found["open"], found["key"], found["close"], bool(found["list"])) if found else None

    def spell(self, calls: tuple[dict[str, Any], ...]) -> str:
        objects = [
            json.dumps({"name": name, self.arguments_key: arguments}, ensure_ascii=False)
            for name, arguments in zip(NAMES, calls, strict=False)
        ]
        bodies = [", ".join(objects)] if self.listed else objects
        return "\n".join(self.open + body + self.close for body in bodies)
