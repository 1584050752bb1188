"""What the three chat formats share: text parts, tools, the choice of tool, and reasoning switches."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from wholeturn.api.body import Many, Wire, refusal, shown
from wholeturn.api.constraints import read_schema
from wholeturn.api.generation import Generation
from wholeturn.core.request import Chat, Message, NamedTool, Tool, ToolCall, ToolChoice

Name = Annotated[str, Field(min_length=1)]


def as_parts(given: object) -> object:
    """Content is a string, a part, or a list of either."""
    parts = [given] if isinstance(given, str | dict) else given
    if not isinstance(parts, list):
        raise ValueError(f"should be a string or a list of parts, not {shown(given)}")
    return [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]


def not_text(kind: str) -> ValueError:
    return ValueError(f"{shown(kind)} content is not supported; this server reads text only")


class Part(Wire):
    type: str
    text: str | None = None
    refusal: str | None = None
    tool_name: str | None = None
    thinking: "Parts | None" = None  # Mistral nests parts here

    @model_validator(mode="after")
    def _is_text(self) -> Self:
        if self.type in ("text", "input_text", "output_text", "reasoning_text", "summary_text"):
            if self.text is None:
                raise ValueError("has no 'text'")
        elif self.type not in ("refusal", "thinking", "tool_reference"):
            raise not_text(self.type)
        return self


Parts = Annotated[Many[Part], BeforeValidator(as_parts, json_schema_input_type=str | list[Part])]
Part.model_rebuild()


def joined(texts: Iterable[str | None]) -> str:
    return "\n".join(filter(None, texts))


def text_of(parts: Iterable[Part]) -> str:
    return joined(part.text or part.refusal or part.tool_name for part in parts)


def _as_json_text(given: object) -> object:
    return given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)


# Left unparsed: an earlier call may have been cut off.
Arguments = Annotated[str, BeforeValidator(_as_json_text)]


def tool(name: str | None, description: str | None, schema: object, param: str, schema_field: str) -> Tool:
    if not name:
        raise refusal(f"{param}.name", "is required")
    return Tool(name, description, None if schema is None else read_schema(schema, f"{param}.{schema_field}"))


def left_out(param: str, kinds: Iterable[str]) -> tuple[str, ...]:
    """One warning for everything in `param` that only its vendor's own servers understand."""
    names = list(dict.fromkeys(kinds))
    if not names:
        return ()
    listed = ", ".join(name[:64] for name in names[:16])
    return (f"{param}: left out, since only function tools are supported: {listed}.",)


class _Function(Wire):
    name: Name


class _AllowedTools(Wire):
    mode: Literal["auto", "required"] = "auto"
    tools: "Many[ToolSelector]" = Field(default_factory=list)


class ToolSelector(_AllowedTools):
    """`tool_choice` in any of its spellings. Chat nests what Responses and Messages write flat."""

    type: str = "function"
    name: Name | None = None
    function: _Function | None = None
    allowed_tools: _AllowedTools | None = None
    disable_parallel_tool_use: bool = False

    @property
    def named(self) -> str | None:
        return self.function.name if self.function else self.name

    def select(self, tools: Sequence[Tool]) -> tuple[Sequence[Tool], ToolChoice]:
        match self.type:
            case "auto" | "none" | "required":
                return tools, self.type
            case "any":
                return tools, "required"
            case "function" | "tool":
                if self.named is None:
                    raise refusal("tool_choice", "should name the function to call")
                return tools, NamedTool(self.named)
            case "allowed_tools":
                allowed = self.allowed_tools or self
                names = {each.named or "" for each in allowed.tools if each.type == "function"}
                if missing := names - {each.name for each in tools}:
                    raise refusal("tool_choice", f"allows {shown(min(missing))}, which is not in tools")
                return [each for each in tools if each.name in names], allowed.mode
        raise refusal(
            "tool_choice", f"should be 'auto', 'none', 'required' or a function, not {shown(self.type)}"
        )


_AllowedTools.model_rebuild()
ToolSelector.model_rebuild()


def _typed(given: object) -> object:
    return {"type": given} if isinstance(given, str) else given


class Thinking(Wire):
    """Anthropic's switch, which the GLM and DeepSeek APIs also take on chat completions."""

    type: str
    budget_tokens: int | None = Field(default=None, ge=0)
    display: str | None = None


class Reasoning(Wire):
    effort: str | None = None


class Conversation(Generation):
    tool_choice: Annotated[
        ToolSelector, BeforeValidator(_typed, json_schema_input_type=str | ToolSelector)
    ] = ToolSelector(type="auto")
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    enable_thinking: bool | None = None
    thinking: Thinking | None = None
    reasoning: Reasoning = Reasoning()
    reasoning_effort: str | None = None
    thinking_token_budget: int | None = Field(default=None, ge=-1)  # -1: no limit
    include_reasoning: bool = True

    def chat(self, messages: Sequence[Message], tools: Sequence[Tool]) -> Chat:
        tools, choice = self.tool_choice.select(tools)
        if choice == "required" and not tools:
            raise refusal("tool_choice", "requires a call, but tools offers no function")
        if self.chat_template_kwargs.get("chat_template") is not None:
            raise refusal("chat_template_kwargs.chat_template", "is not supported; use --chat-template")
        thinks = self._thinks()
        budget = self.thinking_token_budget
        if budget is None and self.thinking:
            budget = self.thinking.budget_tokens
        return Chat(
            messages=tuple(messages),
            tools=tuple(tools),
            tool_choice=choice,
            parallel_calls=self.parallel_tool_calls and not self.tool_choice.disable_parallel_tool_use,
            template_kwargs=({} if thinks is None else {"enable_thinking": thinks})
            | self.chat_template_kwargs,
            reasoning_effort=self.reasoning_effort or self.reasoning.effort,
            thinking_budget_tokens=None if budget == -1 else budget,
            include_reasoning=self.include_reasoning
            and not (self.thinking and self.thinking.display == "omitted"),
        )

    def require_one_choice(self) -> None:
        if self.n != 1:
            raise refusal("n", "should be 1, since this route's answer holds one choice")

    def _thinks(self) -> bool | None:
        if self.enable_thinking is not None:
            return self.enable_thinking
        if self.thinking:
            return self.thinking.type != "disabled"
        effort = self.reasoning_effort or self.reasoning.effort
        return effort != "none" if effort else None


@dataclass(slots=True)
class MessageList:
    """Messages from a flat list of items, where one assistant turn is several items in a row."""

    reasoning: list[str] = field(default_factory=list)
    text: list[str] = field(default_factory=list)
    calls: list[ToolCall] = field(default_factory=list)
    _messages: list[Message] = field(default_factory=list)

    def add(self, message: Message) -> None:
        self._end_turn()
        self._messages.append(message)

    def messages(self) -> list[Message]:
        self._end_turn()
        return self._messages

    def _end_turn(self) -> None:
        if self.reasoning or self.text or self.calls:
            self._messages.append(
                Message("assistant", joined(self.text), joined(self.reasoning), tuple(self.calls))
            )
            self.reasoning, self.text, self.calls = [], [], []
