"""What is done about markup that the parser could not settle by itself."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from wholeturn.core.insight import Action, Correction
from wholeturn.core.json_text import escape, lex
from wholeturn.core.request import ToolCall
from wholeturn.formats.calls import ParsedCall
from wholeturn.formats.value_schema import ValueSchema
from wholeturn.parsing.content import Slip
from wholeturn.parsing.parser import Phase
from wholeturn.parsing.suspects import suspect_markup
from wholeturn.schema.complete.partial import members_of
from wholeturn.turn.actions import Cut, Remedies, Steer
from wholeturn.turn.corrections import Corrections
from wholeturn.turn.prompts import question_about_markup
from wholeturn.turn.rewriting import first_token
from wholeturn.turn.transcript import Transcript

_BETWEEN_TAGS = r"[\s}\])`]"
_BRACKET = re.compile(r"[}\])]")
_LAST_STRING = re.compile(r'(?<!\\)"((?:[^"\\]|\\.)*)"\Z', re.DOTALL)
_MEMBER = re.compile(r",\s*([\w-]+)=")
_STRING_CHARS = 4096
_WORD = re.compile(r" ?[\w$/.~*%-]")
_BEFORE_QUOTATION = tuple(" =([")
_ENDING_CHARS = 128


class _Suspect(NamedTuple):
    """A string argument with markup in it that may be a slip."""

    pointer: str  # as the caller is told it
    value: str
    tag: str
    offset: int  # of the tag, in the call's JSON

    @property
    def rule(self) -> str:
        return f"holds {self.tag}, which is markup of the model's tool calls"


class SlipRepairer:
    """Restarts calls that began in another form, mends quotes, and asks about suspect strings."""

    def __init__(self, transcript: Transcript, corrections: Corrections, max_repairs: int) -> None:
        self._plan = transcript.plan
        self._transcript = transcript
        self._corrections = corrections
        self._max_repairs = max_repairs
        self._asked: dict[str, _Suspect] = {}  # about the call in hand

    @property
    def _may_repair(self) -> bool:
        return self._transcript.steer_counts["format"] < self._max_repairs

    def restart_call(self, slip: Slip, has_ended: bool = False) -> Remedies:
        """Take back a call that began in free text, and write it in the model's own format.

        Its values are then judged as any others are. If it has no reading, the model goes on from its head.
        """
        layout, text = self._plan.layout, self._transcript.text()
        offset, why = text.rindex(slip.text), "a call began in another form"
        if self._may_repair and slip.call:
            call = layout.text_end + layout.spell_calls([ToolCall("", slip.call.name, slip.call.arguments)])
            if has_ended:
                yield from self._replace(offset, call + text[offset + slip.call.end :], why, ends=True)
            yield from self._replace(offset, call, why)
        if self._may_repair:
            yield from self._replace(offset, layout.text_end + layout.spell_head(slip.tool), why)
        yield Cut("invalid_output")

    def close_string(self) -> Remedies:
        """The model ended its call and its turn inside a quoted string. The grammar places the quote."""
        transcript, layout = self._transcript, self._plan.layout
        text, tags = transcript.text(), [*layout.call_endings, *layout.markers.symbols.values()]
        ending = re.compile(rf"(?:{_BETWEEN_TAGS}|{'|'.join(map(re.escape, tags))})+\Z")
        if self._may_repair and (found := ending.search(text, max(len(text) - _ENDING_CHARS, 0))):
            quote = "'" if text.count("'") % 2 and not text.count('"') % 2 else '"'
            places = [found.start() + bracket.start() for bracket in _BRACKET.finditer(found[0])]
            member = self._next_member(text, text.rfind(quote))
            # The string may itself end in brackets, so the place that leaves just those owed is likeliest.
            for at in filter(None, (member, *places[-self._brackets_owed() :][:1], *places)):
                steers = self._replace(at, quote + text[at:], "a string was left open", ends=True)
                yield from (steer for steer in steers if steer.keep >= transcript.floor)
            last, end_ids = tuple(transcript.tokens[-1:]), frozenset(self._plan.model.end_ids)
            yield Steer("format", "the turn ended inside a call", len(transcript) - 1, last, ban=end_ids)
        yield Cut("invalid_output")

    def reopen_string(self, wanted: int) -> Remedies | None:
        """The model wanted a word after a quote, so it did not mean that quote to end its string.

        A mask would deliver `echo ` for `"echo "hi""`. None if the quote may be the string's end after all.
        """
        transcript = self._transcript
        is_raw = transcript.parser.phase is Phase.ARGUMENTS and self._plan.layout.has_raw_strings
        has_quotes = transcript.in_value and transcript.json_checker is not None and not is_raw
        word = self._plan.model.vocabulary.spell([wanted]).decode(errors="ignore")
        if not (has_quotes and self._may_repair and _WORD.match(word)) or transcript.forcing:
            return None
        if (mended := self._mended_quote(transcript.text(), word)) is None:
            return None
        steers = self._replace(*mended, "a quote was not the end of its string")
        return [each for each in steers if each.keep >= transcript.floor and transcript.allows(each)] or None

    def _mended_quote(self, text: str, word: str) -> tuple[int, str] | None:
        """From where to write the turn's text anew, and as what, so that `word` can follow."""
        if not text.endswith('"') or not (found := _LAST_STRING.search(text, len(text) - _STRING_CHARS)):
            return None
        string = found[1]
        opens_key = string.rstrip().endswith(",") and any(k.startswith(word) for k in self._unwritten_keys())
        if missed := text.rindex(",") if opens_key else self._next_member(text, found.start()):
            return missed, '"' + text[missed:]
        if not string:  # the opening quote once more
            return len(text) - 1, ""
        is_inner = string.count('"') % 2 or string.endswith(_BEFORE_QUOTATION)
        return (len(text) - 1, '\\"') if is_inner else None

    def _unwritten_keys(self) -> frozenset[str]:
        checker, tokens = self._transcript.json_checker, lex(self._transcript.value())
        listed = ValueSchema.of(checker.normal).listed_keys if checker else frozenset()
        return listed - {token.source[1:-1] for token in tokens if token.kind == "key"}

    def _next_member(self, text: str, start: int) -> int | None:
        """Where another of the tool's arguments begins inside a string, as it does after a missed quote."""
        keys = self._unwritten_keys()
        return next((found.start() for found in _MEMBER.finditer(text, start) if found[1] in keys), None)

    def check_strings(self, call: ParsedCall, number: int) -> Remedies | None:
        """For a valid call. The model is asked once about each suspect string, and its second try stands."""
        transcript, suspects = self._transcript, {each.pointer: each for each in self._suspects(call, number)}
        if transcript.may_ask and call is transcript.parser.calls[-1] and not transcript.closing_steers:
            for suspect in (each for each in suspects.values() if each.pointer not in self._asked):
                keep = first_token(transcript, suspect.offset, transcript.floor)
                if keep < len(transcript) and transcript.value_length(keep) <= suspect.offset:
                    self._asked[suspect.pointer] = suspect
                    question = question_about_markup(call, suspect.pointer.split("/", 2)[2], suspect.tag)
                    steer = Steer("ask", f"{suspect.pointer} {suspect.rule}", keep, tells=question)
                    return [steer, Cut("invalid_output")]
        for pointer, each in (self._asked | suspects).items():
            action: Action = "kept" if pointer in suspects else "rewritten"
            self._corrections.record(number, Correction(pointer, each.value, each.rule, action))
        self._asked.clear()
        return None

    def _brackets_owed(self) -> int:
        layout, depths = self._plan.layout, [token.depth for token in lex(self._transcript.value())]
        depth = depths[-1] if depths else 1  # the parser holds back what may be an envelope
        inner = depth - (not self._transcript.is_verbatim)  # only JSON spells the outermost braces
        return inner + len(_BRACKET.findall((layout.tail + layout.calls_close).spell()))

    def _suspects(self, call: ParsedCall, number: int) -> Iterator[_Suspect]:
        layout = self._plan.layout
        if not layout.has_raw_strings or "<" not in (text := call.arguments.slice()):
            return
        keys = ValueSchema.of(self._plan.compiled.answer.tools[call.name].normal).listed_keys
        for pointer, member in members_of(text):
            if isinstance(value := member.value, str) and (found := suspect_markup(layout, value, keys)):
                before = escape(value[: found.start()].rstrip())
                yield _Suspect(f"/{number}{pointer}", value, found[0], member.start + 1 + len(before))

    def _replace(self, offset: int, onward: str, why: str, ends: bool = False) -> Iterator[Steer]:
        """Make the turn's text go on with `onward` from `offset`, if that fits the budget."""
        keep, kept = self._transcript.tokens_before(offset)
        write = tuple(self._plan.encode(kept + onward))
        if keep + len(write) <= self._plan.budget_tokens:
            yield Steer("format", why, keep, write, ends=ends)
