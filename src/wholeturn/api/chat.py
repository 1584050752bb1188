"""OpenAI's `/v1/chat/completions`, with vLLM's extensions."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from wholeturn.api.body import Json, Many, Wire, checked, refusal
from wholeturn.api.choices import ChoicesEncoder
from wholeturn.api.conversation import Arguments, Conversation, Name, Parts, joined, text_of, tool
from wholeturn.api.encoding import Exchange, Heading, Passage, token_logprobs
from wholeturn.api.generation import Alternatives, Count, refuse_unsupported
from wholeturn.core.request import Message, Request, ToolCall


class CalledFunction(Wire):
    name: str
    arguments: Arguments = ""


class PastCall(Wire):
    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction


class ChatMessage(Wire):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Parts = Field(default_factory=list)
    name: str | None = None
    refusal: str = ""
    reasoning: str = ""
    reasoning_content: str = ""
    tool_calls: Many[PastCall] = Field(default_factory=list)
    tool_call_id: str | None = None
    function_call: Any = None
    audio: Any = None

    def message(self, param: str) -> Message:
        if self.function_call:
            raise refusal(f"{param}.function_call", "is not supported; use tool_calls")
        if self.audio:
            raise refusal(f"{param}.audio", "is not supported; this server reads text only")
        if self.tool_calls and self.role != "assistant":
            raise refusal(f"{param}.tool_calls", "belongs in an assistant message")
        thoughts = joined(text_of(part.thinking) for part in self.content if part.thinking)
        return Message(
            role="system" if self.role == "developer" else self.role,
            content=text_of(self.content) or self.refusal,
            reasoning=self.reasoning or self.reasoning_content or thoughts,
            calls=tuple(
                ToolCall(call.id, call.function.name, call.function.arguments) for call in self.tool_calls
            ),
            call_id=self.tool_call_id,
            name=self.name,
        )


class Function(Wire):
    name: Name
    description: str | None = None
    parameters: Any = None


class ChatTool(Wire):
    type: Literal["function"] = "function"
    function: Function


class ChatBody(Conversation):
    messages: Annotated[Many[ChatMessage], Field(min_length=1)]
    tools: Many[ChatTool] = Field(default_factory=list)
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool = False
    echo: bool = False

    def decoded(self, request_id: str) -> Request:
        if self.echo:
            raise refusal("echo", "is supported on /v1/completions only")
        if self.add_special_tokens:
            raise refusal("add_special_tokens", "is not supported here; the chat template adds them")
        if self.continue_final_message and self.add_generation_prompt:
            raise refusal("continue_final_message", "cannot be combined with add_generation_prompt")
        if self.top_logprobs and not self.logprobs:
            raise refusal("top_logprobs", "needs logprobs: true")
        messages = [each.message(f"messages[{at}]") for at, each in enumerate(self.messages)]
        tools = [
            tool(each.name, each.description, each.parameters, f"tools[{at}].function", "parameters")
            for at, each in enumerate(offered.function for offered in self.tools)
        ]
        chat = replace(
            self.chat(messages, tools),
            add_generation_prompt=self.add_generation_prompt is not False and not self.continue_final_message,
            continue_final_message=self.continue_final_message,
        )
        max_tokens = self.max_completion_tokens or self.max_tokens
        return self.request(request_id, chat, max_tokens, self.top_logprobs if self.logprobs else None)


def decode(body: Json, request_id: str) -> Request:
    """The request that a chat completion's body asks for. Raises `RequestError`."""
    return exchange(body, request_id).requests[0]


def exchange(body: Json, request_id: str) -> Exchange:
    refuse_unsupported(body)
    fields = checked(ChatBody, body)
    usage, scored = fields.stream_options.include_usage, fields.logprobs
    return Exchange(
        (fields.decoded(request_id),),
        fields.stream,
        lambda heading: ChatEncoder(heading, usage, scored),
        fields.warnings(),
    )


class ChatEncoder(ChoicesEncoder):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    nothing: ClassVar[Json] = {"delta": {}}

    def __init__(self, heading: Heading, include_usage: bool, scored: bool) -> None:
        super().__init__(heading, include_usage)
        self._scored = scored

    def opening(self, index: int) -> Json:
        return {"delta": {"role": "assistant", "content": ""}}

    def deltas(self, index: int, passage: Passage) -> Iterator[Json]:
        deltas: list[Json] = []
        if passage.reasoning:
            deltas.append({"delta": _reasoning(passage)})
        if passage.text:
            deltas.append({"delta": {"content": "".join(passage.text)}})
        for made in passage.calls:
            deltas.append({"delta": {"tool_calls": [{"index": made.index, **_call(made.call)}]}})
        if passage.scores:
            deltas = deltas or [{"delta": {}}]
            deltas[-1]["logprobs"] = _logprobs(passage)
        return iter(deltas)

    def content(self, index: int, passage: Passage) -> Json:
        text = "".join(passage.text)
        message: Json = {"role": "assistant", "content": text, "refusal": None, **_reasoning(passage)}
        if passage.calls:
            message |= {"content": text or None, "tool_calls": [_call(made.call) for made in passage.calls]}
        return {"message": message, "logprobs": _logprobs(passage) if self._scored else None}


def _reasoning(passage: Passage) -> Json:
    # vLLM's name, and DeepSeek's. Clients read one or the other.
    text = "".join(passage.reasoning) or None
    return {"reasoning": text, "reasoning_content": text}


def _call(call: ToolCall) -> Json:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _logprobs(passage: Passage) -> Json:
    return {"content": token_logprobs(passage.scores), "refusal": None}
