import asyncio
import itertools
import json
import pickle
import re
import signal
import threading
from dataclasses import dataclass
from datetime import date
from typing import Annotated, Literal

import pydantic
import pytest

import wholeturn
from tests.support.models import SMOLLM2
from tests.support.scripted import Script, scripted_service
from wholeturn.core.events import Closure, Finished, TextDelta
from wholeturn.library.question import Question
from wholeturn.library.result import collect


class Plant(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=12)
    sown: date

    @pydantic.field_validator("name")
    @classmethod
    def _no_weeds(cls, name):
        assert name != "weed"
        return name


@dataclass
class Pot:
    size: Literal["small", "large"]


def water(plant: Plant, json: bool = False, litres: float = 1.0) -> str:
    """Water a plant."""
    return f"{plant.name} {plant.sown.year} {json} {litres}"


LEEK = '{"name": "leek", "sown": "2026-03-01"}'


@pytest.fixture(scope="module")
def llm():
    """A model that says what stands between bars in its prompt."""

    def script(prompt):
        return Script(re.findall(r"\|\|(.*?)\|\|", prompt)[-1])

    with wholeturn.LLM(scripted_service(script)) as loaded:
        yield loaded


@pytest.mark.parametrize(
    ("output", "said", "value"),
    [
        (Plant, LEEK, Plant(name="leek", sown=date(2026, 3, 1))),
        (Pot, '{"size": "large"}', Pot("large")),
        (list[int], "[1, 2]", [1, 2]),
        (int | None, "null", None),
        ({"type": "array"}, '["a"]', ["a"]),
        (re.compile(r"[a-z]+-\d", re.I), "Bed-4", "Bed-4"),
        (None, "Hello", "Hello"),
    ],
)
def test_the_value_has_the_type_that_was_asked_for(llm, output, said, value):
    result = llm.ask(f"||{said}||", output=output)
    assert (result.value, result.finish_reason, result.closure) == (value, "stop", None)


def test_a_cut_or_filled_answer_is_no_value_unless_it_is_accepted(llm):
    numbers = f"||{list(range(50))}||"
    result = llm.ask(numbers, output=list[int], max_tokens=10)
    assert (result.text[:5], result.finish_reason, result.closure.cause) == ("[0, 1", "length", "max_tokens")
    with pytest.raises(wholeturn.UnfinishedAnswer, match="Raise max_tokens"):
        _ = result.value
    assert llm.ask(numbers, output=list[int], max_tokens=10, on_limit="accept").value[:2] == [0, 1]
    with pytest.raises(wholeturn.UnfinishedAnswer, match="no value"):
        _ = llm.ask(f"||{LEEK}||", output=Plant, max_tokens=5, on_limit="truncate").value
    assert llm.ask(numbers, max_tokens=2).value == "[0"

    ending = Finished("length", 9, closure=Closure("max_tokens", filled=("/sown",)))
    filled = collect(Question(Plant, {}), [TextDelta(LEEK), ending], 1, ())
    assert (filled.error.code, filled.dump()["value"]) == ("answer_filled", None)
    assert "/sown had to be made up" in filled.error.message


def test_a_parameter_keeps_its_bounds_and_its_default():
    def pay(
        to: Annotated[wholeturn.Quote, pydantic.Field(max_length=9)],
        amount: float = pydantic.Field(le=100, description="In euros"),
        days: int = pydantic.Field(3, ge=1, alias="other"),
        tags: list[str] = pydantic.Field(default_factory=list),  # noqa: B008
        note: wholeturn.Quote | None = None,
    ):
        return to, amount, days, tags, note

    offered = Question(None, {"tools": [pay]}).functions["pay"]
    schema = offered.described["parameters"]
    assert schema["required"] == ["to", "amount"]
    assert {"maximum": 100, "description": "In euros"}.items() <= schema["properties"]["amount"].items()
    assert {"maxLength": 9, "x-quote": True}.items() <= schema["properties"]["to"].items()
    assert schema["properties"]["note"]["anyOf"][0] == {"type": "string", "x-quote": True}
    assert schema["properties"]["days"]["minimum"] == 1
    assert pay(**offered.read_arguments('{"to": "Bob", "amount": 5}')) == ("Bob", 5.0, 3, [], None)


def test_functions_are_tools_and_the_turn_goes_back_into_the_prompt(llm):
    call = f'<tool_call>[{{"name": "water", "arguments": {{"plant": {LEEK}, "json": true}}}}]</tool_call>'
    messages = [{"role": "user", "content": f"||{call}||"}]
    result = llm.ask(messages, tools=[water], output=Pot)
    assert [made.run() for made in result.calls] == ["leek 2026 True 1.0"]
    messages += [
        result.message,
        {"role": "tool", "tool_call_id": result.calls[0].id, "content": '||{"size": "small"}||'},
    ]
    assert llm.ask(messages, tools=[water], output=Pot).value == Pot("small")


def test_a_stream_adds_up_to_its_result_and_may_be_left(llm):
    stream = llm.stream(f"||{list(range(30))}||", output=list[int])
    assert "".join(stream) == stream.result.text == str(stream.result.value) == str(list(range(30)))
    left = llm.stream(f"||{list(range(900))}||")
    for _ in left:
        break
    with pytest.raises(wholeturn.WholeturnError, match="ended early"):
        _ = left.result


def test_a_batch_keeps_its_order_and_one_failure_costs_no_other(llm, capsys):
    prompts = [f"||{n}||" for n in range(20)]
    results = llm.batch([*prompts, "word " * 9000], output=int)
    assert [result.value for result in results[:-1]] == list(range(20))
    assert isinstance(results[-1].error, wholeturn.RequestError)
    assert "21/21" in capsys.readouterr().err


def test_mistakes_are_named(llm):
    with pytest.raises(wholeturn.WholeturnError, match="not the Python type"):
        llm.ask(f"||{LEEK.replace('leek', 'weed')}||", output=Plant)
    with pytest.raises(TypeError, match="max_token"):
        llm.ask("Hi", max_token=3)
    with pytest.raises(TypeError, match=r"re\.compile"):
        llm.ask("Hi", output="[a-z]+")
    with pytest.raises(wholeturn.RequestError, match="temperature"):
        llm.ask("Hi", temperature=-1)


def test_a_closed_model_says_so():
    llm = wholeturn.LLM(scripted_service())
    llm.close()
    with pytest.raises(wholeturn.WholeturnError, match="closed"):
        llm.ask("Hi")


def test_a_wrong_option_is_refused_before_anything_loads():
    with pytest.raises(wholeturn.SetupError, match=r"max.modle.len"):
        wholeturn.load(SMOLLM2, max_modle_len=10)


def test_a_bad_input_costs_only_its_own_row(llm, tmp_path):
    class Picky(pydantic.RootModel[int]):
        @pydantic.model_validator(mode="after")
        def _divides(self):
            return self if 1 / self.root else None

    bad = [
        None,
        float("nan"),
        ["a", "b"],
        {"role": "user"},
        [{"role": "nobody"}],
        tmp_path / "gone.png",
        "||0||",
    ]
    for run in (llm.batch, llm.map):
        first, *failed, last = run(["||1||", *bad, "||2||"], output=Picky)
        assert (first.value.root, last.value.root) == (1, 2)
        assert [result.error.code for result in failed] == ["invalid_request"] * 6 + ["internal_error"]
    assert "not None" in failed[0].error.message and "ZeroDivisionError" in failed[-1].error.message


def test_map_reads_prompts_as_it_needs_them(llm):
    numbers = itertools.count()
    results = llm.map((f"||{n}||" for n in numbers), output=int)
    assert [result.value for result in itertools.islice(results, 100)] == list(range(100))
    results.close()
    assert next(numbers) <= 200


async def test_the_async_forms_give_the_same(llm):
    async def prompts():
        for n in range(80):
            yield f"||{n}||"

    assert (await llm.ask_async(f"||{LEEK}||", output=Plant)).value.name == "leek"
    assert [result.value async for result in llm.map_async(prompts(), output=int)] == list(range(80))
    assert [result.error is None async for result in llm.map_async([None, "||a||"])] == [False, True]


def test_ctrl_c_keeps_the_answers_that_had_come():
    def script(prompt):
        if "halt" not in prompt:
            return Script("7")
        threading.Timer(0.5, signal.pthread_kill, [threading.main_thread().ident, signal.SIGINT]).start()
        return Script(fault="stall")

    with wholeturn.LLM(scripted_service(script)) as llm, pytest.raises(KeyboardInterrupt) as caught:
        llm.batch(["go"] * 30 + ["halt"], output=int)
    *answered, interrupted = caught.value.results
    assert (answered[0].value, interrupted.error.code) == (7, "cancelled")


def test_a_batch_waits_for_an_engine_that_restarts():
    service = scripted_service(Script("7"))
    with wholeturn.LLM(service) as llm:
        service.engine.healthy = False
        threading.Timer(0.3, setattr, [service.engine, "healthy", True]).start()
        assert [result.value for result in llm.batch(["a", "b"], output=int)] == [7, 7]


def test_a_validator_s_complaint_goes_back_to_the_model():
    prompts = []

    def script(prompt):
        prompts.append(prompt)
        return Script(LEEK if "name: Assertion failed" in prompt else LEEK.replace("leek", "weed"))

    with wholeturn.LLM(scripted_service(script)) as llm:
        once = llm.batch(["Name a plant."], output=Plant)[0]
        result = llm.ask("Name a plant.", output=Plant, retries=3, system="You keep a garden.")
    assert (once.error.code, result.value.name, result.attempts) == ("no_valid_output", "leek", 2)
    assert re.search(r"system\nYou keep a garden.*Name a plant.*weed.*rejected", prompts[-1], re.DOTALL)


def test_results_can_be_pickled_and_dumped(llm):
    call = f'<tool_call>[{{"name": "water", "arguments": {{"plant": {LEEK}}}}}]</tool_call>'
    prompts = [f"||{LEEK}||", f"||{call}||", None]
    results = llm.batch(prompts, output=Plant, tools=[water], confidence=True, trace=True)
    value, called, failed = json.loads(json.dumps([result.dump() for result in results]))
    assert value["value"] == called["calls"][0]["arguments"]["plant"] == json.loads(LEEK)
    assert 0 < value["confidence"]["/name"]["probability"] < 1
    assert "".join(token["text"] for token in value["trace"]["tokens"]).startswith(LEEK)
    assert (failed["value"], failed["error"]["code"]) == (None, "invalid_request")

    errors = pickle.loads(pickle.dumps(results[2]))
    assert errors.dump() == results[2].dump()
    plain = llm.ask(
        f"||{list(range(50))}||",
        output=list[int],
        max_tokens=10,
        on_limit="accept",
        confidence=True,
        trace=True,
    )
    copy = pickle.loads(pickle.dumps(plain))
    assert (copy, copy.value) == (plain, plain.value)


def test_half_a_character_in_a_prompt_is_mended_with_a_warning(llm):
    result = llm.ask("||a\ud83d||")
    assert result.text == "a\ufffd" and "lone surrogate" in result.warnings[0]


def test_a_function_may_return_any_value(llm):
    returned = {"pot": Pot("small"), "sown": date(2026, 3, 1), "say": "||ok||"}
    result = llm.ask([{"role": "tool", "content": returned}], trace=True)
    assert '{"pot": {"size": "small"}, "sown": "2026-03-01", ' in result.trace.prompt


async def test_a_slow_source_holds_back_no_result_and_its_error_comes_after_them(llm):
    seen = asyncio.Event()

    async def prompts():
        yield "||one||"
        await seen.wait()
        yield "||two||"
        raise OSError("the source broke")

    texts = []
    with pytest.raises(OSError, match="broke"):
        async with asyncio.timeout(30):
            async for result in llm.map_async(prompts()):
                texts.append(result.text)
                seen.set()
    assert texts == ["one", "two"]
