"""One seeded run of the real service, turns and schedulers: a storm of faults, then calm.

    python -m benchmarks.simulate --seed N

replays one exactly.
"""

import asyncio
import itertools
import logging
import random
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from functools import partial
from unittest.mock import patch

from tests.simulation import engine, model
from tests.simulation.clock import VirtualLoop
from tests.simulation.requests import BROKEN, KILLS_ITS_WORKER, MODEST, draw_killer, draw_request, judge
from tests.simulation.workers import SimulatedForkServer
from tests.support.models import compiler_for
from tests.support.turns import Outcome
from wholeturn.core import errors
from wholeturn.core.events import Failed, Finished
from wholeturn.core.limits import Limits
from wholeturn.core.policy import Policy
from wholeturn.grammar.guide import Compiler
from wholeturn.service import Service
from wholeturn.service.tasks import PreparationFailed, WorkerLost
from wholeturn.service.workers import WorkerPool
from wholeturn.turn.turn import Turn

FAMILIES = ["glm47", "mistral_v13", "llama3_json", "hermes", "qwen3_xml", "gemma4", "harmony", "pythonic"]
STORMY_REQUESTS, CALM_REQUESTS, REPLAYED_REQUESTS = 480, 10, 16
LIMITS = Limits(stall_timeout_s=3, queue_timeout_s=20, request_timeout_s=600, max_queue=40)
OUTAGES = ("engine deaths", "stalls", "killers", "partitions", "engines replaced")
ENDS_WITHIN_S = 120  # well inside the deadline, which would otherwise hide a hang


class SimulationFailure(AssertionError):
    pass


@dataclass
class Report:
    counts: Counter
    history: list  # every answer, for comparing two runs


async def _at_once(work):
    return work()


class _World:
    def __init__(self, seed):
        self.chance, self.counts, self.history = random.Random(seed), Counter(), []
        self.untouched = []  # requests that no fault came near, with their answers
        self.losses = defaultdict(list)  # by a request's id: how it lost each engine
        self.overloaded = False
        self.now = asyncio.get_running_loop().time
        tiny = model.tiny_model(FAMILIES[seed % len(FAMILIES)])
        # The fewest blocks hold exactly one full context.
        capacity, blocks = self.chance.choice([4, 32, 32]), self.chance.choice([40, 40, 400])
        arguments = tiny, LIMITS, capacity, blocks, self.counts, set(), self.chance.random() < 0.5
        self.new_engine = partial(engine.SimulatedEngine, *arguments)
        self.engines = [self.new_engine() for _ in range(self.chance.choice([1, 2, 3]))]
        self.listed = dict(enumerate(self.engines))  # what a look-up of the pool's name gives
        nonces = itertools.count()
        self.fork_server = SimulatedForkServer(tiny, self.chance, self.counts)
        self.service = Service(
            tiny,
            self._look_up if len(self.engines) > 1 else self.engines[0],
            ["tiny"],
            LIMITS,
            policy=Policy(loop_tokens=256, show_schema=False),
            workers=WorkerPool(tiny, LIMITS, self.fork_server),
            compiler=compiler_for(tiny),
            offload=_at_once,
            new_nonce=lambda: f"n{next(nonces)}",
        )

    async def _look_up(self):
        return {str(number): lambda each=each: each for number, each in self.listed.items()}

    async def run(self):
        async with self.service:
            await self._storm()
            self.fork_server.stormy = False
            # A stalled engine is only noticed when it has work, so give it some until it is back.
            storm_ended = self.now()
            while not all(each.sound for each in self.listed.values()):
                assert self.now() - storm_ended < ENDS_WITHIN_S, "the engine never came back"
                await self._client(draw_request(self.chance, self.chance.randrange(10**6), stormy=False))
                await asyncio.sleep(1)
            for number in range(CALM_REQUESTS):
                await self._client(draw_request(self.chance, number, stormy=False), calm=True)
            self.chance.shuffle(self.untouched)
            self.untouched.sort(key=lambda each: each[0].id not in self.losses)
            for request, answers in self.untouched[:REPLAYED_REQUESTS]:
                alone = await self._client(replace(request, streamed=not request.streamed), calm=True)
                assert alone == answers, (
                    f"request {request.id} answered otherwise in the storm than alone, "
                    f"with streaming the other way: {answers}, {alone}"
                )
            await asyncio.sleep(1)
            held = [amount for each in self.engines for amount in each.holdings]
            assert not (any(held) or self.service.open_choices), "work was leaked"
            admission = self.service._state.admission
            assert not (admission._open or admission._holders or admission._places.held), "a place was leaked"
            assert not any(worker.busy for worker in self.fork_server.living), "abandoned preparation went on"
        await asyncio.sleep(1)
        assert len(asyncio.all_tasks()) == 1, "a task was leaked"
        assert not self.fork_server.living, "a worker was leaked"
        return Report(self.counts, self.history)

    async def _storm(self):
        chance, gap_s = self.chance, self.chance.choice([0.007, 0.015, 0.04])
        async with asyncio.TaskGroup() as clients:
            for number in range(STORMY_REQUESTS):
                if chance.random() < 1 / 80:
                    self._strike(chance.choice(OUTAGES), number, clients)
                patience_s = chance.random() * 0.1 if chance.random() < 0.05 else None
                clients.create_task(self._client(draw_request(chance, number, stormy=True), patience_s))
                # Callers back off after a 429 or a 503, so that most requests reach a live engine.
                refused, self.overloaded = self.overloaded or not self.service.healthy, False
                await asyncio.sleep(0.3 if refused else chance.expovariate(1 / gap_s))

    def _strike(self, fault, number, clients):
        name = self.chance.choice(list(self.listed))
        if fault == "killers":  # some come in pairs, so that one strikes during the other's trials
            for count in range(self.chance.choice([1, 2])):
                killer = draw_killer(self.chance, STORMY_REQUESTS + 2 * number + count)
                clients.create_task(self._killer(killer))
        elif fault != "engines replaced":
            self.listed[name].suffer(fault)
        elif len(self.listed) > 1:
            self.counts[fault] += 1
            del self.listed[name]
            self.engines.append(self.new_engine())
            self.listed[len(self.engines)] = self.engines[-1]

    async def _killer(self, request):
        """It is sent again, as by a client that retries."""
        before = sum(each.deaths for each in self.engines)
        for _ in range(2):
            assert await self._client(request) is None, "a killer was answered"
        kills = sum(each.kills[int(request.id)] for each in self.engines)
        others = sum(each.deaths for each in self.engines) - before - kills  # which may pass for its own
        assert kills <= 2 + others, f"request {request.id} killed {kills} engines"
        self.counts["killers"] += kills > 0

    async def _client(self, request, patience_s=None, calm=False):
        self.counts["requests"] += 1
        choices = defaultdict(list)
        try:
            async with asyncio.timeout(ENDS_WITHIN_S):
                try:
                    async with asyncio.timeout(patience_s):
                        reply = await self.service.submit(request)
                except TimeoutError:
                    self.counts["abandoned preparations"] += 1
                    return None
                if patience_s is not None:
                    asyncio.get_running_loop().call_later(patience_s, reply.close)
                while events := await reply.read():
                    for index, event in events:
                        choices[index].append(event)
        except TimeoutError:
            raise AssertionError(f"request {request.id} never ended") from None
        except errors.WholeturnError as error:
            self._explain(request, error, False, calm)
            return None

        assert sorted(choices) == list(range(request.n)), "a choice is missing"
        answers = [Outcome(choices[index], None) for index in range(request.n)]
        for answer in answers:
            self.history.append((request.id, answer.text, repr(answer.end), self.now()))
            if isinstance(answer.end, Failed):  # reading `end` checks that there is exactly one, and last
                self._explain(request, answer.end.error, patience_s is not None, calm)
                continue
            try:
                judge(request, answer.events)
            except Exception as error:
                raise AssertionError(f"{request} got {answer.events}: {error}") from error
            self.counts.update(f"values {each.action}" for each in answer.end.corrections)
            self.counts[
                f"closed for {answer.end.closure.cause}" if answer.end.closure else "left as written"
            ] += 1
        if not all(isinstance(answer.end, Finished) for answer in answers):
            return None
        whole = [(*answer.whole[:-1], replace(answer.end, cached_tokens=0)) for answer in answers]
        if not (calm or request.engine_fields or request.prompt.messages[0].content[0] in "nN"):
            self.untouched.append((request, whole))
        return whole

    def _explain(self, request, error, left, calm):
        """Every error must be this request's own doing. An engine is always back in time."""
        fault, habit = request.engine_fields.get("fault"), request.prompt.messages[0].content[0]
        own_fault = fault in (engine.ILLEGAL_ALWAYS, engine.BROKEN_GRAMMAR) or habit == model.NAN_ALWAYS
        is_killer = "killer" in request.engine_fields or fault == engine.LOST
        if isinstance(error, errors.CrashesEngine) and not is_killer:
            # Nothing tells a kill from a death of the same kind that comes from outside in mid-trial.
            *earlier, last = self.losses[request.id]
            assert earlier and last != engine.KILLED, (
                f"{request} failed through no fault of its own: {error!r}"
            )
            self.counts["innocents convicted"] += 1
            return
        explained = {
            errors.RequestError: request.constraint is BROKEN or error.param == "max_tokens",
            WorkerLost: request.constraint is KILLS_ITS_WORKER,
            errors.GenerationFault: own_fault,
            errors.Cancelled: left,
            errors.ValueConflict: request.policy["on_conflict"] == "error",
            errors.CrashesEngine: is_killer,
            errors.EngineStalled: fault == engine.LOST,
            errors.Overloaded: not calm and request.tenant != MODEST,
        }
        if isinstance(error, PreparationFailed):  # never for one loss, and never remembered
            explained[PreparationFailed] = not calm and self.fork_server.lost_for(request) >= 3
        assert explained.get(type(error)), f"{request} failed through no fault of its own: {error!r}"
        self.overloaded |= isinstance(error, errors.Overloaded)
        self.counts[f"ended as {error.code}"] += 1


def simulate(seed):
    async def run():
        world = _World(seed)

        def moved(turn, detail):
            world.losses[turn._plan.request.id].append(detail)
            world.counts["moves"] += 1

        with patch.object(Turn, "moved", moved):
            return await world.run()

    logging.disable(logging.CRITICAL)
    try:
        # CPU time and earlier runs would decide which work moves to a thread, and so the order of events.
        with (
            patch("time.thread_time", float),
            patch.object(Compiler, "is_compiled", lambda *_: True),
            asyncio.Runner(loop_factory=VirtualLoop) as runner,
        ):
            return runner.run(run())
    except Exception as error:
        first = error.exceptions[0] if isinstance(error, ExceptionGroup) else error
        raise SimulationFailure(f"{first}\nReplay: python -m benchmarks.simulate --seed {seed}") from first
    finally:
        logging.disable(logging.NOTSET)
