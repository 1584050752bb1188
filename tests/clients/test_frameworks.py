"""Agent frameworks complete a loop of call, result and typed answer.

A tiny model cannot be trusted to decide when it knows enough, so each tool is offered for one turn.
"""

import agents
import instructor
import openai
import pydantic_ai
import pytest
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.openai import OpenAIProvider

from tests.clients.weather import CITIES, MAX_TOKENS, MESSAGES, QUESTION, City, Report


@pytest.fixture
async def client(server_url):
    async with openai.AsyncOpenAI(base_url=f"{server_url}/v1", api_key="unused", max_retries=0) as client:
        yield client


@pytest.fixture
def asked():
    return []


@pytest.fixture
def lookup(asked):
    def lookup(city: City) -> str:
        """Look up the weather in a city."""
        asked.append(city)
        return "rainy"

    return lookup


@pytest.mark.parametrize("mode", ["TOOLS", "JSON", "JSON_SCHEMA"])
async def test_instructor(client, model_name, mode):
    patched = instructor.from_openai(client, mode=instructor.Mode[mode])
    # JSON mode asks only for "any object", which a tiny model does not fill as the prompt says.
    shape = {"guided_json": Report.model_json_schema()} if mode == "JSON" else {}
    report = await patched.chat.completions.create(
        model=model_name,
        messages=[dict(message) for message in MESSAGES],
        response_model=Report,
        max_retries=0,
        temperature=0,
        max_tokens=MAX_TOKENS,
        extra_body=shape,
    )
    assert report.city in CITIES


@pytest.mark.parametrize("model_type", [OpenAIChatModel, OpenAIResponsesModel])
async def test_pydantic_ai(client, model_name, model_type, lookup, asked):
    async def until_asked(context, definition):
        return None if asked else definition

    def settings(context):
        forced = {} if asked else {"tool_choice": "required", "parallel_tool_calls": False}
        return {"temperature": 0, "max_tokens": MAX_TOKENS, **forced}

    agent = pydantic_ai.Agent(
        model_type(model_name, provider=OpenAIProvider(openai_client=client)),
        output_type=pydantic_ai.NativeOutput(Report),
        tools=[pydantic_ai.Tool(lookup, prepare=until_asked)],
        model_settings=settings,
        retries=0,
    )
    result = await agent.run(QUESTION)
    assert isinstance(result.output, Report)
    assert len(asked) == 1


@pytest.mark.parametrize("method", ["json_schema", "function_calling"])
def test_langchain(server_url, model_name, method, lookup, asked):
    model = ChatOpenAI(
        base_url=f"{server_url}/v1",
        api_key="unused",
        model=model_name,
        temperature=0,
        max_tokens=MAX_TOKENS,
        max_retries=0,
    )
    weather, history = tool(lookup), [HumanMessage(QUESTION)]
    first, *rest = model.bind_tools([weather], tool_choice="any", parallel_tool_calls=False).stream(history)
    turn = sum(rest, first)
    history += [turn, *map(weather.invoke, turn.tool_calls)]
    assert isinstance(model.with_structured_output(Report, method=method).invoke(history), Report)
    assert len(asked) == 1


@pytest.mark.parametrize("model_type", [agents.OpenAIChatCompletionsModel, agents.OpenAIResponsesModel])
async def test_openai_agents(client, model_name, model_type, lookup, asked):
    agents.set_tracing_disabled(True)
    agent = agents.Agent(
        name="forecaster",
        model=model_type(model_name, client),
        tools=[agents.function_tool(lookup, is_enabled=lambda *_: not asked)],
        output_type=Report,
        model_settings=agents.ModelSettings(
            temperature=0, max_tokens=MAX_TOKENS, tool_choice="required", parallel_tool_calls=False
        ),
    )
    result = agents.Runner.run_streamed(agent, QUESTION, max_turns=2)
    items = [
        event.item.type async for event in result.stream_events() if event.type == "run_item_stream_event"
    ]
    assert items == ["tool_call_item", "tool_call_output_item", "message_output_item"]
    assert isinstance(result.final_output, Report)
    assert len(asked) == 1
