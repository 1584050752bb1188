"""Engines produce tokens. Nothing trusts them: `Turn` checks each token again."""

from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass
from typing import Protocol

from wholeturn.core.job import ImageFile, Job, Step
from wholeturn.core.request import Request

BAN = -100  # the logit bias that means "never"


@dataclass(frozen=True, slots=True)
class EngineInfo:
    max_model_len: int
    capacity: int  # jobs worth handing over at once; the service queues the rest
    adapters: tuple[str, ...] = ()  # LoRA names that `Job.adapter` may hold
    fields: frozenset[str] = frozenset()  # keys of `Job.engine_fields` that it honours
    vet: Callable[[Request], None] | None = None  # raises `RequestError` for what would harm it


@dataclass(frozen=True, slots=True)
class EngineStatus:
    healthy: bool  # it could generate now
    jobs: int = 0  # jobs that it still holds anything for
    kv_usage: float = 0.0  # the share of the KV cache that those jobs hold
    restarts: int = 0
    working_at: float = float("-inf")  # on the loop's clock: when it last showed that silent jobs only wait


@dataclass(frozen=True, slots=True)
class Repair(Step):
    """Tokens that stand in for an illegal one, from an engine without masks."""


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

        Raises `GenerationFault` when this job alone failed and a resume may help, `RequestError`
        when it would fail again, and `EngineUnavailable` when the engine died.
        """

    async def expand(self, image: ImageFile) -> tuple[int, ...]:
        """The tokens that take the place of an image's placeholder. Asked only for a model that sees.

        Raises `RequestError` if it cannot take this image, or any.
        """

    async def metrics(self) -> str:
        """The engine's own metrics in Prometheus' text format. May be empty."""
