"""What wholeturn costs beside vLLM alone, and what one load does to its neighbours.

    scripts/setup-vllm && python -m benchmarks.front_end [PART...]

One official vLLM runs the scripted model, so steps cost almost nothing and the servers' own time
shows. "vLLM alone" is its chat route with its own structured output; "wholeturn" is attached to it.
"""

import argparse
import asyncio
import statistics
import tempfile
import time
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, suppress
from functools import partial, partialmethod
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
PARTS = ["latency", "schema", "tools", "new_tool", "slips", "long_prompts", "neighbours"]
CONTEXT_TOKENS = 1_100_000


def cpu_s(process):
    """Of a process and all that it started, living or not."""
    total = 0.0
    for each in (process, *process.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            total += sum(each.cpu_times()[:4])
    return total


class Bench:
    def __init__(self, loads, sessions, processes, count):
        self.loads, self.sessions, self.processes, self.count = loads, sessions, processes, count

    @asynccontextmanager
    async def metered(self, name):
        """Fills in the CPU seconds of the front end with its workers, of vLLM's scheduler, and of all."""
        vllm_server = self.processes[ALONE]
        (scheduler,) = (each for each in vllm_server.children() if "EngineCore" in " ".join(each.cmdline()))
        spent, processes = {}, [self.processes[OURS], scheduler, vllm_server]
        before = [*map(cpu_s, processes)]
        yield spent
        await asyncio.sleep(0.1)
        own, scheduling, theirs = (cpu_s(each) - start for each, start in zip(processes, before, strict=True))
        own = own if name == OURS else 0
        spent |= {"own": own, "scheduler": scheduling, "all": own + theirs}

    async def compare(self, title, load, units=1):
        """Medians of three, in turn so that drift falls on both. `load` may return tokens and seconds."""
        runs = {name: [] for name in self.sessions}
        for name in [*self.sessions] * 3:
            async with self.metered(name) as spent:
                done = await load(self.sessions[name])
            figures = {f"CPU s of {part}": seconds / units for part, seconds in spent.items()}
            runs[name].append(figures | ({"tokens a second": done[0] / done[1]} if done else {}))
        print(title)
        for figure in runs[OURS][0]:
            alone, ours = (statistics.median(run[figure] for run in runs[name]) for name in (ALONE, OURS))
            print(
                f"  {figure}: {ours:.5g}"
                + (f", alone {alone:.5g}, ratio {ours / alone:.2f}" if alone else "")
            )

    async def latency(self):
        for title, thinking in (("first token of reasoning", True), ("first piece of JSON", False)):
            said = f"Let me see.</think>{document(0)}" if thinking else document(0)
            body, times = self.loads.body(said, thinking=thinking, response_format=PEOPLE), {}
            for _ in range(25):
                for name in (ALONE, OURS):
                    times.setdefault(name, []).append(
                        await self.loads.first_text_s(self.sessions[name], body)
                    )
            shown = (f"{name} {1000 * statistics.median(own[5:]):.1f} ms" for name, own in times.items())
            print(f"{title}: {', '.join(shown)}")

    async def streams(self, kind):
        for session in self.sessions.values():
            await self.loads.streams(session, kind, count=8, rounds=1)
        title = f"{self.count} streams of {self.loads.answer_tokens} tokens: {kind}"
        await self.compare(title, lambda session: self.loads.streams(session, kind, self.count, rounds=1))

    schema = partialmethod(streams, "schema")
    tools = partialmethod(streams, "tools")
    slips = partialmethod(streams, "slips")  # the model writes an illegal token after each record

    async def new_tool(self, turns=10):
        lists = {session: self.loads.tools(100) for session in self.sessions.values()}
        for session, tools in lists.items():
            await self.loads.changing_tools(session, tools, 1)
        title = "A turn with 100 tools that are not strict, one of them new"
        await self.compare(title, lambda each: self.loads.changing_tools(each, lists[each], turns), turns)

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


async def measure(loads, sockets, processes, args):
    async with AsyncExitStack() as stack:
        sessions = {
            name: await stack.enter_async_context(
                aiohttp.ClientSession(
                    "http://localhost", connector=aiohttp.UnixConnector(str(path), force_close=True, limit=0)
                )
            )
            for name, path in sockets.items()
        }
        for part in args.parts:
            await getattr(Bench(loads, sessions, processes, args.streams), part)()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=PARTS, help=", ".join(PARTS))
    parser.add_argument("--streams", type=int, default=64)
    parser.add_argument("--step-ms", default="0", help="how long each step lasts, as on a GPU")
    parser.add_argument("--no-drafts", action="store_true", help="one token a step, in place of four")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        folder = vllm.glm_folder(Path(scratch, "glm"), CONTEXT_TOKENS)
        sockets = {name: Path(scratch, str(number)) for number, name in enumerate([ALONE, OURS])}
        quiet = "--disable-uvicorn-access-log"
        words = [vllm.PYTHON, "-m", "vllm.entrypoints.cli.main", "serve", folder, *vllm.CPU_FLAGS, quiet]
        words += ["--uds", sockets[ALONE], "--scheduler-cls", SCHEDULER_CLASS]
        words += ["--max-num-batched-tokens", 2 * CONTEXT_TOKENS, "--max-num-seqs", 512]
        words += ["--reasoning-parser", "glm45", "--enable-auto-tool-choice", "--tool-call-parser", "glm47"]
        words += ["--tool-strict-level", "auto"]  # as with most parsers, it masks only strict tools
        words += [] if args.no_drafts else ["--speculative-config", vllm.DRAFTS]
        commands = {
            ALONE: stack.enter_context(
                running(*words, environment=vllm.SCRIPTED | {"RIG_STEP_MS": args.step_ms})
            )
        }
        commands[ALONE].wait_for(lambda: "Application startup complete" in commands[ALONE].log)
        attach = "--upstream", f"unix:{sockets[ALONE]}", "--uds", sockets[OURS]
        commands[OURS] = stack.enter_context(serve(folder, *attach, quiet))
        assert commands[OURS].url
        processes = {name: psutil.Process(command.process.pid) for name, command in commands.items()}
        uvloop.run(measure(Loads(load_model(ModelSource(str(folder)))), sockets, processes, args))


if __name__ == "__main__":
    main()
