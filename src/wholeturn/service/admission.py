"""Who may join the queue, and whose choices are in the engines. Several front ends share one of these.

An engine serves its own queue first come first served, and does not say how many jobs it can run. So that
queue is kept short, and a choice that stands in it ahead of a needier one is recalled to ours.
"""

import asyncio
import math
from collections import Counter, deque
from collections.abc import AsyncGenerator
from dataclasses import dataclass
from typing import NamedTuple

from wholeturn.core.errors import Overloaded
from wholeturn.core.limits import Limits
from wholeturn.service.clock import loop_time
from wholeturn.service.fair_queue import FairQueue

STARTS_WITHIN_S = 0.2  # a choice with no token after this long is taken to wait in its engine's queue
# An engine's queue may hold this many choices, and one more for each that has started lately.
_BACKLOG, _BACKLOG_IF_FULL, _LATELY_S = 128, 8, 0.5
_FULL_AFTER_S, _FULL_FOR_S = 1.0, 10.0  # engines count as full for a while once a choice has waited so long


class Ticket(NamedTuple):
    """Names one request, among those of all front ends."""

    tenant: str
    front_end: str
    request: str


@dataclass(slots=True)
class _Holder:
    ticket: Ticket
    since: float
    started: bool = False


class Admission:
    """The queue. Its plain methods are notices, which take effect in order."""

    def __init__(self, limits: Limits) -> None:
        self._max_queue = limits.max_queue
        self._capacity = 0
        self._engines, self._fair = 1, False
        self._full_until = -math.inf
        self._open: dict[str, dict[Ticket, int]] = {}  # by tenant: the open choices of each request
        self._choices = Counter[str]()  # the same, added up
        self._places = FairQueue(0)
        self._holders: dict[str, _Holder] = {}  # by the choice's nonce, oldest first
        self._started = 0
        self._starts = deque[float]()

    def resize(self, capacity: int, engines: int, fair: bool) -> None:
        """`fair` says that the engines share their queue fairly themselves, so they are handed every job."""
        self._capacity, self._engines, self._fair = capacity, engines, fair
        self._open_places()

    async def enter(self, ticket: Ticket, choices: int) -> None:
        """A full queue refuses only those who would have more than their share of it."""
        requests, limit = self._open.get(ticket.tenant, {}), self._capacity + self._max_queue
        had = self._choices[ticket.tenant]
        if self._choices.total() + choices > limit:
            share = limit / len(self._open.keys() | {ticket.tenant})
            is_small = 2 * choices * len(requests) < had  # beside the tenant's other requests
            if had + choices > (2 * share if is_small else max(share, 1)):
                raise Overloaded(f"The queue is full, at {self._max_queue} (--max-queue): try again shortly")
        self._open[ticket.tenant] = requests
        requests[ticket] = requests.get(ticket, 0) + choices
        self._choices[ticket.tenant] += choices

    def leave(self, ticket: Ticket, choices: int) -> None:
        if ticket not in (requests := self._open.get(ticket.tenant, {})):
            return
        requests[ticket] -= (choices := min(choices, requests[ticket]))
        self._choices[ticket.tenant] -= choices
        if not requests[ticket]:
            del requests[ticket]
        if not requests:
            del self._open[ticket.tenant], self._choices[ticket.tenant]

    def forget(self, front_end: str) -> None:
        """That front end is lost, and its requests with it."""
        for ticket, choices in [each for requests in self._open.values() for each in requests.items()]:
            if ticket.front_end == front_end:
                self.leave(ticket, choices)

    async def place(self, ticket: Ticket, nonce: str) -> AsyncGenerator[None, None]:
        """Yields when the choice may go to an engine. It holds its place until this is closed."""
        self._open_places()
        async with self._places.place(ticket.tenant, ticket):
            holder = self._holders[nonce] = _Holder(ticket, loop_time())
            try:
                yield
                await asyncio.Event().wait()
            finally:
                if self._holders.get(nonce) is holder:
                    del self._holders[nonce]
                self._started -= holder.started
                self._places.capacity = self._most_holders()

    def started(self, nonce: str) -> None:
        if (holder := self._holders.get(nonce)) and not holder.started:
            holder.started = True
            self._started += 1
            self._starts.append(loop_time())
            self._open_places()

    async def to_recall(self) -> set[str]:
        """The choices that wait in an engine, while one that waits behind them has a smaller share."""
        running = Counter(holder.ticket for holder in self._holders.values() if holder.started)
        of_tenant = Counter(ticket.tenant for ticket in running.elements())
        fewest: dict[str, int] = {}  # by tenant: the running choices of its neediest request so far

        def note(ticket: Ticket) -> None:
            fewest[ticket.tenant] = min(fewest.get(ticket.tenant, running[ticket]), running[ticket])

        for ticket in self._places.waiting():
            note(ticket)
        recalled, long_ago = set(), loop_time() - STARTS_WITHIN_S
        for nonce, holder in reversed(self._holders.items()):
            if not holder.started and holder.since < long_ago:
                note(ticket := holder.ticket)
                needier_tenant = min(of_tenant[tenant] for tenant in fewest) < of_tenant[ticket.tenant]
                if needier_tenant or fewest[ticket.tenant] < running[ticket]:
                    recalled.add(nonce)
                if nonce in recalled or holder.since < loop_time() - _FULL_AFTER_S:
                    self._full_until = loop_time() + _FULL_FOR_S
        return recalled

    def _open_places(self) -> None:
        self._places.capacity = self._most_holders()
        self._places.grant()

    def _most_holders(self) -> float:
        while self._starts and self._starts[0] < loop_time() - _LATELY_S:
            self._starts.popleft()
        if self._fair:
            return math.inf
        backlog = self._engines * (_BACKLOG_IF_FULL if loop_time() < self._full_until else _BACKLOG)
        return min(self._capacity, self._started + backlog + len(self._starts))
