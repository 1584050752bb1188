"""One SGLang server's interface, in our terms.

Its own grammars are never used: they cannot resume in the middle of an answer, and one in our serialised
form would be taken for a schema that allows anything.
"""

import re
import uuid
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing, suppress
from dataclasses import replace
from typing import Any, Self

import msgspec

from wholeturn.core.errors import RequestError
from wholeturn.core.job import LEAST_LOGPROB, ImageFile, Job, Step, TokenScore
from wholeturn.engines import EngineInfo
from wholeturn.engines.http.client import (
    HandshakeContext,
    check_token_ids,
    check_vocabulary,
    earlier_penalties,
    rules_as_biases,
    without_nulls,
)
from wholeturn.engines.http.connection import UNREADABLE, ServerError

_FIELDS = frozenset({"cache_salt", "prompt_logprobs"})
_DEFAULT_SEQUENCES = 1024
_ABORT_TIMEOUT_S = 2.0
_ENGINE_METRIC = re.compile(r"^(?:# \w+ )?sglang:.*\n", re.MULTILINE)
_Entry = tuple[float | None, int, object]  # a logprob, its token, and a spelling that we do not ask for


class SglangClient:
    """The `Client` for SGLang's /generate route."""

    name = "SGLang"
    masks = False
    max_listed = 1024  # it takes more, but its scheduler handles them one at a time
    max_alternatives = 20

    def __init__(
        self, context: HandshakeContext, cards: list[dict[str, Any]], settings: dict[str, Any]
    ) -> None:
        # It keeps a few positions back, and its cache may hold less than one whole context.
        longest_prompt = settings.get("max_req_input_len") or cards[0]["max_model_len"] - 7
        sequences = context.max_num_seqs or settings.get("max_running_requests") or _DEFAULT_SEQUENCES
        adapters = tuple(card["id"] for card in cards if card.get("parent"))
        self.info = EngineInfo(int(longest_prompt), 2 * int(sequences), adapters, _FIELDS)
        self._http = context.http

    @staticmethod
    def recognises(card: dict[str, Any]) -> bool:
        return card.get("owned_by") == "sglang"

    @classmethod
    async def handshake(cls, context: HandshakeContext, cards: list[dict[str, Any]]) -> Self:
        settings = {}
        with suppress(ServerError):  # a gateway may hide it
            settings = await context.http.json("/server_info")
        client = cls(context, cards, settings)
        await check_vocabulary(context.tokenizer, client._decode)
        await check_token_ids(client, context.tokenizer.vocabulary)
        return client

    async def complete(self, job: Job) -> AsyncGenerator[Step, None]:
        """All tokens that have arrived are one step."""
        body, reader = self._body(job), _Reader(job)
        try:
            async with aclosing(self._http.events("/generate", body, job.trace_context)) as arrivals:
                async for events in arrivals:
                    if (step := reader.read(events)).tokens:
                        yield step
                    if reader.error:
                        raise self._http.error(reader.error, 500)
        except GeneratorExit:
            if not reader.finished:  # left to itself, it goes on for two seconds after a client has left
                with suppress(ServerError, TimeoutError):
                    await self._http.fetch("/abort_request", {"rid": body["rid"]}, _ABORT_TIMEOUT_S)
            raise
        if not reader.finished:
            raise ServerError("the stream broke off")

    async def expand(self, image: ImageFile) -> tuple[int, ...]:
        raise RequestError("images are served on vLLM and the embedded engine, but not on SGLang")

    async def check_working(self, timeout_s: float) -> None:
        await self._http.fetch("/health_generate", timeout_s=timeout_s + 1)  # it looks once a second

    async def metrics(self) -> str:
        page = await self._http.fetch("/metrics")
        return "".join(_ENGINE_METRIC.findall(page.decode(errors="replace")))

    async def _decode(self, tokens: Sequence[int]) -> str:
        body = {"tokens": tokens, "skip_special_tokens": False}
        return str((await self._http.json("/detokenize", body))["text"])

    def _body(self, job: Job) -> dict[str, Any]:
        alternatives = job.sampling.logprobs if job.prompt_logprobs is None else job.prompt_logprobs
        body = {
            "rid": f"{job.id}-{uuid.uuid4().hex[:8]}",  # it refuses one that it is still aborting
            "input_ids": job.prompt + job.generated,
            "sampling_params": self._sampling(job),
            "stream": True,
            "lora_path": job.adapter,
            "extra_key": job.cache_salt,  # it shares a prefix only where this is equal
            "return_logprob": alternatives is not None,
            "top_logprobs_num": alternatives,
            "logprob_start_len": None if job.prompt_logprobs is None else 0,
        }
        return without_nulls(body)

    def _sampling(self, job: Job) -> dict[str, Any]:
        sampling, biases = job.sampling, rules_as_biases(job, self.max_listed)
        for token, penalty in earlier_penalties(job)[: self.max_listed]:
            biases[token] = biases.get(token, 0.0) - penalty
        # Its random numbers depend on the position alone, so a second draw there needs another seed.
        seed = sampling.seed if sampling.temperature else None
        fields = {
            "max_new_tokens": job.max_new_tokens,
            "stop_token_ids": job.rules.end_ids,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": sampling.top_k if sampling.top_k and sampling.top_k > 0 else None,
            "min_p": sampling.min_p,
            "repetition_penalty": sampling.repetition_penalty,
            "presence_penalty": sampling.presence_penalty,
            "frequency_penalty": sampling.frequency_penalty,
            "sampling_seed": None if seed is None else hash((seed, len(biases))),
            "logit_bias": {str(token): bias for token, bias in biases.items()} or None,
            "stream_interval": job.stride if job.stride > 1 else None,
        }
        return without_nulls(fields)


class _Reader:
    """Turns the events of one stream into steps. An event holds all tokens so far, or only the new ones."""

    def __init__(self, job: Job) -> None:
        self.finished = False
        self.error: object = None
        self._job = job
        self._count = 0

    def read(self, events: list[bytes]) -> Step:
        step = Step()
        try:
            for data in events:
                if not (self.error or data.lstrip().startswith(b"[DONE]")):
                    step = self._extended(step, msgspec.json.decode(data))
        except UNREADABLE as error:
            self.error = f"an event could not be read ({type(error).__name__})"
        return step

    def _extended(self, step: Step, event: dict[str, Any]) -> Step:
        if "error" in event:
            self.error = event["error"]
            return step
        job, facts = self._job, event["meta_info"]
        if reason := facts.get("finish_reason"):
            self.finished = True
            if reason["type"] == "abort":
                self.error = {"message": reason.get("message"), "code": reason.get("status_code") or 503}
                return step
        if (new := facts["completion_tokens"] - self._count) <= 0:
            return step
        if job.prompt_logprobs is not None and not self._count:
            step = replace(step, prompt_scores=tuple(_scores(facts, "input", len(job.prompt) - 1)))
        self._count += new
        if job.sampling.logprobs is not None:
            # It scores after the biases, so with a list of allowed tokens the scores are not the model's.
            scores = [None] * new if job.rules.allowed_ids else _scores(facts, "output", new)
            step = replace(step, scores=(*(step.scores or ()), *scores))
        tokens = (*step.tokens, *event["output_ids"][-new:])
        return replace(
            step, tokens=tokens, cached_tokens=0 if job.generated else facts.get("cached_tokens") or 0
        )


def _scores(facts: dict[str, Any], side: str, count: int) -> list[TokenScore]:
    """Those of the last `count` tokens. A rank is known only for a token among the alternatives."""
    own: list[_Entry] = facts[f"{side}_token_logprobs"]
    tops: list[list[_Entry] | None] = facts.get(f"{side}_top_logprobs") or [None] * len(own)
    scores = []
    for (logprob, token, _), top in zip(own[len(own) - count :], tops[len(tops) - count :], strict=True):
        others = tuple((other, _finite(score)) for score, other, _ in top or ())
        rank = next((n for n, (other, _) in enumerate(others, 1) if other == token), None)
        scores.append(TokenScore(_finite(logprob), others, rank=rank if side == "input" else None))
    return scores


def _finite(logprob: float | None) -> float:
    return LEAST_LOGPROB if logprob is None else max(logprob, LEAST_LOGPROB)
