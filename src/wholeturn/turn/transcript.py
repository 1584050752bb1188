"""The tokens of a turn so far, each checked against the grammar, and what they spell."""

import codecs
from bisect import bisect_left
from typing import NamedTuple

from wholeturn.core.job import TokenScore
from wholeturn.formats.calls import Part
from wholeturn.grammar.guide import Guide
from wholeturn.parsing.parser import Parser, Phase
from wholeturn.planning.plan import Plan

_REASONING = Phase.REASONING


class Mark(NamedTuple):
    """Where the parser stood after some number of tokens. Lengths are in characters."""

    phase: Phase
    reasoning_tokens: int
    reasoning: int
    text: int
    calls: int  # those begun
    arguments: int  # of the latest call
    whole_character: bool


class Transcript:
    def __init__(self, plan: Plan, guide: Guide) -> None:
        self.guide = guide
        self.tokens = guide.tokens
        self.scores: list[TokenScore | None] = []
        self._plan = plan
        vocabulary, markers = plan.model.vocabulary, plan.layout.markers
        self._token_bytes = vocabulary.token_bytes
        self._control = vocabulary.control_ids
        self._symbols = markers.symbols
        self._hidden = vocabulary.special if plan.request.skip_special_tokens else frozenset()
        self._parse_again()

    def __len__(self) -> int:
        return len(self.tokens)

    def push(self, token: int, score: TokenScore | None = None) -> bool:
        """Add a token, unless the grammar refuses it."""
        if not self.guide.advance(token):
            return False
        self.scores.append(score)
        self._parse(token)
        return True

    def write(self, tokens: list[int] | tuple[int, ...]) -> bool:
        """Add tokens of our own: all of them, or none."""
        before = len(self)
        if all(map(self.push, tokens)):
            return True
        self.truncate(before)
        return False

    def truncate(self, count: int) -> None:
        self.guide.rollback(len(self) - count)
        del self.scores[count:]
        self._parse_again()

    def finish(self, ended: bool = False) -> None:
        self.parser.finish(ended)
        self.marks[-1] = self._mark(self.marks[-1].reasoning_tokens, self.marks[-1].whole_character)

    def value_start(self) -> int:
        """How many tokens precede the content, or the arguments of the latest call."""
        if calls := self.marks[-1].calls:
            return bisect_left(self.marks, calls, key=lambda mark: mark.calls) - 1
        return max(bisect_left(self.marks, 1, key=lambda mark: mark.text) - 1, 0)

    def value_length(self, count: int) -> int:
        """How much of the content, or of the latest call's arguments, the first `count` tokens spell."""
        mark, calls = self.marks[count], self.marks[-1].calls
        return mark.text if not calls else mark.arguments if mark.calls == calls else 0

    @property
    def value_part(self) -> Part:
        return self.parser.calls[-1].arguments if self.parser.calls else self.parser.text

    def value(self, count: int | None = None) -> str:
        return self.value_part.slice(0, self.value_length(len(self.tokens) if count is None else count))

    def _parse_again(self) -> None:
        plan = self._plan
        self.parser = Parser(plan.layout, plan.compiled.answer, plan.prompt.start)
        # Bytes that form no character are dropped: a replacement character helps no reader.
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="ignore")
        self.marks = [self._mark(0, True)]
        for token in self.tokens:
            self._parse(token)

    def _parse(self, token: int) -> None:
        parser, last, spelling, whole = self.parser, self.marks[-1], self._token_bytes[token], True
        if token in self._control:
            self._decoder.reset()
            text = self._symbols.get(token) or ("" if token in self._hidden else spelling.decode())
        elif last.whole_character and spelling.isascii():  # nearly all tokens, and the decoder is slow
            text = spelling.decode()
        else:
            text = self._decoder.decode(spelling)
            whole = not self._decoder.getstate()[0]
        if text:
            parser.feed(text)
        self.marks.append(
            self._mark(last.reasoning_tokens + (last.phase is parser.phase is _REASONING), whole)
        )

    def _mark(self, reasoning_tokens: int, whole_character: bool) -> Mark:
        parser, calls = self.parser, self.parser.calls
        arguments = calls[-1].arguments.length if calls else 0
        lengths = parser.reasoning.length, parser.text.length, len(calls), arguments
        return tuple.__new__(
            Mark, (parser.phase, reasoning_tokens, *lengths, whole_character)
        )  # twice as quick
