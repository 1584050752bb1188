"""Makes each job cheap for its engine: masks only where slips are likely, and tokens in batches.

Neither changes an answer. A *slip* is an illegal token, which an engine wrote because it had no mask.
"""

from dataclasses import replace
from typing import Literal

from wholeturn.core.job import Job
from wholeturn.core.limits import Limits
from wholeturn.service.choice import Choice
from wholeturn.service.pool import PoolMember

# Turns begin with masks while over half of those that began without them have slipped. Masked turns show
# nothing, so each lowers the estimate a little, until one is tried without again.
_COMMON, _CONSTRAINT_WEIGHT, _MODEL_WEIGHT, _DECAY = 0.5, 0.3, 0.1, 0.99
# A step costs the engine's server and ours far more than a token does, so tokens are gathered. A batch that
# is lost with its engine lengthens that turn's trial, so it spans little time unless the engine is busy.
_BATCH_S, _CHOICES_PER_TOKEN, _MOST_FOR_LOAD = 0.05, 16, 8
_MOST_TOKENS, _MOST_OF_ANSWER, _BUSY_ANSWERS = 16, 8, 32
_MOST_OF_BUSY_TEXT, _BUSY_TEXTS = 4, 128
_FRAME_S = 1 / 30  # to a reader, tokens that come within this time come at once
_TIME_WEIGHT = 0.02


class Tuner:
    """Sets a job's `masks` and `stride`, from what earlier turns have shown."""

    def __init__(self, limits: Limits) -> None:
        self._max_repairs = limits.max_repairs
        self._slip_rate = 0.0  # of the model, for a constraint that has no record of its own
        self._token_s = _BATCH_S

    def begin(self, choice: Choice) -> None:
        entry, request = choice.submission.entry, choice.submission.plan.request
        rate = self._slip_rate if entry.slip_rate is None else entry.slip_rate
        # Only a slip shows that a caller's own grammar has overruled the model. And a seed repeats an answer
        # only if its jobs begin at the same tokens each time.
        own_grammar = request.constraint is not None and request.constraint.kind != "json"
        choice.masked = rate > _COMMON and not own_grammar and request.sampling.seed is None
        if choice.masked and entry.compiled.grammar:
            entry.slip_rate, self._slip_rate = rate * _DECAY, self._slip_rate * _DECAY

    def tune(self, choice: Choice, job: Job, member: PoolMember, on_trial: bool) -> Job:
        stride = 1 if on_trial else self._stride(choice, member.loads.total())
        return replace(job, masks=self._masks(choice, job), stride=stride)

    def timed(self, token_s: float) -> None:
        self._token_s += _TIME_WEIGHT * (token_s - self._token_s)

    def slipped(self, choice: Choice) -> None:
        choice.repairs += 1
        if choice.repairs == 1:
            self._record(choice, 1.0)

    def finished(self, choice: Choice) -> None:
        if not choice.repairs:
            self._record(choice, 0.0)

    def _record(self, choice: Choice, slipped: float) -> None:
        if not choice.masked and (entry := choice.submission.entry).compiled.grammar:
            rate = self._slip_rate if entry.slip_rate is None else entry.slip_rate
            entry.slip_rate = rate + _CONSTRAINT_WEIGHT * (slipped - rate)
            self._slip_rate += _MODEL_WEIGHT * (slipped - self._slip_rate)

    def _masks(self, choice: Choice, job: Job) -> Literal["now", "after_slip", "never"]:
        if job.sampling.logprobs is not None:  # a masked token has no score, so masks are the last resort
            return "never" if choice.repairs < self._max_repairs else "now"
        return "now" if choice.masked or choice.repairs or job.rules.grammar_start else "after_slip"

    def _stride(self, choice: Choice, load: int) -> int:
        plan = choice.submission.plan
        may_reason = plan.layout.reasoning_open and plan.prompt.start in ("open", "undecided")
        if not plan.request.streamed:
            most = _MOST_TOKENS
        elif plan.compiled.answer.free_text or may_reason:  # someone may be reading along
            # A turn with tools is mostly calls, which nobody reads, so it is gathered at a lower load.
            is_busy = load > _BUSY_TEXTS or plan.compiled.answer.tools
            for_load = min(load // _CHOICES_PER_TOKEN, _MOST_OF_BUSY_TEXT) if is_busy else 0
            return max(self._tokens_in(_FRAME_S, _MOST_TOKENS), for_load, 1)
        else:  # it is sent on in pieces anyway
            most = _MOST_TOKENS if load > _BUSY_ANSWERS else _MOST_OF_ANSWER
        return max(self._tokens_in(_BATCH_S, most), min(load // _CHOICES_PER_TOKEN, _MOST_FOR_LOAD), 1)

    def _tokens_in(self, span_s: float, most: int) -> int:
        return int(span_s / max(self._token_s, span_s / most))
