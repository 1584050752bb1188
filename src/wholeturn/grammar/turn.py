"""One grammar for the whole turn: reasoning, then text and calls.

There is no gate that decides when a constraint begins, so nothing can disagree with the grammar
about where the reasoning ended, wherever that falls in a window of drafts.
"""

import json
from collections.abc import Collection
from dataclasses import dataclass, field, replace

from wholeturn.constraints import JsonChecker
from wholeturn.formats.layout import Closing, Cue, Layout, Start
from wholeturn.formats.pieces import (
    BLANK,
    EMPTY,
    NEVER,
    Atom,
    Piece,
    Placeholder,
    begins_with_marker,
    names_tool,
)
from wholeturn.formats.quoting import OUTSIDE_CODE
from wholeturn.grammar.answer import Answer
from wholeturn.grammar.arguments import ANY_OBJECT, DEFERRED_ARGUMENTS, arguments_rule
from wholeturn.grammar.free_text import FreeTextRules
from wholeturn.grammar.lark import ANYTHING, Lark, either, pattern, text

# Arguments that come before the name are read for every tool at once, which is too dear for more.
_MAX_TOOLS_NAMED_LAST = 16


@dataclass(frozen=True, slots=True)
class TurnGrammar:
    """A turn's grammar for every start at once: which one applies is known only when the prompt is."""

    rules: str
    subgrammars: tuple[str, ...]
    _serialised: dict[Start, str] = field(default_factory=dict, compare=False)

    def starting(self, start: Start) -> str:
        if start not in self._serialised:
            turn = json.dumps({"name": "turn", "lark_grammar": f"start: from_{start}\n{self.rules}"})
            self._serialised[start] = f'{{"grammars": [{", ".join([turn, *self.subgrammars])}]}}'
        return self._serialised[start]

    def salted(self, salt: str) -> "TurnGrammar":
        """The same grammar with a comment, which sets it apart in every cache."""
        return replace(self, rules=f"{self.rules}\n// {salt}\n", _serialised={})


def build_grammar(
    layout: Layout, answer: Answer, loose: Collection[str] = (), deferred: Collection[str] = ()
) -> TurnGrammar:
    """The `loose` tools may write any arguments, which leaves their schemas to the validator.

    The `deferred` ones may only be named. A turn that names one goes on under another grammar.
    """
    lark = _Builder(layout, answer, loose, deferred).build()
    return TurnGrammar("\n".join(lark.lines), tuple(map(json.dumps, lark.subgrammars)))


class _Builder:
    def __init__(
        self, layout: Layout, answer: Answer, loose: Collection[str], deferred: Collection[str]
    ) -> None:
        self._layout = layout
        self._answer = answer
        self._lark = Lark()
        self._deferred = deferred
        self._padding = BLANK if answer.skips_blanks else EMPTY
        self._arguments = {
            name: arguments_rule(self._lark, layout.encoding, tool, ANY_OBJECT if name in loose else None)
            for name, tool in answer.tools.items()
            if name not in deferred
        }
        if deferred:
            tool = answer.tools[min(deferred)]
            shared = arguments_rule(self._lark, layout.encoding, tool, DEFERRED_ARGUMENTS)
            self._arguments = dict.fromkeys(answer.tools, shared) | self._arguments
        self._taking_nothing = [
            name for name, tool in answer.tools.items() if layout.bare_call and tool.accepts("{}")
        ]
        # Then text may stand before, between and after calls, with no markup of its own.
        self._in_prose = answer.free_text and not layout.text_closing
        fixed = any(tool.style.separator_blank is not None for tool in answer.tools.values())
        self._usual_spacing = fixed and not answer.free_text
        self._first_calls = self._define_calls() if answer.tools else []

    def build(self) -> Lark:
        lark, layout, answer = self._lark, self._layout, self._answer
        lark.define("answer", self._answer_rule(layout.message_open))
        lark.define("from_text", self._answer_rule(EMPTY))
        if layout.reasoning_closing is None:
            lark.define("from_undecided", "answer")
            lark.define("from_closed", "answer")
            return lark
        # The model may try to end here, and `Turn` then moves it on to an answer.
        again = bool(answer.free_text and layout.text_closing)
        lark.define("from_open", self._block(layout.reasoning_closing, "from_closed" if again else "answer"))
        at_once = self._answer_rule(layout.message_open, layout.reasoning_cue)
        lark.define("from_undecided", f"{lark.piece(layout.reasoning_cue)} from_open | {at_once}")
        lark.define("from_closed", "from_undecided" if answer.free_text else "answer")
        return lark

    # Text

    def _answer_rule(self, opener: Piece, not_first: Piece = NEVER) -> str:
        lark, layout, answer = self._lark, self._layout, self._answer
        options = list(self._first_calls)
        if answer.content:
            content = answer.content
            masks = (
                {"lark_grammar": content.masked.lark} if isinstance(content, JsonChecker) else content.grammar
            )
            options.append(f"{lark.piece(opener + self._padding)} {lark.embed(masks)}")
        elif answer.free_text and layout.text_closing:
            options.append(f"{lark.piece(opener)} {self._block(layout.text_closing, 'from_closed?')}")
        elif answer.free_text:
            not_first = NEVER if opener else not_first | layout.start_cue.spellings
            options.append(f"{lark.piece(opener)} {self._prose(not_first)}")
        return lark.rule(*options)

    def _block(self, closing: Closing, then: str) -> str:
        """Free text, which may end the turn, or else its closing markup and `then`."""
        lark, rests = self._lark, closing.piece.by_trigger()
        place = lark.terminal(f"{ANYTHING} & ~({ANYTHING} {pattern(closing.quoted_after.pattern)})")
        found = FreeTextRules(lark, place).until(rests)
        closed = (f"{found.through[marker]} {lark.piece(rest)} {then}" for marker, rest in rests.items())
        return lark.rule(found.to_end, *closed)

    def _prose(self, not_first: Piece = NEVER) -> str:
        """The rest of a turn whose text has no markup of its own."""
        lark, layout = self._lark, self._layout
        outside_code = lark.terminal(pattern(OUTSIDE_CODE.pattern))
        if not self._answer.tools:
            # No call may be made, so its markup can only be quoted, or stand within a sentence.
            place = lark.terminal(rf"{outside_code} & ~({ANYTHING} /[a-zA-Z,] /)")
            thinking = (layout.reasoning_open | layout.reasoning_close).as_text.alternatives
            markers = [m for m in layout.format.markers if not any(m in atoms for atoms in thinking)]
            return FreeTextRules(lark, place, not_first).without(markers)
        triggers = list(layout.call_trigger.by_trigger())
        names = lark.terminal(either(map(text, self._arguments)))
        found = FreeTextRules(lark, outside_code, not_first, names).until(triggers)
        return lark.rule(found.to_end, *(f"{found.through[m]} after_{n}" for n, m in enumerate(triggers)))

    # Calls

    def _define_calls(self) -> list[str]:
        """Returns the rule, if there is one, for calls that open the answer and that no text could hold."""
        lark, layout, answer = self._lark, self._layout, self._answer
        lark.define("more_calls", self._after_call())
        heads = layout.first_head
        if self._in_prose:
            marked = heads.marked.by_trigger()
            sure, if_offered = layout.call_cue.sure.by_trigger(), layout.call_cue.if_offered.by_trigger()
            for number, marker in enumerate(layout.call_trigger.by_trigger()):
                cue = Cue(sure.get(marker, NEVER), if_offered.get(marker, NEVER))
                mention = "" if cue.sure.optional else f" | {self._prose(cue.spellings)}"
                lark.define(f"after_{number}", f"{self._call(marked[marker])} more_calls{mention}")
            if not layout.message_open:
                heads = heads.where(lambda atoms: not begins_with_marker(atoms))
        if isinstance(answer.content, JsonChecker) and not layout.message_open:
            first = f"{lark.piece(self._padding)} {self._call(heads, answer.content)}"
        elif heads:
            first = self._call((BLANK if answer.free_text else self._padding) + heads)
        else:
            return []
        return [f"{first} more_calls"]

    def _after_call(self) -> str:
        lark, layout = self._lark, self._layout
        close = self._spaced(layout.calls_close)
        if not (self._answer.parallel and layout.format.calls.parallel):
            return lark.piece(close)
        if self._answer.free_text and layout.calls_are_messages and layout.text_closing:
            return f"{lark.piece(BLANK)} ({lark.piece(layout.text_closing.piece)} from_closed?)?"
        if not self._in_prose or layout.message_open:
            # A line break after the last call must not commit the model to another.
            end = close + BLANK if close.optional and not self._usual_spacing else close
            return f"{self._call(layout.next_head)}* {lark.piece(end)}"
        heads = layout.plain_separator + layout.any_head
        endings = [f"{lark.piece(close)} {self._prose()}"]
        if close.optional:
            # Text takes in a closing marker that has no token, and finds the usual heads by itself.
            announced = layout.call_cue.sure.by_trigger()
            heads = heads.where(lambda atoms: Piece((atoms,)).trimmed.alternatives[0][0] not in announced)
            endings = [self._prose(layout.next_cue.spellings)]
            if written := close.where(lambda atoms: not Piece((atoms,)).optional):
                endings.append(f"{lark.piece(written)} {self._prose()}")
        return f"{self._call(heads) + '*' if heads else ''} {either(endings)}"

    def _call(self, heads: Piece, beside: JsonChecker | None = None) -> str:
        """`beside` is JSON content that could stand in the same place, and must not be shut out."""
        lark, layout = self._lark, self._layout
        bare = heads.where(self._is_bare)
        heads = heads.where(lambda atoms: not self._is_bare(atoms))
        named = heads.where(names_tool)
        nameless = heads.where(lambda atoms: not names_tool(atoms))
        in_step = named.where(lambda atoms: beside and not begins_with_marker(atoms))
        named = self._spaced(named.where(lambda atoms: atoms not in in_step.alternatives))
        options = []
        if self._deferred and named.alternatives:  # one lexeme for them all compiles far sooner
            names = lark.terminal(either(map(text, sorted(self._deferred))))
            options.append(f"{lark.piece(named, name=names)} {self._arguments[min(self._deferred)]}")
        for name, arguments in self._arguments.items():
            if named.alternatives and name not in self._deferred:
                options.append(f"{lark.piece(named.fill('name', name))} {arguments}")
            if beside and in_step:
                options.append(f"{lark.json_lexed(in_step.fill('name', name), beside.style)} {arguments}")
            if nameless and self._answer.free_text and len(self._arguments) <= _MAX_TOOLS_NAMED_LAST:
                options.append(
                    f"{lark.piece(nameless)} {arguments} {lark.piece(layout.late_name.fill('name', name))}"
                )
        calls = [f"{lark.rule(*options)} {lark.piece(self._spaced(layout.tail))}"] if options else []
        if bare and not beside:
            calls += (lark.piece(bare.fill("name", name)) for name in self._taking_nothing)
        return lark.rule(*calls)

    def _is_bare(self, atoms: tuple[Atom, ...]) -> bool:
        """Whether a head, whatever has been put before it or taken off its start, is a whole call."""
        return names_tool(atoms) and any(
            atoms[atoms.index(Placeholder("name")) :] == bare[bare.index(Placeholder("name")) :]
            for bare in self._layout.bare_call.alternatives
        )

    def _spaced(self, piece: Piece) -> Piece:
        json_arguments = self._layout.format.arguments.encoding == "json"
        return piece.usually_spaced if self._usual_spacing and json_arguments else piece
