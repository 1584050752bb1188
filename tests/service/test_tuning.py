"""Tokens are gathered only as far as nobody would notice."""

import asyncio

import pytest

from tests.service import virtual
from tests.service.virtual import Machine, on_virtual_clock, serving
from tests.support.asking import answer, ask, numbered_tools


@pytest.mark.parametrize(("step_s", "stride"), [(0.02, 1), (0.007, 4), (0.001, 16)])
@on_virtual_clock
async def test_streamed_text_comes_thirty_times_a_second_if_it_can(monkeypatch, step_s, stride):
    monkeypatch.setattr(virtual, "STEP_S", step_s)
    async with serving(machine := Machine()) as service:
        for _ in range(30):
            await answer(service, ask(streamed=True))
    assert machine.jobs[-1].stride == stride


@pytest.mark.parametrize(("tools", "streams", "stride"), [(0, 70, 1), (1, 8, 1), (1, 70, 4)])
@on_virtual_clock
async def test_a_busy_engine_gathers_the_tokens_of_turns_with_tools(monkeypatch, tools, streams, stride):
    monkeypatch.setattr(virtual, "STEP_S", 0.03)
    async with serving(machine := Machine()) as service:
        request = ask(tools=numbered_tools(tools), streamed=True)
        await asyncio.gather(*(answer(service, request) for _ in range(streams)))
    assert max(job.stride for job in machine.jobs) == stride
