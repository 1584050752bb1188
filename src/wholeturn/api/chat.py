"""OpenAI's `/v1/chat/completions`: a turn as a chat completion, whole or in chunks."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import ClassVar

from wholeturn.api.choices import ChoicesEncoder
from wholeturn.api.encoding import (
    DecodedRequest,
    DeltaRun,
    EventBatch,
    ResponseMeta,
    prompt_logprobs,
    token_logprobs,
)
from wholeturn.core.events import CallBegun, CallMade
from wholeturn.core.request import ToolCall
from wholeturn.protocol import chat
from wholeturn.protocol.body import Json
from wholeturn.protocol.tools import ToolRegistry, text_of_arguments


def decode(body: Json, request_id: str) -> DecodedRequest:
    asked = chat.read(body, request_id)
    encoder = partial(ChatEncoder, asked=asked.fields, registry=asked.registry)
    held = asked.registry.not_functions
    return DecodedRequest((asked.request,), asked.fields.stream, encoder, asked.warnings, asked.places, held)


@dataclass(slots=True)
class _Collected:
    """One choice of a whole response."""

    reasoning: list[str] = field(default_factory=list)
    text: list[str] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)
    logprobs: list[object] = field(default_factory=list)


class ChatEncoder(ChoicesEncoder):
    """Writes chat completions."""

    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    nothing: ClassVar[Json] = {"delta": {}}

    def __init__(self, meta: ResponseMeta, asked: chat.ChatBody, registry: ToolRegistry) -> None:
        super().__init__(meta, asked)
        self._scored = asked.logprobs
        self._about_prompt: Json = {"prompt_token_ids": meta.prompts[0]} if asked.return_token_ids else {}
        self._registry = registry
        self._streaming: dict[int, int] = {}  # by choice, the call whose arguments are going out
        self._collected = [_Collected() for _ in range(0 if meta.stream else meta.choices)]

    def about_prompt(self) -> Json:
        return self._about_prompt

    def opening(self, index: int) -> Json:
        return {"delta": {"role": "assistant", "content": ""}}

    def deltas(self, index: int, batch: EventBatch) -> list[Json]:
        if batch.prompt_scores and index == 0:
            self._about_prompt["prompt_logprobs"] = prompt_logprobs(batch.prompt_scores)
        deltas: list[Json] = [{"delta": delta} for part in batch.parts if (delta := self._delta(index, part))]
        if batch.scores:
            deltas = deltas or [{"delta": {}}]
            scores = token_logprobs(batch.scores, self._asked.return_tokens_as_token_ids)
            deltas[-1]["logprobs"] = {"content": scores, "refusal": None}
        return deltas

    def collect(self, index: int, deltas: Iterable[Json]) -> None:
        collected = self._collected[index]
        for each in deltas:
            match each["delta"]:
                case {"content": text}:
                    collected.text.append(text)
                case {"reasoning": text}:
                    collected.reasoning.append(text)
                case {"tool_calls": [call]}:
                    del call["index"]
                    collected.calls.append(call)
            if "logprobs" in each:
                collected.logprobs += each["logprobs"]["content"]

    def content(self, index: int) -> Json:
        collected = self._collected[index]
        text, reasoning = "".join(collected.text), "".join(collected.reasoning)
        message: Json = {
            "role": "assistant",
            "content": text,
            "refusal": None,
            **_reasoning(reasoning or None),
        }
        if collected.calls:
            message |= {"content": text or None, "tool_calls": collected.calls}
        logprobs = {"content": collected.logprobs, "refusal": None} if self._scored else None
        return {"message": message, "logprobs": logprobs}

    def _delta(self, index: int, part: DeltaRun | CallBegun | CallMade) -> Json | None:
        if isinstance(part, DeltaRun):
            text = "".join(part.texts)
            if part.kind != "arguments":
                return {"content": text} if part.kind == "text" else _reasoning(text)
            if index not in self._streaming:  # the note on a custom tool's cut call
                return None
            return {"tool_calls": [{"index": self._streaming[index], "function": {"arguments": text}}]}
        streamed = self._streaming.pop(index, None)
        if isinstance(part, CallMade):
            return None if streamed == part.index else self._call(part.index, part.call)
        if self._registry.origin(part.name).kind == "custom":
            return None  # a cut call: chat has no way to say that its empty input must not be run
        self._streaming[index] = part.index
        return self._call(part.index, ToolCall(part.id, part.name, ""))

    def _call(self, number: int, call: ToolCall) -> Json:
        if (kind := self._registry.origin(call.name).kind) == "custom":
            called = {"name": call.name, "input": text_of_arguments(call.arguments)}
        else:
            called = {"name": call.name, "arguments": call.arguments}
        # In a chunk, OpenAI's types admit "function" or no type at all.
        typed = {} if kind == "custom" and self._meta.stream else {"type": kind}
        return {"tool_calls": [{"index": number, "id": call.id, **typed, kind: called}]}


def _reasoning(text: str | None) -> Json:
    # vLLM's name, and DeepSeek's. Clients read one or the other.
    return {"reasoning": text, "reasoning_content": text}
