"""A turn as a message of content blocks, whole or as Anthropic's events."""

from collections.abc import Iterator
from dataclasses import dataclass

import msgspec

from wholeturn.api.encoding import DeltaRun, EventBatch, ResponseMeta, named_sse, own_fields, to_json
from wholeturn.api.errors import anthropic_error
from wholeturn.core.errors import WholeturnError
from wholeturn.core.events import CallBegun, CallMade, Cause, Finished
from wholeturn.protocol.body import Json
from wholeturn.protocol.content import seal

# The format has no word for a loop or a deadline. `max_tokens` at least says that the turn was cut.
_CUT_BY: dict[Cause, str] = {
    "context": "model_context_window_exceeded",
    "invalid_output": "schema_enforcement_failed",
    "conflict": "schema_enforcement_failed",
}


@dataclass(frozen=True, slots=True)
class DisplayOptions:
    """Which parts of a turn the caller wants to see."""

    answer: bool = True
    thinking: bool = True


class MessagesEncoder:
    """Writes Anthropic's messages."""

    def __init__(self, meta: ResponseMeta, display: DisplayOptions) -> None:
        self._meta = meta
        self._display = display
        self._id = f"msg_{meta.id}"
        self._blocks: list[Json] = []
        self._open: Json | None = None
        self._written: list[str] = []  # of the open block
        self._finished: Finished | None = None

    def start(self) -> bytes:
        return named_sse({"type": "message_start", "message": self._message()})

    def feed(self, index: int, batch: EventBatch) -> bytes:
        events = list(self._events(batch))
        return b"".join(map(named_sse, events)) if self._meta.stream else b""

    def alive(self) -> bytes:
        return named_sse({"type": "ping"})

    async def finish(self) -> bytes:
        assert self._finished is not None
        if self._meta.stream:
            return self._last_delta(self._finished) + named_sse({"type": "message_stop"})
        ending = {**self._stop(self._finished), **self._totals(self._finished)}
        return to_json(self._message() | {"content": self._blocks} | ending)

    def abort(self, error: WholeturnError) -> bytes:
        ending = self._last_delta(self._finished) if self._finished else b""
        return ending + named_sse(anthropic_error(error))

    def _events(self, batch: EventBatch) -> Iterator[Json]:
        for part in batch.parts if self._display.answer else ():
            if isinstance(part, DeltaRun):
                yield from self._write(part)
            elif isinstance(part, CallMade):
                yield from self._make_call(part)
            else:
                yield from self._begin_call(part)
        if batch.finished:
            self._finished = batch.finished
            yield from self._close()

    def _write(self, run: DeltaRun) -> Iterator[Json]:
        text, open_type = "".join(run.texts), self._open and self._open["type"]
        if run.kind == "arguments":
            yield self._delta("input_json_delta", "partial_json", text)
            return
        kind = "text" if run.kind == "text" else "thinking"
        if open_type != kind:
            yield from self._begin(
                {"type": kind, kind: ""} | ({"signature": ""} if kind == "thinking" else {})
            )
        self._written.append(text)
        if kind == "text" or self._display.thinking:
            yield self._delta(f"{kind}_delta", kind, text)

    def _begin_call(self, call: CallBegun) -> Iterator[Json]:
        yield from self._begin({"type": "tool_use", "id": call.id, "name": call.name, "input": {}})

    def _make_call(self, made: CallMade) -> Iterator[Json]:
        call = made.call
        if not (self._open and self._open.get("id") == call.id):
            yield from self._begin_call(CallBegun(made.index, call.id, call.name))
            yield self._delta("input_json_delta", "partial_json", call.arguments)
        self._blocks[-1]["input"] = msgspec.Raw(call.arguments)
        yield from self._close()

    def _begin(self, block: Json) -> Iterator[Json]:
        yield from self._close()
        self._open, self._written = dict(block), []
        self._blocks.append(self._open)
        yield {"type": "content_block_start", "index": len(self._blocks) - 1, "content_block": block}

    def _delta(self, kind: str, field: str, text: str) -> Json:
        return {
            "type": "content_block_delta",
            "index": len(self._blocks) - 1,
            "delta": {"type": kind, field: text},
        }

    def _close(self) -> Iterator[Json]:
        if (block := self._open) is None:
            return
        self._open, text = None, "".join(self._written)
        if block["type"] == "text":
            block["text"] = text
        elif block["type"] == "thinking":
            # Clients drop unsigned thinking from the history, so shown thinking gets a signature too.
            shown = self._display.thinking
            block |= {"thinking": text, "signature": self._id} if shown else {"signature": seal(text)}
            yield self._delta("signature_delta", "signature", block["signature"])
        yield {"type": "content_block_stop", "index": len(self._blocks) - 1}

    def _message(self) -> Json:
        return {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "model": self._meta.model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": {"input_tokens": self._meta.prompt_tokens, "output_tokens": 0},
            **self._meta.warned(),
        }

    def _last_delta(self, finished: Finished) -> bytes:
        return named_sse({"type": "message_delta", "delta": self._stop(finished), **self._totals(finished)})

    def _totals(self, finished: Finished) -> Json:
        read = self._meta.prompt_tokens + finished.added_prompt_tokens
        usage = {
            "input_tokens": read - finished.cached_tokens,  # the two add up here
            "cache_read_input_tokens": finished.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": finished.completion_tokens if self._display.answer else 0,
        }
        return {"usage": usage, **(own_fields(finished, self._meta) if self._display.answer else {})}

    def _stop(self, finished: Finished) -> Json:
        sequence = None
        if not self._display.answer:
            reason = "max_tokens"
        elif finished.reason == "tool_calls":
            reason = "tool_use"
        elif finished.reason == "length":
            reason = _CUT_BY.get(self._meta.cause(finished), "max_tokens")
        elif isinstance(finished.stopped_by, str):
            reason, sequence = "stop_sequence", finished.stopped_by
        else:
            reason = "end_turn"
        return {"stop_reason": reason, "stop_sequence": sequence}
