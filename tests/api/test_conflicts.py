"""A conflict, a correction and a source reach the caller on every route, whole and streamed."""

import pytest

from tests.api.fake import BODIES, FakeService, decoded, events_of, post
from wholeturn.core.errors import ValueConflict
from wholeturn.core.events import Failed, Finished, TextDelta
from wholeturn.core.insight import Correction, Source

DETAILS = {"code": "value_conflict", "pointer": "/amount", "meant": 250, "rule": "must be at most 100"}
CORRECTION = {"pointer": "/day", "meant": "21 July 2024", "rule": "must be a date", "action": "respelt"}


def objects_in(value):
    if isinstance(value, dict):
        yield value
    for each in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from objects_in(each)


async def answered(script, path, stream=False, **fields):
    usage = {"stream_options": {"include_usage": True}}
    response = await post(FakeService(script), path, stream=stream, **usage, **fields)
    return response, list(objects_in(events_of(response) if stream else response.json()))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", BODIES)
async def test_a_conflict_names_the_pointer_the_value_and_the_rule(path, stream):
    script = [TextDelta("{"), Failed(ValueConflict("/amount", 250, "must be at most 100"))]
    response, objects = await answered(script, path, stream)
    assert response.status_code == (200 if stream else 422)
    errors = [each for each in objects if "meant" in each]
    assert errors and all(DETAILS.items() <= each.items() and "250" in each["message"] for each in errors)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", BODIES)
async def test_a_correction_is_told_and_the_complaint_counts_as_prompt(path, stream):
    ending = Finished("stop", 2, corrections=(Correction(**CORRECTION),), added_prompt_tokens=30)
    _, objects = await answered([TextDelta("{}"), ending], path, stream)
    assert CORRECTION in objects
    usage = [each["usage"] for each in objects if each.get("usage")][-1]
    assert usage.get("prompt_tokens", usage.get("input_tokens")) == 37


@pytest.mark.parametrize("path", BODIES)
async def test_the_fields_reach_the_service(path):
    request = await decoded(path, on_conflict="force", sources=True)
    assert request.policy == {"on_conflict": "force"} and request.extras.sources


RESULTS = [{"type": "tool_result", "tool_use_id": name, "content": "12"} for name in "ab"]


@pytest.mark.parametrize(
    ("path", "fields", "places"),
    [
        ("/v1/chat/completions", {}, [{"message": 0}]),
        (
            "/v1/responses",
            {
                "instructions": "Be brief.",
                "input": [
                    {"role": "assistant", "content": "I will look."},
                    {"type": "function_call", "call_id": "a", "name": "look", "arguments": "{}"},
                    {"type": "function_call_output", "call_id": "a", "output": "12"},
                ],
            },
            [{"message": "instructions"}, {"message": 0}, {"message": 2}],
        ),
        (
            "/v1/messages",
            {"system": "Be brief.", "messages": [{"role": "user", "content": [*RESULTS, "And?"]}]},
            [{"message": "system"}, {"message": 0, "part": 0}, {"message": 0, "part": 1}, {"message": 0}],
        ),
    ],
)
async def test_a_source_names_the_caller_s_own_message(path, fields, places):
    sources = (*(Source(f"/{n}", n, 0, 2) for n in range(len(places))), Source("/nowhere"))
    _, objects = await answered([Finished("stop", 2, sources=sources)], path, **fields)
    assert next(each["sources"] for each in objects if "sources" in each) == [
        *({"pointer": f"/{n}", "start": 0, "end": 2} | place for n, place in enumerate(places)),
        {"pointer": "/nowhere", "message": None, "start": None, "end": None},
    ]
