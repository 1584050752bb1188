"""Questions that the non-JSON encodings ask of a tool's schema, in its normal form."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jsonschema_rs

Node = Mapping[str, Any]
KINDS = ("string", "number", "boolean", "null", "array", "object")
_REFERENCE = re.compile(r'"\$ref": "#/\$defs/([^"]+)"')


@dataclass(frozen=True, eq=False)
class ValueSchema:
    """What one value may be, with the definitions that its schema refers to."""

    node: Node | bool
    definitions: Mapping[str, Node | bool]

    @classmethod
    def of(cls, normal: Node) -> "ValueSchema":
        return cls({key: value for key, value in normal.items() if key != "$defs"}, normal.get("$defs", {}))

    def child(self, node: Node | bool) -> "ValueSchema":
        return ValueSchema(node, self.definitions)

    @cached_property
    def branches(self) -> list[Node]:
        """The alternatives, each with one `type` or an `enum`."""
        found: list[Node] = []
        pending, followed = [self.node], set()
        while pending:
            node = pending.pop()
            if isinstance(node, bool):
                found += [{"type": kind} for kind in KINDS if node]
            elif "$ref" in node:
                if node["$ref"] not in followed:
                    followed.add(node["$ref"])
                    pending.append(self.definitions[node["$ref"].removeprefix("#/$defs/")])
            elif "anyOf" in node:
                pending += reversed(node["anyOf"])
            elif "type" in node or "enum" in node:
                found.append(node)
            else:
                pending.append(True)
        return found

    @cached_property
    def listed_values(self) -> list[Any]:
        return [value for branch in self.branches for value in branch.get("enum", ())]

    @cached_property
    def kinds(self) -> frozenset[str]:
        types = (branch["type"] for branch in self.branches if "enum" not in branch)
        return frozenset(
            [*map(kind_of, self.listed_values), *("number" if kind == "integer" else kind for kind in types)]
        )

    @property
    def has_containers(self) -> bool:
        return not self.kinds.isdisjoint(("array", "object"))

    @property
    def accepts_any_string(self) -> bool:
        return {"type": "string"} in self.branches

    @cached_property
    def objects(self) -> list[Node]:
        """The alternatives that are objects, with constant ones spelled out as properties."""
        found = [
            branch for branch in self.branches if branch.get("type") == "object" and "enum" not in branch
        ]
        return found + [constant_object(value) for value in self.listed_values if isinstance(value, dict)]

    @cached_property
    def listed_keys(self) -> frozenset[str]:
        return frozenset(key for node in self.objects for key in node.get("properties", ()))

    @cached_property
    def required_keys(self) -> frozenset[str]:
        return frozenset(key for node in self.objects for key in node.get("required", ()))

    def member(self, key: str) -> "ValueSchema":
        """What the value under `key` may be, in any alternative."""
        return self.child({"anyOf": [_member(node, key) for node in self.objects]})

    def item(self, position: int) -> "ValueSchema":
        """What the item at `position` may be, in any alternative."""
        arrays = [branch for branch in self.branches if branch.get("type") == "array"]
        items = [[*node.get("prefixItems", ())[position:], node.get("items", True)][0] for node in arrays]
        return self.child({"anyOf": items})

    def having(self, key: str, value: Any) -> "ValueSchema":
        """Only the alternatives that allow this member, if any does."""
        kept = [node for node in self.objects if self.child(_member(node, key)).accepts(value)]
        return self.child({"anyOf": kept}) if kept else self

    def standalone(self, branches: list[Node]) -> Node:
        """A schema for `branches` that carries the definitions which it needs."""
        needed: dict[str, Node | bool] = {}
        pending: list[object] = [branches]
        while pending:
            for name in _REFERENCE.findall(json.dumps(pending.pop())):
                if name in self.definitions and name not in needed:
                    needed[name] = self.definitions[name]
                    pending.append(needed[name])
        return {"anyOf": branches, "$defs": needed}

    def accepts(self, value: Any) -> bool:
        return kind_of(value) in self.kinds and _is_valid(self.standalone(self.branches), value)


def _is_valid(schema: Node, value: Any) -> bool:
    try:
        return jsonschema_rs.is_valid(dict(schema), value)
    except UnicodeEncodeError:  # a key holds a marker's symbol, or half a surrogate pair
        return False


def constant_object(value: Mapping[str, Any]) -> Node:
    properties = {key: {"enum": [member]} for key, member in value.items()}
    return {
        "type": "object",
        "properties": properties,
        "required": list(value),
        "additionalProperties": False,
    }


def other_members(node: Node) -> Node | bool:
    """What the value may be under a key that `properties` does not list."""
    options = [*node.get("patternProperties", {}).values(), node.get("additionalProperties", True)]
    options = [option for option in options if option is not False]
    return {"anyOf": options} if options else False


def _member(node: Node, key: str) -> Node | bool:
    listed: Mapping[str, Node | bool] = node.get("properties", {})
    if key in listed:
        return listed[key]
    patterns = node.get("patternProperties", {})
    matching = [value for text, value in patterns.items() if _is_valid({"pattern": text}, key)]
    return {"anyOf": matching or [node.get("additionalProperties", True)]}


def kind_of(value: Any) -> str:
    kinds = {str: "string", bool: "boolean", type(None): "null", list: "array", dict: "object"}
    return kinds.get(type(value), "number")
