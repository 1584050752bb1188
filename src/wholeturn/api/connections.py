"""Limits that uvicorn lacks: on the time and size of a request's head, and the time to read an answer."""

import asyncio
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from wholeturn.core.limits import Limits

_CLOSING_S = 1.0  # lets uvicorn close an idle connection gracefully first
_MAX_HEAD_BYTES = 1 << 20


class DeadlineProtocol(HttpToolsProtocol):
    """uvicorn's HTTP protocol, which drops a connection whose client keeps it waiting."""

    def __init__(self, limits: Limits, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._limits = limits
        self._timer: asyncio.TimerHandle | None = None
        self._head_bytes: int | None = None  # while a head is arriving

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._watch()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._watch()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self._head_bytes is not None:
            self._head_bytes += len(data)
            if self._head_bytes > _MAX_HEAD_BYTES:
                self.send_400_response(f"The request's URL and headers are over {_MAX_HEAD_BYTES:,} bytes.")

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._head_bytes = 0

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        super().on_headers_complete()
        self._watch()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._watch()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._watch()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._watch()

    def _watch(self) -> None:
        """Start the deadline for whatever we now wait for from the client, if anything."""
        if self._timer:
            self._timer.cancel()
        if self not in self.connections:
            return
        if self.flow.write_paused:
            wait_s = self._limits.unread_timeout_s
        elif self.cycle is None or self.cycle.response_complete:
            wait_s = self._limits.idle_connection_s + _CLOSING_S
        else:
            return
        self._timer = self.loop.call_later(wait_s, self._expire, self.transport.get_write_buffer_size())

    def _expire(self, unsent_before: int) -> None:
        if self.transport.get_write_buffer_size() < unsent_before:
            self._watch()  # the client is slow, but it reads
        else:
            self.transport.abort()
