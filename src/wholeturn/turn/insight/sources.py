"""Where each value of an answer stands in the conversation."""

from collections.abc import Iterator

from wholeturn.constraints import JsonChecker
from wholeturn.core.insight import Source
from wholeturn.schema.complete.partial import finished
from wholeturn.turn.actions import Close
from wholeturn.turn.transcript import Transcript
from wholeturn.values.passages import Passages, sources_of


def sources(transcript: Transcript, close: Close | None, calls: int) -> Iterator[Source]:
    """Of the first `calls` calls or, if there are none, of JSON content. Filler has no source."""
    plan, parser = transcript.plan, transcript.parser
    if not (calls or isinstance(plan.compiled.answer.content, JsonChecker)):
        return
    texts = {f"/{number}": call.arguments.slice() for number, call in enumerate(parser.calls[:calls])}
    last = f"/{calls - 1}" if calls else ""
    if close:
        texts[last] = ("" if close.from_nothing else transcript.value(close.kept_tokens)) + close.suffix.text
    elif not calls:
        texts[last] = parser.text.slice()
    filled = tuple(f"{last}{pointer}/" for pointer in close.suffix.filled) if close else ()
    messages = Passages(plan.passages.texts[: len(plan.chat.messages) or 1])  # without the documents
    for place, text in texts.items():
        whole = finished(text.strip(), 0)
        for source in sources_of(whole[0], messages, place) if whole else ():
            yield Source(source.pointer) if f"{source.pointer}/".startswith(filled) else source
