"""A running wholeturn server, as the library's backend."""

import json
from typing import Any

import aiohttp
from pydantic import TypeAdapter

from wholeturn.core import errors
from wholeturn.core.errors import EngineUnavailable, SetupError, ValueConflict, WholeturnError
from wholeturn.core.events import Finished, TextDelta
from wholeturn.service.reply import Reply

# The server ends every request itself. This is for a network that has gone silent.
_TIMEOUT = aiohttp.ClientTimeout(total=2 * 3600, sock_connect=10)
_FINISHED = TypeAdapter(Finished)
_ERRORS = {
    kind.code: kind
    for kind in vars(errors).values()
    if isinstance(kind, type) and issubclass(kind, WholeturnError)
}
# By status, for a proxy's own answers.
_PROXY_ERRORS = {
    401: errors.Unauthorized,
    403: errors.Unauthorized,
    413: errors.BodyTooLarge,
    429: errors.Overloaded,
}


class RemoteBackend:
    """Sends each request to a server, and reads its whole response back into events."""

    def __init__(self, base_url: str, api_key: str | None, model: str | None, capacity: int) -> None:
        self._url = base_url
        self._headers = {"Authorization": f"Bearer {api_key.strip()}"} if api_key else {}
        self.model = model or ""
        self.capacity = capacity
        self.stopped = False

    async def start(self) -> None:
        connector = aiohttp.TCPConnector(limit=self.capacity)
        self._session = aiohttp.ClientSession(connector=connector, headers=self._headers, timeout=_TIMEOUT)
        try:
            cards = (await self._call("GET", "/models")).get("data", [])
        except WholeturnError as error:
            raise SetupError(f"cannot use the server: {error}") from error
        # Another server would ignore the fields that hold the schema, and nobody would notice.
        if not (names := [card["id"] for card in cards if card.get("owned_by") == "wholeturn"]):
            raise SetupError(
                "that server is not wholeturn. To use its engine, give --model MODEL --upstream URL instead"
            )
        self.model = self.model or names[0]
        if self.model not in names:
            raise SetupError(f"the server has no model {self.model!r}. It has: {', '.join(names)}")

    async def stop(self) -> None:
        self.stopped = True
        await self._session.close()

    async def submit(self, body: dict[str, Any]) -> Reply:
        answer = await self._call("POST", "/chat/completions", body | {"model": self.model})
        choice, usage = answer["choices"][0], answer["usage"]
        ending = choice | {"reason": choice["finish_reason"], "completion_tokens": usage["completion_tokens"]}
        reply = Reply(self.model, usage["prompt_tokens"], 1, tuple(answer.get("warnings", ())))
        reply.put(0, TextDelta(choice["message"]["content"] or ""))
        reply.put(0, _FINISHED.validate_python(ending))
        return reply

    async def _call(self, method: str, path: str, body: dict[str, Any] | None = None) -> dict[str, Any]:
        if self.stopped:
            raise EngineUnavailable("The extraction has stopped")
        try:
            async with self._session.request(method, self._url + path, json=body) as response:
                status, data = response.status, await response.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            raise EngineUnavailable(f"The server does not answer: {error or 'it timed out'}") from error
        try:
            answer = dict(json.loads(data))
            if status == 200:
                return answer
            code, message, param = (answer["error"][name] for name in ("code", "message", "param"))
            if code == ValueConflict.code:
                raise ValueConflict(*(answer["error"][name] for name in ("pointer", "meant", "rule")))
        except (ValueError, LookupError, TypeError):
            raise _PROXY_ERRORS.get(status, EngineUnavailable)(
                f"The answer to {path}, with status {status}, is not wholeturn's"
            ) from None
        raise _ERRORS.get(code, EngineUnavailable if status == 503 else WholeturnError)(message, param)
