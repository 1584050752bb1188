"""Choosing a token from logits, with vLLM's order of operations.

The random number for a token is a hash of the seed and the token's place in the turn. So a choice does
not depend on batching, pre-emption or resumes, and a draft is verified simply by sampling as usual
and seeing whether it was right.
"""

import hashlib

import numpy as np
from numpy.typing import NDArray

from wholeturn.core.errors import GenerationFault
from wholeturn.core.job import Job, TokenScore
from wholeturn.engines.local.network import Logits, TokenIds

_GREEDY_BELOW = 1e-5


class Sampler:
    """One job's sampling settings, and the history that its penalties need."""

    def __init__(self, job: Job, token_count: int, seed: int) -> None:
        self._settings = settings = job.sampling
        self._seed = seed
        self._position = 0
        # The draw that chose a banned token would be a biased one for choosing its replacement.
        self._retries = {len(job.generated): len(job.rules.banned)}
        self._bias: Logits | None = None
        self._seen: NDArray[np.bool_] | None = None
        self._counts: Logits | None = None
        if settings.logit_bias:
            self._bias = np.zeros(token_count, np.float32)
            self._bias[list(settings.logit_bias)] = list(settings.logit_bias.values())
        if settings.repetition_penalty not in (None, 1.0):
            self._seen = np.zeros(token_count, np.bool_)
            self._seen[[token for token in job.prompt if token < token_count]] = True
        if settings.presence_penalty or settings.frequency_penalty:
            self._counts = np.zeros(token_count, np.float32)
        for token in job.generated:
            self.record(token)

    def record(self, token: int) -> None:
        """Count a token of the output, whoever chose it."""
        self._position += 1
        if self._seen is not None:
            self._seen[token] = True
        if self._counts is not None:
            self._counts[token] += 1

    def choose(self, logits: Logits, ids: TokenIds | None) -> int:
        """`logits[i]` belongs to `ids[i]`, or to token `i` when every token is allowed."""
        _require_finite(logits)
        with np.errstate(over="ignore", divide="ignore", invalid="ignore"):
            logits = self._adjusted(logits, slice(None) if ids is None else ids)
            temperature = self._settings.temperature
            if temperature is not None and temperature < _GREEDY_BELOW:
                index = int(logits.argmax())
            else:
                index = self._draw(np.exp((logits - logits.max()) / np.float32(temperature or 1.0)))
        return index if ids is None else int(ids[index])

    def _adjusted(self, logits: Logits, ids: TokenIds | slice) -> Logits:
        settings, raw = self._settings, logits
        if self._bias is not None:
            logits = logits + self._bias[ids]
        if self._seen is not None:
            penalty = np.float32(settings.repetition_penalty)
            seen = np.flatnonzero(self._seen[ids])
            logits = logits.copy()
            logits[seen] = np.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
        if self._counts is not None:
            counts = self._counts[ids]
            presence = np.minimum(counts, 1) * np.float32(settings.presence_penalty or 0)
            logits = logits - presence - counts * np.float32(settings.frequency_penalty or 0)
        # An extreme penalty may overflow, and must still leave an order.
        return logits if logits is raw or np.isfinite(logits.max()) else np.nan_to_num(logits)

    def _draw(self, weights: Logits) -> int:
        """Draw an index by weight. The largest weight is 1."""
        settings = self._settings
        floor = settings.min_p or 0.0
        if settings.top_k is not None and 0 < settings.top_k < len(weights):
            floor = max(floor, np.partition(weights, -settings.top_k)[-settings.top_k])
        if settings.top_p is not None and settings.top_p < 1:
            floor = max(
                floor, _nucleus_floor(weights[weights >= floor] if floor else weights, settings.top_p)
            )
        kept = np.flatnonzero(weights >= floor) if floor else None
        totals = np.cumsum(weights if kept is None else weights[kept], dtype=np.float64)
        index = int(np.searchsorted(totals, self._uniform() * totals[-1], side="right"))
        return index if kept is None else int(kept[index])

    def _uniform(self) -> float:
        key = f"{self._seed} {self._position} {self._retries.get(self._position, 0)}"
        return int.from_bytes(hashlib.blake2b(key.encode(), digest_size=6).digest()) / (1 << 48)


def score(logits: Logits, token: int, alternatives: int) -> TokenScore:
    """The model's own log-probabilities, before masks, penalties and temperature."""
    _require_finite(logits)
    shifted = logits - logits.max()
    logprobs = shifted - np.log(np.exp(shifted).sum())
    count = min(alternatives, len(logprobs))
    best = np.argpartition(logprobs, -count)[-count:] if count > 0 else np.arange(0)
    ranked = sorted(((int(other), float(logprobs[other])) for other in best), key=lambda pair: -pair[1])
    return TokenScore(float(logprobs[token]), tuple(ranked))


def overruled(logits: Logits, allowed: TokenIds) -> int | None:
    """The model's likeliest token, if the mask forbade it."""
    wanted = int(logits.argmax())
    return None if allowed[min(int(np.searchsorted(allowed, wanted)), len(allowed) - 1)] == wanted else wanted


def _nucleus_floor(weights: Logits, top_p: float) -> float:
    """The smallest weight among the fewest that hold `top_p` of the total."""
    total = weights.sum(dtype=np.float64)
    # Weights this small hold less than the share to drop even together, so they need no sorting.
    contenders = np.sort(weights[weights >= min((1 - top_p) * total / len(weights), 1.0)])[::-1]
    last = np.searchsorted(np.cumsum(contenders, dtype=np.float64), top_p * total)
    return float(contenders[min(int(last), len(contenders) - 1)])


def _require_finite(logits: Logits) -> None:
    if not np.isfinite(logits.max()):
        raise GenerationFault("the model's logits are NaN or infinite")
