"""A conversation, in the form that one template wants."""

import json
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count
from typing import Any

from pydantic_core import from_json

from wholeturn.core.request import Chat, Message, Tool, ToolCall
from wholeturn.formats.ids import past_call_id
from wholeturn.formats.layout import Layout
from wholeturn.model.escaping import Escaper
from wholeturn.model.habits import Habits, with_reasoning

_LIST_NOTE = "You can call the tools listed here:\n<tools>{}</tools>\n\n"
_FORM_NOTE = "To call a tool, reply in this form, with the tool's name and your own arguments:\n{}"
_EXAMPLE = ToolCall("", "tool_name", '{"argument": "value"}')


class History:
    def __init__(self, spelled: Layout, habits: Habits, escaper: Escaper) -> None:
        self._spelled = spelled
        self._habits = habits
        self._escaper = escaper

    def tools(self, tools: Sequence[Tool]) -> list[dict[str, Any]]:
        """Templates assume a description and an object of properties, so both are always there."""
        described = []
        for tool in tools:
            schema = dict(tool.parameters) if not isinstance(tool.parameters, bool | None) else {}
            schema.setdefault("type", "object")
            schema.setdefault("properties", {})
            function = {"name": tool.name, "description": tool.description or "", "parameters": schema}
            described.append({"type": "function", "function": self._escaper.escape(function)})
        return described

    def messages(self, chat: Chat, tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
        history = list(self._with_own_ids(self._with_known_roles(chat.messages)))
        if not self._habits.many_calls:
            history = list(_one_call_each(history))
        messages = [self._message(message) for message in history]
        explained = self._habits.shows_tools and not self._spelled.format.taught
        if tools and not explained and chat.tool_choice != "none":
            messages = self._with_tools_note(messages, tools)
        if not self._habits.shows_results:
            messages = _results_as_user_text(messages)
        return messages

    def _with_known_roles(self, messages: Sequence[Message]) -> list[Message]:
        """Agents put system messages anywhere, and send back the empty answer of a withheld call."""
        habits = self._habits
        kept = list(messages[:1])
        for message in messages[1:]:
            if message.role == kept[-1].role == "system" and not habits.many_system:
                kept[-1] = replace(kept[-1], content=f"{kept[-1].content}\n\n{message.content}")
            elif message.role == "system" and habits.drops_late_system and kept[-1].role != "system":
                kept.append(replace(message, role="user"))
            elif message.role != "assistant" or message.content or message.calls or habits.empty_answers:
                kept.append(message)
        return kept

    def _with_own_ids(self, messages: Sequence[Message]) -> Iterator[Message]:
        """Give calls ids that the template accepts, and each result its call's id and name."""
        format, numbers = self._spelled.format, count()
        by_given_id: dict[str | None, deque[ToolCall]] = {}  # some clients give several calls one id
        unanswered: dict[str, ToolCall] = {}
        for message in messages:
            if message.calls:
                unanswered = {}
                by_given_id.update((given.id, deque()) for given in message.calls)
                for given in message.calls:
                    usable_id = "" if by_given_id[given.id] else given.id
                    call = replace(given, id=past_call_id(format, usable_id, given.name, next(numbers)))
                    by_given_id[given.id].append(call)
                    unanswered[call.id] = call
                yield replace(message, calls=tuple(unanswered.values()))
            elif message.role == "tool":
                if same_id := by_given_id.get(message.call_id):
                    call = same_id[0]
                    same_id.rotate(-1)
                else:
                    stray_id = past_call_id(format, message.call_id or "", message.name or "", 0)
                    call = next(iter(unanswered.values()), ToolCall(stray_id, "", ""))
                unanswered.pop(call.id, None)
                yield replace(message, call_id=call.id, name=call.name or message.name)
            else:
                yield message

    def _message(self, message: Message) -> dict[str, Any]:
        escape, habits = self._escaper.escape, self._habits
        content = (
            self._escaper.escape_answer(message.content)
            if message.role == "assistant"
            else escape(message.content)
        )
        plain: dict[str, Any] = {"role": message.role, "content": content}
        if message.name:
            plain["name"] = escape(message.name)
        if message.role == "tool":
            plain["tool_call_id"] = escape(message.call_id)
        calls = [
            (escape(call.id), escape(call.name), escape(_parse(call.arguments))) for call in message.calls
        ]
        if calls and habits.arguments is None:
            plain["content"] += self._spelled.spell_calls(
                [ToolCall(i, name, _dump(a)) for i, name, a in calls]
            )
        elif calls:
            encode = _dump if habits.arguments == "string" else dict
            plain["tool_calls"] = [
                {"id": id, "type": "function", "function": {"name": name, "arguments": encode(arguments)}}
                for id, name, arguments in calls
            ]
        return (
            with_reasoning(plain, escape(message.reasoning), habits.reasoning) if message.reasoning else plain
        )

    def _with_tools_note(
        self, messages: list[dict[str, Any]], tools: list[dict[str, Any]]
    ) -> list[dict[str, Any]]:
        note = _FORM_NOTE.format(self._spelled.spell_calls([_EXAMPLE]))
        if not self._habits.shows_tools:
            note = _LIST_NOTE.format(_dump([tool["function"] for tool in tools])) + note
        first, *rest = messages
        if first["role"] == "system":
            return [first | {"content": f"{first['content']}\n\n{note}"}, *rest]
        if self._habits.takes_system:
            return [{"role": "system", "content": note}, *messages]
        return [first | {"content": f"{note}\n\n{first['content']}"}, *rest]


def _parse(arguments: str) -> dict[str, Any]:
    """Arguments that were cut off keep what they hold. The result that follows tells the model the rest."""
    try:
        parsed = from_json(arguments, allow_partial="trailing-strings")
    except ValueError:
        return {}
    return parsed if isinstance(parsed, dict) else {}


def _dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _one_call_each(messages: list[Message]) -> Iterator[Message]:
    """Split a message of several calls, and put each result after its own call."""
    position = 0
    while position < len(messages):
        message, position = messages[position], position + 1
        if len(message.calls) < 2:
            yield message
            continue
        results: dict[str | None, list[Message]] = {}
        while position < len(messages) and messages[position].role == "tool":
            results.setdefault(messages[position].call_id, []).append(messages[position])
            position += 1
        for number, call in enumerate(message.calls):
            yield replace(message if number == 0 else Message("assistant"), calls=(call,))
            yield from results.pop(call.id, ())
        yield from (result for unmatched in results.values() for result in unmatched)


def _results_as_user_text(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Results share one user message with what follows them, since some templates want roles to alternate."""
    merged: list[dict[str, Any]] = []
    after_result = False
    for message in messages:
        is_result = message["role"] == "tool"
        if is_result:
            message = {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
        if after_result and message["role"] == "user":
            merged[-1]["content"] += "\n" + message["content"]
        else:
            merged.append(message)
        after_result = is_result
    return merged
