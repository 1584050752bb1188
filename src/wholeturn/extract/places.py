"""Where each value of an answer stands in its input, with the words around it."""

import json
from collections.abc import Sequence

from wholeturn.extract.documents import Section
from wholeturn.extract.rows import Place
from wholeturn.values.passages import Passages, sources_of

_CONTEXT_CHARS = 30  # on each side
_PASSAGE_CHARS = 120


def places(answer: str, sections: Sequence[Section]) -> dict[str, Place | None]:
    """Only the input is searched, so a value that comes from the instruction or the schema has no place."""
    texts = [each.content if isinstance(each.content, str) else "" for each in sections]
    found: dict[str, Place | None] = {}
    for source in sources_of(json.loads(answer), Passages(texts)):
        at, start, end = source.message, source.start or 0, source.end or 0
        found[source.pointer] = (
            None if at is None else Place(sections[at].name, start, end, _context(texts[at], start, end))
        )
    return found


def _context(text: str, start: int, end: int) -> str:
    passage = text[start:end]
    if len(passage) > _PASSAGE_CHARS:
        passage = f"{passage[: _PASSAGE_CHARS // 2]}…{passage[-_PASSAGE_CHARS // 2 :]}"
    before = "…" * (start > _CONTEXT_CHARS) + text[max(start - _CONTEXT_CHARS, 0) : start]
    after = text[end : end + _CONTEXT_CHARS] + "…" * (end + _CONTEXT_CHARS < len(text))
    return " ".join(f"{before}[{passage}]{after}".split())
