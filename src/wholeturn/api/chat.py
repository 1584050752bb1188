"""OpenAI's `/v1/chat/completions`, with vLLM's extensions."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, model_validator

from wholeturn.api.body import Json, Many, Wire, checked, refusal
from wholeturn.api.choices import ChoicesEncoder
from wholeturn.api.content import Parts, all_text, as_result
from wholeturn.api.conversation import Conversation
from wholeturn.api.encoding import Exchange, Heading, Passage, Run, token_logprobs
from wholeturn.api.generation import Alternatives, Count, refuse_unsupported
from wholeturn.api.message_list import MessageList
from wholeturn.api.tools import (
    Arguments,
    CallId,
    InputFormat,
    Name,
    Origin,
    Toolbox,
    custom_tool,
    function_tool,
    left_out,
    text_as_arguments,
    text_of_arguments,
)
from wholeturn.core.events import CallBegun, CallMade
from wholeturn.core.request import Request, ToolCall

_CALL_PARTS = ("tool_use", "tool_call", "function_call")
_EMPTY_TABLE = BeforeValidator(lambda given: [] if given == {} else given)  # how Lua writes an empty list


class Called(Wire):
    name: str = ""
    arguments: Arguments = ""
    input: Arguments = ""  # of a custom tool


class PastCall(Called):
    """Some clients write the function's name and arguments beside the id."""

    id: CallId = ""
    function: Called | None = None
    custom: Called | None = None

    def call(self) -> ToolCall:
        if self.custom:
            return ToolCall(self.id, self.custom.name, text_as_arguments(self.custom.input))
        called = self.function or self
        return ToolCall(self.id, called.name, called.arguments)


class ChatMessage(Wire):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Parts = Field(default_factory=list)
    name: str | None = None
    refusal: str = ""
    reasoning: Any = None
    reasoning_content: Any = None
    tool_calls: Annotated[Many[PastCall], _EMPTY_TABLE] = Field(default_factory=list)
    tool_call_id: CallId | None = None
    function_call: Called | None = None  # the older spelling of one call, which the role `function` answers
    audio: Any = None

    @model_validator(mode="before")
    @classmethod
    def _take_any_result(cls, given: object) -> object:
        if isinstance(given, dict) and not isinstance(content := given.get("content"), str):
            return (
                given | {"content": as_result(content)}
                if given.get("role") in ("tool", "function")
                else given
            )
        return given

    def add_to(self, history: MessageList, param: str) -> None:
        if self.audio:
            raise refusal(f"{param}.audio", "is not supported; this server reads text and images")
        if self.tool_calls and self.role != "assistant":
            raise refusal(f"{param}.tool_calls", "belongs in an assistant message")
        role = "system" if self.role == "developer" else "tool" if self.role == "function" else self.role
        # LangChain leaves a copy of each call among the parts.
        parts = [part for part in self.content if not (self.tool_calls and part.get("type") in _CALL_PARTS)]
        said = history.read(role, parts, f"{param}.content")
        if not said and not said.refusals and any(part.get("type") == "tool_result" for part in parts):
            return
        if not any(said.texts):
            said.texts = [self.refusal]
        if role == "assistant":
            if reasoning := self.reasoning or self.reasoning_content:
                said.thoughts = [all_text(reasoning)]
            said.calls += (each.call() for each in self.tool_calls)
            if not said.calls and self.function_call and self.function_call.name:
                said.calls = [ToolCall("", self.function_call.name, self.function_call.arguments)]
        history.add_content(said, self.tool_call_id, self.name)


class Function(Wire):
    name: Name
    description: str | None = None
    parameters: Any = None
    format: InputFormat = InputFormat()  # of a custom tool


class ChatTool(Wire):
    type: str = "function"
    function: Function | None = None
    custom: Function | None = None

    @property
    def hosted(self) -> bool:
        return self.type not in ("function", "custom") and self.function is None

    def add_to(self, toolbox: Toolbox, param: str) -> None:
        kind: Literal["function", "custom"] = "custom" if self.type == "custom" else "function"
        param = f"{param}.{kind}"
        if (given := self.custom if kind == "custom" else self.function) is None:
            raise refusal(param, "is required")
        if kind == "custom":
            tool = custom_tool(given.name, given.description, given.format, param)
        else:
            tool = function_tool(given.name, given.description, given.parameters, param, "parameters")
        toolbox.add(tool, Origin(given.name, kind=kind))


class ChatBody(Conversation):
    messages: Annotated[Many[ChatMessage], Field(min_length=1)]
    tools: Annotated[Many[ChatTool], _EMPTY_TABLE] = Field(default_factory=list)
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool = False
    echo: bool = False

    def decoded(self, request_id: str, toolbox: Toolbox, history: MessageList) -> Request:
        if self.echo:
            raise refusal("echo", "is supported on /v1/completions only")
        if self.add_special_tokens:
            raise refusal("add_special_tokens", "is not supported here; the chat template adds them")
        if self.continue_final_message and self.add_generation_prompt:
            raise refusal("continue_final_message", "cannot be combined with add_generation_prompt")
        if self.top_logprobs and not self.logprobs:
            raise refusal("top_logprobs", "needs logprobs: true")
        for at, each in enumerate(self.messages):
            each.add_to(history, f"messages[{at}]")
        chat = replace(
            self.chat(history.messages(), toolbox),
            add_generation_prompt=self.add_generation_prompt is not False and not self.continue_final_message,
            continue_final_message=self.continue_final_message,
        )
        max_tokens = self.max_completion_tokens or self.max_tokens
        return self.request(request_id, chat, max_tokens, self.top_logprobs if self.logprobs else None)


def decode(body: Json, request_id: str) -> Request:
    """The request that a chat completion's body asks for. Raises `RequestError`."""
    return replace(exchange(body, request_id).requests[0], streamed=True)  # its caller may read as it comes


def exchange(body: Json, request_id: str) -> Exchange:
    refuse_unsupported(body)
    fields = checked(ChatBody, body)
    toolbox, history = Toolbox(), MessageList()
    for at, offered in enumerate(fields.tools):
        if not offered.hosted:
            offered.add_to(toolbox, f"tools[{at}]")
    request = fields.decoded(request_id, toolbox, history)
    hosted = left_out("tools", (each.type for each in fields.tools if each.hosted))
    usage, scored = fields.stream_options.include_usage, fields.logprobs
    return Exchange(
        (request,),
        fields.stream,
        lambda heading: ChatEncoder(heading, usage, scored, toolbox),
        (*fields.warnings(), *hosted, *history.warnings),
    )


@dataclass(slots=True)
class _Collected:
    """One choice of a whole response."""

    reasoning: list[str] = field(default_factory=list)
    text: list[str] = field(default_factory=list)
    calls: list[tuple[Json, list[str]]] = field(default_factory=list)  # each with its later arguments
    logprobs: list[object] = field(default_factory=list)


class ChatEncoder(ChoicesEncoder):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    nothing: ClassVar[Json] = {"delta": {}}

    def __init__(self, heading: Heading, include_usage: bool, scored: bool, toolbox: Toolbox) -> None:
        super().__init__(heading, include_usage, heading.choices)
        self._scored = scored
        self._toolbox = toolbox
        self._streaming: dict[int, int] = {}  # by choice, the call whose arguments are going out
        self._collected = [_Collected() for _ in range(0 if heading.stream else heading.choices)]

    def opening(self, index: int) -> Json:
        return {"delta": {"role": "assistant", "content": ""}}

    def deltas(self, index: int, passage: Passage) -> list[Json]:
        deltas: list[Json] = [
            {"delta": delta} for part in passage.parts if (delta := self._delta(index, part))
        ]
        if passage.scores:
            deltas = deltas or [{"delta": {}}]
            deltas[-1]["logprobs"] = {"content": token_logprobs(passage.scores), "refusal": None}
        return deltas

    def collect(self, index: int, deltas: Iterable[Json]) -> None:
        collected = self._collected[index]
        for each in deltas:
            match each["delta"]:
                case {"content": text}:
                    collected.text.append(text)
                case {"reasoning": text}:
                    collected.reasoning.append(text)
                case {"tool_calls": [call]} if "id" in call:
                    del call["index"]
                    collected.calls.append((call, []))
                case {"tool_calls": [{"function": {"arguments": text}}]}:
                    collected.calls[-1][1].append(text)
            if "logprobs" in each:
                collected.logprobs += each["logprobs"]["content"]

    def content(self, index: int) -> Json:
        collected = self._collected[index]
        text, reasoning = "".join(collected.text), "".join(collected.reasoning)
        message: Json = {
            "role": "assistant",
            "content": text,
            "refusal": None,
            **_reasoning(reasoning or None),
        }
        for call, arguments in collected.calls:
            if arguments:
                call["function"]["arguments"] = "".join(arguments)
        if collected.calls:
            message |= {"content": text or None, "tool_calls": [call for call, _ in collected.calls]}
        logprobs = {"content": collected.logprobs, "refusal": None} if self._scored else None
        return {"message": message, "logprobs": logprobs}

    def _delta(self, index: int, part: Run | CallBegun | CallMade) -> Json | None:
        if isinstance(part, Run):
            text = "".join(part.texts)
            if part.kind != "arguments":
                return {"content": text} if part.kind == "text" else _reasoning(text)
            if index not in self._streaming:
                return None
            return {"tool_calls": [{"index": self._streaming[index], "function": {"arguments": text}}]}
        streamed = self._streaming.pop(index, None)
        if isinstance(part, CallMade):
            return None if streamed == part.index else self._call(part.index, part.call)
        if self._toolbox.origin(part.name).kind == "custom":
            return None  # Half of a free text would still run, so it is sent only when it is whole.
        self._streaming[index] = part.index
        return self._call(part.index, ToolCall(part.id, part.name, ""))

    def _call(self, number: int, call: ToolCall) -> Json:
        if (kind := self._toolbox.origin(call.name).kind) == "custom":
            called = {"name": call.name, "input": text_of_arguments(call.arguments)}
        else:
            called = {"name": call.name, "arguments": call.arguments}
        return {"tool_calls": [{"index": number, "id": call.id, "type": kind, kind: called}]}


def _reasoning(text: str | None) -> Json:
    # vLLM's name, and DeepSeek's. Clients read one or the other.
    return {"reasoning": text, "reasoning_content": text}
