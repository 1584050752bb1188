"""Continuous batching: each step admits, makes room, feeds one batch of spans and records what came of it.

It does no I/O. The model, the clock and the threads for grammar work are passed in, so a simulator can
run it as it is. A job that is added ends with exactly one final `Update`, unless it is aborted; a fault
in one job ends that job alone.
"""

import bisect
import logging
import random
from collections.abc import Callable, Iterator
from concurrent import futures
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from wholeturn.core.errors import GenerationFault, RequestError, TooSlow, WholeturnError
from wholeturn.core.job import Job, Step
from wholeturn.core.limits import Limits
from wholeturn.engines.local.blocks import BlockPool
from wholeturn.engines.local.drafts import Drafter
from wholeturn.engines.local.encoder_cache import EncoderCache
from wholeturn.engines.local.lookahead import Lookahead
from wholeturn.engines.local.metrics import Counters
from wholeturn.engines.local.network import ImageSpan, Logits, Network, Span
from wholeturn.engines.local.ngrams import NgramProposer
from wholeturn.engines.local.options import LocalOptions
from wholeturn.engines.local.sampling import Sampler
from wholeturn.engines.local.sequence import PendingChain, Sequence
from wholeturn.grammar.guide import Compiler

logger = logging.getLogger(__name__)

_TENANTS_KEPT = 64
_STEP_COST_TOKENS = 8.0  # a step reads all the weights, which costs about as much as feeding this many tokens


@dataclass(frozen=True, slots=True)
class Threads:
    """Where grammar work runs. With an executor that runs it at once, the scheduler is deterministic."""

    executor: futures.Executor
    clock: Callable[[], float]
    patience_s: float = 0.01  # how long a batch waits for a mask before it goes on without that job


@dataclass(frozen=True, slots=True)
class Update:
    """What one step of the scheduler did for one job."""

    key: int
    step: Step | None
    done: bool = False
    error: WholeturnError | None = None


class Scheduler:
    """Decides which jobs run in each step, and runs them."""

    def __init__(
        self,
        network: Network,
        compiler: Compiler,
        threads: Threads,
        options: LocalOptions,
        limits: Limits,
        max_model_len: int,
        encoder_cache: EncoderCache | None = None,
        spares_memory: bool = False,
    ) -> None:
        assert max_model_len <= network.block_count * network.block_tokens, "one job alone must always fit"
        self.counters = Counters()
        self._network = network
        self._encoder_cache = encoder_cache
        self._compiler = compiler
        self._threads = threads
        self._options = options
        self._limits = limits
        self._max_model_len = max_model_len
        self._pool = BlockPool(network.block_count, spares_memory)
        self._shares_prefixes = options.enable_prefix_caching and network.paged
        # One for each tenant, since the speed of a right guess would show what others have written.
        self._ngrams = lru_cache(_TENANTS_KEPT)(lambda _tenant: NgramProposer(compiler.vocabulary))
        self._seeds = random.Random(options.seed)
        self._sequences: dict[int, Sequence] = {}
        self._waiting: list[Sequence] = []  # by rank, and holding no blocks
        self._running: list[Sequence] = []  # by rank
        self._updates: list[Update] = []

    @property
    def jobs(self) -> int:
        return len(self._sequences)

    @property
    def load(self) -> tuple[int, int]:
        """How many jobs run, and how many wait."""
        return len(self._running), len(self._waiting)

    @property
    def kv_usage(self) -> float:
        return self._pool.usage

    def add(self, key: int, job: Job) -> None:
        """Keys are unique and rise: they give the order of arrival."""
        try:
            sequence = self._sequence(key, job)
        except Exception as error:
            self._updates.append(Update(key, None, done=True, error=typed(error, job.id)))
            return
        if sequence.finished:
            self._updates.append(Update(key, None, done=True))
            return
        self._sequences[key] = sequence
        bisect.insort(self._waiting, sequence, key=_rank)

    def abort(self, key: int) -> None:
        if sequence := self._sequences.get(key):
            self._remove(sequence)

    def step(self) -> list[Update]:
        self._admit()
        self._collect_chains()
        self._collect_images()
        self._make_room()
        if batch := self._schedule():
            self._run(batch)
            self._collect_chains()
        elif pending := self._awaited():
            futures.wait(pending, self._threads.patience_s, futures.FIRST_COMPLETED)
        for sequence in self._running:
            # Forced tokens are known before the prompt is read. Sent then, they would fake a quick start.
            if sequence.computed >= len(sequence.job.prompt) and (step := sequence.news()):
                self._updates.append(Update(sequence.key, step))
        updates, self._updates = self._updates, []
        return updates

    def _sequence(self, key: int, job: Job) -> Sequence:
        vocabulary = self._compiler.vocabulary
        token_count = len(vocabulary.token_bytes)
        _check(job, vocabulary.size, token_count, self._max_model_len)
        seed = self._seeds.getrandbits(64) if job.sampling.seed is None else job.sampling.seed
        drafter = None
        if self._options.drafts and self._network.paged:
            drafter = Drafter(vocabulary, job.prompt + job.generated, job.key_hints, self._ngrams(job.tenant))
        sampler, lookahead = Sampler(job, token_count, seed), Lookahead(job, self._compiler, drafter)
        return Sequence(key, job, self._max_model_len, token_count, sampler, drafter, lookahead)

    # Memory

    def _admit(self) -> None:
        admitted = []
        while self._waiting and len(self._running) < self._options.max_num_seqs:
            sequence = self._waiting[0]
            self._reuse_prefix(sequence)
            # Leave the others a block each to grow into, or the newcomer would be pre-empted at once.
            if self._blocks_lacking(sequence) + len(self._running) > self._pool.available:
                self._release(sequence)
                break
            self._grow(sequence)
            bisect.insort(self._running, self._waiting.pop(0), key=_rank)
            if not sequence.was_preempted:
                admitted.append(sequence)
        for sequence in admitted:
            if self._shares_prefixes:
                self.counters.prefix_cache_queries += len(sequence.tokens)
                self.counters.prefix_cache_hits += sequence.computed
                sequence.cached_tokens = sequence.computed
            with self._isolating(sequence):
                self._continue(sequence)

    def _make_room(self) -> None:
        """Give each job the blocks for its next span, at the cost of the last in rank if need be."""
        for sequence in self._running:  # only its end is cut meanwhile
            while self._blocks_lacking(sequence) > self._pool.available:
                victim = self._running.pop()
                self._release(victim)
                victim.was_preempted = True
                bisect.insort(self._waiting, victim, key=_rank)
                self.counters.num_preemptions += 1
                if victim is sequence:
                    return
            self._grow(sequence)

    def _blocks_lacking(self, sequence: Sequence) -> int:
        length = len(sequence.tokens) + max(len(sequence.chain) - 1, 0)
        return -(-length // self._network.block_tokens) - len(sequence.blocks)

    def _grow(self, sequence: Sequence) -> None:
        sequence.blocks += [self._pool.allocate() for _ in range(self._blocks_lacking(sequence))]

    def _release(self, sequence: Sequence) -> None:
        self._pool.release(sequence.blocks)
        self._network.release(sequence.key)
        sequence.blocks, sequence.computed = [], 0

    def _reuse_prefix(self, sequence: Sequence) -> None:
        """Skip the blocks that are in the prefix cache, even if another job has only just computed them."""
        size = self._network.block_tokens
        while (digest := self._next_digest(sequence)) and (block := self._pool.share(digest)) is not None:
            index = sequence.computed // size
            self._pool.release(sequence.blocks[index : index + 1])
            sequence.blocks[index : index + 1] = [block]
            sequence.computed = (index + 1) * size

    def _next_digest(self, sequence: Sequence) -> bytes | None:
        """The name of the first block still to compute, if it is one that could be shared."""
        size = self._network.block_tokens
        index = sequence.computed // size
        shareable = self._shares_prefixes and (index + 1) * size < len(sequence.tokens)
        return sequence.digest(index, size) if shareable and not sequence.unscored else None

    # The batch

    def _schedule(self) -> list[tuple[Sequence, Span]]:
        """Shortest first, so that a long prompt holds nobody up. The first in rank always gets a share."""
        for sequence in self._running:
            before = sequence.computed
            self._reuse_prefix(sequence)
            if not sequence.was_preempted:
                self.counters.prefix_cache_hits += sequence.computed - before
                sequence.cached_tokens += sequence.computed - before
        ready = {sequence: count for sequence in self._running if (count := sequence.feedable)}
        if not ready:
            return []
        budget = self._options.max_num_batched_tokens
        first = next(iter(ready))
        share, long_tokens = -(-budget // 4), 4 * budget
        reserved = min(ready[first], share)
        has_short_span = min(ready.values()) <= share
        batch = []
        claimed: set[bytes] = set()
        for sequence in sorted(ready, key=ready.__getitem__):
            if sequence is first:
                reserved = 0
            count = min(ready[sequence], budget - reserved)
            # Each token of an answer waits for the chunk beside it.
            if has_short_span and len(sequence.job.prompt) - sequence.cached_tokens > long_tokens:
                count = min(count, share)
            if sequence.encoded and count > 0:
                end = self._network.span_end(sequence.computed + count, list(sequence.encoded.values()))
                count = end - sequence.computed
            digest = self._next_digest(sequence)
            # A block that is claimed will be in the cache after this step.
            if not 0 < count <= ready[sequence] or digest in claimed:
                continue
            if digest:
                claimed.add(digest)
            batch.append((sequence, sequence.span(count)))
            budget -= count
        return batch

    def _run(self, batch: list[tuple[Sequence, Span]]) -> None:
        if self._network.paged and len(batch) > 1:
            try:
                results = self._network.forward([span for _, span in batch])
            except Exception:
                logger.exception("a batch failed; running its jobs one by one to find the cause")
            else:
                for (sequence, span), readouts in zip(batch, results, strict=True):
                    with self._isolating(sequence):
                        self._record(sequence, span, readouts)
                return
        for sequence, span in batch:
            with self._isolating(sequence):
                self._record(sequence, span, self._network.forward([span])[0])

    def _record(self, sequence: Sequence, span: Span, readouts: list[Logits]) -> None:
        guesses = sequence.guesses_reached(len(span.tokens))
        self.counters.spec_decode_num_drafts += guesses > 0
        self.counters.spec_decode_num_draft_tokens += guesses
        self.counters.spec_decode_num_accepted_tokens += sequence.absorb(len(span.tokens), readouts)
        if self._shares_prefixes:
            size = self._network.block_tokens
            for index in range(span.start // size, sequence.computed // size):
                self._pool.publish(sequence.blocks[index], sequence.digest(index, size))
        self._continue(sequence)

    # Images

    def _collect_images(self) -> None:
        """A job asks for one image at a time, so that a job with many does not keep the others waiting."""
        for sequence in [sequence for sequence in self._running if sequence.job.images]:
            with self._isolating(sequence):
                assert self._encoder_cache, "a job with images needs a vision encoder"
                while unencoded := sequence.unencoded:
                    sequence.encoding = sequence.encoding or (
                        unencoded,
                        self._encoder_cache.encode(unencoded.file),
                    )
                    image, features = sequence.encoding
                    if not features.done():
                        break
                    sequence.encoded[image.start] = ImageSpan(image.start, image.end, features.result())
                    sequence.encoding = None

    def _awaited(self) -> list[futures.Future[Any]]:
        chains: list[futures.Future[Any]] = [each.pending.future for each in self._running if each.pending]
        return chains + [each.encoding[1] for each in self._running if each.encoding]

    # Grammar work

    def _continue(self, sequence: Sequence) -> None:
        """End a job that is finished, and see that any other has a chain or is getting one."""
        if sequence.finished:
            self._end(sequence)
            return
        if sequence.chain or sequence.pending:
            return
        compiling = sequence.chained_at is None
        taken = [] if compiling else sequence.tokens[sequence.chained_at :]
        sequence.chained_at = len(sequence.tokens)
        arguments = (taken, sequence.tokens_left, _STEP_COST_TOKENS / len(self._running))
        if sequence.job.rules.needs_masks:
            # The trial compile had the first limit on an idle core; this one competes with the model.
            timeout_s = 2 * self._limits.prepare_timeout_s if compiling else self._limits.step_timeout_s
            future = self._threads.executor.submit(sequence.lookahead.chain, *arguments)
            sequence.pending = PendingChain(future, self._threads.clock(), timeout_s)
        else:
            sequence.chain = sequence.lookahead.chain(*arguments)

    def _collect_chains(self) -> None:
        clock = self._threads.clock
        for sequence in list(self._running):
            if not (pending := sequence.pending):
                continue
            patience_s = pending.started_s + self._threads.patience_s - clock()
            if patience_s > 0 and not pending.future.done():
                futures.wait([pending.future], patience_s)
            with self._isolating(sequence):
                if pending.future.done():
                    sequence.chain, sequence.pending = pending.future.result(), None
                    sequence.take_forced()
                    self._continue(sequence)
                elif clock() - pending.started_s > pending.timeout_s:
                    raise TooSlow(
                        f"the constraint took more than {pending.timeout_s:g} s to say which tokens may "
                        "come next; simplify it"
                    )

    # Endings

    @contextmanager
    def _isolating(self, sequence: Sequence) -> Iterator[None]:
        """The boundary at which any fault becomes the end of one job."""
        try:
            yield
        except Exception as error:
            if not isinstance(error, RequestError):
                for block in sequence.blocks:  # they may hold NaNs, which a resume must not inherit
                    self._pool.withdraw(block)
            self._end(sequence, typed(error, sequence.job.id))

    def _end(self, sequence: Sequence, error: WholeturnError | None = None) -> None:
        self._updates.append(Update(sequence.key, sequence.news(), done=True, error=error))
        self._remove(sequence)

    def _remove(self, sequence: Sequence) -> None:
        del self._sequences[sequence.key]
        (self._running if sequence.blocks else self._waiting).remove(sequence)
        self._release(sequence)
        if sequence.pending:
            sequence.pending.future.cancel()
        if sequence.encoding:
            sequence.encoding[1].cancel()


def _rank(sequence: Sequence) -> tuple[int, int]:
    return sequence.rank


def _check(job: Job, width: int, token_count: int, max_model_len: int) -> None:
    if not job.prompt:
        raise RequestError("the prompt is empty", "prompt")
    if len(job.prompt) + len(job.generated) > max_model_len:
        raise RequestError(f"the prompt is longer than the context of {max_model_len} tokens", "prompt")
    for param, tokens, end in (
        ("prompt", job.prompt, width),
        ("logit_bias", job.sampling.logit_bias, token_count),
    ):
        if tokens and not 0 <= min(tokens) <= max(tokens) < end:
            raise RequestError(f"token ids in {param} must be from 0 to {end - 1}", param)
    if not isinstance(job.engine_fields.get("priority") or 0, int):
        raise RequestError("priority must be an integer", "priority")


def typed(error: Exception, job_id: str) -> WholeturnError:
    if isinstance(error, WholeturnError):
        return error
    logger.error("job %s failed", job_id, exc_info=error)
    return GenerationFault(f"the engine failed on this request: {type(error).__name__}: {str(error)[:300]}")
