"""One llama-server's interface, in our terms.

Its own grammars are never used. GBNF has no complement or intersection, with which ours say "any text but a
marker"; it cannot resume inside a grammar; and a caller's grammar could crash the server.
"""

import asyncio
import logging
import math
import random
from collections import Counter
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import replace
from typing import Any, Self

import msgspec

from wholeturn.core.errors import RequestError
from wholeturn.core.job import LEAST_LOGPROB, ImageFile, Job, Step, TokenScore
from wholeturn.core.request import Sampling
from wholeturn.engines import EngineInfo, Preempted
from wholeturn.engines.http.client import (
    DECISIVE_BIAS,
    HandshakeContext,
    check_token_ids,
    check_vocabulary,
    rules_as_biases,
    without_nulls,
)
from wholeturn.engines.http.connection import UNREADABLE, Mismatch, ServerError
from wholeturn.engines.llama.characters import Characters
from wholeturn.engines.llama.kv_semaphore import KvSemaphore
from wholeturn.engines.llama.slots import LABEL, ServerSlot, Slots, label_for, labels

logger = logging.getLogger(__name__)

_NOT_TEXT = "Failed to parse input"
_OVERFLOW = "Context size has been exceeded"
_SHARED_RUN_TOKENS = 512  # how far ahead a request holds room in a shared context
_CANDIDATES = 256
_MAX_INT32 = 2**31 - 1
_SAMPLE = "We've 12345 cafés, DON'T we?\n\n    def f(x_1):\treturn  {\"東京\": [0.5]}\n"


class LlamaClient:
    """The `Client` for llama-server's /completion route."""

    name = "llama-server"
    masks = False
    max_listed = _MAX_INT32
    max_alternatives = 20

    def __init__(self, context: HandshakeContext, properties: dict[str, Any]) -> None:
        n_ctx, slots = properties["default_generation_settings"]["n_ctx"], properties["total_slots"]
        self.info = EngineInfo(int(n_ctx) - 1, int(slots))  # it never uses the last position
        self._slots = Slots(context.http, int(slots), context.private)
        self._slots_keep_apart: bool | None = None  # found out when the first tenant comes
        self._http = context.http
        self._vocabulary = context.tokenizer.vocabulary
        self._characters = Characters(self._vocabulary)
        self._kv_tokens = KvSemaphore(self.info.max_model_len)

    @staticmethod
    def recognises(card: dict[str, Any]) -> bool:
        return card.get("owned_by") == "llamacpp"

    @classmethod
    async def handshake(cls, context: HandshakeContext, cards: list[dict[str, Any]]) -> Self:
        client = cls(context, await context.http.json("/props"))
        words = client._vocabulary
        if (size := cards[0]["meta"]["n_vocab"]) < len(words.token_bytes):
            raise Mismatch(
                f"its vocabulary is not the front end's: it has {size} tokens, and the front end "
                f"{len(words.token_bytes)}. Give both the same model"
            )
        await check_vocabulary(context.tokenizer, client._decode)
        if (await context.http.json("/tokenize", {"content": _SAMPLE}))["tokens"] != words.encoder(_SAMPLE):
            logger.warning(
                "llama-server splits text into other tokens than the front end does. If the front end read "
                "a GGUF file, give --tokenizer the model that the file was made from"
            )
        await check_token_ids(client, words)
        return client

    async def complete(self, job: Job) -> AsyncGenerator[Step, None]:
        shared = self._kv_tokens.shared
        if shared:
            job = replace(job, max_new_tokens=min(job.max_new_tokens, _SHARED_RUN_TOKENS))
        run = self._in_own_slot if job.tenant else self._in_any_slot
        try:
            tokens = len(job.prompt) + len(job.generated) + job.max_new_tokens
            async with self._kv_tokens.holding(tokens), aclosing(run(job)) as steps:
                async for step in steps:
                    yield step
        except ServerError as error:
            if shared or _OVERFLOW not in str(error):
                raise
            self._kv_tokens.shared = True
            raise Preempted from None

    async def _in_own_slot(self, job: Job) -> AsyncGenerator[Step, None]:
        async with self._slots.lend(job.tenant, job.prompt + job.generated) as slot:
            if self._slots_keep_apart is None:
                slot.tenant = None
                self._slots_keep_apart = await self._forgets(slot)
            if not (reuse := self._slots_keep_apart and slot.tenant == job.tenant):
                slot.tenant = None
            body = self._body(job) | {"id_slot": slot.id, "cache_prompt": reuse}
            async with aclosing(self._run(job, body)) as steps:
                async for step in steps:
                    slot.tenant = job.tenant
                    yield step

    async def _forgets(self, slot: ServerSlot) -> bool:
        """Newer releases fill even a chosen slot from the prompts of all slots that they keep in RAM."""
        first, second = (random.choices(self._vocabulary.encode(_SAMPLE), k=16) for _ in range(2))
        for prompt in (first, second, first):
            answer = await self._http.json(
                "/completion", {"prompt": prompt, "n_predict": 1, "id_slot": slot.id}
            )
        if remembers := answer.get("timings", {}).get("cache_n", 0) > len(first) // 2:
            logger.warning("To keep keys apart, no prompt is reused: start llama-server with --cache-ram 0")
        return not remembers

    async def _in_any_slot(self, job: Job) -> AsyncGenerator[Step, None]:
        body = self._body(job)
        # A slot may not yet have noticed that we left this turn. Any other would read the prompt again.
        for slot, shown in (
            (await labels(self._http)).items() if job.generated or job.rules.needs_masks else ()
        ):
            if shown == (body[LABEL], True):
                body["id_slot"] = slot
        async with aclosing(self._run(job, body)) as steps:
            async for step in steps:
                yield step

    async def _run(self, job: Job, body: dict[str, Any]) -> AsyncGenerator[Step, None]:
        received = 0
        if not self._characters.unfinished(job.generated):
            try:
                async with aclosing(self._steps(job, body)) as steps:
                    async for step in steps:
                        received += len(step.tokens)
                        yield step
                        if step.tokens[-1] in job.rules.end_ids:  # it may not take that one for an end
                            return
            except ServerError as error:
                if _NOT_TEXT not in str(error):
                    raise
        if not received:
            yield await self._choose_here(job, body)

    async def expand(self, image: ImageFile) -> tuple[int, ...]:
        raise RequestError("images are served on vLLM and the embedded engine, but not on llama-server")

    async def check_working(self, timeout_s: float) -> None:
        """Older releases answer only between two steps. Newer ones always do, and show their progress."""
        async with asyncio.timeout(timeout_s):
            before = await self._http.fetch("/slots")
            while b"n_prompt_tokens_processed" in before and await self._http.fetch("/slots") == before:  # noqa: ASYNC110
                await asyncio.sleep(min(timeout_s / 4, 1.0))

    async def metrics(self) -> str:
        return (await self._http.fetch("/metrics")).decode(errors="replace")

    async def _decode(self, tokens: Sequence[int]) -> str:
        return str((await self._http.json("/detokenize", {"tokens": tokens}))["content"])

    async def _steps(self, job: Job, body: dict[str, Any]) -> AsyncGenerator[Step, None]:
        """Ends early if tokens were kept back that cannot be worked out."""
        if job.max_new_tokens == 1:  # a whole response has every id
            yield _step(await self._http.json("/completion", body), job)
            return
        count, ended = 0, False
        async with aclosing(self._http.events("/completion", body | {"stream": True})) as arrivals:
            async for events in arrivals:
                for event in map(self._read, events):
                    ended = event["stop"]
                    if ended or not event["tokens"]:
                        continue
                    if missing := event["tokens_predicted"] - count - len(event["tokens"]):
                        kept = self._characters.kept_back(event["content"], event["tokens"][0], missing)
                        if kept is None:
                            return
                        yield Step(tuple(kept))
                    count = event["tokens_predicted"]
                    yield _step(event, job)
        if not ended:
            raise ServerError("the stream broke off")

    def _read(self, data: bytes) -> dict[str, Any]:
        try:
            event: dict[str, Any] = msgspec.json.decode(data)
            if "error" in event:
                raise self._http.error(event["error"], 500)
            return {"stop": False, "tokens": [], "content": ""} | event
        except UNREADABLE:
            raise ServerError("an event could not be read", 500) from None

    async def _choose_here(self, job: Job, body: dict[str, Any]) -> Step:
        """Where the next token may not be text, have the model write another, and choose from its scores."""
        plain = self._vocabulary.encode("a")[0]
        asked = {"n_predict": 1, "n_probs": _CANDIDATES, "logit_bias": [[plain, DECISIVE_BIAS]]}
        answer = await self._http.json("/completion", body | asked)
        scored = _step(answer, replace(job, sampling=Sampling(logprobs=_CANDIDATES))).scores
        ranked = scored[0].alternatives if scored and scored[0] else ()
        allowed, excluded = job.rules.allowed_ids, set(job.rules.excluded)
        unfinished = self._characters.unfinished(job.generated)

        def fits(token: int) -> bool:
            wanted = token not in excluded and (allowed is None or token in allowed)
            return wanted and self._characters.may_follow(unfinished, token)

        choices = [(token, logprob) for token, logprob in ranked if fits(token)]
        if not choices:
            tokens = range(len(self._vocabulary.token_bytes)) if allowed is None else allowed
            choices = [(next(filter(fits, tokens), tokens[0]), LEAST_LOGPROB)]
        token, logprob = choices[0]
        if temperature := job.sampling.temperature:
            weights = [math.exp((each - logprob) / temperature) for _, each in choices]
            ((token, logprob),) = random.Random(body.get("seed")).choices(choices, weights)
        shown = job.sampling.logprobs
        known = shown is not None and (token, logprob) in ranked
        return Step((token,), (TokenScore(logprob, ranked[:shown]),) if known else None)

    def _body(self, job: Job) -> dict[str, Any]:
        sampling, seed = job.sampling, job.sampling.seed
        repetition_penalty = min(max(sampling.repetition_penalty or 1.0, 1e-6), 1e6)
        biases = _offsetting_penalties(rules_as_biases(job, self.max_listed), job, repetition_penalty)
        body = {
            "prompt": job.prompt + job.generated,
            "n_predict": job.max_new_tokens,
            LABEL: label_for(job.tenant or job.id.rpartition("-")[0] or job.id),
            "cache_prompt": True,
            "return_tokens": True,
            "response_fields": ["tokens", "stop", "completion_probabilities", "timings"],
            "samplers": ["penalties", "temperature", "min_p", "top_k", "top_p"],  # vLLM's order
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": 1 if sampling.temperature == 0 else min(max(sampling.top_k or 0, 0), _MAX_INT32),
            "min_p": sampling.min_p,
            "repeat_penalty": repetition_penalty,
            "repeat_last_n": self.info.max_model_len,
            "presence_penalty": sampling.presence_penalty or 0.0,
            "frequency_penalty": sampling.frequency_penalty or 0.0,
            # Its random numbers begin anew with each request, so each gets a seed of its own.
            "seed": seed if seed is None else hash((seed, len(job.generated), len(biases))) % _MAX_INT32,
            "logit_bias": list(biases.items()),
            "n_probs": None if sampling.logprobs is None else max(sampling.logprobs, 1),
            "timings_per_token": not job.generated,
        }
        return without_nulls(body)


def _offsetting_penalties(biases: dict[int, float], job: Job, repetition_penalty: float) -> dict[int, float]:
    """The biases to send, so that they have their effect once llama-server has applied its penalties.

    It counts the prompt towards the presence and frequency penalties, which would ban a long prompt's common
    words. And it divides a seen token's bias by the repetition penalty, which would ban it from a repair.
    """
    presence, frequency = job.sampling.presence_penalty or 0.0, job.sampling.frequency_penalty or 0.0
    biases, written = dict(biases), set(job.generated)
    if presence or frequency:
        for token, count in Counter(job.prompt).items():
            undeserved = frequency * count + (0.0 if token in written else presence)
            biases[token] = biases.get(token, 0.0) + undeserved
    if repetition_penalty != 1:
        for token in biases.keys() & written.union(job.prompt):
            biases[token] *= repetition_penalty if biases[token] > 0 else 1 / repetition_penalty
    return biases


def _step(event: dict[str, Any], job: Job) -> Step:
    try:
        scores = tuple(
            TokenScore(
                max(own["logprob"], LEAST_LOGPROB),
                tuple(
                    (other["id"], max(other["logprob"], LEAST_LOGPROB))
                    for other in own["top_logprobs"][: job.sampling.logprobs]
                ),
            )
            if own.get("top_logprobs")  # for a draft that it accepted, it gives only a made-up logprob of 0
            else None
            for own in event.get("completion_probabilities", ())
        )
        cached_tokens = 0 if job.generated else event.get("timings", {}).get("cache_n", 0)
        first, *rest = event["tokens"]
        return Step((first, *rest), scores or None, cached_tokens)
    except UNREADABLE:
        raise ServerError("its answer could not be read", 500) from None
