"""Verdicts from jsonschema-rs: on a whole instance by the caller's own schema, and on parts by ours."""

import threading
from collections.abc import Callable, Iterable
from functools import cached_property, lru_cache, partial
from typing import Any

import jsonschema_rs

from wholeturn.schema.read.document import SchemaError, refuse_to_fetch
from wholeturn.schema.read.graph import FALSE, TRUE, Graph, Node
from wholeturn.schema.read.string_formats import FORMATS
from wholeturn.schema.validate.patterns import Undecided, backtracks, matches, readable, regex_options

_OPTIONS: dict[str, Any] = {
    "validate_formats": True,
    "retriever": refuse_to_fetch,
    "pattern_options": regex_options(),
}
_VALIDATORS: dict[int, Callable[..., jsonschema_rs.Validator]] = {
    4: jsonschema_rs.Draft4Validator,
    6: jsonschema_rs.Draft6Validator,
    7: jsonschema_rs.Draft7Validator,
    2019: jsonschema_rs.Draft201909Validator,
    2020: jsonschema_rs.Draft202012Validator,
}
# A format is enforced even under a draft that had not yet defined it.
_FORMAT_SINCE = dict.fromkeys(FORMATS, 7) | {"uuid": 2019, "duration": 2019}
_FORMAT_SINCE |= dict.fromkeys(("date", "time", "date-time", "email", "hostname", "ipv4", "ipv6", "uri"), 4)
_ONE = {
    "items",
    "contains",
    "additionalProperties",
    "propertyNames",
    "unevaluatedItems",
    "unevaluatedProperties",
}
_MANY = {"allOf", "anyOf", "oneOf", "prefixItems"}


@lru_cache(maxsize=512)
def _leaf(keyword: str, value: str) -> jsonschema_rs.Validator:
    return jsonschema_rs.Draft202012Validator({keyword: value}, **_OPTIONS)


def has_format(name: str, text: str) -> bool:
    return _leaf("format", name).is_valid(text)


class _Pattern:
    """Stands in for the `pattern` keyword. The validator would swallow `Undecided`, so that is kept aside."""

    aside = threading.local()

    def __init__(self, parent: Any, pattern: str, path: Any) -> None:
        self._pattern = pattern

    def validate(self, instance: Any) -> None:
        try:
            if isinstance(instance, str) and not matches(self._pattern, instance):
                raise ValueError(f"the string does not match {self._pattern!r}")
        except Undecided as error:
            self.aside.error = error


class Judge:
    """Its verdicts raise `Undecided` for a pattern that backtracks without end."""

    def __init__(self, original: Any, graph: Graph) -> None:
        self._original = original
        self._graph = graph
        self._backtracks = any(backtracks(node["pattern"]) for node in graph.nodes if "pattern" in node)
        self._options: dict[str, Any] = _OPTIONS | (
            {"keywords": {"pattern": _Pattern}} if self._backtracks else {}
        )

    def fault(self, instance: Any) -> str | None:
        """Why a whole instance is invalid, or None."""
        try:
            if self._whole is None:
                self._parts.validate({str(self._graph.root): instance})
            else:
                self._whole.validate(instance)
        except ValueError as error:  # also raised for an instance that nests too deep to read
            return str(error).partition("\n")[0][:200]
        finally:
            self._raise_if_undecided()
        return None

    def accepts(self, instance: Any) -> bool:
        if self._whole is None:
            return self.holds([self._graph.root], instance)
        try:
            return self._whole.is_valid(instance)
        except ValueError:
            return False
        finally:
            self._raise_if_undecided()

    def holds(self, terms: Iterable[int], value: Any) -> bool:
        parts = self._parts
        try:
            for term in terms:
                if parts.is_valid({str(max(term, ~term)): value}) != (term >= 0):
                    return False
        except ValueError:
            return False
        finally:
            self._raise_if_undecided()
        return True

    def _raise_if_undecided(self) -> None:
        if self._backtracks and (error := vars(_Pattern.aside).pop("error", None)):
            raise error

    def prepare(self) -> None:
        """Raise SchemaError now if no validator can be built."""
        for node, place in zip(self._graph.nodes, self._graph.places, strict=True):
            try:
                matches(node.get("pattern", "") if self._backtracks else "", "")
            except jsonschema_rs.ValidationError as error:
                raise SchemaError(place, error.message[:200]) from None
        _ = self._whole or self._parts

    @cached_property
    def _whole(self) -> jsonschema_rs.Validator | None:
        """None for a document that is not standard. Our translation of it then judges."""
        draft = self._graph.draft
        later = {name: partial(has_format, name) for name, since in _FORMAT_SINCE.items() if since > draft}
        try:
            return (
                _VALIDATORS[draft](self._original, formats=later, **self._options)
                if self._graph.standard
                else None
            )
        except (ValueError, jsonschema_rs.ReferencingError):
            return None

    @cached_property
    def _parts(self) -> jsonschema_rs.Validator:
        """One validator for every node: `{"7": value}` is valid if node 7 accepts the value."""
        nodes = {str(index): _written(node) for index, node in enumerate(self._graph.nodes)}
        schema = {"properties": {**nodes, str(FALSE): False}}
        try:
            return jsonschema_rs.Draft202012Validator(schema, **self._options)
        except jsonschema_rs.ValidationError as error:
            index = str(error.instance_path[1]) if len(error.instance_path) > 1 else "0"
            raise SchemaError(self._graph.place(int(index)), error.message[:200]) from None


def _reference(term: int) -> Any:
    if term in (TRUE, FALSE):
        return term == TRUE
    return {"$ref": f"#/properties/{term}"} if term > 0 else {"not": _reference(~term)}


def _written(node: Node) -> Any:
    if [] in (node.get("anyOf"), node.get("oneOf"), node.get("type"), node.get("enum")):
        return False
    schema = {}
    for keyword, value in node.items():
        if keyword in _ONE:
            value = _reference(value)
        elif keyword in _MANY:
            if not (value := [_reference(term) for term in value]):
                continue
        elif keyword == "properties":
            value = {key: _reference(term) for key, term in value.items()}
        elif keyword == "patternProperties":
            value = {readable(key): _reference(term) for key, term in value.items()}
        elif keyword == "pattern":
            value = readable(value)
        schema[keyword] = value
    return schema
