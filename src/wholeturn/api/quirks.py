"""What single clients need beyond their format. Each is known by its User-Agent."""

import json

from wholeturn.api.encoding import Headers
from wholeturn.core.errors import ContextExceeded, WholeturnError


def reads_only_summaries(headers: Headers) -> bool:
    """The AI SDK (@ai-sdk/openai 4.0) asks for reasoning summaries only from models whose names it knows."""
    return _is(headers, "ai-sdk")


def stops_at_incomplete(headers: Headers) -> bool:
    """Codex 0.177 gives up at `response.incomplete`, and never tells the model that its call was cut."""
    return _is(headers, "codex")


def needs_to_see_cut_calls(headers: Headers) -> bool:
    """When a turn ends with no call, Codex 0.177 stops, and opencode 1.19 takes its work for done."""
    return _is(headers, "codex") or _is(headers, "opencode")


def in_stream(error: WholeturnError, headers: Headers) -> WholeturnError:
    """In mid-stream, opencode 1.19 compacts only if the error's message is itself an error in JSON."""
    if isinstance(error, ContextExceeded) and _is(headers, "opencode"):
        error.message = json.dumps({"type": "error", "error": {"code": error.code, "message": error.message}})
    return error


def _is(headers: Headers, name: str) -> bool:
    return name in headers.get("user-agent", "").lower()
