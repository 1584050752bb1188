"""Which requests may be what crashes the engine.

Nothing tells us the cause of a crash, so each request in flight is a suspect: as a whole, and field by
field, since a client may send one bad field with many prompts. A turn that ends well clears its own traits.
"""

import time
from collections.abc import Callable, Iterable
from dataclasses import fields, replace
from typing import NamedTuple

from cachetools import LRUCache, TTLCache

from wholeturn.core.limits import Limits
from wholeturn.planning.plan import Plan
from wholeturn.service.tasks import digest

_TRAITS_KEPT = 1 << 16


class Trait(NamedTuple):
    param: str | None  # None: the request as a whole
    digest: bytes
    # A value that has been served is taken for harmless. A grammar is not: its cost depends on the output.
    provable: bool = True


def traits_of(plan: Plan, constraint_param: str, constraint_key: bytes) -> tuple[Trait, ...]:
    """All that the engine is told of a request."""
    request, prompt = plan.request, plan.prompt
    values = {
        field.name: value
        for group in (request.sampling, request.stopping)
        for field in fields(group)
        if field.name not in ("strings", "token_ids") and (value := getattr(group, field.name)) is not None
        if value or field.default is None
    }
    values |= {**request.engine_fields, **({"model": plan.adapter} if plan.adapter else {})}
    values |= {"max_tokens": request.max_tokens} if request.max_tokens else {}
    # Integers hash alike in every process, and a long prompt would be slow to pickle.
    told = (
        hash(prompt.tokens),
        [each.file.digest for each in prompt.images],
        replace(prompt, tokens=(), images=()),
    )
    values["messages" if plan.chat.messages else "prompt"] = told
    traits = [Trait(constraint_param, constraint_key, provable=False)] if plan.compiled.grammar else []
    traits += (Trait(name, digest(value)) for name, value in values.items())
    return (*traits, Trait(None, digest([trait.digest for trait in traits]), provable=False))


class Suspects:
    def __init__(self, limits: Limits, clock: Callable[[], float] = time.monotonic) -> None:
        self._max_crashes = limits.max_crashes
        self._crashes: TTLCache[Trait, frozenset[int]] = TTLCache(_TRAITS_KEPT, limits.crash_life_s, clock)
        self._harmless: LRUCache[Trait, bool] = LRUCache(_TRAITS_KEPT // 16)

    def blame(self, traits: Iterable[Trait], crash: int) -> None:
        for trait in traits:
            if trait not in self._harmless:
                self._crashes[trait] = self._crashes.get(trait, frozenset()) | {crash}

    def acquit(self, traits: Iterable[Trait]) -> None:
        for trait in traits:
            self._crashes.pop(trait, None)
            if trait.provable:
                self._harmless[trait] = True

    def accuse(self, traits: Iterable[Trait]) -> Trait | None:
        """The first of the traits that has been in flight at too many crashes."""
        return next((t for t in traits if len(self._crashes.get(t, ())) >= self._max_crashes), None)
