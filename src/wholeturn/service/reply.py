"""An admitted request, as the wire formats and the library read it."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from typing import Self

from wholeturn.core.events import Event, Failed, Finished


class Reply:
    """The events of all choices, as `(choice index, event)`. Each choice ends with one terminal event.

    Generation never waits for the reader, so a slow reader holds no place in the engine, and no
    more memory than its own answer. Leaving the `async with` block, or `close()`, frees the work.
    """

    def __init__(
        self,
        model: str,
        prompt_tokens: int,
        choices: int,
        warnings: tuple[str, ...] = (),
        prompts: tuple[tuple[int, ...], ...] = (),
    ) -> None:
        self.model = model
        self.prompt_tokens = prompt_tokens
        self.choices = choices
        self.warnings = warnings  # such as a tool that was left out
        self.prompts = prompts  # the token ids of each
        self._open = set(range(choices))
        self._unread: deque[tuple[int, Event]] = deque()
        self._arrived = asyncio.Event()
        self._on_close: list[Callable[[], object]] = []

    @classmethod
    def merged(cls, parts: Sequence["Reply"]) -> Self:
        """One reply for a batch of requests with equal `n`, whose choices are numbered in order."""
        merged = cls(
            parts[0].model,
            sum(part.prompt_tokens for part in parts),
            sum(part.choices for part in parts),
            tuple(warning for part in parts for warning in part.warnings),
            tuple(prompt for part in parts for prompt in part.prompts),
        )

        async def forward(part: Reply, first_index: int) -> None:
            while events := await part.read():
                for index, event in events:
                    merged.put(first_index + index, event)

        for at, part in enumerate(parts):
            merged.on_close(part.close)
            merged.on_close(asyncio.create_task(forward(part, at * part.choices)).cancel)
        return merged

    def put(self, index: int, event: Event) -> None:
        assert index in self._open, "an event after the terminal event"
        if isinstance(event, Finished | Failed):
            self._open.remove(index)
        self._unread.append((index, event))
        self._arrived.set()

    def on_close(self, cancel: Callable[[], object]) -> None:
        self._on_close.append(cancel)

    def close(self) -> None:
        while self._on_close:
            self._on_close.pop()()

    async def read(self) -> list[tuple[int, Event]]:
        """Wait for events and take all that are there. Empty once every choice has ended. Safe to cancel."""
        while self._open and not self._unread:
            self._arrived.clear()
            await self._arrived.wait()
        events = list(self._unread)
        self._unread.clear()
        return events

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()
