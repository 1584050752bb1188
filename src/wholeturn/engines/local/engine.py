"""The parent's side of the embedded engine: it starts the child process, and calls it over a link.

It sends the `EngineConfig` and then the vocabulary. The child answers with the context length or a
`SetupError`, and from then on serves calls.
"""

import asyncio
import logging
import os
import socket
from collections.abc import AsyncGenerator, Callable
from dataclasses import replace

from wholeturn.core.errors import EngineUnavailable, SetupError
from wholeturn.core.job import ImageFile, Job, Step
from wholeturn.core.limits import Limits
from wholeturn.core.link import Caller, Link
from wholeturn.core.process import Backoff, Child, python, spawn
from wholeturn.core.source import ModelSource
from wholeturn.core.vocabulary import Vocabulary
from wholeturn.engines import EngineInfo
from wholeturn.engines.local.options import EngineConfig, LocalOptions
from wholeturn.engines.supervised import Instance, SupervisedEngine

logger = logging.getLogger(__name__)


class _Process(Instance):
    """One life of the child process."""

    def __init__(self, child: Child, link: Link, info: EngineInfo) -> None:
        super().__init__(info)
        self.child = child
        self._link = link
        self._calls = Caller(link, self._lost)

    async def watch(self) -> None:
        await self._calls.listen()
        self.fail("The engine died")

    async def close(self) -> str:
        self._link.close()
        return await self.child.end()

    def generate(self, job: Job) -> AsyncGenerator[Step, None]:
        return self._calls.stream("generate", job)

    async def expand(self, image: ImageFile) -> tuple[int, ...]:
        return tuple(await self._calls.ask("expand", image))

    async def is_working(self, timeout_s: float) -> bool:
        return bool(await asyncio.wait_for(self._calls.ask("is_working"), timeout_s))

    async def metrics(self) -> str:
        return str(await self._calls.ask("metrics"))

    def _lost(self) -> EngineUnavailable:
        self.fail("The engine died")
        return EngineUnavailable(self.failure or "")


class LocalEngine(SupervisedEngine):
    """Runs a transformers model in a child process, and restarts it when it dies.

    `vocabulary` may be a function of no arguments, which `start` calls on a thread. The weights can so be
    loading, by `preload`, before there is a tokenizer.
    """

    def __init__(
        self,
        source: ModelSource,
        vocabulary: Vocabulary | Callable[[], Vocabulary],
        options: LocalOptions,
        limits: Limits,
    ) -> None:
        super().__init__(limits, Backoff(), logger)
        self._config = EngineConfig(source, options, limits, logger.getEffectiveLevel())
        self._vocabulary = vocabulary
        self._loading: tuple[Child, Link] | None = None

    async def preload(self) -> None:
        """Have the weights begin to load, and return at once. `start` or `stop` must follow."""
        ours, theirs = socket.socketpair()
        link = await Link.over(ours)
        # By default an idle OpenMP thread spins for milliseconds, on a core that the server needs.
        environment = {"GOMP_SPINCOUNT": os.environ.get("GOMP_SPINCOUNT", "1000")}
        with theirs:
            self._loading = spawn(python("wholeturn.engines.local"), [theirs], environment), link
        link.send(self._config)

    async def stop(self) -> None:
        await self._abandon_loading()
        await super().stop()

    async def _launch(self) -> Instance:
        if not self._loading:
            await self.preload()
        assert self._loading
        child, link = self._loading
        try:
            if callable(self._vocabulary):
                self._vocabulary = await asyncio.to_thread(self._vocabulary)
            link.send(self._vocabulary)
            if isinstance(max_model_len := await link.receive(), SetupError):
                raise max_model_len
            self._loading = None
        except EOFError:
            raise SetupError(
                f"the engine's process ended while loading the model ({await child.end()}); "
                "its own messages are above, and being killed usually means too little memory"
            ) from None
        finally:
            await self._abandon_loading()
        # A restart must serve the context that callers were promised, whatever memory is free by then.
        options = replace(self._config.options, max_model_len=max_model_len)
        self._config = replace(self._config, options=options)
        fields = frozenset({"cache_salt", "priority", "prompt_logprobs"})
        return _Process(child, link, EngineInfo(max_model_len, options.max_num_seqs, fields=fields))

    async def _abandon_loading(self) -> None:
        if self._loading:
            (child, link), self._loading = self._loading, None
            link.close()
            await child.end()
