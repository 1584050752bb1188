"""What every request passes through: its id, the API key, the last error handler and the count."""

import hashlib
import hmac
import logging
import re
import secrets
from collections.abc import Callable, Collection, Mapping
from http import HTTPMethod

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from wholeturn.api.delivery import ADMITTED, json_response
from wholeturn.api.errors import anthropic_error, openai_error, typed
from wholeturn.api.origins import OriginCheck
from wholeturn.core.errors import Unauthorized, WholeturnError
from wholeturn.core.http import HttpOptions
from wholeturn.core.logs import request_id
from wholeturn.core.tenancy import TENANT

logger = logging.getLogger(__name__)

# The scope's key for an id that is unique even when a client repeats its X-Request-Id.
UNIQUE_ID = "wholeturn.unique_id"
HEALTH_PATHS = frozenset({"/health", "/live", "/ping"})

_PLAIN_ID = re.compile(r"[A-Za-z0-9_.:-]{1,64}")  # safe in a header and in a log line
_CLIENT_LEFT = 499  # nginx's status for a request that nobody waited for
_RETRY_AFTER_S = 1


class Gate:
    """Middleware that gives a request its id, checks its key, and turns any exception into an error body."""

    def __init__(
        self,
        app: ASGIApp,
        options: HttpOptions,
        paths: Collection[str],
        open_paths: Collection[str],
        count: Callable[[str, str, int], None],
    ) -> None:
        self._app = app
        self._key_digests = [_digest(key.encode()) for key in options.api_keys]
        self._root_path = options.root_path.rstrip("/")
        self._origins = OriginCheck(options)
        self._paths = paths
        self._open_paths = open_paths
        self._count = count

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        if self._root_path:
            scope["root_path"] = self._root_path
        headers, path = Headers(scope=scope), _route_path(scope)
        shown_id, scope[UNIQUE_ID] = _ids(headers.get("x-request-id", ""))
        status = None

        async def send_marked(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                marks = [(name, shown_id.encode()) for name in (b"x-request-id", b"request-id")]
                message = {**message, "headers": [*message.get("headers", ()), *marks]}
            await send(message)

        earlier_id, earlier_tenant = request_id.set(shown_id), TENANT.set(self._tenant(headers))
        try:
            if self._key_digests and path not in self._open_paths and not TENANT.get():
                sent = "authorization" in headers or "x-api-key" in headers
                cause = "This API key is not valid" if sent else "This server needs an API key"
                raise Unauthorized(f"{cause}. Send one as 'Authorization: Bearer KEY' or 'x-api-key: KEY'.")
            if not self._key_digests and path not in HEALTH_PATHS:
                self._origins.check(headers, scope.get("server"))
            await self._app(scope, receive, send_marked)
        except ClientDisconnect:
            pass
        except Exception as error:
            if status is not None:
                raise  # The server then drops the connection, which is all that can still be said.
            failure = typed(error)
            if path not in self._open_paths and ADMITTED not in scope:  # its message may quote the request
                logger.info("Request refused", extra={"fields": {"ending": failure.code}})
            await error_response(scope, failure)(scope, receive, send_marked)
        finally:
            request_id.reset(earlier_id)
            TENANT.reset(earlier_tenant)
            # Labels come from closed sets, or a scanner could grow the metrics without bound.
            route = path if path in self._paths else getattr(scope.get("route"), "path", "other")
            method = scope["method"] if scope["method"] in HTTPMethod.__members__ else "other"
            self._count(route, method, status or _CLIENT_LEFT)
        return None

    def _tenant(self, headers: Headers) -> str:
        """The hash of the API key, if it is one of ours."""
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        offered = (bearer.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        digests = [_digest(key.encode("latin-1")) for key in offered if key]
        found = [
            given for given in digests for known in self._key_digests if hmac.compare_digest(given, known)
        ]
        return found[0] if found else ""


def error_response(scope: Scope, error: WholeturnError, headers: Mapping[str, str] | None = None) -> Response:
    shape = anthropic_error if _route_path(scope).startswith("/v1/messages") else openai_error
    advice = {
        401: {"WWW-Authenticate": "Bearer"},
        429: {"Retry-After": str(_RETRY_AFTER_S)},
        503: {"Retry-After": str(_RETRY_AFTER_S)},
    }
    return json_response(shape(error), error.status, {**advice.get(error.status, {}), **(headers or {})})


def _route_path(scope: Scope) -> str:
    path: str = scope["path"]
    inner = path.removeprefix(scope.get("root_path", ""))
    return inner if inner.startswith("/") else path


def _ids(given: str) -> tuple[str, str]:
    if _PLAIN_ID.fullmatch(given):
        return given, f"{given}-{secrets.token_hex(6)}"
    fresh = secrets.token_hex(16)
    return fresh, fresh


def _digest(key: bytes) -> str:
    """Digests have one length, so comparing them does not reveal a key's."""
    return hashlib.sha256(key).hexdigest()
