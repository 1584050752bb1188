"""The tokens of a turn so far, each checked against the grammar, and what they spell.

The *value in hand* is the content or, once a call has begun, the arguments of the latest call. Its text may
be *edited*, as when a date is respelt. The tokens stay the model's own, so an edit needs no new job.
"""

import codecs
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any, NamedTuple

from wholeturn.constraints import Checker, JsonChecker
from wholeturn.core.events import WithheldCall
from wholeturn.core.insight import SteerReason
from wholeturn.core.job import MaskRules, TokenScore
from wholeturn.formats.calls import TextBuffer
from wholeturn.grammar.guide import Compiler, Guide
from wholeturn.parsing.parser import Parser, Phase
from wholeturn.planning.plan import Plan
from wholeturn.turn.actions import Checkpoint, Forcing, Steer

_REASONING = Phase.REASONING
_REPARSE_TOKENS = 128
_WITHIN_FORCING = ("force", "rewind", "number")  # any other steer gives the turn its own masks back


class Mark(NamedTuple):
    """Where the parser stood after some number of tokens. Lengths are in characters."""

    phase: Phase
    reasoning_tokens: int
    reasoning: int
    text: int
    calls: int  # those begun
    arguments: int  # of the latest call
    whole_character: bool
    edited: bool = False  # it is inside text that was replaced, so its lengths are those of an earlier mark

    @property
    def may_cut(self) -> bool:
        return self.whole_character and not self.edited


class Transcript:
    """A turn's tokens, their parse, and the steers that shaped them."""

    def __init__(self, plan: Plan, compiler: Compiler, max_asks: int) -> None:
        self.plan = plan
        self._max_asks = max_asks
        self._own_rules = plan.rules
        self.guide = compiler.guide(plan.rules)
        self.tokens = self.guide.tokens
        self.scores: list[TokenScore | None] = []
        self.steers: list[Steer] = []
        self.steer_counts: Counter[SteerReason] = Counter()
        # What stands for good. A stream may have sent it, and it is the same whether or not anyone streams.
        self.committed = Checkpoint(0)
        self.excluded: tuple[int, ...] = ()
        self.forcing: Forcing | None = None
        self._compiler = compiler
        self.has_edits = False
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

    def extend(self, tokens: Sequence[int]) -> int:
        """Add these at a stroke, as far as they are legal, if all are plain ASCII content. Say how many.

        The outcome is that of a `push` for each, which would call the grammar and the parser once a token.
        """
        last, guide = self.marks[-1], self.guide
        if not (self.parser.only_copies and last.text and last.whole_character and guide.are_text(tokens)):
            return 0
        spellings = [*map(self._token_bytes.__getitem__, tokens)]
        if not all(map(bytes.isascii, spellings)):
            return 0
        texts = [*map(bytes.decode, spellings[: guide.advance_all(tokens)])]
        self.parser.feed("".join(texts))
        self._texts += texts
        self.scores += [None] * len(texts)
        before, after, lengths = last[:3], last[4:], accumulate(map(len, texts))
        self.marks += [tuple.__new__(Mark, (*before, last.text + length, *after)) for length in lengths]
        return len(texts)

    def commit(self, checkpoint: Checkpoint) -> None:
        if checkpoint.tokens >= self.committed.tokens:
            self.committed = checkpoint

    def allows(self, steer: Steer) -> bool:
        """Whether the grammar takes what a steer writes."""
        trial = self.guide.fork()
        trial.rollback(len(self) - steer.keep)
        return all(map(trial.advance, steer.write))

    def apply(self, steer: Steer) -> bool:
        """Carry out a steer. Nothing changes if the grammar refuses what it writes."""
        if not self.allows(steer):
            return False
        tokens, scores = self.tokens[steer.keep :], self.scores[steer.keep :]
        self._truncate(steer.keep)
        for token in steer.write:
            self.push(token)
        if steer.restates:  # what the model said keeps its scores, for logprobs and confidence
            sources = said_before(steer.write, tokens, self._token_bytes)
            self.scores[steer.keep :] = [None if at is None else scores[at] for at in sources]
        if tokens:
            last = steer.keep - 1 if steer.forces else steer.keep  # a ban holds for one grammar only
            self._bans = {at: bans for at, bans in self._bans.items() if at <= last}
            self._closed_tokens = min(self._closed_tokens, steer.keep)
        if steer.ban:
            self._bans[len(self)] = self.bans_at(len(self)) | steer.ban
        if steer.closes and not steer.restates:
            self._closed_tokens = len(self)
        if steer.reason == "format" and steer.keep < self.committed.tokens:  # the parser had held those back
            self.committed = Checkpoint(steer.keep)
        self.committed = steer.commits or self.committed
        self.excluded = steer.excludes or self.excluded
        stays = self.forcing and steer.reason in _WITHIN_FORCING and steer.keep >= self.forcing.start
        self.forcing = steer.forces or (
            self.forcing._replace(is_spent=False) if self.forcing and stays else None
        )
        self.steers.append(steer)
        self.steer_counts[steer.reason] += 1
        return True

    @property
    def closing_steers(self) -> list[Steer]:
        """Those that ended a value early, which the closure must report."""
        return [steer for steer in self.steers if steer.closes]

    @property
    def declined_calls(self) -> list[WithheldCall]:
        """Those that were taken back, so that the model could explain."""
        return [steer.withholds for steer in self.steers if steer.withholds]

    @property
    def may_ask(self) -> bool:
        """Whether the model can still be told why a value does not fit."""
        return self.plan.may_ask and self.steer_counts["ask"] < self._max_asks

    def bans_at(self, position: int) -> frozenset[int]:
        return self._bans.get(position, frozenset())

    @property
    def rules(self) -> MaskRules:
        """What the engine's masks follow from here on, bans aside."""
        return self._rules_under(None if self.forcing and self.forcing.is_spent else self.forcing)

    def guide_under(self, grammar: str) -> Guide:
        """A guide for another grammar of the whole turn, which has taken as many of the tokens as it can."""
        guide = self._compiler.guide(replace(self._own_rules, grammar=grammar))
        guide.advance_all(self.tokens)
        return guide

    def change_grammar(self, grammar: str, guide: Guide) -> None:
        assert guide.tokens == self.tokens
        self._own_rules = replace(self._own_rules, grammar=grammar)
        self.guide, guide.tokens = guide, self.tokens

    def engine_guide(self) -> Guide:
        """A guide of the caller's own, for the grammar that the engine has followed, as far as that goes."""
        if self.forcing is None:
            return self.guide.fork()
        guide = self._compiler.guide(self._rules_under(self.forcing), self.tokens[: self.forcing.start])
        all(map(guide.advance, self.tokens[self.forcing.start :]))
        return guide

    def _rules_under(self, forcing: Forcing | None) -> MaskRules:
        rules = replace(self._own_rules, excluded=self.excluded)
        return replace(rules, grammar=forcing.grammar, grammar_start=forcing.start) if forcing else rules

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
        return max(bisect_left(self.marks, True, key=lambda mark: mark.text > 0 or mark.edited) - 1, 0)

    def value_length(self, count: int) -> int:
        """How much of the content, or of the latest call's arguments, the first `count` tokens spell."""
        mark, calls = self.marks[count], self.marks[-1].calls
        return mark.text if not calls else mark.arguments if mark.calls == calls else 0

    @property
    def value_part(self) -> TextBuffer:
        return self.parser.calls[-1].arguments if self.parser.calls else self.parser.text

    def value(self, count: int | None = None) -> str:
        return self.value_part.slice(0, self.value_length(len(self.tokens) if count is None else count))

    @property
    def committed_length(self) -> int:
        return self.value_length(self.committed.tokens)

    def edit(self, start: int, end: int, text: str) -> None:
        """Replace characters of the value. They count as written at once, by the token that ended them."""
        self.value_part.replace(start, end, text)
        self.has_edits, marks, field = True, self.marks, "arguments" if self.parser.calls else "text"
        first = len(marks)
        while self.value_length(first - 1) > start:
            first -= 1
        before = self.value_length(first - 1)
        for count in range(first, len(marks)):
            length = self.value_length(count)
            changes: dict[str, Any] = {field: length + len(text) - (end - start)}
            marks[count] = marks[count]._replace(
                **{field: before, "edited": True} if length < end else changes
            )

    def lead_to(self, offset: int) -> tuple[int, str] | None:
        """The tokens, and the text after them, that lead up to `offset` of a call's JSON.

        None if the parser gave that much only once it had read the value that begins there.
        """
        count = bisect_left(range(len(self.marks)), offset, key=self.value_length) - 1
        if count < 0 or not self.marks[count].may_cut or self.marks[count].calls < len(self.parser.calls):
            return None

        def reached(text: str) -> int:
            (parser := self._reparsed(count)).feed(text)
            return parser.calls[-1].arguments.length

        text = self._texts[count]
        lead = text[: bisect_left(range(len(text)), offset, key=lambda length: reached(text[:length]))]
        # If a digit would do as well as the last character, that character is the value's own.
        if 0 <= reached(lead[:-1] + "0") - offset <= len('"0'):
            return count, lead[:-1]
        return (count, lead) if reached(lead) == offset else None

    # Parsing

    def text(self, count: int | None = None) -> str:
        """What the parser was given for the first `count` tokens, with a symbol for each marker token."""
        return "".join(self._texts[:count])

    def tokens_before(self, offset: int) -> tuple[int, str]:
        """How many tokens lie wholly before an offset into `text`, and the text from those up to it."""
        ends = [0, *accumulate(map(len, self._texts))]
        count = bisect_left(ends, offset + 1) - 1
        while not self.marks[count].may_cut:
            count -= 1
        return count, self.text()[ends[count] : offset]

    def tokens_through_text(self, mark: Mark) -> int:
        """How many tokens it took to write the reasoning and the text that `mark` has."""
        return bisect_left(
            self.marks, (mark.reasoning, mark.text), key=lambda each: (each.reasoning, each.text)
        )

    def _truncate(self, count: int) -> None:
        if count == len(self):
            return
        self.guide.rollback(len(self) - count)
        whole = next(at for at in range(count, -1, -1) if self.marks[at].may_cut)
        self.parser = self._reparsed(whole)
        del self.scores[count:], self.marks[whole + 1 :], self._texts[whole:]
        self._decoder.reset()
        for token in self.tokens[whole:]:
            self._parse(token)

    def _reparsed(self, count: int) -> Parser:
        """A parser cannot go back, so a new one reads the first tokens, in large pieces."""
        parser, mark = self._new_parser(), self.marks[count]
        for at in range(0, count, _REPARSE_TOKENS):
            parser.feed("".join(self._texts[at : min(at + _REPARSE_TOKENS, count)]))
        if self.has_edits:
            parser.text.replace(0, parser.text.length, self.parser.text.slice(0, mark.text))
            for call, edited in zip(parser.calls, self.parser.calls, strict=False):
                end = mark.arguments if call is parser.calls[-1] else None
                call.arguments.replace(0, call.arguments.length, edited.arguments.slice(0, end))
        return parser

    def _new_parser(self) -> Parser:
        plan = self.plan
        return Parser(plan.layout, plan.compiled.answer, plan.prompt.start, plan.wants_marker)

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
        return tuple.__new__(Mark, (parser.phase, reasoning_tokens, *lengths, whole_character, False))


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
