"""What answers the library's requests."""

import uuid
from dataclasses import replace
from typing import Any, Protocol

from wholeturn.protocol import chat
from wholeturn.protocol.body import mended_history
from wholeturn.service import Service
from wholeturn.service.reply import Reply


class Backend(Protocol):
    """A service in this process, or a running server."""

    stopped: bool

    @property
    def capacity(self) -> int:
        """How many requests it works on at once."""

    async def start(self) -> None: ...

    async def stop(self) -> None: ...

    async def submit(self, body: dict[str, Any]) -> Reply:
        """Takes the body of a chat completion."""


class InProcessBackend:
    """The backend of a model that `load` has loaded."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self.stopped = False

    @property
    def capacity(self) -> int:
        return self._service.capacity

    async def start(self) -> None:
        await self._service.start()

    async def stop(self) -> None:
        self.stopped = True
        await self._service.stop()

    async def submit(self, body: dict[str, Any]) -> Reply:
        warnings: list[str] = []
        body = body | {"messages": mended_history(body["messages"], warnings)}
        asked = chat.read(body, uuid.uuid4().hex)
        reply = await self._service.submit(replace(asked.request, streamed=True))
        reply.warnings = (*warnings, *asked.warnings, *reply.warnings)
        return reply
