"""One assistant turn, which owns the promise.

It asks for a `Job`, and takes the engine's tokens one at a time. After each, the checks say what should
happen: go on, steer, or end. `_act` is the one loop that carries that out. Every decision depends on the
tokens alone, never on how they were grouped or when they came, so a stream equals the whole response.
"""

from collections import Counter
from dataclasses import replace

from wholeturn.constraints import Violation
from wholeturn.core.errors import GenerationFault
from wholeturn.core.events import Cause, Event, Failed, Finished, PromptLogprobs, ScoredToken
from wholeturn.core.insight import SteerReason
from wholeturn.core.job import Job, Step, TokenScore
from wholeturn.core.limits import Limits
from wholeturn.core.request import Request
from wholeturn.grammar.guide import Compiler
from wholeturn.parsing.parser import Phase
from wholeturn.planning.compiling import CompiledConstraint
from wholeturn.planning.plan import Plan
from wholeturn.planning.prompt import Prompt
from wholeturn.turn.actions import Abort, Cut, Ending, Remedies, Steer, Stop
from wholeturn.turn.closing import Closer
from wholeturn.turn.corrections import Corrections
from wholeturn.turn.finishing import Finisher
from wholeturn.turn.fitting import BudgetFitter
from wholeturn.turn.insight.observer import Observer
from wholeturn.turn.loops import LoopGuard
from wholeturn.turn.outbox import Outbox
from wholeturn.turn.prompts import Prompts
from wholeturn.turn.reasoning import can_still_answer, check_reasoning, end_reasoning
from wholeturn.turn.resolving import Resolver
from wholeturn.turn.respelling import Respeller
from wholeturn.turn.scoring import scoring_job
from wholeturn.turn.slips import SlipRepairer
from wholeturn.turn.transcript import Transcript
from wholeturn.turn.value import ValueTracker

_CHECK_EVERY_TOKENS = 8
_UNSCORED = TokenScore(-9999.0)  # OpenAI's number for a token whose logprob is not known


class Turn:
    """Takes an engine's tokens, and gives a client's events. Send on the events that each call returns:

    turn.begin()
    while not turn.done:
        if turn.to_compile:
            turn.compiled(compile(turn.to_compile))
            continue
        if turn.to_render:
            turn.rendered(render(turn.to_render))
        for step in engine(turn.next_job()):
            turn.feed(step)
            if not turn.listening:
                break
    """

    def __init__(self, plan: Plan, compiler: Compiler, limits: Limits, seed: int | None, nonce: str) -> None:
        self.done = False
        self.listening = False  # to the latest job
        self.illegal_tokens = 0
        self.to_compile = frozenset[str]()  # the tools that it calls, if the grammar has deferred one
        self._deferred = plan.compiled.deferred
        self._plan = plan
        self._answer = plan.compiled.answer
        self._limits = limits
        self._nonce = nonce
        self._sampling = replace(plan.sampling, seed=seed)
        self._transcript = transcript = Transcript(plan, compiler, limits.max_asks)
        self._corrections = Corrections(transcript)
        self._value = ValueTracker(transcript, Respeller(transcript, self._corrections))
        self._outbox = Outbox(transcript, nonce)
        closer = Closer(transcript)
        self._fitter = BudgetFitter(transcript, closer)
        self._resolver = Resolver(
            transcript, self._value, self._outbox, self._corrections, limits.max_rewinds
        )
        self._slips = SlipRepairer(transcript, self._corrections, limits.max_rewinds)
        self._loops = LoopGuard(transcript)
        self._finisher = Finisher(transcript, self._outbox, closer)
        self._observer = Observer(transcript, self._corrections)
        self._prompts = Prompts(plan)
        self._watches_stops = bool(self._outbox.stops and self._outbox.stops.watching)
        self._jobs = self._cached_tokens = 0
        self._owes_prompt_scores = plan.request.extras.prompt_logprobs is not None
        self._end_token: ScoredToken | None = None
        self._next_check = 1  # so that a stream begins with the first token

    def __len__(self) -> int:
        return len(self._transcript)

    @property
    def resumes(self) -> Counter[SteerReason]:
        """How often the turn was steered, for each reason."""
        return self._transcript.steer_counts

    def begin(self) -> list[Event]:
        self._act(self._review())
        return self._outbox.take()

    @property
    def to_render(self) -> Request | None:
        """A conversation that tells the model why a value did not fit. The next job needs its prompt."""
        return self._prompts.wanted

    def rendered(self, prompt: Prompt | None) -> None:
        """The prompt for `to_render`, or None if it could not be made."""
        self._prompts.take(prompt)

    def compiled(self, constraint: CompiledConstraint) -> list[Event]:
        """The constraint with the tools of `to_compile` in full."""
        assert constraint.grammar
        transcript, grammar = self._transcript, constraint.grammar.starting(self._plan.prompt.start)
        self._deferred, self.to_compile = constraint.deferred, frozenset()
        guide = transcript.guide_under(grammar)
        if (legal := len(guide.tokens)) < len(self):
            self._steer(Steer("release", "the token that ended the tool's name went too far", legal))
        transcript.change_grammar(grammar, guide)
        self._act(self._review())
        return self._outbox.take()

    def next_job(self) -> Job:
        plan, transcript = self._plan, self._transcript
        self.listening = True
        if self._owes_prompt_scores:
            return scoring_job(plan, self._nonce)
        self._jobs += 1
        self._end_token = None
        banned = tuple(sorted(transcript.bans_at(len(self))))
        prompt = self._prompts.after(len(self))
        return Job(
            f"{self._nonce}-{len(transcript.steers)}",
            prompt.tokens,
            tuple(transcript.tokens),
            # One token past the budget shows whether the model was done: the end token needs no room.
            min(plan.budget_tokens + 1, plan.max_model_len - prompt.length) - len(self),
            replace(transcript.rules, banned=banned),
            self._sampling,
            plan.adapter,
            plan.request.engine_fields,
            prompt.images,
            key_hints=plan.key_hints,
        )

    def feed(self, step: Step) -> list[Event]:
        if self._owes_prompt_scores:
            return self._take_prompt_scores(step)
        if step.cached_tokens and self._jobs == 1:
            self._cached_tokens = min(step.cached_tokens, self._plan.prompt.length)
        overruled = dict(step.overruled)
        index, count = 0, len(step.tokens)
        may_skim = count > 1 and not (overruled or step.scores) and self._answer.content is not None
        while index < count and self.listening:
            # Each is noted only when its token is reached, since a steer drops the rest of the step.
            if overruled and (position := len(self._transcript)) in overruled:
                if remedies := self._slips.reopen_string(overruled[position]):
                    self._act(remedies)
                    break
                self._observer.overruled(position, overruled[position])
            taken = self._transcript.extend(step.tokens[index : index + self._until_due()]) if may_skim else 0
            if taken:
                index, remedies = index + taken, self._review()
            else:
                score = (step.scores[index] or _UNSCORED) if step.scores else None
                index, remedies = index + 1, self._take(step.tokens[index], score)
            if remedies:
                self._act(remedies)
        if not self.done:
            self._observer.catch_up()
            self._send_free_text()
        return self._outbox.take()

    def recover(self, fault: GenerationFault) -> list[Event]:
        """The job failed, and the engine is alive."""
        self._act(self._after_fault(fault))
        return self._outbox.take()

    def moved(self, detail: str) -> None:
        """The turn goes on after losing its engine. Only the trace shows that."""
        self._observer.note("engine", detail)

    def expire(self, cause: Cause = "deadline") -> list[Event]:
        """The engine will write no more, as when a deadline has passed: end as at any other limit."""
        self._act([Cut(cause)])
        return self._outbox.take()

    # The loop

    def _act(self, remedies: Remedies | None) -> None:
        """Carry out the first remedy that works. What a steer writes is reviewed like any other token."""
        while remedies is not None:
            if self._transcript.parser.phase is Phase.REASONING:
                self._outbox.send_through(len(self))  # a stream has it already, if the step ended here
            action = next(each for each in remedies if not isinstance(each, Steer) or self._steer(each))
            if not isinstance(action, Steer):
                self._end(action)
                return
            remedies = self._check_end() if action.ends else self._review() if action.write else None

    def _send_free_text(self) -> None:
        phase = self._transcript.parser.phase
        if phase is Phase.REASONING or (phase is Phase.TEXT and self._answer.content is None):
            self._outbox.send_through(len(self._transcript.tokens))

    def _steer(self, steer: Steer) -> bool:
        transcript, takes_back = self._transcript, steer.keep < len(self)
        calls, kept_length = len(transcript.parser.calls), transcript.value_length(steer.keep)
        self._observer.before(steer)
        if not transcript.apply(steer):
            return False
        self._observer.after(steer)
        self._outbox.follow(steer)
        self._prompts.tell(steer.tells)
        self.listening = False
        if takes_back:
            self._value.forget(kept_length)
            self._corrections.take_back(calls, kept_length, restated=steer.restates)
            self._next_check = len(self) + (1 if transcript.forcing else _CHECK_EVERY_TOKENS)
            self._loops.forget()
        return True

    def _end(self, ending: Ending) -> None:
        assert not self.done, "a second terminal event"
        self.done, self.listening = True, False
        event: Finished | Failed
        match ending:
            case Stop():
                event = self._finisher.whole(ending.token)
            case Cut():
                event = self._finisher.cut_short(ending)
            case Abort():
                event = Failed(ending.error, len(self))
        if isinstance(event, Finished):
            event = replace(event, cached_tokens=self._cached_tokens, end_token=self._end_token)
            event = replace(event, added_prompt_tokens=self._prompts.added_tokens)
            event = self._observer.report(event, self._finisher.close, self._outbox.sent_calls)
        self._outbox.put(event)

    # The checks

    def _take_prompt_scores(self, step: Step) -> list[Event]:
        tokens, spellings = self._plan.prompt.tokens, self._plan.model.vocabulary.token_bytes
        if step.prompt_scores is None or len(step.prompt_scores) != len(tokens) - 1:
            return self.recover(GenerationFault("the engine did not score the prompt"))
        self._owes_prompt_scores = self.listening = False
        return [PromptLogprobs(tokens, step.prompt_scores, spellings)]

    def _take(self, token: int, score: TokenScore | None) -> Remedies | None:
        plan, transcript = self._plan, self._transcript
        if score:
            self._observer.scored(token, score)
        if token in plan.model.end_ids and transcript.guide.may_end:
            if score and plan.request.sampling.logprobs is not None and len(self) < plan.budget_tokens:
                self._end_token = self._outbox.scored(token, score)
            return self._check_end()
        if token in plan.request.stopping.token_ids and self._may_stop():
            return self._check_end(stop_token=token)
        if len(transcript.tokens) >= plan.budget_tokens:
            return self._after_budget()
        if transcript.push(token, score):
            return self._review()
        if remedies := self._resolver.after_refusal(token):
            return remedies
        self.illegal_tokens += 1
        # With no grammar, nothing else would mask it.
        unmasked = 0 <= token < plan.model.vocabulary.size and not plan.rules.grammar
        fault = GenerationFault(f"the model wrote token {token}, which is not allowed there")
        return self._after_fault(fault, ban=frozenset([token] if unmasked else ()))

    def _until_due(self) -> int:
        """How many tokens of content may come before `_review` has anything to look at."""
        due = min(self._next_check, self._loops.next_check, self._plan.budget_tokens)
        return 0 if self._transcript.forcing else max(due - len(self), 0)

    def _may_stop(self) -> bool:
        """The caller's stop tokens act only on free text."""
        early = len(self) < self._plan.request.stopping.min_tokens
        return self._answer.free_text and not early and not self._transcript.parser.in_call

    def _review(self) -> Remedies | None:
        """Look at the turn as it stands. This runs for every token, so each check has a cheap guard."""
        plan, transcript = self._plan, self._transcript
        count, parser = len(transcript.tokens), transcript.parser
        if self._deferred and parser.calls and parser.calls[-1].name in self._deferred:
            self.to_compile, self.listening = frozenset(call.name for call in parser.calls), False
            return None
        if parser.slip:
            return self._slips.restart_call(parser.slip)
        if parser.whole_calls != self._outbox.valid_calls and (remedies := self._check_calls()):
            return remedies
        if parser.phase is Phase.REASONING:
            if remedies := check_reasoning(transcript):
                return remedies
        elif (count >= self._next_check or self._watches_stops) and (remedies := self._check_answer(count)):
            return remedies
        if transcript.guide.must_end:
            return self._check_end()
        if count >= plan.budget_tokens and (count >= plan.room_tokens or not transcript.guide.may_end):
            return self._after_budget()
        if transcript.forcing and (remedies := self._resolver.release()):
            return remedies
        if count >= self._loops.next_check:
            return self._loops.check(self._finisher.may_close)
        return None

    def _check_calls(self) -> Remedies | None:
        """Judge the calls that have just become whole, and send those that pass."""
        parser, outbox = self._transcript.parser, self._outbox
        for call in parser.calls[outbox.valid_calls : parser.whole_calls]:
            if (tool := self._answer.tools.get(call.name)) is None:
                return [Cut("invalid_output")]
            if call is parser.calls[-1] and (remedies := self._resolver.check(final=True)):
                return remedies
            if call is not parser.calls[-1] and not tool.accepts(call.arguments.slice()):
                return [Cut("invalid_output")]
            if remedies := self._slips.check_strings(call, outbox.valid_calls):
                return remedies
            outbox.send_through(len(self) if call is parser.calls[-1] else self._transcript.value_start())
            outbox.offer_call(call.name, call.arguments.slice())
        if self._transcript.closing_steers:  # we closed a value so that this call could end; no more are owed
            return [Stop()]
        return self._loops.check_calls(len(outbox.repeats), len(self) - outbox.repeating_since)

    def _check_answer(self, count: int) -> Remedies | None:
        phase, stops = self._transcript.parser.phase, self._outbox.stops
        if phase is Phase.TEXT and stops:
            self._next_check = count + _CHECK_EVERY_TOKENS
            if self._watches_stops:
                self._outbox.send_through(count)
            return [Stop()] if stops.found else None
        return self._check_value(count) if count >= self._next_check and self._transcript.in_value else None

    def _check_value(self, count: int) -> Remedies | None:
        """Judge what is new in the value, and release as much of it as is safe."""
        transcript, compiled = self._transcript, self._plan.compiled
        has_begun = count > _CHECK_EVERY_TOKENS or transcript.committed.tokens > 1
        self._next_check = count + (_CHECK_EVERY_TOKENS if has_begun and not transcript.forcing else 1)
        if compiled.may_be_cut and compiled.shortest is None and not transcript.parser.calls:
            self._outbox.send_through(count)  # no ending is known, so holding back would gain nothing
            return None
        if remedies := self._resolver.check():
            return remedies
        found = self._value.advance(must_fit=self._finisher.may_close)
        if isinstance(found, Violation):
            return self._resolver.remedies(found)
        if found:
            self._outbox.release(found)
        return None

    def _check_end(self, stop_token: int | None = None) -> Remedies | None:
        """The model has ended its turn, or the grammar has."""
        transcript, outbox = self._transcript, self._outbox
        if transcript.parser.whole_calls != outbox.valid_calls and (remedies := self._check_calls()):
            return remedies  # for a call that a steer wrote, before the end shows any that were held
        self._send_free_text()  # a stream has it already, and that limits what can be taken back
        transcript.finish(ended=True)
        if transcript.parser.phase is Phase.REASONING:
            worth_asking = (
                stop_token is None and can_still_answer(transcript) and not self.resumes["reasoning"]
            )
            if worth_asking or not self._answer.free_text:
                return end_reasoning(transcript, "the model ended its turn without an answer")
            transcript.finish(ended=False)
        if slip := transcript.parser.slip:
            return self._slips.restart_call(slip, has_ended=True)
        if transcript.parser.whole_calls != outbox.valid_calls and (remedies := self._check_calls()):
            return remedies
        if transcript.parser.phase is Phase.ARGUMENTS:
            return self._slips.close_string()
        calls = outbox.valid_calls
        if calls < len(transcript.parser.calls) or (self._answer.must_call and not calls):
            return [Cut("invalid_output")]
        if self._answer.content and not calls and (remedies := self._resolver.check(final=True)):
            return remedies
        return [Stop(stop_token)]

    def _after_budget(self) -> Remedies:
        """The budget is spent, and the model is not done."""
        if not self._transcript.in_value:
            return [Cut(self._plan.limit)]
        return self._resolver.check() or self._fitter.remedies(
            self._outbox.released, self._finisher.may_close
        )

    def _after_fault(self, fault: GenerationFault, ban: frozenset[int] = frozenset()) -> Remedies:
        tries = self.resumes["fault"] + 1
        if tries <= self._limits.max_faults:
            return [Steer("fault", str(fault), len(self), ban=ban)]
        if self.resumes["budget"]:  # the turn had run out already, and would have been closed
            return [Cut(self._plan.limit)]
        if self._transcript.declined_calls:  # only the explanation is lost
            return [Cut("conflict")]
        return [Abort(GenerationFault(f"Generation was aborted after {tries} tries: {fault}"))]
