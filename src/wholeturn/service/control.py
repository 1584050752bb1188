"""vLLM's routes that change an engine: adapters, sleep and wake. Each call goes to every engine.

vLLM has them only if its operator has turned them on, and otherwise they are a 404 here too.
"""

import asyncio
import contextlib
import json
import logging
from dataclasses import replace
from typing import Any, NoReturn

from wholeturn.core.errors import EngineUnavailable, WholeturnError
from wholeturn.engines import Controllable, NoSuchRoute
from wholeturn.service.pool import Pool, PoolMember

logger = logging.getLogger(__name__)

LOAD_ADAPTER, UNLOAD_ADAPTER = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
_CHECK_S, _LISTING_TIMEOUT_S = 0.25, 1.0


class Control:
    """Passes calls on, and gives the adapters that were loaded to each engine that restarts or joins."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._loaded: dict[str, Any] = {}  # each adapter's request, by its name
        self._given: dict[PoolMember, int] = {}  # the restarts that an engine had when it last got them
        pool.is_prepared = lambda member: not self._loaded or self._has_them(member)

    @property
    def adapters(self) -> tuple[str, ...]:
        """Those that requests may name. An engine that still lacks one gets no jobs until it has it."""
        return tuple(dict.fromkeys((*self._pool.info.adapters, *self._loaded)))

    async def call(self, route: str, body: Any = None) -> list[bytes]:
        """Each engine's answer. With no body it is a GET."""
        if not (members := [member for member in self._pool.members.values() if member.healthy]):
            raise EngineUnavailable("No engine is up")
        calls = (_call(member, route, body) for member in members)
        outcomes = await asyncio.gather(*calls, return_exceptions=True)
        answers = [outcome for outcome in outcomes if isinstance(outcome, bytes)]
        if answers and route == LOAD_ADAPTER:
            self._given |= {member: member.engine.status().restarts for member in members if not self._loaded}
            self._loaded[body["lora_name"]] = body
        if route in (LOAD_ADAPTER, UNLOAD_ADAPTER):
            await self.list_adapters()
        for outcome in outcomes:
            if isinstance(outcome, BaseException):
                raise outcome
        return answers

    async def list_adapters(self) -> None:
        """Ask the engines, since another front end may have loaded or unloaded one."""

        async def ask(member: PoolMember) -> None:
            with contextlib.suppress(WholeturnError, TimeoutError, ValueError, LookupError):
                listing = await asyncio.wait_for(_call(member, "/v1/models"), _LISTING_TIMEOUT_S)
                names = tuple(card["id"] for card in json.loads(listing)["data"] if card.get("parent"))
                assert member.info
                self._pool.update(member, replace(member.info, adapters=names))
                if self._has_them(member):
                    self._loaded = {name: body for name, body in self._loaded.items() if name in names}

        await asyncio.gather(*(ask(member) for member in self._pool.members.values() if member.healthy))

    async def keep_adapters(self) -> NoReturn:
        while True:
            await asyncio.sleep(_CHECK_S)
            for member in list(self._pool.members.values()) if self._loaded else ():
                restarts = member.engine.status().restarts
                if member.healthy and not self._has_them(member):
                    for name, body in list(self._loaded.items()):
                        try:
                            await _call(member, LOAD_ADAPTER, body)
                        except WholeturnError as error:
                            logger.warning("The adapter %r was not loaded again: %s", name, error)
                    self._given[member] = restarts
                    await self.list_adapters()

    def _has_them(self, member: PoolMember) -> bool:
        return self._given.get(member) == member.engine.status().restarts


async def _call(member: PoolMember, route: str, body: Any = None) -> bytes:
    if not isinstance(member.engine, Controllable):
        raise NoSuchRoute.of(route)
    return await member.engine.control(route, body)
