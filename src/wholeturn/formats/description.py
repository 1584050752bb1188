"""The data that describes a family. `docs/reference/models.md` explains each field.

A *spelling* is markup as the model writes it, or a list of alternatives with the usual one first.
In it, `~` is optional whitespace, and any whitespace right after the `~` is what usually stands there.
`$name`, `$key`, `$id`, `$index` and `$word` are slots, and so is a regex such as `$/[0-9]+/`.
"""

import re
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import tomli_w
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

from wholeturn.core.errors import SetupError
from wholeturn.formats.pieces import REGEX_SLOT


def _one_or_more(given: Any) -> Any:
    return given if isinstance(given, list | tuple) else (given,)


def _with_sound_slots(spellings: tuple[str, ...]) -> tuple[str, ...]:
    for slot in REGEX_SLOT.findall("\n".join(spellings)):
        try:
            re.compile(slot[2:-1])
        except re.error as error:
            raise ValueError(f"{slot} is not a regex: {error}") from None
    return spellings


_ONE_OR_MORE = BeforeValidator(_one_or_more)
Spelling = Annotated[tuple[str, ...], _ONE_OR_MORE, Field(min_length=1), AfterValidator(_with_sound_slots)]
Names = Annotated[tuple[Annotated[str, Field(min_length=1)], ...], _ONE_OR_MORE]
KeySpelling = Annotated[
    tuple[Annotated[str, Field(pattern=r"(?s).\$key.")], ...], _ONE_OR_MORE, Field(min_length=1)
]
NOTHING = ("",)
_LISTS = ("markers", "end", "detect", "parsers", "fallback_for", "envelopes")


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Block(_Section):
    """The markup on both sides of some text."""

    open: Spelling
    close: Spelling


class Reasoning(Block):
    """The markup around reasoning."""

    parsers: Names = ()  # vLLM's --reasoning-parser names
    prefilled: bool = True  # the prompt's tail can open or close the block
    only_effort: str | None = None  # the one `reasoning_effort` besides "none", if there is only one


class Calls(_Section):
    """The markup around and between calls, but not that of their arguments."""

    open: Spelling = NOTHING
    head: Spelling
    tail: Spelling = NOTHING
    separator: Spelling = NOTHING
    close: Spelling = NOTHING
    bare: Spelling | None = None  # a whole call, head to tail, that leaves its empty arguments out
    name_last: Block | None = None  # around arguments that come before the name; `tail` follows
    parallel: bool = True
    only_at_start: bool = False  # some calls begin with no marker, so they can only start a turn
    ids: Literal["random", "alnum9", "numbered"] = "random"

    @model_validator(mode="after")
    def _head_names_the_tool(self) -> Self:
        naming = self.head + (self.name_last.close if self.name_last else ())
        if not all("$name" in spelling for spelling in naming + (self.bare or ())):
            raise ValueError("each head needs $name")
        return self


class JsonArguments(_Section):
    """Arguments as one JSON object."""

    encoding: Literal["json"] = "json"


class TaggedArguments(_Section):
    """Arguments as tags around each key and value."""

    encoding: Literal["tagged"]
    key: KeySpelling
    json_key: KeySpelling | None = None  # where markup tells JSON from strings; `key[0]` then means a string
    value_end: Spelling
    envelopes: Names = ()  # keys under which the model may put all the arguments, as one JSON object
    python_words: bool = False  # True, False and None are not strings, even where one is allowed
    python_values: bool = False  # nor are lists and objects as Python prints them
    quoted: bool = False  # strings are JSON too
    wrapper: Block | None = None  # may stand around a string, as CDATA does


class ElementArguments(_Section):
    """Arguments as elements that are named after their keys."""

    encoding: Literal["elements"]
    prefix: str = ""  # before every tag
    padding: str = ""  # on both sides of a value, such as a line break
    item: str | None = None  # the element around an item of a list; without one, lists and objects are JSON


class LiteralArguments(_Section):
    """Arguments as Python's or Gemma's literals."""

    encoding: Literal["pythonic", "gemma"]
    quote: str = '<|"|>'  # around Gemma's raw strings


Arguments = JsonArguments | TaggedArguments | ElementArguments | LiteralArguments


class Format(_Section):
    """How a family of models spells a turn."""

    version: Literal[1] = 1
    name: str
    models: str = ""
    parsers: Names = ()  # vLLM's --tool-call-parser names
    fallback_for: Names = ()  # more of those, under which it serves unless the template shows another format
    fallback: bool = False  # for a model whose template never writes a call, so that nothing can be learned
    # Alternatives, each a list of regexes that a chat template must all match. The longest list wins.
    detect: tuple[tuple[str, ...], ...] = ()
    markers: Names = ()
    end: Names = ()
    taught: bool = False  # not the model's own: the prompt explains it, and we write past calls
    reasoning: Reasoning | None = None
    text_open: Spelling = NOTHING
    text_close: Spelling | None = None  # another message may follow it
    trailer: Spelling | None = None  # may end the turn, and is no part of its text
    preamble: Block | None = None  # text before a call, where that has markup of its own
    calls: Calls
    arguments: Annotated[Arguments, Field(discriminator="encoding")] = JsonArguments()

    @model_validator(mode="after")
    def _blocks_can_be_told_from_text(self) -> Self:
        calls = self.calls
        needs_marker = {"reasoning.close": self.reasoning.close if self.reasoning else ()}
        needs_marker["preamble.close"] = self.preamble.close if self.preamble else ()
        needs_marker["text_close"] = self.text_close or ()
        if not calls.only_at_start:
            needs_marker["calls.open (or calls.head)"] = tuple(
                a + b for a in calls.open for b in calls.head + (calls.bare or ())
            )
        for field, spellings in needs_marker.items():
            if not all(re.sub(r"^(~\s*)+", "", spelling).startswith(self.markers) for spelling in spellings):
                raise ValueError(f"{field} must begin with one of `markers`")
        return self

    @model_validator(mode="after")
    def _other_markup_holds_a_marker(self) -> Self:
        needs_marker = {"reasoning.open": self.reasoning.open if self.reasoning else ()}
        match self.arguments:
            case TaggedArguments(value_end=value_end):
                needs_marker["arguments.value_end"] = value_end
            case LiteralArguments(encoding="gemma", quote=quote):
                needs_marker["arguments.quote"] = (quote,)
        for field, spellings in needs_marker.items():
            if not all(any(marker in spelling for marker in self.markers) for spelling in spellings):
                raise ValueError(f"{field} must hold one of `markers`")
        return self


def as_toml(format: Format) -> str:
    """The description as a file that `read_format` reads."""

    def plain(value: Any, single: bool = True) -> Any:
        if isinstance(value, dict):
            return {key: plain(member, key not in _LISTS) for key, member in value.items()}
        return value[0] if single and isinstance(value, tuple) and len(value) == 1 else value

    fields = format.model_dump(exclude_defaults=True, exclude={"name"})
    return tomli_w.dumps({"version": format.version} | plain(fields))


def read_format(file: Path) -> Format:
    try:
        fields = tomllib.loads(file.read_text(encoding="utf-8-sig"))
        return Format.model_validate({"name": file.stem} | _migrated(fields))
    except ValidationError as error:
        faults = (f"{'.'.join(map(str, fault['loc']))} {fault['msg']}".strip() for fault in error.errors())
        raise SetupError(f"{file} does not describe a format: {'; '.join(faults)}") from error
    except UnicodeDecodeError as error:
        raise SetupError(f"{file} is not UTF-8, as TOML must be: save it again in that encoding") from error
    except (OSError, ValueError) as error:
        raise SetupError(f"cannot read the format in {file}: {error}") from error


def _migrated(fields: dict[str, Any]) -> dict[str, Any]:
    """The first release kept some heads in `indented_head`, and gave `only_at_start` as a spelling.

    Earlier releases also had `may_run_on`, for what now holds in every format.
    """
    if isinstance(arguments := fields.get("arguments"), dict):
        arguments.pop("may_run_on", None)
    if isinstance(calls := fields.get("calls"), dict):
        if more := calls.pop("indented_head", None):
            calls["head"] = [*_one_or_more(calls.get("head", ())), *_one_or_more(more)]
        if isinstance(start := calls.get("only_at_start"), list | str) and start != "false":
            calls["only_at_start"] = True
    return fields
