"""What wholeturn costs beside vLLM alone, and what one load does to its neighbours.

    scripts/setup-vllm && python -m benchmarks.front_end [cost] [neighbours]

One official vLLM runs the scripted model, so steps cost almost nothing and the servers' own time
shows. "vLLM alone" is its chat route with its own structured output; "wholeturn" is attached to it.
"""

import argparse
import asyncio
import statistics
import tempfile
import time
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, suppress
from functools import partial
from pathlib import Path

import aiohttp
import psutil
import uvloop

from benchmarks.loads import CALL, PEOPLE, Loads, document
from tests.support import vllm
from tests.support.commands import running, serve
from wholeturn.core.source import ModelSource
from wholeturn.engines.vllm.wire import SCHEDULER_CLASS
from wholeturn.model.loading import load_model

ALONE, OURS = "vLLM alone", "wholeturn"
CONTEXT_TOKENS = 1_100_000


def cpu_s(process):
    """Of a process and all that it started, living or not."""
    total = 0.0
    for each in (process, *process.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            total += sum(each.cpu_times()[:4])
    return total


class Bench:
    def __init__(self, loads, sessions, processes):
        self.loads, self.sessions, self.processes = loads, sessions, processes

    @asynccontextmanager
    async def metered(self, name):
        """Fills in the CPU seconds of the front end and its workers, and of those with vLLM."""
        spent, processes = {}, [self.processes[each] for each in dict.fromkeys([name, ALONE])]
        before = [*map(cpu_s, processes)]
        yield spent
        await asyncio.sleep(0.1)
        used = [cpu_s(process) - start for process, start in zip(processes, before, strict=True)]
        spent |= {"own": used[0], "all": sum(used)}

    async def cost(self):
        await self.latency()
        await self.streams()
        await self.tools()
        await self.long_prompts()

    async def latency(self):
        for title, thinking in (("first token of reasoning", True), ("first piece of JSON", False)):
            said = f"Let me see.</think>{document(2)}" if thinking else document(2)
            body, times = self.loads.body(said, thinking=thinking, response_format=PEOPLE), {}
            for _ in range(55):
                for name in (ALONE, OURS):  # in turn, so that drift falls on both
                    times.setdefault(name, []).append(
                        await self.loads.first_text_s(self.sessions[name], body)
                    )
            shown = (f"{name} {1000 * statistics.median(own[5:]):.1f} ms" for name, own in times.items())
            print(f"{title}: {', '.join(shown)}")

    async def streams(self):
        print(f"64 streams of {self.loads.answer_tokens} constrained tokens")
        for name, session in self.sessions.items():
            await self.loads.streams(session, count=8, rounds=1)
            async with self.metered(name) as spent:
                tokens, elapsed_s = await self.loads.streams(session)
            own = "" if name == ALONE else f", {tokens / spent['own']:,.0f} a CPU second of the front end"
            print(f"  {name}: {spent['all']:.2f} s of CPU in all, {tokens / elapsed_s:,.0f} tokens/s{own}")

    async def tools(self, turns=10):
        print("100 tools, of which one changes at each turn")
        for name, session in self.sessions.items():
            await self.loads.changing_tools(session, tools := self.loads.tools(100), 1)
            async with self.metered(name) as spent:
                await self.loads.changing_tools(session, tools, turns)
            own = "" if name == ALONE else f", {1000 * spent['own'] / turns:.0f} ms of it in the front end"
            print(f"  {name}: {1000 * spent['all'] / turns:.0f} ms of CPU a turn{own}")

    async def long_prompts(self):
        print("A session of 200,000 tokens: CPU of the first turn, and of each further one")
        for name, session in self.sessions.items():
            history, costs = self.loads.history(200_000), []
            for turns in (1, 5):
                bodies = [self.loads.next_turn(history) for _ in range(turns)]
                async with self.metered(name) as spent:
                    for body in bodies:
                        await self.loads.send(session, body)
                costs.append({part: 1000 * seconds / turns for part, seconds in spent.items()})
            first, further = costs
            own = "" if name == ALONE else f"; the front end {first['own']:.0f} ms, {further['own']:.0f} ms"
            print(f"  {name}: {first['all']:.0f} ms, {further['all']:.0f} ms{own}")
        for tokens in (100_000, 1_000_000):
            body = self.loads.body("Done.", self.loads.history(tokens))
            async with self.metered(OURS) as spent:
                await self.loads.send(self.sessions[OURS], body)
            print(f"A new prompt of {tokens:,} tokens: {spent['own']:.2f} s of CPU in the front end")

    async def neighbours(self):
        for name, session in self.sessions.items():
            await self.held_up(name, session)
        await self.abandoned()

    async def timed(self, session, body):
        started = time.perf_counter()
        await self.loads.send(session, body)
        return time.perf_counter() - started

    async def held_up(self, name, session):
        """A neighbour also waits for vLLM. A request for the version waits only for the event loop."""
        loads = self.loads
        small = loads.body(document(1), response_format=PEOPLE)
        tools, history = loads.tools(100), loads.history(200_000)
        turns = [loads.next_turn(history) for _ in range(3)]
        million = loads.body("Done.", loads.history(1_000_000))

        async def long_session():
            for body in turns:
                await loads.send(session, body)

        async def version():
            await asyncio.sleep(0.02)
            started = time.perf_counter()
            async with session.get("/version"):
                return time.perf_counter() - started

        async def slowest(ask, heavy):
            times = []
            while not heavy.done():
                times.append(await ask())
            return max(times)

        neighbour = partial(self.timed, session, small)
        usual_s = statistics.median([await neighbour() for _ in range(21)])
        print(f"{name}: a small request takes {usual_s:.3f} s. Beside each load it took longer by at most:")
        for title, load in {
            "64 streams": lambda: loads.streams(session, rounds=1),
            "100 changing tools": lambda: loads.changing_tools(session, tools, 5),
            "a session of 200,000 tokens": long_session,
            "a prompt of a million tokens": lambda: loads.send(session, million),
            "n: 4 with top_logprobs: 20": lambda: loads.scored(session),
        }.items():
            heavy = asyncio.create_task(load())
            _, small_s, loop_s = await asyncio.gather(
                heavy, slowest(neighbour, heavy), slowest(version, heavy)
            )
            print(f"  {title}: {small_s - usual_s:.2f} s; the event loop was held for {loop_s:.2f} s")

    async def abandoned(self):
        loads, session = self.loads, self.sessions[OURS]
        timed = partial(self.timed, session)
        chats = [loads.body("Done.", loads.history(45_000)) for _ in range(4)]
        lists = [loads.body(CALL, tools=loads.tools(500), tool_choice="required") for _ in range(6)]
        quiet_s = min([await timed(chats.pop()) for _ in range(2)])
        _, during_s = await asyncio.gather(loads.abandoned_tools(session, lists), timed(chats.pop()))
        after_s = await timed(chats.pop())
        async with self.metered(OURS) as spent:
            await asyncio.sleep(1)
        print(
            f"A chat of 45,000 tokens takes {quiet_s:.2f} s; {during_s:.2f} s as six clients send 500 tools "
            f"each, and {after_s:.2f} s once they have left. The next second costs {spent['own']:.2f} CPU s"
        )


async def measure(loads, sockets, processes, parts):
    async with AsyncExitStack() as stack:
        sessions = {
            name: await stack.enter_async_context(
                aiohttp.ClientSession("http://localhost", connector=aiohttp.UnixConnector(str(path), limit=0))
            )
            for name, path in sockets.items()
        }
        for part in parts:
            await getattr(Bench(loads, sessions, processes), part)()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["cost", "neighbours"])
    parser.add_argument("--no-drafts", action="store_true", help="one token a step, in place of four")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        folder = vllm.glm_folder(Path(scratch, "glm"), CONTEXT_TOKENS)
        sockets = {name: Path(scratch, str(number)) for number, name in enumerate([ALONE, OURS])}
        quiet = "--disable-uvicorn-access-log"
        words = [vllm.PYTHON, "-m", "vllm.entrypoints.cli.main", "serve", folder, *vllm.CPU_FLAGS, quiet]
        words += ["--uds", sockets[ALONE], "--scheduler-cls", SCHEDULER_CLASS]
        words += ["--max-num-batched-tokens", 2 * CONTEXT_TOKENS, "--max-num-seqs", 128]
        words += ["--reasoning-parser", "glm45", "--enable-auto-tool-choice", "--tool-call-parser", "glm47"]
        words += [] if args.no_drafts else ["--speculative-config", vllm.DRAFTS]
        commands = {ALONE: stack.enter_context(running(*words, environment=vllm.SCRIPTED))}
        commands[ALONE].wait_for(lambda: "Application startup complete" in commands[ALONE].log)
        attach = "--upstream", f"unix:{sockets[ALONE]}", "--uds", sockets[OURS]
        commands[OURS] = stack.enter_context(serve(folder, *attach, quiet))
        assert commands[OURS].url
        processes = {name: psutil.Process(command.process.pid) for name, command in commands.items()}
        uvloop.run(measure(Loads(load_model(ModelSource(str(folder)))), sockets, processes, args.parts))


if __name__ == "__main__":
    main()
