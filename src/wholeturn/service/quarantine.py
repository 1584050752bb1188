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

_FINGERPRINTS_KEPT = 1 << 16


class Fingerprint(NamedTuple):
    """The digest of one field of a request."""

    param: str | None  # None: the request as a whole
    digest: bytes
    # A value that has been served is taken for harmless. A grammar is not: its cost depends on the output.
    provable: bool = True


def fingerprints_of(plan: Plan, constraint_param: str, constraint_key: bytes) -> tuple[Fingerprint, ...]:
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
    fingerprints = (
        [Fingerprint(constraint_param, constraint_key, provable=False)] if plan.compiled.grammar else []
    )
    fingerprints += (Fingerprint(name, digest(value)) for name, value in values.items())
    return (
        *fingerprints,
        Fingerprint(None, digest([fingerprint.digest for fingerprint in fingerprints]), provable=False),
    )


class CrashQuarantine:
    """Counts the crashes that each fingerprint was in flight at."""

    def __init__(self, limits: Limits, clock: Callable[[], float] = time.monotonic) -> None:
        self._max_crashes = limits.max_crashes
        self._crashes: TTLCache[Fingerprint, frozenset[int]] = TTLCache(
            _FINGERPRINTS_KEPT, limits.crash_life_s, clock
        )
        self._harmless: LRUCache[Fingerprint, bool] = LRUCache(_FINGERPRINTS_KEPT // 16)

    def blame(self, fingerprints: Iterable[Fingerprint], crash: int) -> None:
        for fingerprint in fingerprints:
            if fingerprint not in self._harmless:
                self._crashes[fingerprint] = self._crashes.get(fingerprint, frozenset()) | {crash}

    def clear(self, fingerprints: Iterable[Fingerprint]) -> None:
        for fingerprint in fingerprints:
            self._crashes.pop(fingerprint, None)
            if fingerprint.provable:
                self._harmless[fingerprint] = True

    def quarantined(self, fingerprints: Iterable[Fingerprint]) -> Fingerprint | None:
        """The first of the traits that has been in flight at too many crashes."""
        return next((t for t in fingerprints if len(self._crashes.get(t, ())) >= self._max_crashes), None)
