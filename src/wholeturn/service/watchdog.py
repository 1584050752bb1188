"""Notices silence: from an engine, which is then restarted, or for one job in an engine that works."""

import asyncio
import logging
from collections.abc import Collection
from typing import NoReturn

from wholeturn.core.errors import EngineStalled, EngineUnavailable
from wholeturn.core.limits import Limits
from wholeturn.service.choice import Choice
from wholeturn.service.clock import loop_time
from wholeturn.service.pool import Pool, PoolMember

logger = logging.getLogger(__name__)


class JobForgotten(EngineStalled):
    """The engine gives steps to other jobs, and none to this one."""


async def watch_engines(pool: Pool, choices: Collection[Choice], limits: Limits) -> NoReturn:
    while True:
        await asyncio.sleep(min(limits.stall_timeout_s / 4, 1.0))
        await asyncio.gather(*(_check(member, choices, limits) for member in pool.members.values()))


async def _check(member: PoolMember, choices: Collection[Choice], limits: Limits) -> None:
    timeout_s = limits.stall_timeout_s

    def waiting() -> list[Choice]:
        return [choice for choice in choices if choice.member is member and choice.alarm]

    # A job in the engine's queue, or in a long prefill, is silent too.
    suspicious = any(loop_time() - max(choice.heard, member.working) > timeout_s / 4 for choice in waiting())
    try:
        if suspicious and await member.engine.is_working(timeout_s / 4):
            member.working = loop_time()
    except EngineUnavailable:  # our supervisor is silent, which says nothing about the engine
        return
    now = loop_time()
    silent_s = {choice: now - max(choice.heard, member.working) for choice in waiting()}
    silence = f"The engine was silent for over {timeout_s:g} s (--stall-timeout-s)"
    if min(now - member.heard, max(silent_s.values(), default=0)) > timeout_s:
        logger.error("%s has stalled: restarting it", member.name or "The engine")
        member.heard = now
        member.engine.restart()
        for choice in silent_s:
            choice.interrupt_job(EngineStalled(silence))
        return
    for choice, seconds in silent_s.items():
        if seconds > timeout_s + (0 if choice.job_started else limits.queue_timeout_s):
            choice.interrupt_job(JobForgotten(silence))
