"""One assistant turn, which owns the promise.

It asks for a `Job`, takes the engine's tokens one at a time, and decides: go on, steer, or end. Every
decision depends on the tokens alone, never on how they were grouped or when they came, so a stream equals
the whole response. Every change of course passes through `_steer`, and every ending through `_end`.
"""

from collections import Counter
from dataclasses import replace

from wholeturn.constraints.checker import Violation
from wholeturn.core.errors import GenerationFault
from wholeturn.core.events import Cause, Event, Failed, Finished
from wholeturn.core.insight import SteerReason
from wholeturn.core.job import Job, Step, TokenScore
from wholeturn.core.limits import Limits
from wholeturn.grammar.guide import Compiler
from wholeturn.parsing.parser import Phase
from wholeturn.planning.plan import Plan
from wholeturn.turn.closing import Close, Closer
from wholeturn.turn.finishing import Finisher
from wholeturn.turn.fitting import BudgetFitter
from wholeturn.turn.insight.observer import Observer
from wholeturn.turn.loops import LOOP_REPEATS, Loop, LoopThresholds, find_loop
from wholeturn.turn.outbox import Outbox
from wholeturn.turn.rewinding import Rewinder
from wholeturn.turn.steering import Helm, Steer
from wholeturn.turn.transcript import Transcript
from wholeturn.turn.value import Value

_CHECK_EVERY_TOKENS = 8
_LOOP_CHECK_EVERY_TOKENS = 64
_MAX_LOOPS_LEFT = 3
_MAX_ECONOMIES = 64
_MENDS_A_REWIND = 8  # a mend always gets somewhere, so it may be tried more often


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
        self.resumes: Counter[SteerReason] = Counter()
        self.illegal_tokens = 0
        self._plan = plan
        self._answer = plan.compiled.answer
        self._limits = limits
        self._nonce = nonce
        self._sampling = replace(plan.sampling, seed=seed)
        self._transcript = transcript = Transcript(plan, compiler.guide(plan.rules))
        self._helm = helm = Helm(plan, transcript)
        self._value = value = Value(plan, transcript, helm)
        self._outbox = Outbox(plan, transcript, nonce)
        self._closer = Closer(plan, transcript, value)
        self._fitter = BudgetFitter(plan, transcript, helm, value, self._closer)
        self._rewinder = Rewinder(plan, transcript, helm)
        self._observer = Observer(plan, transcript)
        self._finisher = Finisher(plan, transcript, helm, self._outbox, self._closer)
        self._loop_thresholds = LoopThresholds.of(plan.policy.loop_tokens, plan.room_tokens)
        self._watches_stops = bool(self._outbox.stops and self._outbox.stops.watching)
        self._cached_tokens = 0
        self._next_check = 1  # so that a stream begins with the first token
        self._next_loop_check = self._first_loop_check

    def __len__(self) -> int:
        return len(self._transcript)

    def begin(self) -> list[Event]:
        self._review()
        return self._outbox.take()

    def next_job(self) -> Job:
        plan, self.listening = self._plan, True
        # One token past the budget shows whether the model was done: the end token needs no room.
        new_tokens = min(plan.budget_tokens + 1, plan.room_tokens) - len(self)
        rules = replace(plan.rules, banned=tuple(sorted(self._helm.bans_at(len(self)))))
        # After a call, a line break may lead to the next one, so there it takes a second offence.
        if self.resumes["whitespace"] > bool(self._transcript.parser.calls):
            rules = replace(rules, excluded=plan.indenting_tokens)
        return Job(
            f"{self._nonce}-{self.resumes.total()}",
            plan.prompt.tokens,
            tuple(self._transcript.tokens),
            new_tokens,
            rules,
            self._sampling,
            plan.adapter,
            plan.request.engine_fields,
            plan.prompt.images,
            key_hints=plan.key_hints,
        )

    def feed(self, step: Step) -> list[Event]:
        if step.cached_tokens and not self.resumes:
            self._cached_tokens = min(step.cached_tokens, self._plan.prompt.length)
        overruled = dict(step.overruled)
        for index, token in enumerate(step.tokens):
            if not self.listening:
                break
            # Not all at once: the tokens after a cut are dropped, and how many share its step is chance.
            if (position := len(self._transcript)) in overruled:
                self._observer.overruled(position, overruled[position])
            self._take(token, step.scores[index] if step.scores else None)
        if not self.done:
            self._observer.catch_up()
            phase = self._transcript.parser.phase
            if phase is Phase.REASONING or (phase is Phase.TEXT and self._outbox.stops):
                self._outbox.send_through(len(self))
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
        if score:
            self._observer.scored(token, score)
        if token in plan.model.end_ids and transcript.guide.may_end:
            self._model_ended()
        elif token in plan.request.stopping.token_ids and self._in_free_text():
            self._model_ended(stopped_by=token)
        elif len(transcript.tokens) >= plan.budget_tokens:
            self._run_out()
        elif transcript.push(token, score):
            self._review()
        else:
            self.illegal_tokens += 1
            # With no grammar, nothing else would mask it.
            unmasked = 0 <= token < plan.model.vocabulary.size and not plan.rules.grammar
            fault = GenerationFault(f"the model wrote token {token}, which is not allowed there")
            self._resume_after(fault, ban=frozenset([token] * unmasked))

    def _in_free_text(self) -> bool:
        early = len(self) < self._plan.request.stopping.min_tokens
        return self._answer.free_text and not early and not self._transcript.parser.in_call

    def _review(self) -> None:
        """Look at the turn as it stands. Each step returns False once it has changed course."""
        plan, transcript = self._plan, self._transcript
        count = len(transcript.tokens)
        if transcript.parser.whole_calls != self._outbox.valid_calls and not self._judge_calls():
            return
        if (
            count >= self._next_check or transcript.parser.phase is Phase.REASONING or self._watches_stops
        ) and not self._tend_phase(count):
            return
        if transcript.guide.must_end:
            self._model_ended()
        elif count >= plan.budget_tokens and (count >= plan.room_tokens or not transcript.guide.may_end):
            self._run_out()
        elif count >= self._next_loop_check and (loop := self._find_loop()):
            self._leave(loop)

    def _judge_calls(self) -> bool:
        parser, outbox = self._transcript.parser, self._outbox
        for call in parser.calls[outbox.valid_calls : parser.whole_calls]:
            if (tool := self._answer.tools.get(call.name)) is None:
                self._cut("invalid_output")
                return False
            arguments = call.arguments.slice()
            if call is parser.calls[-1] and (violation := self._value.fault(final=True)):
                self._retry(violation)
                return False
            if call is not parser.calls[-1] and not tool.accepts(arguments):
                self._cut("invalid_output")
                return False
            outbox.send_through(len(self))
            outbox.offer_call(call.name, arguments)
        repeating_tokens = len(self) - outbox.repeating_since
        if self._finisher.closed:  # we closed a value so that this call could end; no more are owed
            self._end(self._finisher.whole())
        elif (
            len(outbox.repeats) >= LOOP_REPEATS - 1
            and 0 < self._loop_thresholds.prose_tokens <= repeating_tokens
        ):
            self._cut("loop")
        return not self.done

    def _tend_phase(self, count: int) -> bool:
        phase, outbox = self._transcript.parser.phase, self._outbox
        if phase is Phase.REASONING:
            return not self._reasoning_is_spent() or self._end_reasoning("its budget is spent")
        if phase is Phase.TEXT and outbox.stops:
            self._next_check = count + _CHECK_EVERY_TOKENS
            if self._watches_stops:
                outbox.send_through(count)
            if outbox.stops.found:
                self._end(self._finisher.whole())
            return not self.done
        if count >= self._next_check and (phase is Phase.TEXT or phase is Phase.ARGUMENTS):
            return self._check_value()
        return True

    def _check_value(self) -> bool:
        plan, value, in_call = self._plan, self._value, bool(self._transcript.parser.calls)
        count, begun = len(self._transcript.tokens), value.checkpoint and value.checkpoint.tokens > 1
        self._next_check = count + (_CHECK_EVERY_TOKENS if begun or count > _CHECK_EVERY_TOKENS else 1)
        if value.checker is None:
            return True
        if not in_call and plan.compiled.shortest is None and plan.compiled.may_be_cut:
            self._outbox.send_through(len(self))  # no ending is known, so holding back would gain nothing
            return True
        must_fit = self._finisher.may_close_call if in_call else plan.on_limit != "truncate"
        if violation := value.fault() or value.advance(must_fit=must_fit):
            self._retry(violation)
            return False
        if value.checkpoint:
            self._outbox.send_value(value.checkpoint)
        return True

    # Changing course

    @property
    def _promised(self) -> int:
        """The tokens that a stream could have sent. It does not depend on whether anyone streams."""
        promised = self._plan.policy.stream_arguments or not self._transcript.parser.calls
        checkpoint = self._value.checkpoint if promised else None
        return max(self._outbox.sent_tokens, checkpoint.tokens if checkpoint else 0)

    @property
    def _floor(self) -> int:
        """The tokens that stand for good."""
        return max(self._promised, self._helm.floor)

    def _steer(self, steer: Steer | None) -> bool:
        if steer is None:
            return False
        takes_back = steer.keep < len(self)
        self._observer.before(steer)
        steered = self._helm.steer(steer)
        if takes_back:
            self._value.forget()
        if not steered:
            return False
        self._observer.after(steer)
        self.resumes[steer.reason] += 1
        self.listening = False
        if steer.reason == "whitespace":
            self._value.checkpoint = self._outbox.sent
        if takes_back:
            self._next_check = len(self) + _CHECK_EVERY_TOKENS
            self._next_loop_check = max(len(self), self._first_loop_check)
        if steer.write:
            self._review()
        return True

    def _resume_after(self, fault: GenerationFault, ban: frozenset[int] = frozenset()) -> None:
        if self.resumes["fault"] < self._limits.max_faults:
            self._steer(Steer("fault", str(fault), len(self), ban=ban))
        elif self.resumes["budget"]:  # the turn had run out already, and would have been closed
            self._cut(self._plan.limit)
        else:
            tries = self.resumes["fault"] + 1
            self._end(
                Failed(GenerationFault(f"Generation was aborted after {tries} tries: {fault}"), len(self))
            )

    def _retry(self, violation: Violation) -> None:
        resumes, tries, floor = self.resumes, self._limits.max_rewinds, self._floor
        may_mend = resumes["key"] + resumes["number"] < _MENDS_A_REWIND * tries
        if may_mend and self._steer(self._rewinder.mend(violation, floor)):
            return
        if violation.write and may_mend:  # the key has no room
            self._cut(self._plan.limit)
        elif not (resumes["rewind"] < tries and self._steer(self._rewinder.rewind(violation, floor))):
            self._cut("invalid_output")

    def _run_out(self) -> None:
        """The budget is spent, and the model is not done."""
        phase, value = self._transcript.parser.phase, self._value
        in_value = phase is Phase.ARGUMENTS or (phase is Phase.TEXT and self._outbox.stops is None)
        if not (in_value and value.checker):
            self._cut(self._plan.limit)
            return
        if violation := value.fault():
            self._retry(violation)
            return
        sent, tightened = self._outbox.sent.tokens if self._outbox.sent else 0, self.resumes["whitespace"]
        if tightened < _MAX_ECONOMIES and self._steer(self._fitter.drop_whitespace(sent, tightened > 0)):
            return
        may_close = self._may_close(phase) and self.resumes["budget"] < _MAX_ECONOMIES
        found = self._fitter.make_room(self._promised) if may_close else None
        if isinstance(found, Close) or not self._steer(found):
            self._cut(self._plan.limit, found if isinstance(found, Close) else None)

    def _may_close(self, phase: Phase) -> bool:
        return (
            self._finisher.may_close_call if phase is Phase.ARGUMENTS else self._plan.on_limit != "truncate"
        )

    def _reasoning_is_spent(self) -> bool:
        plan = self._plan
        allowance, reserve = plan.chat.thinking_budget_tokens, plan.reserve_tokens
        if allowance is not None and self._transcript.marks[-1].reasoning_tokens >= allowance:
            return True
        return reserve is not None and plan.budget_tokens - len(self) <= reserve

    @property
    def _has_room_to_answer(self) -> bool:
        plan = self._plan
        return len(self) + len(plan.reasoning_close) + plan.shortest_tokens <= plan.budget_tokens

    def _end_reasoning(self, why: str) -> bool:
        plan, fits = self._plan, self._has_room_to_answer
        if fits and not self._transcript.marks[-1].whole_character and plan.rules.grammar:
            return True  # the grammar takes no marker inside a character: wait for its last byte
        self._finisher.reasoning_ended = True
        self._outbox.send_through(len(self))
        if not (fits and self._steer(Steer("reasoning", why, len(self), plan.reasoning_close))):
            self._cut(plan.limit)
        elif not self.done and self._transcript.parser.phase is Phase.REASONING:
            self._end_reasoning(why)  # it came after a quote, and was read as a mention of the marker
        return False

    @property
    def _first_loop_check(self) -> int:
        """A caller who asks for length gets it, whatever it holds."""
        plan = self._plan
        return plan.rules.min_tokens if plan.policy.loop_tokens else plan.room_tokens + 1

    def _find_loop(self) -> Loop | None:
        mark = self._transcript.marks[-1]
        # A loop cannot be left inside a character, so wait a little for the end of one.
        if not mark.whole_character and len(self) < self._next_loop_check + _LOOP_CHECK_EVERY_TOKENS:
            return None
        self._next_loop_check = len(self) + _LOOP_CHECK_EVERY_TOKENS
        checker = self._value.checker if mark.phase is not Phase.REASONING else None
        demanded = checker.repeats_demanded if checker else 0
        return find_loop(
            self._transcript.tokens, self._plan.model.vocabulary.spell, self._loop_thresholds, demanded
        )

    def _leave(self, loop: Loop) -> None:
        """End only the part that loops, where the model could still write something worth having."""
        transcript, checker, phase = self._transcript, self._value.checker, self._transcript.parser.phase
        if phase is Phase.REASONING:
            self._end_reasoning("it loops")
            return
        leaving, prefix = None, transcript.value()
        if checker and (phase is Phase.ARGUMENTS or (phase is Phase.TEXT and self._outbox.stops is None)):
            leaving = checker.leave_loop(prefix, transcript.value_length(len(self) - loop.span_tokens))
            ending = leaving or checker.suffix(prefix)
            if ending and ending.filled and loop.repeats <= checker.repeats_demanded:
                self._next_loop_check = len(self) + loop.span_tokens  # the schema demands more of these
                return
        if leaving and self._may_close(phase) and self.resumes["loop"] < _MAX_LOOPS_LEFT:
            tokens = tuple(self._plan.encode(self._helm.spell(prefix, leaving.text)))
            steer = Steer("loop", f"{loop.repeats} repeats", len(self), tokens, closes=leaving)
            if tokens and len(self) + len(tokens) < self._plan.budget_tokens and self._steer(steer):
                return
        self._cut("loop")

    # Ending

    def _model_ended(self, stopped_by: int | None = None) -> None:
        transcript, outbox = self._transcript, self._outbox
        transcript.finish(ended=True)
        if transcript.parser.phase is Phase.REASONING:
            owes_answer = not self._answer.free_text
            if owes_answer or (
                stopped_by is None and self._has_room_to_answer and not self.resumes["reasoning"]
            ):
                self._end_reasoning("the model ended its turn without an answer")
                return
            transcript.finish(ended=False)
        if transcript.parser.whole_calls != outbox.valid_calls and not self._judge_calls():
            return
        calls = outbox.valid_calls
        if calls < len(transcript.parser.calls) or (self._answer.must_call and not calls):
            self._cut("invalid_output")
        elif self._answer.content and not calls and (violation := self._value.fault(final=True)):
            self._retry(violation)
        else:
            self._end(self._finisher.whole(stopped_by))

    def _cut(self, cause: Cause, close: Close | None = None) -> None:
        self._end(self._finisher.cut_short(cause, self._floor, close))

    def _end(self, event: Finished | Failed) -> None:
        assert not self.done, "a second terminal event"
        self.done, self.listening = True, False
        if isinstance(event, Finished):
            event = replace(event, cached_tokens=self._cached_tokens)
            event = self._observer.report(event, self._finisher.close, self._outbox.sent_calls)
        self._outbox.put(event)
