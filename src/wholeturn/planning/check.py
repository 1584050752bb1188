"""Whether a request's constraint and tools can be served, and how. Nothing is generated."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

from wholeturn.constraints import Checker, JsonChecker, admit, admit_tool
from wholeturn.core.errors import RequestError
from wholeturn.core.limits import Limits
from wholeturn.core.request import Chat, NamedTool, Request, Tool
from wholeturn.formats.pieces import TOOL_NAME
from wholeturn.planning.tool_admission import ConstraintSpec, admit_offered
from wholeturn.schema.compile.report import Enforcement

# For a request: the least max_tokens for which the server takes it. Raises RequestError if it would not.
Budget = Callable[[Request], int]


@dataclass(slots=True)
class Part:
    """One constraint or tool."""

    name: str
    error: str | None = None
    shortest: str | None = None
    tokens: int | None = None
    keywords: list[Enforcement] = field(default_factory=list)


@dataclass(slots=True)
class CheckReport:
    """What `wholeturn check` says of a request."""

    servable: bool = False
    error: str | None = None
    tokens: int | None = None
    parts: list[Part] = field(default_factory=list)


def examine(request: Request, limits: Limits, budget: Budget | None = None) -> CheckReport:
    prompt, report = request.prompt, CheckReport()
    assert isinstance(prompt, Chat)
    unlimited = replace(request, max_tokens=None)

    def add(name: str, admitting: Callable[[], Checker], alone: Request) -> None:
        report.parts.append(part := Part(name))
        try:
            checker = admitting()
            part.keywords = checker.enforcement() if isinstance(checker, JsonChecker) else []
            if suffix := checker.suffix("", shortest=True):
                part.shortest, part.tokens = suffix.text, budget(alone) if budget else None
        except RequestError as error:
            part.error = error.message

    if (constraint := request.constraint) is not None:
        alone = replace(unlimited, prompt=replace(prompt, tools=(), tool_choice="auto"))
        add(
            "schema" if constraint.kind == "json" else constraint.kind,
            partial(admit, constraint, limits),
            alone,
        )
    for tool in prompt.tools:
        only_this = replace(prompt, tools=(tool,), tool_choice="required")
        alone = replace(unlimited, constraint=None, prompt=only_this)
        add(f"tool {tool.name}", partial(_admit_strictly, tool, limits), alone)
    try:
        _check_names(prompt)
        if not any(part.error for part in report.parts):
            report.tokens = budget(request) if budget else None
            report.servable = True
    except RequestError as error:
        report.error = error.message
    return report


def _admit_strictly(tool: Tool, limits: Limits) -> Checker:
    """The server makes do with a `$ref` that leads nowhere, but its author would want to know."""
    return (
        admit_offered(tool, "tools", ConstraintSpec(chat=True), limits)
        if tool.grammar
        else admit_tool(tool, "tools", limits)
    )


def _check_names(prompt: Chat) -> None:
    names = Counter(tool.name for tool in prompt.tools)
    for name, count in names.items():
        if count > 1:
            raise RequestError(f"Two tools are named {name!r}")
        if not re.fullmatch(TOOL_NAME, name):
            raise RequestError(f"The tool name {name!r} holds characters that a call cannot carry")
    if isinstance(prompt.tool_choice, NamedTool) and prompt.tool_choice.name not in names:
        raise RequestError(f"tool_choice names {prompt.tool_choice.name!r}, which is not in tools")
