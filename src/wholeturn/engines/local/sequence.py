"""One job inside the engine: its tokens, its share of the cache, and what is known of its next tokens."""

import hashlib
from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import dataclass, replace
from operator import attrgetter

from wholeturn.core.job import Job, PlacedImage, Step, TokenScore
from wholeturn.engines.local.blocks import chain_digest
from wholeturn.engines.local.drafts import Drafter
from wholeturn.engines.local.lookahead import Lookahead, Position
from wholeturn.engines.local.network import Features, ImageSpan, Logits, Readout, Span, TokenIds
from wholeturn.engines.local.sampling import Sampler, overruled, score

_SCORED_AT_ONCE = 128  # tokens of a prompt; each takes a row of logits as wide as the vocabulary


@dataclass(frozen=True, slots=True)
class PendingChain:
    """Lookahead that is being worked out on a thread."""

    future: Future[list[Position]]
    started_s: float
    timeout_s: float


class Sequence:
    """One job's state. Its last token is always still to be fed: `computed < len(tokens)`."""

    def __init__(
        self,
        key: int,
        job: Job,
        max_length: int,
        token_count: int,
        sampler: Sampler,
        drafter: Drafter | None,
        lookahead: Lookahead,
    ) -> None:
        self.key = key
        self.job = job
        priority = job.engine_fields.get("priority") or 0
        # Lower goes first. An API key may let its requests wait, but not put them ahead of another key's.
        self.rank = (max(priority, 0) if job.tenant else priority, key)
        self.tokens = [*job.prompt, *job.generated]
        self.tokens_left = min(job.max_new_tokens, max_length - len(self.tokens))
        self.computed = 0  # tokens whose keys and values are in the cache
        self.blocks: list[int] = []
        self.was_preempted = False
        self.cached_tokens = 0  # that others had computed
        self.lookahead = lookahead
        self.chain: list[Position] = []
        self.pending: PendingChain | None = None
        self.chained_at: int | None = None  # the length of `tokens` when the last chain was asked for
        self.encoded: dict[int, ImageSpan] = {}  # by where they start
        self.encoding: tuple[PlacedImage, Future[Features]] | None = None
        self._token_count = token_count
        self._sampler = sampler
        self._drafter = drafter
        self._scored = job.sampling.logprobs is not None
        self._digests = [hashlib.sha256(ascii(job.cache_salt).encode()).digest()]
        self._reported = len(self.tokens)
        self._scores: list[TokenScore] = []
        self._prompt_scores: list[TokenScore] = []
        self._overruled: list[tuple[int, int]] = []

    @property
    def finished(self) -> bool:
        return self.tokens_left <= 0

    @property
    def unscored(self) -> range:
        """The positions that must be read to score the rest of the prompt, even if they are cached."""
        end = 0 if self.job.prompt_logprobs is None else len(self.job.prompt) - 1
        return range(len(self._prompt_scores), end)

    @property
    def unencoded(self) -> PlacedImage | None:
        """The first image that must still be encoded. One whose tokens are in the cache need not be."""
        return next(
            (p for p in self.job.images if p.end > self.computed and p.start not in self.encoded), None
        )

    @property
    def feedable(self) -> int:
        """Tokens worth feeding now. The last real one waits for a chain, which says what to read there."""
        if self.job.images and self.unencoded:
            return 0
        if len(self.unscored) > _SCORED_AT_ONCE:
            return _SCORED_AT_ONCE
        positions = len(self.chain)
        while positions and not self._needs_logits(self.chain[positions - 1]):
            positions -= 1
        return len(self.tokens) - 1 - self.computed + positions

    def digest(self, block_index: int, block_tokens: int) -> bytes:
        while (start := (len(self._digests) - 1) * block_tokens) <= block_index * block_tokens:
            end = start + block_tokens
            # All images of one size have the same tokens.
            shown = b"".join(p.file.digest for p in self.job.images if p.start < end and start < p.end)
            self._digests.append(chain_digest(self._digests[-1] + shown, self.tokens[start:end]))
        return self._digests[block_index + 1]

    def span(self, count: int) -> Span:
        tokens = self.tokens[self.computed : self.computed + count]
        positions = self._positions_reached(count)
        readouts = [Readout(at - self.computed) for at in self._unscored_reached(count)]
        readouts += [
            Readout(len(tokens) - 1 + index, self._ids_to_read(position))
            for index, position in enumerate(positions)
            if self._needs_logits(position)
        ]
        tokens += [position.expected for position in positions[:-1] if position.expected is not None]
        assert len(tokens) == count
        start = self.computed
        images = [each for each in self.encoded.values() if each.start < start + count and start < each.end]
        return Span(self.key, tokens, start, self.blocks, readouts, sorted(images, key=attrgetter("start")))

    def guesses_reached(self, count: int) -> int:
        return sum(position.fed for position in self._positions_reached(count))

    def absorb(self, count: int, readouts: Iterable[Logits]) -> int:
        """Follow the chain as far as the model agrees with it. Returns how many guesses were right."""
        positions, rows, right = self._positions_reached(count), iter(readouts), 0
        self.chain = self.chain[len(positions) :]
        for at in self._unscored_reached(count):
            logits, token = next(rows)[: self._token_count], self.tokens[at + 1]
            rank = int((logits > logits[token]).sum()) + 1
            self._prompt_scores.append(
                replace(score(logits, token, self.job.prompt_logprobs or 0), rank=rank)
            )
        for position in positions:
            token = self._resolve(position, next(rows) if self._needs_logits(position) else None)
            if position.forced is None and self._drafter:
                self._drafter.learn(self.tokens, position.allowed, position.guess, token)
            self._take(token)
            if token != position.expected or self.finished:
                self.chain = []
                break
            right += position.fed
        self.computed = min(self.computed + count, len(self.tokens) - 1)
        self.take_forced()
        return right

    def take_forced(self) -> None:
        """Forced tokens need no model to be output. They are fed later, as one span."""
        taken = 0
        for position in self.chain:
            if position.forced is None or self._scored:
                break
            self._take(position.forced)
            taken += 1
        del self.chain[:taken]

    def news(self) -> Step | None:
        """The tokens taken since the last call."""
        if self._reported == len(self.tokens):
            return None
        scores = tuple(self._scores) if self._scored else None
        step = Step(tuple(self.tokens[self._reported :]), scores, self.cached_tokens, tuple(self._overruled))
        self._reported, self._scores, self._overruled = len(self.tokens), [], []
        return (
            step
            if self.job.prompt_logprobs is None
            else replace(step, prompt_scores=tuple(self._prompt_scores))
        )

    def _unscored_reached(self, count: int) -> range:
        return range(self.unscored.start, min(self.unscored.stop, self.computed + count))

    def _positions_reached(self, count: int) -> list[Position]:
        return self.chain[: max(self.computed + count - len(self.tokens) + 1, 0)]

    def _needs_logits(self, position: Position) -> bool:
        return position.forced is None or self._scored

    def _ids_to_read(self, position: Position) -> TokenIds | None:
        """Where the model has a real choice, all the logits show whether a mask took it away."""
        return None if self._scored or position.decisive else position.allowed

    def _resolve(self, position: Position, logits: Logits | None) -> int:
        if logits is None:
            assert position.forced is not None
            return position.forced
        if self._ids_to_read(position) is not None:
            return self._sampler.choose(logits, position.allowed)
        logits = logits[: self._token_count]  # the rest is padding
        token = position.forced
        if token is None:
            token = self._sampler.choose(
                logits if position.allowed is None else logits[position.allowed], position.allowed
            )
        if self.job.sampling.logprobs is not None:
            drafted = position.fed and position.expected == token
            self._scores.append(replace(score(logits, token, self.job.sampling.logprobs), drafted=drafted))
        if position.allowed is not None and (wanted := overruled(logits, position.allowed)) is not None:
            self._overruled.append((len(self.tokens) - len(self.job.prompt), wanted))
        return token

    def _take(self, token: int) -> None:
        self.tokens.append(token)
        self._sampler.record(token)
        self.tokens_left = 0 if token in self.job.rules.end_ids else self.tokens_left - 1
