"""Work on a thread, which cannot be killed. Its caller stops waiting, and says whose fault that is."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from wholeturn.core.errors import Overloaded, TooSlow
from wholeturn.core.tenancy import in_tenant_thread

_Result = TypeVar("_Result")
Offload = Callable[[Callable[[], Any]], Awaitable[Any]]

_WAITS = 8


async def in_thread(
    work: Callable[[], _Result], cpu_s: float, subject: str, offload: Offload = in_tenant_thread
) -> _Result:
    """A pause of the machine, or a wait for a free thread, does not count against `cpu_s`.

    Not every system shows one thread's CPU time to another, so the process's stands in for it.
    """
    began_s = float("inf")

    def timed() -> _Result:
        nonlocal began_s
        began_s = time.process_time()
        return work()

    working: asyncio.Future[_Result] = asyncio.ensure_future(offload(timed))
    try:
        for _ in range(_WAITS):
            if (await asyncio.wait([working], timeout=cpu_s))[0]:
                return working.result()
            if time.process_time() - began_s >= cpu_s:
                raise TooSlow(f"{subject} took over {cpu_s:g} s of CPU time: simplify the constraint")
    finally:
        working.cancel()
    raise Overloaded("The server is too short of CPU time to check the output: try again shortly")
