"""OpenAI's `/v1/responses`, without stored state."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from wholeturn.api.body import Json, Many, Wire, checked, refusal, shown
from wholeturn.api.constraints import ResponseFormat
from wholeturn.api.conversation import Arguments, Conversation, MessageList, Parts, left_out, text_of, tool
from wholeturn.api.encoding import Exchange, Heading, Passage, closure_field, named_sse, token_logprobs
from wholeturn.api.generation import Alternatives, Count, refuse_unsupported
from wholeturn.core.errors import WholeturnError
from wholeturn.core.events import Finished
from wholeturn.core.request import Chat, Message, NamedTool, ToolCall

_KNOWN_ITEMS = ("message", "reasoning", "function_call", "function_call_output")


class Item(Wire):
    type: str = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Parts = Field(default_factory=list)
    summary: Parts = Field(default_factory=list)
    call_id: str = ""
    name: str = ""
    arguments: Arguments = ""
    output: Parts = Field(default_factory=list)


def _as_items(given: object) -> object:
    if isinstance(given, str):
        return [{"role": "user", "content": given}]
    if not isinstance(given, list):
        raise ValueError(f"should be a string or a list of items, not {shown(given)}")
    # The items of hosted tools reuse our fields' names for other shapes.
    return [
        {"type": item["type"]}
        if isinstance(item, dict) and (item.get("type") or "message") not in _KNOWN_ITEMS
        else item
        for item in given
    ]


class ResponsesTool(Wire):
    type: str = "function"
    name: str | None = None
    description: str | None = None
    parameters: Any = None


class Text(Wire):
    format: ResponseFormat | None = None


class ResponsesBody(Conversation):
    input: Annotated[
        Many[Item], Field(min_length=1), BeforeValidator(_as_items, json_schema_input_type=str | list[Item])
    ]
    instructions: str | None = None
    tools: Many[ResponsesTool] = Field(default_factory=list)
    text: Text = Text()
    max_output_tokens: Count | None = None
    include: Many[str] = Field(default_factory=list)
    top_logprobs: Alternatives = 0
    truncation: Literal["auto", "disabled"] = "disabled"
    metadata: dict[str, Any] | None = None

    def formats(self) -> dict[str, ResponseFormat | None]:
        return super().formats() | {"text.format": self.text.format}

    def warnings(self) -> tuple[str, ...]:
        truncation = ("truncation: the input is never shortened; one that is too long is refused.",)
        return (
            *left_out("tools", (each.type for each in self.tools if each.type != "function")),
            *left_out("input", (item.type for item in self.input if item.type not in _KNOWN_ITEMS)),
            *(truncation if self.truncation == "auto" else ()),
        )

    def history(self) -> list[Message]:
        history = MessageList()
        if self.instructions:
            history.add(Message("system", self.instructions))
        for at, item in enumerate(self.input):
            match item.type, item.role:
                case "item_reference" | "compaction", _:
                    raise refusal(
                        f"input[{at}]", f"{item.type} needs stored state; send the items themselves"
                    )
                case "message", None:
                    raise refusal(f"input[{at}].role", "is required")
                case "message", "assistant":
                    history.text.append(text_of(item.content))
                case "message", role:
                    history.add(Message("user" if role == "user" else "system", text_of(item.content)))
                case "reasoning", _:
                    if thought := text_of(item.content or item.summary):
                        history.reasoning.append(thought)
                case "function_call", _:
                    if not item.name:
                        raise refusal(f"input[{at}].name", "is required")
                    history.calls.append(ToolCall(item.call_id, item.name, item.arguments))
                case "function_call_output", _:
                    history.add(Message("tool", text_of(item.output), call_id=item.call_id))
        if not (messages := history.messages()):
            raise refusal("input", "holds no message")
        return messages


def exchange(body: Json, request_id: str) -> Exchange:
    refuse_unsupported(body)
    if body.get("prompt") is not None:
        raise refusal("prompt", "stored prompts are not supported; use instructions and input")
    fields = checked(ResponsesBody, body)
    fields.require_one_choice()
    tools = [
        tool(each.name, each.description, each.parameters, f"tools[{at}]", "parameters")
        for at, each in enumerate(fields.tools)
        if each.type == "function"
    ]
    chat = fields.chat(fields.history(), tools)
    scored = fields.top_logprobs or "message.output_text.logprobs" in fields.include
    max_tokens = fields.max_output_tokens or fields.max_tokens
    request = fields.request(request_id, chat, max_tokens, fields.top_logprobs if scored else None)
    settings = _settings(fields, chat) | {"text": body.get("text")}
    return Exchange(
        (request,), fields.stream, lambda heading: ResponsesEncoder(heading, settings), fields.warnings()
    )


def _settings(fields: ResponsesBody, chat: Chat) -> Json:
    """The part of the request that a response repeats."""
    choice = chat.tool_choice
    return {
        "instructions": fields.instructions,
        "max_output_tokens": fields.max_output_tokens,
        "metadata": fields.metadata,
        "parallel_tool_calls": chat.parallel_calls,
        "temperature": fields.temperature,
        "top_p": fields.top_p,
        "tool_choice": {"type": "function", "name": choice.name} if isinstance(choice, NamedTool) else choice,
        "tools": [
            {
                "type": "function",
                "name": each.name,
                "description": each.description,
                "parameters": None if isinstance(each.parameters, bool) else each.parameters,
                "strict": True,
            }
            for each in chat.tools
        ],
        "store": False,
        "truncation": "disabled",
    }


@dataclass(slots=True)
class _TextItem:
    """A reasoning item or a message, while it grows. Each holds one part."""

    kind: Literal["reasoning_text", "output_text"]
    id: str
    output_index: int
    text: list[str] = field(default_factory=list)
    logprobs: list[Json] = field(default_factory=list)

    def place(self) -> Json:
        return {"item_id": self.id, "output_index": self.output_index, "content_index": 0}

    def part(self) -> Json:
        extras = {"annotations": [], "logprobs": list(self.logprobs)} if self.kind == "output_text" else {}
        return {"type": self.kind, "text": "".join(self.text), **extras}

    def item(self, status: str, content: list[Json]) -> Json:
        common = {"id": self.id, "status": status, "content": content}
        if self.kind == "output_text":
            return {"type": "message", "role": "assistant", **common}
        return {"type": "reasoning", "summary": [], **common}


class ResponsesEncoder:
    def __init__(self, heading: Heading, settings: Json) -> None:
        self._heading = heading
        self._settings = settings
        self._sequence = count()
        self._output: list[Json] = []
        self._open: _TextItem | None = None
        self._unsent_logprobs: list[Json] = []  # scores may come before or after their text
        self._finished: Finished | None = None

    def whole(self, passages: dict[int, Passage]) -> Json:
        for _ in self._events(passages[0]):
            pass
        return self._final()

    def start(self) -> str:
        response = self._response("in_progress")
        kinds = ("response.created", "response.in_progress")
        return "".join(self._sse({"type": kind, "response": response}) for kind in kinds)

    def feed(self, index: int, passage: Passage) -> str:
        return "".join(map(self._sse, self._events(passage)))

    def finish(self) -> str:
        response = self._final()
        return self._sse({"type": f"response.{response['status']}", "response": response})

    def abort(self, error: WholeturnError) -> str:
        # The open item gets no `done` events: on those, SDKs parse its text and raise the wrong error.
        if self._open:
            self._output.append(self._open.item("incomplete", [self._open.part()]))
        code = "rate_limit_exceeded" if error.status == 429 else "server_error"
        response = self._response("failed") | {"error": {"code": code, "message": error.message}}
        event = {"type": "error", "code": error.code, "message": error.message, "param": error.param}
        return self._sse(event) + self._sse({"type": "response.failed", "response": response})

    def _sse(self, event: Json) -> str:
        return named_sse({**event, "sequence_number": next(self._sequence)})

    def _events(self, passage: Passage) -> Iterator[Json]:
        self._unsent_logprobs += token_logprobs(passage.scores)
        if passage.reasoning:
            yield from self._write("reasoning_text", "".join(passage.reasoning))
        if passage.text:
            yield from self._write("output_text", "".join(passage.text))
        for made in passage.calls:
            yield from self._close("completed")
            yield from self._call(made.call)
        if passage.finished:
            self._finished = passage.finished
            yield from self._close("incomplete" if passage.finished.reason == "length" else "completed")

    def _write(self, kind: Literal["reasoning_text", "output_text"], text: str) -> Iterator[Json]:
        item = self._open
        if item is None or item.kind != kind:
            yield from self._close("completed")
            at = len(self._output)
            item = self._open = _TextItem(kind, self._item_id("msg" if kind == "output_text" else "rs"), at)
            yield {
                "type": "response.output_item.added",
                "output_index": at,
                "item": item.item("in_progress", []),
            }
            yield {"type": "response.content_part.added", **item.place(), "part": item.part()}
        item.text.append(text)
        event = {"type": f"response.{kind}.delta", **item.place(), "delta": text}
        if kind == "output_text":
            event["logprobs"], self._unsent_logprobs = self._unsent_logprobs, []
            item.logprobs += event["logprobs"]
        yield event

    def _close(self, status: str) -> Iterator[Json]:
        item, self._open = self._open, None
        if item is None:
            return
        if item.kind == "output_text":
            item.logprobs += self._unsent_logprobs
            self._unsent_logprobs = []
        part = item.part()
        self._output.append(item.item(status, [part]))
        scores = {"logprobs": item.logprobs} if item.kind == "output_text" else {}
        yield {"type": f"response.{item.kind}.done", **item.place(), "text": part["text"], **scores}
        yield {"type": "response.content_part.done", **item.place(), "part": part}
        yield {
            "type": "response.output_item.done",
            "output_index": item.output_index,
            "item": self._output[-1],
        }

    def _call(self, call: ToolCall) -> Iterator[Json]:
        at, item_id = len(self._output), self._item_id("fc")
        begun = {"type": "function_call", "id": item_id, "call_id": call.id, "name": call.name}
        done = begun | {"arguments": call.arguments, "status": "completed"}
        self._output.append(done)
        begun |= {"arguments": "", "status": "in_progress"}
        place = {"item_id": item_id, "output_index": at}
        yield {"type": "response.output_item.added", "output_index": at, "item": begun}
        yield {"type": "response.function_call_arguments.delta", **place, "delta": call.arguments}
        yield {
            "type": "response.function_call_arguments.done",
            **place,
            "name": call.name,
            "arguments": call.arguments,
        }
        yield {"type": "response.output_item.done", "output_index": at, "item": done}

    def _item_id(self, prefix: str) -> str:
        return f"{prefix}_{self._heading.id}_{len(self._output)}"

    def _response(self, status: str) -> Json:
        return {
            "id": f"resp_{self._heading.id}",
            "object": "response",
            "created_at": self._heading.created_s,
            "model": self._heading.model,
            "status": status,
            "output": self._output,
            "error": None,
            "incomplete_details": None,
            "usage": None,
            **self._settings,
            **self._heading.warned(),
        }

    def _final(self) -> Json:
        finished, read = self._finished, self._heading.prompt_tokens
        assert finished is not None
        if finished.reason == "length":
            response = self._response("incomplete") | {"incomplete_details": {"reason": "max_output_tokens"}}
        else:
            response = self._response("completed") | {"completed_at": int(time.time())}
        response["usage"] = {
            "input_tokens": read,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": finished.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": finished.reasoning_tokens},
            "total_tokens": read + finished.completion_tokens,
        }
        return response | closure_field(finished.closure)
