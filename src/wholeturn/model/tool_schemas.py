"""A tool's schema, rewritten so that the model sees all that it will be held to.

Most templates print a schema as JSON. Some write it in a notation of their own, which drops what
is behind `$ref` or `anyOf`, or a pattern or a bound. For those, each parameter is tried on the template.
"""

import json
from collections.abc import Callable
from itertools import count
from typing import Any

from cachetools import LRUCache

from wholeturn.core.tenancy import TENANT
from wholeturn.schema.walk import DEFINITIONS, HOLDERS, mapped, target

Schema = dict[str, Any]

_BRANCHES = ("anyOf", "oneOf", "allOf", "prefixItems", "additionalProperties", "not", "if", "then", "else")
_SCALARS = ("string", "integer", "number", "boolean")
_LIMITS = (
    *("pattern", "format", "minLength", "maxLength", "minItems", "maxItems", "uniqueItems"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("minProperties", "maxProperties", "dependentRequired"),
)
_MAX_INLINED = 64  # references in one tool, which could otherwise double its size at each level
_TRIALS_KEPT = 4096


class SchemaInliner:
    """Rewrites tool schemas for a template that hides parts of them."""

    def __init__(self, render: Callable[[Schema], str]) -> None:
        """`render` gives the prompt for a tool with these parameters, and is empty if the template fails."""
        self._render = render
        self._trials: LRUCache[tuple[str, str], bool] = LRUCache(_TRIALS_KEPT)

    def rewrite(self, schema: Schema) -> tuple[Schema, str]:
        """The schema for the template, and a note for the tool's description on what has no place in it."""
        plain = _inlined(schema)
        properties = plain.pop("properties", None)
        unplaced = {
            word: plain.pop(word)
            for word in (*_BRANCHES, "patternProperties", "propertyNames", "dependentSchemas", *_LIMITS)
            if not isinstance(plain.get(word), bool | None)
        }
        definitions = {word: plain.pop(word) for word in DEFINITIONS if word in plain}
        if '"$ref"' in json.dumps([properties, unplaced]):
            unplaced |= definitions
        plain["properties"] = {
            name: self._showable(parameter)
            for name, parameter in (properties.items() if isinstance(properties, dict) else ())
        }
        return plain, f"The arguments also follow this JSON Schema: {_dump(unplaced)}" if unplaced else ""

    def _showable(self, parameter: Any) -> Any:
        """The form that is nearest to the parameter's own, of those that the template shows whole."""
        if self._is_shown(parameter):
            return parameter
        return noted if self._is_shown(noted := _with_limits_described(parameter)) else _described(parameter)

    def _is_shown(self, parameter: Any) -> bool:
        if not isinstance(parameter, dict):
            return False
        if parameter.get("type") in _SCALARS and parameter.keys().isdisjoint(
            (*HOLDERS, *_LIMITS, "enum", "const", "$ref")
        ):
            return True
        if (key := (TENANT.get(), json.dumps(parameter))) not in self._trials:
            tagged, tags = _tagged(parameter)
            prompt = self._render({"type": "object", "properties": {"sample": tagged}, "required": []})
            self._trials[key] = bool(prompt) and all(tag in prompt for tag in tags)
        return self._trials[key]


def _inlined(root: Schema) -> Schema:
    """With references written out, but for those that recurse, and `X or null` as a nullable X."""
    inlined = count()

    def visit(node: Any, within: tuple[str, ...]) -> Any:
        if not isinstance(node, dict):
            return node
        reference = node.get("$ref")
        if (
            isinstance(named := target(root, reference), dict)
            and reference not in within
            and next(inlined) < _MAX_INLINED
        ):
            beside = {word: value for word, value in node.items() if word != "$ref"}
            return visit(_merged(named, beside), (*within, node["$ref"]))
        definitions = {word: node[word] for word in DEFINITIONS if word in node}
        node = mapped(
            {word: node[word] for word in node if word not in definitions}, lambda child: visit(child, within)
        )
        return _unwrapped(node) | definitions

    return dict(visit(root, ("#",)))


def _merged(inner: Schema, outer: Schema) -> Schema:
    shared = (inner.keys() & outer.keys()) - {"description", "title", "default"}
    both = {
        word: inner[word] | outer[word]
        for word in shared
        if isinstance(inner[word], dict) and isinstance(outer[word], dict)
    }
    return inner | outer | both


def _unwrapped(node: Schema) -> Schema:
    for word in ("anyOf", "oneOf", "allOf"):
        branches = node.get(word)
        others = [each for each in branches if each != {"type": "null"}] if isinstance(branches, list) else []
        if isinstance(branches, list) and len(others) == 1 and isinstance(others[0], dict):
            nullable = {"nullable": True} if len(branches) > 1 else {}
            node = _merged(others[0], {key: node[key] for key in node if key != word} | nullable)
    return node


def _tagged(parameter: Schema) -> tuple[Schema, list[str]]:
    """A copy in which every name, listed value, limit, description and branch holds a number of its own."""
    tags: list[str] = []

    def tag(value: Any) -> Any:
        tags.append(str(number := 7_310_000 + len(tags)))
        return f"{value}{number}" if isinstance(value, str) else number

    def visit(node: Any) -> Any:
        if not isinstance(node := mapped(node, visit), dict):
            return node
        if isinstance(node.get("properties"), dict):
            node["properties"] = {tag(name): each for name, each in node["properties"].items()}
        if isinstance(node.get("enum"), list):
            node["enum"] = [value if value is None else tag(value) for value in node["enum"]]
        node |= {word: tag(node[word]) for word in ("const", "description", "$ref", *_LIMITS) if word in node}
        for word in _BRANCHES:
            for branch in node[word] if isinstance(node.get(word), list) else [node.get(word)]:
                if isinstance(branch, dict) and "description" not in branch:
                    branch["description"] = tag("")
        return node

    return visit(parameter), tags


def _with_limits_described(node: Any) -> Any:
    node = mapped(node, _with_limits_described)
    if isinstance(node, dict) and (
        limits := [f"{word}: {_plain(node.pop(word))}" for word in _LIMITS if word in node]
    ):
        node["description"] = f"{node.get('description') or ''} ({', '.join(limits)})".lstrip()
    return node


def _plain(value: Any) -> str:
    return value if isinstance(value, str) else _dump(value)


def _described(parameter: Any) -> Schema:
    """Every template shows a parameter's description."""
    if not isinstance(parameter, dict):
        return {"description": "Any value." if parameter else "Leave this out."}
    schema = {word: value for word, value in parameter.items() if word not in ("description", "title")}
    kind = {"type": parameter["type"]} if parameter.get("type") in (*_SCALARS, "array", "object") else {}
    return kind | {
        "description": f"{parameter.get('description') or ''} JSON Schema: {_dump(schema)}".lstrip()
    }


def _dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
