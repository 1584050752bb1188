"""The fields that every generating route shares: sampling, stopping, and those that we refuse."""

from dataclasses import fields
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, ValidatorFunctionWrapHandler, WrapValidator

from wholeturn.core.policy import Extras, JsonLayout, OnConflict, Policy
from wholeturn.core.request import Chat, OnLimit, RawPrompt, Request, Sampling, Stopping, Truncation
from wholeturn.protocol.body import Json, Many, WireModel, refusal
from wholeturn.protocol.constraints import ConstraintFields

MAX_LOGPROBS = 20
_INT32 = 2**31 - 1

Count = Annotated[int, Field(ge=1, le=_INT32)]
TokenId = Annotated[int, Field(ge=0, le=_INT32)]
Alternatives = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
_Int64 = Annotated[int, Field(ge=-(2**63), lt=2**63)]


def _listed(given: object) -> object:
    return [given] if isinstance(given, str) else given


def _entry_by_entry(given: object, validate: ValidatorFunctionWrapHandler) -> object:
    """Stop at a mapping's first fault. Pydantic would hold the GIL while it listed them all."""
    if not isinstance(given, dict):
        return validate(given)
    return dict(validate({key: value}).popitem() for key, value in given.items())


Strings = Annotated[Many[str], BeforeValidator(_listed, json_schema_input_type=str | list[str])]

_USE_STRUCTURED_OUTPUTS = "use structured_outputs"
_TEXT_ONLY = "this server writes text only, and reads text and images"

# Fields that would change the answer and that we cannot honour: advice, then the values that ask for nothing.
_UNSUPPORTED: dict[str, tuple[str, tuple[object, ...]]] = {
    "audio": (_TEXT_ONLY, ()),
    "modalities": (_TEXT_ONLY, (["text"], [])),
    "prompt_embeds": (_TEXT_ONLY, ()),
    "mm_payload": (_TEXT_ONLY, ()),
    "functions": ("use tools", ([],)),
    "function_call": ("use tool_choice", ("none", "auto")),
    "json_schema": (_USE_STRUCTURED_OUTPUTS, ()),
    "regex": (_USE_STRUCTURED_OUTPUTS, ("",)),
    "grammar": (_USE_STRUCTURED_OUTPUTS, ("",)),
    "ebnf": (_USE_STRUCTURED_OUTPUTS, ("",)),
    "extra_body": ("put its fields at the top level, as the SDKs do", ({},)),
    "chat_template": ("start the server with --chat-template", ("",)),
    "use_beam_search": ("use n to sample several choices", (False,)),
    "suffix": ("write the model's fill-in-the-middle markers in the prompt", ("",)),
    "repetition_detection": ("loops are always ended", ({},)),
    "logprob_token_ids": ("use top_logprobs", ([],)),
    "return_token_offsets": ("use /tokenize", (False,)),
    "return_prompt_text": ("use /tokenize", (False,)),
    "logits_processors": ("remove it", ([],)),
    "moderation": ("remove it", ()),
    "kv_transfer_params": ("remove it", ({},)),
    "ec_transfer_params": ("remove it", ({},)),
    "web_search_options": ("offer search as a function tool", ()),
    "mcp_servers": ("offer their tools as functions", ([],)),
    "previous_response_id": ("it belongs to /v1/responses", ("",)),
    "conversation": ("use previous_response_id, or send the whole conversation", ()),
    "container": ("remove it", ()),
    "background": ("wait for the answer, or stream it", (False,)),
}


def refuse_unsupported(body: Json) -> None:
    for name, (advice, neutral) in _UNSUPPORTED.items():
        if (value := body.get(name)) is not None and value not in neutral:
            raise refusal(name, f"is not supported; {advice}")


class StreamOptions(WireModel):
    """The field `stream_options`."""

    include_usage: bool = False
    continuous_usage_stats: bool = False


class GenerationFields(ConstraintFields):
    """The fields of every request that generates."""

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    on_limit: OnLimit | None = None
    json_layout: JsonLayout | None = None
    on_conflict: OnConflict | None = None
    show_schema: bool | None = None
    loop_tokens: int | None = Field(default=None, ge=0, le=_INT32)
    stream_arguments: bool | None = None
    withheld_text: bool = False
    confidence: bool = False
    sources: bool = False
    trace: bool = False
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    prompt_logprobs: Alternatives | None = None
    truncate_prompt_tokens: int | None = Field(default=None, ge=-1, le=_INT32)  # -1: to fit the context
    truncation_side: Literal["left", "right"] = "left"
    request_id: Annotated[str, Field(max_length=256)] | None = None
    max_tokens: Count | None = None
    n: Count = 1
    best_of: Count | None = None

    temperature: float | None = Field(default=None, ge=0, le=2)
    top_p: float | None = Field(default=None, ge=0, le=1)
    top_k: int | None = Field(default=None, ge=-1, le=_INT32)
    min_p: float | None = Field(default=None, ge=0, le=1)
    repetition_penalty: float | None = Field(default=None, gt=0)
    presence_penalty: float | None = Field(default=None, ge=-2, le=2)
    frequency_penalty: float | None = Field(default=None, ge=-2, le=2)
    seed: _Int64 | None = None
    logit_bias: Annotated[dict[TokenId, float], WrapValidator(_entry_by_entry)] = Field(default_factory=dict)

    stop: Strings = Field(default_factory=list)
    stop_token_ids: Many[TokenId] = Field(default_factory=list)
    include_stop_str_in_output: bool = False
    min_tokens: int = Field(default=0, ge=0, le=_INT32)
    ignore_eos: bool = False
    bad_words: Strings = Field(default_factory=list)
    allowed_token_ids: Annotated[Many[TokenId], Field(min_length=1)] | None = None
    skip_special_tokens: bool = True

    priority: _Int64 = 0
    cache_salt: str | None = None
    watermarking: bool | None = None
    vllm_xargs: dict[str, Any] | None = None

    def request(
        self, request_id: str, prompt: Chat | RawPrompt, max_tokens: int | None, logprobs: int | None = None
    ) -> Request:
        if self.best_of not in (None, 1, self.n):
            raise refusal("best_of", "is not supported; ask for n choices and pick one")
        if max_tokens is not None and self.min_tokens > max_tokens:
            raise refusal("min_tokens", f"is {self.min_tokens}, more than the {max_tokens} tokens allowed")
        if self.stream and self.prompt_logprobs:  # vLLM takes a 0, and sends nothing for it
            raise refusal("prompt_logprobs", "cannot be combined with stream")
        engine_fields = {
            "priority": self.priority,
            "cache_salt": self.cache_salt,
            "vllm_xargs": self.vllm_xargs,
        }
        engine_fields = {name: value for name, value in engine_fields.items() if value}
        if self.watermarking is not None:  # false asks for something too: to leave out the server's watermark
            engine_fields["watermarking"] = self.watermarking
        return Request(
            id=request_id,
            prompt=prompt,
            model=self.model or None,
            constraint=self.constraint(),
            sampling=self._sampling(logprobs),
            stopping=self._stopping(),
            max_tokens=max_tokens,
            n=self.n,
            on_limit=self.on_limit,
            policy={f.name: value for f in fields(Policy) if (value := getattr(self, f.name)) is not None},
            extras=Extras(**{f.name: getattr(self, f.name) for f in fields(Extras)}),
            skip_special_tokens=self.skip_special_tokens,
            streamed=self.stream,
            engine_fields=engine_fields,
            truncation=self._truncation(),
        )

    def warnings(self) -> tuple[str, ...]:
        if self.stream and self.stream_options.continuous_usage_stats:
            return ("stream_options.continuous_usage_stats: usage is sent once, at the end.",)
        return ()

    def _truncation(self) -> Truncation | None:
        if (tokens := self.truncate_prompt_tokens) == 0:
            raise refusal("truncate_prompt_tokens", "should be -1, or 1 or more")
        return None if tokens is None else Truncation(None if tokens == -1 else tokens, self.truncation_side)

    def _sampling(self, logprobs: int | None) -> Sampling:
        only_best = self.top_p == 0  # OpenAI admits this; engines want a positive share
        return Sampling(
            temperature=self.temperature,
            top_p=1.0 if only_best else self.top_p,
            top_k=1 if only_best else self.top_k,
            min_p=self.min_p,
            repetition_penalty=self.repetition_penalty,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            seed=None if self.seed == -1 else self.seed,  # vLLM's spelling of "no seed"
            logit_bias={token: min(100.0, max(-100.0, bias)) for token, bias in self.logit_bias.items()},
            logprobs=logprobs,
        )

    def _stopping(self) -> Stopping:
        return Stopping(
            strings=tuple(filter(None, self.stop)),
            token_ids=frozenset(self.stop_token_ids),
            include_stop_string=self.include_stop_str_in_output,
            min_tokens=self.min_tokens,
            ignore_eos=self.ignore_eos,
            bad_words=tuple(filter(None, self.bad_words)),
            allowed_token_ids=None if self.allowed_token_ids is None else tuple(self.allowed_token_ids),
        )
