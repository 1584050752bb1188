"""Real worker processes, with a model whose preparation can be made to hang, crash or swell."""

import asyncio
import ctypes
import os
import signal

import psutil
import pytest

from tests.support.scripted import scripted_service
from wholeturn.core.limits import MIB
from wholeturn.core.request import Chat, Constraint, Message, Request, Tool
from wholeturn.service.tasks import PreparationFailed, WorkerLost


class Trap:
    """Calls a function in the process that unpickles it."""

    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def ask(source=None):
    return Request("test", Chat((Message("user", "Hi"),)), constraint=source and Constraint("json", source))


@pytest.fixture
async def service():
    options = {"prepare_timeout_s": 1.5, "prepare_memory_bytes": 256 * MIB, "prepare_workers": 1}
    async with scripted_service(isolated=True, **options) as started:
        yield started


async def test_a_worker_that_hangs_crashes_or_swells_costs_only_its_own_request(service):
    traps = {
        "--prepare-timeout-s": Trap(sum, range(10**14)),
        "crashed": Trap(ctypes.string_at, 0),
        "256 MiB": Trap(bytearray, 512 * MIB),
    }
    for message, trap in traps.items():
        with pytest.raises(WorkerLost, match=message) as refusal:
            await service.submit(ask(trap))
        assert (refusal.value.status, refusal.value.param) == (400, "response_format")
        assert await service.tokenize(ask({"const": message}))
    assert (
        'wholeturn:preparation_kills_total{engine="0",model_name="scripted"} 3.0' in await service.metrics()
    )

    await service._workers.stop()  # so the second refusal can only come from memory
    with pytest.raises(WorkerLost, match="--prepare-timeout-s"):
        await service.submit(ask(traps["--prepare-timeout-s"]))


async def test_a_long_list_of_tools_gets_longer():
    tools = tuple(Tool(f"tool{n}", None, Trap(sum, range(10**14))) for n in range(300))
    async with scripted_service(isolated=True, prepare_timeout_s=0.25) as service:
        with pytest.raises(WorkerLost, match=r"within 0\.75 s"):
            await service.submit(Request("test", Chat((Message("user", "Hi"),), tools=tools)))


async def test_small_requests_pass_a_large_one(service):
    large = asyncio.ensure_future(service.submit(ask(Trap(sum, range(10**14)))))
    await asyncio.sleep(0)
    for n in range(5):
        assert await service.tokenize(ask({"const": n}))
    assert not large.done()
    with pytest.raises(WorkerLost):
        await large


async def test_workers_come_back_after_the_process_that_forks_them_is_killed(service):
    assert await service.tokenize(ask())
    os.killpg(fork_server(service).pid, signal.SIGKILL)
    assert await service.tokenize(ask())


def fork_server(service):
    return psutil.Process(service._workers._fork_server._process.pid)


def suffering(marks, times, number):
    """A good schema, whose worker is sent a signal the first few times."""
    code = (
        "{'type': 'null'} if len(os.listdir(marks)) >= times else "
        "(os.mkdir(f'{marks}/{os.getpid()}'), os.kill(os.getpid(), number))"
    )
    return ask(
        Trap(eval, code, {"os": Trap(__import__, "os"), "marks": marks, "times": times, "number": number})
    )


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP, signal.SIGSEGV])
async def test_a_worker_that_is_killed_or_paused_once_is_replaced_and_logged(
    service, tmp_path, caplog, number
):
    assert await service.tokenize(suffering(tmp_path, 1, number))
    assert "A worker was lost" in caplog.text


async def test_workers_that_keep_being_killed_are_our_fault_and_are_not_remembered(service, tmp_path):
    request = suffering(tmp_path, 3, signal.SIGKILL)
    with pytest.raises(PreparationFailed) as failure:
        await service.tokenize(request)
    assert failure.value.status == 503
    assert await service.tokenize(request)


async def test_abandoned_work_stops_and_a_long_prompt_never_waits_for_it():
    async with scripted_service(isolated=True, prepare_timeout_s=600, prepare_workers=1) as service:
        endless = Trap(sum, range(10**14))
        heavy = [asyncio.create_task(service.submit(ask([endless, "x" * 10**n]))) for n in (1, 5, 6)]
        assert await service.tokenize(Request("test", Chat((Message("user", "word " * 45_000),))))
        assert not any(task.done() for task in heavy)
        for task in heavy:
            task.cancel()
        async with asyncio.timeout(60):
            while len(fork_server(service).children()) > 1:  # noqa: ASYNC110
                await asyncio.sleep(0.02)
