"""What an engine is asked to do, and what it answers."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from wholeturn.core.request import Sampling

LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


@dataclass(frozen=True, slots=True)
class MaskRules:
    """Everything that decides which tokens may come next. Plain data, so it can cross to an engine."""

    end_ids: tuple[int, ...]
    grammar: str | None = None  # llguidance's serialised form, for the whole turn
    grammar_start: int = 0  # for a grammar of one value only: how many of the turn's tokens come before it
    banned: tuple[int, ...] = ()  # for the first new token only
    # Soft rules, which yield wherever they would leave no legal token.
    min_tokens: int = 0  # counted from the start of the turn
    allowed_ids: tuple[int, ...] | None = None
    bad_words: tuple[tuple[int, ...], ...] = ()
    excluded: tuple[int, ...] = ()  # like bad words of one token, but cheap however many
    marker_ids: tuple[int, ...] = ()  # may be quoted as text, even if the tokenizer calls them special
    # The turn may end after one of these texts, whatever the grammar says: the model missed a string's end.
    call_endings: tuple[str, ...] = ()

    @property
    def needs_masks(self) -> bool:
        soft_rules = self.min_tokens or self.bad_words or self.excluded or self.allowed_ids is not None
        return bool(self.grammar or self.banned or soft_rules)


@dataclass(frozen=True, slots=True)
class ImageFile:
    """An upright RGB image, as PNG or JPEG, that a worker has decoded to its end."""

    data: bytes = field(repr=False)
    digest: bytes  # of the data and its tenant: the only name by which anything may cache it


@dataclass(frozen=True, slots=True)
class PlacedImage:
    """`prompt[start:end]` is this image. The template wrote one `placeholder` there."""

    file: ImageFile
    start: int
    end: int
    placeholder: int


@dataclass(frozen=True, slots=True)
class Job:
    """Continue `prompt + generated` until an end token, or for `max_new_tokens`."""

    id: str
    prompt: tuple[int, ...]
    generated: tuple[int, ...]  # the turn so far, when it is resumed
    max_new_tokens: int
    rules: MaskRules
    sampling: Sampling  # with the model's defaults filled in; only `seed` and `logprobs` may be None
    adapter: str | None = None
    engine_fields: Mapping[str, Any] = field(default_factory=dict)
    images: tuple[PlacedImage, ...] = ()
    stride: int = 1  # a hint: the engine may gather this many tokens into one step
    key_hints: tuple[tuple[str, ...], ...] = ()  # the keys of each object in their likely order, for drafts
    # When a server that has our hook should apply masks. Until then its tokens are checked as they come.
    masks: Literal["now", "after_slip", "never"] = "now"
    tenant: str = ""
    prompt_logprobs: int | None = None  # alternatives to report for each token of the prompt
    session: str = ""  # the same for all turns of a conversation, for whatever routes jobs further on
    rank: int | None = None  # the data-parallel rank to run on
    trace_context: Mapping[str, str] = field(default_factory=dict)  # the headers of W3C Trace Context

    @property
    def cache_salt(self) -> str | None:
        """Jobs share a cached prefix only if this is equal. No salt of a caller's gives another tenant's."""
        own: str | None = self.engine_fields.get("cache_salt")
        return hashlib.sha256(ascii((self.tenant, own)).encode()).hexdigest() if self.tenant else own


@dataclass(frozen=True, slots=True)
class TokenScore:
    """A token's logprob, and those of the likeliest alternatives."""

    logprob: float
    alternatives: tuple[tuple[int, float], ...] = ()  # (token, logprob), best first
    drafted: bool = field(default=False, compare=False)  # the engine guessed it, and the model agreed
    rank: int | None = None  # 1 for the likeliest token; known only for a token of the prompt


@dataclass(frozen=True, slots=True)
class Step:
    """New tokens, the end token included."""

    tokens: tuple[int, ...] = ()
    # One for each token, when logprobs were asked for: the model's own, before any mask, or None if unknown.
    scores: tuple[TokenScore | None, ...] | None = None
    cached_tokens: int = 0  # of the job's prompt; on any one step, if the engine can tell
    overruled: tuple[tuple[int, int], ...] = ()  # (position in the turn, the token that a mask forbade)
    prompt_scores: tuple[TokenScore, ...] | None = None  # if asked for: from the prompt's second token on
