"""Engines produce tokens. Nothing trusts them: `Turn` checks each token again."""

from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol, Self, runtime_checkable

from wholeturn.core.errors import EngineUnavailable, Overloaded, RequestError, SetupError
from wholeturn.core.job import ImageFile, Job, Step
from wholeturn.core.request import Request

BAN = -100  # the logit bias that means "never"


@dataclass(frozen=True, slots=True)
class EngineInfo:
    """What an engine can do, as found when it started."""

    max_model_len: int
    capacity: int  # jobs worth handing over at once; the service queues the rest
    adapters: tuple[str, ...] = ()  # LoRA names that `Job.adapter` may hold
    fields: frozenset[str] = frozenset()  # it honours these `Job.engine_fields`, and `prompt_logprobs`
    vet: Callable[[Request], None] | None = None  # raises `RequestError` for what would harm it
    ranks: int = 1  # data-parallel ranks that `Job.rank` may choose from, each with a cache of its own
    fair: bool = False  # it shares its own queue fairly, so it is handed every job at once


@dataclass(frozen=True, slots=True)
class EngineStatus:
    """An engine's state at this moment."""

    healthy: bool  # it could generate now
    restarts: int = 0
    info: EngineInfo | None = field(default=None, compare=False)  # it may have come back with other settings


@dataclass(frozen=True, slots=True)
class Repair(Step):
    """Tokens that stand in for an illegal one, which the engine wrote without a mask."""


class Preempted(Exception):
    """The engine dropped a job to make room. Nothing is wrong with the job, and its turn goes on."""


class EngineBusy(Overloaded):
    """The engine is alive, but takes no jobs now."""


class EngineAway(EngineUnavailable):
    """The engine is out of reach, shutting down or not yet back, which no job can have caused."""


class EngineCrashed(EngineUnavailable):
    """The engine's server lived to say that its model had died, which is how a request kills it."""


class EngineNotUp(SetupError):
    """Nothing answers yet at an upstream's address."""


class NoSuchRoute(RequestError):
    """The engine has no such control route, or its operator has not turned it on."""

    status = 404
    code = "not_found"

    @classmethod
    def of(cls, route: str) -> Self:
        switch = "VLLM_ALLOW_RUNTIME_LORA_UPDATING" if "lora" in route else "VLLM_SERVER_DEV_MODE"
        return cls(f"There is no route {route.partition('?')[0]}: it needs a vLLM that runs with {switch}=1")


class Engine(Protocol):
    """A supervised source of tokens. After a crash it restarts itself, with back-off."""

    async def start(self) -> EngineInfo:
        """Return once it can generate, or raise `SetupError`."""

    async def stop(self) -> None:
        """End open jobs with `EngineUnavailable`, and leave no process behind."""

    def restart(self) -> None:
        """Treat the engine as dead: the service saw it make no progress on any job."""

    def status(self) -> EngineStatus: ...

    def generate(self, job: Job) -> AsyncGenerator[Step, None]:
        """Yield steps up to an end token or `job.max_new_tokens`. Closing the generator frees the work.

        An engine never starts a job again by itself. One that ends early after some tokens is resumed by
        the runner, and so is one that raises `Preempted`, `EngineBusy`, `GenerationFault`, or
        `EngineUnavailable` because the engine died. `RequestError` says that the job would fail again.
        """

    async def expand(self, image: ImageFile) -> tuple[int, ...]:
        """The tokens that take the place of an image's placeholder. Asked only for a model that sees.

        Raises `RequestError` if it cannot take this image, or any.
        """

    async def is_working(self, timeout_s: float) -> bool:
        """Whether the model shows that it takes steps. A job in a queue or a long prefill is silent too."""

    async def metrics(self) -> str:
        """The engine's own metrics in Prometheus' text format. May be empty."""


@runtime_checkable
class Controllable(Protocol):
    """An engine that is a server, and may have routes that change it."""

    async def control(self, route: str, body: Any) -> bytes:
        """POST the body, or GET if it is None. Raises `NoSuchRoute`, or another typed error."""


# Several engines that serve one model: how to make each of those that exist now, by its name.
EngineSource = Callable[[], Awaitable[Mapping[str, Callable[[], Engine]]]]
