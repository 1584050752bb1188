"""One caller's stored responses: what a request refers to, and what it leaves behind."""

import logging
from collections.abc import Sequence
from typing import Any

import msgspec

from wholeturn.api.encoding import to_json
from wholeturn.api.errors import NotFound
from wholeturn.api.store import Operation, Store, StoreUnavailable
from wholeturn.core.errors import BodyTooLarge
from wholeturn.protocol.body import Json, refusal, shown

logger = logging.getLogger(__name__)

_GONE = "It may have expired or been deleted, or its request had store: false."


class PreviousNotFound(NotFound):
    """`previous_response_id` names no stored response."""

    status = 400  # as OpenAI answers, and as clients expect before they send the whole conversation
    code = "previous_response_not_found"


class ItemNotFound(PreviousNotFound):
    """An `item_reference` names no stored item."""

    code = "item_not_found"


class ScopedStore:
    """The store as one API key sees it."""

    def __init__(self, store: Store | None, owner: str, max_recalled_bytes: int) -> None:
        self.on = store is not None
        self.recalled_bytes = 0  # of what `earlier_items` has added to the request
        self._store = store
        self._owner = owner
        self._max_recalled_bytes = max_recalled_bytes

    async def response(self, response_id: str) -> bytes:
        return bytes(await self._on_response("response", response_id))

    async def delete(self, response_id: str) -> None:
        await self._on_response("delete", response_id)

    async def earlier_items(self, body: Json) -> list[Json]:
        """The conversation up to `previous_response_id`. The references in `input` are replaced too."""
        await self._replace_references(body.get("input"))
        param = "previous_response_id"
        if not (previous := body.get(param)):
            return []
        if not isinstance(previous, str):
            raise refusal(param, f"should be a string, not {shown(previous)}")
        if not (found := await self._run("conversation", previous)):
            raise PreviousNotFound(f"{param}: {shown(previous)} was not found. {self._why_gone()}", param)
        self.recalled_bytes += len(found)
        return msgspec.json.decode(found, type=list[Json])

    async def keep(self, input_items: Sequence[Json], response: Json) -> Json:
        """Store a finished response. If that fails, the answer is still delivered, and says so."""
        output = {item["id"]: to_json(item) for item in response["output"]}
        try:
            if await self._run("save", response["id"], to_json(response), to_json(input_items), output):
                return response
            warning = "store: the response was not stored, since it is larger than the store (--store-bytes)."
            logger.warning("%s", warning)
        except StoreUnavailable as error:
            warning = f"store: the response was not stored. {error}"
        except Exception:  # such as a lost Ray actor
            warning = "store: the response could not be stored. The server's log has the reason."
            logger.exception("A response could not be stored")
        return response | {"store": False, "warnings": [*response.get("warnings", ()), warning]}

    async def _replace_references(self, items: Any) -> None:
        places = {
            at: str(item["id"])
            for at, item in enumerate(items if isinstance(items, list) else ())
            if isinstance(item, dict) and "id" in item
            if item.get("type") == "item_reference" or not (item.get("type") or item.get("role"))
        }
        found = (places and await self._run("items", list(set(places.values())))) or {}
        self.recalled_bytes = sum(len(found.get(key, b"")) for key in places.values())
        if self.recalled_bytes > self._max_recalled_bytes:
            limit = f"{self._max_recalled_bytes:,} bytes (max_body_bytes)"
            raise BodyTooLarge(f"input: the items that it refers to are over the limit of {limit}.", "input")
        for at, key in places.items():
            if key not in found:
                missing = f"input[{at}]: the item {shown(items[at]['id'])} was not found."
                raise ItemNotFound(f"{missing} {self._why_gone()} Send the item itself.", f"input[{at}]")
            items[at] = msgspec.json.decode(found[key])

    async def _on_response(self, operation: Operation, response_id: str) -> Any:
        if not (found := await self._run(operation, response_id)):
            raise NotFound(f"The response {shown(response_id)} was not found. {self._why_gone()}")
        return found

    async def _run(self, operation: Operation, *arguments: object) -> Any:
        return await self._store(operation, self._owner, *arguments) if self._store else None

    def _why_gone(self) -> str:
        return _GONE if self.on else "This server stores nothing (--store off), so set store to false."
