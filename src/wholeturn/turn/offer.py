"""What a request offers the model: its tools and its constraint, and which of the tools can be served."""

import re
from collections import Counter
from dataclasses import dataclass

from wholeturn.constraints import JsonChecker, admit_tool
from wholeturn.core.errors import RequestError
from wholeturn.core.limits import Limits
from wholeturn.core.policy import JsonLayout
from wholeturn.core.request import Chat, Constraint, NamedTool, Request, Tool, ToolChoice
from wholeturn.formats.pieces import TOOL_NAME


@dataclass(frozen=True, slots=True)
class Terms:
    """The part of a request that a contract depends on."""

    chat: bool
    constraint: Constraint | None = None
    tools: tuple[Tool, ...] = ()
    tool_choice: ToolChoice = "auto"
    parallel_calls: bool = True
    json_layout: JsonLayout = "natural"

    @classmethod
    def of(cls, request: Request, json_layout: JsonLayout = "natural") -> "Terms":
        if not isinstance(chat := request.prompt, Chat):
            return cls(False, request.constraint, json_layout=json_layout)
        return cls(True, request.constraint, chat.tools, chat.tool_choice, chat.parallel_calls, json_layout)


def admit_tools(terms: Terms, limits: Limits) -> tuple[dict[str, JsonChecker], tuple[tuple[str, str], ...]]:
    _check_offer(terms, limits)
    choice = terms.tool_choice
    spacing = terms.constraint.whitespace_pattern if terms.constraint else None
    admitted, left_out = {}, []
    for number, tool in enumerate(terms.tools):
        if choice == "none" or (isinstance(choice, NamedTool) and choice.name != tool.name):
            continue
        try:
            if not re.fullmatch(TOOL_NAME, tool.name):
                raise RequestError(
                    f"The tool name {tool.name[:80]!r} may hold only letters, digits, inner spaces "
                    "and these signs: _ - . : / @ # $ +",
                    f"tools[{number}].function.name",
                )
            admitted[tool.name] = admit_tool(
                tool, f"tools[{number}].function.parameters", limits, spacing, terms.json_layout
            )
        except RequestError as error:
            if choice != "auto":
                raise
            left_out.append((tool.name, error.message))
    return admitted, tuple(left_out)


def _check_offer(terms: Terms, limits: Limits) -> None:
    names = Counter(tool.name for tool in terms.tools)
    if len(terms.tools) > limits.max_tools:
        raise RequestError(
            f"{len(terms.tools)} tools is over the limit of {limits.max_tools} (--max-tools)", "tools"
        )
    if twice := [name for name, count in names.items() if count > 1]:
        raise RequestError(f"Two tools are named {twice[0]!r}: give each its own name", "tools")
    if isinstance(terms.tool_choice, NamedTool) and terms.tool_choice.name not in names:
        raise RequestError(
            f"tool_choice names {terms.tool_choice.name!r}, which is not in tools", "tool_choice"
        )
    if terms.tool_choice == "required" and not names:
        raise RequestError('tool_choice is "required", but there are no tools', "tool_choice")
