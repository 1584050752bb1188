"""In a long list, a tool's arguments enter the grammar when it is called. The answer is the same."""

from dataclasses import replace

import pytest

from tests.simulation.model import tiny_model
from tests.simulation.world import FAMILIES
from tests.support.asking import answer, ask, numbered_tools
from tests.support.scripted import Script, scripted_service
from wholeturn.core.request import Message, Sampling, Tool, ToolCall
from wholeturn.formats.catalog import families

TOOLS = (*numbered_tools(20), Tool("bare"))
CALLS = [
    ToolCall("abcdefghi", name, arguments)
    for name, arguments in (("t1", '{"key1": "a"}'), ("t12", '{"key12": "b"}'), ("bare", "{}"))
]


def grammars(service):
    return list(dict.fromkeys(job.rules.grammar for job in service.engine.jobs))


@pytest.mark.parametrize("choice", ["auto", pytest.param("required", marks=pytest.mark.slow)])
@pytest.mark.parametrize("family", FAMILIES)
async def test_the_answer_is_that_of_the_whole_grammar(family, choice):
    model = tiny_model(family)
    said = model.layout.spell_calls(CALLS if families()[family].calls.parallel else CALLS[1:2])
    said = model.layout.markers.spell_out(said)
    async with scripted_service(model=model) as service:
        for script in (said, said.replace("key12", "wrong12")):
            service.engine.script, request = (
                Script(script),
                ask(tools=TOOLS, tool_choice=choice, max_tokens=300),
            )
            deferred = await answer(service, request)
            assert len(grammars(service)) > 1
            whole = await answer(service, replace(request, sampling=Sampling(seed=1)))
            assert (deferred.calls[:3], deferred.end.reason) == (whole.calls[:3], whole.end.reason)
            assert script != said or ("t12", {"key12": "b"}) in deferred.calls
            service._constraints._ready.clear()


async def test_a_tool_from_the_history_and_a_list_that_keeps_coming_need_one_job():
    said = '<tool_call>[{"name": "t12", "arguments": {"key12": "b"}}]</tool_call>'
    async with scripted_service(Script(said)) as service:

        async def jobs(request):
            before = len(service.engine.jobs)
            assert (await answer(service, request)).calls == [("t12", {"key12": "b"})]
            return len(service.engine.jobs) - before

        first = ask(tools=TOOLS)
        history = Message("assistant", calls=(CALLS[1],)), Message("tool", "Done", call_id=CALLS[1].id)
        assert (
            await jobs(replace(first, prompt=replace(first.prompt, messages=first.prompt.messages + history)))
            == 1
        )
        assert [await jobs(first) for _ in range(10)] == [2] * 8 + [1] * 2
