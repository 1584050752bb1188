"""Files that hold a schema, tools, a request or a grammar, in the forms that people keep them in."""

import io
import json
import re
import sys
from pathlib import Path
from typing import Any, ClassVar

import yaml

from wholeturn.core.errors import RequestError

_GRAMMAR_SUFFIXES = (".lark", ".gbnf", ".ebnf")
_GRAMMAR_START = re.compile(r"^[ \t]*(?:[\w-]+\s*::=|[?!]?start\s*:)", re.MULTILINE)
_CONSTRAINT_FIELDS = ("tools", "tool_choice", "response_format", "structured_outputs", "max_tokens")
_SCHEMA_FIELDS = ("parameters", "input_schema", "inputSchema")
_NEAR_CHARS = 20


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


def read_document(name: str) -> Any:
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


def as_request(document: Any) -> dict[str, Any]:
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
            return as_request(result)
        case {"type": "json_schema", "schema": schema}:  # as the Responses API writes it
            document = schema
        case {"type": "json_schema" | "json_object" | "structural_tag"}:
            return body | {"response_format": document}
        case {"type": "function"}:
            return as_request([document])
        case dict() if not _is_schema(document):
            asked = {
                key: value
                for key, value in document.items()
                if key in _CONSTRAINT_FIELDS or key.startswith("guided_")
            }
            if asked:
                return as_request(body | asked)
            if "name" in document and not document.keys().isdisjoint(_SCHEMA_FIELDS):
                return as_request([document])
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
