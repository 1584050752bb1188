"""Where a JSON Schema holds other schemas, in any draft, and the JSON Pointers that lead to them."""

from collections.abc import Callable, Collection, Iterator
from typing import Any
from urllib.parse import unquote

DEFINITIONS = ("$defs", "definitions")
_BY_NAME = {"properties", "patternProperties", "dependentSchemas", "dependencies", *DEFINITIONS}
# Under these, a subschema describes a whole value. Under the others, such as `allOf`, only a part of one.
_WHOLE_VALUES = {
    *("properties", "patternProperties", "additionalProperties", *DEFINITIONS),
    *("items", "prefixItems", "additionalItems", "anyOf", "oneOf"),
}
HOLDERS = {
    *(*_BY_NAME, *_WHOLE_VALUES, "allOf", "not", "if", "then", "else"),
    *("contains", "propertyNames", "unevaluatedItems", "unevaluatedProperties"),
}


def subschemas(schema: dict[str, Any]) -> Iterator[tuple[str | int, ...]]:
    """The steps to each schema directly below this one."""
    for keyword, value in schema.items():
        if keyword in _BY_NAME:
            yield from ((keyword, name) for name in (value if isinstance(value, dict) else ()))
        elif keyword in HOLDERS and isinstance(value, list):
            yield from ((keyword, at) for at in range(len(value)))
        elif keyword in HOLDERS:
            yield (keyword,)


def mapped(schema: Any, visit: Callable[[Any], Any], under: Collection[str] = HOLDERS) -> Any:
    """A copy of `schema`, with `visit` applied to each schema directly below it."""
    if not isinstance(schema, dict):
        return schema
    copy = {word: held.copy() if isinstance(held, dict | list) else held for word, held in schema.items()}
    for steps in subschemas(schema):
        if steps[0] in under:
            parent: Any = copy[str(steps[0])] if len(steps) > 1 else copy
            parent[steps[-1]] = visit(parent[steps[-1]])
    return copy


def closed(schema: Any) -> Any:
    """The schema with `additionalProperties: false` wherever it lists properties and is silent on others."""
    schema = mapped(schema, closed, _WHOLE_VALUES)
    if isinstance(schema, dict) and ("properties" in schema or "patternProperties" in schema):
        schema.setdefault("additionalProperties", False)
    return schema


def pointer(parent: str, step: str | int) -> str:
    return f"{parent}/{str(step).replace('~', '~0').replace('/', '~1')}"


def steps_of(pointer: str) -> list[str]:
    return [step.replace("~1", "/").replace("~0", "~") for step in pointer.split("/")[1:]]


def value_at(value: Any, pointer: str) -> Any:
    """None if the pointer leads nowhere."""
    for step in steps_of(pointer):
        try:
            value = value[int(step) if isinstance(value, list) else step]
        except (LookupError, TypeError, ValueError):
            return None
    return value


def target(root: Any, reference: object) -> Any:
    """What a `$ref` such as "#/$defs/Item" names. None for any other kind of reference."""
    is_pointer = isinstance(reference, str) and (reference == "#" or reference.startswith("#/"))
    return value_at(root, unquote(str(reference))) if is_pointer else None
