"""The answer as it is delivered, where that differs from what the model's tokens spell."""

import os
from bisect import bisect_left

from wholeturn.core.insight import Origin
from wholeturn.core.request import ToolCall
from wholeturn.parsing.parser import Phase
from wholeturn.turn.actions import Close
from wholeturn.turn.transcript import Transcript

Tokens = tuple[tuple[int, Origin], ...]


def delivered_values(transcript: Transcript, close: Close | None, calls: int) -> list[str]:
    """The arguments of the first `calls` calls or, if there are none, the content."""
    parser = transcript.parser
    texts = [call.arguments.slice() for call in parser.calls[:calls]] if calls else [parser.text.slice()]
    if close:
        last = ("" if close.from_nothing else transcript.value(close.kept_tokens)) + close.suffix.text
        texts[max(calls, 1) - 1 :] = [last]
    return texts


def delivered_tokens(standing: Tokens, transcript: Transcript, close: Close | None, calls: int) -> Tokens:
    """The model's own tokens up to the first edit, and then ours.

    What follows an edit counts as written too, since the model sampled it after other text.
    """
    if not transcript.has_edits or (close and close.from_nothing) or (transcript.parser.calls and not calls):
        return standing
    values = delivered_values(transcript, close, calls)
    whole = (
        _with_calls(transcript, values) if calls else transcript.text(transcript.value_start()) + values[0]
    )
    if whole == transcript.text():
        return standing
    count, _ = transcript.tokens_before(len(os.path.commonprefix([whole, transcript.text()])))  # noqa: RUF071
    count = min(count, close.kept_tokens) if close else count
    ours = transcript.plan.encode(whole[len(transcript.text(count)) :])
    return (*standing[:count], *((token, "written") for token in ours))


def _with_calls(transcript: Transcript, arguments: list[str]) -> str:
    """The turn's reasoning and text, with calls as the model's family spells them."""
    marks, parser, layout = transcript.marks, transcript.parser, transcript.plan.layout
    first = marks[bisect_left(marks, 1, key=lambda mark: mark.calls)]
    before = transcript.tokens_through_text(first)
    in_reasoning = marks[before].phase is Phase.REASONING
    made = [ToolCall("", call.name, text) for call, text in zip(parser.calls, arguments, strict=False)]
    return (
        transcript.text(before)
        + (layout.reasoning_close.spell() if in_reasoning and layout.reasoning_close else "")
        + layout.spell_calls(made)
        + parser.text.slice(first.text)
    )
