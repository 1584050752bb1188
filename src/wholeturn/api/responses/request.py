"""The body of a request to `/v1/responses`."""

from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from wholeturn.api import quirks
from wholeturn.api.encoding import DecodedRequest, Headers
from wholeturn.api.responses.encoder import ResponsesEncoder
from wholeturn.api.responses.items import InputItems, ResponsesTool
from wholeturn.api.responses.output import OutputItems
from wholeturn.api.responses.scoped_store import ScopedStore
from wholeturn.core.request import Chat, Message, NamedTool
from wholeturn.protocol.body import Json, Many, WireModel, checked, refusal, shown
from wholeturn.protocol.constraints import ResponseFormat
from wholeturn.protocol.conversation import ConversationFields
from wholeturn.protocol.generation import Alternatives, Count, refuse_unsupported
from wholeturn.protocol.message_list import MessageList

_NEVER_TRUNCATED = "truncation: the input is never shortened; one that is too long is refused."


def _as_items(given: object) -> object:
    if isinstance(given, str):
        return [{"role": "user", "content": given}]
    if not isinstance(given, list):
        raise ValueError(f"should be a string or a list of items, not {shown(given)}")
    return given


class TextConfig(WireModel):
    """The field `text`, which holds the answer's format."""

    format: ResponseFormat | None = None


class ResponsesBody(ConversationFields):
    """A request in OpenAI's Responses format."""

    input: Annotated[Many[Json], BeforeValidator(_as_items, json_schema_input_type=str | list[Json])] = Field(
        default_factory=list
    )
    instructions: str | None = None
    tools: Many[ResponsesTool] = Field(default_factory=list)
    text: TextConfig = TextConfig()
    max_output_tokens: Count | None = None
    include: Many[str] = Field(default_factory=list)
    top_logprobs: Alternatives = 0
    truncation: Literal["auto", "disabled"] = "disabled"
    metadata: dict[str, Any] | None = None
    store: bool = True
    previous_response_id: str | None = None

    def formats(self) -> dict[str, ResponseFormat | None]:
        return super().formats() | {"text.format": self.text.format}

    def warnings(self) -> tuple[str, ...]:
        return (_NEVER_TRUNCATED,) if self.truncation == "auto" else ()


def decode(
    body: Json,
    request_id: str,
    headers: Headers = {},  # noqa: B006
    store: ScopedStore | None = None,
    earlier: Sequence[Json] = (),
) -> DecodedRequest:
    """`earlier` holds the items up to `previous_response_id`, and references have been replaced."""
    refuse_unsupported(body | {"previous_response_id": None})
    if body.get("prompt") is not None:
        raise refusal("prompt", "stored prompts are not supported; use instructions and input")
    fields, history = checked(ResponsesBody, body), MessageList()
    fields.require_one_choice()
    items = InputItems(
        [
            *((f"previous_response_id[{at}]", item) for at, item in enumerate(earlier)),
            *((f"input[{at}]", item) for at, item in enumerate(fields.input)),
        ],
        fields.tools,
    )
    if fields.instructions:
        history.enter("instructions")
        history.add(Message("system", fields.instructions))
    if not (messages := items.messages(history, len(earlier))):
        raise refusal("input", "holds no message")
    chat = fields.chat(messages, items.registry)
    scored = fields.top_logprobs or "message.output_text.logprobs" in fields.include
    max_tokens = fields.max_output_tokens or fields.max_tokens
    request = fields.request(request_id, chat, max_tokens, fields.top_logprobs if scored else None)

    summarised = fields.reasoning.summary not in (None, "none") or quirks.reads_only_summaries(headers)
    output = OutputItems(
        request_id, items.registry, summarised, "reasoning.encrypted_content" in fields.include
    )
    keep = partial(store.keep, [*earlier, *fields.input]) if store and store.on and fields.store else None
    encoder = partial(
        ResponsesEncoder,
        settings=_settings(body, fields, chat),
        output=output,
        keep=keep,
        completes_cut_calls=quirks.stops_at_incomplete(headers),
    )
    warnings, held = (*fields.warnings(), *history.warnings), items.registry.not_functions
    return DecodedRequest((request,), fields.stream, encoder, warnings, history.places, held)


def _settings(body: Json, fields: ResponsesBody, chat: Chat) -> Json:
    """The part of the request that a response repeats."""
    choice, asked = chat.tool_choice, body.get("tool_choice")
    named = isinstance(choice, NamedTool)
    functions = {"type": "function", "description": None, "parameters": None}
    return {
        "instructions": fields.instructions,
        "max_output_tokens": fields.max_output_tokens,
        "metadata": fields.metadata,
        "parallel_tool_calls": chat.parallel_calls,
        "previous_response_id": fields.previous_response_id,
        "temperature": fields.temperature,
        "top_p": fields.top_p,
        "text": body.get("text"),
        "tool_choice": asked if named else choice,
        "tools": [
            functions | given | {"strict": True} if tool.type == "function" else given
            for tool, given in zip(fields.tools, body.get("tools") or (), strict=True)
            if tool.type in ("function", "custom", "namespace", "tool_search")
        ],
        "truncation": "disabled",
    }
