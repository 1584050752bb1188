"""How many of the turns in ../shared/formats a learned format reads as the bundled one does.

    python -m benchmarks.formats.turns

Each turn goes through the grammar and the parser twice: with the format that its template gets with no
flags, and with the one that is learned from that template alone.
"""

import json
import logging
import re
import tempfile
from collections import Counter
from itertools import groupby
from pathlib import Path

from tests.support.scripted import tokens_of
from tests.support.template_folders import template_folder
from tests.support.turns import plan_for, replay, tokens_of_turn
from wholeturn.core.events import Finished
from wholeturn.core.request import Tool
from wholeturn.core.source import ModelSource
from wholeturn.model.loading import load_model

SHARED = Path(__file__).parents[3] / "shared/formats"


def reading(model, row, tools):
    """None if the grammar refuses the turn."""
    symbols, spell = model.layout.markers.symbols, model.vocabulary.spell
    tail = (
        symbols.get(t) or spell([t]).decode(errors="ignore") for t in tokens_of(model, row["prompt_tail"])
    )
    plan = plan_for(model, tools=tools, start=model.layout.start_after("".join(tail)))
    outcome = replay(plan, tokens_of_turn(model, row["turn_text"]), group=50)
    whole = isinstance(outcome.end, Finished) and not (outcome.end.closure or outcome.turn.resumes)
    return (outcome.reasoning, outcome.text, outcome.calls) if whole else None


def meant(row):
    expected = row["expected"]
    calls = [(call["name"], call["arguments"]) for call in expected["tool_calls"]]
    return expected["reasoning"] or "", expected["content"] or "", calls


def load_both(template, rows):
    with tempfile.TemporaryDirectory() as folder:
        # A real model's configuration names its end tokens.
        ends = [row["end_token"] for row in rows if re.match(r"\W", row["end_token"] or "")]
        source = str(template_folder(Path(folder), template, ends=ends))
        return [load_model(ModelSource(source, format=parser)) for parser in (None, "learned")]


def main():
    logging.disable(logging.WARNING)
    rows = [json.loads(line) for line in (SHARED / "turns.jsonl").read_bytes().splitlines()]
    tools = tuple(Tool(**tool["function"]) for tool in json.loads((SHARED / "tools.json").read_bytes()))
    counts = Counter()
    for name, group in groupby(sorted(rows, key=lambda row: row["template"]), lambda row: row["template"]):
        turns = list(group)
        models = load_both((SHARED / "templates" / name).read_text("utf-8"), turns)
        for row in turns:
            bundled, learned = (reading(model, row, tools) for model in models)
            counts["learned: the same as bundled, and not refused"] += bool(learned and learned == bundled)
            counts["learned: as expected"] += learned == meant(row)
            counts["bundled: as expected"] += bundled == meant(row)
            counts["marked as ambiguous"] += row["ambiguous"]
            if learned != meant(row) and not (row["ambiguous"] and learned == bundled):
                print(f"{row['id']}: {learned or 'refused'}"[:200], flush=True)
    for label, count in counts.items():
        print(f"{count:>4} of {len(rows)} ({count / len(rows):.1%})  {label}")


if __name__ == "__main__":
    main()
