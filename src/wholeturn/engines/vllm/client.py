"""One vLLM server's interface, in our terms, with the hook or without it.

vLLM's own structured output is never used. It cannot resume inside a grammar, it waits for a reasoning gate
of its own, and some releases die, for everyone, on a grammar in a dialect that they did not expect.
"""

import asyncio
import re
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing, suppress
from dataclasses import replace
from itertools import islice
from typing import Any, Self

import msgspec

from wholeturn.core.job import ImageFile, Job, MaskRules, Step, TokenScore
from wholeturn.core.request import Sampling
from wholeturn.engines import BAN, EngineInfo
from wholeturn.engines.http.client import HandshakeContext, check_vocabulary, earlier_penalties, without_nulls
from wholeturn.engines.http.connection import UNREADABLE, Mismatch, ServerError
from wholeturn.engines.vllm import bounds, images, scoring, wire
from wholeturn.model.mistral import MistralTokenizer

_FIELDS = frozenset({"priority", "cache_salt", "vllm_xargs", "watermarking", "prompt_logprobs"})
_DEFAULT_SEQUENCES = 1024  # the largest of vLLM's defaults, which depend on the GPU
_ECHOED_PROMPT = re.compile(rb'"prompt_token_ids": ?\[')
_LONG_EVENT_BYTES = 4096
# The rest of its metrics describe its own process and its private socket.
_ENGINE_METRIC = re.compile(r"^(?:# \w+ )?vllm:.*\n", re.MULTILINE)
_TOKEN_COUNT = re.compile(r"^vllm:(?:prompt|generation)_tokens_total.*", re.MULTILINE)
_RANK = re.compile(r'^vllm:num_requests_running\{.*?engine="(\d+)"', re.MULTILINE)


class VllmClient:
    """The `Client` for vLLM's completions route."""

    max_listed = bounds.MAX_LISTED

    def __init__(self, context: HandshakeContext, cards: list[dict[str, Any]]) -> None:
        self.name = "vLLM with the hook"
        self.masks = True
        self.max_alternatives = 20
        # Twice what it runs at once, so that it always has the next job at hand.
        self.info = EngineInfo(
            int(cards[0]["max_model_len"]),
            2 * (context.max_num_seqs or _DEFAULT_SEQUENCES),
            tuple(card["id"] for card in cards if card.get("parent")),
            _FIELDS,
            bounds.vet,
        )
        self._http = context.http
        self._takes_biases = False  # with drafts, some releases refuse them
        self._vocabulary = context.tokenizer.vocabulary
        self._may_take_expanded = isinstance(context.tokenizer, MistralTokenizer)
        self._setup = wire.Setup(
            "mistral" if isinstance(context.tokenizer, MistralTokenizer) else "hf",
            wire.fingerprint(self._vocabulary),
            context.limits.grammar_cache_entries,
            context.limits.step_timeout_s,
        )

    @staticmethod
    def recognises(card: dict[str, Any]) -> bool:
        return "max_model_len" in card and card.get("owned_by") != "wholeturn"

    @classmethod
    async def handshake(cls, context: HandshakeContext, cards: list[dict[str, Any]]) -> Self:
        client = cls(context, cards)
        if not await client._has_our_hook():
            client.name, client.masks = "vLLM without the hook", False
            await check_vocabulary(context.tokenizer, client._decode)
        if not await client._takes(Sampling(1.0, logprobs=client.max_alternatives)):
            client.max_alternatives = 0  # its --max-logprobs is lower
        client._takes_biases = await client._takes(Sampling(1.0, logit_bias={0: -1.0}))
        with suppress(ServerError):
            client.info = replace(client.info, ranks=max(len(set(_RANK.findall(await client.metrics()))), 1))
        return client

    async def complete(self, job: Job) -> AsyncGenerator[Step, None]:
        """All tokens that have arrived are one step. The last waits for the usage, which follows at once."""
        if self._masks(job) and job.sampling.logprobs is not None:  # vLLM would take them after the mask
            job = replace(job, sampling=replace(job.sampling, logprobs=None))
        headers = dict(job.trace_context)
        if job.session:  # vllm-router routes by it
            headers["X-Session-ID"] = job.session
        if job.rank is not None:
            headers["X-data-parallel-rank"] = str(job.rank)
        if job.prompt_logprobs is not None:
            yield await scoring.score_prompt(self._http, job, self._body(job), headers)
            return
        reader = _Reader(job)
        route = images.ROUTE if job.images else "/v1/completions"
        body = await self._image_body(job) if job.images else self._body(job)
        async with aclosing(self._http.events(route, body, headers)) as arrivals:
            async for events in arrivals:
                reader.read(events)
                if reader.error:
                    break
                if reader.tokens and not reader.finished:
                    yield reader.take()
        if reader.tokens:
            yield reader.take()
        if reader.error:
            raise self._http.error(reader.error, 500)
        if not reader.done:
            raise ServerError("the stream broke off")

    async def expand(self, image: ImageFile) -> tuple[int, ...]:
        return await images.expand(self._http, image)

    async def check_working(self, timeout_s: float) -> None:
        """An engine that has been put to sleep counts as working, or it would be restarted."""
        with suppress(ServerError, *UNREADABLE):
            if (await self._http.json("/is_sleeping", timeout_s=timeout_s))["is_sleeping"]:
                return
        try:
            await self._http.fetch(f"/health_generate?timeout_s={timeout_s}", timeout_s=timeout_s + 1)
        except ServerError as error:
            if error.status != 404:
                raise
            async with asyncio.timeout(timeout_s):  # older releases lack that route, but count their tokens
                before = _TOKEN_COUNT.findall(await self.metrics())
                while _TOKEN_COUNT.findall(await self.metrics()) == before:  # noqa: ASYNC110
                    await asyncio.sleep(timeout_s / 8)

    async def metrics(self) -> str:
        page = await self._http.fetch("/metrics")
        return "".join(_ENGINE_METRIC.findall(page.decode(errors="replace")))

    async def _has_our_hook(self) -> bool:
        """Left to itself, a greedy model could not give two different answers to one prompt.

        A hook that has another tokenizer ends the request, and is done without.
        """
        for letter in "qz":
            wanted = self._vocabulary.encode(letter)[0]
            try:
                if await self._probe(letter, Sampling(0.0), MaskRules((), allowed_ids=(wanted,))) != [wanted]:
                    return False
            except ServerError as error:
                if error.status != 500:
                    raise
                return False
        return True

    async def _takes(self, sampling: Sampling) -> bool:
        try:
            await self._probe("fields", sampling, MaskRules(()))
        except ServerError as error:
            if error.status != 400:
                raise
            return False
        return True

    async def _probe(self, name: str, sampling: Sampling, rules: MaskRules) -> list[int]:
        job = Job(f"handshake-{name}", tuple(self._vocabulary.encode("a")), (), 1, rules, sampling)
        return [token async for step in self.complete(job) for token in step.tokens]

    def _masks(self, job: Job) -> bool:
        return self.masks and job.masks == "now" and job.rules.needs_masks

    async def _decode(self, tokens: Sequence[int]) -> str:
        return str((await self._http.json("/detokenize", {"tokens": tokens}))["prompt"])

    def _body(self, job: Job) -> dict[str, Any]:
        body = {
            **job.engine_fields,
            **self._sampling(job),
            **_common_fields(job),
            "vllm_xargs": self._extra_args(job) or None,
            "prompt": job.prompt + job.generated,
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,
        }
        return without_nulls(body)

    async def _image_body(self, job: Job) -> dict[str, Any]:
        fields = {name: value for name, value in job.engine_fields.items() if name != "vllm_xargs"}
        sampling = self._sampling(job) | {"extra_args": self._extra_args(job) or None, "detokenize": False}
        expanded = self._may_take_expanded and await images.uses_mistral_common(self._http)
        prompt = job.prompt if expanded else images.unexpanded(job)
        return {
            "sampling_params": sampling | {"watermarking": fields.pop("watermarking", None)},
            **fields,
            **_common_fields(job),
            "token_ids": prompt + job.generated,
            "content_parts": [
                {"type": "image_url", "url": images.data_url(p.file), "uuid": p.file.digest.hex()}
                for p in job.images
            ],
        }

    def _sampling(self, job: Job) -> dict[str, Any]:
        """vLLM's stop rules and word filters ignore the grammar, so the caller's are in our rules instead."""
        sampling, biases = job.sampling, dict(job.sampling.logit_bias)
        if not (masked := self._masks(job)):
            biases |= dict.fromkeys(islice(job.rules.excluded, self.max_listed - len(biases)), BAN)
        for token, penalty in earlier_penalties(job) if self._takes_biases else ():
            if token in biases or len(biases) < self.max_listed:
                biases[token] = biases.get(token, 0.0) - penalty
        seed = sampling.seed
        if seed is not None and job.generated:  # or it would draw the turn's first random numbers again
            seed = hash((seed, len(job.generated)))
        fields = {
            "max_tokens": job.max_new_tokens,
            "ignore_eos": True,  # the end tokens are ours to name
            "stop_token_ids": job.rules.end_ids,
            "temperature": sampling.temperature,
            "top_p": bounds.positive_float(sampling.top_p),
            "top_k": bounds.top_k(sampling.top_k),
            "min_p": sampling.min_p,
            "repetition_penalty": bounds.positive_float(sampling.repetition_penalty),
            "presence_penalty": sampling.presence_penalty or 0.0,
            "frequency_penalty": sampling.frequency_penalty or 0.0,
            "seed": bounds.seed(seed),
            "logit_bias": biases or None,
            "allowed_token_ids": None if masked else job.rules.allowed_ids,
            "logprobs": sampling.logprobs,
            "stream_interval": job.stride if job.stride > 1 else None,
        }
        assert max(len(biases), len(fields["allowed_token_ids"] or ())) <= self.max_listed  # type: ignore[arg-type]
        return without_nulls(fields)

    def _extra_args(self, job: Job) -> dict[str, Any]:
        theirs = job.engine_fields.get("vllm_xargs", {})
        extra = {name: value for name, value in theirs.items() if not name.startswith(wire.KEY_PREFIX)}
        if self._masks(job):
            request = wire.MaskRequest(self._setup, job.rules, len(job.generated))
            extra[wire.KEY] = wire.MASK_REQUEST.dump_json(request).decode()
        return extra


def _common_fields(job: Job) -> dict[str, Any]:
    """What the routes for text and for images take alike."""
    return {
        "model": job.adapter,
        "cache_salt": job.cache_salt,
        "request_id": job.id,
        "stream": True,
        "stream_options": None if job.generated else {"include_usage": True},
    }


class _Reader:
    """Gathers the events of one stream."""

    def __init__(self, job: Job) -> None:
        self.tokens: list[int] = []
        self.finished = self.done = False
        self.error: object = None
        self._alternatives = job.sampling.logprobs
        self._scores: list[TokenScore] = []
        self._cached_tokens = 0

    def take(self) -> Step:
        scores = None if self._alternatives is None else tuple(self._scores)
        step = Step(tuple(self.tokens), scores, self._cached_tokens)
        self.tokens, self._scores = [], []
        return step

    def read(self, events: list[bytes]) -> None:
        try:
            for data in events:
                if data.lstrip().startswith(b"[DONE]"):
                    self.done = self.finished = True
                elif not self.error:
                    self._read(
                        msgspec.json.decode(_without_prompt(data) if len(data) > _LONG_EVENT_BYTES else data)
                    )
        except UNREADABLE as error:
            self.error = f"an event could not be read ({type(error).__name__})"

    def _read(self, event: dict[str, Any]) -> None:
        self.error = event.get("error")
        for choice in event.get("choices", ()):
            if "token_ids" not in choice:
                raise Mismatch("it does not send token ids, which vLLM does from 0.10.2 on: upgrade it")
            if new := choice["token_ids"]:
                if self._alternatives is not None:
                    self._scores += self._scored(choice["logprobs"])
                self.tokens += new
            self.finished = bool(reason := choice.get("finish_reason"))
            if reason == "abort":  # it is shutting down, or has been paused
                self.error = {"message": "it aborted the job", "code": 503}
        if usage := event.get("usage"):
            self._cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0

    def _scored(self, logprobs: dict[str, Any]) -> list[TokenScore]:
        if "content" in logprobs:
            return [images.score(entry, self._alternatives) for entry in logprobs["content"]]
        scores = []
        for own, others in zip(logprobs["token_logprobs"], logprobs["top_logprobs"], strict=True):
            ranked = sorted(others.items(), key=lambda item: -item[1])[: self._alternatives]
            scores.append(
                TokenScore(own, tuple((int(name.removeprefix("token_id:")), p) for name, p in ranked))
            )
        return scores


def _without_prompt(data: bytes) -> bytes:
    """The first event repeats the whole prompt, which is not worth decoding."""
    found = _ECHOED_PROMPT.search(data)
    return data[: found.end()] + data[data.index(b"]", found.end()) :] if found else data
