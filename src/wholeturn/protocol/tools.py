"""Tools as callers offer them, and as the model is shown them.

A model knows only functions with flat names. So a namespace becomes part of its tools' names, and a
custom tool, which takes free text, becomes a function of one string.
"""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, model_validator

from wholeturn.core.request import TEXT_INPUT, Constraint, NamedTool, Tool, ToolChoice
from wholeturn.protocol.body import Many, WireModel, refusal, shown
from wholeturn.protocol.constraints import read_schema

TOOL_SEARCH = "tool_search"
Name = Annotated[str, Field(min_length=1)]


def _as_json_text(given: object) -> object:
    return given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)


# Left unparsed: an earlier call may have been cut off.
Arguments = Annotated[str, BeforeValidator(_as_json_text)]
CallId = Annotated[str, Field(coerce_numbers_to_str=True)]


def text_as_arguments(text: str) -> str:
    return json.dumps({TEXT_INPUT: text}, ensure_ascii=False)


def text_of_arguments(arguments: str) -> str:
    text: str = json.loads(arguments)[TEXT_INPUT]
    return text


class InputFormat(WireModel):
    """What a custom tool's text must be."""

    type: Literal["text", "grammar"] = "text"
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""

    @model_validator(mode="before")
    @classmethod
    def _flatten(cls, given: object) -> object:
        nested = given.get("grammar") if isinstance(given, dict) else None  # as chat writes it
        return {**nested, "type": "grammar"} if isinstance(nested, dict) else given


def function_tool(name: str | None, description: str | None, schema: object, param: str, field: str) -> Tool:
    if not name:
        raise refusal(f"{param}.name", "is required")
    if schema in ([], ""):  # how PHP, Lua and forms write an empty object
        schema = None
    return Tool(name, description, None if schema is None else read_schema(schema, f"{param}.{field}"))


def custom_tool(name: str | None, description: str | None, format: InputFormat, param: str) -> Tool:
    if not name:
        raise refusal(f"{param}.name", "is required")
    grammar, meaning = None, "The tool's whole input, as text."
    if format.type == "grammar":
        is_lark = format.syntax == "lark"
        grammar = Constraint("grammar" if is_lark else "regex", format.definition, f"{param}.format")
        meaning += f" It must match this {'Lark grammar' if is_lark else 'regex'}:\n{format.definition}"
    schema = {
        "type": "object",
        "properties": {TEXT_INPUT: {"type": "string", "description": meaning}},
        "required": [TEXT_INPUT],
        "additionalProperties": False,
    }
    return Tool(name, description, schema, grammar)


def left_out(param: str, kinds: Iterable[str]) -> tuple[str, ...]:
    """One warning for everything in `param` that only its vendor's own servers understand."""
    names = list(dict.fromkeys(kinds))
    if not names:
        return ()
    listed = ", ".join(name[:64] for name in names[:16])
    return (f"{param}: left out, since hosted and built-in tools are not supported: {listed}.",)


@dataclass(frozen=True, slots=True)
class ToolOrigin:
    """A tool as the caller knows it."""

    name: str
    namespace: str | None = None
    kind: Literal["function", "custom", "search"] = "function"

    @property
    def identity(self) -> tuple[str, str | None, bool]:
        return self.name, self.namespace or None, self.kind == "search"

    @property
    def flat_name(self) -> str:
        """Namespaces are joined as vLLM joins them."""
        return f"{self.namespace}__{self.name}" if self.namespace else self.name


class ToolRegistry:
    """A request's tools under the names that the model knows, and the way back."""

    def __init__(self, tools: Iterable[Tool] = ()) -> None:
        self.tools = list(tools)
        self.origins: dict[str, ToolOrigin] = {}
        self._names: dict[tuple[str, str | None, bool], str] = {}
        self._members: dict[str, set[str]] = {}  # of namespaces, by their bare names

    def add(self, tool: Tool, origin: ToolOrigin) -> None:
        name = self._names.get(origin.identity, origin.flat_name)
        while self.origins.setdefault(name, origin).identity != origin.identity:
            name += "_"  # `a__b` beside `b` in the namespace `a`
        self._names[origin.identity] = name
        if origin.namespace:
            self._members.setdefault(origin.name, set()).add(name)
        self.tools.append(Tool(name, tool.description, tool.parameters, tool.grammar))

    def known_as(self, origin: ToolOrigin) -> str:
        """The name that the model knows. A namespace may be left out if only one tool has the bare name."""
        if known := self._names.get(origin.identity):
            return known
        members = (
            () if origin.namespace or origin.name in self.origins else self._members.get(origin.name, ())
        )
        return next(iter(members)) if len(members) == 1 else origin.flat_name

    @property
    def not_functions(self) -> frozenset[str]:
        """The names of the tools whose calls a client does not get as JSON text."""
        return frozenset(name for name, origin in self.origins.items() if origin.kind != "function")

    def origin(self, name: str) -> ToolOrigin:
        return self.origins.get(name) or ToolOrigin(name)


class _Function(WireModel):
    name: Name


class _AllowedTools(WireModel):
    mode: Literal["auto", "required"] = "auto"
    tools: "Many[ToolSelector]" = Field(default_factory=list)


class ToolSelector(_AllowedTools):
    """`tool_choice` in any of its spellings. Chat nests what Responses and Messages write flat."""

    type: str = "function"
    name: Name | None = None
    namespace: str | None = None
    function: _Function | None = None
    custom: _Function | None = None
    allowed_tools: _AllowedTools | None = None
    disable_parallel_tool_use: bool = False

    def names(self, registry: ToolRegistry) -> list[str]:
        """What the model knows the chosen tools as."""
        nested = self.function or self.custom
        name = nested.name if nested else self.name
        if self.type == "namespace":
            return [known for known, origin in registry.origins.items() if origin.namespace == name]
        if self.type == "tool_search":
            return [registry.known_as(ToolOrigin(TOOL_SEARCH, kind="search"))]
        if self.type not in ("function", "tool", "custom") or name is None:
            return []
        return [registry.known_as(ToolOrigin(name, self.namespace))]

    def select(self, registry: ToolRegistry) -> tuple[Sequence[Tool], ToolChoice]:
        tools = registry.tools
        match self.type:
            case "auto" | "none" | "required":
                return tools, self.type
            case "any":
                return tools, "required"
            case "function" | "tool" | "custom" | "tool_search":
                if not (named := self.names(registry)):
                    raise refusal("tool_choice", "should name the function to call")
                return tools, NamedTool(named[0])
            case "allowed_tools":
                allowed = self.allowed_tools or self
                names = {name for each in allowed.tools for name in each.names(registry)}
                if missing := names - {each.name for each in tools}:
                    raise refusal("tool_choice", f"allows {shown(min(missing))}, which is not in tools")
                return [each for each in tools if each.name in names], allowed.mode
        raise refusal(
            "tool_choice", f"should be 'auto', 'none', 'required' or a function, not {shown(self.type)}"
        )


_AllowedTools.model_rebuild()
ToolSelector.model_rebuild()
