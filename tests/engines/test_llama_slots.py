"""Several front ends over one llama-server, which they cannot lock."""

import asyncio
import random

import pytest

from tests.service.virtual import on_virtual_clock
from wholeturn.engines.http.connection import ServerError
from wholeturn.engines.llama.slots import LABEL, Slots, label_for


class OneSlot:
    """A server with one slot, whose requests take a random time to arrive."""

    def __init__(self, shows_slots):
        self.reuses = []  # whose job it was, and whose prompt it found
        self._shows_slots, self._label, self._holds = shows_slots, None, None
        self._busy, self._chance = asyncio.Lock(), random.Random(0)

    async def json(self, path, body=None):
        await asyncio.sleep(self._chance.uniform(0, 0.05))
        if path == "/slots":
            if not self._shows_slots:
                raise ServerError("turned off", 501)
            return [{"id": 0, "params": {LABEL: self._label}, "is_processing": self._busy.locked()}]
        async with self._busy:
            self.reuses += [(body["tenant"], self._holds)] if body["cache_prompt"] else []
            self._label, self._holds = body[LABEL], body.get("tenant")
            await asyncio.sleep(0.01)
        return {}


@pytest.mark.parametrize("shows_slots", [True, False])
@on_virtual_clock
async def test_a_job_never_finds_another_tenants_prompt(shows_slots):
    server = OneSlot(shows_slots)

    async def front_end(tenant):
        slots = Slots(server, 1, private=False)
        for _ in range(200):
            async with slots.lend(tenant, (1, 2, 3)) as slot:
                reuse = slot.tenant == tenant
                await server.json("", {"tenant": tenant, LABEL: label_for(tenant), "cache_prompt": reuse})
                slot.tenant = tenant

    await asyncio.gather(*map(front_end, "abc"))
    assert all(found in (tenant, None) for tenant, found in server.reuses)
    assert len(server.reuses) > 300 if shows_slots else not server.reuses
