"""OpenAI's `/v1/completions`: text or token ids to continue, with no template."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

import msgspec
from pydantic import BeforeValidator

from wholeturn.api.choices import ChoicesEncoder
from wholeturn.api.encoding import (
    DecodedRequest,
    DeltaRun,
    EventBatch,
    ResponseMeta,
    logprob,
    spelling,
    to_json,
)
from wholeturn.core.request import RawPrompt
from wholeturn.protocol.body import Json, checked, refusal
from wholeturn.protocol.generation import Alternatives, GenerationFields, refuse_unsupported

if TYPE_CHECKING:
    from wholeturn.service import Service

DEFAULT_MAX_TOKENS = 16  # OpenAI's and vLLM's, on this route alone
_LOGPROB_FIELDS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")


class CompletionBody(GenerationFields):
    """The body of a text completion."""

    prompt: Any
    echo: bool = False
    logprobs: Annotated[Alternatives | None, BeforeValidator(lambda n: None if n is False else n)] = None
    add_special_tokens: bool = True

    def prompts(self) -> list[str | tuple[int, ...]]:
        batch = isinstance(self.prompt, list) and self.prompt and isinstance(self.prompt[0], str | list)
        if batch:
            return [_source(each, f"prompt[{at}]") for at, each in enumerate(self.prompt)]
        return [_source(self.prompt, "prompt")]


def _source(given: object, param: str) -> str | tuple[int, ...]:
    if isinstance(given, str):
        return given
    if isinstance(given, list) and given and all(type(token) is int for token in given):
        return tuple(given)
    raise refusal(param, "should be a string or a non-empty list of token ids")


def decode(body: Json, request_id: str, service: "Service") -> DecodedRequest:
    refuse_unsupported(body)
    fields = checked(CompletionBody, body)
    if body.get("tools"):
        raise refusal("tools", "is not supported here; use /v1/chat/completions")
    if fields.echo and fields.logprobs is not None:
        raise refusal("echo", "cannot be combined with logprobs, since only generated tokens are scored")
    sources, limit = fields.prompts(), service.limits.max_choices
    if len(sources) > 1 and len(sources) * fields.n > limit:
        asked = f"{len(sources)} prompts with n={fields.n}"
        raise refusal("prompt", f"{asked} pass the limit of {limit} choices (max_choices)")

    first = fields.request(
        request_id, RawPrompt(sources[0], fields.add_special_tokens), fields.max_tokens, fields.logprobs
    )
    # A null asks for no limit. A constraint has an end of its own, which 16 tokens would seldom reach.
    if "max_tokens" not in body and first.constraint is None:
        first = replace(first, max_tokens=max(DEFAULT_MAX_TOKENS, fields.min_tokens))
    others = (
        replace(first, id=f"{request_id}-{at}", prompt=RawPrompt(source, fields.add_special_tokens))
        for at, source in enumerate(sources[1:], 1)
    )

    def encoder(meta: ResponseMeta) -> CompletionEncoder:
        # Called after admission, which has checked the token ids.
        shown = sources if fields.echo else [""] * len(sources)
        texts = [source if isinstance(source, str) else service.detokenize(source) for source in shown]
        echoes = [text for text in texts for _ in range(fields.n)]
        return CompletionEncoder(
            meta, fields.stream_options.include_usage, fields.logprobs is not None, echoes, fields.n
        )

    return DecodedRequest((first, *others), fields.stream, encoder, fields.warnings())


class CompletionEncoder(ChoicesEncoder):
    """Writes text completions."""

    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"
    nothing: ClassVar[Json] = {"text": ""}

    def __init__(
        self, meta: ResponseMeta, include_usage: bool, scored: bool, echoes: Sequence[str], n: int
    ) -> None:
        super().__init__(meta, include_usage, n)
        self._scored = scored
        self._texts = [[echo] for echo in echoes]
        self._logprobs: list[Json] = [{name: [] for name in _LOGPROB_FIELDS} for _ in echoes]
        self._offsets = [0] * meta.choices

    def opening(self, index: int) -> Json:
        return {"text": self._texts[index][0]}

    def deltas(self, index: int, batch: EventBatch) -> list[Json]:
        text = "".join([text for part in batch.parts if isinstance(part, DeltaRun) for text in part.texts])
        if not (text or batch.scores):
            return []
        return [{"text": text, "logprobs": self._scores(index, batch) if self._scored else None}]

    def collect(self, index: int, deltas: Iterable[Json]) -> None:
        for delta in deltas:
            self._texts[index].append(delta["text"])
            for name, values in (delta["logprobs"] or {}).items():
                self._logprobs[index][name] += values

    def content(self, index: int) -> Json:
        return {
            "text": "".join(self._texts[index]),
            "logprobs": self._logprobs[index] if self._scored else None,
        }

    def _scores(self, index: int, batch: EventBatch) -> Json:
        tokens = [spelling(token) for token in batch.scores]
        offsets = []
        for token in tokens:
            offsets.append(self._offsets[index])
            self._offsets[index] += len(token)
        best = [
            msgspec.Raw(to_json({spelling(each): logprob(each) for each in (*token.alternatives, token)}))
            for token in batch.scores
        ]
        own = [logprob(token) for token in batch.scores]
        return dict(zip(_LOGPROB_FIELDS, (tokens, own, best, offsets), strict=True))
