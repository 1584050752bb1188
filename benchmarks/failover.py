"""Kills real vLLM servers under open turns, with a scripted model whose steps take 30 ms.

    scripts/setup-vllm && python -m benchmarks.failover [PART...]

Three servers run, of which the last has no hook. Each part checks its answers, and prints what it measured.
`router` needs vllm-router on the PATH, and so does `routed_killer`, which can take the place of `killer`.
"""

import argparse
import asyncio
import itertools
import json
import operator
import re
import socket
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from pathlib import Path

import httpx
import psutil

from tests.support import vllm
from tests.support.chats import chat
from tests.support.commands import running, serve, status_of
from tests.support.scripted import Script
from wholeturn.core.source import ModelSource
from wholeturn.engines.vllm.wire import SCHEDULER_CLASS
from wholeturn.model.loading import load_model

PARTS = ["conversations", "router", "rolling", "killer"]
TEXT = " ".join(map(str, range(1000, 1030)))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


class Server:
    def __init__(self, stack, folder, hook):
        port = free_port()
        self.url, self._stack = f"http://127.0.0.1:{port}", stack
        self._words = [vllm.PYTHON, "-m", "vllm.entrypoints.cli.main", "serve", folder, *vllm.CPU_FLAGS]
        self._words += ["--host", "127.0.0.1", "--port", port, "--max-num-batched-tokens", 65536]
        self._words += ["--scheduler-cls", SCHEDULER_CLASS] * hook
        self.start()

    def start(self):
        environment = vllm.SCRIPTED | {"RIG_STEP_MS": "30"}
        self.command = self._stack.enter_context(running(*self._words, environment=environment))

    async def until_up(self):
        await asyncio.to_thread(self.command.wait_for, lambda: status_of(f"{self.url}/health") == 200)

    def kill(self, how):
        server = psutil.Process(self.command.process.pid)
        if how == "SIGTERM":
            server.terminate()
        for process in [] if how == "SIGTERM" else [server, *server.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                if how == "SIGKILL" or "EngineCore" in " ".join(process.cmdline()):
                    process.kill()


class Bench:
    def __init__(self, folder, servers):
        self.folder, self.servers, self.model = folder, servers, load_model(ModelSource(str(folder)))

    @asynccontextmanager
    async def front_end(self, *urls):
        with serve(self.folder, *(f"--upstream={url}" for url in urls)) as command:
            async with httpx.AsyncClient(base_url=command.url, limits=httpx.Limits(), timeout=600) as http:
                await self.until_healthy(http, len(urls))
                yield http

    async def until_healthy(self, http, count):
        while await metric(http, "wholeturn:engine_healthy") != count:  # noqa: ASYNC110
            await asyncio.sleep(0.5)

    async def conversations(self, urls=None):
        """The scripted worker has no cache, so a turn counts as a hit where its last turn ran."""

        async def converse(http, record):
            messages = [{"role": "system", "content": "Be brief. " * 50}]
            for turn in range(10):
                messages.append({"role": "user", "content": f"Question {turn} of {record.name}"})
                script = vllm.xargs(self.model, Script("</think>Yes, so it is."), record=str(record))
                answer = await chat(http, messages=messages, vllm_xargs=script)
                messages.append({"role": "assistant", "content": answer.content})
            return [json.loads(line)["process"] for line in record.read_text().splitlines()]

        with tempfile.TemporaryDirectory() as folder:
            async with self.front_end(*urls or (server.url for server in self.servers)) as http:
                places = await asyncio.gather(*(converse(http, Path(folder, str(n))) for n in range(32)))
        hits = sum(last == this for each in places for last, this in itertools.pairwise(each))
        loads = Counter(itertools.chain(*places)).values()
        busiest = max(loads) / (320 / (2 if urls else 3))
        print(
            f"32 conversations: {hits} of 288 later turns stayed; the busiest had {busiest:.2f} of the mean"
        )

    @contextmanager
    def routing(self, servers):
        url = f"http://127.0.0.1:{(port := free_port())}"
        words = "--port", port, "--prometheus-port", free_port(), "--prometheus-host", "127.0.0.1"
        words += "--policy", "consistent_hash", "--disable-retries", "--worker-urls"
        with running("vllm-router", *words, *(server.url for server in servers)) as router:
            router.wait_for(lambda: status_of(f"{url}/health") == 200)
            yield url

    async def router(self):
        with self.routing(self.servers[:2]) as url:
            async with self.front_end(url) as http:
                answers = await self.turns(http)
            answered = sum(each.finish in ("stop", "tool_calls") for each in answers)
            print(f"Through vllm-router, to two engines: {answered} of 24 answered")
            await self.conversations([url])

    def turns(self, http):
        return asyncio.gather(*(chat(http, **fields) for fields in vllm.open_turns(self.model)))

    async def timed_turns(self, http):
        async def timed(fields):
            began = time.monotonic()
            return await chat(http, **fields), time.monotonic() - began

        return [*zip(*await asyncio.gather(*map(timed, vllm.open_turns(self.model))), strict=True)]

    async def rolling(self):
        """Each server is stopped in another way, beside one other. A pause is what a turn took longer."""
        ways = ["SIGKILL", "SIGKILL to its scheduler", "SIGTERM"]
        for server, other, how in zip(self.servers, self.servers[1:] + self.servers, ways, strict=False):
            async with self.front_end(server.url, other.url) as http:
                await self.turns(http)
                undisturbed, usual_s = await self.timed_turns(http)
                disturbed = asyncio.create_task(self.timed_turns(http))
                await asyncio.sleep(2)
                server.kill(how)
                answers, took_s = await disturbed
                assert answers == undisturbed, (answers, undisturbed)
                pause_s = max(map(operator.sub, took_s, usual_s))
                moves = await metric(http, "wholeturn:moves_total")
                print(f"{how}: 24 equal answers, {moves:g} moved, and the longest pause was {pause_s:.2f} s")
                await asyncio.to_thread(server.command.process.wait, 60)
                server.start()
                while await metric(http, "wholeturn:engine_healthy") < 2:
                    assert tuple(await self.turns(http)) == undisturbed

    async def routed_killer(self):
        with self.routing(self.servers) as url:
            await self.killer([url])

    async def killer(self, urls=None):
        fatal = {"vllm_xargs": vllm.xargs(self.model, Script(TEXT, fault="die", at=50))}
        async with self.front_end(*urls or (server.url for server in self.servers)) as http:
            others = (chat(http, **fields) for fields in vllm.open_turns(self.model, 63))
            guilty, *answers = await asyncio.gather(chat(http, **fatal), *others)
            again = await chat(http, **fatal)
        dead = sum(status_of(f"{server.url}/health") != 200 for server in self.servers)
        answered = sum(answer.finish in ("stop", "tool_calls") for answer in answers)
        print(
            f"A killer: {guilty.error}, then {again.error}; {dead:g} engines died; {answered} of 63 answered"
        )


async def metric(http, name):
    return sum(map(float, re.findall(rf"(?m)^{name}\{{.*}} (\S+)$", (await http.get("/metrics")).text)))


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=PARTS, help=", ".join(PARTS))
    parts = parser.parse_args().parts
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        folder = vllm.glm_folder(Path(scratch, "glm"))
        servers = [Server(stack, folder, hook) for hook in (True, True, False)]
        await asyncio.gather(*(server.until_up() for server in servers))
        for part in parts:
            await getattr(Bench(folder, servers), part)()


if __name__ == "__main__":
    asyncio.run(main())
