"""Reads a template's sample turns back through a format's grammar and parser.

It needs no model: its vocabulary is the 256 bytes, and the markers that the real one has as tokens.
"""

import json
import re
from collections.abc import Collection, Mapping

from wholeturn.constraints import admit_tool
from wholeturn.core.errors import GenerationFault
from wholeturn.core.job import MaskRules
from wholeturn.core.limits import Limits
from wholeturn.core.request import Tool
from wholeturn.core.vocabulary import Vocabulary
from wholeturn.formats.description import Format
from wholeturn.formats.layout import Layout
from wholeturn.formats.learning.samples import NAMES, PARAMETERS, SAMPLES
from wholeturn.grammar.answer import Answer
from wholeturn.grammar.guide import Compiler
from wholeturn.grammar.turn import build_grammar
from wholeturn.parsing.parser import Parser

_END = 256


class _StrictParser(Parser):
    """It drops calls in another form than the format's own, or any format would fit any template."""

    def add_call(self, name: str, arguments: str) -> None:
        pass


def round_trip(
    format: Format, tokens: Collection[str], header: str, turns: Mapping[str, str]
) -> dict[str, str]:
    """What went wrong with each sample that does not read back. `header` is how the prompt ends."""
    control = {spelling: _END + n for n, spelling in enumerate(["<end of turn>", *tokens])}
    spellings = [bytes([byte]) for byte in range(256)] + [spelling.encode() for spelling in control]
    vocabulary = Vocabulary(
        spellings, control, frozenset([_END]), len(spellings), lambda text: list(text.encode())
    )
    layout, compiler = Layout(format, control), Compiler(vocabulary)
    tool = admit_tool(Tool("", None, PARAMETERS), "tools", Limits())
    answer = Answer(None, dict.fromkeys(NAMES, tool), padded=True)
    known = re.compile("({})".format("|".join(map(re.escape, sorted(control, key=len, reverse=True)))))

    def as_symbols(text: str) -> str:
        return known.sub(lambda found: layout.markers.symbols.get(control[found[0]], found[0]), text)

    start = layout.start_after(as_symbols(header))
    grammar = build_grammar(layout, answer).starting(start)
    rules = MaskRules((_END,), grammar, marker_ids=tuple(layout.markers.symbols))

    def fault(name: str) -> str | None:
        text, sample = as_symbols(turns[name]), SAMPLES[name]
        guide, parser = compiler.guide(rules), _StrictParser(layout, answer, start)
        for token in (*layout.markers.encode(text, vocabulary.encode), _END):
            if not guide.advance(token):
                taken = vocabulary.spell(guide.tokens[-40:]).decode(errors="ignore")
                return f"the grammar stops after {taken!r}"
        for char in text:
            parser.feed(char)
        parser.finish(ended=True)
        read = (
            parser.reasoning.slice(),
            parser.text.slice().strip(),
            [_call(c.name, c.arguments.slice()) for c in parser.calls],
        )
        meant = (sample.reasoning, sample.text, list(zip(NAMES, sample.calls, strict=False)))
        return None if read == meant else f"it reads as {read}"

    try:
        return {name: found for name in turns if (found := fault(name))}
    except GenerationFault as error:
        return dict.fromkeys(turns, error.message)


def _call(name: str, arguments: str) -> tuple[str, object]:
    try:
        return name, json.loads(arguments)
    except ValueError:
        return name, arguments
