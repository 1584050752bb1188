"""Whose request is being worked on. A *tenant* is an API key, or all callers of a server that has none.

A hit in a cache is quick, so a shared entry would let one tenant test guesses at what another has sent.
Threads are not shared either, since one tenant's work could take them all.
"""

import asyncio
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from functools import lru_cache, wraps
from typing import Any, TypeVar, cast

# It is no argument, because libraries call our caches from within.
TENANT: ContextVar[str] = ContextVar("tenant", default="")
_Function = TypeVar("_Function", bound=Callable[..., Any])
_Result = TypeVar("_Result")


def cache_per_tenant(maxsize: int) -> Callable[[_Function], _Function]:
    """`lru_cache` for a function of callers' text, with positional arguments."""

    def decorate(function: _Function) -> _Function:
        cached = lru_cache(maxsize)(lambda _tenant, *arguments: function(*arguments))

        @wraps(function)
        def for_this_tenant(*arguments: Hashable) -> Any:
            return cached(TENANT.get(), *arguments)

        return cast(_Function, for_this_tenant)

    return decorate


async def in_tenant_thread(work: Callable[[], _Result]) -> _Result:
    """As `asyncio.to_thread`, but each API key has a pool of its own."""
    threads = _threads() if TENANT.get() else None
    return await asyncio.get_running_loop().run_in_executor(threads, copy_context().run, work)


@cache_per_tenant(64)
def _threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(thread_name_prefix="wholeturn-tenant")
