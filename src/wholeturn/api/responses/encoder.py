"""A turn as a response object, whole or as OpenAI's events."""

import time
from collections.abc import Awaitable, Callable
from itertools import count

from wholeturn.api.encoding import EventBatch, ResponseMeta, named_sse, own_fields, to_json
from wholeturn.api.responses.output import OutputItems
from wholeturn.core.errors import ContextExceeded, ValueConflict, WholeturnError
from wholeturn.core.events import Cause, Finished
from wholeturn.protocol.body import Json

# Other causes keep their own names, since clients show the reason and OpenAI has no word for them.
_REASONS: dict[Cause, str] = {"max_tokens": "max_output_tokens", "context": ContextExceeded.code}


class ResponsesEncoder:
    """Writes a response, and stores it before its last event."""

    def __init__(
        self,
        meta: ResponseMeta,
        settings: Json,
        output: OutputItems,
        keep: Callable[[Json], Awaitable[Json]] | None,
        completes_cut_calls: bool,
    ) -> None:
        """`keep` stores the response, and returns it as it is to be sent.

        With `completes_cut_calls`, a response that holds a cut call ends in the event `response.completed`.
        Its status and `closure` still say that it is incomplete.
        """
        self._meta = meta
        self._settings = settings
        self._output = output
        self._keep = keep
        self._completes_cut_calls = completes_cut_calls
        self._sequence = count()
        self._finished: Finished | None = None

    def start(self) -> bytes:
        return self._lifecycle("created", self._response("in_progress")) + self.alive()

    def feed(self, index: int, batch: EventBatch) -> bytes:
        self._finished = batch.finished
        events = list(self._output.events(batch))
        return b"".join(map(self._sse, events)) if self._meta.stream else b""

    def alive(self) -> bytes:
        return self._lifecycle("in_progress", self._response("in_progress"))

    async def finish(self) -> bytes:
        assert self._finished is not None
        if self._finished.reason == "length":
            cause = self._meta.cause(self._finished)
            response = self._response("incomplete") | {
                "incomplete_details": {"reason": _REASONS.get(cause, cause)}
            }
        else:
            response = self._response("completed") | {"completed_at": int(time.time())}
        if self._keep:  # before the client hears of the end, since its next request may refer to this one
            response = await self._keep(response)
        if not self._meta.stream:
            return to_json(response)
        cut_call = any("call_id" in item and item["status"] == "incomplete" for item in self._output.items)
        return self._lifecycle(
            "completed" if cut_call and self._completes_cut_calls else str(response["status"]), response
        )

    def abort(self, error: WholeturnError) -> bytes:
        self._output.abandon()
        code = "rate_limit_exceeded" if error.status == 429 else "server_error"
        failure = {
            "code": error.code if isinstance(error, ContextExceeded | ValueConflict) else code,
            "message": error.message,
            **error.details,
        }
        event = {"type": "error", "code": error.code, "message": error.message, "param": error.param}
        response = self._response("failed") | {"error": failure, "store": False}
        return self._sse(event | error.details) + self._lifecycle("failed", response)

    def _lifecycle(self, stage: str, response: Json) -> bytes:
        return self._sse({"type": f"response.{stage}", "response": response})

    def _sse(self, event: Json) -> bytes:
        event["sequence_number"] = next(self._sequence)
        return named_sse(event)

    def _response(self, status: str) -> Json:
        ending = (
            {"usage": self._usage(self._finished), **own_fields(self._finished, self._meta)}
            if self._finished
            else {}
        )
        return {
            "id": f"resp_{self._meta.id}",
            "object": "response",
            "created_at": self._meta.created_s,
            "model": self._meta.model,
            "status": status,
            "output": self._output.items,
            "error": None,
            "incomplete_details": None,
            "usage": None,
            "store": self._keep is not None,
            **self._settings,
            **self._meta.warned(),
            **ending,
        }

    def _usage(self, finished: Finished) -> Json:
        read = self._meta.prompt_tokens + finished.added_prompt_tokens
        return {
            "input_tokens": read,
            "input_tokens_details": {"cached_tokens": finished.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": finished.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": finished.reasoning_tokens},
            "total_tokens": read + finished.completion_tokens,
        }
