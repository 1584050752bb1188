"""What is known of a job's next tokens before the model runs: a chain of forced tokens, guesses and masks.

All of a job's grammar work happens here, so that the scheduler can run it on another thread. Guesses
go through the same questions as real tokens (is anything forced? what is allowed?), which is why the
output is the same with them and without.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from wholeturn.core.errors import GenerationFault
from wholeturn.core.job import Job
from wholeturn.engines.local.drafts import Drafter, Guess
from wholeturn.engines.local.runner import TokenIds
from wholeturn.grammar.guide import Compiler, Guide, allowed_tokens

_MAX_GUESSES = 12
_MAX_FORCED_TOKENS = 1024  # then the chain stops, so that the time for one stays bounded
# llguidance cannot roll back a grammar that uses these lexeme options.
_NO_ROLLBACK = re.compile(r"\b(max_tokens|stop)\s*=")


@dataclass(frozen=True, slots=True)
class Link:
    """One position. The links after it hold only if its token turns out to be `expected`."""

    forced: int | None = None
    allowed: TokenIds | None = None  # None: any token
    guess: Guess | None = None
    fed: bool = False  # the guess was good enough to build on; otherwise it is kept only to learn from

    @property
    def expected(self) -> int | None:
        return self.guess.token if self.guess and self.fed else self.forced


def can_draft(job: Job) -> bool:
    return not _NO_ROLLBACK.search(job.rules.grammar or "")


class Lookahead:
    def __init__(self, job: Job, compiler: Compiler, drafter: Drafter | None) -> None:
        self._job = job
        self._compiler = compiler
        self._drafter = drafter
        self._guide: Guide | None = None
        self._ahead: list[int] = []  # what the last chain assumed, and the guide has taken

    def chain(self, taken: Sequence[int], room: int, step_worth: float) -> list[Link]:
        """Up to `room` links, after the tokens `taken` since the last call.

        `step_worth` is how many tokens fed in vain cost as much as this job's share of one more step.
        """
        self._catch_up(taken)
        links: list[Link] = []
        chance, guesses = 1.0, 0
        forced = self._forced()
        try:
            while len(links) < min(room, _MAX_FORCED_TOKENS) and not self._ended:
                if forced:
                    for token in forced[: room - len(links)]:
                        self._assume(token)
                        links.append(Link(forced=token))
                    forced = self._forced()
                    continue
                allowed = allowed_tokens(self._guide.mask()) if self._guide else None
                guess = self._drafter.guess(self._ahead, allowed) if self._drafter else None
                links.append(Link(allowed=allowed, guess=guess))
                if guess is None or guesses == _MAX_GUESSES:
                    break
                chance *= guess.chance
                affordable = step_worth * chance / (1 - chance)
                if affordable < 1:
                    break
                self._assume(guess.token)
                forced = self._forced()
                if affordable < 1 + len(forced):
                    break
                links[-1] = Link(allowed=allowed, guess=guess, fed=True)
                guesses += 1
        except GenerationFault:
            if not links:  # a fault further on counts only if the job gets there
                raise
        return links

    @property
    def _ended(self) -> bool:
        return bool(self._ahead) and self._ahead[-1] in self._job.rules.end_ids

    def _catch_up(self, taken: Sequence[int]) -> None:
        if self._drafter:
            self._drafter.extend(taken)
        if self._guide is None and self._job.rules.needs_masks:
            self._guide = self._compiler.guide(self._job.rules, self._job.generated)
        agreed = 0
        while agreed < min(len(taken), len(self._ahead)) and taken[agreed] == self._ahead[agreed]:
            agreed += 1
        if self._guide:
            self._guide.rollback(len(self._ahead) - agreed)
        for token in taken[agreed:]:
            self._assume(token)
        self._ahead = []

    def _assume(self, token: int) -> None:
        if self._guide and not self._guide.advance(token):
            raise GenerationFault(f"the grammar refused token {token}, which it had offered")
        self._ahead.append(token)

    def _forced(self) -> list[int]:
        return self._guide.forced() if self._guide else []
