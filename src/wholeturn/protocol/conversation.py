"""The fields that the three chat formats share: the choice of tool, and the reasoning switches."""

from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from wholeturn.core.request import Chat, Message
from wholeturn.protocol.body import Json, Many, WireModel, refusal
from wholeturn.protocol.generation import GenerationFields
from wholeturn.protocol.tools import ToolRegistry, ToolSelector


def _typed(given: object) -> object:
    return {"type": given} if isinstance(given, str) else given


class ThinkingParam(WireModel):
    """Anthropic's switch, which the GLM and DeepSeek APIs also take on chat completions."""

    type: str
    budget_tokens: int | None = Field(default=None, ge=0)
    display: str | None = None


class ReasoningParam(WireModel):
    """OpenAI's field `reasoning`."""

    effort: str | None = None
    summary: str | None = None


class ConversationFields(GenerationFields):
    """The fields of every request that holds a conversation."""

    tool_choice: Annotated[
        ToolSelector, BeforeValidator(_typed, json_schema_input_type=str | ToolSelector)
    ] = ToolSelector(type="auto")
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    documents: Many[Json] = Field(default_factory=list)
    enable_thinking: bool | None = None
    thinking: ThinkingParam | None = None
    reasoning: ReasoningParam = ReasoningParam()
    reasoning_effort: str | None = None
    thinking_token_budget: int | None = Field(default=None, ge=-1)  # -1: no limit
    include_reasoning: bool = True

    def chat(self, messages: Sequence[Message], registry: ToolRegistry) -> Chat:
        tools, choice = self.tool_choice.select(registry)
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
            documents=tuple(self.documents),
        )

    def require_one_choice(self) -> None:
        """For the formats that have no list of choices, and so no place for vLLM's fields about tokens."""
        for name in ("return_token_ids", "return_tokens_as_token_ids", "prompt_logprobs"):
            if (value := getattr(self, name)) is not None and value is not False:
                raise refusal(name, "is not supported here; use /v1/chat/completions")
        if self.n != 1:
            raise refusal("n", "should be 1, since this route's answer holds one choice")

    def _thinks(self) -> bool | None:
        if self.enable_thinking is not None:
            return self.enable_thinking
        if self.thinking:
            return self.thinking.type not in ("disabled", "between_tools")  # both turn it off, as in vLLM
        effort = self.reasoning_effort or self.reasoning.effort
        return effort != "none" if effort else None
