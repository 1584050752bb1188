"""The `input` of a response, read into messages, and its tools into a `ToolRegistry`."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

from pydantic import Field

from wholeturn.core.request import Message, Tool, ToolCall
from wholeturn.protocol.body import Json, Many, WireModel, checked, refusal
from wholeturn.protocol.content import Parts, ResultParts
from wholeturn.protocol.message_list import MessageList
from wholeturn.protocol.tools import (
    TOOL_SEARCH,
    Arguments,
    CallId,
    InputFormat,
    ToolOrigin,
    ToolRegistry,
    custom_tool,
    function_tool,
    left_out,
    text_as_arguments,
)

_SEARCH_DESCRIPTION = "Search for more tools. Those that it finds can be called from then on."
_SEARCH_PARAMETERS = {"type": "object", "properties": {"query": {"type": "string"}}, "required": ["query"]}
_KNOWN_ITEMS = (
    *("message", "function_call", "function_call_output", "custom_tool_call", "custom_tool_call_output"),
    *("tool_search_call", "tool_search_output", "additional_tools", "agent_message"),
)


@dataclass(frozen=True, slots=True)
class OfferedTool:
    """A tool of a request. A deferred one is shown only once a search has found it."""

    origin: ToolOrigin
    tool: Tool
    deferred: bool


class ResponsesTool(WireModel):
    """One entry of `tools`: a function, a custom tool, a namespace or a search."""

    type: str = "function"
    name: str | None = None
    description: str | None = None
    parameters: Any = None
    format: InputFormat = InputFormat()  # of a custom tool
    tools: "Many[ResponsesTool]" = Field(default_factory=list)  # of a namespace
    execution: str = "server"  # of a search
    defer_loading: bool = False

    def offered(self, param: str, hosted: list[str], namespace: str | None = None) -> Iterator[OfferedTool]:
        """The tools that this stands for. The types of those that we cannot offer go into `hosted`."""
        if self.type == "function":
            tool = function_tool(self.name, self.description, self.parameters, param, "parameters")
            yield OfferedTool(ToolOrigin(tool.name, namespace), tool, self.defer_loading)
        elif self.type == "custom":
            tool = custom_tool(self.name, self.description, self.format, param)
            yield OfferedTool(ToolOrigin(tool.name, namespace, "custom"), tool, self.defer_loading)
        elif self.type == "namespace" and namespace is None:
            yield from self._members(param, hosted)
        elif self.type != "tool_search":
            hosted.append(self.type)
        elif self.execution == "client":  # With a hosted search, the model is shown every tool instead.
            description, schema = (
                self.description or _SEARCH_DESCRIPTION,
                self.parameters or _SEARCH_PARAMETERS,
            )
            tool = function_tool(TOOL_SEARCH, description, schema, param, "parameters")
            yield OfferedTool(ToolOrigin(TOOL_SEARCH, kind="search"), tool, False)

    def _members(self, param: str, hosted: list[str]) -> Iterator[OfferedTool]:
        if not self.name:
            raise refusal(f"{param}.name", "is required")
        preface = self.description  # shown once, with the first member
        for at, member in enumerate(self.tools):
            for each in member.offered(f"{param}.tools[{at}]", hosted, self.name):
                description = "\n\n".join(filter(None, (preface, each.tool.description))) or None
                yield replace(each, tool=replace(each.tool, description=description))
                preface = None


class InputItem(WireModel):
    """One entry of `input`, of any type that we read."""

    type: str = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Parts = Field(default_factory=list)
    call_id: CallId = ""
    name: str = ""
    namespace: str | None = None
    arguments: Arguments = ""
    input: Arguments = ""
    output: ResultParts = Field(default_factory=list)
    tools: Many[ResponsesTool] = Field(default_factory=list)


class InputItems:
    """The items of a request, each with the field to name if it is refused."""

    def __init__(self, given: Iterable[tuple[str, Json]], declared: Iterable[ResponsesTool]) -> None:
        self._hosted_tools: list[str] = []
        self._items = [
            (
                param,
                checked(InputItem, item, param) if (item.get("type") or "message") in _KNOWN_ITEMS else item,
            )
            for param, item in given
        ]
        self.registry = self._gather_tools(declared)

    def messages(self, history: MessageList, stored: int) -> list[Message]:
        """The first `stored` items come from earlier responses."""
        hosted_items = []
        for at, (param, item) in enumerate(self._items, -stored):
            history.enter("previous_response_id" if at < 0 else at)
            if isinstance(item, InputItem):
                self._read(item, param, history)
            elif item["type"] == "reasoning":
                history.turn.read_part(item, param)
            else:
                hosted_items.append(str(item["type"]))
        history.warnings += (*left_out("tools", self._hosted_tools), *left_out("input", hosted_items))
        return history.messages()

    def _offered(self, tools: Iterable[ResponsesTool], param: str) -> list[OfferedTool]:
        hosted = self._hosted_tools
        return [each for at, tool in enumerate(tools) for each in tool.offered(f"{param}[{at}]", hosted)]

    def _gather_tools(self, declared: Iterable[ResponsesTool]) -> ToolRegistry:
        offered = self._offered(declared, "tools")
        loaded: dict[object, OfferedTool] = {}  # the latest definition counts
        for param, item in self._items:
            if isinstance(item, InputItem) and item.tools:
                found = item.type == "tool_search_output"
                for each in self._offered(item.tools, f"{param}.tools"):
                    loaded[each.origin.identity] = replace(each, deferred=each.deferred and not found)
        can_search = any(each.origin.kind == "search" for each in (*offered, *loaded.values()))
        shown = [each for each in offered if not (each.deferred and can_search)]
        taken = {each.origin.identity for each in shown}
        shown += (
            each for key, each in loaded.items() if key not in taken and not (each.deferred and can_search)
        )
        registry = ToolRegistry()
        for each in shown:
            registry.add(each.tool, each.origin)
        return registry

    def _read(self, item: InputItem, param: str, history: MessageList) -> None:
        name = self.registry.known_as(ToolOrigin(item.name, item.namespace))
        match item.type, item.role:
            case "message", None:
                raise refusal(f"{param}.role", "is required")
            case "message", "assistant":
                history.turn.read(item.content, f"{param}.content")
            case "message", role:
                said = history.content("user" if role == "user" else "system")
                history.add_content(said.read(item.content, f"{param}.content"))
            case "agent_message", _:  # from another of Codex's agents, such as the one that gave this task
                # Only OpenAI's servers encrypt `encrypted_content`, so here it is plain text.
                parts = (
                    {"text": text} if (text := part.get("encrypted_content")) else part
                    for part in item.content
                )
                history.add(history.content("user").read(parts, f"{param}.content").message())
            case "function_call", _:
                history.turn.calls.append(ToolCall(item.call_id, name, item.arguments))
            case "custom_tool_call", _:
                history.turn.calls.append(ToolCall(item.call_id, name, text_as_arguments(item.input)))
            case "tool_search_call", _:
                name = self.registry.known_as(ToolOrigin(TOOL_SEARCH, kind="search"))
                history.turn.calls.append(ToolCall(item.call_id, name, item.arguments))
            case "function_call_output" | "custom_tool_call_output", _:
                history.add(
                    history.content("tool").read(item.output, f"{param}.output").message(item.call_id)
                )
            case "tool_search_output", _:
                found = [self.registry.known_as(each.origin) for each in self._offered(item.tools, param)]
                result = (
                    f"These tools can now be called: {', '.join(found)}" if found else "No tools were found."
                )
                history.add(Message("tool", result, call_id=item.call_id))
