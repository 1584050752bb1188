"""Says how each unusual keyword of a schema is enforced, for `wholeturn check`."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from wholeturn.schema.compile.keywords import LOGIC, REPEATED_KEYS
from wholeturn.schema.read.graph import Graph, in_force
from wholeturn.schema.read.shapes import Goal
from wholeturn.schema.read.string_formats import FORMATS
from wholeturn.schema.walk import value_at

_LOGICAL = {"not", "oneOf", "if", "dependencies", "dependentRequired", "dependentSchemas"}
_LOGICAL |= {"unevaluatedItems", "unevaluatedProperties"}
_UNUSUAL = _LOGICAL | {
    *("pattern", "format", "multipleOf", "uniqueItems", "contains", "nullable"),
    *("propertyNames", "patternProperties", "minProperties", "maxProperties"),
}
_USUAL = {
    *("type", "enum", "const", "properties", "required", "additionalProperties", "allOf", "anyOf"),
    *("items", "prefixItems", "additionalItems", "minItems", "maxItems", "minLength", "maxLength"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "then", "else", "minContains"),
    *("maxContains", "$ref", "$dynamicRef", "$recursiveRef"),
}
_ANNOTATIONS = {
    *("title", "description", "default", "examples", "example", "deprecated", "readOnly", "writeOnly"),
    *("id", "definitions", "discriminator", "contentEncoding", "contentMediaType", "contentSchema"),
}


@dataclass(frozen=True, slots=True)
class Enforcement:
    """How one keyword of a schema is enforced."""

    place: str
    keyword: str
    by: Literal["grammar", "validator", "nothing"]
    note: str = ""


def enforcement(schema: Any, graph: Graph, relaxed: Mapping[Goal, set[str]]) -> list[Enforcement]:
    loose: dict[str, set[str]] = defaultdict(set)
    for goal, keywords in relaxed.items():
        for index in _reachable(graph, goal, into_values=False):
            loose[graph.places[index]] |= keywords
    places = dict.fromkeys(
        graph.places[index] for index in sorted(_reachable(graph, [graph.root], into_values=True))
    )
    return [
        entry
        for place in places
        if not place.startswith("(") and isinstance(part := value_at(schema, place), dict)
        for entry in _entries(part, place, graph, loose)
    ]


def _entries(
    part: dict[str, Any], place: str, graph: Graph, loose: dict[str, set[str]]
) -> Iterator[Enforcement]:
    active = in_force(part, graph.draft)
    for keyword, value in part.items():
        words = loose[place] | loose[f"{place}/{keyword}"]
        if keyword not in _USUAL | _UNUSUAL:
            if keyword not in _ANNOTATIONS and not keyword.startswith(("$", "x-")):
                yield Enforcement(place, keyword, "nothing", "not a keyword of JSON Schema")
        elif value is None or (value is False and keyword in ("nullable", "uniqueItems")):
            continue
        elif keyword not in active or (keyword == "nullable" and graph.declared):
            beside = " beside $ref" if "$ref" in active else ""
            yield Enforcement(place, keyword, "nothing", f"it has no meaning{beside} in the declared draft")
        elif keyword == "format" and str(value) not in FORMATS:
            yield Enforcement(place, keyword, "nothing", f"{value!r} is not a standard format")
        elif keyword == "format" and place in graph.overruled:
            yield Enforcement(place, keyword, "nothing", "no string of this format meets the `pattern`")
        elif keyword in words or (keyword in _LOGICAL and LOGIC in words):
            yield Enforcement(place, keyword, "validator")
        elif keyword == "properties" and REPEATED_KEYS in words:
            yield Enforcement(place, keyword, "grammar", "but the validator refuses a repeated key")
        elif keyword == "required" and (unlisted := _required_but_unlisted(active)):
            yield Enforcement(place, keyword, "grammar", f"but `properties` does not list {unlisted[0]!a}")
        elif keyword in _UNUSUAL:
            yield Enforcement(place, keyword, "grammar")


def _required_but_unlisted(part: dict[str, Any]) -> list[str]:
    """Likely misspellings, which leave the key free to take any value."""
    listed, required = part.get("properties"), part["required"]
    if listed and isinstance(required, list) and part.keys().isdisjoint(("$ref", "allOf", "anyOf", "oneOf")):
        return [key for key in required if key not in listed]
    return []


def _reachable(graph: Graph, terms: Iterable[int], *, into_values: bool) -> set[int]:
    """With `into_values`, what describes the output itself; else all that bears on one value."""
    found: set[int] = set()
    stack = list(terms)
    while stack:
        term = stack.pop()
        if (term < 0 and into_values) or (index := max(term, ~term)) in found or not index:
            continue
        found.add(index)
        node = graph.nodes[index]
        stack += [part for sort in ("allOf", "anyOf", "oneOf") for part in node.get(sort, ())]
        if into_values:
            stack += [*node.get("prefixItems", ()), *node.get("properties", {}).values()]
            stack += node.get("patternProperties", {}).values()
            singles = ("items", "additionalProperties", "unevaluatedItems", "unevaluatedProperties")
            stack += [node[keyword] for keyword in singles if keyword in node]
    return found
