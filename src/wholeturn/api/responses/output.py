"""The items of a response while they grow, and the events that tell of it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

import msgspec

from wholeturn.api.encoding import DeltaRun, EventBatch, token_logprobs
from wholeturn.core.events import CallBegun, CallMade
from wholeturn.protocol.body import Json
from wholeturn.protocol.content import seal
from wholeturn.protocol.tools import ToolRegistry, text_of_arguments

_Kind = Literal["text", "reasoning", "function", "custom", "search"]
_Status = Literal["in_progress", "completed", "incomplete"]

_ID_PREFIXES = {"text": "msg", "reasoning": "rs", "function": "fc", "custom": "ctc", "search": "tsc"}


@dataclass(slots=True)
class _Open:
    kind: _Kind
    place: Json  # what each of its events carries
    call: CallBegun | None = None
    written: list[str] = field(default_factory=list)
    logprobs: list[msgspec.Raw] = field(default_factory=list)


class OutputItems:
    """The `output` of a response, built from batches of events."""

    def __init__(self, response_id: str, registry: ToolRegistry, summarised: bool, sealed: bool) -> None:
        """Reasoning goes out as a summary if `summarised`, and is also packed if `sealed`."""
        self.items: list[Json] = []
        self._response_id = response_id
        self._registry = registry
        self._summarised = summarised
        self._sealed = sealed
        self._open: _Open | None = None
        self._unsent_logprobs: list[msgspec.Raw] = []  # scores may come before or after their text

    def events(self, batch: EventBatch) -> Iterator[Json]:
        if batch.scores:
            self._unsent_logprobs += token_logprobs(batch.scores)
        for part in batch.parts:
            if isinstance(part, DeltaRun):
                yield from self._write(part)
            elif isinstance(part, CallMade):
                yield from self._make_call(part)
            else:
                yield from self._begin_call(part)
        if batch.finished:
            yield from self._close("incomplete" if batch.finished.reason == "length" else "completed")

    def abandon(self) -> None:
        """End the open item without `done` events, on which SDKs would parse it and raise the wrong error."""
        if self._open:
            self.items.append(self._item(self._open, "incomplete"))

    def _write(self, run: DeltaRun) -> Iterator[Json]:
        if run.kind != "arguments" and (self._open is None or self._open.kind != run.kind):
            yield from self._begin(run.kind)
        assert self._open
        if self._open.kind not in ("custom", "search"):  # these come whole, or are cut and get no note
            yield from self._delta(self._open, "".join(run.texts))

    def _delta(self, item: _Open, text: str) -> Iterator[Json]:
        item.written.append(text)
        if text and item.kind != "search":  # which has no deltas
            event = {"type": f"response.{self._stem(item)}.delta", **item.place, "delta": text}
            if item.kind == "text":
                event["logprobs"], self._unsent_logprobs = self._unsent_logprobs, []
                item.logprobs += event["logprobs"]
            yield event

    def _begin_call(self, call: CallBegun) -> Iterator[Json]:
        yield from self._begin(self._registry.origin(call.name).kind, call)

    def _make_call(self, made: CallMade) -> Iterator[Json]:
        begun = CallBegun(made.index, made.call.id, made.call.name)
        streamed = self._open is not None and self._open.call == begun
        if not streamed:
            yield from self._begin_call(begun)
        item, arguments = self._open, made.call.arguments
        assert item
        text = text_of_arguments(arguments) if item.kind == "custom" else arguments
        if not streamed:
            yield from self._delta(item, text)
        item.written = [text]
        yield from self._close("completed", made=True)

    def _begin(self, kind: _Kind, call: CallBegun | None = None) -> Iterator[Json]:
        yield from self._close("completed")
        at = len(self.items)
        place: Json = {"item_id": f"{_ID_PREFIXES[kind]}_{self._response_id}_{at}", "output_index": at}
        item = self._open = _Open(kind, place, call)
        yield {
            "type": "response.output_item.added",
            "output_index": at,
            "item": self._item(item, "in_progress"),
        }
        if call is None:
            place["summary_index" if self._is_summary(item) else "content_index"] = 0
            yield self._part_event(item, "added")

    def _close(self, status: _Status, made: bool = False) -> Iterator[Json]:
        item, self._open = self._open, None
        if item is None:
            return
        if item.kind == "text":
            item.logprobs += self._unsent_logprobs
            self._unsent_logprobs = []
        done = self._item(item, "incomplete" if item.call and not made else status)
        self.items.append(done)
        event = {"type": f"response.{self._stem(item)}.done", **item.place}
        if item.call is None:
            yield (
                event
                | {"text": "".join(item.written)}
                | ({"logprobs": item.logprobs} if item.kind == "text" else {})
            )
            yield self._part_event(item, "done")
        elif made and item.kind != "search":
            yield event | {name: done[name] for name in ("name", "arguments", "input") if name in done}
        yield {"type": "response.output_item.done", "output_index": item.place["output_index"], "item": done}

    def _is_summary(self, item: _Open) -> bool:
        return item.kind == "reasoning" and self._summarised

    def _stem(self, item: _Open) -> str:
        match item.kind:
            case "text":
                return "output_text"
            case "reasoning":
                return "reasoning_summary_text" if self._summarised else "reasoning_text"
        return "custom_tool_call_input" if item.kind == "custom" else "function_call_arguments"

    def _part_event(self, item: _Open, stage: str) -> Json:
        if self._is_summary(item):
            part = {"type": "summary_text", "text": "".join(item.written)}
            return {"type": f"response.reasoning_summary_part.{stage}", **item.place, "part": part}
        return {"type": f"response.content_part.{stage}", **item.place, "part": _content_part(item)}

    def _item(self, item: _Open, status: _Status) -> Json:
        common, text = {"id": item.place["item_id"], "status": status}, "".join(item.written)
        if item.call:
            return common | self._call_item(item.call, text, status == "completed")
        content = [] if status == "in_progress" else [_content_part(item)]
        if item.kind == "text":
            return {"type": "message", "role": "assistant", **common, "content": content}
        summary = [{"type": "summary_text", "text": text}] if self._summarised and content else []
        sealed = {"encrypted_content": seal(text)} if self._sealed and content else {}
        return {"type": "reasoning", **common, "summary": summary, "content": content, **sealed}

    def _call_item(self, call: CallBegun, text: str, whole: bool) -> Json:
        origin = self._registry.origin(call.name)
        if origin.kind == "search":
            arguments = msgspec.Raw(text) if whole else {}
            return {
                "type": "tool_search_call",
                "call_id": call.id,
                "execution": "client",
                "arguments": arguments,
            }
        named = {"call_id": call.id, "name": origin.name} | (
            {"namespace": origin.namespace} if origin.namespace else {}
        )
        if origin.kind == "custom":
            return {"type": "custom_tool_call", **named, "input": text}
        return {"type": "function_call", **named, "arguments": text}


def _content_part(item: _Open) -> Json:
    text = "".join(item.written)
    if item.kind == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": list(item.logprobs)}
