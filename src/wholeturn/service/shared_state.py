"""What all front ends of one engine must agree on: their load, the suspects, and when it last spoke.

A lone service keeps the books itself. With several, their supervisor does, and each has a ledger there.
"""

import asyncio
from typing import NamedTuple, Protocol

from wholeturn.core.limits import Limits
from wholeturn.service.quarantine import CrashQuarantine, Fingerprint


class Load(NamedTuple):
    """Choices, by where they are."""

    preparing: int = 0
    queued: int = 0
    running: int = 0


class Ledger(Protocol):
    """One front end's access to the books. Plain methods are notices, which take effect in order."""

    def report(self, load: Load) -> None: ...

    async def admit(self, load: Load, room: int) -> bool:
        """Report a load that counts a new request, and say whether all loads then fit in `room`."""

    async def total(self) -> Load: ...

    def blame(self, fingerprints: tuple[Fingerprint, ...], crash: int) -> None: ...

    def clear(self, fingerprints: tuple[Fingerprint, ...]) -> None: ...

    async def quarantined(self, fingerprints: tuple[Fingerprint, ...]) -> Fingerprint | None: ...

    async def silence_s(self, own_s: float) -> float:
        """For how long no front end has heard from the engine, given that this one has not for `own_s`."""


class Books:
    def __init__(self, limits: Limits) -> None:
        self.loads: dict[LocalLedger, Load] = {}
        self.suspects = CrashQuarantine(limits, _now)
        self.heard = float("-inf")


class LocalLedger:
    def __init__(self, books: Books) -> None:
        self._books = books

    def close(self) -> None:
        """The front end is gone, and its requests with it."""
        self._books.loads.pop(self, None)

    def report(self, load: Load) -> None:
        self._books.loads[self] = load

    async def admit(self, load: Load, room: int) -> bool:
        self.report(load)
        return sum(await self.total()) <= room

    async def total(self) -> Load:
        return Load(*map(sum, zip(*self._books.loads.values(), strict=True)))

    def blame(self, fingerprints: tuple[Fingerprint, ...], crash: int) -> None:
        self._books.suspects.blame(fingerprints, crash)

    def clear(self, fingerprints: tuple[Fingerprint, ...]) -> None:
        self._books.suspects.clear(fingerprints)

    async def quarantined(self, fingerprints: tuple[Fingerprint, ...]) -> Fingerprint | None:
        return self._books.suspects.quarantined(fingerprints)

    async def silence_s(self, own_s: float) -> float:
        self._books.heard = max(self._books.heard, _now() - own_s)
        return _now() - self._books.heard


def _now() -> float:
    return asyncio.get_running_loop().time()
