"""What the service keeps about a request, and about each of its choices, while they are open."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from wholeturn.core.errors import WholeturnError
from wholeturn.core.events import Failed, Finished
from wholeturn.core.request import Request
from wholeturn.planning.plan import Plan
from wholeturn.planning.prompt import Prompt
from wholeturn.service.admission import Ticket
from wholeturn.service.constraint_cache import CacheEntry
from wholeturn.service.pool import Outage, PoolMember
from wholeturn.service.quarantine import Fingerprint
from wholeturn.service.reply import Reply
from wholeturn.service.routing import Lineage
from wholeturn.service.telemetry import RequestSpan
from wholeturn.turn.turn import Turn


@dataclass(eq=False, slots=True)
class Submission:
    """A request that has been admitted and prepared."""

    plan: Plan
    entry: CacheEntry
    reply: Reply
    ticket: Ticket
    fingerprint: Fingerprint
    lineage: Lineage
    span: RequestSpan
    arrived: float
    prepared: float
    render: Callable[[Request], Awaitable[Prompt | None]]  # for a turn that tells its model of a fault
    first_token: float | None = None
    moves: int = 0
    endings: list[Finished | Failed] = field(default_factory=list)


@dataclass(eq=False, slots=True)
class Choice:
    """One of a request's `n` answers, from its admission to its terminal event."""

    submission: Submission
    index: int
    nonce: str
    turn: Turn | None = None
    ended: bool = False
    error: WholeturnError | None = None  # why it was ended from outside
    first_token: float | None = None
    repairs: int = 0
    masked: bool = False  # from its first token
    # Its job.
    routed: bool = False  # it has gone to `member`, which otherwise had the last job
    member: PoolMember | None = None
    cache: str | None = None  # the router's name for the member's rank
    alarm: asyncio.Timeout | None = None  # its deadline, while it waits for a step
    interruption: Exception | None = None  # why that wait was ended early
    began: float = 0.0
    heard: float = 0.0  # when the job began, or last gave a step
    job_started: bool = False
    # The engines that have failed it.
    outages: list[Outage] = field(default_factory=list)
    faulty: set[PoolMember] = field(default_factory=set)  # those that lived, but could not extend it
    was_forgotten: bool = False
    stranded_at: float | None = None  # when it lost one, if it has had no step since

    def interrupt_job(self, reason: Exception) -> None:
        """Have the wait for a step raise `reason`."""
        if self.alarm and not self.alarm.expired():
            self.interruption = reason
            self.alarm.reschedule(0)
