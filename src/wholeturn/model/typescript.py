"""Tools as TypeScript declarations. Kimi's template takes them from its tokenizer, as `tools_ts_str`."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

_INDENT = "  "
_NOTED = {
    "string": ("maxLength", "minLength", "pattern"),
    "number": ("maximum", "minimum"),
    "integer": ("maximum", "minimum"),
    "array": ("maxItems", "minItems"),
}
_IN_UNIONS = {"integer": "number", "object": "{}", "array": "Array<any>"}


class _Unsayable(Exception):
    pass


def declare_tools(tools: Iterable[Mapping[str, Any]]) -> str | None:
    """None if a schema cannot be said in this form. The template then shows the tools as JSON."""
    try:
        functions = "".join(_function(tool["function"]) for tool in tools)
    except (_Unsayable, AttributeError, TypeError):
        return None
    return f"# Tools\n\n## functions\nnamespace functions {{\n{functions}}}\n"


def _function(function: Mapping[str, Any]) -> str:
    parameters = function.get("parameters") or {}
    named = dict(sorted(parameters.get("$defs", {}).items()))
    interfaces = [
        f"{_comment(node.get('description'))}interface {name} {_type(node)}\n" for name, node in named.items()
    ]
    arguments = _object(parameters, "")
    if '"$ref": "#"' in json.dumps(parameters):
        interfaces.insert(0, f"interface parameters {arguments}\n")
        arguments = "parameters"
    signature = f"type {function['name']} = (_: {arguments}) => any;\n"
    return "".join(interfaces) + _comment(function.get("description")) + signature


def _comment(text: str | None, indent: str = "") -> str:
    return "".join(f"{indent}// {line}\n" if line else "\n" for line in text.split("\n")) if text else ""


def _notes(node: Any, indent: str) -> str:
    if isinstance(node, bool):
        return ""
    plain = isinstance(node.get("type"), str) and not {"$ref", "anyOf", "enum"} & node.keys()
    limits = [f"{key}: {node[key]}" for key in _NOTED.get(node["type"], ()) if key in node] if plain else []
    return _comment(node.get("description"), indent) + _comment(", ".join(limits), indent)


def _type(node: Any, indent: str = "") -> str:
    match node:
        case bool():
            return "any" if node else "null"
        case {"$ref": "#"}:
            return "parameters"
        case {"$ref": str(reference)} if reference.startswith("#/$defs/"):
            return reference.rpartition("/")[2]
        case {"anyOf": options}:
            return " | ".join(_type(option, indent) for option in options)
        case {"enum": values}:
            return " | ".join(f'"{value}"' if isinstance(value, str) else str(value) for value in values)
        case {"type": list(kinds)}:
            return " | ".join(str(_IN_UNIONS.get(kind, kind)) for kind in kinds)
        case {"type": "object"}:
            return _object(node, indent)
        case {"type": "array"}:
            item, inner = node.get("items") or True, indent + _INDENT
            if notes := _notes(item, inner):
                return f"Array<\n{notes}{inner}{_type(item, inner)}\n{indent}>"
            return f"Array<{_type(item, indent)}>"
        case {"type": str(kind)}:
            return "number" if kind == "integer" else kind
        case {} if not node:
            return "any"
    raise _Unsayable


def _object(node: Mapping[str, Any], indent: str) -> str:
    inner, required, fields = indent + _INDENT, node.get("required", ()), []
    properties = node.get("properties", {})
    for key in sorted(properties, key=lambda key: (key not in required, key)):
        member, notes = properties[key], _notes(properties[key], inner)
        if not isinstance(member, bool) and (default := member.get("default")) is not None:
            shown = (
                repr(default) if isinstance(default, int | float) else json.dumps(default, ensure_ascii=False)
            )
            notes += f"{inner}// Default: {shown}\n"
        fields.append(f"{notes}{inner}{key}{'?' * (key not in required)}: {_type(member, inner)}")
    if (others := node.get("additionalProperties")) is not None:
        fields.append(f"{inner}[k: string]: {'never' if others is False else _type(others, inner)}")
    return "{\n" + ",\n".join(fields) + f"\n{indent}}}" if fields else "{}"
