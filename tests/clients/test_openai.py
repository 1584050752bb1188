"""The official OpenAI SDK, on chat completions, text completions and responses."""

import openai
import pytest
from openai.types.chat import ChatCompletionChunk
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

from tests.clients.weather import MAX_TOKENS, MESSAGES, QUESTION, Essay, Lookup, Report

LOOKUP = {"type": "function", "name": "lookup", "parameters": Lookup.model_json_schema(), "strict": True}
ONE_CALL = {"tool_choice": "required", "parallel_tool_calls": False}


@pytest.fixture(scope="module")
def client(server_url):
    with openai.OpenAI(base_url=f"{server_url}/v1", api_key="unused", max_retries=0) as client:
        yield client


@pytest.fixture
def chat(model_name):
    return {"model": model_name, "messages": MESSAGES, "temperature": 0, "max_completion_tokens": MAX_TOKENS}


@pytest.fixture
def respond(model_name):
    return {"model": model_name, "input": QUESTION, "temperature": 0, "max_output_tokens": MAX_TOKENS}


def test_chat_parse_and_stream_give_the_same_typed_answer(client, chat):
    parsed = client.chat.completions.parse(**chat, response_format=Report).choices[0].message.parsed
    with client.chat.completions.stream(**chat, response_format=Report) as stream:
        streamed = stream.get_final_completion().choices[0].message.parsed
    assert isinstance(parsed, Report)
    assert streamed == parsed


def test_chat_streams_a_call_in_chunks_that_meet_the_sdk_types(client, chat):
    tools = [openai.pydantic_function_tool(Lookup)]
    usage = {"include_usage": True}
    with client.chat.completions.stream(**chat, tools=tools, **ONE_CALL, stream_options=usage) as stream:
        for event in stream:
            if event.type == "chunk":
                ChatCompletionChunk.model_validate(event.chunk.to_dict())
        answer = stream.get_final_completion()
    [call] = answer.choices[0].message.tool_calls
    assert isinstance(call.function.parsed_arguments, Lookup)
    assert answer.choices[0].finish_reason == "tool_calls"
    assert 0 < answer.usage.completion_tokens <= MAX_TOKENS


def test_parse_raises_on_a_closed_answer_unless_it_is_accepted(client, chat):
    ask = chat | {
        "messages": [{"role": "user", "content": "Tell a long story."}],
        "max_completion_tokens": 16,
    }
    with pytest.raises(openai.LengthFinishReasonError):
        client.chat.completions.parse(**ask, response_format=Essay)
    choice = client.chat.completions.parse(
        **ask, response_format=Essay, extra_body={"on_limit": "accept"}
    ).choices[0]
    assert isinstance(choice.message.parsed, Essay)
    assert choice.closure["cause"] == "max_tokens"


@pytest.mark.filterwarnings("ignore:deprecated")  # the SDK's view of the route
def test_text_completions_with_several_prompts_and_a_choice(client, model_name):
    prompts, words = ["The sky is ", "Grass is "], ["blue", "green"]
    answer = client.completions.create(
        model=model_name, prompt=prompts, echo=True, extra_body={"structured_outputs": {"choice": words}}
    )
    for prompt, choice in zip(prompts, answer.choices, strict=True):
        assert choice.text in [prompt + word for word in words]


def test_responses_parse_and_stream_give_the_same_typed_answer(client, respond):
    parsed = client.responses.parse(**respond, text_format=Report).output_parsed
    with client.responses.stream(**respond, text_format=Report) as stream:
        streamed = stream.get_final_response().output_parsed
    assert isinstance(parsed, Report)
    assert streamed == parsed


def test_responses_loop_of_call_result_and_answer(client, respond):
    events = list(client.responses.create(**respond, tools=[LOOKUP], **ONE_CALL, stream=True))
    adapter = TypeAdapter(ResponseStreamEvent)
    for event in events:
        adapter.validate_python(event.to_dict())
    [call] = events[-1].response.output
    Lookup.model_validate_json(call.arguments)

    history = [*MESSAGES, call, {"type": "function_call_output", "call_id": call.call_id, "output": "rainy"}]
    answer = client.responses.parse(
        **respond | {"input": history}, tools=[LOOKUP], tool_choice="none", text_format=Report
    )
    assert isinstance(answer.output_parsed, Report)


def test_refusals_become_the_sdks_own_errors(client, chat):
    with pytest.raises(openai.NotFoundError) as unknown:
        client.chat.completions.create(**chat | {"model": "another"})
    with pytest.raises(openai.BadRequestError) as broken:
        client.chat.completions.create(**chat, stream=True, extra_body={"guided_regex": "(a"})
    assert (unknown.value.param, broken.value.param) == ("model", "guided_regex")
