"""The body of a chat completion, with vLLM's extensions."""

from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from wholeturn.core.request import Request, ToolCall
from wholeturn.protocol.body import Json, Many, WireModel, checked, refusal
from wholeturn.protocol.content import Parts, all_text, as_result
from wholeturn.protocol.conversation import ConversationFields
from wholeturn.protocol.generation import Alternatives, Count, refuse_unsupported
from wholeturn.protocol.message_list import MessageList
from wholeturn.protocol.tools import (
    Arguments,
    CallId,
    InputFormat,
    Name,
    ToolOrigin,
    ToolRegistry,
    custom_tool,
    function_tool,
    left_out,
    text_as_arguments,
)

_CALL_PARTS = ("tool_use", "tool_call", "function_call")
_EMPTY_TABLE = BeforeValidator(lambda given: [] if given == {} else given)  # how Lua writes an empty list


class FunctionCall(WireModel):
    """The name and arguments of an earlier call."""

    name: str = ""
    arguments: Arguments = ""
    input: Arguments = ""  # of a custom tool


class PastCall(FunctionCall):
    """A call in the history. Some clients write the function's name and arguments beside the id."""

    id: CallId = ""
    function: FunctionCall | None = None
    custom: FunctionCall | None = None

    def call(self) -> ToolCall:
        if self.custom:
            return ToolCall(self.id, self.custom.name, text_as_arguments(self.custom.input))
        called = self.function or self
        return ToolCall(self.id, called.name, called.arguments)


class ChatMessage(WireModel):
    """One entry of `messages`."""

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Parts = Field(default_factory=list)
    name: str | None = None
    refusal: str = ""
    reasoning: Any = None
    reasoning_content: Any = None
    tool_calls: Annotated[Many[PastCall], _EMPTY_TABLE] = Field(default_factory=list)
    tool_call_id: CallId | None = None
    function_call: FunctionCall | None = (
        None  # the older spelling of one call, which the role `function` answers
    )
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


class FunctionDefinition(WireModel):
    """The definition of a function or of a custom tool."""

    name: Name
    description: str | None = None
    parameters: Any = None
    format: InputFormat = InputFormat()  # of a custom tool


class ChatTool(WireModel):
    """One entry of `tools`."""

    type: str = "function"
    function: FunctionDefinition | None = None
    custom: FunctionDefinition | None = None

    @property
    def hosted(self) -> bool:
        return self.type not in ("function", "custom") and self.function is None

    def add_to(self, registry: ToolRegistry, param: str) -> None:
        kind: Literal["function", "custom"] = "custom" if self.type == "custom" else "function"
        param = f"{param}.{kind}"
        if (given := self.custom if kind == "custom" else self.function) is None:
            raise refusal(param, "is required")
        if kind == "custom":
            tool = custom_tool(given.name, given.description, given.format, param)
        else:
            tool = function_tool(given.name, given.description, given.parameters, param, "parameters")
        registry.add(tool, ToolOrigin(given.name, kind=kind))


class ChatBody(ConversationFields):
    """The fields of a chat completion."""

    messages: Annotated[Many[ChatMessage], Field(min_length=1)]
    tools: Annotated[Many[ChatTool], _EMPTY_TABLE] = Field(default_factory=list)
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool = False
    echo: bool = False

    def decoded(self, request_id: str, registry: ToolRegistry, history: MessageList) -> Request:
        if self.echo:
            raise refusal("echo", "is supported on /v1/completions only")
        if self.add_special_tokens:
            raise refusal("add_special_tokens", "is not supported here; the chat template adds them")
        if self.continue_final_message and self.add_generation_prompt:
            raise refusal("continue_final_message", "cannot be combined with add_generation_prompt")
        if self.top_logprobs and not self.logprobs:
            raise refusal("top_logprobs", "needs logprobs: true")
        for at, each in enumerate(self.messages):
            history.enter(at)
            each.add_to(history, f"messages[{at}]")
        chat = replace(
            self.chat(history.messages(), registry),
            add_generation_prompt=self.add_generation_prompt is not False and not self.continue_final_message,
            continue_final_message=self.continue_final_message,
        )
        max_tokens = self.max_completion_tokens or self.max_tokens
        return self.request(request_id, chat, max_tokens, self.top_logprobs if self.logprobs else None)


@dataclass(frozen=True, slots=True)
class ChatRequest:
    """A chat completion's body once it has been read, with what is needed to write its answer."""

    request: Request
    fields: ChatBody
    registry: ToolRegistry
    warnings: tuple[str, ...]
    places: list[Json]


def read(body: Json, request_id: str) -> ChatRequest:
    """Raises `RequestError` if the body cannot be served as written."""
    refuse_unsupported(body)
    fields = checked(ChatBody, body)
    registry, history = ToolRegistry(), MessageList()
    for at, offered in enumerate(fields.tools):
        if not offered.hosted:
            offered.add_to(registry, f"tools[{at}]")
    request = fields.decoded(request_id, registry, history)
    hosted = left_out("tools", (each.type for each in fields.tools if each.hosted))
    return ChatRequest(
        request, fields, registry, (*fields.warnings(), *hosted, *history.warnings), history.places
    )


def decode(body: Json, request_id: str) -> Request:
    return read(body, request_id).request
