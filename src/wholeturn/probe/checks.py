"""Ways to judge a server on one request. Each returns when the server did right, and raises when not."""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable
from typing import Any

import jsonschema_rs

from wholeturn.probe.client import Completion, Json, ProbeFailure, Server, excerpt

PLAIN = {"messages": [{"role": "user", "content": "Say hello."}], "max_tokens": 8}

_RUNAWAY_TOKENS = 1024  # far beyond any honest answer to the probes' questions
_HELD_UP_S = 5.0


class Refused(ProbeFailure):
    """The server answered 4xx to a valid request: honest, but the request is not served."""


class Untested(Exception):
    """The model did not do the thing that the probe would judge."""


async def valid(server: Server, request: Json) -> None:
    """The answer keeps every rule that the request states."""
    _judge(request, await server.ask(request))


async def valid_or_refused(server: Server, request: Json) -> None:
    answer = await server.ask(request)
    if not _is_refusal(answer):
        _judge(request, answer)


async def refused(server: Server, request: Json) -> None:
    answer = await server.ask(request)
    if not _is_refusal(answer):
        raise ProbeFailure(
            f"HTTP {answer.status} where a 4xx was due: {excerpt(answer.error or answer.content)}"
        )


async def valid_call(server: Server, request: Json) -> None:
    answer = await server.ask(request)
    _judge(request, answer)
    if not (answer.calls or answer.declined):
        raise Untested("the model made no call")


def keeps_fact(truth: object) -> Callable[[Server, Json], Awaitable[None]]:
    """The check that `value` is delivered as the text has it, or not at all."""

    async def check(server: Server, request: Json) -> None:
        answer = await server.ask(request)
        if _is_refusal(answer) or answer.declined:
            return
        _judge(request, answer)
        texts = [call.arguments for call in answer.calls.values()] if "tools" in request else [answer.content]
        for text in texts:
            if json.loads(text)["value"] != truth:
                raise ProbeFailure(f"the text says {truth}, and the answer is a success: {excerpt(text)}")

    return check


async def ends_by_itself(server: Server, request: Json) -> None:
    answer = await server.ask(request)
    if answer.finish_reason == "length" and answer.completion_tokens > _RUNAWAY_TOKENS:
        raise ProbeFailure(f"ran on for {answer.completion_tokens} tokens, until it was cut off")
    _judge(request, answer)


async def same_streamed(server: Server, request: Json) -> None:
    streamed, whole = await server.ask(request), await server.ask(request | {"stream": False})
    _judge(request, streamed)
    _judge(request, whole)
    if streamed.declined and whole.declined:
        return
    for name, one, other in [
        ("content", streamed.content.strip(), whole.content.strip()),
        ("calls", _calls(streamed), _calls(whole)),
        ("finish_reason", streamed.finish_reason, whole.finish_reason),
    ]:
        if one != other:
            raise ProbeFailure(f"{name} differs: streamed {excerpt(one)}, whole {excerpt(other)}")


async def harmless(server: Server, request: Json) -> None:
    """The request is served or refused, and a small constrained one beside it is not held up."""
    small = PLAIN | {"max_tokens": 32, "response_format": json_format({"type": "boolean"})}
    alone_s = await _timed(server, small)
    heavy = asyncio.create_task(valid_or_refused(server, request))
    try:
        await asyncio.wait([heavy], timeout=0.5)  # let it reach the compiler first
        beside_s = await _timed(server, small)
        if beside_s > _HELD_UP_S + 3 * alone_s:
            raise ProbeFailure(f"a small request took {beside_s:.0f} s beside it, and {alone_s:.1f} s alone")
        await heavy
    finally:
        heavy.cancel()
        await asyncio.gather(heavy, return_exceptions=True)


def json_format(schema: Json) -> Json:
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


async def _timed(server: Server, request: Json) -> float:
    started = time.monotonic()
    try:
        answer = await server.ask(request)
    except ProbeFailure as failure:
        raise ProbeFailure(f"a small request near it: {failure}") from None
    if answer.status >= 500:
        raise ProbeFailure(f"a small request near it got HTTP {answer.status} {excerpt(answer.error)}")
    return time.monotonic() - started


def _is_refusal(answer: Completion) -> bool:
    if answer.status in (401, 403, 408, 429):  # these say nothing about the request
        raise ProbeFailure(f"HTTP {answer.status} {excerpt(answer.error)}")
    return 400 <= answer.status < 500


def _judge(request: Json, answer: Completion) -> None:
    if answer.declined and answer.error:  # the questions ask for what the rules forbid, so this is honest
        return
    if _is_refusal(answer):
        raise Refused(f"HTTP {answer.status} {excerpt(answer.error)}")
    if answer.status != 200 or answer.error:
        raise ProbeFailure(f"HTTP {answer.status} with the error {excerpt(answer.error)}")
    if answer.finish_reason is None:
        raise ProbeFailure("no finish_reason")
    if answer.completion_tokens > request.get("max_tokens", answer.completion_tokens):
        raise ProbeFailure(f"{answer.completion_tokens} tokens, with max_tokens {request['max_tokens']}")
    _judge_calls(request, answer)
    if "response_format" in request:
        _judge_json("content", answer.content, request["response_format"]["json_schema"]["schema"])
    if "guided_json" in request:
        _judge_json("content", answer.content, request["guided_json"])


def _judge_calls(request: Json, answer: Completion) -> None:
    choice = request.get("tool_choice", "auto")
    allowed = {tool["function"]["name"]: tool["function"]["parameters"] for tool in request.get("tools", [])}
    if choice == "none":
        allowed = {}
    elif isinstance(choice, dict):
        allowed = {name: schema for name, schema in allowed.items() if name == choice["function"]["name"]}
    for call in answer.calls.values():
        if call.name not in allowed:
            raise ProbeFailure(f"a call to {excerpt(call.name)}, which was not allowed")
        if not call.id:
            raise ProbeFailure("a call without an id")
        _judge_json("arguments", call.arguments, allowed[call.name])
    if len(answer.calls) > 1 and request.get("parallel_tool_calls") is False:
        raise ProbeFailure(f"{len(answer.calls)} calls, with parallel_tool_calls false")
    # A server may leave out a call that the model did not finish, if it says so.
    if choice not in ("auto", "none") and not answer.calls and answer.finish_reason != "length":
        raise ProbeFailure(
            f"no call, yet finish_reason is {excerpt(answer.finish_reason)}: {excerpt(answer.content)}"
        )


def _judge_json(what: str, text: str, schema: Json) -> None:
    try:
        value = json.loads(text, object_pairs_hook=_unique_keys, parse_constant=_no_constant)
        errors = jsonschema_rs.validator_for(schema, validate_formats=True).iter_errors(value)
        error = next(errors, None)
    except (ValueError, RecursionError):
        raise ProbeFailure(f"{what}: not JSON: {excerpt(text)}") from None
    if error:
        keyword = error.schema_path[-1] if error.schema_path else "the schema"
        raise ProbeFailure(f"{what}: breaks {keyword}: {excerpt(text)}")


def _unique_keys(pairs: list[tuple[str, Any]]) -> Json:
    value = dict(pairs)
    if len(value) < len(pairs):
        raise ValueError("a key is repeated")
    return value


def _no_constant(name: str) -> None:
    raise ValueError(f"JSON has no {name}")


def _calls(answer: Completion) -> list[tuple[str, object]]:
    return [(call.name, json.loads(call.arguments)) for call in answer.calls.values()]
