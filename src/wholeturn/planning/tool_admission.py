"""What a request offers the model: its tools and its constraint, and which of the tools can be served."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from wholeturn.constraints import JsonChecker, admit, admit_tool
from wholeturn.constraints.custom_tool import input_checker
from wholeturn.core.errors import RequestError
from wholeturn.core.limits import Limits
from wholeturn.core.policy import JsonLayout
from wholeturn.core.request import Chat, Constraint, NamedTool, Request, Tool, ToolChoice
from wholeturn.formats.pieces import TOOL_NAME
from wholeturn.schema.compile.grammar import Style
from wholeturn.schema.read.document import without_dangling


@dataclass(frozen=True, slots=True)
class ConstraintSpec:
    """The part of a request that a compiled constraint depends on."""

    chat: bool
    constraint: Constraint | None = None
    tools: tuple[Tool, ...] = ()
    tool_choice: ToolChoice = "auto"
    parallel_calls: bool = True
    json_layout: JsonLayout = "natural"
    in_full: tuple[str, ...] | None = None  # the tools whose arguments the grammar describes; None: all

    @classmethod
    def of(cls, request: Request, json_layout: JsonLayout = "natural") -> "ConstraintSpec":
        if not isinstance(chat := request.prompt, Chat):
            return cls(False, request.constraint, json_layout=json_layout)
        tools = tuple(replace(tool, description=None) for tool in chat.tools)
        return cls(True, request.constraint, tools, chat.tool_choice, chat.parallel_calls, json_layout)


Admit = Callable[[Tool, str, ConstraintSpec, Limits], JsonChecker]


def admit_offered(tool: Tool, param: str, spec: ConstraintSpec, limits: Limits) -> JsonChecker:
    """All the costly work for one tool. Its name shows only in a refusal."""
    spacing = spec.constraint.whitespace_pattern if spec.constraint else None
    if tool.grammar:
        return input_checker(tool.grammar, admit(tool.grammar, limits), limits.max_schema_depth, Style())
    try:
        return admit_tool(tool, param, limits, spacing)
    except RequestError:
        schema, dangling = without_dangling(tool.parameters)  # as when a client strips `$defs`
        if not dangling:
            raise
    return admit_tool(replace(tool, parameters=schema), param, limits, spacing)


def admit_tools(
    spec: ConstraintSpec, limits: Limits, admit: Admit = admit_offered
) -> tuple[dict[str, JsonChecker], tuple[tuple[str, str], ...]]:
    """The tools that may be called, and those left out with the reason. One bad tool costs no other."""
    _check_offer(spec, limits)
    choice = spec.tool_choice
    admitted: dict[str, JsonChecker] = {}
    refused: dict[str, RequestError] = {}
    for number, tool in enumerate(spec.tools):
        unwanted = choice == "none" or (isinstance(choice, NamedTool) and choice.name != tool.name)
        if unwanted or tool.name in admitted or tool.name in refused:
            continue
        try:
            if not re.fullmatch(TOOL_NAME, tool.name):
                raise RequestError(
                    f"The tool name {tool.name[:80]!r} may hold only letters, digits, inner spaces "
                    "and these signs: _ - . : / @ # $ +",
                    f"tools[{number}].function.name",
                )
            admitted[tool.name] = admit(tool, f"tools[{number}].function.parameters", spec, limits)
        except RequestError as error:
            refused[tool.name] = error
    if refused and not admitted and choice != "auto":
        raise next(iter(refused.values()))
    return admitted, tuple((name, error.message) for name, error in refused.items())


def each_once(tools: Iterable[Tool], warnings: list[str]) -> tuple[Tool, ...]:
    """The first tool of each name, which is the one that `admit_tools` takes."""
    first: dict[str, Tool] = {}
    for tool in tools:
        if first.setdefault(tool.name, tool) != tool:
            warnings.append(
                f"Two different tools are named {tool.name[:80]!r}, so the later one was left out."
            )
    return tuple(first.values())


def _check_offer(spec: ConstraintSpec, limits: Limits) -> None:
    names = {tool.name for tool in spec.tools}
    if len(spec.tools) > limits.max_tools:
        raise RequestError(
            f"{len(spec.tools)} tools is over the limit of {limits.max_tools} (--max-tools)", "tools"
        )
    if isinstance(spec.tool_choice, NamedTool) and spec.tool_choice.name not in names:
        raise RequestError(
            f"tool_choice names {spec.tool_choice.name!r}, which is not in tools", "tool_choice"
        )
    if spec.tool_choice == "required" and not names:
        raise RequestError('tool_choice is "required", but there are no tools', "tool_choice")
