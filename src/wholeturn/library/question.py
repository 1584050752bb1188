"""A caller's Python types and functions, as a request and as the means to read its answer."""

import asyncio
import inspect
import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypedDict

from pydantic import ConfigDict, Field, GetJsonSchemaHandler, PydanticUserError, TypeAdapter, create_model
from pydantic.fields import FieldInfo
from pydantic_core import CoreSchema

from wholeturn.core.policy import JsonLayout, OnConflict
from wholeturn.core.request import OnLimit
from wholeturn.library.prompts import Prompt, messages_of
from wholeturn.schema.walk import closed

Function = Callable[..., Any]


class _Quoted:
    def __get_pydantic_json_schema__(
        self, schema: CoreSchema, handler: GetJsonSchemaHandler
    ) -> dict[str, Any]:
        return handler(schema) | {"x-quote": True}


# A string that must be a passage of the conversation, apart from case and spacing.
Quote = Annotated[str, _Quoted()]


class Options(TypedDict, total=False):
    """After the first three, these are the fields of a chat completion."""

    tools: Sequence[Function]
    system: str | None  # a system message, put before the prompt
    retries: int  # how often to ask again when a Pydantic validator rejects the answer
    max_tokens: int | None
    on_limit: OnLimit
    on_conflict: OnConflict
    temperature: float
    top_p: float
    top_k: int
    min_p: float
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    seed: int
    stop: Sequence[str]
    tool_choice: Literal["auto", "none", "required"]
    parallel_tool_calls: bool
    reasoning_effort: str
    thinking_token_budget: int
    chat_template_kwargs: Mapping[str, Any]
    json_layout: JsonLayout
    show_schema: bool
    loop_tokens: int
    withheld_text: bool
    confidence: bool
    sources: bool
    trace: bool


@dataclass(frozen=True, slots=True)
class OfferedFunction:
    """A Python function as a tool: its description for the model, and the reader of its arguments."""

    function: Function
    described: dict[str, Any]
    read_arguments: Callable[[str], dict[str, Any]]


class Question:
    """What is asked of every prompt in a call: the output type, the tools and the options."""

    def __init__(self, output: Any, options: Options) -> None:
        if unknown := options.keys() - Options.__annotations__.keys():
            raise TypeError(
                f"unknown option {min(unknown)!r}: use one of {', '.join(Options.__annotations__)}"
            )
        offered = [_offer(function) for function in options.get("tools", ())]
        self.functions = {each.described["name"]: each for each in offered}
        self.constraint, self.read_value = _constraint(output)
        self.must_call = options.get("tool_choice") == "required"
        self.retries = options.get("retries", 0)
        self._system = options.get("system")
        self._body = {name: value for name, value in options.items() if name not in ("system", "retries")} | {
            "structured_outputs": self.constraint,
            "tools": [{"type": "function", "function": each.described} for each in offered],
        }

    async def messages(self, prompt: Prompt) -> list[dict[str, Any]]:
        # Reading and packing images would hold up every other answer.
        own = messages_of(prompt) if isinstance(prompt, str) else await asyncio.to_thread(messages_of, prompt)
        return [{"role": "system", "content": self._system}, *own] if self._system else own

    def body(self, messages: list[dict[str, Any]]) -> dict[str, Any]:
        return self._body | {"messages": messages}


def _constraint(output: Any) -> tuple[dict[str, Any] | None, Callable[[str], Any]]:
    if output is None or output is str:
        return None, str
    if isinstance(output, re.Pattern):
        flags = "".join(
            letter for letter, flag in {"i": re.I, "s": re.S, "x": re.X}.items() if output.flags & flag
        )
        return {"regex": f"(?{flags}){output.pattern}" if flags else output.pattern}, str
    if isinstance(output, Mapping):
        return {"json": dict(output)}, json.loads
    if isinstance(output, str):
        raise TypeError(
            "output cannot be a string: give a type, a JSON Schema, or re.compile(...) for a regex"
        )
    try:
        adapter: TypeAdapter[Any] = TypeAdapter(output)
        return {"json": closed(adapter.json_schema())}, adapter.validate_json
    except PydanticUserError as error:
        raise TypeError(f"output={output!r} has no JSON Schema: {error.message}") from error


def _offer(function: Function) -> OfferedFunction:
    if not (name := getattr(function, "__name__", None)):
        raise TypeError(f"a tool needs a name, and {function!r} has none: wrap it in a function")
    parameters = inspect.signature(function, eval_str=True).parameters
    fields: dict[str, Any] = {}
    for number, parameter in enumerate(parameters.values()):
        if parameter.kind is parameter.POSITIONAL_ONLY:
            raise TypeError(
                f"{name} takes {parameter.name!r} by position only, and a model passes arguments by name"
            )
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            fields[f"field{number}"] = _as_field(parameter)
    try:
        model = create_model(name, __config__=ConfigDict(extra="forbid"), **fields)
        schema = closed(model.model_json_schema())
    except PydanticUserError as error:
        raise TypeError(f"the parameters of {name} have no JSON Schema: {error.message}") from error

    def read_arguments(text: str) -> dict[str, Any]:
        given = model.model_validate_json(text)
        # Left to its default, a parameter such as `litres: float = Field(1.0)` would get the `Field` itself.
        return {
            name: getattr(given, key)
            for key, name in ((key, str(each.alias)) for key, each in model.model_fields.items())
            if key in given.model_fields_set or isinstance(parameters[name].default, FieldInfo)
        }

    described = {"name": name, "description": inspect.getdoc(function), "parameters": schema}
    return OfferedFunction(function, described, read_arguments)


def _as_field(parameter: inspect.Parameter) -> tuple[Any, Any]:
    """A type and a default for `create_model`. It has an alias, since no field may be named `json`."""
    annotation = Any if parameter.annotation is parameter.empty else parameter.annotation
    default, named = parameter.default, Field(alias=parameter.name)
    if isinstance(default, FieldInfo):
        return Annotated[annotation, default], named
    return Annotated[annotation, named], ... if default is parameter.empty else default
