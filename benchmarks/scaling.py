"""What ten times the input or output costs the front end, its workers' share included.

    python -m benchmarks.scaling

Time is CPU time, the best of three. Memory is the peak of Python's allocations, so it leaves out
llguidance's and the tokenizer's own.
"""

import asyncio
import itertools
import json
import time
import tracemalloc
from collections.abc import Callable
from typing import Any

import httpx

from benchmarks.scripted_server import ParrotEngine
from tests.support.models import smollm2
from tests.support.scripted import scripted_service
from wholeturn.api import create_app

Body = dict[str, Any]
_salts = (f"s{number}" for number in itertools.count())  # so that no request finds its plan cached


def _saying(text: str, **fields: Any) -> Body:
    return {"messages": [{"role": "user", "content": f"say:{text}"}], **fields}


def _record(keys: int) -> Body:
    salt = next(_salts)
    return {
        "type": "object",
        "properties": {f"{salt}_{n}": {"type": "string", "maxLength": 9} for n in range(keys)},
    }


def _tools(count: int) -> Body:
    tools = [
        {"type": "function", "function": {"name": f"t{n}", "parameters": _record(4)}} for n in range(count)
    ]
    return _saying('<tool_call>[{"name": "t0", "arguments": {}}]</tool_call>', tools=tools)


def _history(count: int) -> Body:
    pair = [
        {"role": "user", "content": f"{next(_salts)} " + "Tell me more. " * 10},
        {"role": "assistant", "content": "Gladly. " * 20},
    ]
    return {"messages": pair * (count // 2) + _saying("Bye")["messages"]}


def _output(records: int) -> Body:
    item = {
        "type": "object",
        "properties": {"id": {"type": "integer"}, "tag": {"type": "string"}},
        "required": ["id"],
    }
    text = json.dumps([{"id": n, "tag": f"tag {n * 31}"} for n in range(records)])
    return _saying(text, stream=True, structured_outputs={"json": {"type": "array", "items": item}})


CASES: dict[str, tuple[int, Callable[[int], Body]]] = {
    "properties in the schema": (500, lambda keys: _saying("{}", structured_outputs={"json": _record(keys)})),
    "tools": (50, _tools),
    "messages of history": (200, _history),
    "records of streamed output": (150, _output),
}


async def cost(http: httpx.AsyncClient, make: Callable[[], Body]) -> tuple[float, int]:
    async def send() -> float:
        body = json.dumps(make())
        started = time.process_time()
        response = await http.post("/v1/chat/completions", content=body)
        assert response.status_code == 200 and "closure" not in response.text, response.text[-300:]
        return time.process_time() - started

    seconds = min([await send() for _ in range(3)])
    tracemalloc.start()
    await send()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return seconds, peak


async def main() -> None:
    async with scripted_service(engine=ParrotEngine(smollm2(), None, max_model_len=1 << 20)) as service:
        transport = httpx.ASGITransport(create_app(service))
        async with httpx.AsyncClient(transport=transport, base_url="http://wholeturn") as http:
            print("| From, to | Time | Ratio | Memory ratio |\n| --- | --- | --- | --- |")
            for name, (size, make) in CASES.items():
                small, large = [await cost(http, lambda n=n, make=make: make(n)) for n in (size, 10 * size)]
                times = f"{small[0] * 1e3:,.0f} ms, {large[0] * 1e3:,.0f} ms"
                ratios = f"{large[0] / small[0]:.1f} | {large[1] / small[1]:.1f}"
                print(f"| {size:,}, {10 * size:,} {name} | {times} | {ratios} |")


if __name__ == "__main__":
    asyncio.run(main())
