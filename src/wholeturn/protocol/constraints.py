"""The many spellings of "the content must be this", read into one `Constraint`."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, model_validator

from wholeturn.core.request import Constraint, JsonSchema
from wholeturn.protocol.body import Json, Many, WireModel, parse_json, refusal, shown
from wholeturn.schema.walk import closed

_ANY_OBJECT = {"type": "object"}
_Choices = Annotated[Many[str], Field(min_length=1)]


class NamedSchema(WireModel):
    """The field `response_format.json_schema`."""

    schema_: Any = Field(alias="schema")


class ResponseFormat(WireModel):
    """Chat's `response_format`, Responses' `text.format` and Messages' `output_config.format`."""

    model_config = ConfigDict(extra="allow")  # a structural tag's own fields

    type: Literal["text", "json_object", "json_schema", "structural_tag"]
    json_schema: NamedSchema | None = None
    schema_: Any = Field(default=None, alias="schema")

    def constraint(self, param: str) -> Constraint | None:
        if self.type == "structural_tag":
            return Constraint("structural_tag", {"type": self.type, **(self.model_extra or {})}, param)
        schema = self.json_schema.schema_ if self.json_schema else self.schema_
        if self.type == "text":
            if schema is not None:
                raise refusal(f"{param}.type", "is 'text', yet a schema is given; use 'json_schema'")
            return None
        if schema is not None:
            return Constraint("json", read_schema(schema, param), param)
        if self.type == "json_schema":
            field = "json_schema" if param == "response_format" else "schema"
            raise refusal(f"{param}.{field}", "is required when the type is 'json_schema'")
        return Constraint("json", _ANY_OBJECT, param)


class StructuredOutputs(WireModel):
    """vLLM's field `structured_outputs`."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    json_: Any = Field(default=None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: _Choices | None = None
    grammar: str | None = None
    structural_tag: Any = None
    whitespace_pattern: str | None = None
    disable_additional_properties: bool = False
    disable_any_whitespace: bool = False
    disable_fallback: bool = False  # there is one backend

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, given: object) -> object:
        # Ignoring a misspelt key would leave the output free. vLLM's own class adds `_backend`.
        known = [field.alias or name for name, field in cls.model_fields.items()]
        for key, value in given.items() if isinstance(given, dict) else ():
            if key not in known and value is not None and not key.startswith("_"):
                raise ValueError(f"has no field {shown(key)}; its fields are {', '.join(known)}")
        return given


class ConstraintFields(WireModel):
    """Every field of a request that can hold a constraint."""

    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs = StructuredOutputs()
    guided_json: Any = None
    guided_regex: str | None = None
    guided_choice: _Choices | None = None
    guided_grammar: str | None = None
    guided_whitespace_pattern: str | None = None
    structural_tag: Any = None

    def formats(self) -> dict[str, ResponseFormat | None]:
        """The fields that hold a `ResponseFormat`, by name."""
        return {"response_format": self.response_format}

    def constraint(self) -> Constraint | None:
        # "Any object" beside a schema is how clients ask for JSON twice: the schema says more.
        given = sorted(self._constraints(), key=lambda each: each.source == _ANY_OBJECT)
        if not given:
            return None
        first = given[0]
        for other in given[1:]:
            if other.kind != first.kind or other.source not in (first.source, _ANY_OBJECT):
                raise refusal(other.param, f"cannot be combined with {first.param}; give one constraint")
        if first.kind != "json":
            return first
        options = self.structured_outputs
        schema = closed(first.source) if options.disable_additional_properties else first.source
        pattern = options.whitespace_pattern
        if pattern is None:
            pattern = self.guided_whitespace_pattern
        if pattern is None and options.disable_any_whitespace:
            pattern = " "
        return replace(first, source=schema, whitespace_pattern=pattern)

    def _constraints(self) -> Iterator[Constraint]:
        for param, response_format in self.formats().items():
            if response_format and (constraint := response_format.constraint(param)):
                yield constraint
        outputs = self.structured_outputs
        spellings = (
            Constraint("json", outputs.json_, "structured_outputs.json"),
            Constraint(
                "json", _ANY_OBJECT if outputs.json_object else None, "structured_outputs.json_object"
            ),
            Constraint("regex", outputs.regex, "structured_outputs.regex"),
            Constraint("choice", outputs.choice, "structured_outputs.choice"),
            Constraint("grammar", outputs.grammar, "structured_outputs.grammar"),
            Constraint("structural_tag", outputs.structural_tag, "structured_outputs.structural_tag"),
            Constraint("json", self.guided_json, "guided_json"),
            Constraint("regex", self.guided_regex, "guided_regex"),
            Constraint("choice", self.guided_choice, "guided_choice"),
            Constraint("grammar", self.guided_grammar, "guided_grammar"),
            Constraint("structural_tag", self.structural_tag, "structural_tag"),
        )
        for each in spellings:
            if each.source is None:
                continue
            if each.kind == "json":
                yield replace(each, source=read_schema(each.source, each.param))
            elif each.kind == "structural_tag":
                yield replace(each, source=_read_object(each.source, each.param))
            else:
                yield each


def read_schema(given: object, param: str) -> JsonSchema:
    """A JSON Schema, given as itself or as JSON text."""
    schema = parse_json(given, param) if isinstance(given, str) else given
    if not isinstance(schema, dict | bool):
        raise refusal(param, f"should be a JSON Schema object, not {shown(schema)}")
    return schema


def _read_object(given: object, param: str) -> Json:
    value = parse_json(given, param) if isinstance(given, str) else given
    if not isinstance(value, dict):
        raise refusal(param, f"should be an object, not {shown(value)}")
    return value
