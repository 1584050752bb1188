"""A record of every token of a turn and where it came from, those that were taken back included."""

import codecs
import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace

from wholeturn.core.insight import Origin, OtherToken, Trace, TracedSteer, TracedToken
from wholeturn.core.job import TokenScore
from wholeturn.turn.transcript import Transcript, said_before

_ALTERNATIVES = 5


class Tracer:
    """Builds a turn's `Trace` as the turn goes on."""

    def __init__(self, transcript: Transcript) -> None:
        plan = self._plan = transcript.plan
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
            origin: Origin = "forced" if not free else "drafted" if score and score.drafted else "chosen"
            self._standing.append(len(self._tokens))
            self._tokens.append(self._traced(token, origin, score))
            self._guide.advance(token)

    def steered(
        self, reason: str, detail: str, keep: int, written: Sequence[int], restates: bool = False
    ) -> None:
        dropped = self._standing[keep:]
        del self._standing[keep:]
        if dropped:
            self._decoder.reset()
        for index in dropped:
            self._tokens[index] = replace(self._tokens[index], taken_back=True)
        self._guide.rollback(len(self._guide.tokens) - keep)

        # A token that is only said again stays the model's own, in its place. Ours go in between.
        earlier = [self._tokens[index].id for index in dropped] if restates else []
        first = dropped[0] if dropped else len(self._tokens)
        old, read = self._tokens[first:], 0
        del self._tokens[first:]
        inserted: list[int] = []
        ours: list[TracedToken] = []
        for token, source in zip(written, said_before(written, earlier, self._spellings), strict=True):
            self._guide.advance(token)
            traced = self._traced(token, "written", None)
            if source is None:
                ours.append(traced)
                continue
            at = dropped[source] - first
            self._tokens += old[read:at]
            inserted += [first + at] * len(ours)
            self._stand([*ours, replace(old[at], text=traced.text, taken_back=False)])
            read, ours = at + 1, []
        self._tokens += old[read:]
        self._steers = [replace(each, at=each.at + bisect_left(inserted, each.at)) for each in self._steers]
        self._steers.append(TracedSteer(len(self._tokens), reason, detail))
        self._stand(ours)

    def standing(self) -> tuple[tuple[int, Origin], ...]:
        return tuple((self._tokens[index].id, self._tokens[index].origin) for index in self._standing)

    def trace(self, pointers: Sequence[str | None]) -> Trace:
        """`pointers` has one for each of the first tokens that stand."""
        for index, pointer in zip(self._standing, pointers, strict=False):
            self._tokens[index] = replace(self._tokens[index], pointer=pointer)
        prompt = self._plan.model.vocabulary.spell(self._plan.prompt.tokens).decode(errors="replace")
        return Trace(prompt, tuple(self._tokens), tuple(self._steers))

    def _stand(self, tokens: list[TracedToken]) -> None:
        self._standing += range(len(self._tokens), len(self._tokens) + len(tokens))
        self._tokens += tokens

    def _traced(self, token: int, origin: Origin, score: TokenScore | None) -> TracedToken:
        others = tuple(
            OtherToken(self._spellings[other].decode(errors="replace"), math.exp(logprob))
            for other, logprob in (score.alternatives[:_ALTERNATIVES] if score else ())
            if other < len(self._spellings)
        )
        text = self._decoder.decode(self._spellings[token])
        probability = math.exp(score.logprob) if score else None
        return TracedToken(token, text, origin, probability=probability, alternatives=others)
