"""Tokens are gathered only as far as nobody would notice."""

import pytest

from tests.service import virtual
from tests.service.virtual import Machine, on_virtual_clock, serving
from tests.support.asking import answer, ask


@pytest.mark.parametrize(("step_s", "stride"), [(0.02, 1), (0.007, 4), (0.001, 16)])
@on_virtual_clock
async def test_streamed_text_comes_thirty_times_a_second_if_it_can(monkeypatch, step_s, stride):
    monkeypatch.setattr(virtual, "STEP_S", step_s)
    async with serving(machine := Machine()) as service:
        for _ in range(30):
            await answer(service, ask(streamed=True))
    assert machine.jobs[-1].stride == stride
