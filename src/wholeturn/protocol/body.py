"""From the bytes of a request to checked values. Every refusal names the field and the cause."""

import json
import math
import re
import reprlib
from collections.abc import Iterable
from copy import deepcopy
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from wholeturn.core.errors import BodyTooLarge, RequestError

Json = dict[str, Any]

# A schema nests two JSON levels for each of its own, so this admits the default `max_schema_depth`
# and still lets later code recurse over a body.
MAX_DEPTH = 300
# The parser holds the GIL, for a time that follows the number of values more than the size.
# Separators bound that number, and can be counted without parsing.
MAX_SEPARATORS = 1_200_000

# What clients send again at each turn. A string that was cut inside a character is mended there.
_HISTORY_FIELDS = ("messages", "input", "system", "instructions", "tools")
_SURROGATE = re.compile("[\ud800-\udfff]")
_T = TypeVar("_T")
_W = TypeVar("_W", bound="WireModel")

# A list whose validation stops at the first fault, so a million bad items cost no more than one.
Many = Annotated[list[_T], Field(fail_fast=True)]


class WireModel(BaseModel):
    """An object in a request. A null field counts as absent, and unknown fields are ignored."""

    model_config = ConfigDict(allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, given: object) -> object:
        if not isinstance(given, dict):
            raise ValueError(f"should be an object, not {shown(given)}")
        return {key: value for key, value in given.items() if value is not None}


def checked(model: type[_W], body: Json, within: str = "") -> _W:
    """Validate `body`, or raise a refusal. `within` names its field, if it is a part of the request."""
    try:
        return model.model_validate(body)
    except ValidationError as error:
        fault = error.errors(include_url=False)[0]
    param = ".".join(filter(None, (within, _field_name(fault["loc"]))))
    match fault["type"]:
        case "missing":
            cause = "is required"
        case "value_error":
            cause = str(fault["ctx"]["error"])
        case "too_short":
            cause = "should not be empty"
        case _:
            cause = f"{fault['msg'].removeprefix('Input ')} (got {shown(fault['input'])})"
    raise refusal(param, cause)


def refusal(param: str, cause: str) -> RequestError:
    return RequestError(f"{param or 'The request body'}: {cause}.", param or None)


def shown(value: object) -> str:
    """A caller's value, short enough for a message."""
    return reprlib.repr(value)


def parse_body(body: bytes, warnings: list[str]) -> Json:
    try:
        text = body.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise refusal("", f"is not UTF-8 (at byte {error.start})") from None
    value = parse_json(text, warnings=warnings)
    if not isinstance(value, dict):
        raise refusal("", f"should be a JSON object, not {shown(value)}")
    return value


def parse_json(text: str, param: str = "", warnings: list[str] | None = None) -> Any:
    """Parse JSON that any later step can serialise, encode and recurse over."""
    if len(text) > MAX_SEPARATORS and sum(map(text.count, ",:[{")) > MAX_SEPARATORS:
        raise BodyTooLarge(
            f"The request holds more than {MAX_SEPARATORS:,} commas, colons and brackets.", param or None
        )
    try:
        value = json.loads(text)
    except RecursionError:
        raise refusal(param, f"is nested more than {MAX_DEPTH} levels deep") from None
    except ValueError as error:
        raise refusal(param, f"is not valid JSON ({str(error).partition(';')[0]})") from None
    return _sanitised(value, [param] if param else [], [] if warnings is None else warnings)


def mended_history(messages: list[Any], warnings: list[str]) -> list[Any]:
    """A copy of messages that came as Python objects, checked and mended as parsed JSON is."""
    return list(_sanitised(deepcopy(messages), ["messages"], warnings))


def _sanitised(value: Any, path: list[str | int], warnings: list[str]) -> Any:
    """Refuse or mend what Python's parser lets through."""
    if isinstance(value, str):
        return value if value.isascii() else _whole_characters(value, path, warnings)
    if isinstance(value, dict | list):
        if len(path) >= MAX_DEPTH:
            raise refusal(_field_name(path[:1]), f"is nested more than {MAX_DEPTH} levels deep")
        if isinstance(value, dict) and not all(map(str.isascii, map(str, value))):
            value = {_whole_characters(str(key), path, warnings): item for key, item in value.items()}
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            path.append(key)
            value[key] = _sanitised(item, path, warnings)
            path.pop()
    elif isinstance(value, float) and not math.isfinite(value):
        raise refusal(_field_name(path), "should be a finite number; JSON has no NaN or Infinity")
    return value


def _whole_characters(text: str, path: list[str | int], warnings: list[str]) -> str:
    if not (half := _SURROGATE.search(text)):
        return text
    param, fault = _field_name(path), f"holds a lone surrogate, \\u{ord(half[0]):x}"
    if not path or path[0] not in _HISTORY_FIELDS:
        message = f"{param or 'The request body'}: {fault}; was a string cut inside a character?"
        raise RequestError(message, param or None)
    warnings.append(f"{param}: {fault}, which was read as U+FFFD.")
    return _SURROGATE.sub("\ufffd", text)


def _field_name(path: Iterable[str | int]) -> str:
    steps = (f"[{step}]" if isinstance(step, int) else f".{step[:80]}" for step in path if step != "[key]")
    return "".join(steps).removeprefix(".")
