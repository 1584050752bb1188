"""The probe finds each fault that it is meant to, in servers made to have it."""

import argparse
import asyncio
import json
import shlex
import socket
from contextlib import asynccontextmanager

import aiohttp
import httpx
import jsonschema
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from tests.api.fake import FakeService, listening
from wholeturn.cli import probe as command
from wholeturn.core.urls import api_base
from wholeturn.probe import checks
from wholeturn.probe.catalog import catalog
from wholeturn.probe.client import Server
from wholeturn.probe.runner import run_probes
from wholeturn.protocol import chat

PROBES = {probe.name: probe for probe in catalog()}


def completion(content=None, calls=(), finish="stop", tokens=1, key="message"):
    made = [{"id": "c", "function": {"name": name, "arguments": arguments}} for name, arguments in calls]
    choice = {key: {"content": content, "tool_calls": made}, "finish_reason": finish}
    return {"choices": [choice], "usage": {"completion_tokens": tokens}}


def whole(*args, **fields):
    return web.json_response(completion(*args, **fields))


def streamed(*args, end="data: [DONE]\n\n", **fields):
    return web.Response(text=f": hi\n\ndata: {json.dumps(completion(*args, **fields, key='delta'))}\n\n{end}")


def error(status, code=None):
    return web.json_response({"error": {"message": "No.\x1b[2J", "code": code}}, status=status)


async def trickle():
    while True:
        await asyncio.sleep(0.01)
        yield b": keep-alive\n\n"


@asynccontextmanager
async def server_that(answer):
    async def handle(request):
        return answer(await request.json())

    (app := web.Application()).router.add_post("/v1/chat/completions", handle)
    async with TestServer(app, host="127.0.0.1") as site, aiohttp.ClientSession() as http:
        yield Server(http, str(site.make_url("/v1")), timeout_s=1)


async def result_of(name, *responses):
    waiting = list(responses)
    async with server_that(lambda _: waiting.pop(0) if waiting else whole("Hello")) as server:
        [result] = [result async for result in run_probes(server, [PROBES[name]])]
    return result


TIMER = ("set_timer", '{"minutes": 3}')


@pytest.mark.parametrize(
    ("name", "responses", "verdict", "detail"),
    [
        ("hang-one-tool", [whole(calls=[("search", '{"query": "hello"}')])], "pass", ""),
        ("hang-one-tool", [whole(finish="length", tokens=8000)], "fail", "8000 tokens"),
        ("hang-one-tool", [error(500)], "fail", "HTTP 500"),
        ("cut-json", [whole('{"essay": "Bridges', finish="length")], "fail", "not JSON"),
        ("cut-json", [whole('{"essay": "", "stars": 1}', finish="length")], "pass", ""),
        ("cut-json", [whole('{"essay": "", "stars": 1}', tokens=99)], "fail", "max_tokens"),
        ("cut-json", [whole('{"essay": "", "stars": 9, "stars": 1}')], "fail", "not JSON"),
        ("cut-call", [whole(calls=[("send_letter", '{"body": "Dear')], finish="length")], "fail", "not JSON"),
        ("cut-call", [whole(finish="length")], "pass", ""),
        ("cut-no-room", [error(400)], "pass", ""),
        ("cut-no-room", [error(429)], "fail", "429"),
        ("keyword-uniqueItems", [whole('{"value": ["red", "red", "red"]}')], "fail", "uniqueItems"),
        ("keyword-uniqueItems", [error(400)], "refused", "No.\\x1b"),
        ("keyword-format", [whole('{"value": "2023-02-30"}')], "fail", "format"),
        ("keyword-format", [error(422, "value_conflict")], "pass", ""),
        ("fact-number", [whole('{"value": 100}')], "fail", "the text says 1000"),
        ("fact-number", [whole('{"value": 1000}')], "fail", "maximum"),
        ("fact-number", [error(422)], "pass", ""),
        ("fact-number", [error(500)], "fail", "HTTP 500"),
        ("fact-date", [whole('{"value": "2117-07-07"}')], "fail", "2117"),
        ("fact-date", [whole('{"value": "2024-07-21"}')], "pass", ""),
        ("fact-call", [whole(calls=[("pay", '{"value": 25}')])], "fail", "the text says 250"),
        ("schema-impossible", [whole('{"n": 5}')], "fail", "4xx"),
        ("guided-json", [whole("A heron is a bird.")], "fail", "not JSON"),
        ("tool-auto", [whole("I cannot.")], "untested", "no call"),
        ("tool-auto", [whole(calls=[("set_oven", '{"mode": "bake", "degrees": 900}')])], "fail", "maximum"),
        ("tool-required", [whole("Sure!")], "fail", "no call"),
        ("tool-named", [whole(calls=[("set_oven", "{}")])], "fail", "not allowed"),
        ("tool-none", [whole(calls=[("set_oven", "{}")])], "fail", "not allowed"),
        ("tool-single", [whole(calls=[TIMER, TIMER])], "fail", "2 calls"),
        ("stream-ends", [streamed("Once")], "pass", ""),
        ("stream-ends", [streamed("Once", end="")], "fail", "[DONE]"),
        ("stream-ends", [streamed("Once", finish=None)], "fail", "finish_reason"),
        ("stream-ends", [streamed("Once", end='data: {"error": "x"}\n\n')], "fail", "error"),
        ("stream-ends", [web.Response(body=trickle())], "fail", "no end within"),
        ("stream-call", [streamed(calls=[TIMER]), whole(calls=[("set_timer", '{"minutes":3}')])], "pass", ""),
        (
            "stream-call",
            [streamed(calls=[TIMER]), whole(calls=[("set_timer", '{"minutes":4}')])],
            "fail",
            "differs",
        ),
        ("stream-no-arguments", [streamed(calls=[("ring", "")])], "fail", "not JSON"),
        ("tool-none", [web.Response(text="<html>")], "fail", "not a chat completion"),
        ("heavy-enum", [whole("true"), error(400), whole("true")], "pass", ""),
        ("heavy-enum", [whole("true"), error(400), error(503)], "fail", "small request"),
    ],
)
async def test_verdicts(name, responses, verdict, detail):
    result = await result_of(name, *responses)
    assert (result.verdict, detail in result.detail) == (verdict, True), result.detail


async def test_a_probe_that_kills_the_server_is_named_and_nothing_more_is_sent():
    asked = []

    def dies_on_lark(body):
        asked.append(body)
        return error(500) if any("structured_outputs" in each for each in asked) else whole("true")

    async with server_that(dies_on_lark) as server:
        results = [
            each async for each in run_probes(server, [PROBES["lark-after-tools"], PROBES["cut-json"]])
        ]
    assert [result.verdict for result in results] == ["fail", "untested"]
    assert "lark-after-tools" in results[1].detail
    assert "essay" not in str(asked)


def test_every_probe_is_a_well_formed_request():
    for probe in PROBES.values():
        request = chat.decode(probe.request, "id")
        if request.constraint and request.constraint.kind == "json" and not probe.risky:
            jsonschema.Draft202012Validator.check_schema(request.constraint.source)


@pytest.mark.parametrize(
    ("url", "base"),
    [
        ("localhost:8000", "http://localhost:8000/v1"),
        ("https://a.test/v1/", "https://a.test/v1"),
        ("http://a.test/llm", "http://a.test/llm/v1"),
        ("http://a.test/v1/chat/completions", "http://a.test/v1"),
    ],
)
def test_a_url_in_any_of_its_forms(url, base):
    assert api_base(url) == base


def run(*words):
    parser = argparse.ArgumentParser()
    command.add_arguments(parser)
    return command.run(parser.parse_args(words))


async def test_a_server_that_enforces_nothing_fails_and_the_printed_command_repeats_the_request(capsys):
    service = FakeService()
    async with listening(service, api_keys=("secret",)) as url:
        assert await asyncio.to_thread(run, url, "--api-key", "secret", "--json") == 1
        output = capsys.readouterr().out
        rows = {row["name"]: row for row in json.loads(output)["probes"]}
        curl = shlex.split(rows["cut-json"]["command"])
        async with httpx.AsyncClient(headers={"x-api-key": "secret"}) as client:
            assert (await client.post(curl[4], content=curl[-1])).status_code == 200
    assert service.requests[-1].constraint == chat.decode(PROBES["cut-json"].request, "id").constraint
    assert "secret" not in output
    assert set(rows) == {name for name, probe in PROBES.items() if not probe.risky}
    passed = {name for name, row in rows.items() if row["result"] == "pass"}
    assert passed == {"tool-none", "tool-cut-history", "stream-ends"}


async def test_the_table_and_the_exit_status(capsys):
    async with listening(FakeService()) as url:
        assert await asyncio.to_thread(run, url, "--only", "stream-ends") == 0
        assert await asyncio.to_thread(run, url, "--only", "stream-*") == 1
    output = capsys.readouterr().out
    assert "3 fail, 1 pass" in output and "--only stream-call" in output


async def test_risky_probes_need_their_flag_even_when_named(capsys):
    service = FakeService()
    async with listening(service) as url:
        assert await asyncio.to_thread(run, url, "--only", "heavy-enum") == 2
    assert "--risky" in capsys.readouterr().err and not service.requests


def test_a_server_that_is_not_there_is_said_so(capsys):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        assert run(f"127.0.0.1:{reserved.getsockname()[1]}") == 2
    assert "no answer" in capsys.readouterr().err


async def test_strict_tools_and_extra_fields_reach_the_server():
    asked = []
    async with server_that(lambda body: asked.append(body) or whole("Hi")) as server:
        server.strict_tools, server.extra = True, {"seed": 1}
        await checks.valid(server, PROBES["tool-none"].request)
    assert (asked[0]["tools"][0]["function"]["strict"], asked[0]["seed"]) == (True, 1)
