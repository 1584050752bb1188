"""What the engine's two processes say to each other, as length-prefixed pickles on a private socket pair.

The parent sends `Load`, the vocabulary, then any number of `Add`, `Expand` and `Abort`. The child answers
with the context length or a `SetupError`, then one `Report` a step.
"""

import asyncio
import pickle
import struct
from dataclasses import dataclass
from typing import Any, BinaryIO

from wholeturn.core.errors import WholeturnError
from wholeturn.core.fields import described
from wholeturn.core.job import ImageFile, Job, Step
from wholeturn.core.limits import Limits
from wholeturn.core.source import ModelSource
from wholeturn.engines.local.options import LocalOptions

_LENGTH = struct.Struct("!Q")


@dataclass(frozen=True, slots=True)
class Load:
    source: ModelSource
    options: LocalOptions
    limits: Limits
    log_level: int


@dataclass(frozen=True, slots=True)
class Add:
    key: int
    job: Job


@dataclass(frozen=True, slots=True)
class Expand:
    """Answered by one `Update`, whose step holds the image's tokens."""

    key: int
    image: ImageFile


@dataclass(frozen=True, slots=True)
class Abort:
    key: int


@dataclass(frozen=True, slots=True)
class Update:
    key: int
    step: Step | None
    done: bool = False
    error: WholeturnError | None = None


@dataclass(slots=True)
class Counters:
    """Totals since the child started, under the names of vLLM's metrics."""

    prefix_cache_queries: int = described(0, "Prompt tokens looked up in the prefix cache.")
    prefix_cache_hits: int = described(0, "Prompt tokens found in the prefix cache.")
    num_preemptions: int = described(0, "Times that a job gave up its KV cache to make room.")
    spec_decode_num_drafts: int = described(0, "Spans that held draft tokens.")
    spec_decode_num_draft_tokens: int = described(0, "Draft tokens verified.")
    spec_decode_num_accepted_tokens: int = described(0, "Draft tokens that were right.")


@dataclass(frozen=True, slots=True)
class Report:
    updates: list[Update]
    jobs: int
    kv_usage: float
    counters: Counters
    heartbeat: bool = False  # tell the jobs that have no news that the loop still turns


def frame(message: object) -> bytes:
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return _LENGTH.pack(len(body)) + body


def read(stream: BinaryIO) -> Any:
    """Raises `EOFError` once the other side has gone."""
    if len(stream.read(_LENGTH.size)) < _LENGTH.size:
        raise EOFError
    return pickle.load(stream)


async def receive(stream: asyncio.StreamReader) -> Any:
    """Raises `EOFError` or `OSError` once the other side has gone."""
    (length,) = _LENGTH.unpack(await stream.readexactly(_LENGTH.size))
    return pickle.loads(await stream.readexactly(length))
