"""A request as the core sees it, whichever wire format or library call it came from."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from wholeturn.core.policy import Extras

JsonSchema = Mapping[str, Any] | bool
OnLimit = Literal["report", "accept", "truncate"]

TEXT_INPUT = "input"
IMAGE_MARK = "\udffc"  # an image's place in a message; no valid text holds a lone surrogate


@dataclass(frozen=True, slots=True)
class Tool:
    """A function that the model may call."""

    name: str
    description: str | None = None
    parameters: JsonSchema | None = None  # None: the tool takes no arguments
    grammar: "Constraint | None" = None  # for a custom tool: what its one argument, `TEXT_INPUT`, must match


@dataclass(frozen=True, slots=True)
class NamedTool:
    """A `tool_choice` that demands a call of this tool."""

    name: str


ToolChoice = Literal["auto", "none", "required"] | NamedTool


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A call that the model made, now or earlier in the conversation."""

    id: str
    name: str
    arguments: str  # JSON text; in history it may be cut off or empty


@dataclass(frozen=True, slots=True)
class ImageInput:
    """As the caller gave it: a URL, or a file's bytes. An engine gets only an `ImageFile`."""

    source: str | bytes = field(repr=False)
    param: str = "messages"  # the part to name in a refusal


@dataclass(frozen=True, slots=True)
class Message:
    """One message of a conversation."""

    role: Literal["system", "user", "assistant", "tool"]
    content: str = ""
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()
    call_id: str | None = None  # the call that a tool message answers
    name: str | None = None
    images: tuple[ImageInput, ...] = ()  # one for each `IMAGE_MARK` in the content


@dataclass(frozen=True, slots=True)
class Chat:
    """A conversation to render with the chat template, with its tools and reasoning settings."""

    messages: tuple[Message, ...]
    tools: tuple[Tool, ...] = ()
    tool_choice: ToolChoice = "auto"
    parallel_calls: bool = True
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    reasoning_effort: str | None = None
    thinking_budget_tokens: int | None = None
    include_reasoning: bool = True
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    documents: tuple[Mapping[str, Any], ...] = ()  # for the model to answer from


@dataclass(frozen=True, slots=True)
class RawPrompt:
    """Text or token ids to continue, with no template and no format."""

    source: str | tuple[int, ...]
    add_special_tokens: bool = True


@dataclass(frozen=True, slots=True)
class Constraint:
    """What the visible content must be.

    `source` by kind: a JSON Schema; a regex; a list of strings; Lark or GBNF text; a structural
    tag as a mapping. "Any JSON object" is the schema `{"type": "object"}`.
    """

    kind: Literal["json", "regex", "choice", "grammar", "structural_tag"]
    source: Any
    param: str = "response_format"  # the field to name in a refusal
    whitespace_pattern: str | None = None  # after JSON's commas and colons; None is one space


@dataclass(frozen=True, slots=True)
class Sampling:
    """How to choose among allowed tokens. None means the model's default, filled in before an engine runs."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None  # 0 or less: no limit
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    logprobs: int | None = None  # how many alternatives to report beside each token


@dataclass(frozen=True, slots=True)
class Stopping:
    """Where free text ends, and what it may hold. A constraint outranks these settings."""

    strings: tuple[str, ...] = ()
    token_ids: frozenset[int] = frozenset()
    include_stop_string: bool = False
    min_tokens: int = 0
    ignore_eos: bool = False
    bad_words: tuple[str, ...] = ()
    allowed_token_ids: tuple[int, ...] | None = None


@dataclass(frozen=True, slots=True)
class Truncation:
    """The most tokens of a prompt to keep, and the side from which the others are dropped."""

    tokens: int | None  # None: as many as leave room for `max_tokens`
    side: Literal["left", "right"] = "left"


@dataclass(frozen=True, slots=True)
class Request:
    """What to generate: a prompt, a constraint, and the settings for `n` choices."""

    id: str
    prompt: Chat | RawPrompt
    model: str | None = None  # None: the served model
    constraint: Constraint | None = None
    sampling: Sampling = Sampling()
    stopping: Stopping = Stopping()
    max_tokens: int | None = None  # None: up to the context
    n: int = 1
    on_limit: OnLimit | None = None  # None: the server's default
    policy: Mapping[str, Any] = field(default_factory=dict)  # the fields of `Policy` that it sets
    extras: Extras = Extras()  # noqa: RUF009
    skip_special_tokens: bool = True
    streamed: bool = True  # False: nobody reads the answer before its end
    # Fields that only some engines honour, such as `priority`. The service refuses the others by name.
    engine_fields: Mapping[str, Any] = field(default_factory=dict)
    # Whose request it is: opaque, and "" on a server without keys. Tenants share no cache, and queue fairly.
    tenant: str = ""
    batch: str = ""  # the same for requests that came as one, which then share the queue as one
    trace_context: Mapping[str, str] = field(default_factory=dict)  # the caller's W3C headers
    truncation: Truncation | None = None
