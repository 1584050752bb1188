"""What the scheduler asks of a model. Prefill, decode, forced tokens and drafts are all one request:
feed this span, and give me logits at these places.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

Logits = NDArray[np.float32]
TokenIds = NDArray[np.intp]  # ascending


def is_among(token: int, ids: TokenIds | None) -> bool:
    """None stands for all tokens."""
    return ids is None or bool(ids[min(int(ids.searchsorted(token)), len(ids) - 1)] == token)


@dataclass(frozen=True, slots=True)
class Readout:
    """Logits for the token that follows `Span.tokens[offset]`: of these ids, or of all."""

    offset: int
    ids: TokenIds | None = None


class Features(Protocol):
    """What a `Vision` made of one image. Only networks look inside."""

    @property
    def size_bytes(self) -> int: ...


class Vision(Protocol):
    """A model's image processor and encoder. Both take a file's bytes, and may run beside the network."""

    def expand(self, file: bytes) -> tuple[int, ...]: ...

    def encode(self, file: bytes) -> Features: ...


@dataclass(frozen=True, slots=True)
class ImageSpan:
    """An image, and the positions of its tokens."""

    start: int
    end: int
    features: Features


@dataclass(frozen=True, slots=True)
class Span:
    """Consecutive tokens of one sequence, to be fed in one step."""

    owner: int
    tokens: Sequence[int]
    start: int  # the position of the first token; every earlier one is in the cache
    blocks: Sequence[int]  # position p is kept in blocks[p // block_tokens]
    readouts: Sequence[Readout] = ()
    images: Sequence[ImageSpan] = ()  # those that have tokens in the span


class Network(Protocol):
    """A model's forward pass, with its KV cache."""

    block_tokens: int
    block_count: int
    # A paged network keeps all state in the blocks, so spans may share them, repeat or go back.
    # Any other is given one span at a time, each starting at 0 or where its owner's last one ended.
    paged: bool

    def forward(self, spans: Sequence[Span]) -> list[list[Logits]]:
        """For each span, one vector for each of its readouts."""

    def span_end(self, wanted: int, images: Sequence[ImageSpan]) -> int:
        """The first position, from `wanted` on, at which a span may end among these images."""

    def release(self, owner: int) -> None:
        """Forget whatever is kept for a sequence outside the blocks."""
