"""Requests that have been shown to kill engines. Several front ends share one record of them.

`suspects.py` finds them. A request is refused afterwards. So are unusual settings, with any prompt, once
several killers have had them, unless they have ever been served. No tenant is refused for another's request.
"""

import asyncio
from collections.abc import AsyncGenerator
from dataclasses import replace
from typing import NamedTuple
from weakref import WeakValueDictionary

from cachetools import LRUCache, TTLCache

from wholeturn.core.limits import Limits
from wholeturn.planning.plan import Plan
from wholeturn.planning.tool_admission import ConstraintSpec
from wholeturn.service.clock import loop_time
from wholeturn.service.tasks import digest

_KEPT = 4096
_KILLERS_PER_SETTINGS = 3


class Fingerprint(NamedTuple):
    """Digests of all that an engine is told of a request."""

    settings: bytes  # with the tenant, and without the seed
    prompt: bytes
    unusual: bool  # the settings ask for more than plain text, and so could be the cause

    @classmethod
    def of(cls, plan: Plan, spec: ConstraintSpec) -> "Fingerprint":
        request, prompt, sampling = plan.request, plan.prompt, plan.sampling
        scored = sampling.logprobs, request.extras.prompt_logprobs
        asked = spec.constraint, spec.tools, sampling.logit_bias, request.engine_fields, plan.adapter
        limits = request.stopping, request.max_tokens
        settings = replace(sampling, seed=None), scored, limits, request.engine_fields, plan.adapter
        # Integers hash alike in every process, and a long prompt would be slow to pickle.
        told = hash(prompt.tokens), [image.file.digest for image in prompt.images], sampling.seed
        return cls(
            digest((request.tenant, replace(spec, in_full=None), settings)),
            digest(told),
            unusual=any(asked) or scored != (None, None),
        )


class Quarantine:
    """The record itself, and the lock under which suspects are tried."""

    def __init__(self, limits: Limits) -> None:
        self._killers: TTLCache[bytes, frozenset[bytes]] = TTLCache(  # their prompts, by their settings
            _KEPT, limits.crash_life_s, loop_time
        )
        self._served: LRUCache[bytes, bool] = LRUCache(_KEPT)
        self._trials: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def trial(self, engine: str) -> AsyncGenerator[None, None]:
        """Yields when no other suspect runs on that engine. None will until this is closed."""
        async with self._trials.setdefault(engine, asyncio.Lock()):
            yield
            await asyncio.Event().wait()

    def convict(self, fingerprint: Fingerprint) -> None:
        settings, prompt, _ = fingerprint
        self._killers[settings] = self._killers.get(settings, frozenset()) | {prompt}

    def served(self, fingerprint: Fingerprint) -> None:
        self._served[fingerprint.settings] = True

    async def refusal(self, fingerprint: Fingerprint) -> str | None:
        """What has crashed the engine, if this request must be refused for it."""
        prompts = self._killers.get(fingerprint.settings, frozenset())
        if fingerprint.prompt in prompts:
            return "This request"
        suspect = fingerprint.unusual and fingerprint.settings not in self._served
        if suspect and len(prompts) >= _KILLERS_PER_SETTINGS:
            return "Each request with these settings"
        return None
