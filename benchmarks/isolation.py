"""One key's heavy constraints and flood, beside another's stream and small requests, on the real model.

    python -m benchmarks.isolation

"Held up" is the slowest small request while the heavy one was open, less the median with none.
"""

import asyncio
import itertools
import statistics
import time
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


async def ask(http: aiohttp.ClientSession, constraint: dict[str, Any], **more: Any) -> tuple[int, float]:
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
        for name, constraint in HEAVY.items():
            latencies.clear()
            gaps.clear()
            status, seconds = await ask(other, constraint)
            await asyncio.sleep(2)
            name = name.replace("|", r"\|")
            held_s = max(latencies) - usual
            print(f"| `{name}` | {status} | {seconds:.1f} | {held_s:.2f} s | {max(gaps):.2f} s |")
        latencies.clear()
        flood = [group.create_task(ask(other, {"regex": ".*"}, n=64, max_tokens=8)) for _ in range(20)]
        await asyncio.sleep(20)
        refused = sum(task.done() and task.result()[0] == 429 for task in flood)
        print(
            f"\nBeside 20 requests with n: 64, of which {refused} were refused, all {len(latencies)} small "
            f"requests were answered, in at most {max(latencies):.2f} s."
        )
        for task in neighbours + flood:
            task.cancel()


if __name__ == "__main__":
    with serve(SMOLLM2, "--engine", "local", "--api-key", "small", "heavy") as server:
        asyncio.run(measure(server.url))
