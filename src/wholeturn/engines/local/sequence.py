"""One job inside the engine: its tokens, its share of the cache, and what is known of its next tokens."""

import hashlib
from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import dataclass, replace
from operator import attrgetter

from wholeturn.core.job import Job, PlacedImage, Step, TokenScore
from wholeturn.engines.local.blocks import chain_digest
from wholeturn.engines.local.drafts import Drafter
from wholeturn.engines.local.lookahead import Link, Lookahead
from wholeturn.engines.local.network import Features, ImageSpan, Logits, Readout, Span, TokenIds
from wholeturn.engines.local.sampling import Sampler, overruled, score


@dataclass(frozen=True, slots=True)
class PendingChain:
    future: Future[list[Link]]
    started_s: float
    timeout_s: float


class Sequence:
    """Invariant: `computed < len(tokens)`. The last token is always still to be fed."""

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
        self.rank = (job.engine_fields.get("priority") or 0, key)  # lower goes first
        self.tokens = [*job.prompt, *job.generated]
        self.room = min(job.max_new_tokens, max_length - len(self.tokens))
        self.computed = 0  # tokens whose keys and values are in the cache
        self.blocks: list[int] = []
        self.was_preempted = False
        self.cached_tokens = 0  # that others had computed
        self.lookahead = lookahead
        self.chain: list[Link] = []
        self.pending: PendingChain | None = None
        self.chained_at: int | None = None  # the length of `tokens` when the last chain was asked for
        self.seen: dict[int, ImageSpan] = {}  # by where they start
        self.looking: tuple[PlacedImage, Future[Features]] | None = None
        self._token_count = token_count
        self._sampler = sampler
        self._drafter = drafter
        self._scored = job.sampling.logprobs is not None
        self._digests = [hashlib.sha256(ascii(job.engine_fields.get("cache_salt")).encode()).digest()]
        self._reported = len(self.tokens)
        self._scores: list[TokenScore] = []
        self._overruled: list[tuple[int, int]] = []

    @property
    def finished(self) -> bool:
        return self.room <= 0

    @property
    def unseen(self) -> PlacedImage | None:
        """The first image that must still be encoded. One whose tokens are in the cache need not be."""
        return next((p for p in self.job.images if p.end > self.computed and p.start not in self.seen), None)

    @property
    def feedable(self) -> int:
        """Tokens worth feeding now. The last real one waits for a chain, which says what to read there."""
        if self.job.images and self.unseen:
            return 0
        links = len(self.chain)
        while links and not self._needs_logits(self.chain[links - 1]):
            links -= 1
        return len(self.tokens) - 1 - self.computed + links

    def digest(self, block_index: int, block_tokens: int) -> bytes:
        while (start := (len(self._digests) - 1) * block_tokens) <= block_index * block_tokens:
            end = start + block_tokens
            # All images of one size have the same tokens.
            shown = b"".join(p.file.digest for p in self.job.images if p.start < end and start < p.end)
            self._digests.append(chain_digest(self._digests[-1] + shown, self.tokens[start:end]))
        return self._digests[block_index + 1]

    def span(self, count: int) -> Span:
        tokens = self.tokens[self.computed : self.computed + count]
        links = self._links_reached(count)
        readouts = [
            Readout(len(tokens) - 1 + index, self._ids_to_read(link))
            for index, link in enumerate(links)
            if self._needs_logits(link)
        ]
        tokens += [link.expected for link in links[:-1] if link.expected is not None]
        assert len(tokens) == count
        start = self.computed
        images = [seen for seen in self.seen.values() if seen.start < start + count and start < seen.end]
        return Span(self.key, tokens, start, self.blocks, readouts, sorted(images, key=attrgetter("start")))

    def guesses_reached(self, count: int) -> int:
        return sum(link.fed for link in self._links_reached(count))

    def absorb(self, count: int, readouts: Iterable[Logits]) -> int:
        """Follow the chain as far as the model agrees with it. Returns how many guesses were right."""
        links, rows, right = self._links_reached(count), iter(readouts), 0
        self.chain = self.chain[len(links) :]
        for link in links:
            token = self._resolve(link, next(rows) if self._needs_logits(link) else None)
            if link.forced is None and self._drafter:
                self._drafter.learn(self.tokens, link.allowed, link.guess, token)
            self._take(token)
            if token != link.expected or self.finished:
                self.chain = []
                break
            right += link.fed
        self.computed = min(self.computed + count, len(self.tokens) - 1)
        self.take_forced()
        return right

    def take_forced(self) -> None:
        """Forced tokens need no model to be output. They are fed later, as one span."""
        taken = 0
        for link in self.chain:
            if link.forced is None or self._scored:
                break
            self._take(link.forced)
            taken += 1
        del self.chain[:taken]

    def news(self) -> Step | None:
        """The tokens taken since the last call."""
        if self._reported == len(self.tokens):
            return None
        scores = tuple(self._scores) if self._scored else None
        step = Step(tuple(self.tokens[self._reported :]), scores, self.cached_tokens, tuple(self._overruled))
        self._reported, self._scores, self._overruled = len(self.tokens), [], []
        return step

    def _links_reached(self, count: int) -> list[Link]:
        return self.chain[: max(self.computed + count - len(self.tokens) + 1, 0)]

    def _needs_logits(self, link: Link) -> bool:
        return link.forced is None or self._scored

    def _ids_to_read(self, link: Link) -> TokenIds | None:
        """Where the model has a real choice, all the logits show whether a mask took it away."""
        return None if self._scored or link.decisive else link.allowed

    def _resolve(self, link: Link, logits: Logits | None) -> int:
        if logits is None:
            assert link.forced is not None
            return link.forced
        if self._ids_to_read(link) is not None:
            return self._sampler.choose(logits, link.allowed)
        logits = logits[: self._token_count]  # the rest is padding
        token = link.forced
        if token is None:
            token = self._sampler.choose(
                logits if link.allowed is None else logits[link.allowed], link.allowed
            )
        if self.job.sampling.logprobs is not None:
            drafted = link.fed and link.expected == token
            self._scores.append(replace(score(logits, token, self.job.sampling.logprobs), drafted=drafted))
        if link.allowed is not None and (wanted := overruled(logits, token, link.allowed)) is not None:
            self._overruled.append((len(self.tokens) - len(self.job.prompt), wanted))
        return token

    def _take(self, token: int) -> None:
        self.tokens.append(token)
        self._sampler.record(token)
        self.room = 0 if token in self.job.rules.end_ids else self.room - 1
