"""A schema document: its draft, and where its references lead. Nothing is ever fetched."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

import jsonschema_rs

from wholeturn.schema.walk import pointer, steps_of, subschemas

LATEST = 2020
_DRAFTS = {"draft-03": 4, "draft-04": 4, "draft-06": 6, "draft-07": 7, "2019-09": 2019, "2020-12": 2020}
_META_SCHEMA = re.compile(r"https?://json-schema\.org/(?:draft/)?(draft-0\d|20\d\d-\d\d)/")
_ROOT_URI = "https://schema.invalid/root"


class SchemaError(Exception):
    """The schema cannot be served. `place` is a JSON Pointer into it."""

    def __init__(self, place: str, reason: str) -> None:
        super().__init__(f"at #{place}: {reason}")


@dataclass(frozen=True, slots=True)
class Site:
    """A subschema, and what it takes from its surroundings."""

    schema: Any
    place: str
    base: str
    draft: int | None  # None: undeclared, so 2020-12, with older and OpenAPI spellings understood


class Document:
    """A schema as the caller wrote it, with its identifiers and anchors indexed."""

    def __init__(self, schema: Any, max_depth: int) -> None:
        self._max_depth = max_depth
        self._sites: dict[int, Site] = {}
        self._named: dict[str, Site] = {}
        self.dynamic_anchors: dict[str, dict[str, Site]] = {}  # by resource, then by name
        self.root = self._scan(Site(schema, "", _ROOT_URI, None))

    def child(self, site: Site, *steps: str | int) -> Site:
        schema, place = site.schema, site.place
        for step in steps:
            schema, place = schema[step], pointer(place, step)
        return self._sites.get(id(schema)) or Site(schema, place, site.base, site.draft)

    def resolve(self, site: Site, reference: str) -> Site:
        uri, fragment = _split(site.base, reference)
        fragment = unquote(fragment)
        target = self._named.get(uri) or self._meta_schema(uri)
        if target is None:
            raise SchemaError(
                site.place, f"$ref {reference!r} is outside this schema, and nothing is fetched"
            )
        missing = SchemaError(site.place, f"$ref {reference!r} leads nowhere")
        if fragment and not fragment.startswith("/"):
            if (anchored := self._named.get(f"{uri}#{fragment}")) is None:
                raise missing
            return anchored
        for key in steps_of(fragment):
            try:
                target = self.child(target, int(key) if isinstance(target.schema, list) else key)
            except (LookupError, TypeError, ValueError):
                raise missing from None
        return target

    def dangling(self) -> Iterator[Site]:
        """The subschemas whose `$ref` cannot be resolved."""
        for site in list(self._sites.values()):
            try:
                if isinstance(reference := site.schema.get("$ref"), str):
                    self.resolve(site, reference)
            except SchemaError:
                yield site

    def _meta_schema(self, uri: str) -> Site | None:
        """The standard's own schemas ship with the validator."""
        if not (found := _META_SCHEMA.match(uri)) or found[1] not in _DRAFTS:
            return None
        try:
            registry = jsonschema_rs.Registry([(_ROOT_URI, {"$ref": uri})], retriever=refuse_to_fetch)
            contents = registry.resolver(_ROOT_URI).lookup(uri).contents
        except (ValueError, jsonschema_rs.ReferencingError):
            return None
        return self._scan(Site(contents, f"({uri})", uri, _DRAFTS[found[1]]))

    def _scan(self, top: Site) -> Site:
        stack = [(top, 1)]
        while stack:
            site, depth = stack.pop()
            if depth > self._max_depth:
                raise SchemaError(
                    site.place[:200], f"it nests deeper than max_schema_depth ({self._max_depth})"
                )
            if isinstance(site.schema, dict):
                site = self._sites[id(site.schema)] = self._register(site)
                stack.extend((self.child(site, *steps), depth + 1) for steps in subschemas(site.schema))
            if depth == 1:
                self._named[top.base] = entered = site
        return entered

    def _register(self, site: Site) -> Site:
        schema, base, draft = site.schema, site.base, site.draft
        declared = schema.get("$schema")
        if isinstance(declared, str) and (not site.place or "$id" in schema):
            draft = _DRAFTS.get(found[1]) if (found := _META_SCHEMA.match(declared)) else draft
        name = schema.get("id" if draft == 4 else "$id")
        fragment = ""
        if isinstance(name, str) and not (site.place and "$ref" in schema and (draft or LATEST) <= 7):
            base, fragment = _split(base, name)
        entered = Site(schema, site.place, base, draft)
        self._named.setdefault(base, entered)
        if draft is None and isinstance(old_name := schema.get("id"), str):  # draft 4, but it does not say so
            uri, anchor = _split(base, old_name)
            self._named.setdefault(f"{uri}#{anchor}" if anchor else uri, entered)
        dynamic = "" if schema.get("$recursiveAnchor") is True else schema.get("$dynamicAnchor")
        for label in (fragment, schema.get("$anchor"), dynamic):
            if label and isinstance(label, str):
                self._named[f"{base}#{label}"] = entered
        if isinstance(dynamic, str):
            self.dynamic_anchors.setdefault(base, {})[dynamic] = entered
        return entered


def refuse_to_fetch(uri: str) -> Any:
    raise ValueError(f"{uri} is outside this schema, and nothing is fetched")


def _split(base: str, reference: str) -> tuple[str, str]:
    if reference.startswith("#"):
        return base, reference[1:]
    try:
        uri, fragment = urldefrag(urljoin(base, reference))
    except ValueError:  # not a URI, but it can still serve as a name
        uri, _, fragment = reference.partition("#")
    return uri, fragment


def without_dangling(schema: Any) -> tuple[Any, list[str]]:
    """The schema with any value allowed where a reference leads nowhere, and those references."""
    text = json.dumps(schema, default=dict)
    if '"$ref"' not in text:
        return schema, []
    copy = Document(json.loads(text), max_depth=len(text))
    return copy.root.schema, [site.schema.pop("$ref") for site in list(copy.dangling())]
