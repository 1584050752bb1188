"""A semaphore that shares its places among tenants, and among the requests of each tenant."""

import asyncio
import contextlib
import itertools
from collections import deque
from collections.abc import AsyncIterator, Hashable
from dataclasses import dataclass, field
from typing import Any


@dataclass(eq=False, slots=True)
class _Share:
    """The places of one tenant, or of one of its requests."""

    turn: int  # when it arrived, or last took or gave back a place
    users: int = 0  # that hold a place or wait for one
    held: int = 0
    requests: dict[Hashable, "_Share"] = field(default_factory=dict)  # of a tenant
    waiters: deque[asyncio.Future[None]] = field(default_factory=deque)  # of a request


class FairQueue:
    """A free place goes to the tenant that holds the fewest, and there to the request that holds the fewest.

    Equals take turns.
    """

    def __init__(self, capacity: float) -> None:
        self.capacity = capacity
        self.held = 0
        self._tenants: dict[str, _Share] = {}
        self._turns = itertools.count()

    @contextlib.asynccontextmanager
    async def place(self, tenant: str, request: Hashable = None) -> AsyncIterator[None]:
        outer = self._tenants.setdefault(tenant, _Share(next(self._turns)))
        inner = outer.requests.setdefault(request, _Share(next(self._turns)))
        outer.users, inner.users = outer.users + 1, inner.users + 1
        inner.waiters.append(granted := asyncio.get_running_loop().create_future())
        try:
            self.grant()
            await asyncio.shield(granted)
            yield
        finally:
            if granted.done():
                self._count(outer, inner, -1)
            else:
                inner.waiters.remove(granted)
            outer.users, inner.users = outer.users - 1, inner.users - 1
            if not inner.users:
                del outer.requests[request]
            if not outer.users:
                del self._tenants[tenant]
            self.grant()

    def grant(self) -> None:
        """Give out the free places. Call it after raising `capacity`."""
        while self.held < self.capacity and (outer := _neediest(self._tenants)):
            inner = _neediest(outer.requests)
            assert inner
            inner.waiters.popleft().set_result(None)
            self._count(outer, inner, 1)

    def waiting(self) -> list[Any]:
        """The requests that wait for a place."""
        shares = (each for tenant in self._tenants.values() for each in tenant.requests.items())
        return [request for request, share in shares if share.waiters]

    def _count(self, outer: _Share, inner: _Share, places: int) -> None:
        self.held += places
        for share in (outer, inner):
            share.held, share.turn = share.held + places, next(self._turns)


def _neediest(shares: dict[Any, _Share]) -> _Share | None:
    waiting = (share for share in shares.values() if share.users > share.held)
    return min(waiting, key=lambda share: (share.held, share.turn), default=None)
