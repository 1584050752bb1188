"""The body of a request to `/v1/messages`."""

from dataclasses import replace
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, Field

from wholeturn.api.encoding import DecodedRequest, Headers
from wholeturn.api.messages.encoder import DisplayOptions, MessagesEncoder
from wholeturn.core.request import Chat, Message, Stopping
from wholeturn.protocol.body import Json, Many, WireModel, checked, refusal
from wholeturn.protocol.constraints import ResponseFormat
from wholeturn.protocol.content import Parts
from wholeturn.protocol.conversation import ConversationFields, ThinkingParam
from wholeturn.protocol.generation import Strings, TokenId, refuse_unsupported
from wholeturn.protocol.message_list import MessageList, is_hosted
from wholeturn.protocol.tools import ToolRegistry, function_tool, left_out

# Claude Code's first system block. It differs in every request, which would defeat the prefix cache.
_BILLING_HEADER = "x-anthropic-billing-header"
_EAGER_BETA = "fine-grained-tool-streaming"


class InputMessage(WireModel):
    """One entry of `messages`."""

    role: Literal["user", "assistant", "system"]
    content: Parts = Field(default_factory=list)

    def add_to(self, history: MessageList, param: str) -> None:
        said = history.read(self.role, self.content, f"{param}.content")
        if said is not history.turn and (said or said.refusals):
            history.add_content(said)


class MessagesTool(WireModel):
    """One entry of `tools`."""

    type: str = "custom"
    name: str | None = None
    description: str | None = None
    input_schema: Any = None
    eager_input_streaming: bool | None = None

    @property
    def hosted(self) -> bool:
        return self.type != "custom" and self.input_schema is None


class OutputConfig(WireModel):
    """The field `output_config`: the answer's schema and the reasoning effort."""

    format: ResponseFormat | None = None
    effort: str | None = None


class MessagesBody(ConversationFields):
    """A request in Anthropic's format."""

    messages: Annotated[Many[InputMessage], Field(min_length=1)]
    system: Parts = Field(default_factory=list)
    tools: Many[MessagesTool] = Field(default_factory=list)
    max_tokens: TokenId | None = None  # 0 fills the prefix cache, and asks for no answer
    stop: Strings = Field(default_factory=list, validation_alias=AliasChoices("stop_sequences", "stop"))
    thinking: ThinkingParam | None = ThinkingParam(type="disabled")  # here, thinking is off until asked for
    output_config: OutputConfig = OutputConfig()
    output_format: ResponseFormat | None = None

    def formats(self) -> dict[str, ResponseFormat | None]:
        ours = {"output_config.format": self.output_config.format, "output_format": self.output_format}
        return super().formats() | ours

    def warnings(self) -> tuple[str, ...]:
        kinds = (block.get("type", "") for turn in self.messages for block in turn.content)
        return (
            *left_out("tools", (each.type for each in self.tools if each.hosted)),
            *left_out("messages", filter(is_hosted, kinds)),
        )

    def prompt(self, history: MessageList) -> Chat:
        system = history.content("system").read(self.system, "system")
        system.texts = [text for text in system.texts if text and not text.startswith(_BILLING_HEADER)]
        if system:
            history.enter("system")
            history.add(system.message())
        for at, turn in enumerate(self.messages):
            history.enter(at)
            turn.add_to(history, f"messages[{at}]")
        messages = history.messages()
        if messages and messages[-1] == Message("assistant"):
            messages.pop()
        if not messages:
            raise refusal("messages", "holds no content")
        registry = ToolRegistry(
            function_tool(each.name, each.description, each.input_schema, f"tools[{at}]", "input_schema")
            for at, each in enumerate(self.tools)
            if not each.hosted
        )
        chat = self.chat(messages, registry)
        # A final assistant message is the beginning of the answer.
        prefilled = messages[-1].role == "assistant" and not messages[-1].calls
        return replace(
            chat,
            reasoning_effort=self.output_config.effort or chat.reasoning_effort,
            include_reasoning=self.include_reasoning,  # omitted thinking still travels, in its signature
            add_generation_prompt=not prefilled,
            continue_final_message=prefilled,
        )


def decode(body: Json, request_id: str, headers: Headers = {}) -> DecodedRequest:  # noqa: B006
    refuse_unsupported(body)
    fields, history = checked(MessagesBody, body), MessageList()
    fields.require_one_choice()
    request = fields.request(request_id, fields.prompt(history), fields.max_tokens)
    if only_warms := fields.max_tokens == 0:
        request = replace(request, max_tokens=1, on_limit="truncate", stopping=Stopping())

    # A tool's own switch outranks the request's, which outranks the server's.
    eager = fields.stream_arguments
    if eager is None and _EAGER_BETA in headers.get("anthropic-beta", ""):
        eager = True
    held = {each.name for each in fields.tools if each.eager_input_streaming is False}
    if eager or any(each.eager_input_streaming for each in fields.tools):
        request = replace(request, policy={**request.policy, "stream_arguments": True})
        if not eager:
            held = {each.name for each in fields.tools if not each.eager_input_streaming}
    omitted = fields.thinking is not None and fields.thinking.display == "omitted"
    encoder = partial(MessagesEncoder, display=DisplayOptions(not only_warms, not omitted))
    warnings = (*fields.warnings(), *history.warnings)
    held_tools = frozenset(filter(None, held))
    return DecodedRequest((request,), fields.stream, encoder, warnings, history.places, held_tools)
