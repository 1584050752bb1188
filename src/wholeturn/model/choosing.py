"""Which format a model gets: the one that the operator named, a bundled one, or one that is learned.

A bundled description wins where it reads what the template writes, since it also knows the family's slips.
"""

import json
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from wholeturn.formats import catalog
from wholeturn.formats.description import NOTHING, Format, Reasoning
from wholeturn.formats.layout import Layout
from wholeturn.formats.learning.arguments import NotLearned
from wholeturn.formats.learning.derive import LEARNED, Framing, derive_format, derive_framing
from wholeturn.formats.learning.samples import SAMPLES, VALUES, Rendered
from wholeturn.formats.learning.turns import ReasoningTags, Tokens, Turns, hinted_reasoning
from wholeturn.model.bounded import WorkerFailed, run_bounded
from wholeturn.model.merging import with_flags, with_framing
from wholeturn.parsing.round_trip import round_trip

Origin = Literal["named", "bundled", "learned", "generic"]
_VALUE_SAMPLES = {name for name, sample in SAMPLES.items() if any(sample.calls)}
_ESCAPES_QUOTES = (
    "The chat template garbles calls, writing &#34; for some quotes. The model is held to plain ones"
)
ODD_SAMPLES = {"null", "awkward string"}  # many templates drop the one and mangle the other


@dataclass(frozen=True, slots=True)
class FormatChoice:
    """A format, where it came from, and what the operator should know about it."""

    format: Format
    origin: Origin
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Evidence:
    """What a model's files show of its format."""

    template: str  # or, for a tokenizer that writes its own prompts, its name
    tokens: Tokens
    rendered: Rendered | None = None

    def has(self, markup: str) -> bool:
        return markup in self.template or markup in self.tokens.control


def choose_format(
    evidence: Evidence, tool_parser: str | None = None, reasoning_parser: str | None = None
) -> FormatChoice:
    template, control = evidence.template, evidence.tokens.control
    asked = catalog.named_reasoning(reasoning_parser) if reasoning_parser else []
    named = catalog.named_family(tool_parser, template, control) if tool_parser else None
    if named and named is not catalog.families().get(named.name):  # the operator's own file
        return FormatChoice(with_flags(named, reasoning_parser, template_decides=False), "named")

    bundled = (
        None if tool_parser == LEARNED else named or catalog.likely_family(tool_parser, template, control)
    )
    turns = _turns(evidence, bundled)
    framing = derive_framing(turns, _likely_reasoning(evidence, turns, asked))
    if named is None:
        choice = _choose_by_template(evidence, turns, framing, bundled, tool_parser)
    elif turns.writes_calls and not (named.taught or _reads_calls(named, evidence, turns, framing)):
        choice = FormatChoice(
            named, "named", (f"The chat template does not write calls as {tool_parser} does",)
        )
    else:
        choice = FormatChoice(named, "named")
    format = choice.format
    if choice.origin != "learned":
        format = with_framing(format, framing, evidence.has, evidence.tokens.ends)
    warnings = (*choice.warnings, _ESCAPES_QUOTES) if turns.escapes_quotes else choice.warnings
    return FormatChoice(with_flags(format, reasoning_parser, framing.shown), choice.origin, warnings)


def _turns(evidence: Evidence, format: Format | None) -> Turns:
    """A family's end tokens end its turns, even if the model's configuration leaves them out."""
    tokens, ends = evidence.tokens, format.end if format else ()
    known = Tokens({*tokens.control, *ends}, {*tokens.ends, *ends})
    return Turns(evidence.rendered or Rendered([], {}), known)


def _choose_by_template(
    evidence: Evidence, turns: Turns, framing: Framing, bundled: Format | None, parser: str | None
) -> FormatChoice:
    writes_calls = turns.writes_calls
    if bundled and (not writes_calls or _reads_calls(bundled, evidence, turns, framing)):
        if writes_calls and _frames_strings_otherwise(bundled, turns):
            with suppress(NotLearned):  # unless the template only garbles them
                if not (learned := _learn(turns, framing)).warnings:
                    return learned
        return FormatChoice(bundled, "bundled")
    try:
        learned = _learn(turns, framing)
        # Phi-4-mini's template asks for a marker before calls, and then leaves it out of past ones.
        if bundled and bundled.fallback and learned.format.calls.only_at_start:
            warning = f"The chat template writes past calls without their marker, {bundled.markers[0]}"
            return FormatChoice(bundled, "bundled", (warning,))
        return learned
    except NotLearned as error:
        refusal = evidence.rendered.refusal if evidence.rendered and not writes_calls else ""
        cause = f"it refuses a call: {refusal}" if refusal else str(error)
    generic = catalog.families()["generic"]
    if not (parser or writes_calls or re.search(r"\b(tools|functions|tool_calls)\b", evidence.template)):
        return FormatChoice(generic, "generic")
    warning = (
        f"The model's own form of tool call is lost: none can be learned from its chat template ({cause}). "
        "Calls will be valid, but in a generic form that the prompt explains, so it may choose them worse. "
        "Describe the form in a .toml file and give that to --tool-call-parser"
    )
    return FormatChoice(generic, "generic", (warning,))


def _learn(turns: Turns, framing: Framing) -> FormatChoice:
    format = derive_format(turns, framing)
    misread = _round_trip(format, turns, framing)
    if faults := [name for name in misread if name not in _excused(format)]:
        raise NotLearned(f"the sample {faults[0]!r} does not read back: {misread[faults[0]]}")
    misread.pop("null", None)
    warning = f"The chat template garbles some arguments ({', '.join(misread)}), and so may the model"
    return FormatChoice(format, "learned", (warning,) if misread else ())


def misread_samples(format: Format, evidence: Evidence) -> dict[str, str]:
    """What goes wrong with each of the template's sample turns that `format` does not read back."""
    turns = _turns(evidence, format)
    return _round_trip(format, turns, derive_framing(turns, _likely_reasoning(evidence, turns, [])))


def _round_trip(
    format: Format, turns: Turns, framing: Framing, only: Collection[str] = SAMPLES
) -> dict[str, str]:
    tokens = sorted(token for token in {*turns.markup.tokens, *format.markers} if token in turns.control)
    samples = {name: turn for name, turn in framing.checkable(turns, format).items() if name in only}
    if format.name != LEARNED:
        return round_trip(format, tokens, turns.header, samples)
    try:  # its grammar comes from a stranger's template
        return run_bounded(round_trip, format, tokens, turns.header, samples)
    except WorkerFailed as error:
        return dict.fromkeys(samples, f"the round trip failed: {error}")


def _reads_calls(format: Format, evidence: Evidence, turns: Turns, framing: Framing) -> bool:
    """Whether the template's calls have the markup of `format`, and no other. Their values may be garbled."""
    if (format.text_open != NOTHING) != ("text_open" in framing.fields):
        return False
    samples = {"no arguments", "two calls with no arguments", "one string"} - _excused(format)
    fitted = with_framing(format, framing, evidence.has, evidence.tokens.ends)
    return not _round_trip(fitted, turns, framing, samples)


def _excused(format: Format) -> set[str]:
    """JSON and Python need no learning, so a template that spells their values badly is itself at fault."""
    return ODD_SAMPLES if format.arguments.encoding in ("tagged", "elements") else _VALUE_SAMPLES


def _frames_strings_otherwise(format: Format, turns: Turns) -> bool:
    """A template may keep a family's tags and differ in the quotes or line breaks around a raw string."""
    usual = Layout(format, {}).encoding.write(json.dumps(SAMPLES["one string"].calls[0]))
    framed = re.search(f"(?s).{VALUES[0]}.", usual)
    return format.arguments.encoding == "tagged" and bool(
        framed and framed[0] not in turns.texts["one string"]
    )


def _likely_reasoning(evidence: Evidence, turns: Turns, asked: list[Reasoning]) -> list[ReasoningTags]:
    tagged = hinted_reasoning(evidence.template, turns)
    known = (ReasoningTags(known.open[0], known.close[0]) for known in (*asked, *catalog.known_reasoning()))
    shown = [pair for pair in (*known, *tagged) if evidence.has(pair.open) or evidence.has(pair.close)]
    return sorted(
        shown, key=lambda pair: pair.close not in evidence.template and pair.open not in evidence.template
    )
