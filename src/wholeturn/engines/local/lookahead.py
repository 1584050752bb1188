"""What is known of a job's next tokens before the model runs: a chain of forced tokens, guesses and masks.

All of a job's grammar work happens here, so that the scheduler can run it on another thread. Guesses
go through the same questions as real tokens (is anything forced? what is allowed?), which is why the
output is the same with them and without.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from wholeturn.core.errors import GenerationFault
from wholeturn.core.job import Job
from wholeturn.engines.local.drafts import Drafter, Guess
from wholeturn.engines.local.network import TokenIds
from wholeturn.grammar.guide import Compiler, Guide, allowed_tokens

_FEW_IDS = 1024  # up to here, scoring only the allowed tokens beats the whole output layer
_MAX_GUESSES = 23
_MAX_FORCED_TOKENS = 1024  # then the chain stops, so that the time for one stays bounded


@dataclass(frozen=True, slots=True)
class Position:
    """One place in a chain. Those after it hold only if its token turns out to be `expected`."""

    forced: int | None = None
    allowed: TokenIds | None = None  # None: any token
    guess: Guess | None = None
    fed: bool = False  # the guess was good enough to build on; otherwise it is kept only to learn from
    decisive: bool = True  # many tokens are allowed, or they begin different words or numbers

    @property
    def expected(self) -> int | None:
        return self.guess.token if self.guess and self.fed else self.forced


class Lookahead:
    """Makes one job's chains, with its guide and its drafter."""

    def __init__(self, job: Job, compiler: Compiler, drafter: Drafter | None) -> None:
        self._job = job
        self._compiler = compiler
        self._drafter = drafter
        self._guide: Guide | None = None  # takes only what is certain, so it never has to go back
        self._length = len(job.generated)

    def chain(self, taken: Sequence[int], tokens_left: int, step_worth: float) -> list[Position]:
        """Up to `tokens_left` positions, after the tokens `taken` since the last call.

        `step_worth` is how many tokens fed in vain cost as much as this job's share of one more step.
        """
        self._catch_up(taken)
        guide = self._guide
        positions: list[Position] = []
        ahead: list[int] = []
        chance, guesses = 1.0, 0
        forced = _forced(guide)
        try:
            while len(positions) < min(tokens_left, _MAX_FORCED_TOKENS) and not self._has_ended(ahead):
                if forced:
                    forced = forced[: tokens_left - len(positions)]
                    _advance(guide, forced)
                    ahead += forced
                    positions += [Position(forced=token) for token in forced]
                    forced = _forced(guide)
                    continue
                allowed = allowed_tokens(guide.mask()) if guide else None
                guess = self._drafter.guess(ahead, allowed) if self._drafter else None
                decisive = guide is None or self._is_decisive(guide, allowed)
                positions.append(Position(allowed=allowed, guess=guess, decisive=decisive))
                if guess is None or guesses == _MAX_GUESSES:
                    break
                chance *= guess.chance
                affordable = step_worth * chance / (1 - chance)
                if affordable < 1:
                    break
                if guide and guide is self._guide:
                    guide = guide.fork()
                _advance(guide, [guess.token])
                ahead.append(guess.token)
                forced = _forced(guide)
                if affordable < 1 + len(forced):
                    break
                positions[-1] = replace(positions[-1], fed=True)
                guesses += 1
        except GenerationFault:
            if not positions:  # a fault further on counts only if the job gets there
                raise
        return positions

    def _is_decisive(self, guide: Guide, allowed: TokenIds | None) -> bool:
        if allowed is None or len(allowed) > _FEW_IDS:
            return True
        spellings = self._compiler.vocabulary.token_bytes
        if guide.tokens and spellings[guide.tokens[-1]].endswith(
            b'"'
        ):  # it may not have meant a string's end
            return True
        initials = {spellings[token].lstrip(b' "')[:1] for token in allowed.tolist()}
        return sum(map(bytes.isalnum, initials)) > 1

    def _has_ended(self, ahead: list[int]) -> bool:
        return bool(ahead) and ahead[-1] in self._job.rules.end_ids

    def _catch_up(self, taken: Sequence[int]) -> None:
        if self._drafter:
            self._drafter.extend(taken)
        if self._guide is None and self._job.rules.needs_masks:
            self._guide = self._compiler.guide(self._job.rules, self._job.generated)
        if self._guide:
            _advance(self._guide, taken[len(self._guide.tokens) - self._length :])
        self._length += len(taken)


def _advance(guide: Guide | None, tokens: Sequence[int]) -> None:
    for token in tokens:
        if guide and not guide.advance(token):
            raise GenerationFault(f"the grammar refused token {token}, which it had offered")


def _forced(guide: Guide | None) -> list[int]:
    return guide.forced() if guide else []
