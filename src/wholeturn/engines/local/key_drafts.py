"""Guesses at the text between two values of a JSON object: the next key, in the spacing used so far.

The grammar cannot force it, since keys may come in any order and with any whitespace.
"""

import json
import re
from collections.abc import Iterable, Sequence
from itertools import pairwise

TAIL_BYTES = 4096
_STRING = rb'"(?:[^"\\\n]|\\.)*+"'
_MEMBER = re.compile(rb"[{,](\s*)(" + _STRING + rb")(:[ ]?)")
# A brace or a comma, and as much of a key as has been written.
_GAP = re.compile(rb'(?:([{])|,)(\s*(?:"[^"\\\n]*+(?:"|":)?)?)\Z')
_NO_OPEN_STRING = re.compile(rb'(?:[^"]|' + _STRING + rb")*+\Z")
_STRING_VALUE = re.compile(rb":[ ]?(" + _STRING + rb")")
_MAX_SEARCHED = 256
_USUAL_COMMA_BLANK, _USUAL_COLON = b" ", b": "


class KeyDrafter:
    """Guesses an object's next key from the order of the keys in its schema."""

    def __init__(self, key_lists: Iterable[Sequence[str]], prompt: bytes = b"") -> None:
        self._prompt = prompt
        self._first_beside: dict[bytes, bytes] = {}
        self._next: dict[bytes, list[bytes]] = {}
        self._first: list[bytes] = []
        for keys in key_lists:
            spelled = [json.dumps(key, ensure_ascii=False).encode(errors="replace") for key in keys]
            self._first.append(spelled[0])
            self._first_beside = dict.fromkeys(spelled, spelled[0]) | self._first_beside
            for key, following in pairwise(spelled):
                self._next.setdefault(key, []).append(following)

    def continuations(self, written: bytes) -> list[bytes]:
        """Texts that may come next, likeliest first."""
        tail = written[-TAIL_BYTES:]
        if (gap := _GAP.search(tail, max(len(tail) - 200, 0))) is None:
            return []
        members = list(_MEMBER.finditer(tail, 0, gap.start()))
        last = members[-1] if members else None
        if last and not _NO_OPEN_STRING.match(tail, last.end(), gap.start()):
            return []
        if last and gap[1]:
            keys = self._opening_keys(last[2], tail[: gap.start()])
        else:
            keys = self._next.get(last[2], []) if last else self._first
        blank, quote, begun = gap[2].partition(b'"')
        if not quote:
            usual = last[1] if last and (last[1] or last[0][:1] == b",") else _USUAL_COMMA_BLANK
            if (gap[1] and not blank) or not usual.startswith(blank):  # only the model knows how it indents
                return []
            blank = usual[len(blank) :]
        members_text = (key + (last[3] if last else _USUAL_COLON) for key in keys)
        return [
            (b"" if quote else blank) + text[len(quote + begun) :].rstrip()
            for text in members_text
            if text.startswith(quote + begun)
        ]

    def _opening_keys(self, last_key: bytes, before: bytes) -> list[bytes]:
        """In a list, an object is like the one before it. An inner object is unlike the outer one, and the
        prompt tends to give its keys soon after the last string value, such as the name of a tool.
        """
        same = self._first_beside.get(last_key)
        if before.rstrip().endswith(b","):
            return sorted(self._first, key=lambda key: key != same)
        values = _STRING_VALUE.findall(before)
        start = max(self._prompt.find(values[-1]), 0) if values else 0
        keys = list(dict.fromkeys(self._first))[:_MAX_SEARCHED]
        return sorted(
            keys,
            key=lambda key: (key == same, self._prompt.find(key + b":", start) % (len(self._prompt) + 1)),
        )
