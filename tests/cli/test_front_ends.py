"""`--api-server-count`: several front ends on one port, over one engine."""

import asyncio
import re
import shutil
import signal
from contextlib import AsyncExitStack, suppress
from pathlib import Path

import httpx
import psutil
import pytest

from tests.support import llama
from tests.support.chats import chat
from tests.support.commands import serve, status_of, wait_for
from tests.support.models import SMOLLM2

ENDLESS = {"prompt": "Go", "stream": True, "max_tokens": 1900, "min_tokens": 1900}
SHARED = "--api-server-count", 2, "--max-num-seqs", 2, "--max-queue", 1, "--max-model-len", 4095
ROOM = 3


@pytest.fixture(
    scope="module",
    params=[pytest.param("llama", marks=llama.needs_llama), pytest.param("local", marks=pytest.mark.slow)],
)
def server(request):
    words = (SMOLLM2, "--engine", "local") if request.param == "local" else (llama.smollm2_gguf(), "-t", 1)
    limits = "--drain-timeout-s", 1
    with serve(*words, *SHARED, *limits, environment={"PATH": llama.PATH}) as command:
        assert command.url
        yield command


def front_ends(server):
    """Not their children, which have the same command line between fork and exec."""
    found = []
    for process in psutil.Process(server.process.pid).children():
        with suppress(psutil.NoSuchProcess):
            if "wholeturn.cli.front_end" in process.cmdline():
                found.append(process)
    return found


@pytest.fixture
async def clients(server):
    """One for each front end, by its process. A connection stays with the one that accepted it."""
    async with AsyncExitStack() as stack:

        async def connect(other):
            client = await stack.enter_async_context(
                httpx.AsyncClient(
                    base_url=server.url, timeout=240, limits=httpx.Limits(keepalive_expiry=None)
                )
            )
            other.suspend()
            try:
                await client.get("/version")
            finally:
                other.resume()
            return client

        first, second = front_ends(server)
        yield [(first, await connect(second)), (second, await connect(first))], connect


async def metric(http, name):
    return sum(
        map(float, re.findall(rf"^{name}\{{.*}} (\S+)$", (await http.get("/metrics")).text, re.MULTILINE))
    )


async def until_open(http, count):
    async with asyncio.timeout(120):
        while await metric(http, "vllm:num_requests_(?:running|waiting)") != count:  # noqa: ASYNC110
            await asyncio.sleep(0.05)


async def test_metrics_and_stored_responses_are_the_same_through_each(clients):
    ((_, one), (_, other)), _ = clients
    made = [
        (await http.post("/v1/responses", json={"input": "Hi", "max_output_tokens": 2})).json()["id"]
        for http in (one, other)
    ]
    for http in (one, other):
        assert await metric(http, "wholeturn:endings_total") == 2
        assert [(await http.get(f"/v1/responses/{name}")).status_code for name in made] == [200, 200]


async def test_the_queue_is_one_and_a_lost_front_end_takes_only_its_own_requests(server, clients):
    ((doomed, one), (survivor, other)), connect = clients
    asker, watcher = await connect(doomed), await connect(doomed)
    async with other.stream("POST", "/v1/completions", json=ENDLESS) as kept:
        lines = kept.aiter_lines()
        await anext(lines)
        lost = asyncio.create_task(one.post("/v1/completions", json=ENDLESS | {"n": ROOM - 1}))
        await until_open(watcher, ROOM)
        assert (await chat(asker, max_tokens=1)).status == 429

        doomed.kill()
        with pytest.raises(httpx.TransportError):
            await lost
        await until_open(watcher, 1)
        assert (await chat(asker, max_tokens=1)).status == 200
        assert {status_of(f"{server.url}/health") for _ in range(20)} == {200}
        assert "abort" not in "".join([await anext(lines) for _ in range(20)])
    assert await metric(watcher, "wholeturn:endings_total") >= 3, "a lost front end's counts must stay"
    server.wait_for(lambda: "The front end is back" in server.log)
    assert survivor in front_ends(server)


async def test_turns_on_both_outlive_the_engine(server, clients):
    pairs, connect = clients
    watcher = await connect(pairs[0][0])
    await until_open(watcher, 0)
    body = {"prompt": "Count: 1, 2, 3,", "max_tokens": 60, "min_tokens": 60, "temperature": 0}

    async def complete():
        answers = await asyncio.gather(*(http.post("/v1/completions", json=body) for _, http in pairs))
        return [
            (answer.json()["choices"][0]["text"][:16], answer.json()["usage"]["total_tokens"])
            for answer in answers
        ]

    undisturbed, tokens = await complete(), await metric(watcher, "vllm:generation_tokens_total")
    disturbed = asyncio.create_task(complete())
    while await metric(watcher, "vllm:generation_tokens_total") < tokens + 6:  # noqa: ASYNC110
        await asyncio.sleep(0.01)
    for engine in server.family():
        if "llama-server" in engine.name() or "wholeturn.engines.local" in engine.cmdline():
            engine.kill()
    assert await disturbed == undisturbed and await metric(watcher, "wholeturn:moves_total") > 0


async def test_a_cleaner_may_remove_our_temporary_folders(server, clients):
    ((_, http), _), _ = clients
    words = [word for child in psutil.Process(server.process.pid).children() for word in child.cmdline()]
    for folder in {Path(word).parent for word in words if word.endswith("engine.sock")}:
        shutil.rmtree(folder)
    assert [(await chat(http, max_tokens=1)).status for _ in range(2)] == [200, 200]


async def test_nothing_hangs_while_the_supervisor_is_paused(server, clients):
    ((_, http), _), _ = clients
    server.process.send_signal(signal.SIGSTOP)
    try:
        assert (await chat(http, max_tokens=1)).status == (await http.get("/health")).status_code == 503
    finally:
        server.process.send_signal(signal.SIGCONT)
    while (await http.get("/health")).status_code != 200:  # noqa: ASYNC110
        await asyncio.sleep(0.1)
    await asyncio.sleep(1.5)  # for the other front end
    assert (await chat(http, max_tokens=1)).status == 200


def test_a_paused_front_end_is_replaced(server):
    paused, _ = front_ends(server)
    backs = server.log.count("The front end is back")
    paused.suspend()
    server.wait_for(lambda: server.log.count("The front end is back") > backs)
    assert paused not in front_ends(server) and len(front_ends(server)) == 2


async def test_sigterm_drains_them_all_and_leaves_no_process(server, clients):
    ((_, one), (_, other)), connect = clients
    watcher = await connect(front_ends(server)[0])
    answers = asyncio.gather(
        *(chat(http, stream=True, min_tokens=1800, max_tokens=1800) for http in (one, other))
    )
    await until_open(watcher, 2)
    server.process.send_signal(signal.SIGTERM)
    assert [(answer.finish, answer.error) for answer in await answers] == [
        ("abort", "engine_unavailable")
    ] * 2
    assert await asyncio.to_thread(server.process.wait, 60) == 0
    wait_for(lambda: not server.family(), 10)
