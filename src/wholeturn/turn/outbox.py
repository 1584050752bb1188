"""What has been sent, and what is about to be. Everything that a client sees passes through here."""

import json

from wholeturn.core.events import (
    CallMade,
    Event,
    Logprobs,
    ReasoningDelta,
    ScoredToken,
    TextDelta,
    WithheldCall,
)
from wholeturn.core.job import TokenScore
from wholeturn.core.request import ToolCall
from wholeturn.formats.ids import new_call_id
from wholeturn.turn.plan import Plan
from wholeturn.turn.stops import StopStrings
from wholeturn.turn.transcript import Transcript


class Outbox:
    def __init__(self, plan: Plan, transcript: Transcript, nonce: str) -> None:
        self.sent_tokens = 0
        self.sent_calls = 0
        self.valid_calls = 0  # sent or held
        self.repeats: list[tuple[str, str]] = []  # calls that were made before, held until the turn moves on
        self.repeating_since = 0  # in tokens
        self.stops = StopStrings(plan.request.stopping) if plan.contract.answer.content is None else None
        self._plan = plan
        self._transcript = transcript
        self._nonce = nonce
        self._events: list[Event] = []
        self._reasoning_chars = self._text_chars = 0
        self._made: set[tuple[str, str]] = set()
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
        if self._plan.sampling.logprobs is not None:
            self._send_scores(count)
        self.sent_tokens = max(self.sent_tokens, count)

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
        if identity in self._made:
            if not self.repeats:
                self.repeating_since = len(self._transcript)
            self.repeats.append((name, arguments))
            return
        self._made.add(identity)
        self.send_repeats()
        self._send_call(name, arguments)

    def send_repeats(self) -> None:
        for name, arguments in self.repeats:
            self._send_call(name, arguments)
        self.repeats.clear()

    def withhold_repeats(self) -> list[WithheldCall]:
        withheld = [WithheldCall(name, "repeated") for name, _ in self.repeats]
        self.repeats.clear()
        return withheld

    def _send_call(self, name: str, arguments: str) -> None:
        self.flush_text()
        call_id = new_call_id(self._plan.layout.format, name, self._past_calls + self.sent_calls, self._nonce)
        self.put(CallMade(self.sent_calls, ToolCall(call_id, name, arguments)))
        self.sent_calls += 1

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
        spellings = self._plan.model.vocabulary.token_bytes
        others = (
            ScoredToken(spellings[t], logprob) for t, logprob in score.alternatives if t < len(spellings)
        )
        return ScoredToken(spellings[token], score.logprob, tuple(others))
