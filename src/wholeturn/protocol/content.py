"""A message's content, in any of the three chat formats, read into text, reasoning and images.

Clients send a history again at each turn, so a part that we cannot read must not end the session.
It becomes a note and a warning, unless the user has just attached it and must be told.
"""

import base64
import binascii
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator
from pydantic_core import to_jsonable_python

from wholeturn.core.errors import RequestError
from wholeturn.core.request import IMAGE_MARK, ImageInput, Message, ToolCall
from wholeturn.protocol.body import Json, Many, refusal, shown

Role = Literal["system", "user", "assistant", "tool"]

_SEAL = "wholeturn.1."
_TEXT = ("text", "input_text", "output_text", "reasoning_text", "summary_text")
_IMAGES = ("image_url", "input_image", "image")
_MEDIA = re.compile("audio|video|input_file|encrypted")  # in a part's type
_PACKED = re.compile(r";base64,|(?<![\w+/])[\w+/]{200}", re.ASCII)


def as_parts(given: object) -> list[Any]:
    """Content is a string, a part, or a list of either."""
    parts = [given] if isinstance(given, str | dict) else given
    if not isinstance(parts, list):
        raise ValueError(f"should be a string or a list of parts, not {shown(given)}")
    return [
        {"type": "text", "text": part} if isinstance(part, str) else part
        for part in parts
        if part is not None
    ]


def as_result(given: object) -> list[Any]:
    """Programs also send whatever their function returned, which the model then reads as JSON."""
    parts = given if isinstance(given, list) else [given]
    return as_parts([part if isinstance(part, str | dict | None) else _as_json(part) for part in parts])


Parts = Annotated[Many[Json], BeforeValidator(as_parts, json_schema_input_type=str | list[Json])]
ResultParts = Annotated[Many[Json], BeforeValidator(as_result, json_schema_input_type=Any)]


def joined(texts: Iterable[str | None]) -> str:
    """One text a line. An image needs no line of its own: the template says what stands around it."""
    text = "\n".join(filter(None, texts))
    return text if text.isascii() else IMAGE_MARK.join(_without_joins(text.split(IMAGE_MARK)))


def _without_joins(stretches: list[str]) -> Iterable[str]:
    last = len(stretches) - 1
    for at, stretch in enumerate(stretches):
        after_image = stretch.removeprefix("\n") if at else stretch
        yield after_image.removesuffix("\n") if at < last else after_image


@dataclass(slots=True)
class MessageBuilder:
    """One message, while its parts are read."""

    role: Role
    warnings: list[str]
    refusals: list[RequestError]  # of parts that became notes
    texts: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[ToolCall] = field(default_factory=list)
    images: list[ImageInput] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.texts or self.thoughts or self.calls)

    def message(self, call_id: str | None = None, name: str | None = None) -> Message:
        text, reasoning = joined(self.texts), joined(self.thoughts)
        return Message(self.role, text, reasoning, tuple(self.calls), call_id, name, tuple(self.images))

    def read(self, parts: Iterable[Json], param: str) -> "MessageBuilder":
        for at, part in enumerate(parts):
            self.read_part(part, f"{param}[{at}]")
        return self

    def read_part(self, part: object, param: str) -> None:
        match part:
            case {"type": kind, "text": str(text)} if kind in _TEXT:
                self.texts.append(text)
            case {"type": "refusal", "refusal": str(text)} | {
                "type": "tool_reference",
                "tool_name": str(text),
            }:
                self.texts.append(text)
            case {"type": "resource", "resource": {"text": str(text)}} | {
                "type": "compaction",
                "content": str(text),
            }:
                self.texts.append(text)
            case {"type": "thinking" | "reasoning" | "reasoning_content", **fields}:
                self._read_reasoning(fields)
            case {"type": "redacted_thinking"}:
                self.warnings.append("Redacted reasoning was left out, since only its maker can read it.")
            case {"type": "document" | "search_result", **fields}:
                self._read_document(fields, param)
            case {"type": kind, **fields} if kind in _IMAGES:
                self._read_image(kind, fields, param)
            case {"text": str(text), **rest} if "type" not in rest and not (rest and self.role == "tool"):
                self.texts.append(text)
            case _ if self.role == "tool" and (data := _as_data(part)):
                self.texts.append(data)
            case {"type": kind} if kind in _TEXT:
                self.refusals.append(refusal(param, "has no 'text'"))
            case {"type": str(kind)}:
                self._note(
                    kind, param, f"{shown(kind)} content is not supported; this server reads text and images"
                )
            case _:
                self._note("untyped", param, f"should be a part with a 'type', not {shown(part)}")

    def _read_reasoning(self, part: dict[Any, Any]) -> None:
        """Anthropic, Mistral, LangChain and the AI SDK each have a name for the text."""
        names = ("thinking", "reasoning", "reasoning_content", "text", "content", "summary")
        given = (all_text(part.get(name)) for name in names)
        thought = next(filter(None, given), "") or unseal(
            part.get("signature") or part.get("encrypted_content")
        )
        if thought:
            (self.thoughts if self.role == "assistant" else self.texts).append(thought)

    def _read_document(self, part: dict[Any, Any], param: str) -> None:
        source = part.get("source")
        labels = (part.get("title"), source, part.get("context"))
        self.texts += [label for label in labels if isinstance(label, str)]
        match source if isinstance(source, dict) else part:
            case {"type": "text", "data": str(text)} | {"content": str(text)}:
                self.texts.append(text)
            case {"content": list(parts)}:
                self.read(as_parts(parts), f"{param}.content")
            case _:
                self._note("document", param, "a document must be given as text; PDFs and files are not read")

    def _read_image(self, kind: str, part: dict[Any, Any], param: str) -> None:
        match part:
            case {"image_url": str(url) | {"url": str(url)}} | {"source": {"url": str(url)}}:
                source = url
            case {"source": {"data": str(data)}} | {"data": str(data)} | {"base64": str(data)}:
                source = data if data.startswith("data:") else f"data:;base64,{data}"
            case {"url": str(url)}:
                source = url
            case _:
                return self._note(
                    "image", param, f"{kind} should have a URL or base64 data; file ids are not supported"
                )
        self.texts.append(IMAGE_MARK)
        return self.images.append(ImageInput(source, param))

    def _note(self, kind: str, param: str, cause: str = "") -> None:
        """Put a note in place of a part. With a `cause`, a part in the last user message is refused."""
        if cause:
            self.refusals.append(refusal(param, cause))
        self.texts.append(f"[Left out: {kind[:64]} content, which cannot be read here.]")
        self.warnings.append(f"{param}: {shown(kind)} content cannot be read, so a note took its place.")


def seal(reasoning: str) -> str:
    """Reasoning as a token that clients send back unread. It is packed, not secret, so no key is shared."""
    return _SEAL + base64.b64encode(reasoning.encode()).decode()


def unseal(token: object) -> str:
    """The reasoning in one of our tokens. Another server's holds none that we can read."""
    if not (isinstance(token, str) and token.isascii() and token.startswith(_SEAL)):
        return ""
    try:
        return base64.b64decode(token.removeprefix(_SEAL)).decode(errors="replace")
    except binascii.Error:
        return ""


def _as_json(value: object) -> str:
    return json.dumps(to_jsonable_python(value, fallback=str), ensure_ascii=False)


def _as_data(part: object) -> str | None:
    """A result's own JSON, unless it is an empty part or one that holds media."""
    text = _as_json(part)
    match part:
        case {"type": "file", "file": _}:
            return None
        case {"type": kind, **rest}:
            is_empty = all(each is None for each in rest.values())
            return None if is_empty or _MEDIA.search(str(kind)) or _PACKED.search(text) else text
    return text


def all_text(given: object) -> str:
    match given:
        case str(text) | {"text": str(text)}:
            return text
        case {"thinking": inner}:
            return all_text(inner)
        case list(parts):
            return joined(map(all_text, parts))
    return ""
