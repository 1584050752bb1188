"""What wholeturn's front end costs, against vLLM alone on the same scripted load.

    scripts/setup-vllm && python -m benchmarks.front_end

One official vLLM runs the scripted model, so steps cost almost nothing and the servers' own time
shows. "vLLM alone" is its chat route with its own structured output; "wholeturn" is attached to it.
"""

import argparse
import asyncio
import json
import random
import statistics
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import aiohttp
import psutil
import uvloop

from tests.support import vllm
from tests.support.chats import function, json_format
from tests.support.commands import running, serve
from tests.support.scripted import Script, tokens_of
from wholeturn.core.source import ModelSource
from wholeturn.engines.vllm.wire import SCHEDULER_CLASS
from wholeturn.model.loading import load_model

PERSON = function("", name={"type": "string"}, age={"type": "integer"}, city={"type": "string"})
FORMAT = json_format(people={"type": "array", "items": PERSON["function"]["parameters"]})
WORDS = ["Ada", "Grace", "Alan", "Edsger", "Barbara", "Lisbon", "Osaka", "Nairobi", "Lima", "Oslo"]


def document(people):
    chance = random.Random(0)
    rows = [
        {"name": " ".join(chance.sample(WORDS, 2)), "age": chance.randrange(99), "city": chance.choice(WORDS)}
        for _ in range(people)
    ]
    return json.dumps({"people": rows})


def request(model, answer, thinking):
    text = f"Let me see.</think>{answer}" if thinking else answer
    return json.dumps(
        {
            "messages": [{"role": "user", "content": "List some people."}],
            "response_format": FORMAT,
            "chat_template_kwargs": {"enable_thinking": thinking},
            "stream": True,
            "max_tokens": 4000,
            "vllm_xargs": vllm.xargs(model, Script(text)),
        }
    )


def texts(stream):
    for line in stream.split(b"\n\n")[:-1]:
        if line.startswith(b"data: {"):
            delta = json.loads(line[6:])["choices"][0]["delta"]
            yield delta.get("reasoning") or "", delta.get("content") or ""


def post(session, body):
    return session.post("/v1/chat/completions", data=body, headers={"content-type": "application/json"})


async def first_text_ms(session, body):
    started, stream = time.perf_counter(), b""
    async with post(session, body) as response:
        while not any(map(any, texts(stream))):
            data = await response.content.readany()
            assert data, stream
            stream += data
        elapsed_s = time.perf_counter() - started
        await response.read()
    await asyncio.sleep(0.005)  # let both servers finish with it
    return 1000 * elapsed_s


async def latency(sessions, body, rounds):
    times = {name: [] for name in sessions}
    for _ in range(rounds + 5):
        for name, session in sessions.items():  # in turn, so that drift falls on both
            times[name].append(await first_text_ms(session, body))
    return {name: statistics.median(own[5:]) for name, own in times.items()}


async def load(session, body, answer, streams, rounds):
    """Seconds for `rounds` requests on each stream. Answers are checked after the clock has stopped."""

    async def client():
        replies = []
        for _ in range(rounds):
            async with post(session, body) as response:
                replies.append(await response.read())
        return replies

    started = time.perf_counter()
    replies = await asyncio.gather(*(client() for _ in range(streams)))
    elapsed_s = time.perf_counter() - started
    assert all("".join(content for _, content in texts(reply)) == answer for own in replies for reply in own)
    return elapsed_s


def cpu_s(process):
    return sum(sum(each.cpu_times()[:2]) for each in (process, *process.children(recursive=True)))


async def measure(model, sockets, front_end, args):
    sessions = {
        name: aiohttp.ClientSession("http://localhost", connector=aiohttp.UnixConnector(str(path), limit=0))
        for name, path in sockets.items()
    }
    for title, thinking in (("first token of reasoning", True), ("first piece of JSON", False)):
        alone, ours = (await latency(sessions, request(model, document(2), thinking), args.rounds)).values()
        print(f"{title}: vLLM alone {alone:.1f} ms, wholeturn {ours:.1f} ms ({ours - alone:+.1f} ms)")

    answer = document(20)
    body, rounds = request(model, answer, False), 6
    tokens = len(tokens_of(model, answer)) * args.streams * rounds
    alone_s = await load(sessions["vLLM alone"], body, answer, args.streams, rounds)
    before_s = cpu_s(front_end)
    ours_s = await load(sessions["wholeturn"], body, answer, args.streams, rounds)
    print(
        f"{args.streams} streams, {tokens} tokens: vLLM alone {tokens / alone_s:,.0f} tokens/s, "
        f"wholeturn {tokens / ours_s:,.0f} tokens/s ({alone_s / ours_s:.2f} times)\n"
        f"the front end and its workers: {tokens / (cpu_s(front_end) - before_s):,.0f} tokens a CPU second"
    )
    for session in sessions.values():
        await session.close()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=200, help="requests for each median")
    parser.add_argument("--no-drafts", action="store_true", help="one token a step, in place of four")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = vllm.glm_folder(Path(scratch, "glm"))
        sockets = {"vLLM alone": Path(scratch, "vllm"), "wholeturn": Path(scratch, "ours")}
        flags = vllm.SCRIPTED_FLAGS[:-2] if args.no_drafts else vllm.SCRIPTED_FLAGS
        words = [vllm.PYTHON, "-m", "vllm.entrypoints.cli.main", "serve", folder, *flags]
        words += ["--uds", sockets["vLLM alone"], "--scheduler-cls", SCHEDULER_CLASS]
        quiet = "--disable-uvicorn-access-log"
        with running(*words, "--reasoning-parser", "glm45", quiet, environment=vllm.SCRIPTED) as upstream:
            upstream.wait_for(lambda: "Application startup complete" in upstream.log)
            attach = "--upstream", f"unix:{sockets['vLLM alone']}"
            with serve(folder, *attach, "--uds", sockets["wholeturn"], quiet) as server:
                assert server.url
                front_end = psutil.Process(server.process.pid)
                with suppress(AttributeError):  # only Linux pins a process
                    front_end.cpu_affinity(front_end.cpu_affinity()[:1])
                uvloop.run(measure(load_model(ModelSource(str(folder))), sockets, front_end, args))


if __name__ == "__main__":
    main()
