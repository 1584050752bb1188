"""Requests to a service in this process, and its answers."""

import re

from tests.support.turns import Outcome, tool
from wholeturn.core.request import Chat, Constraint, Message, Request

NOTE = Constraint("json", tool("note", text={"type": "string"}).parameters)


def ask(text="Hi", tools=(), tool_choice="auto", **options):
    return Request("test", Chat((Message("user", text),), tools, tool_choice), **options)


async def collect(reply):
    events = []
    while batch := await reply.read():
        events += (event for _, event in batch)
    return Outcome(events, None)


async def answer(service, request):
    return await collect(await service.submit(request))


async def metric(service, pattern):
    return sum(float(value) for value in re.findall(rf"(?m)^{pattern}.* (\S+)$", await service.metrics()))


def numbered_tools(count, start=0):
    return tuple(tool(f"t{n}", **{f"key{n}": {"type": "string"}}) for n in range(start, start + count))
