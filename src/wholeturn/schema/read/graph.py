"""Reads a schema of any draft into one small dialect, with every reference resolved.

A *term* names a node by its index, or the node's negation by `~index`. A node is a dict of one of four
sorts: `allOf` (perhaps with `unevaluated*`), `anyOf`, `oneOf`, or keywords of 2020-12 about the value
itself. Subschemas are terms, and `enum` holds only scalars.
"""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, field
from typing import Any

from wholeturn.regex.parser import RegexError, parse
from wholeturn.schema.read.document import LATEST, Document, SchemaError, Site
from wholeturn.schema.read.string_formats import FORMATS, SAMPLES_OF_OTHER_FORMATS
from wholeturn.schema.walk import pointer

Node = dict[str, Any]
TRUE, FALSE = 0, ~0
CONSTANT = "x-constant"  # marks an object that stands for one value of a `const` or an `enum`
QUOTE = "x-quote"  # the caller's mark on a string that must be a passage of the conversation
MAX_NODES = 500_000
DOT_ALL = re.compile(r"\(\?[a-z]*s[a-z]*[:)]")  # jsonschema-rs 0.66 reads this flag, and ignores it
TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
# What tool definitions written from Python signatures call the types.
_TYPE_NAMES = {name: name for name in TYPES} | {
    "dict": "object",
    "list": "array",
    "tuple": "array",
    "str": "string",
    "float": "number",
    "double": "number",
    "int": "integer",
    "bool": "boolean",
    "none": "null",
}
_COUNTS = {f"{end}{what}" for end in ("min", "max") for what in ("Length", "Items", "Properties", "Contains")}
_BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_SINCE = {
    **dict.fromkeys(("const", "contains", "propertyNames"), 6),
    "if": 7,
    **dict.fromkeys(("dependentRequired", "dependentSchemas", "minContains", "maxContains"), 2019),
    **dict.fromkeys(("unevaluatedItems", "unevaluatedProperties", "$recursiveRef"), 2019),
    **dict.fromkeys(("prefixItems", "$dynamicRef"), 2020),
}
# For each dynamic anchor, the outermost one that was passed on the way here.
_Scope = dict[str, Site]


@dataclass(slots=True)
class Graph:
    """A whole schema, as numbered nodes."""

    nodes: list[Node] = field(default_factory=lambda: [{}])
    places: list[str] = field(default_factory=lambda: [""])
    root: int = TRUE
    draft: int = LATEST
    declared: bool = False  # whether the document names its draft
    defaults: dict[int, Any] = field(default_factory=dict)
    conditions: set[int] = field(default_factory=set)  # the `anyOf` nodes made from `if` and `dependent*`
    overruled: set[str] = field(default_factory=set)  # the places where `format` gave way to `pattern`
    standard: bool = True  # False if the document says things that a standard validator would miss

    def add(self, node: Node, place: str) -> int:
        if len(self.nodes) >= MAX_NODES:
            raise SchemaError("", f"it has more than {MAX_NODES} subschemas")
        self.nodes.append(node)
        self.places.append(place)
        return len(self.nodes) - 1

    def place(self, term: int) -> str:
        return self.places[max(term, ~term)]


def load(schema: Any, max_depth: int) -> Graph:
    """`schema` must be a tree of plain JSON values, with no part shared."""
    return _Loader(Document(schema, max_depth)).load(max_depth)


def in_force(schema: dict[str, Any], draft: int) -> dict[str, Any]:
    """The keywords that mean something under this draft. Serialisers write null for one that is not set."""
    if schema.get("$ref") is not None and draft <= 7:
        return {keyword: schema[keyword] for keyword in ("$ref", "default") if keyword in schema}
    return {
        keyword: value
        for keyword, value in schema.items()
        if _SINCE.get(keyword, 0) <= draft and (value is not None or keyword in ("const", "default"))
    }


class _Loader:
    def __init__(self, document: Document) -> None:
        self.document = document
        self.graph = Graph(draft=document.root.draft or LATEST, declared=document.root.draft is not None)
        self.indices: dict[tuple[int, ...], int] = {}
        self.queue: list[tuple[int, Site, _Scope]] = []
        self.referring: set[int] = set()

    def load(self, max_depth: int) -> Graph:
        self.graph.root = self.term(self.document.root, {})
        for index, site, scope in self.queue:  # it grows meanwhile
            self.graph.nodes[index] = _NodeReader(self, index, site, scope).read()
        self.check_references(max_depth)
        return self.graph

    def term(self, site: Site, scope: _Scope) -> int:
        if isinstance(site.schema, bool):
            return TRUE if site.schema else FALSE
        if not isinstance(site.schema, dict):
            raise SchemaError(site.place, f"a schema is an object or a boolean, not {_shown(site.schema)}")
        if not site.schema:
            return TRUE
        if anchors := self.document.dynamic_anchors.get(site.base):
            scope = anchors | scope
        key = (id(site.schema), *sorted(id(outer.schema) for outer in scope.values()))
        if key not in self.indices:
            self.indices[key] = self.graph.add({}, site.place)
            self.queue.append((self.indices[key], site, scope))
        return self.indices[key]

    def check_references(self, max_depth: int) -> None:
        """Refuse references that go round, or too far, without ever stepping into the value."""
        chains: dict[int, int | None] = {}  # None while the node is on the stack
        stack = [(index, False) for index in self.referring]
        while stack:
            index, leaving = stack.pop()
            node, place = self.graph.nodes[index], self.graph.places[index]
            parts = [max(term, ~term) for sort in ("allOf", "anyOf", "oneOf") for term in node.get(sort, ())]
            if leaving:
                length = (index in self.referring) + max((chains[part] or 0 for part in parts), default=0)
                if length > max_depth:
                    raise SchemaError(
                        place, f"a chain of $refs is longer than max_schema_depth ({max_depth})"
                    )
                chains[index] = length
            elif index not in chains:
                chains[index] = None
                stack += [(index, True), *((part, False) for part in parts)]
            elif chains[index] is None:
                raise SchemaError(
                    place, "a $ref cycle leads back here without describing any part of a value"
                )


class _NodeReader:
    def __init__(self, loader: _Loader, index: int, site: Site, scope: _Scope) -> None:
        self.loader, self.graph = loader, loader.graph
        self.index, self.site, self.scope = index, site, scope
        self.schema = in_force(site.schema, site.draft or LATEST)
        self.own: Node = {}

    def read(self) -> Node:
        parts: list[int] = []
        own_position = 0  # properties are generated in the order in which they are met
        for keyword, value in self.schema.items():
            if keyword == "properties":
                own_position = len(parts)
            self.read_own(keyword, value)
            parts += self.read_applicator(keyword, value)
        rest: Node = {
            key: self.sub(key) for key in ("unevaluatedItems", "unevaluatedProperties") if key in self.schema
        }
        node = self.own
        if parts or rest:
            parts[own_position:own_position] = [self.add(self.own)] if self.own else []
            node = {"allOf": parts, **rest}
        if self.site.draft is None and self.schema.get("nullable") is True:
            self.graph.standard = False
            return {"anyOf": [self.add(node), self.add({"type": ["null"]})]}
        return node

    def add(self, node: Node) -> int:
        return self.graph.add(node, self.site.place)

    def sub(self, *steps: str | int) -> int:
        return self.loader.term(self.loader.document.child(self.site, *steps), self.scope)

    def subs(self, keyword: str) -> list[int]:
        return [self.sub(keyword, at) for at in range(len(self.expect(keyword, list, "a list of schemas")))]

    def expect(self, keyword: str, kind: type | tuple[type, ...], wanted: str) -> Any:
        if not isinstance(self.schema[keyword], kind):
            raise self.wrong(keyword, wanted)
        return self.schema[keyword]

    def wrong(self, keyword: str, wanted: str) -> SchemaError:
        place = pointer(self.site.place, keyword)
        return SchemaError(place, f"`{keyword}` must be {wanted}, not {_shown(self.schema[keyword])}")

    def read_own(self, keyword: str, value: Any) -> None:
        own = self.own
        match keyword:
            case "type":
                self.read_type(value if isinstance(value, list) else [value])
            case "enum" if all(map(_is_scalar, self.expect(keyword, list, "a list"))):
                own["enum"] = value
            case "const" if _is_scalar(value) and "enum" not in self.schema:
                own["enum"] = [value]
            case "default":
                self.graph.defaults[self.index] = value
            case "pattern":
                own[keyword] = self.regex(keyword, self.expect(keyword, str, "a regex"))
            case "format" if isinstance(value, str) and value in FORMATS:
                own[keyword] = value
            case "format" if isinstance(value, str) and value in SAMPLES_OF_OTHER_FORMATS:
                self.graph.defaults.setdefault(self.index, SAMPLES_OF_OTHER_FORMATS[value])
            case "x-quote" if self.expect(keyword, bool, "true or false"):
                own[QUOTE] = True
            case "uniqueItems":
                own[keyword] = self.expect(keyword, bool, "true or false")
            case "items" if isinstance(value, list):
                own["prefixItems"] = self.subs(keyword)
                if "additionalItems" in self.schema:
                    own["items"] = self.sub("additionalItems")
            case "prefixItems":
                own[keyword] = self.subs(keyword)
            case "items" | "contains" | "additionalProperties" | "propertyNames":
                own[keyword] = self.sub(keyword)
            case "patternProperties":
                patterns = self.expect(keyword, dict, "an object")
                own[keyword] = {self.regex(keyword, key): self.sub(keyword, key) for key in patterns}
            case "properties" if value != []:  # which is how PHP writes an empty object
                own[keyword] = {
                    key: self.sub(keyword, key) for key in self.expect(keyword, dict, "an object")
                }
                # Draft 3 marks a required property on the property, and people still do.
                self.require(
                    [
                        key
                        for key, sub in value.items()
                        if isinstance(sub, dict) and sub.get("required") is True
                    ]
                )
            case "required" if not isinstance(value, bool):
                self.require(self.names(keyword, value))
            case _ if keyword in _COUNTS:
                if not _is_number(value) or value < 0 or value != int(value):
                    raise self.wrong(keyword, "a whole number, 0 or more")
                own[keyword] = min(int(value), 2**53)
            case _ if keyword in _BOUNDS:
                self.read_bound(keyword, value)

    def read_type(self, spelled: list[Any]) -> None:
        names = ["null" if name is None else str(name).lower() for name in spelled]
        if not all(name in _TYPE_NAMES or name == "any" for name in names):
            raise self.wrong("type", f"one or more of {', '.join(TYPES)}")
        if "any" not in names:
            self.own["type"] = list(dict.fromkeys(_TYPE_NAMES[name] for name in names))

    def read_bound(self, keyword: str, value: Any) -> None:
        if isinstance(value, bool) and keyword.startswith("exclusive"):  # draft 4 and OpenAPI 3.0
            if value and _is_number(bound := self.schema.get(keyword.removeprefix("exclusive").lower())):
                self.own[keyword] = bound
        elif not _is_number(value) or (keyword == "multipleOf" and value <= 0):
            raise self.wrong(keyword, "a number above 0" if keyword == "multipleOf" else "a number")
        else:
            self.own[keyword] = value

    def require(self, names: list[str]) -> None:
        if names:
            self.own["required"] = list(dict.fromkeys([*self.own.get("required", ()), *names]))

    def names(self, keyword: str, value: Any) -> list[str]:
        if not isinstance(value, list) or not all(isinstance(name, str) for name in value):
            raise self.wrong(keyword, "a list of property names")
        return list(dict.fromkeys(value))

    def regex(self, keyword: str, source: str) -> str:
        try:
            parse(source)
        except RegexError as error:
            raise SchemaError(
                pointer(self.site.place, keyword), f"invalid regex {_shown(source)}: {error}"
            ) from None
        self.graph.standard &= not DOT_ALL.search(source)
        return source

    def read_applicator(self, keyword: str, value: Any) -> list[int]:
        match keyword:
            case "$ref" | "$dynamicRef" | "$recursiveRef":
                return [self.follow(keyword, self.expect(keyword, str, "a string"))]
            case "allOf":
                return self.subs(keyword)
            case "anyOf" | "oneOf":
                return [self.add({keyword: self.subs(keyword)}), *self.discriminator(value)]
            case "not":
                return [~self.sub(keyword)]
            case "enum" if not all(map(_is_scalar, value)):
                scalars = self.add({"enum": [member for member in value if _is_scalar(member)]})
                others = [self.constant(member) for member in value if not _is_scalar(member)]
                return [self.add({"anyOf": [scalars, *others]})]
            case "const" if not _is_scalar(value) or "enum" in self.schema:
                return [self.constant(value)]
            case "if":
                then, otherwise = (self.sub(key) if key in self.schema else TRUE for key in ("then", "else"))
                test = self.sub("if")
                return [self.condition({"allOf": [test, then]}, {"allOf": [~test, otherwise]})]
            case "dependencies" | "dependentRequired" | "dependentSchemas":
                return [self.dependency(keyword, key) for key in self.expect(keyword, dict, "an object")]
        return []

    def discriminator(self, branches: list[Any]) -> list[int]:
        """OpenAPI requires a union's tag. So does Pydantic, though it calls one with a default optional."""
        match self.schema.get("discriminator"):
            case {"propertyName": str(tag)} if self.site.draft is None:
                if all(self.lists(branch, tag) for branch in branches):
                    return [self.add({"required": [tag]})]
        return []

    def lists(self, branch: Any, key: str) -> bool:
        if isinstance(branch, dict) and isinstance(reference := branch.get("$ref"), str):
            branch = self.loader.document.resolve(self.site, reference).schema
        return (
            isinstance(branch, dict)
            and isinstance(listed := branch.get("properties"), dict)
            and key in listed
        )

    def follow(self, keyword: str, reference: str) -> int:
        self.loader.referring.add(self.index)
        target = self.loader.document.resolve(self.site, reference)
        if keyword != "$ref":
            name = reference.partition("#")[2]
            if name in self.loader.document.dynamic_anchors.get(target.base, ()):
                target = self.scope.get(name, target)
        return self.loader.term(target, self.scope)

    def condition(self, *cases: Node) -> int:
        index = self.add({"anyOf": [self.add(case) for case in cases]})
        self.graph.conditions.add(index)
        return index

    def dependency(self, keyword: str, key: str) -> int:
        needs = self.schema[keyword][key]
        if isinstance(needs, list | str):
            then = self.add({"required": self.names(keyword, [needs] if isinstance(needs, str) else needs)})
        else:
            then = self.sub(keyword, key)
        present = self.add({"type": ["object"], "required": [key]})
        return self.condition({"allOf": [~present]}, {"allOf": [present, then]})

    def constant(self, value: Any) -> int:
        if isinstance(value, dict):
            members = {key: self.constant(member) for key, member in value.items()}
            closed = {"properties": members, "required": list(value), "additionalProperties": FALSE}
            return self.add({"type": ["object"], CONSTANT: True, **closed})
        if isinstance(value, list):
            items = [self.constant(item) for item in value]
            return self.add(
                {"type": ["array"], "prefixItems": items, "minItems": len(items), "maxItems": len(items)}
            )
        return self.add({"enum": [value]})


def _is_scalar(value: Any) -> bool:
    return not isinstance(value, dict | list)


def _is_number(value: Any) -> bool:
    return type(value) is int or (type(value) is float and math.isfinite(value))


def _shown(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 80 else text[:77] + "..."
