"""One assistant turn, which owns the promise.

It asks for a `Job`, takes the engine's tokens one at a time, and decides: go on, resume from
somewhere else, or end. Every decision depends on the tokens alone, never on how they were grouped
or when they came, so a stream equals the whole response. Every ending passes through `_end`.
"""

from collections import Counter
from dataclasses import replace
from typing import Literal

from wholeturn.constraints.checker import Violation
from wholeturn.core.errors import GenerationFault
from wholeturn.core.events import Cause, Event, Failed, Finished
from wholeturn.core.job import Job, Step, TokenScore
from wholeturn.core.limits import Limits
from wholeturn.grammar.guide import Compiler
from wholeturn.turn.closing import Closer
from wholeturn.turn.loops import LOOP_REPEATS, LOOP_TOKENS, Loop, find_loop
from wholeturn.turn.outbox import Outbox
from wholeturn.turn.parser import Phase
from wholeturn.turn.plan import Plan
from wholeturn.turn.rewinding import Rewinder
from wholeturn.turn.transcript import Transcript
from wholeturn.turn.verdict import Verdict

Resume = Literal["fault", "rewind", "reasoning", "loop"]

_CHECK_EVERY_TOKENS = 8
# A check reads the whole value, so in a long one they thin out, and the cost a token stays level.
_CHECK_THINNING = 64
_LOOP_CHECK_EVERY_TOKENS = 16
_MAX_LOOPS_LEFT = 3


class Turn:
    """Drive it like this, sending on the events that each call returns:

    turn.begin()
    while not turn.done:
        for step in engine(turn.next_job()):
            turn.feed(step)
            if not turn.listening:
                break
    """

    def __init__(self, plan: Plan, compiler: Compiler, limits: Limits, seed: int | None, nonce: str) -> None:
        self.done = False
        self.listening = False  # to the latest job
        self.resumes: Counter[Resume] = Counter()
        self.illegal_tokens = 0
        self._plan = plan
        self._answer = plan.contract.answer
        self._limits = limits
        self._nonce = nonce
        self._sampling = replace(plan.sampling, seed=seed)
        self._transcript = Transcript(plan, compiler.guide(plan.rules))
        self._outbox = Outbox(plan, self._transcript, nonce)
        self._closer = Closer(plan, self._transcript)
        self._rewinder = Rewinder(self._transcript, plan.model.vocabulary, plan.model.end_ids)
        self._verdict = Verdict(plan, self._transcript, self._outbox, self._closer)
        self._next_check = 1  # so that a stream begins with the first token
        self._next_loop_check = plan.rules.min_tokens  # the caller asked for length, whatever it holds

    def __len__(self) -> int:
        return len(self._transcript)

    def begin(self) -> list[Event]:
        self._review()
        return self._outbox.take()

    def next_job(self) -> Job:
        plan, self.listening = self._plan, True
        # One token past the budget shows whether the model was done: the end token needs no room.
        new_tokens = min(plan.budget_tokens + 1, plan.room_tokens) - len(self)
        return Job(
            f"{self._nonce}-{self.resumes.total()}",
            plan.prompt.tokens,
            tuple(self._transcript.tokens),
            new_tokens,
            replace(plan.rules, banned=self._rewinder.bans_here()),
            self._sampling,
            plan.adapter,
            plan.request.engine_fields,
            plan.prompt.pictures,
        )

    def feed(self, step: Step) -> list[Event]:
        for position, token in enumerate(step.tokens):
            if not self.listening:
                break
            self._take(token, step.scores[position] if step.scores else None)
        return self._outbox.take()

    def recover(self, fault: GenerationFault) -> list[Event]:
        """The job failed, and the engine is alive."""
        self._resume_after(fault)
        return self._outbox.take()

    def expire(self, cause: Cause = "deadline") -> list[Event]:
        """The engine will write no more, as when a deadline has passed: end as at any other limit."""
        self._cut(cause)
        return self._outbox.take()

    # One token

    def _take(self, token: int, score: TokenScore | None) -> None:
        plan, transcript = self._plan, self._transcript
        if token in plan.model.end_ids and transcript.guide.may_end:
            self._model_ended()
        elif token in plan.request.stopping.token_ids and self._in_free_text():
            self._model_ended(stopped_by=token)
        elif len(transcript) >= plan.budget_tokens:
            self._cut(plan.limit)
        elif transcript.push(token, score):
            self._review()
        else:
            self.illegal_tokens += 1
            if 0 <= token < plan.model.vocabulary.size and not plan.rules.grammar:
                self._rewinder.ban_here(token)  # with no grammar, nothing else would mask it
            self._resume_after(GenerationFault(f"the model wrote token {token}, which is not allowed there"))

    def _in_free_text(self) -> bool:
        early = len(self) < self._plan.request.stopping.min_tokens
        return self._answer.free_text and not early and not self._transcript.parser.in_call

    def _review(self) -> None:
        """Look at the turn as it stands. Each step returns False once it has changed course."""
        plan, transcript = self._plan, self._transcript
        if not (self._judge_call() and self._tend_phase()):
            return
        count = len(transcript)
        if transcript.guide.must_end:
            self._model_ended()
        elif count >= plan.room_tokens or (count >= plan.budget_tokens and not transcript.guide.may_end):
            self._cut(plan.limit)
        elif loop := self._find_loop():
            self._leave(loop)

    def _judge_call(self) -> bool:
        parser, outbox = self._transcript.parser, self._outbox
        if parser.whole_calls == outbox.valid_calls:
            return True
        call = parser.calls[outbox.valid_calls]
        arguments = call.arguments.slice()
        if (tool := self._answer.tools.get(call.name)) is None:
            self._cut("invalid_output")
            return False
        if violation := tool.violation(arguments, final=True):
            self._retry(violation)
            return False
        outbox.send_through(len(self))
        outbox.offer_call(call.name, arguments)
        if self._verdict.loops_left:  # we closed a value so that this call could end; no more are owed
            self._end(self._verdict.whole())
        elif len(outbox.repeats) >= LOOP_REPEATS - 1 and len(self) - outbox.repeating_since >= LOOP_TOKENS:
            self._cut("loop")
        return not self.done

    def _tend_phase(self) -> bool:
        mark, outbox = self._transcript.marks[-1], self._outbox
        if mark.phase is Phase.REASONING:
            if self._reasoning_is_spent():
                return self._end_reasoning()
            outbox.send_through(len(self))
        elif mark.phase is Phase.TEXT and outbox.stops:
            outbox.send_through(len(self))
            if outbox.stops.found:
                self._end(self._verdict.whole())
                return False
        elif mark.phase in (Phase.TEXT, Phase.ARGUMENTS) and len(self) >= self._next_check:
            return self._check_value()
        return True

    def _check_value(self) -> bool:
        transcript, checker = self._transcript, self._closer.checker
        value_tokens = len(self) - transcript.value_start()
        self._next_check = len(self) + max(_CHECK_EVERY_TOKENS, value_tokens // _CHECK_THINNING)
        if checker is None:
            return True
        if transcript.parser.calls:  # a call is sent whole, so it needs no checkpoints
            suspect = not (checker.exact and self._plan.layout.format.arguments.encoding == "json")
        elif self._plan.contract.shortest is None and self._plan.contract.may_be_cut:
            self._outbox.send_through(len(self))  # no ending is known, so holding back would gain nothing
            return True
        else:
            suspect = self._closer.try_checkpoint() is None
            if checkpoint := self._closer.checkpoint:
                self._outbox.send_through(checkpoint.kept_tokens)
        if suspect and (violation := checker.violation(transcript.value())):
            self._retry(violation)
            return False
        return True

    # Changing course

    def _resume(self, reason: Resume) -> None:
        self.resumes[reason] += 1
        self.listening = False

    def _resume_after(self, fault: GenerationFault) -> None:
        if self.resumes["fault"] < self._limits.max_faults:
            self._resume("fault")
        else:
            tries = self.resumes["fault"] + 1
            self._end(
                Failed(GenerationFault(f"Generation was aborted after {tries} tries: {fault}"), len(self))
            )

    def _retry(self, violation: Violation) -> None:
        may_try = self.resumes["rewind"] < self._limits.max_rewinds
        if may_try and self._rewinder.rewind(violation.offset, floor=self._outbox.sent_tokens):
            self._next_check = len(self) + _CHECK_EVERY_TOKENS
            self._next_loop_check = max(len(self), self._plan.rules.min_tokens)
            self._resume("rewind")
        else:
            self._cut("invalid_output")

    def _reasoning_is_spent(self) -> bool:
        plan = self._plan
        allowance, reserve = plan.chat.thinking_budget_tokens, plan.reserve_tokens
        if allowance is not None and self._transcript.marks[-1].reasoning_tokens >= allowance:
            return True
        return reserve is not None and plan.budget_tokens - len(self) <= reserve

    def _end_reasoning(self) -> bool:
        plan, transcript = self._plan, self._transcript
        fits = len(self) + len(plan.reasoning_close) + plan.shortest_tokens <= plan.budget_tokens
        if fits and not transcript.marks[-1].whole_character and plan.rules.grammar:
            return True  # the grammar takes no marker inside a character: wait for its last byte
        self._verdict.reasoning_ended = True
        if fits and transcript.write(plan.reasoning_close):
            self._outbox.send_through(len(self))
            self._resume("reasoning")
            self._review()
        else:
            self._cut(plan.limit)
        return False

    def _find_loop(self) -> Loop | None:
        mark = self._transcript.marks[-1]
        # A loop cannot be left inside a character, so wait a little for the end of one.
        if len(self) < self._next_loop_check + (0 if mark.whole_character else _LOOP_CHECK_EVERY_TOKENS):
            return None
        self._next_loop_check = len(self) + _LOOP_CHECK_EVERY_TOKENS
        checker = self._closer.checker if mark.phase is not Phase.REASONING else None
        demanded = checker.repeats_demanded if checker else 0
        return find_loop(self._transcript.tokens, self._plan.model.vocabulary.spell, demanded)

    def _leave(self, loop: Loop) -> None:
        """End only the part that loops, where the model could still write something worth having."""
        plan, transcript, checker = self._plan, self._transcript, self._closer.checker
        phase = transcript.marks[-1].phase
        if phase is Phase.REASONING:
            self._end_reasoning()
            return
        leaving, prefix = None, transcript.value()
        if checker and phase in (Phase.TEXT, Phase.ARGUMENTS):
            leaving = checker.leave_loop(prefix, transcript.value_length(len(self) - loop.span_tokens))
            ending = leaving or checker.witness(prefix)
            if ending and ending.filled and loop.repeats <= checker.repeats_demanded:
                self._next_loop_check = len(self) + LOOP_TOKENS  # the schema demands more of these
                return
        deliverable = (
            self._verdict.may_close_call if phase is Phase.ARGUMENTS else plan.on_limit != "truncate"
        )
        if leaving and deliverable and len(self._verdict.loops_left) < _MAX_LOOPS_LEFT:
            tokens = plan.encode(self._closer.spell(prefix, leaving.text))
            if tokens and len(self) + len(tokens) < plan.budget_tokens and transcript.write(tokens):
                self._verdict.loops_left.append(leaving)
                self._resume("loop")
                self._review()
                return
        self._cut("loop")

    # Ending

    def _model_ended(self, stopped_by: int | None = None) -> None:
        transcript, content = self._transcript, self._answer.content
        if transcript.marks[-1].phase is Phase.REASONING and not self._answer.free_text:
            self._end_reasoning()
            return
        transcript.finish()
        calls = self._outbox.valid_calls
        if calls < len(transcript.parser.calls) or (self._answer.must_call and not calls):
            self._cut("invalid_output")
        elif content and not calls and (violation := content.violation(transcript.value(), final=True)):
            self._retry(violation)
        else:
            self._end(self._verdict.whole(stopped_by))

    def _cut(self, cause: Cause) -> None:
        self._end(self._verdict.cut_short(cause))

    def _end(self, event: Finished | Failed) -> None:
        assert not self.done, "a second terminal event"
        self.done, self.listening = True, False
        self._outbox.put(event)
