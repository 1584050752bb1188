"""How a turn is held to its constraint, and what is told about it besides the answer."""

from dataclasses import dataclass
from typing import Literal

from wholeturn.core.fields import described

JsonLayout = Literal["natural", "any_order"]
OnConflict = Literal["error", "force"]


@dataclass(frozen=True, slots=True)
class Policy:
    """How a turn is constrained. Each field is a flag for the server's default, and a request field."""

    json_layout: JsonLayout = described("natural", "natural (required keys keep their order) or any_order")
    on_conflict: OnConflict = described(
        "error", "for a fact that the schema cannot hold: error, or force (any valid value)"
    )
    show_schema: bool = described(True, "put the JSON Schema of the answer into the prompt")
    loop_tokens: int = described(
        8192, "tokens of exact repetition that count as a loop; 0 turns the check off"
    )
    stream_arguments: bool = described(False, "send a call's arguments as they are written")


@dataclass(frozen=True, slots=True)
class Extras:
    """What a caller may ask to be told. Each field is a request field, and costs nothing when off."""

    withheld_text: bool = False  # what the model wrote of each call that is withheld
    confidence: bool = False
    sources: bool = False  # where each value stands in the conversation
    trace: bool = False
    return_token_ids: bool = False
    prompt_logprobs: int | None = None  # how many alternatives to report beside each token of the prompt
