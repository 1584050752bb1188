"""Shows the model the schema that its answer is held to: a mask tells it nothing of the descriptions."""

import json
import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

from wholeturn.conversation.notes import with_note
from wholeturn.core.fuel import Fuel, OutOfFuel
from wholeturn.core.policy import Policy
from wholeturn.core.request import Chat, Request
from wholeturn.schema.read.graph import QUOTE
from wholeturn.schema.walk import DEFINITIONS, HOLDERS, mapped

_INSTRUCTION = "Answer with JSON that follows this JSON Schema:\n"
_MAX_SHOWN_CHARS = 16_000  # a longer one would crowd out the conversation
_MAX_SHOWN_NODES = _MAX_SHOWN_CHARS // 8  # more cannot fit, so no more are looked at
_SAYS_NOTHING: tuple[dict[str, str], ...] = ({}, {"type": "object"})
_ANNOTATIONS = {"title", "examples", "example", "default", "$comment", "$schema", "$id", "deprecated"}


class _Detail(NamedTuple):
    """How much of a schema is shown."""

    description_chars: int
    listed: int  # values of an enum
    depth: float = math.inf
    keys: int | None = None  # of one object


# What matters least goes first. The keys go last, since the model cannot write a key that it has not seen.
_DETAILS = (
    _Detail(200, 64),
    _Detail(60, 16),
    *(_Detail(0, 8, depth) for depth in (math.inf, 6, 4, 3, 2, 1)),
    *(_Detail(0, 0, 1, keys) for keys in (400, 100, 20)),
)


def add_schema_to_prompt(request: Request, policy: Policy) -> Request:
    chat, constraint = request.prompt, request.constraint
    if not (policy.show_schema and isinstance(chat, Chat) and constraint and constraint.kind == "json"):
        return request
    schema = constraint.source
    if not isinstance(schema, Mapping) or schema in _SAYS_NOTHING or chat.tool_choice not in ("auto", "none"):
        return request
    shown = json.dumps(schema, ensure_ascii=False, default=dict)
    if len(shown) > _MAX_SHOWN_CHARS:
        shown = _shortened(dict(schema))
    elif QUOTE in shown:  # the mark means nothing to a model, and makes a small one fill in more keys
        shown = json.dumps(_unmarked(dict(schema)), ensure_ascii=False, default=dict)
    # A small model that sees images tends to copy from the schema. Only descriptions are worth that risk.
    if any(message.images for message in chat.messages) and '"description":' not in shown:
        return request
    return replace(request, prompt=replace(chat, messages=with_note(chat.messages, _INSTRUCTION + shown)))


def _unmarked(schema: Any) -> Any:
    if not isinstance(schema, dict):
        return schema
    return mapped({word: value for word, value in schema.items() if word != QUOTE}, _unmarked)


def _shortened(schema: dict[str, Any]) -> str:
    """The schema in the most detail that fits."""
    shown = "{}"
    for detail in _DETAILS:
        with suppress(OutOfFuel):
            outline = _outline(schema, detail, 0, Fuel(_MAX_SHOWN_NODES))
            shown = json.dumps(outline, ensure_ascii=False, separators=(",", ":"), default=dict)
            if len(shown) <= _MAX_SHOWN_CHARS:
                break
    return shown[:_MAX_SHOWN_CHARS]


def _outline(schema: Any, detail: _Detail, depth: int, fuel: Fuel) -> Any:
    fuel.burn()
    if not isinstance(schema, dict):
        return schema
    dropped = _ANNOTATIONS | (HOLDERS | {"required"} if depth >= detail.depth else set())
    kept = {
        word: value for word, value in schema.items() if word not in dropped and not word.startswith("x-")
    }
    if isinstance(description := kept.pop("description", None), str) and detail.description_chars:
        kept["description"] = description[: detail.description_chars]
    if isinstance(kept.get("enum"), list) and len(kept["enum"]) > detail.listed:
        kept["examples"] = kept.pop("enum")[: detail.listed]
    for word in ("properties", *DEFINITIONS):
        if isinstance(kept.get(word), dict):
            kept[word] = dict(islice(kept[word].items(), detail.keys))
    return mapped(kept, lambda inner: _outline(inner, detail, depth + 1, fuel))
