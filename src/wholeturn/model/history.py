"""A conversation, in the form that one template wants."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

from pydantic_core import from_json

from wholeturn.conversation.capabilities import TemplateCapabilities
from wholeturn.conversation.passes import mended
from wholeturn.conversation.results import with_results_in_place
from wholeturn.core.request import IMAGE_MARK, Chat, ImageInput, Message, Tool, ToolCall
from wholeturn.formats.ids import past_call_id
from wholeturn.formats.layout import Layout
from wholeturn.model.escaping import Escaper
from wholeturn.model.template import with_parts, with_reasoning
from wholeturn.model.tool_schemas import SchemaInliner
from wholeturn.schema.read.document import without_dangling

CUT_HERE = "\udffe"  # ends a message that the model is to continue; no valid text holds it

_LIST_NOTE = "You can call the tools listed here:\n<tools>{}</tools>\n\n"
_FORM_NOTE = "To call a tool, reply in this form, with the tool's name and your own arguments:\n{}"
_EXAMPLE = ToolCall("", "tool_name", '{"argument": "value"}')
_LONE_SURROGATE = re.compile(r"(\\\\|\\ud[89ab]..\\ud[c-f]..)|\\ud[89a-f][0-9a-f]{2}", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Arrangement:
    """A conversation as the variables of a template, and what was changed to make it so."""

    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]]  # for the template, if it shows them
    images: tuple[ImageInput, ...]
    warnings: tuple[str, ...]


class History:
    """Turns conversations into arrangements for one template."""

    def __init__(
        self,
        text_layout: Layout,
        capabilities: TemplateCapabilities,
        escaper: Escaper,
        inliner: SchemaInliner | None = None,
    ) -> None:
        """`text_layout` spells its markers out. `inliner` is for a template that hides parts of a schema."""
        self._text_layout = text_layout
        self._capabilities = capabilities
        self._escaper = escaper
        self._inliner = inliner

    def arrangements(self, chat: Chat) -> Iterator[Arrangement]:
        """The conversation as it was sent, then in ever plainer forms, for a template that refuses it."""
        format, numbers = self._text_layout.format, count()
        answering = chat.add_generation_prompt and not chat.continue_final_message
        common: list[str] = []
        tools = [self._tool(tool, common) for tool in chat.tools]
        paired = with_results_in_place(
            chat.messages, lambda id, name: past_call_id(format, id, name, next(numbers)), answering, common
        )
        if chat.continue_final_message:
            paired[-1] = replace(paired[-1], content=paired[-1].content + CUT_HERE)
        own = self._capabilities
        if not (tools or own.calls_without_tools):
            own = replace(own, arguments=None)
        for capabilities in (own, *own.fallbacks()):
            warnings = list(common)
            if (capabilities.arguments, capabilities.shows_results) != (own.arguments, own.shows_results):
                warnings.append(
                    "The model's template refused this history, so its calls are shown as plain text."
                )
            ordered = mended(
                paired, capabilities if answering else replace(capabilities, answers_again=True), warnings
            )
            messages = [self._message(message, capabilities) for message in ordered]
            if tools and chat.tool_choice != "none" and (format.taught or not capabilities.shows_tools):
                messages = self._with_tools_note(messages, tools, capabilities)
            yield Arrangement(
                [with_parts(message, capabilities.parts_only) for message in messages],
                tools if capabilities.shows_tools else [],
                tuple(image for message in ordered for image in message.images),
                tuple(dict.fromkeys(warnings)),
            )

    def _tool(self, tool: Tool, warnings: list[str]) -> dict[str, Any]:
        """Templates assume a description and an object of properties, so both are always there."""
        schema, dangling = without_dangling(
            dict(tool.parameters) if not isinstance(tool.parameters, bool | None) else {}
        )
        if dangling:
            warnings.append(
                f"The tool {tool.name!r} refers to {dangling[0][:200]!r}, which is not there, "
                "so any value is allowed in its place."
            )
        description = tool.description or ""
        if self._inliner:
            schema, note = self._inliner.rewrite(schema)
            description = f"{description} {note}".strip() if note else description
        schema.setdefault("type", "object")
        schema.setdefault("properties", {})
        function = {"name": tool.name, "description": description, "parameters": schema}
        return {"type": "function", "function": self._escaper.escape(function)}

    def _message(self, message: Message, capabilities: TemplateCapabilities) -> dict[str, Any]:
        escape = self._escaper.escape
        plain: dict[str, Any] = {"role": message.role, "content": self._content(message, capabilities)}
        if message.name:
            plain["name"] = escape(message.name)
        if message.role == "tool":
            plain["tool_call_id"] = escape(message.call_id)
        calls = [
            (escape(call.id), escape(call.name), escape(_parse(call.arguments))) for call in message.calls
        ]
        if calls and capabilities.arguments is None:
            plain["content"] += self._text_layout.spell_calls(
                [ToolCall(i, name, _dump(a)) for i, name, a in calls]
            )
        elif calls:
            encode = _dump if capabilities.arguments == "string" else dict
            plain["tool_calls"] = [
                {"id": id, "type": "function", "function": {"name": name, "arguments": encode(arguments)}}
                for id, name, arguments in calls
            ]
        if message.reasoning:
            return with_reasoning(plain, escape(message.reasoning), capabilities.reasoning)
        return plain

    def _content(self, message: Message, capabilities: TemplateCapabilities) -> str:
        if message.role == "assistant" and not message.reasoning:
            return self._escaper.escape_answer(message.content, continued=message.content.endswith(CUT_HERE))
        content: str = self._escaper.escape(message.content)
        # Few templates take parts in a result, so an image is written there as it would be elsewhere.
        return content.replace(IMAGE_MARK, capabilities.image or "") if message.role == "tool" else content

    def _with_tools_note(
        self, messages: list[dict[str, Any]], tools: list[dict[str, Any]], capabilities: TemplateCapabilities
    ) -> list[dict[str, Any]]:
        note = _FORM_NOTE.format(self._text_layout.spell_calls([_EXAMPLE]))
        if not capabilities.shows_tools:
            note = _LIST_NOTE.format(_dump([tool["function"] for tool in tools])) + note
        first, *rest = messages
        if first["role"] == "system":
            return [first | {"content": f"{first['content']}\n\n{note}"}, *rest]
        if capabilities.takes_system:
            return [{"role": "system", "content": note}, *messages]
        return [first | {"content": f"{note}\n\n{first['content']}"}, *rest]


def _parse(arguments: str) -> dict[str, Any]:
    """Arguments that were cut off keep what they hold. The result that follows tells the model the rest."""
    whole = _LONE_SURROGATE.sub(lambda found: found[1] or "\ufffd", arguments)
    parsed: Any = arguments.strip()
    try:
        parsed = from_json(whole)
    except ValueError as error:
        # At any other fault, a partial reading would drop the rest without a word.
        if str(error).startswith("EOF"):
            with suppress(ValueError):
                parsed = from_json(whole, allow_partial="trailing-strings")
    else:
        if isinstance(parsed, str):  # encoded twice
            return _parse(parsed)
    return parsed if isinstance(parsed, dict) else {"arguments": parsed} if parsed else {}


def _dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
