"""A record of every token of a turn and where it came from, those that were taken back included."""

import codecs
import math
from collections.abc import Sequence
from dataclasses import replace

from wholeturn.core.insight import Origin, OtherToken, Trace, TracedSteer, TracedToken
from wholeturn.core.job import TokenScore
from wholeturn.turn.plan import Plan
from wholeturn.turn.transcript import Transcript

_ALTERNATIVES = 5


class Tracer:
    def __init__(self, plan: Plan, transcript: Transcript) -> None:
        self._plan = plan
        self._transcript = transcript
        self._spellings = plan.model.vocabulary.token_bytes
        self._guide = transcript.guide.fork()  # it trails behind, to tell which tokens were a choice
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="ignore")
        self._tokens: list[TracedToken] = []
        self._standing: list[int] = []  # the places in `_tokens` of those that were not taken back
        self._steers: list[TracedSteer] = []

    def catch_up(self) -> None:
        transcript, done = self._transcript, len(self._standing)
        for token, score in zip(transcript.tokens[done:], transcript.scores[done:], strict=True):
            free = self._plan.rules.grammar is None or self._guide.is_choice(token)
            self._add(
                token, "forced" if not free else "drafted" if score and score.drafted else "chosen", score
            )
            self._guide.advance(token)

    def steered(self, reason: str, detail: str, keep: int, written: Sequence[int]) -> None:
        for index in self._standing[keep:]:
            self._tokens[index] = replace(self._tokens[index], taken_back=True)
        if self._standing[keep:]:
            self._decoder.reset()
        del self._standing[keep:]
        self._guide.rollback(len(self._guide.tokens) - keep)
        self._steers.append(TracedSteer(len(self._tokens), reason, detail))
        for token in written:
            self._add(token, "written", None)
            self._guide.advance(token)

    def trace(self, pointers: Sequence[str | None]) -> Trace:
        """`pointers` has one for each of the first tokens that stand."""
        for index, pointer in zip(self._standing, pointers, strict=False):
            self._tokens[index] = replace(self._tokens[index], pointer=pointer)
        prompt = self._plan.model.vocabulary.spell(self._plan.prompt.tokens).decode(errors="replace")
        return Trace(prompt, tuple(self._tokens), tuple(self._steers))

    def _add(self, token: int, origin: Origin, score: TokenScore | None) -> None:
        others = tuple(
            OtherToken(self._spellings[other].decode(errors="replace"), math.exp(logprob))
            for other, logprob in (score.alternatives[:_ALTERNATIVES] if score else ())
            if other < len(self._spellings)
        )
        text = self._decoder.decode(self._spellings[token])
        self._standing.append(len(self._tokens))
        probability = math.exp(score.logprob) if score else None
        self._tokens.append(TracedToken(token, text, origin, probability=probability, alternatives=others))
