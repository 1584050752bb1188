"""Damages the markup of a valid turn in one place, and sorts what the caller then gets.

    python -m tests.damage [-k REGEX] [-v]

It tries every damage on every bundled family, and on formats that are learned from templates in new styles.
The model writes the damaged turn for as long as it can. Once a mask or a steer has moved it, it goes on with
the valid turn, from the place that best fits what now stands there.
"""

import argparse
import json
import re
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass
from itertools import takewhile
from operator import eq
from pathlib import Path

from tests.formats.test_learning import load
from tests.formats.test_new_styles import STYLES, template
from tests.support.models import compiler_for, stand_in
from tests.support.scripted import tokens_of
from tests.support.turns import drive, plan_for, tool
from wholeturn.core.events import Failed
from wholeturn.core.request import Tool, ToolCall
from wholeturn.formats.catalog import families
from wholeturn.formats.layout import Layout
from wholeturn.formats.learning.markup import Markup
from wholeturn.formats.pieces import literal
from wholeturn.grammar.guide import allowed_tokens

STRING = {"type": "string"}
TOOLS = (tool("plant", ["kind"], kind=STRING, rows={"type": "integer"}, note=STRING), Tool("rest"))
PLANT = ("plant", {"kind": "leek", "rows": 3, "note": "by the wall"})
SAID = re.findall(r"\w+|\.", f"Hmm. On it rest {PLANT}")  # all else in a turn is markup
GOOD = ("as meant", "repaired", "reported", "valid, with other values")
_LOOKAHEAD_TOKENS = 3


@dataclass(frozen=True)
class Case:
    model: object
    valid: str
    damaged: str
    calls: list
    how: str
    moves_a_quote: bool


def learned(style):
    with tempfile.TemporaryDirectory() as folder:
        return load(Path(folder), template(STYLES[style]))


def model_named(name):
    return stand_in(name) if name in families() else learned(name)


def cases(model):
    """Each way to drop, repeat, misspell or swap one piece, in a turn of one call and in one of two."""
    layout = Layout(model.layout.format, {})
    thought = (
        (layout.reasoning_open + literal("Hmm.") + layout.reasoning_close).spell()
        if layout.reasoning_open
        else ""
    )
    remark = "" if layout.format.calls.only_at_start else "On it.\n"
    for lead, calls in ((thought, [PLANT]), (remark, [("rest", {}), PLANT])):
        valid = lead + layout.spell_calls([ToolCall("", name, json.dumps(values)) for name, values in calls])
        atoms = Markup([m for m in layout.format.markers if m in model.vocabulary.control]).atoms(valid)
        for atom, following in zip(atoms, [*atoms[1:], None], strict=True):
            if atom[0] in SAID:
                continue
            before, piece, after = valid[: atom.start()], atom[0], valid[atom.end() :]
            damaged = {"repeat": before + piece * 2 + after}
            if "rest" not in piece:  # nothing would be left of that call
                damaged["drop"] = before + after
            if letter := re.search("[a-zA-Z](?=[a-zA-Z])", piece):
                damaged["misspell"] = before + piece[: letter.end()] + piece[letter.end() + 1 :] + after
            if following and following[0] not in (*SAID, piece):
                gap = valid[atom.end() : following.start()]
                damaged["swap"] = before + following[0] + gap + piece + valid[following.end() :]
            yield from (
                Case(model, valid, text, calls, how, '"' in piece + (following[0] if following else ""))
                for how, text in damaged.items()
            )


class Writer:
    """A source of tokens for `drive`."""

    def __init__(self, case):
        self.case, self.was_moved = case, False

    def __call__(self, job):
        model = self.case.model
        guide = compiler_for(model).guide(job.rules, job.generated)
        self.overruled = {}  # as an engine reports it
        self.was_moved |= bool(job.generated)
        wanted = self._tokens(self.case.damaged) if not self.was_moved else self._way_back(guide)
        while not guide.ended and len(guide.tokens) < len(job.generated) + job.max_new_tokens:
            if wanted and guide.advance(wanted[0]):
                yield wanted.pop(0)
            else:
                if wanted:
                    self.overruled.setdefault(len(guide.tokens), wanted[0])
                self.was_moved = True
                wanted = self._way_back(guide)

    def _tokens(self, text):
        return [*tokens_of(self.case.model, text), self.case.model.end_ids[0]]

    def _way_back(self, guide):
        valid = self.case.valid
        said = self.case.model.vocabulary.spell(guide.tokens).decode(errors="ignore")
        last_words = [word for word in re.findall(r"\w+", said) if word in SAID and valid.count(word) == 1]
        earliest = valid.index(last_words[-1]) + len(last_words[-1]) if last_words else 0
        latest = min((at for word in SAID[4:] if (at := valid.find(word, earliest)) >= 0), default=len(valid))

        def misfit(at):
            return (
                not earliest <= at <= latest,
                -len(list(takewhile(bool, map(eq, said[::-1], valid[:at][::-1])))),
                at < earliest,
                at,
            )

        for at in sorted(range(len(valid) + 1), key=misfit):
            tokens, fork = self._tokens(valid[at:]), guide.fork()
            if all(map(fork.advance, tokens[:_LOOKAHEAD_TOKENS])):
                return tokens
        return allowed_tokens(guide.mask())[:1].tolist()


def judge(case, group=1):
    """The kind of outcome, and the outcome."""
    writer = Writer(case)
    outcome = drive(plan_for(case.model, tools=TOOLS, max_tokens=600), writer, group)
    markers = [
        marker for marker in case.model.layout.format.markers if marker in case.model.vocabulary.control
    ]
    if any(marker in outcome.text for marker in markers):
        return "a special token in the content", outcome
    if isinstance(end := outcome.end, Failed) or end.reason == "length":
        return "reported", outcome
    calls = [
        (name, {k: v.strip() if isinstance(v, str) else v for k, v in values.items()})
        for name, values in outcome.calls
    ]
    was_repaired = writer.was_moved or outcome.turn.resumes
    if calls == case.calls:
        return "repaired" if was_repaired else "as meant", outcome
    if end.corrections:
        return "reported", outcome
    if any(re.search("[<>|]", str(value)) for _, values in calls for value in values.values()):
        return "markup in a value", outcome
    if re.search("plant|rest|leek", outcome.text):
        return "a call as text", outcome
    if was_repaired or case.moves_a_quote:
        return "valid, with other values", outcome
    return "a call lost", outcome


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("-k", default="", help="only the formats whose name matches")
    parser.add_argument("-v", action="store_true", help="show each bad outcome")
    args, total = parser.parse_args(), Counter()
    for name in (name for name in (*families(), *STYLES) if re.search(args.k, name)):
        counts = Counter()
        for case in cases(model_named(name)):
            kind, outcome = judge(case)
            counts[kind] += 1
            if args.v and kind not in GOOD[:-1]:
                print(f"  {kind}: {case.how} {case.damaged!r}\n    -> {outcome.text!r} {outcome.calls}")
        print(f"{name}: {dict(counts)}", flush=True)
        total += counts
    for kind, count in total.most_common():
        print(f"{count / total.total():6.1%} {count:5} {kind}")
    return int(bool(total.keys() - {*GOOD, "a call as text"}))  # a limit where no marker token begins a call


if __name__ == "__main__":
    sys.exit(main())
