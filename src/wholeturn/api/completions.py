"""OpenAI's `/v1/completions`: text or token ids to continue, with no template."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar

import msgspec
from pydantic import BeforeValidator

from wholeturn.api.choices import ChoicesEncoder
from wholeturn.api.encoding import (
    DecodedRequest,
    DeltaRun,
    EventBatch,
    ResponseMeta,
    logprob,
    prompt_logprobs,
    spelling,
    to_json,
)
from wholeturn.core.events import Finished, ScoredToken
from wholeturn.core.request import RawPrompt, Stopping
from wholeturn.protocol.body import Json, checked, refusal
from wholeturn.protocol.generation import Alternatives, GenerationFields, TokenId, refuse_unsupported
from wholeturn.service import Service

DEFAULT_MAX_TOKENS = 16  # OpenAI's and vLLM's, on this route alone
_LOGPROB_FIELDS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")


class CompletionBody(GenerationFields):
    """The body of a text completion."""

    prompt: Any
    max_tokens: TokenId | None = None  # 0, with `echo`, asks only for the prompt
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


def decode(body: Json, request_id: str, service: Service) -> DecodedRequest:
    refuse_unsupported(body)
    fields = checked(CompletionBody, body)
    if body.get("tools"):
        raise refusal("tools", "is not supported here; use /v1/chat/completions")
    if body.get("documents"):
        raise refusal("documents", "is not supported here; use /v1/chat/completions")
    if fields.max_tokens == 0 and not fields.echo:
        raise refusal("max_tokens", "should be 1 or more, unless echo is true")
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
    if fields.max_tokens == 0:  # an engine must write one token, which is not shown
        first = replace(first, max_tokens=1, constraint=None, stopping=Stopping())
    if fields.echo and fields.logprobs is not None:
        alternatives = max(fields.logprobs, fields.prompt_logprobs or 0)
        first = replace(first, extras=replace(first.extras, prompt_logprobs=alternatives))
    others = (
        replace(first, id=f"{request_id}-{at}", prompt=RawPrompt(source, fields.add_special_tokens))
        for at, source in enumerate(sources[1:], 1)
    )

    def encoder(meta: ResponseMeta) -> CompletionEncoder:
        # Called after admission, which has checked the token ids and truncated the prompts.
        shown = (meta.prompts if first.truncation else sources) if fields.echo else [""] * len(sources)
        texts = [source if isinstance(source, str) else service.detokenize(source) for source in shown]
        return CompletionEncoder(meta, fields, [text for text in texts for _ in range(fields.n)])

    return DecodedRequest((first, *others), fields.stream, encoder, fields.warnings())


class CompletionEncoder(ChoicesEncoder):
    """Writes text completions."""

    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"
    nothing: ClassVar[Json] = {"text": ""}

    def __init__(self, meta: ResponseMeta, asked: CompletionBody, echoes: Sequence[str]) -> None:
        super().__init__(meta, asked)
        self._alternatives = asked.logprobs
        self._echo = asked.echo
        self._texts = [[echo] for echo in echoes]
        self._logprobs: list[Json] = [{name: [] for name in _LOGPROB_FIELDS} for _ in echoes]
        self._offsets = [0] * meta.choices
        self._about_prompts: list[Json] = [
            {"prompt_token_ids": meta.prompts[index // asked.n]} if asked.return_token_ids else {}
            for index in range(meta.choices)
        ]

    def opening(self, index: int) -> Json:
        return {"text": self._texts[index][0], **self._about_prompts[index]}

    def feed(self, index: int, batch: EventBatch) -> bytes:
        if self._asked.max_tokens == 0:
            ending = batch.finished and Finished("length", 0, tokens=batch.finished.tokens and ())
            batch = EventBatch(prompt_scores=batch.prompt_scores, finished=ending)
        return super().feed(index, batch)

    def deltas(self, index: int, batch: EventBatch) -> list[Json]:
        scores = batch.scores
        if batch.prompt_scores and self._asked.prompt_logprobs is not None:
            self._about_prompts[index]["prompt_logprobs"] = prompt_logprobs(batch.prompt_scores)
        if self._echo and self._alternatives is not None:
            # Evaluation harnesses take the last entry for the model's one token, even if that ended the turn.
            end = batch.finished and batch.finished.end_token
            scores = [*(batch.prompt_scores or ()), *scores, *([end] if end else ())]
        text = "".join([text for part in batch.parts if isinstance(part, DeltaRun) for text in part.texts])
        if not (text or scores):
            return []
        return [
            {"text": text, "logprobs": None if self._alternatives is None else self._scores(index, scores)}
        ]

    def collect(self, index: int, deltas: Iterable[Json]) -> None:
        for delta in deltas:
            self._texts[index].append(delta["text"])
            for name, values in (delta["logprobs"] or {}).items():
                self._logprobs[index][name] += values

    def content(self, index: int) -> Json:
        logprobs = None if self._alternatives is None else self._logprobs[index]
        return {"text": "".join(self._texts[index]), "logprobs": logprobs, **self._about_prompts[index]}

    def _scores(self, index: int, scores: Sequence[ScoredToken]) -> Json:
        tokens = [spelling(token, self._asked.return_tokens_as_token_ids) for token in scores]
        offsets = []
        for token in tokens:
            offsets.append(self._offsets[index])
            self._offsets[index] += len(token)
        own = [None if math.isnan(token.logprob) else logprob(token) for token in scores]
        best = [None if math.isnan(token.logprob) else self._best(token) for token in scores]
        return dict(zip(_LOGPROB_FIELDS, (tokens, own, best, offsets), strict=True))

    def _best(self, token: ScoredToken) -> msgspec.Raw:
        """Parts of characters are all spelled alike, and the likeliest of them counts."""
        best: dict[str, float] = {}
        for each in (*token.alternatives[: self._alternatives], token):
            best.setdefault(spelling(each, self._asked.return_tokens_as_token_ids), logprob(each))
        return msgspec.Raw(to_json(best))
