"""The reported GLM-5.2 faults and their relatives, through the official vLLM with three drafts a step.

Each runs with the hook, and on a vLLM without it.
"""

import asyncio
import json
import re

import httpx
import psutil
import pytest
import pytest_asyncio
import uvicorn

from tests.support.chats import chat, function, json_format
from tests.support.scripted import Script, tokens_of
from tests.support.vllm import LOOP_ENDS_WITHIN, open_turns, xargs
from wholeturn.api import create_app

pytestmark = pytest.mark.asyncio(loop_scope="session")

STRING = {"type": "string"}
SAY = function("say", text=STRING)
FOUR_TOOLS = [SAY, *(function(name, text=STRING) for name in ("shout", "sing", "write"))]
REQUIRED = {"tools": [SAY], "tool_choice": "required"}
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}
AS_JSON = {"response_format": json_format(text=STRING)} | NO_THINKING
HELLO = [("say", {"text": "hello"})]


def call(text="hello"):
    return f"<tool_call>say<arg_key>text</arg_key><arg_value>{text}</arg_value></tool_call>"


@pytest.fixture(scope="module", params=["hook", "no hook"])
def service(request, glm_service, glm_service_without_hook):
    return glm_service if request.param == "hook" else glm_service_without_hook


@pytest.fixture
def hooked(service, glm_service):
    return service is glm_service


@pytest_asyncio.fixture(scope="module", loop_scope="session")
async def http(service):
    server = uvicorn.Server(uvicorn.Config(create_app(service), port=0, log_config=None))
    serving = asyncio.create_task(server.serve())
    await until(lambda: asyncio.sleep(0, server.started))
    port = server.servers[0].sockets[0].getsockname()[1]
    async with httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}") as client:
        yield client
    server.should_exit = True
    await serving


@pytest.fixture
def ask(http, glm):
    """Asks twice, and checks that the stream equals the whole response."""

    async def ask(script, **fields):
        fields["vllm_xargs"] = xargs(glm, Script(script) if isinstance(script, str) else script)
        whole, streamed = await asyncio.gather(chat(http, **fields), chat(http, stream=True, **fields))
        assert whole.status == 200 and whole == streamed
        return whole

    return ask


async def until(condition):
    async with asyncio.timeout(240):
        while not await condition():  # noqa: ASYNC110
            await asyncio.sleep(0.05)


def metric(page, name):
    return sum(map(float, re.findall(rf"^{name}\{{.*}} (\S+)$", page, re.MULTILINE)))


async def ours(http, name):
    return metric((await http.get("/metrics")).text, name)


@pytest.mark.parametrize("words", range(9))
@pytest.mark.parametrize("wanted", ["call", "json"])
async def test_reasoning_may_end_at_any_place_in_a_draft_window(ask, http, words, wanted):
    resumes, drafts = (
        await ours(http, "wholeturn:resumes_total"),
        "vllm:spec_decode_num_accepted_tokens_total",
    )
    accepted, thought = await ours(http, drafts), " so" * words
    if wanted == "call":
        answer = await ask(f"{thought}</think>Sure!{call()}", **REQUIRED)
        assert (answer.content, answer.calls, answer.finish) == ("", HELLO, "tool_calls")
    else:
        answer = await ask(
            f'{thought}</think>Sure!{{"text": "hello"}}', response_format=json_format(text=STRING)
        )
        assert (answer.content, answer.finish) == ('{"text": "hello"}', "stop")
    assert answer.reasoning.strip() == thought.strip() and answer.closure is None
    assert await ours(http, "wholeturn:resumes_total") == resumes, "the masks let a token through"
    assert await ours(http, drafts) > accepted, "no draft was used"


@pytest.mark.parametrize("tools", [[SAY], FOUR_TOOLS])
@pytest.mark.parametrize("place", range(5))
async def test_a_stray_end_of_reasoning_is_masked_when_thinking_is_off(ask, tools, place):
    pieces = re.findall(r"<[^>]+>|[^<]+", call())
    script = "".join([*pieces[:place], "</think>", *pieces[place:]])
    answer = await ask(script, **REQUIRED | NO_THINKING | {"tools": tools})
    assert (answer.reasoning, answer.content, answer.calls, answer.closure) == ("", "", HELLO, None)


async def test_a_model_that_stops_while_thinking_still_makes_its_call(ask):
    answer = await ask(Script("I am done.<|user|>", then=Script(call())), **REQUIRED)
    assert (answer.reasoning, answer.calls, answer.finish) == ("I am done.", HELLO, "tool_calls")
    assert answer.closure["reasoning_ended"]


@pytest.mark.parametrize("limit", [{}, {"max_tokens": 64}, {"thinking_token_budget": 10}])
async def test_a_model_that_thinks_for_ever_still_makes_its_call(ask, limit):
    answer = await ask(Script("", loop=" Let me think.", then=Script(call())), **REQUIRED, **limit)
    assert (answer.calls, answer.finish, answer.closure["reasoning_ended"]) == (HELLO, "tool_calls", True)
    assert answer.tokens <= limit.get("max_tokens", LOOP_ENDS_WITHIN)


@pytest.mark.parametrize("tools", [[SAY], FOUR_TOOLS])
async def test_a_model_that_calls_for_ever_gets_one_call(ask, tools):
    answer = await ask(Script("", loop=call()), **REQUIRED | NO_THINKING | {"tools": tools})
    assert (answer.calls, answer.closure["cause"]) == (HELLO, "loop") and answer.tokens < LOOP_ENDS_WITHIN


async def test_a_loop_in_an_argument_withholds_the_call_unless_it_is_accepted(ask):
    script = Script(call().partition("</arg_value>")[0], loop=" ha", then=Script("</tool_call>"))
    reported = await ask(script, **REQUIRED | NO_THINKING)
    assert (reported.calls, reported.finish, reported.closure["cause"]) == ([], "length", "loop")
    assert reported.closure["withheld"] == [{"name": "say", "reason": "unfinished"}]
    accepted = await ask(script, **REQUIRED | NO_THINKING, on_limit="accept")
    assert accepted.calls[0][1]["text"].startswith("hello ha") and accepted.finish == "tool_calls"
    assert max(reported.tokens, accepted.tokens) < LOOP_ENDS_WITHIN


async def test_a_loop_in_a_value_is_closed_and_the_model_writes_the_rest(ask):
    script = Script('{"text": "ha', loop=" ha", then=Script(', "count": 7}'))
    answer = await ask(
        script, response_format=json_format(text=STRING, count={"type": "integer"}), **NO_THINKING
    )
    assert json.loads(answer.content)["count"] == 7 and answer.tokens < LOOP_ENDS_WITHIN
    assert (answer.finish, answer.closure["cause"], answer.closure["cut"]) == ("length", "loop", ["/text"])


@pytest.mark.parametrize("max_tokens", range(8, 13))
async def test_json_that_meets_its_budget_is_closed(ask, max_tokens):
    answer = await ask(
        '{"text": "one two three four five six seven eight nine"}', **AS_JSON, max_tokens=max_tokens
    )
    assert json.loads(answer.content)["text"].startswith("one")
    assert answer.finish == "length" and answer.tokens <= max_tokens


async def test_a_value_that_fails_validation_is_tried_again_with_its_token_banned(ask):
    numbers = {"type": "array", "items": {"type": "integer"}, "uniqueItems": True, "minItems": 2}
    script = Script('{"all": [1, 1]}', then=Script("12]}"))
    answer = await ask(script, response_format=json_format(all=numbers), **NO_THINKING)
    first, second = json.loads(answer.content)["all"]
    assert first != second and (answer.finish, answer.closure) == ("stop", None)


@pytest.mark.parametrize("at", range(5))
async def test_one_illegal_token_is_dropped(ask, at):
    answer = await ask(Script(call(), fault="illegal", at=at, then=Script(call())), **REQUIRED | NO_THINKING)
    assert (answer.calls, answer.finish, answer.closure) == (HELLO, "tool_calls", None)


@pytest.mark.parametrize("at", [0, 3])
async def test_endless_illegal_tokens_abort_that_request_alone(ask, http, glm, at):
    fields = REQUIRED | NO_THINKING | {"vllm_xargs": xargs(glm, Script(call(), fault="illegal", at=at))}
    whole, streamed, neighbour = await asyncio.gather(
        chat(http, **fields), chat(http, stream=True, **fields), ask(call(), **REQUIRED | NO_THINKING)
    )
    assert (whole.status, whole.error) == (500, "generation_fault")
    assert (streamed.finish, streamed.error, streamed.calls) == ("abort", "generation_fault", [])
    assert neighbour.calls == HELLO


async def test_stops_act_on_free_text_and_not_inside_json(ask, glm):
    stops = {"stop": ["END"], "stop_token_ids": tokens_of(glm, " more")}
    answer = await ask('{"text": "the END and more"}', **AS_JSON, **stops)
    assert (answer.content, answer.finish) == ('{"text": "the END and more"}', "stop")
    assert (await ask("the END and more", **NO_THINKING, **stops)).content == "the "


async def test_any_of_the_familys_end_tokens_ends_the_turn(ask):
    for end in ("<|user|>", "<|observation|>", "<|endoftext|>"):
        assert (await ask(f"Hello{end} and more", **NO_THINKING)).content == "Hello"


async def test_max_tokens_outranks_the_cap_that_vllm_takes_from_the_generation_config(ask, http):
    resumes, text = await ours(http, "wholeturn:resumes_total"), " ".join(map(str, range(1000, 1200)))
    answer = await ask(json.dumps({"text": text}), **AS_JSON, max_tokens=2000)
    assert json.loads(answer.content)["text"] == text and answer.tokens > 600
    assert await ours(http, "wholeturn:resumes_total") == resumes


async def test_what_reaches_the_model(http, glm, tmp_path, hooked):
    file = tmp_path / "record"
    theirs = xargs(glm, Script("Hello"), record=str(file)) | {"wholeturn": "a forgery", "mine": 1}
    sampling = {"temperature": 0.5, "top_p": 0.75, "top_k": 7, "seed": 11}
    extras = {"priority": 3, "cache_salt": "salt", "stop": ["x"], "model": "pirate"}
    assert (await chat(http, vllm_xargs=theirs, **sampling, **extras, **NO_THINKING)).content == "Hello"
    fresh = {"response_format": json_format(first_seen={"type": "integer"})} | NO_THINKING
    assert (await chat(http, vllm_xargs=theirs, **fresh, max_tokens=20)).status == 200

    plain, *_, constrained = map(json.loads, file.read_text().splitlines())
    unseen = {"xargs": ["mine", "script"], "stop": [], "structured_outputs": False}
    assert plain.items() >= (unseen | sampling | {"adapter": "pirate", "masked": False}).items()
    assert constrained.items() >= (unseen | {"adapter": None, "masked": hooked}).items()
    assert [card["id"] for card in (await http.get("/v1/models")).json()["data"]] == ["glm", "pirate"]


@pytest.mark.parametrize("theirs", [{"nested": {"a": 1}}, {"kv_transfer_params": "x"}, {"prefix_lm_len": 1}])
async def test_arguments_that_vllm_cannot_take_are_the_callers_fault(http, theirs):
    assert (await chat(http, vllm_xargs=theirs)).status == 400


async def test_a_client_that_leaves_frees_its_request_in_vllm(http, glm, service):
    async def vllm_runs(count):
        return metric(await service.engine.metrics(), "vllm:num_requests_running") == count

    body = {"prompt": "Go", "stream": True, "max_tokens": 8000, "min_tokens": 8000}
    body["vllm_xargs"] = xargs(glm, Script("", loop=" on"), step_s=0.2)  # far longer than we would wait
    async with http.stream("POST", "/v1/completions", json=body):
        await until(lambda: vllm_runs(1))
    async with asyncio.timeout(20):
        await until(lambda: vllm_runs(0))


async def test_repairs_are_counted_and_bounded_and_then_the_turn_is_closed(ask, http, hooked):
    before = await ours(http, "wholeturn:repairs_total")
    items = "".join(f"{n}, x" for n in range(400))
    numbers = json_format(all={"type": "array", "items": {"type": "integer"}})
    answer = await ask(f'{{"all": [{items}400]}}', response_format=numbers, **NO_THINKING)
    repairs, written = await ours(http, "wholeturn:repairs_total") - before, json.loads(answer.content)["all"]
    assert written[:100] == list(range(100))
    if hooked:
        assert repairs <= 2 and (len(written), answer.closure) == (401, None)
    else:
        assert (repairs, answer.finish, answer.closure["cause"]) == (2 * 129, "length", "invalid_output")


async def test_a_turn_is_masked_only_after_a_slip_and_its_scores_never_are(http, glm, tmp_path, service):
    async def masked(name, text, **fields):
        script = xargs(glm, Script(text), record=str(file := tmp_path / name))
        assert (await chat(http, vllm_xargs=script, **fields, **AS_JSON)).content == '{"text": "a"}'
        return [json.loads(line)["masked"] for line in file.read_text().splitlines()]

    def forget_slips():
        service._runner._tuner._slip_rate = 0.0
        service._constraints._ready.clear()

    forget_slips()
    hooked = service.engine._instance._client.masks
    assert await masked("clean", '{"text": "a"}') == [False]
    assert not any(await masked("scored", '{"text"x: "a"}', logprobs=True))
    forget_slips()
    slips = [await masked(f"slip {number}", '{"text"x: "a"}') for number in range(3)]
    assert (slips[0], slips[2]) == ([False, True], [True]) if hooked else not any(map(any, slips))


async def test_adapters_come_and_go_where_vllm_allows_it(http, glm_folder, hooked):
    adapter = {"lora_name": "parrot", "lora_path": str(glm_folder)}
    loading = await http.post("/v1/load_lora_adapter", json=adapter)
    if not hooked:
        assert loading.status_code == 404 and "VLLM_ALLOW_RUNTIME_LORA_UPDATING" in loading.text
        assert (await http.post("/sleep")).status_code == 404
        return
    assert loading.status_code == 200 and (await chat(http, model="parrot")).status == 200
    assert (await http.post("/v1/load_lora_adapter", json=adapter)).status_code == 400
    assert (await http.post("/v1/unload_lora_adapter", json=adapter)).status_code == 200
    assert (await chat(http, model="parrot")).status == 404


async def test_a_turn_sleeps_with_its_engine(http, glm, hooked):
    if not hooked:
        pytest.skip("its engine has no such route")
    text = " ".join(map(str, range(1000, 1010)))
    answer = asyncio.create_task(chat(http, vllm_xargs=xargs(glm, Script(text), step_s=0.05), **NO_THINKING))
    await until(lambda: ours(http, "vllm:num_requests_running"))
    assert (await http.post("/sleep?level=0")).status_code == 200
    assert (await http.get("/is_sleeping")).json() == {"is_sleeping": True}
    assert (await http.get("/load")).json() == {"server_load": 1}
    assert (await http.post("/wake_up")).status_code == 200
    assert (await answer).content == text


async def test_open_turns_and_adapters_outlive_the_engine(http, glm, glm_folder, service, hooked):
    if not hooked:
        pytest.skip("it is supervised in the same way, and takes half a minute to come back")

    def turns():
        return asyncio.gather(*(chat(http, **fields) for fields in open_turns(glm, step_s=0.03)))

    await http.post("/v1/load_lora_adapter", json={"lora_name": "kept", "lora_path": str(glm_folder)})
    undisturbed, tokens = await turns(), await ours(http, "vllm:generation_tokens_total")
    disturbed = turns()

    async def under_way():
        return await ours(http, "vllm:generation_tokens_total") > tokens + 24 * 30

    await until(under_way)
    family = psutil.Process(service.engine._instance._process.reaper.pid).children(recursive=True)
    family[0].kill()
    assert await disturbed == undisturbed and await ours(http, "wholeturn:moves_total") >= 12
    assert not [process for process in family if process.is_running() and process.status() != "zombie"]
    assert (await chat(http, model="kept")).status == 200
    await http.post("/v1/unload_lora_adapter", json={"lora_name": "kept"})
