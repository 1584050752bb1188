"""Which engine a turn goes to: the one that holds its conversation, unless that one is much busier."""

import hashlib
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate

from cachetools import LRUCache

from wholeturn.core.request import Chat, Request
from wholeturn.service.tasks import digest

_PROMPTS_KEPT, _PLACEMENTS_KEPT = 1 << 16, 1024
# A raw prompt's history is its sentences, or else its runs of so many tokens.
_OPENING, _MOST_SENTENCES, _TOKENS_PER_PIECE = 256, 4096, 16
_SENTENCE_END = re.compile(r"[.?!。\n]")
_MUCH_MORE, _SLACK = 1.25, 3


@dataclass(frozen=True, slots=True)
class Lineage:
    """Ties a request to the earlier turns of its conversation, with no help from the client."""

    session: str  # from the conversation's opening, so every process finds the same
    prefixes: tuple[int, ...]  # a hash for each length of the history, shortest first

    @classmethod
    def of(cls, request: Request) -> "Lineage":
        pieces: list[object]
        opening: object
        if isinstance(prompt := request.prompt, Chat):
            pieces = [(message.role, message.content, message.calls) for message in prompt.messages]
            roles = [message.role for message in prompt.messages]
            opening = pieces[: roles.index("user") + 1 if "user" in roles else 1]
        elif isinstance(source := prompt.source, str):
            opening, pieces = source[:_OPENING], [*_SENTENCE_END.split(source, _MOST_SENTENCES)[:-1]]
        else:
            starts = range(0, len(source) - _TOKENS_PER_PIECE + 1, _TOKENS_PER_PIECE)
            opening, pieces = source[:_OPENING], [source[at : at + _TOKENS_PER_PIECE] for at in starts]
        whose = request.tenant, request.model
        _, *prefixes = accumulate(pieces, lambda before, piece: hash((before, piece)), initial=hash(whose))
        return cls(digest((whose, opening)).hex()[:32], tuple(prefixes))


class Router:
    """Remembers which cache has read each conversation. A cache is an engine, or one rank of one.

    A new conversation is placed by rendezvous hashing, so front ends that share nothing mostly agree.
    """

    def __init__(self) -> None:
        self._read_by: LRUCache[int, str] = LRUCache(_PROMPTS_KEPT)
        self._placed = Counter[str]()  # conversations, lately

    def choose(self, lineage: Lineage, loads: Mapping[str, int], last: str | None) -> str:
        """`loads` has the caches to choose from. A turn's further jobs stay with its `last` one."""
        if last is not None and last in loads:
            return last
        calm = _without_outliers(loads)
        earlier = (self._read_by.get(prefix) for prefix in reversed(lineage.prefixes))
        if (chosen := next(filter(None, earlier), "")) not in calm:
            evenly_used = _without_outliers({name: self._placed[name] for name in calm}, slack=1)
            chosen = max(
                evenly_used, key=lambda name: hashlib.sha256((lineage.session + name).encode()).digest()
            )
            self._placed[chosen] += 1
            if self._placed.total() > _PLACEMENTS_KEPT * len(loads):
                self._placed = Counter({name: self._placed[name] // 2 for name in loads})
        self._read_by.update(dict.fromkeys(lineage.prefixes[-1:], chosen))
        return chosen


def _without_outliers(counts: Mapping[str, int], slack: int = _SLACK) -> list[str]:
    most = _MUCH_MORE * sum(counts.values()) / len(counts) + slack
    return [name for name, count in counts.items() if count < most]
