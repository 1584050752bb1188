"""The real scheduler as an `Engine` on the virtual clock, with the faults of a process around it."""

import asyncio
import itertools
from collections import Counter
from dataclasses import replace

from tests.engines.local.fakes import AtOnce
from tests.simulation.model import HostileRunner
from tests.support.models import compiler_for
from wholeturn.core.errors import EngineUnavailable
from wholeturn.core.job import Step
from wholeturn.engines import EngineAway, EngineCrashed, EngineInfo, EngineStatus
from wholeturn.engines.local import LocalOptions
from wholeturn.engines.local.scheduler import Scheduler, Threads, Update

CONTEXT_TOKENS = 320
STEP_S, RESTART_S, NOTICED_S = 0.01, 2.0, 1.0
KILLED = "a request killed the engine"
# Faults of one request, which it asks for in `engine_fields`.
ILLEGAL_ONCE, ILLEGAL_ALWAYS, UNMASKED_DRAFTS, LOST, BROKEN_GRAMMAR = FAULTS = (
    "one illegal token",
    "endless illegal tokens",
    "unmasked drafts",
    "lost jobs",
    "grammars that fail in the engine",
)


class SimulatedEngine:
    def __init__(self, model, limits, capacity, block_count, fired, spent_nans, reports_crashes):
        self.reports_crashes = reports_crashes  # as vLLM does, whose server outlives its model
        self.kills = Counter()  # by the killer's name
        self._killers = {}  # by key: the name, and the tokens until it kills
        self._model, self._limits, self._capacity, self._block_count = model, limits, capacity, block_count
        self._fired, self._spent_nans = fired, spent_nans
        self._now = asyncio.get_running_loop().time
        self._keys = itertools.count()
        self._mailboxes = {}
        self._scheduler = self._task = None
        self._has_work = asyncio.Event()
        self._stalled = self._stopped = False
        self._restarts = self.deaths = 0

    async def start(self):
        self._boot()
        return EngineInfo(CONTEXT_TOKENS, self._capacity, fields=frozenset(["fault", "killer"]))

    async def stop(self):
        self._stopped = True
        self._go_down(EngineAway("the engine is shutting down"))

    def restart(self, error=None):
        if self._scheduler:
            self.deaths += 1
            self._go_down(error or EngineUnavailable("the engine died"))
            asyncio.get_running_loop().call_later(RESTART_S, self._come_back)

    @property
    def holdings(self):
        jobs = max(len(self._mailboxes), self._scheduler.jobs if self._scheduler else 0)
        usage = self._scheduler.kv_usage if self._scheduler else 0.0
        return jobs, usage

    @property
    def sound(self):
        return self._stopped or (self._scheduler and not self._stalled)

    def status(self):
        return EngineStatus(self._scheduler is not None, self._restarts)

    async def is_working(self, timeout_s):
        return False

    async def metrics(self):
        return ""

    def suffer(self, fault):
        if self._scheduler and not self._stalled:
            self._fired[fault] += 1
            self._stalled = True
            if fault == "engine deaths":
                self.restart()
            elif fault == "partitions":
                asyncio.get_running_loop().call_later(NOTICED_S, self.restart, EngineAway("out of reach"))

    async def generate(self, job):
        if not (scheduler := self._scheduler):
            raise EngineAway("the engine is restarting")
        fault, first_job = job.engine_fields.get("fault"), job.id.endswith("-0")
        if fault == BROKEN_GRAMMAR:
            self._fired[fault] += 1
            job = replace(
                job, rules=replace(job.rules, grammar='{"grammars": [{"lark_grammar": "start: no"}]}')
            )
        key, mailbox = next(self._keys), asyncio.Queue()
        scheduler.add(key, job)
        self._mailboxes[key] = mailbox
        self._has_work.set()
        if killer := job.engine_fields.get("killer"):
            self._killers[key] = [killer[0], killer[1] - len(job.generated)]
        unsent, stride = [], 1
        try:
            while True:
                update = await mailbox.get()
                unsent += [update.step] if update.step else []
                if isinstance(update.error, EngineUnavailable):
                    raise update.error  # as on vLLM, the tokens that were being gathered are lost
                if update.done or sum(len(step.tokens) for step in unsent) >= stride:
                    for step in unsent:
                        yield self._tamper(step, fault, first_job)
                    unsent, stride = [], job.stride
                if fault == LOST:
                    await asyncio.Event().wait()
                if update.error:
                    raise update.error
                if update.done:
                    return
        finally:
            self._mailboxes.pop(key, None)
            self._killers.pop(key, None)
            scheduler.abort(key)

    def _tamper(self, step, fault, first_job):
        if fault and step.tokens:
            self._fired[fault] += 1
            padding = self._model.vocabulary.size - 1
            if fault == ILLEGAL_ALWAYS or (fault == ILLEGAL_ONCE and first_job):
                return Step((0, padding))
            if fault == UNMASKED_DRAFTS and first_job:
                return Step((*step.tokens, *self._model.layout.markers.symbols, padding))
        return step

    def _boot(self):
        runner = HostileRunner(self._model, self._block_count, self._fired, self._spent_nans)
        threads, options = (
            Threads(AtOnce(), self._now, patience_s=0),
            LocalOptions(max_num_seqs=self._capacity),
        )
        self._scheduler = Scheduler(
            runner, compiler_for(self._model), threads, options, self._limits, CONTEXT_TOKENS
        )
        self._stalled = False
        self._task = asyncio.create_task(self._turn(self._scheduler))

    def _go_down(self, error):
        if self._scheduler:
            counters = self._scheduler.counters
            self._fired["pre-emptions"] += counters.num_preemptions
            self._fired["wrong drafts"] += (
                counters.spec_decode_num_draft_tokens - counters.spec_decode_num_accepted_tokens
            )
        self._scheduler = None
        if self._task:
            self._task.cancel()
        for key, mailbox in self._mailboxes.items():
            mailbox.put_nowait(Update(key, None, done=True, error=error))

    def _come_back(self):
        self._restarts += 1
        if not self._stopped:
            self._boot()

    async def _turn(self, scheduler):
        for steps in itertools.count():
            await self._has_work.wait()
            await asyncio.sleep(STEP_S)
            if self._stalled:
                return
            try:
                updates = scheduler.step()
            except Exception:  # as in the real process: it dies, and nobody planned that outage
                self.restart(EngineUnavailable(KILLED))
                return
            for update in updates:
                if update.step and (killer := self._killers.get(update.key)):
                    if killer[1] <= 0:
                        self.kills[killer[0]] += 1
                        self.restart((EngineCrashed if self.reports_crashes else EngineUnavailable)(KILLED))
                        return
                    killer[1] -= len(update.step.tokens)
            if steps % 100 == 99:
                updates += [Update(key, Step()) for key in self._mailboxes]
            for update in updates:
                if mailbox := self._mailboxes.get(update.key):
                    mailbox.put_nowait(update)
            if not scheduler.jobs:
                self._has_work.clear()
