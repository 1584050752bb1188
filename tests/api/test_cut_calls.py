"""No client can run a cut call, and agents are shown one."""

import json

import pytest
from langchain_core.utils.json import parse_partial_json
from langchain_openai import ChatOpenAI

from tests.api.fake import FakeService, listening
from tests.api.scripted import WRITING, calling, served
from tests.api.test_recovery import argument_deltas
from wholeturn.api.cut_calls import CutCalls
from wholeturn.core.errors import EngineStalled
from wholeturn.core.events import ArgumentsDelta, CallBegun, Failed, Finished, TextDelta

ARGUMENTS = json.dumps({"run": 'rm -r "/tmp/a]b\\"', "rows": [[1, {"a": ["[", "}"]}], []], "dry": True})


@pytest.mark.parametrize("after", [Finished("length", 9), TextDelta("No."), Failed(EngineStalled("Silent"))])
def test_no_prefix_of_a_call_can_be_mended(after):
    for length in range(len(ARGUMENTS)):
        events = [CallBegun(0, "id", "run"), ArgumentsDelta(0, ARGUMENTS[:length]), after]
        spoil = CutCalls(is_held=lambda _: False).spoil
        _, sent, ending, last = (event for _, event in spoil((0, each) for each in events))
        assert parse_partial_json(sent.text + ending.text) is None and last is after


@pytest.mark.parametrize("responses", [False, True])
async def test_langchain_takes_a_cut_call_for_an_invalid_one(responses):
    script = [CallBegun(0, "id", "run"), ArgumentsDelta(0, '{"run": "rm -r /tmp'), Finished("length", 9)]
    async with listening(FakeService(script)) as url:
        model = ChatOpenAI(base_url=f"{url}/v1", api_key="-", model="org/tiny", use_responses_api=responses)
        first, *rest = [chunk async for chunk in model.astream("Go.")]
    message = sum(rest, first)
    assert (message.tool_calls, [call["name"] for call in message.invalid_tool_calls]) == ([], ["run"])


async def test_langchain_finds_no_half_of_a_custom_tools_text_to_mend():
    script = [CallBegun(0, "id", "run"), ArgumentsDelta(0, '{"input": "rm -r /tmp'), Finished("length", 9)]
    async with listening(FakeService(script)) as url:
        model = ChatOpenAI(base_url=f"{url}/v1", api_key="-", model="org/tiny", use_responses_api=True)
        chunks = [chunk async for chunk in model.astream("Go.", tools=[{"type": "custom", "name": "run"}])]
    assert chunks and not any(chunk.tool_call_chunks for chunk in chunks)


@pytest.mark.parametrize("path", WRITING)
async def test_a_whole_response_holds_no_cut_call_even_with_streamed_arguments(path):
    async with served(calling("write", text=" ".join(f"w{n}" for n in range(120)))) as http:
        answer = await http.ask(path, **WRITING[path], stream_arguments=True, max_tokens=99)
    assert '"reason":"unfinished"' in answer.text and "w1 w2" not in answer.text


@pytest.mark.parametrize("path", WRITING)
async def test_an_agent_is_shown_a_cut_call_with_none_of_its_arguments(path):
    async with served(calling("write", text=" ".join(f"w{n}" for n in range(120)))) as http:
        for agent, shown in [("opencode/1.19", 1), ("codex_exec/0.177", 1), ("OpenAI/Python", 0)]:
            answer = await http.ask(
                path, None, {"user-agent": agent}, **WRITING[path], stream=True, max_tokens=99
            )
            deltas = list(argument_deltas(answer))
            assert len(deltas) == shown and "w1 w2" not in answer.text
            assert all(parse_partial_json(each) is None and "cut short" in each for each in deltas)
