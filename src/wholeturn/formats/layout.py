"""A format resolved against one vocabulary."""

from collections.abc import Mapping, Sequence
from typing import Literal

from wholeturn.core.request import ToolCall
from wholeturn.formats.description import Format
from wholeturn.formats.encodings import make_encoding
from wholeturn.formats.pieces import BLANK, NEVER, Markers, Piece

# Where the prompt leaves the model: inside reasoning, past it, free to begin it, or in mid-answer.
Start = Literal["open", "closed", "undecided", "text"]


class Layout:
    def __init__(self, format: Format, control: Mapping[str, int]) -> None:
        self.format = format
        self.markers = Markers(format.markers, control)
        piece = self.markers.piece
        reasoning, preamble, calls = format.reasoning, format.preamble, format.calls

        self.reasoning_open = piece(*reasoning.open) if reasoning else NEVER
        self.reasoning_close = piece(*reasoning.close) if reasoning else NEVER
        self.preamble_open = piece(*preamble.open) if preamble else NEVER
        self.preamble_close = piece(*preamble.close) if preamble else NEVER
        self.text_open = piece(*format.text_open)

        self.calls_open = piece(*calls.open)
        self.head = piece(*calls.head)
        self.indented_head = piece(*calls.indented_head or ())
        self.any_head = self.head | self.indented_head
        self.tail = piece(*calls.tail)
        self.separator = piece(*calls.separator)
        self.calls_close = piece(*calls.close)
        self.first_head = self.calls_open + self.any_head
        # Either a marker announces calls, anywhere in free text, or they can only start the turn.
        self.call_trigger: Piece = NEVER if calls.only_at_start else self.first_head.triggers
        self.call_lookalike = piece(*calls.only_at_start or ())
        self.call_markers = [
            marker for marker in format.markers if marker in "".join(calls.open + calls.head)
        ]
        self.encoding = make_encoding(format.arguments, self.markers)

        # What the parser looks out for.
        self.reasoning_cue = BLANK + self.reasoning_open
        self.call_cue = BLANK + (self.call_trigger | self.call_lookalike)
        self.whole_call_cue = BLANK + self.first_head
        self.reasoning_stop = self.reasoning_close.triggers
        self.reasoning_or_call_stop = self.reasoning_stop | self.call_trigger

    def start_after(self, prompt_tail: str) -> Start:
        if self.format.reasoning and self.format.reasoning.prefilled:
            if prompt_tail.rstrip().endswith(self.reasoning_open.spell().strip()):
                return "open"
            if prompt_tail.rstrip().endswith(self.reasoning_close.spell().strip()):
                return "closed"
        return "undecided"

    def spell_calls(self, calls: Sequence[ToolCall]) -> str:
        spelled = (
            self.head.spell(name=call.name, index=str(index))
            + self.encoding.write(call.arguments)
            + self.tail.spell()
            for index, call in enumerate(calls)
        )
        return self.calls_open.spell() + self.separator.spell().join(spelled) + self.calls_close.spell()
