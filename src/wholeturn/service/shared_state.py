"""What all front ends must agree on: their load, the quarantine, and when the engine last spoke.

A lone service holds this itself. With several, their supervisor holds it, and each calls it through a proxy.
"""

import asyncio
from typing import NamedTuple

from wholeturn.core.limits import Limits
from wholeturn.service.quarantine import CrashQuarantine, Fingerprint


class Load(NamedTuple):
    """Counts of choices, by where they are."""

    preparing: int = 0
    queued: int = 0
    running: int = 0


class SharedState:
    """The state itself. Its plain methods are notices, which take effect in order."""

    def __init__(self, limits: Limits) -> None:
        self._loads: dict[int, Load] = {}  # by the front end's process id
        self._quarantine = CrashQuarantine(limits, _now)
        self._heard = float("-inf")

    def report(self, pid: int, load: Load) -> None:
        self._loads[pid] = load

    async def total(self) -> Load:
        return Load(*map(sum, zip(*self._loads.values(), strict=True)))

    def blame(self, fingerprints: tuple[Fingerprint, ...], crash: int) -> None:
        self._quarantine.blame(fingerprints, crash)

    def clear(self, fingerprints: tuple[Fingerprint, ...]) -> None:
        self._quarantine.clear(fingerprints)

    async def quarantined(self, fingerprints: tuple[Fingerprint, ...]) -> Fingerprint | None:
        return self._quarantine.quarantined(fingerprints)

    async def silence_s(self, own_s: float) -> float:
        """For how long no front end has heard from the engine, given that this one has not for `own_s`."""
        self._heard = max(self._heard, _now() - own_s)
        return _now() - self._heard


def _now() -> float:
    return asyncio.get_running_loop().time()
