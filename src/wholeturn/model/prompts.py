"""From a conversation to the tokens of its prompt."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from wholeturn.core.errors import RequestError
from wholeturn.core.request import Chat
from wholeturn.formats.description import Format
from wholeturn.formats.layout import Layout
from wholeturn.model.escaping import Escaper
from wholeturn.model.habits import Habits, learn_habits
from wholeturn.model.history import History
from wholeturn.model.huggingface import HuggingFaceTokenizer
from wholeturn.model.mistral import MistralTokenizer
from wholeturn.model.template import Template

_OURS = ("messages", "tools", "add_generation_prompt")
_CUT_HERE = "\udffe"  # no valid text holds it


class TemplatePrompts:
    def __init__(
        self, tokenizer: HuggingFaceTokenizer, source: str, format: Format, default_kwargs: Mapping[str, Any]
    ) -> None:
        self.template = Template(source, tokenizer.named_tokens)
        self._tokenizer = tokenizer
        self._format = format
        self._default_kwargs = default_kwargs
        vocabulary, spelled = tokenizer.vocabulary, Layout(format, {})
        # Added tokens such as Gemma's <table> are words, not markup, and keep their ids.
        markup = [
            spelling
            for spelling, token in vocabulary.control.items()
            if token in vocabulary.special or spelling in format.markers or spelling in source
        ]
        words = [
            word
            for word in tokenizer.added
            if word not in vocabulary.control and any(word in marker for marker in format.markers)
        ]
        tags = format.reasoning.open + format.reasoning.close if format.reasoning else ()
        self._escaper = Escaper(markup, words, own_reasoning=[tag.strip() for tag in tags])
        self.habits = learn_habits(self.template, spelled)
        self._history = History(spelled, self.habits, self._escaper)

    def encode(self, chat: Chat) -> list[int]:
        if taken := [name for name in _OURS if name in chat.template_kwargs]:
            raise RequestError(f"chat_template_kwargs cannot set {taken[0]!r}", "chat_template_kwargs")
        if chat.continue_final_message:
            *earlier, final = chat.messages
            chat = replace(chat, messages=(*earlier, replace(final, content=final.content + _CUT_HERE)))
        tools = self._history.tools(chat.tools)
        variables = self._escaper.escape(thinking_switches(chat, self._format, self._default_kwargs))
        variables["messages"] = self._history.messages(chat, tools)
        variables["tools"] = tools if tools and self.habits.shows_tools else None
        variables["add_generation_prompt"] = chat.add_generation_prompt and not chat.continue_final_message
        try:
            prompt = self.template.render(variables)
        except Exception as error:  # templates raise anything, RecursionError included
            raise _refusal("The model's chat template", error) from error
        return self._escaper.encode(prompt.partition(_CUT_HERE)[0], self._tokenizer)


class MistralPrompts:
    def __init__(
        self, tokenizer: MistralTokenizer, format: Format, default_kwargs: Mapping[str, Any]
    ) -> None:
        self.habits = Habits(drops_late_system=True, empty_answers=False)
        self._tokenizer = tokenizer
        self._format = format
        self._default_kwargs = default_kwargs
        self._history = History(Layout(format, {}), self.habits, Escaper())

    def encode(self, chat: Chat) -> list[int]:
        tools = self._history.tools(chat.tools)
        effort = thinking_switches(chat, self._format, self._default_kwargs).get("reasoning_effort")
        messages = self._history.messages(chat, tools)
        resume = messages[-1]["role"] == "assistant"
        if resume and not chat.continue_final_message:
            raise RequestError(
                "The last message is the assistant's: add a user message, or set continue_final_message",
                "messages",
            )
        try:
            return self._tokenizer.encode_chat(messages, tools, effort, resume)
        except Exception as error:  # its own types, pydantic's and assertions
            raise _refusal("mistral-common", error) from error


def thinking_switches(chat: Chat, format: Format, defaults: Mapping[str, Any]) -> dict[str, Any]:
    """The template's variables. Families name the same switch three ways, so setting one sets them all."""
    asked = dict(chat.template_kwargs)
    if chat.reasoning_effort is not None:
        asked["reasoning_effort"] = chat.reasoning_effort
    variables = {**defaults, **asked}
    thinking = _wants_thinking(asked)
    thinking = _wants_thinking(defaults) if thinking is None else thinking
    if thinking is not None:
        variables |= {"enable_thinking": thinking, "thinking": thinking}
        if format.reasoning and format.reasoning.only_effort:
            variables["reasoning_effort"] = format.reasoning.only_effort if thinking else "none"
    return variables


def _wants_thinking(variables: Mapping[str, Any]) -> bool | None:
    for name in ("enable_thinking", "thinking"):
        if (switch := variables.get(name)) is not None:
            if not isinstance(switch, int):
                raise RequestError(
                    f"chat_template_kwargs.{name} must be true or false", "chat_template_kwargs"
                )
            return bool(switch)
    effort = variables.get("reasoning_effort")
    return None if effort is None else effort != "none"


def _refusal(who: str, error: Exception) -> RequestError:
    reason = str(error).encode(errors="ignore").decode()[:500] or type(error).__name__
    return RequestError(f"{who} refused this conversation: {reason}", "messages")
