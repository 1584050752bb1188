"""Where each value of an answer stands in the conversation."""

from collections.abc import Iterator

from wholeturn.constraints import JsonChecker
from wholeturn.core.insight import Source
from wholeturn.schema.complete.partial import finished
from wholeturn.turn.actions import Close
from wholeturn.turn.insight.delivered import delivered_values
from wholeturn.turn.transcript import Transcript
from wholeturn.values.passages import Passages, sources_of


def sources(transcript: Transcript, close: Close | None, calls: int) -> Iterator[Source]:
    """Of the first `calls` calls or, if there are none, of JSON content. Filler has no source."""
    plan = transcript.plan
    if not (calls or isinstance(plan.compiled.answer.content, JsonChecker)):
        return
    places = [f"/{number}" for number in range(calls)] or [""]
    last = places[-1]
    filled = tuple(f"{last}{pointer}/" for pointer in close.suffix.filled) if close else ()
    messages = Passages(plan.passages.texts[: len(plan.chat.messages) or 1])  # without the documents
    for place, text in zip(places, delivered_values(transcript, close, calls), strict=True):
        whole = finished(text.strip(), 0)
        for source in sources_of(whole[0], messages, place) if whole else ():
            yield Source(source.pointer) if f"{source.pointer}/".startswith(filled) else source
