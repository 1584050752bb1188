"""Puts a description together from what the samples show. Whether it is right, the round trip decides."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from wholeturn.formats.description import Format
from wholeturn.formats.learning.arguments import NotLearned, find_arguments
from wholeturn.formats.learning.calls import find_calls
from wholeturn.formats.learning.samples import NAMES, TEXT, THOUGHT
from wholeturn.formats.learning.turns import ReasoningTags, Turns, find_reasoning, lead, without_reasoning

LEARNED = "learned"


@dataclass(frozen=True, slots=True)
class Framing:
    """The part of a description that is not about calls."""

    fields: dict[str, Any]
    markers: list[str]
    reasoning: ReasoningTags | None
    shown: bool  # the template wrote that markup around reasoning, so it is no guess

    def checkable(self, turns: Turns, format: Format) -> dict[str, str]:
        """The samples that a model could have written, as they would follow the header."""
        texts = dict(turns.texts)
        before_unmarked_call = format.calls.only_at_start and not format.text_close
        if "text and a call" in texts and (before_unmarked_call or _is_reasoning(turns, self.reasoning)):
            del texts["text and a call"]
        if (reasoning := self.reasoning) is None:
            return texts
        opened = turns.markup.before(reasoning.open, turns.header) is not None
        for name, turn in texts.items():
            if THOUGHT in turn and NAMES[0] in turn and reasoning.close not in turn:
                continue  # the call itself ends the reasoning
            if reasoning.close not in lead(turn.replace(THOUGHT, "")):  # the template may leave a block open
                texts[name] = reasoning.close * opened + without_reasoning(turn, reasoning)
            elif THOUGHT in turn and not (opened or lead(turn).strip()):  # or leave its start to the prompt
                texts[name] = reasoning.open + turn
        return texts

    def around(self, format: Format) -> Format:
        """`format`'s calls, with this markup around reasoning and text."""
        kept = format.model_dump(exclude={"reasoning", "preamble", "text_open", "text_close", "trailer"})
        merged = {
            "markers": _unique(*format.markers, *self.markers),
            "end": _unique(*format.end, *self.fields["end"]),
        }
        return _described(kept | self.fields | merged)


def derive_framing(turns: Turns, likely: Sequence[ReasoningTags]) -> Framing:
    """`likely` is markup for reasoning that the model has, for a template that drops past reasoning."""
    markup = turns.markup
    shown = find_reasoning(turns)
    reasoning = shown or next(iter(likely), None)
    texts = {name: without_reasoning(turn, reasoning) for name, turn in turns.texts.items()}
    fields: dict[str, Any] = {"end": [end for end in turns.ends if end in turns.control]}
    markers: list[str | None] = []
    if reasoning:
        closes_header = markup.before(reasoning.close, turns.header) is not None and not any(
            map(str.strip, turns.prefills)
        )
        prefilled = not closes_header or "think" in reasoning.close.lower()
        fields["reasoning"] = {"open": reasoning.open, "close": reasoning.close, "prefilled": prefilled}
        markers += [
            markup.opening_marker(reasoning.close),
            *(markup.tags(reasoning.open)[:1] or [reasoning.open]),
        ]

    text_open, _, after_text = texts.get("text", "").partition(TEXT)
    with_call, _, before_call = texts.get("text and a call", "").partition(TEXT)
    text_first = NAMES[0] in before_call and not _is_reasoning(turns, reasoning)
    if text_open.strip():
        closes = [after_text.strip()]
        if text_first:  # the close is what stands between the text and the call's own markup
            own = markup.before(lead(texts.get("no arguments", "")), lead(before_call))
            closes.insert(0, (own or markup.shared_start(after_text, before_call)).strip())
        elif reasoning and len(markup.atoms(reasoning.close)) > 1:
            closes.append(reasoning.close)
        closes = _unique(*(close for close in closes if markup.opening_marker(close)))
        opens = ["~" + markup.flexible(text_open.strip()), *[""] * (text_first and not with_call.strip())]
        fields |= {"text_open": opens, "text_close": closes or None}
        markers += map(markup.opening_marker, closes)
        if text_first and closes and with_call.strip() and not markup.same(with_call, text_open):
            fields["preamble"] = {"open": "~" + markup.flexible(with_call.strip()), "close": closes[0]}
    elif trailer := after_text.strip() or "".join(end for end in turns.ends[:1] if end not in turns.control):
        fields["trailer"] = markup.flexible(trailer)
    return Framing(
        fields,
        _unique(*markers, *markup.tokens_in(" ".join(_spellings(fields, but="end")))),
        reasoning,
        bool(shown),
    )


def derive_format(turns: Turns, framing: Framing) -> Format:
    """Raises NotLearned."""
    markup = turns.markup
    texts = {name: without_reasoning(turn, framing.reasoning) for name, turn in turns.texts.items()}
    if "one string" not in texts:
        raise NotLearned("it writes no calls")
    arguments = find_arguments(texts, markup)
    calls = find_calls(texts, arguments, markup, turns.ids)
    calls["open"] = _openings(calls["open"], framing, turns)
    openers = [markup.opening_marker(opening + calls["head"]) for opening in calls["open"]]
    calls["only_at_start"] = None in openers
    fields = {"calls": calls, "arguments": arguments.description}
    tokens = markup.tokens_in(" ".join(_spellings(fields)))
    markers = _unique(*framing.markers, *openers, *arguments.markers, *tokens)
    return _described({"name": LEARNED, "markers": markers} | framing.fields | fields)


def _openings(opening: str, framing: Framing, turns: Turns) -> list[str]:
    """Kimi K3 writes an empty text before its calls. They may also follow a text, or the prompt's opener."""
    openings = [opening]
    for markup in (
        spellings[0] for key in ("text_open", "text_close") if (spellings := framing.fields.get(key))
    ):
        rest = turns.markup.after(markup.lstrip("~"), openings[-1])
        if rest is None:
            break
        openings.append(rest)
    return openings


def _is_reasoning(turns: Turns, reasoning: ReasoningTags | None) -> bool:
    """gpt-oss's template files text that comes before a call as reasoning."""
    return bool(reasoning and turns.markup.same(lead(turns.texts["text and a call"]), reasoning.open))


def _spellings(value: Any, but: str = "") -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        members = (
            [member for key, member in value.items() if key != but] if isinstance(value, dict) else value
        )
        for member in members:
            yield from _spellings(member)


def _unique(*texts: str | None) -> list[str]:
    return [text for text in dict.fromkeys(texts) if text]


def _described(fields: dict[str, Any]) -> Format:
    try:
        return Format.model_validate(fields)
    except ValidationError as error:
        raise NotLearned(error.errors()[0]["msg"].removeprefix("Value error, ")) from error
