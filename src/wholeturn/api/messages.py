"""Anthropic's `/v1/messages`."""

import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, BeforeValidator, Field, model_validator

from wholeturn.api.body import Json, Many, Wire, checked, refusal
from wholeturn.api.constraints import ResponseFormat
from wholeturn.api.conversation import (
    Arguments,
    Conversation,
    MessageList,
    Parts,
    Thinking,
    as_parts,
    joined,
    left_out,
    not_text,
    text_of,
    tool,
)
from wholeturn.api.encoding import Exchange, Heading, Passage, closure_field, named_sse
from wholeturn.api.errors import anthropic_error
from wholeturn.api.generation import Strings, refuse_unsupported
from wholeturn.core.errors import WholeturnError
from wholeturn.core.events import Finished
from wholeturn.core.request import Chat, Message, ToolCall

# Claude Code's first system block. It differs in every request, which would defeat the prefix cache.
_BILLING_HEADER = "x-anthropic-billing-header"


def _is_hosted(kind: object) -> bool:
    return isinstance(kind, str) and kind.endswith(("_tool_use", "_tool_result"))


class Block(Wire):
    type: str
    text: str = ""
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Arguments = "{}"
    tool_use_id: str = ""
    content: Parts = Field(default_factory=list)
    is_error: bool = False

    @model_validator(mode="before")
    @classmethod
    def _is_readable(cls, given: object) -> object:
        kind = given.get("type") if isinstance(given, dict) else None
        if _is_hosted(kind):
            return {"type": kind}  # its content has a shape of its own
        known = ("text", "thinking", "redacted_thinking", "tool_use", "tool_result")
        if isinstance(kind, str) and kind not in known:
            raise not_text(kind)
        return given


class InputMessage(Wire):
    role: Literal["user", "assistant", "system"]
    content: Annotated[Many[Block], BeforeValidator(as_parts, json_schema_input_type=str | list[Block])]

    @model_validator(mode="after")
    def _blocks_fit_role(self) -> Self:
        misplaced = "tool_result" if self.role == "assistant" else "tool_use"
        if any(block.type == misplaced for block in self.content):
            raise ValueError(f"a {misplaced} block cannot have the role '{self.role}'")
        return self

    def add_to(self, history: MessageList) -> None:
        texts = [block.text for block in self.content if block.type == "text"]
        for block in self.content:
            if block.type == "thinking" and self.role == "assistant":
                history.reasoning.append(block.thinking)
            elif block.type == "tool_use":
                history.calls.append(ToolCall(block.id, block.name, block.input))
            elif block.type == "tool_result":
                # Chat templates have no flag for a failed call.
                result = ("Error: " if block.is_error else "") + text_of(block.content)
                history.add(Message("tool", result, call_id=block.tool_use_id))
        if self.role == "assistant":
            history.text.append(joined(texts))
        elif texts:
            history.add(Message(self.role, joined(texts)))


class MessagesTool(Wire):
    type: str = "custom"
    name: str | None = None
    description: str | None = None
    input_schema: Any = None

    @property
    def hosted(self) -> bool:
        return self.type != "custom" and self.input_schema is None


class OutputConfig(Wire):
    format: ResponseFormat | None = None
    effort: str | None = None


class MessagesBody(Conversation):
    messages: Annotated[Many[InputMessage], Field(min_length=1)]
    system: Parts = Field(default_factory=list)
    tools: Many[MessagesTool] = Field(default_factory=list)
    stop: Strings = Field(default_factory=list, validation_alias=AliasChoices("stop_sequences", "stop"))
    thinking: Thinking | None = Thinking(type="disabled")  # here, thinking is off until asked for
    output_config: OutputConfig = OutputConfig()
    output_format: ResponseFormat | None = None

    def formats(self) -> dict[str, ResponseFormat | None]:
        ours = {"output_config.format": self.output_config.format, "output_format": self.output_format}
        return super().formats() | ours

    def warnings(self) -> tuple[str, ...]:
        kinds = (block.type for turn in self.messages for block in turn.content)
        return (
            *left_out("tools", (each.type for each in self.tools if each.hosted)),
            *left_out("messages", filter(_is_hosted, kinds)),
        )

    def prompt(self) -> Chat:
        history = MessageList()
        if system := text_of(
            part for part in self.system if not (part.text or "").startswith(_BILLING_HEADER)
        ):
            history.add(Message("system", system))
        for turn in self.messages:
            turn.add_to(history)
        messages = history.messages()
        if messages and messages[-1] == Message("assistant"):
            messages.pop()
        if not messages:
            raise refusal("messages", "holds no content")
        tools = [
            tool(each.name, each.description, each.input_schema, f"tools[{at}]", "input_schema")
            for at, each in enumerate(self.tools)
            if not each.hosted
        ]
        chat = self.chat(messages, tools)
        # A final assistant message is the beginning of the answer.
        prefilled = messages[-1].role == "assistant" and not messages[-1].calls
        return replace(
            chat,
            reasoning_effort=self.output_config.effort or chat.reasoning_effort,
            add_generation_prompt=not prefilled,
            continue_final_message=prefilled,
        )


def exchange(body: Json, request_id: str) -> Exchange:
    refuse_unsupported(body)
    fields = checked(MessagesBody, body)
    fields.require_one_choice()
    request = fields.request(request_id, fields.prompt(), fields.max_tokens)
    return Exchange((request,), fields.stream, MessagesEncoder, fields.warnings())


class MessagesEncoder:
    def __init__(self, heading: Heading) -> None:
        self._heading = heading
        self._id = f"msg_{heading.id}"
        self._index = -1
        self._open: str | None = None
        self._finished: Finished | None = None

    def whole(self, passages: dict[int, Passage]) -> Json:
        passage = passages[0]
        assert passage.finished is not None
        content: list[Json] = []
        if passage.reasoning:
            content.append(
                {"type": "thinking", "thinking": "".join(passage.reasoning), "signature": self._id}
            )
        if passage.text:
            content.append({"type": "text", "text": "".join(passage.text)})
        content += [_tool_use(made.call, json.loads(made.call.arguments)) for made in passage.calls]
        ending = {**_stop(passage.finished), **self._totals(passage.finished)}
        return self._message() | {"content": content} | ending

    def start(self) -> str:
        return named_sse({"type": "message_start", "message": self._message()})

    def feed(self, index: int, passage: Passage) -> str:
        return "".join(map(named_sse, self._events(passage)))

    def finish(self) -> str:
        assert self._finished is not None
        event = {"type": "message_delta", "delta": _stop(self._finished), **self._totals(self._finished)}
        return named_sse(event) + named_sse({"type": "message_stop"})

    def abort(self, error: WholeturnError) -> str:
        return named_sse(anthropic_error(error))

    def _events(self, passage: Passage) -> Iterator[Json]:
        if passage.reasoning:
            if self._open != "thinking":
                yield from self._begin({"type": "thinking", "thinking": "", "signature": ""})
            yield self._delta("thinking_delta", thinking="".join(passage.reasoning))
        if passage.text:
            if self._open != "text":
                yield from self._begin({"type": "text", "text": ""})
            yield self._delta("text_delta", text="".join(passage.text))
        for made in passage.calls:
            yield from self._begin(_tool_use(made.call, {}))
            yield self._delta("input_json_delta", partial_json=made.call.arguments)
            yield from self._close()
        if passage.finished:
            self._finished = passage.finished
            yield from self._close()

    def _begin(self, block: Json) -> Iterator[Json]:
        yield from self._close()
        self._index += 1
        self._open = block["type"]
        yield {"type": "content_block_start", "index": self._index, "content_block": block}

    def _delta(self, kind: str, **fields: str) -> Json:
        return {"type": "content_block_delta", "index": self._index, "delta": {"type": kind, **fields}}

    def _close(self) -> Iterator[Json]:
        if self._open == "thinking":
            # It proves nothing, but clients drop unsigned thinking from the history.
            yield self._delta("signature_delta", signature=self._id)
        if self._open:
            yield {"type": "content_block_stop", "index": self._index}
        self._open = None

    def _message(self) -> Json:
        return {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "model": self._heading.model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": {"input_tokens": self._heading.prompt_tokens, "output_tokens": 0},
            **self._heading.warned(),
        }

    def _totals(self, finished: Finished) -> Json:
        usage = {"input_tokens": self._heading.prompt_tokens, "output_tokens": finished.completion_tokens}
        return {"usage": usage, **closure_field(finished.closure)}


def _tool_use(call: ToolCall, arguments: object) -> Json:
    return {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments}


def _stop(finished: Finished) -> Json:
    sequence = None
    if finished.reason == "tool_calls":
        reason = "tool_use"
    elif finished.reason == "length":
        full = finished.closure is not None and finished.closure.cause == "context"
        reason = "model_context_window_exceeded" if full else "max_tokens"
    elif isinstance(finished.stopped_by, str):
        reason, sequence = "stop_sequence", finished.stopped_by
    else:
        reason = "end_turn"
    return {"stop_reason": reason, "stop_sequence": sequence}
