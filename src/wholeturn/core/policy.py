"""How a turn is held to its constraint, and what is told about it besides the answer."""

from dataclasses import dataclass, field
from typing import Literal, TypeVar

JsonLayout = Literal["natural", "any_order", "fixed"]
_Value = TypeVar("_Value")


def _option(default: _Value, meaning: str) -> _Value:
    return field(default=default, metadata={"help": meaning})


@dataclass(frozen=True, slots=True)
class Policy:
    """Each field is a flag, which sets the server's default, and a request field of the same name."""

    json_layout: JsonLayout = _option(  # noqa: RUF009
        "natural", "natural (required keys keep their order), any_order, or fixed (one order and spacing)"
    )
    show_schema: bool = _option(True, "put the JSON Schema of the answer into the prompt")
    loop_tokens: int = _option(8192, "tokens of exact repetition that count as a loop; 0 turns the check off")
    stream_arguments: bool = _option(False, "send a call's arguments as they are written")


@dataclass(frozen=True, slots=True)
class Extras:
    """What a caller may ask to be told. Each field is a request field, and costs nothing when off."""

    withheld_text: bool = False  # what the model wrote of each call that is withheld
    confidence: bool = False
    trace: bool = False
