"""Services on a virtual clock, in front of engines that can be killed, filled and cut off."""

import asyncio
import functools
from contextlib import asynccontextmanager
from dataclasses import replace

from tests.simulation.clock import VirtualLoop
from tests.support.asking import collect
from tests.support.models import compiler_for, smollm2
from tests.support.scripted import InlineWorkers, tokens_of
from wholeturn.core.errors import EngineUnavailable
from wholeturn.core.job import Step
from wholeturn.core.limits import Limits
from wholeturn.engines import EngineAway, EngineBusy, EngineInfo, EngineNotUp, EngineStatus
from wholeturn.service import Service

STEP_S, RESTART_S = 0.03, 20.0
TEXT = " ".join(map(str, range(100, 110)))


def on_virtual_clock(test):
    @functools.wraps(test)
    def run(*args, **kwargs):
        with asyncio.Runner(loop_factory=VirtualLoop) as runner:
            runner.run(test(*args, **kwargs))

    return run


def now():
    return asyncio.get_running_loop().time()


class Machine:
    """Like vLLM, it runs so many jobs and queues the rest, and loses the tokens that it was gathering.

    It says `TEXT`. A job dies at the token that its `poison` field names, and the engine with it.
    """

    def __init__(self, places=64, ranks=1, up=True):
        self.info = EngineInfo(8192, 2048, fields=frozenset({"poison"}), ranks=ranks)
        self.up, self.busy, self.hung, self.restarts, self.kills, self.jobs = up, False, False, 0, 0, []
        self._places, self._lost = asyncio.Semaphore(places), []
        self._tokens = [*tokens_of(smollm2(), TEXT), smollm2().end_ids[0]]

    async def start(self):
        if not self.up:
            raise EngineNotUp("nothing answers")
        return self.info

    async def stop(self):
        self.up = False

    def restart(self, error=EngineUnavailable, after_s=RESTART_S):
        def come_back():
            self.up, self.restarts = True, self.restarts + 1

        self._lost.append(error("The engine was lost"))
        self.up, self.hung, self._lost = False, False, []
        asyncio.get_running_loop().call_later(after_s, come_back)

    def status(self):
        return EngineStatus(self.up, self.restarts, self.info)

    async def is_working(self, timeout_s):
        return False

    async def metrics(self):
        return "# TYPE vllm:kv_cache_usage_perc gauge\nvllm:kv_cache_usage_perc 0.5\n"

    async def generate(self, job):
        if self.busy or not self.up:
            raise (EngineBusy if self.busy else EngineAway)("Not now")
        self.jobs.append(job)
        lost, unsent, stride = self._lost, [], 1
        async with self._places:
            for at, token in list(enumerate(self._tokens))[len(job.generated) :][: job.max_new_tokens]:
                await asyncio.sleep(3600 if self.hung else STEP_S)
                if at == job.engine_fields.get("poison") and not lost:
                    self.kills += 1
                    self.restart()
                if lost:
                    raise lost[0]
                unsent.append(token)
                if len(unsent) >= stride:
                    yield Step(tuple(unsent))
                    unsent, stride = [], job.stride
        yield Step(tuple(unsent))


@asynccontextmanager
async def serving(machines, state=None, **limits):
    """`machines` is one, or a list that may change."""

    async def at_once(work):
        return work()

    async def look_up():
        return {f"m{id(machine)}": lambda machine=machine: machine for machine in machines}

    model, limits = smollm2(), replace(Limits(), **limits)
    engines = look_up if isinstance(machines, list) else machines
    parts = {"workers": InlineWorkers(model, limits), "compiler": compiler_for(model), "offload": at_once}
    async with Service(model, engines, ["m"], limits, state=state, **parts) as service:
        await asyncio.sleep(0.01)
        yield service


async def answers(service, requests):
    """Once they have all been admitted, a future of their outcomes."""
    return asyncio.gather(*[collect(await service.submit(request)) for request in requests])
