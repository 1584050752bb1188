"""What has been sent, and what is about to be. Everything that a client sees passes through here."""

import json
import math

from wholeturn.constraints import JsonChecker
from wholeturn.core.events import (
    ArgumentsDelta,
    CallBegun,
    CallMade,
    Event,
    Logprobs,
    ReasoningDelta,
    ScoredToken,
    TextDelta,
    WithheldCall,
    WithheldReason,
)
from wholeturn.core.job import TokenScore
from wholeturn.core.request import ToolCall
from wholeturn.formats.ids import new_call_id
from wholeturn.planning.plan import Plan
from wholeturn.turn.stops import StopStrings
from wholeturn.turn.transcript import Transcript
from wholeturn.turn.value import Checkpoint

# What is sent cannot be tightened when the budget runs out. So indented JSON is streamed only for as many
# lines as the budget has tokens to spare, at this rate, beyond the first few hundred.
_TIGHT_BUDGET_TOKENS, _SPARE_TOKENS_A_LINE = 512, 8


class Outbox:
    def __init__(self, plan: Plan, transcript: Transcript, nonce: str) -> None:
        self.sent_tokens = 0
        self.sent: Checkpoint | None = None  # of the value in hand
        self.sent_calls = 0
        self.valid_calls = 0  # sent or held
        self.repeats: list[tuple[str, str]] = []  # calls that were made before, held until the turn moves on
        self.repeating_since = 0  # in tokens
        self.stops = StopStrings(plan.request.stopping) if plan.compiled.answer.content is None else None
        self._plan = plan
        self._transcript = transcript
        self._nonce = nonce
        self._events: list[Event] = []
        self._reasoning_chars = self._text_chars = 0
        self._made: dict[tuple[str, str], str] = {}  # each distinct call, and how it was spelled
        self._begun: CallBegun | None = None
        self._arguments_chars = 0
        content = plan.compiled.answer.content
        may_indent = isinstance(content, JsonChecker) and content.style.separator_blank is None
        spare_lines = max(plan.budget_tokens - _TIGHT_BUDGET_TOKENS, 0) // _SPARE_TOKENS_A_LINE
        self._lines_left = spare_lines if may_indent else math.inf
        self._holding = False
        self._past_calls = sum(len(message.calls) for message in plan.chat.messages)

    def take(self) -> list[Event]:
        events, self._events = self._events, []
        return events

    def put(self, event: Event) -> None:
        last = self._events[-1] if self._events else None
        if isinstance(event, TextDelta | ReasoningDelta) and type(last) is type(event):
            self._events[-1] = type(event)(last.text + event.text)
        else:
            self._events.append(event)

    def send_through(self, count: int) -> None:
        """Send the reasoning, text and scores of the first `count` tokens."""
        parser, mark = self._transcript.parser, self._transcript.marks[count]
        if mark.reasoning > self._reasoning_chars:
            if self._plan.chat.include_reasoning:
                self.put(ReasoningDelta(parser.reasoning.slice(self._reasoning_chars, mark.reasoning)))
            self._reasoning_chars = mark.reasoning
        if mark.text > self._text_chars:
            text = parser.text.slice(self._text_chars, mark.text)
            self._text_chars = mark.text
            self.send_text(self.stops.scan(text, count) if self.stops else text)
        if self._plan.request.sampling.logprobs is not None:
            self._send_scores(count)
        self.sent_tokens = max(self.sent_tokens, count)

    def send_value(self, checkpoint: Checkpoint) -> None:
        """Send the content, or the arguments in hand, as far as a checkpoint, if anyone is streaming."""
        transcript = self._transcript
        if not self._plan.request.streamed or self._holding or checkpoint is self.sent:
            return
        if transcript.parser.calls:
            if self._plan.policy.stream_arguments:
                self._send_arguments(checkpoint)
            return
        if self._lines_left == 0 and transcript.marks[checkpoint.tokens].text <= 1:
            return  # a lone bracket: it would share a token with what follows, were that tightened
        lines = transcript.parser.text.slice(
            self._text_chars, transcript.marks[checkpoint.tokens].text
        ).count("\n")
        self._holding = lines > self._lines_left
        if not self._holding:
            self._lines_left -= lines
            self.sent = checkpoint
            self.send_through(checkpoint.tokens)

    def _send_arguments(self, checkpoint: Checkpoint) -> None:
        call, length = self._transcript.parser.calls[-1], self._transcript.value_length(checkpoint.tokens)
        text = call.arguments.slice(self._arguments_chars, length)
        if self._begun is None:
            if any(name == call.name and made.startswith(text) for (name, _), made in self._made.items()):
                return  # it may turn out to be a repeat, which is held
            self.send_through(self._transcript.value_start())
            self.send_repeats()
            self._begin_call(call.name)
        self.sent, self._arguments_chars = checkpoint, length
        if text:
            self.put(ArgumentsDelta(self.sent_calls, text))

    def send_text(self, text: str) -> None:
        if text:
            self.put(TextDelta(text))

    def flush_text(self) -> None:
        if self.stops:
            self.send_text(self.stops.flush())

    def offer_call(self, name: str, arguments: str) -> None:
        """Send a valid call, unless it repeats an earlier one: an agent would run it again."""
        self.valid_calls += 1
        identity = (name, json.dumps(json.loads(arguments), sort_keys=True))
        self.sent = None
        if identity in self._made and self._begun is None:
            if not self.repeats:
                self.repeating_since = len(self._transcript)
            self.repeats.append((name, arguments))
            return
        self._made[identity] = arguments
        self.send_repeats()
        self._send_call(name, arguments)

    def send_repeats(self) -> None:
        for name, arguments in self.repeats:
            self._send_call(name, arguments)
        self.repeats.clear()

    def withhold_repeats(self) -> list[WithheldCall]:
        withheld = [self.withheld(name, "repeated", arguments) for name, arguments in self.repeats]
        self.repeats.clear()
        return withheld

    def withheld(self, name: str | None, reason: WithheldReason, arguments: str) -> WithheldCall:
        return WithheldCall(name, reason, arguments if self._plan.request.extras.withheld_text else None)

    def _begin_call(self, name: str) -> CallBegun:
        self.flush_text()
        call_id = new_call_id(self._plan.layout.format, name, self._past_calls + self.sent_calls, self._nonce)
        self._begun = CallBegun(self.sent_calls, call_id, name)
        if self._streams_arguments:
            self.put(self._begun)
        return self._begun

    def _send_call(self, name: str, arguments: str) -> None:
        begun = self._begun or self._begin_call(name)
        if self._streams_arguments:
            self.put(ArgumentsDelta(begun.index, arguments[self._arguments_chars :]))
        self.put(CallMade(begun.index, ToolCall(begun.id, name, arguments)))
        self.sent_calls += 1
        self._begun, self._arguments_chars = None, 0

    @property
    def _streams_arguments(self) -> bool:
        return self._plan.policy.stream_arguments and self._plan.request.streamed

    def _send_scores(self, count: int) -> None:
        transcript, marks = self._transcript, self._transcript.marks
        scored = tuple(
            self._scored(transcript.tokens[n], score)
            for n in range(self.sent_tokens, count)
            if (score := transcript.scores[n])
            and (
                self._plan.chat.include_reasoning
                or marks[n + 1].reasoning_tokens == marks[n].reasoning_tokens
            )
        )
        if scored:
            self.put(Logprobs(scored))

    def _scored(self, token: int, score: TokenScore) -> ScoredToken:
        spellings, asked = self._plan.model.vocabulary.token_bytes, self._plan.request.sampling.logprobs
        others = (
            ScoredToken(spellings[t], logprob)
            for t, logprob in score.alternatives[:asked]
            if t < len(spellings)
        )
        return ScoredToken(spellings[token], score.logprob, tuple(others))
