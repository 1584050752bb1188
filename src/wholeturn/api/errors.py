"""Errors as each vendor's clients expect them, and the few that only HTTP has."""

import logging

from wholeturn.api.encoding import closure_json
from wholeturn.core.errors import ContextExceeded, RequestError, WholeturnError
from wholeturn.core.events import Closure
from wholeturn.protocol.body import Json

logger = logging.getLogger(__name__)


class NotFound(RequestError):
    """There is no such route or stored response."""

    status = 404
    code = "not_found"


class MethodNotAllowed(RequestError):
    """The route does not take this HTTP method."""

    status = 405
    code = "method_not_allowed"


class BodyStalled(RequestError):
    """The client stopped sending its body."""

    status = 408
    code = "body_stalled"


class CallOutgrewContext(ContextExceeded):
    """The context ended inside the turn's first call. It is an error so that agents compact their history."""

    closure: Closure

    @property
    def details(self) -> Json:
        return {"closure": closure_json(self.closure)}


def typed(error: Exception) -> WholeturnError:
    """The error to show a client. An unexpected one is logged, and its text stays in the log."""
    if isinstance(error, WholeturnError):
        return error
    logger.error("Unexpected error", exc_info=error)
    return WholeturnError(f"Internal error ({type(error).__name__}). The server's log has the details.")


def openai_error(error: WholeturnError) -> Json:
    kinds = {401: "authentication_error", 429: "rate_limit_error"}
    kind = kinds.get(error.status, "invalid_request_error" if error.status < 500 else "server_error")
    fields = {"message": error.message, "type": kind, "param": error.param, "code": error.code}
    return {"error": fields | error.details}


def anthropic_error(error: WholeturnError) -> Json:
    kinds = {
        401: "authentication_error",
        404: "not_found_error",
        413: "request_too_large",
        429: "rate_limit_error",
        503: "overloaded_error",
        504: "timeout_error",
    }
    kind = kinds.get(error.status, "invalid_request_error" if error.status < 500 else "api_error")
    return {"type": "error", "error": openai_error(error)["error"] | {"type": kind}}
