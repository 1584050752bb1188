"""`wholeturn check`: say whether a schema, tools, a request or a grammar can be served, and how."""

import argparse
import io
import json
import re
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import yaml

from wholeturn.api import chat
from wholeturn.constraints import Checker, JsonChecker, admit, admit_tool
from wholeturn.core.errors import RequestError
from wholeturn.core.limits import Limits
from wholeturn.core.request import Chat, NamedTool, Request, Tool
from wholeturn.core.source import ModelSource
from wholeturn.formats.pieces import TOOL_NAME
from wholeturn.schema.compile.report import Enforcement
from wholeturn.turn.offer import Terms, admit_offered

_GRAMMAR_SUFFIXES = (".lark", ".gbnf", ".ebnf")
_GRAMMAR_START = re.compile(r"^[ \t]*(?:[\w-]+\s*::=|[?!]?start\s*:)", re.MULTILINE)
_CONSTRAINT_FIELDS = ("tools", "tool_choice", "response_format", "structured_outputs", "max_tokens")
_SCHEMA_FIELDS = ("parameters", "input_schema", "inputSchema")
_SHOWN_CHARS = 2000
_NEAR_CHARS = 20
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
class Report:
    file: str
    servable: bool = False
    error: str | None = None
    tokens: int | None = None
    parts: list[Part] = field(default_factory=list)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "files", nargs="+", metavar="FILE", help="JSON, YAML, Lark or GBNF; - is standard input"
    )
    parser.add_argument("--model", help="a hub name or a folder, to count tokens; no weights are fetched")
    parser.add_argument(
        "--json", action="store_true", help="print one JSON object for each file, a line each"
    )


def run(args: argparse.Namespace) -> int:
    budget = _budget_for(args.model) if args.model else None
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    refused = False
    for name in args.files:
        report = Report(name)
        try:
            _examine(chat.decode(_as_request(_read(name)), "check"), budget, report)
        except RequestError as error:
            report.error = error.message
        report.servable = report.error is None and not any(part.error for part in report.parts)
        refused |= not report.servable
        print(json.dumps(asdict(report)) if args.json else _shown(report))
    return int(refused)


class _Yaml(yaml.SafeLoader):
    """YAML 1.2's scalars. By PyYAML's own rules, `no`, `on`, `12:30` and dates would not be strings."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}  # type: ignore[misc]


for _tag, _pattern in {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(?:0|[1-9][0-9]*)",
    "float": r"[-+]?(?:\.[0-9]+|(?:0|[1-9][0-9]*)(?:\.[0-9]*)?)(?:[eE][-+]?[0-9]+)?",
    "merge": r"<<",
}.items():
    _Yaml.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(rf"(?:{_pattern})\Z"), None)


def _read(name: str) -> Any:
    """A grammar comes back as a string."""
    suffix = Path(name).suffix.lower()
    try:
        data = sys.stdin.buffer.read() if name == "-" else Path(name).read_bytes()
        if not data.strip():
            return None
        if suffix == ".json":
            return json.loads(data)
        if suffix in (".yaml", ".yml"):
            return yaml.load(data, _Yaml)
        text = io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read()
        if text.lstrip().startswith(("{", "[")) and suffix not in _GRAMMAR_SUFFIXES:
            return json.loads(text)
        return text if suffix in _GRAMMAR_SUFFIXES or _GRAMMAR_START.search(text) else yaml.load(text, _Yaml)
    except OSError as error:
        raise RequestError(f"It cannot be read: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise RequestError(f"It is not UTF-8 text (see byte {error.start}): save it as UTF-8") from None
    except json.JSONDecodeError as error:
        near = error.doc[max(error.pos - _NEAR_CHARS, 0) : error.pos + _NEAR_CHARS]
        raise RequestError(f"It is not valid JSON: {error}, near {' '.join(near.split())!r}") from None
    except (ValueError, RecursionError, yaml.YAMLError) as error:
        language = "YAML" if isinstance(error, yaml.YAMLError) else "JSON"
        reason = re.sub(r'in "<\w+ string>",', "at", " ".join(str(error).split()))
        raise RequestError(f"It is not valid {language}: {reason}") from None


def _as_request(document: Any) -> dict[str, Any]:
    """The body of a chat completion that asks for whatever the document describes."""
    body: dict[str, Any] = {"messages": [{"role": "user", "content": "Hello"}]}
    match document:
        case None | "" | []:
            raise RequestError("It is empty")
        case str():
            return body | {"structured_outputs": {"grammar": document}}
        case list():
            return body | {"tools": list(map(_as_tool, document)), "tool_choice": "required"}
        case {"messages": list()} if not _is_schema(document):
            body.update(document)
            if isinstance(body.get("tools"), list):
                body["tools"] = list(map(_as_tool, body["tools"]))
            return body
        case {"jsonrpc": str(), "result": result}:  # an MCP server's answer to tools/list
            return _as_request(result)
        case {"type": "json_schema", "schema": schema}:  # as the Responses API writes it
            document = schema
        case {"type": "json_schema" | "json_object" | "structural_tag"}:
            return body | {"response_format": document}
        case {"type": "function"}:
            return _as_request([document])
        case dict() if not _is_schema(document):
            asked = {
                key: value
                for key, value in document.items()
                if key in _CONSTRAINT_FIELDS or key.startswith("guided_")
            }
            if asked:
                return _as_request(body | asked)
            if "name" in document and not document.keys().isdisjoint(_SCHEMA_FIELDS):
                return _as_request([document])
            document = document.get("schema", document)
    return body | {
        "response_format": {"type": "json_schema", "json_schema": {"name": "check", "schema": document}}
    }


def _is_schema(document: dict[str, Any]) -> bool:
    return not document.keys().isdisjoint(("$schema", "type", "properties"))


def _as_tool(entry: Any) -> Any:
    """Responses, Anthropic and MCP write a tool flat, each with its own name for the schema."""
    if not isinstance(entry, dict) or "name" not in entry or "function" in entry:
        return entry
    schema = next((entry[key] for key in _SCHEMA_FIELDS if key in entry), None)
    function = {"name": entry["name"], "description": entry.get("description"), "parameters": schema}
    return {"type": entry.get("type", "function"), "function": function}


def _examine(request: Request, budget: Budget | None, report: Report) -> None:
    prompt, limits = request.prompt, Limits()
    assert isinstance(prompt, Chat)
    unlimited = replace(request, max_tokens=None)

    def add(name: str, admitting: Callable[[], Checker], alone: Request) -> None:
        report.parts.append(part := Part(name))
        try:
            checker = admitting()
            part.keywords = checker.enforcement() if isinstance(checker, JsonChecker) else []
            if witness := checker.witness("", shortest=True):
                part.shortest, part.tokens = witness.text, budget(alone) if budget else None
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
    _check_names(prompt)
    if budget and not any(part.error for part in report.parts):
        report.tokens = budget(request)


def _admit_strictly(tool: Tool, limits: Limits) -> Checker:
    """The server makes do with a `$ref` that leads nowhere, but its author would want to know."""
    return (
        admit_offered(tool, "tools", Terms(chat=True), limits)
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


def _budget_for(name: str) -> Budget:
    # These load transformers, which a check with no model can do without.
    from wholeturn.grammar.guide import Compiler
    from wholeturn.model.loading import load_model
    from wholeturn.turn.contract import draw_up
    from wholeturn.turn.plan import Plan
    from wholeturn.turn.prompt import render_prompt

    model = load_model(ModelSource(name))
    compiler = Compiler(model.vocabulary)

    def budget(request: Request) -> int:
        contract, prompt = (
            draw_up(Terms.of(request), model, compiler, Limits()),
            render_prompt(request, model),
        )
        plan = Plan(request, model, contract, prompt, sys.maxsize, request.on_limit or "report")
        if request.max_tokens is not None:
            plan.check_budget()
        return plan.needed_tokens

    return budget


def _shown(report: Report) -> str:
    lines = [f"{report.file}: {'can be served' if report.servable else 'REFUSED'}"]
    if report.error:
        lines.append(f"  {report.error}")
    elif not report.parts:
        lines.append("  It has no tools and no constraint.")
    for part in report.parts:
        lines.append(f"  {part.name}")
        if part.error:
            lines.append(f"    {part.error}")
            continue
        ways = {
            "grammar": "by the grammar",
            "validator": "by the validator, with rewind",
            "nothing": "not enforced",
        }
        for entry in part.keywords:
            lines.append(
                f"    {entry.keyword} at #{entry.place}: {ways[entry.by]}{entry.note and f' ({entry.note})'}"
            )
        if part.shortest is None:
            lines.append("    shortest: none was found, so output that is cut may not be closed")
        else:
            text = part.shortest[:_SHOWN_CHARS] + "..." * (len(part.shortest) > _SHOWN_CHARS)
            plain = part.name == "schema" or part.name.startswith("tool ")
            lines.append(f"    shortest: {text if plain else json.dumps(text, ensure_ascii=False)}")
        if part.tokens is not None:
            lines.append(f"    tokens needed: {part.tokens}")
    if report.tokens and len(report.parts) > 1:
        lines.append(f"  least max_tokens for the request: {report.tokens}")
    return "\n".join(lines)
