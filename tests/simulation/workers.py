"""Worker processes on the virtual clock, under the real pool. They are killed and paused from outside."""

import asyncio
import pickle
import signal
from functools import cache

from tests.simulation.requests import KILLS_ITS_WORKER
from wholeturn.core.errors import WholeturnError
from wholeturn.core.limits import Limits
from wholeturn.service.tasks import RenderTask, TaskHandler

FAULTS = {"workers killed": -signal.SIGKILL, "workers paused": None}
_PROMPT_S, _SCHEMA_S = 0.002, 0.05


@cache
def _handler(model):
    return TaskHandler(model, Limits())


def _work(model, task):
    try:
        return pickle.dumps(task.run(_handler(model)))
    except WholeturnError as error:
        return pickle.dumps(error)


@cache
def _schema_work(model, payload):
    """It is pure, so worlds share it to save time."""
    return _work(model, pickle.loads(payload))


class SimulatedForkServer:
    def __init__(self, model, chance, fired):
        self.stormy = True
        self.living = set()
        self.losses = []  # the tasks that they held
        self.model, self.chance, self.fired = model, chance, fired

    async def start(self):
        pass

    async def stop(self):
        pass

    def lost_for(self, request):
        """How many workers were lost while they held this request's prompt or constraint."""
        tasks = map(pickle.loads, self.losses)
        return sum(
            task.request.id == request.id
            if isinstance(task, RenderTask)
            else task.spec.constraint == request.constraint
            for task in tasks
        )

    async def fork(self):
        self.living.add(worker := _Worker(self))
        return worker

    async def reap(self, worker):
        self.living.remove(worker)
        self.fired["workers stopped in mid-task"] += worker.busy
        worker.buried.set()
        return worker.code


class _Worker:
    def __init__(self, fork_server):
        self.tasks, self.code, self.busy = 0, -signal.SIGKILL, False
        self.buried = asyncio.Event()
        self._fork_server = fork_server

    async def ask(self, payload, cpu_s):
        fork_server, task = self._fork_server, pickle.loads(payload)
        self.tasks += 1
        self.busy = True
        try:
            is_prompt = isinstance(task, RenderTask)
            if not is_prompt and task.spec.constraint == KILLS_ITS_WORKER:
                self.code = -signal.SIGPROF
                return await self._take(cpu_s)
            if fork_server.stormy and fork_server.chance.random() < (0.005 if is_prompt else 0.1):
                fork_server.fired[fault := fork_server.chance.choice(list(FAULTS))] += 1
                fork_server.losses.append(payload)
                return await self._take(3600 if FAULTS[fault] is None else _PROMPT_S)
            await asyncio.sleep(_PROMPT_S if is_prompt else _SCHEMA_S)
            return _work(fork_server.model, task) if is_prompt else _schema_work(fork_server.model, payload)
        finally:
            self.busy = False

    async def _take(self, seconds):
        ending = asyncio.get_running_loop().call_later(seconds, self.buried.set)
        await self.buried.wait()
        ending.cancel()
