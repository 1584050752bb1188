"""Keeps to a job's rules without having the server mask each token.

The server streams freely, and each token is checked. An illegal one is a *slip*: the stream is dropped, and
the token is replaced. A server with our hook writes the rest of the job under masks. On any other, the
replacement is what the grammar forces there, or else one token that the model draws among those allowed, and
the job then ends. The runner starts the next, which the server's prefix cache makes cheap.

Keeping a legal token and drawing again for an illegal one gives the same distribution as a mask does.
"""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import replace
from itertools import takewhile
from typing import TypeVar

import numpy as np

from wholeturn.core.errors import GenerationFault
from wholeturn.core.job import Job, MaskRules, Step
from wholeturn.core.limits import Limits
from wholeturn.engines import Repair
from wholeturn.engines.http.client import Client
from wholeturn.engines.threads import in_thread
from wholeturn.grammar.guide import Compiler, Guide, allowed_tokens

_Result = TypeVar("_Result")
_DRAWS = 4  # where neither the allowed tokens nor the others are few enough to list


def keeping_to_rules(
    job: Job, client: Client, compiler: Compiler, limits: Limits
) -> AsyncGenerator[Step, None]:
    """The job's steps, by the cheapest way that `job.masks` and the server allow."""
    if not job.rules.needs_masks:
        return client.complete(job)
    # Bans and soft rules forbid what the model is likely to write, so under them a slip is likely.
    likely = job.masks == "after_slip" and replace(job.rules, grammar=None).needs_masks
    if client.masks and (job.masks == "now" or likely):
        return client.complete(replace(job, masks="now"))
    return _CheckedJob(job, client, compiler, limits).steps()


class _CheckedJob:
    """One job that begins without masks."""

    def __init__(self, job: Job, client: Client, compiler: Compiler, limits: Limits) -> None:
        self._job = job
        self._client = client
        self._compiler = compiler
        self._limits = limits
        self._last_position = len(job.generated) + job.max_new_tokens
        self._scored = job.sampling.logprobs is not None  # then the model writes even what is forced
        rules = job.rules
        self._has_soft_rules = replace(rules, grammar=None).needs_masks
        few = rules.allowed_ids is not None and len(rules.allowed_ids) <= client.max_listed
        # What the server can see to by itself. Where that is too strict, a repair follows the true mask.
        self._hints = MaskRules(
            rules.end_ids, allowed_ids=rules.allowed_ids if few else None, excluded=rules.excluded
        )

    async def steps(self) -> AsyncGenerator[Step, None]:
        guide, dictated = await self._in_thread(self._begin)
        if self._job.rules.banned:
            yield await self._draw(guide, [])
        if not self._tokens_left(guide):
            return
        async with aclosing(self._client.complete(self._free_job(guide, dictated))) as steps:
            async for step in steps:
                if len(taken := self._take(guide, step.tokens)) < len(step.tokens):
                    break  # before anything is yielded, so that the server stops at once
                yield replace(step, tokens=dictated + taken) if dictated else step
                dictated = ()
            else:
                return
        if dictated or taken:
            yield replace(step, tokens=dictated + taken, scores=step.scores and step.scores[: len(taken)])
        if not self._tokens_left(guide):
            return
        overruled: tuple[tuple[int, int], ...] = ((len(guide.tokens), step.tokens[len(taken)]),)
        if not self._client.masks or self._job.masks == "never":
            repair = await self._repair(guide, step.tokens[len(taken)])
            yield Repair(repair.tokens, repair.scores, overruled=overruled)
            return
        rest = replace(self._from_here(guide, self._job.rules, self._tokens_left(guide)), masks="now")
        async with aclosing(self._client.complete(rest)) as steps:
            async for step in steps:
                yield Repair(step.tokens, overruled=overruled) if overruled else step
                overruled = ()

    def _begin(self) -> tuple[Guide, tuple[int, ...]]:
        """The guide, and the text that the grammar dictates here. One token is always left to the server."""
        guide = self._compiler.guide(self._job.rules, self._job.generated)
        forced = [] if self._scored or guide.must_end else guide.forced()
        return guide, self._take(guide, forced[: self._job.max_new_tokens - 1])

    def _tokens_left(self, guide: Guide) -> int:
        return 0 if guide.ended else self._last_position - len(guide.tokens)

    def _take(self, guide: Guide, tokens: tuple[int, ...] | list[int]) -> tuple[int, ...]:
        def legal(token: int) -> bool:
            return guide.allows(token) and guide.advance(token)

        wanted = tokens[: self._tokens_left(guide)]
        return tuple(
            takewhile(legal, wanted) if self._has_soft_rules else wanted[: guide.advance_all(wanted)]
        )

    def _from_here(self, guide: Guide, rules: MaskRules, tokens: int) -> Job:
        generated = tuple(guide.tokens)
        return replace(self._job, generated=generated, max_new_tokens=tokens, rules=rules, masks="never")

    def _free_job(self, guide: Guide, dictated: tuple[int, ...]) -> Job:
        hints, left = self._hints, self._tokens_left(guide)
        if (early := self._job.rules.min_tokens - len(guide.tokens)) > 0:
            hints, left = replace(hints, excluded=hints.end_ids + hints.excluded), min(left, early)
        job = self._from_here(guide, hints, left)
        if job.generated == dictated:  # to the server this is still the turn's first job
            return replace(job, prompt=job.prompt + dictated, generated=())
        return job

    async def _repair(self, guide: Guide, refused: int) -> Step:
        if self._scored:
            return await self._draw(guide, [refused])
        if forced := await self._take_forced(guide):
            return Step(forced)
        return Step((await self._draw(guide, [refused])).tokens + await self._take_forced(guide))

    async def _take_forced(self, guide: Guide) -> tuple[int, ...]:
        return self._take(guide, await self._in_thread(guide.forced))

    async def _draw(self, guide: Guide, refused: list[int]) -> Step:
        """Drawing again until a legal token comes gives the masked distribution."""
        allowed = allowed_tokens(await self._in_thread(guide.mask))
        is_allowed = np.zeros(self._compiler.vocabulary.size, dtype=bool)
        is_allowed[allowed] = True
        others, most = np.flatnonzero(~is_allowed), self._client.max_listed
        asked, likely = self._job.sampling.logprobs, list[int]()
        for draws_left in reversed(range(_DRAWS)):
            # Low ids come next after those that the model has shown a liking for: they are the common tokens.
            if len(allowed) <= min(most, len(others)) or not draws_left:
                rules = replace(self._hints, allowed_ids=_first(most, likely, allowed[:most].tolist()))
            else:
                rules = MaskRules(self._hints.end_ids, excluded=_first(most, refused, others[:most].tolist()))
            job = self._from_here(guide, rules, 1)
            if min(len(allowed), len(others)) > most:
                alternatives = max(asked or 0, self._client.max_alternatives)
                job = replace(job, sampling=replace(job.sampling, logprobs=alternatives))
            for step in [step async for step in self._client.complete(job) if step.tokens]:
                if self._take(guide, step.tokens[:1]):
                    scores = () if asked is None else step.scores or ()
                    cut = tuple(s and replace(s, alternatives=s.alternatives[:asked]) for s in scores)
                    return Step(step.tokens[:1], cut or None)
                seen = [token for score in step.scores or () if score for token, _ in score.alternatives]
                for token in (step.tokens[0], *seen):
                    if token < len(is_allowed):
                        (likely if is_allowed[token] else refused).append(token)
        raise GenerationFault("the engine wrote tokens that it had been told not to")

    async def _in_thread(self, work: Callable[[], _Result]) -> _Result:
        return await in_thread(work, self._limits.step_timeout_s, "One mask (--step-timeout-s)")


def _first(most: int, preferred: list[int], rest: list[int]) -> tuple[int, ...]:
    return tuple(dict.fromkeys(preferred + rest))[:most]
