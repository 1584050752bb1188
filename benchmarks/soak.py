"""Many requests over real HTTP, with a schema that the server has never seen in every fifth.

They come from three keys, some are read slowly, and the server's processes are paused now and then.

    python -m benchmarks.soak --requests 500000

Fails on a hang, an invalid delivery, an error that the request did not bring on itself, or memory
that ends over 10% above what it was after the first tenth of the run.
"""

import argparse
import asyncio
import json
import random
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress
from typing import Any

import aiohttp
import jsonschema
import psutil
from tqdm import tqdm

from benchmarks.scripted_server import KEYS

_CLIENTS = 16
_HANG_S = 600
_REQUESTS_PER_SCHEMA = 5
KINDS = {"whole": 70, "cut": 12, "call": 8, "illegal once": 4, "illegal always": 2, "broken": 2, "leaves": 2}
KINDS |= {"slow reader": 1}
_PAUSE_S, _PAUSE_EVERY_S = 0.5, 5.0


def draw(number: int) -> tuple[str, dict[str, Any], dict[str, Any], dict[str, Any]]:
    """A kind of request, its body, its schema, and what the model will try to say."""
    chance, number = random.Random(number), number // _REQUESTS_PER_SCHEMA
    (kind,) = chance.choices(list(KINDS), list(KINDS.values()))
    key, note = f"k{number:x}", " ".join(["one", "two", "é", "four"] * 5 if kind == "cut" else ["fine"])
    extra, value = random.Random(number).choice(
        [
            ({"type": "integer", "maximum": number}, 0),
            ({"enum": [f"e{number}", None]}, None),
            ({"type": "boolean"}, True),
        ]
    )
    properties = {"note": {"type": "string"}, key: {"$ref": "#/nowhere"} if kind == "broken" else extra}
    schema = {
        "type": "object",
        "properties": properties,
        "required": ["note", key],
        "additionalProperties": False,
    }
    answer = {"note": note, key: value}
    said = json.dumps(answer, ensure_ascii=False)
    body: dict[str, Any] = {
        "stream": kind in ("leaves", "slow reader") or chance.random() < 0.3,
        "max_tokens": 24 if kind == "cut" else 99,
    }
    if kind == "call":
        said = f'<tool_call>[{{"name": "f", "arguments": {said}}}]</tool_call>'
        body["tools"] = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
    else:
        body["structured_outputs"] = {"json": schema}
    body["messages"] = [{"role": "user", "content": f"{kind.replace(' ', ':')} say:{said}"}]
    return kind, body, schema, answer


async def try_one(http: aiohttp.ClientSession, number: int) -> str:
    kind, body, schema, answer = draw(number)
    key = {"x-api-key": KEYS[number // _REQUESTS_PER_SCHEMA % len(KEYS)]}
    async with http.post("/v1/chat/completions", json=body, headers=key) as response:
        if kind == "leaves":
            response.close()
            return kind
        raw = b""
        while kind == "slow reader" and (piece := await response.content.read(64)):
            raw += piece
            await asyncio.sleep(0.01)
        raw += await response.read()
    if kind == "broken":
        assert response.status == 400, (number, raw)
    elif kind == "illegal always":
        assert b"generation_fault" in raw and (b'"abort"' in raw or response.status == 500), (number, raw)
    else:
        assert response.status == 200, (number, raw)
        parts = (
            [line[6:] for line in raw.splitlines() if line.startswith(b"data: {")]
            if body["stream"]
            else [raw]
        )
        choices = [choice for part in parts for choice in json.loads(part)["choices"]]
        messages = [choice.get("message") or choice["delta"] for choice in choices]
        calls = [
            call["function"].get("arguments", "") for m in messages for call in m.get("tool_calls") or ()
        ]
        value = json.loads("".join(calls or [message.get("content") or "" for message in messages]))
        (last,) = (choice for choice in choices if choice.get("finish_reason"))
        assert ("closure" in last) == (kind == "cut"), (number, raw)
        assert (
            jsonschema.Draft202012Validator(schema).is_valid(value) if kind == "cut" else value == answer
        ), (number, raw)
    return kind


def memory_mib(server: psutil.Process) -> float:
    """Of the server and its workers, with shared pages counted once."""
    total = 0
    for process in [server, *server.children(recursive=True)]:
        try:
            total += process.memory_full_info().pss
        except psutil.NoSuchProcess:  # a worker that was just replaced
            continue
    return total / 2**20


async def pause_processes(server: psutil.Process) -> None:
    """The server, the process that forks its workers, or a worker, as a loaded machine would."""
    chance = random.Random(0)
    while True:
        await asyncio.sleep(_PAUSE_EVERY_S)
        with suppress(psutil.NoSuchProcess):
            (process := chance.choice([server, *server.children(recursive=True)])).suspend()
            try:
                await asyncio.sleep(_PAUSE_S)
            finally:
                process.resume()


async def soak(server: psutil.Process, port: int, requests: int) -> tuple[Counter[str], list[float]]:
    counts: Counter[str] = Counter()
    memory = []
    timeout = aiohttp.ClientTimeout(total=_HANG_S)
    async with aiohttp.ClientSession(f"http://127.0.0.1:{port}", timeout=timeout) as http:
        with tqdm(total=requests, unit="request", mininterval=5) as bar:

            async def client(numbers: Any) -> None:
                for number in numbers:
                    kind = await try_one(http, number)
                    counts[kind] += 1
                    bar.update()

            pausing = asyncio.create_task(pause_processes(server))
            for tenth in range(10):
                numbers = iter(range(requests * tenth // 10, requests * (tenth + 1) // 10))
                await asyncio.gather(*(client(numbers) for _ in range(_CLIENTS)))
                memory.append(memory_mib(server))
                bar.write(f"{counts.total():>9,} requests: {memory[-1]:.0f} MiB")
                sys.stdout.flush()
        pausing.cancel()
        await asyncio.sleep(1)
        async with http.get("/metrics") as response:
            open_now = [
                line for line in (await response.text()).splitlines() if line.startswith("vllm:num_requests")
            ]
        assert open_now and all(line.endswith(" 0.0") for line in open_now), open_now
    return counts, memory


def run(requests: int) -> tuple[Counter[str], list[float]]:
    with subprocess.Popen(
        [sys.executable, "-m", "benchmarks.scripted_server"], stdout=subprocess.PIPE
    ) as server:
        try:
            assert server.stdout
            return asyncio.run(soak(psutil.Process(server.pid), int(server.stdout.readline()), requests))
        finally:
            server.terminate()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=500_000)
    started = time.monotonic()
    counts, memory = run(parser.parse_args().requests)
    print(f"{dict(counts)} in {time.monotonic() - started:.0f} s")
    print(f"Memory ended at {memory[-1] / memory[0]:.1%} of what it was after the first tenth.")
    return memory[-1] > 1.1 * memory[0]


if __name__ == "__main__":
    sys.exit(main())
