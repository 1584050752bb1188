"""One key's heavy constraints and flood, beside another's stream and small requests, on the real model.

    python -m benchmarks.isolation

"Held up" is the slowest small request while the heavy one was open, less the median with none.
"""

import asyncio
import itertools
import statistics
import time
from functools import partial
from typing import Any

import aiohttp

from tests.support.commands import serve
from tests.support.models import SMOLLM2

_CHAIN = {f"d{n}": {"$ref": f"#/$defs/d{n + 1}"} for n in range(3000)} | {"d3000": {"type": "null"}}
_OPTIONAL = {f"key_{n}": {"type": "integer"} for n in range(1000)}
HEAVY: dict[str, dict[str, Any]] = {
    "enum of 20,000 strings": {"json": {"enum": [f"item {n * 7919:x} of {n}" for n in range(20_000)]}},
    "1,000 optional keys": {
        "json": {"type": "object", "properties": _OPTIONAL, "additionalProperties": False}
    },
    "chain of 3,000 $refs": {"json": {"$ref": "#/$defs/d0", "$defs": _CHAIN}},
    "a{300000}|b": {"regex": "a{300000}|b"},
    r"(\w{1,30} ?){1,200}": {"regex": r"(\w{1,30} ?){1,200}"},
}


async def ask(
    http: aiohttp.ClientSession, constraint: dict[str, Any] | None, **more: Any
) -> tuple[int, float]:
    body = {
        "messages": [{"role": "user", "content": "Pick."}],
        "structured_outputs": constraint,
        "max_tokens": 24,
    } | more
    started = time.monotonic()
    async with http.post("/v1/chat/completions", json=body) as response:
        await response.read()
    return response.status, time.monotonic() - started


async def send_small(http: aiohttp.ClientSession, latencies: list[float]) -> None:
    for number in itertools.count():
        status, seconds = await ask(http, {"json": {"enum": [f"n{number}", None]}})
        assert status == 200, "a small request failed"
        latencies.append(seconds)


async def read_streams(http: aiohttp.ClientSession, gaps: list[float]) -> None:
    body = {"prompt": "Once", "max_tokens": 1000, "ignore_eos": True, "stream": True}
    while True:
        async with http.post("/v1/completions", json=body) as response:
            last = time.monotonic()
            async for line in response.content:
                assert b'"abort"' not in line, "the stream was aborted"
                gaps.append(-last + (last := time.monotonic()))


async def measure(url: str) -> None:
    latencies: list[float] = []
    gaps: list[float] = []
    async with (
        aiohttp.ClientSession(url, headers={"x-api-key": "small"}) as http,
        aiohttp.ClientSession(url, headers={"x-api-key": "heavy"}) as other,
        asyncio.TaskGroup() as group,
    ):
        neighbours = [
            group.create_task(send_small(http, latencies)),
            group.create_task(read_streams(http, gaps)),
        ]
        await asyncio.sleep(5)
        usual = statistics.median(latencies)
        print(f"A small request usually takes {usual:.2f} s.\n")
        print("| Heavy request | Status | Seconds | Small requests held up | Longest gap in the stream |")
        print("| --- | --- | --- | --- | --- |")
        # The schemas are kept out of the prompt, whose cost has a row of its own.
        heavy = {name: partial(ask, other, each, show_schema=False) for name, each in HEAVY.items()}
        long = [{"role": "user", "content": "Pick one. " * 1000}]
        for name, send in (
            heavy | {"prompt of 3,000 tokens": partial(ask, other, None, messages=long)}
        ).items():
            latencies.clear()
            gaps.clear()
            status, seconds = await send()
            await asyncio.sleep(2)
            name = name.replace("|", r"\|")
            held_s = max(latencies) - usual
            print(f"| `{name}` | {status} | {seconds:.1f} | {held_s:.2f} s | {max(gaps):.2f} s |")
        for task in neighbours:
            task.cancel()
        await flood(http, other)


async def flood(http: aiohttp.ClientSession, other: aiohttp.ClientSession) -> None:
    eight_tokens = partial(ask, other, None, max_tokens=8, min_tokens=8)
    _, place_s = await eight_tokens(n=32)  # as many as the engine runs at once
    requests = [asyncio.create_task(eight_tokens(n=64)) for _ in range(20)]
    await asyncio.sleep(1)
    small = [await ask(http, None, max_tokens=1) for _ in range(10)]
    refused = sum(task.done() and task.result()[0] == 429 for task in requests)
    assert not all(task.done() for task in requests), "the flood ended too soon"
    print(
        f"\nBeside 20 requests with n: 64, of which {refused} were refused, "
        f"{sum(status == 200 for status, _ in small)} of 10 requests for one token were answered, in at most "
        f"{max(seconds for _, seconds in small):.2f} s. A choice holds its place for {place_s:.2f} s."
    )
    for task in requests:
        task.cancel()


if __name__ == "__main__":
    with serve(SMOLLM2, "--engine", "local", "--api-key", "small", "heavy") as server:
        asyncio.run(measure(server.url))
