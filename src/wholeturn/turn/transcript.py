"""The tokens of a turn so far, each checked against the grammar, and what they spell.

The *value in hand* is the content or, once a call has begun, the arguments of the latest call.
"""

import codecs
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from wholeturn.constraints import Checker, JsonChecker
from wholeturn.core.insight import SteerReason
from wholeturn.core.job import TokenScore
from wholeturn.formats.calls import Part
from wholeturn.grammar.guide import Guide
from wholeturn.parsing.parser import Parser, Phase
from wholeturn.planning.plan import Plan
from wholeturn.turn.actions import Checkpoint, Steer

_REASONING = Phase.REASONING
_REPARSE_TOKENS = 128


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
    """A turn's tokens, their parse, and the steers that shaped them."""

    def __init__(self, plan: Plan, guide: Guide) -> None:
        self.plan = plan
        self.guide = guide
        self.tokens = guide.tokens
        self.scores: list[TokenScore | None] = []
        self.steers: list[Steer] = []
        self.steer_counts: Counter[SteerReason] = Counter()
        # What stands for good. A stream may have sent it, and it is the same whether or not anyone streams.
        self.committed = Checkpoint(0)
        self.excluded: tuple[int, ...] = ()
        self._bans: dict[int, frozenset[int]] = {}
        self._closed_tokens = 0  # through the last ending that we wrote, which the closure reports
        vocabulary, markers = plan.model.vocabulary, plan.layout.markers
        self._token_bytes = vocabulary.token_bytes
        self._control = vocabulary.control_ids
        self._symbols = markers.symbols
        self._hidden = vocabulary.special if plan.request.skip_special_tokens else frozenset()
        self._texts: list[str] = []  # what each token gave the parser
        # Bytes that form no character are dropped: a replacement character helps no reader.
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="ignore")
        self.parser = self._new_parser()
        self.marks = [self._mark(0, True)]

    def __len__(self) -> int:
        return len(self.tokens)

    def push(self, token: int, score: TokenScore | None = None) -> bool:
        """Add a token, unless the grammar refuses it."""
        if not self.guide.advance(token):
            return False
        self.scores.append(score)
        self._parse(token)
        return True

    def commit(self, checkpoint: Checkpoint) -> None:
        if checkpoint.tokens >= self.committed.tokens:
            self.committed = checkpoint

    def apply(self, steer: Steer) -> bool:
        """Carry out a steer. Nothing changes if the grammar refuses what it writes."""
        tokens, scores = self.tokens[steer.keep :], self.scores[steer.keep :]
        self._truncate(steer.keep)
        if not all(map(self.push, steer.write)):
            self._truncate(steer.keep)
            for token, score in zip(tokens, scores, strict=True):
                self.push(token, score)
            return False
        if steer.restates:  # what the model said keeps its scores, for logprobs and confidence
            sources = said_before(steer.write, tokens, self._token_bytes)
            self.scores[steer.keep :] = [None if at is None else scores[at] for at in sources]
        if tokens:
            self._bans = {at: bans for at, bans in self._bans.items() if at <= steer.keep}
            self._closed_tokens = min(self._closed_tokens, steer.keep)
        if steer.ban:
            self._bans[len(self)] = self.bans_at(len(self)) | steer.ban
        if steer.closes and not steer.restates:
            self._closed_tokens = len(self)
        self.committed = steer.commits or self.committed
        self.excluded = steer.excludes or self.excluded
        self.steers.append(steer)
        self.steer_counts[steer.reason] += 1
        return True

    @property
    def closing_steers(self) -> list[Steer]:
        """Those that ended a value early, which the closure must report."""
        return [steer for steer in self.steers if steer.closes]

    def bans_at(self, position: int) -> frozenset[int]:
        return self._bans.get(position, frozenset())

    def finish(self, ended: bool = False) -> None:
        self.parser.finish(ended)
        self.marks[-1] = self._mark(self.marks[-1].reasoning_tokens, self.marks[-1].whole_character)

    # The value in hand

    @property
    def floor(self) -> int:
        """The tokens that no steer may take back, unless it says them again."""
        return max(self.committed.tokens, self._closed_tokens, self.value_start())

    @property
    def checker(self) -> Checker | None:
        calls, answer = self.parser.calls, self.plan.compiled.answer
        return answer.tools.get(calls[-1].name) if calls else answer.content

    @property
    def json_checker(self) -> JsonChecker | None:
        return checker if isinstance(checker := self.checker, JsonChecker) else None

    @property
    def in_value(self) -> bool:
        """Whether the model is now writing something that has a checker."""
        phase = self.parser.phase
        in_content = phase is Phase.TEXT and self.plan.compiled.answer.content is not None
        return in_content or (phase is Phase.ARGUMENTS and self.checker is not None)

    @property
    def is_verbatim(self) -> bool:
        """Whether the model spells the value as it is delivered."""
        return not self.parser.calls or self.plan.layout.format.arguments.encoding == "json"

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

    # Parsing

    def _truncate(self, count: int) -> None:
        """A parser cannot go back, so a new one reads the kept text, in large pieces."""
        if count == len(self):
            return
        self.guide.rollback(len(self) - count)
        whole = next(at for at in range(count, -1, -1) if self.marks[at].whole_character)
        del self.scores[count:], self.marks[whole + 1 :], self._texts[whole:]
        self._decoder.reset()
        self.parser = self._new_parser()
        for at in range(0, whole, _REPARSE_TOKENS):
            self.parser.feed("".join(self._texts[at : at + _REPARSE_TOKENS]))
        for token in self.tokens[whole:]:
            self._parse(token)

    def _new_parser(self) -> Parser:
        return Parser(self.plan.layout, self.plan.compiled.answer, self.plan.prompt.start)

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
        self._texts.append(text)
        if text:
            parser.feed(text)
        self.marks.append(
            self._mark(last.reasoning_tokens + (last.phase is parser.phase is _REASONING), whole)
        )

    def _mark(self, reasoning_tokens: int, whole_character: bool) -> Mark:
        parser, calls = self.parser, self.parser.calls
        arguments = calls[-1].arguments.length if calls else 0
        lengths = parser.reasoning.length, parser.text.length, len(calls), arguments
        # This is twice as quick as `Mark(...)`, and runs for every token.
        return tuple.__new__(Mark, (parser.phase, reasoning_tokens, *lengths, whole_character))


def said_before(
    written: Sequence[int], dropped: Sequence[int], spellings: Sequence[bytes]
) -> Iterator[int | None]:
    """For each token of a restatement, its index among those that it replaces, or None if it is new."""

    def placed(tokens: Sequence[int]) -> Iterator[tuple[int, int]]:
        # By how much follows, whitespace aside: dropping whitespace or a string's end does not change that.
        sizes = [len(b"".join(spellings[token].split())) for token in tokens]
        total = sum(sizes)
        return zip(tokens, (total - reached for reached in accumulate(sizes)), strict=True)

    indexes, last = {place: index for index, place in enumerate(placed(dropped))}, -1
    for place in placed(written):
        index = indexes.get(place, -1)
        yield index if index > last else None
        last = max(index, last)
