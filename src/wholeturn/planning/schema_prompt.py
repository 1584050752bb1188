"""Shows the model the schema that its answer is held to: a mask tells it nothing of the descriptions."""

import json
from collections.abc import Mapping
from dataclasses import replace

from wholeturn.conversation.notes import with_note
from wholeturn.core.policy import Policy
from wholeturn.core.request import Chat, Request

_INSTRUCTION = "Answer with JSON that follows this JSON Schema:\n"
_MAX_SHOWN_CHARS = 16_000  # a longer one would crowd out the conversation
_SAYS_NOTHING: tuple[dict[str, str], ...] = ({}, {"type": "object"})


def add_schema_to_prompt(request: Request, policy: Policy) -> Request:
    chat, constraint = request.prompt, request.constraint
    if not (policy.show_schema and isinstance(chat, Chat) and constraint and constraint.kind == "json"):
        return request
    schema = constraint.source
    if not isinstance(schema, Mapping) or schema in _SAYS_NOTHING or chat.tool_choice not in ("auto", "none"):
        return request
    shown = json.dumps(schema, ensure_ascii=False, default=dict)
    if len(shown) > _MAX_SHOWN_CHARS:
        return request
    # A small model that sees copies from the schema instead of looking, so it must have something to tell.
    if any(message.images for message in chat.messages) and '"description": "' not in shown:
        return request
    return replace(request, prompt=replace(chat, messages=with_note(chat.messages, _INSTRUCTION + shown)))
