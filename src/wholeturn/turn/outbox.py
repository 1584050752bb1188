"""What has been sent, and what is about to be. Everything that a client sees passes through here."""

import json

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
from wholeturn.core.json_text import IndentationCounter
from wholeturn.core.request import ToolCall
from wholeturn.formats.ids import new_call_id
from wholeturn.turn.actions import Checkpoint, Steer
from wholeturn.turn.stops import StopStrings
from wholeturn.turn.transcript import Transcript

# Indentation is dropped if the budget runs out, but a stream cannot take back any that it has sent. So it
# sends none within a tight budget, and beyond that only one line's for each few tokens.
_TIGHT_BUDGET_TOKENS, _SPARE_TOKENS_PER_LINE = 512, 8


class Outbox:
    """Turns the transcript into events, and commits what it releases."""

    def __init__(self, transcript: Transcript, nonce: str) -> None:
        plan = transcript.plan
        self.released = Checkpoint(0)  # how much of the value a stream has got, whether or not this is one
        self.sent_calls = 0
        self.valid_calls = 0  # sent or held
        self.repeats: list[tuple[str, str]] = []  # calls that were made before, held until the turn moves on
        self.repeating_since = 0  # in tokens
        self.stops = StopStrings(plan.request.stopping) if plan.compiled.answer.content is None else None
        self._plan = plan
        self._transcript = transcript
        self._nonce = nonce
        self._events: list[Event] = []
        self._sent_tokens = self._reasoning_chars = self._text_chars = 0
        self._made: dict[tuple[str, str], str] = {}  # each distinct call, and how it was spelled
        self._begun: CallBegun | None = None
        self._arguments_chars = 0
        content = plan.compiled.answer.content
        self._may_indent = isinstance(content, JsonChecker) and content.style.separator_blank is None
        self._lines_left = max(plan.budget_tokens - _TIGHT_BUDGET_TOKENS, 0) // _SPARE_TOKENS_PER_LINE
        self._indentation = IndentationCounter()
        self._past_calls = sum(len(message.calls) for message in plan.chat.messages)

    @property
    def has_released_call(self) -> bool:
        """Whether a stream may have got some of the call in hand."""
        return bool(self._transcript.parser.calls) and self.released.tokens > self._transcript.value_start()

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
        if count > self._sent_tokens:
            self._sent_tokens = count
            if count > self._transcript.committed.tokens:
                self._transcript.commit(Checkpoint(count))

    def release(self, checkpoint: Checkpoint) -> None:
        """Commit the value in hand as far as a checkpoint, and send that much if anyone is streaming."""
        transcript, in_call = self._transcript, bool(self._transcript.parser.calls)
        if in_call and not self._plan.policy.stream_arguments:
            return
        transcript.commit(checkpoint)
        if not in_call and self._may_indent and not self._affords_indentation(checkpoint):
            return
        self.released = checkpoint
        if self._plan.request.streamed and in_call:
            self._send_arguments(checkpoint)
        elif self._plan.request.streamed:
            self.send_through(checkpoint.tokens)

    def follow(self, steer: Steer) -> None:
        """Find the released text again, after a steer that has restated it or taken back what followed it."""
        if steer.commits is None:
            return
        self.released = steer.commits
        if steer.keep < self._sent_tokens:
            self._sent_tokens = steer.commits.tokens
            self._text_chars = self._transcript.marks[self._sent_tokens].text

    def _affords_indentation(self, checkpoint: Checkpoint) -> bool:
        """Charge for the content that is to be released. Once this fails, the rest waits for the end."""
        marks = self._transcript.marks
        start, end = marks[self.released.tokens].text, marks[checkpoint.tokens].text
        if self._lines_left < 0 or (self._lines_left == 0 and end <= 1):
            return False  # a lone bracket waits too, since without indentation it would share the next token
        self._lines_left -= self._indentation.count(self._transcript.parser.text.slice(start, end))
        return self._lines_left >= 0

    def _send_arguments(self, checkpoint: Checkpoint) -> None:
        call, length = self._transcript.parser.calls[-1], self._transcript.value_length(checkpoint.tokens)
        text = call.arguments.slice(self._arguments_chars, length)
        if self._begun is None:
            if any(name == call.name and made.startswith(text) for (name, _), made in self._made.items()):
                return  # it may turn out to be a repeat, which is held
            self.send_through(self._transcript.value_start())
            self.send_repeats()
            self._begin_call(call.name)
        self._arguments_chars = length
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
            self.scored(transcript.tokens[n], score)
            for n in range(self._sent_tokens, count)
            if (score := transcript.scores[n])
            and (
                self._plan.chat.include_reasoning
                or marks[n + 1].reasoning_tokens == marks[n].reasoning_tokens
            )
        )
        if scored:
            self.put(Logprobs(scored))

    def scored(self, token: int, score: TokenScore) -> ScoredToken:
        spellings, asked = self._plan.model.vocabulary.token_bytes, self._plan.request.sampling.logprobs
        return ScoredToken.of(token, score, spellings, asked)
