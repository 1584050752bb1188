"""HTTP to one server. Whatever it says passes through here, where its key is kept out of errors."""

import asyncio
import errno
from collections.abc import AsyncGenerator, Mapping
from typing import Any, Self

import aiohttp
import msgspec

_IDLE_CONNECTION_S = 2.0  # vLLM and llama-server drop one after 5 s
_CONNECT_TIMEOUT_S = 10.0
_MESSAGE_CHARS = 500
_NO_CONNECTION = (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError)
_LOST = (aiohttp.ClientError, OSError)
# What reading an answer of another shape raises.
UNREADABLE = (msgspec.DecodeError, ValueError, LookupError, TypeError, AttributeError)


class ServerError(Exception):
    """A server's answer to a request that failed. The status is None when there was no whole answer."""

    def __init__(self, message: str, status: int | None = None, param: str | None = None) -> None:
        super().__init__(message[:_MESSAGE_CHARS])
        self.status = status
        self.param = param
        self.refused = False  # the server never began to work on the request

    def as_refusal(self) -> Self:
        self.refused = True
        return self


class Mismatch(ServerError):
    """The server is not one that can serve this model for us."""


class Connection:
    """A pool of connections to one server, over TCP or a Unix socket."""

    def __init__(self, url: str, api_key: str | None, ip: str | None = None) -> None:
        self._url = "http://localhost" if url.startswith("unix:") else url
        self._api_key = api_key
        self._streams: set[aiohttp.ClientResponse] = set()
        self._pooled = _session(url, api_key, ip, keepalive_timeout=_IDLE_CONNECTION_S)
        self._fresh = _session(url, api_key, ip, force_close=True)

    async def close(self) -> None:
        """Open streams raise `ServerError`."""
        for stream in list(self._streams):
            stream.close()
        await self._pooled.close()
        await self._fresh.close()

    async def fetch(
        self,
        path: str,
        body: object = None,
        timeout_s: float | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> bytes:
        """GET, or POST if there is a body. Raises `TimeoutError` when the server is there but slow."""
        async with asyncio.timeout(timeout_s):
            try:
                async with await self._send(path, body, headers) as response:
                    return await response.read()
            except _LOST as error:
                raise self._lost(error) from None

    async def json(self, path: str, body: object = None, timeout_s: float | None = None) -> Any:
        try:
            return msgspec.json.decode(await self.fetch(path, body, timeout_s))
        except UNREADABLE:
            raise ServerError(f"its answer to {path} is not JSON", 500) from None

    async def events(
        self, path: str, body: object, headers: Mapping[str, str] | None = None
    ) -> AsyncGenerator[list[bytes], None]:
        """The data of all server-sent events that have arrived, however they were split.

        Leaving early drops the connection, and the server then frees the request.
        """
        try:
            async with await self._send(path, body, headers) as response:
                self._streams.add(response)
                try:
                    begun: list[bytes] = []
                    while data := await response.content.readany():
                        begun.append(data)
                        if b"\n" in data:
                            *lines, rest = b"".join(begun).split(b"\n")
                            begun = [rest] if rest else []
                            yield [line[5:] for line in lines if line.startswith(b"data:")]
                finally:
                    self._streams.discard(response)
        except _LOST as error:
            raise self._lost(error) from None

    def error(self, reported: Any, status: int) -> ServerError:
        """From what a server puts under "error"."""
        if not isinstance(reported, dict):
            return ServerError(self._hide_key(reported), status)
        code, param = reported.get("code"), reported.get("param")
        return ServerError(
            self._hide_key(reported.get("message")),
            code if isinstance(code, int) else status,
            param and self._hide_key(param),
        )

    async def _send(
        self, path: str, body: object, headers: Mapping[str, str] | None = None
    ) -> aiohttp.ClientResponse:
        method, data = ("GET", None) if body is None else ("POST", msgspec.json.encode(body))

        async def send(session: aiohttp.ClientSession) -> aiohttp.ClientResponse:
            if session.closed:
                raise ServerError("the connection is closed")
            return await session.request(
                method, self._url + path, data=data, headers=headers, allow_redirects=False
            )

        try:
            response = await send(self._pooled)
        except _NO_CONNECTION as error:
            raise self._lost(error).as_refusal() from None
        except (aiohttp.ClientOSError, aiohttp.ServerDisconnectedError, ConnectionError):
            # llama-server closes a connection after a stream without saying so, and we may have kept it.
            response = await send(self._fresh)
        if response.status == 200:
            return response
        async with response:
            text = await response.text(errors="replace")
        try:
            reported = msgspec.json.decode(text)["error"]
        except UNREADABLE:
            reported = text or f"HTTP {response.status}"
        raise self.error(reported, response.status).as_refusal()

    def _lost(self, error: Exception) -> ServerError:
        crowded = isinstance(error, OSError) and error.errno in (errno.EAGAIN, errno.EMFILE, errno.ENFILE)
        return ServerError(self._hide_key(str(error) or type(error).__name__), 429 if crowded else None)

    def _hide_key(self, said: object) -> str:
        return str(said).replace(self._api_key, "[key]") if self._api_key else str(said)


class _OneAddress(aiohttp.ThreadedResolver):
    """Resolves any host to one address. The Host header and the TLS name stay the host's."""

    def __init__(self, ip: str) -> None:
        super().__init__()
        self._ip = ip

    async def resolve(self, host: str, *arguments: Any, **options: Any) -> Any:
        return [
            found | {"hostname": host} for found in await super().resolve(self._ip, *arguments, **options)
        ]


def _session(url: str, api_key: str | None, ip: str | None, **pool: Any) -> aiohttp.ClientSession:
    connector: aiohttp.BaseConnector
    if url.startswith("unix:"):
        connector = aiohttp.UnixConnector(url.removeprefix("unix:"), limit=0, **pool)
    else:
        connector = aiohttp.TCPConnector(limit=0, resolver=_OneAddress(ip) if ip else None, **pool)
    authorization = {"authorization": f"Bearer {api_key}"} if api_key else {}
    return aiohttp.ClientSession(
        connector=connector,
        headers={"content-type": "application/json", **authorization},
        timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_TIMEOUT_S),
        cookie_jar=aiohttp.DummyCookieJar(),
    )
